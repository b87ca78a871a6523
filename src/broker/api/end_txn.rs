//! EndTxn. v2 adds PRODUCER_FENCED, and v5 raises the producer's epoch and returns it (KIP-890).

use floodmark_coordinator::End;
use floodmark_security::{Operation, Resource};
use floodmark_wire::ProducerLife;
use floodmark_wire::records::Verdict;
use kafka_protocol::messages::{EndTxnRequest, EndTxnResponse};

use super::{Call, Handler};

impl Handler for EndTxnRequest {
    async fn handle(self, call: &Call<'_>) -> EndTxnResponse {
        if let Err(error) = call.authorize(Operation::Write, Resource::TransactionalId(&self.transactional_id)) {
            return EndTxnResponse::default().with_error_code(error.code());
        }
        let end = End {
            producer: ProducerLife::new(self.producer_id.0, self.producer_epoch),
            verdict: Verdict::new(self.committed),
            raises_epoch: call.head.version >= 5,
            connection: call.client.connection,
        };
        let ended = call.broker.transactions.end(&self.transactional_id, end, call.broker.next_producer_id()).await;
        let response = EndTxnResponse::default();
        match ended.map_err(call.fencing(2)) {
            Ok(next) if end.raises_epoch => {
                response.with_producer_id(next.id.0.into()).with_producer_epoch(next.epoch.0)
            }
            Ok(_) => response,
            Err(error) => response.with_error_code(error.code()),
        }
    }
}
