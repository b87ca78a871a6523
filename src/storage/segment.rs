//! One segment of a log: a `.log` file with its `.index` and `.timeindex`.

use std::io::IoSlice;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use floodmark_config::TopicConfig;
use floodmark_host::{DiskError, DiskResult, OpenMode};
use floodmark_wire::Offset;
use floodmark_wire::records::{Batch, BatchHeader, NO_TIMESTAMP};

use crate::epochs::LeaderEpochCache;
use crate::files::{LazyFile, LogResources, ReadMode};
use crate::index::{Index, IndexEntry, OffsetEntry, TimeEntry};
use crate::scan::{HeaderScan, damaged_at};
use crate::verify::BatchVerifier;
use crate::wal::CommitNumber;

/// How much [`Segment::batches_from`] reads at a time.
const READ_AHEAD_BYTES: usize = 256 << 10;
/// The extensions of a segment's files, in the order of [`Segment::files`].
pub(crate) const SEGMENT_EXTENSIONS: [&str; 3] = ["log", "index", "timeindex"];

/// A segment's files, and what is known about their content. A clone is a snapshot, which can be read while the
/// original is appended to.
#[derive(Clone)]
pub(crate) struct Segment {
    pub base_offset: Offset,
    pub end_offset: Offset,
    /// The size of the `.log` file up to the end of the last batch or gap.
    pub size: u64,
    /// How many bytes at the start of the file were written before this process started, and not verified by recovery.
    /// They must be verified when they are read.
    pub unchecked_bytes: u64,
    pub log_file: Arc<LazyFile>,
    pub offset_index: Index<OffsetEntry>,
    pub time_index: Index<TimeEntry>,
    /// The largest timestamp so far, and the batch that has it. `None` if no batch has a timestamp.
    pub max_time_entry: Option<TimeEntry>,
    /// The timestamp of the first batch, or the time of its append if it has none. `segment.ms` counts from here.
    pub first_batch_ms: Option<i64>,
    /// When the segment was last appended to. Retention goes by this if no record has a timestamp.
    pub last_append_ms: i64,
    /// How many records compaction left in the segment, if compaction wrote it.
    pub compacted_records: Option<u64>,
    /// The unreadable parts that recovery found, in order of offset.
    pub gaps: Vec<SegmentGap>,
    /// The smallest range that covers all offsets that are known to be unreadable.
    pub damaged_offsets: Option<Range<Offset>>,
    /// The last commit of the write-ahead log that has a copy of an append to this segment.
    pub last_wal_commit: CommitNumber,
}

/// A range of offsets whose batches are missing or damaged, and the range of bytes that lies in their place.
#[derive(Clone, Debug)]
pub(crate) struct SegmentGap {
    pub offsets: Range<Offset>,
    pub positions: Range<u64>,
}

/// The path of a file that is named for an offset, such as `00000000000000000042.log`.
pub(crate) fn offset_file(directory: &Path, offset: Offset, extension: &str) -> PathBuf {
    directory.join(format!("{:020}.{extension}", offset.0))
}

/// The offsets in those of the file names `names` that have `extension`.
pub(crate) fn offsets_of_files(names: &[String], extension: &str) -> Vec<Offset> {
    let offset = |name: &String| {
        let (digits, _) = name.split_once('.').filter(|&(digits, rest)| digits.len() == 20 && rest == extension)?;
        Offset::from_wire(digits.parse().ok()?)
    };
    names.iter().filter_map(offset).collect()
}

impl Segment {
    /// An empty segment. This neither creates nor reads its files.
    pub fn new(resources: &Arc<LogResources>, directory: &Path, base_offset: Offset) -> Self {
        Self::with_suffix(resources, directory, base_offset, "")
    }

    /// An empty segment whose file names end in `suffix`, such as `.cleaned`.
    pub fn with_suffix(resources: &Arc<LogResources>, directory: &Path, base_offset: Offset, suffix: &str) -> Self {
        let file =
            |extension| LazyFile::new(resources, offset_file(directory, base_offset, &format!("{extension}{suffix}")));
        let [log_file, offset_index_file, time_index_file] = SEGMENT_EXTENSIONS.map(file);
        Self {
            base_offset,
            end_offset: base_offset,
            size: 0,
            unchecked_bytes: 0,
            log_file,
            offset_index: Index::empty(offset_index_file),
            time_index: Index::empty(time_index_file),
            max_time_entry: None,
            first_batch_ms: None,
            last_append_ms: 0,
            compacted_records: None,
            gaps: Vec::new(),
            damaged_offsets: None,
            last_wal_commit: CommitNumber::default(),
        }
    }

    pub fn files(&self) -> [&Arc<LazyFile>; 3] {
        [&self.log_file, &self.offset_index.file, &self.time_index.file]
    }

    /// Whether the segment has offsets, and all of them are below `log_start_offset`.
    pub fn is_expired(&self, log_start_offset: Offset) -> bool {
        self.end_offset > self.base_offset && self.end_offset <= log_start_offset
    }

    /// Creates the files, or empties them if they exist. The `.log` file comes last.
    pub fn create_files(&self) -> DiskResult<()> {
        for file in self.files().into_iter().rev() {
            file.open(OpenMode::Replace)?;
        }
        Ok(())
    }

    /// Removes those of the files that exist. The `.log` file goes first.
    pub fn remove_files(&self) -> DiskResult<()> {
        for file in self.files() {
            file.remove()?;
        }
        Ok(())
    }

    /// How many of `batches` fit in this segment before it must be rolled. An empty segment always takes one.
    pub fn count_fitting_batches(&self, batches: &[Batch], config: &TopicConfig, now_ms: i64) -> usize {
        let time_of = |header: &BatchHeader| if header.max_timestamp >= 0 { header.max_timestamp } else { now_ms };
        let indexes_are_full = self.offset_index.size_bytes() + OffsetEntry::BYTES as u64 > config.max_index_bytes
            || self.time_index.size_bytes() + 2 * TimeEntry::BYTES as u64 > config.max_index_bytes;
        let mut size = self.size;
        let mut first_batch_ms = self.first_batch_ms;
        for (count, header) in batches.iter().map(Batch::header).enumerate() {
            let first_batch_ms = *first_batch_ms.get_or_insert(time_of(header));
            let age_ms = if header.is_empty() { 0 } else { time_of(header).saturating_sub(first_batch_ms) };
            let is_first = size == 0;
            size += header.size as u64;
            // The indexes store offsets relative to the base offset, in 32 bits.
            let is_addressable = header.last_offset() - self.base_offset <= i32::MAX.into();
            let is_within_limits =
                size <= config.segment_bytes && age_ms <= config.segment_ms && is_addressable && !indexes_are_full;
            if !is_first && !is_within_limits {
                return count;
            }
        }
        batches.len()
    }

    /// Appends all of `batches` in one vectored write. After an error the segment has none of them.
    pub fn append(&mut self, batches: &[Batch], config: &TopicConfig, now_ms: i64) -> DiskResult<()> {
        let mut parts: Vec<_> = batches.iter().flat_map(Batch::parts).map(|part| IoSlice::new(part)).collect();
        if let Err(error) = self.log_file.append_records(&mut parts, self.size) {
            // Remove any partial write. If that fails too, the next append overwrites it, or recovery truncates it.
            let _ = self.log_file.truncate(self.size);
            return Err(error);
        }
        for batch in batches {
            self.track_batch(batch.header(), config, now_ms);
        }
        Ok(())
    }

    /// Extends the segment and its indexes over a batch that the file already holds at position `self.size`.
    pub fn track_batch(&mut self, header: &BatchHeader, config: &TopicConfig, now_ms: i64) {
        let relative_offset = self.relative_offset(header.last_offset());
        if header.max_timestamp > self.max_timestamp() {
            self.max_time_entry = Some(TimeEntry { timestamp: header.max_timestamp, relative_offset });
        }
        let last_indexed = self.offset_index.last().map_or(0, |entry| u64::from(entry.position));
        if self.size - last_indexed > config.index_interval_bytes {
            self.offset_index.push(OffsetEntry { relative_offset, position: self.size as u32 });
            self.index_max_timestamp();
        }
        self.set_first_batch_time(header, now_ms);
        self.size += header.size as u64;
        self.end_offset = header.end_offset();
        self.last_append_ms = now_ms;
    }

    /// Extends the segment to `position` and `offset` with a gap, because what lies before them cannot be read.
    pub fn add_gap_until(&mut self, position: u64, offset: Offset) {
        let gap = SegmentGap { offsets: self.end_offset..offset, positions: self.size..position };
        self.mark_damaged(gap.offsets.clone());
        self.gaps.push(gap);
        self.size = position;
        self.end_offset = offset;
    }

    /// Widens `damaged_offsets` to cover `offsets`.
    pub fn mark_damaged(&mut self, offsets: Range<Offset>) {
        let known = self.damaged_offsets.take().unwrap_or(offsets.clone());
        self.damaged_offsets = Some(known.start.min(offsets.start)..known.end.max(offsets.end));
    }

    /// The gap that holds `offset`, or else the first after it.
    pub fn gap_at_or_after(&self, offset: Offset) -> Option<&SegmentGap> {
        self.gaps.iter().find(|gap| gap.offsets.end > offset)
    }

    /// The file position and the offset at which a read from `offset` must stop: the next gap, or the segment's end.
    pub fn readable_end(&self, offset: Offset) -> (u64, Offset) {
        self.gap_at_or_after(offset)
            .map_or((self.size, self.end_offset), |gap| (gap.positions.start, gap.offsets.start))
    }

    pub fn gap_error(&self, gap: &SegmentGap) -> DiskError {
        self.damage_error(format!("offsets {} to {} are missing or damaged", gap.offsets.start, gap.offsets.end + -1))
    }

    fn set_first_batch_time(&mut self, first: &BatchHeader, now_ms: i64) {
        self.first_batch_ms.get_or_insert(if first.max_timestamp >= 0 { first.max_timestamp } else { now_ms });
    }

    /// Adds the largest timestamp to the time index, unless it is there already. A rolled segment's time index must end
    /// with that entry, so that reopening the segment needs no scan.
    pub fn index_max_timestamp(&mut self) {
        if let Some(newest) = self.max_time_entry.filter(|&newest| self.time_index.last() != Some(newest)) {
            self.time_index.push(newest);
        }
    }

    /// Forgets everything after the last indexed batch that ends before `offset`, and truncates the indexes to match.
    ///
    /// The `.log` file is untouched. The caller passes the later batches that are to stay to [`Self::track_batch`].
    pub fn rewind_before(&mut self, offset: Offset, file_size: u64, now_ms: i64) -> DiskResult<()> {
        let limit = self.relative_offset(offset);
        self.offset_index.retain_prefix(|entry| entry.relative_offset < limit && entry.position > 0)?;
        let header_at =
            |position| HeaderScan::new(&self.log_file, position, file_size, ReadMode::Blocking).next()?.ok();
        let indexed_batch = |entry: OffsetEntry| {
            let found = header_at(entry.position.into());
            found.filter(|(_, header)| self.relative_offset(header.last_offset()) == entry.relative_offset)
        };
        let first_batch = header_at(0);
        let last_indexed_batch = self.offset_index.last().and_then(indexed_batch);
        if let Some((position, header)) = last_indexed_batch
            && let Some((_, first_header)) = first_batch
        {
            self.size = position + header.size as u64;
            self.end_offset = header.end_offset();
            self.first_batch_ms = None;
            self.set_first_batch_time(&first_header, now_ms);
        } else {
            // The index is empty or does not match the file, so start from the beginning of the segment.
            self.size = 0;
            self.end_offset = self.base_offset;
            self.first_batch_ms = None;
            self.offset_index.retain_prefix(|_| false)?;
        }
        let limit = self.relative_offset(self.end_offset);
        self.time_index.retain_prefix(|entry| entry.relative_offset < limit)?;
        self.max_time_entry = self.time_index.last();
        Ok(())
    }

    /// Removes every batch that has a record at or after `offset`.
    pub fn truncate(&mut self, offset: Offset, config: &TopicConfig, now_ms: i64) -> DiskResult<()> {
        let log_file = self.log_file.clone();
        let file_size = self.size;
        self.rewind_before(offset, file_size, now_ms)?;
        for found in HeaderScan::new(&log_file, self.size, file_size, ReadMode::Blocking) {
            let (_, header) = found?;
            if header.last_offset() >= offset {
                break;
            }
            self.track_batch(&header, config, now_ms);
        }
        self.unchecked_bytes = self.unchecked_bytes.min(self.size);
        self.log_file.truncate(self.size)
    }

    pub fn max_timestamp(&self) -> i64 {
        self.max_time_entry.map_or(NO_TIMESTAMP, |newest| newest.timestamp)
    }

    /// The time from which retention counts the segment's age: its largest timestamp, or else its last append.
    pub fn newest_ms(&self) -> i64 {
        match self.max_time_entry {
            // The records in a gap may be newer than all that can be read.
            Some(newest) if !self.gaps.is_empty() => newest.timestamp.max(self.last_append_ms),
            Some(newest) => newest.timestamp,
            None => self.last_append_ms,
        }
    }

    /// The age of the segment's newest record.
    pub fn age_ms(&self, now_ms: i64) -> i64 {
        now_ms.saturating_sub(self.newest_ms())
    }

    /// Reads and verifies each batch, from the one that holds `offset` to the segment's end. Stops after an error.
    pub fn batches_from<'a>(
        &'a self,
        mut offset: Offset,
        epochs: &'a LeaderEpochCache,
    ) -> impl Iterator<Item = DiskResult<Batch>> + 'a {
        let mut buffer = Bytes::new();
        let mut read_next = move || {
            if buffer.is_empty() && offset < self.end_offset {
                let found = self.scan_from(offset, ReadMode::Blocking)?.next().transpose()?;
                let (position, header) =
                    found.ok_or_else(|| self.damage_error(format!("offset {offset} is missing")))?;
                let len = READ_AHEAD_BYTES.max(header.size).min((self.size - position) as usize);
                buffer = self.log_file.read(position, len, ReadMode::Blocking)?.into();
                let mut verifier = BatchVerifier::new(&self.log_file, epochs, position, offset);
                verifier.check_memory(&buffer)?;
                buffer.truncate(verifier.verified_bytes);
                offset = verifier.next_offset;
            }
            if buffer.is_empty() {
                return Ok(None);
            }
            Batch::take(&mut buffer).map(Some).map_err(|problem| self.damage_error(problem))
        };
        let mut has_failed = false;
        std::iter::from_fn(move || {
            if has_failed {
                return None;
            }
            let result = read_next();
            has_failed = result.is_err();
            result.transpose()
        })
    }

    pub fn damage_error(&self, problem: impl std::fmt::Display) -> DiskError {
        DiskError::damaged(self.log_file.path(), problem)
    }

    /// Yields the position and header of each batch, from the one that holds `offset` up to the next gap. Fails if
    /// `offset` is in a gap.
    pub fn scan_from(
        &self,
        offset: Offset,
        mode: ReadMode,
    ) -> DiskResult<impl Iterator<Item = DiskResult<(u64, BatchHeader)>>> {
        if let Some(gap) = self.gap_at_or_after(offset).filter(|gap| gap.offsets.contains(&offset)) {
            return Err(self.gap_error(gap));
        }
        let earlier_gap = self.gaps.iter().rfind(|gap| gap.offsets.end <= offset);
        let positions = earlier_gap.map_or(0, |gap| gap.positions.end)..self.readable_end(offset).0;
        let relative_offset = self.relative_offset(offset);
        let scan = self.scan_from_index(positions, mode, |entry| entry.relative_offset <= relative_offset)?;
        Ok(scan.skip_while(move |found| found.as_ref().is_ok_and(|(_, header)| header.last_offset() < offset)))
    }

    /// Scans `positions`, starting at the last index entry that passes `predicate`, or at their start if none does.
    ///
    /// The index has no checksum, so an entry is used only if the batch that it points to has the offset that it
    /// claims.
    pub fn scan_from_index(
        &self,
        positions: Range<u64>,
        mode: ReadMode,
        predicate: impl Fn(&OffsetEntry) -> bool,
    ) -> DiskResult<HeaderScan<'_>> {
        let mut limit = u32::MAX;
        while let Some(entry) =
            self.offset_index.find_last(mode, |entry| entry.relative_offset < limit && predicate(entry))?
            && u64::from(entry.position) > positions.start
        {
            let mut scan = HeaderScan::new(&self.log_file, entry.position.into(), positions.end, mode);
            let last_offset = scan.peek()?.map(|header| self.relative_offset(header.last_offset()));
            if last_offset == Some(entry.relative_offset) {
                return Ok(scan);
            }
            limit = entry.relative_offset;
        }
        Ok(HeaderScan::new(&self.log_file, positions.start, positions.end, mode))
    }

    /// Whether a time index entry matches the batch that it names. The time index has no checksum.
    pub fn verify_time_entry(&self, entry: TimeEntry) -> DiskResult<bool> {
        let offset = self.base_offset + entry.relative_offset.into();
        match self.scan_from(offset, ReadMode::Blocking).and_then(|mut scan| scan.next().transpose()) {
            Ok(Some((_, header))) => Ok(header.last_offset() == offset && header.max_timestamp == entry.timestamp),
            Ok(None) => Ok(false),
            Err(error) if error.is_damage() => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Reads the batch at `position`, and verifies its checksum.
    pub fn read_batch(&self, position: u64, header: &BatchHeader) -> DiskResult<Batch> {
        let mut bytes = self.log_file.read(position, header.size, ReadMode::Blocking)?.into();
        Batch::take(&mut bytes).map_err(|problem| damaged_at(&self.log_file, position, problem))
    }

    /// `offset` relative to the base offset, clamped to the range that the indexes can store.
    pub fn relative_offset(&self, offset: Offset) -> u32 {
        (offset - self.base_offset).clamp(0, u32::MAX.into()) as u32
    }
}
