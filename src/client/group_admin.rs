//! Administering consumer groups: listing and deleting them, and reading and setting their committed offsets.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use floodmark_wire::guard::Guarded;
use floodmark_wire::{ApiError, NodeId, text};
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::offset_delete_request::{OffsetDeleteRequestPartition, OffsetDeleteRequestTopic};
use kafka_protocol::messages::{
    DeleteGroupsRequest, ListGroupsRequest, OffsetCommitRequest, OffsetDeleteRequest, OffsetFetchRequest,
};
use serde::Serialize;

use crate::group_consumer::GROUP_KEY_TYPE;
use crate::topic_partition::group_by_topic;
use crate::{Client, Result, TopicPartition, check_error_code, single_entry};

/// One group, as ListGroups reports it.
#[derive(Clone, Debug, Serialize)]
pub struct GroupListing {
    pub group: String,
    pub coordinator: NodeId,
    /// The group's type, such as `classic`, `consumer`, `share` or `streams`.
    pub protocol: String,
    pub state: String,
}

impl GroupListing {
    pub fn is_share_group(&self) -> bool {
        self.protocol.eq_ignore_ascii_case("share")
    }
}

/// A group's committed offset in one partition, with the metadata string that was committed with it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OffsetAndMetadata {
    pub offset: i64,
    pub metadata: String,
}

impl Client {
    /// Collects the groups from every broker, sorted by name.
    pub async fn list_groups(&self) -> Result<Vec<GroupListing>> {
        let attempt = || async {
            let mut groups = Vec::new();
            for (coordinator, address) in self.fetch_metadata(Some(&[]), false).await?.brokers {
                let response = self.call(&address, &ListGroupsRequest::default(), 4..=5).await?;
                check_error_code(response.error_code)?;
                groups.extend(response.groups.into_iter().map(|listed| GroupListing {
                    group: listed.group_id.to_string(),
                    coordinator,
                    protocol: listed.group_type.to_string(),
                    state: listed.group_state.to_string(),
                }));
            }
            groups.sort_by(|one, other| one.group.cmp(&other.group));
            Ok(groups)
        };
        self.backoff().retry(attempt).await
    }

    /// Fetches all of a group's committed offsets, with retries.
    pub async fn committed_offsets(&self, group: &str) -> Result<BTreeMap<TopicPartition, i64>> {
        let commits = self.backoff().retry(|| self.fetch_group_offsets_once(group)).await?;
        Ok(commits.into_iter().map(|(topic_partition, committed)| (topic_partition, committed.offset)).collect())
    }

    /// Fetches all of a group's committed offsets with their metadata. Does not retry.
    pub async fn fetch_group_offsets_once(&self, group: &str) -> Result<BTreeMap<TopicPartition, OffsetAndMetadata>> {
        let request = OffsetFetchRequest::default().with_group_id(text(group)).with_topics(None);
        let response = self.call_group_coordinator(group, &request, 2..=7).await?;
        check_error_code(response.error_code)?;
        let mut commits = BTreeMap::new();
        for topic in response.topics {
            for result in topic.partitions {
                check_error_code(result.error_code)?;
                let offset = result.committed_offset;
                if offset >= 0 {
                    let metadata = result.metadata.unwrap_or_default().to_string();
                    let topic_partition = TopicPartition::new(&topic.name, result.partition_index);
                    commits.insert(topic_partition, OffsetAndMetadata { offset, metadata });
                }
            }
        }
        Ok(commits)
    }

    /// Sets a group's committed offsets, with retries. The group must have no members.
    pub async fn commit_offsets(&self, group: &str, offsets: &BTreeMap<TopicPartition, i64>) -> Result<()> {
        let commit = |(topic_partition, &offset): (&TopicPartition, _)| {
            (topic_partition.clone(), OffsetAndMetadata { offset, ..OffsetAndMetadata::default() })
        };
        let commits = offsets.iter().map(commit).collect();
        self.backoff().retry(|| self.commit_group_offsets_once(group, &commits)).await
    }

    /// Sets a group's committed offsets, without leader epochs. The group must have no members. Does not retry.
    pub async fn commit_group_offsets_once(
        &self,
        group: &str,
        commits: &BTreeMap<TopicPartition, OffsetAndMetadata>,
    ) -> Result<()> {
        let partitions = commits.iter().map(|(topic_partition, OffsetAndMetadata { offset, metadata })| {
            let partition = OffsetCommitRequestPartition::default().with_partition_index(topic_partition.partition);
            (
                &*topic_partition.topic,
                partition.with_committed_offset(*offset).with_committed_metadata(Some(text(metadata))),
            )
        });
        let topics = group_by_topic(partitions)
            .map(|(name, partitions)| OffsetCommitRequestTopic::default().with_name(name).with_partitions(partitions));
        let request = OffsetCommitRequest::default().with_group_id(text(group)).with_topics(topics.collect());
        let response = self.call_group_coordinator(group, &request, 2..=8).await?;
        for result in response.topics.iter().flat_map(|topic| &topic.partitions) {
            check_error_code(result.error_code)?;
        }
        Ok(())
    }

    pub async fn delete_group(&self, group: &str) -> Result<()> {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![text(group)]);
        let attempt = || async {
            let response = self.call_group_coordinator(group, &request, 0..=3).await?;
            let result = single_entry(response.results)?;
            let cause = result.error_message.map(|message| format!(": {message}")).unwrap_or_default();
            Ok(ApiError::check(result.error_code, Some(&format!("the group {group:?} cannot be deleted{cause}")))?)
        };
        self.backoff().retry(attempt).await
    }

    /// Deletes a group's committed offsets in these partitions of `topic`. No member may be subscribed to the topic.
    pub async fn delete_committed_offsets(&self, group: &str, topic: &str, indexes: &[i32]) -> Result<()> {
        let partitions =
            indexes.iter().map(|&index| OffsetDeleteRequestPartition::default().with_partition_index(index));
        let entry = OffsetDeleteRequestTopic::default().with_name(text(topic)).with_partitions(partitions.collect());
        let request = OffsetDeleteRequest::default().with_group_id(text(group)).with_topics(vec![entry]);
        let attempt = || async {
            let response = self.call_group_coordinator(group, &request, 0..=0).await?;
            check_error_code(response.error_code)?;
            for result in response.topics.iter().flat_map(|topic| &topic.partitions) {
                check_error_code(result.error_code)?;
            }
            Ok(())
        };
        self.backoff().retry(attempt).await
    }

    /// Looks up the coordinator of `group`, and sends it a request. Does not retry.
    pub(crate) async fn call_group_coordinator<R: Guarded>(
        &self,
        group: &str,
        request: &R,
        versions: RangeInclusive<i16>,
    ) -> Result<R::Response> {
        let coordinator = self.find_coordinator(GROUP_KEY_TYPE, group).await?;
        self.call(&coordinator, request, versions).await
    }
}
