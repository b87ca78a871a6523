//! OffsetFetch. v1 has errors only on partitions, from v2 no list means every topic, from v7 a client can refuse
//! offsets that an open transaction may change, v8 takes several groups, and in v9 a member of the consumer protocol
//! says who it is.

use std::collections::BTreeSet;

use floodmark_coordinator::{CommittedOffset, OffsetRequester, TopicPartition};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, error_code, text};
use kafka_protocol::messages::offset_fetch_response::*;
use kafka_protocol::messages::{OffsetFetchRequest, OffsetFetchResponse, TopicName};

use super::shared::{deduplicate, member_identity};
use super::{Handler, RequestContext};

/// Partitions by topic.
type RequestedPartitions = Vec<(TopicName, Vec<i32>)>;
type OffsetsByTopic = Vec<(TopicName, Vec<(i32, OffsetLookup)>)>;
type OffsetLookup = Result<Option<CommittedOffset>, ErrorCode>;

/// The two layouts differ only in the names of their types.
macro_rules! topics {
    ($found:expr, $topic:ident, $partition:ident) => {
        $found
            .into_iter()
            .map(|(name, partitions)| {
                let partitions = partitions.into_iter().map(|(index, committed)| {
                    let entry =
                        $partition::default().with_partition_index(index).with_error_code(error_code(&committed));
                    match committed.unwrap_or_default() {
                        Some(CommittedOffset { offset, leader_epoch, metadata, .. }) => entry
                            .with_committed_offset(offset)
                            .with_committed_leader_epoch(leader_epoch)
                            .with_metadata(Some(metadata.into())),
                        None => entry.with_committed_offset(-1),
                    }
                });
                $topic::default().with_name(name).with_partitions(partitions.collect())
            })
            .collect()
    };
}

impl Handler for OffsetFetchRequest {
    async fn handle(self, call: &RequestContext<'_>) -> OffsetFetchResponse {
        let mut response = OffsetFetchResponse::default();
        if call.header.version < 8 {
            let asked: Option<RequestedPartitions> = self
                .topics
                .map(|topics| topics.into_iter().map(|topic| (topic.name, topic.partition_indexes)).collect());
            return match fetch_group_offsets(call, &self.group_id, None, asked.clone(), self.require_stable).await {
                Ok(found) => {
                    response.with_topics(topics!(found, OffsetFetchResponseTopic, OffsetFetchResponsePartition))
                }
                Err(error) if call.header.version >= 2 => response.with_error_code(error.code()),
                Err(error) => {
                    let nothing = look_up_offsets(asked.unwrap_or_default(), |_| Err(error));
                    response.with_topics(topics!(nothing, OffsetFetchResponseTopic, OffsetFetchResponsePartition))
                }
            };
        }
        for group in deduplicate(self.groups, |group| group.group_id.clone()) {
            let asked = group
                .topics
                .map(|topics| topics.into_iter().map(|topic| (topic.name, topic.partition_indexes)).collect());
            let claim = (group.member_id.is_some() || group.member_epoch >= 0).then(|| OffsetRequester {
                identity: member_identity(&group.member_id.unwrap_or_default(), &None),
                epoch: group.member_epoch,
                supports_member_epochs: true,
            });
            let found = fetch_group_offsets(call, &group.group_id, claim, asked, self.require_stable).await;
            let entry =
                OffsetFetchResponseGroup::default().with_group_id(group.group_id).with_error_code(error_code(&found));
            response.groups.push(entry.with_topics(topics!(
                found.unwrap_or_default(),
                OffsetFetchResponseTopics,
                OffsetFetchResponsePartitions
            )));
        }
        response
    }
}

async fn fetch_group_offsets(
    call: &RequestContext<'_>,
    group: &str,
    claim: Option<OffsetRequester>,
    asked: Option<RequestedPartitions>,
    requires_stable: bool,
) -> Result<OffsetsByTopic, ErrorCode> {
    call.authorize(Operation::Describe, Resource::Group(group))?;
    let image = call.broker.replicas.image();
    let found = call.broker.group_coordinator.read_offsets(group, claim.as_ref(), |offsets| {
        let asked = asked.unwrap_or_else(|| {
            let current = offsets.committed().iter().filter(|(_, committed)| committed.is_current(&image));
            let topics = TopicPartition::by_topic(current.map(|(partition, _)| partition));
            let seen =
                topics.into_iter().filter(|(name, _)| call.is_allowed(Operation::Describe, Resource::Topic(name)));
            seen.map(|(name, indexes)| (text(name), indexes)).collect()
        });
        look_up_offsets(asked, |partition| match requires_stable && offsets.is_pending(partition) {
            _ if let Err(error) = call.authorize(Operation::Describe, Resource::Topic(&partition.topic)) => Err(error),
            true => Err(ErrorCode::UnstableOffsetCommit),
            false => Ok(offsets.committed().get(partition).filter(|committed| committed.is_current(&image)).cloned()),
        })
    });
    found.await
}

/// Answers once for each partition, however often it is named.
fn look_up_offsets(asked: RequestedPartitions, committed: impl Fn(&TopicPartition) -> OffsetLookup) -> OffsetsByTopic {
    let mut seen = BTreeSet::new();
    let topics = asked.into_iter().map(|(name, indexes)| {
        let mut partition = TopicPartition { topic: name.to_string(), index: 0 };
        let partitions = indexes.into_iter().filter(|&index| seen.insert((name.clone(), index))).map(|index| {
            partition.index = index;
            (index, committed(&partition))
        });
        let partitions = partitions.collect();
        (name, partitions)
    });
    topics.collect()
}
