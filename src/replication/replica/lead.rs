//! A replica in the leader role: appending producers' batches, advancing the high watermark, and proposing ISR changes.

use std::sync::Weak;

use floodmark_bugs::Bug;
use floodmark_config::Mirroring;
use floodmark_host::DiskResult;
use floodmark_metadata::decide::IsrProposal;
use floodmark_metadata::{MetadataImage, PartitionChangeCause};
use floodmark_storage::{AppendInfo, Log, SequenceCheck};
use floodmark_wire::records::{Batch, BatchHeader, NO_TIMESTAMP};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, NodeId, Offset, TopicId};
use tokio::time::Instant;

use super::{LeaderState, Replica, ReplicaEvent, ReplicaRole, ReplicaState, VerificationGuard, Waiter, log_ends_of};
use crate::leadership::ReviewContext;

/// The conditions under which a batch is appended.
#[derive(Clone, Copy, Debug, Default)]
pub struct AppendOptions {
    /// Whether the writer waits for the batch to be committed, as with acks=all.
    pub needs_commit: bool,
    /// If set, the append fails unless this replica leads in exactly this epoch.
    pub leader_epoch: Option<LeaderEpoch>,
    /// The sequence that the batch must have if the log knows nothing of its producer.
    pub sequence_if_unknown: Option<i32>,
    /// The transaction coordinator's confirmation, which the first batch of a transaction needs.
    pub verification_guard: Option<VerificationGuard>,
}

/// The outcome of a successful append.
pub struct AppendResult {
    /// Where the batch is in the log. For a retried batch, this is where it went the first time.
    pub written: AppendInfo,
    pub is_retry: bool,
    pub log_start: Offset,
    /// Completes when the write may be acknowledged.
    pub commit: Waiter,
}

impl Replica {
    /// Appends a batch that has been validated. A batch that an idempotent producer has retried is not written again,
    /// but its acknowledgement still waits for the original to be committed.
    pub fn append(&self, batch: Batch, options: AppendOptions) -> Result<AppendResult, ApiError> {
        let host = &self.context.host;
        let header = *batch.header();
        let now_ms = host.wall_clock_ms();
        let state = &mut *self.state.lock();
        self.check_can_append(state, options)?;
        self.check_writable(&state.log, &header)?;
        let sequence_check = state.log.check_sequence(&header, now_ms)?;
        let (written, is_retry) = match (sequence_check, options.sequence_if_unknown) {
            (SequenceCheck::Duplicate(original), _) if !host.planted_bugs().has(Bug::WritesRetriesAgain) => {
                host.report_to_simulator(&ReplicaEvent::Deduplicated);
                (original, true)
            }
            (SequenceCheck::UnknownProducer, Some(expected))
                if header.producer.is_some_and(|producer| producer.base_sequence != expected) =>
            {
                let problem = format!(
                    "This partition does not know the producer, so its first batch must have the sequence \
                         {expected}."
                );
                return Err(ApiError::new(ErrorCode::OutOfOrderSequenceNumber, problem));
            }
            (sequence, _) => {
                self.check_transaction(state, &header, options.verification_guard)?;
                // A coordinator's writes have no sequence, and are bounded by the coordinator's own limits.
                if sequence == SequenceCheck::UnknownProducer
                    && header.producer.is_some_and(|producer| producer.has_sequence())
                {
                    state.log.check_producer_limit(now_ms)?;
                }
                self.abort_leftover_transaction(state, &header, now_ms)?;
                (self.write_batch(state, batch, now_ms)?, false)
            }
        };
        let commit = if is_retry && host.planted_bugs().has(Bug::AcknowledgesRetriesAtOnce) {
            Waiter::default()
        } else if options.needs_commit {
            state.commit_waiter(written.end_offset, None)?
        } else {
            state.local_flush_waiter(written.end_offset)?
        };
        Ok(AppendResult { written, is_retry, log_start: state.log.start_offset(), commit })
    }

    /// Appends validated batches that a mirror has copied from the topic `source`. They keep their offsets, so the log
    /// must end exactly where they begin.
    pub fn append_mirrored(&self, source: TopicId, mut batches: Vec<Batch>) -> Result<AppendResult, ApiError> {
        let now_ms = self.context.host.wall_clock_ms();
        let state = &mut *self.state.lock();
        self.check_can_append(state, AppendOptions { needs_commit: true, ..AppendOptions::default() })?;
        if state.log.config().mirroring != Mirroring::From(source) {
            let problem = format!("{} is not a mirror of the topic {source}.", self.name);
            return Err(ApiError::new(ErrorCode::PolicyViolation, problem));
        }
        let base_offset = state.log.end_offset();
        if let Some(expected) = batches.first().map(|first| first.header().base_offset)
            && expected != base_offset
        {
            let problem = format!("{} ends at offset {base_offset}, and not at {expected}.", self.name);
            return Err(ApiError::new(ErrorCode::OffsetOutOfRange, problem));
        }
        self.extend_log(state, |log, epoch| log.append_all(&mut batches, epoch, now_ms))?;
        let written = AppendInfo { base_offset, end_offset: state.log.end_offset(), max_timestamp: NO_TIMESTAMP };
        let commit = state.commit_waiter(written.end_offset, None)?;
        Ok(AppendResult { written, is_retry: false, log_start: state.log.start_offset(), commit })
    }

    /// Checks that the topic's settings let a producer write this batch.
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

    /// Checks that this replica leads, is not isolated, and has enough in-sync replicas for an acks=all write.
    pub(super) fn check_can_append(&self, state: &mut ReplicaState, options: AppendOptions) -> Result<(), ApiError> {
        let leader = state.role.as_leader_mut(options.leader_epoch)?;
        let partition = &leader.leadership.partition;
        if leader.cannot_commit {
            let problem =
                format!("The leader of {} has lost contact with a follower and with the controller.", self.name);
            return Err(ApiError::new(ErrorCode::NotLeaderOrFollower, problem));
        }
        if options.needs_commit && partition.is_under_min_isr() {
            let size = partition.in_sync_replicas.len();
            let min = partition.min_isr;
            let problem = format!("The ISR of {} has {size} replica(s), and min.insync.replicas is {min}.", self.name);
            return Err(ApiError::new(ErrorCode::NotEnoughReplicas, problem));
        }
        Ok(())
    }

    pub(super) fn write_batch(
        &self,
        state: &mut ReplicaState,
        batch: Batch,
        now_ms: i64,
    ) -> Result<AppendInfo, ApiError> {
        self.extend_log(state, |log, epoch| log.append(batch, epoch, now_ms))
    }

    /// Runs `append` on the log with the current leader epoch. Every write by a leader goes through here.
    fn extend_log<T>(
        &self,
        state: &mut ReplicaState,
        append: impl FnOnce(&mut Log, LeaderEpoch) -> DiskResult<T>,
    ) -> Result<T, ApiError> {
        let leader = state.role.as_leader_mut(None)?;
        leader.leadership.before_append(state.log.end_offset(), Instant::now());
        // The sessions need this replica's lock to read, so they will see the records that are appended below.
        leader.wake_followers(self.id());
        self.mark_for_review(leader);
        let appended = append(&mut state.log, leader.leadership.partition.leader_epoch);
        let written = self.after_write(state, appended)?;
        self.advance_leader(state);
        Ok(written)
    }

    /// Returns a waiter that completes when all that the log holds now is committed in `epoch`.
    pub fn commit_waiter_for_log_end(&self, epoch: LeaderEpoch) -> Result<Waiter, ErrorCode> {
        let mut state = self.state.lock();
        let end_offset = state.log.end_offset();
        state.commit_waiter(end_offset, Some(epoch))
    }

    /// Starts a leadership check (see `leadership_check.rs`). Returns the epoch in which this replica leads, and a
    /// future that completes when the followers have confirmed it. `None` if the replica is not the leader.
    ///
    /// There is no future if a replica outside the ISR could have been elected, since the ISR's confirmation would then
    /// prove nothing.
    pub(crate) fn start_leadership_check(
        &self,
        image: &MetadataImage,
    ) -> Option<(LeaderEpoch, Option<impl Future<Output = Result<(), ErrorCode>> + use<>>)> {
        let mut state = self.state.lock();
        let leader = state.role.as_leader_mut(None).ok()?;
        let partition = leader.leadership.partition.clone();
        let has_replicas_outside_isr = partition.in_sync_replicas.len() < partition.replicas.len();
        if has_replicas_outside_isr
            && (partition.is_under_min_isr() || image.allows_unclean_election(self.id().topic, &partition.replicas))
        {
            return Some((partition.leader_epoch, None));
        }
        leader.leadership.directives.leadership_check += 1;
        let waiter = leader.leadership_check_waiters.add(leader.leadership.directives.leadership_check);
        leader.wake_followers(self.id());
        self.advance_leader(&mut state);
        Some((partition.leader_epoch, Some(waiter.wait())))
    }

    /// Makes any ISR proposal that the passing of time calls for, and queues the outstanding one to be sent again. The
    /// replica stays marked for review for as long as a later review might change something.
    pub(crate) fn review(&self, context: &ReviewContext<'_>) {
        let state = &mut *self.state.lock();
        let leader_ends = log_ends_of(&state.log);
        let cannot_write = self.cannot_write(state);
        let ReplicaRole::Leader(leader) = &mut state.role else { return };
        leader.is_marked_for_review = false;
        leader.cannot_commit = leader.leadership.cannot_commit(leader_ends, context);
        if leader.cannot_commit {
            leader.commit_waiters.fail(ErrorCode::NotLeaderOrFollower);
        }
        let is_new_proposal =
            leader.leadership.review(leader_ends, state.high_watermark, cannot_write, context).is_some();
        match leader.leadership.proposal() {
            Some(proposal) => {
                if is_new_proposal {
                    self.log_proposal(proposal);
                }
                self.queue_proposal(leader);
            }
            None if leader.leadership.needs_no_review(leader_ends) => {}
            None => self.mark_for_review(leader),
        }
    }

    fn log_proposal(&self, IsrProposal { remove, successor, cause, .. }: &IsrProposal) {
        let name = &self.name;
        let successor = NodeId::to_wire(*successor);
        match cause {
            PartitionChangeCause::LeaderCannotWrite => {
                tracing::warn!("{name} cannot be written on this broker, so its leadership goes to broker {successor}")
            }
            PartitionChangeCause::NoFollowerResponds => {
                tracing::warn!("no follower of {name} responds, so its leadership goes to broker {successor}")
            }
            PartitionChangeCause::FollowersLag => {
                let late: Vec<_> = remove.iter().map(|id| id.0).collect();
                tracing::warn!("{name}: brokers {late:?} do not keep up, and leave the ISR");
            }
            _ => {}
        }
    }

    /// The outstanding ISR proposal, if this replica leads and has one.
    pub(crate) fn proposal(&self) -> Option<IsrProposal> {
        self.state.lock().as_leader(None).ok()?.leadership.proposal().cloned()
    }

    /// Looks for followers that can join the ISR. Call it when a broker has become active: that broker's replica may
    /// already be waiting at the end of the log, with no reason to fetch again.
    pub(crate) fn review_isr(&self, image: &MetadataImage) {
        self.after_isr_change(&mut self.state.lock(), image);
    }

    /// Brings a leader into line with its partition metadata and settings, and proposes any follower that can now join.
    pub(super) fn after_isr_change(&self, state: &mut ReplicaState, image: &MetadataImage) {
        let ReplicaRole::Leader(leader) = &mut state.role else { return };
        leader.leadership.requires_flush = state.log.config().requires_flush();
        leader.leadership.flush_messages = state.log.config().flush_messages;
        if leader.leadership.partition.is_under_min_isr() {
            leader.commit_waiters.fail(ErrorCode::NotEnoughReplicasAfterAppend);
            // The replicas that have just left the ISR can still be elected, and have not confirmed the check.
            leader.leadership_check_waiters.fail(ErrorCode::NotEnoughReplicas);
        }
        self.advance_leader(state);
        let leader_ends = log_ends_of(&state.log);
        let ReplicaRole::Leader(leader) = &mut state.role else { return };
        if leader.leadership.propose_additions(leader_ends.end, Instant::now(), |broker| broker.is_active(image)) {
            self.queue_proposal(leader);
        } else if !leader.leadership.needs_no_review(leader_ends) {
            self.mark_for_review(leader);
        }
    }

    /// Acts on whatever has changed in the log, the followers' positions or the settings. It applies retention, updates
    /// the directives, advances the high watermark, and completes the waiters that are satisfied.
    pub(super) fn advance_leader(&self, state: &mut ReplicaState) {
        if let ReplicaRole::Leader(leader) = &state.role {
            let expired_end = leader.leadership.expired_by_all(state.expired_end);
            self.delete_before(state, expired_end);
        }
        let leader_ends = log_ends_of(&state.log);
        let ReplicaRole::Leader(leader) = &mut state.role else { return };
        let cleaned = state.log.flushed_cleaned_offsets();
        let has_new_flush_directive = leader.leadership.update_flush_directive(leader_ends);
        let has_new_cleaning_directive = leader.leadership.update_cleaning_directives(state.log.deleted_end(), cleaned);
        if has_new_flush_directive || has_new_cleaning_directive {
            leader.wake_followers(self.id());
        }
        leader.flush_waiters.release(leader_ends.flushed_end);
        leader.deletion_waiters.release(leader.leadership.lowest_stored_log_start(cleaned));
        leader.leadership_check_waiters.release(leader.leadership.confirmed_leadership_check());
        if let Some(offset) = leader.leadership.high_watermark(leader_ends)
            && offset > state.high_watermark
        {
            for session in leader.parked_sessions.iter().filter_map(Weak::upgrade) {
                session.committed.mark(self.id());
            }
            self.raise_high_watermark(state, offset);
            // This comes last, so that no record is acknowledged before its commit point has been written.
            if let ReplicaRole::Leader(leader) = &mut state.role {
                leader.commit_waiters.release(offset);
            }
        }
        self.start_flush_if_directed(state);
    }

    /// Has the outstanding proposal sent to the controller, and sent again by each review until it is resolved.
    pub(super) fn queue_proposal(&self, leader: &mut LeaderState) {
        self.context.pending_proposals.mark(self.id());
        self.mark_for_review(leader);
    }

    fn mark_for_review(&self, leader: &mut LeaderState) {
        if !leader.is_marked_for_review {
            leader.is_marked_for_review = true;
            self.context.needs_review.mark(self.id());
        }
    }
}

impl ReplicaState {
    /// Returns a waiter that completes when the high watermark reaches `offset`.
    pub(super) fn commit_waiter(&mut self, offset: Offset, epoch: Option<LeaderEpoch>) -> Result<Waiter, ErrorCode> {
        let leader = self.role.as_leader_mut(epoch)?;
        if offset <= self.high_watermark {
            Ok(Waiter::default())
        } else if leader.leadership.partition.is_under_min_isr() {
            Err(ErrorCode::NotEnoughReplicasAfterAppend)
        } else {
            Ok(leader.commit_waiters.add(offset))
        }
    }

    /// Returns the waiter for an acks=1 write that ends at `offset`. Such a write waits only if `flush.messages` has
    /// called for a flush that covers it, and then only for the leader's own flush.
    fn local_flush_waiter(&mut self, offset: Offset) -> Result<Waiter, ErrorCode> {
        let leader = self.role.as_leader_mut(None)?;
        let is_owed = self.log.flushed_records_end() < offset && offset <= leader.leadership.flush_messages_end;
        Ok(if is_owed { leader.flush_waiters.add(offset) } else { Waiter::default() })
    }
}
