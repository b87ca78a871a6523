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
    /// Everything before this offset is durable.
    pub from: Offset,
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
        self.from = self.from.min(end_offset);
        (self.content, self.file_names) = (true, true);
    }
}

/// One log runs one of these at a time. After a failure nothing more can be assumed of the log: the kernel may have
/// marked the pages clean, so a second attempt could succeed without writing them.
#[must_use]
pub struct SyncJob {
    resources: Arc<Resources>,
    directory: PathBuf,
    /// The end of the log when the job was made, which is all that it vouches for.
    end_offset: Offset,
    files: Vec<Arc<LazyFile>>,
    epochs: Option<String>,
    snapshot: Option<Vec<u8>>,
    obsolete_snapshots: Vec<Offset>,
    has_new_file_names: bool,
    is_new_directory: bool,
}

impl Log {
    /// Everything before this offset survives a power loss.
    pub fn synced_end(&self) -> Offset {
        self.unsynced.from
    }

    /// `None` if there is nothing to do. With `closing`, the job also saves what spares the next start a scan.
    pub fn begin_sync(&mut self, high_watermark: Offset, closing: bool, now_ms: i64) -> DiskResult<Option<SyncJob>> {
        let allowance = if closing { 1 } else { BATCHES_BETWEEN_SNAPSHOTS.max(self.producers.len()) };
        let needs_snapshot = self.unsynced.batches_since_snapshot >= allowance;
        if !self.unsynced.content && !needs_snapshot {
            return Ok(None);
        }
        let mut files = Vec::new();
        for segment in self.segments.iter_mut().rev().take_while(|segment| segment.end_offset >= self.unsynced.from) {
            segment.offsets.write_pending()?;
            segment.times.write_pending()?;
            files.extend(segment.files().map(Arc::clone));
        }
        let mut job = SyncJob {
            resources: self.resources.clone(),
            directory: self.directory.clone(),
            end_offset: self.end_offset(),
            files,
            epochs: std::mem::take(&mut self.epochs.changed).then(|| self.epochs.render()),
            snapshot: None,
            obsolete_snapshots: Vec::new(),
            has_new_file_names: std::mem::take(&mut self.unsynced.file_names),
            is_new_directory: std::mem::take(&mut self.unsynced.directory),
        };
        self.unsynced.content = false;
        if needs_snapshot {
            self.producers.expire(now_ms - self.config.producer_expiration_ms);
            job.snapshot = Some(self.producers.encode());
            self.unsynced.batches_since_snapshot = 0;
            self.snapshots.retain(|&offset| offset < job.end_offset);
            // A truncation stops at the high watermark, so the newest snapshot at or below it is the oldest needed.
            let committed = self.snapshots.partition_point(|&offset| offset <= high_watermark);
            job.obsolete_snapshots = self.snapshots.drain(..committed.saturating_sub(1)).collect();
            self.snapshots.push(job.end_offset);
        }
        Ok(Some(job))
    }

    /// Takes note of what [`SyncJob::run`] returned.
    pub fn finish_sync(&mut self, synced_end: Offset) {
        assert!(synced_end <= self.end_offset(), "{} was truncated during a sync", self.name);
        self.unsynced.from = synced_end;
    }
}

impl SyncJob {
    /// Returns the offset before which the log is now durable.
    pub fn run(self) -> DiskResult<Offset> {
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
            disk.replace(&offset_file(directory, self.end_offset, SNAPSHOT_EXTENSION), snapshot)?;
        }
        for &offset in &self.obsolete_snapshots {
            disk.discard(&offset_file(directory, offset, SNAPSHOT_EXTENSION))?;
        }
        Ok(self.end_offset)
    }
}
