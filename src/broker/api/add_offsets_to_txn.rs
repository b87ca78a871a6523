//! AddOffsetsToTxn, which adds the `__consumer_offsets` partition of a group to a transaction. v2 adds PRODUCER_FENCED.

use floodmark_coordinator::TopicPartition;
use floodmark_metadata::OFFSETS_TOPIC;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, ProducerIdAndEpoch, error_code};
use kafka_protocol::messages::{AddOffsetsToTxnRequest, AddOffsetsToTxnResponse};

use super::{Handler, RequestContext};

impl Handler for AddOffsetsToTxnRequest {
    async fn handle(self, context: &RequestContext<'_>) -> AddOffsetsToTxnResponse {
        let producer = ProducerIdAndEpoch::new(self.producer_id.0, self.producer_epoch);
        let added = async {
            context.service.authorize(Operation::Write, Resource::TransactionalId(&self.transactional_id))?;
            context.service.authorize(Operation::Read, Resource::Group(&self.group_id))?;
            context.broker.server.create_topic_if_missing(OFFSETS_TOPIC).await;
            let offsets_partition = context.broker.group_coordinator.partition_for(&self.group_id);
            let index = offsets_partition.ok_or(ErrorCode::CoordinatorNotAvailable)?.index;
            let partitions = [TopicPartition { topic: OFFSETS_TOPIC.to_owned(), index }];
            let coordinator = &context.broker.transaction_coordinator;
            let connection_number = Some(context.client.connection_number);
            coordinator.add_partitions(&self.transactional_id, producer, &partitions, connection_number).await
        };
        let outcome = added.await.map_err(context.map_fenced_error_before(2));
        AddOffsetsToTxnResponse::default().with_error_code(error_code(&outcome))
    }
}
