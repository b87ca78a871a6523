//! Tests of damage to flushed records, and to the files that are derived from them.

use super::transactions::{aborts, append_script};
use super::*;

/// Recovers the log from offset 0, knowing only how far its records were flushed.
fn recover_with_flushed_end(dir: &TestDir, flushed_end: i64) -> Log {
    let mut log = dir.log();
    recover_log(
        &mut log,
        ExpectedLogState { recovery_point: Offset(0), flushed_end: Offset(flushed_end), checkpoint: None },
        0,
    )
    .unwrap();
    log
}

fn is_unreadable(log: &Log, from: i64) -> bool {
    let range = ReadRange { from: Offset(from), until: log.end_offset(), max_bytes: 1 << 20, at_least_one: true };
    matches!(log.reader().read(range, Offset(0)), LogRead::FromDisk(read) if read.run(ReadMode::Blocking).is_err())
}

#[test]
fn a_flipped_bit_anywhere_in_a_flushed_batch_loses_only_that_batch() {
    let size = batch(2, 0, None).header().size;
    let epoch_field = 12..16;
    for position in (0..size).step_by(3).filter(|position| !epoch_field.contains(position)) {
        let dir = TestDir::new(|config| config.index_interval_bytes = 600);
        append(&mut dir.log(), 6, 2);
        edit_file(&dir.path(FIRST_SEGMENT), |segment| segment[2 * size + position] ^= 4);
        let mut log = recover_with_flushed_end(&dir, 12);
        assert_eq!(log.first_damage().map(|damaged| damaged.offsets), Some(Offset(4)..Offset(6)), "byte {position}");
        append(&mut log, 1, 2);
        flush(&mut log, FlushDepth::Closing);
        for _ in 0..2 {
            assert_eq!([0, 6].map(|from| read(&log, from, 14, 1 << 20)), [vec![0, 2], vec![6, 8, 10, 12]]);
            assert!(is_unreadable(&log, 4) && is_unreadable(&log, 5));
            assert!(log.reader().find_by_time(3).unwrap().run().is_err(), "the answer may have been in the gap");
            log = dir.recover(14);
        }
    }
}

#[test]
fn a_gap_that_may_have_held_a_marker_ends_the_log_so_that_no_aborted_record_is_shown() {
    let dir = TestDir::new(|_| ());
    let mut log = dir.log();
    append_script(&mut log, "1a");
    let before_the_marker = log.size_bytes() as usize;
    append_script(&mut log, "1- 1b 1+");
    // Flip the marker's control flag.
    edit_file(&dir.path(FIRST_SEGMENT), |segment| segment[before_the_marker + 22] ^= 0x20);
    let log = recover_with_flushed_end(&dir, 4);
    assert_eq!((log.end_offset(), log.last_stable_offset(Offset(1))), (Offset(1), Offset(0)));
    assert_eq!(dir.files(".kept").len(), 1);
}

#[test]
fn a_marker_whose_flag_has_flipped_is_not_replayed_as_a_record() {
    let dir = TestDir::new(|config| config.index_interval_bytes = 0);
    let mut log = dir.log();
    append_script(&mut log, "1a");
    let before_the_marker = log.size_bytes() as usize;
    append_script(&mut log, "1- 1b 1+ 2c 2+");
    flush(&mut log, FlushDepth::Everything);
    // Flip the marker's control flag.
    edit_file(&dir.path(FIRST_SEGMENT), |segment| segment[before_the_marker + 22] ^= 0x20);
    let log = dir.recover(6);
    assert!(aborts(&log, 0, 1) == [(0, 1)] || log.last_stable_offset(log.end_offset()) == Offset(0));
}

#[test]
fn no_flipped_bit_in_an_index_changes_what_is_found_or_deletes_a_segment_early() {
    let retention = RetentionLimits { max_age_ms: Some(1000), max_bytes: None };
    let dir = TestDir::new(|config| {
        config.segment_bytes = 1000;
        config.index_interval_bytes = 0;
        config.retention = Some(retention);
    });
    let mut log = dir.log();
    let time_of = |offset: i64| 1_000_000 + offset;
    for offset in 0..7 {
        log.append(batch(1, time_of(offset), None), LeaderEpoch(0), 0).unwrap();
    }
    flush(&mut log, FlushDepth::Closing);
    for file in ["00000000000000000000.index", "00000000000000000000.timeindex"].map(|name| dir.path(name)) {
        let intact = fs::read(&file).unwrap();
        for (position, bit) in (0..intact.len()).flat_map(|position| [1, 8].map(|bit| (position, bit))) {
            edit_file(&file, |content| content[position] ^= bit);
            let mut log = dir.recover(7);
            log.advance_start_offset(expired_end(&log, Offset(7), time_of(7)));
            for offset in 0..7 {
                assert_eq!(read(&log, offset, offset + 1, 1 << 20), [offset]);
                assert_eq!(
                    log.reader().find_by_time(time_of(offset)).unwrap().run().unwrap().unwrap().offset,
                    Offset(offset)
                );
            }
            fs::write(&file, &intact).unwrap();
        }
    }
}

#[test]
fn a_damaged_swap_file_does_not_replace_the_segments_that_it_was_made_from() {
    let dir = compacted_dir(0.0, 0);
    let mut log = dir.log();
    for key in [b"a", b"a", b"b", b"c"] {
        append_keyed(&mut log, 100, Codec::None, &[(key, Some(b"v"))]);
    }
    flush(&mut log, FlushDepth::Closing);
    let written = all_records(&log);
    let bounds = CompactionBounds { high_watermark: Offset(4), compacted_by_all: Offset(0) };
    let mut pass = CompactionJob::plan(&log, bounds, 0).unwrap();
    pass.allocate_offset_map(1000, 7);
    let rewritten = pass.run_step(u64::MAX).unwrap().unwrap();
    rewritten.commit(rewritten.prepare_swap(&log)).unwrap();
    edit_file(&dir.path(&dir.files(".swap")[0]), |content| content.truncate(content.len() - 1));
    assert_eq!(all_records(&dir.recover(4)), written);
}

#[test]
fn a_segment_deleted_before_the_log_start_offset_was_flushed_is_not_reported_missing() {
    let dir = TestDir::new(|config| config.max_index_bytes = 4);
    let mut log = dir.log();
    append(&mut log, 4, 1);
    flush(&mut log, FlushDepth::Everything);
    log.advance_start_offset(Offset(2));
    while let Some(deletion) = SegmentDeletion::plan(&log) {
        deletion.run().unwrap();
        SegmentDeletion::finish(&mut log);
    }
    let log = dir.recover(4);
    assert_eq!((log.start_offset(), log.first_damage()), (Offset(2), None));
}
