//! The time from kill -9 of a leader until a surviving broker's Metadata names all of its successors.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use floodmark_client::{Client, StartAt, TopicInfo};
use floodmark_wire::NodeId;
use rustix::process::Signal;
use tokio::time::timeout;

use super::topics;
use crate::cluster::{BenchCluster, NODES, other_nodes};
use crate::wait::{WAIT_TIMEOUT, wait_until};

/// Few enough that asking for one topic every 5 ms is no burden.
const PARTITIONS_PER_TOPIC: usize = 100;

/// Idle partitions, a third of them led by each node.
pub struct ManyPartitions {
    topics: Vec<String>,
}

impl ManyPartitions {
    pub async fn create(cluster: &BenchCluster<'_>, partitions: u32) -> Result<Self> {
        topics::wait_until_in_sync(cluster, &[]).await?;
        let (mut topics, mut leaders, total) = (Vec::new(), NODES, partitions as usize);
        let create_all = async {
            for first in (0..total).step_by(PARTITIONS_PER_TOPIC) {
                let name = format!("idle-{first}-of-{total}");
                topics::create(cluster, &name, PARTITIONS_PER_TOPIC.min(total - first), &leaders).await?;
                cluster.wait_until_replicated(&name, 0).await?;
                leaders.rotate_left(PARTITIONS_PER_TOPIC % NODES.len());
                topics.push(name);
            }
            anyhow::Ok(())
        };
        timeout(2 * WAIT_TIMEOUT, create_all)
            .await
            .with_context(|| format!("only {} topics were created", topics.len()))??;
        Ok(Self { topics })
    }

    /// The victim is not the controller, and neither is the broker that is asked. Leaves the victim starting again.
    pub async fn time_new_leaders(&self, cluster: &BenchCluster<'_>) -> Result<Duration> {
        timeout(2 * WAIT_TIMEOUT, self.wait_until_stable(cluster)).await.context("the cluster did not settle")??;
        let [victim, witness] = other_nodes(cluster.controller().await?);
        let witness = cluster.client_of(witness);
        let mut watched = self.first_topic_without_new_leaders(&witness, victim).await?;
        ensure!(watched.is_some(), "node {victim} leads nothing");

        let start = Instant::now();
        cluster.process(victim).signal(Signal::KILL)?;
        // All topics are asked for only once the watched one has its new leaders.
        wait_until("every partition has a new leader", async || {
            if let Some(topic) = &watched
                && let Ok(seen) = witness.fetch_metadata(Some(&[topic]), false).await
                && !seen.topics.iter().any(|topic| lacks_new_leader(topic, victim))
                && let Ok(next) = self.first_topic_without_new_leaders(&witness, victim).await
            {
                watched = next;
            }
            Ok(watched.is_none())
        })
        .await?;
        let time = start.elapsed();

        wait_until("the node has ended", async || cluster.process(victim).has_ended()).await?;
        cluster.restart(victim)?;
        Ok(time)
    }

    /// Metadata can run ahead of the replicas, so each topic's leaders are also made to answer.
    async fn wait_until_stable(&self, cluster: &BenchCluster<'_>) -> Result<()> {
        topics::restore_preferred_leaders(cluster, &self.topics).await?;
        for topic in &self.topics {
            cluster.wait_until_replicated(topic, 0).await?;
            let partitions =
                cluster.client.backoff().retry(|| cluster.client.fetch_topic_metadata(topic)).await?.partitions;
            let one_for_each_leader: Vec<_> = partitions.into_keys().take(NODES.len()).collect();
            cluster.client.resolve_offsets(topic, &one_for_each_leader, StartAt::Latest).await?;
        }
        cluster.flush_file_system()?;
        topics::restore_preferred_leaders(cluster, &self.topics).await
    }

    async fn first_topic_without_new_leaders(&self, witness: &Client, victim: NodeId) -> Result<Option<String>> {
        let names: Vec<_> = self.topics.iter().map(String::as_str).collect();
        let seen = witness.fetch_metadata(Some(&names), false).await?;
        Ok(seen.topics.into_iter().find(|topic| lacks_new_leader(topic, victim)).map(|topic| topic.name))
    }
}

fn lacks_new_leader(topic: &TopicInfo, victim: NodeId) -> bool {
    topic.partitions.values().any(|partition| partition.leader.is_none_or(|leader| leader == victim))
}
