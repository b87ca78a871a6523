//! DescribeTransactions. Topics that the caller may not describe are left out of each transaction.

use floodmark_coordinator::{TopicPartition, TransactionMetadata};
use floodmark_security::{Operation, Resource};
use floodmark_wire::text;
use kafka_protocol::messages::describe_transactions_response::{TopicData, TransactionState};
use kafka_protocol::messages::{DescribeTransactionsRequest, DescribeTransactionsResponse};

use super::{Handler, RequestContext};
use crate::service::duplicates::deduplicate;
use crate::service::run_concurrently;

impl Handler for DescribeTransactionsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> DescribeTransactionsResponse {
        let states = deduplicate(self.transactional_ids, Clone::clone).into_iter().map(|id| async move {
            let metadata = async {
                context.service.authorize(Operation::Describe, Resource::TransactionalId(&id))?;
                context.broker.transaction_coordinator.describe(&id).await
            };
            let state = match metadata.await {
                Ok(metadata) => describe_transaction(context, &metadata),
                Err(error) => TransactionState::default().with_error_code(error.code()),
            };
            state.with_transactional_id(id)
        });
        DescribeTransactionsResponse::default().with_transaction_states(run_concurrently(states.collect()).await)
    }
}

fn describe_transaction(context: &RequestContext<'_>, metadata: &TransactionMetadata) -> TransactionState {
    let topics = TopicPartition::by_topic(&metadata.partitions).into_iter();
    let topics = topics.filter(|(name, _)| context.service.is_allowed(Operation::Describe, Resource::Topic(name)));
    TransactionState::default()
        .with_transaction_state(metadata.state.name().into())
        .with_transaction_timeout_ms(metadata.timeout_ms)
        .with_transaction_start_time_ms(metadata.started_ms)
        .with_producer_id(metadata.producer.id.0.into())
        .with_producer_epoch(metadata.producer.epoch.0)
        .with_topics(
            topics
                .map(|(name, indexes)| TopicData::default().with_topic(text(name)).with_partitions(indexes))
                .collect(),
        )
}
