//! AddRaftVoter. The node must be an observer already, and keeps the address with which it joined. With the zero
//! directory id, whichever it has will do.

use floodmark_controller::VoterSelector;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, DirectoryId, ErrorCode, NodeId};
use kafka_protocol::messages::{AddRaftVoterRequest, AddRaftVoterResponse};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::shared::{admin_deadline, code_and_message};
use super::{Handler, RequestContext};
use crate::broker::with_controller_deadline;

impl Handler for AddRaftVoterRequest {
    async fn handle(self, call: &RequestContext<'_>) -> AddRaftVoterResponse {
        let add = async {
            call.broker
                .controller_client
                .add_voter(authorize_voter_change(call, &self.cluster_id, self.voter_id, self.voter_directory_id)?)
                .await
        };
        let (code, message) = code_and_message(with_controller_deadline(admin_deadline(self.timeout_ms), add).await);
        AddRaftVoterResponse::default().with_error_code(code).with_error_message(message)
    }
}

/// For a caller that may change the quorum.
pub fn authorize_voter_change(
    call: &RequestContext<'_>,
    cluster_id: &Option<StrBytes>,
    id: i32,
    directory: Uuid,
) -> Result<VoterSelector, ApiError> {
    call.authorize_with_reason(Operation::Alter, Resource::Cluster)?;
    let ours = call.broker.replicas.image().cluster_name().unwrap_or_default();
    if let Some(theirs) = cluster_id.as_ref().filter(|theirs| theirs.as_str() != ours) {
        return Err(ApiError::new(
            ErrorCode::InconsistentClusterId,
            format!("This is cluster {ours}, and not {theirs:?}."),
        ));
    }
    let id = NodeId::from_wire(id)
        .ok_or_else(|| ApiError::new(ErrorCode::InvalidRequest, format!("{id} is no node id.")))?;
    Ok(VoterSelector { id, directory: (!directory.is_nil()).then(|| DirectoryId::from(directory)) })
}
