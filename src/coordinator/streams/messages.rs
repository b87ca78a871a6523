//! StreamsGroupHeartbeat's request and result, independent of Kafka's wire versions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use floodmark_config::MAX_CLIENT_TAGS;
use floodmark_wire::{ApiError, ErrorCode};

use super::member::{Endpoint, task_offset_slots};
use super::tasks::{TaskOffsets, TaskSet};
use super::topology::{InternalTopic, Topology};
use crate::MemberIdentity;
use crate::messages::BYTES_PER_MEMBER_SLOT;

/// The most bytes in a process id, an endpoint's host, or a tag's key or value.
const MAX_TEXT_BYTES: usize = 255;

/// A StreamsGroupHeartbeat request. A field that is `None` has not changed since the member's last heartbeat.
#[derive(Clone, Debug, Default)]
pub struct StreamsHeartbeat {
    pub identity: MemberIdentity,
    /// The member's epoch, or one of `JOIN_EPOCH`, `LEAVE_EPOCH` and `STATIC_LEAVE_EPOCH`.
    pub member_epoch: i32,
    /// The epoch of the last list of endpoints that the member has received.
    pub endpoint_epoch: i32,
    pub client_id: String,
    pub client_host: String,
    pub rack: Option<String>,
    pub rebalance_timeout: Option<Duration>,
    /// Only a joining member sends its topology, which must have passed [`Topology::check`].
    pub topology: Option<Arc<Topology>>,
    pub owned_tasks: Option<TaskSet>,
    pub process_id: Option<Arc<str>>,
    pub endpoint: Option<Endpoint>,
    pub tags: Option<BTreeMap<String, String>>,
    pub task_offsets: Option<Arc<TaskOffsets>>,
    pub task_end_offsets: Option<Arc<TaskOffsets>>,
    /// Whether the member asks all the application's processes to shut down.
    pub requests_shutdown: bool,
}

/// A successful StreamsGroupHeartbeat response.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StreamsHeartbeatResult {
    pub member_epoch: i32,
    pub heartbeat_interval: Duration,
    pub task_offset_interval: Duration,
    /// `None` for a member that leaves.
    pub acceptable_recovery_lag: Option<i64>,
    pub statuses: Vec<StreamsStatus>,
    /// `None` if the member already knows its assignment.
    pub assignment: Option<TaskSet>,
    pub endpoint_epoch: i32,
    /// One entry for each member that has an endpoint. `None` if the member already knows them.
    pub endpoints: Option<Vec<EndpointPartitions>>,
    /// The internal topics that the broker should create, if the member is allowed to.
    pub missing_topics: Vec<InternalTopic>,
}

/// Something about its group that a member should know.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StreamsStatus {
    pub code: StreamsStatusCode,
    pub detail: String,
}

/// The numbers are Kafka's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamsStatusCode {
    StaleTopology = 0,
    MissingSourceTopics = 1,
    IncorrectlyPartitionedTopics = 2,
    MissingInternalTopics = 3,
    ShutdownApplication = 4,
    AssignmentDelayed = 5,
    MissingClientTags = 6,
}

/// The partitions for which one member can answer interactive queries, by topic name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EndpointPartitions {
    pub endpoint: Endpoint,
    pub active: BTreeMap<Arc<str>, Vec<i32>>,
    pub standby: BTreeMap<Arc<str>, Vec<i32>>,
}

impl StreamsHeartbeat {
    /// Checks the sizes of what the group would keep of the member.
    pub(crate) fn check_limits(&self) -> Result<(), ApiError> {
        let tags = self.tags.iter().flatten().flat_map(|(key, value)| [&**key, &**value]);
        let host = self.endpoint.as_ref().map(|endpoint| &*endpoint.host);
        let mut texts = tags.chain(host).chain(self.process_id.as_deref());
        let problem = if self.tags.as_ref().is_some_and(|tags| tags.len() > MAX_CLIENT_TAGS) {
            format!("A member may have {MAX_CLIENT_TAGS} client tags at most.")
        } else if texts.any(|text| text.len() > MAX_TEXT_BYTES) {
            format!("A process id, a host, and a tag's key and value may each have {MAX_TEXT_BYTES} bytes at most.")
        } else {
            return Ok(());
        };
        Err(ApiError::new(ErrorCode::InvalidRequest, problem))
    }

    /// The slots out of `max.members.per.partition` that the member and its topology need.
    pub(crate) fn member_slots(&self) -> usize {
        let offsets = self.task_offsets.iter().chain(&self.task_end_offsets).map(|it| task_offset_slots(it));
        let topology_bytes = self.topology.as_ref().map_or(0, |topology| topology.size_bytes());
        1 + offsets.sum::<usize>() + topology_bytes / BYTES_PER_MEMBER_SLOT
    }
}
