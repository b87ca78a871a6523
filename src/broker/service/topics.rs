//! Creating, growing and deleting topics.

use floodmark_config::Overrides;
use floodmark_metadata::Topic;
use floodmark_metadata::decide::{CreatePartitions, CreateTopic, DeleteTopic, FindTopic, TopicLayout};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, NodeId, TopicId};
use tokio::time::Instant;

use super::Service;
use crate::connection::ClientQuotaTracker;

/// A topic to be created.
pub struct NewTopic {
    pub name: String,
    pub layout: NewTopicLayout,
    pub overrides: Overrides,
    pub validate_only: bool,
}

/// Where the replicas of a new topic go.
pub enum NewTopicLayout {
    /// The controller places them. `None` stands for the node's default.
    Spread { partitions: Option<i32>, replication_factor: Option<i16> },
    /// The replicas of each partition, in order.
    Assigned(Vec<Vec<NodeId>>),
}

/// More partitions for a topic.
pub struct NewPartitions<'a> {
    pub topic: &'a str,
    /// How many partitions the topic is to have in all.
    pub count: i32,
    /// The replicas of each added partition. With `None`, the controller places them.
    pub assignment: Option<Vec<Vec<NodeId>>>,
    pub validate_only: bool,
}

/// The `controller_mutation_rate` quota that created and deleted partitions are charged to.
#[derive(Clone, Copy)]
pub struct MutationQuota<'a> {
    pub tracker: &'a ClientQuotaTracker,
    /// Whether a caller that is over its quota is refused. Otherwise it is served and throttled.
    pub can_refuse: bool,
}

impl Service<'_> {
    /// Returns the new topic and its replication factor.
    pub async fn create_topic(
        &self,
        NewTopic { name, layout, mut overrides, validate_only }: NewTopic,
        quota: Option<MutationQuota<'_>>,
        deadline: Instant,
    ) -> Result<(Topic, usize), ApiError> {
        self.authorize_topic_creation(&name)?;
        let layout = match layout {
            NewTopicLayout::Assigned(assignment) => TopicLayout::Assigned(assignment),
            NewTopicLayout::Spread { partitions, replication_factor } => TopicLayout::Spread {
                partitions: partitions.unwrap_or(self.server.config.default_partitions),
                replication_factor: replication_factor
                    .unwrap_or_else(|| self.server.default_replication_factor(&mut overrides)),
            },
        };
        let charged_partitions = match &layout {
            _ if validate_only => 0,
            TopicLayout::Assigned(assignment) => assignment.len(),
            TopicLayout::Spread { partitions, .. } => (*partitions).max(1) as usize,
        };
        let decision = CreateTopic { id: TopicId::random(&self.server.host), name, layout, overrides, validate_only };
        charge(quota, charged_partitions, self.forward_to_controller(decision, deadline)).await
    }

    pub async fn create_partitions(
        &self,
        NewPartitions { topic, count, assignment, validate_only }: NewPartitions<'_>,
        quota: Option<MutationQuota<'_>>,
        deadline: Instant,
    ) -> Result<(), ApiError> {
        self.authorize_with_reason(Operation::Alter, Resource::Topic(topic))?;
        let topic = self.forward_to_controller(FindTopic::Named(topic.to_owned()), deadline).await?;
        let added = if validate_only { 0 } else { count.saturating_sub(topic.partition_count).max(0) as usize };
        let decision = CreatePartitions { topic, count, assignment, validate_only };
        charge(quota, added, self.forward_to_controller(decision, deadline)).await
    }

    /// Looks up a topic at the controller, for [`Self::delete_topic`]. A topic that was found by its id may be one
    /// whose name the caller must not learn: see [`Self::may_describe_topic_to_delete`].
    pub async fn find_topic_to_delete(&self, lookup: FindTopic, deadline: Instant) -> Result<Topic, ApiError> {
        if !self.server.config.delete_topics {
            return Err(ErrorCode::TopicDeletionDisabled.into());
        }
        if let FindTopic::Named(name) = &lookup
            && !self.may_describe_topic_to_delete(name)
        {
            self.authorize_with_reason(Operation::Describe, Resource::Topic(name))?;
        }
        self.forward_to_controller(lookup, deadline).await
    }

    pub fn may_describe_topic_to_delete(&self, name: &str) -> bool {
        self.is_allowed(Operation::Delete, Resource::Cluster)
            || self.is_allowed(Operation::Describe, Resource::Topic(name))
    }

    pub async fn delete_topic(
        &self,
        topic: &Topic,
        quota: Option<MutationQuota<'_>>,
        deadline: Instant,
    ) -> Result<(), ApiError> {
        // The error has no message, because that would reveal the name of a topic that the caller may know only by id.
        if !self.is_allowed(Operation::Delete, Resource::Cluster) {
            self.authorize(Operation::Delete, Resource::Topic(&topic.name))?;
        }
        charge(quota, topic.partition_count as usize, self.forward_to_controller(DeleteTopic(topic.id), deadline)).await
    }
}

/// Runs `mutation`, which creates or deletes `partitions` partitions, under the caller's quota if it has one.
async fn charge<T>(
    quota: Option<MutationQuota<'_>>,
    partitions: usize,
    mutation: impl Future<Output = Result<T, ApiError>>,
) -> Result<T, ApiError> {
    match quota {
        Some(MutationQuota { tracker, can_refuse }) => tracker.charge_mutations(partitions, can_refuse, mutation).await,
        None => mutation.await,
    }
}
