//! UnregisterController, by which an operator has the quorum forget a controller that has no vote.

use floodmark_wire::NodeId;
use kafka_protocol::messages::{UnregisterControllerRequest, UnregisterControllerResponse};

use super::common::errors::code_and_message;
use super::common::timeouts::admin_deadline;
use super::{AdminContext, AdminHandler};

impl AdminHandler for UnregisterControllerRequest {
    async fn handle(self, context: &AdminContext<'_>) -> UnregisterControllerResponse {
        let unregistered = context.service.unregister_controller(NodeId(self.controller_id), admin_deadline(0)).await;
        let (code, message) = code_and_message(unregistered);
        UnregisterControllerResponse::default().with_error_code(code).with_error_message(message)
    }
}
