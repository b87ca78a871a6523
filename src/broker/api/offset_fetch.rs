//! OffsetFetch. v1 has only per-partition errors. From v2 a null topic list means every topic. From v7 a client can
//! require stable offsets, which no open transaction may change. v8 holds several groups, and in v9 a member of the
//! consumer protocol gives its id and epoch. v10 names topics by id.

use std::collections::BTreeSet;

use floodmark_coordinator::{CommittedOffset, OffsetRequester, TopicPartition};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, error_code, text};
use kafka_protocol::messages::offset_fetch_response::*;
use kafka_protocol::messages::{OffsetFetchRequest, OffsetFetchResponse};

use super::common::ids::member_identity;
use super::{Handler, RequestContext};
use crate::service::duplicates::deduplicate;
use crate::topics::TopicRef;

/// Partition indexes, by topic.
type RequestedPartitions = Vec<(TopicRef, Vec<i32>)>;
type OffsetsByTopic = Vec<(TopicRef, Vec<(i32, OffsetLookup)>)>;
/// One partition's result. `Ok(None)` means that the group has committed no offset for it.
type OffsetLookup = Result<Option<CommittedOffset>, ErrorCode>;

/// Converts [`OffsetsByTopic`] to a response's topics. It is a macro because the layouts before and from v8 differ only
/// in the names of their types.
macro_rules! topics {
    ($found:expr, $name_topic:ident, $partition:ident) => {
        $found
            .into_iter()
            .map(|(topic, partitions)| {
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
                $name_topic(topic).with_partitions(partitions.collect())
            })
            .collect()
    };
}

impl Handler for OffsetFetchRequest {
    async fn handle(self, context: &RequestContext<'_>) -> OffsetFetchResponse {
        let mut response = OffsetFetchResponse::default();
        if context.header.version < 8 {
            let requested: Option<RequestedPartitions> = self.topics.map(|topics| {
                topics
                    .into_iter()
                    .map(|topic| (TopicRef::Named(topic.name.as_str().into()), topic.partition_indexes))
                    .collect()
            });
            let found =
                fetch_group_offsets(context, &self.group_id, None, requested.clone(), self.require_stable).await;
            return match found {
                Ok(found) => response.with_topics(topics!(found, topic_before_v8, OffsetFetchResponsePartition)),
                Err(error) if context.header.version >= 2 => response.with_error_code(error.code()),
                Err(error) => {
                    let errors = look_up_offsets(requested.unwrap_or_default(), |_, _| Err(error));
                    response.with_topics(topics!(errors, topic_before_v8, OffsetFetchResponsePartition))
                }
            };
        }
        for group in deduplicate(self.groups, |group| group.group_id.clone()) {
            let requested = group.topics.map(|topics| {
                topics
                    .into_iter()
                    .map(|topic| {
                        (
                            TopicRef::new(&topic.name, topic.topic_id, context.header.version >= 10),
                            topic.partition_indexes,
                        )
                    })
                    .collect()
            });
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
                topic_from_v8,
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
    context.service.authorize(Operation::Describe, Resource::Group(group))?;
    let image = context.broker.replicas.image();
    let found = context.broker.group_coordinator.read_offsets(group, requester.as_ref(), |offsets| {
        let requested = requested.unwrap_or_else(|| {
            let current = offsets.committed().iter().filter(|(_, committed)| committed.is_current(&image));
            let topics = TopicPartition::by_topic(current.map(|(partition, _)| partition));
            let seen = topics
                .into_iter()
                .filter(|(name, _)| context.service.is_allowed(Operation::Describe, Resource::Topic(name)));
            let refer_to = |name: &str| {
                let id = image.topic_named(name).map(|topic| topic.id.uuid()).unwrap_or_default();
                TopicRef::new(name, id, context.header.version >= 10)
            };
            seen.map(|(name, indexes)| (refer_to(name), indexes)).collect()
        });
        look_up_offsets(requested, |topic, index| {
            let partition = &TopicPartition { topic: topic.name(&image)?.to_owned(), index };
            context.service.authorize(Operation::Describe, Resource::Topic(&partition.topic))?;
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
    committed: impl Fn(&TopicRef, i32) -> OffsetLookup,
) -> OffsetsByTopic {
    let mut seen = BTreeSet::new();
    let topics = requested.into_iter().map(|(topic, indexes)| {
        let distinct = indexes.into_iter().filter(|&index| seen.insert((topic.clone(), index)));
        let partitions = distinct.map(|index| (index, committed(&topic, index))).collect();
        (topic, partitions)
    });
    topics.collect()
}

fn topic_before_v8(topic: TopicRef) -> OffsetFetchResponseTopic {
    OffsetFetchResponseTopic::default().with_name(topic_from_v8(topic).name)
}

fn topic_from_v8(topic: TopicRef) -> OffsetFetchResponseTopics {
    match topic {
        TopicRef::Named(name) => OffsetFetchResponseTopics::default().with_name(text(&name)),
        TopicRef::WithId(id) => OffsetFetchResponseTopics::default().with_topic_id(id.uuid()),
    }
}
