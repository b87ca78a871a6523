//! An operator who keeps moving partitions between brokers and directories, and giving and taking votes.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use floodmark_client::{Client, ConfigResource, TopicPartition};
use floodmark_wire::{ErrorCode, NodeId};
use tokio::time::{sleep, timeout};

use super::{REPLICAS, RunProfile, cleanup};
use crate::cluster::DATA_DIRECTORY;
use crate::{Cluster, SECOND_DIRECTORY, World, eventually};

/// Longer than any request that was given up on can still take effect.
const MAX_REQUEST_DELAY: Duration = Duration::from_secs(5);

pub struct Operator {
    world: Arc<World>,
    client: Client,
    profile: RunProfile,
    /// The nodes that lose their votes and get them back. The other three keep theirs.
    changing_voters: Vec<NodeId>,
    pub voter_changes: Cell<usize>,
}

impl Operator {
    pub fn new(cluster: &Cluster, profile: RunProfile) -> Self {
        let (world, client) = (cluster.world.clone(), cluster.client());
        let mut chores = Self { world, client, profile, changing_voters: Vec::new(), voter_changes: Cell::new(0) };
        chores.changing_voters = chores.random_nodes(profile.node_count as usize - 3);
        chores
    }

    pub async fn set_up(&self) {
        for id in 4..=self.profile.node_count {
            self.client.backoff().retry(|| self.client.add_voter(NodeId(id))).await.unwrap();
        }
        let all = ["leader", "follower"].map(|side| format!("{side}.replication.throttled.replicas"));
        self.client
            .alter_settings(
                ConfigResource::Topic(cleanup::COMPACTED_TOPIC),
                &all.each_ref().map(|name| (&**name, Some("*"))),
            )
            .await
            .unwrap();
    }

    /// Any of it may fail.
    pub async fn run(&self) {
        loop {
            sleep(self.world.random_millis(100..1500)).await;
            let _ = timeout(Duration::from_secs(3), self.run_random_operation()).await;
        }
    }

    async fn run_random_operation(&self) -> Option<()> {
        let (client, place) = (&self.client, self.pick(&self.replica_counts().await?).0.clone());
        match self.world.random(0..12) {
            0 | 1 if !self.changing_voters.is_empty() => {
                let node = *self.pick(&self.changing_voters);
                let outcome = if self.world.random(0..2) == 0 {
                    client.add_voter(node).await
                } else {
                    client.remove_voter(node).await
                };
                outcome.ok().map(|()| self.voter_changes.update(|count| count + 1))
            }
            2..6 if self.profile.has_two_directories => client
                .alter_replica_log_dir(
                    self.random_nodes(1)[0],
                    &place,
                    self.pick::<&str>(&[DATA_DIRECTORY, SECOND_DIRECTORY]),
                )
                .await
                .ok(),
            6 => client
                .alter_reassignments(&Vec::from_iter(
                    client.list_reassignments().await.ok()?.into_iter().map(|each| (each.topic_partition, None)),
                ))
                .await
                .ok()
                .map(drop),
            7 => self.set_throttle(*self.pick(&[Some("20000"), None])).await,
            _ => client
                .alter_reassignments(&[(place, Some(self.random_nodes(*self.pick(&[2, REPLICAS, REPLICAS]))))])
                .await
                .ok()
                .map(drop),
        }
    }

    /// Once the cluster has healed: gives every partition its three replicas back, and waits until nothing moves.
    pub async fn finish(&self) {
        sleep(MAX_REQUEST_DELAY).await;
        let settle = async || {
            self.client.list_reassignments().await.ok().filter(Vec::is_empty)?;
            let short = self.replica_counts().await?.into_iter().filter(|(_, count)| *count != REPLICAS);
            let moves = Vec::from_iter(short.map(|(place, _)| (place, Some(self.random_nodes(REPLICAS)))));
            self.client.alter_reassignments(&moves).await.ok().filter(|_| moves.is_empty())
        };
        eventually("every move has finished", settle).await;
        for &node in &self.changing_voters {
            let is_voter = async || {
                self.client.add_voter(node).await.err()?.code().filter(|&code| code == ErrorCode::DuplicateVoter)
            };
            eventually("every node has its vote back", is_voter).await;
        }
    }

    async fn set_throttle(&self, rate: Option<&str>) -> Option<()> {
        let name = self.pick(&["leader.replication.throttled.rate", "follower.replication.throttled.rate"]);
        self.client.alter_settings(ConfigResource::Cluster, &[(name, rate)]).await.ok()
    }

    /// Every partition, with how many replicas it has.
    async fn replica_counts(&self) -> Option<Vec<(TopicPartition, usize)>> {
        let topics = self.client.fetch_metadata(None, false).await.ok()?.topics;
        Some(
            topics
                .iter()
                .flat_map(|topic| {
                    topic
                        .partitions
                        .iter()
                        .map(|(&index, info)| (TopicPartition::new(&topic.name, index), info.replicas.len()))
                })
                .collect(),
        )
    }

    fn random_nodes(&self, count: usize) -> Vec<NodeId> {
        let mut nodes = Vec::from_iter((1..=self.profile.node_count).map(NodeId));
        nodes.sort_by_cached_key(|_| self.world.random(0..u64::MAX));
        nodes.into_iter().take(count).collect()
    }

    fn pick<'a, T>(&self, choices: &'a [T]) -> &'a T {
        &choices[self.world.random(0..choices.len() as u64) as usize]
    }
}
