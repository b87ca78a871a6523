//! ACL checks. An operation authorizes before it looks anything up, so that an authorization error
//! does not reveal what exists.

use std::sync::Arc;

use floodmark_host::warn_rate_limited;
use floodmark_metadata::{MetadataImage, Topic};
use floodmark_security::{Named, Operation, Permissions, Resource, TopicViewer};
use floodmark_wire::{ApiError, ErrorCode};

use super::{InjectedErrorScope, Service};
use crate::topics::TopicRef;

const AUTHORIZED_OPERATIONS_OMITTED: i32 = i32::MIN;

impl Service<'_> {
    /// Whether the caller may do `operation`. A denial is not logged, so use this to filter what a response shows.
    pub fn is_allowed(&self, operation: Operation, resource: Resource<'_>) -> bool {
        self.caller.is_unrestricted(&self.server.config.access)
            || self.with_permissions(|permissions| permissions.allows(operation, resource))
    }

    /// Whether the caller is a super user, or an ACL allows it `operation`. Use this for what lets one user act as
    /// another, which neither a lack of ACLs nor `allow.everyone.if.no.acl.found` may grant.
    pub fn is_explicitly_allowed(&self, operation: Operation, resource: Resource<'_>) -> bool {
        self.server.config.access.super_users.contains(self.caller.principal.as_str())
            || self.with_permissions(|permissions| {
                permissions.config.enforces_acls && permissions.explicitly_allows(operation, resource)
            })
    }

    /// Fails with the resource's authorization error, and logs the denial, unless the caller may do `operation`.
    pub fn authorize(&self, operation: Operation, resource: Resource<'_>) -> Result<(), ErrorCode> {
        self.authorize_with_reason(operation, resource).map_err(|error| error.code())
    }

    /// Like [`Self::authorize`], for a response that has an error message field.
    pub fn authorize_with_reason(&self, operation: Operation, resource: Resource<'_>) -> Result<(), ApiError> {
        self.check_injected_error(resource)?;
        if self.is_allowed(operation, resource) {
            return Ok(());
        }
        let caller = self.caller;
        let reason = format!(
            "{} at {} lacks the permission {} on {resource}",
            caller.principal,
            caller.address,
            operation.name()
        );
        warn_rate_limited!(self.server.rate_limited_log, "{reason}");
        Err(ApiError::new(resource.authorization_error(), reason))
    }

    /// Fails if a test cluster has injected an error into this request, and it belongs to `resource`.
    pub fn check_injected_error(&self, resource: Resource<'_>) -> Result<(), ApiError> {
        let Some(InjectedErrorScope { error: injected, is_only_for_topics }) = self.injected_error else {
            return Ok(());
        };
        let applies = match resource {
            Resource::Topic(name) => injected.topic.as_ref().is_none_or(|topic| topic == name),
            _ => !is_only_for_topics,
        };
        if applies {
            Err(ApiError::new(injected.code(), "This error was injected by floodmark chaos."))
        } else {
            Ok(())
        }
    }

    /// Finds a topic, by name or by id, and checks that the caller may do `operation` on it. An unknown id fails before
    /// any check, because ACLs apply to names.
    pub fn authorized_topic<'i>(
        &self,
        operation: Operation,
        topic_ref: &TopicRef,
        image: &'i MetadataImage,
    ) -> Result<&'i Arc<Topic>, ErrorCode> {
        let found = topic_ref.find(image);
        let name = if let TopicRef::Named(name) = topic_ref { name } else { &found?.name };
        self.authorize(operation, Resource::Topic(name)).and(found)
    }

    /// Checks that the caller may do `operation` on the topic `name`, then finds the topic.
    pub fn authorized_topic_named<'i>(
        &self,
        operation: Operation,
        name: &str,
        image: &'i MetadataImage,
    ) -> Result<&'i Arc<Topic>, ErrorCode> {
        self.authorize(operation, Resource::Topic(name)).and_then(|()| crate::topics::find_topic(image, name))
    }

    /// Creating a topic needs the Create permission on either the cluster or the topic.
    pub fn authorize_topic_creation(&self, topic: &str) -> Result<(), ApiError> {
        self.check_injected_error(Resource::Topic(topic))?;
        if self.is_allowed(Operation::Create, Resource::Cluster) {
            return Ok(());
        }
        self.authorize_with_reason(Operation::Create, Resource::Topic(topic))
    }

    /// The value for a response's bit field of authorized operations (KIP-430).
    pub fn authorized_operations(&self, resource: Resource<'_>, is_requested: bool) -> i32 {
        match resource {
            _ if !is_requested => AUTHORIZED_OPERATIONS_OMITTED,
            Resource::Cluster if !self.is_allowed(Operation::Describe, resource) => 0,
            _ => self.with_permissions(|permissions| permissions.operation_bits(resource)),
        }
    }

    /// The caller's identity, for later checks of which topics it may describe. `None` if ACLs are not enforced.
    pub fn viewer(&self) -> Option<TopicViewer> {
        let config = &self.server.config.access;
        config.enforces_acls.then(|| TopicViewer { config: config.clone(), caller: self.caller.clone() })
    }

    /// Runs `check` with the caller's permissions under the current ACLs.
    pub fn with_permissions<T>(&self, check: impl FnOnce(Permissions<'_>) -> T) -> T {
        let acls = &self.server.image().access.acls;
        check(Permissions { config: &self.server.config.access, acls, caller: self.caller })
    }

    /// Authorizes a request about the ACLs themselves. It fails if ACLs are not enforced, because they would be stored
    /// and have no effect.
    pub fn authorize_acl_request(&self, operation: Operation) -> Result<(), ApiError> {
        if !self.server.config.access.enforces_acls {
            return Err(ApiError::new(
                ErrorCode::SecurityDisabled,
                "This node enforces no ACLs: authorizer.class.name is not set.",
            ));
        }
        self.authorize_with_reason(operation, Resource::Cluster)
    }
}
