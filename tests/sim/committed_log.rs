//! A reference copy of everything that has been committed to one partition, byte for byte. The invariant checker
//! compares each replica's segment files with it. A replica may lack a record only if compaction was allowed to remove
//! that record.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use floodmark_storage::{WalContents, WalWrite};
use floodmark_wire::records::{Batch, BatchHeader, Record, TransactionResult};
use floodmark_wire::{Offset, PartitionId, ProducerId};

use crate::cluster::{DATA_DIRECTORY, SECOND_DIRECTORY};
use crate::disk::{SimDisk, SimFile};

/// The committed batches of one partition from offset 0 on. Retention and compaction remove nothing from it.
pub struct CommittedLog {
    /// The batches, one after the other.
    bytes: Vec<u8>,
    /// The position in `bytes` of each batch, by base offset. The last entry is the end of the log.
    positions: BTreeMap<Offset, usize>,
    /// The records that compaction must keep: all but tombstones, markers, aborted records, and records that are
    /// followed by a committed record with the same key.
    required_offsets: BTreeSet<Offset>,
    /// The offset of each key's latest record, not counting open or aborted transactions.
    last_offset_by_key: BTreeMap<Vec<u8>, Offset>,
    /// A cache of the batches that have passed `is_valid_compaction`. They stay valid until this log is truncated.
    verified_compacted_batches: RefCell<BTreeSet<Vec<u8>>>,
    /// The offsets and keys of the records in each producer's open transaction.
    open_transactions: BTreeMap<ProducerId, Vec<OffsetAndKey>>,
}

type OffsetAndKey = (Offset, Option<Vec<u8>>);

/// One replica's files, as far as they hold its records.
pub struct ReplicaSegments {
    id: PartitionId,
    /// The segment files with their base offsets, in order.
    segments: Vec<(Offset, Arc<SimFile>)>,
    /// The data directory that holds them, and its disk.
    directory: (Arc<SimDisk>, &'static str),
}

impl ReplicaSegments {
    /// Finds a partition's segments in either log directory of `disk`. A folder that belongs to an earlier topic with
    /// the same name is ignored.
    pub fn find(disk: &Arc<SimDisk>, topic: &str, id: PartitionId) -> Self {
        let has_topic_id = |content: &[u8]| content.ends_with(id.topic.to_string().as_bytes());
        let name = format!("{topic}-{}", id.index);
        let (directory, files) = [DATA_DIRECTORY, SECOND_DIRECTORY]
            .into_iter()
            .map(|directory| (directory, disk.files_in(&Path::new(directory).join(&name))))
            .find(|(_, files)| files.get("partition.metadata").is_some_and(|file| file.inspect(false, has_topic_id)))
            .unwrap_or_default();
        let parse_segment = |(name, file): (String, _)| Some((Offset(name.strip_suffix(".log")?.parse().ok()?), file));
        let parse_swap = |(name, file): (&String, &Arc<SimFile>)| {
            let (base, end) = name.strip_suffix(".swap")?.split_once('.')?;
            Some((Offset(base.parse().ok()?)..Offset(end.parse().ok()?), file.clone()))
        };
        let swap = files.iter().find_map(parse_swap);
        let mut segments = BTreeMap::from_iter(files.into_iter().filter_map(parse_segment));
        // A `.swap` file is the finished output of a compaction, and replaces the segments in its range of offsets.
        if let Some((offsets, file)) = swap {
            segments.retain(|base, _| !offsets.contains(base));
            segments.insert(offsets.start, file);
        }
        Self { id, segments: segments.into_iter().collect(), directory: (disk.clone(), directory) }
    }

    /// This log's writes in the flushed part of its directory's write-ahead log.
    fn flushed_wal_writes(&self) -> Vec<WalWrite> {
        let (disk, directory) = &self.directory;
        let mut contents = WalContents::default();
        for (_, file) in disk.files_in(Path::new(directory)).iter().filter(|(name, _)| name.ends_with(".wal")) {
            file.inspect(true, |bytes| contents.add_file(bytes));
        }
        contents.logs.remove(&self.id).map(|(_, writes)| writes).unwrap_or_default()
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

    /// Returns the offset up to which `log` matches the committed batches, comparing from its first segment on. With
    /// `flushed_only`, data counts only if it is flushed, in its segment or in the write-ahead log.
    pub fn matching_end_offset(&self, log: &ReplicaSegments, flushed_only: bool) -> Offset {
        let in_segments = self.matching_end_with(log, flushed_only, &[]);
        if !flushed_only || in_segments == self.end_offset() {
            return in_segments;
        }
        self.matching_end_with(log, flushed_only, &log.flushed_wal_writes())
    }

    /// Like [`Self::matching_end_offset`], as if `wal_writes` had been replayed.
    fn matching_end_with(&self, log: &ReplicaSegments, flushed_only: bool, wal_writes: &[WalWrite]) -> Offset {
        let first_base = log.segments.first().map(|(base, _)| base);
        let mut matched_position = first_base.and_then(|base| self.positions.get(base).copied()).unwrap_or(0);
        for (base, file) in &log.segments {
            // A segment may have leftovers of a torn write after its last batch, which recovery ignores.
            if self.positions.get(base).is_none_or(|&start| start > matched_position) {
                break;
            }
            matched_position = file.inspect(flushed_only, |bytes| {
                let mut bytes = Cow::from(bytes);
                for write in wal_writes.iter().filter(|write| write.at.segment == *base) {
                    let start = write.at.position as usize;
                    if start <= bytes.len() {
                        let end = bytes.len().min(start + write.bytes.len());
                        bytes.to_mut().splice(start..end, write.bytes.iter().copied());
                    }
                }
                self.matching_end_position(*base, &bytes)
            });
        }
        *self.positions.iter().rev().find(|&(_, &position)| position <= matched_position).unwrap().0
    }

    /// Returns the position in `self.bytes` up to which a segment with the base offset `offset` matches.
    fn matching_end_position(&self, mut offset: Offset, mut segment: &[u8]) -> usize {
        let start = self.positions[&offset];
        let expected = &self.bytes[self.positions[&offset]..];
        let matching_len = common_prefix_len(segment, expected);
        if matching_len == segment.len().min(expected.len()) {
            return start + matching_len;
        }
        // The bytes differ, which may be the work of compaction, so compare batch by batch.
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

    /// A cached version of [`Self::is_valid_compaction`].
    fn is_compacted_from(&self, batch: &[u8], original: &[u8]) -> bool {
        if self.verified_compacted_batches.borrow().contains(batch) {
            return true;
        }
        let is_valid = self.is_valid_compaction(batch, original);
        if is_valid {
            self.verified_compacted_batches.borrow_mut().insert(batch.to_vec());
        }
        is_valid
    }

    /// Whether compaction may have turned `original` into `batch`: the leader epoch is the same, no record is new or
    /// changed, and every required record is still there.
    fn is_valid_compaction(&self, batch: &[u8], original: &[u8]) -> bool {
        let Ok(batch) = Batch::take(&mut Bytes::copy_from_slice(batch)) else { return false };
        let header = *batch.header();
        let epoch = BatchHeader::parse(original).unwrap().leader_epoch;
        let kept_records = if header.is_empty() { Vec::new() } else { records_of(&batch) };
        let original_records = if kept_records.is_empty() {
            Vec::new()
        } else {
            records_of(&Batch::take(&mut Bytes::copy_from_slice(original)).unwrap())
        };
        let mut required = self.required_offsets.range(header.base_offset..header.end_offset());
        header.leader_epoch == epoch
            && kept_records.iter().all(|record| original_records.contains(record))
            && required.all(|offset| kept_records.iter().any(|(kept_offset, ..)| kept_offset == offset))
    }

    /// Appends the batches of `log` up to the offset `end`. `log` must match what has been committed so far.
    pub fn extend(&mut self, log: &ReplicaSegments, end: Offset) {
        while self.end_offset() < end {
            let (_, file) = log.segments.iter().rfind(|(base, _)| *base <= self.end_offset()).unwrap();
            file.inspect(false, |bytes| {
                // The start of the segment may have been copied from a compacted log, so the position of the next batch
                // cannot be taken from `self.positions`. Scan for it.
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

    /// Updates `required_offsets` for a batch that has just been committed.
    fn track_required_records(&mut self, batch: &Batch) {
        // The records that this batch makes visible: its own, or for a commit marker those of its transaction.
        let mut visible_records = Vec::new();
        if let Some(marker) = batch.marker() {
            visible_records = self.open_transactions.remove(&marker.producer.id).unwrap_or_default();
            if marker.result == TransactionResult::Abort {
                for (offset, _) in visible_records.drain(..) {
                    self.required_offsets.remove(&offset);
                }
            }
        } else {
            let records = match batch.header().transactional_producer() {
                Some(producer) => self.open_transactions.entry(producer.id).or_default(),
                None => &mut visible_records,
            };
            for (offset, _, key, value) in records_of(batch) {
                if value.is_some() {
                    self.required_offsets.insert(offset);
                }
                records.push((offset, key));
            }
        }
        for (offset, key) in visible_records.into_iter().filter_map(|(offset, key)| Some((offset, key?))) {
            let last_offset = self.last_offset_by_key.entry(key).or_insert(offset);
            // A transaction can commit after a later record of the same key was written. The higher offset wins.
            if *last_offset != offset {
                self.required_offsets.remove(&offset.min(*last_offset));
                *last_offset = offset.max(*last_offset);
            }
        }
    }

    /// Forgets the records from `end` on, after an election that was allowed to lose them.
    pub fn truncate(&mut self, end: Offset) {
        self.positions.retain(|&offset, _| offset <= end);
        self.bytes.truncate(self.positions[&end]);
        self.required_offsets.split_off(&end);
        self.verified_compacted_batches.take();
        self.last_offset_by_key.retain(|_, offset| *offset < end);
    }
}

/// A record's offset, timestamp, key and value.
pub type StoredRecord = (Offset, i64, Option<Vec<u8>>, Option<Vec<u8>>);

/// Decodes all the records of a batch.
pub fn records_of(batch: &Batch) -> Vec<StoredRecord> {
    let to_stored =
        |record: Record<'_>| (record.offset, record.timestamp, record.key.map(Vec::from), record.value.map(Vec::from));
    batch.records(usize::MAX >> 1).unwrap().iter().map(Result::unwrap).map(to_stored).collect()
}

fn common_prefix_len(one: &[u8], other: &[u8]) -> usize {
    let len = one.len().min(other.len());
    if one[..len] == other[..len] { len } else { one.iter().zip(other).take_while(|(one, other)| one == other).count() }
}
