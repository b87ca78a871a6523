//! The members of a streams group (KIP-1071), where the coordinator assigns a Kafka Streams application's tasks.
//!
//! The first member brings the application's [`Topology`]. From that and the cluster's topics, [`sizing`] works out the
//! internal topics and the tasks. Once all the topics exist, the [`assignor`] decides what each member should have, and
//! the [`Reconciler`] takes it there.

mod assignor;
pub mod description;
mod heartbeat;
mod member;
pub mod messages;
mod records;
mod sizing;
mod source_topics;
mod tasks;
mod topology;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use floodmark_config::{GroupConfig, Overrides, StreamsGroupSettings};
use floodmark_metadata::{MetadataImage, OverridesOwner};
use floodmark_wire::{ErrorCode, LeaderEpoch};
use tokio::time::Instant;

use member::StreamsMember;
pub use member::{Endpoint, StreamsMemberMetadata};
use sizing::TopologySizes;
pub use source_topics::SourceTopics;
pub use tasks::{
    TaskCopy, TaskId, TaskOffsets, TaskRole, TaskSet, collect_task_offsets, collect_tasks, partitions_by_subtopology,
};
pub use topology::{CopartitionGroup, InternalTopic, Subtopology, Topology, invalid_topology, summarize};

use crate::messages::BYTES_PER_MEMBER_SLOT;
use crate::reconciler::{FIRST_EPOCH, Reconciler};
use crate::runtime::StepContext;
use crate::{
    GroupKind, GroupListing, OffsetRequester, Rebalance, RebalanceReason, StreamsGroupDescription,
    StreamsMemberDescription, TopicPartition,
};

const PROTOCOL_TYPE: &str = "streams";
/// How far apart the endpoint epochs of successive coordinators start.
const ENDPOINT_EPOCHS_PER_COORDINATOR: i32 = 1 << 16;

/// A group's membership under the streams protocol. Its methods change it only in memory, and the caller ends each
/// operation with [`Reconciler::write_or_roll_back`].
pub(crate) struct StreamsGroup {
    config: Arc<GroupConfig>,
    pub reconciler: Reconciler<StreamsMemberMetadata>,
    /// It is set by the first heartbeat, and never changes.
    topology: Option<GroupTopology>,
    /// Computed when first needed, and again when the cluster's topics have changed.
    sizes: Option<Arc<TopologySizes>>,
    assignment_delay: Option<AssignmentDelay>,
    /// Changes whenever the partitions of any endpoint do.
    endpoint_epoch: i32,
    /// The member that has asked the application to shut down. All members are told, until none is left.
    shutdown_requester: Option<String>,
}

/// A topology, with what is derived from it alone.
struct GroupTopology {
    definition: Arc<Topology>,
    /// The subtopology that reads each topic.
    readers: BTreeMap<String, Arc<str>>,
    /// The slots that the topology takes out of `max.members.per.partition`.
    slots: usize,
}

/// A time before which the assignor does not run.
#[derive(Clone, Copy)]
struct AssignmentDelay {
    until: Instant,
    /// The name of the setting that asks for the delay.
    setting: &'static str,
}

impl GroupTopology {
    fn new(definition: Arc<Topology>) -> Self {
        let mut readers = BTreeMap::new();
        for (id, subtopology) in &definition.subtopologies {
            readers.extend(subtopology.read_topics().map(|name| (name.to_owned(), id.clone())));
        }
        Self { readers, slots: definition.size_bytes() / BYTES_PER_MEMBER_SLOT, definition }
    }
}

impl StreamsGroup {
    pub fn new(id: Arc<str>, config: Arc<GroupConfig>) -> Self {
        Self {
            config,
            reconciler: Reconciler::new(id, FIRST_EPOCH),
            topology: None,
            sizes: None,
            assignment_delay: None,
            endpoint_epoch: 0,
            shutdown_requester: None,
        }
    }

    /// Whether the log has no record of this group.
    pub fn is_vacant(&self) -> bool {
        self.reconciler.is_vacant() && self.topology.is_none()
    }

    pub fn topology_slots(&self) -> usize {
        self.topology.as_ref().map_or(0, |topology| topology.slots)
    }

    pub fn renew_sessions(&mut self, now: Instant, image: &MetadataImage) {
        self.reconciler.renew_sessions(now, self.settings(image).timers.session_timeout);
    }

    /// The endpoint epoch is not stored. A new coordinator starts it far from any earlier coordinator's, or a member
    /// with an old list of endpoints might seem to have the latest.
    pub fn restart_endpoint_epoch(&mut self, coordinator_epoch: LeaderEpoch) {
        let start = coordinator_epoch.0.wrapping_add(1).wrapping_mul(ENDPOINT_EPOCHS_PER_COORDINATOR);
        self.endpoint_epoch = start & i32::MAX;
    }

    /// Removes the members whose session or rebalance deadline has passed.
    pub fn expire(&mut self, step: &StepContext<'_>) {
        let endpoint_count = self.endpoint_count();
        let rebalance = self.reconciler.remove_expired_members(step);
        self.rebalance_after_departures(rebalance, endpoint_count);
    }

    /// Has every member revoke all its tasks before it gets its target.
    pub fn force_rebalance(&mut self, step: &StepContext<'_>) {
        self.reconciler.require_full_revocation();
        let inputs = self.reconciler.epochs().inputs.clone();
        self.reconciler.bump_group_epoch(Rebalance::new(RebalanceReason::Forced, step.wall_clock_ms), inputs);
    }

    /// The topics that the application reads, while it is running.
    pub fn subscribed_topics(&self) -> BTreeSet<String> {
        let topology = self.topology.iter().filter(|_| !self.reconciler.is_empty());
        topology.flat_map(|topology| topology.readers.keys().cloned()).collect()
    }

    /// Checks that `requester` may commit offsets for `partitions`.
    pub fn validate_offset_commit<'a>(
        &self,
        requester: &OffsetRequester,
        mut partitions: impl Iterator<Item = &'a TopicPartition>,
    ) -> Result<(), ErrorCode> {
        let active_copy = |partition: &TopicPartition| {
            let subtopology = self.topology.as_ref()?.readers.get(&partition.topic)?.clone();
            Some(TaskCopy { role: TaskRole::Active, task: TaskId { subtopology, partition: partition.index } })
        };
        self.reconciler.validate_offset_commit(requester, |member| {
            partitions.all(|it| active_copy(it).is_some_and(|copy| member.has_held_since(&copy, requester.epoch)))
        })
    }

    pub fn listing(&self) -> GroupListing {
        let is_ready = self.reconciler.epochs().inputs.ready_topology_epoch.is_some();
        GroupListing {
            id: self.reconciler.group_id().to_string(),
            kind: GroupKind::Streams,
            protocol_type: PROTOCOL_TYPE.to_owned(),
            state: if is_ready || self.reconciler.is_empty() { self.reconciler.state() } else { "NotReady" },
        }
    }

    pub fn describe(&mut self, image: &MetadataImage) -> StreamsGroupDescription {
        let sizes = self.sizes(image);
        let describe_member = |(id, member): (&String, &StreamsMember)| StreamsMemberDescription {
            member_id: id.clone(),
            epoch: member.current.epoch,
            metadata: member.metadata.clone(),
            assigned: member.current.assigned.clone(),
            target: member.target.clone(),
        };
        StreamsGroupDescription {
            listing: self.listing(),
            epoch: self.reconciler.epochs().group,
            assignment_epoch: self.reconciler.epochs().assignment,
            topology: self.topology(),
            internal_counts: sizes.internal_counts.clone(),
            topics_problem: sizes.problem.as_ref().map(|problem| problem.detail.clone()),
            members: self.reconciler.members().iter().map(describe_member).collect(),
        }
    }

    fn topology(&self) -> Arc<Topology> {
        self.topology.as_ref().map(|topology| topology.definition.clone()).unwrap_or_default()
    }

    fn set_topology(&mut self, topology: Option<Arc<Topology>>) {
        self.topology = topology.map(GroupTopology::new);
        self.sizes = None;
    }

    fn sizes(&mut self, image: &MetadataImage) -> Arc<TopologySizes> {
        let current = self.sizes.take().filter(|sizes| sizes.all_topics_fingerprint == image.topics_fingerprint);
        let sizes = current.unwrap_or_else(|| TopologySizes::new(&self.topology(), image).into());
        self.sizes.insert(sizes).clone()
    }

    fn settings(&self, image: &MetadataImage) -> StreamsGroupSettings {
        self.config.streams.settings(self.overrides(image))
    }

    fn assignment_interval(&self, step: &StepContext<'_>) -> Duration {
        let broker = step.image.overrides(&OverridesOwner::Broker(step.broker_id));
        self.config.streams.assignment_interval(self.overrides(step.image), broker, &step.image.settings.overrides)
    }

    fn overrides<'a>(&self, image: &'a MetadataImage) -> &'a Overrides {
        image.overrides(&OverridesOwner::Group(self.reconciler.group_id().clone()))
    }

    fn endpoint_count(&self) -> usize {
        self.reconciler.members().values().filter(|member| member.metadata.endpoint.is_some()).count()
    }

    fn bump_endpoint_epoch(&mut self) {
        self.endpoint_epoch = self.endpoint_epoch.checked_add(1).unwrap_or(0);
    }

    /// `rebalance` is `None` if no member has gone. `endpoint_count` is the count from before they went.
    fn rebalance_after_departures(&mut self, rebalance: Option<Rebalance>, endpoint_count: usize) {
        let Some(rebalance) = rebalance else { return };
        self.reconciler.bump_group_epoch(rebalance, self.reconciler.epochs().inputs.clone());
        if self.endpoint_count() != endpoint_count {
            self.bump_endpoint_epoch();
        }
    }
}
