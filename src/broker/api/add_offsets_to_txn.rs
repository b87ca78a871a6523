//! AddOffsetsToTxn, which adds the partition that holds a group's offsets. v2 adds PRODUCER_FENCED.

use floodmark_coordinator::TopicPartition;
use floodmark_metadata::OFFSETS_TOPIC;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, ProducerLife, error_code};
use kafka_protocol::messages::{AddOffsetsToTxnRequest, AddOffsetsToTxnResponse};

use super::{Call, Handler};

impl Handler for AddOffsetsToTxnRequest {
    async fn handle(self, call: &Call<'_>) -> AddOffsetsToTxnResponse {
        let producer = ProducerLife::new(self.producer_id.0, self.producer_epoch);
        let added = async {
            call.authorize(Operation::Write, Resource::TransactionalId(&self.transactional_id))?;
            call.authorize(Operation::Read, Resource::Group(&self.group_id))?;
            call.broker.create_if_missing(OFFSETS_TOPIC).await;
            let index =
                call.broker.groups.partition_for(&self.group_id).ok_or(ErrorCode::CoordinatorNotAvailable)?.index;
            let partitions = [TopicPartition { topic: OFFSETS_TOPIC.to_owned(), index }];
            call.broker
                .transactions
                .add(&self.transactional_id, producer, &partitions, Some(call.client.connection))
                .await
        };
        AddOffsetsToTxnResponse::default().with_error_code(error_code(&added.await.map_err(call.fencing(2))))
    }
}
