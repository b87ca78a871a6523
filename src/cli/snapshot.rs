//! Where everything in a cluster is at one moment, and how large.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use floodmark_client::{BrokerInfo, Client, LogDirDescription, OngoingReassignment, PartitionInfo, TopicPartition};
use floodmark_wire::NodeId;
use futures_util::future::join_all;

#[derive(Default)]
pub struct ClusterSnapshot {
    /// One that has not answered counts as fenced.
    pub brokers: BTreeMap<NodeId, BrokerInfo>,
    pub partitions: BTreeMap<TopicPartition, PartitionInfo>,
    pub reassignments: BTreeMap<TopicPartition, OngoingReassignment>,
    pub log_dir_moves: Vec<OngoingLogDirMove>,
    /// Of the brokers that answered.
    pub log_dirs: BTreeMap<NodeId, Vec<LogDirDescription>>,
    /// The bytes of each replica on those.
    pub replica_sizes: BTreeMap<TopicPartition, BTreeMap<NodeId, u64>>,
}

impl ClusterSnapshot {
    pub async fn fetch(client: &Client) -> Result<Self> {
        // First, because the broker that answers has then caught up with the controller.
        let moving =
            client.list_reassignments().await?.into_iter().map(|each| (each.topic_partition.clone(), each)).collect();
        Ok(Self { reassignments: moving, ..Self::fetch_without_reassignments(client).await? })
    }

    /// All but the reassignments.
    pub async fn fetch_without_reassignments(client: &Client) -> Result<Self> {
        let topics = client.backoff().retry(|| client.fetch_metadata(None, false)).await?.topics;
        let brokers = client.backoff().retry(|| client.describe_brokers()).await?;
        let live = brokers.iter().filter(|broker| !broker.is_fenced);
        let answers =
            join_all(live.map(async |broker| Some((broker.id, client.describe_log_dirs(broker.id).await.ok()?)))).await;
        let mut survey = Self { log_dirs: answers.into_iter().flatten().collect(), ..Self::default() };
        for broker in brokers {
            let is_fenced = !survey.log_dirs.contains_key(&broker.id);
            survey.brokers.insert(broker.id, BrokerInfo { is_fenced, ..broker });
        }
        for topic in topics {
            survey.partitions.extend(
                topic.partitions.into_iter().map(|(index, info)| (TopicPartition::new(&topic.name, index), info)),
            );
        }
        for (&broker, directories) in &survey.log_dirs {
            for (directory, log) in directories.iter().flat_map(|each| each.logs.iter().map(|log| (&each.path, log))) {
                let place = log.topic_partition.clone();
                if log.is_future {
                    survey.log_dir_moves.push(OngoingLogDirMove {
                        topic_partition: place,
                        broker,
                        directory: directory.clone(),
                        copied_bytes: log.bytes,
                    });
                } else {
                    survey.replica_sizes.entry(place).or_default().insert(broker, log.bytes);
                }
            }
        }
        Ok(survey)
    }

    pub fn topic_names(&self) -> Vec<&str> {
        BTreeSet::from_iter(self.partitions.keys().map(|place| &*place.topic)).into_iter().collect()
    }

    /// That of its largest replica.
    pub fn partition_size(&self, place: &TopicPartition) -> u64 {
        self.replica_sizes.get(place).and_then(|sizes| sizes.values().max().copied()).unwrap_or(0)
    }

    /// Where a partition will be once it has stopped moving.
    pub fn target_replicas(&self, place: &TopicPartition) -> Option<Vec<NodeId>> {
        self.reassignments
            .get(place)
            .map(OngoingReassignment::target_replicas)
            .or_else(|| Some(self.partitions.get(place)?.replicas.clone()))
    }

    pub fn is_down(&self, broker: NodeId) -> bool {
        self.brokers.get(&broker).is_none_or(|info| info.is_fenced)
    }

    pub fn is_leaderless(&self, place: &TopicPartition) -> bool {
        self.partitions.get(place).is_some_and(|info| info.leader.is_none())
    }

    pub fn is_moving(&self, place: &TopicPartition) -> bool {
        self.reassignments.contains_key(place) || self.log_dir_moves.iter().any(|each| each.topic_partition == *place)
    }

    pub fn is_nothing_moving(&self) -> bool {
        self.reassignments.is_empty() && self.log_dir_moves.is_empty()
    }

    /// The directory that holds a broker's replica now.
    pub fn current_log_dir(&self, place: &TopicPartition, broker: NodeId) -> Option<&str> {
        let holds = |directory: &&LogDirDescription| {
            directory.logs.iter().any(|log| log.topic_partition == *place && !log.is_future)
        };
        Some(&self.log_dirs.get(&broker)?.iter().find(holds)?.path)
    }
}

/// A copy that is on its way between a broker's directories.
pub struct OngoingLogDirMove {
    pub topic_partition: TopicPartition,
    pub broker: NodeId,
    pub directory: String,
    pub copied_bytes: u64,
}
