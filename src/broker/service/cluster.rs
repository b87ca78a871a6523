//! Changing which nodes the cluster has, and its features.

use floodmark_controller::VoterSelector;
use floodmark_metadata::decide::{RaiseFormat, Unregister};
use floodmark_metadata::timeline::{AdminAction, AdminChange};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, FormatLevel, NodeId};
use tokio::time::Instant;

use super::Service;
use crate::server::with_controller_deadline;

/// Kafka's features, each with the only level that Floodmark supports. `metadata.version` 33 stands for Kafka 4.4,
/// whose API versions this node serves.
pub const FIXED_FEATURES: [(&str, i16); 6] = [
    ("eligible.leader.replicas.version", 1),
    ("group.version", 1),
    ("metadata.version", 33),
    ("share.version", 2),
    ("streams.version", 1),
    ("transaction.version", 2),
];

impl Service<'_> {
    /// Gives a vote to a node that is an observer of the quorum. If `cluster` is given, it must be this cluster's id.
    pub async fn add_voter(
        &self,
        cluster: Option<&str>,
        voter: VoterSelector,
        deadline: Instant,
    ) -> Result<(), ApiError> {
        self.authorize_voter_change(cluster, voter)?;
        with_controller_deadline(deadline, self.server.controller_client.add_voter(voter)).await?;
        self.record_changes([AdminChange::of_node(AdminAction::AddVoter, voter.id)]).await;
        Ok(())
    }

    /// Makes a voter an observer. If `cluster` is given, it must be this cluster's id.
    pub async fn remove_voter(
        &self,
        cluster: Option<&str>,
        voter: VoterSelector,
        deadline: Instant,
    ) -> Result<(), ApiError> {
        self.authorize_voter_change(cluster, voter)?;
        with_controller_deadline(deadline, self.server.controller_client.remove_voter(voter)).await?;
        self.record_changes([AdminChange::of_node(AdminAction::RemoveVoter, voter.id)]).await;
        Ok(())
    }

    fn authorize_voter_change(&self, cluster: Option<&str>, voter: VoterSelector) -> Result<(), ApiError> {
        self.authorize_with_reason(Operation::Alter, Resource::Cluster)?;
        let own_cluster = self.server.image().cluster_name().unwrap_or_default();
        if let Some(other_cluster) = cluster.filter(|cluster| *cluster != own_cluster) {
            let problem = format!("This is cluster {own_cluster}, and not {other_cluster:?}.");
            return Err(ApiError::new(ErrorCode::InconsistentClusterId, problem));
        }
        if voter.id.0 < 0 {
            return Err(ApiError::new(ErrorCode::InvalidRequest, format!("{} is not a valid node id.", voter.id)));
        }
        Ok(())
    }

    pub async fn unregister_broker(&self, id: NodeId, deadline: Instant) -> Result<(), ApiError> {
        self.authorize_with_reason(Operation::Alter, Resource::Cluster)?;
        self.forward_to_controller(Unregister(id), deadline).await
    }

    /// Has the quorum forget a node that has the controller role and no vote.
    pub async fn unregister_controller(&self, id: NodeId, deadline: Instant) -> Result<(), ApiError> {
        self.authorize_with_reason(Operation::Alter, Resource::Cluster)?;
        with_controller_deadline(deadline, self.server.controller_client.remove_learner(id)).await?;
        self.record_changes([AdminChange::of_node(AdminAction::UnregisterController, id)]).await;
        Ok(())
    }

    /// Sets each named feature to its level. Floodmark's format level is the only one that can change.
    pub async fn update_features(
        &self,
        updates: &[(&str, i16)],
        validate_only: bool,
        deadline: Instant,
    ) -> Result<(), ApiError> {
        self.authorize_with_reason(Operation::Alter, Resource::Cluster)?;
        let mut format_level = None;
        for &(name, level) in updates {
            let problem = match FIXED_FEATURES.iter().find(|(known, _)| *known == name) {
                Some(&(_, fixed_level)) if fixed_level != level => {
                    format!("{name} is always at level {fixed_level}, and cannot be at {level}.")
                }
                None if name == FormatLevel::FEATURE => {
                    format_level = Some(FormatLevel(level));
                    continue;
                }
                None if level != 0 => format!("There is no feature {name:?} to be at level {level}."),
                _ => continue,
            };
            return Err(ApiError::new(ErrorCode::InvalidUpdateVersion, problem));
        }
        let Some(level) = format_level else { return Ok(()) };
        self.forward_to_controller(RaiseFormat { level, validate_only }, deadline).await
    }
}
