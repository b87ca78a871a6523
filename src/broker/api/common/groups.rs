//! Authorizing the requests that describe or change a group.

use std::collections::BTreeSet;

use floodmark_coordinator::GroupDescription;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, TopicId};

use crate::api::RequestContext;

/// Checks that the caller may do `operation` on the group, and that its id is not empty.
pub fn authorize_named_group(context: &RequestContext<'_>, operation: Operation, id: &str) -> Result<(), ApiError> {
    context.service.authorize_with_reason(operation, Resource::Group(id))?;
    if id.is_empty() { Err(ErrorCode::InvalidGroupId.into()) } else { Ok(()) }
}

/// `None` if the group does not exist.
pub async fn describe_authorized_group(
    context: &RequestContext<'_>,
    id: &str,
) -> Result<Option<GroupDescription>, ApiError> {
    authorize_named_group(context, Operation::Describe, id)?;
    Ok(context.broker.group_coordinator.describe(id).await?)
}

/// Fails unless the caller may describe all the topics that a group's members are assigned.
pub fn require_visible_assignment(context: &RequestContext<'_>, topics: BTreeSet<TopicId>) -> Result<(), ApiError> {
    let image = context.broker.replicas.image();
    let mut topics = topics.into_iter().filter_map(|id| image.topic(id));
    if topics.all(|topic| context.service.is_allowed(Operation::Describe, Resource::Topic(&topic.name))) {
        return Ok(());
    }
    Err(ApiError::new(ErrorCode::TopicAuthorizationFailed, "The group reads a topic that this client may not see."))
}
