//! The cluster as one caller may see it. Each query requires the same permissions as the Kafka request that would
//! return the same information.

use std::sync::Arc;

use floodmark_metadata::{MetadataImage, Topic};
use floodmark_security::{Caller, Named, Operation, Permissions, Resource};
use floodmark_wire::{ApiError, ErrorCode, NodeId};

use crate::{Inspector, Liveness};

/// One snapshot of the metadata, seen under one caller's ACLs. The other modules add its queries. It is cheap to clone.
#[derive(Clone)]
pub struct AuthorizedView {
    pub(crate) inspector: Arc<Inspector>,
    pub(crate) image: Arc<MetadataImage>,
    pub(crate) caller: Caller,
    /// See [`Self::with_observed_liveness`].
    pub(crate) liveness: Arc<Liveness>,
}

impl Inspector {
    pub fn authorized_view(self: &Arc<Self>, caller: Caller) -> AuthorizedView {
        AuthorizedView {
            inspector: self.clone(),
            image: self.image(),
            caller,
            liveness: Arc::new(Liveness::KeptByController),
        }
    }
}

impl AuthorizedView {
    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    pub fn cluster_name(&self) -> Option<String> {
        self.image.cluster_name()
    }

    /// Looks up a topic. The permission is checked first, so that a refusal does not reveal whether the topic exists.
    pub(crate) fn topic(&self, name: &str) -> Result<Arc<Topic>, ApiError> {
        self.require_permission(Operation::Describe, Resource::Topic(name))?;
        let unknown = || self.not_found(ErrorCode::UnknownTopicOrPartition, format!("There is no topic {name:?}."));
        self.image.topic_named(name).cloned().ok_or_else(unknown)
    }

    /// The error for something that the metadata lacks. A node that has not caught up cannot tell whether it exists.
    pub(crate) fn not_found(&self, code: ErrorCode, message: String) -> ApiError {
        if self.inspector.has_caught_up() {
            return ApiError::new(code, message);
        }
        let message = "This node has not caught up with the cluster since it started, so it cannot tell what exists.";
        ApiError::new(ErrorCode::BrokerNotAvailable, message)
    }

    pub fn has_caught_up(&self) -> bool {
        self.inspector.has_caught_up()
    }

    /// Whether this node hears no controller, so that its metadata may be out of date.
    pub fn lacks_controller(&self) -> bool {
        !matches!(*self.liveness, Liveness::KeptByController)
            && self.inspector.control.health.view().has_lost_controller
    }

    pub fn now_ms(&self) -> i64 {
        self.inspector.host.wall_clock_ms()
    }

    /// The topics that the caller may describe.
    pub(crate) fn visible_topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.image.topics().filter(|topic| self.may_describe_topic(topic))
    }

    pub(crate) fn may_describe_topic(&self, topic: &Topic) -> bool {
        self.is_allowed(Operation::Describe, Resource::Topic(&topic.name))
    }

    pub(crate) fn is_allowed(&self, operation: Operation, resource: Resource<'_>) -> bool {
        let config = &self.inspector.control.config.access;
        let acls = &self.image.access.acls;
        Permissions { config, acls, caller: &self.caller }.allows(operation, resource)
    }

    pub(crate) fn require_permission(&self, operation: Operation, resource: Resource<'_>) -> Result<(), ApiError> {
        let reason = || format!("{} lacks the permission {} on {resource}.", self.caller.principal, operation.name());
        if self.is_allowed(operation, resource) {
            Ok(())
        } else {
            Err(ApiError::new(resource.authorization_error(), reason()))
        }
    }

    /// Runs `work` on this view in the blocking pool. See [`Inspector::run_blocking`].
    pub async fn run_blocking<T: Send + 'static>(&self, work: impl FnOnce(&Self) -> T + Send + 'static) -> T {
        let view = self.clone();
        self.inspector.run_blocking(move || work(&view)).await
    }
}

pub(crate) fn no_response_error(broker: NodeId) -> ApiError {
    ApiError::new(ErrorCode::BrokerNotAvailable, format!("Broker {broker} does not answer."))
}
