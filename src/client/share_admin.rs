//! Administering share groups: describing their members, and reading, setting and deleting their start offsets.

use std::collections::BTreeMap;

use floodmark_wire::{ApiError, text};
use kafka_protocol::messages::alter_share_group_offsets_request::{
    AlterShareGroupOffsetsRequestPartition, AlterShareGroupOffsetsRequestTopic,
};
use kafka_protocol::messages::delete_share_group_offsets_request::DeleteShareGroupOffsetsRequestTopic;
use kafka_protocol::messages::describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestGroup;
use kafka_protocol::messages::share_group_describe_response::Member;
use kafka_protocol::messages::{
    AlterShareGroupOffsetsRequest, DeleteShareGroupOffsetsRequest, DescribeShareGroupOffsetsRequest,
    ShareGroupDescribeRequest,
};
use kafka_protocol::protocol::StrBytes;

use crate::topic_partition::group_by_topic;
use crate::{Client, Result, TopicPartition, check_error_with_message, single_entry};

/// One member of a share group, as ShareGroupDescribe reports it.
#[derive(Clone, Debug)]
pub struct ShareMemberDescription {
    pub id: String,
    pub client_id: String,
    pub client_host: String,
    /// The indexes of the partitions that the member is assigned, by topic.
    pub partitions: BTreeMap<String, Vec<i32>>,
}

/// Where a share group is in one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShareOffset {
    /// The group has finished every record before this offset. `None` until a member has fetched from the partition.
    pub start: Option<i64>,
    /// How many offsets the group has yet to finish, if the broker knows.
    pub lag: Option<i64>,
}

impl Client {
    pub async fn describe_share_members(&self, group: &str) -> Result<Vec<ShareMemberDescription>> {
        let request = ShareGroupDescribeRequest::default().with_group_ids(vec![text(group)]);
        let attempt = || async {
            let described = single_entry(self.call_group_coordinator(group, &request, 1..=1).await?.groups)?;
            check_error_with_message(described.error_code, &described.error_message)?;
            Ok(described.members.into_iter().map(parse_member).collect())
        };
        self.backoff().retry(attempt).await
    }

    /// Returns the group's position in each partition that it has one in. A group that does not exist has none.
    pub async fn describe_share_offsets(&self, group: &str) -> Result<BTreeMap<TopicPartition, ShareOffset>> {
        let entry = DescribeShareGroupOffsetsRequestGroup::default().with_group_id(text(group)).with_topics(None);
        let request = DescribeShareGroupOffsetsRequest::default().with_groups(vec![entry]);
        let attempt = || async {
            let described = single_entry(self.call_group_coordinator(group, &request, 0..=1).await?.groups)?;
            check_error_with_message(described.error_code, &described.error_message)?;
            let mut offsets = BTreeMap::new();
            for topic in described.topics {
                for result in topic.partitions {
                    let topic_partition = TopicPartition::new(&topic.topic_name, result.partition_index);
                    check_error_of(&topic_partition, result.error_code, &result.error_message)?;
                    let known = |number: i64| (number >= 0).then_some(number);
                    let offset = ShareOffset { start: known(result.start_offset), lag: known(result.lag) };
                    offsets.insert(topic_partition, offset);
                }
            }
            Ok(offsets)
        };
        self.backoff().retry(attempt).await
    }

    /// Returns the group's start offset in each partition that has one.
    pub async fn share_start_offsets(&self, group: &str) -> Result<BTreeMap<TopicPartition, i64>> {
        let offsets = self.describe_share_offsets(group).await?.into_iter();
        Ok(offsets.filter_map(|(topic_partition, offset)| Some((topic_partition, offset.start?))).collect())
    }

    /// Sets start offsets, and forgets the deliveries in those partitions. The group must have no members, and is
    /// created if it does not exist.
    pub async fn set_share_start_offsets(&self, group: &str, offsets: &BTreeMap<TopicPartition, i64>) -> Result<()> {
        let partitions = offsets.iter().map(|(TopicPartition { topic, partition }, &offset)| {
            let entry = AlterShareGroupOffsetsRequestPartition::default().with_partition_index(*partition);
            (&**topic, entry.with_start_offset(offset))
        });
        let topics = group_by_topic(partitions).map(|(name, partitions)| {
            AlterShareGroupOffsetsRequestTopic::default().with_topic_name(name).with_partitions(partitions)
        });
        let request = AlterShareGroupOffsetsRequest::default().with_group_id(text(group)).with_topics(topics.collect());
        let attempt = || async {
            let response = self.call_group_coordinator(group, &request, 0..=0).await?;
            check_error_with_message(response.error_code, &response.error_message)?;
            for topic in &response.responses {
                for result in &topic.partitions {
                    let topic_partition = TopicPartition::new(&topic.topic_name, result.partition_index);
                    check_error_of(&topic_partition, result.error_code, &result.error_message)?;
                }
            }
            Ok(())
        };
        self.backoff().retry(attempt).await
    }

    /// Deletes the start offsets and the deliveries of a group in one topic. The group must have no members.
    pub async fn delete_share_offsets(&self, group: &str, topic: &str) -> Result<()> {
        let entry = DeleteShareGroupOffsetsRequestTopic::default().with_topic_name(text(topic));
        let request = DeleteShareGroupOffsetsRequest::default().with_group_id(text(group)).with_topics(vec![entry]);
        let attempt = || async {
            let response = self.call_group_coordinator(group, &request, 0..=0).await?;
            check_error_with_message(response.error_code, &response.error_message)?;
            let result = single_entry(response.responses)?;
            check_error_with_message(result.error_code, &result.error_message)
        };
        self.backoff().retry(attempt).await
    }
}

fn parse_member(member: Member) -> ShareMemberDescription {
    let topics = member.assignment.topic_partitions.into_iter();
    let mut partitions = BTreeMap::from_iter(topics.map(|topic| (topic.topic_name.to_string(), topic.partitions)));
    for indexes in partitions.values_mut() {
        indexes.sort_unstable();
    }
    ShareMemberDescription {
        id: member.member_id.to_string(),
        client_id: member.client_id.to_string(),
        client_host: member.client_host.to_string(),
        partitions,
    }
}

/// Converts one partition's error code into a `Result` whose message names the partition.
fn check_error_of(topic_partition: &TopicPartition, error_code: i16, message: &Option<StrBytes>) -> Result<()> {
    let problem = format!("{topic_partition}: {}", message.as_deref().unwrap_or("the request has failed"));
    Ok(ApiError::check(error_code, Some(&problem))?)
}
