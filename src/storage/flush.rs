//! Flushing a log to disk, without holding its lock during the fsyncs.
//!
//! [`Log::begin_flush`] collects the work under the lock, [`FlushJob::run`] does it without the lock, and
//! [`Log::finish_flush`] records the result under the lock again.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use floodmark_host::{DiskResult, IoContext, end_of_step, run_steps};
use floodmark_wire::Offset;
use floodmark_wire::records::{Batch, NO_TIMESTAMP};

use crate::aborts::{self, AbortFileChange};
use crate::cleaner_checkpoint::{self, CleanerCheckpoint};
use crate::files::LazyFile;
use crate::log::TOPIC_ID_FILE;
use crate::producers::{ProducerStates, SNAPSHOT_EXTENSION};
use crate::segment::offset_file;
use crate::{Log, LogResources, epochs, manifest};

/// Bounds the work of rebuilding the producer state, which reads the header of every batch since the last snapshot.
const BATCHES_BETWEEN_SNAPSHOTS: usize = 10_000;
/// A producer snapshot up to this size costs no more than the other files of a new segment, so every roll takes one.
const SMALL_SNAPSHOT_BYTES: usize = 4096;

/// Tracks what has changed in a log since its last flush, and so could be lost in a power failure.
#[derive(Debug)]
pub(crate) struct UnflushedState {
    /// Everything before this offset is flushed, with its indexes and epochs.
    pub fully_flushed_end: Offset,
    /// The records before this offset are flushed in their segments. It is never below `fully_flushed_end`.
    pub flushed_segments_end: Offset,
    /// The records before this offset are flushed, in their segments or in the write-ahead log. It is never below
    /// `flushed_segments_end`.
    pub flushed_records_end: Offset,
    /// How often bytes have been removed from the log's files, and how many of those removals are flushed.
    truncations: u64,
    flushed_truncations: u64,
    /// [`Segment::newest_ms`](crate::segment::Segment::newest_ms) of the segment that holds the last fully flushed
    /// record, as of that flush.
    pub flushed_newest_ms: i64,
    /// Whether records, indexes, epochs or producer snapshots have changed since the last full flush began.
    pub has_changes: bool,
    /// The manifest on disk is out of date.
    pub has_stale_manifest: bool,
    /// Files were created in, or removed from, the log's directory.
    pub has_changed_file_names: bool,
    /// The log's directory is new, so its parent and its `partition.metadata` need an fsync too.
    pub is_new_directory: bool,
    /// The number and size of the batches appended since the last producer snapshot was taken.
    pub batches_since_snapshot: usize,
    pub bytes_since_snapshot: usize,
    /// The encoded producer snapshots that are waiting to be written, by offset.
    pub producer_snapshots: BTreeMap<Offset, Vec<u8>>,
}

impl Default for UnflushedState {
    fn default() -> Self {
        Self {
            fully_flushed_end: Offset(0),
            flushed_segments_end: Offset(0),
            flushed_records_end: Offset(0),
            truncations: 0,
            flushed_truncations: 0,
            flushed_newest_ms: NO_TIMESTAMP,
            has_changes: false,
            has_stale_manifest: false,
            has_changed_file_names: false,
            is_new_directory: false,
            batches_since_snapshot: 0,
            bytes_since_snapshot: 0,
            producer_snapshots: BTreeMap::new(),
        }
    }
}

impl UnflushedState {
    pub fn on_append(&mut self, batches: &[Batch]) {
        self.has_changes = true;
        self.batches_since_snapshot += batches.len();
        self.bytes_since_snapshot += batches.iter().map(|batch| batch.header().size).sum::<usize>();
    }

    /// Takes a producer snapshot at the start of a new segment, so that the producer state survives the deletion of the
    /// older segments.
    ///
    /// A client's timestamps can roll a segment for every record. So a large snapshot is taken only if the records
    /// since the last one are larger than it, and no other snapshot is waiting in memory. If retention later needs a
    /// snapshot that was skipped, it builds one then.
    pub fn on_roll(&mut self, base_offset: Offset, producers: &ProducerStates) {
        let size = producers.min_snapshot_bytes();
        let is_outweighed_by_records = self.producer_snapshots.is_empty() && size <= self.bytes_since_snapshot;
        let is_worthwhile = size <= SMALL_SNAPSHOT_BYTES || is_outweighed_by_records;
        if size > 0 && is_worthwhile {
            self.producer_snapshots.insert(base_offset, producers.encode());
            self.bytes_since_snapshot = 0;
            self.has_changes = true;
        }
    }

    /// A failed append truncates whatever part of it was written.
    pub fn on_failed_append(&mut self) {
        self.truncations += 1;
        self.has_changes = true;
    }

    /// Whether a power loss could bring removed batches back. Until it cannot, the log must not use the write-ahead
    /// log, whose replay would not overwrite them.
    pub fn has_unflushed_truncation(&self) -> bool {
        self.flushed_truncations != self.truncations
    }

    pub fn on_truncate(&mut self, end_offset: Offset) {
        if end_offset < self.fully_flushed_end {
            self.fully_flushed_end = end_offset;
            self.flushed_newest_ms = NO_TIMESTAMP;
        }
        self.flushed_segments_end = self.flushed_segments_end.min(end_offset);
        self.flushed_records_end = self.flushed_records_end.min(end_offset);
        self.truncations += 1;
        self.has_changes = true;
        self.has_stale_manifest = true;
        self.has_changed_file_names = true;
    }
}

/// How much a flush covers. Each depth includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FlushDepth {
    /// Only the records, from which recovery can rebuild the rest. That usually takes one fsync, and needs no free
    /// space.
    Records,
    /// The records, indexes, leader epochs, aborted transactions, manifest, cleaner checkpoint and pending snapshots.
    Everything,
    /// Everything, and a producer snapshot at the log end, which spares the next startup a scan.
    Closing,
}

/// What a [`FlushJob`] has flushed: the log as it was when the job was created.
#[derive(Debug)]
pub struct CompletedFlush {
    end_offset: Offset,
    truncations: u64,
    newest_ms: i64,
    high_watermark: Offset,
    depth: FlushDepth,
    cleaner_checkpoint: Option<CleanerCheckpoint>,
    producer_snapshots: BTreeMap<Offset, Vec<u8>>,
}

/// A flush, to be run with the log's lock released. A log must run only one at a time.
#[must_use]
pub struct FlushJob {
    resources: Arc<LogResources>,
    directory: PathBuf,
    /// What [`Self::run`] returns if it succeeds.
    result: CompletedFlush,
    /// The segment and index files to fsync.
    files: Vec<Arc<LazyFile>>,
    /// The new content of `leader-epoch-checkpoint`, if it has changed.
    epochs_file: Option<Vec<u8>>,
    abort_file_changes: Vec<AbortFileChange>,
    manifest_file: Option<Vec<u8>>,
    obsolete_snapshots: Vec<Offset>,
    has_changed_file_names: bool,
    is_new_directory: bool,
}

impl Log {
    /// Recovery need not look at anything before this offset.
    pub fn fully_flushed_end(&self) -> Offset {
        self.unflushed.fully_flushed_end
    }

    /// The records before this offset survive a power loss.
    pub fn flushed_records_end(&self) -> Offset {
        self.unflushed.flushed_records_end
    }

    /// Whether a flush at [`FlushDepth::Everything`] would find anything to write.
    pub fn has_unflushed_state(&self) -> bool {
        self.unflushed.has_changes
            || self.unflushed.has_stale_manifest
            || self.cleaner_checkpoint != self.saved_cleaner_checkpoint
            || !self.transactions.aborts.is_saved()
    }

    /// Whether a flush at [`FlushDepth::Everything`] would only spare a recovery some work, and let the write-ahead log
    /// shrink.
    pub fn can_defer_flush(&self) -> bool {
        self.pins_wal()
            && self.is_flushed_or_in_wal(self.end_offset())
            && !self.unflushed.has_stale_manifest
            && self.cleaner_checkpoint == self.saved_cleaner_checkpoint
            && self.quarantined.is_empty()
    }

    /// Collects the work of a flush. Returns `None` if there is nothing to do.
    ///
    /// The changes count as flushed from here on. If the job fails to write, call [`Self::abandon_flush`].
    pub fn begin_flush(
        &mut self,
        depth: FlushDepth,
        high_watermark: Offset,
        now_ms: i64,
    ) -> DiskResult<Option<FlushJob>> {
        let is_full_flush = depth > FlushDepth::Records;
        let end_offset = self.end_offset();
        let snapshot_interval =
            if depth == FlushDepth::Closing { 1 } else { BATCHES_BETWEEN_SNAPSHOTS.max(self.producers.len()) };
        let needs_snapshot = is_full_flush && self.unflushed.batches_since_snapshot >= snapshot_interval;
        let needs_cleaner_checkpoint = is_full_flush && self.cleaner_checkpoint != self.saved_cleaner_checkpoint;
        let cleaner_checkpoint = needs_cleaner_checkpoint.then(|| self.cleaner_checkpoint.clone());
        let from = if is_full_flush { self.unflushed.fully_flushed_end } else { self.unflushed.flushed_segments_end };
        let has_work = if is_full_flush {
            self.has_unflushed_state() || needs_snapshot
        } else {
            from < end_offset || self.unflushed.has_changed_file_names || self.unflushed.has_unflushed_truncation()
        };
        if !has_work || !self.has_directory() {
            return Ok(None);
        }
        let mut files = Vec::new();
        for segment in self.segments.iter_mut().rev().take_while(|segment| segment.end_offset >= from) {
            files.push(segment.log_file.clone());
            if is_full_flush {
                segment.offset_index.write_pending()?;
                segment.time_index.write_pending()?;
                files.extend([&segment.offset_index.file, &segment.time_index.file].map(Arc::clone));
            }
        }
        self.wal.on_flush_begun();
        if needs_snapshot {
            self.expire_producers(now_ms);
            self.unflushed.producer_snapshots.insert(end_offset, self.producers.encode());
            self.unflushed.batches_since_snapshot = 0;
            self.unflushed.bytes_since_snapshot = 0;
        }
        let last_written = self.segments.iter().rfind(|segment| segment.base_offset < end_offset);
        let newest_ms = last_written.map_or(NO_TIMESTAMP, |segment| segment.newest_ms());
        let mut job = FlushJob {
            resources: self.resources.clone(),
            directory: self.directory.clone(),
            result: CompletedFlush {
                end_offset,
                truncations: self.unflushed.truncations,
                newest_ms,
                high_watermark,
                depth,
                cleaner_checkpoint,
                producer_snapshots: BTreeMap::new(),
            },
            files,
            manifest_file: None,
            epochs_file: None,
            abort_file_changes: Vec::new(),
            obsolete_snapshots: Vec::new(),
            has_changed_file_names: std::mem::take(&mut self.unflushed.has_changed_file_names),
            is_new_directory: std::mem::take(&mut self.unflushed.is_new_directory),
        };
        if is_full_flush {
            job.result.producer_snapshots = self.unflushed.producer_snapshots.clone();
            // The manifest lists the last abort of each `.txnindex` file, so it changes when those files do.
            if self.unflushed.has_stale_manifest || !self.transactions.aborts.is_saved() {
                job.manifest_file = Some(self.manifest().encode());
            }
            if self.epochs.is_dirty {
                job.epochs_file = Some(self.epochs.render());
            }
            job.abort_file_changes = self.transactions.aborts.take_changes(self.transactions_resolved_end());
            job.obsolete_snapshots = self.take_obsolete_snapshots(high_watermark);
            self.unflushed.has_stale_manifest = false;
            self.unflushed.has_changes = false;
            self.epochs.is_dirty = false;
        }
        Ok(Some(job))
    }

    /// Forgets the producer snapshots that are no longer needed, and returns their offsets for the job to delete.
    ///
    /// Truncation normally stops at the high watermark, so the newest snapshot at or below it is the oldest that a
    /// truncation needs. Snapshots at the start of a segment stay, for when the earlier segments are deleted.
    fn take_obsolete_snapshots(&mut self, high_watermark: Offset) -> Vec<Offset> {
        let snapshot_offsets = self.producer_snapshots.iter().chain(self.unflushed.producer_snapshots.keys());
        let oldest_needed =
            snapshot_offsets.copied().filter(|&offset| offset <= high_watermark).max().unwrap_or_default();
        let begins_segment =
            |offset| self.segments.binary_search_by_key(&offset, |segment| segment.base_offset).is_ok();
        self.producer_snapshots.extract_if(..oldest_needed, |&offset| !begins_segment(offset)).collect()
    }

    /// Records the result of a successful [`FlushJob::run`].
    pub fn finish_flush(&mut self, completed: CompletedFlush) {
        let CompletedFlush {
            end_offset,
            truncations,
            newest_ms,
            high_watermark,
            depth,
            cleaner_checkpoint,
            producer_snapshots,
        } = completed;
        assert!(end_offset <= self.end_offset(), "{} was truncated during a flush", self.name);
        self.unflushed.flushed_segments_end = end_offset;
        self.unflushed.flushed_records_end = self.wal.extend_flushed_end(self.flushed_records_end().max(end_offset));
        self.unflushed.flushed_truncations = truncations;
        self.wal.on_flush_finished(self.name.id);
        if depth > FlushDepth::Records {
            self.unflushed.fully_flushed_end = end_offset;
            self.unflushed.flushed_newest_ms = newest_ms;
            self.transactions.aborts.unload_before(high_watermark);
        }
        if let Some(cleaner_checkpoint) = cleaner_checkpoint {
            self.saved_cleaner_checkpoint = cleaner_checkpoint;
        }
        self.unflushed.producer_snapshots.retain(|offset, _| !producer_snapshots.contains_key(offset));
        self.producer_snapshots.extend(producer_snapshots.into_keys());
    }

    /// Marks everything as unflushed again after a job has failed to write a file, so that the next job retries.
    ///
    /// This is no remedy for a failed fsync, after which the kernel may have dropped the data.
    pub fn abandon_flush(&mut self) {
        self.unflushed.has_changes = true;
        self.unflushed.has_changed_file_names = true;
        self.unflushed.is_new_directory = true;
        self.unflushed.has_stale_manifest = true;
        self.epochs.is_dirty = true;
        // The failed job may have written any of these snapshots, and a truncation must then remove the file.
        self.producer_snapshots.extend(self.unflushed.producer_snapshots.keys());
        self.transactions.aborts.mark_unsaved();
    }
}

impl FlushJob {
    /// Writes and fsyncs the files. Blocks on the disk.
    pub fn run(self) -> DiskResult<CompletedFlush> {
        run_steps(self.run_in_steps(|| ()))
    }

    /// Like [`Self::run`], but as a disk job with a step for each file. It calls `on_progress` after each, so that the
    /// caller can tell a flush of many files from a stuck disk.
    pub async fn run_in_steps(self, on_progress: impl Fn() + Sync) -> DiskResult<CompletedFlush> {
        let Self { resources, directory, .. } = &self;
        let disk = &resources.disk;
        let replace = async |path: PathBuf, content: &[u8]| -> DiskResult<()> {
            disk.replace(&path, content)?;
            end_of_step().await;
            on_progress();
            Ok(())
        };
        // A file that is gone fails the flush only at the end, so that the records in the others are safe.
        let mut missing_file = None;
        for file in &self.files {
            if file.needs_flush() {
                match file.flush() {
                    Err(error) if error.is_missing_or_replaced() => missing_file = Some(error),
                    flushed => flushed?,
                }
                end_of_step().await;
                on_progress();
            }
        }
        if self.is_new_directory {
            LazyFile::new(resources, directory.join(TOPIC_ID_FILE)).flush()?;
            disk.fsync_parent(directory)?;
            end_of_step().await;
        }
        if self.has_changed_file_names {
            disk.fsync_dir(directory).during_fsync(directory)?;
            end_of_step().await;
        }
        if let Some(error) = missing_file {
            return Err(error);
        }
        if let Some(epochs) = &self.epochs_file {
            replace(directory.join(epochs::FILE_NAME), epochs).await?;
        }
        // The `.txnindex` files come before the producer snapshots, because recovery takes a snapshot as proof that all
        // aborts before it are saved.
        for (base_offset, content) in &self.abort_file_changes {
            let path = offset_file(directory, *base_offset, aborts::EXTENSION);
            match content {
                Some(content) => replace(path, content).await?,
                None => disk.remove_if_exists(&path)?,
            }
        }
        // The manifest also comes before the snapshots. Otherwise a crash could leave a snapshot on disk with no way to
        // tell that a `.txnindex` file has gone missing.
        if let Some(manifest) = &self.manifest_file {
            replace(directory.join(manifest::FILE_NAME), manifest).await?;
        }
        for (&offset, snapshot) in &self.result.producer_snapshots {
            replace(offset_file(directory, offset, SNAPSHOT_EXTENSION), snapshot).await?;
        }
        if let Some(checkpoint) = &self.result.cleaner_checkpoint {
            replace(directory.join(cleaner_checkpoint::FILE_NAME), checkpoint.render().as_bytes()).await?;
        }
        for &offset in &self.obsolete_snapshots {
            disk.remove_if_exists(&offset_file(directory, offset, SNAPSHOT_EXTENSION))?;
        }
        Ok(self.result)
    }
}
