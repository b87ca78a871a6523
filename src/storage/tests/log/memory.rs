//! What a log remembers stays bounded, and does not start ageing anew at a restart.

use floodmark_wire::records::NO_TIMESTAMP;

use super::transactions::{aborts, append_script};
use super::*;

const DAY_MS: i64 = 86_400_000;

fn first_batch_of(producer: i64, timestamp: i64) -> Batch {
    let producer = BatchProducer { id: ProducerId(producer), epoch: ProducerEpoch(0), base_sequence: 0 };
    BatchBuilder::default().push(timestamp, None, Some(b"x")).finish(Codec::None, Some(producer))
}

/// As a follower does, with no limit checked beforehand.
fn append_from_producers(log: &mut Log, producers: std::ops::Range<i64>) {
    let mut batches = Vec::from_iter(producers.map(|producer| first_batch_of(producer, 0)));
    log.append_all(&mut batches, LeaderEpoch(0), 0).unwrap();
}

fn has_producer(log: &Log, producer: i64) -> bool {
    log.producer(ProducerId(producer)).is_some()
}

#[test]
fn a_follower_bounds_its_producers_and_expires_idle_ones() {
    let disk = TestDir::new(|config| config.max_producers = 100);
    let mut log = disk.log();
    for hundreds in 0..20 {
        append_from_producers(&mut log, hundreds * 100..hundreds * 100 + 100);
    }
    for mut log in [log, disk.recover(0)] {
        assert!(log.producers().len() <= 125 && (1900..2000).all(|producer| has_producer(&log, producer)));
        log.expire_producers(2 * DAY_MS);
        assert_eq!(log.producers().len(), 0);
    }
}

#[test]
fn rolling_for_each_record_does_not_write_a_snapshot_for_each_and_retention_still_keeps_the_producers() {
    let disk = TestDir::new(|_| ());
    let mut log = disk.log();
    append_from_producers(&mut log, 0..2000);
    for step in 1..=30 {
        log.append(first_batch_of(2000 + step, step * 8 * DAY_MS), LeaderEpoch(0), 0).unwrap();
        flush(&mut log, false);
    }
    assert_eq!((disk.files(".log").len(), disk.files(".snapshot").len()), (31, 1));

    log.advance_start_offset(Offset(2020));
    assert!(log.needs_log_start_snapshot());
    log.queue_log_start_snapshot(log.plan_log_start_snapshot().run(0).unwrap());
    flush(&mut log, false);
    while let Some(removal) = log.begin_segment_deletion() {
        removal.run().unwrap();
        log.finish_segment_deletion();
    }
    assert_eq!(disk.recover(2030).producers().len(), 2030);
}

#[test]
fn a_fully_truncated_follower_gets_its_leaders_producers_however_many() {
    let many = 315_000;
    let leader = TestDir::new(|config| config.max_producers = many as usize);
    let mut source = leader.log();
    append_from_producers(&mut source, 0..many);
    source.advance_start_offset(Offset(many));
    source.roll_if_expired().unwrap();
    let origin = source.plan_log_start_snapshot().run(0).unwrap();
    assert!(origin.size_bytes() > 16 << 20);
    let follower = TestDir::new(|_| ());
    let mut copy = follower.log();
    copy.truncate_fully_and_start_at(&origin, 0).unwrap();
    assert_eq!(copy.producers().len() as i64, many);
}

#[test]
fn producers_and_segments_without_timestamps_keep_their_age_across_a_restart() {
    let retention = RetentionLimits { max_age_ms: Some(DAY_MS), max_bytes: None };
    let disk = TestDir::new(|config| (config.retention, config.max_index_bytes) = (Some(retention), 4));
    let (store, _) = disk.store();
    let mut log = store.create(log_name(), disk.config.clone(), None);
    for producer in 0..2 {
        log.append(first_batch_of(producer, NO_TIMESTAMP), LeaderEpoch(0), 5).unwrap();
    }
    flush(&mut log, true);
    store.update_checkpoint(&log, Offset(2));
    store.mark_clean_stop(BrokerEpoch(1)).unwrap();

    let paths = [disk.directory.path().to_owned()];
    let opened = LogStore::open(LogResources::new(Arc::new(OsDisk)), &paths, &[], &disk.config, None, DAY_MS);
    let (mut log, _) = opened.unwrap().1.logs.remove(0);
    log.expire_producers(DAY_MS);
    log.advance_start_offset(log.expired_end(Offset(2), DAY_MS));
    assert_eq!((log.start_offset(), log.producers().len()), (Offset(0), 2));
    log.expire_producers(DAY_MS + 10);
    log.advance_start_offset(log.expired_end(Offset(2), DAY_MS + 10));
    assert_eq!((log.start_offset(), log.producers().len()), (Offset(2), 0));
}

#[test]
fn old_aborts_are_read_from_disk_and_are_still_found_after_a_restart_and_a_truncation() {
    let disk = TestDir::new(|_| ());
    let mut log = disk.log();
    (0..1500).for_each(|_| append_script(&mut log, "1a 1-"));
    let next_file = 1 << 20;
    log.append(Batch::empty(Offset(3000)..Offset(next_file), LeaderEpoch(0)), LeaderEpoch(0), 0).unwrap();
    append_script(&mut log, "1a 1-");
    flush(&mut log, true);
    for log in [&log, &disk.recover(next_file + 2)] {
        assert!(log.find_aborted_transactions(Offset(0)..Offset(1)).reads_disk());
        assert_eq!(aborts(log, 2046, 2050), [(2046, 2047), (2048, 2049)]);
        assert_eq!(aborts(log, 2999, next_file + 1), [(2998, 2999), (next_file, next_file + 1)]);
    }
    log.truncate(Offset(2500), 0).unwrap();
    flush(&mut log, true);
    assert_eq!(aborts(&disk.recover(2500), 0, 3000).len(), 1250);
}

#[test]
fn a_fully_truncated_follower_gets_its_leaders_producers_though_their_snapshot_is_damaged() {
    let disk = TestDir::new(|config| config.max_index_bytes = 4);
    let mut source = disk.log();
    for producer in 0..3 {
        append_from_producers(&mut source, producer..producer + 1);
    }
    flush(&mut source, false);
    source.advance_start_offset(Offset(2));
    for snapshot in disk.files(".snapshot") {
        fs::write(disk.path(&snapshot), "damaged").unwrap();
    }

    let other_disk = TestDir::new(|_| ());
    let mut copy = other_disk.log();
    assert!(source.plan_log_start_snapshot().run(0).unwrap_err().is_damage());
    copy.truncate_fully_and_start_at(&source.log_start_snapshot_from_memory(), 0).unwrap();
    assert_eq!([0, 1, 2].map(|producer| has_producer(&copy, producer)), [true, true, false]);
}
