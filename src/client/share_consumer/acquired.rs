//! The records that one fetch has acquired in a partition.

use std::ops::RangeInclusive;

use floodmark_wire::records::Batches;
use kafka_protocol::messages::share_fetch_response::PartitionData;

use super::session::AcknowledgeType;
use crate::{ConsumerRecord, Result};

/// The offsets that a consumer holds in one partition.
pub(super) struct AcquiredOffsets {
    /// The acquired ranges, in ascending order.
    ranges: Vec<RangeInclusive<i64>>,
    /// The acquired offsets that have a record, in ascending order. Kafka also hands out transaction markers, and
    /// offsets that compaction has removed.
    record_offsets: Vec<i64>,
}

impl AcquiredOffsets {
    /// Also returns the acquired records. The response has whole batches, whose other records are not the caller's.
    pub fn from_response(data: &PartitionData) -> Result<(Self, Vec<ConsumerRecord>)> {
        let mut ranges =
            Vec::from_iter(data.acquired_records.iter().map(|range| range.first_offset..=range.last_offset));
        ranges.sort_by_key(|range| *range.start());
        let is_acquired = |record: &ConsumerRecord| {
            let candidate = ranges.partition_point(|range| *range.end() < record.offset);
            ranges.get(candidate).is_some_and(|range| range.contains(&record.offset))
        };
        let mut records = Vec::new();
        for batch in Batches(data.records.clone().unwrap_or_default()) {
            let batch = batch?;
            if !batch.header().is_control() && !batch.header().is_empty() {
                records.extend(
                    ConsumerRecord::decode_batch(&batch, data.partition_index)?.into_iter().filter(is_acquired),
                );
            }
        }
        let record_offsets = records.iter().map(|record| record.offset).collect();
        Ok((Self { ranges, record_offsets }, records))
    }

    pub fn record_count(&self) -> usize {
        self.record_offsets.len()
    }

    /// Restarts the lock of every offset.
    pub fn to_renewals(&self) -> Vec<(RangeInclusive<i64>, AcknowledgeType)> {
        self.ranges.iter().map(|range| (range.clone(), AcknowledgeType::Renew)).collect()
    }

    /// Accepts every record, and reports every other offset as a gap.
    pub fn to_acceptances(&self) -> Vec<(RangeInclusive<i64>, AcknowledgeType)> {
        let mut acknowledgements = Vec::new();
        let mut remaining = &self.record_offsets[..];
        for range in &self.ranges {
            let (in_range, later) = remaining.split_at(remaining.partition_point(|offset| offset <= range.end()));
            remaining = later;
            let mut next = *range.start();
            for run in in_range.chunk_by(|one, other| one + 1 == *other) {
                let accepted = run[0]..=run[run.len() - 1];
                if next < *accepted.start() {
                    acknowledgements.push((next..=accepted.start() - 1, AcknowledgeType::Gap));
                }
                next = accepted.end() + 1;
                acknowledgements.push((accepted, AcknowledgeType::Accept));
            }
            if next <= *range.end() {
                acknowledgements.push((next..=*range.end(), AcknowledgeType::Gap));
            }
        }
        acknowledgements
    }
}

#[cfg(test)]
mod tests {
    use super::AcknowledgeType::{Accept, Gap};
    use super::*;

    #[test]
    fn an_acquired_offset_without_a_record_is_a_gap_and_one_that_is_not_acquired_is_left_alone() {
        let acquired = AcquiredOffsets { ranges: vec![0..=6, 9..=9, 11..=12], record_offsets: vec![1, 2, 4, 11, 12] };
        let expected = [
            (0..=0, Gap),
            (1..=2, Accept),
            (3..=3, Gap),
            (4..=4, Accept),
            (5..=6, Gap),
            (9..=9, Gap),
            (11..=12, Accept),
        ];
        assert_eq!(acquired.to_acceptances(), expected);
    }
}
