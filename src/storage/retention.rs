//! Retention: works out how far a log has expired, and deletes the segments below its log start offset.

use std::sync::Arc;

use floodmark_host::DiskResult;
use floodmark_wire::Offset;

use crate::files::LazyFile;
use crate::folder::LogFolder;
use crate::wal::SegmentVoid;
use crate::{Log, first_segment};

/// A job that deletes a log's first segment. It must not overlap any other job that changes the log's files.
#[must_use]
pub struct SegmentDeletion {
    folder: LogFolder,
    files: [Arc<LazyFile>; 3],
    old_marker: Option<Offset>,
    next_base_offset: Offset,
    wal_void: SegmentVoid,
}

/// The offset up to which `retention.bytes` and `retention.ms` allow `log` to be deleted. Only whole segments
/// below the high watermark count.
pub fn expired_end(log: &Log, high_watermark: Offset, now_ms: i64) -> Offset {
    let Some(retention) = log.config.retention else { return Offset(0) };
    let mut remaining_bytes = log.size_bytes();
    let mut expired_end = log.deleted_end();
    for (index, segment) in
        log.segments.iter().enumerate().take_while(|(_, segment)| segment.end_offset <= high_watermark)
    {
        remaining_bytes -= segment.size;
        let exceeds_size = retention.max_bytes.is_some_and(|max| remaining_bytes >= max);
        // A segment with no timestamp, as when compaction has emptied it, is at least as old as the next segment
        // that has one.
        let timestamped = log.segments[index..].iter().find(|later| later.max_time_entry.is_some()).unwrap_or(segment);
        let exceeds_age =
            retention.max_age_ms.is_some_and(|max| segment.age_ms(now_ms).max(timestamped.age_ms(now_ms)) > max);
        if !(exceeds_size || exceeds_age || segment.end_offset <= expired_end) {
            break;
        }
        expired_end = expired_end.max(segment.end_offset);
    }
    expired_end
}

impl SegmentDeletion {
    /// Plans the deletion of the first segment, if it has expired.
    ///
    /// Segments are deleted one at a time, so that no crash can leave a hole. The next segment's file name must be
    /// durable first, or a power failure could leave the log with no segment at all.
    pub fn plan(log: &Log) -> Option<Self> {
        let [first, next, ..] = &log.segments[..] else { return None };
        let has_flushed_successor = log.segments.len() > 2 || !log.unflushed.has_changed_file_names;
        (first.is_expired(log.start_offset()) && has_flushed_successor).then(|| Self {
            folder: log.folder.clone(),
            files: first.files().map(Arc::clone),
            old_marker: log.segments.first_marker,
            next_base_offset: next.base_offset,
            wal_void: log.wal.plan_void(log.name.id, &log.segments[..1]),
        })
    }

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
        first_segment::set(self.folder.disk(), &self.folder.path, self.old_marker, self.next_base_offset)?;
        for file in self.files.iter().rev() {
            file.remove()?;
        }
        self.folder.fsync()
    }

    /// Removes the first segment from memory, once [`Self::run`] has succeeded.
    pub fn finish(log: &mut Log) {
        log.segments.remove(0);
        log.segments.first_marker = Some(log.first_offset());
        log.unflushed.has_stale_manifest = true;
        log.epochs.remove_before(log.first_offset() + -1);
        log.remove_obsolete_aborts();
        log.unflushed.has_changes = true;
    }
}
