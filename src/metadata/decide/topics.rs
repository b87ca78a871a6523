//! Creating topics, adding partitions to them, and deleting them.

use std::sync::Arc;

use floodmark_config::table::WRITE_CACHING;
use floodmark_config::{OverrideScope, Overrides};
use floodmark_wire::{ApiError, ErrorCode, NodeId, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use super::{Decision, DraftBatch, placement};
use crate::{MetadataChange, MetadataRecord, Partition, Topic};

pub const MAX_TOPIC_NAME_LENGTH: usize = 249;
/// The name under which Kafka's tools address the quorum's log. No real topic may have it.
const QUORUM_TOPIC: &str = "__cluster_metadata";
/// The most partitions that one request can create, as in Kafka. It keeps a decision within one batch.
const MAX_NEW_PARTITIONS: usize = 10_000;

/// Creates a topic, and responds with it and its replication factor. A retry is recognized by `id`, and succeeds again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CreateTopic {
    pub id: TopicId,
    pub name: String,
    pub layout: TopicLayout,
    pub overrides: Overrides,
    pub validate_only: bool,
}

/// How a new topic's partitions get their replicas.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum TopicLayout {
    /// The controller places the replicas.
    Spread { partitions: i32, replication_factor: i16 },
    /// The client has chosen the replicas of each partition.
    Assigned(Vec<Vec<NodeId>>),
}

impl Decision for CreateTopic {
    type Response = (Topic, usize);

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<Self::Response, ApiError> {
        let Self { id, name, layout, mut overrides, validate_only } = self;
        let image = draft.image();
        if name == QUORUM_TOPIC {
            return refuse(ErrorCode::InvalidRequest, format!("The name {name} is reserved for the quorum."));
        }
        check_topic_name(&name)?;
        match (image.topic_named(&name), image.topic_colliding_with(&name)) {
            (Some(topic), _) if topic.id == id => return Ok((Topic::clone(topic), replication_factor(draft, id))),
            (Some(_), _) => return refuse(ErrorCode::TopicAlreadyExists, format!("Topic '{name}' already exists.")),
            (None, Some(other)) => {
                return refuse(
                    ErrorCode::InvalidTopicException,
                    format!("Topic '{name}' collides with existing topic: {other}"),
                );
            }
            (None, None) => {}
        }
        for (key, value) in &mut overrides {
            *value =
                OverrideScope::Topic.check(key, value).or_else(|error| refuse(ErrorCode::InvalidConfig, error.0))?;
        }
        OverrideScope::Topic
            .check_together(&overrides)
            .map_err(|error| ApiError::new(ErrorCode::InvalidConfig, error.0))?;
        let assignment = match layout {
            TopicLayout::Spread { replication_factor: factor @ ..=0, .. } => {
                return refuse(
                    ErrorCode::InvalidReplicationFactor,
                    format!("The replication factor is {factor}, and must be larger than 0."),
                );
            }
            TopicLayout::Spread { partitions: count @ ..=0, .. } => {
                return refuse(
                    ErrorCode::InvalidPartitions,
                    format!("The number of partitions is {count}, and must be larger than 0."),
                );
            }
            TopicLayout::Spread { partitions, replication_factor } => {
                let count = check_partition_limits(draft, partitions as usize)?;
                placement::place_partitions(image, count, replication_factor as usize)?
            }
            TopicLayout::Assigned(assignment) => {
                check_partition_limits(draft, assignment.len())?;
                placement::check_assignment(image, &assignment, assignment.first().map_or(0, Vec::len))?;
                assignment
            }
        };
        let topic = Topic { id, name: name.into(), partition_count: assignment.len() as i32, overrides };
        let response = (topic.clone(), assignment.first().map_or(0, Vec::len));
        if !validate_only {
            put_topic_and_new_partitions(draft, topic, assignment);
        }
        Ok(response)
    }
}

/// Grows a topic to `count` partitions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CreatePartitions {
    /// The topic as [`FindTopic`] returned it.
    pub topic: Topic,
    pub count: i32,
    /// The replicas of each new partition, if the client has chosen them.
    pub assignment: Option<Vec<Vec<NodeId>>>,
    pub validate_only: bool,
}

impl Decision for CreatePartitions {
    type Response = ();

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<(), ApiError> {
        let Self { topic: Topic { id, name, partition_count: seen_count, .. }, count, assignment, validate_only } =
            self;
        let topic = Topic::clone(draft.image().topic(id).ok_or_else(|| unknown_topic(&name))?);
        let current = topic.partition_count;
        // The topic has reached this count since the caller looked, so this is taken for a retry.
        if seen_count < count && count == current {
            return Ok(());
        }
        // Groups are assigned to partitions by a hash, so changing the count would lose every committed offset.
        if crate::is_internal_topic(&name) {
            return refuse(
                ErrorCode::InvalidTopicException,
                format!("The partition count of {name} cannot be changed."),
            );
        }
        if count <= current {
            let problem =
                format!("The topic {name} currently has {current} partition(s); {count} would not be an increase.");
            return refuse(ErrorCode::InvalidPartitions, problem);
        }
        let added = check_partition_limits(draft, (count - current) as usize)?;
        let factor = replication_factor(draft, topic.id);
        let assignment = match assignment {
            None => placement::place_partitions(draft.image(), added, factor)?,
            Some(given) if given.len() == added => {
                placement::check_assignment(draft.image(), &given, factor)?;
                given
            }
            Some(given) => {
                let problem =
                    format!("Attempted to add {added} partition(s), but {} assignment(s) were given.", given.len());
                return refuse(ErrorCode::InvalidReplicaAssignment, problem);
            }
        };
        if !validate_only {
            put_topic_and_new_partitions(draft, Topic { partition_count: count, ..topic }, assignment);
        }
        Ok(())
    }
}

/// Looks up a topic, as the first step of changing or deleting it. The second step names the topic by id, so that a
/// retry cannot affect a new topic with the same name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FindTopic {
    Named(String),
    WithId(TopicId),
}

impl Decision for FindTopic {
    type Response = Topic;

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<Topic, ApiError> {
        Ok(Topic::clone(match self {
            Self::Named(name) => draft.image().topic_named(&name).ok_or_else(|| unknown_topic(&name))?,
            Self::WithId(id) => draft.image().topic(id).ok_or(ErrorCode::UnknownTopicId)?,
        }))
    }
}

/// Deletes a topic, and records the deletion so that brokers may delete its logs. Succeeds if the topic is already
/// gone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeleteTopic(pub TopicId);

impl Decision for DeleteTopic {
    type Response = ();

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<(), ApiError> {
        if draft.image().topic(self.0).is_some() {
            draft.push(MetadataChange::RemoveTopic(self.0));
            draft.put(draft.image().deleted_topics.record_for(self.0));
        }
        Ok(())
    }
}

/// Checks a topic name by Kafka's rules. A name that passes is also safe as part of a path.
pub fn check_topic_name(name: &str) -> Result<(), ApiError> {
    let problem = if name.is_empty() || name == "." || name == ".." || name == QUORUM_TOPIC {
        "is not allowed"
    } else if name.len() > MAX_TOPIC_NAME_LENGTH {
        "is longer than the max allowed length 249"
    } else if !name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c)) {
        "contains one or more characters other than ASCII alphanumerics, '.', '_' and '-'"
    } else {
        return Ok(());
    };
    refuse(ErrorCode::InvalidTopicException, format!("Topic name is invalid: {name:?} {problem}"))
}

/// Puts the topic's record, and a record for each of its last partitions, whose replicas `assignment` lists.
fn put_topic_and_new_partitions(draft: &mut DraftBatch<'_>, topic: Topic, assignment: Vec<Vec<NodeId>>) {
    let topic = Arc::new(topic);
    draft.put(MetadataRecord::Topic(topic.clone()));
    // A new partition starts as durable, since it has no unflushed records. If the leader's own properties file turns
    // write caching on, the leader keeps flushing until it has had the controller clear this flag.
    let is_durable = WRITE_CACHING.overridden(&topic.overrides, &draft.image().settings.overrides) != Some(true);
    let first_index = topic.partition_count - assignment.len() as i32;
    for (index, replicas) in (first_index..).zip(assignment) {
        let live: Vec<_> = replicas.iter().copied().filter(|&id| draft.image().active_broker(id).is_some()).collect();
        let partition = Partition {
            leader: live.first().copied(),
            in_sync_replicas: live,
            min_isr: draft.image().min_isr(&topic, &replicas),
            replicas,
            is_durable,
            ..Partition::default()
        };
        draft.put(MetadataRecord::Partition(PartitionId::new(topic.id, index), Arc::new(partition)));
    }
}

fn replication_factor(draft: &DraftBatch<'_>, topic: TopicId) -> usize {
    draft.image().partition(PartitionId::new(topic, 0)).map_or(0, |first| first.target_replicas().len())
}

/// Returns `count` if that many new partitions fit within the limits for one request and for the cluster.
fn check_partition_limits(draft: &DraftBatch<'_>, count: usize) -> Result<usize, ApiError> {
    let existing = draft.image().partition_count();
    let max_partitions = draft.max_partitions;
    if existing + check_new_partitions(count)? > max_partitions {
        let problem = format!(
            "The cluster has {existing} partitions, and {count} more would be over max.partitions, {max_partitions}."
        );
        return refuse(ErrorCode::PolicyViolation, problem);
    }
    Ok(count)
}

/// Returns `count` if one request may create that many partitions.
pub fn check_new_partitions(count: usize) -> Result<usize, ApiError> {
    if count > MAX_NEW_PARTITIONS {
        return refuse(
            ErrorCode::PolicyViolation,
            format!("{count} partitions are over the limit of {MAX_NEW_PARTITIONS} per request."),
        );
    }
    Ok(count)
}

fn unknown_topic(name: &str) -> ApiError {
    ApiError::new(ErrorCode::UnknownTopicOrPartition, format!("There is no topic named {name:?}."))
}

fn refuse<T>(code: ErrorCode, problem: String) -> Result<T, ApiError> {
    Err(ApiError::new(code, problem))
}
