//! RemoveRaftVoter. The removed node remains an observer of the quorum for as long as it runs.

use kafka_protocol::messages::{RemoveRaftVoterRequest, RemoveRaftVoterResponse};

use super::common::errors::code_and_message;
use super::common::ids::voter_selector;
use super::common::timeouts::admin_deadline;
use super::{AdminContext, AdminHandler};

impl AdminHandler for RemoveRaftVoterRequest {
    async fn handle(self, context: &AdminContext<'_>) -> RemoveRaftVoterResponse {
        let voter = voter_selector(self.voter_id, self.voter_directory_id);
        let removed = context.service.remove_voter(self.cluster_id.as_deref(), voter, admin_deadline(0)).await;
        let (code, message) = code_and_message(removed);
        RemoveRaftVoterResponse::default().with_error_code(code).with_error_message(message)
    }
}
