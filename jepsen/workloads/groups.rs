//! The `groups` workload: a consumer group commits what it has read while members join and leave. Meanwhile every node
//! is asked directly for the group's offsets.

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

pub const WORKLOAD: Workload = Workload { name: "groups", topics: &[TOPIC], start, settle: |_| (), finish, check };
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

/// An offset commit. librdkafka retries commits, so an error never proves that one has failed.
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

/// The group's offset for one partition, from a node's OffsetFetch response. It is -1 if there is none.
#[derive(Serialize, Deserialize)]
struct FetchedOffset {
    via: Node,
    partition: String,
    offset: i64,
    began_us: Micros,
    /// Whether the offset was fetched at the end, after the cluster had healed.
    #[serde(default)]
    is_final: bool,
}

impl HistoryEvent for FetchedOffset {
    const KIND: &str = "committed";
}

fn start(run: &Arc<Run>) {
    run.spawn_client("feeder", |run| producer::write(run, "feeder", &TOPIC));
    run.spawn_client("resident", |run| consume(run, "resident", || true));
    run.spawn_client("visitor", |run| {
        // A series of short-lived members causes rebalances.
        for number in (1..).take_while(|_| run.is_under_load()) {
            let leaves_at = Instant::now() + Duration::from_millis(fastrand::u64(3000..12_000));
            consume(run, &format!("visitor.{number}"), || Instant::now() < leaves_at)?;
        }
        Ok(())
    });
    for node in run.setup.node_ids() {
        run.spawn_client(&format!("commit-probe-{node}"), move |run| {
            let mut socket = NodeSocket::to(run, node);
            while run.is_under_load() {
                fetch_offsets(run, &mut socket, node, false);
                sleep(Duration::from_millis(100));
            }
            Ok(())
        });
    }
    // A group takes a while to form, and it should be committing when the first fault begins.
    wait_until(run.setup.recovery_timeout(), || run.observed.lock().has_acknowledged_since(COORDINATOR, 0));
}

/// Polls and commits as a member of the group, for as long as `stays` returns true.
fn consume(run: &Run, name: &str, stays: impl Fn() -> bool) -> Result<()> {
    let mut member = RecordingConsumer::new(run, name, &TOPIC, ReadMode::Subscribed)?;
    while run.is_under_load() && stays() {
        let positions = member.poll();
        let mut offsets = TopicPartitionList::new();
        // Commit one partition at a time, since the outcome of a commit of several does not tell the outcome for each.
        let Some((index, offset)) = fastrand::choice(positions) else { continue };
        offsets.add_partition_offset(TOPIC.name, index, Offset::Offset(offset))?;
        let began_us = run.history.now();
        let mut attempt = CommitAttempt {
            client: name.to_owned(),
            partition: TOPIC.partition_name(index),
            offset,
            began_us,
            outcome: OperationOutcome::Unknown,
            error: None,
        };
        let key = run.next_value();
        run.history.begin(key, &attempt);
        match member.consumer.commit(&offsets, CommitMode::Sync) {
            Ok(()) => attempt.outcome = OperationOutcome::Ok,
            Err(error) => attempt.error = Some(error.to_string()),
        }
        run.history.end(key, &attempt);
        if attempt.outcome == OperationOutcome::Ok {
            run.observed.lock().record_acknowledgement(COORDINATOR, began_us);
        }
    }
    Ok(())
}

/// Sends OffsetFetch to one node and records the offsets. Returns whether the node responded as the coordinator.
fn fetch_offsets(run: &Run, socket: &mut NodeSocket, via: Node, is_final: bool) -> bool {
    let topic = OffsetFetchRequestTopic::default().with_name(protocol_string(TOPIC.name));
    let topic = topic.with_partition_indexes((0..TOPIC.partitions).collect());
    let request =
        OffsetFetchRequest::default().with_group_id(protocol_string(TOPIC.name)).with_topics(Some(vec![topic]));
    let began_us = run.history.now();
    let Some(response) = socket.call(&request, 7).ok().filter(|response| response.error_code == 0) else {
        return false;
    };
    let results = response.topics.iter().flat_map(|topic| &topic.partitions);
    for result in results.filter(|result| result.error_code == 0) {
        let partition = TOPIC.partition_name(result.partition_index);
        let offset = result.committed_offset;
        run.history.record(&FetchedOffset { via, partition, offset, began_us, is_final });
    }
    true
}

fn finish(run: &Run) -> Result<()> {
    let fetch_from = |node| fetch_offsets(run, &mut NodeSocket::to(run, node), node, true);
    wait_until(run.setup.recovery_timeout(), || run.setup.node_ids().any(fetch_from));
    Ok(())
}

fn check(parsed: &ParsedHistory, findings: &mut Findings) -> Result<()> {
    let commits = parsed.history.entries::<CommitAttempt>()?;
    let responses = parsed.history.entries::<FetchedOffset>()?;
    findings.require(
        "acknowledged commits",
        commits.iter().filter(|commit| commit.outcome == OperationOutcome::Ok).count(),
        MIN_COMMITS,
    );
    findings.require_at_end(
        "final answers for the group's offsets",
        responses.iter().filter(|response| response.is_final).count(),
        1,
    );
    check_fetched_offsets(&commits, &responses, findings);
    check_no_record_is_skipped(parsed, &commits, findings);
    Ok(())
}

/// Checks that each fetched offset was committed by somebody, and is not older than one that was already known.
fn check_fetched_offsets(
    commits: &[HistoryEntry<CommitAttempt>],
    responses: &[HistoryEntry<FetchedOffset>],
    findings: &mut Findings,
) {
    let acknowledged = commits.iter().filter(|commit| commit.outcome == OperationOutcome::Ok);
    let from_commits = acknowledged.map(|commit| KnownOffset::new(commit, &commit.partition, commit.offset));
    let from_responses =
        responses.iter().map(|response| KnownOffset::new(response, &response.partition, response.offset));
    let floors = OffsetFloors::new(from_commits.chain(from_responses));
    let mut by_offset = BTreeMap::<_, Vec<_>>::new();
    for commit in commits {
        by_offset.entry((&commit.partition, commit.offset)).or_default().push(commit);
    }
    for response in responses {
        let FetchedOffset { via, partition, offset, began_us, is_final } = &**response;
        // The commits that could be the source of an offset in this response.
        let sources = |offset| {
            let commits = by_offset.get(&(partition, offset)).into_iter().flatten();
            commits.filter(|commit| commit.began_us < response.at && commit.outcome != OperationOutcome::Failed)
        };
        if *offset != -1 && sources(*offset).next().is_none() {
            findings.add(
                &PHANTOM_COMMIT,
                format!("node {via} gave the offset {offset} for {partition}"),
                [response.line],
            );
        } else if let Some(floor) = floors.highest_before(partition, *began_us).filter(|floor| floor.offset > *offset) {
            // A lower offset is legal if its commit may have taken effect after the commit of the higher one.
            let higher_began = sources(floor.offset).map(|commit| commit.began_us).min().unwrap_or(0);
            if !sources(*offset).any(|commit| commit.outcome == OperationOutcome::Unknown || commit.at > higher_began) {
                let text =
                    format!("the offset for {partition} was {}, and node {via} then gave {offset}", floor.offset);
                findings.add(if *is_final { &LOST_COMMIT } else { &STALE_COMMIT }, text, [floor.line, response.line]);
            }
        }
    }
}

/// Checks that the group has committed no offset past a record that none of its members received.
fn check_no_record_is_skipped(
    parsed: &ParsedHistory,
    commits: &[HistoryEntry<CommitAttempt>],
    findings: &mut Findings,
) {
    let received: BTreeSet<_> =
        parsed.polled_by(ReadMode::Subscribed).map(|(poll, offset, _)| (&poll.partition, offset)).collect();
    for (poll, offset, _) in
        parsed.polled_by(ReadMode::Final).filter(|(poll, offset, _)| !received.contains(&(&poll.partition, *offset)))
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
