//! What has changed in a log since its last flush.

use floodmark_wire::Offset;
use floodmark_wire::records::NO_TIMESTAMP;

/// Tracks what has changed in a log since its last flush, and so could be lost in a power failure.
#[derive(Debug)]
pub(crate) struct UnflushedState {
    /// Everything before this offset is flushed, with its indexes and epochs.
    pub fully_flushed_end: Offset,
    /// The records before this offset are flushed in their segments. It is never below `fully_flushed_end`.
    pub flushed_segments_end: Offset,
    /// The records before this offset are flushed, in their segments or in the write-ahead log. It is never below
    /// `flushed_segments_end`.
    pub flushed_records_end: Offset,
    /// How often bytes have been removed from the log's files, and how many of those removals are flushed.
    pub truncations: u64,
    pub flushed_truncations: u64,
    /// [`Segment::newest_ms`](crate::segment::Segment::newest_ms) of the segment that holds the last fully flushed
    /// record, as of that flush.
    pub flushed_newest_ms: i64,
    /// Whether records, indexes or epochs have changed since the last full flush began.
    pub has_changes: bool,
    /// The manifest on disk is out of date.
    pub has_stale_manifest: bool,
    /// Files were created in, or removed from, the log's directory.
    pub has_changed_file_names: bool,
    /// The log's directory is new, so its parent and its `partition.metadata` need an fsync too.
    pub is_new_directory: bool,
}

impl Default for UnflushedState {
    fn default() -> Self {
        Self {
            fully_flushed_end: Offset(0),
            flushed_segments_end: Offset(0),
            flushed_records_end: Offset(0),
            truncations: 0,
            flushed_truncations: 0,
            flushed_newest_ms: NO_TIMESTAMP,
            has_changes: false,
            has_stale_manifest: false,
            has_changed_file_names: false,
            is_new_directory: false,
        }
    }
}

impl UnflushedState {
    pub fn on_roll(&mut self, has_previous_segment: bool) {
        self.has_changes = true;
        self.has_changed_file_names = true;
        self.has_stale_manifest |= has_previous_segment;
    }

    /// A failed append truncates whatever part of it was written.
    pub fn on_failed_append(&mut self) {
        self.truncations += 1;
        self.has_changes = true;
    }

    /// Whether a power loss could bring removed batches back. Until it cannot, the log must not use the write-ahead
    /// log, whose replay would not overwrite them.
    pub fn has_unflushed_truncation(&self) -> bool {
        self.flushed_truncations != self.truncations
    }

    pub fn on_truncate(&mut self, end_offset: Offset) {
        if end_offset < self.fully_flushed_end {
            self.fully_flushed_end = end_offset;
            self.flushed_newest_ms = NO_TIMESTAMP;
        }
        self.flushed_segments_end = self.flushed_segments_end.min(end_offset);
        self.flushed_records_end = self.flushed_records_end.min(end_offset);
        self.truncations += 1;
        self.has_changes = true;
        self.has_stale_manifest = true;
        self.has_changed_file_names = true;
    }
}
