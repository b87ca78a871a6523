//! A consumer group that commits what it has read while its members come and go, and every node is asked for its
//! offsets.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use kafka_protocol::messages::OffsetFetchRequest;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::{Offset, TopicPartitionList};
use serde::{Deserialize, Serialize};

use super::{Workload, WorkloadTopic};
use crate::Node;
use crate::checker::{Anomaly, AnomalyCause, Findings, KnownOffset, OffsetFloors, ParsedHistory};
use crate::clients::consumer::RecordingConsumer;
use crate::clients::socket::{NodeSocket, protocol_string};
use crate::clients::{ReadMode, producer};
use crate::history::{HistoryEntry, HistoryEvent, Micros, OperationOutcome};
use crate::observer::COORDINATOR;
use crate::run::{Run, wait_until};

pub const WORKLOAD: Workload = Workload { name: "groups", topics: &[TOPIC], start, finish, check };
const TOPIC: WorkloadTopic = WorkloadTopic { name: "groups", partitions: 3, settings: &[] };
const MIN_COMMITS: usize = 20;

const LOST_COMMIT: Anomaly = Anomaly {
    name: "lost-commit",
    meaning: "At the end the group's offset is older than one that was acknowledged or shown.",
    cause: AnomalyCause::Loss,
};
const STALE_COMMIT: Anomaly = Anomaly {
    name: "stale-commit",
    meaning: "A node gave an older offset for the group than was acknowledged or shown before it was asked.",
    cause: AnomalyCause::StaleLeader,
};
const PHANTOM_COMMIT: Anomaly = Anomaly {
    name: "phantom-commit",
    meaning: "A node gave an offset that nobody had committed.",
    cause: AnomalyCause::Bug,
};
const GROUP_SKIP: Anomaly = Anomaly {
    name: "group-skip",
    meaning: "The group has moved past a record that none of its members was given.",
    cause: AnomalyCause::Loss,
};

/// librdkafka retries a commit, so no error is a definite failure.
#[derive(Serialize, Deserialize)]
struct CommitAttempt {
    client: String,
    partition: String,
    offset: i64,
    began_us: Micros,
    outcome: OperationOutcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl HistoryEvent for CommitAttempt {
    const KIND: &str = "commit";
}

/// A node's answer for the group's offset, which is -1 if there is none.
#[derive(Serialize, Deserialize)]
struct FetchedOffset {
    via: Node,
    partition: String,
    offset: i64,
    began_us: Micros,
    #[serde(default)]
    is_final: bool,
}

impl HistoryEvent for FetchedOffset {
    const KIND: &str = "committed";
}

fn start(run: &Arc<Run>) {
    run.spawn_client(|run| producer::write(run, "feeder", &TOPIC));
    run.spawn_client(|run| consume(run, "resident", || true));
    run.spawn_client(|run| {
        (1..).take_while(|_| run.is_under_load()).try_for_each(|visit| {
            let leaves = Instant::now() + Duration::from_millis(fastrand::u64(3000..12_000));
            consume(run, &format!("visitor.{visit}"), || Instant::now() < leaves)
        })
    });
    for node in run.setup.node_ids() {
        run.spawn_client(move |run| {
            let mut socket = NodeSocket::to(run, node);
            while run.is_under_load() {
                fetch_offsets(run, &mut socket, node, false);
                sleep(Duration::from_millis(100));
            }
            Ok(())
        });
    }
    // A group takes a while to form, and the first fault should find it at work.
    wait_until(run.setup.recovery_timeout(), || run.observed.lock().has_acknowledged_since(COORDINATOR, 0));
}

fn consume(run: &Run, name: &str, stays: impl Fn() -> bool) -> Result<()> {
    let mut member = RecordingConsumer::new(run, name, &TOPIC, ReadMode::Subscribed)?;
    while run.is_under_load() && stays() {
        let (positions, mut offsets) = (member.poll(), TopicPartitionList::new());
        // One partition at a time, since the outcome of a commit of several says nothing of each.
        let Some((index, offset)) = fastrand::choice(positions) else { continue };
        offsets.add_partition_offset(TOPIC.name, index, Offset::Offset(offset))?;
        let began_us = run.history.now();
        let error = member.consumer.commit(&offsets, CommitMode::Sync).err().map(|error| error.to_string());
        let outcome = if error.is_none() { OperationOutcome::Ok } else { OperationOutcome::Unknown };
        let (client, partition) = (name.to_owned(), TOPIC.partition_name(index));
        run.history.record(&CommitAttempt { client, partition, offset, began_us, outcome, error });
        if outcome == OperationOutcome::Ok {
            run.observed.lock().record_acknowledgement(COORDINATOR, began_us);
        }
    }
    Ok(())
}

/// Returns whether the node answered as the coordinator.
fn fetch_offsets(run: &Run, socket: &mut NodeSocket, via: Node, is_final: bool) -> bool {
    let topic = OffsetFetchRequestTopic::default().with_name(protocol_string(TOPIC.name));
    let topic = topic.with_partition_indexes((0..TOPIC.partitions).collect());
    let request =
        OffsetFetchRequest::default().with_group_id(protocol_string(TOPIC.name)).with_topics(Some(vec![topic]));
    let began_us = run.history.now();
    let Some(response) = socket.call(&request, 7).ok().filter(|response| response.error_code == 0) else {
        return false;
    };
    for answer in response.topics.iter().flat_map(|topic| &topic.partitions).filter(|answer| answer.error_code == 0) {
        let (partition, offset) = (TOPIC.partition_name(answer.partition_index), answer.committed_offset);
        run.history.record(&FetchedOffset { via, partition, offset, began_us, is_final });
    }
    true
}

fn finish(run: &Run) -> Result<()> {
    let ask = |node| fetch_offsets(run, &mut NodeSocket::to(run, node), node, true);
    wait_until(run.setup.recovery_timeout(), || run.setup.node_ids().any(ask));
    Ok(())
}

fn check(case: &ParsedHistory, findings: &mut Findings) -> Result<()> {
    let (commits, answers) = (case.history.entries::<CommitAttempt>()?, case.history.entries::<FetchedOffset>()?);
    findings.require(
        "acknowledged commits",
        commits.iter().filter(|commit| commit.outcome == OperationOutcome::Ok).count(),
        MIN_COMMITS,
    );
    findings.require_at_end(
        "final answers for the group's offsets",
        answers.iter().filter(|answer| answer.is_final).count(),
        1,
    );
    check_fetched_offsets(&commits, &answers, findings);
    check_no_record_is_skipped(case, &commits, findings);
    Ok(())
}

fn check_fetched_offsets(
    commits: &[HistoryEntry<CommitAttempt>],
    answers: &[HistoryEntry<FetchedOffset>],
    findings: &mut Findings,
) {
    let acknowledged = commits.iter().filter(|commit| commit.outcome == OperationOutcome::Ok);
    let floors = OffsetFloors::new(
        (acknowledged.map(|commit| KnownOffset::new(commit, &commit.partition, commit.offset)))
            .chain(answers.iter().map(|answer| KnownOffset::new(answer, &answer.partition, answer.offset))),
    );
    let mut by_offset = BTreeMap::<_, Vec<_>>::new();
    commits.iter().for_each(|commit| by_offset.entry((&commit.partition, commit.offset)).or_default().push(commit));
    for answer in answers {
        let FetchedOffset { via, partition, offset, began_us, is_final } = &**answer;
        let sources = |offset| {
            let commits = by_offset.get(&(partition, offset)).into_iter().flatten();
            commits.filter(|commit| commit.began_us < answer.at && commit.outcome != OperationOutcome::Failed)
        };
        if *offset != -1 && sources(*offset).next().is_none() {
            findings.add(
                &PHANTOM_COMMIT,
                format!("node {via} gave the offset {offset} for {partition}"),
                [answer.line],
            );
        } else if let Some(floor) = floors.highest_before(partition, *began_us).filter(|floor| floor.offset > *offset) {
            // A lower offset is rightly given if its commit may have taken effect after the higher one's.
            let higher_began = sources(floor.offset).map(|commit| commit.began_us).min().unwrap_or(0);
            if !sources(*offset).any(|commit| commit.outcome == OperationOutcome::Unknown || commit.at > higher_began) {
                let text =
                    format!("the offset for {partition} was {}, and node {via} then gave {offset}", floor.offset);
                findings.add(if *is_final { &LOST_COMMIT } else { &STALE_COMMIT }, text, [floor.line, answer.line]);
            }
        }
    }
}

fn check_no_record_is_skipped(case: &ParsedHistory, commits: &[HistoryEntry<CommitAttempt>], findings: &mut Findings) {
    let given: BTreeSet<_> =
        case.polled_by(ReadMode::Subscribed).map(|(poll, offset, _)| (&poll.partition, offset)).collect();
    for (poll, offset, _) in
        case.polled_by(ReadMode::Final).filter(|(poll, offset, _)| !given.contains(&(&poll.partition, *offset)))
    {
        let is_past =
            |commit: &&HistoryEntry<CommitAttempt>| commit.partition == poll.partition && commit.offset > offset;
        if let Some(commit) = commits.iter().find(is_past) {
            let text =
                format!("offset {offset} of {} was never given, yet {} was committed", poll.partition, commit.offset);
            findings.add(&GROUP_SKIP, text, [commit.line, poll.line]);
        }
    }
}
