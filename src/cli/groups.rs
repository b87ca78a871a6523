//! `floodmark groups`.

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
    connect: ConnectionArgs,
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
    /// Set the offsets of a group that has no members. An offset outside a partition becomes its nearer end
    #[command(after_help = "Example:\n  floodmark groups reset billing --topic orders --to-time 2h --dry-run")]
    Reset(ResetArgs),
    /// Delete a group that has no members, with its offsets
    #[command(after_help = "Example:\n  floodmark groups delete billing --yes")]
    Delete {
        /// The group's id
        group: String,
        #[command(flatten)]
        consent: Confirmation,
    },
}

#[derive(Args)]
struct ResetArgs {
    /// The group's id
    group: String,
    /// The topic [default: wherever the group has an offset]
    #[arg(long)]
    topic: Option<String>,
    /// May be repeated [default: all]
    #[arg(long = "partition", short, value_name = "PARTITION", requires = "topic")]
    partitions: Vec<i32>,
    #[command(flatten)]
    target: ResetTarget,
    /// Show the new offsets, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    consent: Confirmation,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct ResetTarget {
    /// The oldest record
    #[arg(long)]
    to_earliest: bool,
    /// The end, skipping all that has not been read
    #[arg(long)]
    to_latest: bool,
    /// This offset
    #[arg(long, value_name = "OFFSET", value_parser = clap::value_parser!(i64).range(0..))]
    to_offset: Option<i64>,
    /// The first record from a time: 2026-03-01T09:30:00Z, Unix seconds or milliseconds, or so long ago, such as 15m
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    to_time: Option<i64>,
    /// So many records on, or back if it is negative
    #[arg(long, value_name = "COUNT", allow_negative_numbers = true)]
    shift_by: Option<i64>,
}

#[derive(Serialize)]
struct Lag {
    group: String,
    #[serde(flatten)]
    topic_partition: TopicPartition,
    committed: i64,
    /// Neither is known while the partition has no leader.
    end: Option<i64>,
    lag: Option<i64>,
}

impl GroupsCommand {
    pub async fn run(self) -> Result<()> {
        let (connect, client) = (&self.connect, self.connect.connect().await?);
        let listed = client.list_groups().await?;
        let find = |name: &str| {
            listed.iter().find(|each| each.group == name).with_context(|| format!("there is no group {name:?}"))
        };
        match self.action {
            GroupsAction::List => {
                let row = |each: &GroupListing| {
                    [
                        each.group.escape_debug().to_string(),
                        each.coordinator.to_string(),
                        each.protocol.clone(),
                        each.state.clone(),
                    ]
                };
                connect.print_result(
                    &listed,
                    format_table(["GROUP", "COORDINATOR", "PROTOCOL", "STATE"], listed.iter().map(row)),
                )?;
                coordinators::require_all_available(&client, OFFSETS_TOPIC, "groups").await
            }
            GroupsAction::Lag { groups } => {
                let chosen = if groups.is_empty() {
                    listed.iter().collect()
                } else {
                    groups.iter().map(|name| find(name)).collect::<Result<Vec<_>>>()?
                };
                let lags = fetch_lags(&client, &chosen).await?;
                let unmeasured = BTreeSet::from_iter(
                    lags.iter().filter(|each| each.end.is_none()).map(|each| &each.topic_partition),
                );
                for place in unmeasured {
                    print_stderr(format_args!("warning: {place} has no leader, so its lag is not known"));
                }
                let row = |each: &Lag| {
                    [
                        each.group.escape_debug().to_string(),
                        each.topic_partition.to_string(),
                        each.committed.to_string(),
                        format_list(each.end),
                        format_list(each.lag),
                    ]
                };
                connect.print_result(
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
                    Err(absence) => print_stderr(format_args!("note: {absence} yet, so a reset creates it")),
                }
                reset.run(connect, &client).await
            }
            GroupsAction::Delete { group, consent } => {
                require_empty(find(&group)?)?;
                consent.require(&format!("Delete the group {group:?} and its offsets?"))?;
                client.delete_group(&group).await?;
                connect.print_result(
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
        for of_topic in offsets.chunk_by(|(one, _), (other, _)| one.topic == other.topic) {
            let topic = client.fetch_topic_metadata(&of_topic[0].0.topic).await?;
            let has_leader = |index: &i32| topic.partitions.get(index).is_some_and(|info| info.leader.is_some());
            let led = Vec::from_iter(of_topic.iter().map(|(place, _)| place.partition).filter(has_leader));
            let ends = client.resolve_offsets(&topic.name, &led, StartAt::Latest).await?;
            lags.extend(of_topic.iter().cloned().map(|(place, committed)| {
                let end = ends.get(&place.partition).copied();
                Lag {
                    group: group.clone(),
                    topic_partition: place,
                    committed,
                    end,
                    lag: end.map(|end| end - committed),
                }
            }));
        }
    }
    Ok(lags)
}

impl ResetArgs {
    async fn run(self, connect: &ConnectionArgs, client: &Client) -> Result<()> {
        let (Self { group, topic, partitions, .. }, mut new) = (&self, BTreeMap::new());
        let old = client.committed_offsets(group).await?;
        let places = match topic {
            None => Vec::from_iter(old.keys().cloned()),
            Some(topic) if partitions.is_empty() => client
                .fetch_topic_metadata(topic)
                .await?
                .partitions
                .keys()
                .map(|&index| TopicPartition::new(topic, index))
                .collect(),
            Some(topic) => partitions.iter().map(|&index| TopicPartition::new(topic, index)).collect(),
        };
        ensure!(!places.is_empty(), "the group {group:?} has no offsets, so name a --topic");
        for of_topic in places.chunk_by(|one, next| one.topic == next.topic) {
            new.extend(self.target.resolve(client, of_topic, &old).await?);
        }
        let rows =
            new.iter().map(|(place, offset)| [place.to_string(), format_list(old.get(place)), offset.to_string()]);
        let mut plan = format_table(["PARTITION", "FROM", "TO"], rows);
        if let Some(time) = self.target.to_time {
            plan += &format!("\nThese are the first records from {}.", time::describe(time));
        }
        connect.print_preview(&plan)?;
        if !self.dry_run {
            self.consent.require(&format!("Reset the offsets of {group:?}?"))?;
            client.commit_offsets(group, &new).await?;
        }
        let offsets = new.iter().map(|(place, to)| {
            json!({ "topic": place.topic, "partition": place.partition, "from": old.get(place), "to": to })
        });
        let outcome = if self.dry_run { "Nothing was changed." } else { "The offsets are reset." };
        connect.print_result(
            &json!({ "group": group, "offsets": Vec::from_iter(offsets), "executed": !self.dry_run }),
            outcome,
        )
    }
}

impl ResetTarget {
    /// `places` are of one topic.
    async fn resolve(
        &self,
        client: &Client,
        places: &[TopicPartition],
        committed: &BTreeMap<TopicPartition, i64>,
    ) -> Result<Vec<(TopicPartition, i64)>> {
        let indexes = Vec::from_iter(places.iter().map(|place| place.partition));
        let look_up = async |start| client.resolve_offsets(&places[0].topic, &indexes, start).await;
        let at_time = match self.to_time {
            Some(time) => Some(look_up(StartAt::Time(time)).await?),
            None => None,
        };
        let (starts, ends) = (look_up(StartAt::Earliest).await?, look_up(StartAt::Latest).await?);
        let resolve = |place: &TopicPartition| {
            let wanted = match (&at_time, self.shift_by) {
                (Some(offsets), _) => offsets[&place.partition],
                (_, Some(count)) => committed
                    .get(place)
                    .with_context(|| format!("{place} has no offset to shift"))?
                    .saturating_add(count),
                _ => self.to_offset.unwrap_or(if self.to_earliest { 0 } else { i64::MAX }),
            };
            Ok((place.clone(), wanted.max(starts[&place.partition]).min(ends[&place.partition])))
        };
        places.iter().map(resolve).collect()
    }
}
