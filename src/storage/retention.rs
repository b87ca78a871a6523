//! Retention: advances the log start offset, and deletes the segments that lie entirely below it.

use std::path::PathBuf;
use std::sync::Arc;

use floodmark_host::{Disk, DiskResult};
use floodmark_wire::Offset;

use crate::files::LazyFile;
use crate::segment::Segment;
use crate::wal::SegmentVoid;
use crate::{CleanedOffsets, Log, first_segment};

/// A job that deletes a log's first segment. It must not overlap any other job that changes the log's files.
#[must_use]
pub struct SegmentDeletion {
    disk: Arc<dyn Disk>,
    directory: PathBuf,
    files: [Arc<LazyFile>; 3],
    old_marker: Option<Offset>,
    next_base_offset: Offset,
    wal_void: SegmentVoid,
}

impl Log {
    /// The log start offset: the first offset that clients can read. It may lie inside a batch.
    pub fn start_offset(&self) -> Offset {
        // A truncation that fails halfway has lowered the log end, but not yet the cleaner checkpoint.
        self.cleaner_checkpoint.cleaned.log_start_offset.max(self.first_offset()).min(self.end_offset())
    }

    /// Retention or DeleteRecords has deleted the records before this offset.
    ///
    /// A leader tells its followers to delete up to here, and not up to [`Self::start_offset`]. That its own segments
    /// happen to begin later is no reason for them to delete anything.
    pub fn deleted_end(&self) -> Offset {
        self.cleaner_checkpoint.cleaned.log_start_offset.min(self.end_offset())
    }

    /// The log start offset and the compacted end as they would be after a power failure.
    pub fn flushed_cleaned_offsets(&self) -> CleanedOffsets {
        let saved = self.saved_cleaner_checkpoint.cleaned;
        CleanedOffsets { log_start_offset: saved.log_start_offset.max(self.first_offset()), ..saved }
    }

    /// Raises the log start offset to `offset`, which must not be above the high watermark. Returns whether it rose.
    pub fn advance_start_offset(&mut self, offset: Offset) -> bool {
        assert!(offset <= self.end_offset(), "{} cannot start at {offset}", self.name);
        let rises = offset > self.cleaner_checkpoint.cleaned.log_start_offset;
        if rises {
            self.cleaner_checkpoint.cleaned.log_start_offset = offset;
        }
        rises
    }

    /// The offset up to which `retention.bytes` and `retention.ms` allow the log to be deleted. Only whole segments
    /// below the high watermark count.
    pub fn expired_end(&self, high_watermark: Offset, now_ms: i64) -> Offset {
        let Some(retention) = self.config.retention else { return Offset(0) };
        let mut remaining_bytes = self.size_bytes();
        let mut expired_end = self.deleted_end();
        for (index, segment) in
            self.segments.iter().enumerate().take_while(|(_, segment)| segment.end_offset <= high_watermark)
        {
            remaining_bytes -= segment.size;
            let exceeds_size = retention.max_bytes.is_some_and(|max| remaining_bytes >= max);
            // A segment with no timestamp, as when compaction has emptied it, is at least as old as the next segment
            // that has one.
            let timestamped =
                self.segments[index..].iter().find(|later| later.max_time_entry.is_some()).unwrap_or(segment);
            let exceeds_age =
                retention.max_age_ms.is_some_and(|max| segment.age_ms(now_ms).max(timestamped.age_ms(now_ms)) > max);
            if !(exceeds_size || exceeds_age || segment.end_offset <= expired_end) {
                break;
            }
            expired_end = expired_end.max(segment.end_offset);
        }
        expired_end
    }

    /// Whether a segment lies entirely below the log start offset, and is waiting to be deleted.
    pub fn has_expired_segments(&self) -> bool {
        self.segments.first().is_some_and(|first| self.is_expired(first))
    }

    /// Rolls the active segment if it lies entirely below the log start offset, so that it can be deleted without
    /// losing the log end offset.
    pub fn roll_if_expired(&mut self) -> DiskResult<()> {
        if self.segments.last().is_some_and(|active| self.is_expired(active)) {
            self.roll(self.end_offset())
        } else {
            Ok(())
        }
    }

    /// Plans the deletion of the first segment, if it has expired.
    ///
    /// Segments are deleted one at a time, so that no crash can leave a hole. The next segment's file name must be
    /// durable first, or a power failure could leave the log with no segment at all.
    pub fn begin_segment_deletion(&self) -> Option<SegmentDeletion> {
        let [first, next, ..] = &self.segments[..] else { return None };
        let has_flushed_successor = self.segments.len() > 2 || !self.unflushed.has_changed_file_names;
        (self.is_expired(first) && has_flushed_successor).then(|| SegmentDeletion {
            disk: self.resources.disk.clone(),
            directory: self.directory.clone(),
            files: first.files().map(Arc::clone),
            old_marker: self.first_segment_marker,
            next_base_offset: next.base_offset,
            wal_void: self.wal.plan_void(self.name.id, &self.segments[..1]),
        })
    }

    /// Removes the first segment from memory, once [`SegmentDeletion::run`] has succeeded.
    pub fn finish_segment_deletion(&mut self) {
        self.segments.remove(0);
        self.first_segment_marker = Some(self.first_offset());
        self.unflushed.has_stale_manifest = true;
        self.epochs.remove_before(self.first_offset() + -1);
        self.remove_obsolete_aborts();
        self.unflushed.has_changes = true;
    }

    /// Whether `segment` has offsets, and all of them are below the log start offset.
    pub(crate) fn is_expired(&self, segment: &Segment) -> bool {
        segment.end_offset > segment.base_offset && segment.end_offset <= self.start_offset()
    }
}

impl SegmentDeletion {
    /// Where the segment ends.
    pub fn end_offset(&self) -> Offset {
        self.next_base_offset
    }

    /// Deletes the files. Reads in progress continue from the open files, and the space is freed when the last
    /// reference to them is dropped.
    pub fn run(&self) -> DiskResult<()> {
        for file in &self.files {
            match file.pin() {
                // A segment that has lost a file must still be deletable.
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                pinned => pinned?,
            }
        }
        self.wal_void.run()?;
        first_segment::set(&*self.disk, &self.directory, self.old_marker, self.next_base_offset)?;
        for file in self.files.iter().rev() {
            file.remove()?;
        }
        self.disk.fsync_parent(self.files[0].path())
    }
}
