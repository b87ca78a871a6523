//! What a request's caller may do. A handler asks before it looks anything up, so that a refusal says nothing of what exists.

use std::sync::Arc;

use floodmark_host::complain;
use floodmark_metadata::{Image, Topic};
use floodmark_security::{Named, Operation, Permissions, Resource, Viewer};
use floodmark_wire::{ApiError, ErrorCode};

use super::Call;
use crate::topics::TopicRef;

const OPERATIONS_NOT_ASKED_FOR: i32 = i32::MIN;

impl Call<'_> {
    /// For choosing what to show, where a no is no news.
    pub fn may(&self, operation: Operation, resource: Resource<'_>) -> bool {
        self.client.caller.is_unrestricted(&self.broker.config.access)
            || self.permissions(|can| can.allow(operation, resource))
    }

    pub fn authorize(&self, operation: Operation, resource: Resource<'_>) -> Result<(), ErrorCode> {
        self.authorize_with_reason(operation, resource).map_err(|error| error.code())
    }

    /// For a reply that has room for words.
    pub fn authorize_with_reason(&self, operation: Operation, resource: Resource<'_>) -> Result<(), ApiError> {
        if self.may(operation, resource) {
            return Ok(());
        }
        let caller = &self.client.caller;
        let reason = format!(
            "{} at {} lacks the permission {} on {resource}",
            caller.principal,
            caller.address,
            operation.name()
        );
        complain!(self.broker.complaints, "{reason}");
        Err(ApiError::new(resource.refusal(), reason))
    }

    /// Finds a topic on which the caller may do this.
    pub fn topic<'i>(
        &self,
        operation: Operation,
        named: &TopicRef,
        image: &'i Image,
    ) -> Result<&'i Arc<Topic>, ErrorCode> {
        let found = named.find(image);
        let name = if let TopicRef::Named(name) = named { name } else { &found?.name };
        self.authorize(operation, Resource::Topic(name)).and(found)
    }

    pub fn topic_named<'i>(
        &self,
        operation: Operation,
        name: &str,
        image: &'i Image,
    ) -> Result<&'i Arc<Topic>, ErrorCode> {
        self.authorize(operation, Resource::Topic(name)).and_then(|()| crate::topics::find_topic(image, name))
    }

    pub fn authorize_creation(&self, topic: &str) -> Result<(), ApiError> {
        match self.may(Operation::Create, Resource::Cluster) {
            true => Ok(()),
            false => self.authorize_with_reason(Operation::Create, Resource::Topic(topic)),
        }
    }

    /// For a field of authorized operations (KIP-430).
    pub fn operations(&self, resource: Resource<'_>, asked_for: bool) -> i32 {
        match resource {
            _ if !asked_for => OPERATIONS_NOT_ASKED_FOR,
            Resource::Cluster if !self.may(Operation::Describe, resource) => 0,
            _ => self.permissions(|can| can.operation_bits(resource)),
        }
    }

    pub fn viewer(&self) -> Option<Viewer> {
        let config = &self.broker.config.access;
        config.enforces_acls.then(|| Viewer { config: config.clone(), caller: self.client.caller.clone() })
    }

    pub fn permissions<T>(&self, ask: impl FnOnce(Permissions<'_>) -> T) -> T {
        let acls = &self.broker.replicas.image().access.acls;
        ask(Permissions { config: &self.broker.config.access, acls, caller: &self.client.caller })
    }

    /// For the requests about ACLs themselves, which would be stored and not enforced.
    pub fn authorize_for_acls(&self, operation: Operation) -> Result<(), ApiError> {
        if !self.broker.config.access.enforces_acls {
            return Err(ApiError::new(
                ErrorCode::SecurityDisabled,
                "This broker enforces no ACLs: authorizer.class.name is not set.",
            ));
        }
        self.authorize_with_reason(operation, Resource::Cluster)
    }
}
