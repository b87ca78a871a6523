//! DescribeProducers. Any replica, leader or follower, responds with the producer state of its own log.

use floodmark_coordinator::TopicPartition;
use floodmark_security::Operation;
use floodmark_storage::ProducerState;
use floodmark_wire::{LeaderEpoch, Offset, ProducerId, error_code, text};
use kafka_protocol::messages::describe_producers_response::{
    PartitionResponse, ProducerState as DescribedProducer, TopicResponse,
};
use kafka_protocol::messages::{DescribeProducersRequest, DescribeProducersResponse};

use super::common::partitions::distinct_partitions;
use super::{Handler, RequestContext};

impl Handler for DescribeProducersRequest {
    async fn handle(self, context: &RequestContext<'_>) -> DescribeProducersResponse {
        let requested = distinct_partitions(self.topics.iter().map(|topic| (&topic.name, &topic.partition_indexes)));
        let image = context.broker.replicas.image();
        let topics = TopicPartition::by_topic(&requested).into_iter().map(|(name, indexes)| {
            let partitions = indexes.into_iter().map(|index| {
                let replica = context
                    .service
                    .authorized_topic_named(Operation::Read, name, &image)
                    .and_then(|topic| context.broker.find_replica(topic, index));
                let response =
                    PartitionResponse::default().with_partition_index(index).with_error_code(error_code(&replica));
                response.with_active_producers(
                    replica.iter().flat_map(|replica| replica.reader().producers()).map(describe_producer).collect(),
                )
            });
            TopicResponse::default().with_name(text(name)).with_partitions(partitions.collect())
        });
        DescribeProducersResponse::default().with_topics(topics.collect())
    }
}

fn describe_producer((id, producer): (ProducerId, ProducerState)) -> DescribedProducer {
    DescribedProducer::default()
        .with_producer_id(id.0.into())
        .with_producer_epoch(producer.epoch.0.into())
        .with_last_sequence(producer.last_sequence().unwrap_or(-1))
        .with_last_timestamp(producer.last_timestamp)
        .with_coordinator_epoch(LeaderEpoch::to_wire(producer.coordinator_epoch))
        .with_current_txn_start_offset(Offset::to_wire(producer.transaction_first_offset))
}
