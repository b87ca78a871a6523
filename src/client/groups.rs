//! Consumer groups and their offsets, for an operator.

use std::collections::BTreeMap;

use floodmark_wire::{ApiError, NodeId, text};
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::{DeleteGroupsRequest, ListGroupsRequest, OffsetCommitRequest, OffsetFetchRequest};
use serde::Serialize;

use crate::group::GROUP_COORDINATOR;
use crate::place::by_topic;
use crate::{Client, Place, Result, check, only};

#[derive(Clone, Debug, Serialize)]
pub struct GroupListing {
    pub group: String,
    pub coordinator: NodeId,
    /// `classic` or `consumer`.
    pub protocol: String,
    pub state: String,
}

impl Client {
    pub async fn list_groups(&self) -> Result<Vec<GroupListing>> {
        let attempt = || async {
            let mut all = Vec::new();
            for (coordinator, address) in self.cluster(Some(&[]), false).await?.brokers {
                let response = self.call(&address, &ListGroupsRequest::default(), 4..=5).await?;
                check(response.error_code)?;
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

    pub async fn committed_offsets(&self, group: &str) -> Result<BTreeMap<Place, i64>> {
        let request = OffsetFetchRequest::default().with_group_id(text(group)).with_topics(None);
        let attempt = || async {
            let response = self.call(&self.find_coordinator(GROUP_COORDINATOR, group).await?, &request, 2..=7).await?;
            check(response.error_code)?;
            let mut offsets = BTreeMap::new();
            for (topic, answer) in
                response.topics.iter().flat_map(|topic| topic.partitions.iter().map(move |answer| (topic, answer)))
            {
                check(answer.error_code)?;
                offsets.extend(
                    (answer.committed_offset >= 0)
                        .then(|| (Place::new(&topic.name, answer.partition_index), answer.committed_offset)),
                );
            }
            Ok(offsets)
        };
        self.backoff().retry(attempt).await
    }

    /// The group must have no members.
    pub async fn commit_offsets(&self, group: &str, offsets: &BTreeMap<Place, i64>) -> Result<()> {
        let partitions = offsets.iter().map(|(place, &offset)| {
            (
                &*place.topic,
                OffsetCommitRequestPartition::default()
                    .with_partition_index(place.partition)
                    .with_committed_offset(offset),
            )
        });
        let topics = by_topic(partitions)
            .map(|(name, all)| OffsetCommitRequestTopic::default().with_name(name).with_partitions(all));
        let request = OffsetCommitRequest::default().with_group_id(text(group)).with_topics(topics.collect());
        let attempt = || async {
            let response = self.call(&self.find_coordinator(GROUP_COORDINATOR, group).await?, &request, 2..=8).await?;
            response.topics.iter().flat_map(|topic| &topic.partitions).try_for_each(|answer| check(answer.error_code))
        };
        self.backoff().retry(attempt).await
    }

    pub async fn delete_group(&self, group: &str) -> Result<()> {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![text(group)]);
        let attempt = || async {
            let response = self.call(&self.find_coordinator(GROUP_COORDINATOR, group).await?, &request, 0..=2).await?;
            Ok(ApiError::check(
                only(response.results)?.error_code,
                Some(&format!("the group {group:?} cannot be deleted")),
            )?)
        };
        self.backoff().retry(attempt).await
    }
}
