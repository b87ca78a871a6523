//! InitProducerId, for idempotent producers. One that asks again, with v3's id and epoch, simply gets a new id.

use floodmark_wire::ErrorCode;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse, ProducerId};

use super::{Call, Handler};

impl Handler for InitProducerIdRequest {
    async fn handle(self, call: &Call<'_>) -> InitProducerIdResponse {
        let id = match self.transactional_id.is_some() || (self.producer_id.0 == -1) != (self.producer_epoch == -1) {
            true => Err(ErrorCode::InvalidRequest),
            false => call.broker.next_producer_id().await.ok_or(ErrorCode::CoordinatorLoadInProgress),
        };
        match id {
            Ok(id) => InitProducerIdResponse::default().with_producer_id(ProducerId(id.0)),
            Err(error) => InitProducerIdResponse::default().with_error_code(error.code()).with_producer_epoch(-1),
        }
    }
}
