//! Turning what was read from the source into what is appended to the target.

use floodmark_client::FetchedBatches;
use floodmark_wire::records::{Batch, MAX_MIRRORED_OFFSETS};
use floodmark_wire::{LeaderEpoch, Offset};

use crate::position::CopyPosition;

/// The batches that continue a copy, with fillers for all that is left out. An error is the base offset of a batch
/// that the copy's end lies in.
pub fn batches_to_append(
    seam: &CopyPosition,
    stretch: FetchedBatches,
    is_compacted: bool,
) -> Result<Vec<Batch>, Offset> {
    let (mut end, mut copies) = (Offset(seam.target_end), Vec::new());
    let (limit, mut goal) = (end + MAX_MIRRORED_OFFSETS, Offset(covered_end_offset(seam, &stretch, is_compacted)));
    let filler = |from: Offset, until: Offset| (from < until).then(|| Batch::empty(from..until, LeaderEpoch(-1)));
    for batch in stretch.batches {
        let header = *batch.header();
        if header.base_offset < end {
            return Err(header.base_offset);
        }
        if header.end_offset() > limit {
            goal = header.base_offset;
            break;
        }
        copies.extend(filler(end, header.base_offset).into_iter().chain([batch.without_producer()]));
        end = header.end_offset();
    }
    copies.extend(filler(end, goal.min(limit)));
    Ok(copies)
}

/// The offset up to which the source has nothing but the stretch.
pub fn covered_end_offset(seam: &CopyPosition, stretch: &FetchedBatches, is_compacted: bool) -> i64 {
    // Kafka's compaction can remove a log's last batches. Any other log that gives nothing may be waiting for its storage.
    let ends_in_gap =
        is_compacted && stretch.is_unaffected_by_limits && stretch.last_stable_offset == stretch.high_watermark;
    match stretch.next_offset {
        Some(end) => end,
        None if ends_in_gap || seam.next_fetch_offset() == stretch.high_watermark => stretch.high_watermark,
        None => seam.target_end,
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

    /// The offsets and the record count of each.
    fn appended_ranges(
        end: i64,
        source_start: i64,
        stretch: FetchedBatches,
        is_compacted: bool,
    ) -> Vec<(i64, i64, i32)> {
        let copies = batches_to_append(
            &CopyPosition { target_end: end, source_start, ..CopyPosition::default() },
            stretch,
            is_compacted,
        )
        .unwrap();
        let headers = copies.iter().map(Batch::header);
        assert!(headers.clone().all(|header| header.producer.is_none() && !header.is_transactional()));
        headers.map(|header| (header.base_offset.0, header.end_offset().0, header.record_count)).collect()
    }

    #[test]
    fn every_gap_gets_an_empty_batch() {
        let stretch = FetchedBatches {
            batches: vec![transactional_batch(5), transactional_batch(7), transactional_batch(12)],
            next_offset: Some(20),
            ..FetchedBatches::default()
        };
        assert_eq!(
            appended_ranges(3, 0, stretch, false),
            [(3, 5, 0), (5, 7, 2), (7, 9, 2), (9, 12, 0), (12, 14, 2), (14, 20, 0)]
        );
    }

    #[test]
    fn a_gap_too_long_for_one_append_is_filled_in_parts() {
        let stretch = || FetchedBatches {
            batches: vec![transactional_batch(3 << 30)],
            next_offset: Some((3 << 30) + 2),
            ..FetchedBatches::default()
        };
        assert_eq!(appended_ranges(0, 3 << 30, stretch(), false), [(0, 2 << 30, 0)]);
        assert_eq!(
            appended_ranges(2 << 30, 3 << 30, stretch(), false),
            [(2 << 30, 3 << 30, 0), (3 << 30, (3 << 30) + 2, 2)]
        );
    }

    #[test]
    fn an_empty_fetch_counts_as_a_gap_only_when_nothing_else_explains_it() {
        let nothing = |is_unlimited| FetchedBatches {
            last_stable_offset: 9,
            high_watermark: 9,
            is_unaffected_by_limits: is_unlimited,
            ..FetchedBatches::default()
        };
        assert_eq!(appended_ranges(4, 9, nothing(false), false), [(4, 9, 0)]);
        assert_eq!(appended_ranges(4, 0, nothing(true), true), [(4, 9, 0)]);
        assert_eq!(appended_ranges(4, 0, nothing(true), false), []);
        assert_eq!(appended_ranges(4, 0, nothing(false), true), []);
    }

    #[test]
    fn a_copy_cannot_end_inside_a_batch() {
        let stretch =
            FetchedBatches { batches: vec![transactional_batch(5)], next_offset: Some(7), ..FetchedBatches::default() };
        assert_eq!(
            batches_to_append(&CopyPosition { target_end: 6, ..CopyPosition::default() }, stretch, false).err(),
            Some(Offset(5))
        );
    }
}
