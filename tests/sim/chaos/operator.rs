//! The operator of a chaos run, who keeps reassigning partitions, moving logs between directories, changing replication
//! throttles, and adding and removing voters.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use floodmark_client::{Client, ConfigResource, TopicPartition};
use floodmark_wire::{ErrorCode, NodeId};
use tokio::time::{sleep, timeout};

use super::{REPLICAS, RunProfile, cleanup};
use crate::cluster::DATA_DIRECTORY;
use crate::{Cluster, SECOND_DIRECTORY, World, eventually};

/// A request that the client has given up on can no longer take effect after this long.
const MAX_REQUEST_DELAY: Duration = Duration::from_secs(5);

/// Sends random admin requests while faults are being injected.
pub struct Operator {
    world: Arc<World>,
    client: Client,
    profile: RunProfile,
    /// The nodes that are removed from the voters and added again. The other three nodes stay voters.
    changing_voters: Vec<NodeId>,
    /// How many requests to add or remove a voter have succeeded.
    pub voter_changes: Cell<usize>,
}

impl Operator {
    pub fn new(cluster: &Cluster, profile: RunProfile) -> Self {
        let world = cluster.world.clone();
        let client = cluster.client();
        let mut operator = Self { world, client, profile, changing_voters: Vec::new(), voter_changes: Cell::new(0) };
        operator.changing_voters = operator.random_nodes(profile.node_count as usize - 3);
        operator
    }

    /// Makes every node a voter, and makes the replicas of the compacted topic subject to replication throttles.
    pub async fn set_up(&self) {
        for id in 4..=self.profile.node_count {
            self.client.backoff().retry(|| self.client.add_voter(NodeId(id))).await.unwrap();
        }
        let settings = [
            ("leader.replication.throttled.replicas", Some("*")),
            ("follower.replication.throttled.replicas", Some("*")),
        ];
        self.client.alter_settings(ConfigResource::Topic(cleanup::COMPACTED_TOPIC), &settings).await.unwrap();
    }

    /// Runs random operations until this future is dropped.
    pub async fn run(&self) {
        loop {
            sleep(self.world.random_millis(100..1500)).await;
            // Under faults any operation may fail or time out.
            let _ = timeout(Duration::from_secs(3), self.run_random_operation()).await;
        }
    }

    /// Returns `None` if the operation has failed.
    async fn run_random_operation(&self) -> Option<()> {
        let client = &self.client;
        let replica_counts = self.replica_counts().await?;
        let partition = self.pick(&replica_counts).0.clone();
        match self.world.random(0..12) {
            0 | 1 if !self.changing_voters.is_empty() => {
                let node = *self.pick(&self.changing_voters);
                let result = if self.world.random(0..2) == 0 {
                    client.add_voter(node).await
                } else {
                    client.remove_voter(node).await
                };
                result.ok()?;
                self.voter_changes.update(|count| count + 1);
            }
            2..6 if self.profile.has_two_directories => {
                let broker = self.random_nodes(1)[0];
                let directory = *self.pick(&[DATA_DIRECTORY, SECOND_DIRECTORY]);
                client.alter_replica_log_dir(broker, &partition, directory).await.ok()?;
            }
            6 => {
                let ongoing = client.list_reassignments().await.ok()?;
                let cancellations =
                    Vec::from_iter(ongoing.into_iter().map(|reassignment| (reassignment.topic_partition, None)));
                client.alter_reassignments(&cancellations).await.ok()?;
            }
            7 => self.set_throttle(*self.pick(&[Some("20000"), None])).await?,
            _ => {
                let replication_factor = *self.pick(&[2, REPLICAS, REPLICAS]);
                let replicas = self.random_nodes(replication_factor);
                client.alter_reassignments(&[(partition, Some(replicas))]).await.ok()?;
            }
        }
        Some(())
    }

    /// Gives every partition three replicas again, waits until no reassignment is in progress, and makes every node a
    /// voter again. Call this once the cluster has healed.
    pub async fn finish(&self) {
        sleep(MAX_REQUEST_DELAY).await;
        let is_restored = async || {
            self.client.list_reassignments().await.ok().filter(Vec::is_empty)?;
            let to_restore = self.replica_counts().await?.into_iter().filter(|(_, count)| *count != REPLICAS);
            let reassignments =
                Vec::from_iter(to_restore.map(|(partition, _)| (partition, Some(self.random_nodes(REPLICAS)))));
            self.client.alter_reassignments(&reassignments).await.ok().filter(|_| reassignments.is_empty())
        };
        eventually("every reassignment has finished", is_restored).await;
        for &node in &self.changing_voters {
            let is_voter = async || {
                self.client.add_voter(node).await.err()?.code().filter(|&code| code == ErrorCode::DuplicateVoter)
            };
            eventually("every node is a voter again", is_voter).await;
        }
    }

    /// Sets either the leader or the follower throttle for the whole cluster, or removes it if `rate` is `None`.
    async fn set_throttle(&self, rate: Option<&str>) -> Option<()> {
        let name = self.pick(&["leader.replication.throttled.rate", "follower.replication.throttled.rate"]);
        self.client.alter_settings(ConfigResource::Cluster, &[(name, rate)]).await.ok()
    }

    /// Every partition, with how many replicas it has.
    async fn replica_counts(&self) -> Option<Vec<(TopicPartition, usize)>> {
        let topics = self.client.fetch_metadata(None, false).await.ok()?.topics;
        let mut counts = Vec::new();
        for topic in &topics {
            for (&index, partition) in &topic.partitions {
                counts.push((TopicPartition::new(&topic.name, index), partition.replicas.len()));
            }
        }
        Some(counts)
    }

    /// Returns `count` different nodes in random order.
    fn random_nodes(&self, count: usize) -> Vec<NodeId> {
        let mut nodes = Vec::from_iter((1..=self.profile.node_count).map(NodeId));
        nodes.sort_by_cached_key(|_| self.world.random(0..u64::MAX));
        nodes.into_iter().take(count).collect()
    }

    fn pick<'a, T>(&self, choices: &'a [T]) -> &'a T {
        &choices[self.world.random(0..choices.len() as u64) as usize]
    }
}
