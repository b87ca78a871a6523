//! Moving a log to another of its broker's directories while it is in use (KIP-113).
//!
//! Segments and their indexes only grow, unless the log is cut or compacted. So they are copied piece by piece without
//! the log's lock, and only the last bytes and the small files under it.

use std::io::{self, ErrorKind, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_host::{DiskResult, IoContext, OpenMode};
use floodmark_wire::Offset;

use super::{FUTURE_SUFFIX, LogStore, TRASH_SUFFIX};
use crate::files::LazyFile;
use crate::producers::SNAPSHOT_EXTENSION;
use crate::segment::{SEGMENT_EXTENSIONS, offset_file};
use crate::{Log, LogResources};

const COPY_CHUNK_BYTES: u64 = 1 << 20;

/// The log must not be compacted while this lasts.
pub struct LogDirectoryMove {
    resources: Arc<LogResources>,
    source: PathBuf,
    future_directory: PathBuf,
    truncation_count: u64,
    /// The segment that is being copied, as it was when last looked at: its base, its size, and its end if it is rolled.
    segment: (Offset, u64, Option<Offset>),
    pub copied_bytes: u64,
}

impl LogDirectoryMove {
    /// Where the segment that is being copied begins.
    pub fn current_base_offset(&self) -> Offset {
        self.segment.0
    }

    /// Takes note of how far the log has grown. Returns false if it has been cut, which makes the copy worthless.
    pub fn refresh(&mut self, log: &Log) -> bool {
        let next = log.segments.partition_point(|segment| segment.base_offset < self.segment.0);
        if let Some(segment) = log.segments.get(next) {
            let end = log.segments.get(next + 1).map(|following| following.base_offset);
            self.segment = (segment.base_offset, segment.size, end);
        }
        log.truncation_count() == self.truncation_count
    }

    /// Copies at most `limit` bytes of records, and returns whether that leaves any. Blocks.
    pub fn copy_next_chunk(&mut self, limit: u64) -> DiskResult<bool> {
        let (base, size, end) = self.segment;
        let name = |extension| offset_file(Path::new(""), base, extension);
        self.resources.disk.create_dir_all(&self.future_directory).during("create", &self.future_directory)?;
        let reached = if size == 0 { 0 } else { self.extend_copy(&name("log"), |copied| size.min(copied + limit))? };
        if let Some(end) = end.filter(|_| reached >= size) {
            SEGMENT_EXTENSIONS
                .iter()
                .try_for_each(|extension| self.extend_copy(&name(extension), |_| u64::MAX).map(drop))?;
            // Each segment has one, and to sync them all at the end would hold up the log's writers.
            match self.extend_copy(&name(SNAPSHOT_EXTENSION), |_| u64::MAX) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => self.segment.0 = end,
            }
        }
        Ok(reached < size || end.is_some())
    }

    /// Brings the copy of a file up to the size that `goal` gives for what it has, syncs it, and returns its size.
    fn extend_copy(&mut self, name: &Path, goal: impl FnOnce(u64) -> u64) -> DiskResult<u64> {
        let (from, to) = (LazyFile::new(&self.resources, self.source.join(name)), self.future_directory.join(name));
        let copy = self.resources.disk.open(&to, OpenMode::CreateIfMissing).during("create", &to)?;
        let start = copy.size().during("read", &to)?;
        let end = goal(start).min(from.size()?).max(start);
        for position in (start..end).step_by(COPY_CHUNK_BYTES as usize) {
            let mut piece = vec![0; COPY_CHUNK_BYTES.min(end - position) as usize];
            from.read_into(&mut piece, position)?;
            copy.write_all_at(&mut [IoSlice::new(&piece)], position).during("write", &to)?;
        }
        self.copied_bytes += end - start;
        if end > start {
            copy.fsync().during("sync", &to)?;
        }
        Ok(end)
    }

    /// Makes the copy the same as the log, which stands still.
    fn copy_remainder(&mut self) -> DiskResult<()> {
        let (disk, copy) = (self.resources.disk.clone(), self.future_directory.clone());
        let names = disk.list(&self.source).during("list", &self.source)?;
        let copied = disk.list(&copy).during("list", &copy)?;
        copied
            .iter()
            .filter(|name| names.binary_search(name).is_err())
            .try_for_each(|name| disk.remove_if_exists(&copy.join(name)))?;
        names.iter().try_for_each(|name| self.extend_copy(Path::new(name), |_| u64::MAX).map(drop))?;
        disk.fsync_dir(&copy).during("sync", &copy)
    }

    /// Blocks.
    pub fn abandon(self) {
        // What is left goes at the next start.
        drop(self.resources.disk.remove_dir_all(&self.future_directory));
    }
}

impl LogStore {
    /// `destination` is one of this store's directories. The caller abandons a relocation that it does not finish.
    pub fn begin_directory_move(&self, log: &Log, destination: &Path) -> LogDirectoryMove {
        let copy = destination.join(self.temporary_folder_name(log, FUTURE_SUFFIX));
        let (resources, source) = (self.resources.clone(), log.directory.clone());
        LogDirectoryMove {
            resources,
            source,
            future_directory: copy,
            truncation_count: log.truncation_count(),
            segment: (Offset(0), 0, None),
            copied_bytes: 0,
        }
    }

    /// Copies the rest, and has `log` live in its new directory. After an error it is still in the old one. Blocks.
    pub fn finish_directory_move(&self, log: &mut Log, relocation: &mut LogDirectoryMove) -> DiskResult<()> {
        let (disk, old, new) = (
            &self.resources.disk,
            self.directory_of(log),
            relocation.future_directory.with_file_name(log.name.to_string()),
        );
        let has_failed = || !self.online_directories().any(|directory| new.parent() == Some(&directory.path));
        if log.has_directory() && !has_failed() {
            relocation.copy_remainder()?;
        }
        if has_failed() {
            return Err(io::Error::other("its directory has failed")).during("create", &new);
        }
        if log.has_directory() {
            disk.rename(&relocation.future_directory, &new).during("rename", &relocation.future_directory)?;
            // For a moment there are two equal logs, and a start takes either. After an error the log goes on
            // growing in the old directory, which makes that one the choice.
            relocation.future_directory.clone_from(&new);
            disk.fsync_parent(&new)?;
            let trash = old.path.join(self.temporary_folder_name(log, TRASH_SUFFIX));
            disk.rename(&log.directory, &trash).during("rename", &log.directory)?;
            old.state.lock().trash.push(trash);
            if let Err(error) = disk.fsync_parent(&log.directory) {
                self.take_directory_offline(&old.path, &error);
            }
        }
        let checkpoint = old.state.lock().checkpoints.get(&log.name).copied();
        old.unregister_log(&log.name);
        log.switch_directory(new);
        let state = &mut *self.directory_of(log).state.lock();
        state.checkpoints.extend(checkpoint.map(|checkpoint| (log.name.clone(), checkpoint)));
        (state.log_count, state.checkpoints_changed) = (state.log_count + 1, true);
        Ok(())
    }
}

impl Log {
    fn switch_directory(&mut self, directory: PathBuf) {
        self.invalidate_reads();
        for segment in &mut self.segments {
            for file in [&mut segment.log_file, &mut segment.offset_index.file, &mut segment.time_index.file] {
                *file = LazyFile::new(&self.resources, directory.join(file.path().file_name().unwrap_or_default()));
            }
        }
        self.directory = directory;
    }
}
