//! `floodmark groups`: lists consumer groups, shows their lag, resets their offsets, and deletes them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use floodmark_client::{Client, GroupListing, StartAt, TopicPartition};
use floodmark_metadata::OFFSETS_TOPIC;
use serde::Serialize;
use serde_json::json;

use super::connect::ConnectionArgs;
use super::output::{format_list, format_table};
use super::{Confirmation, coordinators, print_stderr, time};

/// List consumer groups, show their lag, reset their offsets, and delete them.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark groups lag billing")]
pub struct GroupsCommand {
    #[command(subcommand)]
    action: GroupsAction,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Subcommand)]
enum GroupsAction {
    /// List the groups, with their states
    #[command(after_help = "Example:\n  floodmark groups list")]
    List,
    /// Show how far each committed offset is behind the end of its partition
    #[command(visible_alias = "describe", after_help = "Example:\n  floodmark groups lag billing")]
    Lag {
        /// The groups [default: all]
        groups: Vec<String>,
    },
    /// Set the offsets of a group that has no members. An offset that is out of range is moved to the partition's start
    /// or end
    #[command(after_help = "Example:\n  floodmark groups reset billing --topic orders --to-time 2h --dry-run")]
    Reset(ResetArgs),
    /// Delete a group that has no members, with its offsets
    #[command(after_help = "Example:\n  floodmark groups delete billing --yes")]
    Delete {
        /// The group's id
        group: String,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

// The arguments of `floodmark groups reset`.
#[derive(Args)]
struct ResetArgs {
    /// The group's id
    group: String,
    /// The topic [default: every partition in which the group has an offset]
    #[arg(long)]
    topic: Option<String>,
    /// A partition of the topic. May be repeated [default: all]
    #[arg(long = "partition", short, value_name = "PARTITION", requires = "topic")]
    partitions: Vec<i32>,
    #[command(flatten)]
    target: ResetTarget,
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

/// One group's lag in one partition. `--json` prints it in its serialized form.
#[derive(Serialize)]
struct Lag {
    group: String,
    #[serde(flatten)]
    topic_partition: TopicPartition,
    committed: i64,
    /// The partition's end offset. This and `lag` are `None` while the partition has no leader.
    end: Option<i64>,
    lag: Option<i64>,
}

impl GroupsCommand {
    pub async fn run(self) -> Result<()> {
        let connection = &self.connection;
        let client = connection.connect().await?;
        let listed = client.list_groups().await?;
        let find = |name: &str| {
            listed.iter().find(|listing| listing.group == name).with_context(|| format!("there is no group {name:?}"))
        };
        match self.action {
            GroupsAction::List => {
                let row = |GroupListing { group, coordinator, protocol, state }: &GroupListing| {
                    [group.escape_debug().to_string(), coordinator.to_string(), protocol.clone(), state.clone()]
                };
                connection.print_result(
                    &listed,
                    format_table(["GROUP", "COORDINATOR", "PROTOCOL", "STATE"], listed.iter().map(row)),
                )?;
                coordinators::require_all_available(&client, OFFSETS_TOPIC, "groups").await
            }
            GroupsAction::Lag { groups } => {
                let selected = if groups.is_empty() {
                    listed.iter().collect()
                } else {
                    groups.iter().map(|name| find(name)).collect::<Result<Vec<_>>>()?
                };
                let lags = fetch_lags(&client, &selected).await?;
                let unmeasured = BTreeSet::from_iter(
                    lags.iter().filter(|entry| entry.end.is_none()).map(|entry| &entry.topic_partition),
                );
                for topic_partition in unmeasured {
                    print_stderr(format_args!("warning: {topic_partition} has no leader, so its lag is not known"));
                }
                let row = |entry: &Lag| {
                    [
                        entry.group.escape_debug().to_string(),
                        entry.topic_partition.to_string(),
                        entry.committed.to_string(),
                        format_list(entry.end),
                        format_list(entry.lag),
                    ]
                };
                connection.print_result(
                    &lags,
                    format_table(["GROUP", "PARTITION", "COMMITTED", "END", "LAG"], lags.iter().map(row)),
                )?;
                if groups.is_empty() {
                    coordinators::require_all_available(&client, OFFSETS_TOPIC, "groups").await?;
                }
                Ok(())
            }
            GroupsAction::Reset(reset) => {
                ensure!(!reset.group.is_empty(), "the group's name is empty");
                match find(&reset.group) {
                    Ok(group) => require_empty(group)?,
                    Err(not_found) => print_stderr(format_args!("note: {not_found} yet, so a reset creates it")),
                }
                reset.run(connection, &client).await
            }
            GroupsAction::Delete { group, confirmation } => {
                require_empty(find(&group)?)?;
                confirmation.require(&format!("Delete the group {group:?} and its offsets?"))?;
                client.delete_group(&group).await?;
                connection.print_result(
                    &json!({ "group": group, "deleted": true }),
                    format!("Deleted group {}.", group.escape_debug()),
                )
            }
        }
    }
}

fn require_empty(GroupListing { group, state, .. }: &GroupListing) -> Result<()> {
    ensure!(state == "Empty", "the group {group:?} is {state}; stop its consumers first");
    Ok(())
}

async fn fetch_lags(client: &Client, groups: &[&GroupListing]) -> Result<Vec<Lag>> {
    let mut lags = Vec::new();
    for GroupListing { group, .. } in groups {
        let offsets = Vec::from_iter(client.committed_offsets(group).await?);
        for same_topic in offsets.chunk_by(|(one, _), (other, _)| one.topic == other.topic) {
            let topic = client.fetch_topic_metadata(&same_topic[0].0.topic).await?;
            let has_leader = |index: &i32| topic.partitions.get(index).is_some_and(|info| info.leader.is_some());
            let with_leader = Vec::from_iter(
                same_topic.iter().map(|(topic_partition, _)| topic_partition.partition).filter(has_leader),
            );
            let ends = client.resolve_offsets(&topic.name, &with_leader, StartAt::Latest).await?;
            lags.extend(same_topic.iter().cloned().map(|(topic_partition, committed)| {
                let end = ends.get(&topic_partition.partition).copied();
                Lag { group: group.clone(), topic_partition, committed, end, lag: end.map(|end| end - committed) }
            }));
        }
    }
    Ok(lags)
}

impl ResetArgs {
    async fn run(self, connection: &ConnectionArgs, client: &Client) -> Result<()> {
        let Self { group, topic, partitions, .. } = &self;
        let old_offsets = client.committed_offsets(group).await?;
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
        connection.print_preview(&plan)?;
        if !self.dry_run {
            self.confirmation.require(&format!("Reset the offsets of {group:?}?"))?;
            client.commit_offsets(group, &new_offsets).await?;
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
