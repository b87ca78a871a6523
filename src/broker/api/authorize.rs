//! What a request's caller may do. A handler asks before it looks anything up, so that a refusal says nothing of what exists.

use std::sync::Arc;

use floodmark_host::warn_rate_limited;
use floodmark_metadata::{MetadataImage, Topic};
use floodmark_security::{Named, Operation, Permissions, Resource, TopicViewer};
use floodmark_wire::{ApiError, ErrorCode};

use super::RequestContext;
use crate::topics::TopicRef;

const AUTHORIZED_OPERATIONS_OMITTED: i32 = i32::MIN;

impl RequestContext<'_> {
    /// For choosing what to show, where a no is no news.
    pub fn is_allowed(&self, operation: Operation, resource: Resource<'_>) -> bool {
        self.client.caller.is_unrestricted(&self.broker.config.access)
            || self.with_permissions(|can| can.allows(operation, resource))
    }

    pub fn authorize(&self, operation: Operation, resource: Resource<'_>) -> Result<(), ErrorCode> {
        self.authorize_with_reason(operation, resource).map_err(|error| error.code())
    }

    /// For a reply that has room for words.
    pub fn authorize_with_reason(&self, operation: Operation, resource: Resource<'_>) -> Result<(), ApiError> {
        if self.is_allowed(operation, resource) {
            return Ok(());
        }
        let caller = &self.client.caller;
        let reason = format!(
            "{} at {} lacks the permission {} on {resource}",
            caller.principal,
            caller.address,
            operation.name()
        );
        warn_rate_limited!(self.broker.rate_limited_log, "{reason}");
        Err(ApiError::new(resource.authorization_error(), reason))
    }

    /// Finds a topic on which the caller may do this.
    pub fn authorized_topic<'i>(
        &self,
        operation: Operation,
        named: &TopicRef,
        image: &'i MetadataImage,
    ) -> Result<&'i Arc<Topic>, ErrorCode> {
        let found = named.find(image);
        let name = if let TopicRef::Named(name) = named { name } else { &found?.name };
        self.authorize(operation, Resource::Topic(name)).and(found)
    }

    pub fn authorized_topic_named<'i>(
        &self,
        operation: Operation,
        name: &str,
        image: &'i MetadataImage,
    ) -> Result<&'i Arc<Topic>, ErrorCode> {
        self.authorize(operation, Resource::Topic(name)).and_then(|()| crate::topics::find_topic(image, name))
    }

    pub fn authorize_topic_creation(&self, topic: &str) -> Result<(), ApiError> {
        match self.is_allowed(Operation::Create, Resource::Cluster) {
            true => Ok(()),
            false => self.authorize_with_reason(Operation::Create, Resource::Topic(topic)),
        }
    }

    /// For a field of authorized operations (KIP-430).
    pub fn authorized_operations(&self, resource: Resource<'_>, asked_for: bool) -> i32 {
        match resource {
            _ if !asked_for => AUTHORIZED_OPERATIONS_OMITTED,
            Resource::Cluster if !self.is_allowed(Operation::Describe, resource) => 0,
            _ => self.with_permissions(|can| can.operation_bits(resource)),
        }
    }

    pub fn viewer(&self) -> Option<TopicViewer> {
        let config = &self.broker.config.access;
        config.enforces_acls.then(|| TopicViewer { config: config.clone(), caller: self.client.caller.clone() })
    }

    pub fn with_permissions<T>(&self, ask: impl FnOnce(Permissions<'_>) -> T) -> T {
        let acls = &self.broker.replicas.image().access.acls;
        ask(Permissions { config: &self.broker.config.access, acls, caller: &self.client.caller })
    }

    /// For the requests about ACLs themselves, which would be stored and not enforced.
    pub fn authorize_acl_request(&self, operation: Operation) -> Result<(), ApiError> {
        if !self.broker.config.access.enforces_acls {
            return Err(ApiError::new(
                ErrorCode::SecurityDisabled,
                "This broker enforces no ACLs: authorizer.class.name is not set.",
            ));
        }
        self.authorize_with_reason(operation, Resource::Cluster)
    }
}
