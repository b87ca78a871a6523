//! Reading a log by offset, and searching it by timestamp.

use std::io::ErrorKind;
use std::ops::Range;

use bytes::Bytes;
use floodmark_host::{DiskResult, FileRange, IoContext, OpenMode, Payload, SendfileGuard};
use floodmark_wire::records::BatchHeader;
use floodmark_wire::{LeaderEpoch, Offset};

use crate::MAX_STORED_DECOMPRESSED_BYTES;
use crate::epochs::LeaderEpochCache;
use crate::scan::damaged_at;
use crate::segment::Segment;
use crate::verify::BatchVerifier;
use crate::{AbortLookup, Log, ReadMode};

/// Below this, a copy is cheaper than the extra system call that sendfile takes.
const MIN_SENDFILE_BYTES: usize = 32 << 10;
/// The most that one read takes from a segment. Uncommitted records are copied into memory, so this bounds that copy.
const MAX_DISK_READ_BYTES: usize = 8 << 20;

/// Plans the reads and searches of a log. None of its methods touches the disk.
pub struct LogReader<'a>(pub(crate) &'a Log);

/// What to read: whole batches, from the one that holds `from` to the last that lies entirely before `until`.
#[derive(Clone, Copy, Debug)]
pub struct ReadRange {
    pub from: Offset,
    pub until: Offset,
    pub max_bytes: usize,
    /// Whether the first batch is returned even if it exceeds `max_bytes`, so that a reader always makes progress.
    pub at_least_one: bool,
}

impl ReadRange {
    /// Whether a batch of `batch_bytes` may be added to a result that already has `taken_bytes`.
    pub(crate) fn fits(&self, taken_bytes: usize, batch_bytes: usize) -> bool {
        taken_bytes + batch_bytes <= self.max_bytes || (taken_bytes == 0 && self.at_least_one)
    }
}

/// The result of a read.
#[derive(Default)]
pub struct FetchedRecords {
    pub records: Payload,
    /// Whether the range holds more than was returned.
    pub has_more: bool,
    /// The offset after the last batch that was read. It is meaningful only if there are batches.
    pub end_offset: Offset,
    /// Whether a read for a client found only empty batches, and returns them so that the client can advance.
    pub has_only_empty_batches: bool,
}

/// A read that was served from memory, or one that still has to go to a segment file.
pub enum LogRead {
    Ready(FetchedRecords),
    FromDisk(Box<DiskRead>),
}

/// A read to run with the log's lock released. Its result is invalid if [`Log::truncation_count`] changes meanwhile.
pub struct DiskRead {
    segment: Segment,
    range: ReadRange,
    committed_end: Offset,
    hides_empty_batches: bool,
    epochs: LeaderEpochCache,
    sendfile_guard: SendfileGuard,
}

/// A search by timestamp, to run with the log's lock released. Its result is invalid if [`Log::truncation_count`]
/// changes meanwhile.
pub struct TimeLookup {
    /// Up to two segments that may hold the answer. The second is needed if the matches in the first are all below the
    /// log start offset.
    segments: Vec<Segment>,
    log_start_offset: Offset,
    timestamp: i64,
}

/// A search for the checksum of the batch that holds an offset, to run with the log's lock released. Its result is
/// invalid if [`Log::truncation_count`] changes meanwhile.
pub struct ChecksumLookup {
    segment: Segment,
    offset: Offset,
}

/// The record that a [`TimeLookup`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimestampAndOffset {
    pub offset: Offset,
    pub timestamp: i64,
    pub leader_epoch: Option<LeaderEpoch>,
}

impl LogReader<'_> {
    /// Plans a read of the batches as they are stored. Records before `committed_end` will not change, so they may be
    /// returned as a file range for sendfile.
    pub fn read(&self, range: ReadRange, committed_end: Offset) -> LogRead {
        self.plan_read(range, committed_end, false)
    }

    /// Like [`Self::read`], but leaves out compaction's empty batches, which some clients mishandle.
    pub fn read_for_client(&self, range: ReadRange, committed_end: Offset) -> LogRead {
        self.plan_read(range, committed_end, range.from < self.0.cleaner.empty_batches_end)
    }

    fn plan_read(&self, range: ReadRange, committed_end: Offset, hides_empty_batches: bool) -> LogRead {
        let segment = self.0.segments.ending_after(range.from).first();
        let Some(segment) = segment.filter(|_| range.from < range.until) else {
            return LogRead::Ready(FetchedRecords::default());
        };
        if !range.fits(0, 1) {
            return LogRead::Ready(FetchedRecords { has_more: true, ..FetchedRecords::default() });
        }
        if !hides_empty_batches && let Some(fetched) = self.0.tail_cache.read(&range) {
            return LogRead::Ready(fetched);
        }
        let range = ReadRange { max_bytes: range.max_bytes.min(MAX_DISK_READ_BYTES), ..range };
        LogRead::FromDisk(Box::new(DiskRead {
            segment: segment.clone(),
            range,
            committed_end,
            hides_empty_batches,
            epochs: self.0.epochs.clone(),
            sendfile_guard: self.0.sendfile_guard.clone(),
        }))
    }

    /// Plans a search for the first record at or after `timestamp`. Returns `None` if no segment can have one.
    pub fn find_by_time(&self, timestamp: i64) -> Option<TimeLookup> {
        let log_start_offset = self.0.start_offset();
        let may_match = |segment: &&Segment| {
            let has_records = segment.max_time_entry.is_some() || !segment.gaps.is_empty();
            has_records && segment.newest_ms() >= timestamp
        };
        let candidates = self.live_segments().filter(may_match);
        let segments = Vec::from_iter(candidates.take(2).cloned());
        (!segments.is_empty()).then_some(TimeLookup { segments, log_start_offset, timestamp })
    }

    /// Plans a search for the checksum of the batch that holds `offset`. Returns `None` if no segment holds it.
    pub fn find_checksum(&self, offset: Offset) -> Option<ChecksumLookup> {
        let segment = self.0.segments.containing(offset)?;
        Some(ChecksumLookup { segment: segment.clone(), offset })
    }

    /// The segments that end after the log start offset.
    fn live_segments(&self) -> impl Iterator<Item = &Segment> {
        self.0.segments.ending_after(self.0.start_offset()).iter()
    }

    pub fn max_timestamp(&self) -> Option<i64> {
        self.live_segments().filter_map(|segment| Some(segment.max_time_entry?.timestamp)).max()
    }

    /// Plans a search for the aborted transactions that a reader of `offsets` must skip. The result is valid only for
    /// records that were read since [`Log::transactions_resolved_end`] last moved.
    pub fn find_aborted_transactions(&self, offsets: Range<Offset>) -> AbortLookup {
        // Compaction may have removed the marker of an earlier abort. A client that was told of that abort would never
        // see it end, and would skip everything that the producer wrote later.
        let unresolved = offsets.start.max(self.0.transactions_resolved_end())..offsets.end;
        self.0.transactions.aborts.find_overlapping(unresolved, &self.0.folder.resources.disk, &self.0.folder.path)
    }
}

impl DiskRead {
    /// Reads the batches, either into memory or as a file range for sendfile.
    ///
    /// Everything returned has been verified, except large ranges that are still in the page cache and that this
    /// process wrote or checked during recovery.
    pub fn run(&self, mode: ReadMode) -> DiskResult<FetchedRecords> {
        let Self { segment, range, .. } = self;
        let Some((start, first)) = segment.scan_from(range.from, mode)?.next().transpose()? else {
            return Err(damaged_at(
                &segment.log_file,
                segment.size,
                format!("offset {} is still not found", range.from),
            ));
        };
        let (end, end_offset) = match self.find_end(start, mode) {
            // There is damage further on. Serve the first batch alone, and let a later read run into the damage.
            Err(error) if error.is_damage() => (start + first.size as u64, first.end_offset()),
            found => found?,
        };
        let len = (end - start) as usize;
        let mut verifier = BatchVerifier::new(&segment.log_file, &self.epochs, start, range.from);
        let fetched = |records, end_offset| {
            Ok(FetchedRecords {
                records,
                has_more: end_offset < range.until,
                end_offset,
                has_only_empty_batches: false,
            })
        };
        if len == 0 {
            // A damaged header can claim any last offset. Verify the batch, so that it is not mistaken for one that is
            // merely not committed yet.
            if first.last_offset() >= range.until {
                verifier.check_memory(&segment.log_file.read(start, first.size, mode)?)?;
            }
            fetched(Payload::default(), range.from)
        } else if len < MIN_SENDFILE_BYTES || end_offset > self.committed_end || self.hides_empty_batches {
            let bytes = Bytes::from(segment.log_file.read(start, len, mode)?);
            verifier.check_memory(&bytes)?;
            let bytes = bytes.slice(..verifier.verified_bytes);
            let end_offset = verifier.next_offset;
            if !self.hides_empty_batches {
                return fetched(bytes.into(), end_offset);
            }
            let records = without_empty_batches(&bytes);
            if records.is_empty() {
                // Only the empty batches can move the client's position forward, so it gets them after all.
                return Ok(FetchedRecords { has_only_empty_batches: true, ..fetched(bytes.into(), end_offset)? });
            }
            fetched(records.into(), end_offset)
        } else if mode == ReadMode::Blocking {
            verifier.check_file(len)?;
            fetched(self.sendfile_payload(start, verifier.verified_bytes)?, verifier.next_offset)
        } else if start < segment.unchecked_bytes {
            // These bytes have not been verified since the process started, which takes a blocking read.
            Err(ErrorKind::WouldBlock.into()).during("read", segment.log_file.path())
        } else {
            // sendfile must not wait for the disk. Probe both ends of the range, as a cheap sign that it is in the page
            // cache.
            segment.log_file.read(start, 1, mode)?;
            segment.log_file.read(end - 1, 1, mode)?;
            fetched(self.sendfile_payload(start, len)?, end_offset)
        }
    }

    fn sendfile_payload(&self, position: u64, len: usize) -> DiskResult<Payload> {
        let file = self.segment.log_file.open(OpenMode::Existing)?;
        let mut records = Payload::default();
        records.push_file(FileRange { file, position, len, guard: self.sendfile_guard.clone() });
        Ok(records)
    }

    /// The file position and the offset at which a read that begins at position `start` stops.
    fn find_end(&self, start: u64, mode: ReadMode) -> DiskResult<(u64, Offset)> {
        let Self { segment, range, .. } = self;
        let position_limit = start + range.max_bytes as u64;
        let offset_limit = segment.relative_offset(range.until);
        let (readable_size, readable_end) = segment.readable_end(range.from);
        if readable_size <= position_limit && readable_end <= range.until {
            return Ok((readable_size, readable_end));
        }
        let scan = segment.scan_from_index(start..readable_size, mode, |entry| {
            entry.relative_offset < offset_limit && u64::from(entry.position) <= position_limit
        })?;
        for found in scan {
            let (position, header) = found?;
            if header.last_offset() >= range.until || !range.fits((position - start) as usize, header.size) {
                return Ok((position, header.base_offset));
            }
        }
        Ok((readable_size, readable_end))
    }
}

fn without_empty_batches(mut verified: &[u8]) -> Bytes {
    let mut non_empty = Vec::new();
    while let Ok(header) = BatchHeader::parse(verified)
        && let Some(batch) = verified.split_off(..header.size)
    {
        if !header.is_empty() {
            non_empty.extend_from_slice(batch);
        }
    }
    non_empty.into()
}

impl ChecksumLookup {
    /// Returns the checksum in the batch's header. Blocks on the disk.
    pub fn run(&self) -> DiskResult<u32> {
        let Self { segment, offset } = self;
        let found = segment.scan_from(*offset, ReadMode::Blocking)?.next().transpose()?;
        let (_, header) = found.ok_or_else(|| segment.damage_error(format!("offset {offset} is missing")))?;
        Ok(header.checksum)
    }
}

impl TimeLookup {
    /// The base offset of the first segment to be searched.
    pub fn base_offset(&self) -> Offset {
        self.segments[0].base_offset
    }

    /// Returns the first record at or after the timestamp, if there is one. Blocks on the disk.
    pub fn run(&self) -> DiskResult<Option<TimestampAndOffset>> {
        self.segments.iter().find_map(|segment| self.search(segment).transpose()).transpose()
    }

    fn search(&self, segment: &Segment) -> DiskResult<Option<TimestampAndOffset>> {
        let from = self.indexed_offset(segment)?.max(self.log_start_offset);
        for found in segment.scan_from(from, ReadMode::Blocking)? {
            let (position, header) = found?;
            if header.max_timestamp < self.timestamp {
                continue;
            }
            let damaged = |problem| damaged_at(&segment.log_file, position, problem);
            let records =
                segment.read_batch(position, &header)?.records(MAX_STORED_DECOMPRESSED_BYTES).map_err(damaged)?;
            for record in records.iter() {
                let record = record.map_err(damaged)?;
                if record.timestamp >= self.timestamp && record.offset >= self.log_start_offset {
                    let leader_epoch = Some(header.leader_epoch);
                    return Ok(Some(TimestampAndOffset {
                        offset: record.offset,
                        timestamp: record.timestamp,
                        leader_epoch,
                    }));
                }
            }
        }
        // The scan stops at a gap, and the answer may have been in it.
        segment.gap_at_or_after(from).map_or(Ok(None), |gap| Err(segment.gap_error(gap)))
    }

    /// Where to start the scan: at the last valid time index entry that is not after the timestamp, or else at the
    /// start of the segment.
    fn indexed_offset(&self, segment: &Segment) -> DiskResult<Offset> {
        let mut latest = self.timestamp;
        while let Some(entry) = segment.time_index.find_last(ReadMode::Blocking, |entry| entry.timestamp <= latest)? {
            if segment.verify_time_entry(entry)? {
                return Ok(segment.base_offset + entry.relative_offset.into());
            }
            let Some(earlier) = entry.timestamp.checked_sub(1) else { break };
            latest = earlier;
        }
        Ok(segment.base_offset)
    }
}
