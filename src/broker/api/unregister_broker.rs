//! UnregisterBroker, by which an operator removes a broker from the cluster's metadata.

use floodmark_metadata::decide::Unregister;
use floodmark_security::{Operation, Resource};
use floodmark_wire::NodeId;
use kafka_protocol::messages::{UnregisterBrokerRequest, UnregisterBrokerResponse};

use super::common::errors::code_and_message;
use super::common::timeouts::admin_deadline;
use super::{Handler, RequestContext};

impl Handler for UnregisterBrokerRequest {
    async fn handle(self, context: &RequestContext<'_>) -> UnregisterBrokerResponse {
        let unregister = async {
            context.authorize_with_reason(Operation::Alter, Resource::Cluster)?;
            context.forward_to_controller(Unregister(NodeId(self.broker_id.0)), admin_deadline(0)).await
        };
        let (code, message) = code_and_message(unregister.await);
        UnregisterBrokerResponse::default().with_error_code(code).with_error_message(message)
    }
}
