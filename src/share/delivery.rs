//! The records that a fetch returns from one partition.

use std::ops::Range;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use floodmark_wire::Offset;
use floodmark_wire::records::{Batch, BatchHeader};

use crate::AcquiredRecords;
use crate::batches::LogBatch;

/// A smaller batch is always sent whole.
const MIN_TRIMMED_BYTES: usize = 1 << 10;

/// What a fetch has acquired in one partition.
#[derive(Default)]
pub struct Delivery {
    /// The batches that hold the acquired records. They may hold others too, which the client skips.
    pub batches: Bytes,
    pub acquired: Vec<AcquiredRecords>,
}

/// Collects a [`Delivery`] from one read after another, each further on in the log.
#[derive(Default)]
pub struct DeliveryBuilder {
    acquired: Vec<AcquiredRecords>,
    batches: BytesMut,
    /// The newest batch, which is not in `batches` yet because the next read may acquire more of it.
    open_batch: Option<Arc<LogBatch>>,
}

impl DeliveryBuilder {
    /// The offset after the last acquired record.
    pub fn end_offset(&self) -> Option<Offset> {
        self.acquired.last().map(|last| last.offsets.end)
    }

    /// An upper bound on the size of the batches.
    pub fn size(&self) -> usize {
        self.batches.len() + self.open_batch.as_ref().map_or(0, |batch| batch.header.size)
    }

    /// Adds acquired records, with those of `batches` that hold any of them.
    pub fn add(&mut self, acquired: Vec<AcquiredRecords>, batches: &[Arc<LogBatch>], range_size: i64) {
        let mut acquired = acquired.into_iter();
        if let Some(first) = acquired.next() {
            first.append_to(&mut self.acquired, range_size);
        }
        self.acquired.extend(acquired);
        for batch in batches {
            let is_new =
                self.open_batch.as_ref().is_none_or(|open| open.header.end_offset() <= batch.header.base_offset);
            if is_new && self.acquired_in(&batch.header).next().is_some() {
                self.close_batch();
                self.open_batch = Some(batch.clone());
            }
        }
    }

    pub fn finish(mut self) -> Delivery {
        self.close_batch();
        Delivery { batches: self.batches.freeze(), acquired: self.acquired }
    }

    fn close_batch(&mut self) {
        let Some(batch) = self.open_batch.take() else { return };
        match self.trim(&batch) {
            Some(trimmed) => self.batches.extend(trimmed.parts().map(Bytes::clone)),
            None => self.batches.extend_from_slice(&batch.bytes),
        }
    }

    /// Removes other members' records from a batch, as compaction would, if that about halves it at least. Otherwise a
    /// batch that many members share would be sent to, and decoded by, every one of them.
    fn trim(&self, batch: &LogBatch) -> Option<Batch> {
        let header = &batch.header;
        let acquired_count: i64 = self.acquired_in(header).map(|range| range.end - range.start).sum();
        if header.size < MIN_TRIMMED_BYTES || 2 * acquired_count > header.record_count.into() {
            return None;
        }
        // The trimmed batch is uncompressed, and so can be the larger.
        Some(batch.index()?.subset(self.acquired_in(header))).filter(|trimmed| trimmed.header().size < header.size)
    }

    /// The parts of the acquired ranges that lie within a batch.
    fn acquired_in(&self, header: &BatchHeader) -> impl Iterator<Item = Range<Offset>> {
        let batch = header.base_offset..header.end_offset();
        let first = self.acquired.partition_point(|records| records.offsets.end <= batch.start);
        let ranges = self.acquired[first..].iter().map(|records| &records.offsets);
        let overlapping = ranges.take_while(move |range| range.start < batch.end);
        overlapping.map(move |range| range.start.max(batch.start)..range.end.min(batch.end))
    }
}

#[cfg(test)]
mod tests {
    use floodmark_wire::LeaderEpoch;
    use floodmark_wire::records::{BatchBuilder, Batches, Codec};

    use super::*;

    /// Batches of ten records of 200 bytes each, with these base offsets.
    fn read(base_offsets: &[i64]) -> Vec<Arc<LogBatch>> {
        let mut bytes = Vec::new();
        for &base_offset in base_offsets {
            let mut builder = BatchBuilder::default();
            for _ in 0..10 {
                builder.push(0, None, Some(&[0; 200]));
            }
            let mut batch = builder.finish(Codec::None, None);
            batch.assign_offset_and_epoch(Offset(base_offset), LeaderEpoch(0));
            bytes.extend(batch.to_bytes());
        }
        LogBatch::split(bytes.into(), Vec::new()).unwrap()
    }

    #[test]
    fn each_batch_is_sent_once_and_without_the_records_of_others_if_those_are_most() {
        let acquired = |first, end| AcquiredRecords { offsets: Offset(first)..Offset(end), delivery_count: 1 };
        let mut builder = DeliveryBuilder::default();
        builder.add(vec![acquired(3, 4), acquired(21, 22)], &read(&[0, 10, 20]), i64::MAX);
        builder.add(vec![acquired(29, 36)], &read(&[20, 30, 40]), i64::MAX);
        let offsets_of = |batch: Batch| {
            Vec::from_iter(batch.records(usize::MAX).unwrap().iter().map(|record| record.unwrap().offset.0))
        };
        let sent = Vec::from_iter(Batches(builder.finish().batches).map(Result::unwrap).map(offsets_of));
        assert_eq!(sent, [vec![3], vec![21, 29], (30..40).collect()]);
    }
}
