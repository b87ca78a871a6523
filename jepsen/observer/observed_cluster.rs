//! The latest that is known of the cluster. It steers the run; only the history is ever checked.

use std::collections::BTreeMap;

use kafka_protocol::messages::describe_quorum_response::PartitionData;
use kafka_protocol::messages::metadata_response::{MetadataResponsePartition, MetadataResponseTopic};
use kafka_protocol::messages::{BrokerId, MetadataResponse};

use super::LeaderChange;
use crate::Node;
use crate::history::Micros;
use crate::run::Placement;
use crate::setup::Setup;

pub const CONTROLLER: &str = "controller";
/// The only partition of its topic, so its leader coordinates every group.
pub const COORDINATOR: &str = "__consumer_offsets-0";

#[derive(Default)]
pub struct ObservedCluster {
    pub metadata_by_node: BTreeMap<Node, ObservedMetadata>,
    leaders: BTreeMap<String, LeaderChange>,
    /// The replicas of the workloads' lasting topics, by topic and partition.
    replicas: BTreeMap<&'static str, Vec<Vec<Node>>>,
    /// When the quorum was last asked, and showed every voter level with its leader.
    quorum_caught_up_at: Option<Micros>,
    /// For each partition and the controller, when the newest of its acknowledged requests began.
    last_acknowledged_start: BTreeMap<String, Micros>,
    pub acknowledgement_count: usize,
    /// The nodes that are cut off from a majority just now.
    pub minority: Vec<Node>,
}

/// One node's answer to Metadata.
pub struct ObservedMetadata {
    pub requested_at: Micros,
    broker_count: usize,
    pub topics: BTreeMap<String, ObservedTopic>,
}

pub struct ObservedTopic {
    pub id: String,
    pub partitions: Vec<ObservedPartition>,
}

pub struct ObservedPartition {
    pub leader: Option<Node>,
    epoch: i32,
    pub replicas: Vec<Node>,
    pub in_sync: Vec<Node>,
}

impl ObservedCluster {
    /// Returns the changes of leader that are news.
    pub fn apply_metadata(
        &mut self,
        setup: &Setup,
        node: Node,
        asked: Micros,
        response: &MetadataResponse,
    ) -> Vec<LeaderChange> {
        let topics = response.topics.iter().filter_map(|topic| Some((topic.name.as_ref()?.to_string(), topic.into())));
        let view =
            ObservedMetadata { requested_at: asked, broker_count: response.brokers.len(), topics: topics.collect() };
        let mut changes = Vec::new();
        let lasting = setup.topics().map(|topic| topic.name);
        for name in lasting.chain(COORDINATOR.strip_suffix("-0")) {
            let Some(ObservedTopic { partitions, .. }) = view.topics.get(name) else { continue };
            self.replicas.insert(name, partitions.iter().map(|partition| partition.replicas.clone()).collect());
            for (index, &ObservedPartition { leader, epoch, .. }) in partitions.iter().enumerate() {
                changes.extend(self.apply_leader(LeaderChange { of: format!("{name}-{index}"), epoch, leader }));
            }
        }
        self.metadata_by_node.insert(node, view);
        changes
    }

    pub fn apply_quorum(&mut self, asked: Micros, quorum: &PartitionData) -> Option<LeaderChange> {
        let is_level = quorum.current_voters.iter().all(|voter| voter.log_end_offset >= quorum.high_watermark);
        if is_level && quorum.observers.is_empty() {
            self.quorum_caught_up_at = self.quorum_caught_up_at.max(Some(asked));
        }
        self.apply_leader(LeaderChange {
            of: CONTROLLER.to_owned(),
            epoch: quorum.leader_epoch,
            leader: node_from_broker_id(quorum.leader_id),
        })
    }

    fn apply_leader(&mut self, new: LeaderChange) -> Option<LeaderChange> {
        // A broker reports no leader, in the same epoch, for as long as it does not list the one that there is.
        let rank = |leader: &LeaderChange| (leader.epoch, leader.leader.is_some());
        self.leaders.get(&new.of).is_none_or(|old| rank(old) < rank(&new)).then(|| {
            self.leaders.insert(new.of.clone(), new.clone());
            new
        })
    }

    pub fn record_acknowledgement(&mut self, partition: &str, began: Micros) {
        let newest = self.last_acknowledged_start.entry(partition.to_owned()).or_default();
        *newest = began.max(*newest);
        self.acknowledgement_count += 1;
    }

    pub fn has_acknowledged_since(&self, partition: &str, since: Micros) -> bool {
        self.last_acknowledged_start.get(partition).is_some_and(|began| *began >= since)
    }

    /// Whether all that has ever acknowledged anything has done so again.
    pub fn all_acknowledged_since(&self, since: Micros) -> bool {
        self.last_acknowledged_start.values().all(|began| *began >= since)
    }

    pub fn leader(&self, of: &str) -> Option<Node> {
        self.leaders.get(of)?.leader
    }

    /// A partition, such as `queue-0`, as one node last reported it.
    pub fn partition(&self, node: Node, name: &str) -> Option<&ObservedPartition> {
        let (topic, index) = name.rsplit_once('-')?;
        self.metadata_by_node.get(&node)?.topics.get(topic)?.partitions.get(index.parse::<usize>().ok()?)
    }

    /// `None` until all of the workloads' lasting topics have been seen.
    pub fn placements(&self, setup: &Setup) -> Option<Vec<Placement>> {
        let mut placements = Vec::new();
        for topic in setup.topics() {
            for index in 0..topic.partitions {
                let replicas = self.replicas.get(topic.name)?.get(index as usize)?.clone();
                placements.push(Placement { partition: topic.partition_name(index), replicas });
            }
        }
        Some(placements)
    }

    pub fn why_unsettled(&self, setup: &Setup, since: Micros) -> Option<String> {
        let of_node = |node| match self.metadata_by_node.get(&node).filter(|view| view.requested_at >= since) {
            Some(view) => view.why_unsettled(setup).map(|complaint| format!("node {node} says that {complaint}")),
            None => Some(format!("node {node} does not answer")),
        };
        let of_quorum = || {
            (self.quorum_caught_up_at < Some(since)).then(|| "not every voter is level with the controller".to_owned())
        };
        setup.node_ids().find_map(of_node).or_else(of_quorum)
    }
}

impl ObservedMetadata {
    fn why_unsettled(&self, setup: &Setup) -> Option<String> {
        if self.broker_count < setup.nodes {
            return Some(format!("only {} brokers are alive", self.broker_count));
        }
        self.topics.iter().find_map(|(name, topic)| {
            topic.partitions.iter().enumerate().find_map(
                |(index, ObservedPartition { leader, replicas, in_sync, .. })| match leader {
                    None => Some(format!("{name}-{index} has no leader")),
                    _ if in_sync.len() < replicas.len() => Some(format!("{name}-{index} has only {in_sync:?} in sync")),
                    _ => None,
                },
            )
        })
    }
}

impl From<&MetadataResponseTopic> for ObservedTopic {
    fn from(topic: &MetadataResponseTopic) -> Self {
        let mut partitions = Vec::from_iter(&topic.partitions);
        partitions.sort_by_key(|partition| partition.partition_index);
        let view = |partition: &MetadataResponsePartition| ObservedPartition {
            leader: node_from_broker_id(partition.leader_id),
            epoch: partition.leader_epoch,
            replicas: partition.replica_nodes.iter().map(|id| id.0).collect(),
            in_sync: partition.isr_nodes.iter().map(|id| id.0).collect(),
        };
        Self { id: topic.topic_id.to_string(), partitions: partitions.into_iter().map(view).collect() }
    }
}

fn node_from_broker_id(id: BrokerId) -> Option<Node> {
    (id.0 >= 0).then_some(id.0)
}
