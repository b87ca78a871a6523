//! Tests of open and aborted transactions through truncations, crashes, damage and compaction.

use floodmark_wire::records::{TransactionMarker, TransactionResult};

use super::*;

const FIRST_TXNINDEX: &str = "00000000000000000000.txnindex";

/// Appends one batch for each word of `script`. A word is a one-digit producer id, followed by `+` for a commit marker,
/// `-` for an abort marker, or else a key to write in that producer's transaction.
pub fn append_script(log: &mut Log, script: &str) {
    for word in script.split(' ') {
        let producer = ProducerIdAndEpoch::new(word[..1].parse().unwrap(), 0);
        let batch = match &word[1..] {
            sign @ ("+" | "-") => TransactionMarker {
                producer,
                result: TransactionResult::new(sign == "+"),
                coordinator_epoch: LeaderEpoch(0),
            }
            .to_batch(0),
            key => BatchBuilder::default()
                .push(0, Some(key.as_bytes()), Some(b"v"))
                .finish_in_transaction(BatchProducer::without_sequence(producer)),
        };
        log.append(batch, LeaderEpoch(0), 0).unwrap();
    }
}

/// The first offset and the marker offset of each aborted transaction that overlaps `from..until`.
pub fn aborts(log: &Log, from: i64, until: i64) -> Vec<(i64, i64)> {
    log.reader()
        .find_aborted_transactions(Offset(from)..Offset(until))
        .run()
        .unwrap()
        .iter()
        .map(|abort| (abort.first_offset.0, abort.marker_offset.0))
        .collect()
}

/// The offset of each record that is left, with `t` for one that is still part of a transaction and `m` for a marker.
fn describe_remaining_records(log: &Log) -> String {
    let mut words = Vec::new();
    let mut next = log.first_offset();
    while next < log.end_offset() {
        for batch in Batches(read_payload(log, next.0, log.end_offset().0, 1 << 20, 0).to_bytes().unwrap()) {
            let header = *batch.unwrap().header();
            let kind = if header.is_control() {
                "m"
            } else if header.is_transactional() {
                "t"
            } else {
                ""
            };
            if !header.is_empty() {
                words.push(format!("{}{kind}", header.base_offset));
            }
            next = header.end_offset();
        }
    }
    words.join(" ")
}

#[test]
fn the_stable_offset_waits_for_the_oldest_open_transaction_and_for_its_marker_to_commit() {
    let dir = TestDir::new(|_| ());
    let mut log = dir.log();
    append_script(&mut log, "1a 2a 1+ 3a 2- 3+");
    let stable = Vec::from_iter((0..=6).map(|high_watermark| log.last_stable_offset(Offset(high_watermark)).0));
    assert_eq!(stable, [0, 0, 0, 1, 1, 3, 6]);
    log.truncator(0).truncate(Offset(4)).unwrap();
    assert_eq!((log.last_stable_offset(Offset(4)), aborts(&log, 0, 9)), (Offset(1), vec![]));
}

#[test]
fn a_damaged_or_deleted_list_of_aborts_is_rebuilt() {
    let damages: [fn(&TestDir); 4] = [
        |_| (),
        |dir| fs::remove_file(dir.path(FIRST_TXNINDEX)).unwrap(),
        |dir| edit_file(&dir.path(FIRST_TXNINDEX), |content| content[17] ^= 1),
        |dir| {
            for name in dir.files("index") {
                fs::remove_file(dir.path(&name)).unwrap();
            }
        },
    ];
    for damage in damages {
        let dir = TestDir::new(|config| config.segment_bytes = 200);
        let mut log = dir.log();
        append_script(&mut log, "1a 2a 2- 2a 2+ 1- 3a");
        flush(&mut log, FlushDepth::Closing);
        damage(&dir);
        for _ in 0..2 {
            log = dir.recover(7);
            assert_eq!((aborts(&log, 0, 7), log.last_stable_offset(Offset(7))), (vec![(1, 2), (0, 5)], Offset(6)));
            flush(&mut log, FlushDepth::Closing);
        }
    }
}

#[test]
fn compaction_stops_at_an_open_transaction_drops_what_was_aborted_and_keeps_markers_like_tombstones() {
    let rules = CompactionRules { min_dirty_ratio: 0.0, min_lag_ms: 0, max_lag_ms: i64::MAX, delete_retention_ms: 100 };
    let dir = TestDir::new(|config| {
        config.segment_bytes = 1;
        config.compaction = Some(rules);
    });
    let mut log = dir.log();
    append_script(&mut log, "1a 1b 1+ 2a 2- 1b 1+ 3a 2c 2+");
    compact_all(&mut log, 1 << 10, 0);
    assert_eq!((describe_remaining_records(&log).as_str(), aborts(&log, 0, 10)), ("0 2m 4m 5 6m 7t 8t 9m", vec![]));
    compact_all(&mut log, 1 << 10, 100);
    assert_eq!(describe_remaining_records(&log), "0 5 7t 8t 9m");

    // Several snapshots have a transaction open whose marker is gone.
    edit_file(&dir.path("cleaning-marks"), |content| content[0] ^= 1);
    log = dir.recover(10);
    log.truncator(0).truncate(Offset(4)).unwrap();
    assert_eq!(log.last_stable_offset(log.end_offset()), log.end_offset());
    flush(&mut log, FlushDepth::Everything);
    log.advance_start_offset(Offset(1));
    SegmentDeletion::plan(&log).unwrap().run().unwrap();
    SegmentDeletion::finish(&mut log);
    let other = TestDir::new(|_| ());
    let mut follower = other.log();
    follower.truncator(0).truncate_fully_and_start_at(&LogStartLookup::plan(&log).run(0).unwrap()).unwrap();
    append_script(&mut follower, "4a 4+");
    assert_eq!(follower.last_stable_offset(Offset(3)), Offset(3));
}

#[test]
fn compaction_does_not_act_on_an_uncommitted_marker_even_after_a_restart() {
    let rules = CompactionRules { min_dirty_ratio: 0.0, min_lag_ms: 0, max_lag_ms: i64::MAX, delete_retention_ms: 100 };
    let dir = TestDir::new(|config| {
        config.segment_bytes = 1;
        config.compaction = Some(rules);
    });
    let mut log = dir.log();
    append_script(&mut log, "1a 1- 2b");
    flush(&mut log, FlushDepth::Closing);
    log = dir.recover(3);
    let bounds = |end| CompactionBounds { high_watermark: Offset(end), compacted_by_all: Offset(0) };
    assert_eq!([1, 3].map(|end| CompactionJob::plan(&log, bounds(end), 0).is_some()), [false, true]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_read_is_told_of_just_the_aborts_that_it_overlaps(
        steps in prop::collection::vec((0..12u8, 1..4u8, 0..40i64), 1..50),
    ) {
        let dir = TestDir::new(|config| config.segment_bytes = 400);
        let mut log = dir.log();
        let mut words = Vec::<(u8, char)>::new();
        for (kind, producer, at) in steps {
            match kind {
                0 => flush(&mut log, if at % 2 == 0 { FlushDepth::Closing } else { FlushDepth::Everything }),
                1 if log.has_directory() => log = dir.recover(log.fully_flushed_end().0),
                2 => {
                    log.truncator(0).truncate(Offset(at)).unwrap();
                    words.truncate(at as usize);
                }
                _ => {
                    words.push((producer, ['a', 'a', '-', '+', '-'][usize::from(kind) % 5]));
                    append_script(&mut log, &format!("{producer}{}", words[words.len() - 1].1));
                }
            }
            // Work out the open and the aborted transactions from the script alone.
            let mut open = [None; 4];
            let mut aborted = Vec::new();
            for (offset, &(producer, action)) in (0..).zip(&words) {
                let first = &mut open[usize::from(producer)];
                match action {
                    'a' => *first = first.or(Some(offset)),
                    '-' => aborted.extend(first.take().map(|first| (first, offset))),
                    _ => *first = None,
                }
            }
            let end = log.end_offset();
            assert_eq!(log.last_stable_offset(end).0, open.into_iter().flatten().min().unwrap_or(end.0));
            for from in 0..end.0 {
                let expected = aborted.iter().copied().filter(|&(first, marker)| from <= marker && first < from + 3);
                assert_eq!(aborts(&log, from, from + 3), Vec::from_iter(expected));
            }
        }
    }
}
