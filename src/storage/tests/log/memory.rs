//! What a log remembers stays bounded, and does not start ageing anew at a restart.

use floodmark_wire::records::NO_TIMESTAMP;

use super::transactions::{aborts, play};
use super::*;

const DAY_MS: i64 = 86_400_000;

fn first_batch_of(producer: i64, timestamp: i64) -> Batch {
    let producer = Sequenced { id: ProducerId(producer), epoch: ProducerEpoch(0), base_sequence: 0 };
    BatchBuilder::default().push(timestamp, None, Some(b"x")).finish(Codec::None, Some(producer))
}

/// As a follower does, with no limit checked beforehand.
fn copy_producers(log: &mut Log, producers: std::ops::Range<i64>) {
    let mut batches = Vec::from_iter(producers.map(|producer| first_batch_of(producer, 0)));
    log.append_all(&mut batches, LeaderEpoch(0), 0).unwrap();
}

fn knows(log: &Log, producer: i64) -> bool {
    log.producer(ProducerId(producer)).is_some()
}

#[test]
fn a_copy_remembers_no_more_producers_than_its_leader_could_and_forgets_idle_ones() {
    let disk = Disk::new(|config| config.max_producers = 100);
    let mut log = disk.log();
    for hundreds in 0..20 {
        copy_producers(&mut log, hundreds * 100..hundreds * 100 + 100);
    }
    for mut log in [log, disk.recover(0)] {
        assert!(log.producers().len() <= 125 && (1900..2000).all(|producer| knows(&log, producer)));
        log.expire_producers(2 * DAY_MS);
        assert_eq!(log.producers().len(), 0);
    }
}

#[test]
fn rolling_for_each_record_does_not_write_a_snapshot_for_each_and_retention_still_keeps_the_producers() {
    let disk = Disk::new(|_| ());
    let mut log = disk.log();
    copy_producers(&mut log, 0..2000);
    for step in 1..=30 {
        log.append(first_batch_of(2000 + step, step * 8 * DAY_MS), LeaderEpoch(0), 0).unwrap();
        sync(&mut log, false);
    }
    assert_eq!((disk.files(".log").len(), disk.files(".snapshot").len()), (31, 1));

    log.raise_start(Offset(2020));
    assert!(log.lacks_origin_snapshot());
    log.keep_origin(log.plan_origin().run(0).unwrap());
    sync(&mut log, false);
    while let Some(removal) = log.begin_removal() {
        removal.run().unwrap();
        log.finish_removal();
    }
    assert_eq!(disk.recover(2030).producers().len(), 2030);
}

#[test]
fn a_copy_that_starts_afresh_gets_its_leaders_producers_however_many() {
    let many = 315_000;
    let leader = Disk::new(|config| config.max_producers = many as usize);
    let mut source = leader.log();
    copy_producers(&mut source, 0..many);
    source.raise_start(Offset(many));
    source.roll_if_spent().unwrap();
    let origin = source.plan_origin().run(0).unwrap();
    assert!(origin.size_bytes() > 16 << 20);
    let follower = Disk::new(|_| ());
    let mut copy = follower.log();
    copy.restart_at(&origin, 0).unwrap();
    assert_eq!(copy.producers().len() as i64, many);
}

#[test]
fn producers_and_segments_without_timestamps_keep_their_age_across_a_restart() {
    let retention = Retention { max_age_ms: Some(DAY_MS), max_bytes: None };
    let disk = Disk::new(|config| (config.retention, config.max_index_bytes) = (Some(retention), 4));
    let (store, _) = disk.store();
    let mut log = store.create(name(), disk.config.clone(), None);
    for producer in 0..2 {
        log.append(first_batch_of(producer, NO_TIMESTAMP), LeaderEpoch(0), 5).unwrap();
    }
    sync(&mut log, true);
    store.note_checkpoint(&log, Offset(2));
    store.mark_clean_stop(BrokerEpoch(1)).unwrap();

    let paths = [disk.directory.path().to_owned()];
    let opened = LogStore::open(Resources::new(Arc::new(OsDisk)), &paths, &[], &disk.config, None, DAY_MS);
    let (mut log, _) = opened.unwrap().1.logs.remove(0);
    log.expire_producers(DAY_MS);
    log.raise_start(log.expired_end(Offset(2), DAY_MS));
    assert_eq!((log.start_offset(), log.producers().len()), (Offset(0), 2));
    log.expire_producers(DAY_MS + 10);
    log.raise_start(log.expired_end(Offset(2), DAY_MS + 10));
    assert_eq!((log.start_offset(), log.producers().len()), (Offset(2), 0));
}

#[test]
fn old_aborts_are_read_from_disk_and_are_still_found_after_a_restart_and_a_cut() {
    let disk = Disk::new(|_| ());
    let mut log = disk.log();
    (0..1500).for_each(|_| play(&mut log, "1a 1-"));
    let next_file = 1 << 20;
    log.append(Batch::filler(Offset(3000)..Offset(next_file), LeaderEpoch(0)), LeaderEpoch(0), 0).unwrap();
    play(&mut log, "1a 1-");
    sync(&mut log, true);
    for log in [&log, &disk.recover(next_file + 2)] {
        assert!(log.aborts_among(Offset(0)..Offset(1)).reads_disk());
        assert_eq!(aborts(log, 2046, 2050), [(2046, 2047), (2048, 2049)]);
        assert_eq!(aborts(log, 2999, next_file + 1), [(2998, 2999), (next_file, next_file + 1)]);
    }
    log.truncate(Offset(2500), 0).unwrap();
    sync(&mut log, true);
    assert_eq!(aborts(&disk.recover(2500), 0, 3000).len(), 1250);
}

#[test]
fn a_copy_that_starts_afresh_gets_its_leaders_producers_though_their_snapshot_cannot_be_read() {
    let disk = Disk::new(|config| config.max_index_bytes = 4);
    let mut source = disk.log();
    for producer in 0..3 {
        copy_producers(&mut source, producer..producer + 1);
    }
    sync(&mut source, false);
    source.raise_start(Offset(2));
    for snapshot in disk.files(".snapshot") {
        fs::write(disk.path(&snapshot), "damaged").unwrap();
    }

    let other_disk = Disk::new(|_| ());
    let mut copy = other_disk.log();
    assert!(source.plan_origin().run(0).unwrap_err().is_damage());
    copy.restart_at(&source.origin_from_memory(), 0).unwrap();
    assert_eq!([0, 1, 2].map(|producer| knows(&copy, producer)), [true, true, false]);
}
