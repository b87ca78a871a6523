//! InitProducerId. From v3 a producer that wants a new epoch gives its current id and epoch, and v4 adds
//! PRODUCER_FENCED. A producer with no transactional id simply gets a new producer id each time.

use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, ProducerIdAndEpoch};
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};

use super::{Handler, RequestContext};

impl Handler for InitProducerIdRequest {
    async fn handle(self, context: &RequestContext<'_>) -> InitProducerIdResponse {
        let expected_producer =
            (self.producer_id.0 != -1).then(|| ProducerIdAndEpoch::new(self.producer_id.0, self.producer_epoch));
        // This future is awaited only if a new id is needed.
        let new_id = context.broker.next_producer_id();
        let permission = match &self.transactional_id {
            Some(id) => context.service.authorize(Operation::Write, Resource::TransactionalId(id)),
            None if context
                .service
                .with_permissions(|permissions| permissions.allows_on_some_topic(Operation::Write)) =>
            {
                context.service.check_injected_error(Resource::Cluster).map_err(|error| error.code())
            }
            None => context.service.authorize(Operation::IdempotentWrite, Resource::Cluster),
        };
        let gives_only_id_or_epoch = expected_producer.is_some() != (self.producer_epoch != -1);
        let outcome = match &self.transactional_id {
            _ if let Err(error) = permission => Err(error),
            _ if gives_only_id_or_epoch => Err(ErrorCode::InvalidRequest),
            Some(id) => {
                let coordinator = &context.broker.transaction_coordinator;
                coordinator.init_producer_id(id, expected_producer, self.transaction_timeout_ms, new_id).await
            }
            None => new_id.await.map(|id| ProducerIdAndEpoch::new(id.0, 0)).ok_or(ErrorCode::CoordinatorLoadInProgress),
        };
        let response = InitProducerIdResponse::default();
        match outcome.map_err(context.map_fenced_error_before(4)) {
            Ok(producer) => response.with_producer_id(producer.id.0.into()).with_producer_epoch(producer.epoch.0),
            Err(error) => response.with_error_code(error.code()).with_producer_epoch(-1),
        }
    }
}
