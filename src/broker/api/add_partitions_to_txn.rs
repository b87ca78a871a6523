//! AddPartitionsToTxn. v2 adds PRODUCER_FENCED. From v4 it takes several transactions and can merely verify, which is
//! meant for Kafka's brokers; ours have a protocol of their own.

use floodmark_coordinator::TopicPartition;
use floodmark_metadata::{MetadataImage, TRANSACTIONS_TOPIC};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, ProducerIdAndEpoch, error_code, text};
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTransaction;
use kafka_protocol::messages::add_partitions_to_txn_response::*;
use kafka_protocol::messages::{AddPartitionsToTxnRequest, AddPartitionsToTxnResponse};

use super::shared::distinct_partitions;
use super::{Handler, RequestContext};
use crate::topics::{find_partition, find_topic};

impl Handler for AddPartitionsToTxnRequest {
    async fn handle(self, call: &RequestContext<'_>) -> AddPartitionsToTxnResponse {
        let mut response = AddPartitionsToTxnResponse::default();
        if call.header.version < 4 {
            let only = AddPartitionsToTxnTransaction::default()
                .with_transactional_id(self.v3_and_below_transactional_id)
                .with_producer_id(self.v3_and_below_producer_id)
                .with_producer_epoch(self.v3_and_below_producer_epoch)
                .with_topics(self.v3_and_below_topics);
            return response.with_results_by_topic_v3_and_below(topic_results(call, &only).await);
        }
        if let Err(error) = call.authorize(Operation::ClusterAction, Resource::Cluster) {
            return response.with_error_code(error.code());
        }
        for asked in self.transactions {
            let result = AddPartitionsToTxnResult::default().with_topic_results(topic_results(call, &asked).await);
            response.results_by_transaction.push(result.with_transactional_id(asked.transactional_id));
        }
        response
    }
}

async fn topic_results(
    call: &RequestContext<'_>,
    asked: &AddPartitionsToTxnTransaction,
) -> Vec<AddPartitionsToTxnTopicResult> {
    let partitions = distinct_partitions(asked.topics.iter().map(|topic| (&topic.name, &topic.partitions)));
    let mut outcomes = add_or_verify_partitions(call, asked, &partitions).await.into_iter();
    let topics = TopicPartition::by_topic(&partitions).into_iter().map(|(name, indexes)| {
        let results = indexes.into_iter().zip(&mut outcomes).map(|(index, outcome)| {
            let code = error_code(&outcome.map_err(call.map_fenced_error_before(2)));
            AddPartitionsToTxnPartitionResult::default().with_partition_index(index).with_partition_error_code(code)
        });
        AddPartitionsToTxnTopicResult::default().with_name(text(name)).with_results_by_partition(results.collect())
    });
    topics.collect()
}

/// All are added, or none.
async fn add_or_verify_partitions(
    call: &RequestContext<'_>,
    asked: &AddPartitionsToTxnTransaction,
    partitions: &[TopicPartition],
) -> Vec<Result<(), ErrorCode>> {
    let is_from_producer = call.header.version < 4;
    if is_from_producer
        && let Err(error) = call.authorize(Operation::Write, Resource::TransactionalId(&asked.transactional_id))
    {
        return vec![Err(error); partitions.len()];
    }
    let authorize =
        |name| if is_from_producer { call.authorize(Operation::Write, Resource::Topic(name)) } else { Ok(()) };
    let permitted = Vec::from_iter(partitions.iter().map(|each| (each, authorize(&each.topic))));
    let check =
        |image: &MetadataImage, &(each, permission): &(&TopicPartition, Result<(), ErrorCode>)| match &*each.topic {
            _ if permission.is_err() => permission,
            TRANSACTIONS_TOPIC => Err(ErrorCode::InvalidTopicException),
            name => find_topic(image, name).and_then(|topic| find_partition(topic, each.index)).map(drop),
        };
    let is_unknown = |image: &MetadataImage, each| check(image, each) == Err(ErrorCode::UnknownTopicOrPartition);
    call.broker.wait_for_metadata(|image| permitted.iter().any(|each| is_unknown(image, each))).await;
    let (image, transactions) = (call.broker.replicas.image(), &call.broker.transaction_coordinator);
    if permitted.iter().any(|each| check(&image, each).is_err()) {
        return permitted.iter().map(|each| check(&image, each).and(Err(ErrorCode::OperationNotAttempted))).collect();
    }
    let (id, producer) = (&asked.transactional_id, ProducerIdAndEpoch::new(asked.producer_id.0, asked.producer_epoch));
    let admission = match asked.verify_only {
        true => transactions.verify_partitions(id, producer, partitions).await,
        false => transactions.add_partitions(id, producer, partitions, Some(call.client.connection_number)).await,
    };
    match admission {
        Ok(found) => found
            .is_in_transaction
            .iter()
            .map(|is_in| is_in.then_some(()).ok_or(ErrorCode::TransactionAbortable))
            .collect(),
        Err(error) => vec![Err(error); partitions.len()],
    }
}
