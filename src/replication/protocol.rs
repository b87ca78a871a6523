//! The replication lane: one connection from each follower to each of its leaders.
//!
//! A follower states its position in a partition. That is a fetch with no time limit: the leader answers it once, when
//! it has records or finds that the logs diverge, and the follower then states its new position. A partition with no
//! news costs neither side anything. A position in an epoch that the leader does not know yet gets no error and
//! no back-off, and simply waits until it does.

use std::time::Duration;

use floodmark_config::FailureTimeouts;
use floodmark_metadata::decide::BrokerIdAndEpoch;
use floodmark_storage::{CleanedOffsets, LogStartSnapshot};
use floodmark_wire::{EpochEnd, LeaderEpoch, Offset, PartitionId};
use serde::{Deserialize, Serialize};

/// Each side sends a message this often, even an empty one, so that silence means trouble.
pub fn keepalive_interval(timers: FailureTimeouts) -> Duration {
    timers.session_timeout / 4
}

/// A connection that brings nothing for this long is given up.
pub fn idle_timeout(timers: FailureTimeouts) -> Duration {
    2 * timers.extended_session_timeout
}

/// The follower's first message.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct OpenFetchSession {
    pub follower: BrokerIdAndEpoch,
    pub max_partition_bytes: usize,
    pub max_response_bytes: usize,
}

/// Each of the follower's later messages.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReplicaFetchRequest {
    /// The leader repeats a new one at once, which shows that it is alive.
    pub ping: u64,
    /// The bytes a second that this leader may send for the follower's throttled replicas.
    pub throttled_rate: Option<u64>,
    pub partitions: Vec<(PartitionId, PartitionRequest)>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum PartitionRequest {
    Fetch(FetchPosition),
    /// It has met a demand. The position that it last asked to have answered still stands.
    Progress(FetchPosition),
    Withdraw,
    /// Withdraws, and asks not to be waited for.
    CannotWrite(LeaderEpoch),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FetchPosition {
    pub leader_epoch: LeaderEpoch,
    pub end: EpochEnd,
    pub flushed_end: Offset,
    pub high_watermark: Offset,
    pub cleaned: CleanedOffsets,
    /// The follower's own retention would delete the records before this offset.
    pub expired_end: Offset,
    /// The last that it has heard in this epoch.
    pub directives: LeaderDirectives,
    /// The last answer was corrupt, so the leader should check its own copy.
    pub received_corrupt_batch: bool,
    /// The follower asks for [`Mismatch::LastBatchChecksum`], and is not to be counted until it has compared its last batch.
    pub must_compare_last_batch: bool,
}

/// What a leader wants of its followers besides copying. Each only grows within an epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaderDirectives {
    pub flush_through: Offset,
    /// A follower that repeats this number was still in the leader's epoch after it was called.
    pub leadership_check: u64,
    /// The records before this are deleted, which a follower is to store at once.
    pub log_start: Offset,
    /// Every replica has compacted this far, so none can need a tombstone from before it.
    pub compacted_by_all: Offset,
}

/// A reply is the last ping and a list of these, followed in the same frame by the records of each.
#[derive(Debug, Serialize, Deserialize)]
pub struct PartitionResponse {
    pub partition: PartitionId,
    /// Those of the position that this answers. It is void if the follower has moved since.
    pub fetched_at: (LeaderEpoch, EpochEnd),
    pub result: PartitionFetchResult,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum PartitionFetchResult {
    /// With no records this only brings the notice, and the position stands.
    Matches {
        update: LeaderUpdate,
        record_bytes: usize,
    },
    Mismatch(LogMismatch),
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct LeaderUpdate {
    pub high_watermark: Offset,
    pub directives: LeaderDirectives,
    /// The leader has removed tombstones from before this offset.
    pub removed_tombstones_end: Offset,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum LogMismatch {
    /// The leader's largest epoch not above the follower's last, and where it ends (KIP-595).
    Diverges(EpochEnd),
    /// Nothing that the follower holds can be continued from, so it begins again where the leader's log does.
    StartsAt(LogStartSnapshot),
    /// The follower's last epoch predates the leader's history, so it can trust only what it knows to be committed.
    EpochTooOld,
    /// The epochs match. This is the checksum of the leader's batch at the follower's last offset, unless that is deleted.
    LastBatchChecksum(Option<u32>),
}
