//! AddRaftVoter. The node must already be an observer of the quorum, and keeps the address with which it joined. In v1
//! the caller may ask for a response before the change is committed, and still gets it afterwards.

use kafka_protocol::messages::{AddRaftVoterRequest, AddRaftVoterResponse};

use super::common::errors::code_and_message;
use super::common::ids::voter_selector;
use super::common::timeouts::admin_deadline;
use super::{AdminContext, AdminHandler};

impl AdminHandler for AddRaftVoterRequest {
    async fn handle(self, context: &AdminContext<'_>) -> AddRaftVoterResponse {
        let voter = voter_selector(self.voter_id, self.voter_directory_id);
        let added = context.service.add_voter(self.cluster_id.as_deref(), voter, admin_deadline(self.timeout_ms)).await;
        let (code, message) = code_and_message(added);
        AddRaftVoterResponse::default().with_error_code(code).with_error_message(message)
    }
}
