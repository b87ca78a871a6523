//! The latest observed state of the cluster. It only steers the run: the checker looks at nothing but the history.

use std::collections::BTreeMap;

use kafka_protocol::messages::describe_quorum_response::PartitionData;
use kafka_protocol::messages::metadata_response::{MetadataResponsePartition, MetadataResponseTopic};
use kafka_protocol::messages::{BrokerId, MetadataResponse};

use super::LeaderChange;
use crate::Node;
use crate::history::Micros;
use crate::run::Placement;
use crate::setup::Setup;

/// The name under which the quorum's leader is tracked, beside the names of partitions.
pub const CONTROLLER: &str = "controller";
/// The offsets topic is given only this partition, so its leader coordinates every group.
pub const COORDINATOR: &str = "__consumer_offsets-0";

/// What the nodes have last reported, and which requests of the clients were last acknowledged.
#[derive(Default)]
pub struct ObservedCluster {
    pub metadata_by_node: BTreeMap<Node, ObservedMetadata>,
    /// The newest known leader of each partition and of [`CONTROLLER`].
    leaders: BTreeMap<String, LeaderChange>,
    /// The replicas of the workloads' topics and of the offsets topic, by topic and then by partition index.
    replicas: BTreeMap<&'static str, Vec<Vec<Node>>>,
    /// When the latest DescribeQuorum request was sent that showed every voter caught up, and no observers.
    quorum_caught_up_at: Option<Micros>,
    /// For each partition and for [`CONTROLLER`], when the newest of its acknowledged requests began.
    last_acknowledged_start: BTreeMap<String, Micros>,
    pub acknowledgement_count: usize,
    /// The nodes that are currently isolated from the majority.
    pub minority: Vec<Node>,
}

/// One node's response to a Metadata request.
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
    /// Stores a node's Metadata response, and returns the leader changes that no node had reported yet.
    pub fn apply_metadata(
        &mut self,
        setup: &Setup,
        node: Node,
        requested_at: Micros,
        response: &MetadataResponse,
    ) -> Vec<LeaderChange> {
        let topics = response.topics.iter().filter_map(|topic| Some((topic.name.as_ref()?.to_string(), topic.into())));
        let view = ObservedMetadata { requested_at, broker_count: response.brokers.len(), topics: topics.collect() };
        let mut changes = Vec::new();
        let workload_topics = setup.topics().map(|topic| topic.name);
        for name in workload_topics.chain(COORDINATOR.strip_suffix("-0")) {
            let Some(ObservedTopic { partitions, .. }) = view.topics.get(name) else { continue };
            self.replicas.insert(name, partitions.iter().map(|partition| partition.replicas.clone()).collect());
            for (index, &ObservedPartition { leader, epoch, .. }) in partitions.iter().enumerate() {
                changes.extend(self.apply_leader(LeaderChange { of: format!("{name}-{index}"), epoch, leader }));
            }
        }
        self.metadata_by_node.insert(node, view);
        changes
    }

    /// Stores a DescribeQuorum response, and returns the change of controller if it is a new one.
    pub fn apply_quorum(&mut self, requested_at: Micros, quorum: &PartitionData) -> Option<LeaderChange> {
        let are_voters_caught_up =
            quorum.current_voters.iter().all(|voter| voter.log_end_offset >= quorum.high_watermark);
        if are_voters_caught_up && quorum.observers.is_empty() {
            self.quorum_caught_up_at = self.quorum_caught_up_at.max(Some(requested_at));
        }
        self.apply_leader(LeaderChange {
            of: CONTROLLER.to_owned(),
            epoch: quorum.leader_epoch,
            leader: node_from_broker_id(quorum.leader_id),
        })
    }

    /// Stores and returns `new` if it is newer than the known leader.
    fn apply_leader(&mut self, new: LeaderChange) -> Option<LeaderChange> {
        // A broker that does not list the leader as alive reports no leader, in the same epoch. So within an epoch, a
        // known leader outranks none.
        let rank = |change: &LeaderChange| (change.epoch, change.leader.is_some());
        let is_newer = self.leaders.get(&new.of).is_none_or(|old| rank(old) < rank(&new));
        if !is_newer {
            return None;
        }
        self.leaders.insert(new.of.clone(), new.clone());
        Some(new)
    }

    pub fn record_acknowledgement(&mut self, partition: &str, began: Micros) {
        let newest = self.last_acknowledged_start.entry(partition.to_owned()).or_default();
        *newest = began.max(*newest);
        self.acknowledgement_count += 1;
    }

    pub fn has_acknowledged_since(&self, partition: &str, since: Micros) -> bool {
        self.last_acknowledged_start.get(partition).is_some_and(|began| *began >= since)
    }

    /// Whether every partition, and the controller, that has ever acknowledged a request has also acknowledged one that
    /// began at or after `since`.
    pub fn all_acknowledged_since(&self, since: Micros) -> bool {
        self.last_acknowledged_start.values().all(|began| *began >= since)
    }

    /// The newest known leader of a partition, or of [`CONTROLLER`].
    pub fn leader(&self, name: &str) -> Option<Node> {
        self.leaders.get(name)?.leader
    }

    /// A partition, such as `queue-0`, as one node last reported it.
    pub fn partition(&self, node: Node, name: &str) -> Option<&ObservedPartition> {
        let (topic, index) = name.rsplit_once('-')?;
        self.metadata_by_node.get(&node)?.topics.get(topic)?.partitions.get(index.parse::<usize>().ok()?)
    }

    /// Whether `node` last reported itself as the leader of a partition. It may have been deposed since.
    pub fn claims_to_lead(&self, node: Node, name: &str) -> bool {
        self.partition(node, name).is_some_and(|partition| partition.leader == Some(node))
    }

    /// The replicas of every workload partition. `None` until all the workloads' topics have been seen.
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

    /// Says what is wrong with the cluster, judging only by responses to requests sent at or after `since`.
    pub fn why_unsettled(&self, setup: &Setup, since: Micros) -> Option<String> {
        let node_problem = |node| match self.metadata_by_node.get(&node).filter(|view| view.requested_at >= since) {
            Some(view) => view.why_unsettled(setup).map(|problem| format!("node {node} says that {problem}")),
            None => Some(format!("node {node} does not answer")),
        };
        let quorum_problem = || {
            (self.quorum_caught_up_at < Some(since))
                .then(|| "not every voter is caught up with the controller".to_owned())
        };
        setup.node_ids().find_map(node_problem).or_else(quorum_problem)
    }
}

impl ObservedMetadata {
    fn why_unsettled(&self, setup: &Setup) -> Option<String> {
        if self.broker_count < setup.nodes {
            return Some(format!("only {} brokers are alive", self.broker_count));
        }
        for (name, topic) in &self.topics {
            for (index, ObservedPartition { leader, replicas, in_sync, .. }) in topic.partitions.iter().enumerate() {
                if leader.is_none() {
                    return Some(format!("{name}-{index} has no leader"));
                }
                if in_sync.len() < replicas.len() {
                    return Some(format!("{name}-{index} has only {in_sync:?} in sync"));
                }
            }
        }
        None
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
