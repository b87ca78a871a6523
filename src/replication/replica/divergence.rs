//! A follower whose log does not match its leader's: finding where they part, and truncating it there.

use std::sync::atomic::Ordering::Relaxed;

use floodmark_controller::timeline;
use floodmark_host::DiskResult;
use floodmark_metadata::{MetadataImage, Partition};
use floodmark_storage::{FlushDepth, Log, LogStartSnapshot};
use floodmark_wire::{ErrorCode, Offset};
use parking_lot::MutexGuard;

use super::follow::FetchedAt;
use super::{LogDamage, Replica, ReplicaEvent, ReplicaRole, ReplicaState};
use crate::protocol::LogMismatch;
use crate::replicas::ReplicaContext;

impl Replica {
    /// Whether `log` may hold other records than the leader's at the same offsets and in the same epoch.
    ///
    /// Voters that start on older copies of their files cannot know what was decided since, and issue the same leader
    /// epochs again. Only a restore brings the brokers of two such histories together, and the first election after it
    /// records a possible loss. A replica that has been in the ISR since then has already been compared.
    pub(super) fn may_be_from_another_history(&self, log: &Log, partition: &Partition, image: &MetadataImage) -> bool {
        let was_restored = image.restored_at_version > 0;
        was_restored && partition.lossy_epoch > log.end().epoch && !partition.is_electable(self.context.broker.id)
    }

    /// Takes one step towards a log that matches the leader's, unless the replica has moved since it asked. Fails if
    /// the log cannot be read. Blocks.
    pub(crate) fn resolve_mismatch(&self, asked: FetchedAt, mismatch: LogMismatch) -> Result<(), ErrorCode> {
        let _turn = self.disk_lock.lock();
        let own_checksum = match mismatch {
            LogMismatch::LastBatchChecksum(_) => self.checksum_at(asked.1.end_offset + -1)?,
            _ => None,
        };
        let mut state = self.state.lock();
        let Some(following) = state.follower_at(asked) else { return Ok(()) };
        match mismatch {
            LogMismatch::LastBatchChecksum(leaders) => {
                let differs = leaders.zip(own_checksum).is_some_and(|(leaders, own)| leaders != own);
                if differs {
                    self.quarantine_divergent_records(state, asked);
                } else {
                    following.must_compare_last_batch = false;
                    if let Some(outbox) = following.outbox.upgrade() {
                        outbox.new_position.mark(self.id());
                    }
                }
            }
            LogMismatch::Diverges(leaders) => {
                let offset = leaders.end_offset.min(state.log.end_of_epoch(leaders.epoch).end_offset);
                self.truncate_to(state, asked, offset, "to match its leader");
            }
            LogMismatch::EpochTooOld => {
                let offset = state.high_watermark;
                self.truncate_to(state, asked, offset, "its last known high watermark");
            }
            LogMismatch::StartsAt(origin) => self.restart_at_leader_start(state, &origin),
        }
        Ok(())
    }

    /// For a log whose last batch differs from the leader's in the same epoch. What it gives up is kept aside.
    fn quarantine_divergent_records(&self, mut state: MutexGuard<'_, ReplicaState>, asked: FetchedAt) {
        // A compacted log cannot be cut in the middle, nor compared further back, so all of it goes.
        if state.log.may_be_compacted() || state.log.compacted_end() > Offset(0) {
            tracing::warn!("{} differs from its leader's log, and is kept aside and fetched again", self.name);
            state.log.revoke_sendfile_ranges();
            let cut = state.log.quarantine_all(self.context.host.wall_clock_ms());
            return self.finish_truncation(state, cut);
        }
        let epoch_start = state.log.epoch_starts().last().map_or(Offset(0), |&(_, start)| start);
        let offset = epoch_start.max(state.log.first_offset());
        self.truncate_to(state, asked, offset, "since its leader has other records in the same epoch");
    }

    fn restart_at_leader_start(&self, mut state: MutexGuard<'_, ReplicaState>, origin: &LogStartSnapshot) {
        let offset = origin.end.end_offset;
        tracing::warn!("{} starts afresh at offset {offset}, where its leader's log begins", self.name);
        state.log.revoke_sendfile_ranges();
        let restarted = state.log.truncate_fully_and_start_at(origin, self.context.host.wall_clock_ms());
        self.finish_truncation(state, restarted);
    }

    /// `reason` ends the line that is logged.
    fn truncate_to(&self, mut state: MutexGuard<'_, ReplicaState>, asked: FetchedAt, offset: Offset, reason: &str) {
        let lossy_epoch = state.partition().and_then(|partition| partition.lossy_epoch);
        let old_end = state.log.end_offset();
        let first_removed = offset.max(state.log.first_offset());
        let cuts_committed = first_removed < state.high_watermark;
        if cuts_committed {
            let last_committed = state.high_watermark + -1;
            let lacking = format!("{}: its leader lacks the committed offsets {offset} to {last_committed}", self.name);
            // Only a bug could ask for this without a recorded loss, and obeying would destroy the evidence.
            if lossy_epoch <= state.log.epoch_at(offset) {
                tracing::error!("{lacking}, for no known reason; this replica keeps them, and stops following");
                if let Some(following) = state.follower_at(asked) {
                    following.is_halted = true;
                }
                return;
            }
            tracing::warn!("{lacking}, which are lost with an unclean election or recovery");
            state.log.revoke_sendfile_ranges();
        }

        // A log that was put back from a copy may hold committed records above the high watermark that it knows.
        let may_hold_lost_records = lossy_epoch > state.log.epoch_at(first_removed);
        // What stayed might lack records that had given way to those that are lost.
        let must_start_afresh = cuts_committed && state.log.may_be_compacted();
        let now_ms = self.context.host.wall_clock_ms();
        let mut truncated = if may_hold_lost_records {
            state.log.truncate_and_quarantine(offset, now_ms)
        } else {
            state.log.truncate(offset, now_ms)
        };
        if must_start_afresh {
            truncated = truncated.and_then(|()| state.log.truncate(Offset(0), now_ms));
        }
        let new_end = state.log.end_offset();
        tracing::info!("{} was truncated from offset {old_end} to {new_end}, {reason}", self.name);
        self.record_truncation(old_end, new_end);
        self.finish_truncation(state, truncated);
    }

    fn record_truncation(&self, from: Offset, to: Offset) {
        let ReplicaContext { host, broker, control, metrics: measures, .. } = &*self.context;
        host.report_to_simulator(&ReplicaEvent::Truncated);
        measures.truncations.fetch_add(1, Relaxed);
        measures.truncated_offsets.fetch_add((from - to).max(0) as u64, Relaxed);
        let event = timeline::TimelineEvent::Truncated { broker: broker.id, from, to };
        control.timeline.record(control.metadata.image().version, Some(self.id()), event);
    }

    /// Makes a cut durable before anything is written in its place. The disk turn is held.
    pub(super) fn finish_truncation(&self, mut state: MutexGuard<'_, ReplicaState>, cut: DiskResult<()>) {
        let (start, end) = (state.log.start_offset(), state.log.end_offset());
        let was_committed = end < state.high_watermark;
        state.high_watermark = state.high_watermark.clamp(start, end);
        state.expired_end = Offset(0);
        match cut {
            // It may be half done, so none of the log can be trusted.
            Err(error) if error.is_failed_fsync() => return self.fail_directory(&mut state, &error),
            Err(error) if error.is_damage() || error.is_full() => {
                return self.record_damage(&mut state, LogDamage { from: Offset(0), is_usable: false }, &error);
            }
            Err(error) => return self.fail_directory(&mut state, &error),
            Ok(()) => state.is_truncating = true,
        }
        drop(state);
        // A failure that matters has stopped the node. After any other the records are synced, and the rest follows.
        drop(self.flush_holding_disk_lock(FlushDepth::Everything));
        if was_committed {
            let state = self.state.lock();
            self.context.store.update_checkpoint(&state.log, state.high_watermark);
            drop(state);
            self.context
                .store
                .flush_lowered_checkpoints()
                .unwrap_or_else(|error| self.context.control.fatal.raise(error));
        }
        let state = &mut *self.state.lock();
        state.is_truncating = false;
        if let ReplicaRole::Follower(following) = &state.role {
            following.outbox.upgrade().inspect(|outbox| outbox.new_position.mark(self.id()));
        }
    }
}
