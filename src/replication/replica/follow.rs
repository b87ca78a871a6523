//! A replica as follower: copying what the leader sends, and cutting what the leader does not have.

use bytes::Bytes;
use floodmark_host::DiskResult;
use floodmark_storage::Log;
use floodmark_wire::records::Batch;
use floodmark_wire::{EpochEnd, LeaderEpoch, NodeId, Offset};

use super::{Replica, Role, State};
use crate::protocol::{Mismatch, Position};

impl Replica {
    /// Where this replica stands, if it follows `leader`, or follows nobody and `leader` is `None`.
    pub(crate) fn position(&self, leader: Option<NodeId>) -> Option<Position> {
        let state = self.state.lock();
        match &state.role {
            Role::Follower(partition) if partition.leader == leader => Some(Position {
                leader_epoch: partition.leader_epoch,
                end: state.log.end(),
                high_watermark: state.high_watermark,
            }),
            _ => None,
        }
    }

    /// Appends the leader's answer to `position`, unless the replica has moved since. Returns whether it has now.
    pub(crate) fn copy(&self, position: Position, mut records: Bytes, high_watermark: Offset) -> Result<bool, String> {
        let (mut batches, mut end) = (Vec::new(), position.end);
        while !records.is_empty() {
            let batch = Batch::take(&mut records)
                .map_err(|problem| format!("{} at {}: {problem}", self.name, end.end_offset))?;
            let header = batch.header();
            if !Log::may_follow(end, header) || header.leader_epoch > position.leader_epoch {
                return Err(format!("{}: {header:?} cannot follow {end:?}", self.name));
            }
            end = EpochEnd { epoch: Some(header.leader_epoch), end_offset: header.end_offset() };
            batches.push(batch);
        }

        let now_ms = self.shared.host.wall_clock_ms();
        let state = &mut *self.state.lock();
        if state.following_at(position).is_none() {
            return Ok(false);
        }
        if !batches.is_empty() {
            let appended = state.log.append_copies(&batches, now_ms);
            self.after_write(state, appended).map_err(|error| error.to_string())?;
        }
        self.raise_high_watermark(state, high_watermark.min(end.end_offset));
        Ok(!batches.is_empty())
    }

    /// Takes one step towards a log that matches the leader's, unless the replica has moved from `position`. Blocks.
    pub(crate) fn reconcile(&self, position: Position, mismatch: Mismatch) {
        let _turn = self.disk_turn.lock();
        // Raised here, since whoever started this job may no longer be waiting for it.
        if let Err(error) = self.try_reconcile(position, mismatch) {
            self.shared.fatal.raise(error);
        }
    }

    fn try_reconcile(&self, position: Position, mismatch: Mismatch) -> DiskResult<()> {
        let mut state = self.state.lock();
        let Some(lossy_epoch) = state.following_at(position) else { return Ok(()) };
        let (old_end, high_watermark, now_ms) =
            (state.log.end_offset(), state.high_watermark, self.shared.host.wall_clock_ms());
        match mismatch {
            Mismatch::StartsAt(offset) => {
                state.log.restart_at(offset, now_ms)?;
                tracing::warn!("{} starts afresh at offset {offset}, where its leader's log begins", self.name);
            }
            Mismatch::Diverges(leaders_end) => {
                let cut = leaders_end.end_offset.min(state.log.end_of_epoch(leaders_end.epoch).end_offset);
                if cut < high_watermark {
                    // Only a bug could ask for this without a recorded loss, and obeying would destroy the evidence.
                    if lossy_epoch <= state.log.epoch_at(cut) {
                        tracing::error!(
                            "{} stops following: its leader lacks the committed offsets from {cut} to {high_watermark}",
                            self.name
                        );
                        self.change_role(&mut state, Role::Retired);
                        return Ok(());
                    }
                    tracing::warn!(
                        "{}: the committed offsets from {cut} to {high_watermark} were lost with an unclean stop",
                        self.name
                    );
                }
                state.log.truncate(cut, now_ms)?;
                tracing::info!(
                    "{} was truncated from offset {old_end} to {}, to match its leader",
                    self.name,
                    state.log.end_offset()
                );
            }
        }
        let new_end = state.log.end_offset();
        state.high_watermark = high_watermark.clamp(state.log.start_offset(), new_end);
        drop(state);
        self.sync_in_turn(false)?;
        // The recovery point must come down before anything is written above it.
        if new_end < high_watermark { self.shared.store.save_checkpoints() } else { Ok(()) }
    }
}

impl State {
    /// The partition's last lossy epoch, if the replica is still a follower at `position`.
    fn following_at(&self, position: Position) -> Option<Option<LeaderEpoch>> {
        match &self.role {
            Role::Follower(partition)
                if (partition.leader_epoch, self.log.end()) == (position.leader_epoch, position.end) =>
            {
                Some(partition.lossy_epoch)
            }
            _ => None,
        }
    }
}
