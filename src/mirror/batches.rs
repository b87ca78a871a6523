//! Turning the batches fetched from the source into the batches to append to the target.

use floodmark_client::FetchedBatches;
use floodmark_wire::records::{Batch, MAX_MIRRORED_OFFSETS};
use floodmark_wire::{LeaderEpoch, Offset};

use crate::position::CopyPosition;

/// Returns the batches that continue a copy from its end. Their producer ids are removed, and empty batches cover the
/// offsets that have no record to copy, such as transaction markers and aborted or compacted records.
///
/// Fails with a batch's base offset if the copy ends in the middle of that batch.
pub fn batches_to_append(
    position: &CopyPosition,
    fetched: FetchedBatches,
    is_compacted: bool,
) -> Result<Vec<Batch>, Offset> {
    let mut end = Offset(position.target_end);
    let limit = end + MAX_MIRRORED_OFFSETS;
    let mut fill_until = Offset(covered_end_offset(position, &fetched, is_compacted));
    let mut batches = Vec::new();
    let empty_batch = |from: Offset, until: Offset| (from < until).then(|| Batch::empty(from..until, LeaderEpoch(-1)));
    for batch in fetched.batches {
        let header = *batch.header();
        if header.base_offset < end {
            return Err(header.base_offset);
        }
        if header.end_offset() > limit {
            fill_until = header.base_offset;
            break;
        }
        batches.extend(empty_batch(end, header.base_offset));
        batches.push(batch.without_producer());
        end = header.end_offset();
    }
    batches.extend(empty_batch(end, fill_until.min(limit)));
    Ok(batches)
}

/// Returns the offset up to which the source is known to have no records other than the fetched ones.
pub fn covered_end_offset(position: &CopyPosition, fetched: &FetchedBatches, is_compacted: bool) -> i64 {
    // Kafka's compaction can remove a log's last batches, so an empty fetch can mean that there is nothing more. In any
    // other log, an empty fetch may only mean that the broker is waiting for its storage.
    let ends_in_gap =
        is_compacted && fetched.is_unaffected_by_limits && fetched.last_stable_offset == fetched.high_watermark;
    match fetched.next_offset {
        Some(end) => end,
        None if ends_in_gap || position.next_fetch_offset() == fetched.high_watermark => fetched.high_watermark,
        None => position.target_end,
    }
}

#[cfg(test)]
mod tests {
    use floodmark_wire::ProducerIdAndEpoch;
    use floodmark_wire::records::{BatchBuilder, BatchProducer};

    use super::*;

    fn transactional_batch(base_offset: i64) -> Batch {
        let producer =
            BatchProducer { base_sequence: 0, ..BatchProducer::without_sequence(ProducerIdAndEpoch::new(7, 0)) };
        let mut builder = BatchBuilder::default();
        let mut batch = builder.push(1, None, None).push(1, None, None).finish_in_transaction(producer);
        batch.assign_offset_and_epoch(Offset(base_offset), LeaderEpoch(9));
        batch
    }

    /// Returns the base offset, end offset and record count of each batch that would be appended.
    fn appended_ranges(
        end: i64,
        source_start: i64,
        fetched: FetchedBatches,
        is_compacted: bool,
    ) -> Vec<(i64, i64, i32)> {
        let position = CopyPosition { target_end: end, source_start, ..CopyPosition::default() };
        let batches = batches_to_append(&position, fetched, is_compacted).unwrap();
        let headers = batches.iter().map(Batch::header);
        assert!(headers.clone().all(|header| header.producer.is_none() && !header.is_transactional()));
        headers.map(|header| (header.base_offset.0, header.end_offset().0, header.record_count)).collect()
    }

    #[test]
    fn every_gap_gets_an_empty_batch() {
        let fetched = FetchedBatches {
            batches: vec![transactional_batch(5), transactional_batch(7), transactional_batch(12)],
            next_offset: Some(20),
            ..FetchedBatches::default()
        };
        assert_eq!(
            appended_ranges(3, 0, fetched, false),
            [(3, 5, 0), (5, 7, 2), (7, 9, 2), (9, 12, 0), (12, 14, 2), (14, 20, 0)]
        );
    }

    #[test]
    fn a_gap_too_long_for_one_append_is_filled_in_parts() {
        let fetched = || FetchedBatches {
            batches: vec![transactional_batch(3 << 30)],
            next_offset: Some((3 << 30) + 2),
            ..FetchedBatches::default()
        };
        assert_eq!(appended_ranges(0, 3 << 30, fetched(), false), [(0, 2 << 30, 0)]);
        assert_eq!(
            appended_ranges(2 << 30, 3 << 30, fetched(), false),
            [(2 << 30, 3 << 30, 0), (3 << 30, (3 << 30) + 2, 2)]
        );
    }

    #[test]
    fn an_empty_fetch_counts_as_a_gap_only_when_nothing_else_explains_it() {
        let empty_fetch = |is_unaffected_by_limits| FetchedBatches {
            last_stable_offset: 9,
            high_watermark: 9,
            is_unaffected_by_limits,
            ..FetchedBatches::default()
        };
        assert_eq!(appended_ranges(4, 9, empty_fetch(false), false), [(4, 9, 0)]);
        assert_eq!(appended_ranges(4, 0, empty_fetch(true), true), [(4, 9, 0)]);
        assert_eq!(appended_ranges(4, 0, empty_fetch(true), false), []);
        assert_eq!(appended_ranges(4, 0, empty_fetch(false), true), []);
    }

    #[test]
    fn a_copy_cannot_end_inside_a_batch() {
        let fetched =
            FetchedBatches { batches: vec![transactional_batch(5)], next_offset: Some(7), ..FetchedBatches::default() };
        assert_eq!(
            batches_to_append(&CopyPosition { target_end: 6, ..CopyPosition::default() }, fetched, false).err(),
            Some(Offset(5))
        );
    }
}
