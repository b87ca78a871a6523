//! EndTxn. v2 adds PRODUCER_FENCED, and v5 bumps the producer's epoch and returns it (KIP-890).

use floodmark_coordinator::EndTransactionParams;
use floodmark_security::{Operation, Resource};
use floodmark_wire::ProducerIdAndEpoch;
use floodmark_wire::records::TransactionResult;
use kafka_protocol::messages::{EndTxnRequest, EndTxnResponse};

use super::{Handler, RequestContext};

impl Handler for EndTxnRequest {
    async fn handle(self, context: &RequestContext<'_>) -> EndTxnResponse {
        if let Err(error) =
            context.service.authorize(Operation::Write, Resource::TransactionalId(&self.transactional_id))
        {
            return EndTxnResponse::default().with_error_code(error.code());
        }
        let params = EndTransactionParams {
            producer: ProducerIdAndEpoch::new(self.producer_id.0, self.producer_epoch),
            result: TransactionResult::new(self.committed),
            bumps_epoch: context.header.version >= 5,
            connection_number: context.client.connection_number,
        };
        // This future is awaited only if the producer's epochs are exhausted.
        let new_id = context.broker.next_producer_id();
        let ended =
            context.broker.transaction_coordinator.end_transaction(&self.transactional_id, params, new_id).await;
        let response = EndTxnResponse::default();
        match ended.map_err(context.map_fenced_error_before(2)) {
            Ok(producer) if params.bumps_epoch => {
                response.with_producer_id(producer.id.0.into()).with_producer_epoch(producer.epoch.0)
            }
            Ok(_) => response,
            Err(error) => response.with_error_code(error.code()),
        }
    }
}
