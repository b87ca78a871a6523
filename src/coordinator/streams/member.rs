//! One member of a streams group, which is one stream thread of one of the application's processes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use floodmark_config::StandbySettings;

use super::tasks::{TaskCopy, TaskId, TaskOffsets, TaskRole};
use crate::messages::BYTES_PER_MEMBER_SLOT;
use crate::reconciler::{Member, MemberMetadata};
use crate::{MemberAtFault, StreamsHeartbeat};

pub type StreamsMember = Member<StreamsMemberMetadata>;

/// What a member has said about itself in its heartbeats.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StreamsMemberMetadata {
    pub instance_id: Option<String>,
    pub rack: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub rebalance_timeout: Duration,
    pub topology_epoch: i32,
    /// Members with the same process id share their state directory, and fail together.
    pub process_id: Arc<str>,
    pub endpoint: Option<Endpoint>,
    pub tags: BTreeMap<String, String>,
    /// How much of each task's state the member has. It is not stored.
    pub task_offsets: Arc<TaskOffsets>,
    /// How much state there is of each task, as far as the member knows. It is not stored.
    pub task_end_offsets: Arc<TaskOffsets>,
}

/// Where a process answers interactive queries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
}

/// Something that only one member of a streams group may hold at a time.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TaskClaim {
    ActiveCopy(TaskId),
    /// A task's directory in one process, which a copy in any role locks.
    StateDirectory(TaskId, Arc<str>),
}

/// What a streams group's target assignment depends on, apart from its members.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StreamsAssignmentInputs {
    /// The fingerprint of the topology's topics.
    pub topics_fingerprint: i64,
    /// The topology's epoch, if all its topics exist with the right partition counts.
    pub ready_topology_epoch: Option<i32>,
    pub standbys: StandbySettings,
}

impl MemberMetadata for StreamsMemberMetadata {
    type Unit = TaskCopy;
    type Claim = TaskClaim;
    type AssignmentInputs = StreamsAssignmentInputs;
    const MAX_SIZE_SETTING: &'static str = "group.streams.max.size";

    fn claims(&self, TaskCopy { role, task }: &TaskCopy) -> impl Iterator<Item = TaskClaim> {
        let active = (*role == TaskRole::Active).then(|| TaskClaim::ActiveCopy(task.clone()));
        active.into_iter().chain([TaskClaim::StateDirectory(task.clone(), self.process_id.clone())])
    }

    fn instance_id(&self) -> Option<&str> {
        self.instance_id.as_deref()
    }

    fn rebalance_timeout(&self) -> Duration {
        self.rebalance_timeout
    }

    fn member_slots(&self) -> usize {
        1 + task_offset_slots(&self.task_offsets) + task_offset_slots(&self.task_end_offsets)
    }

    fn at_fault(&self, member_id: &str) -> MemberAtFault {
        MemberAtFault::new(member_id, &self.client_id, &self.client_host)
    }
}

impl StreamsMemberMetadata {
    /// Applies a heartbeat. The fields that it omits keep their values.
    pub(super) fn updated_by(self, request: &StreamsHeartbeat) -> Self {
        Self {
            instance_id: request.identity.instance_id.clone().or(self.instance_id),
            rack: request.rack.clone().or(self.rack),
            client_id: request.client_id.clone(),
            client_host: request.client_host.clone(),
            rebalance_timeout: request.rebalance_timeout.unwrap_or(self.rebalance_timeout),
            topology_epoch: request.topology.as_ref().map_or(self.topology_epoch, |topology| topology.epoch),
            process_id: request.process_id.clone().unwrap_or(self.process_id),
            endpoint: request.endpoint.clone().or(self.endpoint),
            tags: request.tags.clone().unwrap_or(self.tags),
            task_offsets: request.task_offsets.clone().unwrap_or(self.task_offsets),
            task_end_offsets: request.task_end_offsets.clone().unwrap_or(self.task_end_offsets),
        }
    }

    /// Whether changing to `new` begins a rebalance. A static member may come back from another address without one.
    pub(super) fn needs_rebalance_for(&self, new: &Self) -> bool {
        let has_moved = self.process_id != new.process_id || self.rack != new.rack || self.tags != new.tags;
        let has_new_address =
            self.endpoint != new.endpoint || self.client_id != new.client_id || self.client_host != new.client_host;
        has_moved || self.topology_epoch != new.topology_epoch || (has_new_address && new.instance_id.is_none())
    }
}

/// The member slots that a report of task offsets takes. The rest of a member's metadata is small enough for one slot.
pub(super) fn task_offset_slots(offsets: &TaskOffsets) -> usize {
    let bytes: usize = offsets.keys().map(|task| 2 * size_of::<(TaskId, i64)>() + task.subtopology.len()).sum();
    bytes / BYTES_PER_MEMBER_SLOT
}
