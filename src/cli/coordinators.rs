//! Whether a listing that every coordinator contributes to is complete.

use anyhow::{Result, ensure};
use floodmark_client::Client;
use floodmark_wire::ErrorCode;

use super::output::format_count;

/// Fails if a partition of the internal `topic` has no leader, since no broker then lists the `items` that it holds.
pub async fn require_all_available(client: &Client, topic: &str, items: &str) -> Result<()> {
    let partitions = match client.backoff().retry(|| count_leaderless_partitions(client, topic)).await {
        // A user who may not look at the topic cannot be told more than the brokers have said.
        Err(error) if error.code() == Some(ErrorCode::TopicAuthorizationFailed) => 0,
        count => count?,
    };
    ensure!(
        partitions == 0,
        "some {items} may be missing: {topic} has {} without a leader",
        format_count(partitions, "partition")
    );
    Ok(())
}

async fn count_leaderless_partitions(client: &Client, topic: &str) -> floodmark_client::Result<usize> {
    match client.fetch_topic_metadata(topic).await {
        Err(error) if error.code() == Some(ErrorCode::UnknownTopicOrPartition) => Ok(0),
        found => Ok(found?.partitions.values().filter(|partition| partition.leader.is_none()).count()),
    }
}
