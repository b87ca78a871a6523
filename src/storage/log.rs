//! [`Log`], one partition's log: the parts that it is made of, appending to it, and what can be asked of it.
//!
//! Flushing, compaction, retention and truncation have types of their own, such as [`FlushJob`](crate::FlushJob) and
//! [`CompactionJob`](crate::CompactionJob).

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_bugs::Bug;
use floodmark_config::TopicConfig;
use floodmark_host::{DiskResult, SendfileGuard, without_stalling_runtime};
use floodmark_wire::records::{Batch, BatchHeader};
use floodmark_wire::{ApiError, EpochEnd, LeaderEpoch, Offset, PartitionId, ProducerId};

use crate::cleaner_checkpoint::CleanerState;
use crate::epochs::LeaderEpochCache;
use crate::folder::LogFolder;
use crate::producer_limit::ProducerLimit;
use crate::producer_snapshots::ProducerSnapshots;
use crate::producers::ProducerStates;
use crate::quarantine::Quarantine;
use crate::segments::Segments;
use crate::tail_cache::TailCache;
use crate::transactions::CompletedTransactions;
use crate::unflushed::UnflushedState;
use crate::wal::{SegmentPosition, WalState};
use crate::{
    AppendInfo, CleanedOffsets, DamagedRange, LogReader, LogResources, LogTruncator, ProducerState, SequenceCheck,
};

/// How much committed data stays in memory for the consumers that are about to fetch it.
const COMMITTED_TAIL_BYTES: usize = 64 << 10;

/// One partition's segments, and the state derived from them: leader epochs, producers and transactions.
///
/// A log has no directory until its first append, so creating a topic costs no disk work.
pub struct Log {
    pub(crate) name: LogName,
    pub(crate) config: Arc<TopicConfig>,
    pub(crate) folder: LogFolder,
    pub(crate) segments: Segments,
    pub(crate) quarantine: Quarantine,
    pub(crate) epochs: LeaderEpochCache,
    pub(crate) producers: ProducerStates,
    pub(crate) snapshots: ProducerSnapshots,
    pub(crate) transactions: CompletedTransactions,
    pub(crate) cleaner: CleanerState,
    pub(crate) tail_cache: TailCache,
    pub(crate) unflushed: UnflushedState,
    pub(crate) wal: WalState,
    /// Shared with every file range that has been handed out for sendfile, so that a truncation can revoke them.
    pub(crate) sendfile_guard: SendfileGuard,
    truncation_count: u64,
    appended_bytes: u64,
    producer_limit: ProducerLimit,
}

/// Identifies a log. It prints as the name of the log's directory, `<topic>-<partition>`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogName {
    pub id: PartitionId,
    pub topic: Arc<str>,
}

impl fmt::Display for LogName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.topic, self.id.index)
    }
}

impl Log {
    /// An empty log that will live in `data_directory`.
    pub fn new(resources: &Arc<LogResources>, data_directory: &Path, name: LogName, config: Arc<TopicConfig>) -> Self {
        Self {
            folder: LogFolder { resources: resources.clone(), path: data_directory.join(name.to_string()) },
            name,
            config,
            segments: Segments::default(),
            quarantine: Quarantine::default(),
            epochs: LeaderEpochCache::default(),
            producers: ProducerStates::default(),
            snapshots: ProducerSnapshots::default(),
            transactions: CompletedTransactions::default(),
            cleaner: CleanerState::default(),
            tail_cache: TailCache::new(resources.clone()),
            unflushed: UnflushedState::default(),
            wal: WalState::default(),
            sendfile_guard: SendfileGuard::default(),
            truncation_count: 0,
            appended_bytes: 0,
            producer_limit: ProducerLimit::default(),
        }
    }

    pub fn name(&self) -> &LogName {
        &self.name
    }

    pub fn config(&self) -> &Arc<TopicConfig> {
        &self.config
    }

    pub fn set_config(&mut self, config: Arc<TopicConfig>) {
        self.config = config;
    }

    pub fn reader(&self) -> LogReader<'_> {
        LogReader(self)
    }

    pub fn truncator(&mut self, now_ms: i64) -> LogTruncator<'_> {
        LogTruncator { log: self, now_ms }
    }

    /// The entry of `log.dirs` that holds this log.
    pub fn data_directory(&self) -> &Path {
        self.folder.path.parent().unwrap_or(&self.folder.path)
    }

    /// The total size of the log's segments, without their indexes.
    pub fn size_bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.size).sum()
    }

    /// The total size of the batches appended since the log was opened. It never falls.
    pub fn appended_bytes(&self) -> u64 {
        self.appended_bytes
    }

    /// False until the first append, and again after deletion.
    pub fn has_directory(&self) -> bool {
        !self.segments.is_empty()
    }

    /// The base offset of the first segment, which is where a new follower has to start copying. It can be below
    /// [`Self::start_offset`].
    pub fn first_offset(&self) -> Offset {
        self.segments.first_offset()
    }

    /// The log end offset: the offset that the next record will get.
    pub fn end_offset(&self) -> Offset {
        self.segments.end_offset()
    }

    /// The leader epoch of the last batch, and the log end offset.
    pub fn end(&self) -> EpochEnd {
        EpochEnd { epoch: self.epochs.last(), end_offset: self.end_offset() }
    }

    /// The largest leader epoch in this log that is not above `epoch`, and its end offset. That offset may be below the
    /// log start offset.
    pub fn end_of_epoch(&self, epoch: Option<LeaderEpoch>) -> EpochEnd {
        self.epochs.end_of(epoch, self.end_offset())
    }

    /// The start offset of each leader epoch that has a batch, oldest first.
    pub fn epoch_starts(&self) -> &[(LeaderEpoch, Offset)] {
        self.epochs.starts()
    }

    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.epochs.epoch_at(offset)
    }

    /// A counter that rises whenever bytes that were in the log may have changed. Work that is done without the log's
    /// lock compares it before and after, to tell whether its result is still valid.
    pub fn truncation_count(&self) -> u64 {
        self.truncation_count
    }

    /// Checks a batch's producer epoch and sequence number against the producer's earlier batches.
    pub fn check_sequence(&self, header: &BatchHeader, now_ms: i64) -> Result<SequenceCheck, ApiError> {
        self.producers.check_sequence(header, now_ms - self.config.producer_expiration_ms)
    }

    /// Fails if the partition cannot take another producer. Call this before the first write of an unknown producer.
    pub fn check_producer_limit(&mut self, now_ms: i64) -> Result<(), ApiError> {
        self.producer_limit.check(&mut self.producers, &self.config, now_ms)
    }

    /// Forgets the producers that have been idle for too long and have no open transaction.
    pub fn expire_producers(&mut self, now_ms: i64) {
        ProducerLimit::expire(&mut self.producers, &self.config, now_ms);
    }

    /// Gives `batch` the next offsets and appends it, as a leader does.
    pub fn append(&mut self, batch: Batch, epoch: LeaderEpoch, now_ms: i64) -> DiskResult<AppendInfo> {
        let mut batches = [batch];
        self.append_all(&mut batches, epoch, now_ms)?;
        Ok(batches[0].header().into())
    }

    /// Gives `batches` the next offsets and appends them, as a leader does. After an error, some of the first batches
    /// may be in the log.
    pub fn append_all(&mut self, batches: &mut [Batch], epoch: LeaderEpoch, now_ms: i64) -> DiskResult<()> {
        let mut end_offset = self.end_offset();
        for batch in &mut *batches {
            batch.assign_offset_and_epoch(end_offset, epoch);
            end_offset = batch.header().end_offset();
        }
        if let Err(error) = self.write(batches, now_ms) {
            // The log may have grown by some of the batches, and the cache must always end where the log does.
            self.tail_cache.clear();
            return Err(error);
        }
        for batch in batches {
            self.tail_cache.push(batch.clone());
        }
        Ok(())
    }

    /// Appends batches with the offsets and epochs that the leader gave them, as a follower does. Panics unless each
    /// passes [`Self::may_follow`].
    pub fn append_replicated(&mut self, batches: &[Batch], now_ms: i64) -> DiskResult<()> {
        self.tail_cache.clear();
        self.write(batches, now_ms)
    }

    /// Whether a batch's offsets and leader epoch allow it to come next in a log that ends at `end`. A batch's checksum
    /// covers neither its base offset nor its leader epoch, so they need this check.
    pub fn may_follow(end: EpochEnd, header: &BatchHeader) -> bool {
        header.base_offset == end.end_offset
            && header.last_offset_delta >= 0
            && header.leader_epoch >= end.epoch.unwrap_or_default()
    }

    /// Appends `batches` to the active segment, rolling it whenever it is full, and updates the derived state.
    fn write(&mut self, mut batches: &[Batch], now_ms: i64) -> DiskResult<()> {
        while let Some(first) = batches.first() {
            assert!(Self::may_follow(self.end(), first.header()), "{}: {first:?} after {:?}", self.name, self.end());
            let fitting_count =
                self.segments.last().map_or(0, |active| active.count_fitting_batches(batches, &self.config, now_ms));
            let Some(active) = self.segments.last_mut().filter(|_| fitting_count > 0) else {
                self.roll(self.end_offset())?;
                continue;
            };
            let (fitting, rest) = batches.split_at(fitting_count);
            let at = SegmentPosition { segment: active.base_offset, position: active.size };
            if let Err(error) = active.append(fitting, &self.config, now_ms) {
                self.unflushed.on_failed_append();
                return Err(error);
            }
            self.appended_bytes += active.size - at.position;
            let may_use_wal = self.config.requires_flush() && !self.unflushed.has_unflushed_truncation();
            if let Some(commit) = self.wal.on_append(&self.name, at, fitting, may_use_wal) {
                active.last_wal_commit = commit;
            }
            for batch in fitting {
                self.cleaner.track_batch(batch.header());
                self.snapshots.count_batch(batch.header());
                self.epochs.track_batch(batch.header().leader_epoch, batch.header().base_offset);
                self.transactions.track_batch(&mut self.producers, batch.header(), batch.marker(), now_ms);
            }
            self.producers.evict_excess(self.config.max_producers);
            self.unflushed.has_changes = true;
            batches = rest;
        }
        Ok(())
    }

    /// Starts a new active segment at `base_offset`. If it is the first segment, this also creates the log's folder.
    pub(crate) fn roll(&mut self, base_offset: Offset) -> DiskResult<()> {
        let next = self.folder.segment(base_offset);
        without_stalling_runtime(|| {
            if self.segments.is_empty() {
                self.create_folder()?;
            }
            next.create_files()
        })?;
        self.unflushed.on_roll(!self.segments.is_empty());
        if let Some(previous) = self.segments.last_mut() {
            previous.index_max_timestamp();
        }
        self.segments.push(next);
        self.snapshots.on_roll(base_offset, &self.producers);
        Ok(())
    }

    /// Creates the log's folder, which the next flush makes durable.
    pub(crate) fn create_folder(&mut self) -> DiskResult<()> {
        self.unflushed.is_new_directory = true;
        self.folder.create(self.name.id.topic)
    }

    /// Revokes the file ranges that have been handed out for sendfile. Call this before truncating committed records,
    /// or a response that is still waiting to be sent would carry the bytes that replace them.
    pub fn revoke_sendfile_ranges(&mut self) {
        self.sendfile_guard.revoke();
    }

    /// Marks the results of reads that are in progress as invalid, and empties the tail cache.
    pub(crate) fn invalidate_reads(&mut self) {
        self.truncation_count += 1;
        self.tail_cache.clear();
    }

    /// Frees the memory that was needed only until records were committed.
    pub fn on_high_watermark_advanced(&mut self, high_watermark: Offset) {
        self.tail_cache.shrink_to(COMMITTED_TAIL_BYTES, high_watermark);
        self.transactions.on_high_watermark_advanced(high_watermark);
    }

    /// Frees every batch that is held in memory. Later reads go to the segment files.
    pub fn clear_tail_cache(&mut self) {
        self.tail_cache.clear();
    }

    /// Leaves the log empty, with nothing to flush. Call this before its folder is removed or renamed.
    pub(crate) fn detach_from_files(&mut self) {
        self.wal.discard(self.name.id, !self.folder.resources.planted_bugs.has(Bug::ReplaysIntoRecreatedTopic));
        self.invalidate_reads();
        self.segments.clear();
        self.quarantine = Quarantine::default();
        self.snapshots = ProducerSnapshots::default();
        self.unflushed = UnflushedState::default();
        self.cleaner = CleanerState::default();
    }
}

/// Transactions and producers.
impl Log {
    /// The last stable offset: every transaction that begins before it has a marker below the high watermark.
    pub fn last_stable_offset(&self, high_watermark: Offset) -> Offset {
        let unreplicated = self.transactions.first_unreplicated_offset(high_watermark);
        let first = unreplicated.into_iter().chain(self.producers.first_open_transaction_offset()).min();
        first.map_or(high_watermark, |first| first.max(self.start_offset()).min(high_watermark))
    }

    /// No record before this offset is part of a transaction any more. Either its segment is deleted, or compaction has
    /// removed it as aborted or turned it into a plain record.
    pub fn transactions_resolved_end(&self) -> Offset {
        self.first_offset().max(self.cleaner.current.cleaned.compacted_end)
    }

    pub(crate) fn remove_obsolete_aborts(&mut self) {
        self.transactions.aborts.remove_before(self.transactions_resolved_end());
    }

    pub fn producer(&self, id: ProducerId) -> Option<&ProducerState> {
        self.producers.get(id)
    }

    pub fn producers(&self) -> impl ExactSizeIterator<Item = (ProducerId, &ProducerState)> {
        self.producers.iter()
    }
}

/// What retention, compaction and damage have taken out of the log.
impl Log {
    /// The log start offset: the first offset that clients can read. It may lie inside a batch.
    pub fn start_offset(&self) -> Offset {
        // A truncation that fails halfway has lowered the log end, but not yet the cleaner checkpoint.
        self.cleaner.current.cleaned.log_start_offset.max(self.first_offset()).min(self.end_offset())
    }

    /// Retention or DeleteRecords has deleted the records before this offset.
    ///
    /// A leader tells its followers to delete up to here, and not up to [`Self::start_offset`]. That its own segments
    /// happen to begin later is no reason for them to delete anything.
    pub fn deleted_end(&self) -> Offset {
        self.cleaner.current.cleaned.log_start_offset.min(self.end_offset())
    }

    /// The log start offset and the compacted end as they would be after a power failure.
    pub fn flushed_cleaned_offsets(&self) -> CleanedOffsets {
        let saved = self.cleaner.saved.cleaned;
        CleanedOffsets { log_start_offset: saved.log_start_offset.max(self.first_offset()), ..saved }
    }

    /// Raises the log start offset to `offset`, which must not be above the high watermark. Returns whether it rose.
    pub fn advance_start_offset(&mut self, offset: Offset) -> bool {
        assert!(offset <= self.end_offset(), "{} cannot start at {offset}", self.name);
        let rises = offset > self.cleaner.current.cleaned.log_start_offset;
        if rises {
            self.cleaner.current.cleaned.log_start_offset = offset;
        }
        rises
    }

    /// Whether a segment lies entirely below the log start offset, and is waiting to be deleted.
    pub fn has_expired_segments(&self) -> bool {
        self.segments.first().is_some_and(|first| first.is_expired(self.start_offset()))
    }

    /// Rolls the active segment if it lies entirely below the log start offset, so that it can be deleted without
    /// losing the log end offset.
    pub fn roll_if_expired(&mut self) -> DiskResult<()> {
        if self.segments.last().is_some_and(|active| active.is_expired(self.start_offset())) {
            self.roll(self.end_offset())
        } else {
            Ok(())
        }
    }

    /// Whether compaction may have removed records, in this log or in the one that it was copied from.
    pub fn may_be_compacted(&self) -> bool {
        self.config.compaction.is_some() || self.cleaner.empty_batches_end > Offset(0)
    }

    /// Compaction has removed tombstones before this offset. A follower whose log ends earlier has missed tombstones
    /// that it can no longer fetch.
    pub fn removed_tombstones_end(&self) -> Offset {
        self.cleaner.current.removed_tombstones_end
    }

    /// The offset up to which the log is compacted: Kafka's first dirty offset.
    pub fn compacted_end(&self) -> Offset {
        self.cleaner.current.cleaned.compacted_end
    }

    /// Records that a read has failed at `offset`. The manifest saves this, so that every startup checks the segment
    /// again.
    pub fn mark_damaged(&mut self, offset: Offset) {
        self.unflushed.has_stale_manifest |= self.segments.mark_damaged(offset);
    }

    /// The first damaged range at or after the log start offset.
    pub fn first_damage(&self) -> Option<DamagedRange> {
        self.segments.first_damage(self.start_offset())
    }

    pub fn quarantined_files(&self) -> impl Iterator<Item = PathBuf> {
        self.quarantine.names().map(|name| self.folder.file(name))
    }
}

/// How much of the log survives a power loss.
impl Log {
    /// Recovery need not look at anything before this offset.
    pub fn fully_flushed_end(&self) -> Offset {
        self.unflushed.fully_flushed_end
    }

    /// The records before this offset survive a power loss.
    pub fn flushed_records_end(&self) -> Offset {
        self.unflushed.flushed_records_end
    }

    /// Whether a flush at `FlushDepth::Everything` would find anything to write.
    pub fn has_unflushed_state(&self) -> bool {
        self.unflushed.has_changes
            || self.unflushed.has_stale_manifest
            || !self.cleaner.is_saved()
            || !self.snapshots.unsaved().is_empty()
            || !self.transactions.aborts.is_saved()
    }

    /// Whether a flush at `FlushDepth::Everything` would only spare a recovery some work, and let the write-ahead log
    /// shrink.
    pub fn can_defer_flush(&self) -> bool {
        self.pins_wal()
            && self.is_flushed_or_in_wal(self.end_offset())
            && !self.unflushed.has_stale_manifest
            && self.cleaner.is_saved()
            && self.quarantine.is_empty()
    }

    /// Whether any record waits for [`WriteAheadLog::commit`](crate::WriteAheadLog::commit).
    pub fn awaits_wal_commit(&self) -> bool {
        self.wal.awaits_commit()
    }

    /// Whether the records before `offset` will be flushed without a flush of the segments, or are already.
    pub fn is_flushed_or_in_wal(&self, offset: Offset) -> bool {
        let flushed_end = self.flushed_records_end();
        offset <= flushed_end || self.wal.covers(flushed_end..offset)
    }

    /// Whether the write-ahead log cannot remove a file until this log's segments are flushed.
    pub fn pins_wal(&self) -> bool {
        self.wal.is_pinning()
    }

    /// Counts the records whose WAL commits have been flushed as flushed. Those whose commit has failed are left to a
    /// flush of the segments. It looks up a file's name, and so may block.
    pub fn collect_wal_commits(&mut self) {
        if !self.awaits_wal_commit() {
            return;
        }
        let flushed_end = self.flushed_records_end();
        let written_segments = self.segments.ending_after(flushed_end);
        let has_its_files = written_segments.iter().all(|segment| segment.log_file.check_not_replaced().is_ok());
        self.wal.collect_commits(self.end_offset(), has_its_files, self.folder.resources.planted_bugs);
        self.unflushed.flushed_records_end = self.wal.extend_flushed_end(flushed_end);
    }
}
