//! A replica as leader: taking writes, moving the high watermark, and keeping its ISR in order.

use std::sync::Weak;

use floodmark_config::Mirroring;
use floodmark_host::{Bug, DiskResult};
use floodmark_metadata::decide::IsrProposal;
use floodmark_metadata::{MetadataImage, PartitionChangeCause};
use floodmark_storage::{AppendInfo, Log, SequenceCheck};
use floodmark_wire::records::{Batch, BatchHeader, NO_TIMESTAMP};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, NodeId, Offset, TopicId};
use tokio::time::Instant;

use super::{
    CommitWaiter, LeaderState, Replica, ReplicaEvent, ReplicaRole, ReplicaState, VerificationGuard, log_ends_of,
};
use crate::leadership::ReviewContext;

#[derive(Clone, Copy, Debug, Default)]
pub struct AppendOptions {
    /// acks=all.
    pub needs_commit: bool,
    /// The epoch in which the writer saw this replica lead, if it matters.
    pub leader_epoch: Option<LeaderEpoch>,
    /// The sequence that the batch must have if the log knows nothing of its producer.
    pub sequence_if_unknown: Option<i32>,
    /// For the first batch of a transaction.
    pub verification_guard: Option<VerificationGuard>,
}

pub struct AppendResult {
    /// For a retried batch, where it went the first time.
    pub written: AppendInfo,
    pub is_retry: bool,
    pub log_start: Offset,
    pub commit: CommitWaiter,
}

impl Replica {
    /// Appends a batch that has been validated.
    pub fn append(&self, batch: Batch, terms: AppendOptions) -> Result<AppendResult, ApiError> {
        let (host, header) = (&self.context.host, *batch.header());
        let (now_ms, state) = (host.wall_clock_ms(), &mut *self.state.lock());
        self.check_can_append(state, terms)?;
        self.check_writable(&state.log, &header)?;
        let (written, is_retry) = match (state.log.check_sequence(&header, now_ms)?, terms.sequence_if_unknown) {
            (SequenceCheck::Duplicate(original), _) if !host.planted_bugs().has(Bug::WritesRetriesAgain) => {
                host.report_to_simulator(&ReplicaEvent::Deduplicated);
                (original, true)
            }
            (SequenceCheck::UnknownProducer, Some(expected))
                if header.producer.is_some_and(|batch| batch.base_sequence != expected) =>
            {
                let problem =
                    format!("Nothing is known of this producer here, and its sequence {expected} must come first.");
                return Err(ApiError::new(ErrorCode::OutOfOrderSequenceNumber, problem));
            }
            (sequence, _) => {
                self.check_transaction(state, &header, terms.verification_guard)?;
                // A coordinator's writes are not numbered, and are bounded by its own limits.
                if sequence == SequenceCheck::UnknownProducer
                    && header.producer.is_some_and(|batch| batch.has_sequence())
                {
                    state.log.check_producer_limit(now_ms)?;
                }
                self.abort_leftover_transaction(state, &header, now_ms)?;
                (self.write_batch(state, batch, now_ms)?, false)
            }
        };
        let commit = match terms.needs_commit {
            _ if is_retry && host.planted_bugs().has(Bug::AcknowledgesRetriesAtOnce) => CommitWaiter::default(),
            true => state.commit_waiter(written.end_offset, None)?,
            false => state.local_flush_waiter(written.end_offset)?,
        };
        Ok(AppendResult { written, is_retry, log_start: state.log.start_offset(), commit })
    }

    /// Appends a mirror's batches, which have been validated, if the log ends where they begin.
    pub fn append_mirrored(&self, source: TopicId, mut batches: Vec<Batch>) -> Result<AppendResult, ApiError> {
        let (now_ms, state) = (self.context.host.wall_clock_ms(), &mut *self.state.lock());
        self.check_can_append(state, AppendOptions { needs_commit: true, ..AppendOptions::default() })?;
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
        let written = AppendInfo { base_offset, end_offset: state.log.end_offset(), max_timestamp: NO_TIMESTAMP };
        let commit = state.commit_waiter(written.end_offset, None)?;
        Ok(AppendResult { written, is_retry: false, log_start: state.log.start_offset(), commit })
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

    pub(super) fn check_can_append(&self, state: &mut ReplicaState, terms: AppendOptions) -> Result<(), ApiError> {
        let leading = state.role.as_leader_mut(terms.leader_epoch)?;
        let partition = &leading.leadership.partition;
        let (code, problem) = if leading.is_isolated {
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

    pub(super) fn write_batch(
        &self,
        state: &mut ReplicaState,
        batch: Batch,
        now_ms: i64,
    ) -> Result<AppendInfo, ApiError> {
        self.extend_log(state, |log, epoch| log.append(batch, epoch, now_ms))
    }

    fn extend_log<T>(
        &self,
        state: &mut ReplicaState,
        append: impl FnOnce(&mut Log, LeaderEpoch) -> DiskResult<T>,
    ) -> Result<T, ApiError> {
        let leading = state.role.as_leader_mut(None)?;
        leading.leadership.before_append(state.log.end_offset(), Instant::now());
        leading.wake_followers(self.id());
        self.mark_for_review(leading);
        let appended = append(&mut state.log, leading.leadership.partition.leader_epoch);
        let written = self.after_write(state, appended)?;
        self.advance_leader(state);
        Ok(written)
    }

    /// The wait for all that the log holds now.
    pub fn commit_waiter_for_log_end(&self, epoch: LeaderEpoch) -> Result<CommitWaiter, ErrorCode> {
        let mut state = self.state.lock();
        let end_offset = state.log.end_offset();
        state.commit_waiter(end_offset, Some(epoch))
    }

    /// The epoch in which this replica leads, if it does, and the wait for its followers to confirm that. There is no
    /// such wait if a replica outside the ISR could have been elected.
    pub(crate) fn start_leadership_check(
        &self,
        image: &MetadataImage,
    ) -> Option<(LeaderEpoch, Option<impl Future<Output = Result<(), ErrorCode>> + use<>>)> {
        let mut state = self.state.lock();
        let leading = state.role.as_leader_mut(None).ok()?;
        let partition = leading.leadership.partition.clone();
        let has_outsiders = partition.in_sync_replicas.len() < partition.replicas.len();
        if has_outsiders
            && (partition.is_under_min_isr() || image.allows_unclean_election(self.id().topic, &partition.replicas))
        {
            return Some((partition.leader_epoch, None));
        }
        leading.leadership.directives.leadership_check += 1;
        let answered = leading.leadership_check_waiters.add(leading.leadership.directives.leadership_check);
        leading.wake_followers(self.id());
        self.advance_leader(&mut state);
        Some((partition.leader_epoch, Some(answered.wait())))
    }

    /// Makes the proposals that time calls for, and stays on the list while it may yet call for any.
    pub(crate) fn review(&self, scene: &ReviewContext<'_>) {
        let state = &mut *self.state.lock();
        let (own, cannot_write) = (log_ends_of(&state.log), self.cannot_write(state));
        let ReplicaRole::Leader(leading) = &mut state.role else { return };
        (leading.is_marked_for_review, leading.is_isolated) = (false, leading.leadership.is_isolated(own, scene));
        if leading.is_isolated {
            leading.commit_waiters.fail(ErrorCode::NotLeaderOrFollower);
        }
        let cause = leading.leadership.review(own, state.high_watermark, cannot_write, scene);
        match leading.leadership.proposal() {
            Some(proposal) => {
                cause.inspect(|_| self.log_proposal(proposal));
                self.queue_proposal(leading);
            }
            None if leading.leadership.needs_no_review(own) => {}
            None => self.mark_for_review(leading),
        }
    }

    fn log_proposal(&self, IsrProposal { remove, successor, cause, .. }: &IsrProposal) {
        let (name, successor) = (&self.name, NodeId::to_wire(*successor));
        match cause {
            PartitionChangeCause::LeaderCannotWrite => {
                tracing::warn!("{name} cannot be written here, and goes to broker {successor}")
            }
            PartitionChangeCause::NoFollowerResponds => {
                tracing::warn!("{name} hears from no follower, and goes to broker {successor}")
            }
            PartitionChangeCause::FollowersLag => {
                let late: Vec<_> = remove.iter().map(|id| id.0).collect();
                tracing::warn!("{name}: brokers {late:?} do not keep up, and leave the ISR");
            }
            _ => {}
        }
    }

    pub(crate) fn proposal(&self) -> Option<IsrProposal> {
        self.state.lock().as_leader(None).ok()?.leadership.proposal().cloned()
    }

    /// For when a broker has become active: it may be waiting at the end of the log, with no reason to fetch again.
    pub(crate) fn review_isr(&self, image: &MetadataImage) {
        self.after_isr_change(&mut self.state.lock(), image);
    }

    pub(super) fn after_isr_change(&self, state: &mut ReplicaState, image: &MetadataImage) {
        let ReplicaRole::Leader(leading) = &mut state.role else { return };
        leading.leadership.wants_durability = state.log.config().is_durable();
        leading.leadership.flush_messages = state.log.config().flush_messages;
        if leading.leadership.partition.is_under_min_isr() {
            leading.commit_waiters.fail(ErrorCode::NotEnoughReplicasAfterAppend);
            // Those that have just left may be elected, and have not answered.
            leading.leadership_check_waiters.fail(ErrorCode::NotEnoughReplicas);
        }
        self.advance_leader(state);
        let (own, ReplicaRole::Leader(leading)) = (log_ends_of(&state.log), &mut state.role) else { return };
        if leading.leadership.propose_additions(own.end, Instant::now(), |broker| broker.is_active(image)) {
            self.queue_proposal(leading);
        } else if !leading.leadership.needs_no_review(own) {
            self.mark_for_review(leading);
        }
    }

    /// Acts on whatever has changed in the log, the followers or the settings.
    pub(super) fn advance_leader(&self, state: &mut ReplicaState) {
        if let ReplicaRole::Leader(leading) = &state.role {
            let expired_end = leading.leadership.expired_by_all(state.expired_end);
            self.delete_before(state, expired_end);
        }
        let (own, ReplicaRole::Leader(leading)) = (log_ends_of(&state.log), &mut state.role) else { return };
        let cleaned = state.log.flushed_cleaned_offsets();
        let demands_sync = leading.leadership.update_flush_directive(own);
        let demands_cleaning = leading.leadership.update_cleaning_directives(state.log.deleted_end(), cleaned);
        if demands_sync || demands_cleaning {
            leading.wake_followers(self.id());
        }
        leading.flush_waiters.release(own.flushed_end);
        leading.deletion_waiters.release(leading.leadership.lowest_stored_log_start(cleaned));
        leading.leadership_check_waiters.release(leading.leadership.confirmed_leadership_check());
        if let Some(offset) = leading.leadership.high_watermark(own).filter(|&offset| offset > state.high_watermark) {
            leading
                .parked_sessions
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|wakers| wakers.committed.mark(self.id()));
            self.raise_high_watermark(state, offset);
            // Only now, so that no record is acknowledged before its commit point is written.
            if let ReplicaRole::Leader(leading) = &mut state.role {
                leading.commit_waiters.release(offset);
            }
        }
        self.start_flush_if_directed(state);
    }

    pub(super) fn queue_proposal(&self, leading: &mut LeaderState) {
        self.context.pending_proposals.mark(self.id());
        self.mark_for_review(leading);
    }

    fn mark_for_review(&self, leading: &mut LeaderState) {
        if !std::mem::replace(&mut leading.is_marked_for_review, true) {
            self.context.needs_review.mark(self.id());
        }
    }
}

impl ReplicaState {
    pub(super) fn commit_waiter(
        &mut self,
        offset: Offset,
        epoch: Option<LeaderEpoch>,
    ) -> Result<CommitWaiter, ErrorCode> {
        let leading = self.role.as_leader_mut(epoch)?;
        match offset <= self.high_watermark {
            true => Ok(CommitWaiter::default()),
            false if leading.leadership.partition.is_under_min_isr() => Err(ErrorCode::NotEnoughReplicasAfterAppend),
            false => Ok(leading.commit_waiters.add(offset)),
        }
    }

    /// With acks=1, a write waits only for a sync that `flush.messages` has called for.
    fn local_flush_waiter(&mut self, offset: Offset) -> Result<CommitWaiter, ErrorCode> {
        let leading = self.role.as_leader_mut(None)?;
        let is_owed = self.log.flushed_records_end() < offset && offset <= leading.leadership.flush_messages_end;
        Ok(if is_owed { leading.flush_waiters.add(offset) } else { CommitWaiter::default() })
    }
}
