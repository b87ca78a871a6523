//! What goes into a replica's state machine with each event, and what comes out.

use std::collections::VecDeque;
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_host::{DiskError, PlantedBugs};
use floodmark_wire::{ErrorCode, LeaderEpoch, NodeId, Offset, PartitionId};
use tokio::time::Instant;

use crate::disk_scheduler::Chore;

/// The facts from outside the replica that hold during one event, and the effects that the event has had so far.
pub struct EventContext {
    /// This broker.
    pub broker: NodeId,
    pub now: Instant,
    /// The wall clock, in milliseconds since the Unix epoch.
    pub now_ms: i64,
    /// Whether a write on this broker has failed, and no probe has found free space since.
    pub is_disk_full: bool,
    pub planted_bugs: PlantedBugs,
    pub effects: VecDeque<Effect>,
}

impl EventContext {
    pub fn emit(&mut self, effect: Effect) {
        self.effects.push_back(effect);
    }

    pub fn has_bug(&self, bug: Bug) -> bool {
        self.planted_bugs.has(bug)
    }
}

/// Something that must happen outside the state machine. Effects are carried out in order, before the next event.
#[derive(Debug)]
pub enum Effect {
    /// Put the replica into the background flusher's next round.
    MarkDirty,
    /// Commit the directory's write-ahead log, which has new records of this log.
    CommitWal,
    /// Queue a job of this log.
    Queue(Chore),
    /// Flush the records after this delay, unless such a flush is already scheduled.
    FlushAfter(Duration),
    /// Store how far the log is both committed and flushed.
    StoreCommitPoint,
    /// Have the next checkpoint record what is flushed now.
    UpdateCheckpoint,
    /// An append has failed. What follows from that depends on the broker's other directories.
    WriteFailed(DiskError),
    /// Retire the replica and take its directory offline, because nothing there can be trusted any more.
    FailDirectory(DiskError),

    /// Ask the controller to let this replica repair its damage.
    RequestRepair,
    /// Have the next periodic review look at this leader.
    RequestReview,
    /// Send the leader's outstanding ISR proposal to the controller.
    SendProposal,

    /// The followers' fetch sessions have new records or directives to send.
    WakeFollowers,
    /// Every parked fetch of a consumer must read again, because the log start offset has moved.
    WakeConsumers,
    /// Send this follower's position to the leader. Its stream goes on.
    ReportProgress,
    /// Start a new stream from this follower's position.
    RestartFetch,

    /// Store the commit point, and tell the consumers and the followers.
    HighWatermarkRose {
        end: Offset,
        leader_epoch: LeaderEpoch,
        is_leader: bool,
    },
    /// Complete the requests that wait for this milestone, or an earlier one of its kind.
    Reached(Milestone),
    /// Fail the writes that wait to be committed.
    FailCommitWaiters(ErrorCode),
    FailLeadershipChecks(ErrorCode),
    /// Fail or wake whatever waits on the role that has just ended.
    RoleChanged,

    /// Count a truncation in the metrics, and add it to the timeline.
    Truncated {
        from: Offset,
        to: Offset,
    },
    /// Tell the simulator.
    Report(ReplicaEvent),
}

/// A point that a leader can reach within its epoch, and that a request can wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Milestone {
    /// The high watermark is at this offset.
    Committed(Offset),
    /// The leader's own log is flushed up to this offset.
    Flushed(Offset),
    /// Every electable replica has stored this log start offset.
    LogStartStored(Offset),
    /// The followers have confirmed the leadership check with this number.
    LeadershipConfirmed(u64),
}

/// The events that replicas report to the simulator, which checks its invariants against them.
#[derive(Clone, Copy, Debug)]
pub enum ReplicaEvent {
    /// A replica's high watermark has risen to `end`.
    Committed {
        node: NodeId,
        partition: PartitionId,
        leader_epoch: LeaderEpoch,
        is_leader: bool,
        end: Offset,
    },
    Truncated,
    Deduplicated,
    Repaired,
    Compacted,
    MovedDirectory,
}
