//! Tracks which of a log's offsets are unreadable, and takes them out of the log so that they can be fetched again.

use std::ops::Range;
use std::path::PathBuf;

use floodmark_host::DiskResult;
use floodmark_wire::Offset;

use crate::Log;
use crate::producers::ProducerStates;
use crate::quarantine::Replacement;

/// The offsets from the first unreadable one in a segment to the last, and that segment's file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DamagedRange {
    pub offsets: Range<Offset>,
    pub file: PathBuf,
}

impl Log {
    /// Records that a read has failed at `offset`. The manifest saves this, so that every startup checks the segment
    /// again.
    pub fn mark_damaged(&mut self, offset: Offset) {
        let index = self.segment_index(offset);
        if let Some(segment) = self.segments.get_mut(index) {
            self.unflushed.has_stale_manifest |= segment.damaged_offsets.is_none();
            segment.mark_damaged(offset..offset + 1);
        }
    }

    /// The first damaged range at or after the log start offset.
    pub fn first_damage(&self) -> Option<DamagedRange> {
        let start = self.start_offset();
        self.segments.iter().find_map(|segment| {
            let damaged = segment.damaged_offsets.as_ref().filter(|damaged| damaged.end > start)?;
            Some(DamagedRange {
                offsets: damaged.start.max(start)..damaged.end,
                file: segment.log_file.path().to_owned(),
            })
        })
    }

    /// Takes the segment that holds `offset`, and all later ones, out of the log. Their files stay in quarantine until
    /// the log has their records again. Like [`Self::truncate`], this may block and must not overlap a flush.
    pub fn quarantine_from(&mut self, offset: Offset, now_ms: i64) -> DiskResult<()> {
        self.quarantine_and_rebuild(self.segment_index(offset), Replacement::SameRecords, now_ms)
    }

    /// Quarantines every segment of a log that may come from a different history than its leader's. Like
    /// [`Self::truncate`], this may block and must not overlap a flush.
    pub fn quarantine_all(&mut self, now_ms: i64) -> DiskResult<()> {
        self.quarantine_and_rebuild(0, Replacement::OtherRecords, now_ms)
    }

    fn quarantine_and_rebuild(&mut self, mut first: usize, replacement: Replacement, now_ms: i64) -> DiskResult<()> {
        self.leave_wal()?;
        self.invalidate_reads();
        loop {
            let first_offset = self.first_offset();
            self.quarantine_segments_from(first, replacement)?;
            if self.segments.is_empty() {
                self.producers = ProducerStates::default();
                self.roll(first_offset)?;
            }
            let end_offset = self.end_offset();
            self.unflushed.on_truncate(end_offset);
            match self.rebuild_derived_state(end_offset, now_ms).map_err(|failure| failure.into_error()) {
                // Rebuilding the producer state has found more damage further back, so quarantine one more segment.
                Err(error) if error.is_damage() && first > 0 => first -= 1,
                result => return result,
            }
        }
    }

    /// The index of the last segment that begins at or before `offset`, or 0 if there is none.
    fn segment_index(&self, offset: Offset) -> usize {
        self.segments.partition_point(|segment| segment.base_offset <= offset).saturating_sub(1)
    }
}
