//! The `queue` workload: producers send unique values, and consumers poll them from assigned partitions. Meanwhile
//! every node is probed directly with writes and ListOffsets requests.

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

pub const WORKLOAD: Workload =
    Workload { name: "queue", topics: &[TOPIC], start, settle: |_| (), finish: |_| Ok(()), check };
const TOPIC: WorkloadTopic = WorkloadTopic { name: "queue", partitions: 6, settings: &[] };

const MIN_READS: usize = 50;
/// A node that acknowledged a probe this shortly before a fault counts as a leader when the fault began.
const RECENT_LEADER_WINDOW_US: Micros = 300_000;

const STALE_LATEST: Anomaly = Anomaly {
    name: "stale-latest-offset",
    meaning: "A node gave a latest offset below one that was known to be committed before it was asked.",
    cause: AnomalyCause::StaleLeader,
};

fn start(run: &Arc<Run>) {
    run.spawn_client("writer-1", |run| producer::write(run, "writer-1", &TOPIC));
    run.spawn_client("writer-2", |run| producer::write(run, "writer-2", &TOPIC));
    run.spawn_client("reader", |run| consume_continuously(run));
    run.spawn_client("rereader", |run| reread_old_records(run));
    if run.setup.acks == Acks::All {
        run.spawn_client("retrier", |run| retrier::retry_after_elections(run, &TOPIC));
    }
    for node in run.setup.node_ids() {
        run.spawn_client(&format!("probe-{node}"), move |run| Probe::new(run, node, &TOPIC).repeat(Probe::write));
        run.spawn_client(&format!("offset-probe-{node}"), move |run| {
            Probe::new(run, node, &TOPIC).repeat(Probe::record_latest_offset)
        });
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

/// Reads old records again, from whichever node leads by then. Each pass has a new consumer, since a consumer that is
/// assigned a partition for the second time may first receive records from its old position.
fn reread_old_records(run: &Run) -> Result<()> {
    for pass in (1..).take_while(|_| run.is_under_load()) {
        let mut reader = RecordingConsumer::new(run, &format!("rereader.{pass}"), &TOPIC, ReadMode::Assigned)?;
        reader.assign([fastrand::i32(0..TOPIC.partitions)], Offset::OffsetTail(1 << fastrand::u8(4..13)))?;
        for _ in 0..20 {
            reader.poll();
        }
    }
    Ok(())
}

/// Checks that no node reported a latest offset below one that was already known to be committed.
fn check(parsed: &ParsedHistory, findings: &mut Findings) -> Result<()> {
    let responses = parsed.history.entries::<LatestOffset>()?;
    findings.require("answers for the latest offset", responses.len(), 1);
    let read_under_load = parsed.polled_by(ReadMode::Assigned);
    findings.require("records read before the end", read_under_load.count(), MIN_READS);
    require_failover_coverage(parsed, findings);
    let committed = parsed.acknowledged().filter(|_| parsed.setup.acks == Acks::All);
    let from_sends =
        committed.filter_map(|sent| Some(KnownOffset::new(sent, &sent.partition, sent.offset?.saturating_add(1))));
    let from_polls =
        parsed.polled().map(|(poll, offset, _)| KnownOffset::new(poll, &poll.partition, offset.saturating_add(1)));
    let from_responses =
        responses.iter().map(|response| KnownOffset::new(response, &response.partition, response.offset));
    let floors = OffsetFloors::new(from_sends.chain(from_polls).chain(from_responses));
    for response in &responses {
        let LatestOffset { via, partition, began_us, offset } = &**response;
        if let Some(floor) = floors.highest_before(partition, *began_us).filter(|floor| floor.offset > *offset) {
            let text =
                format!("{partition} had reached {}, and node {via} then said that it ends at {offset}", floor.offset);
            findings.add(&STALE_LATEST, text, [floor.line, response.line]);
        }
    }
    Ok(())
}

/// Makes the run inconclusive unless failover was really exercised. If a fault deposed a leader, its successor must
/// have deduplicated a retry. If that leader was isolated, it must also have truncated a probe's record.
fn require_failover_coverage(parsed: &ParsedHistory, findings: &mut Findings) {
    let was_leading = |node, until: Micros| {
        let window = until.saturating_sub(RECENT_LEADER_WINDOW_US)..until;
        parsed.acknowledged().any(|sent| sent.via == Some(node) && window.contains(&sent.began_us))
    };
    let lone_faults =
        parsed.faults.iter().filter(|injected| parsed.setup.acks == Acks::All && !injected.majority.is_empty());
    let deposing_faults = Vec::from_iter(
        lone_faults.filter(|injected| matches!(injected.nodes[..], [node] if was_leading(node, injected.began_us))),
    );
    findings.require("deduplicated retries", parsed.deduplicated_retries(), deposing_faults.len().min(1));
    let was_leader_isolated = deposing_faults.iter().any(|injected| !injected.minority.is_empty());
    findings.require_at_end("truncated probes", parsed.truncated_probes(), was_leader_isolated.into());
}
