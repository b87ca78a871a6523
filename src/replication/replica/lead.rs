//! A replica as leader: taking writes, moving the high watermark, and keeping its ISR in order.

use std::sync::Weak;

use floodmark_config::Mirroring;
use floodmark_host::{Bug, DiskResult};
use floodmark_metadata::decide::IsrProposal;
use floodmark_metadata::{Cause, Image};
use floodmark_storage::{Log, Sequence, Written};
use floodmark_wire::records::{Batch, BatchHeader, NO_TIMESTAMP};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, NodeId, Offset, TopicId};
use tokio::time::Instant;

use super::{Commit, Event, Leading, Replica, Role, State, Warrant, reach_of};
use crate::leadership::Scene;

#[derive(Clone, Copy, Debug, Default)]
pub struct WriteTerms {
    /// acks=all.
    pub needs_commit: bool,
    /// The epoch in which the writer saw this replica lead, if it matters.
    pub leader_epoch: Option<LeaderEpoch>,
    /// The sequence that the batch must have if the log knows nothing of its producer.
    pub sequence_if_unknown: Option<i32>,
    /// For the first batch of a transaction.
    pub warrant: Option<Warrant>,
}

pub struct Appended {
    /// For a retried batch, where it went the first time.
    pub written: Written,
    pub is_retry: bool,
    pub log_start: Offset,
    pub commit: Commit,
}

impl Replica {
    /// Appends a batch that has been validated.
    pub fn append(&self, batch: Batch, terms: WriteTerms) -> Result<Appended, ApiError> {
        let (host, header) = (&self.shared.host, *batch.header());
        let (now_ms, state) = (host.wall_clock_ms(), &mut *self.state.lock());
        self.check_terms(state, terms)?;
        self.check_writable(&state.log, &header)?;
        let (written, is_retry) = match (state.log.check_sequence(&header, now_ms)?, terms.sequence_if_unknown) {
            (Sequence::Duplicate(original), _) if !host.planted().has(Bug::WritesRetriesAgain) => {
                host.witness(&Event::Deduplicated);
                (original, true)
            }
            (Sequence::Unknown, Some(expected))
                if header.producer.is_some_and(|batch| batch.base_sequence != expected) =>
            {
                let problem =
                    format!("Nothing is known of this producer here, and its sequence {expected} must come first.");
                return Err(ApiError::new(ErrorCode::OutOfOrderSequenceNumber, problem));
            }
            (sequence, _) => {
                self.check_transaction(state, &header, terms.warrant)?;
                // A coordinator's writes are not numbered, and are bounded by its own limits.
                if sequence == Sequence::Unknown && header.producer.is_some_and(|batch| batch.is_numbered()) {
                    state.log.make_room_for_producer(now_ms)?;
                }
                self.abort_leftover(state, &header, now_ms)?;
                (self.write(state, batch, now_ms)?, false)
            }
        };
        let commit = match terms.needs_commit {
            _ if is_retry && host.planted().has(Bug::AcknowledgesRetriesAtOnce) => Commit::default(),
            true => state.commit(written.end_offset, None)?,
            false => state.own_sync(written.end_offset)?,
        };
        Ok(Appended { written, is_retry, log_start: state.log.start_offset(), commit })
    }

    /// Appends a mirror's batches, which have been validated, if the log ends where they begin.
    pub fn append_mirrored(&self, source: TopicId, mut batches: Vec<Batch>) -> Result<Appended, ApiError> {
        let (now_ms, state) = (self.shared.host.wall_clock_ms(), &mut *self.state.lock());
        self.check_terms(state, WriteTerms { needs_commit: true, ..WriteTerms::default() })?;
        if state.log.config().mirroring != Mirroring::From(source) {
            let problem = format!("{} is no mirror of the topic {source}.", self.name);
            return Err(ApiError::new(ErrorCode::PolicyViolation, problem));
        }
        let base_offset = state.log.end_offset();
        if let Some(expected) = batches.first().map(|first| first.header().base_offset).filter(|&at| at != base_offset)
        {
            let problem = format!("{} ends at offset {base_offset}, and not at {expected}.", self.name);
            return Err(ApiError::new(ErrorCode::OffsetOutOfRange, problem));
        }
        self.extend_log(state, |log, epoch| log.append_all(&mut batches, epoch, now_ms))?;
        let written = Written { base_offset, end_offset: state.log.end_offset(), max_timestamp: NO_TIMESTAMP };
        let commit = state.commit(written.end_offset, None)?;
        Ok(Appended { written, is_retry: false, log_start: state.log.start_offset(), commit })
    }

    fn check_writable(&self, log: &Log, header: &BatchHeader) -> Result<(), ApiError> {
        let segment_bytes = log.config().segment_bytes;
        if let Mirroring::From(_) = log.config().mirroring {
            let problem = format!("{} is a mirror, and read-only until `floodmark mirror promote`.", self.name.topic);
            return Err(ApiError::new(ErrorCode::PolicyViolation, problem));
        }
        if header.size as u64 > segment_bytes {
            let problem = format!("The batch has {} bytes, and segment.bytes is {segment_bytes}.", header.size);
            return Err(ApiError::new(ErrorCode::RecordListTooLarge, problem));
        }
        Ok(())
    }

    pub(super) fn check_terms(&self, state: &mut State, terms: WriteTerms) -> Result<(), ApiError> {
        let leading = state.role.lead(terms.leader_epoch)?;
        let partition = &leading.leadership.partition;
        let (code, problem) = if leading.is_stranded {
            (
                ErrorCode::NotLeaderOrFollower,
                format!("The leader of {} has lost a follower and the controller.", self.name),
            )
        } else if terms.needs_commit && partition.is_under_min_isr() {
            let (size, min) = (partition.in_sync_replicas.len(), partition.min_isr);
            let problem = format!("The ISR of {} has {size} replica(s), and min.insync.replicas is {min}.", self.name);
            (ErrorCode::NotEnoughReplicas, problem)
        } else {
            return Ok(());
        };
        Err(ApiError::new(code, problem))
    }

    pub(super) fn write(&self, state: &mut State, batch: Batch, now_ms: i64) -> Result<Written, ApiError> {
        self.extend_log(state, |log, epoch| log.append(batch, epoch, now_ms))
    }

    fn extend_log<T>(
        &self,
        state: &mut State,
        append: impl FnOnce(&mut Log, LeaderEpoch) -> DiskResult<T>,
    ) -> Result<T, ApiError> {
        let leading = state.role.lead(None)?;
        leading.leadership.before_append(state.log.end_offset(), Instant::now());
        leading.wake_followers(self.id());
        self.mark_unsettled(leading);
        let appended = append(&mut state.log, leading.leadership.partition.leader_epoch);
        let written = self.after_write(state, appended)?;
        self.advance(state);
        Ok(written)
    }

    /// The wait for all that the log holds now.
    pub fn commit_all(&self, epoch: LeaderEpoch) -> Result<Commit, ErrorCode> {
        let mut state = self.state.lock();
        let end_offset = state.log.end_offset();
        state.commit(end_offset, Some(epoch))
    }

    /// The epoch in which this replica leads, if it does, and the wait for its followers to confirm that. There is no
    /// such wait if a replica outside the ISR could have been elected.
    pub(crate) fn call_roll(
        &self,
        image: &Image,
    ) -> Option<(LeaderEpoch, Option<impl Future<Output = Result<(), ErrorCode>> + use<>>)> {
        let mut state = self.state.lock();
        let leading = state.role.lead(None).ok()?;
        let partition = leading.leadership.partition.clone();
        let has_outsiders = partition.in_sync_replicas.len() < partition.replicas.len();
        if has_outsiders
            && (partition.is_under_min_isr() || image.allows_unclean_election(self.id().topic, &partition.replicas))
        {
            return Some((partition.leader_epoch, None));
        }
        leading.leadership.demands.roll_call += 1;
        let answered = leading.roll_calls.add(leading.leadership.demands.roll_call);
        leading.wake_followers(self.id());
        self.advance(&mut state);
        Some((partition.leader_epoch, Some(answered.wait())))
    }

    /// Makes the proposals that time calls for, and stays on the list while it may yet call for any.
    pub(crate) fn review(&self, scene: &Scene<'_>) {
        let state = &mut *self.state.lock();
        let (own, cannot_write) = (reach_of(&state.log), self.cannot_write(state));
        let Role::Leader(leading) = &mut state.role else { return };
        (leading.is_unsettled, leading.is_stranded) = (false, leading.leadership.is_stranded(own, scene));
        if leading.is_stranded {
            leading.commits.fail(ErrorCode::NotLeaderOrFollower);
        }
        let cause = leading.leadership.review(own, state.high_watermark, cannot_write, scene);
        match leading.leadership.proposal() {
            Some(proposal) => {
                cause.inspect(|_| self.explain(proposal));
                self.announce_proposal(leading);
            }
            None if leading.leadership.is_settled(own) => {}
            None => self.mark_unsettled(leading),
        }
    }

    fn explain(&self, IsrProposal { remove, successor, cause, .. }: &IsrProposal) {
        let (name, successor) = (&self.name, NodeId::to_wire(*successor));
        match cause {
            Cause::LeaderCannotWrite => tracing::warn!("{name} cannot be written here, and goes to broker {successor}"),
            Cause::NoFollowerIsHeard => tracing::warn!("{name} hears from no follower, and goes to broker {successor}"),
            Cause::FollowersLag => {
                let late: Vec<_> = remove.iter().map(|id| id.0).collect();
                tracing::warn!("{name}: brokers {late:?} do not keep up, and leave the ISR");
            }
            _ => {}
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
        let Role::Leader(leading) = &mut state.role else { return };
        leading.leadership.wants_durability = state.log.config().is_durable();
        leading.leadership.flush_messages = state.log.config().flush_messages;
        if leading.leadership.partition.is_under_min_isr() {
            leading.commits.fail(ErrorCode::NotEnoughReplicasAfterAppend);
            // Those that have just left may be elected, and have not answered.
            leading.roll_calls.fail(ErrorCode::NotEnoughReplicas);
        }
        self.advance(state);
        let (own, Role::Leader(leading)) = (reach_of(&state.log), &mut state.role) else { return };
        if leading.leadership.propose_additions(own.end, Instant::now(), |broker| broker.is_active(image)) {
            self.announce_proposal(leading);
        } else if !leading.leadership.is_settled(own) {
            self.mark_unsettled(leading);
        }
    }

    /// Acts on whatever has changed in the log, the followers or the settings.
    pub(super) fn advance(&self, state: &mut State) {
        if let Role::Leader(leading) = &state.role {
            let expired_end = leading.leadership.expired_by_all(state.expired_end);
            self.delete_before(state, expired_end);
        }
        let (own, Role::Leader(leading)) = (reach_of(&state.log), &mut state.role) else { return };
        let cleaned = state.log.durably_cleaned();
        let demands_sync = leading.leadership.demand_sync(own);
        let demands_cleaning = leading.leadership.demand_cleaning(state.log.deleted_end(), cleaned);
        if demands_sync || demands_cleaning {
            leading.wake_followers(self.id());
        }
        leading.syncs.release(own.durable_end);
        leading.deletions.release(leading.leadership.stored_start(cleaned));
        leading.roll_calls.release(leading.leadership.roll_call_answered());
        if let Some(offset) = leading.leadership.high_watermark(own).filter(|&offset| offset > state.high_watermark) {
            leading.parked.iter().filter_map(Weak::upgrade).for_each(|wakers| wakers.committed.mark(self.id()));
            self.raise_high_watermark(state, offset);
            // Only now, so that no record is acknowledged before its commit point is written.
            if let Role::Leader(leading) = &mut state.role {
                leading.commits.release(offset);
            }
        }
        self.meet_sync_demand(state);
    }

    pub(super) fn announce_proposal(&self, leading: &mut Leading) {
        self.shared.proposing.mark(self.id());
        self.mark_unsettled(leading);
    }

    fn mark_unsettled(&self, leading: &mut Leading) {
        if !std::mem::replace(&mut leading.is_unsettled, true) {
            self.shared.unsettled.mark(self.id());
        }
    }
}

impl State {
    pub(super) fn commit(&mut self, offset: Offset, epoch: Option<LeaderEpoch>) -> Result<Commit, ErrorCode> {
        let leading = self.role.lead(epoch)?;
        match offset <= self.high_watermark {
            true => Ok(Commit::default()),
            false if leading.leadership.partition.is_under_min_isr() => Err(ErrorCode::NotEnoughReplicasAfterAppend),
            false => Ok(leading.commits.add(offset)),
        }
    }

    /// With acks=1, a write waits only for a sync that `flush.messages` has called for.
    fn own_sync(&mut self, offset: Offset) -> Result<Commit, ErrorCode> {
        let leading = self.role.lead(None)?;
        let is_owed = self.log.synced_records_end() < offset && offset <= leading.leadership.flush_through;
        Ok(if is_owed { leading.syncs.add(offset) } else { Commit::default() })
    }
}
