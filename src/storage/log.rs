//! [`Log`], one partition's log: its state, appending and truncating. Other modules add reading, flushing, retention,
//! compaction and recovery to the same type.

use std::collections::BTreeSet;
use std::fmt;
use std::io::IoSlice;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_config::TopicConfig;
use floodmark_host::{DiskResult, IoContext, OpenMode, SendfileGuard, without_stalling_runtime};
use floodmark_wire::records::{Batch, BatchHeader};
use floodmark_wire::{ApiError, EpochEnd, ErrorCode, LeaderEpoch, Offset, PartitionId, TopicId};

use crate::cleaner_checkpoint::CleanerCheckpoint;
use crate::directory::create_folder;
use crate::epochs::LeaderEpochCache;
use crate::flush::UnflushedState;
use crate::producers::ProducerStates;
use crate::quarantine::QuarantinedFile;
use crate::rebuild::RebuildFailure;
use crate::segment::Segment;
use crate::tail_cache::TailCache;
use crate::transactions::CompletedTransactions;
use crate::wal::{SegmentPosition, WalState};
use crate::{AppendInfo, LogResources, LogStartSnapshot, SequenceCheck};

/// How soon idle producers expire while a partition is at `max.producers.per.partition`. This is well past the two
/// minutes for which a producer retries by default.
const EXPIRATION_AT_PRODUCER_LIMIT_MS: i64 = 300_000;
/// How often a partition at its producer limit looks for expired producers. Without this, every refused write would
/// scan all producers.
const EXPIRATION_INTERVAL_AT_PRODUCER_LIMIT_MS: u64 = 1000;

pub(crate) const TOPIC_ID_FILE: &str = "partition.metadata";
const TOPIC_ID_PREFIX: &str = "version: 0\ntopic_id: ";
/// How much committed data stays in memory for the consumers that are about to fetch it.
const COMMITTED_TAIL_BYTES: usize = 64 << 10;

/// One partition's segments, and the state derived from them: leader epochs, producers and transactions.
///
/// A log has no directory until its first append, so creating a topic costs no disk work.
pub struct Log {
    pub(crate) name: LogName,
    pub(crate) directory: PathBuf,
    pub(crate) resources: Arc<LogResources>,
    pub(crate) config: Arc<TopicConfig>,
    /// The segments, oldest first. Each ends where the next begins. The last is the active segment, which takes
    /// appends.
    pub(crate) segments: Vec<Segment>,
    /// The offset in the name of the `.first` file, if there is one. See [`crate::first_segment`].
    pub(crate) first_segment_marker: Option<Offset>,
    /// The files of records that were taken out of this log but may still be needed.
    pub(crate) quarantined: Vec<QuarantinedFile>,
    pub(crate) epochs: LeaderEpochCache,
    pub(crate) producers: ProducerStates,
    pub(crate) transactions: CompletedTransactions,
    /// The offsets of the producer snapshots that are on disk.
    pub(crate) producer_snapshots: BTreeSet<Offset>,
    pub(crate) cleaner_checkpoint: CleanerCheckpoint,
    /// The cleaner checkpoint as it is on disk. A flush rewrites the file when `cleaner_checkpoint` differs from this.
    pub(crate) saved_cleaner_checkpoint: CleanerCheckpoint,
    /// As far as is known, no batch at or after this offset is empty, so reads from there on need no filtering.
    pub(crate) empty_batches_end: Offset,
    pub(crate) tail_cache: TailCache,
    pub(crate) unflushed: UnflushedState,
    pub(crate) wal: WalState,
    /// Shared with every file range that has been handed out for sendfile, so that a truncation can revoke them.
    pub(crate) sendfile_guard: SendfileGuard,
    truncation_count: u64,
    appended_bytes: u64,
    last_producer_expiration_ms: i64,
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
            directory: data_directory.join(name.to_string()),
            name,
            resources: resources.clone(),
            config,
            segments: Vec::new(),
            first_segment_marker: None,
            quarantined: Vec::new(),
            epochs: LeaderEpochCache::default(),
            producers: ProducerStates::default(),
            transactions: CompletedTransactions::default(),
            producer_snapshots: BTreeSet::new(),
            cleaner_checkpoint: CleanerCheckpoint::default(),
            saved_cleaner_checkpoint: CleanerCheckpoint::default(),
            empty_batches_end: Offset(0),
            tail_cache: TailCache::new(resources.clone()),
            unflushed: UnflushedState::default(),
            wal: WalState::default(),
            sendfile_guard: SendfileGuard::default(),
            truncation_count: 0,
            appended_bytes: 0,
            last_producer_expiration_ms: 0,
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

    /// The entry of `log.dirs` that holds this log.
    pub fn data_directory(&self) -> &Path {
        self.directory.parent().unwrap_or(&self.directory)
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
        self.segments.first().map_or(Offset(0), |segment| segment.base_offset)
    }

    /// The log end offset: the offset that the next record will get.
    pub fn end_offset(&self) -> Offset {
        self.segments.last().map_or(Offset(0), |segment| segment.end_offset)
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
        let max_producers = self.config.max_producers;
        let is_expiration_due =
            now_ms.abs_diff(self.last_producer_expiration_ms) >= EXPIRATION_INTERVAL_AT_PRODUCER_LIMIT_MS;
        if self.producers.len() >= max_producers && is_expiration_due {
            self.last_producer_expiration_ms = now_ms;
            self.expire_producers(now_ms);
        }
        if self.producers.len() >= max_producers {
            let problem = format!("This partition has reached max.producers.per.partition ({max_producers}).");
            return Err(ApiError::new(ErrorCode::PolicyViolation, problem));
        }
        Ok(())
    }

    /// Forgets the producers that have been idle for too long and have no open transaction.
    pub fn expire_producers(&mut self, now_ms: i64) {
        let mut expiration_ms = self.config.producer_expiration_ms;
        if self.producers.len() >= self.config.max_producers {
            expiration_ms = expiration_ms.min(EXPIRATION_AT_PRODUCER_LIMIT_MS);
        }
        self.producers.expire(now_ms - expiration_ms);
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
                self.track_empty_batch(batch.header());
                self.epochs.track_batch(batch.header().leader_epoch, batch.header().base_offset);
                self.transactions.track_batch(&mut self.producers, batch.header(), batch.marker(), now_ms);
            }
            self.producers.evict_excess(self.config.max_producers);
            self.unflushed.on_append(fitting);
            batches = rest;
        }
        Ok(())
    }

    /// Raises `empty_batches_end` if `header` belongs to an empty batch beyond it.
    pub(crate) fn track_empty_batch(&mut self, header: &BatchHeader) {
        if header.is_empty() && header.end_offset() > self.empty_batches_end {
            self.empty_batches_end = header.end_offset();
            self.cleaner_checkpoint.appended_empty_batches_end = Some(header.end_offset());
        }
    }

    /// Starts a new active segment at `base_offset`. If it is the first segment, this also creates the log's directory.
    pub(crate) fn roll(&mut self, base_offset: Offset) -> DiskResult<()> {
        let next = Segment::new(&self.resources, &self.directory, base_offset);
        without_stalling_runtime(|| {
            if self.segments.is_empty() {
                self.create_directory()?;
            }
            next.create_files()
        })?;
        if let Some(previous) = self.segments.last_mut() {
            previous.index_max_timestamp();
            self.unflushed.has_stale_manifest = true;
        }
        self.segments.push(next);
        self.unflushed.on_roll(base_offset, &self.producers);
        self.unflushed.has_changes = true;
        self.unflushed.has_changed_file_names = true;
        Ok(())
    }

    /// Creates the log's directory and its `partition.metadata`. The next flush makes them durable.
    pub(crate) fn create_directory(&mut self) -> DiskResult<()> {
        let disk = &self.resources.disk;
        let path = self.directory.join(TOPIC_ID_FILE);
        create_folder(&**disk, &self.directory)?;
        let content = Self::render_topic_id(self.name.id.topic);
        let file = disk.open(&path, OpenMode::CreateIfMissing).during("create", &path)?;
        self.unflushed.is_new_directory = true;
        file.write_all_at(&mut [IoSlice::new(content.as_bytes())], 0).during("write", &path)
    }

    pub(crate) fn render_topic_id(id: TopicId) -> String {
        format!("{TOPIC_ID_PREFIX}{id}")
    }

    pub(crate) fn parse_topic_id(content: &[u8]) -> Option<TopicId> {
        str::from_utf8(content).ok()?.strip_prefix(TOPIC_ID_PREFIX)?.trim_end().parse().ok()
    }

    /// Removes every batch that has a record at or after `offset`.
    ///
    /// This reads the log, so it may wait for the disk. It must not overlap a [`FlushJob`](crate::FlushJob).
    pub fn truncate(&mut self, offset: Offset, now_ms: i64) -> DiskResult<()> {
        if offset >= self.end_offset() {
            return Ok(());
        }
        // Compaction may have removed older records in favour of those that are about to be truncated. What remained
        // would then be incomplete, so the whole log is emptied.
        if offset < self.transactions_resolved_end() {
            return self.truncate_fully_and_start_at(&LogStartSnapshot::default(), now_ms);
        }
        self.leave_wal()?;
        self.invalidate_reads();
        // Remove the newest segment first, so that a crash halfway leaves a prefix of the log.
        while self.segments.len() > 1
            && let Some(newest) = self.segments.pop_if(|newest| newest.base_offset >= offset)
        {
            newest.remove_files()?;
        }
        if let Some(active) = self.segments.last_mut() {
            active.truncate(offset, &self.config, now_ms)?;
        }
        let end_offset = self.end_offset();
        self.unflushed.on_truncate(end_offset);
        self.rebuild_derived_state(end_offset, now_ms).map_err(RebuildFailure::into_error)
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
}
