//! UnregisterBroker, by which an operator removes a broker from the cluster's metadata.

use floodmark_wire::NodeId;
use kafka_protocol::messages::{UnregisterBrokerRequest, UnregisterBrokerResponse};

use super::common::errors::code_and_message;
use super::common::timeouts::admin_deadline;
use super::{AdminContext, AdminHandler};

impl AdminHandler for UnregisterBrokerRequest {
    async fn handle(self, context: &AdminContext<'_>) -> UnregisterBrokerResponse {
        let unregistered = context.service.unregister_broker(NodeId(self.broker_id.0), admin_deadline(0)).await;
        let (code, message) = code_and_message(unregistered);
        UnregisterBrokerResponse::default().with_error_code(code).with_error_message(message)
    }
}
