//! StreamsGroupTopologyDescriptionUpdate (KIP-1331). Kafka hands the description to a Java plugin, and has none by
//! default. This responds as Kafka does without one, and no heartbeat asks a member to send it.

use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode};
use kafka_protocol::messages::{
    StreamsGroupTopologyDescriptionUpdateRequest, StreamsGroupTopologyDescriptionUpdateResponse,
};

use super::{Handler, RequestContext};

impl Handler for StreamsGroupTopologyDescriptionUpdateRequest {
    async fn handle(self, context: &RequestContext<'_>) -> StreamsGroupTopologyDescriptionUpdateResponse {
        let error = match context.service.authorize_with_reason(Operation::Read, Resource::Group(&self.group_id)) {
            Ok(()) => ApiError::new(ErrorCode::UnsupportedVersion, "Floodmark stores no descriptions of topologies."),
            Err(denial) => denial,
        };
        StreamsGroupTopologyDescriptionUpdateResponse::default()
            .with_error_code(error.wire_code())
            .with_error_message(error.wire_message())
    }
}
