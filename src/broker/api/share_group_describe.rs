//! ShareGroupDescribe, which lists a share group's members and their partitions.

use floodmark_coordinator::{GroupDescription, ShareMemberDescription, indexes_by_topic};
use floodmark_metadata::MetadataImage;
use floodmark_security::Resource;
use floodmark_wire::{ApiError, text};
use kafka_protocol::messages::share_group_describe_response::{Assignment, DescribedGroup, Member, TopicPartitions};
use kafka_protocol::messages::{GroupId, ShareGroupDescribeRequest, ShareGroupDescribeResponse};

use super::common::groups::{describe_authorized_group, require_visible_assignment};
use super::{Handler, RequestContext};
use crate::service::duplicates::deduplicate;
use crate::service::run_concurrently;

const ASSIGNOR_NAME: &str = "simple";

impl Handler for ShareGroupDescribeRequest {
    async fn handle(self, context: &RequestContext<'_>) -> ShareGroupDescribeResponse {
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
        ShareGroupDescribeResponse::default()
            .with_groups(run_concurrently(ids.into_iter().map(describe).collect()).await)
    }
}

async fn describe_group(context: &RequestContext<'_>, id: &str) -> Result<DescribedGroup, ApiError> {
    let described = describe_authorized_group(context, id).await?;
    let topics = described.as_ref().map(GroupDescription::assigned_topics).unwrap_or_default();
    let Some(GroupDescription::Share(group)) = described else {
        return Err(GroupDescription::not_found_error(id, described.as_ref()));
    };
    require_visible_assignment(context, topics)?;
    let image = context.broker.replicas.image();
    Ok(DescribedGroup::default()
        .with_group_state(group.listing.state.into())
        .with_group_epoch(group.epoch)
        .with_assignment_epoch(group.assignment_epoch)
        .with_assignor_name(ASSIGNOR_NAME.into())
        .with_members(group.members.into_iter().map(|member| describe_member(member, &image)).collect()))
}

fn describe_member(member: ShareMemberDescription, image: &MetadataImage) -> Member {
    let topics = indexes_by_topic(&member.assigned).into_iter().filter_map(|(id, indexes)| {
        let topic = TopicPartitions::default().with_topic_id(id.uuid()).with_topic_name(text(&image.topic(id)?.name));
        Some(topic.with_partitions(indexes))
    });
    Member::default()
        .with_member_id(member.member_id.into())
        .with_rack_id(member.metadata.rack.map(Into::into))
        .with_member_epoch(member.epoch)
        .with_client_id(member.metadata.client_id.into())
        .with_client_host(member.metadata.client_host.into())
        .with_subscribed_topic_names(member.metadata.topics.iter().map(|name| text(name)).collect())
        .with_assignment(Assignment::default().with_topic_partitions(topics.collect()))
}
