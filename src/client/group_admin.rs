//! Consumer groups and their offsets, for an operator.

use std::collections::BTreeMap;

use floodmark_wire::{ApiError, NodeId, text};
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::{DeleteGroupsRequest, ListGroupsRequest, OffsetCommitRequest, OffsetFetchRequest};
use serde::Serialize;

use crate::group_consumer::GROUP_KEY_TYPE;
use crate::topic_partition::group_by_topic;
use crate::{Client, Result, TopicPartition, check_error_code, single_entry};

#[derive(Clone, Debug, Serialize)]
pub struct GroupListing {
    pub group: String,
    pub coordinator: NodeId,
    /// `classic` or `consumer`.
    pub protocol: String,
    pub state: String,
}

/// A group's position in one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OffsetAndMetadata {
    pub offset: i64,
    pub metadata: String,
}

impl Client {
    pub async fn list_groups(&self) -> Result<Vec<GroupListing>> {
        let attempt = || async {
            let mut all = Vec::new();
            for (coordinator, address) in self.fetch_metadata(Some(&[]), false).await?.brokers {
                let response = self.call(&address, &ListGroupsRequest::default(), 4..=5).await?;
                check_error_code(response.error_code)?;
                all.extend(response.groups.into_iter().map(|each| GroupListing {
                    group: each.group_id.to_string(),
                    coordinator,
                    protocol: each.group_type.to_string(),
                    state: each.group_state.to_string(),
                }));
            }
            all.sort_by(|one, other| one.group.cmp(&other.group));
            Ok(all)
        };
        self.backoff().retry(attempt).await
    }

    pub async fn committed_offsets(&self, group: &str) -> Result<BTreeMap<TopicPartition, i64>> {
        let commits = self.backoff().retry(|| self.fetch_group_offsets_once(group)).await?;
        Ok(commits.into_iter().map(|(place, committed)| (place, committed.offset)).collect())
    }

    /// It asks once.
    pub async fn fetch_group_offsets_once(&self, group: &str) -> Result<BTreeMap<TopicPartition, OffsetAndMetadata>> {
        let request = OffsetFetchRequest::default().with_group_id(text(group)).with_topics(None);
        let response = self.call(&self.find_coordinator(GROUP_KEY_TYPE, group).await?, &request, 2..=7).await?;
        check_error_code(response.error_code)?;
        let mut commits = BTreeMap::new();
        for topic in response.topics {
            for answer in topic.partitions {
                check_error_code(answer.error_code)?;
                let (offset, metadata) = (answer.committed_offset, answer.metadata.unwrap_or_default().to_string());
                let place = TopicPartition::new(&topic.name, answer.partition_index);
                commits.extend((offset >= 0).then_some((place, OffsetAndMetadata { offset, metadata })));
            }
        }
        Ok(commits)
    }

    /// The group must have no members.
    pub async fn commit_offsets(&self, group: &str, offsets: &BTreeMap<TopicPartition, i64>) -> Result<()> {
        let commit = |(place, &offset): (&TopicPartition, _)| {
            (place.clone(), OffsetAndMetadata { offset, ..OffsetAndMetadata::default() })
        };
        let commits = offsets.iter().map(commit).collect();
        self.backoff().retry(|| self.commit_group_offsets_once(group, &commits)).await
    }

    /// It tries once, and names no leader epoch.
    pub async fn commit_group_offsets_once(
        &self,
        group: &str,
        commits: &BTreeMap<TopicPartition, OffsetAndMetadata>,
    ) -> Result<()> {
        let partitions = commits.iter().map(|(place, OffsetAndMetadata { offset, metadata })| {
            let partition = OffsetCommitRequestPartition::default().with_partition_index(place.partition);
            (&*place.topic, partition.with_committed_offset(*offset).with_committed_metadata(Some(text(metadata))))
        });
        let topics = group_by_topic(partitions)
            .map(|(name, all)| OffsetCommitRequestTopic::default().with_name(name).with_partitions(all));
        let request = OffsetCommitRequest::default().with_group_id(text(group)).with_topics(topics.collect());
        let response = self.call(&self.find_coordinator(GROUP_KEY_TYPE, group).await?, &request, 2..=8).await?;
        response
            .topics
            .iter()
            .flat_map(|topic| &topic.partitions)
            .try_for_each(|answer| check_error_code(answer.error_code))
    }

    pub async fn delete_group(&self, group: &str) -> Result<()> {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![text(group)]);
        let attempt = || async {
            let response = self.call(&self.find_coordinator(GROUP_KEY_TYPE, group).await?, &request, 0..=2).await?;
            Ok(ApiError::check(
                single_entry(response.results)?.error_code,
                Some(&format!("the group {group:?} cannot be deleted")),
            )?)
        };
        self.backoff().retry(attempt).await
    }
}
