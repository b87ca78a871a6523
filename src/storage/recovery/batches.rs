//! Checks a segment batch by batch during recovery, and finds the next valid batch after a bad one.

use floodmark_config::TopicConfig;
use floodmark_host::{DiskError, DiskResult};
use floodmark_wire::records::{BatchHeader, HEADER_BYTES};
use floodmark_wire::{EpochEnd, LeaderEpoch, Offset};

use crate::epochs::LeaderEpochCache;
use crate::scan::{HeaderScan, damaged_at};
use crate::segment::Segment;
use crate::{Log, ReadMode};

/// The search for a valid batch reads this much at a time.
const SEARCH_WINDOW_BYTES: u64 = 64 << 10;
/// The position of the magic byte in a batch header.
const MAGIC_POSITION: usize = 16;
const MAGIC: u8 = 2;
/// A search gives up after this many plausible headers fail their checksum. Record values can contain any number of
/// them.
const MAX_FALSE_HEADERS: usize = 64;

/// Checks the segments of one log during one recovery attempt.
pub(super) struct SegmentChecker<'a> {
    pub config: &'a TopicConfig,
    pub now_ms: i64,
    /// A bad batch before this leaves a gap, and one from here on ends the log.
    pub gaps_before: Offset,
    /// The saved epochs, which are proven correct before `proven_epochs_end`.
    pub epochs: &'a LeaderEpochCache,
    pub proven_epochs_end: Offset,
}

/// The findings from checking one segment, besides those that are stored in the [`Segment`].
#[derive(Default)]
pub(super) struct SegmentCheckResult {
    /// What is wrong with the bytes after the last valid batch, if the file has any.
    pub fault: Option<DiskError>,
    /// The epoch of the last batch that was checked, in this segment or an earlier one.
    pub last_epoch: Option<LeaderEpoch>,
    pub record_count: u64,
    pub last_empty_batch: Option<BatchHeader>,
}

impl SegmentChecker<'_> {
    /// Rebuilds the state of `segment` from its file. The batches before `from` are not read, as far as the indexes
    /// cover them.
    pub fn check(
        &self,
        segment: &mut Segment,
        from: Offset,
        last_epoch: Option<LeaderEpoch>,
    ) -> DiskResult<SegmentCheckResult> {
        let file_size = segment.log_file.size()?;
        segment.gaps.clear();
        segment.damaged_offsets = None;
        segment.rewind_before(from, file_size, self.now_ms)?;
        segment.unchecked_bytes = segment.size;
        let mut checked = SegmentCheckResult { last_epoch, ..SegmentCheckResult::default() };
        while let Err(fault) = self.track_valid_batches(segment, file_size, &mut checked) {
            if !fault.is_damage() {
                return Err(fault);
            }
            let was_flushed = segment.end_offset < self.gaps_before;
            let next = if was_flushed { self.find_next_batch(segment, checked.last_epoch)? } else { None };
            let Some((position, offset)) = next else {
                checked.fault = Some(fault);
                break;
            };
            tracing::error!("{fault}; the next valid batch is at offset {offset}");
            segment.add_gap_until(position, offset);
        }
        Ok(checked)
    }

    /// Extends the segment over its batches up to the end of the file, or fails at the first bad one.
    fn track_valid_batches(
        &self,
        segment: &mut Segment,
        file_size: u64,
        checked: &mut SegmentCheckResult,
    ) -> DiskResult<()> {
        let file = segment.log_file.clone();
        for found in HeaderScan::new(&file, segment.size, file_size, ReadMode::Blocking) {
            let (position, header) = found?;
            let end = EpochEnd { epoch: checked.last_epoch, end_offset: segment.end_offset };
            if !self.has_valid_offset_and_epoch(end, &header) {
                let problem = format!("a batch claims offset {} in epoch {}", header.base_offset, header.leader_epoch);
                return Err(damaged_at(&file, position, problem));
            }
            // Reading the batch verifies its checksum.
            segment.read_batch(position, &header)?;
            segment.track_batch(&header, self.config, self.now_ms);
            checked.last_epoch = Some(header.leader_epoch);
            checked.record_count += header.record_count.max(0) as u64;
            if header.is_empty() {
                checked.last_empty_batch = Some(header);
            }
        }
        Ok(())
    }

    /// Checks the two fields that a batch's checksum does not cover.
    fn has_valid_offset_and_epoch(&self, end: EpochEnd, header: &BatchHeader) -> bool {
        let saved_epoch =
            self.epochs.epoch_at(header.base_offset).filter(|_| header.base_offset < self.proven_epochs_end);
        Log::may_follow(end, header) && saved_epoch.is_none_or(|epoch| epoch == header.leader_epoch)
    }

    /// The position and base offset of the first valid batch after the bad one at the segment's current end.
    pub fn find_next_batch(
        &self,
        segment: &Segment,
        last_epoch: Option<LeaderEpoch>,
    ) -> DiskResult<Option<(u64, Offset)>> {
        let file_size = segment.log_file.size()?;
        let is_plausible = |position: u64, header: &BatchHeader| {
            header.base_offset > segment.end_offset
                && header.last_offset() - segment.base_offset <= i32::MAX.into()
                && header.size as u64 <= file_size - position
                && self
                    .has_valid_offset_and_epoch(EpochEnd { epoch: last_epoch, end_offset: header.base_offset }, header)
        };
        let header_at = |position| HeaderScan::new(&segment.log_file, position, file_size, ReadMode::Blocking).peek();

        // Usually the bad batch's length is intact. Trying it first also skips anything in its records that looks like
        // a batch.
        if let Some(bad) = header_at(segment.size)?
            && let position = segment.size + bad.size as u64
            && let Some(header) = header_at(position)?
            && is_plausible(position, &header)
            && is_valid_batch(segment, position, &header)?
        {
            return Ok(Some((position, header.base_offset)));
        }

        let mut false_headers = 0;
        for start in (segment.size + 1..file_size).step_by(SEARCH_WINDOW_BYTES as usize) {
            let len = (SEARCH_WINDOW_BYTES + HEADER_BYTES as u64 - 1).min(file_size - start);
            let window = match segment.log_file.read(start, len as usize, ReadMode::Blocking) {
                // The disk cannot read this part, but may still be able to read the next.
                Err(error) if error.is_damage() => continue,
                window => window?,
            };
            for (position, bytes) in (start..).zip(window.windows(HEADER_BYTES)) {
                if bytes[MAGIC_POSITION] != MAGIC {
                    continue;
                }
                let Some(header) = BatchHeader::parse(bytes).ok().filter(|header| is_plausible(position, header))
                else {
                    continue;
                };
                if is_valid_batch(segment, position, &header)? {
                    return Ok(Some((position, header.base_offset)));
                }
                false_headers += 1;
                if false_headers == MAX_FALSE_HEADERS {
                    return Ok(None);
                }
            }
        }
        Ok(None)
    }
}

fn is_valid_batch(segment: &Segment, position: u64, header: &BatchHeader) -> DiskResult<bool> {
    match segment.read_batch(position, header) {
        Err(error) if error.is_damage() => Ok(false),
        read => read.map(|_| true),
    }
}
