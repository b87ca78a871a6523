//! `floodmark groups reset`: moves the offsets of a group that has no members. Those of a share group are its start
//! offsets.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use clap::Args;
use floodmark_client::{Client, StartAt, TopicPartition};
use serde_json::json;

use crate::cli::connect::ConnectionArgs;
use crate::cli::output::{format_list, format_table};
use crate::cli::{Confirmation, time};

// The arguments of `floodmark groups reset`.
#[derive(Args)]
pub struct ResetArgs {
    /// The group's id
    pub group: String,
    /// The topic [default: every partition in which the group has an offset]
    #[arg(long)]
    topic: Option<String>,
    /// A partition of the topic. May be repeated [default: all]
    #[arg(long = "partition", short, value_name = "PARTITION", requires = "topic")]
    partitions: Vec<i32>,
    #[command(flatten)]
    target: ResetTarget,
    /// If the group does not exist, create it as a share group
    #[arg(long)]
    pub share: bool,
    /// Show the new offsets, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    confirmation: Confirmation,
}

// Where to move the offsets. Exactly one of these flags is given.
#[derive(Args)]
#[group(required = true, multiple = false)]
struct ResetTarget {
    /// Reset to the oldest record
    #[arg(long)]
    to_earliest: bool,
    /// Reset to the end, skipping all unread records
    #[arg(long)]
    to_latest: bool,
    /// Reset to this offset
    #[arg(long, value_name = "OFFSET", value_parser = clap::value_parser!(i64).range(0..))]
    to_offset: Option<i64>,
    /// Reset to the first record from a time: 2026-03-01T09:30:00Z, Unix seconds or milliseconds, or a duration ago,
    /// such as 15m
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    to_time: Option<i64>,
    /// Move forward by this many offsets, or back if it is negative
    #[arg(long, value_name = "COUNT", allow_negative_numbers = true)]
    shift_by: Option<i64>,
}

impl ResetArgs {
    pub async fn run(self, connection: &ConnectionArgs, client: &Client, is_share_group: bool) -> Result<()> {
        let Self { group, topic, partitions, .. } = &self;
        let old_offsets = if is_share_group {
            client.share_start_offsets(group).await?
        } else {
            client.committed_offsets(group).await?
        };
        let topic_partitions = match topic {
            None => Vec::from_iter(old_offsets.keys().cloned()),
            Some(topic) if partitions.is_empty() => {
                let metadata = client.fetch_topic_metadata(topic).await?;
                metadata.partitions.keys().map(|&index| TopicPartition::new(topic, index)).collect()
            }
            Some(topic) => partitions.iter().map(|&index| TopicPartition::new(topic, index)).collect(),
        };
        ensure!(!topic_partitions.is_empty(), "the group {group:?} has no offsets, so name a --topic");
        let mut new_offsets = BTreeMap::new();
        for same_topic in topic_partitions.chunk_by(|one, next| one.topic == next.topic) {
            new_offsets.extend(self.target.resolve(client, same_topic, &old_offsets).await?);
        }
        let rows = new_offsets.iter().map(|(topic_partition, offset)| {
            [topic_partition.to_string(), format_list(old_offsets.get(topic_partition)), offset.to_string()]
        });
        let mut plan = format_table(["PARTITION", "FROM", "TO"], rows);
        if let Some(time) = self.target.to_time {
            plan += &format!("\nThese are the first records from {}.", time::describe(time));
        }
        if is_share_group && !old_offsets.is_empty() {
            plan += "\nThe group forgets which later records it has finished, and how often it has delivered each.";
        }
        connection.print_preview(&plan)?;
        if !self.dry_run {
            self.confirmation.require(&format!("Reset the offsets of {group:?}?"))?;
            if is_share_group {
                client.set_share_start_offsets(group, &new_offsets).await?;
            } else {
                client.commit_offsets(group, &new_offsets).await?;
            }
        }
        let offsets = new_offsets.iter().map(|(topic_partition, to)| {
            let TopicPartition { topic, partition } = topic_partition;
            json!({ "topic": topic, "partition": partition, "from": old_offsets.get(topic_partition), "to": to })
        });
        let outcome = if self.dry_run { "Nothing was changed." } else { "The offsets are reset." };
        connection.print_result(
            &json!({ "group": group, "offsets": Vec::from_iter(offsets), "executed": !self.dry_run }),
            outcome,
        )
    }
}

impl ResetTarget {
    /// Computes the new offset of each partition, limited to the range of its log. All of `topic_partitions` must
    /// belong to one topic.
    async fn resolve(
        &self,
        client: &Client,
        topic_partitions: &[TopicPartition],
        committed: &BTreeMap<TopicPartition, i64>,
    ) -> Result<Vec<(TopicPartition, i64)>> {
        let indexes = Vec::from_iter(topic_partitions.iter().map(|topic_partition| topic_partition.partition));
        let look_up = async |start| client.resolve_offsets(&topic_partitions[0].topic, &indexes, start).await;
        let at_time = match self.to_time {
            Some(time) => Some(look_up(StartAt::Time(time)).await?),
            None => None,
        };
        let starts = look_up(StartAt::Earliest).await?;
        let ends = look_up(StartAt::Latest).await?;
        let resolve = |topic_partition: &TopicPartition| {
            let wanted = match (&at_time, self.shift_by) {
                (Some(offsets), _) => offsets[&topic_partition.partition],
                (_, Some(count)) => committed
                    .get(topic_partition)
                    .with_context(|| format!("{topic_partition} has no offset to shift"))?
                    .saturating_add(count),
                _ => self.to_offset.unwrap_or(if self.to_earliest { 0 } else { i64::MAX }),
            };
            Ok((
                topic_partition.clone(),
                wanted.max(starts[&topic_partition.partition]).min(ends[&topic_partition.partition]),
            ))
        };
        topic_partitions.iter().map(resolve).collect()
    }
}
