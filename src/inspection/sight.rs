//! The cluster at one moment, as one caller may see it. Each view takes the permissions of the Kafka request that
//! would show the same.

use std::sync::Arc;

use floodmark_metadata::{Image, Topic};
use floodmark_security::{Caller, Named, Operation, Permissions, Resource};
use floodmark_wire::{ApiError, ErrorCode, NodeId};
use serde::{Deserialize, Serialize};

use crate::Inspector;

/// No list is longer, however large the cluster.
pub const PAGE: usize = 50;

/// Clones are cheap.
#[derive(Clone)]
pub struct Sight {
    pub(crate) inspector: Arc<Inspector>,
    pub(crate) image: Arc<Image>,
    pub(crate) caller: Caller,
}

#[derive(Serialize, Deserialize)]
pub struct Paged<T> {
    pub items: Vec<T>,
    pub has_more: bool,
}

impl<T> FromIterator<T> for Paged<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut rest = items.into_iter();
        Self { items: rest.by_ref().take(PAGE).collect(), has_more: rest.next().is_some() }
    }
}

impl Inspector {
    pub fn sight(self: &Arc<Self>, caller: Caller) -> Sight {
        Sight { inspector: self.clone(), image: self.image(), caller }
    }
}

impl Sight {
    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    pub fn cluster_name(&self) -> Option<String> {
        self.image.cluster_name()
    }

    /// A refusal says nothing of whether the topic exists.
    pub(crate) fn topic(&self, name: &str) -> Result<Arc<Topic>, ApiError> {
        self.require(Operation::Describe, Resource::Topic(name))?;
        let unknown = || ApiError::new(ErrorCode::UnknownTopicOrPartition, format!("There is no topic {name:?}."));
        self.image.topic_named(name).cloned().ok_or_else(unknown)
    }

    pub(crate) fn topics_seen(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.image.topics().filter(|topic| self.sees(topic))
    }

    pub(crate) fn sees(&self, topic: &Topic) -> bool {
        self.may(Operation::Describe, Resource::Topic(&topic.name))
    }

    pub(crate) fn may(&self, operation: Operation, resource: Resource<'_>) -> bool {
        let (config, acls) = (&self.inspector.control.config.access, &self.image.access.acls);
        Permissions { config, acls, caller: &self.caller }.allow(operation, resource)
    }

    pub(crate) fn require(&self, operation: Operation, resource: Resource<'_>) -> Result<(), ApiError> {
        let reason = || format!("{} lacks the permission {} on {resource}.", self.caller.principal, operation.name());
        if self.may(operation, resource) { Ok(()) } else { Err(ApiError::new(resource.refusal(), reason())) }
    }

    /// See [`Inspector::offload`].
    pub async fn walk<T: Send + 'static>(&self, work: impl FnOnce(&Self) -> T + Send + 'static) -> T {
        let sight = self.clone();
        self.inspector.offload(move || work(&sight)).await
    }
}

pub(crate) fn no_answer(broker: NodeId) -> ApiError {
    ApiError::new(ErrorCode::BrokerNotAvailable, format!("Broker {broker} does not answer."))
}
