//! An operator who keeps moving partitions between brokers and directories, and giving and taking votes.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use floodmark_client::{Client, Place, SettingsOf};
use floodmark_wire::{ErrorCode, NodeId};
use tokio::time::{sleep, timeout};

use super::{Profile, REPLICAS, cleaning};
use crate::cluster::DATA_DIRECTORY;
use crate::{Cluster, SECOND_DIRECTORY, World, eventually};

/// Longer than any request that was given up on can still take effect.
const LONGEST_DELAY: Duration = Duration::from_secs(5);

pub struct Chores {
    world: Arc<World>,
    client: Client,
    profile: Profile,
    /// The nodes that lose their votes and get them back. The other three keep theirs.
    reseated: Vec<NodeId>,
    pub voter_changes: Cell<usize>,
}

impl Chores {
    pub fn new(cluster: &Cluster, profile: Profile) -> Self {
        let (world, client) = (cluster.world.clone(), cluster.client());
        let mut chores = Self { world, client, profile, reseated: Vec::new(), voter_changes: Cell::new(0) };
        chores.reseated = chores.some_nodes(profile.nodes as usize - 3);
        chores
    }

    pub async fn set_up(&self) {
        for id in 4..=self.profile.nodes {
            self.client.backoff().retry(|| self.client.add_voter(NodeId(id))).await.unwrap();
        }
        let all = ["leader", "follower"].map(|side| format!("{side}.replication.throttled.replicas"));
        self.client
            .alter_settings(SettingsOf::Topic(cleaning::TABLE), &all.each_ref().map(|name| (&**name, Some("*"))))
            .await
            .unwrap();
    }

    /// Any of it may fail.
    pub async fn run(&self) {
        loop {
            sleep(self.world.random_millis(100..1500)).await;
            let _ = timeout(Duration::from_secs(3), self.do_one()).await;
        }
    }

    async fn do_one(&self) -> Option<()> {
        let (client, place) = (&self.client, self.pick(&self.places().await?).0.clone());
        match self.world.random(0..12) {
            0 | 1 if !self.reseated.is_empty() => {
                let node = *self.pick(&self.reseated);
                let outcome = if self.world.random(0..2) == 0 {
                    client.add_voter(node).await
                } else {
                    client.remove_voter(node).await
                };
                outcome.ok().map(|()| self.voter_changes.update(|count| count + 1))
            }
            2..6 if self.profile.has_two_directories => client
                .relocate(self.some_nodes(1)[0], &place, self.pick::<&str>(&[DATA_DIRECTORY, SECOND_DIRECTORY]))
                .await
                .ok(),
            6 => client
                .reassign(&Vec::from_iter(
                    client.reassignments().await.ok()?.into_iter().map(|each| (each.place, None)),
                ))
                .await
                .ok()
                .map(drop),
            7 => self.throttle(*self.pick(&[Some("20000"), None])).await,
            _ => client
                .reassign(&[(place, Some(self.some_nodes(*self.pick(&[2, REPLICAS, REPLICAS]))))])
                .await
                .ok()
                .map(drop),
        }
    }

    /// Once the cluster has healed: gives every partition its three replicas back, and waits until nothing moves.
    pub async fn finish(&self) {
        sleep(LONGEST_DELAY).await;
        let settle = async || {
            self.client.reassignments().await.ok().filter(Vec::is_empty)?;
            let short = self.places().await?.into_iter().filter(|(_, count)| *count != REPLICAS);
            let moves = Vec::from_iter(short.map(|(place, _)| (place, Some(self.some_nodes(REPLICAS)))));
            self.client.reassign(&moves).await.ok().filter(|_| moves.is_empty())
        };
        eventually("every move has finished", settle).await;
        for &node in &self.reseated {
            let is_voter = async || {
                self.client.add_voter(node).await.err()?.code().filter(|&code| code == ErrorCode::DuplicateVoter)
            };
            eventually("every node has its vote back", is_voter).await;
        }
    }

    async fn throttle(&self, rate: Option<&str>) -> Option<()> {
        let name = self.pick(&["leader.replication.throttled.rate", "follower.replication.throttled.rate"]);
        self.client.alter_settings(SettingsOf::Cluster, &[(name, rate)]).await.ok()
    }

    /// Every partition, with how many replicas it has.
    async fn places(&self) -> Option<Vec<(Place, usize)>> {
        let topics = self.client.cluster(None, false).await.ok()?.topics;
        Some(
            topics
                .iter()
                .flat_map(|topic| {
                    topic.partitions.iter().map(|(&index, info)| (Place::new(&topic.name, index), info.replicas.len()))
                })
                .collect(),
        )
    }

    fn some_nodes(&self, count: usize) -> Vec<NodeId> {
        let mut nodes = Vec::from_iter((1..=self.profile.nodes).map(NodeId));
        nodes.sort_by_cached_key(|_| self.world.random(0..u64::MAX));
        nodes.into_iter().take(count).collect()
    }

    fn pick<'a, T>(&self, choices: &'a [T]) -> &'a T {
        &choices[self.world.random(0..choices.len() as u64) as usize]
    }
}
