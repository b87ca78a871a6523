//! One partition's log: appending and truncating.

use std::collections::BTreeSet;
use std::fmt;
use std::io::IoSlice;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_config::TopicConfig;
use floodmark_host::{DiskResult, IoContext, OpenMode, SendfileGuard};
use floodmark_wire::records::{Batch, BatchHeader};
use floodmark_wire::{ApiError, EpochEnd, ErrorCode, LeaderEpoch, Offset, PartitionId, TopicId};

use crate::cleaner_checkpoint::CleanerCheckpoint;
use crate::epochs::LeaderEpochCache;
use crate::flush::UnflushedState;
use crate::producers::ProducerStates;
use crate::quarantine::QuarantinedFile;
use crate::rebuild::RebuildFailure;
use crate::segment::Segment;
use crate::tail_cache::TailCache;
use crate::transactions::CompletedTransactions;
use crate::{AppendInfo, LogResources, LogStartSnapshot, SequenceCheck};

/// Well past the two minutes for which a producer retries by default.
const EXPIRATION_AT_PRODUCER_LIMIT_MS: i64 = 300_000;
/// Otherwise each refusal would cost a look at every producer.
const EXPIRATION_INTERVAL_AT_PRODUCER_LIMIT_MS: u64 = 1000;

pub(crate) const TOPIC_ID_FILE: &str = "partition.metadata";
const TOPIC_ID_PREFIX: &str = "version: 0\ntopic_id: ";
/// How much committed data stays in memory for the consumers that are about to fetch it.
const COMMITTED_TAIL_BYTES: usize = 64 << 10;

/// Until its first append a log has no directory, so creating a topic costs no disk work.
pub struct Log {
    pub(crate) name: LogName,
    pub(crate) directory: PathBuf,
    pub(crate) resources: Arc<LogResources>,
    pub(crate) config: Arc<TopicConfig>,
    /// Oldest first, each ending where the next begins. The last is the one appended to.
    pub(crate) segments: Vec<Segment>,
    /// The offset that the marker of the first segment has on disk.
    pub(crate) first_segment_marker: Option<Offset>,
    pub(crate) quarantined: Vec<QuarantinedFile>,
    pub(crate) epochs: LeaderEpochCache,
    pub(crate) producers: ProducerStates,
    pub(crate) transactions: CompletedTransactions,
    /// The offsets at which the producers have a snapshot on disk.
    pub(crate) producer_snapshots: BTreeSet<Offset>,
    pub(crate) cleaner_checkpoint: CleanerCheckpoint,
    pub(crate) saved_cleaner_checkpoint: CleanerCheckpoint,
    /// As far as is known, no batch from here on is empty.
    pub(crate) empty_batches_end: Offset,
    pub(crate) tail_cache: TailCache,
    pub(crate) unflushed: UnflushedState,
    pub(crate) sendfile_guard: SendfileGuard,
    truncation_count: u64,
    last_producer_expiration_ms: i64,
}

/// Prints as the name of the log's directory.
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
            sendfile_guard: SendfileGuard::default(),
            truncation_count: 0,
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

    /// The one of `log.dirs` that it is in.
    pub fn data_directory(&self) -> &Path {
        self.directory.parent().unwrap_or(&self.directory)
    }

    /// That of its segments.
    pub fn size_bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.size).sum()
    }

    /// False until the first append, and again after deletion.
    pub fn has_directory(&self) -> bool {
        !self.segments.is_empty()
    }

    /// Where the files begin, which is where a follower has to.
    pub fn first_offset(&self) -> Offset {
        self.segments.first().map_or(Offset(0), |segment| segment.base_offset)
    }

    pub fn end_offset(&self) -> Offset {
        self.segments.last().map_or(Offset(0), |segment| segment.end_offset)
    }

    /// The epoch of the last batch, and the end of the log.
    pub fn end(&self) -> EpochEnd {
        EpochEnd { epoch: self.epochs.last(), end_offset: self.end_offset() }
    }

    /// The largest epoch in this log that is not above `epoch`, and where it ends, which may be before the start.
    pub fn end_of_epoch(&self, epoch: Option<LeaderEpoch>) -> EpochEnd {
        self.epochs.end_of(epoch, self.end_offset())
    }

    /// Where each epoch that has a batch begins.
    pub fn epoch_starts(&self) -> &[(LeaderEpoch, Offset)] {
        self.epochs.starts()
    }

    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.epochs.epoch_at(offset)
    }

    /// Rises whenever bytes that were in the log may have changed.
    pub fn truncation_count(&self) -> u64 {
        self.truncation_count
    }

    pub fn check_sequence(&self, header: &BatchHeader, now_ms: i64) -> Result<SequenceCheck, ApiError> {
        self.producers.check_sequence(header, now_ms - self.config.producer_expiration_ms)
    }

    /// For before the first write of a producer that is not known.
    pub fn check_producer_limit(&mut self, now_ms: i64) -> Result<(), ApiError> {
        let most = self.config.max_producers;
        if self.producers.len() >= most
            && now_ms.abs_diff(self.last_producer_expiration_ms) >= EXPIRATION_INTERVAL_AT_PRODUCER_LIMIT_MS
        {
            self.last_producer_expiration_ms = now_ms;
            self.expire_producers(now_ms);
        }
        let problem =
            || format!("{most} producers are writing to this partition, which is max.producers.per.partition.");
        if self.producers.len() < most { Ok(()) } else { Err(ApiError::new(ErrorCode::PolicyViolation, problem())) }
    }

    pub fn expire_producers(&mut self, now_ms: i64) {
        let (usual_ms, is_crowded) =
            (self.config.producer_expiration_ms, self.producers.len() >= self.config.max_producers);
        self.producers
            .expire(now_ms - if is_crowded { usual_ms.min(EXPIRATION_AT_PRODUCER_LIMIT_MS) } else { usual_ms });
    }

    /// Gives `batch` the next offsets and appends it, as a leader does.
    pub fn append(&mut self, batch: Batch, epoch: LeaderEpoch, now_ms: i64) -> DiskResult<AppendInfo> {
        let mut batches = [batch];
        self.append_all(&mut batches, epoch, now_ms).map(|()| batches[0].header().into())
    }

    /// The same for several. After an error the first few may be in the log.
    pub fn append_all(&mut self, batches: &mut [Batch], epoch: LeaderEpoch, now_ms: i64) -> DiskResult<()> {
        let mut end_offset = self.end_offset();
        for batch in &mut *batches {
            batch.assign_offset_and_epoch(end_offset, epoch);
            end_offset = batch.header().end_offset();
        }
        self.write(batches, now_ms).inspect_err(|_| self.tail_cache.clear())?;
        batches.iter().for_each(|batch| self.tail_cache.push(batch.clone()));
        Ok(())
    }

    /// Appends batches just as a leader stamped them. Each must pass [`Self::may_follow`].
    pub fn append_replicated(&mut self, batches: &[Batch], now_ms: i64) -> DiskResult<()> {
        self.tail_cache.clear();
        self.write(batches, now_ms)
    }

    /// Whether a batch can come next in a log that ends at `end`. Its checksum covers neither field.
    pub fn may_follow(end: EpochEnd, header: &BatchHeader) -> bool {
        header.base_offset == end.end_offset
            && header.last_offset_delta >= 0
            && header.leader_epoch >= end.epoch.unwrap_or_default()
    }

    fn write(&mut self, mut batches: &[Batch], now_ms: i64) -> DiskResult<()> {
        while let Some(first) = batches.first() {
            assert!(Self::may_follow(self.end(), first.header()), "{}: {first:?} after {:?}", self.name, self.end());
            let room =
                self.segments.last().map_or(0, |active| active.count_fitting_batches(batches, &self.config, now_ms));
            let Some(active) = self.segments.last_mut().filter(|_| room > 0) else {
                self.roll(self.end_offset())?;
                continue;
            };
            let (fitting, rest) = batches.split_at(room);
            active.append(fitting, &self.config, now_ms)?;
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

    pub(crate) fn track_empty_batch(&mut self, header: &BatchHeader) {
        if header.is_empty() && header.end_offset() > self.empty_batches_end {
            (self.empty_batches_end, self.cleaner_checkpoint.appended_empty_batches_end) =
                (header.end_offset(), Some(header.end_offset()));
        }
    }

    pub(crate) fn roll(&mut self, base_offset: Offset) -> DiskResult<()> {
        if self.segments.is_empty() {
            self.create_directory()?;
        }
        let next = Segment::new(&self.resources, &self.directory, base_offset);
        next.create_files()?;
        if let Some(previous) = self.segments.last_mut() {
            previous.index_max_timestamp();
            self.unflushed.has_stale_manifest = true;
        }
        self.segments.push(next);
        self.unflushed.on_roll(base_offset, &self.producers);
        (self.unflushed.has_changes, self.unflushed.has_changed_file_names) = (true, true);
        Ok(())
    }

    pub(crate) fn create_directory(&mut self) -> DiskResult<()> {
        let (disk, path) = (&self.resources.disk, self.directory.join(TOPIC_ID_FILE));
        disk.create_dir_all(&self.directory).during("create", &self.directory)?;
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

    /// Removes every batch that reaches `offset`. This reads the log, so it may wait for the device, and it must
    /// not overlap a [`SyncJob`](crate::SyncJob).
    pub fn truncate(&mut self, offset: Offset, now_ms: i64) -> DiskResult<()> {
        if offset >= self.end_offset() {
            return Ok(());
        }
        // What stayed might lack records that had given way to those that go.
        if offset < self.transactions_resolved_end() {
            return self.truncate_fully_and_start_at(&LogStartSnapshot::default(), now_ms);
        }
        self.invalidate_reads();
        // Newest first, so that a crash halfway leaves a prefix of the log.
        while self.segments.len() > 1
            && let Some(newest) = self.segments.pop_if(|newest| newest.base_offset >= offset)
        {
            newest.files().iter().try_for_each(|file| file.remove())?;
        }
        if let Some(active) = self.segments.last_mut() {
            active.truncate(offset, &self.config, now_ms)?;
        }
        let end_offset = self.end_offset();
        self.unflushed.on_truncate(end_offset);
        self.rebuild_derived_state(end_offset, now_ms).map_err(RebuildFailure::into_error)
    }

    /// For before committed records are cut: a reply that still refers to them must not carry what takes their place.
    pub fn revoke_sendfile_ranges(&mut self) {
        self.sendfile_guard.revoke();
    }

    pub(crate) fn invalidate_reads(&mut self) {
        self.truncation_count += 1;
        self.tail_cache.clear();
    }

    /// Lets go of the memory that only followers needed.
    pub fn on_high_watermark_advanced(&mut self, high_watermark: Offset) {
        self.tail_cache.shrink_to(COMMITTED_TAIL_BYTES, high_watermark);
        self.transactions.on_high_watermark_advanced(high_watermark);
    }

    /// Lets go of every batch that is held in memory.
    pub fn clear_tail_cache(&mut self) {
        self.tail_cache.clear();
    }
}
