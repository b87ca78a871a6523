//! A replica as leader, towards one follower: checking its position, counting it, and saying what to send.

use std::sync::Arc;

use floodmark_host::Bug;
use floodmark_metadata::decide::BrokerLife;
use floodmark_storage::{Log, ReadRange};
use floodmark_wire::{EpochEnd, LeaderEpoch, NodeId, Offset};
use tokio::time::Instant;

use super::disk::PlannedRead;
use super::{Replica, State, enlist};
use crate::leadership::{Leadership, Progress, Reach};
use crate::protocol::{Mismatch, Notice, Position};
use crate::session::Wakers;

/// What a leader has for a follower's position.
pub(crate) enum Served {
    /// This replica does not lead in that epoch.
    NotLeading,
    Mismatch(Mismatch),
    /// The follower holds everything, and will be woken.
    Parked(Notice),
    Records(Notice, PlannedRead),
}

impl Replica {
    pub(crate) fn serve(
        &self,
        follower: BrokerLife,
        position: Position,
        max_bytes: usize,
        wakers: &Arc<Wakers>,
    ) -> Served {
        let state = &mut *self.state.lock();
        if let Err(mismatch) = self.count(state, follower, position) {
            return mismatch.map_or(Served::NotLeading, Served::Mismatch);
        }
        let Ok(leading) = state.role.lead(None) else { return Served::NotLeading };
        let notice = Notice { high_watermark: state.high_watermark, demands: leading.leadership.demands };
        let range =
            ReadRange { from: position.end.end_offset, until: state.log.end_offset(), max_bytes, at_least_one: true };
        if range.from == range.until {
            // By session, not by follower: a dying session must not take its successor's place.
            enlist(&mut leading.parked, wakers);
            return Served::Parked(notice);
        }
        Served::Records(notice, if position.doubts_leader { state.plan_copy(range) } else { state.plan_read(range) })
    }

    /// For a position that asks for no answer.
    pub(crate) fn hear(&self, follower: BrokerLife, position: Position) {
        let _ = self.count(&mut self.state.lock(), follower, position);
    }

    pub(crate) fn note_cannot_write(&self, follower: NodeId, epoch: LeaderEpoch) {
        if let Ok(leading) = self.state.lock().role.lead(Some(epoch)) {
            leading.leadership.note_cannot_write(follower);
        }
    }

    /// Only a position in this epoch, of a log that matches, is progress.
    fn count(&self, state: &mut State, follower: BrokerLife, position: Position) -> Result<(), Option<Mismatch>> {
        let (leading, now) = (state.role.lead(Some(position.leader_epoch)).map_err(|_| None)?, Instant::now());
        let (end, log_end) = (position.end.end_offset, state.log.end_offset());
        let is_trusted = self.shared.host.planted().has(Bug::IgnoresDivergence) && end <= log_end;
        if let Some(mismatch) = compare(&state.log, &leading.leadership, follower.id, position).filter(|_| !is_trusted)
        {
            return Err(Some(mismatch));
        }
        let reach = Reach { end, durable_end: position.durable_end.min(end) };
        if !leading.leadership.record(
            Progress { broker: follower, reach, roll_call: position.demands.roll_call },
            log_end,
            now,
        ) {
            return Err(None);
        }
        let may_join = |broker: BrokerLife| broker == follower && broker.is_active(&self.shared.image.borrow());
        if leading.leadership.propose_additions(state.high_watermark, now, may_join) {
            self.announce_proposal(leading);
        }
        self.advance(state);
        Ok(())
    }
}

fn compare(log: &Log, leadership: &Leadership, follower: NodeId, position: Position) -> Option<Mismatch> {
    let (start, theirs, ours) = (log.start_offset(), position.end, log.end_of_epoch(position.end.epoch));
    if theirs.end_offset < start {
        return Some(Mismatch::StartsAt(start));
    }
    if ours.epoch.is_some() || theirs.epoch.is_none() || start == Offset(0) {
        return (ours.epoch < theirs.epoch || ours.end_offset < theirs.end_offset).then_some(Mismatch::Diverges(ours));
    }
    // All that is in this log is of later epochs, and what came before it is gone. That part was committed, so a
    // follower that could be elected holds it, and must not cut it on the word of a high watermark that may lag.
    if !leadership.may_be_elected(follower) {
        if theirs.end_offset > position.high_watermark {
            return Some(Mismatch::Unplaced);
        }
        if leadership.partition.lossy_epoch > theirs.epoch {
            return Some(Mismatch::StartsAt(start));
        }
    }
    (theirs.end_offset > start).then_some(Mismatch::Diverges(EpochEnd { epoch: theirs.epoch, end_offset: start }))
}
