//! Reading a log, by offset and by time.

use std::io::ErrorKind;

use bytes::Bytes;
use floodmark_host::{DiskResult, FileRange, IoContext, OpenMode, Payload, SendfileGuard};
use floodmark_wire::records::BatchHeader;
use floodmark_wire::{LeaderEpoch, Offset};

use crate::MAX_STORED_DECOMPRESSED_BYTES;
use crate::epochs::LeaderEpochCache;
use crate::scan::damaged_at;
use crate::segment::Segment;
use crate::verify::BatchVerifier;
use crate::{Log, ReadMode};

/// Below this, a copy is cheaper than the extra system call that sendfile takes.
const MIN_SENDFILE_BYTES: usize = 32 << 10;
/// The most that one read takes from a segment, since an uncommitted one is held in memory.
const MAX_DISK_READ_BYTES: usize = 8 << 20;

/// Whole batches, from the one that holds `from` to the last that ends before `until`.
#[derive(Clone, Copy, Debug)]
pub struct ReadRange {
    pub from: Offset,
    pub until: Offset,
    pub max_bytes: usize,
    /// Whether the first batch is returned even if it exceeds `max_bytes`, so that a reader always makes progress.
    pub at_least_one: bool,
}

impl ReadRange {
    pub(crate) fn fits(&self, taken: usize, next: usize) -> bool {
        taken + next <= self.max_bytes || taken == 0 && self.at_least_one
    }
}

#[derive(Default)]
pub struct FetchedRecords {
    pub records: Payload,
    /// Whether the range holds more than was returned.
    pub has_more: bool,
    /// Where the batches end, if there are any.
    pub end_offset: Offset,
    /// Whether there are batches, and they hold no record at all.
    pub has_only_empty_batches: bool,
}

pub enum LogRead {
    Ready(FetchedRecords),
    FromDisk(Box<DiskRead>),
}

/// A read to run with the log's lock released. Its result is void if [`Log::truncations`] has changed by its end.
pub struct DiskRead {
    segment: Segment,
    range: ReadRange,
    committed_end: Offset,
    hides_empty_batches: bool,
    epochs: LeaderEpochCache,
    sendfile_guard: SendfileGuard,
}

/// A search by time, under the same terms as a [`DiskRead`].
pub struct TimeLookup {
    /// The first may hold only deleted records that match.
    segments: Vec<Segment>,
    log_start_offset: Offset,
    timestamp: i64,
}

/// A search for the checksum of the batch that holds an offset, under the same terms as a [`DiskRead`].
pub struct ChecksumLookup {
    segment: Segment,
    offset: Offset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimestampAndOffset {
    pub offset: Offset,
    pub timestamp: i64,
    pub leader_epoch: Option<LeaderEpoch>,
}

impl Log {
    /// Records before `committed_end` will not change, so they may be given as ranges of a file.
    pub fn read(&self, range: ReadRange, committed_end: Offset) -> LogRead {
        self.plan_read(range, committed_end, false)
    }

    /// The same without the empty batches, which some clients stumble over.
    pub fn read_for_client(&self, range: ReadRange, committed_end: Offset) -> LogRead {
        self.plan_read(range, committed_end, range.from < self.empty_batches_end)
    }

    fn plan_read(&self, range: ReadRange, committed_end: Offset, hides_fillers: bool) -> LogRead {
        let segment = self.segments.get(self.segments.partition_point(|segment| segment.end_offset <= range.from));
        let Some(segment) = segment.filter(|_| range.from < range.until) else {
            return LogRead::Ready(FetchedRecords::default());
        };
        if !range.fits(0, 1) {
            return LogRead::Ready(FetchedRecords { has_more: true, ..FetchedRecords::default() });
        }
        if !hides_fillers && let Some(fetched) = self.tail_cache.read(&range) {
            return LogRead::Ready(fetched);
        }
        let range = ReadRange { max_bytes: range.max_bytes.min(MAX_DISK_READ_BYTES), ..range };
        let (segment, epochs, loan) = (segment.clone(), self.epochs.clone(), self.sendfile_guard.clone());
        LogRead::FromDisk(Box::new(DiskRead {
            segment,
            range,
            committed_end,
            hides_empty_batches: hides_fillers,
            epochs,
            sendfile_guard: loan,
        }))
    }

    /// A search for the first record at or after `timestamp`, unless there is plainly none.
    pub fn find_by_time(&self, timestamp: i64) -> Option<TimeLookup> {
        let start = self.start_offset();
        let may_match = |segment: &&Segment| {
            let has_records = segment.max_time_entry.is_some() || !segment.gaps.is_empty();
            has_records && segment.newest_ms() >= timestamp
        };
        let reaching = self.live_segments().filter(may_match);
        let segments = Vec::from_iter(reaching.take(2).cloned());
        (!segments.is_empty()).then_some(TimeLookup { segments, log_start_offset: start, timestamp })
    }

    /// `None` if no segment holds `offset`.
    pub fn find_checksum(&self, offset: Offset) -> Option<ChecksumLookup> {
        let segment =
            self.segments.iter().rfind(|segment| (segment.base_offset..segment.end_offset).contains(&offset))?;
        Some(ChecksumLookup { segment: segment.clone(), offset })
    }

    fn live_segments(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.end_offset > self.start_offset())
    }

    pub fn max_timestamp(&self) -> Option<i64> {
        self.live_segments().filter_map(|segment| Some(segment.max_time_entry?.timestamp)).max()
    }
}

impl DiskRead {
    /// All that is returned has been verified, except large ranges that this process wrote and the cache still holds.
    pub fn run(&self, access: ReadMode) -> DiskResult<FetchedRecords> {
        let Self { segment, range, .. } = self;
        let Some((start, first)) = segment.scan_from(range.from, access)?.next().transpose()? else {
            return Err(damaged_at(
                &segment.log_file,
                segment.size,
                format!("offset {} is still not found", range.from),
            ));
        };
        let (end, end_offset) = match self.find_end(start, access) {
            Err(error) if error.is_damage() => (start + first.size as u64, first.end_offset()),
            found => found?,
        };
        let (len, mut verifier) =
            ((end - start) as usize, BatchVerifier::new(&segment.log_file, &self.epochs, start, range.from));
        let fetched = |records, end_offset| {
            Ok(FetchedRecords {
                records,
                has_more: end_offset < range.until,
                end_offset,
                has_only_empty_batches: false,
            })
        };
        if len == 0 {
            // A damaged header can claim to end anywhere, and must not pass for a batch that is yet to commit.
            if first.last_offset() >= range.until {
                verifier.check_memory(&segment.log_file.read(start, first.size, access)?)?;
            }
            fetched(Payload::default(), range.from)
        } else if len < MIN_SENDFILE_BYTES || end_offset > self.committed_end || self.hides_empty_batches {
            let bytes = Bytes::from(segment.log_file.read(start, len, access)?);
            verifier.check_memory(&bytes)?;
            let (bytes, end_offset) = (bytes.slice(..verifier.verified_bytes), verifier.next_offset);
            match self.hides_empty_batches.then(|| without_empty_batches(&bytes)) {
                // They are all that can move the client on.
                Some(records) if records.is_empty() => fetched(bytes.into(), end_offset)
                    .map(|fetched| FetchedRecords { has_only_empty_batches: true, ..fetched }),
                records => fetched(records.unwrap_or(bytes).into(), end_offset),
            }
        } else if access == ReadMode::Blocking {
            verifier.check_file(len)?;
            fetched(self.sendfile_payload(start, verifier.verified_bytes)?, verifier.next_offset)
        } else if start < segment.unchecked_bytes {
            Err(ErrorKind::WouldBlock.into()).during("read", segment.log_file.path())
        } else {
            // sendfile must not wait for the device. Without waiting, only the ends of its range can be checked.
            [start, end - 1]
                .into_iter()
                .try_for_each(|position| segment.log_file.read(position, 1, access).map(drop))?;
            fetched(self.sendfile_payload(start, len)?, end_offset)
        }
    }

    fn sendfile_payload(&self, position: u64, len: usize) -> DiskResult<Payload> {
        let (file, mut records) = (self.segment.log_file.open(OpenMode::Existing)?, Payload::default());
        records.push_file(FileRange { file, position, len, guard: self.sendfile_guard.clone() });
        Ok(records)
    }

    /// The position and the offset at which the read stops.
    fn find_end(&self, start: u64, access: ReadMode) -> DiskResult<(u64, Offset)> {
        let Self { segment, range, .. } = self;
        let (position_limit, offset_limit) = (start + range.max_bytes as u64, segment.relative_offset(range.until));
        let (readable_size, readable_end) = segment.readable_end(range.from);
        if readable_size <= position_limit && readable_end <= range.until {
            return Ok((readable_size, readable_end));
        }
        let scan = segment.scan_from_index(start..readable_size, access, |entry| {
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
    let mut kept = Vec::new();
    while let Ok(header) = BatchHeader::parse(verified)
        && let Some(batch) = verified.split_off(..header.size)
    {
        kept.extend_from_slice(if header.is_empty() { &[] } else { batch });
    }
    kept.into()
}

impl ChecksumLookup {
    /// May wait for the device.
    pub fn run(&self) -> DiskResult<u32> {
        let Self { segment, offset } = self;
        let found = segment.scan_from(*offset, ReadMode::Blocking)?.next().transpose()?;
        let (_, header) = found.ok_or_else(|| segment.damage_error(format!("offset {offset} is missing")))?;
        Ok(header.checksum)
    }
}

impl TimeLookup {
    /// That of the first segment to be searched.
    pub fn base_offset(&self) -> Offset {
        self.segments[0].base_offset
    }

    /// May wait for the device.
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
        segment.gap_at_or_after(from).map_or(Ok(None), |gap| Err(segment.gap_error(gap)))
    }

    /// The last offset that the time index shows to come no later than the answer.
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
