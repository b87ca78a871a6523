//! The metadata quorum as its leader sees it. Any broker forwards the question there.

use floodmark_wire::{ApiError, NodeId, text};
use kafka_protocol::messages::DescribeQuorumRequest;
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::messages::describe_quorum_response::ReplicaState;

use crate::{Client, Result, only};

/// The protocol names the metadata log as partition 0 of this topic.
const METADATA_TOPIC: &str = "__cluster_metadata";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuorumDescription {
    pub leader: NodeId,
    pub leader_epoch: i32,
    pub high_watermark: i64,
    pub voters: Vec<QuorumReplica>,
    /// The nodes that follow the log without a vote.
    pub observers: Vec<QuorumReplica>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QuorumReplica {
    pub node: NodeId,
    /// `None` until the leader has heard from the node.
    pub log_end: Option<i64>,
}

impl Client {
    pub async fn describe_quorum(&self) -> Result<QuorumDescription> {
        let topic =
            TopicData::default().with_topic_name(text(METADATA_TOPIC)).with_partitions(vec![PartitionData::default()]);
        let response = self.call_any(&DescribeQuorumRequest::default().with_topics(vec![topic]), 0..=2).await?;
        ApiError::check(response.error_code, response.error_message.as_deref())?;
        let log = only(only(response.topics)?.partitions)?;
        ApiError::check(log.error_code, log.error_message.as_deref())?;
        Ok(QuorumDescription {
            leader: NodeId(log.leader_id.0),
            leader_epoch: log.leader_epoch,
            high_watermark: log.high_watermark,
            voters: sorted_replicas(&log.current_voters),
            observers: sorted_replicas(&log.observers),
        })
    }
}

fn sorted_replicas(states: &[ReplicaState]) -> Vec<QuorumReplica> {
    let replicas = states.iter().map(|state| QuorumReplica {
        node: NodeId(state.replica_id.0),
        log_end: (state.log_end_offset >= 0).then_some(state.log_end_offset),
    });
    let mut replicas: Vec<_> = replicas.collect();
    replicas.sort_by_key(|replica| replica.node);
    replicas
}
