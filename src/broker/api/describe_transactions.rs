//! DescribeTransactions.

use floodmark_coordinator::{Status, TopicPartition};
use floodmark_security::{Operation, Resource};
use floodmark_wire::text;
use kafka_protocol::messages::describe_transactions_response::{TopicData, TransactionState};
use kafka_protocol::messages::{DescribeTransactionsRequest, DescribeTransactionsResponse};

use super::shared::{concurrently, distinct};
use super::{Call, Handler};

impl Handler for DescribeTransactionsRequest {
    async fn handle(self, call: &Call<'_>) -> DescribeTransactionsResponse {
        let states = distinct(self.transactional_ids, Clone::clone).into_iter().map(|id| async move {
            let status = async {
                call.authorize(Operation::Describe, Resource::TransactionalId(&id))?;
                call.broker.transactions.describe(&id).await
            };
            let state = match status.await {
                Ok(status) => describe(call, &status),
                Err(error) => TransactionState::default().with_error_code(error.code()),
            };
            state.with_transactional_id(id)
        });
        DescribeTransactionsResponse::default().with_transaction_states(concurrently(states.collect()).await)
    }
}

fn describe(call: &Call<'_>, status: &Status) -> TransactionState {
    let topics = TopicPartition::by_topic(&status.partitions).into_iter();
    let topics = topics.filter(|(name, _)| call.may(Operation::Describe, Resource::Topic(name)));
    TransactionState::default()
        .with_transaction_state(status.phase.name().into())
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
