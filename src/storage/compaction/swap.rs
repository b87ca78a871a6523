//! Putting a rewritten segment in the place of others, so that a crash leaves either all of them or the new one.
//!
//! The new files are first drafts. Renaming the log to `<base>.<end>.swap` decides, and whoever finds that name
//! removes the segments between the two offsets and gives it its real one.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_host::{Disk, DiskResult, IoContext};
use floodmark_wire::Offset;

use crate::files::LazyFile;
use crate::scan::HeaderScan;
use crate::segment::{SEGMENT_EXTENSIONS, Segment, offset_file, offsets_of_files};
use crate::{Log, LogResources, ReadMode};

pub(super) const CLEANED_SUFFIX: &str = ".cleaned";
const SWAP_SUFFIX: &str = ".swap";

/// A new segment, synced, and those that it is to replace.
#[must_use]
pub struct RewrittenSegment {
    resources: Arc<LogResources>,
    directory: PathBuf,
    old: Vec<Segment>,
    new: Segment,
}

impl RewrittenSegment {
    pub(super) fn new(resources: &Arc<LogResources>, directory: &Path, old: Vec<Segment>, new: Segment) -> Self {
        Self { resources: resources.clone(), directory: directory.to_owned(), old, new }
    }

    /// From here on, no other job may change the log's files until [`Log::adopt`]. Reads go on from the old segments.
    pub fn commit(&self) -> DiskResult<()> {
        self.old.iter().flat_map(Segment::files).try_for_each(|file| file.pin())?;
        let (draft, decided) = (self.new.log_file.path(), swap_file_path(&self.directory, &self.offsets()));
        self.resources.disk.rename(draft, &decided).during("rename", draft)
    }

    /// After a failure the files no longer match the log, and only a recovery can mend that.
    pub fn swap(&self) -> DiskResult<()> {
        let bases = self.old.iter().map(|segment| segment.base_offset);
        complete_swap(&*self.resources.disk, &self.directory, &self.offsets(), bases, true)
    }

    /// For one that was not decided on.
    pub fn discard(self) -> DiskResult<()> {
        self.new.files().iter().try_for_each(|file| file.remove())
    }

    fn offsets(&self) -> Range<Offset> {
        self.new.base_offset..self.new.end_offset
    }
}

impl Log {
    /// For once [`Rewritten::swap`] has succeeded. Dropping `rewritten` then frees the old files, which can take a while.
    pub fn replace_segments(&mut self, RewrittenSegment { old, new, .. }: &RewrittenSegment) {
        let first = self.segments.partition_point(|segment| segment.base_offset < new.base_offset);
        let mut new = new.clone();
        [new.log_file, new.offset_index.file, new.time_index.file] =
            Segment::new(&self.resources, &self.directory, new.base_offset).files().map(Arc::clone);
        assert_eq!(self.segments[first + old.len()].base_offset, new.end_offset, "{} has changed", self.name);
        self.empty_batches_end = self.empty_batches_end.max(new.end_offset);
        self.segments.splice(first..first + old.len(), [new]);
        self.unflushed.has_stale_manifest = true;
    }
}

/// Clears up after a crash in mid-compaction. Returns whether there was anything to do.
pub(crate) fn recover(resources: &Arc<LogResources>, directory: &Path, names: &[String]) -> DiskResult<bool> {
    let disk = &*resources.disk;
    let decided = |name: &String| {
        let (start, end) = name.strip_suffix(SWAP_SUFFIX)?.split_once('.')?;
        Some(Offset(start.parse().ok()?)..Offset(end.parse().ok()?))
    };
    let (swaps, drafts) = (
        Vec::from_iter(names.iter().filter_map(decided)),
        Vec::from_iter(names.iter().filter(|name| name.ends_with(CLEANED_SUFFIX))),
    );
    drafts.iter().try_for_each(|name| disk.remove_if_exists(&directory.join(name)))?;
    for offsets in &swaps {
        // The old segments go oldest first. While the first is there, the compaction can be done again from them.
        let has_old_segments = offsets_of_files(names, "log").contains(&offsets.start);
        let decided = LazyFile::new(resources, swap_file_path(directory, offsets));
        if has_old_segments && !holds_exactly(&decided, offsets)? {
            tracing::warn!("{} is damaged, so the segments that it was to replace stay", decided.path().display());
            decided.remove()?;
            continue;
        }
        let bases = SEGMENT_EXTENSIONS.into_iter().flat_map(|extension| offsets_of_files(names, extension));
        complete_swap(disk, directory, offsets, bases.filter(|base| offsets.contains(base)), false)?;
    }
    Ok(!(swaps.is_empty() && drafts.is_empty()))
}

/// Whether `file` is whole batches that cover `offsets`.
fn holds_exactly(file: &LazyFile, offsets: &Range<Offset>) -> DiskResult<bool> {
    let mut next_offset = offsets.start;
    for found in HeaderScan::new(file, 0, file.size()?, ReadMode::Blocking) {
        let (position, header) = match found {
            Err(error) if error.is_damage() => return Ok(false),
            found => found?,
        };
        let is_whole = header.verify(&file.read(position, header.size, ReadMode::Blocking)?).is_ok();
        if !is_whole || header.base_offset != next_offset {
            return Ok(false);
        }
        next_offset = header.end_offset();
    }
    Ok(next_offset == offsets.end)
}

fn complete_swap(
    disk: &(dyn Disk + 'static),
    directory: &Path,
    offsets: &Range<Offset>,
    old_bases: impl Iterator<Item = Offset>,
    has_indexes: bool,
) -> DiskResult<()> {
    let (sync, file) = (
        || disk.fsync_dir(directory).during("sync", directory),
        |base, extension: &str| offset_file(directory, base, extension),
    );
    sync()?;
    for base in old_bases {
        SEGMENT_EXTENSIONS.into_iter().try_for_each(|extension| disk.remove_if_exists(&file(base, extension)))?;
    }
    sync()?;
    let indexes = SEGMENT_EXTENSIONS[1..].iter().filter(|_| has_indexes);
    let drafts = indexes.map(|&extension| (file(offsets.start, &format!("{extension}{CLEANED_SUFFIX}")), extension));
    for (from, extension) in drafts.chain([(swap_file_path(directory, offsets), "log")]) {
        disk.rename(&from, &file(offsets.start, extension)).during("rename", &from)?;
    }
    sync()
}

fn swap_file_path(directory: &Path, offsets: &Range<Offset>) -> PathBuf {
    offset_file(directory, offsets.start, &format!("{}{SWAP_SUFFIX}", offsets.end))
}
