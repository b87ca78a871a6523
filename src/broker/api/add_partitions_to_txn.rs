//! AddPartitionsToTxn. v2 adds PRODUCER_FENCED. From v4 a request holds several transactions and can verify without
//! adding. Those versions are meant for Kafka's brokers; Floodmark's brokers use their own protocol instead.

use floodmark_coordinator::TopicPartition;
use floodmark_metadata::{MetadataImage, TRANSACTIONS_TOPIC};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, ProducerIdAndEpoch, error_code, text};
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTransaction;
use kafka_protocol::messages::add_partitions_to_txn_response::*;
use kafka_protocol::messages::{AddPartitionsToTxnRequest, AddPartitionsToTxnResponse};

use super::common::partitions::distinct_partitions;
use super::{Handler, RequestContext};
use crate::topics::{find_partition, find_topic};

impl Handler for AddPartitionsToTxnRequest {
    async fn handle(self, context: &RequestContext<'_>) -> AddPartitionsToTxnResponse {
        let mut response = AddPartitionsToTxnResponse::default();
        if context.header.version < 4 {
            let transaction = AddPartitionsToTxnTransaction::default()
                .with_transactional_id(self.v3_and_below_transactional_id)
                .with_producer_id(self.v3_and_below_producer_id)
                .with_producer_epoch(self.v3_and_below_producer_epoch)
                .with_topics(self.v3_and_below_topics);
            return response.with_results_by_topic_v3_and_below(topic_results(context, &transaction).await);
        }
        if let Err(error) = context.service.authorize(Operation::ClusterAction, Resource::Cluster) {
            return response.with_error_code(error.code());
        }
        for requested in self.transactions {
            let result =
                AddPartitionsToTxnResult::default().with_topic_results(topic_results(context, &requested).await);
            response.results_by_transaction.push(result.with_transactional_id(requested.transactional_id));
        }
        response
    }
}

async fn topic_results(
    context: &RequestContext<'_>,
    requested: &AddPartitionsToTxnTransaction,
) -> Vec<AddPartitionsToTxnTopicResult> {
    let partitions = distinct_partitions(requested.topics.iter().map(|topic| (&topic.name, &topic.partitions)));
    let mut outcomes = add_or_verify_partitions(context, requested, &partitions).await.into_iter();
    let topics = TopicPartition::by_topic(&partitions).into_iter().map(|(name, indexes)| {
        let results = indexes.into_iter().zip(&mut outcomes).map(|(index, outcome)| {
            let code = error_code(&outcome.map_err(context.map_fenced_error_before(2)));
            AddPartitionsToTxnPartitionResult::default().with_partition_index(index).with_partition_error_code(code)
        });
        AddPartitionsToTxnTopicResult::default().with_name(text(name)).with_results_by_partition(results.collect())
    });
    topics.collect()
}

/// Adds all of `partitions` to the transaction or none, or only verifies them. Returns a result for each, in order.
async fn add_or_verify_partitions(
    context: &RequestContext<'_>,
    requested: &AddPartitionsToTxnTransaction,
    partitions: &[TopicPartition],
) -> Vec<Result<(), ErrorCode>> {
    let is_from_producer = context.header.version < 4;
    if is_from_producer
        && let Err(error) =
            context.service.authorize(Operation::Write, Resource::TransactionalId(&requested.transactional_id))
    {
        return vec![Err(error); partitions.len()];
    }
    let authorize = |name| {
        if is_from_producer { context.service.authorize(Operation::Write, Resource::Topic(name)) } else { Ok(()) }
    };
    let permissions = Vec::from_iter(partitions.iter().map(|partition| (partition, authorize(&partition.topic))));
    let check = |image: &MetadataImage, &(partition, permission): &(&TopicPartition, Result<(), ErrorCode>)| {
        permission?;
        if partition.topic == TRANSACTIONS_TOPIC {
            return Err(ErrorCode::InvalidTopicException);
        }
        find_partition(find_topic(image, &partition.topic)?, partition.index).map(drop)
    };
    // The producer may have learned of a new topic before this broker has.
    let is_unknown = |image: &MetadataImage, entry| check(image, entry) == Err(ErrorCode::UnknownTopicOrPartition);
    context.broker.wait_for_metadata(|image| permissions.iter().any(|entry| is_unknown(image, entry))).await;
    let image = context.broker.replicas.image();
    let coordinator = &context.broker.transaction_coordinator;
    if permissions.iter().any(|entry| check(&image, entry).is_err()) {
        return permissions
            .iter()
            .map(|entry| check(&image, entry).and(Err(ErrorCode::OperationNotAttempted)))
            .collect();
    }
    let id = &requested.transactional_id;
    let producer = ProducerIdAndEpoch::new(requested.producer_id.0, requested.producer_epoch);
    let outcome = if requested.verify_only {
        coordinator.verify_partitions(id, producer, partitions).await
    } else {
        coordinator.add_partitions(id, producer, partitions, Some(context.client.connection_number)).await
    };
    match outcome {
        Ok(verification) => {
            let to_result = |&is_added: &bool| if is_added { Ok(()) } else { Err(ErrorCode::TransactionAbortable) };
            verification.is_in_transaction.iter().map(to_result).collect()
        }
        Err(error) => vec![Err(error); partitions.len()],
    }
}
