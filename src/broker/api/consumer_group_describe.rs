//! ConsumerGroupDescribe. v1 says which members use the classic protocol.

use floodmark_coordinator::{ConsumerMemberDescription, GroupDescription, PartitionSet, indexes_by_topic};
use floodmark_metadata::MetadataImage;
use floodmark_security::Resource;
use floodmark_wire::{ApiError, text};
use kafka_protocol::messages::consumer_group_describe_response::{Assignment, DescribedGroup, Member, TopicPartitions};
use kafka_protocol::messages::{ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, GroupId};

use super::common::groups::{describe_authorized_group, require_visible_assignment};
use super::{Handler, RequestContext};
use crate::service::duplicates::deduplicate;
use crate::service::run_concurrently;

impl Handler for ConsumerGroupDescribeRequest {
    async fn handle(self, context: &RequestContext<'_>) -> ConsumerGroupDescribeResponse {
        let describe = async |id: GroupId| match describe_group(context, &id).await {
            Ok(group) => {
                let operations =
                    context.service.authorized_operations(Resource::Group(&id), self.include_authorized_operations);
                group.with_authorized_operations(operations).with_group_id(id)
            }
            Err(error) => DescribedGroup::default()
                .with_group_id(id)
                .with_error_code(error.wire_code())
                .with_error_message(error.wire_message()),
        };
        let ids = deduplicate(self.group_ids.clone(), Clone::clone);
        ConsumerGroupDescribeResponse::default()
            .with_groups(run_concurrently(ids.into_iter().map(describe).collect()).await)
    }
}

async fn describe_group(context: &RequestContext<'_>, id: &str) -> Result<DescribedGroup, ApiError> {
    let described = describe_authorized_group(context, id).await?;
    let image = context.broker.replicas.image();
    let topics = described.as_ref().map(GroupDescription::assigned_topics).unwrap_or_default();
    let Some(GroupDescription::Consumer { listing, epoch, assignment_epoch, assignor, members }) = described else {
        return Err(GroupDescription::not_found_error(id, described.as_ref()));
    };
    require_visible_assignment(context, topics)?;
    Ok(DescribedGroup::default()
        .with_group_state(listing.state.into())
        .with_group_epoch(epoch)
        .with_assignment_epoch(assignment_epoch)
        .with_assignor_name(assignor.name().into())
        .with_members(members.into_iter().map(|member| describe_member(member, &image)).collect()))
}

fn describe_member(member: ConsumerMemberDescription, image: &MetadataImage) -> Member {
    Member::default()
        .with_member_id(member.identity.member_id.into())
        .with_instance_id(member.identity.instance_id.map(Into::into))
        .with_rack_id(member.rack.map(Into::into))
        .with_member_epoch(member.epoch)
        .with_client_id(member.client_id.into())
        .with_client_host(member.client_host.into())
        .with_subscribed_topic_names(member.topics.iter().map(|name| text(name)).collect())
        .with_subscribed_topic_regex(Some(member.pattern.unwrap_or_default().into()))
        .with_assignment(describe_assignment(&member.assigned, image))
        .with_target_assignment(describe_assignment(&member.target, image))
        .with_member_type((!member.is_classic).into())
}

fn describe_assignment(partitions: &PartitionSet, image: &MetadataImage) -> Assignment {
    let topics = indexes_by_topic(partitions).into_iter().filter_map(|(id, indexes)| {
        let topic = TopicPartitions::default().with_topic_id(id.uuid()).with_topic_name(text(&image.topic(id)?.name));
        Some(topic.with_partitions(indexes))
    });
    Assignment::default().with_topic_partitions(topics.collect())
}
