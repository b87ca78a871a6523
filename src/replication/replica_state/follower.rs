//! A replica in the follower role: it reports its position to the leader, and appends what the leader sends.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_bugs::Bug;
use floodmark_metadata::decide::LogReport;
use floodmark_metadata::{MetadataImage, Partition};
use floodmark_storage::Log;
use floodmark_wire::records::Batch;
use floodmark_wire::{EpochEnd, LeaderEpoch, Malformed, NodeId, Offset};

use super::divergence::{Truncation, UnexplainedLoss};
use super::{Effect, EventContext, LocalLog};
use crate::protocol::{FetchPosition, LeaderDirectives, LeaderUpdate, LogMismatch, PartitionRequest};

/// The leader epoch of a stream, and the log end that its next response continues from. The response is valid only
/// while the follower still has both.
pub type FetchedAt = (LeaderEpoch, EpochEnd);

/// A follower's state for one leader epoch. A replica is also a follower while its partition has no leader.
pub struct Follower {
    pub partition: Arc<Partition>,
    /// The last directives from the leader.
    pub directives: LeaderDirectives,
    /// Whether the leader's last response held a batch that was corrupt or out of order.
    received_corrupt_batch: bool,
    /// Whether this log's last batch has yet to be compared with the leader's.
    must_compare_last_batch: bool,
    /// Whether the leader asked for committed records to be truncated, with no recorded loss to explain that. The
    /// replica then fetches nothing more in this epoch.
    is_halted: bool,
}

/// What the fetcher must do once a replica has taken a response.
#[derive(Debug, PartialEq, Eq)]
pub enum AfterResponse {
    /// The stream goes on from `end`. Unless `needs_report`, the leader would learn nothing from a report now that it
    /// can act on.
    Continue { end: EpochEnd, needs_report: bool },
    /// The replica is no longer where the stream is, and needs a new one.
    Restart,
    /// A batch was corrupt or out of order. The replica needs a new stream, after a delay.
    RetryLater,
}

impl Follower {
    pub fn new(partition: Arc<Partition>, local: &LocalLog, image: &MetadataImage, context: &EventContext) -> Self {
        // After the metadata is restored from a backup, the controller may issue a leader epoch a second time, so equal
        // epochs do not prove equal records. The first election after a restore is marked as lossy, which tells logs
        // from before the restore apart. A replica that has been in the ISR since then has already been compared with
        // the leader.
        let may_be_from_another_history = image.restored_at_version > 0
            && partition.lossy_epoch > local.log.end().epoch
            && !partition.is_electable(context.broker);
        Self {
            partition,
            directives: LeaderDirectives::default(),
            received_corrupt_batch: false,
            must_compare_last_batch: may_be_from_another_history,
            is_halted: false,
        }
    }

    /// Whether this replica fetches from `leader`, or will again once its log allows it.
    pub fn follows(&self, leader: NodeId) -> bool {
        self.partition.leader == Some(leader) && !self.is_halted
    }

    /// This replica's part of the next request to its leader: its position, or the reason why it does not fetch.
    pub fn request(&mut self, local: &LocalLog, context: &EventContext) -> PartitionRequest {
        let leader_epoch = self.partition.leader_epoch;
        // An empty log has nothing to compare.
        self.must_compare_last_batch &= local.log.first_offset() < local.log.end_offset();
        if !local.may_fetch() {
            return PartitionRequest::Withdraw;
        }
        if local.cannot_write(context) {
            return PartitionRequest::CannotWrite(leader_epoch);
        }
        PartitionRequest::Progress(FetchPosition {
            leader_epoch,
            end: local.log.end(),
            flushed_end: local.log.flushed_records_end(),
            high_watermark: local.high_watermark,
            cleaned: local.log.flushed_cleaned_offsets(),
            expired_end: local.expired_end,
            directives: self.directives,
            received_corrupt_batch: self.received_corrupt_batch,
            must_compare_last_batch: self.must_compare_last_batch,
        })
    }

    /// Reports where the log ends, for the controller to compare with the other replicas' logs. `None` if the partition
    /// has a leader, or the log is unusable.
    pub fn log_report(&self, local: &LocalLog, context: &EventContext) -> Option<LogReport> {
        if self.partition.leader.is_some() || !local.repair.is_log_usable() {
            return None;
        }
        // A damaged log that the controller has made unelectable is reported as empty. It must not win by its length,
        // because no follower could copy all of it.
        let has_forfeited =
            local.repair.damage().is_some() && !self.partition.last_known_replicas.contains(&context.broker);
        let end = if has_forfeited { EpochEnd::default() } else { local.log.end() };
        let high_watermark = local.high_watermark.min(end.end_offset);
        Some(LogReport { leader_epoch: self.partition.leader_epoch, end, high_watermark })
    }

    /// Whether the replica is still where a stream is, and so may act on the stream's next response.
    pub fn is_at(&self, local: &LocalLog, fetched_at: FetchedAt) -> bool {
        local.may_fetch() && (self.partition.leader_epoch, local.log.end()) == fetched_at
    }

    /// Appends the batches of a leader's response, and applies its high watermark and directives. `batches` come from
    /// [`parse_and_check_batches`].
    pub fn on_response(
        &mut self,
        local: &mut LocalLog,
        fetched_at: FetchedAt,
        batches: Result<Vec<Batch>, Malformed>,
        update: LeaderUpdate,
        context: &mut EventContext,
    ) -> AfterResponse {
        if !self.is_at(local, fetched_at) {
            return AfterResponse::Restart;
        }
        local.repair.on_leader_response(&local.log, &self.partition, update.removed_tombstones_end, context);
        if !local.may_fetch() {
            return AfterResponse::Restart;
        }
        let was_corrupt = std::mem::replace(&mut self.received_corrupt_batch, batches.is_err());
        match batches {
            Ok(batches) => self.append(local, &batches, update, context),
            Err(problem) => {
                if !was_corrupt {
                    let end = local.log.end_offset();
                    tracing::warn!("{}: the leader sent a bad batch after offset {end}: {problem}", local.log.name());
                }
                AfterResponse::RetryLater
            }
        }
    }

    fn append(
        &mut self,
        local: &mut LocalLog,
        batches: &[Batch],
        update: LeaderUpdate,
        context: &mut EventContext,
    ) -> AfterResponse {
        // The leader waits for an echo of any new directive, except that it waits for the flush itself.
        let must_echo =
            update.directives != LeaderDirectives { flush_end: update.directives.flush_end, ..self.directives };
        let asks_for_flush = update.directives.flush_end > self.directives.flush_end;
        self.directives = update.directives;
        let now_ms = context.now_ms;
        let is_appended =
            batches.is_empty() || local.write(|log| log.append_replicated(batches, now_ms), context).is_ok();

        let log_end = local.log.end_offset();
        local.raise_high_watermark(update.high_watermark.min(log_end), self.partition.leader_epoch, false, context);
        local.delete_before(update.directives.log_start.min(local.high_watermark), context);
        local.flush_if_directed(self.directives, context);
        // A replica that a reassignment is adding may join the ISR only once it has flushed its copy.
        if self.is_being_added(context)
            && log_end >= update.high_watermark
            && !context.has_bug(Bug::JoinsBeforeFlushingCopy)
        {
            context.emit(Effect::FlushAfter(Duration::ZERO));
        }
        if !is_appended {
            // The next request tells the leader that this replica cannot write.
            return AfterResponse::Restart;
        }
        // Records that are waiting for a flush do not count yet, and the end of that flush is reported anyway. A
        // flush that ended before the leader asked for it was not.
        let awaits_flush = local.owes_flush(self.directives) && !context.has_bug(Bug::CommitsBeforeFlush);
        let needs_report = must_echo || ((asks_for_flush || !batches.is_empty()) && !awaits_flush);
        AfterResponse::Continue { end: local.log.end(), needs_report }
    }

    /// Whether the leader is waiting to hear that the offsets `flushed` have been flushed.
    pub fn must_report_flush(&self, flushed: Range<Offset>, context: &EventContext) -> bool {
        self.is_being_added(context) || flushed.start < self.directives.flush_end.min(flushed.end)
    }

    /// Decides what to remove from a log that does not match the leader's, if anything.
    pub fn on_mismatch(
        &mut self,
        local: &LocalLog,
        mismatch: LogMismatch,
        own_checksum: Option<u32>,
        context: &mut EventContext,
    ) -> Option<Truncation> {
        if let LogMismatch::LastBatchChecksum(leader_checksum) = mismatch
            && leader_checksum.zip(own_checksum).is_none_or(|(leaders, own)| leaders == own)
        {
            self.must_compare_last_batch = false;
            context.emit(Effect::RestartFetch);
            return None;
        }
        match Truncation::for_mismatch(local, &self.partition, mismatch) {
            Ok(truncation) => Some(truncation),
            Err(UnexplainedLoss) => {
                self.is_halted = true;
                None
            }
        }
    }

    /// Whether a reassignment is adding this replica, and it has yet to join the ISR.
    fn is_being_added(&self, context: &EventContext) -> bool {
        self.partition.is_adding_replica(context.broker) && !self.partition.in_sync_replicas.contains(&context.broker)
    }
}

/// Splits `records` into batches, and checks that each is intact and continues the log in offset and epoch.
pub fn parse_and_check_batches(
    (leader_epoch, mut end): FetchedAt,
    mut records: Bytes,
) -> Result<Vec<Batch>, Malformed> {
    let mut batches = Vec::new();
    while !records.is_empty() {
        let mut batch = Batch::take(&mut records)?;
        let header = *batch.header();
        // The leader has compacted a range into one empty batch, and this log ends inside that range. Only the rest of
        // the range is appended.
        if header.is_empty() && header.base_offset < end.end_offset && end.end_offset < header.end_offset() {
            batch = Batch::empty(end.end_offset..header.end_offset(), header.leader_epoch);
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
