//! The format of a `.txnindex` file: entries in Kafka's format, followed by a checksum. Kafka's tools take the checksum
//! for an incomplete entry, and skip it.

use std::path::Path;

use bytes::BufMut;
use floodmark_host::{Disk, DiskError, DiskResult, IoContext, OpenMode};
use floodmark_wire::records::checksum;
use floodmark_wire::{Cursor, Malformed, Offset, ProducerId};

use super::AbortedTxn;
use crate::segment::offset_file;

pub(crate) const EXTENSION: &str = "txnindex";
/// A file holds the aborts whose markers lie in this many offsets.
pub(super) const OFFSETS_PER_FILE: i64 = 1 << 20;
pub(super) const BLOCK_ENTRIES: usize = 1024;
const ENTRY_VERSION: i16 = 0;
const ENTRY_BYTES: usize = 34;

/// An in-memory summary of up to [`BLOCK_ENTRIES`] consecutive entries that are only on disk.
#[derive(Clone, Copy, Debug)]
pub(super) struct AbortBlock {
    position: u64,
    len: usize,
    checksum: u32,
    pub first_marker_offset: Offset,
    /// The lowest first offset among the block's transactions.
    pub min_first_offset: Offset,
    pub last_abort: AbortedTxn,
}

/// The offset in the name of the file that holds the abort whose marker is at `marker_offset`.
pub(crate) fn file_base_offset_for(marker_offset: Offset) -> Offset {
    Offset(marker_offset.0 / OFFSETS_PER_FILE * OFFSETS_PER_FILE)
}

impl AbortBlock {
    /// Summarizes `entries`, which are block `number` of their file. Returns `None` if there are no entries.
    pub fn summarize((number, entries): (usize, &[AbortedTxn])) -> Option<Self> {
        let encoded = encode_entries(entries.iter());
        Some(Self {
            position: (number * BLOCK_ENTRIES * ENTRY_BYTES) as u64,
            len: encoded.len(),
            checksum: checksum(&encoded),
            first_marker_offset: entries.first()?.marker_offset,
            min_first_offset: entries.iter().map(|abort| abort.first_offset).min()?,
            last_abort: *entries.last()?,
        })
    }

    pub fn file_base_offset(&self) -> Offset {
        file_base_offset_for(self.first_marker_offset)
    }

    /// Reads the block's entries from disk, and verifies them.
    pub fn read(&self, disk: &dyn Disk, directory: &Path) -> DiskResult<Vec<AbortedTxn>> {
        let path = offset_file(directory, self.file_base_offset(), EXTENSION);
        let file = disk.open(&path, OpenMode::Existing).during("open", &path)?;
        let mut encoded = vec![0; self.len];
        file.read_exact_at(&mut encoded, self.position).during("read", &path)?;
        if checksum(&encoded) != self.checksum {
            return Err(DiskError::damaged(&path, "it has changed since it was written"));
        }
        decode_entries(self.file_base_offset(), &encoded).map_err(|problem| DiskError::damaged(&path, problem))
    }
}

/// Encodes a whole file.
pub(super) fn encode<'a>(entries: impl Iterator<Item = &'a AbortedTxn>) -> Vec<u8> {
    let mut content = encode_entries(entries);
    content.put_u32(checksum(&content));
    content
}

/// Decodes the whole file that is named for `base_offset`.
pub(super) fn decode(base_offset: Offset, content: &[u8]) -> Result<Vec<AbortedTxn>, Malformed> {
    match content.split_last_chunk() {
        Some((entries, sum)) if checksum(entries).to_be_bytes() == *sum => decode_entries(base_offset, entries),
        _ => Err(Malformed::new("its checksum is wrong")),
    }
}

fn encode_entries<'a>(entries: impl Iterator<Item = &'a AbortedTxn>) -> Vec<u8> {
    let mut encoded = Vec::new();
    for abort in entries {
        encoded.put_i16(ENTRY_VERSION);
        for field in [abort.producer_id.0, abort.first_offset.0, abort.marker_offset.0, abort.last_stable_offset.0] {
            encoded.put_i64(field);
        }
    }
    encoded
}

fn decode_entries(base_offset: Offset, encoded: &[u8]) -> Result<Vec<AbortedTxn>, Malformed> {
    let mut cursor = Cursor(encoded);
    let mut entries = Vec::new();
    while cursor.remaining() > 0 {
        let version = cursor.i16()?;
        let producer_id = ProducerId(cursor.i64()?);
        let [first_offset, marker_offset, last_stable_offset] =
            [cursor.i64()?, cursor.i64()?, cursor.i64()?].map(Offset);
        if version != ENTRY_VERSION || file_base_offset_for(marker_offset) != base_offset {
            return Err(Malformed::new(format!("its entry for offset {marker_offset} does not belong in it")));
        }
        entries.push(AbortedTxn { producer_id, first_offset, marker_offset, last_stable_offset });
    }
    Ok(entries)
}
