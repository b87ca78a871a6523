//! Finding the partitions that a request names by topic name and index.

use std::collections::BTreeSet;

use floodmark_coordinator::TopicPartition;
use floodmark_metadata::MetadataImage;
use floodmark_wire::{ApiError, ErrorCode, PartitionId};
use kafka_protocol::messages::TopicName;

use crate::topics::find_partition;

/// The partitions that a request names, sorted and without duplicates.
pub fn distinct_partitions<'a>(topics: impl Iterator<Item = (&'a TopicName, &'a Vec<i32>)>) -> Vec<TopicPartition> {
    let partitions = topics
        .flat_map(|(name, indexes)| indexes.iter().map(|&index| TopicPartition { topic: name.to_string(), index }));
    BTreeSet::from_iter(partitions).into_iter().collect()
}

pub fn find_partition_by_name(image: &MetadataImage, name: &str, index: i32) -> Result<PartitionId, ApiError> {
    let unknown = |problem| ApiError::new(ErrorCode::UnknownTopicOrPartition, problem);
    let topic = image.topic_named(name).ok_or_else(|| unknown(format!("No such topic as {name}")))?;
    find_partition(topic, index).map_err(|_| unknown(format!("No such partition as {name}-{index}")))
}

/// The partitions that a request names, leaving out those that do not exist.
pub fn existing_partitions<'a>(
    image: &MetadataImage,
    topics: impl Iterator<Item = (&'a TopicName, &'a Vec<i32>)>,
) -> BTreeSet<PartitionId> {
    topics
        .flat_map(|(name, indexes)| indexes.iter().filter_map(|&index| find_partition_by_name(image, name, index).ok()))
        .collect()
}
