//! RemoveRaftVoter. The node stays as an observer for as long as it runs.

use kafka_protocol::messages::{RemoveRaftVoterRequest, RemoveRaftVoterResponse};

use super::add_raft_voter::authorize_voter_change;
use super::shared::{admin_deadline, code_and_message};
use super::{Handler, RequestContext};
use crate::broker::with_controller_deadline;

impl Handler for RemoveRaftVoterRequest {
    async fn handle(self, call: &RequestContext<'_>) -> RemoveRaftVoterResponse {
        let remove = async {
            call.broker
                .controller_client
                .remove_voter(authorize_voter_change(call, &self.cluster_id, self.voter_id, self.voter_directory_id)?)
                .await
        };
        let (code, message) = code_and_message(with_controller_deadline(admin_deadline(0), remove).await);
        RemoveRaftVoterResponse::default().with_error_code(code).with_error_message(message)
    }
}
