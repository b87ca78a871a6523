//! `floodmark groups delete`: deletes a group that has no members, or only its offsets in one topic.

use anyhow::{Result, ensure};
use clap::Args;
use floodmark_client::{Client, GroupListing, TopicPartition};
use serde_json::json;

use crate::cli::Confirmation;
use crate::cli::connect::ConnectionArgs;

// The arguments of `floodmark groups delete`.
#[derive(Args)]
pub struct DeleteArgs {
    /// The group's id
    pub group: String,
    /// Delete only the group's offsets in this topic, and keep the group
    #[arg(long)]
    topic: Option<String>,
    #[command(flatten)]
    confirmation: Confirmation,
}

impl DeleteArgs {
    pub async fn run(self, connection: &ConnectionArgs, client: &Client, listing: &GroupListing) -> Result<()> {
        let group = &self.group;
        if let Some(topic) = &self.topic {
            self.delete_offsets(client, listing, topic).await?;
            return connection.print_result(
                &json!({ "group": group, "topic": topic, "deleted": true }),
                format!("Deleted the offsets of group {} in {topic}.", group.escape_debug()),
            );
        }
        self.confirmation.require(&format!("Delete the group {group:?} and its offsets?"))?;
        client.delete_group(group).await?;
        connection.print_result(
            &json!({ "group": group, "deleted": true }),
            format!("Deleted group {}.", group.escape_debug()),
        )
    }

    async fn delete_offsets(&self, client: &Client, listing: &GroupListing, topic: &str) -> Result<()> {
        let group = &self.group;
        let with_offsets: Vec<TopicPartition> = if listing.is_share_group() {
            client.describe_share_offsets(group).await?.into_keys().collect()
        } else {
            client.committed_offsets(group).await?.into_keys().collect()
        };
        let in_topic = with_offsets.iter().filter(|topic_partition| topic_partition.topic == topic);
        let indexes = Vec::from_iter(in_topic.map(|topic_partition| topic_partition.partition));
        ensure!(!indexes.is_empty(), "the group {group:?} has no offsets in {topic:?}");
        self.confirmation.require(&format!("Delete the offsets of {group:?} in {topic}?"))?;
        if listing.is_share_group() {
            Ok(client.delete_share_offsets(group, topic).await?)
        } else {
            Ok(client.delete_committed_offsets(group, topic, &indexes).await?)
        }
    }
}
