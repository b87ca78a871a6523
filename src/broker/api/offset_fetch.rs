//! OffsetFetch. v1 has only per-partition errors. From v2 a null topic list means every topic. From v7 a client can
//! require stable offsets, which no open transaction may change. v8 holds several groups, and in v9 a member of the
//! consumer protocol gives its id and epoch.

use std::collections::BTreeSet;

use floodmark_coordinator::{CommittedOffset, OffsetRequester, TopicPartition};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, error_code, text};
use kafka_protocol::messages::offset_fetch_response::*;
use kafka_protocol::messages::{OffsetFetchRequest, OffsetFetchResponse, TopicName};

use super::common::duplicates::deduplicate;
use super::common::ids::member_identity;
use super::{Handler, RequestContext};

/// Partition indexes, by topic.
type RequestedPartitions = Vec<(TopicName, Vec<i32>)>;
type OffsetsByTopic = Vec<(TopicName, Vec<(i32, OffsetLookup)>)>;
/// One partition's result. `Ok(None)` means that the group has committed no offset for it.
type OffsetLookup = Result<Option<CommittedOffset>, ErrorCode>;

/// Converts [`OffsetsByTopic`] to a response's topics. It is a macro because the layouts before and from v8 differ only
/// in the names of their types.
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
    async fn handle(self, context: &RequestContext<'_>) -> OffsetFetchResponse {
        let mut response = OffsetFetchResponse::default();
        if context.header.version < 8 {
            let requested: Option<RequestedPartitions> = self
                .topics
                .map(|topics| topics.into_iter().map(|topic| (topic.name, topic.partition_indexes)).collect());
            let found =
                fetch_group_offsets(context, &self.group_id, None, requested.clone(), self.require_stable).await;
            return match found {
                Ok(found) => {
                    response.with_topics(topics!(found, OffsetFetchResponseTopic, OffsetFetchResponsePartition))
                }
                Err(error) if context.header.version >= 2 => response.with_error_code(error.code()),
                Err(error) => {
                    let errors = look_up_offsets(requested.unwrap_or_default(), |_| Err(error));
                    response.with_topics(topics!(errors, OffsetFetchResponseTopic, OffsetFetchResponsePartition))
                }
            };
        }
        for group in deduplicate(self.groups, |group| group.group_id.clone()) {
            let requested = group
                .topics
                .map(|topics| topics.into_iter().map(|topic| (topic.name, topic.partition_indexes)).collect());
            let requester = (group.member_id.is_some() || group.member_epoch >= 0).then(|| OffsetRequester {
                identity: member_identity(&group.member_id.unwrap_or_default(), &None),
                epoch: group.member_epoch,
                supports_member_epochs: true,
            });
            let found = fetch_group_offsets(context, &group.group_id, requester, requested, self.require_stable).await;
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

/// Reads one group's offsets. If `requested` is `None`, reads those of every topic that the caller may describe.
async fn fetch_group_offsets(
    context: &RequestContext<'_>,
    group: &str,
    requester: Option<OffsetRequester>,
    requested: Option<RequestedPartitions>,
    requires_stable: bool,
) -> Result<OffsetsByTopic, ErrorCode> {
    context.authorize(Operation::Describe, Resource::Group(group))?;
    let image = context.broker.replicas.image();
    let found = context.broker.group_coordinator.read_offsets(group, requester.as_ref(), |offsets| {
        let requested = requested.unwrap_or_else(|| {
            let current = offsets.committed().iter().filter(|(_, committed)| committed.is_current(&image));
            let topics = TopicPartition::by_topic(current.map(|(partition, _)| partition));
            let seen =
                topics.into_iter().filter(|(name, _)| context.is_allowed(Operation::Describe, Resource::Topic(name)));
            seen.map(|(name, indexes)| (text(name), indexes)).collect()
        });
        look_up_offsets(requested, |partition| {
            context.authorize(Operation::Describe, Resource::Topic(&partition.topic))?;
            if requires_stable && offsets.is_pending(partition) {
                return Err(ErrorCode::UnstableOffsetCommit);
            }
            Ok(offsets.committed().get(partition).filter(|committed| committed.is_current(&image)).cloned())
        })
    });
    found.await
}

/// Calls `committed` once for each requested partition, however often the request names it.
fn look_up_offsets(
    requested: RequestedPartitions,
    committed: impl Fn(&TopicPartition) -> OffsetLookup,
) -> OffsetsByTopic {
    let mut seen = BTreeSet::new();
    let topics = requested.into_iter().map(|(name, indexes)| {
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
