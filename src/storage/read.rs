//! Reading a log, by offset and by time.

use bytes::Bytes;
use floodmark_host::{DiskResult, FileRange, OpenMode, Payload};
use floodmark_wire::{LeaderEpoch, Offset};

use crate::segment::{Scan, Segment, damaged_at};
use crate::{Access, Log};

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
    pub(crate) fn has_room(&self, taken: usize, next: usize) -> bool {
        taken + next <= self.max_bytes || taken == 0 && self.at_least_one
    }
}

#[derive(Default)]
pub struct Fetched {
    pub records: Payload,
    /// Whether the range holds more than was returned.
    pub more: bool,
}

pub enum Read {
    Ready(Fetched),
    FromDisk(Box<DiskRead>),
}

/// A read to run with the log's lock released. Its result is void if [`Log::truncations`] has changed by its end.
pub struct DiskRead {
    segment: Segment,
    range: ReadRange,
    committed_end: Offset,
}

/// A search by time, under the same terms as a [`DiskRead`].
pub struct TimeLookup {
    segment: Segment,
    timestamp: i64,
    max_decompressed_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedOffset {
    pub offset: Offset,
    pub timestamp: i64,
    pub leader_epoch: Option<LeaderEpoch>,
}

impl Log {
    /// Records before `committed_end` will not change, so they may be given as ranges of a file.
    pub fn read(&self, range: ReadRange, committed_end: Offset) -> Read {
        let segment = self.segments.get(self.segments.partition_point(|segment| segment.end_offset <= range.from));
        let Some(segment) = segment.filter(|_| range.from < range.until) else {
            return Read::Ready(Fetched::default());
        };
        if !range.has_room(0, 1) {
            return Read::Ready(Fetched { records: Payload::default(), more: true });
        }
        self.tail.read(&range).map(Read::Ready).unwrap_or_else(|| {
            let range = ReadRange { max_bytes: range.max_bytes.min(MAX_DISK_READ_BYTES), ..range };
            Read::FromDisk(Box::new(DiskRead { segment: segment.clone(), range, committed_end }))
        })
    }

    /// A search for the first record at or after `timestamp`, unless there is plainly none.
    pub fn find_by_time(&self, timestamp: i64) -> Option<TimeLookup> {
        let segment = self
            .segments
            .iter()
            .find(|segment| segment.newest.is_some() && segment.max_timestamp() >= timestamp)?
            .clone();
        Some(TimeLookup { segment, timestamp, max_decompressed_bytes: self.config.produce.max_decompressed_bytes })
    }

    pub fn max_timestamp(&self) -> Option<i64> {
        self.segments.iter().filter_map(|segment| Some(segment.newest?.timestamp)).max()
    }
}

impl DiskRead {
    pub fn run(&self, access: Access) -> DiskResult<Fetched> {
        let Self { segment, range, .. } = self;
        let Some((start, _)) = segment.scan_from(range.from, access)?.next().transpose()? else {
            return Err(damaged_at(&segment.log, segment.size, format!("offset {} is still not found", range.from)));
        };
        let (end, end_offset) = self.find_end(start, access)?;
        let len = (end - start) as usize;
        let mut records = Payload::default();
        if len >= MIN_SENDFILE_BYTES && end_offset <= self.committed_end {
            segment.log.ensure_cached(start..end, access)?;
            records.push_file(FileRange { file: segment.log.open(OpenMode::Existing)?, position: start, len });
        } else if len > 0 {
            records.push(Bytes::from(segment.log.read(start, len, access)?));
        }
        Ok(Fetched { records, more: end_offset < range.until })
    }

    /// The position and the offset at which the read stops.
    fn find_end(&self, start: u64, access: Access) -> DiskResult<(u64, Offset)> {
        let Self { segment, range, .. } = self;
        let (position_limit, offset_limit) = (start + range.max_bytes as u64, segment.relative(range.until));
        if segment.size <= position_limit && segment.end_offset <= range.until {
            return Ok((segment.size, segment.end_offset));
        }
        let entry = segment.offsets.last_where(access, |entry| {
            entry.relative_offset < offset_limit && u64::from(entry.position) <= position_limit
        })?;
        let resume = entry.map_or(start, |entry| start.max(entry.position.into()));
        for found in Scan::new(&segment.log, resume, segment.size, access) {
            let (position, header) = found?;
            if header.last_offset() >= range.until || !range.has_room((position - start) as usize, header.size) {
                return Ok((position, header.base_offset));
            }
        }
        Ok((segment.size, segment.end_offset))
    }
}

impl TimeLookup {
    /// May wait for the device.
    pub fn run(&self) -> DiskResult<Option<TimedOffset>> {
        let segment = &self.segment;
        let entry = segment.times.last_where(Access::Blocking, |entry| entry.timestamp <= self.timestamp)?;
        let from = segment.base_offset + entry.map_or(0, |entry| entry.relative_offset.into());
        for found in segment.scan_from(from, Access::Blocking)? {
            let (position, header) = found?;
            if header.max_timestamp < self.timestamp {
                continue;
            }
            let damaged = |problem| damaged_at(&segment.log, position, problem);
            let records =
                segment.read_batch(position, &header)?.records(self.max_decompressed_bytes).map_err(damaged)?;
            for record in records.iter() {
                let record = record.map_err(damaged)?;
                if record.timestamp >= self.timestamp {
                    let leader_epoch = Some(header.leader_epoch);
                    return Ok(Some(TimedOffset { offset: record.offset, timestamp: record.timestamp, leader_epoch }));
                }
            }
        }
        Ok(None)
    }
}
