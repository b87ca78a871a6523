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

use super::{Topic, Workload};
use crate::Node;
use crate::checker::{Anomaly, Case, Cause, Findings, Floors, Mark};
use crate::clients::consumer::Reader;
use crate::clients::socket::{Socket, text};
use crate::clients::{Reading, producer};
use crate::history::{Entry, Event, Micros, Outcome};
use crate::run::{Run, wait_until};
use crate::watch::COORDINATOR;

pub const WORKLOAD: Workload = Workload { name: "groups", topics: &[TOPIC], start, finish, check };
const TOPIC: Topic = Topic { name: "groups", partitions: 3, settings: &[] };
const FEWEST_COMMITS: usize = 20;

const LOST_COMMIT: Anomaly = Anomaly {
    name: "lost-commit",
    meaning: "At the end the group's offset is older than one that was acknowledged or shown.",
    cause: Cause::Loss,
};
const STALE_COMMIT: Anomaly = Anomaly {
    name: "stale-commit",
    meaning: "A node gave an older offset for the group than was acknowledged or shown before it was asked.",
    cause: Cause::StaleLeader,
};
const PHANTOM_COMMIT: Anomaly =
    Anomaly { name: "phantom-commit", meaning: "A node gave an offset that nobody had committed.", cause: Cause::Bug };
const GROUP_SKIP: Anomaly = Anomaly {
    name: "group-skip",
    meaning: "The group has moved past a record that none of its members was given.",
    cause: Cause::Loss,
};

/// librdkafka retries a commit, so no error is a definite failure.
#[derive(Serialize, Deserialize)]
struct Commit {
    client: String,
    partition: String,
    offset: i64,
    began_us: Micros,
    outcome: Outcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl Event for Commit {
    const KIND: &str = "commit";
}

/// A node's answer for the group's offset, which is -1 if there is none.
#[derive(Serialize, Deserialize)]
struct Committed {
    via: Node,
    partition: String,
    offset: i64,
    began_us: Micros,
    #[serde(default)]
    is_final: bool,
}

impl Event for Committed {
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
            let mut socket = Socket::to(run, node);
            while run.is_under_load() {
                ask_for_offsets(run, &mut socket, node, false);
                sleep(Duration::from_millis(100));
            }
            Ok(())
        });
    }
    // A group takes a while to form, and the first fault should find it at work.
    wait_until(run.setup.patience(), || run.board.lock().has_acknowledged_since(COORDINATOR, 0));
}

fn consume(run: &Run, name: &str, stays: impl Fn() -> bool) -> Result<()> {
    let mut member = Reader::new(run, name, &TOPIC, Reading::Subscribed)?;
    while run.is_under_load() && stays() {
        let (positions, mut offsets) = (member.poll(), TopicPartitionList::new());
        // One partition at a time, since the outcome of a commit of several says nothing of each.
        let Some((index, offset)) = fastrand::choice(positions) else { continue };
        offsets.add_partition_offset(TOPIC.name, index, Offset::Offset(offset))?;
        let began_us = run.history.now();
        let error = member.consumer.commit(&offsets, CommitMode::Sync).err().map(|error| error.to_string());
        let outcome = if error.is_none() { Outcome::Ok } else { Outcome::Unknown };
        let (client, partition) = (name.to_owned(), TOPIC.partition(index));
        run.history.record(&Commit { client, partition, offset, began_us, outcome, error });
        if outcome == Outcome::Ok {
            run.board.lock().note_acknowledged(COORDINATOR, began_us);
        }
    }
    Ok(())
}

/// Returns whether the node answered as the coordinator.
fn ask_for_offsets(run: &Run, socket: &mut Socket, via: Node, is_final: bool) -> bool {
    let topic = OffsetFetchRequestTopic::default().with_name(text(TOPIC.name));
    let topic = topic.with_partition_indexes((0..TOPIC.partitions).collect());
    let request = OffsetFetchRequest::default().with_group_id(text(TOPIC.name)).with_topics(Some(vec![topic]));
    let began_us = run.history.now();
    let Some(response) = socket.call(&request, 7).ok().filter(|response| response.error_code == 0) else {
        return false;
    };
    for answer in response.topics.iter().flat_map(|topic| &topic.partitions).filter(|answer| answer.error_code == 0) {
        let (partition, offset) = (TOPIC.partition(answer.partition_index), answer.committed_offset);
        run.history.record(&Committed { via, partition, offset, began_us, is_final });
    }
    true
}

fn finish(run: &Run) -> Result<()> {
    let ask = |node| ask_for_offsets(run, &mut Socket::to(run, node), node, true);
    wait_until(run.setup.patience(), || run.setup.node_ids().any(ask));
    Ok(())
}

fn check(case: &Case, findings: &mut Findings) -> Result<()> {
    let (commits, answers) = (case.history.of::<Commit>()?, case.history.of::<Committed>()?);
    findings.require(
        "acknowledged commits",
        commits.iter().filter(|commit| commit.outcome == Outcome::Ok).count(),
        FEWEST_COMMITS,
    );
    findings.require_at_end(
        "final answers for the group's offsets",
        answers.iter().filter(|answer| answer.is_final).count(),
        1,
    );
    check_answers(&commits, &answers, findings);
    check_coverage(case, &commits, findings);
    Ok(())
}

fn check_answers(commits: &[Entry<Commit>], answers: &[Entry<Committed>], findings: &mut Findings) {
    let acknowledged = commits.iter().filter(|commit| commit.outcome == Outcome::Ok);
    let floors = Floors::new(
        (acknowledged.map(|commit| Mark::new(commit, &commit.partition, commit.offset)))
            .chain(answers.iter().map(|answer| Mark::new(answer, &answer.partition, answer.offset))),
    );
    let mut by_offset = BTreeMap::<_, Vec<_>>::new();
    commits.iter().for_each(|commit| by_offset.entry((&commit.partition, commit.offset)).or_default().push(commit));
    for answer in answers {
        let Committed { via, partition, offset, began_us, is_final } = &**answer;
        let sources = |offset| {
            let commits = by_offset.get(&(partition, offset)).into_iter().flatten();
            commits.filter(|commit| commit.began_us < answer.at && commit.outcome != Outcome::Failed)
        };
        if *offset != -1 && sources(*offset).next().is_none() {
            findings.add(
                &PHANTOM_COMMIT,
                format!("node {via} gave the offset {offset} for {partition}"),
                [answer.line],
            );
        } else if let Some(floor) = floors.before(partition, *began_us).filter(|floor| floor.offset > *offset) {
            // A lower offset is rightly given if its commit may have taken effect after the higher one's.
            let higher_began = sources(floor.offset).map(|commit| commit.began_us).min().unwrap_or(0);
            if !sources(*offset).any(|commit| commit.outcome == Outcome::Unknown || commit.at > higher_began) {
                let text =
                    format!("the offset for {partition} was {}, and node {via} then gave {offset}", floor.offset);
                findings.add(if *is_final { &LOST_COMMIT } else { &STALE_COMMIT }, text, [floor.line, answer.line]);
            }
        }
    }
}

fn check_coverage(case: &Case, commits: &[Entry<Commit>], findings: &mut Findings) {
    let given: BTreeSet<_> =
        case.polled_by(Reading::Subscribed).map(|(poll, offset, _)| (&poll.partition, offset)).collect();
    for (poll, offset, _) in
        case.polled_by(Reading::Final).filter(|(poll, offset, _)| !given.contains(&(&poll.partition, *offset)))
    {
        let is_past = |commit: &&Entry<Commit>| commit.partition == poll.partition && commit.offset > offset;
        if let Some(commit) = commits.iter().find(is_past) {
            let text =
                format!("offset {offset} of {} was never given, yet {} was committed", poll.partition, commit.offset);
            findings.add(&GROUP_SKIP, text, [commit.line, poll.line]);
        }
    }
}
