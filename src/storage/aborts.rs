//! A log's aborted transactions: all in memory, and in `.txnindex` files.
//!
//! Each file is for a fixed span of offsets and not for a segment, so compaction and retention need not know of it.
//! The entries are Kafka's. A checksum follows them, which Kafka's tools take for part of an entry and skip.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use bytes::BufMut;
use floodmark_wire::records::checksum;
use floodmark_wire::{Cursor, Malformed, Offset, ProducerId};

pub(crate) const EXTENSION: &str = "txnindex";
const FILE_SPAN: i64 = 1 << 20;
const ENTRY_VERSION: i16 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abort {
    pub producer: ProducerId,
    pub first: Offset,
    pub marker: Offset,
    /// No transaction that ended later began before this.
    pub(crate) stable_end: Offset,
}

#[derive(Debug, Default)]
pub(crate) struct Aborts {
    /// In the order of their markers.
    entries: VecDeque<Abort>,
    /// The names of the files that there are or should be, and of those that are out of date.
    files: BTreeSet<Offset>,
    stale_files: BTreeSet<Offset>,
}

/// A file's name, with its content or with none if it is to go.
pub(crate) type FileChange = (Offset, Option<Vec<u8>>);

fn file_for(marker: Offset) -> Offset {
    Offset(marker.0 / FILE_SPAN * FILE_SPAN)
}

impl Aborts {
    pub fn push(&mut self, abort: Abort) {
        self.entries.push_back(abort);
        self.stale_files.insert(file_for(abort.marker));
    }

    /// Those that have a record or their marker among `offsets`, or on both sides of them.
    pub fn overlapping(&self, offsets: Range<Offset>) -> impl Iterator<Item = Abort> {
        let mut is_last = false;
        let later = self.entries.range(self.count_before(offsets.start)..).copied();
        later
            .take_while(move |abort| !std::mem::replace(&mut is_last, abort.stable_end >= offsets.end))
            .filter(move |abort| abort.first < offsets.end)
    }

    /// Forgets those whose markers lie among `offsets`.
    pub fn forget(&mut self, offsets: Range<Offset>) {
        let forgotten = self.entries.drain(self.count_before(offsets.start)..self.count_before(offsets.end));
        self.stale_files.extend(forgotten.map(|abort| file_for(abort.marker)));
    }

    fn count_before(&self, offset: Offset) -> usize {
        self.entries.partition_point(|abort| abort.marker < offset)
    }

    pub fn is_saved(&self) -> bool {
        self.stale_files.is_empty()
    }

    /// Only a file wholly before `floor` is removed: a crash can undo that, and what it holds must then be of no account.
    pub fn take_changes(&mut self, floor: Offset) -> Vec<FileChange> {
        let stale = std::mem::take(&mut self.stale_files);
        self.files.extend(&stale);
        let mut changes = Vec::from_iter(self.files.extract_if(..file_for(floor), |_| true).map(|name| (name, None)));
        changes.extend(stale.range(file_for(floor)..).map(|&name| (name, Some(self.encode(name)))));
        changes
    }

    /// For when the changes that were taken may not have been made.
    pub fn note_unsaved(&mut self) {
        self.stale_files.extend(&self.files);
    }

    fn encode(&self, name: Offset) -> Vec<u8> {
        let mut content = Vec::new();
        for abort in self.entries.range(self.count_before(name)..self.count_before(name + FILE_SPAN)) {
            content.put_i16(ENTRY_VERSION);
            content.put_i64(abort.producer.0);
            [abort.first, abort.marker, abort.stable_end].iter().for_each(|offset| content.put_i64(offset.0));
        }
        content.put_u32(checksum(&content));
        content
    }

    /// Files must be loaded in the order of their names. One that is damaged is written anew by the next sync.
    pub fn load(&mut self, name: Offset, content: &[u8]) -> Result<(), Malformed> {
        self.files.insert(name);
        let entries = decode(name, content).inspect_err(|_| self.stale_files.extend([name]))?;
        self.entries.extend(entries);
        Ok(())
    }
}

fn decode(name: Offset, content: &[u8]) -> Result<Vec<Abort>, Malformed> {
    let checked = content.split_last_chunk().filter(|(entries, sum)| checksum(entries).to_be_bytes() == **sum);
    let (mut cursor, mut entries) = (Cursor(checked.ok_or(Malformed::new("its checksum is wrong"))?.0), Vec::new());
    while cursor.remaining() > 0 {
        let (version, producer) = (cursor.i16()?, ProducerId(cursor.i64()?));
        let [first, marker, stable_end] = [cursor.i64()?, cursor.i64()?, cursor.i64()?].map(Offset);
        if version != ENTRY_VERSION || file_for(marker) != name {
            return Err(Malformed::new(format!("its entry for offset {marker} does not belong in it")));
        }
        entries.push(Abort { producer, first, marker, stable_end });
    }
    Ok(entries)
}
