//! Administering the metadata quorum: describing it, changing its voters, and raising the cluster's format level. These
//! requests can be sent to any broker.

use floodmark_wire::{ApiError, DirectoryId, FormatLevel, NodeId, RELEASE, text};
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::messages::describe_quorum_response::ReplicaState;
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::{
    AddRaftVoterRequest, ApiVersionsRequest, DescribeQuorumRequest, RemoveRaftVoterRequest, UpdateFeaturesRequest,
};

use crate::{Client, Result, check_error_with_message, single_entry};

/// In Kafka's protocol, the metadata log is partition 0 of this topic.
const METADATA_TOPIC: &str = "__cluster_metadata";

/// The metadata quorum as its leader sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuorumDescription {
    pub leader: NodeId,
    pub leader_epoch: i32,
    pub high_watermark: i64,
    pub voters: Vec<QuorumReplica>,
    /// The nodes that follow the log without a vote.
    pub observers: Vec<QuorumReplica>,
}

/// One voter or observer of the metadata quorum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QuorumReplica {
    pub node: NodeId,
    /// The end of the node's metadata log, or `None` until the leader has heard from the node.
    pub log_end: Option<i64>,
    pub directory_id: DirectoryId,
    /// How long ago the leader last heard from the node, in milliseconds, or `None` if it never has.
    pub silence_ms: Option<i64>,
}

impl Client {
    pub async fn describe_quorum(&self) -> Result<QuorumDescription> {
        let topic =
            TopicData::default().with_topic_name(text(METADATA_TOPIC)).with_partitions(vec![PartitionData::default()]);
        let response = self.call_any_broker(&DescribeQuorumRequest::default().with_topics(vec![topic]), 0..=2).await?;
        ApiError::check(response.error_code, response.error_message.as_deref())?;
        let log = single_entry(single_entry(response.topics)?.partitions)?;
        ApiError::check(log.error_code, log.error_message.as_deref())?;
        // The leader reports its current time as its own last fetch. Using that avoids comparing two machines' clocks.
        let now_ms = log.current_voters.iter().map(|voter| voter.last_fetch_timestamp).max().unwrap_or(0);
        Ok(QuorumDescription {
            leader: NodeId(log.leader_id.0),
            leader_epoch: log.leader_epoch,
            high_watermark: log.high_watermark,
            voters: sorted_replicas(&log.current_voters, now_ms),
            observers: sorted_replicas(&log.observers, now_ms),
        })
    }

    /// Makes an observer a voter. The node must have the controller role.
    pub async fn add_voter(&self, node: NodeId) -> Result<()> {
        let request = AddRaftVoterRequest::default()
            .with_cluster_id(None)
            .with_voter_id(node.0)
            .with_timeout_ms(self.broker_timeout_ms());
        let response = self.call_any_broker(&request, 0..=0).await?;
        check_error_with_message(response.error_code, &response.error_message)
    }

    /// Removes a node from the voters.
    pub async fn remove_voter(&self, node: NodeId) -> Result<()> {
        let request = RemoveRaftVoterRequest::default().with_cluster_id(None).with_voter_id(node.0);
        let response = self.call_any_broker(&request, 0..=0).await?;
        check_error_with_message(response.error_code, &response.error_message)
    }

    /// Returns the cluster's format level, and the highest level that the responding broker supports. Returns `None`
    /// for Apache Kafka, which has no format level.
    pub async fn fetch_format_levels(&self) -> Result<Option<(FormatLevel, FormatLevel)>> {
        let request = ApiVersionsRequest::default()
            .with_client_software_name(text("floodmark"))
            .with_client_software_version(text(RELEASE));
        let response = self.call_any_broker(&request, 3..=4).await?;
        let in_use = response.finalized_features.iter().find(|feature| feature.name.as_str() == FormatLevel::FEATURE);
        let newest = response.supported_features.iter().find(|feature| feature.name.as_str() == FormatLevel::FEATURE);
        let (Some(in_use), Some(newest)) = (in_use, newest) else { return Ok(None) };
        Ok(Some((FormatLevel(in_use.max_version_level), FormatLevel(newest.max_version))))
    }

    /// Raises the cluster's format level, or with `validate_only` just checks that it could be raised.
    pub async fn raise_format_level(&self, level: FormatLevel, validate_only: bool) -> Result<()> {
        let update =
            FeatureUpdateKey::default().with_feature(text(FormatLevel::FEATURE)).with_max_version_level(level.0);
        let request =
            UpdateFeaturesRequest::default().with_feature_updates(vec![update]).with_validate_only(validate_only);
        let response = self.call_any_broker(&request.with_timeout_ms(self.broker_timeout_ms()), 2..=2).await?;
        check_error_with_message(response.error_code, &response.error_message)
    }
}

fn sorted_replicas(states: &[ReplicaState], now_ms: i64) -> Vec<QuorumReplica> {
    let replicas = states.iter().map(|state| QuorumReplica {
        node: NodeId(state.replica_id.0),
        log_end: (state.log_end_offset >= 0).then_some(state.log_end_offset),
        directory_id: state.replica_directory_id.into(),
        silence_ms: (state.last_fetch_timestamp >= 0).then(|| now_ms.saturating_sub(state.last_fetch_timestamp).max(0)),
    });
    let mut replicas: Vec<_> = replicas.collect();
    replicas.sort_by_key(|replica| replica.node);
    replicas
}
