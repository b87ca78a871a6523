//! Making a log durable, without holding its lock meanwhile.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use floodmark_host::{DiskResult, IoContext};
use floodmark_wire::Offset;

use crate::aborts::{self, FileChange};
use crate::files::LazyFile;
use crate::log::TOPIC_ID_FILE;
use crate::marks::{self, Marks};
use crate::producers::{Producers, SNAPSHOT_EXTENSION};
use crate::segment::offset_file;
use crate::{Log, Resources, epochs};

/// Rebuilding the producers reads the header of every batch since their last snapshot, which this bounds.
const BATCHES_BETWEEN_SNAPSHOTS: usize = 10_000;

/// What a power loss could still take from a log.
#[derive(Debug, Default)]
pub(crate) struct Unsynced {
    /// Everything before this offset is durable, with its indexes and epochs.
    pub from: Offset,
    /// The records before this offset are durable. It is never below `from`.
    pub records_from: Offset,
    pub content: bool,
    /// Files were created in, or removed from, the log's directory.
    pub file_names: bool,
    /// The directory itself is new.
    pub directory: bool,
    pub batches_since_snapshot: usize,
    /// Snapshots of the producers, by offset.
    pub snapshots: BTreeMap<Offset, Vec<u8>>,
}

impl Unsynced {
    pub fn note_appends(&mut self, batches: usize) {
        self.content = true;
        self.batches_since_snapshot += batches;
    }

    /// Each segment begins with one, so that the producers outlive the segments before it. None at all means no producer.
    pub fn note_producers(&mut self, offset: Offset, producers: &Producers) {
        if producers.len() > 0 {
            self.snapshots.insert(offset, producers.encode());
            self.content = true;
        }
    }

    pub fn note_cut(&mut self, end_offset: Offset) {
        (self.from, self.records_from) = (self.from.min(end_offset), self.records_from.min(end_offset));
        (self.content, self.file_names) = (true, true);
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
    epochs: Option<String>,
    aborts: Vec<FileChange>,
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

    /// `None` if there is nothing to do.
    pub fn begin_sync(&mut self, depth: Depth, high_watermark: Offset, now_ms: i64) -> DiskResult<Option<SyncJob>> {
        let (is_deep, end_offset) = (depth > Depth::Records, self.end_offset());
        let allowance = if depth == Depth::Closing { 1 } else { BATCHES_BETWEEN_SNAPSHOTS.max(self.producers.len()) };
        let needs_snapshot = is_deep && self.unsynced.batches_since_snapshot >= allowance;
        let marks = (is_deep && self.marks != self.saved_marks).then(|| self.marks.clone());
        let has_stale_files = marks.is_some() || !self.outcomes.aborts.is_saved();
        let (from, has_work) = match is_deep {
            true => (self.unsynced.from, self.unsynced.content || needs_snapshot || has_stale_files),
            false => (self.unsynced.records_from, self.unsynced.records_from < end_offset || self.unsynced.file_names),
        };
        if !has_work {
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
        }
        self.unsynced.content &= !is_deep;
        let snapshots = if is_deep { self.unsynced.snapshots.clone() } else { BTreeMap::new() };
        Ok(Some(SyncJob {
            resources: self.resources.clone(),
            directory: self.directory.clone(),
            promise: Synced { end_offset, depth, marks, snapshots },
            files,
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
    pub fn finish_sync(&mut self, Synced { end_offset, depth, marks, snapshots }: Synced) {
        assert!(end_offset <= self.end_offset(), "{} was truncated during a sync", self.name);
        self.unsynced.records_from = end_offset;
        if depth > Depth::Records {
            self.unsynced.from = end_offset;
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
        self.epochs.changed = true;
        // Any of these may have been written, and a cut must then remove it.
        self.snapshots.extend(self.unsynced.snapshots.keys());
        self.outcomes.aborts.note_unsaved();
    }
}

impl SyncJob {
    pub fn run(self) -> DiskResult<Synced> {
        let Self { resources, directory, .. } = &self;
        let disk = &resources.disk;
        self.files.iter().try_for_each(|file| file.sync())?;
        if self.is_new_directory {
            LazyFile::new(resources, directory.join(TOPIC_ID_FILE)).sync()?;
            disk.sync_parent(directory)?;
        }
        if self.has_new_file_names {
            disk.sync_dir(directory).during("sync", directory)?;
        }
        if let Some(epochs) = &self.epochs {
            disk.replace(&directory.join(epochs::FILE_NAME), epochs.as_bytes())?;
        }
        // Recovery takes a snapshot as proof that the aborts before it are saved.
        for (name, content) in &self.aborts {
            let path = offset_file(directory, *name, aborts::EXTENSION);
            content.as_ref().map_or_else(|| disk.discard(&path), |content| disk.replace(&path, content))?;
        }
        for (&offset, snapshot) in &self.promise.snapshots {
            disk.replace(&offset_file(directory, offset, SNAPSHOT_EXTENSION), snapshot)?;
        }
        if let Some(marks) = &self.promise.marks {
            disk.replace(&directory.join(marks::FILE_NAME), marks.render().as_bytes())?;
        }
        for &offset in &self.obsolete_snapshots {
            disk.discard(&offset_file(directory, offset, SNAPSHOT_EXTENSION))?;
        }
        Ok(self.promise)
    }
}
