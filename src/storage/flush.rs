//! Making a log durable, without holding its lock meanwhile.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use floodmark_host::{DiskResult, IoContext};
use floodmark_wire::Offset;
use floodmark_wire::records::{Batch, NO_TIMESTAMP};

use crate::aborts::{self, AbortFileChange};
use crate::cleaner_checkpoint::{self, CleanerCheckpoint};
use crate::files::LazyFile;
use crate::log::TOPIC_ID_FILE;
use crate::producers::{ProducerStates, SNAPSHOT_EXTENSION};
use crate::segment::offset_file;
use crate::{Log, LogResources, epochs, manifest};

/// Rebuilding the producers reads the header of every batch since their last snapshot, which this bounds.
const BATCHES_BETWEEN_SNAPSHOTS: usize = 10_000;
/// A snapshot up to this size costs no more than the other files of a new segment.
const SMALL_SNAPSHOT_BYTES: usize = 4096;

/// What a power loss could still take from a log.
#[derive(Debug)]
pub(crate) struct UnflushedState {
    /// Everything before this offset is durable, with its indexes and epochs.
    pub fully_flushed_end: Offset,
    /// The records before this offset are durable. It is never below `from`.
    pub flushed_records_end: Offset,
    /// The time from which the segment with the record before `from` aged, as of the sync that reached there.
    pub flushed_newest_ms: i64,
    pub has_changes: bool,
    /// The manifest on disk is out of date.
    pub has_stale_manifest: bool,
    /// Files were created in, or removed from, the log's directory.
    pub has_changed_file_names: bool,
    /// The directory itself is new.
    pub is_new_directory: bool,
    pub batches_since_snapshot: usize,
    pub bytes_since_snapshot: usize,
    /// Snapshots of the producers, by offset.
    pub producer_snapshots: BTreeMap<Offset, Vec<u8>>,
}

impl Default for UnflushedState {
    fn default() -> Self {
        Self {
            fully_flushed_end: Offset(0),
            flushed_records_end: Offset(0),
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

    /// Takes a snapshot where a segment begins, so that the producers outlive the segments before it.
    ///
    /// A client's timestamps can roll a segment for each record. So a large snapshot is taken only once the records
    /// since the last outweigh it, and only one waits in memory. Retention makes the one that it needs if it is lacking.
    pub fn on_roll(&mut self, base_offset: Offset, producers: &ProducerStates) {
        let size = producers.min_snapshot_bytes();
        let is_worthwhile =
            size <= SMALL_SNAPSHOT_BYTES || self.producer_snapshots.is_empty() && size <= self.bytes_since_snapshot;
        if size > 0 && is_worthwhile {
            self.producer_snapshots.insert(base_offset, producers.encode());
            self.bytes_since_snapshot = 0;
            self.has_changes = true;
        }
    }

    pub fn on_truncate(&mut self, end_offset: Offset) {
        if end_offset < self.fully_flushed_end {
            self.fully_flushed_end = end_offset;
            self.flushed_newest_ms = NO_TIMESTAMP;
        }
        self.flushed_records_end = self.flushed_records_end.min(end_offset);
        self.has_changes = true;
        self.has_stale_manifest = true;
        self.has_changed_file_names = true;
    }
}

/// How much a sync makes durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FlushDepth {
    /// The records alone, from which recovery can rebuild the rest. That takes one sync, and no room.
    Records,
    Everything,
    /// Also saves what spares the next start a scan.
    Closing,
}

/// What a job vouches for: the log as it was when the job was made.
#[derive(Debug)]
pub struct CompletedFlush {
    end_offset: Offset,
    newest_ms: i64,
    high_watermark: Offset,
    depth: FlushDepth,
    cleaner_checkpoint: Option<CleanerCheckpoint>,
    producer_snapshots: BTreeMap<Offset, Vec<u8>>,
}

/// One log runs one of these at a time.
#[must_use]
pub struct FlushJob {
    resources: Arc<LogResources>,
    directory: PathBuf,
    result: CompletedFlush,
    files: Vec<Arc<LazyFile>>,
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

    /// Whether a sync of [`Depth::Everything`] would find anything to write.
    pub fn has_unflushed_state(&self) -> bool {
        self.unflushed.has_changes
            || self.unflushed.has_stale_manifest
            || self.cleaner_checkpoint != self.saved_cleaner_checkpoint
            || !self.transactions.aborts.is_saved()
    }

    /// `None` if there is nothing to do.
    pub fn begin_flush(
        &mut self,
        depth: FlushDepth,
        high_watermark: Offset,
        now_ms: i64,
    ) -> DiskResult<Option<FlushJob>> {
        let (is_deep, end_offset) = (depth > FlushDepth::Records, self.end_offset());
        let allowance =
            if depth == FlushDepth::Closing { 1 } else { BATCHES_BETWEEN_SNAPSHOTS.max(self.producers.len()) };
        let needs_snapshot = is_deep && self.unflushed.batches_since_snapshot >= allowance;
        let marks = (is_deep && self.cleaner_checkpoint != self.saved_cleaner_checkpoint)
            .then(|| self.cleaner_checkpoint.clone());
        let (from, has_work) = match is_deep {
            true => (self.unflushed.fully_flushed_end, self.has_unflushed_state() || needs_snapshot),
            false => (
                self.unflushed.flushed_records_end,
                self.unflushed.flushed_records_end < end_offset || self.unflushed.has_changed_file_names,
            ),
        };
        if !has_work || !self.has_directory() {
            return Ok(None);
        }
        let mut files = Vec::new();
        for segment in self.segments.iter_mut().rev().take_while(|segment| segment.end_offset >= from) {
            files.push(segment.log_file.clone());
            if is_deep {
                segment.offset_index.write_pending()?;
                segment.time_index.write_pending()?;
                files.extend([&segment.offset_index.file, &segment.time_index.file].map(Arc::clone));
            }
        }
        if needs_snapshot {
            self.expire_producers(now_ms);
            self.unflushed.producer_snapshots.insert(end_offset, self.producers.encode());
            self.unflushed.batches_since_snapshot = 0;
            self.unflushed.bytes_since_snapshot = 0;
        }
        let needs_manifest = is_deep && (self.unflushed.has_stale_manifest || !self.transactions.aborts.is_saved());
        self.unflushed.has_stale_manifest &= !is_deep;
        let last_written = self.segments.iter().rfind(|segment| segment.base_offset < end_offset);
        let newest_ms = last_written.map_or(NO_TIMESTAMP, |segment| segment.newest_ms());
        self.unflushed.has_changes &= !is_deep;
        let snapshots = if is_deep { self.unflushed.producer_snapshots.clone() } else { BTreeMap::new() };
        Ok(Some(FlushJob {
            resources: self.resources.clone(),
            directory: self.directory.clone(),
            result: CompletedFlush {
                end_offset,
                newest_ms,
                high_watermark,
                depth,
                cleaner_checkpoint: marks,
                producer_snapshots: snapshots,
            },
            files,
            manifest_file: needs_manifest.then(|| self.manifest().encode()),
            epochs_file: (is_deep && std::mem::take(&mut self.epochs.is_dirty)).then(|| self.epochs.render()),
            abort_file_changes: if is_deep {
                self.transactions.aborts.take_changes(self.transactions_resolved_end())
            } else {
                Vec::new()
            },
            obsolete_snapshots: if is_deep { self.take_obsolete_snapshots(high_watermark) } else { Vec::new() },
            has_changed_file_names: std::mem::take(&mut self.unflushed.has_changed_file_names),
            is_new_directory: std::mem::take(&mut self.unflushed.is_new_directory),
        }))
    }

    /// A truncation stops at the high watermark, so the newest at or below it is the oldest that one could need.
    fn take_obsolete_snapshots(&mut self, high_watermark: Offset) -> Vec<Offset> {
        let all = self.producer_snapshots.iter().chain(self.unflushed.producer_snapshots.keys());
        let needed = all.copied().filter(|&offset| offset <= high_watermark).max().unwrap_or_default();
        let begins_segment =
            |offset| self.segments.binary_search_by_key(&offset, |segment| segment.base_offset).is_ok();
        self.producer_snapshots.extract_if(..needed, |&offset| !begins_segment(offset)).collect()
    }

    /// Takes note of what [`SyncJob::run`] returned.
    pub fn finish_flush(&mut self, synced: CompletedFlush) {
        let CompletedFlush {
            end_offset,
            newest_ms,
            high_watermark,
            depth,
            cleaner_checkpoint: marks,
            producer_snapshots: snapshots,
        } = synced;
        assert!(end_offset <= self.end_offset(), "{} was truncated during a sync", self.name);
        self.unflushed.flushed_records_end = end_offset;
        if depth > FlushDepth::Records {
            self.unflushed.fully_flushed_end = end_offset;
            self.unflushed.flushed_newest_ms = newest_ms;
            self.transactions.aborts.unload_before(high_watermark);
        }
        if let Some(marks) = marks {
            self.saved_cleaner_checkpoint = marks;
        }
        self.unflushed.producer_snapshots.retain(|offset, _| !snapshots.contains_key(offset));
        self.producer_snapshots.extend(snapshots.into_keys());
    }

    /// Leaves to the next job what one has failed to write. There is no such remedy for a sync that failed.
    pub fn abandon_flush(&mut self) {
        (self.unflushed.has_changes, self.unflushed.has_changed_file_names, self.unflushed.is_new_directory) =
            (true, true, true);
        self.unflushed.has_stale_manifest = true;
        self.epochs.is_dirty = true;
        // Any of these may have been written, and a cut must then remove it.
        self.producer_snapshots.extend(self.unflushed.producer_snapshots.keys());
        self.transactions.aborts.mark_unsaved();
    }
}

impl FlushJob {
    pub fn run(self) -> DiskResult<CompletedFlush> {
        self.run_with_progress(|| ())
    }

    /// Calls `note_progress` after each file, since there may be any number of them.
    pub fn run_with_progress(self, note_progress: impl Fn()) -> DiskResult<CompletedFlush> {
        let Self { resources, directory, .. } = &self;
        let disk = &resources.disk;
        let replace = |path: PathBuf, content: &[u8]| disk.replace(&path, content).inspect(|()| note_progress());
        for file in &self.files {
            file.flush()?;
            note_progress();
        }
        if self.is_new_directory {
            LazyFile::new(resources, directory.join(TOPIC_ID_FILE)).flush()?;
            disk.fsync_parent(directory)?;
        }
        if self.has_changed_file_names {
            disk.fsync_dir(directory).during("sync", directory)?;
        }
        if let Some(epochs) = &self.epochs_file {
            replace(directory.join(epochs::FILE_NAME), epochs)?;
        }
        // Recovery takes a snapshot as proof that the aborts before it are saved.
        for (name, content) in &self.abort_file_changes {
            let path = offset_file(directory, *name, aborts::EXTENSION);
            match content {
                Some(content) => replace(path, content)?,
                None => disk.remove_if_exists(&path)?,
            }
        }
        // Before the snapshots too, or a crash could leave one with no way to tell that an abort file has gone missing.
        if let Some(manifest) = &self.manifest_file {
            replace(directory.join(manifest::FILE_NAME), manifest)?;
        }
        for (&offset, snapshot) in &self.result.producer_snapshots {
            replace(offset_file(directory, offset, SNAPSHOT_EXTENSION), snapshot)?;
        }
        if let Some(marks) = &self.result.cleaner_checkpoint {
            replace(directory.join(cleaner_checkpoint::FILE_NAME), marks.render().as_bytes())?;
        }
        for &offset in &self.obsolete_snapshots {
            disk.remove_if_exists(&offset_file(directory, offset, SNAPSHOT_EXTENSION))?;
        }
        Ok(self.result)
    }
}
