//! Unique values, sent to and polled from assigned partitions, while every node is probed for writes and latest offsets.

use std::sync::Arc;

use anyhow::Result;
use rdkafka::Offset;

use super::{Workload, WorkloadTopic};
use crate::checker::{Anomaly, AnomalyCause, Findings, KnownOffset, OffsetFloors, ParsedHistory};
use crate::clients::consumer::RecordingConsumer;
use crate::clients::probe::{LatestOffset, Probe};
use crate::clients::{ReadMode, producer, retrier};
use crate::history::Micros;
use crate::run::Run;
use crate::setup::Acks;

pub const WORKLOAD: Workload = Workload { name: "queue", topics: &[TOPIC], start, finish: |_| Ok(()), check };
const TOPIC: WorkloadTopic = WorkloadTopic { name: "queue", partitions: 6, settings: &[] };

const MIN_READS: usize = 50;
/// A node that has acknowledged a probe this lately still leads a partition.
const RECENT_LEADER_WINDOW_US: Micros = 300_000;

const STALE_LATEST: Anomaly = Anomaly {
    name: "stale-latest-offset",
    meaning: "A node gave a latest offset below one that was known to be committed before it was asked.",
    cause: AnomalyCause::StaleLeader,
};

fn start(run: &Arc<Run>) {
    run.spawn_client(|run| producer::write(run, "writer-1", &TOPIC));
    run.spawn_client(|run| producer::write(run, "writer-2", &TOPIC));
    run.spawn_client(|run| consume_continuously(run));
    run.spawn_client(|run| reread_old_records(run));
    if run.setup.acks == Acks::All {
        run.spawn_client(|run| retrier::retry_after_elections(run, &TOPIC));
    }
    for node in run.setup.node_ids() {
        run.spawn_client(move |run| Probe::new(run, node, &TOPIC).repeat(Probe::write));
        run.spawn_client(move |run| Probe::new(run, node, &TOPIC).repeat(Probe::record_latest_offset));
    }
}

fn consume_continuously(run: &Run) -> Result<()> {
    let mut reader = RecordingConsumer::new(run, "follower", &TOPIC, ReadMode::Assigned)?;
    reader.assign(0..TOPIC.partitions, Offset::Beginning)?;
    while run.is_under_load() {
        reader.poll();
    }
    Ok(())
}

/// Reads old records again, from whoever leads by now. Each visit has a new consumer, since one that is assigned a
/// partition for the second time may first be given records from its old position.
fn reread_old_records(run: &Run) -> Result<()> {
    for visit in (1..).take_while(|_| run.is_under_load()) {
        let mut reader = RecordingConsumer::new(run, &format!("rereader.{visit}"), &TOPIC, ReadMode::Assigned)?;
        reader.assign([fastrand::i32(0..TOPIC.partitions)], Offset::OffsetTail(1 << fastrand::u8(4..13)))?;
        (0..20).for_each(|_| drop(reader.poll()));
    }
    Ok(())
}

fn check(case: &ParsedHistory, findings: &mut Findings) -> Result<()> {
    let answers = case.history.entries::<LatestOffset>()?;
    findings.require("answers for the latest offset", answers.len(), 1);
    let read_under_load = case.polled_by(ReadMode::Assigned);
    findings.require("records read before the end", read_under_load.count(), MIN_READS);
    require_failover_coverage(case, findings);
    let committed = case.acknowledged().filter(|_| case.setup.acks == Acks::All);
    let floors = OffsetFloors::new(
        (committed.filter_map(|sent| Some(KnownOffset::new(sent, &sent.partition, sent.offset?.saturating_add(1)))))
            .chain(
                case.polled()
                    .map(|(poll, offset, _)| KnownOffset::new(poll, &poll.partition, offset.saturating_add(1))),
            )
            .chain(answers.iter().map(|answer| KnownOffset::new(answer, &answer.partition, answer.offset))),
    );
    for answer in &answers {
        let LatestOffset { via, partition, began_us, offset } = &**answer;
        if let Some(floor) = floors.highest_before(partition, *began_us).filter(|floor| floor.offset > *offset) {
            let text =
                format!("{partition} had reached {}, and node {via} then said that it ends at {offset}", floor.offset);
            findings.add(&STALE_LATEST, text, [floor.line, answer.line]);
        }
    }
    Ok(())
}

/// A leader that is replaced leaves a retry for its successor to recognise, and one that is cut off a tail to truncate.
fn require_failover_coverage(case: &ParsedHistory, findings: &mut Findings) {
    let was_leading = |node, until: Micros| {
        let lately = until.saturating_sub(RECENT_LEADER_WINDOW_US)..until;
        case.acknowledged().any(|sent| sent.via == Some(node) && lately.contains(&sent.began_us))
    };
    let lone = case.faults.iter().filter(|blow| case.setup.acks == Acks::All && !blow.majority.is_empty());
    let deposing =
        Vec::from_iter(lone.filter(|blow| matches!(blow.nodes[..], [node] if was_leading(node, blow.began_us))));
    findings.require("deduplicated retries", case.deduplicated_retries(), deposing.len().min(1));
    findings.require_at_end(
        "truncated probes",
        case.truncated_probes(),
        deposing.iter().any(|blow| !blow.minority.is_empty()).into(),
    );
}
