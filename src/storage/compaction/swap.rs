//! Replaces a group of segments with their compacted version, so that a crash leaves either all of the old segments or
//! the new one.
//!
//! The new files are written with the suffix `.cleaned`. Renaming the new log file to `<base>.<end>.swap` commits the
//! replacement. After that, the compaction or else the next recovery removes the segments between the two offsets, and
//! gives the new file its final name.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_host::{Disk, DiskResult, IoContext};
use floodmark_wire::Offset;

use crate::files::LazyFile;
use crate::folder::LogFolder;
use crate::scan::HeaderScan;
use crate::segment::{SEGMENT_EXTENSIONS, Segment, offset_file, offsets_of_files};
use crate::wal::SegmentVoid;
use crate::{Log, LogResources, ReadMode};

pub(super) const CLEANED_SUFFIX: &str = ".cleaned";
const SWAP_SUFFIX: &str = ".swap";

/// A compacted segment that has been flushed, and the segments that it is to replace.
#[must_use]
pub struct RewrittenSegment {
    folder: LogFolder,
    old: Vec<Segment>,
    new: Segment,
}

/// What [`RewrittenSegment::commit`] must do first, as planned under the log's lock.
pub struct SwapPreparation(SegmentVoid);

impl RewrittenSegment {
    pub(super) fn new(folder: &LogFolder, old: Vec<Segment>, new: Segment) -> Self {
        Self { folder: folder.clone(), old, new }
    }

    pub fn prepare_swap(&self, log: &Log) -> SwapPreparation {
        let count = log.segments.partition_point(|segment| segment.base_offset < self.new.end_offset);
        SwapPreparation(log.wal.plan_void(log.name.id, &log.segments[..count]))
    }

    /// Commits the replacement on disk. From here until [`Self::replace_in`], no other job may change the log's
    /// files. Reads continue from the old segments, whose files are held open.
    pub fn commit(&self, SwapPreparation(wal_void): SwapPreparation) -> DiskResult<()> {
        wal_void.run()?;
        for file in self.old.iter().flat_map(Segment::files) {
            file.pin()?;
        }
        let cleaned_path = self.new.log_file.path();
        let swap_path = swap_file_path(&self.folder.path, &self.offsets());
        self.folder.disk().rename(cleaned_path, &swap_path).during("rename", cleaned_path)
    }

    /// Removes the old files and gives the new ones their final names. Call this after [`Self::commit`]. After a
    /// failure the files no longer match the [`Log`], and only a recovery can repair that.
    pub fn swap(&self) -> DiskResult<()> {
        let bases = self.old.iter().map(|segment| segment.base_offset);
        complete_swap(self.folder.disk(), &self.folder.path, &self.offsets(), bases, true)
    }

    /// Replaces the old segments in memory, once [`Self::swap`] has succeeded. Dropping `self`
    /// afterwards frees the old files, which can take a while.
    pub fn replace_in(&self, log: &mut Log) {
        let Self { old, new, .. } = self;
        let first = log.segments.partition_point(|segment| segment.base_offset < new.base_offset);
        let mut new = new.clone();
        // The files have lost their `.cleaned` suffix, so the segment needs handles with the final names.
        [new.log_file, new.offset_index.file, new.time_index.file] =
            log.folder.segment(new.base_offset).files().map(Arc::clone);
        assert_eq!(
            log.segments[first + old.len()].base_offset,
            new.end_offset,
            "the segments of {} changed during a compaction",
            log.name
        );
        log.cleaner.empty_batches_end = log.cleaner.empty_batches_end.max(new.end_offset);
        log.segments.splice(first..first + old.len(), [new]);
        log.unflushed.has_stale_manifest = true;
    }

    /// Removes the new files. This is valid only before [`Self::commit`].
    pub fn discard(&self) -> DiskResult<()> {
        self.new.remove_files()
    }

    fn offsets(&self) -> Range<Offset> {
        self.new.base_offset..self.new.end_offset
    }
}

/// Completes or undoes the compactions that a crash interrupted. Returns whether any file has changed.
pub(crate) fn recover(resources: &Arc<LogResources>, directory: &Path, names: &[String]) -> DiskResult<bool> {
    let disk = &*resources.disk;
    let parse_swap_name = |name: &String| {
        let (start, end) = name.strip_suffix(SWAP_SUFFIX)?.split_once('.')?;
        Some(Offset(start.parse().ok()?)..Offset(end.parse().ok()?))
    };
    let swaps = Vec::from_iter(names.iter().filter_map(parse_swap_name));
    let drafts = Vec::from_iter(names.iter().filter(|name| name.ends_with(CLEANED_SUFFIX)));
    for name in &drafts {
        disk.remove_if_exists(&directory.join(name))?;
    }
    for offsets in &swaps {
        // A swap removes the old segments oldest first. If the first is still there, all of them are, so a damaged swap
        // file can be discarded and the compaction done again.
        let has_old_segments = offsets_of_files(names, "log").contains(&offsets.start);
        let swap_file = LazyFile::new(resources, swap_file_path(directory, offsets));
        if has_old_segments && !holds_exactly(&swap_file, offsets)? {
            tracing::warn!(
                "{} is damaged; keeping the segments that it was meant to replace",
                swap_file.path().display()
            );
            swap_file.remove()?;
            continue;
        }
        let bases = SEGMENT_EXTENSIONS.into_iter().flat_map(|extension| offsets_of_files(names, extension));
        complete_swap(disk, directory, offsets, bases.filter(|base| offsets.contains(base)), false)?;
    }
    Ok(!(swaps.is_empty() && drafts.is_empty()))
}

/// Whether `file` consists of valid batches that cover exactly `offsets`.
fn holds_exactly(file: &LazyFile, offsets: &Range<Offset>) -> DiskResult<bool> {
    let mut next_offset = offsets.start;
    for found in HeaderScan::new(file, 0, file.size()?, ReadMode::Blocking) {
        let (position, header) = match found {
            Err(error) if error.is_damage() => return Ok(false),
            found => found?,
        };
        let is_valid = header.verify(&file.read(position, header.size, ReadMode::Blocking)?).is_ok();
        if !is_valid || header.base_offset != next_offset {
            return Ok(false);
        }
        next_offset = header.end_offset();
    }
    Ok(next_offset == offsets.end)
}

/// Removes the segments at `old_bases`, and renames the swap file to take their place. Without `has_indexes`, only the
/// log file is renamed, and recovery rebuilds the indexes.
fn complete_swap(
    disk: &(dyn Disk + 'static),
    directory: &Path,
    offsets: &Range<Offset>,
    old_bases: impl Iterator<Item = Offset>,
    has_indexes: bool,
) -> DiskResult<()> {
    let fsync_directory = || disk.fsync_dir(directory).during_fsync(directory);
    let file = |base, extension: &str| offset_file(directory, base, extension);
    // The swap file's name must be durable before any old segment is removed.
    fsync_directory()?;
    for base in old_bases {
        for extension in SEGMENT_EXTENSIONS {
            disk.remove_if_exists(&file(base, extension))?;
        }
    }
    // The removals must be durable before that name disappears, or old segments could reappear beside the new one.
    fsync_directory()?;
    let rename = |from: &Path, extension| disk.rename(from, &file(offsets.start, extension)).during("rename", from);
    if has_indexes {
        for &extension in &SEGMENT_EXTENSIONS[1..] {
            rename(&file(offsets.start, &format!("{extension}{CLEANED_SUFFIX}")), extension)?;
        }
    }
    rename(&swap_file_path(directory, offsets), "log")?;
    fsync_directory()
}

fn swap_file_path(directory: &Path, offsets: &Range<Offset>) -> PathBuf {
    offset_file(directory, offsets.start, &format!("{}{SWAP_SUFFIX}", offsets.end))
}
