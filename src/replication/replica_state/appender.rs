//! A leader's checks on what clients write: the topic's settings, the size of the ISR, and each producer's sequence
//! and transaction.

use floodmark_bugs::Bug;
use floodmark_config::Mirroring;
use floodmark_storage::{AppendInfo, SequenceCheck};
use floodmark_wire::records::{Batch, BatchHeader, NO_TIMESTAMP, TransactionMarker};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, Offset, TopicId};

use super::transactions::leftover_abort_marker;
use super::{Effect, EventContext, Leader, LocalLog, Milestone, ReplicaEvent, ReplicaState, VerificationGuard};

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
pub struct Appended {
    /// Where the batch is in the log. For a retried batch, this is where it went the first time.
    pub written: AppendInfo,
    pub is_retry: bool,
    /// What the acknowledgement must wait for, if anything.
    pub milestone: Option<Milestone>,
}

/// A leader that has agreed to take one write.
pub struct Appender<'a> {
    leader: &'a mut Leader,
    local: &'a mut LocalLog,
    options: AppendOptions,
    context: &'a mut EventContext,
}

impl<'a> Appender<'a> {
    /// Checks that the replica leads, is not isolated, and has enough in-sync replicas for an acks=all write.
    pub fn new(
        state: &'a mut ReplicaState,
        options: AppendOptions,
        context: &'a mut EventContext,
    ) -> Result<Self, ApiError> {
        let (leader, local) = state.leader_mut(options.leader_epoch)?;
        let name = local.log.name();
        if leader.cannot_commit() {
            let problem = format!("The leader of {name} has lost contact with a follower and with the controller.");
            return Err(ApiError::new(ErrorCode::NotLeaderOrFollower, problem));
        }
        let partition = &leader.leadership.partition;
        if options.needs_commit && partition.is_under_min_isr() {
            let size = partition.in_sync_replicas.len();
            let min = partition.min_isr;
            let problem = format!("The ISR of {name} has {size} replica(s), and min.insync.replicas is {min}.");
            return Err(ApiError::new(ErrorCode::NotEnoughReplicas, problem));
        }
        Ok(Self { leader, local, options, context })
    }

    /// Appends a batch that has been validated. A batch that an idempotent producer has retried is not written again,
    /// but its acknowledgement still waits for the original to be committed.
    pub fn append(mut self, batch: Batch) -> Result<Appended, ApiError> {
        self.check_topic_settings(batch.header())?;
        let sequence_check = self.local.log.check_sequence(batch.header(), self.context.now_ms)?;
        if let SequenceCheck::Duplicate(written) = sequence_check
            && !self.context.has_bug(Bug::WritesRetriesAgain)
        {
            self.context.emit(Effect::Report(ReplicaEvent::Deduplicated));
            let must_wait = !self.context.has_bug(Bug::AcknowledgesRetriesAtOnce);
            let milestone = if must_wait { self.milestone_for(written.end_offset)? } else { None };
            return Ok(Appended { written, is_retry: true, milestone });
        }
        self.check_producer(batch.header(), sequence_check == SequenceCheck::UnknownProducer)?;
        if let Some(marker) = leftover_abort_marker(&self.local.log, batch.header()) {
            self.write(marker.to_batch(self.context.now_ms))?;
        }
        let written = self.write(batch)?;
        Ok(Appended { written, is_retry: false, milestone: self.milestone_for(written.end_offset)? })
    }

    /// Appends validated batches that a mirror has copied from the topic `source`. They keep their offsets, so the log
    /// must end exactly where they begin.
    pub fn append_mirrored(self, source: TopicId, mut batches: Vec<Batch>) -> Result<Appended, ApiError> {
        let name = self.local.log.name();
        if self.local.log.config().mirroring != Mirroring::From(source) {
            let problem = format!("{name} is not a mirror of the topic {source}.");
            return Err(ApiError::new(ErrorCode::PolicyViolation, problem));
        }
        let base_offset = self.local.log.end_offset();
        if let Some(expected) = batches.first().map(|first| first.header().base_offset)
            && expected != base_offset
        {
            let problem = format!("{name} ends at offset {base_offset}, and not at {expected}.");
            return Err(ApiError::new(ErrorCode::OffsetOutOfRange, problem));
        }
        let now_ms = self.context.now_ms;
        self.leader.extend_log(self.local, |log, epoch| log.append_all(&mut batches, epoch, now_ms), self.context)?;
        let written = AppendInfo { base_offset, end_offset: self.local.log.end_offset(), max_timestamp: NO_TIMESTAMP };
        Ok(Appended { written, is_retry: false, milestone: self.milestone_for(written.end_offset)? })
    }

    /// Appends the marker that commits or aborts a transaction, unless it is out of date. A marker with no verification
    /// guard comes from an operator.
    pub fn append_marker(mut self, marker: TransactionMarker) -> Result<Option<Milestone>, ApiError> {
        let log = &self.local.log;
        // A mirror refused the producer's writes, and a marker would take an offset that belongs to the source topic.
        if let Mirroring::From(_) = log.config().mirroring
            && log.producer(marker.producer.id).is_none_or(|producer| producer.transaction_first_offset.is_none())
        {
            return Ok(None);
        }
        let batch = marker.to_batch(self.context.now_ms);
        log.check_sequence(batch.header(), self.context.now_ms)?;
        if !self.context.has_bug(Bug::AcceptsLateMarkers) {
            let epoch = self.leader.epoch();
            self.leader.transactions.check_marker(log, &marker, self.options.verification_guard, epoch)?;
        }
        let written = self.write(batch)?;
        Ok(self.milestone_for(written.end_offset)?)
    }

    /// Checks that the topic's settings let a producer write this batch.
    fn check_topic_settings(&self, header: &BatchHeader) -> Result<(), ApiError> {
        let config = self.local.log.config();
        if let Mirroring::From(_) = config.mirroring {
            let topic = &self.local.log.name().topic;
            let problem = format!("{topic} is a mirror, and read-only until `floodmark mirror promote`.");
            return Err(ApiError::new(ErrorCode::PolicyViolation, problem));
        }
        if header.size as u64 > config.segment_bytes {
            let problem =
                format!("The batch has {} bytes, and segment.bytes is {}.", header.size, config.segment_bytes);
            return Err(ApiError::new(ErrorCode::RecordListTooLarge, problem));
        }
        Ok(())
    }

    /// Checks that the batch's producer may write it. `is_unknown` is whether the log knows nothing of that producer.
    fn check_producer(&mut self, header: &BatchHeader, is_unknown: bool) -> Result<(), ApiError> {
        let Some(producer) = header.producer else { return Ok(()) };
        if is_unknown
            && let Some(expected) = self.options.sequence_if_unknown
            && producer.base_sequence != expected
        {
            let problem = format!(
                "This partition does not know the producer, so its first batch must have the sequence {expected}."
            );
            return Err(ApiError::new(ErrorCode::OutOfOrderSequenceNumber, problem));
        }
        let epoch = self.leader.epoch();
        let guard = self.options.verification_guard;
        self.leader.transactions.check_batch(&self.local.log, header, guard, epoch, self.context)?;
        // A coordinator's writes have no sequence, and are bounded by the coordinator's own limits.
        if is_unknown && producer.has_sequence() {
            self.local.log.check_producer_limit(self.context.now_ms)?;
        }
        Ok(())
    }

    fn write(&mut self, batch: Batch) -> Result<AppendInfo, ApiError> {
        let now_ms = self.context.now_ms;
        self.leader.extend_log(self.local, |log, epoch| log.append(batch, epoch, now_ms), self.context)
    }

    /// What the acknowledgement of a write that ends at `offset` waits for. With acks=1, that is nothing unless
    /// `flush.messages` has called for a flush that covers the write, and then only the leader's own flush.
    fn milestone_for(&self, offset: Offset) -> Result<Option<Milestone>, ErrorCode> {
        if self.options.needs_commit {
            return self.leader.commit_milestone(self.local, offset);
        }
        let is_flush_owed =
            self.local.log.flushed_records_end() < offset && offset <= self.leader.leadership.flush_messages_end;
        Ok(is_flush_owed.then_some(Milestone::Flushed(offset)))
    }
}
