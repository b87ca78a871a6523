//! EndTxn. v2 adds PRODUCER_FENCED, and v5 raises the producer's epoch and returns it (KIP-890).

use floodmark_coordinator::EndTransactionParams;
use floodmark_security::{Operation, Resource};
use floodmark_wire::ProducerIdAndEpoch;
use floodmark_wire::records::TransactionResult;
use kafka_protocol::messages::{EndTxnRequest, EndTxnResponse};

use super::{Handler, RequestContext};

impl Handler for EndTxnRequest {
    async fn handle(self, call: &RequestContext<'_>) -> EndTxnResponse {
        if let Err(error) = call.authorize(Operation::Write, Resource::TransactionalId(&self.transactional_id)) {
            return EndTxnResponse::default().with_error_code(error.code());
        }
        let end = EndTransactionParams {
            producer: ProducerIdAndEpoch::new(self.producer_id.0, self.producer_epoch),
            result: TransactionResult::new(self.committed),
            bumps_epoch: call.header.version >= 5,
            connection_number: call.client.connection_number,
        };
        let ended = call
            .broker
            .transaction_coordinator
            .end_transaction(&self.transactional_id, end, call.broker.next_producer_id())
            .await;
        let response = EndTxnResponse::default();
        match ended.map_err(call.map_fenced_error_before(2)) {
            Ok(next) if end.bumps_epoch => {
                response.with_producer_id(next.id.0.into()).with_producer_epoch(next.epoch.0)
            }
            Ok(_) => response,
            Err(error) => response.with_error_code(error.code()),
        }
    }
}
