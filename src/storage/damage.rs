//! Which of a log's offsets cannot be read, and taking them out of the log so that they can be fetched again.

use std::ops::Range;
use std::path::PathBuf;

use floodmark_host::DiskResult;
use floodmark_wire::Offset;

use crate::Log;
use crate::producers::ProducerStates;
use crate::quarantine::Replacement;

/// From the first unreadable offset of one segment to its last.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DamagedRange {
    pub offsets: Range<Offset>,
    pub file: PathBuf,
}

impl Log {
    /// For a read that has failed at `offset`. The manifest keeps this, so that each start checks the segment again.
    pub fn mark_damaged(&mut self, offset: Offset) {
        let at = self.segment_index(offset);
        if let Some(segment) = self.segments.get_mut(at) {
            self.unflushed.has_stale_manifest |= segment.damaged_offsets.is_none();
            segment.mark_damaged(offset..offset + 1);
        }
    }

    /// The oldest damage to records that are not deleted.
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

    /// Takes the segment that holds `offset`, and all after it, out of the log. Their files are kept until the log has
    /// their records again. The terms are those of [`Self::truncate`].
    pub fn quarantine_from(&mut self, offset: Offset, now_ms: i64) -> DiskResult<()> {
        self.quarantine_and_rebuild(self.segment_index(offset), Replacement::SameRecords, now_ms)
    }

    /// Takes every segment out of a log that may be from another history than its leader's, and keeps their files.
    /// The terms are those of [`Self::truncate`].
    pub fn quarantine_all(&mut self, now_ms: i64) -> DiskResult<()> {
        self.quarantine_and_rebuild(0, Replacement::OtherRecords, now_ms)
    }

    fn quarantine_and_rebuild(&mut self, mut first: usize, replacement: Replacement, now_ms: i64) -> DiskResult<()> {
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
                // Rebuilding the producers has come upon more damage further back.
                Err(error) if error.is_damage() && first > 0 => first -= 1,
                restored => return restored,
            }
        }
    }

    fn segment_index(&self, offset: Offset) -> usize {
        self.segments.partition_point(|segment| segment.base_offset <= offset).saturating_sub(1)
    }
}
