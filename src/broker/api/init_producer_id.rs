//! InitProducerId. From v3 a producer that wants a new epoch says which it has, and v4 adds PRODUCER_FENCED. One with no
//! transactional id simply gets a new producer id each time.

use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, ProducerLife};
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};

use super::{Call, Handler};

impl Handler for InitProducerIdRequest {
    async fn handle(self, call: &Call<'_>) -> InitProducerIdResponse {
        let claims = (self.producer_id.0 != -1).then(|| ProducerLife::new(self.producer_id.0, self.producer_epoch));
        let unused_id = call.broker.next_producer_id();
        let permission = match &self.transactional_id {
            Some(id) => call.authorize(Operation::Write, Resource::TransactionalId(id)),
            None if call.permissions(|can| can.allow_on_some_topic(Operation::Write)) => Ok(()),
            None => call.authorize(Operation::IdempotentWrite, Resource::Cluster),
        };
        let given = match &self.transactional_id {
            _ if let Err(error) = permission => Err(error),
            _ if claims.is_some() != (self.producer_epoch != -1) => Err(ErrorCode::InvalidRequest),
            Some(id) => call.broker.transactions.init(id, claims, self.transaction_timeout_ms, unused_id).await,
            None => unused_id.await.map(|id| ProducerLife::new(id.0, 0)).ok_or(ErrorCode::CoordinatorLoadInProgress),
        };
        let response = InitProducerIdResponse::default();
        match given.map_err(call.fencing(4)) {
            Ok(producer) => response.with_producer_id(producer.id.0.into()).with_producer_epoch(producer.epoch.0),
            Err(error) => response.with_error_code(error.code()).with_producer_epoch(-1),
        }
    }
}
