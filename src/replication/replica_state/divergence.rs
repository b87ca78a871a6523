//! Logs that do not match: how a leader finds that a follower's log diverges from its own, and what the follower then
//! removes.
//!
//! A follower never truncates committed records unless the partition's metadata says that an election may have lost
//! some.

use floodmark_host::DiskResult;
use floodmark_metadata::Partition;
use floodmark_storage::{Log, LogStartSnapshot};
use floodmark_wire::{EpochEnd, NodeId, Offset};

use super::{Effect, EventContext, LocalLog, ReplicaEvent, ServeResult};
use crate::leadership::Leadership;
use crate::protocol::{FetchPosition, LogMismatch};

/// Compares the end of a follower's log with the leader's `log`, by leader epoch. `None` if the follower's log is a
/// prefix of the leader's.
pub fn find_mismatch(
    log: &Log,
    leadership: &Leadership,
    follower: NodeId,
    position: FetchPosition,
) -> Option<ServeResult> {
    let start = log.first_offset();
    let follower_end = position.end;
    // The leader's largest epoch that is not above the follower's last one, and where it ends.
    let leader_end = log.end_of_epoch(follower_end.epoch);
    let diverges = |end| ServeResult::Mismatch(LogMismatch::Diverges(end));
    let is_empty_past_start = follower_end.epoch.is_none() && follower_end.end_offset > start && start > Offset(0);
    if follower_end.end_offset < start || is_empty_past_start {
        return Some(ServeResult::NeedsLogStart);
    }
    // The usual case: the leader's history reaches back to the follower's last epoch.
    if leader_end.epoch.is_some() || start == Offset(0) {
        return (leader_end.epoch < follower_end.epoch || leader_end.end_offset < follower_end.end_offset)
            .then_some(diverges(leader_end));
    }
    // Retention has deleted every epoch that the leader shared with the follower. Those records were committed, so an
    // electable follower holds them, and must not truncate them to a high watermark that may lag.
    if !leadership.may_be_elected(follower) {
        if follower_end.end_offset > position.high_watermark {
            return Some(ServeResult::Mismatch(LogMismatch::EpochTooOld));
        }
        // An election has lost records since the follower's last epoch, so even its committed ones may be wrong.
        if follower_end.epoch.is_some() && leadership.partition.lossy_epoch > follower_end.epoch {
            return Some(ServeResult::NeedsLogStart);
        }
    }
    (follower_end.end_offset > start).then_some(diverges(EpochEnd { epoch: follower_end.epoch, end_offset: start }))
}

/// A way to remove the end of a follower's log.
pub enum Truncation {
    ToOffset {
        offset: Offset,
        /// Ends the line that is logged.
        reason: &'static str,
        removes_committed: bool,
        /// Whether the removed records may be the last copy of some that an election has lost. They are then
        /// quarantined, and not deleted.
        may_hold_lost_records: bool,
    },
    /// Quarantine the whole log.
    QuarantineAll,
    /// Quarantine the log from the damage at this offset on.
    QuarantineDamage(Offset),
    /// Empty the log, and start it again where the leader's log begins.
    RestartAt(LogStartSnapshot),
}

/// The leader lacks committed records, and no election is recorded to have lost any. Only a bug could cause that, and
/// truncating would destroy the evidence.
pub struct UnexplainedLoss;

/// A truncation that a power loss could still undo.
#[must_use]
pub struct UnflushedTruncation {
    pub has_removed_committed: bool,
}

impl Truncation {
    /// What to remove for `mismatch`. If that is a checksum, it must differ from the follower's.
    pub fn for_mismatch(
        local: &LocalLog,
        partition: &Partition,
        mismatch: LogMismatch,
    ) -> Result<Self, UnexplainedLoss> {
        let log = &local.log;
        let (offset, reason) = match mismatch {
            LogMismatch::StartsAt(snapshot) => return Ok(Self::RestartAt(snapshot)),
            // The logs agree at most up to the lower of that epoch's two end offsets: the leader's and this log's.
            LogMismatch::Diverges(leader_end) => {
                (leader_end.end_offset.min(log.end_of_epoch(leader_end.epoch).end_offset), "to match its leader")
            }
            LogMismatch::EpochTooOld => (local.high_watermark, "its last known high watermark"),
            // A compacted log cannot be truncated in the middle, nor compared further back.
            LogMismatch::LastBatchChecksum(_) if log.may_be_compacted() || log.compacted_end() > Offset(0) => {
                return Ok(Self::QuarantineAll);
            }
            LogMismatch::LastBatchChecksum(_) => {
                let epoch_start = log.epoch_starts().last().map_or(Offset(0), |&(_, start)| start);
                (epoch_start.max(log.first_offset()), "since its leader has other records in the same epoch")
            }
        };
        let first_removed = offset.max(log.first_offset());
        let removes_committed = first_removed < local.high_watermark;
        if removes_committed {
            let last_committed = local.high_watermark + -1;
            let lacking =
                format!("{}: its leader lacks the committed offsets {offset} to {last_committed}", log.name());
            if partition.lossy_epoch <= log.epoch_at(offset) {
                tracing::error!(
                    "{lacking}, for no known reason; this replica keeps them, and stops following. This is a bug: \
                     keep the data directories, and report it"
                );
                return Err(UnexplainedLoss);
            }
            tracing::warn!("{lacking}, which are lost with an unclean election or recovery");
        }
        // A log that was put back from a copy may hold committed records above the high watermark that it knows. So
        // this does not depend on `removes_committed`.
        let may_hold_lost_records = partition.lossy_epoch > log.epoch_at(first_removed);
        Ok(Self::ToOffset { offset, reason, removes_committed, may_hold_lost_records })
    }

    /// Changes the log's files. After an error, the truncation may be half done.
    pub fn apply(self, log: &mut Log, context: &mut EventContext) -> DiskResult<()> {
        let name = log.name().clone();
        let now_ms = context.now_ms;
        match self {
            Self::ToOffset { offset, reason, removes_committed, may_hold_lost_records } => {
                let old_end = log.end_offset();
                if removes_committed {
                    log.revoke_sendfile_ranges();
                }
                // Compaction may have removed older values of keys whose newer values are being lost. The leader may
                // still have those older values, so the whole log is fetched again.
                let must_empty_log = removes_committed && log.may_be_compacted();
                let mut truncated = if may_hold_lost_records {
                    log.truncator(now_ms).truncate_and_quarantine(offset)
                } else {
                    log.truncator(now_ms).truncate(offset)
                };
                if must_empty_log {
                    truncated = truncated.and_then(|()| log.truncator(now_ms).truncate(Offset(0)));
                }
                let new_end = log.end_offset();
                tracing::info!("{name} was truncated from offset {old_end} to {new_end}, {reason}");
                context.emit(Effect::Truncated { from: old_end, to: new_end });
                truncated
            }
            Self::QuarantineAll => {
                tracing::warn!("{name} differs from its leader's log, and is quarantined and fetched again");
                log.revoke_sendfile_ranges();
                log.truncator(now_ms).quarantine_all()
            }
            Self::QuarantineDamage(from) => {
                let quarantined = log.truncator(now_ms).quarantine_from(from);
                tracing::warn!(
                    "{name} is fetched again from offset {}; its old records from there on are quarantined until that \
                     is done",
                    log.end_offset()
                );
                context.emit(Effect::Report(ReplicaEvent::Repaired));
                quarantined
            }
            Self::RestartAt(snapshot) => {
                let offset = snapshot.end.end_offset;
                tracing::warn!(
                    "{name} is truncated fully, and starts again at offset {offset}, where its leader's log begins"
                );
                log.revoke_sendfile_ranges();
                log.truncator(now_ms).truncate_fully_and_start_at(&snapshot)
            }
        }
    }
}
