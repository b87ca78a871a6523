//! AddOffsetsToTxn, which adds the partition that holds a group's offsets. v2 adds PRODUCER_FENCED.

use floodmark_coordinator::TopicPartition;
use floodmark_metadata::OFFSETS_TOPIC;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, ProducerIdAndEpoch, error_code};
use kafka_protocol::messages::{AddOffsetsToTxnRequest, AddOffsetsToTxnResponse};

use super::{Handler, RequestContext};

impl Handler for AddOffsetsToTxnRequest {
    async fn handle(self, call: &RequestContext<'_>) -> AddOffsetsToTxnResponse {
        let producer = ProducerIdAndEpoch::new(self.producer_id.0, self.producer_epoch);
        let added = async {
            call.authorize(Operation::Write, Resource::TransactionalId(&self.transactional_id))?;
            call.authorize(Operation::Read, Resource::Group(&self.group_id))?;
            call.broker.create_topic_if_missing(OFFSETS_TOPIC).await;
            let index = call
                .broker
                .group_coordinator
                .partition_for(&self.group_id)
                .ok_or(ErrorCode::CoordinatorNotAvailable)?
                .index;
            let partitions = [TopicPartition { topic: OFFSETS_TOPIC.to_owned(), index }];
            call.broker
                .transaction_coordinator
                .add_partitions(&self.transactional_id, producer, &partitions, Some(call.client.connection_number))
                .await
        };
        AddOffsetsToTxnResponse::default()
            .with_error_code(error_code(&added.await.map_err(call.map_fenced_error_before(2))))
    }
}
