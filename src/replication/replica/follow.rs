//! A replica as follower: copying what the leader sends, and cutting what the leader does not have.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use floodmark_controller::timeline;
use floodmark_host::{Bug, DiskResult};
use floodmark_storage::{Depth, Log};
use floodmark_wire::records::Batch;
use floodmark_wire::{EpochEnd, LeaderEpoch, Malformed, NodeId, Offset, PartitionId};
use parking_lot::MutexGuard;

use super::{Damage, Event, Following, Replica, Role, State};
use crate::fetcher::Outbox;
use crate::protocol::{Mismatch, Notice, Position, Statement};
use crate::replicas::Shared;

/// The epoch and the log end that an answer is for.
type Asked = (LeaderEpoch, EpochEnd);

impl Replica {
    /// What this replica has to say to `leader`. It will use `outbox` when it has more.
    pub(crate) fn statement(&self, leader: NodeId, outbox: &Arc<Outbox>) -> Statement {
        let state = &mut *self.state.lock();
        let cannot_write = self.cannot_write(state);
        let Role::Follower(following) = &mut state.role else { return Statement::Withdraw };
        if following.partition.leader != Some(leader) || following.is_halted {
            return Statement::Withdraw;
        }
        following.outbox = Arc::downgrade(outbox);
        let Following { demands, doubts_leader, .. } = *following;
        let (leader_epoch, end, durable_end) =
            (following.partition.leader_epoch, state.log.end(), state.log.synced_records_end());
        let (high_watermark, cleaned) = (state.high_watermark, state.log.durably_cleaned());
        if state.damage.is_some() || state.is_cutting {
            Statement::Withdraw
        } else if cannot_write {
            Statement::CannotWrite(leader_epoch)
        } else {
            Statement::Fetch(Position {
                leader_epoch,
                end,
                durable_end,
                high_watermark,
                cleaned,
                demands,
                doubts_leader,
            })
        }
    }

    /// Where the log ends, if the partition has no leader.
    pub(crate) fn report(&self) -> Option<(PartitionId, LeaderEpoch, EpochEnd)> {
        let state = self.state.lock();
        let Role::Follower(Following { partition, .. }) = &state.role else { return None };
        // A damaged log that has given way to another must not win again by its length: nobody can copy all of it.
        let has_given_way = state.damage.is_some() && !partition.last_known_replicas.contains(&self.shared.broker.id);
        let end = if has_given_way { EpochEnd::default() } else { state.log.end() };
        (partition.leader.is_none() && state.is_usable()).then(|| (self.id(), partition.leader_epoch, end))
    }

    /// Appends the leader's answer, unless the replica has moved since it asked.
    pub(crate) fn copy(&self, asked: Asked, records: Bytes, notice: Notice) -> Result<(), Malformed> {
        self.shared.measures.copied_bytes.fetch_add(records.len() as u64, Relaxed);
        let (batches, now_ms) = (check_batches(asked, records), self.shared.host.wall_clock_ms());
        let state = &mut *self.state.lock();
        let Some(following) = state.following_at(asked) else { return Ok(()) };
        if let (false, Err(problem)) = (std::mem::replace(&mut following.doubts_leader, batches.is_err()), &batches) {
            tracing::warn!("{}: the leader sent a bad batch after offset {}: {problem}", self.name, asked.1.end_offset);
        }
        let (batches, outbox) = (batches?, following.outbox.upgrade());
        let is_moving_in = following.is_moving_in(self.shared.broker.id)
            && !self.shared.host.planted().has(Bug::JoinsBeforeSyncingCopy);
        let has_new_demands = std::mem::replace(&mut following.demands, notice.demands) != notice.demands;
        if !batches.is_empty() {
            let appended = state.log.append_replicated(&batches, now_ms);
            // After a failure its next statement says so.
            drop(self.after_write(state, appended));
            outbox.inspect(|outbox| outbox.moved.mark(self.id()));
        } else if has_new_demands {
            outbox.inspect(|outbox| outbox.progressed.mark(self.id()));
        }
        self.raise_high_watermark(state, notice.high_watermark.min(state.log.end_offset()));
        self.delete_before(state, notice.demands.log_start.min(state.high_watermark));
        self.meet_sync_demand(state);
        if is_moving_in && state.log.end_offset() >= notice.high_watermark {
            self.sync_after(state, Duration::ZERO);
        }
        Ok(())
    }

    /// Takes one step towards a log that matches the leader's, unless the replica has moved since it asked. Blocks.
    pub(crate) fn reconcile(&self, asked: Asked, mismatch: Mismatch) {
        let (_turn, mut state) = (self.disk_turn.lock(), self.state.lock());
        let Some(lossy_epoch) = state.following_at(asked).map(|following| following.partition.lossy_epoch) else {
            return;
        };
        let (old_end, high_watermark, now_ms) =
            (state.log.end_offset(), state.high_watermark, self.shared.host.wall_clock_ms());
        let cut = match &mismatch {
            Mismatch::Diverges(leaders) => leaders.end_offset.min(state.log.end_of_epoch(leaders.epoch).end_offset),
            Mismatch::Unplaced => high_watermark,
            Mismatch::StartsAt(origin) => {
                let offset = origin.end.end_offset;
                tracing::warn!("{} starts afresh at offset {offset}, where its leader's log begins", self.name);
                state.log.recall_committed();
                let restarted = state.log.restart_at(origin, now_ms);
                return self.after_cut(state, restarted);
            }
        };
        let cuts_committed = cut.max(state.log.first_offset()) < high_watermark;
        // A log that was put back from a copy may hold committed records above the high watermark that it knows.
        let may_hold_lost_records = lossy_epoch > state.log.epoch_at(cut.max(state.log.first_offset()));
        // What stayed might lack records that had given way to those that are lost.
        let must_start_afresh = cuts_committed && state.log.may_be_compacted();
        if cuts_committed {
            let lacking =
                format!("{}: its leader lacks the committed offsets {cut} to {}", self.name, high_watermark + -1);
            // Only a bug could ask for this without a recorded loss, and obeying would destroy the evidence.
            if lossy_epoch <= state.log.epoch_at(cut) {
                tracing::error!("{lacking}, for no known reason; this replica keeps them, and stops following");
                return state.following_at(asked).into_iter().for_each(|following| following.is_halted = true);
            }
            tracing::warn!("{lacking}, which are lost with an unclean election or recovery");
            state.log.recall_committed();
        }
        let mut truncated = if may_hold_lost_records {
            state.log.truncate_and_keep(cut, now_ms)
        } else {
            state.log.truncate(cut, now_ms)
        };
        if must_start_afresh {
            truncated = truncated.and_then(|()| state.log.truncate(Offset(0), now_ms));
        }
        let goal = if matches!(mismatch, Mismatch::Unplaced) {
            "its last known high watermark"
        } else {
            "to match its leader"
        };
        tracing::info!("{} was truncated from offset {old_end} to {}, {goal}", self.name, state.log.end_offset());
        self.note_truncation(old_end, state.log.end_offset());
        self.after_cut(state, truncated);
    }

    fn note_truncation(&self, from: Offset, to: Offset) {
        let Shared { host, broker, control, measures, .. } = &*self.shared;
        host.witness(&Event::Truncated);
        measures.truncations.fetch_add(1, Relaxed);
        measures.truncated_offsets.fetch_add((from - to).max(0) as u64, Relaxed);
        let event = timeline::Event::Truncated { broker: broker.id, from, to };
        control.timeline.note(control.feed.image().version, Some(self.id()), event);
    }

    /// Makes a cut durable before anything is written in its place. The disk turn is held.
    pub(super) fn after_cut(&self, mut state: MutexGuard<'_, State>, cut: DiskResult<()>) {
        let (start, end) = (state.log.start_offset(), state.log.end_offset());
        let was_committed = end < state.high_watermark;
        state.high_watermark = state.high_watermark.clamp(start, end);
        match cut {
            // It may be half done, so none of the log can be trusted.
            Err(error) if error.is_failed_sync() => return self.give_up_directory(&mut state, &error),
            Err(error) if error.is_damage() || error.is_full() => {
                return self.note_damage(&mut state, Damage { from: Offset(0), is_usable: false }, &error);
            }
            Err(error) => return self.give_up_directory(&mut state, &error),
            Ok(()) => state.is_cutting = true,
        }
        drop(state);
        // A failure that matters has stopped the node. After any other the records are synced, and the rest follows.
        drop(self.sync_in_turn(Depth::Everything));
        if was_committed {
            let state = self.state.lock();
            self.shared.store.note_checkpoint(&state.log, state.high_watermark);
            drop(state);
            self.shared.store.lower_checkpoints().unwrap_or_else(|error| self.shared.control.fatal.raise(error));
        }
        let state = &mut *self.state.lock();
        state.is_cutting = false;
        if let Role::Follower(following) = &state.role {
            following.outbox.upgrade().inspect(|outbox| outbox.moved.mark(self.id()));
        }
    }
}

impl State {
    fn following_at(&mut self, asked: Asked) -> Option<&mut Following> {
        match &mut self.role {
            Role::Follower(following) if (following.partition.leader_epoch, self.log.end()) == asked => Some(following),
            _ => None,
        }
        .filter(|_| self.damage.is_none() && !self.is_cutting)
    }
}

fn check_batches((leader_epoch, mut end): Asked, mut records: Bytes) -> Result<Vec<Batch>, Malformed> {
    let mut batches = Vec::new();
    while !records.is_empty() {
        let mut batch = Batch::take(&mut records)?;
        let header = *batch.header();
        // The leader has compacted away records of which this log has the first few.
        if header.is_empty() && header.base_offset < end.end_offset && end.end_offset < header.end_offset() {
            batch = Batch::filler(end.end_offset..header.end_offset(), header.leader_epoch);
        }
        let header = batch.header();
        if !Log::may_follow(end, header) || header.leader_epoch > leader_epoch {
            return Err(Malformed::new(format!("{header:?} cannot follow {end:?}")));
        }
        end = EpochEnd { epoch: Some(header.leader_epoch), end_offset: header.end_offset() };
        batches.push(batch);
    }
    Ok(batches)
}
