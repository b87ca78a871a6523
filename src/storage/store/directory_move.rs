//! Moves a log to another of its broker's directories while the log is in use (KIP-113).
//!
//! Segments and their indexes only grow, unless the log is truncated or compacted. So they are copied in chunks without
//! the log's lock, and only the last bytes and the small files are copied under it.

use std::io::{self, ErrorKind, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_host::{DiskResult, IoContext, OpenMode};
use floodmark_wire::Offset;

use super::{FUTURE_SUFFIX, LogStore, TRASH_SUFFIX};
use crate::directory::create_folder;
use crate::files::LazyFile;
use crate::producers::SNAPSHOT_EXTENSION;
use crate::segment::{SEGMENT_EXTENSIONS, offset_file};
use crate::wal::{CommitNumber, WalState};
use crate::{Log, LogResources, leave_wal};

const COPY_CHUNK_BYTES: u64 = 1 << 20;

/// The extent of the segment that is being copied.
#[derive(Clone, Copy)]
struct SourceSegment {
    base_offset: Offset,
    size: u64,
    /// The base offset of the next segment, or `None` if this is the active one.
    end_offset: Option<Offset>,
}

/// A move in progress. The log must not be compacted while it lasts.
pub struct LogDirectoryMove {
    resources: Arc<LogResources>,
    source: PathBuf,
    /// The folder that holds the copy.
    future_directory: PathBuf,
    /// [`Log::truncation_count`] when the move began.
    truncation_count: u64,
    /// The segment that is being copied, as of the last [`Self::refresh`].
    segment: SourceSegment,
    pub copied_bytes: u64,
}

impl LogDirectoryMove {
    /// Where the segment that is being copied begins.
    pub fn current_base_offset(&self) -> Offset {
        self.segment.base_offset
    }

    /// Looks at how far the log has grown. Returns false if it has been truncated, which makes the copy worthless.
    pub fn refresh(&mut self, log: &Log) -> bool {
        let next = log.segments.partition_point(|segment| segment.base_offset < self.segment.base_offset);
        if let Some(segment) = log.segments.get(next) {
            let end_offset = log.segments.get(next + 1).map(|following| following.base_offset);
            self.segment = SourceSegment { base_offset: segment.base_offset, size: segment.size, end_offset };
        }
        log.truncation_count() == self.truncation_count
    }

    /// Copies at most `limit` bytes of records, and returns whether any remain. Blocks on the disk.
    pub fn copy_next_chunk(&mut self, limit: u64) -> DiskResult<bool> {
        let SourceSegment { base_offset, size, end_offset } = self.segment;
        let name = |extension| offset_file(Path::new(""), base_offset, extension);
        create_folder(&*self.resources.disk, &self.future_directory)?;
        let copied_size =
            if size == 0 { 0 } else { self.extend_copy(&name("log"), |copied| size.min(copied + limit))? };
        if let Some(end_offset) = end_offset.filter(|_| copied_size >= size) {
            for extension in SEGMENT_EXTENSIONS {
                self.extend_copy(&name(extension), |_| u64::MAX)?;
            }
            // Copy the segment's producer snapshot now, if it has one. Flushing one for every segment at the end of the
            // move would hold up the log's writers.
            match self.extend_copy(&name(SNAPSHOT_EXTENSION), |_| u64::MAX) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => self.segment.base_offset = end_offset,
            }
        }
        Ok(copied_size < size || end_offset.is_some())
    }

    /// Extends the copy of the file `name`, fsyncs it, and returns its size. `target_size` maps the copy's current size
    /// to the size that it should reach, as far as the source allows.
    fn extend_copy(&mut self, name: &Path, target_size: impl FnOnce(u64) -> u64) -> DiskResult<u64> {
        let source = LazyFile::new(&self.resources, self.source.join(name));
        let copy_path = self.future_directory.join(name);
        let copy = self.resources.disk.open(&copy_path, OpenMode::CreateIfMissing).during("create", &copy_path)?;
        let start = copy.size().during("read", &copy_path)?;
        let end = target_size(start).min(source.size()?).max(start);
        for position in (start..end).step_by(COPY_CHUNK_BYTES as usize) {
            let mut chunk = vec![0; COPY_CHUNK_BYTES.min(end - position) as usize];
            source.read_into(&mut chunk, position)?;
            copy.write_all_at(&mut [IoSlice::new(&chunk)], position).during("write", &copy_path)?;
        }
        self.copied_bytes += end - start;
        if end > start {
            copy.fsync().during_fsync(&copy_path)?;
        }
        Ok(end)
    }

    /// Makes the copy identical to the log, which must not change meanwhile.
    fn copy_remainder(&mut self) -> DiskResult<()> {
        let disk = self.resources.disk.clone();
        let future_directory = self.future_directory.clone();
        let source_names = disk.list(&self.source).during("list", &self.source)?;
        let copied_names = disk.list(&future_directory).during("list", &future_directory)?;
        for name in &copied_names {
            if source_names.binary_search(name).is_err() {
                disk.remove_if_exists(&future_directory.join(name))?;
            }
        }
        for name in &source_names {
            self.extend_copy(Path::new(name), |_| u64::MAX)?;
        }
        disk.fsync_dir(&future_directory).during_fsync(&future_directory)
    }

    /// Removes the unfinished copy. Blocks on the disk.
    pub fn abandon(self) {
        // If this fails, the next startup cleans up what is left.
        drop(self.resources.disk.remove_dir_all(&self.future_directory));
    }
}

impl LogStore {
    /// Starts to move `log` to `destination`, which must be one of this store's directories. The caller must either
    /// finish the move or abandon it.
    pub fn begin_directory_move(&self, log: &Log, destination: &Path) -> LogDirectoryMove {
        LogDirectoryMove {
            resources: self.resources.clone(),
            source: log.folder.path.clone(),
            future_directory: destination.join(self.temporary_folder_name(log, FUTURE_SUFFIX)),
            truncation_count: log.truncation_count(),
            segment: SourceSegment { base_offset: Offset(0), size: 0, end_offset: None },
            copied_bytes: 0,
        }
    }

    /// Copies the rest, and switches `log` to its new directory. After an error the log is still in the old one. Blocks
    /// on the disk.
    pub fn finish_directory_move(&self, log: &mut Log, directory_move: &mut LogDirectoryMove) -> DiskResult<()> {
        let disk = &self.resources.disk;
        let old_directory = self.directory_of(log);
        let new_folder = directory_move.future_directory.with_file_name(log.name.to_string());
        let has_destination_failed =
            || !self.online_directories().any(|directory| new_folder.parent() == Some(&directory.path));
        leave_wal(log)?;
        if log.has_directory() && !has_destination_failed() {
            directory_move.copy_remainder()?;
        }
        if has_destination_failed() {
            return Err(io::Error::other("its directory has failed")).during("create", &new_folder);
        }
        if log.has_directory() {
            disk.rename(&directory_move.future_directory, &new_folder)
                .during("rename", &directory_move.future_directory)?;
            // For a moment there are two identical logs, and recovery may take either. After an error the log keeps
            // growing in the old directory, so recovery prefers that one. Record the copy's new name, so that
            // abandoning the move still removes it.
            directory_move.future_directory.clone_from(&new_folder);
            disk.fsync_parent(&new_folder)?;
            let trash = old_directory.path.join(self.temporary_folder_name(log, TRASH_SUFFIX));
            disk.rename(&log.folder.path, &trash).during("rename", &log.folder.path)?;
            old_directory.state.lock().trash.push(trash);
            if let Err(error) = disk.fsync_parent(&log.folder.path) {
                self.take_directory_offline(&old_directory.path, &error);
            }
        }
        let checkpoint = old_directory.state.lock().checkpoints.get(&log.name).copied();
        old_directory.unregister_log(&log.name);
        switch_folder(log, new_folder);
        let new_directory = self.directory_of(log);
        log.wal = WalState::new(&new_directory.wal, self.resources.wal_partition_bytes);
        let state = &mut *new_directory.state.lock();
        if let Some(checkpoint) = checkpoint {
            state.checkpoints.insert(log.name.clone(), checkpoint);
        }
        state.log_count += 1;
        state.checkpoints_changed = true;
        Ok(())
    }
}

/// Points the log and its segments at the copies of their files in `directory`.
fn switch_folder(log: &mut Log, directory: PathBuf) {
    log.invalidate_reads();
    for segment in log.segments.iter_mut() {
        segment.last_wal_commit = CommitNumber::default();
        for file in [&mut segment.log_file, &mut segment.offset_index.file, &mut segment.time_index.file] {
            *file = LazyFile::new(&log.folder.resources, directory.join(file.path().file_name().unwrap_or_default()));
        }
    }
    log.folder.path = directory;
}
