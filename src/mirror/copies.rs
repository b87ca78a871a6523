//! Turning what was read from the source into what is appended to the target.

use floodmark_client::Stretch;
use floodmark_wire::records::{Batch, MAX_COPIED_OFFSETS};
use floodmark_wire::{LeaderEpoch, Offset};

use crate::seam::Seam;

/// The batches that continue a copy, with fillers for all that is left out. An error is the base offset of a batch
/// that the copy's end lies in.
pub fn continuing(seam: &Seam, stretch: Stretch, is_compacted: bool) -> Result<Vec<Batch>, Offset> {
    let (mut end, mut copies) = (Offset(seam.end), Vec::new());
    let (limit, mut goal) = (end + MAX_COPIED_OFFSETS, Offset(reach(seam, &stretch, is_compacted)));
    let filler = |from: Offset, until: Offset| (from < until).then(|| Batch::filler(from..until, LeaderEpoch(-1)));
    for batch in stretch.batches {
        let header = *batch.header();
        if header.base_offset < end {
            return Err(header.base_offset);
        }
        if header.end_offset() > limit {
            goal = header.base_offset;
            break;
        }
        copies.extend(filler(end, header.base_offset).into_iter().chain([batch.anonymous()]));
        end = header.end_offset();
    }
    copies.extend(filler(end, goal.min(limit)));
    Ok(copies)
}

/// The offset up to which the source has nothing but the stretch.
pub fn reach(seam: &Seam, stretch: &Stretch, is_compacted: bool) -> i64 {
    // Kafka's compaction can remove a log's last batches. Any other log that gives nothing may be waiting for its storage.
    let ends_in_gap = is_compacted && stretch.is_unlimited && stretch.stable_end == stretch.high_watermark;
    match stretch.end {
        Some(end) => end,
        None if ends_in_gap || seam.next() == stretch.high_watermark => stretch.high_watermark,
        None => seam.end,
    }
}

#[cfg(test)]
mod tests {
    use floodmark_wire::ProducerLife;
    use floodmark_wire::records::{BatchBuilder, Sequenced};

    use super::*;

    fn batch(base_offset: i64) -> Batch {
        let producer = Sequenced { base_sequence: 0, ..Sequenced::unnumbered(ProducerLife::new(7, 0)) };
        let mut builder = BatchBuilder::default();
        let mut batch = builder.push(1, None, None).push(1, None, None).finish_in_transaction(producer);
        batch.stamp(Offset(base_offset), LeaderEpoch(9));
        batch
    }

    /// The offsets and the record count of each.
    fn after(end: i64, source_start: i64, stretch: Stretch, is_compacted: bool) -> Vec<(i64, i64, i32)> {
        let copies = continuing(&Seam { end, source_start, ..Seam::default() }, stretch, is_compacted).unwrap();
        let headers = copies.iter().map(Batch::header);
        assert!(headers.clone().all(|header| header.producer.is_none() && !header.is_transactional()));
        headers.map(|header| (header.base_offset.0, header.end_offset().0, header.record_count)).collect()
    }

    #[test]
    fn every_gap_gets_a_filler() {
        let stretch = Stretch { batches: vec![batch(5), batch(7), batch(12)], end: Some(20), ..Stretch::default() };
        assert_eq!(
            after(3, 0, stretch, false),
            [(3, 5, 0), (5, 7, 2), (7, 9, 2), (9, 12, 0), (12, 14, 2), (14, 20, 0)]
        );
    }

    #[test]
    fn a_gap_too_long_for_one_append_is_filled_in_parts() {
        let stretch = || Stretch { batches: vec![batch(3 << 30)], end: Some((3 << 30) + 2), ..Stretch::default() };
        assert_eq!(after(0, 3 << 30, stretch(), false), [(0, 2 << 30, 0)]);
        assert_eq!(after(2 << 30, 3 << 30, stretch(), false), [(2 << 30, 3 << 30, 0), (3 << 30, (3 << 30) + 2, 2)]);
    }

    #[test]
    fn an_empty_answer_is_a_gap_only_where_it_can_be_nothing_else() {
        let nothing = |is_unlimited| Stretch { stable_end: 9, high_watermark: 9, is_unlimited, ..Stretch::default() };
        assert_eq!(after(4, 9, nothing(false), false), [(4, 9, 0)]);
        assert_eq!(after(4, 0, nothing(true), true), [(4, 9, 0)]);
        assert_eq!(after(4, 0, nothing(true), false), []);
        assert_eq!(after(4, 0, nothing(false), true), []);
    }

    #[test]
    fn a_copy_cannot_end_inside_a_batch() {
        let stretch = Stretch { batches: vec![batch(5)], end: Some(7), ..Stretch::default() };
        assert_eq!(continuing(&Seam { end: 6, ..Seam::default() }, stretch, false).err(), Some(Offset(5)));
    }
}
