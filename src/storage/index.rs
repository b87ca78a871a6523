//! A segment's sparse offset and time indexes: files of sorted fixed-size entries, read by binary search.

use std::io::IoSlice;
use std::sync::Arc;

use bytes::{Buf, BufMut};
use floodmark_host::DiskResult;

use crate::files::{LazyFile, ReadMode};

/// New entries are written out this many at a time. A search that has narrowed to this many reads them all at once.
const BLOCK_ENTRIES: usize = 256;

/// An entry of an index file, in Kafka's encoding.
pub(crate) trait IndexEntry: Copy {
    const BYTES: usize;
    fn decode(bytes: &[u8]) -> Self;
    fn encode(&self, out: &mut Vec<u8>);
    /// Whether this entry sorts strictly after `previous`, as it must in a valid index.
    fn may_follow(&self, previous: &Self) -> bool;
}

/// The batch that starts at `position` ends with the record at `relative_offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OffsetEntry {
    pub relative_offset: u32,
    pub position: u32,
}

/// The batch that ends with the record at `relative_offset` is the first of the segment to reach `timestamp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TimeEntry {
    pub timestamp: i64,
    pub relative_offset: u32,
}

/// An index file, and the newest entries that are not written to it yet. A clone can be searched while the original
/// grows.
#[derive(Clone)]
pub(crate) struct Index<E> {
    pub file: Arc<LazyFile>,
    /// How many entries are in the file.
    stored_count: usize,
    /// The entries that follow those in the file.
    pending: Arc<Vec<E>>,
    last: Option<E>,
}

impl<E: IndexEntry> Index<E> {
    pub fn empty(file: Arc<LazyFile>) -> Self {
        Self { file, stored_count: 0, pending: Arc::default(), last: None }
    }

    /// Opens a flushed index without checking its entries. Returns `None` if the file is missing, or its size is not a
    /// whole number of entries.
    pub fn open(file: Arc<LazyFile>) -> DiskResult<Option<Self>> {
        let size = match file.size() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            size => size? as usize,
        };
        let mut index = Self { stored_count: size / E::BYTES, ..Self::empty(file) };
        if let Some(last) = index.stored_count.checked_sub(1) {
            index.last = index.read(last, 1, ReadMode::Blocking)?.pop();
        }
        Ok((size % E::BYTES == 0).then_some(index))
    }

    pub fn size_bytes(&self) -> u64 {
        ((self.stored_count + self.pending.len()) * E::BYTES) as u64
    }

    pub fn last(&self) -> Option<E> {
        self.last
    }

    pub fn push(&mut self, entry: E) {
        Arc::make_mut(&mut self.pending).push(entry);
        self.last = Some(entry);
        if self.pending.len().is_multiple_of(BLOCK_ENTRIES) {
            // On failure the entries stay pending, and the next flush reports the fault.
            let _ = self.write_pending();
        }
    }

    /// Writes the pending entries to the page cache.
    pub fn write_pending(&mut self) -> DiskResult<()> {
        if !self.pending.is_empty() {
            let mut encoded = Vec::with_capacity(self.pending.len() * E::BYTES);
            for entry in self.pending.iter() {
                entry.encode(&mut encoded);
            }
            self.file.write(&mut [IoSlice::new(&encoded)], (self.stored_count * E::BYTES) as u64)?;
            self.stored_count += std::mem::take(&mut self.pending).len();
        }
        Ok(())
    }

    /// The last entry that passes `predicate`, which must be true for a prefix of the entries and false for the rest.
    pub fn find_last(&self, mode: ReadMode, predicate: impl Fn(&E) -> bool) -> DiskResult<Option<E>> {
        let last_of = |entries: &[E]| entries[..entries.partition_point(&predicate)].last().copied();
        if let Some(found) = self.last.filter(&predicate).or_else(|| last_of(&self.pending)) {
            return Ok(Some(found));
        }
        let mut low = 0;
        let mut high = self.stored_count;
        while high - low > BLOCK_ENTRIES {
            let middle = low + (high - low) / 2;
            if self.read(middle, 1, mode)?.iter().all(&predicate) { low = middle } else { high = middle }
        }
        Ok(last_of(&self.read(low, high - low, mode)?))
    }

    /// Keeps the leading entries that are in order and pass `predicate`, and truncates the rest.
    ///
    /// A crash can leave garbage after the valid entries, so this reads from the start instead of searching. It writes
    /// nothing, and so works on a full disk.
    pub fn retain_prefix(&mut self, predicate: impl Fn(&E) -> bool) -> DiskResult<()> {
        let mut retained_count = 0;
        let mut last = None;
        let mut try_retain = |entry: &E| {
            let is_retained = predicate(entry) && last.is_none_or(|previous| entry.may_follow(&previous));
            if is_retained {
                last = Some(*entry);
            }
            is_retained
        };
        while retained_count < self.stored_count {
            let block = self.read(
                retained_count,
                (self.stored_count - retained_count).min(32 * BLOCK_ENTRIES),
                ReadMode::Blocking,
            )?;
            let valid_count = block.iter().take_while(|entry| try_retain(entry)).count();
            retained_count += valid_count;
            if valid_count < block.len() {
                self.stored_count = retained_count;
                self.pending = Arc::default();
            }
        }
        self.pending = Arc::new(self.pending.iter().copied().take_while(try_retain).collect());
        self.last = last;
        self.file.truncate((self.stored_count * E::BYTES) as u64)
    }

    fn read(&self, first: usize, count: usize, mode: ReadMode) -> DiskResult<Vec<E>> {
        if count == 0 {
            return Ok(Vec::new());
        }
        let bytes = self.file.read((first * E::BYTES) as u64, count * E::BYTES, mode)?;
        Ok(bytes.chunks_exact(E::BYTES).map(E::decode).collect())
    }
}

impl IndexEntry for OffsetEntry {
    const BYTES: usize = 8;

    fn decode(mut bytes: &[u8]) -> Self {
        Self { relative_offset: bytes.get_u32(), position: bytes.get_u32() }
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.put_u32(self.relative_offset);
        out.put_u32(self.position);
    }

    fn may_follow(&self, previous: &Self) -> bool {
        self.relative_offset > previous.relative_offset && self.position > previous.position
    }
}

impl IndexEntry for TimeEntry {
    const BYTES: usize = 12;

    fn decode(mut bytes: &[u8]) -> Self {
        Self { timestamp: bytes.get_i64(), relative_offset: bytes.get_u32() }
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.put_i64(self.timestamp);
        out.put_u32(self.relative_offset);
    }

    fn may_follow(&self, previous: &Self) -> bool {
        self.timestamp > previous.timestamp && self.relative_offset > previous.relative_offset
    }
}
