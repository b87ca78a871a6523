//! Checking that a listing of groups or transactions, which is collected from all coordinators, is complete.

use anyhow::{Result, ensure};
use floodmark_client::Client;
use floodmark_wire::ErrorCode;

use super::output::format_count;

/// Fails if a partition of the internal `topic` has no leader, because no broker then lists the groups or transactions
/// stored in it. `items` names those in the error message.
pub async fn require_all_available(client: &Client, topic: &str, items: &str) -> Result<()> {
    let leaderless_count = match client.backoff().retry(|| count_leaderless_partitions(client, topic)).await {
        // The check cannot be made for a user who may not describe the topic, so the listing is accepted as it is.
        Err(error) if error.code() == Some(ErrorCode::TopicAuthorizationFailed) => 0,
        count => count?,
    };
    ensure!(
        leaderless_count == 0,
        "some {items} may be missing: {topic} has {} without a leader",
        format_count(leaderless_count, "partition")
    );
    Ok(())
}

async fn count_leaderless_partitions(client: &Client, topic: &str) -> floodmark_client::Result<usize> {
    match client.fetch_topic_metadata(topic).await {
        Err(error) if error.code() == Some(ErrorCode::UnknownTopicOrPartition) => Ok(0),
        found => Ok(found?.partitions.values().filter(|partition| partition.leader.is_none()).count()),
    }
}
