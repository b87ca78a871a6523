//! A snapshot of where every replica in a cluster is, and how large it is. Reassignment plans and health checks start
//! from one.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use floodmark_client::{BrokerInfo, Client, LogDirDescription, OngoingReassignment, PartitionInfo, TopicPartition};
use floodmark_wire::NodeId;
use futures_util::future::join_all;

/// The brokers, partitions, replica sizes and ongoing moves of a cluster. It is built from several requests, so it is
/// not atomic.
#[derive(Default)]
pub struct ClusterSnapshot {
    /// All registered brokers. One that did not respond is marked as fenced.
    pub brokers: BTreeMap<NodeId, BrokerInfo>,
    pub partitions: BTreeMap<TopicPartition, PartitionInfo>,
    pub reassignments: BTreeMap<TopicPartition, OngoingReassignment>,
    pub log_dir_moves: Vec<OngoingLogDirMove>,
    /// The log directories of the brokers that responded.
    pub log_dirs: BTreeMap<NodeId, Vec<LogDirDescription>>,
    /// The size in bytes of each replica on the brokers that responded.
    pub replica_sizes: BTreeMap<TopicPartition, BTreeMap<NodeId, u64>>,
}

impl ClusterSnapshot {
    pub async fn fetch(client: &Client) -> Result<Self> {
        // List the reassignments first: a broker that responds to this has caught up with the controller, so the
        // metadata that it returns next is at least as new.
        let listed = client.list_reassignments().await?;
        let reassignments = listed.into_iter().map(|ongoing| (ongoing.topic_partition.clone(), ongoing)).collect();
        Ok(Self { reassignments, ..Self::fetch_without_reassignments(client).await? })
    }

    /// Fetches everything but the reassignments. This works even if there is no controller.
    pub async fn fetch_without_reassignments(client: &Client) -> Result<Self> {
        let topics = client.backoff().retry(|| client.fetch_metadata(None, false)).await?.topics;
        let brokers = client.backoff().retry(|| client.describe_brokers()).await?;
        let live = brokers.iter().filter(|broker| !broker.is_fenced);
        // The error of a broker that fails to respond is dropped, and the broker counts as down.
        let responses =
            join_all(live.map(async |broker| Some((broker.id, client.describe_log_dirs(broker.id).await.ok()?)))).await;
        let mut snapshot = Self { log_dirs: responses.into_iter().flatten().collect(), ..Self::default() };
        for broker in brokers {
            let is_fenced = !snapshot.log_dirs.contains_key(&broker.id);
            snapshot.brokers.insert(broker.id, BrokerInfo { is_fenced, ..broker });
        }
        for topic in topics {
            for (index, info) in topic.partitions {
                snapshot.partitions.insert(TopicPartition::new(&topic.name, index), info);
            }
        }
        for (&broker, directories) in &snapshot.log_dirs {
            for (directory, log) in directories.iter().flat_map(|dir| dir.logs.iter().map(|log| (&dir.path, log))) {
                let topic_partition = log.topic_partition.clone();
                if log.is_future {
                    snapshot.log_dir_moves.push(OngoingLogDirMove {
                        topic_partition,
                        broker,
                        directory: directory.clone(),
                        copied_bytes: log.bytes,
                    });
                } else {
                    snapshot.replica_sizes.entry(topic_partition).or_default().insert(broker, log.bytes);
                }
            }
        }
        Ok(snapshot)
    }

    pub fn topic_names(&self) -> Vec<&str> {
        BTreeSet::from_iter(self.partitions.keys().map(|topic_partition| &*topic_partition.topic)).into_iter().collect()
    }

    /// The size of the partition's largest replica, in bytes.
    pub fn partition_size(&self, topic_partition: &TopicPartition) -> u64 {
        self.replica_sizes.get(topic_partition).and_then(|sizes| sizes.values().max().copied()).unwrap_or(0)
    }

    /// The replicas that a partition will have once any reassignment completes. `None` if there is no such partition.
    pub fn target_replicas(&self, topic_partition: &TopicPartition) -> Option<Vec<NodeId>> {
        self.reassignments
            .get(topic_partition)
            .map(OngoingReassignment::target_replicas)
            .or_else(|| Some(self.partitions.get(topic_partition)?.replicas.clone()))
    }

    pub fn is_down(&self, broker: NodeId) -> bool {
        self.brokers.get(&broker).is_none_or(|info| info.is_fenced)
    }

    /// Whether all of the broker's log directories are cordoned.
    pub fn is_cordoned(&self, broker: NodeId) -> bool {
        self.log_dirs.get(&broker).is_some_and(|directories| directories.iter().all(|directory| directory.is_cordoned))
    }

    pub fn is_leaderless(&self, topic_partition: &TopicPartition) -> bool {
        self.partitions.get(topic_partition).is_some_and(|info| info.leader.is_none())
    }

    /// Whether the partition is being reassigned, or is moving between log directories.
    pub fn is_moving(&self, topic_partition: &TopicPartition) -> bool {
        self.reassignments.contains_key(topic_partition)
            || self.log_dir_moves.iter().any(|ongoing| ongoing.topic_partition == *topic_partition)
    }

    pub fn is_nothing_moving(&self) -> bool {
        self.reassignments.is_empty() && self.log_dir_moves.is_empty()
    }

    /// The log directory that currently holds the broker's replica of the partition.
    pub fn current_log_dir(&self, topic_partition: &TopicPartition, broker: NodeId) -> Option<&str> {
        let has_replica = |directory: &&LogDirDescription| {
            directory.logs.iter().any(|log| log.topic_partition == *topic_partition && !log.is_future)
        };
        Some(&self.log_dirs.get(&broker)?.iter().find(has_replica)?.path)
    }
}

/// A replica that is being moved between two log directories of one broker.
pub struct OngoingLogDirMove {
    pub topic_partition: TopicPartition,
    pub broker: NodeId,
    /// The destination directory.
    pub directory: String,
    pub copied_bytes: u64,
}
