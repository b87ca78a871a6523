//! One partition's log: appending and truncating.

use std::collections::BTreeSet;
use std::fmt;
use std::io::IoSlice;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_config::TopicConfig;
use floodmark_host::{DiskResult, IoContext, Loan, OpenMode};
use floodmark_wire::records::{Batch, BatchHeader};
use floodmark_wire::{ApiError, EpochEnd, ErrorCode, LeaderEpoch, Offset, PartitionId, TopicId};

use crate::epochs::Epochs;
use crate::kept::KeptFile;
use crate::marks::Marks;
use crate::producers::Producers;
use crate::rebuild::RebuildFailure;
use crate::segment::Segment;
use crate::sync::Unsynced;
use crate::tail::Tail;
use crate::transactions::Outcomes;
use crate::{Origin, Resources, Sequence, Written};

/// Well past the two minutes for which a producer retries by default.
const CROWDED_EXPIRATION_MS: i64 = 300_000;
/// Otherwise each refusal would cost a look at every producer.
const CROWDED_SWEEP_INTERVAL_MS: u64 = 1000;

pub(crate) const TOPIC_ID_FILE: &str = "partition.metadata";
const TOPIC_ID_PREFIX: &str = "version: 0\ntopic_id: ";
/// How much committed data stays in memory for the consumers that are about to fetch it.
const COMMITTED_TAIL_BYTES: usize = 64 << 10;

/// Until its first append a log has no directory, so creating a topic costs no disk work.
pub struct Log {
    pub(crate) name: LogName,
    pub(crate) directory: PathBuf,
    pub(crate) resources: Arc<Resources>,
    pub(crate) config: Arc<TopicConfig>,
    /// Oldest first, each ending where the next begins. The last is the one appended to.
    pub(crate) segments: Vec<Segment>,
    /// The offset that the marker of the first segment has on disk.
    pub(crate) first_segment_marker: Option<Offset>,
    pub(crate) kept: Vec<KeptFile>,
    pub(crate) epochs: Epochs,
    pub(crate) producers: Producers,
    pub(crate) outcomes: Outcomes,
    /// The offsets at which the producers have a snapshot on disk.
    pub(crate) snapshots: BTreeSet<Offset>,
    pub(crate) marks: Marks,
    pub(crate) saved_marks: Marks,
    /// As far as is known, no batch from here on is empty.
    pub(crate) fillers_end: Offset,
    pub(crate) tail: Tail,
    pub(crate) unsynced: Unsynced,
    pub(crate) loan: Loan,
    truncations: u64,
    producers_swept_ms: i64,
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
    pub fn new(resources: &Arc<Resources>, data_directory: &Path, name: LogName, config: Arc<TopicConfig>) -> Self {
        Self {
            directory: data_directory.join(name.to_string()),
            name,
            resources: resources.clone(),
            config,
            segments: Vec::new(),
            first_segment_marker: None,
            kept: Vec::new(),
            epochs: Epochs::default(),
            producers: Producers::default(),
            outcomes: Outcomes::default(),
            snapshots: BTreeSet::new(),
            marks: Marks::default(),
            saved_marks: Marks::default(),
            fillers_end: Offset(0),
            tail: Tail::new(resources.clone()),
            unsynced: Unsynced::default(),
            loan: Loan::default(),
            truncations: 0,
            producers_swept_ms: 0,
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
        self.epochs.at(offset)
    }

    /// Rises whenever bytes that were in the log may have changed.
    pub fn truncations(&self) -> u64 {
        self.truncations
    }

    pub fn check_sequence(&self, header: &BatchHeader, now_ms: i64) -> Result<Sequence, ApiError> {
        self.producers.check(header, now_ms - self.config.producer_expiration_ms)
    }

    /// For before the first write of a producer that is not known.
    pub fn make_room_for_producer(&mut self, now_ms: i64) -> Result<(), ApiError> {
        let most = self.config.max_producers;
        if self.producers.len() >= most && now_ms.abs_diff(self.producers_swept_ms) >= CROWDED_SWEEP_INTERVAL_MS {
            self.producers_swept_ms = now_ms;
            self.expire_producers(now_ms);
        }
        let problem =
            || format!("{most} producers are writing to this partition, which is max.producers.per.partition.");
        if self.producers.len() < most { Ok(()) } else { Err(ApiError::new(ErrorCode::PolicyViolation, problem())) }
    }

    pub fn expire_producers(&mut self, now_ms: i64) {
        let (usual_ms, is_crowded) =
            (self.config.producer_expiration_ms, self.producers.len() >= self.config.max_producers);
        self.producers.expire(now_ms - if is_crowded { usual_ms.min(CROWDED_EXPIRATION_MS) } else { usual_ms });
    }

    /// Gives `batch` the next offsets and appends it, as a leader does.
    pub fn append(&mut self, batch: Batch, epoch: LeaderEpoch, now_ms: i64) -> DiskResult<Written> {
        let mut batches = [batch];
        self.append_all(&mut batches, epoch, now_ms).map(|()| batches[0].header().into())
    }

    /// The same for several. After an error the first few may be in the log.
    pub fn append_all(&mut self, batches: &mut [Batch], epoch: LeaderEpoch, now_ms: i64) -> DiskResult<()> {
        let mut end_offset = self.end_offset();
        for batch in &mut *batches {
            batch.stamp(end_offset, epoch);
            end_offset = batch.header().end_offset();
        }
        self.write(batches, now_ms).inspect_err(|_| self.tail.clear())?;
        batches.iter().for_each(|batch| self.tail.push(batch.clone()));
        Ok(())
    }

    /// Appends batches just as a leader stamped them. Each must pass [`Self::may_follow`].
    pub fn append_replicated(&mut self, batches: &[Batch], now_ms: i64) -> DiskResult<()> {
        self.tail.clear();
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
            let room = self.segments.last().map_or(0, |active| active.room_for(batches, &self.config, now_ms));
            let Some(active) = self.segments.last_mut().filter(|_| room > 0) else {
                self.roll(self.end_offset())?;
                continue;
            };
            let (fitting, rest) = batches.split_at(room);
            active.append(fitting, &self.config, now_ms)?;
            for batch in fitting {
                self.note_if_filler(batch.header());
                self.epochs.observe(batch.header().leader_epoch, batch.header().base_offset);
                self.outcomes.observe(&mut self.producers, batch.header(), batch.marker(), now_ms);
            }
            self.producers.limit_to(self.config.max_producers);
            self.unsynced.note_appends(fitting);
            batches = rest;
        }
        Ok(())
    }

    pub(crate) fn note_if_filler(&mut self, header: &BatchHeader) {
        if header.is_empty() && header.end_offset() > self.fillers_end {
            (self.fillers_end, self.marks.fillers_end) = (header.end_offset(), Some(header.end_offset()));
        }
    }

    pub(crate) fn roll(&mut self, base_offset: Offset) -> DiskResult<()> {
        if self.segments.is_empty() {
            self.create_directory()?;
        }
        let next = Segment::at(&self.resources, &self.directory, base_offset);
        next.create_files()?;
        if let Some(previous) = self.segments.last_mut() {
            previous.index_newest();
            self.unsynced.manifest = true;
        }
        self.segments.push(next);
        self.unsynced.note_roll(base_offset, &self.producers);
        (self.unsynced.content, self.unsynced.file_names) = (true, true);
        Ok(())
    }

    pub(crate) fn create_directory(&mut self) -> DiskResult<()> {
        let (disk, path) = (&self.resources.disk, self.directory.join(TOPIC_ID_FILE));
        disk.create_dir_all(&self.directory).during("create", &self.directory)?;
        let content = Self::render_topic_id(self.name.id.topic);
        let file = disk.open(&path, OpenMode::CreateIfMissing).during("create", &path)?;
        self.unsynced.directory = true;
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
        if offset < self.settled_end() {
            return self.restart_at(&Origin::default(), now_ms);
        }
        self.void_reads();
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
        self.unsynced.note_cut(end_offset);
        self.restore_state(end_offset, now_ms).map_err(RebuildFailure::into_error)
    }

    /// For before committed records are cut: a reply that still refers to them must not carry what takes their place.
    pub fn recall_committed(&mut self) {
        self.loan.recall();
    }

    pub(crate) fn void_reads(&mut self) {
        self.truncations += 1;
        self.tail.clear();
    }

    /// Lets go of the memory that only followers needed.
    pub fn note_committed(&mut self, high_watermark: Offset) {
        self.tail.shrink_to(COMMITTED_TAIL_BYTES, high_watermark);
        self.outcomes.note_committed(high_watermark);
    }

    /// Lets go of every batch that is held in memory.
    pub fn drop_tail(&mut self) {
        self.tail.clear();
    }
}
