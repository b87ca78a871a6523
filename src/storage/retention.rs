//! The start of a log: moving it on, and removing the segments that it has passed.

use std::path::PathBuf;
use std::sync::Arc;

use floodmark_host::{Disk, DiskResult};
use floodmark_wire::Offset;

use crate::files::LazyFile;
use crate::segment::Segment;
use crate::{CleanedOffsets, Log, first_segment};

/// Removes a log's first segment. It must not overlap any other job that changes the log's files.
#[must_use]
pub struct SegmentDeletion {
    disk: Arc<dyn Disk>,
    directory: PathBuf,
    files: [Arc<LazyFile>; 3],
    old_marker: Option<Offset>,
    next_base_offset: Offset,
}

impl Log {
    /// The first offset that clients can read. It may lie inside a batch.
    pub fn start_offset(&self) -> Offset {
        // A cut that fails halfway has lowered the end, and not yet the mark.
        self.cleaner_checkpoint.cleaned.log_start_offset.max(self.first_offset()).min(self.end_offset())
    }

    /// Retention or DeleteRecords has deleted the records before this. A leader has its followers delete these, and no
    /// others: that its own files begin later is no reason for them to.
    pub fn deleted_end(&self) -> Offset {
        self.cleaner_checkpoint.cleaned.log_start_offset.min(self.end_offset())
    }

    /// What a power loss cannot undo.
    pub fn flushed_cleaned_offsets(&self) -> CleanedOffsets {
        let saved = self.saved_cleaner_checkpoint.cleaned;
        CleanedOffsets { log_start_offset: saved.log_start_offset.max(self.first_offset()), ..saved }
    }

    /// Deletes the records before `offset`, which are committed. Returns whether there were any.
    pub fn advance_start_offset(&mut self, offset: Offset) -> bool {
        assert!(offset <= self.end_offset(), "{} cannot start at {offset}", self.name);
        let rises = offset > self.cleaner_checkpoint.cleaned.log_start_offset;
        if rises {
            self.cleaner_checkpoint.cleaned.log_start_offset = offset;
        }
        rises
    }

    /// The end of the committed segments that are too many or too old.
    pub fn expired_end(&self, high_watermark: Offset, now_ms: i64) -> Offset {
        let Some(retention) = self.config.retention else { return Offset(0) };
        let (mut size, mut start) = (self.size_bytes(), self.deleted_end());
        for (at, segment) in
            self.segments.iter().enumerate().take_while(|(_, segment)| segment.end_offset <= high_watermark)
        {
            size -= segment.size;
            let is_surplus = retention.max_bytes.is_some_and(|max| size >= max);
            // One with no timestamp, as when compaction has emptied it, is at least as old as the next that has one.
            let timed = self.segments[at..].iter().find(|later| later.max_time_entry.is_some()).unwrap_or(segment);
            let is_old = retention.max_age_ms.is_some_and(|max| segment.age_ms(now_ms).max(timed.age_ms(now_ms)) > max);
            if !(is_surplus || is_old || segment.end_offset <= start) {
                break;
            }
            start = start.max(segment.end_offset);
        }
        start
    }

    pub fn has_expired_segments(&self) -> bool {
        self.segments.first().is_some_and(|first| self.is_expired(first))
    }

    /// Begins a new segment if all of the active one is deleted, so that it can go and the log's end is not forgotten.
    pub fn roll_if_expired(&mut self) -> DiskResult<()> {
        if self.segments.last().is_some_and(|active| self.is_expired(active)) {
            self.roll(self.end_offset())
        } else {
            Ok(())
        }
    }

    /// Only one segment at a time, so that no crash can leave a hole. The name of the next must be durable.
    pub fn begin_segment_deletion(&self) -> Option<SegmentDeletion> {
        let [first, next, ..] = &self.segments[..] else { return None };
        let has_durable_successor = self.segments.len() > 2 || !self.unflushed.has_changed_file_names;
        (self.is_expired(first) && has_durable_successor).then(|| SegmentDeletion {
            disk: self.resources.disk.clone(),
            directory: self.directory.clone(),
            files: first.files().map(Arc::clone),
            old_marker: self.first_segment_marker,
            next_base_offset: next.base_offset,
        })
    }

    /// For once [`Removal::run`] has succeeded.
    pub fn finish_segment_deletion(&mut self) {
        self.segments.remove(0);
        self.first_segment_marker = Some(self.first_offset());
        self.unflushed.has_stale_manifest = true;
        self.epochs.remove_before(self.first_offset() + -1);
        self.remove_obsolete_aborts();
        self.unflushed.has_changes = true;
    }

    pub(crate) fn is_expired(&self, segment: &Segment) -> bool {
        segment.end_offset > segment.base_offset && segment.end_offset <= self.start_offset()
    }
}

impl SegmentDeletion {
    /// Reads that are under way go on from the open files. The last of those to be dropped frees the space.
    pub fn run(&self) -> DiskResult<()> {
        for file in &self.files {
            match file.pin() {
                // A segment that has lost a file must still be able to go.
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                pinned => pinned?,
            }
        }
        first_segment::set(&*self.disk, &self.directory, self.old_marker, self.next_base_offset)?;
        self.files.iter().rev().try_for_each(|file| file.remove())?;
        self.disk.fsync_parent(self.files[0].path())
    }
}
