//! The messages on the replication channel. A follower has a few connections to each of its leaders, one for each
//! [`FetcherId`].
//!
//! The follower opens with [`OpenFetchSession`], and then sends [`ReplicaFetchRequest`]s. Unlike in Kafka, requests and
//! responses are not paired. A [`PartitionRequest::Fetch`] starts a stream: the leader sends whatever follows that
//! position, as soon as it has it, and the follower only reports what it has written and flushed. So a record never
//! waits for a round trip to end, and an idle partition costs neither side anything.
//!
//! A stream ends when the logs turn out to diverge, or when the follower replaces or withdraws it. A fetch in a leader
//! epoch that the leader does not know yet gets no error and no back-off, and simply waits until the leader's metadata
//! catches up.

use std::time::Duration;

use floodmark_controller::FailureTimeouts;
use floodmark_metadata::decide::BrokerIdAndEpoch;
use floodmark_storage::{CleanedOffsets, LogStartSnapshot};
use floodmark_wire::{EpochEnd, LeaderEpoch, Offset, PartitionId};
use serde::{Deserialize, Serialize};

/// Each side sends a message at least this often, even an empty one, so that silence shows a fault.
pub fn keepalive_interval(timeouts: FailureTimeouts) -> Duration {
    timeouts.session_timeout / 4
}

/// A connection on which nothing arrives for this long is closed.
pub fn idle_timeout(timeouts: FailureTimeouts) -> Duration {
    2 * timeouts.extended_session_timeout
}

/// Which of a follower's connections to one leader. `fetchers.rs` says why there are several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FetcherId {
    InSync(u8),
    CatchUp,
}

/// Numbers the streams of one connection. Responses of a replaced stream may still be on their way, and this is how the
/// follower recognizes them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamId(pub u64);

/// The follower's first message.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct OpenFetchSession {
    pub follower: BrokerIdAndEpoch,
    pub fetcher: FetcherId,
    /// The most records of one partition in one response.
    pub max_partition_bytes: usize,
    pub max_response_bytes: usize,
    /// How far the leader may send ahead of the follower's last report, in each partition.
    pub window_bytes: usize,
}

/// Every message from the follower after [`OpenFetchSession`]. It names only the partitions that have changed.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReplicaFetchRequest {
    /// A counter. The leader echoes a new value at once, which shows that it is alive.
    pub ping: u64,
    /// The bytes per second that this leader may send for the follower's throttled replicas.
    pub throttled_rate: Option<u64>,
    pub partitions: Vec<(PartitionId, PartitionRequest)>,
}

/// What a follower says about one partition.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum PartitionRequest {
    /// Starts a stream of the records after this position, in place of any earlier stream.
    Fetch(StreamId, FetchPosition),
    /// Reports what the follower has written and flushed. The stream goes on.
    Progress(FetchPosition),
    /// Ends the stream.
    Withdraw,
    /// Ends the stream, and asks the leader not to wait for this follower, whose disk takes no writes.
    CannotWrite(LeaderEpoch),
}

/// The state of a follower's log, as it reports that to the leader.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct FetchPosition {
    /// The partition's leader epoch in the follower's metadata.
    pub leader_epoch: LeaderEpoch,
    /// The follower's log end offset, and the leader epoch of its last batch.
    pub end: EpochEnd,
    pub flushed_end: Offset,
    pub high_watermark: Offset,
    /// The log start offset and the compaction progress that the follower has stored on disk.
    pub cleaned: CleanedOffsets,
    /// The follower's own retention would delete the records before this offset.
    pub expired_end: Offset,
    /// The last directives that the follower has received in this epoch.
    pub directives: LeaderDirectives,
    /// The last response held a corrupt batch, so the leader should read its own copy into memory and verify it.
    pub received_corrupt_batch: bool,
    /// The follower asks for [`LogMismatch::LastBatchChecksum`]. Its position does not count until it has compared its
    /// last batch with the leader's.
    pub must_compare_last_batch: bool,
}

/// What a leader asks of its followers besides copying records. Each field only grows within a leader epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaderDirectives {
    /// Every replica must flush the records before this offset. Until it has, only its flushed records count towards
    /// the high watermark.
    pub flush_end: Offset,
    /// The number of the last leadership check. A follower that echoes it was still in this epoch after the check
    /// began.
    pub leadership_check: u64,
    /// The records before this offset are deleted. A follower stores the new log start offset at once.
    pub log_start: Offset,
    /// Every replica has compacted up to this offset, so none can still need a tombstone from before it.
    pub compacted_by_all: Offset,
}

/// The leader's response for one partition. A response frame holds the echoed ping and a list of these, followed by the
/// records of each in the same order.
#[derive(Debug, Serialize, Deserialize)]
pub struct PartitionResponse {
    pub partition: PartitionId,
    pub stream: StreamId,
    pub result: PartitionFetchResult,
}

/// The outcome of comparing a follower's position with the leader's log.
#[derive(Debug, Serialize, Deserialize)]
pub enum PartitionFetchResult {
    /// The follower's log is a prefix of the leader's, and these records continue the stream. If `record_bytes` is 0,
    /// this only delivers `update`.
    Matches {
        update: LeaderUpdate,
        record_bytes: usize,
        /// Whether the records are bulk work, after which the follower may pause for its own producers.
        is_paced: bool,
    },
    /// The log that ends at `reported_end` cannot be continued. This ends the stream.
    Mismatch { reported_end: EpochEnd, mismatch: LogMismatch },
}

/// The leader's state that comes with every matching response.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct LeaderUpdate {
    pub high_watermark: Offset,
    pub directives: LeaderDirectives,
    /// The leader has removed tombstones from before this offset.
    pub removed_tombstones_end: Offset,
}

/// Why a follower cannot simply append what comes next in the leader's log.
#[derive(Debug, Serialize, Deserialize)]
pub enum LogMismatch {
    /// The logs diverge. This is the leader's largest epoch not above the follower's last, and its end offset
    /// (KIP-595).
    Diverges(EpochEnd),
    /// The leader cannot continue the follower's log, so the follower empties it and starts where the leader's begins.
    StartsAt(LogStartSnapshot),
    /// The follower's last epoch is older than any that the leader still knows. The follower can trust only what it
    /// knows to be committed, and truncates to its high watermark.
    EpochTooOld,
    /// The epochs match, and the follower has asked to compare batches. This is the checksum of the leader's batch at
    /// the follower's last offset, or `None` if that batch is deleted.
    LastBatchChecksum(Option<u32>),
}
