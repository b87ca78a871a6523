//! Where everything in a cluster is at one moment, and how large.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use floodmark_client::{BrokerInfo, Client, LogDirectory, PartitionInfo, Place, Reassignment};
use floodmark_wire::NodeId;
use futures_util::future::join_all;

#[derive(Default)]
pub struct Survey {
    /// One that has not answered counts as fenced.
    pub brokers: BTreeMap<NodeId, BrokerInfo>,
    pub partitions: BTreeMap<Place, PartitionInfo>,
    pub moving: BTreeMap<Place, Reassignment>,
    pub relocations: Vec<Relocation>,
    /// Of the brokers that answered.
    pub directories: BTreeMap<NodeId, Vec<LogDirectory>>,
    /// The bytes of each replica on those.
    pub sizes: BTreeMap<Place, BTreeMap<NodeId, u64>>,
}

impl Survey {
    pub async fn take(client: &Client) -> Result<Self> {
        // First, because the broker that answers has then caught up with the controller.
        let moving = client.reassignments().await?.into_iter().map(|each| (each.place.clone(), each)).collect();
        Ok(Self { moving, ..Self::without_controller(client).await? })
    }

    /// All but the reassignments.
    pub async fn without_controller(client: &Client) -> Result<Self> {
        let topics = client.backoff().retry(|| client.cluster(None, false)).await?.topics;
        let brokers = client.backoff().retry(|| client.brokers()).await?;
        let live = brokers.iter().filter(|broker| !broker.is_fenced);
        let answers =
            join_all(live.map(async |broker| Some((broker.id, client.log_directories(broker.id).await.ok()?)))).await;
        let mut survey = Self { directories: answers.into_iter().flatten().collect(), ..Self::default() };
        for broker in brokers {
            let is_fenced = !survey.directories.contains_key(&broker.id);
            survey.brokers.insert(broker.id, BrokerInfo { is_fenced, ..broker });
        }
        for topic in topics {
            survey
                .partitions
                .extend(topic.partitions.into_iter().map(|(index, info)| (Place::new(&topic.name, index), info)));
        }
        for (&broker, directories) in &survey.directories {
            for (directory, log) in directories.iter().flat_map(|each| each.logs.iter().map(|log| (&each.path, log))) {
                let place = log.place.clone();
                if log.is_future {
                    survey.relocations.push(Relocation {
                        place,
                        broker,
                        directory: directory.clone(),
                        copied: log.bytes,
                    });
                } else {
                    survey.sizes.entry(place).or_default().insert(broker, log.bytes);
                }
            }
        }
        Ok(survey)
    }

    pub fn topics(&self) -> Vec<&str> {
        BTreeSet::from_iter(self.partitions.keys().map(|place| &*place.topic)).into_iter().collect()
    }

    /// That of its largest replica.
    pub fn size(&self, place: &Place) -> u64 {
        self.sizes.get(place).and_then(|sizes| sizes.values().max().copied()).unwrap_or(0)
    }

    /// Where a partition will be once it has stopped moving.
    pub fn target(&self, place: &Place) -> Option<Vec<NodeId>> {
        self.moving.get(place).map(Reassignment::target).or_else(|| Some(self.partitions.get(place)?.replicas.clone()))
    }

    pub fn is_down(&self, broker: NodeId) -> bool {
        self.brokers.get(&broker).is_none_or(|info| info.is_fenced)
    }

    pub fn is_leaderless(&self, place: &Place) -> bool {
        self.partitions.get(place).is_some_and(|info| info.leader.is_none())
    }

    pub fn is_moving(&self, place: &Place) -> bool {
        self.moving.contains_key(place) || self.relocations.iter().any(|each| each.place == *place)
    }

    pub fn is_idle(&self) -> bool {
        self.moving.is_empty() && self.relocations.is_empty()
    }

    /// The directory that holds a broker's replica now.
    pub fn directory_of(&self, place: &Place, broker: NodeId) -> Option<&str> {
        let holds = |directory: &&LogDirectory| directory.logs.iter().any(|log| log.place == *place && !log.is_future);
        Some(&self.directories.get(&broker)?.iter().find(holds)?.path)
    }
}

/// A copy that is on its way between a broker's directories.
pub struct Relocation {
    pub place: Place,
    pub broker: NodeId,
    pub directory: String,
    pub copied: u64,
}
