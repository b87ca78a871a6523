//! Authorizing the requests that describe or change a group.

use std::collections::BTreeSet;
use std::time::Duration;

use floodmark_coordinator::GroupDescription;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, TopicId};
use tokio::time::Instant;

use crate::api::RequestContext;

const CONTROLLER_WAIT: Duration = Duration::from_secs(1);

/// Checks that the caller may do `operation` on the group, and that its id is not empty.
pub fn authorize_named_group(context: &RequestContext<'_>, operation: Operation, id: &str) -> Result<(), ApiError> {
    context.service.authorize_with_reason(operation, Resource::Group(id))?;
    if id.is_empty() { Err(ErrorCode::InvalidGroupId.into()) } else { Ok(()) }
}

/// Waits briefly until this broker has applied the controller's newest metadata. A client may have learned from another
/// broker that this one is its coordinator, and franz-go does not retry a change of a share group's offsets.
pub async fn wait_for_newest_metadata(context: &RequestContext<'_>) {
    // Without a controller, the request is served from the metadata that this broker has.
    if let Ok(newest) = context.service.server.newest_image(Instant::now() + CONTROLLER_WAIT).await {
        context.broker.wait_for_metadata(|image| image.version < newest.version).await;
    }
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
