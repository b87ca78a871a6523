//! UnregisterBroker.

use floodmark_metadata::decide::Unregister;
use floodmark_wire::NodeId;
use kafka_protocol::messages::{UnregisterBrokerRequest, UnregisterBrokerResponse};

use super::shared::{admin_deadline, code_and_message};
use super::{Call, Handler};

impl Handler for UnregisterBrokerRequest {
    async fn handle(self, call: &Call<'_>) -> UnregisterBrokerResponse {
        let (code, message) =
            code_and_message(call.broker.forward(Unregister(NodeId(self.broker_id.0)), admin_deadline(0)).await);
        UnregisterBrokerResponse::default().with_error_code(code).with_error_message(message)
    }
}
