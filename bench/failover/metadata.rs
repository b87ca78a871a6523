//! Measures the time from kill -9 of a broker until another broker's Metadata names a new leader for every partition
//! that it led.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use floodmark_client::{Client, StartAt, TopicInfo};
use floodmark_wire::NodeId;
use rustix::process::Signal;
use tokio::time::timeout;

use super::topics;
use crate::cluster::{BenchCluster, NODES, other_nodes};
use crate::wait::{WAIT_TIMEOUT, wait_until};

/// Small enough that polling one topic's metadata every 5 ms puts no real load on the broker.
const PARTITIONS_PER_TOPIC: usize = 100;

/// A set of topics with idle partitions. Each node leads a third of the partitions.
pub struct ManyPartitions {
    topics: Vec<String>,
}

impl ManyPartitions {
    pub async fn create(cluster: &BenchCluster<'_>, partitions: u32) -> Result<Self> {
        topics::wait_until_in_sync(cluster, &[]).await?;
        let mut topics = Vec::new();
        let mut leaders = NODES;
        let total = partitions as usize;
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

    /// Kills a broker and measures how long its partitions lack a new leader. Neither the victim nor the broker that is
    /// polled is the controller. Restarts the victim, without waiting for it.
    pub async fn time_new_leaders(&self, cluster: &BenchCluster<'_>) -> Result<Duration> {
        timeout(2 * WAIT_TIMEOUT, self.wait_until_stable(cluster))
            .await
            .context("the cluster did not become stable")??;
        let [victim, observer] = other_nodes(cluster.controller().await?);
        let observer = cluster.client_of(observer);
        let mut watched = self.first_topic_without_new_leaders(&observer, victim).await?;
        ensure!(watched.is_some(), "node {victim} leads nothing");

        let start = Instant::now();
        cluster.process(victim).signal(Signal::KILL)?;
        // Poll one topic, and request the metadata of all topics only once that one has its new leaders.
        wait_until("every partition has a new leader", async || {
            if let Some(topic) = &watched
                && let Ok(metadata) = observer.fetch_metadata(Some(&[topic]), false).await
                && !metadata.topics.iter().any(|topic| lacks_new_leader(topic, victim))
                && let Ok(next) = self.first_topic_without_new_leaders(&observer, victim).await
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

    /// Waits until every partition is in sync under its preferred leader. Metadata can be ahead of the replicas
    /// themselves, so each topic's leaders must also respond to ListOffsets.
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

    async fn first_topic_without_new_leaders(&self, observer: &Client, victim: NodeId) -> Result<Option<String>> {
        let names: Vec<_> = self.topics.iter().map(String::as_str).collect();
        let metadata = observer.fetch_metadata(Some(&names), false).await?;
        Ok(metadata.topics.into_iter().find(|topic| lacks_new_leader(topic, victim)).map(|topic| topic.name))
    }
}

fn lacks_new_leader(topic: &TopicInfo, victim: NodeId) -> bool {
    topic.partitions.values().any(|partition| partition.leader.is_none_or(|leader| leader == victim))
}
