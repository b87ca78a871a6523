//! RemoveRaftVoter. The removed node remains an observer of the quorum for as long as it runs.

use floodmark_metadata::timeline::{AdminAction, AdminChange};
use kafka_protocol::messages::{RemoveRaftVoterRequest, RemoveRaftVoterResponse};

use super::add_raft_voter::authorize_voter_change;
use super::common::errors::code_and_message;
use super::common::timeouts::admin_deadline;
use super::{Handler, RequestContext};
use crate::broker::with_controller_deadline;

impl Handler for RemoveRaftVoterRequest {
    async fn handle(self, context: &RequestContext<'_>) -> RemoveRaftVoterResponse {
        let remove = async {
            let voter = authorize_voter_change(context, &self.cluster_id, self.voter_id, self.voter_directory_id)?;
            context.broker.controller_client.remove_voter(voter).await?;
            context.record_changes([AdminChange::of_node(AdminAction::RemoveVoter, voter.id)]).await;
            Ok(())
        };
        let (code, message) = code_and_message(with_controller_deadline(admin_deadline(0), remove).await);
        RemoveRaftVoterResponse::default().with_error_code(code).with_error_message(message)
    }
}
