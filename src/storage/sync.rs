//! Making a log durable, without holding its lock meanwhile.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use floodmark_host::{DiskResult, IoContext};
use floodmark_wire::Offset;
use floodmark_wire::records::{Batch, NO_TIMESTAMP};

use crate::aborts::{self, FileChange};
use crate::files::LazyFile;
use crate::log::TOPIC_ID_FILE;
use crate::marks::{self, Marks};
use crate::producers::{Producers, SNAPSHOT_EXTENSION};
use crate::segment::offset_file;
use crate::{Log, Resources, epochs, manifest};

/// Rebuilding the producers reads the header of every batch since their last snapshot, which this bounds.
const BATCHES_BETWEEN_SNAPSHOTS: usize = 10_000;
/// A snapshot up to this size costs no more than the other files of a new segment.
const SMALL_SNAPSHOT_BYTES: usize = 4096;

/// What a power loss could still take from a log.
#[derive(Debug)]
pub(crate) struct Unsynced {
    /// Everything before this offset is durable, with its indexes and epochs.
    pub from: Offset,
    /// The records before this offset are durable. It is never below `from`.
    pub records_from: Offset,
    /// The time from which the segment with the record before `from` aged, as of the sync that reached there.
    pub synced_newest_ms: i64,
    pub content: bool,
    /// The manifest on disk is out of date.
    pub manifest: bool,
    /// Files were created in, or removed from, the log's directory.
    pub file_names: bool,
    /// The directory itself is new.
    pub directory: bool,
    pub batches_since_snapshot: usize,
    pub bytes_since_snapshot: usize,
    /// Snapshots of the producers, by offset.
    pub snapshots: BTreeMap<Offset, Vec<u8>>,
}

impl Default for Unsynced {
    fn default() -> Self {
        Self {
            from: Offset(0),
            records_from: Offset(0),
            synced_newest_ms: NO_TIMESTAMP,
            content: false,
            manifest: false,
            file_names: false,
            directory: false,
            batches_since_snapshot: 0,
            bytes_since_snapshot: 0,
            snapshots: BTreeMap::new(),
        }
    }
}

impl Unsynced {
    pub fn note_appends(&mut self, batches: &[Batch]) {
        self.content = true;
        self.batches_since_snapshot += batches.len();
        self.bytes_since_snapshot += batches.iter().map(|batch| batch.header().size).sum::<usize>();
    }

    /// Takes a snapshot where a segment begins, so that the producers outlive the segments before it.
    ///
    /// A client's timestamps can roll a segment for each record. So a large snapshot is taken only once the records
    /// since the last outweigh it, and only one waits in memory. Retention makes the one that it needs if it is lacking.
    pub fn note_roll(&mut self, base_offset: Offset, producers: &Producers) {
        let size = producers.least_snapshot_bytes();
        let is_worthwhile =
            size <= SMALL_SNAPSHOT_BYTES || self.snapshots.is_empty() && size <= self.bytes_since_snapshot;
        if size > 0 && is_worthwhile {
            self.snapshots.insert(base_offset, producers.encode());
            self.bytes_since_snapshot = 0;
            self.content = true;
        }
    }

    pub fn note_cut(&mut self, end_offset: Offset) {
        if end_offset < self.from {
            self.from = end_offset;
            self.synced_newest_ms = NO_TIMESTAMP;
        }
        self.records_from = self.records_from.min(end_offset);
        self.content = true;
        self.manifest = true;
        self.file_names = true;
    }
}

/// How much a sync makes durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// The records alone, from which recovery can rebuild the rest. That takes one sync, and no room.
    Records,
    Everything,
    /// Also saves what spares the next start a scan.
    Closing,
}

/// What a job vouches for: the log as it was when the job was made.
#[derive(Debug)]
pub struct Synced {
    end_offset: Offset,
    newest_ms: i64,
    high_watermark: Offset,
    depth: Depth,
    marks: Option<Marks>,
    snapshots: BTreeMap<Offset, Vec<u8>>,
}

/// One log runs one of these at a time.
#[must_use]
pub struct SyncJob {
    resources: Arc<Resources>,
    directory: PathBuf,
    promise: Synced,
    files: Vec<Arc<LazyFile>>,
    epochs: Option<Vec<u8>>,
    aborts: Vec<FileChange>,
    manifest: Option<Vec<u8>>,
    obsolete_snapshots: Vec<Offset>,
    has_new_file_names: bool,
    is_new_directory: bool,
}

impl Log {
    /// Recovery need not look at anything before this offset.
    pub fn fully_synced_end(&self) -> Offset {
        self.unsynced.from
    }

    /// The records before this offset survive a power loss.
    pub fn synced_records_end(&self) -> Offset {
        self.unsynced.records_from
    }

    /// Whether a sync of [`Depth::Everything`] would find anything to write.
    pub fn has_unsaved_state(&self) -> bool {
        self.unsynced.content
            || self.unsynced.manifest
            || self.marks != self.saved_marks
            || !self.outcomes.aborts.is_saved()
    }

    /// `None` if there is nothing to do.
    pub fn begin_sync(&mut self, depth: Depth, high_watermark: Offset, now_ms: i64) -> DiskResult<Option<SyncJob>> {
        let (is_deep, end_offset) = (depth > Depth::Records, self.end_offset());
        let allowance = if depth == Depth::Closing { 1 } else { BATCHES_BETWEEN_SNAPSHOTS.max(self.producers.len()) };
        let needs_snapshot = is_deep && self.unsynced.batches_since_snapshot >= allowance;
        let marks = (is_deep && self.marks != self.saved_marks).then(|| self.marks.clone());
        let (from, has_work) = match is_deep {
            true => (self.unsynced.from, self.has_unsaved_state() || needs_snapshot),
            false => (self.unsynced.records_from, self.unsynced.records_from < end_offset || self.unsynced.file_names),
        };
        if !has_work || !self.has_directory() {
            return Ok(None);
        }
        let mut files = Vec::new();
        for segment in self.segments.iter_mut().rev().take_while(|segment| segment.end_offset >= from) {
            files.push(segment.log.clone());
            if is_deep {
                segment.offsets.write_pending()?;
                segment.times.write_pending()?;
                files.extend([&segment.offsets.file, &segment.times.file].map(Arc::clone));
            }
        }
        if needs_snapshot {
            self.expire_producers(now_ms);
            self.unsynced.snapshots.insert(end_offset, self.producers.encode());
            self.unsynced.batches_since_snapshot = 0;
            self.unsynced.bytes_since_snapshot = 0;
        }
        let needs_manifest = is_deep && (self.unsynced.manifest || !self.outcomes.aborts.is_saved());
        self.unsynced.manifest &= !is_deep;
        let last_written = self.segments.iter().rfind(|segment| segment.base_offset < end_offset);
        let newest_ms = last_written.map_or(NO_TIMESTAMP, |segment| segment.newest_ms());
        self.unsynced.content &= !is_deep;
        let snapshots = if is_deep { self.unsynced.snapshots.clone() } else { BTreeMap::new() };
        Ok(Some(SyncJob {
            resources: self.resources.clone(),
            directory: self.directory.clone(),
            promise: Synced { end_offset, newest_ms, high_watermark, depth, marks, snapshots },
            files,
            manifest: needs_manifest.then(|| self.manifest().encode()),
            epochs: (is_deep && std::mem::take(&mut self.epochs.changed)).then(|| self.epochs.render()),
            aborts: if is_deep { self.outcomes.aborts.take_changes(self.settled_end()) } else { Vec::new() },
            obsolete_snapshots: if is_deep { self.take_obsolete_snapshots(high_watermark) } else { Vec::new() },
            has_new_file_names: std::mem::take(&mut self.unsynced.file_names),
            is_new_directory: std::mem::take(&mut self.unsynced.directory),
        }))
    }

    /// A truncation stops at the high watermark, so the newest at or below it is the oldest that one could need.
    fn take_obsolete_snapshots(&mut self, high_watermark: Offset) -> Vec<Offset> {
        let all = self.snapshots.iter().chain(self.unsynced.snapshots.keys());
        let needed = all.copied().filter(|&offset| offset <= high_watermark).max().unwrap_or_default();
        let begins_segment =
            |offset| self.segments.binary_search_by_key(&offset, |segment| segment.base_offset).is_ok();
        self.snapshots.extract_if(..needed, |&offset| !begins_segment(offset)).collect()
    }

    /// Takes note of what [`SyncJob::run`] returned.
    pub fn finish_sync(&mut self, synced: Synced) {
        let Synced { end_offset, newest_ms, high_watermark, depth, marks, snapshots } = synced;
        assert!(end_offset <= self.end_offset(), "{} was truncated during a sync", self.name);
        self.unsynced.records_from = end_offset;
        if depth > Depth::Records {
            self.unsynced.from = end_offset;
            self.unsynced.synced_newest_ms = newest_ms;
            self.outcomes.aborts.unload_before(high_watermark);
        }
        if let Some(marks) = marks {
            self.saved_marks = marks;
        }
        self.unsynced.snapshots.retain(|offset, _| !snapshots.contains_key(offset));
        self.snapshots.extend(snapshots.into_keys());
    }

    /// Leaves to the next job what one has failed to write. There is no such remedy for a sync that failed.
    pub fn abandon_sync(&mut self) {
        (self.unsynced.content, self.unsynced.file_names, self.unsynced.directory) = (true, true, true);
        self.unsynced.manifest = true;
        self.epochs.changed = true;
        // Any of these may have been written, and a cut must then remove it.
        self.snapshots.extend(self.unsynced.snapshots.keys());
        self.outcomes.aborts.note_unsaved();
    }
}

impl SyncJob {
    pub fn run(self) -> DiskResult<Synced> {
        self.run_with_progress(|| ())
    }

    /// Calls `note_progress` after each file, since there may be any number of them.
    pub fn run_with_progress(self, note_progress: impl Fn()) -> DiskResult<Synced> {
        let Self { resources, directory, .. } = &self;
        let disk = &resources.disk;
        let replace = |path: PathBuf, content: &[u8]| disk.replace(&path, content).inspect(|()| note_progress());
        for file in &self.files {
            file.sync()?;
            note_progress();
        }
        if self.is_new_directory {
            LazyFile::new(resources, directory.join(TOPIC_ID_FILE)).sync()?;
            disk.sync_parent(directory)?;
        }
        if self.has_new_file_names {
            disk.sync_dir(directory).during("sync", directory)?;
        }
        if let Some(epochs) = &self.epochs {
            replace(directory.join(epochs::FILE_NAME), epochs)?;
        }
        // Recovery takes a snapshot as proof that the aborts before it are saved.
        for (name, content) in &self.aborts {
            let path = offset_file(directory, *name, aborts::EXTENSION);
            match content {
                Some(content) => replace(path, content)?,
                None => disk.discard(&path)?,
            }
        }
        // Before the snapshots too, or a crash could leave one with no way to tell that an abort file has gone missing.
        if let Some(manifest) = &self.manifest {
            replace(directory.join(manifest::FILE_NAME), manifest)?;
        }
        for (&offset, snapshot) in &self.promise.snapshots {
            replace(offset_file(directory, offset, SNAPSHOT_EXTENSION), snapshot)?;
        }
        if let Some(marks) = &self.promise.marks {
            replace(directory.join(marks::FILE_NAME), marks.render().as_bytes())?;
        }
        for &offset in &self.obsolete_snapshots {
            disk.discard(&offset_file(directory, offset, SNAPSHOT_EXTENSION))?;
        }
        Ok(self.promise)
    }
}
