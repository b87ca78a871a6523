//! A replica as leader, towards one follower: checking its position, counting it, and saying what to send.

use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{Bug, DiskResult};
use floodmark_metadata::decide::BrokerIdAndEpoch;
use floodmark_storage::{Log, LogStartLookup, LogStartSnapshot, ReadRange};
use floodmark_wire::{EpochEnd, LeaderEpoch, NodeId, Offset};
use tokio::time::Instant;

use super::disk::PlannedRead;
use super::{Replica, ReplicaState, register_waker};
use crate::fetch_session::SessionWakers;
use crate::leadership::{FollowerProgress, Leadership, LogEnds};
use crate::protocol::{FetchPosition, LeaderUpdate, LogMismatch};
use crate::throttle::{SessionThrottle, ThrottledSides};

/// What a leader has for a follower's position.
pub(crate) enum ServeResult {
    /// This replica does not lead in that epoch.
    NotLeading,
    Mismatch(LogMismatch),
    /// The follower needs [`Replica::origin`].
    NeedsLogStart,
    /// The follower needs [`Replica::checksum_at`] its last offset.
    NeedsChecksum,
    /// The follower holds everything, and will be woken.
    Parked(LeaderUpdate),
    /// A throttle lets nothing through for this long.
    Throttled(Duration),
    Records(LeaderUpdate, PlannedRead, ThrottledSides),
}

impl Replica {
    pub(crate) fn serve_fetch(
        &self,
        follower: BrokerIdAndEpoch,
        position: FetchPosition,
        max_bytes: usize,
        wakers: &Arc<SessionWakers>,
        gate: &mut SessionThrottle<'_>,
    ) -> ServeResult {
        let state = &mut *self.state.lock();
        if let Some(refusal) = self.check_and_record_position(state, follower, position) {
            return refusal;
        }
        let Ok(leading) = state.role.as_leader_mut(None) else { return ServeResult::NotLeading };
        let notice = LeaderUpdate {
            high_watermark: state.high_watermark,
            directives: leading.leadership.directives,
            removed_tombstones_end: state.log.removed_tombstones_end(),
        };
        let mut range =
            ReadRange { from: position.end.end_offset, until: state.log.end_offset(), max_bytes, at_least_one: true };
        if range.from == range.until {
            // By session, not by follower: a dying session must not take its successor's place.
            register_waker(&mut leading.parked_sessions, wakers);
            return ServeResult::Parked(notice);
        }
        let (config, index) = (state.log.config(), self.id().index);
        let throttled = match leading.leadership.is_in_maximal_isr(follower.id) {
            true => ThrottledSides::default(),
            false => ThrottledSides {
                leader: config.throttled_leaders.contains(index, self.context.broker.id),
                follower: config.throttled_followers.contains(index, follower.id),
            },
        };
        match gate.allowance(throttled) {
            Ok(bytes) => range.max_bytes = max_bytes.min(bytes),
            Err(pause) => return ServeResult::Throttled(pause),
        }
        let read =
            if position.received_corrupt_batch { state.plan_read_into_memory(range) } else { state.plan_read(range) };
        ServeResult::Records(notice, read, throttled)
    }

    /// For a position that asks for no answer.
    pub(crate) fn record_follower_progress(&self, follower: BrokerIdAndEpoch, position: FetchPosition) {
        self.check_and_record_position(&mut self.state.lock(), follower, position);
    }

    /// Blocks.
    pub(crate) fn log_start_snapshot(&self) -> DiskResult<LogStartSnapshot> {
        let _turn = self.disk_lock.lock();
        let lookup = self.state.lock().log.plan_log_start_snapshot();
        self.look_up_log_start_snapshot(lookup)
    }

    /// The disk turn is held. Blocks.
    pub(super) fn look_up_log_start_snapshot(&self, lookup: LogStartLookup) -> DiskResult<LogStartSnapshot> {
        match lookup.run(self.context.host.wall_clock_ms()) {
            Err(error) if error.is_damage() => {
                tracing::warn!("{}: the producers from before its start are taken from memory: {error}", self.name);
                Ok(self.state.lock().log.log_start_snapshot_from_memory())
            }
            found => found,
        }
    }

    pub(crate) fn mark_follower_cannot_write(&self, follower: NodeId, epoch: LeaderEpoch) {
        if let Ok(leading) = self.state.lock().role.as_leader_mut(Some(epoch)) {
            leading.leadership.mark_cannot_write(follower);
        }
    }

    /// Only a position in this epoch, of a log that matches, is progress. Any other gets its answer here.
    fn check_and_record_position(
        &self,
        state: &mut ReplicaState,
        follower: BrokerIdAndEpoch,
        position: FetchPosition,
    ) -> Option<ServeResult> {
        let Ok(leading) = state.role.as_leader_mut(Some(position.leader_epoch)) else {
            return Some(ServeResult::NotLeading);
        };
        let (end, log_end, now) = (position.end.end_offset, state.log.end_offset(), Instant::now());
        let is_trusted = self.context.host.planted_bugs().has(Bug::IgnoresDivergence) && end <= log_end;
        if let Some(refusal) =
            find_mismatch(&state.log, &leading.leadership, follower.id, position).filter(|_| !is_trusted)
        {
            return Some(refusal);
        }
        if position.must_compare_last_batch {
            return Some(ServeResult::NeedsChecksum);
        }
        let progress = FollowerProgress {
            broker: follower,
            log_ends: LogEnds { end, flushed_end: position.flushed_end.min(end) },
            cleaned: position.cleaned,
            expired_end: position.expired_end,
            leadership_check: position.directives.leadership_check,
        };
        if !leading.leadership.record_progress(progress, log_end, now) {
            return Some(ServeResult::NotLeading);
        }
        let may_join = |broker: BrokerIdAndEpoch| broker == follower && broker.is_active(&self.context.image.borrow());
        if leading.leadership.propose_additions(state.high_watermark, now, may_join) {
            self.queue_proposal(leading);
        }
        self.advance_leader(state);
        None
    }
}

fn find_mismatch(log: &Log, leadership: &Leadership, follower: NodeId, position: FetchPosition) -> Option<ServeResult> {
    let (start, theirs, ours) = (log.first_offset(), position.end, log.end_of_epoch(position.end.epoch));
    let diverges = |end| ServeResult::Mismatch(LogMismatch::Diverges(end));
    if theirs.end_offset < start || theirs.epoch.is_none() && theirs.end_offset > start && start > Offset(0) {
        return Some(ServeResult::NeedsLogStart);
    }
    if ours.epoch.is_some() || start == Offset(0) {
        return (ours.epoch < theirs.epoch || ours.end_offset < theirs.end_offset).then_some(diverges(ours));
    }
    // All that is in this log is of later epochs, and what came before it is gone. That part was committed, so a
    // follower that could be elected holds it, and must not cut it on the word of a high watermark that may lag.
    if !leadership.may_be_elected(follower) {
        if theirs.end_offset > position.high_watermark {
            return Some(ServeResult::Mismatch(LogMismatch::EpochTooOld));
        }
        if theirs.epoch.is_some() && leadership.partition.lossy_epoch > theirs.epoch {
            return Some(ServeResult::NeedsLogStart);
        }
    }
    (theirs.end_offset > start).then_some(diverges(EpochEnd { epoch: theirs.epoch, end_offset: start }))
}
