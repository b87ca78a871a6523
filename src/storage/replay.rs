//! Replays a segment's batches to rebuild producer and transaction state, reading only the headers of most batches.

use floodmark_host::DiskResult;
use floodmark_wire::Offset;
use floodmark_wire::records::{BatchHeader, TransactionMarker};

use crate::ReadMode;
use crate::producers::ProducerStates;
use crate::scan::damaged_at;
use crate::segment::{Segment, SegmentGap};

/// No transaction marker is larger than this. A flipped bit can make a marker look like a data batch, so every batch
/// this small is verified.
const MAX_MARKER_BYTES: usize = 128;

/// What a replay finds next: a batch, with its content if it is a transaction marker, or a gap.
pub(crate) enum ReplayItem<'a> {
    Batch(BatchHeader, Option<TransactionMarker>),
    Gap(&'a SegmentGap),
}

type Headers<'a> = Box<dyn Iterator<Item = DiskResult<(u64, BatchHeader)>> + 'a>;

/// A cursor over one segment's batches and gaps.
pub(crate) struct SegmentReplay<'a> {
    segment: &'a Segment,
    next_offset: Offset,
    /// The scan up to the next gap, once it has begun.
    headers: Option<Headers<'a>>,
}

impl<'a> SegmentReplay<'a> {
    /// Starts at the batch that holds `from`, or at the segment's first batch if that is later.
    pub fn new(segment: &'a Segment, from: Offset) -> Self {
        Self { segment, next_offset: from.max(segment.base_offset), headers: None }
    }

    /// Returns the next batch or gap. A batch that could open or end a transaction has its checksum verified.
    /// `producers` says which transactions are already open.
    pub fn next(&mut self, producers: &ProducerStates) -> DiskResult<Option<ReplayItem<'a>>> {
        let segment = self.segment;
        let offset = self.next_offset;
        if offset >= segment.end_offset {
            return Ok(None);
        }
        if let Some(gap) = segment.gap_at_or_after(offset).filter(|gap| gap.offsets.contains(&offset)) {
            self.next_offset = gap.offsets.end;
            self.headers = None;
            return Ok(Some(ReplayItem::Gap(gap)));
        }
        let headers = match &mut self.headers {
            Some(headers) => headers,
            None => self.headers.insert(Box::new(segment.scan_from(offset, ReadMode::Blocking)?)),
        };
        let Some((position, header)) = headers.next().transpose()? else {
            return Err(segment.damage_error(format!("offset {offset} is missing")));
        };
        if !(header.base_offset..header.end_offset()).contains(&offset) {
            return Err(damaged_at(
                &segment.log_file,
                position,
                format!("a batch claims offset {}", header.base_offset),
            ));
        }
        self.next_offset = header.end_offset();
        let needs_verifying =
            header.is_control() || header.size <= MAX_MARKER_BYTES || producers.would_open_transaction(&header);
        let marker = if needs_verifying { segment.read_batch(position, &header)?.marker() } else { None };
        Ok(Some(ReplayItem::Batch(header, marker)))
    }
}
