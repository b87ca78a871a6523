//! Helpers that several request handlers share, mostly conversions between Kafka's wire types and Floodmark's own.

use std::collections::BTreeSet;
use std::time::Duration;

use floodmark_coordinator::{MemberIdentity, TopicPartition};
use floodmark_host::Address;
use floodmark_metadata::decide::{AccessEdit, AlterAccess};
use floodmark_metadata::{BrokerRegistration, MetadataImage, Partition};
use floodmark_security::{Caller, Resource};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, NodeId, PartitionId};
use futures_util::{StreamExt, stream};
use kafka_protocol::messages::{BrokerId, TopicName};
use kafka_protocol::protocol::StrBytes;
use tokio::time::Instant;

use super::RequestContext;
use crate::topics::find_partition;

// Kafka's codes for the types of resource that have settings.
pub const TOPIC_RESOURCE: i8 = 2;
pub const BROKER_RESOURCE: i8 = 4;
pub const LOGGER_RESOURCE: i8 = 8;
pub const GROUP_RESOURCE: i8 = 32;
/// The timeout for an admin request that gives none.
const DEFAULT_ADMIN_TIMEOUT: Duration = Duration::from_secs(30);
/// How many decisions of one request are at the controller at once. Concurrent decisions can share a Raft commit.
const CONCURRENT_DECISIONS: usize = 8;
/// The most ACL, quota or user changes that are sent to the controller in one decision.
const MAX_EDITS_PER_DECISION: usize = 200;

/// Converts a request's timeout field. A negative value counts as zero.
pub fn duration_from_millis(ms: i32) -> Duration {
    Duration::from_millis(ms.max(0) as u64)
}

/// The deadline for an admin request. Pass 0 if the request has no timeout field, to get the default.
pub fn admin_deadline(timeout_ms: i32) -> Instant {
    Instant::now() + if timeout_ms > 0 { duration_from_millis(timeout_ms) } else { DEFAULT_ADMIN_TIMEOUT }
}

/// Runs the futures in `work`, a few at a time, and returns their results in order.
pub async fn run_concurrently<F: Future>(work: Vec<F>) -> Vec<F::Output> {
    stream::iter(work).buffered(CONCURRENT_DECISIONS).collect().await
}

/// The items that occur more than once.
pub fn find_duplicates<T: Ord + Clone>(items: impl Iterator<Item = T>) -> BTreeSet<T> {
    let mut seen = BTreeSet::new();
    items.filter(|item| !seen.insert(item.clone())).collect()
}

/// Keeps the first item with each key, so that a small request cannot ask for the same large response many times.
pub fn deduplicate<T, K: Ord>(mut items: Vec<T>, key: impl Fn(&T) -> K) -> Vec<T> {
    let mut seen = BTreeSet::new();
    items.retain(|item| seen.insert(key(item)));
    items
}

/// The partitions that a request names, sorted and without duplicates.
pub fn distinct_partitions<'a>(topics: impl Iterator<Item = (&'a TopicName, &'a Vec<i32>)>) -> Vec<TopicPartition> {
    let partitions = topics
        .flat_map(|(name, indexes)| indexes.iter().map(|&index| TopicPartition { topic: name.to_string(), index }));
    BTreeSet::from_iter(partitions).into_iter().collect()
}

pub fn find_partition_by_name(image: &MetadataImage, name: &str, index: i32) -> Result<PartitionId, ApiError> {
    let unknown = |problem| ApiError::new(ErrorCode::UnknownTopicOrPartition, problem);
    let topic = image.topic_named(name).ok_or_else(|| unknown(format!("No such topic as {name}")))?;
    find_partition(topic, index).map_err(|_| unknown(format!("No such partition as {name}-{index}")))
}

/// The partitions that a request names, leaving out those that do not exist.
pub fn existing_partitions<'a>(
    image: &MetadataImage,
    topics: impl Iterator<Item = (&'a TopicName, &'a Vec<i32>)>,
) -> BTreeSet<PartitionId> {
    topics
        .flat_map(|(name, indexes)| indexes.iter().filter_map(|&index| find_partition_by_name(image, name, index).ok()))
        .collect()
}

/// The values for a response's error code and error message fields.
pub fn code_and_message(outcome: Result<(), ApiError>) -> (i16, Option<StrBytes>) {
    outcome.map_or_else(|error| (error.wire_code(), error.wire_message()), |()| (0, None))
}

/// Has the controller apply changes to ACLs, quotas or users. Each edit is logged first, with who asked for it, because
/// it may take effect even if no response comes back.
pub async fn alter_access(context: &RequestContext<'_>, edits: &[AccessEdit]) -> Result<(), ApiError> {
    let deadline = admin_deadline(0);
    for chunk in edits.chunks(MAX_EDITS_PER_DECISION) {
        let Caller { principal, address } = &context.client.caller;
        for edit in chunk {
            match edit {
                AccessEdit::Put(entry) => tracing::info!("{principal} at {address} sets {entry}"),
                AccessEdit::Remove(key) => tracing::info!("{principal} at {address} removes {key}"),
            }
        }
        if let Err(error) = context.broker.forward_to_controller(AlterAccess(chunk.to_vec()), deadline).await {
            tracing::warn!("the changes by {principal} are not confirmed: {error}");
            return Err(error);
        }
    }
    Ok(())
}

/// The resource whose ACLs control access to the settings of a config resource, given by its type and name.
pub fn acl_resource_for_config((kind, name): (i8, &str)) -> Resource<'_> {
    match kind {
        TOPIC_RESOURCE => Resource::Topic(name),
        GROUP_RESOURCE => Resource::Group(name),
        _ => Resource::Cluster,
    }
}

pub fn invalid_request(problem: impl Into<String>) -> ApiError {
    ApiError::new(ErrorCode::InvalidRequest, problem)
}

pub fn broker_ids(ids: &[NodeId]) -> Vec<BrokerId> {
    ids.iter().map(|id| BrokerId(id.0)).collect()
}

pub fn node_ids(ids: &[BrokerId]) -> Vec<NodeId> {
    ids.iter().map(|id| NodeId(id.0)).collect()
}

pub fn member_identity(member_id: &StrBytes, instance_id: &Option<StrBytes>) -> MemberIdentity {
    MemberIdentity { member_id: member_id.to_string(), instance_id: instance_id.as_ref().map(StrBytes::to_string) }
}

/// A broker together with the address that it advertises on one listener.
#[derive(Clone, Copy)]
pub struct BrokerEndpoint<'a> {
    pub broker: &'a BrokerRegistration,
    pub address: &'a Address,
}

impl<'a> BrokerEndpoint<'a> {
    /// Returns `None` if the broker has no such listener.
    pub fn on_listener(broker: &'a BrokerRegistration, listener: &str) -> Option<Self> {
        Some(Self { broker, address: broker.endpoints.get(listener)? })
    }

    pub fn of_active_broker(image: &'a MetadataImage, id: NodeId, listener: &str) -> Option<Self> {
        Self::on_listener(image.active_broker(id)?, listener)
    }

    pub fn of_leader(image: &'a MetadataImage, partition: &Partition, listener: &str) -> Result<Self, ErrorCode> {
        let leader = partition.leader.and_then(|id| image.active_broker(id)).ok_or(ErrorCode::LeaderNotAvailable)?;
        Self::on_listener(leader, listener).ok_or(ErrorCode::ListenerNotFound)
    }

    pub fn id(&self) -> BrokerId {
        BrokerId(self.broker.id.0)
    }

    pub fn host(&self) -> StrBytes {
        self.address.host.clone().into()
    }

    pub fn port(&self) -> i32 {
        self.address.port.into()
    }

    pub fn rack(&self) -> Option<StrBytes> {
        self.broker.rack.clone().map(Into::into)
    }
}

/// The replicas of `partition` that are not live, or whose broker lacks the client's listener.
pub fn offline_replicas(image: &MetadataImage, partition: &Partition, listener: &str) -> Vec<BrokerId> {
    let is_offline = |&&id: &&NodeId| {
        image.live_replica(partition, id).and_then(|broker| BrokerEndpoint::on_listener(broker, listener)).is_none()
    };
    let offline = partition.replicas.iter().filter(is_offline);
    offline.map(|id| BrokerId(id.0)).collect()
}

/// The current leader to name to a client that got `error`, if that error means it asked the wrong broker or epoch. The
/// hint spares the client a backoff and a Metadata request (KIP-951).
pub fn leader_hint<'a>(
    image: &'a MetadataImage,
    id: PartitionId,
    error: ErrorCode,
    listener: &str,
) -> Option<(BrokerEndpoint<'a>, LeaderEpoch)> {
    let partition = image
        .partition(id)
        .filter(|_| matches!(error, ErrorCode::NotLeaderOrFollower | ErrorCode::FencedLeaderEpoch))?;
    Some((BrokerEndpoint::of_leader(image, partition, listener).ok()?, partition.leader_epoch))
}
