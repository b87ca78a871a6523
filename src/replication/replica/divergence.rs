//! What a follower does when its log does not match the leader's: it truncates the log where the two diverge.
//!
//! The leader detects the mismatch (`serve.rs`). The follower never truncates committed records unless the partition's
//! metadata says that an election may have lost some.

use std::sync::atomic::Ordering::Relaxed;

use floodmark_controller::timeline;
use floodmark_host::DiskResult;
use floodmark_metadata::{MetadataImage, Partition};
use floodmark_storage::{FlushDepth, Log, LogStartSnapshot};
use floodmark_wire::{ErrorCode, Offset};

use super::follow::FetchedAt;
use super::{LogDamage, Replica, ReplicaEvent, ReplicaRole, ReplicaState};
use crate::protocol::LogMismatch;
use crate::replicas::ReplicaContext;

/// A truncation that a power loss could still undo.
#[must_use]
pub(super) struct UnflushedTruncation {
    has_removed_committed: bool,
}

impl Replica {
    /// Whether `log` may hold other records than the leader's at the same offsets and in the same epoch.
    ///
    /// After the metadata is restored from a backup, the controller may issue a leader epoch a second time, so equal
    /// epochs do not prove equal records. The first election after a restore is marked as lossy, which tells logs from
    /// before the restore apart. A replica that has been in the ISR since then has already been compared with the
    /// leader.
    pub(super) fn may_be_from_another_history(&self, log: &Log, partition: &Partition, image: &MetadataImage) -> bool {
        let was_restored = image.restored_at_version > 0;
        was_restored && partition.lossy_epoch > log.end().epoch && !partition.is_electable(self.context.broker.id)
    }

    /// Takes one step towards a log that matches the leader's. The next fetch shows whether another step is needed.
    /// Does nothing if the replica's epoch or log end is no longer `fetched_at`.
    ///
    /// Fails if the log cannot be read. Only a job of this log may call it.
    pub(crate) async fn resolve_mismatch(&self, fetched_at: FetchedAt, mismatch: LogMismatch) -> Result<(), ErrorCode> {
        if let Some(truncation) = self.truncate_for_mismatch(fetched_at, mismatch)? {
            self.flush_truncation(truncation).await;
        }
        Ok(())
    }

    fn truncate_for_mismatch(
        &self,
        fetched_at: FetchedAt,
        mismatch: LogMismatch,
    ) -> Result<Option<UnflushedTruncation>, ErrorCode> {
        let (_, fetched_end) = fetched_at;
        let own_checksum = match mismatch {
            LogMismatch::LastBatchChecksum(_) => self.checksum_at(fetched_end.end_offset + -1)?,
            _ => None,
        };
        let state = &mut *self.state.lock();
        let Some(follower) = state.follower_at(fetched_at) else { return Ok(None) };
        Ok(match mismatch {
            LogMismatch::LastBatchChecksum(leader_checksum) => {
                let differs = leader_checksum.zip(own_checksum).is_some_and(|(leaders, own)| leaders != own);
                if differs {
                    self.quarantine_divergent_records(state, fetched_at)
                } else {
                    follower.must_compare_last_batch = false;
                    if let Some(outbox) = follower.outbox.upgrade() {
                        outbox.new_position.mark(self.id());
                    }
                    None
                }
            }
            LogMismatch::Diverges(leader_end) => {
                // The logs agree at most up to the lower of that epoch's two end offsets: the leader's and this log's.
                let offset = leader_end.end_offset.min(state.log.end_of_epoch(leader_end.epoch).end_offset);
                self.truncate_to(state, fetched_at, offset, "to match its leader")
            }
            LogMismatch::EpochTooOld => {
                let offset = state.high_watermark;
                self.truncate_to(state, fetched_at, offset, "its last known high watermark")
            }
            LogMismatch::StartsAt(snapshot) => self.restart_at_leader_start(state, &snapshot),
        })
    }

    /// Handles a last batch that differs from the leader's batch in the same epoch, by quarantining that whole epoch.
    fn quarantine_divergent_records(
        &self,
        state: &mut ReplicaState,
        fetched_at: FetchedAt,
    ) -> Option<UnflushedTruncation> {
        // A compacted log cannot be truncated in the middle, nor compared further back, so all of it is quarantined.
        if state.log.may_be_compacted() || state.log.compacted_end() > Offset(0) {
            tracing::warn!("{} differs from its leader's log, and is quarantined and fetched again", self.name);
            state.log.revoke_sendfile_ranges();
            let truncated = state.log.quarantine_all(self.context.host.wall_clock_ms());
            return self.after_truncation(state, truncated);
        }
        let epoch_start = state.log.epoch_starts().last().map_or(Offset(0), |&(_, start)| start);
        let offset = epoch_start.max(state.log.first_offset());
        self.truncate_to(state, fetched_at, offset, "since its leader has other records in the same epoch")
    }

    /// Empties the log, and starts it again where the leader's log begins.
    fn restart_at_leader_start(
        &self,
        state: &mut ReplicaState,
        snapshot: &LogStartSnapshot,
    ) -> Option<UnflushedTruncation> {
        let offset = snapshot.end.end_offset;
        tracing::warn!(
            "{} is truncated fully, and starts again at offset {offset}, where its leader's log begins",
            self.name
        );
        state.log.revoke_sendfile_ranges();
        let restarted = state.log.truncate_fully_and_start_at(snapshot, self.context.host.wall_clock_ms());
        self.after_truncation(state, restarted)
    }

    /// Truncates the log at `offset`. If that would remove committed records and no election is recorded to have lost
    /// any, the replica stops following instead. `reason` ends the line that is logged.
    fn truncate_to(
        &self,
        state: &mut ReplicaState,
        fetched_at: FetchedAt,
        offset: Offset,
        reason: &str,
    ) -> Option<UnflushedTruncation> {
        let lossy_epoch = state.partition().and_then(|partition| partition.lossy_epoch);
        let old_end = state.log.end_offset();
        let first_removed = offset.max(state.log.first_offset());
        let removes_committed = first_removed < state.high_watermark;
        if removes_committed {
            let last_committed = state.high_watermark + -1;
            let lacking = format!("{}: its leader lacks the committed offsets {offset} to {last_committed}", self.name);
            // Only a bug could ask for this without a recorded loss, and truncating would destroy the evidence.
            if lossy_epoch <= state.log.epoch_at(offset) {
                tracing::error!(
                    "{lacking}, for no known reason; this replica keeps them, and stops following. This is a bug: \
                     keep the data directories, and report it"
                );
                if let Some(follower) = state.follower_at(fetched_at) {
                    follower.is_halted = true;
                }
                return None;
            }
            tracing::warn!("{lacking}, which are lost with an unclean election or recovery");
            state.log.revoke_sendfile_ranges();
        }

        // A log that was put back from a copy may hold committed records above the high watermark that it knows. So
        // records from before a recorded loss are quarantined, and not deleted.
        let may_hold_lost_records = lossy_epoch > state.log.epoch_at(first_removed);
        // Compaction may have removed older values of keys whose newer values are being lost. The leader may still have
        // those older values, so the whole log is fetched again.
        let must_empty_log = removes_committed && state.log.may_be_compacted();
        let now_ms = self.context.host.wall_clock_ms();
        let mut truncated = if may_hold_lost_records {
            state.log.truncate_and_quarantine(offset, now_ms)
        } else {
            state.log.truncate(offset, now_ms)
        };
        if must_empty_log {
            truncated = truncated.and_then(|()| state.log.truncate(Offset(0), now_ms));
        }
        let new_end = state.log.end_offset();
        tracing::info!("{} was truncated from offset {old_end} to {new_end}, {reason}", self.name);
        self.record_truncation(old_end, new_end);
        self.after_truncation(state, truncated)
    }

    /// Counts a truncation in the metrics, and adds it to the timeline.
    fn record_truncation(&self, from: Offset, to: Offset) {
        let ReplicaContext { host, broker, control, metrics, .. } = &*self.context;
        host.report_to_simulator(&ReplicaEvent::Truncated);
        metrics.truncations.fetch_add(1, Relaxed);
        metrics.truncated_offsets.fetch_add((from - to).max(0) as u64, Relaxed);
        let event = timeline::TimelineEvent::Truncated { broker: broker.id, from, to };
        control.timeline.record(control.metadata.image().version, Some(self.id()), event);
    }

    /// Does what must follow any operation that removed the end of the log. Unless that failed, the replica fetches
    /// nothing until the result has been given to [`Self::flush_truncation`].
    pub(super) fn after_truncation(
        &self,
        state: &mut ReplicaState,
        truncated: DiskResult<()>,
    ) -> Option<UnflushedTruncation> {
        let start = state.log.start_offset();
        let end = state.log.end_offset();
        let has_removed_committed = end < state.high_watermark;
        state.high_watermark = state.high_watermark.clamp(start, end);
        state.expired_end = Offset(0);
        state.deletable_end = state.deletable_end.min(start);
        if let Err(error) = truncated {
            // The truncation may be half done, so none of the log can be trusted.
            if !error.is_failed_fsync() && (error.is_damage() || error.is_full()) {
                self.record_damage(state, LogDamage { from: Offset(0), is_usable: false }, &error);
            } else {
                self.fail_directory(state, &error);
            }
            return None;
        }
        state.is_truncating = true;
        Some(UnflushedTruncation { has_removed_committed })
    }

    /// Flushes a truncation before anything is written in place of the removed records, and then lets the fetcher go
    /// on.
    pub(super) async fn flush_truncation(&self, truncation: UnflushedTruncation) {
        // The flush handles its own errors. A failed fsync takes the directory offline or stops the node. After any
        // other error the records are flushed, and a later flush does the rest.
        drop(self.flush(FlushDepth::Everything).await);
        if truncation.has_removed_committed {
            // The stored high watermark must come down too, or a restart would take new records there for committed.
            let state = self.state.lock();
            self.context.store.update_checkpoint(&state.log, state.high_watermark);
            drop(state);
            if let Err(error) = self.context.store.flush_lowered_checkpoints() {
                self.context.control.fatal.raise(error);
            }
        }
        let state = &mut *self.state.lock();
        state.is_truncating = false;
        if let ReplicaRole::Follower(follower) = &state.role
            && let Some(outbox) = follower.outbox.upgrade()
        {
            outbox.new_position.mark(self.id());
        }
    }
}
