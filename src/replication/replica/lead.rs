//! A replica as leader: taking writes, hearing from followers, and moving the high watermark.

use std::sync::{Arc, Weak};

use floodmark_metadata::Image;
use floodmark_metadata::decide::{BrokerLife, IsrProposal};
use floodmark_storage::{ReadRange, Sequence, Written};
use floodmark_wire::records::Batch;
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, Offset};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::disk::PlannedRead;
use super::{Leading, Replica, Role, State, enlist};
use crate::protocol::{Mismatch, Position};
use crate::session::Wakers;

#[derive(Clone, Copy, Debug, Default)]
pub struct WriteTerms {
    /// acks=all.
    pub needs_commit: bool,
    /// The epoch in which the writer saw this replica lead, if it matters.
    pub leader_epoch: Option<LeaderEpoch>,
    /// The sequence that the batch must have if the log knows nothing of its producer.
    pub sequence_if_unknown: Option<i32>,
}

pub struct Appended {
    /// For a retried batch, where it went the first time.
    pub written: Written,
    pub log_start: Offset,
    pub commit: Commit,
}

/// The wait for the high watermark to reach an offset, within one leader epoch. After an error the records may be
/// committed all the same.
pub struct Commit(Option<oneshot::Receiver<Result<(), ErrorCode>>>);

impl Commit {
    /// Whether there is anything to wait for.
    pub fn is_pending(&self) -> bool {
        self.0.is_some()
    }

    pub async fn wait(self) -> Result<(), ErrorCode> {
        let Some(outcome) = self.0 else { return Ok(()) };
        outcome.await.unwrap_or(Err(ErrorCode::NotLeaderOrFollower))
    }
}

/// What a leader has for a follower's position.
pub(crate) enum Served {
    /// This replica does not lead in that epoch.
    NotLeading,
    Mismatch(Mismatch),
    /// The follower holds everything, and will be woken.
    Parked {
        high_watermark: Offset,
    },
    Records {
        high_watermark: Offset,
        read: PlannedRead,
    },
}

impl Replica {
    /// Appends a batch that has been validated.
    pub fn append(&self, batch: Batch, terms: WriteTerms) -> Result<Appended, ApiError> {
        let (now_ms, header) = (self.shared.host.wall_clock_ms(), *batch.header());
        let state = &mut *self.state.lock();
        let leading = lead(&mut state.role, terms.leader_epoch)?;
        let partition = &leading.leadership.partition;
        if terms.needs_commit && partition.is_under_min_isr() {
            let (size, min) = (partition.in_sync_replicas.len(), partition.min_isr);
            let problem = format!("The ISR of {} has {size} replica(s), and min.insync.replicas is {min}.", self.name);
            return Err(ApiError::new(ErrorCode::NotEnoughReplicas, problem));
        }
        if header.size as u64 > state.log.config().segment_bytes {
            let problem = format!(
                "The batch has {} bytes, and segment.bytes is {}.",
                header.size,
                state.log.config().segment_bytes
            );
            return Err(ApiError::new(ErrorCode::RecordListTooLarge, problem));
        }
        let written = match (state.log.check_sequence(&header, now_ms)?, terms.sequence_if_unknown) {
            (Sequence::Duplicate(original), _) => original,
            (Sequence::Unknown, Some(expected))
                if header.producer.is_some_and(|batch| batch.base_sequence != expected) =>
            {
                let problem = format!("The batch with sequence {expected} was refused, and must be sent again first.");
                return Err(ApiError::new(ErrorCode::OutOfOrderSequenceNumber, problem));
            }
            (Sequence::Next | Sequence::Unknown, _) => {
                let epoch = partition.leader_epoch;
                leading.leadership.before_append(state.log.end_offset(), Instant::now());
                leading.wake_followers(self.id());
                self.mark_unsettled(leading);
                let appended = state.log.append(batch, epoch, now_ms);
                let written = self.after_write(state, appended)?;
                self.advance_high_watermark(state);
                written
            }
        };
        let commit = if terms.needs_commit { state.commit(written.end_offset, None)? } else { Commit(None) };
        Ok(Appended { written, log_start: state.log.start_offset(), commit })
    }

    /// The wait for all that the log holds now.
    pub fn commit_all(&self, epoch: LeaderEpoch) -> Result<Commit, ErrorCode> {
        let mut state = self.state.lock();
        let end_offset = state.log.end_offset();
        state.commit(end_offset, Some(epoch))
    }

    /// Counts `position` as the follower's progress, if it is in this epoch and its log matches, and says what to send.
    pub(crate) fn serve(
        &self,
        follower: BrokerLife,
        position: Position,
        max_bytes: usize,
        wakers: &Arc<Wakers>,
    ) -> Served {
        let (state, now) = (&mut *self.state.lock(), Instant::now());
        let Ok(leading) = lead(&mut state.role, Some(position.leader_epoch)) else { return Served::NotLeading };
        let (ours, theirs, log_end) =
            (state.log.end_of_epoch(position.end.epoch), position.end, state.log.end_offset());
        if theirs.end_offset < state.log.start_offset() {
            return Served::Mismatch(Mismatch::StartsAt(state.log.start_offset()));
        }
        if ours.epoch < theirs.epoch || ours.end_offset < theirs.end_offset {
            return Served::Mismatch(Mismatch::Diverges(ours));
        }
        if !leading.leadership.record_fetch(follower, theirs.end_offset, log_end, now) {
            return Served::NotLeading;
        }
        let may_join = |broker: BrokerLife| broker == follower && broker.is_active(&self.shared.image.borrow());
        if leading.leadership.propose_additions(state.high_watermark, now, may_join) {
            self.announce_proposal(leading);
        }
        if theirs.end_offset == log_end {
            // By session, not by follower: a dying session must not take its successor's place.
            enlist(&mut leading.parked, wakers);
        }
        self.advance_high_watermark(state);
        let high_watermark = state.high_watermark;
        if theirs.end_offset == log_end {
            return Served::Parked { high_watermark };
        }
        let range = ReadRange { from: theirs.end_offset, until: log_end, max_bytes, at_least_one: true };
        Served::Records { high_watermark, read: state.plan_read(range) }
    }

    /// Proposes to drop the followers that have lagged too long, and stays on the list while any may yet.
    pub(crate) fn review_lag(&self, now: Instant) {
        let state = &mut *self.state.lock();
        let Role::Leader(leading) = &mut state.role else { return };
        let log_end = state.log.end_offset();
        leading.is_unsettled = false;
        if leading.leadership.propose_removals(log_end, self.shared.config.max_lag, now) {
            let late = leading
                .leadership
                .proposal()
                .iter()
                .flat_map(|proposal| &proposal.remove)
                .map(|id| id.0)
                .collect::<Vec<_>>();
            tracing::warn!(
                "{}: brokers {late:?} have lagged for over replica.lag.time.max.ms, and leave the ISR",
                self.name
            );
        }
        if leading.leadership.proposal().is_some() {
            self.announce_proposal(leading);
        } else if !leading.leadership.is_settled(log_end) {
            self.mark_unsettled(leading);
        }
    }

    pub(crate) fn proposal(&self) -> Option<IsrProposal> {
        self.state.lock().leading(None).ok()?.leadership.proposal().cloned()
    }

    /// For when a broker has become active: it may be waiting at the end of the log, with no reason to fetch again.
    pub(crate) fn review_isr(&self, image: &Image) {
        self.after_isr_change(&mut self.state.lock(), image);
    }

    pub(super) fn after_isr_change(&self, state: &mut State, image: &Image) {
        self.advance_high_watermark(state);
        let Role::Leader(leading) = &mut state.role else { return };
        if leading.leadership.partition.is_under_min_isr() {
            leading.fail_waiters(ErrorCode::NotEnoughReplicasAfterAppend);
        }
        let log_end = state.log.end_offset();
        if leading.leadership.propose_additions(log_end, Instant::now(), |broker| broker.is_active(image)) {
            self.announce_proposal(leading);
        } else if !leading.leadership.is_settled(log_end) {
            self.mark_unsettled(leading);
        }
    }

    fn advance_high_watermark(&self, state: &mut State) {
        let Role::Leader(leading) = &mut state.role else { return };
        let Some(offset) = leading.leadership.high_watermark(state.log.end_offset()) else { return };
        if offset > state.high_watermark {
            leading.parked.iter().filter_map(Weak::upgrade).for_each(|wakers| wakers.committed.mark(self.id()));
            let released = leading.waiters.partition_point(|&(awaited, _)| awaited <= offset);
            // A writer that acts on this at once still finds the new high watermark, because the lock is held.
            for (_, waiter) in leading.waiters.drain(..released) {
                let _ = waiter.send(Ok(()));
            }
            self.raise_high_watermark(state, offset);
        }
    }

    fn announce_proposal(&self, leading: &mut Leading) {
        self.shared.proposing.mark(self.id());
        self.mark_unsettled(leading);
    }

    fn mark_unsettled(&self, leading: &mut Leading) {
        if !std::mem::replace(&mut leading.is_unsettled, true) {
            self.shared.unsettled.mark(self.id());
        }
    }
}

fn lead(role: &mut Role, epoch: Option<LeaderEpoch>) -> Result<&mut Leading, ErrorCode> {
    match role {
        Role::Leader(leading) if epoch.is_none_or(|epoch| epoch == leading.leadership.partition.leader_epoch) => {
            Ok(leading)
        }
        _ => Err(ErrorCode::NotLeaderOrFollower),
    }
}

impl State {
    fn commit(&mut self, offset: Offset, epoch: Option<LeaderEpoch>) -> Result<Commit, ErrorCode> {
        let leading = lead(&mut self.role, epoch)?;
        if offset <= self.high_watermark {
            return Ok(Commit(None));
        }
        if leading.leadership.partition.is_under_min_isr() {
            return Err(ErrorCode::NotEnoughReplicasAfterAppend);
        }
        // While the high watermark is stuck, those that have given up must not pile up.
        if leading.waiters.len() == leading.waiters.capacity() {
            leading.waiters.retain(|(_, waiter)| !waiter.is_closed());
        }
        let (sender, receiver) = oneshot::channel();
        leading.waiters.insert(leading.waiters.partition_point(|&(awaited, _)| awaited <= offset), (offset, sender));
        Ok(Commit(Some(receiver)))
    }
}
