//! AddRaftVoter. The node must already be an observer of the quorum, and keeps the address with which it joined. The
//! zero directory id matches whichever directory id the node has.

use floodmark_controller::VoterSelector;
use floodmark_metadata::timeline::{AdminAction, AdminChange};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, DirectoryId, ErrorCode, NodeId};
use kafka_protocol::messages::{AddRaftVoterRequest, AddRaftVoterResponse};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::common::errors::code_and_message;
use super::common::timeouts::admin_deadline;
use super::{Handler, RequestContext};
use crate::broker::with_controller_deadline;

impl Handler for AddRaftVoterRequest {
    async fn handle(self, context: &RequestContext<'_>) -> AddRaftVoterResponse {
        let add = async {
            let voter = authorize_voter_change(context, &self.cluster_id, self.voter_id, self.voter_directory_id)?;
            context.broker.controller_client.add_voter(voter).await?;
            context.record_changes([AdminChange::of_node(AdminAction::AddVoter, voter.id)]).await;
            Ok(())
        };
        let (code, message) = code_and_message(with_controller_deadline(admin_deadline(self.timeout_ms), add).await);
        AddRaftVoterResponse::default().with_error_code(code).with_error_message(message)
    }
}

/// Checks that the caller may change the quorum and has named this cluster. Returns the voter that the request means.
pub fn authorize_voter_change(
    context: &RequestContext<'_>,
    cluster_id: &Option<StrBytes>,
    id: i32,
    directory: Uuid,
) -> Result<VoterSelector, ApiError> {
    context.authorize_with_reason(Operation::Alter, Resource::Cluster)?;
    let own_cluster = context.broker.replicas.image().cluster_name().unwrap_or_default();
    if let Some(requested_cluster) =
        cluster_id.as_ref().filter(|requested_cluster| requested_cluster.as_str() != own_cluster)
    {
        return Err(ApiError::new(
            ErrorCode::InconsistentClusterId,
            format!("This is cluster {own_cluster}, and not {requested_cluster:?}."),
        ));
    }
    let id = NodeId::from_wire(id)
        .ok_or_else(|| ApiError::new(ErrorCode::InvalidRequest, format!("{id} is not a valid node id.")))?;
    Ok(VoterSelector { id, directory: (!directory.is_nil()).then(|| DirectoryId::from(directory)) })
}
