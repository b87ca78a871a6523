//! A log's list of segments, and the searches over it.

use std::ops::{Deref, DerefMut, Range};
use std::path::PathBuf;

use floodmark_wire::Offset;

use crate::segment::Segment;

/// The segments, oldest first. Each ends where the next begins. The last is the active segment, which takes appends.
#[derive(Default)]
pub(crate) struct Segments {
    list: Vec<Segment>,
    /// The offset in the name of the `.first` file, if there is one. See [`crate::first_segment`].
    pub first_marker: Option<Offset>,
}

/// The offsets from the first unreadable one in a segment to the last, and that segment's file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DamagedRange {
    pub offsets: Range<Offset>,
    pub file: PathBuf,
}

impl Segments {
    pub fn first_offset(&self) -> Offset {
        self.first().map_or(Offset(0), |segment| segment.base_offset)
    }

    pub fn end_offset(&self) -> Offset {
        self.last().map_or(Offset(0), |segment| segment.end_offset)
    }

    /// All but the active segment.
    pub fn rolled(&self) -> &[Segment] {
        self.split_last().map_or(&[], |(_active, rolled)| rolled)
    }

    /// The segments that have an offset at or after `offset`, and an empty one that begins after it.
    pub fn ending_after(&self, offset: Offset) -> &[Segment] {
        &self[self.partition_point(|segment| segment.end_offset <= offset)..]
    }

    pub fn containing(&self, offset: Offset) -> Option<&Segment> {
        self.ending_after(offset).first().filter(|segment| segment.base_offset <= offset)
    }

    /// The index of the last segment that begins at or before `offset`, or 0 if there is none.
    pub fn index_at(&self, offset: Offset) -> usize {
        self.partition_point(|segment| segment.base_offset <= offset).saturating_sub(1)
    }

    pub fn has_base_offset(&self, offset: Offset) -> bool {
        self.binary_search_by_key(&offset, |segment| segment.base_offset).is_ok()
    }

    /// Records that a read has failed at `offset`. Returns whether that is the first damage in its segment.
    pub fn mark_damaged(&mut self, offset: Offset) -> bool {
        let index = self.index_at(offset);
        let Some(segment) = self.get_mut(index) else { return false };
        let is_first = segment.damaged_offsets.is_none();
        segment.mark_damaged(offset..offset + 1);
        is_first
    }

    /// The first damaged range at or after `start`.
    pub fn first_damage(&self, start: Offset) -> Option<DamagedRange> {
        self.iter().find_map(|segment| {
            let damaged = segment.damaged_offsets.as_ref().filter(|damaged| damaged.end > start)?;
            Some(DamagedRange {
                offsets: damaged.start.max(start)..damaged.end,
                file: segment.log_file.path().to_owned(),
            })
        })
    }
}

impl Deref for Segments {
    type Target = Vec<Segment>;

    fn deref(&self) -> &Self::Target {
        &self.list
    }
}

impl DerefMut for Segments {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.list
    }
}
