//! How far a group is behind in each partition.

use std::collections::BTreeSet;

use anyhow::Result;
use floodmark_client::{Client, GroupListing, ShareOffset, StartAt, TopicPartition};
use floodmark_inspection::time::format_span;
use floodmark_inspection::{GroupPosition, MemberName, QueueView};
use floodmark_wire::printable;
use serde::Serialize;

use super::queues::format_queues;
use crate::cli::output::{format_list, format_table, print_stderr};

/// One group's lag in one partition. `--json` prints it in its serialized form.
#[derive(Serialize)]
pub struct Lag {
    pub group: String,
    #[serde(flatten)]
    pub topic_partition: TopicPartition,
    /// `None` in an assigned partition with no commit yet. For a share group, this is its start offset.
    pub committed: Option<i64>,
    /// The partition's end offset. This and the lags are `None` while the partition has no leader.
    pub end: Option<i64>,
    lag: Option<i64>,
    /// The age of the oldest unread record.
    lag_seconds: Option<f64>,
    /// The id of the member that is assigned the partition.
    member: Option<String>,
    /// Only a share group on Floodmark has this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<Box<QueueView>>,
    /// How many offsets were deleted before the group read them.
    #[serde(skip)]
    missed: i64,
    #[serde(skip)]
    client_id: Option<String>,
}

impl Lag {
    pub fn new(group: &str, position: &GroupPosition, owner: Option<&MemberName>) -> Self {
        Self {
            group: group.to_owned(),
            topic_partition: TopicPartition::new(&position.topic, position.partition.index),
            committed: position.committed.map(|offset| offset.0),
            end: position.log.map(|log| log.high_watermark.0),
            lag: position.lag(),
            lag_seconds: position.lag_ms.map(|ms| ms as f64 / 1000.0),
            member: owner.map(|owner| owner.id.clone()),
            queue: position.queue.clone(),
            missed: position.missed(),
            client_id: owner.map(|owner| owner.client_id.clone()),
        }
    }

    pub fn format_age(&self) -> String {
        format_list(self.lag_seconds.map(|seconds| format_span((seconds * 1000.0) as i64)))
    }
}

/// Works out the lag in records through Kafka's protocol alone, which is all that Apache Kafka allows.
pub async fn fetch_from_offsets(client: &Client, listing: &GroupListing) -> Result<Vec<Lag>> {
    let group = &listing.group;
    let entry = |topic_partition, committed, lag| Lag {
        group: group.clone(),
        topic_partition,
        committed,
        end: None,
        lag,
        lag_seconds: None,
        member: None,
        queue: None,
        missed: 0,
        client_id: None,
    };
    let mut lags = Vec::new();
    if listing.is_share_group() {
        for (topic_partition, ShareOffset { start, lag }) in client.describe_share_offsets(group).await? {
            lags.push(entry(topic_partition, start, lag));
        }
    } else {
        for (topic_partition, committed) in client.committed_offsets(group).await? {
            lags.push(entry(topic_partition, Some(committed), None));
        }
    }
    for same_topic in lags.chunk_by_mut(|one, other| one.topic_partition.topic == other.topic_partition.topic) {
        let topic = client.fetch_topic_metadata(&same_topic[0].topic_partition.topic).await?;
        let has_leader = |index: &i32| topic.partitions.get(index).is_some_and(|info| info.leader.is_some());
        let with_leader =
            Vec::from_iter(same_topic.iter().map(|entry| entry.topic_partition.partition).filter(has_leader));
        let ends = client.resolve_offsets(&topic.name, &with_leader, StartAt::Latest).await?;
        for entry in same_topic {
            entry.end = ends.get(&entry.topic_partition.partition).copied();
            // A share group may have finished records past its start offset, so only the broker knows its lag.
            if !listing.is_share_group() {
                entry.lag = entry.end.zip(entry.committed).map(|(end, committed)| (end - committed).max(0));
            }
        }
    }
    Ok(lags)
}

/// Says what the numbers alone would hide.
pub fn print_warnings(lags: &[Lag]) {
    let unmeasured = lags.iter().filter(|entry| entry.end.is_none()).map(|entry| &entry.topic_partition);
    for topic_partition in BTreeSet::from_iter(unmeasured) {
        print_stderr(format_args!("warning: {topic_partition} has no leader that answers, so its lag is not known"));
    }
    for Lag { group, topic_partition, committed, end, queue, missed, .. } in lags {
        if let Some(problem) = queue.as_ref().and_then(|queue| queue.dead_letter_problem.as_ref()) {
            print_stderr(format_args!("warning: dead letters of {group:?} from {topic_partition} wait {problem}"));
        }
        if *missed > 0 {
            print_stderr(format_args!(
                "warning: {missed} offsets of {topic_partition} were deleted before {group:?} read them"
            ));
        } else if end.is_some() && committed > end {
            print_stderr(format_args!(
                "warning: {group:?} has committed past the end of {topic_partition}, and may skip records"
            ));
        }
    }
}

/// A table of the consumer groups' partitions, and one of the share groups' queues.
pub fn format_lags(lags: &[Lag]) -> String {
    let row = |entry: &Lag| {
        [
            printable(&entry.group),
            entry.topic_partition.to_string(),
            format_list(entry.committed),
            format_list(entry.end),
            format_list(entry.lag),
            entry.format_age(),
            format_list(entry.client_id.as_deref().map(printable)),
        ]
    };
    let rows = Vec::from_iter(lags.iter().filter(|entry| entry.queue.is_none()).map(row));
    let queues = format_queues(lags);
    let mut tables = Vec::new();
    if !rows.is_empty() || queues.is_none() {
        tables.push(format_table(["GROUP", "PARTITION", "COMMITTED", "END", "LAG", "BEHIND", "CLIENT ID"], rows));
    }
    tables.extend(queues);
    tables.join("\n\n")
}
