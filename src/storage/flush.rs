//! Flushing a log to disk, without holding its lock during the fsyncs.
//!
//! [`FlushJob::plan`] collects the work under the lock, [`FlushJob::run`] does it without the lock, and
//! [`CompletedFlush::apply`] records the result under the lock again.

use std::path::PathBuf;
use std::sync::Arc;

use floodmark_host::{DiskResult, end_of_step, run_steps};
use floodmark_wire::Offset;
use floodmark_wire::records::NO_TIMESTAMP;

use crate::aborts::{self, AbortFileChange};
use crate::cleaner_checkpoint::{self, CleanerCheckpoint};
use crate::files::LazyFile;
use crate::folder::{LogFolder, TOPIC_ID_FILE};
use crate::manifest::{self, Manifest};
use crate::producer_snapshots::EncodedSnapshots;
use crate::producers::SNAPSHOT_EXTENSION;
use crate::{Log, epochs};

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
    producer_snapshots: EncodedSnapshots,
}

/// A flush, to be run with the log's lock released. A log must run only one at a time.
#[must_use]
pub struct FlushJob {
    folder: LogFolder,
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

impl CompletedFlush {
    /// Records the result of a successful [`FlushJob::run`] in its log.
    pub fn apply(self, log: &mut Log) {
        assert!(self.end_offset <= log.end_offset(), "{} was truncated during a flush", log.name);
        let unflushed = &mut log.unflushed;
        unflushed.flushed_segments_end = self.end_offset;
        unflushed.flushed_records_end = log.wal.extend_flushed_end(unflushed.flushed_records_end.max(self.end_offset));
        unflushed.flushed_truncations = self.truncations;
        log.wal.on_flush_finished(log.name.id);
        if self.depth > FlushDepth::Records {
            unflushed.fully_flushed_end = self.end_offset;
            unflushed.flushed_newest_ms = self.newest_ms;
            log.transactions.aborts.unload_before(self.high_watermark);
        }
        if let Some(cleaner_checkpoint) = self.cleaner_checkpoint {
            log.cleaner.saved = cleaner_checkpoint;
        }
        log.snapshots.on_saved(self.producer_snapshots);
    }
}

impl FlushJob {
    /// Collects the work of flushing `log`. Returns `None` if there is nothing to do.
    ///
    /// The changes count as flushed from here on. If the job fails to write, call [`Self::abandon`].
    pub fn plan(log: &mut Log, depth: FlushDepth, high_watermark: Offset, now_ms: i64) -> DiskResult<Option<Self>> {
        let is_full_flush = depth > FlushDepth::Records;
        let end_offset = log.end_offset();
        let needs_snapshot = is_full_flush && log.snapshots.is_due(&log.producers, depth == FlushDepth::Closing);
        let from = if is_full_flush { log.unflushed.fully_flushed_end } else { log.unflushed.flushed_segments_end };
        let has_work = if is_full_flush {
            log.has_unflushed_state() || needs_snapshot
        } else {
            from < end_offset || log.unflushed.has_changed_file_names || log.unflushed.has_unflushed_truncation()
        };
        if !has_work || !log.has_directory() {
            return Ok(None);
        }
        let mut files = Vec::new();
        for segment in log.segments.iter_mut().rev().take_while(|segment| segment.end_offset >= from) {
            files.push(segment.log_file.clone());
            if is_full_flush {
                segment.offset_index.write_pending()?;
                segment.time_index.write_pending()?;
                files.extend([&segment.offset_index.file, &segment.time_index.file].map(Arc::clone));
            }
        }
        log.wal.on_flush_begun();
        if needs_snapshot {
            log.expire_producers(now_ms);
            log.snapshots.take_at_log_end(end_offset, &log.producers);
        }
        let last_written = log.segments.iter().rfind(|segment| segment.base_offset < end_offset);
        let mut job = Self {
            folder: log.folder.clone(),
            result: CompletedFlush {
                end_offset,
                truncations: log.unflushed.truncations,
                newest_ms: last_written.map_or(NO_TIMESTAMP, |segment| segment.newest_ms()),
                high_watermark,
                depth,
                cleaner_checkpoint: None,
                producer_snapshots: EncodedSnapshots::new(),
            },
            files,
            manifest_file: None,
            epochs_file: None,
            abort_file_changes: Vec::new(),
            obsolete_snapshots: Vec::new(),
            has_changed_file_names: std::mem::take(&mut log.unflushed.has_changed_file_names),
            is_new_directory: std::mem::take(&mut log.unflushed.is_new_directory),
        };
        if is_full_flush {
            job.add_small_files(log);
        }
        Ok(Some(job))
    }

    /// Adds the files beside the segments that are out of date.
    fn add_small_files(&mut self, log: &mut Log) {
        self.result.cleaner_checkpoint = (!log.cleaner.is_saved()).then(|| log.cleaner.current.clone());
        self.result.producer_snapshots = log.snapshots.unsaved().clone();
        // The manifest lists the last abort of each `.txnindex` file, so it changes when those files do.
        if log.unflushed.has_stale_manifest || !log.transactions.aborts.is_saved() {
            self.manifest_file = Some(Manifest::describe(log).encode());
        }
        if log.epochs.is_dirty {
            self.epochs_file = Some(log.epochs.render());
        }
        self.abort_file_changes = log.transactions.aborts.take_changes(log.transactions_resolved_end());
        self.obsolete_snapshots = log.snapshots.take_obsolete(self.result.high_watermark, &log.segments);
        log.unflushed.has_stale_manifest = false;
        log.unflushed.has_changes = false;
        log.epochs.is_dirty = false;
    }

    /// Marks all of `log` as unflushed again after its job has failed to write a file, so that the next job retries.
    ///
    /// This is no remedy for a failed fsync, after which the kernel may have dropped the data.
    pub fn abandon(log: &mut Log) {
        log.unflushed.has_changes = true;
        log.unflushed.has_changed_file_names = true;
        log.unflushed.is_new_directory = true;
        log.unflushed.has_stale_manifest = true;
        log.epochs.is_dirty = true;
        log.snapshots.on_flush_failed();
        log.transactions.aborts.mark_unsaved();
    }

    /// Writes and fsyncs the files. Blocks on the disk.
    pub fn run(self) -> DiskResult<CompletedFlush> {
        run_steps(self.run_in_steps(|| ()))
    }

    /// Like [`Self::run`], but as a disk job with a step for each file. It calls `on_progress` after each, so that the
    /// caller can tell a flush of many files from a stuck disk.
    pub async fn run_in_steps(self, on_progress: impl Fn() + Sync) -> DiskResult<CompletedFlush> {
        let folder = &self.folder;
        let disk = folder.disk();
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
            LazyFile::new(&folder.resources, folder.file(TOPIC_ID_FILE)).flush()?;
            disk.fsync_parent(&folder.path)?;
            end_of_step().await;
        }
        if self.has_changed_file_names {
            folder.fsync()?;
            end_of_step().await;
        }
        if let Some(error) = missing_file {
            return Err(error);
        }
        if let Some(epochs) = &self.epochs_file {
            replace(folder.file(epochs::FILE_NAME), epochs).await?;
        }
        // The `.txnindex` files come before the producer snapshots, because recovery takes a snapshot as proof that all
        // aborts before it are saved.
        for (base_offset, content) in &self.abort_file_changes {
            let path = folder.offset_file(*base_offset, aborts::EXTENSION);
            match content {
                Some(content) => replace(path, content).await?,
                None => disk.remove_if_exists(&path)?,
            }
        }
        // The manifest also comes before the snapshots. Otherwise a crash could leave a snapshot on disk with no way to
        // tell that a `.txnindex` file has gone missing.
        if let Some(manifest) = &self.manifest_file {
            replace(folder.file(manifest::FILE_NAME), manifest).await?;
        }
        for (&offset, snapshot) in &self.result.producer_snapshots {
            replace(folder.offset_file(offset, SNAPSHOT_EXTENSION), snapshot).await?;
        }
        if let Some(checkpoint) = &self.result.cleaner_checkpoint {
            replace(folder.file(cleaner_checkpoint::FILE_NAME), checkpoint.render().as_bytes()).await?;
        }
        for &offset in &self.obsolete_snapshots {
            disk.remove_if_exists(&folder.offset_file(offset, SNAPSHOT_EXTENSION))?;
        }
        Ok(self.result)
    }
}
