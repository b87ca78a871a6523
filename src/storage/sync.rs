//! Making a log durable, without holding its lock meanwhile.

use std::path::PathBuf;
use std::sync::Arc;

use floodmark_host::{DiskResult, IoContext};
use floodmark_wire::Offset;

use crate::files::LazyFile;
use crate::log::TOPIC_ID_FILE;
use crate::producers::SNAPSHOT_EXTENSION;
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
}

impl Unsynced {
    pub fn note_appends(&mut self, batches: usize) {
        self.content = true;
        self.batches_since_snapshot += batches;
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
#[derive(Clone, Copy, Debug)]
pub struct Synced {
    end_offset: Offset,
    depth: Depth,
}

/// One log runs one of these at a time.
#[must_use]
pub struct SyncJob {
    resources: Arc<Resources>,
    directory: PathBuf,
    promise: Synced,
    files: Vec<Arc<LazyFile>>,
    epochs: Option<String>,
    snapshot: Option<Vec<u8>>,
    obsolete_snapshots: Vec<Offset>,
    has_new_file_names: bool,
    is_new_directory: bool,
}

impl Log {
    /// Recovery need not look at anything before this offset.
    pub fn synced_end(&self) -> Offset {
        self.unsynced.from
    }

    /// The records before this offset survive a power loss.
    pub fn durable_end(&self) -> Offset {
        self.unsynced.records_from
    }

    /// `None` if there is nothing to do.
    pub fn begin_sync(&mut self, depth: Depth, high_watermark: Offset, now_ms: i64) -> DiskResult<Option<SyncJob>> {
        let (is_deep, end_offset) = (depth > Depth::Records, self.end_offset());
        let allowance = if depth == Depth::Closing { 1 } else { BATCHES_BETWEEN_SNAPSHOTS.max(self.producers.len()) };
        let needs_snapshot = is_deep && self.unsynced.batches_since_snapshot >= allowance;
        let (from, has_work) = match is_deep {
            true => (self.unsynced.from, self.unsynced.content || needs_snapshot),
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
        let mut job = SyncJob {
            resources: self.resources.clone(),
            directory: self.directory.clone(),
            promise: Synced { end_offset, depth },
            files,
            epochs: (is_deep && std::mem::take(&mut self.epochs.changed)).then(|| self.epochs.render()),
            snapshot: None,
            obsolete_snapshots: Vec::new(),
            has_new_file_names: std::mem::take(&mut self.unsynced.file_names),
            is_new_directory: std::mem::take(&mut self.unsynced.directory),
        };
        self.unsynced.content &= !is_deep;
        if needs_snapshot {
            self.producers.expire(now_ms - self.config.producer_expiration_ms);
            job.snapshot = Some(self.producers.encode());
            self.unsynced.batches_since_snapshot = 0;
            self.snapshots.retain(|&offset| offset < end_offset);
            // A truncation stops at the high watermark, so the newest snapshot at or below it is the oldest needed.
            let committed = self.snapshots.partition_point(|&offset| offset <= high_watermark);
            job.obsolete_snapshots = self.snapshots.drain(..committed.saturating_sub(1)).collect();
            self.snapshots.push(end_offset);
        }
        Ok(Some(job))
    }

    /// Takes note of what [`SyncJob::run`] returned.
    pub fn finish_sync(&mut self, Synced { end_offset, depth }: Synced) {
        assert!(end_offset <= self.end_offset(), "{} was truncated during a sync", self.name);
        self.unsynced.records_from = end_offset;
        if depth > Depth::Records {
            self.unsynced.from = end_offset;
        }
    }

    /// Leaves to the next job what one has failed to write. There is no such remedy for a sync that failed.
    pub fn abandon_sync(&mut self) {
        (self.unsynced.content, self.unsynced.file_names, self.unsynced.directory) = (true, true, true);
        self.epochs.changed = true;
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
        if let Some(snapshot) = &self.snapshot {
            disk.replace(&offset_file(directory, self.promise.end_offset, SNAPSHOT_EXTENSION), snapshot)?;
        }
        for &offset in &self.obsolete_snapshots {
            disk.discard(&offset_file(directory, offset, SNAPSHOT_EXTENSION))?;
        }
        Ok(self.promise)
    }
}
