//! Creates topics whose leaders are known in advance, and returns the cluster to that state after a fault.

use anyhow::{Result, bail};
use floodmark_client::{ElectionType, NewTopic, PartitionInfo};
use floodmark_wire::NodeId;

use crate::cluster::{BenchCluster, NODES, other_nodes};
use crate::wait::wait_until;

/// Creates a topic with a replica of every partition on every node. The partitions are spread evenly over `leaders`,
/// and the order of the followers alternates, so that a failed leader's partitions are spread over both survivors.
pub async fn create(cluster: &BenchCluster<'_>, name: &str, partitions: usize, leaders: &[NodeId]) -> Result<()> {
    let replicas = |partition: usize| {
        let leader = leaders[partition % leaders.len()];
        let mut followers = other_nodes(leader);
        followers.rotate_left(partition / leaders.len() % 2);
        [&[leader], &followers[..]].concat()
    };
    let assignment = (0..partitions).map(replicas).collect();
    cluster.create_topic(&NewTopic { name: name.to_owned(), assignment, ..NewTopic::default() }).await
}

/// Whether every node sees all three brokers, and sees every partition of `topics` with a full ISR and its preferred
/// leader.
pub async fn are_in_sync_with_preferred_leaders(cluster: &BenchCluster<'_>, topics: &[String]) -> bool {
    all_nodes_see(cluster, topics, |partition| is_in_sync(partition) && has_preferred_leader(partition)).await
}

/// Waits until every node has rejoined the cluster and the ISRs of `topics`. Fails at once if a node has exited.
pub async fn wait_until_in_sync(cluster: &BenchCluster<'_>, topics: &[String]) -> Result<()> {
    wait_until("every replica is in sync", async || {
        ensure_running(cluster)?;
        Ok(all_nodes_see(cluster, topics, is_in_sync).await)
    })
    .await
}

/// Waits for full ISRs, and then elects each partition's preferred leader.
pub async fn restore_preferred_leaders(cluster: &BenchCluster<'_>, topics: &[String]) -> Result<()> {
    wait_until_in_sync(cluster, topics).await?;
    wait_until("every partition has its preferred leader", async || {
        if are_in_sync_with_preferred_leaders(cluster, topics).await {
            return Ok(true);
        }
        match cluster.client.elect_leaders(ElectionType::Preferred, None).await {
            Err(error) if !error.is_retriable() => Err(error.into()),
            _ => Ok(false),
        }
    })
    .await
}

/// Whether every node's Metadata lists all three brokers, and shows `condition` for every partition of `topics`.
async fn all_nodes_see(
    cluster: &BenchCluster<'_>,
    topics: &[String],
    condition: impl Fn(&PartitionInfo) -> bool,
) -> bool {
    let names: Vec<_> = topics.iter().map(String::as_str).collect();
    for node in NODES {
        let Ok(metadata) = cluster.client_of(node).fetch_metadata(Some(&names), false).await else { return false };
        let mut partitions = metadata.topics.iter().flat_map(|topic| topic.partitions.values());
        if metadata.brokers.len() < NODES.len() || !partitions.all(&condition) {
            return false;
        }
    }
    true
}

fn is_in_sync(partition: &PartitionInfo) -> bool {
    partition.in_sync_replicas.len() == NODES.len()
}

fn has_preferred_leader(partition: &PartitionInfo) -> bool {
    partition.leader == partition.replicas.first().copied()
}

fn ensure_running(cluster: &BenchCluster<'_>) -> Result<()> {
    for node in NODES {
        if cluster.process(node).has_ended()? {
            let log = cluster.log(node)?;
            let lines: Vec<_> = log.lines().collect();
            bail!(
                "node {node} has exited. The end of its log:\n{}",
                lines[lines.len().saturating_sub(20)..].join("\n")
            );
        }
    }
    Ok(())
}
