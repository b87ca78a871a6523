//! DescribeTransactions.

use floodmark_coordinator::{TopicPartition, TransactionMetadata};
use floodmark_security::{Operation, Resource};
use floodmark_wire::text;
use kafka_protocol::messages::describe_transactions_response::{TopicData, TransactionState};
use kafka_protocol::messages::{DescribeTransactionsRequest, DescribeTransactionsResponse};

use super::shared::{deduplicate, run_concurrently};
use super::{Handler, RequestContext};

impl Handler for DescribeTransactionsRequest {
    async fn handle(self, call: &RequestContext<'_>) -> DescribeTransactionsResponse {
        let states = deduplicate(self.transactional_ids, Clone::clone).into_iter().map(|id| async move {
            let status = async {
                call.authorize(Operation::Describe, Resource::TransactionalId(&id))?;
                call.broker.transaction_coordinator.describe(&id).await
            };
            let state = match status.await {
                Ok(status) => describe_transaction(call, &status),
                Err(error) => TransactionState::default().with_error_code(error.code()),
            };
            state.with_transactional_id(id)
        });
        DescribeTransactionsResponse::default().with_transaction_states(run_concurrently(states.collect()).await)
    }
}

fn describe_transaction(call: &RequestContext<'_>, status: &TransactionMetadata) -> TransactionState {
    let topics = TopicPartition::by_topic(&status.partitions).into_iter();
    let topics = topics.filter(|(name, _)| call.is_allowed(Operation::Describe, Resource::Topic(name)));
    TransactionState::default()
        .with_transaction_state(status.state.name().into())
        .with_transaction_timeout_ms(status.timeout_ms)
        .with_transaction_start_time_ms(status.started_ms)
        .with_producer_id(status.producer.id.0.into())
        .with_producer_epoch(status.producer.epoch.0)
        .with_topics(
            topics
                .map(|(name, indexes)| TopicData::default().with_topic(text(name)).with_partitions(indexes))
                .collect(),
        )
}
