//! All that has been committed to one partition, byte for byte, to hold each replica's files against. A replica may
//! lack a record only if compaction was free to remove it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use floodmark_wire::records::{Batch, BatchHeader, Record, TransactionResult};
use floodmark_wire::{Offset, PartitionId, ProducerId};

use crate::cluster::{DATA_DIRECTORY, SECOND_DIRECTORY};
use crate::disk::{SimDisk, SimFile};

pub struct CommittedLog {
    bytes: Vec<u8>,
    /// Where each batch begins, and where the last one ends.
    positions: BTreeMap<Offset, usize>,
    /// The records that are no tombstones or markers, not aborted, and not followed by a committed one of their key.
    required_offsets: BTreeSet<Offset>,
    last_offset_by_key: BTreeMap<Vec<u8>, Offset>,
    /// The batches that have been found to be rightly compacted, which they then stay.
    verified_compacted_batches: RefCell<BTreeSet<Vec<u8>>>,
    /// The offsets and keys of each open transaction.
    open_transactions: BTreeMap<ProducerId, Vec<OffsetAndKey>>,
}

type OffsetAndKey = (Offset, Option<Vec<u8>>);

/// One replica's segments, by base offset.
pub struct ReplicaSegments(Vec<(Offset, Arc<SimFile>)>);

impl ReplicaSegments {
    /// A directory of an earlier topic with the same name does not count.
    pub fn find(disk: &SimDisk, topic: &str, id: PartitionId) -> Self {
        let names_topic = |content: &[u8]| content.ends_with(id.topic.to_string().as_bytes());
        let name = format!("{topic}-{}", id.index);
        let files = [DATA_DIRECTORY, SECOND_DIRECTORY]
            .into_iter()
            .map(|directory| disk.files_in(&Path::new(directory).join(&name)))
            .find(|files| files.get("partition.metadata").is_some_and(|file| file.inspect(false, names_topic)))
            .unwrap_or_default();
        let segment = |(name, file): (String, _)| Some((Offset(name.strip_suffix(".log")?.parse().ok()?), file));
        let swap = |(name, file): (&String, &Arc<SimFile>)| {
            let (base, end) = name.strip_suffix(".swap")?.split_once('.')?;
            Some((Offset(base.parse().ok()?)..Offset(end.parse().ok()?), file.clone()))
        };
        let swap = files.iter().find_map(swap);
        let mut segments = BTreeMap::from_iter(files.into_iter().filter_map(segment));
        if let Some((offsets, file)) = swap {
            segments.retain(|base, _| !offsets.contains(base));
            segments.insert(offsets.start, file);
        }
        Self(segments.into_iter().collect())
    }
}

impl CommittedLog {
    pub fn new() -> Self {
        Self {
            bytes: Vec::new(),
            positions: [(Offset(0), 0)].into(),
            required_offsets: BTreeSet::new(),
            last_offset_by_key: BTreeMap::new(),
            verified_compacted_batches: RefCell::default(),
            open_transactions: BTreeMap::new(),
        }
    }

    pub fn end_offset(&self) -> Offset {
        *self.positions.keys().next_back().unwrap()
    }

    /// How far `log` is the same as the ledger, from wherever it starts.
    pub fn matching_end_offset(&self, log: &ReplicaSegments, is_durable: bool) -> Offset {
        let mut agreed = log.0.first().and_then(|(base, _)| self.positions.get(base).copied()).unwrap_or(0);
        for (base, file) in &log.0 {
            if self.positions.get(base) != Some(&agreed) {
                break;
            }
            agreed = file.inspect(is_durable, |bytes| self.matching_end_position(*base, bytes));
        }
        *self.positions.iter().rev().find(|&(_, &position)| position <= agreed).unwrap().0
    }

    /// The position up to which a segment agrees.
    fn matching_end_position(&self, mut offset: Offset, mut segment: &[u8]) -> usize {
        let (start, expected) = (self.positions[&offset], &self.bytes[self.positions[&offset]..]);
        let same = common_prefix_len(segment, expected);
        if same == segment.len().min(expected.len()) {
            return start + same;
        }
        while let Ok(header) = BatchHeader::parse(segment)
            && let Some(batch) = segment.split_off(..header.size)
            && let Some(&end) = self.positions.get(&header.end_offset()).filter(|_| header.base_offset == offset)
            && let original = &self.bytes[self.positions[&offset]..end]
            && (batch == original || self.is_compacted_from(batch, original))
        {
            offset = header.end_offset();
        }
        self.positions[&offset]
    }

    fn is_compacted_from(&self, batch: &[u8], original: &[u8]) -> bool {
        self.verified_compacted_batches.borrow().contains(batch)
            || self.is_valid_compaction(batch, original)
                && self.verified_compacted_batches.borrow_mut().insert(batch.to_vec())
    }

    fn is_valid_compaction(&self, batch: &[u8], original: &[u8]) -> bool {
        let Ok(batch) = Batch::take(&mut Bytes::copy_from_slice(batch)) else { return false };
        let (header, epoch) = (*batch.header(), BatchHeader::parse(original).unwrap().leader_epoch);
        let kept = if header.is_empty() { Vec::new() } else { records_of(&batch) };
        let originals = if kept.is_empty() {
            Vec::new()
        } else {
            records_of(&Batch::take(&mut Bytes::copy_from_slice(original)).unwrap())
        };
        let mut live = self.required_offsets.range(header.base_offset..header.end_offset());
        header.leader_epoch == epoch
            && kept.iter().all(|record| originals.contains(record))
            && live.all(|offset| kept.iter().any(|(kept, ..)| kept == offset))
    }

    /// Takes the batches of `log`, which agrees with the ledger so far, up to `end`.
    pub fn extend(&mut self, log: &ReplicaSegments, end: Offset) {
        while self.end_offset() < end {
            let (_, file) = log.0.iter().rfind(|(base, _)| *base <= self.end_offset()).unwrap();
            file.inspect(false, |bytes| {
                // The start of the segment may have been copied from a compacted one, so no position is known.
                let mut rest = bytes;
                while let Some(earlier) =
                    BatchHeader::parse(rest).ok().filter(|header| header.base_offset < self.end_offset())
                {
                    rest = &rest[earlier.size..];
                }
                let header = BatchHeader::parse(rest).unwrap();
                self.bytes.extend_from_slice(&rest[..header.size]);
                self.positions.insert(header.end_offset(), self.bytes.len());
                self.track_required_records(&Batch::take(&mut Bytes::copy_from_slice(&rest[..header.size])).unwrap());
            });
        }
    }

    fn track_required_records(&mut self, batch: &Batch) {
        let mut written = Vec::new();
        if let Some(marker) = batch.marker() {
            written = self.open_transactions.remove(&marker.producer.id).unwrap_or_default();
            if marker.result == TransactionResult::Abort {
                for (offset, _) in written.drain(..) {
                    self.required_offsets.remove(&offset);
                }
            }
        } else {
            let undecided = batch
                .header()
                .transactional_producer()
                .map(|producer| self.open_transactions.entry(producer.id).or_default());
            let list = undecided.unwrap_or(&mut written);
            for (offset, _, key, value) in records_of(batch) {
                self.required_offsets.extend(value.map(|_| offset));
                list.push((offset, key));
            }
        }
        for (offset, key) in written.into_iter().filter_map(|(offset, key)| Some((offset, key?))) {
            let last = self.last_offset_by_key.entry(key).or_insert(offset);
            if *last != offset {
                self.required_offsets.remove(&offset.min(*last));
                *last = offset.max(*last);
            }
        }
    }

    pub fn truncate(&mut self, end: Offset) {
        self.positions.retain(|&offset, _| offset <= end);
        self.bytes.truncate(self.positions[&end]);
        self.required_offsets.split_off(&end);
        self.verified_compacted_batches.take();
        self.last_offset_by_key.retain(|_, offset| *offset < end);
    }
}

/// Its offset, timestamp, key and value.
pub type StoredRecord = (Offset, i64, Option<Vec<u8>>, Option<Vec<u8>>);

pub fn records_of(batch: &Batch) -> Vec<StoredRecord> {
    let stored =
        |record: Record<'_>| (record.offset, record.timestamp, record.key.map(Vec::from), record.value.map(Vec::from));
    batch.records(usize::MAX >> 1).unwrap().iter().map(Result::unwrap).map(stored).collect()
}

fn common_prefix_len(one: &[u8], other: &[u8]) -> usize {
    let len = one.len().min(other.len());
    if one[..len] == other[..len] { len } else { one.iter().zip(other).take_while(|(one, other)| one == other).count() }
}
