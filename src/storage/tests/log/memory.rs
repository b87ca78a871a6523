//! Tests that a log's producer and transaction state stays bounded in memory, and keeps its age across a restart.

use floodmark_wire::records::NO_TIMESTAMP;

use super::transactions::{aborts, append_script};
use super::*;

const DAY_MS: i64 = 86_400_000;

fn first_batch_of(producer: i64, timestamp: i64) -> Batch {
    let producer = BatchProducer { id: ProducerId(producer), epoch: ProducerEpoch(0), base_sequence: 0 };
    BatchBuilder::default().push(timestamp, None, Some(b"x")).finish(Codec::None, Some(producer))
}

/// Appends one batch from each producer without checking the producer limit, as a follower does.
fn append_from_producers(log: &mut Log, producers: std::ops::Range<i64>) {
    let mut batches = Vec::from_iter(producers.map(|producer| first_batch_of(producer, 0)));
    log.append_all(&mut batches, LeaderEpoch(0), 0).unwrap();
}

fn has_producer(log: &Log, producer: i64) -> bool {
    log.producer(ProducerId(producer)).is_some()
}

#[test]
fn a_follower_bounds_its_producers_and_expires_idle_ones() {
    let dir = TestDir::new(|config| config.max_producers = 100);
    let mut log = dir.log();
    for hundreds in 0..20 {
        append_from_producers(&mut log, hundreds * 100..hundreds * 100 + 100);
    }
    for mut log in [log, dir.recover(0)] {
        assert!(log.producers().len() <= 125 && (1900..2000).all(|producer| has_producer(&log, producer)));
        log.expire_producers(2 * DAY_MS);
        assert_eq!(log.producers().len(), 0);
    }
}

#[test]
fn rolling_for_each_record_does_not_write_a_snapshot_for_each_and_retention_still_keeps_the_producers() {
    let dir = TestDir::new(|_| ());
    let mut log = dir.log();
    append_from_producers(&mut log, 0..2000);
    for step in 1..=30 {
        log.append(first_batch_of(2000 + step, step * 8 * DAY_MS), LeaderEpoch(0), 0).unwrap();
        flush(&mut log, FlushDepth::Everything);
    }
    assert_eq!((dir.files(".log").len(), dir.files(".snapshot").len()), (31, 1));

    log.advance_start_offset(Offset(2020));
    assert!(LogStartSnapshot::is_needed_by(&log));
    LogStartLookup::plan(&log).run(0).unwrap().queue_for_flush(&mut log);
    flush(&mut log, FlushDepth::Everything);
    while let Some(deletion) = SegmentDeletion::plan(&log) {
        deletion.run().unwrap();
        SegmentDeletion::finish(&mut log);
    }
    assert_eq!(dir.recover(2030).producers().len(), 2030);
}

#[test]
fn a_fully_truncated_follower_gets_its_leaders_producers_however_many() {
    let producer_count = 315_000;
    let leader = TestDir::new(|config| config.max_producers = producer_count as usize);
    let mut leader_log = leader.log();
    append_from_producers(&mut leader_log, 0..producer_count);
    leader_log.advance_start_offset(Offset(producer_count));
    leader_log.roll_if_expired().unwrap();
    let snapshot = LogStartLookup::plan(&leader_log).run(0).unwrap();
    assert!(snapshot.size_bytes() > 16 << 20);
    let follower = TestDir::new(|_| ());
    let mut follower_log = follower.log();
    follower_log.truncator(0).truncate_fully_and_start_at(&snapshot).unwrap();
    assert_eq!(follower_log.producers().len() as i64, producer_count);
}

#[test]
fn producers_and_segments_without_timestamps_keep_their_age_across_a_restart() {
    let retention = RetentionLimits { max_age_ms: Some(DAY_MS), max_bytes: None };
    let dir = TestDir::new(|config| {
        config.retention = Some(retention);
        config.max_index_bytes = 4;
    });
    let (store, _) = dir.store();
    let mut log = store.create(log_name(), dir.config.clone(), None);
    for producer in 0..2 {
        log.append(first_batch_of(producer, NO_TIMESTAMP), LeaderEpoch(0), 5).unwrap();
    }
    flush(&mut log, FlushDepth::Closing);
    store.update_checkpoint(&log, Offset(2));
    store.mark_clean_stop(BrokerEpoch(1)).unwrap();

    let paths = [dir.directory.path().to_owned()];
    let opened = LogStore::open(LogResources::new(Arc::new(OsDisk)), &paths, &[], &dir.config, None, DAY_MS);
    let (mut log, _) = opened.unwrap().1.logs.remove(0);
    log.expire_producers(DAY_MS);
    log.advance_start_offset(expired_end(&log, Offset(2), DAY_MS));
    assert_eq!((log.start_offset(), log.producers().len()), (Offset(0), 2));
    log.expire_producers(DAY_MS + 10);
    log.advance_start_offset(expired_end(&log, Offset(2), DAY_MS + 10));
    assert_eq!((log.start_offset(), log.producers().len()), (Offset(2), 0));
}

#[test]
fn old_aborts_are_read_from_disk_and_are_still_found_after_a_restart_and_a_truncation() {
    let dir = TestDir::new(|_| ());
    let mut log = dir.log();
    for _ in 0..1500 {
        append_script(&mut log, "1a 1-");
    }
    let next_file = 1 << 20;
    log.append(Batch::empty(Offset(3000)..Offset(next_file), LeaderEpoch(0)), LeaderEpoch(0), 0).unwrap();
    append_script(&mut log, "1a 1-");
    flush(&mut log, FlushDepth::Closing);
    for log in [&log, &dir.recover(next_file + 2)] {
        assert!(log.reader().find_aborted_transactions(Offset(0)..Offset(1)).reads_disk());
        assert_eq!(aborts(log, 2046, 2050), [(2046, 2047), (2048, 2049)]);
        assert_eq!(aborts(log, 2999, next_file + 1), [(2998, 2999), (next_file, next_file + 1)]);
    }
    log.truncator(0).truncate(Offset(2500)).unwrap();
    flush(&mut log, FlushDepth::Closing);
    assert_eq!(aborts(&dir.recover(2500), 0, 3000).len(), 1250);
}

#[test]
fn a_fully_truncated_follower_gets_its_leaders_producers_though_their_snapshot_is_damaged() {
    let dir = TestDir::new(|config| config.max_index_bytes = 4);
    let mut leader_log = dir.log();
    for producer in 0..3 {
        append_from_producers(&mut leader_log, producer..producer + 1);
    }
    flush(&mut leader_log, FlushDepth::Everything);
    leader_log.advance_start_offset(Offset(2));
    for snapshot in dir.files(".snapshot") {
        fs::write(dir.path(&snapshot), "damaged").unwrap();
    }

    let other_dir = TestDir::new(|_| ());
    let mut follower_log = other_dir.log();
    assert!(LogStartLookup::plan(&leader_log).run(0).unwrap_err().is_damage());
    follower_log.truncator(0).truncate_fully_and_start_at(&LogStartSnapshot::from_memory(&leader_log)).unwrap();
    assert_eq!([0, 1, 2].map(|producer| has_producer(&follower_log, producer)), [true, true, false]);
}
