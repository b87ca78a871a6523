//! `floodmark groups`: lists and describes consumer groups, shows their lag, resets their offsets, and deletes them.

mod describe;
mod lag;
mod reset;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use floodmark_client::GroupListing;
use floodmark_metadata::OFFSETS_TOPIC;
use serde_json::json;

use reset::ResetArgs;

use super::connect::ConnectionArgs;
use super::output::format_table;
use super::{Confirmation, coordinators, print_stderr};

/// List and describe consumer groups, show their lag, reset their offsets, and delete them.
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
    /// Show each group's state, its members with their hosts and partitions, its lag, and why it last rebalanced
    #[command(after_help = "Example:\n  floodmark groups describe billing")]
    Describe {
        /// The groups [default: all]
        groups: Vec<String>,
    },
    /// Show how far each group is behind in each partition, in records and in time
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
    Delete {
        /// The group's id
        group: String,
        #[command(flatten)]
        confirmation: Confirmation,
    },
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
