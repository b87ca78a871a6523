//! `floodmark groups`: lists and describes groups, shows their lag, resets their offsets, deletes them, and redrives
//! the dead letters of a share group.

mod delete;
mod describe;
mod lag;
mod queues;
mod redrive;
mod reset;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use floodmark_client::GroupListing;
use floodmark_metadata::OFFSETS_TOPIC;

use delete::DeleteArgs;
use redrive::RedriveArgs;
use reset::ResetArgs;

use super::connect::ConnectionArgs;
use super::output::format_table;
use super::{coordinators, print_stderr};

/// List and describe consumer groups and share groups, show their lag, reset their offsets, delete them, and redrive
/// dead letters.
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
    /// Show each group's state, its members with their hosts and partitions, its lag, and why it last rebalanced. For a
    /// share group, show its queues, and who holds their records
    #[command(after_help = "Example:\n  floodmark groups describe billing")]
    Describe {
        /// The groups [default: all]
        groups: Vec<String>,
    },
    /// Show how far each group is behind in each partition, in records and in time. For a share group, show what
    /// is waiting, in flight, redelivered and dead
    #[command(after_help = "Example:\n  floodmark groups lag billing")]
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
    Delete(DeleteArgs),
    /// Send a share group's dead letters that carry their record back to their topic and partition. Every other group
    /// sees those records again. A redrive goes on from where the last one ended
    #[command(after_help = "Example:\n  floodmark groups redrive workers --dry-run")]
    Redrive(RedriveArgs),
}

impl GroupsCommand {
    pub async fn run(self) -> Result<()> {
        let connection = &self.connection;
        let client = connection.connect().await?;
        let listed = client.list_groups().await?;
        let find = |name: &str| {
            listed.iter().find(|listing| listing.group == name).with_context(|| format!("there is no group {name:?}"))
        };
        let select = |names: &[String]| match names {
            [] => Ok(Vec::from_iter(&listed)),
            names => names.iter().map(|name| find(name)).collect(),
        };
        let require_complete = async |names: &[String]| match names {
            [] => coordinators::require_all_available(&client, OFFSETS_TOPIC, "groups").await,
            _ => Ok(()),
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
                require_complete(&[]).await
            }
            GroupsAction::Describe { groups } => {
                describe::print(connection, &describe::fetch_groups(&client, &select(&groups)?).await?)?;
                require_complete(&groups).await
            }
            GroupsAction::Lag { groups } => {
                let described = describe::fetch_groups(&client, &select(&groups)?).await?;
                let lags = Vec::from_iter(described.into_iter().flat_map(|group| group.lags));
                lag::print_warnings(&lags);
                connection.print_result(&lags, lag::format_lags(&lags))?;
                require_complete(&groups).await
            }
            GroupsAction::Reset(reset) => {
                ensure!(!reset.group.is_empty(), "the group's name is empty");
                let is_share_group = match find(&reset.group) {
                    Ok(listing) => {
                        require_empty(listing)?;
                        let GroupListing { group, protocol, .. } = listing;
                        let is_share_group = listing.is_share_group();
                        ensure!(
                            is_share_group || !reset.share,
                            "{group:?} is a {protocol} group, and not a share group"
                        );
                        is_share_group
                    }
                    Err(not_found) => {
                        let kind = if reset.share { "a share group" } else { "a consumer group" };
                        print_stderr(format_args!("note: {not_found} yet, so a reset creates it as {kind}"));
                        reset.share
                    }
                };
                reset.run(connection, &client, is_share_group).await
            }
            GroupsAction::Delete(delete) => {
                let listing = find(&delete.group)?;
                require_empty(listing)?;
                delete.run(connection, &client, listing).await
            }
            GroupsAction::Redrive(redrive) => redrive.run(connection, &client).await,
        }
    }
}

fn require_empty(GroupListing { group, state, .. }: &GroupListing) -> Result<()> {
    ensure!(state == "Empty", "the group {group:?} is {state}; stop its consumers first");
    Ok(())
}
