//! A replica as leader, towards one follower: checking its position, counting it, and saying what to send.

use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{Bug, DiskResult};
use floodmark_metadata::decide::BrokerLife;
use floodmark_storage::{Log, Origin, OriginLookup, ReadRange};
use floodmark_wire::{EpochEnd, LeaderEpoch, NodeId, Offset};
use tokio::time::Instant;

use super::disk::PlannedRead;
use super::{Replica, State, enlist};
use crate::leadership::{Leadership, Progress, Reach};
use crate::protocol::{Mismatch, Notice, Position};
use crate::session::Wakers;
use crate::throttle::{Gate, Throttled};

/// What a leader has for a follower's position.
pub(crate) enum Served {
    /// This replica does not lead in that epoch.
    NotLeading,
    Mismatch(Mismatch),
    /// The follower needs [`Replica::origin`].
    Behind,
    /// The follower needs [`Replica::checksum_at`] its last offset.
    NeedsChecksum,
    /// The follower holds everything, and will be woken.
    Parked(Notice),
    /// A throttle lets nothing through for this long.
    Held(Duration),
    Records(Notice, PlannedRead, Throttled),
}

impl Replica {
    pub(crate) fn serve(
        &self,
        follower: BrokerLife,
        position: Position,
        max_bytes: usize,
        wakers: &Arc<Wakers>,
        gate: &mut Gate<'_>,
    ) -> Served {
        let state = &mut *self.state.lock();
        if let Some(refusal) = self.count(state, follower, position) {
            return refusal;
        }
        let Ok(leading) = state.role.lead(None) else { return Served::NotLeading };
        let notice = Notice {
            high_watermark: state.high_watermark,
            demands: leading.leadership.demands,
            removed_tombstones_end: state.log.removed_tombstones_end(),
        };
        let mut range =
            ReadRange { from: position.end.end_offset, until: state.log.end_offset(), max_bytes, at_least_one: true };
        if range.from == range.until {
            // By session, not by follower: a dying session must not take its successor's place.
            enlist(&mut leading.parked, wakers);
            return Served::Parked(notice);
        }
        let (config, index) = (state.log.config(), self.id().index);
        let throttled = match leading.leadership.is_awaited(follower.id) {
            true => Throttled::default(),
            false => Throttled {
                leader: config.throttled_leaders.contains(index, self.shared.broker.id),
                follower: config.throttled_followers.contains(index, follower.id),
            },
        };
        match gate.allowance(throttled) {
            Ok(bytes) => range.max_bytes = max_bytes.min(bytes),
            Err(pause) => return Served::Held(pause),
        }
        let read = if position.doubts_leader { state.plan_read_into_memory(range) } else { state.plan_read(range) };
        Served::Records(notice, read, throttled)
    }

    /// For a position that asks for no answer.
    pub(crate) fn hear(&self, follower: BrokerLife, position: Position) {
        self.count(&mut self.state.lock(), follower, position);
    }

    /// Blocks.
    pub(crate) fn origin(&self) -> DiskResult<Origin> {
        let _turn = self.disk_turn.lock();
        let lookup = self.state.lock().log.plan_origin();
        self.look_up_origin(lookup)
    }

    /// The disk turn is held. Blocks.
    pub(super) fn look_up_origin(&self, lookup: OriginLookup) -> DiskResult<Origin> {
        match lookup.run(self.shared.host.wall_clock_ms()) {
            Err(error) if error.is_damage() => {
                tracing::warn!("{}: the producers from before its start are taken from memory: {error}", self.name);
                Ok(self.state.lock().log.origin_from_memory())
            }
            found => found,
        }
    }

    pub(crate) fn note_cannot_write(&self, follower: NodeId, epoch: LeaderEpoch) {
        if let Ok(leading) = self.state.lock().role.lead(Some(epoch)) {
            leading.leadership.note_cannot_write(follower);
        }
    }

    /// Only a position in this epoch, of a log that matches, is progress. Any other gets its answer here.
    fn count(&self, state: &mut State, follower: BrokerLife, position: Position) -> Option<Served> {
        let Ok(leading) = state.role.lead(Some(position.leader_epoch)) else { return Some(Served::NotLeading) };
        let (end, log_end, now) = (position.end.end_offset, state.log.end_offset(), Instant::now());
        let is_trusted = self.shared.host.planted().has(Bug::IgnoresDivergence) && end <= log_end;
        if let Some(refusal) = compare(&state.log, &leading.leadership, follower.id, position).filter(|_| !is_trusted) {
            return Some(refusal);
        }
        if position.must_compare_last_batch {
            return Some(Served::NeedsChecksum);
        }
        let progress = Progress {
            broker: follower,
            reach: Reach { end, durable_end: position.durable_end.min(end) },
            cleaned: position.cleaned,
            expired_end: position.expired_end,
            roll_call: position.demands.roll_call,
        };
        if !leading.leadership.record(progress, log_end, now) {
            return Some(Served::NotLeading);
        }
        let may_join = |broker: BrokerLife| broker == follower && broker.is_active(&self.shared.image.borrow());
        if leading.leadership.propose_additions(state.high_watermark, now, may_join) {
            self.announce_proposal(leading);
        }
        self.advance(state);
        None
    }
}

fn compare(log: &Log, leadership: &Leadership, follower: NodeId, position: Position) -> Option<Served> {
    let (start, theirs, ours) = (log.first_offset(), position.end, log.end_of_epoch(position.end.epoch));
    let diverges = |end| Served::Mismatch(Mismatch::Diverges(end));
    if theirs.end_offset < start || theirs.epoch.is_none() && theirs.end_offset > start && start > Offset(0) {
        return Some(Served::Behind);
    }
    if ours.epoch.is_some() || start == Offset(0) {
        return (ours.epoch < theirs.epoch || ours.end_offset < theirs.end_offset).then_some(diverges(ours));
    }
    // All that is in this log is of later epochs, and what came before it is gone. That part was committed, so a
    // follower that could be elected holds it, and must not cut it on the word of a high watermark that may lag.
    if !leadership.may_be_elected(follower) {
        if theirs.end_offset > position.high_watermark {
            return Some(Served::Mismatch(Mismatch::Unplaced));
        }
        if theirs.epoch.is_some() && leadership.partition.lossy_epoch > theirs.epoch {
            return Some(Served::Behind);
        }
    }
    (theirs.end_offset > start).then_some(diverges(EpochEnd { epoch: theirs.epoch, end_offset: start }))
}
