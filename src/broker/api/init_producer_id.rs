//! InitProducerId. From v3 a producer that wants a new epoch says which it has, and v4 adds PRODUCER_FENCED. One with no
//! transactional id simply gets a new producer id each time.

use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, ProducerIdAndEpoch};
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};

use super::{Handler, RequestContext};

impl Handler for InitProducerIdRequest {
    async fn handle(self, call: &RequestContext<'_>) -> InitProducerIdResponse {
        let claims =
            (self.producer_id.0 != -1).then(|| ProducerIdAndEpoch::new(self.producer_id.0, self.producer_epoch));
        let unused_id = call.broker.next_producer_id();
        let permission = match &self.transactional_id {
            Some(id) => call.authorize(Operation::Write, Resource::TransactionalId(id)),
            None if call.with_permissions(|can| can.allows_on_some_topic(Operation::Write)) => Ok(()),
            None => call.authorize(Operation::IdempotentWrite, Resource::Cluster),
        };
        let given = match &self.transactional_id {
            _ if let Err(error) = permission => Err(error),
            _ if claims.is_some() != (self.producer_epoch != -1) => Err(ErrorCode::InvalidRequest),
            Some(id) => {
                call.broker
                    .transaction_coordinator
                    .init_producer_id(id, claims, self.transaction_timeout_ms, unused_id)
                    .await
            }
            None => {
                unused_id.await.map(|id| ProducerIdAndEpoch::new(id.0, 0)).ok_or(ErrorCode::CoordinatorLoadInProgress)
            }
        };
        let response = InitProducerIdResponse::default();
        match given.map_err(call.map_fenced_error_before(4)) {
            Ok(producer) => response.with_producer_id(producer.id.0.into()).with_producer_epoch(producer.epoch.0),
            Err(error) => response.with_error_code(error.code()).with_producer_epoch(-1),
        }
    }
}
