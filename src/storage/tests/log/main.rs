//! Tests of a log on the real file system: appending, reading, truncating, compacting and recovering.
//!
//! Several tests set `max_index_bytes` to 4. No index entry fits in that, so every batch gets a segment of its own.

#![allow(clippy::unwrap_used, clippy::disallowed_methods, reason = "these tests damage real files")]

mod damage;
mod memory;
mod transactions;
mod write_ahead_log;
mod write_back;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_config::{CompactionRules, RetentionLimits, TopicConfig};
use floodmark_host::os::OsDisk;
use floodmark_host::{Chunk, Payload};
use floodmark_storage::*;
use floodmark_wire::records::{Batch, BatchBuilder, BatchProducer, Batches, Codec};
use floodmark_wire::*;
use proptest::prelude::*;
use tempfile::TempDir;

const FIRST_SEGMENT: &str = "00000000000000000000.log";

/// A temporary data directory for the log `t-0`, with that log's topic settings.
struct TestDir {
    directory: TempDir,
    config: Arc<TopicConfig>,
}

fn log_name() -> LogName {
    LogName { id: PartitionId::new(TopicId(1), 0), topic: "t".into() }
}

/// A batch of `count` records of 100 bytes each. With a `sequence`, it comes from an idempotent producer.
fn batch(count: i64, timestamp: i64, sequence: Option<i32>) -> Batch {
    let mut builder = BatchBuilder::default();
    for _ in 0..count {
        builder.push(timestamp, None, Some(&[b'x'; 100]));
    }
    builder.finish(
        Codec::None,
        sequence.map(|base_sequence| BatchProducer { id: ProducerId(7), epoch: ProducerEpoch(0), base_sequence }),
    )
}

/// Appends batches whose timestamps equal their base offsets.
fn append(log: &mut Log, batches: i64, records_each: i64) {
    for _ in 0..batches {
        log.append(batch(records_each, log.end_offset().0, None), LeaderEpoch(0), 0).unwrap();
    }
}

/// Flushes the log and empties its tail cache, so that later reads go to the files.
fn flush(log: &mut Log, depth: FlushDepth) {
    let high_watermark = log.end_offset();
    if let Some(job) = FlushJob::plan(log, depth, high_watermark, 0).unwrap() {
        job.run().unwrap().apply(log);
    }
    log.clear_tail_cache();
}

/// Reads as the broker does: from the page cache if possible, and otherwise with a blocking read.
fn read_payload(log: &Log, from: i64, until: i64, max_bytes: usize, committed: i64) -> Payload {
    let range = ReadRange { from: Offset(from), until: Offset(until), max_bytes, at_least_one: true };
    match log.reader().read(range, Offset(committed)) {
        LogRead::Ready(fetched) => fetched.records,
        LogRead::FromDisk(read) => {
            read.run(ReadMode::CachedOnly).or_else(|_| read.run(ReadMode::Blocking)).unwrap().records
        }
    }
}

/// The base offset of each batch that one read returns.
fn read(log: &Log, from: i64, until: i64, max_bytes: usize) -> Vec<i64> {
    Batches(read_payload(log, from, until, max_bytes, 0).to_bytes().unwrap())
        .map(|batch| batch.unwrap().header().base_offset.0)
        .collect()
}

fn edit_file(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut content = fs::read(path).unwrap();
    change(&mut content);
    fs::write(path, content).unwrap();
}

impl TestDir {
    fn new(change: impl FnOnce(&mut TopicConfig)) -> Self {
        let mut config = TopicConfig::default();
        change(&mut config);
        let directory = TempDir::new().unwrap();
        fs::write(directory.path().join("meta.properties"), "").unwrap();
        Self { directory, config: Arc::new(config) }
    }

    fn log(&self) -> Log {
        Log::new(&LogResources::new(Arc::new(OsDisk)), self.directory.path(), log_name(), self.config.clone())
    }

    /// Opens the log again from its files, as after a restart.
    fn recover(&self, recovery_point: i64) -> Log {
        let mut log = self.log();
        recover_log(&mut log, Offset(recovery_point), 0).unwrap();
        log
    }

    /// Opens the whole directory, as a starting broker does.
    fn store(&self) -> (LogStore, RecoveredLogs) {
        LogStore::open(
            LogResources::new(Arc::new(OsDisk)),
            &[self.directory.path().to_owned()],
            &[],
            &self.config,
            Some("boot".to_owned()),
            0,
        )
        .unwrap()
    }

    fn path(&self, file: &str) -> PathBuf {
        self.directory.path().join("t-0").join(file)
    }

    /// The sorted names of the log's files that end with `extension`.
    fn files(&self, extension: &str) -> Vec<String> {
        let names = fs::read_dir(self.path("")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<_> = names.filter(|name| name.ends_with(extension)).collect();
        names.sort();
        names
    }
}

#[test]
fn offset_170413_is_found_in_the_segment_with_base_170410_through_its_index() {
    let dir = TestDir::new(|config| {
        config.segment_ms = 1_000_000;
        config.index_interval_bytes = 0;
    });
    let mut log = dir.log();
    append(&mut log, 10, 17_041);
    for _ in 0..8 {
        log.append(batch(1, 5_000_000, None), LeaderEpoch(0), 0).unwrap();
    }
    flush(&mut log, FlushDepth::Closing);
    assert_eq!(dir.files(".log"), [FIRST_SEGMENT, "00000000000000170410.log"]);
    let position = 3 * batch(1, 0, None).header().size;
    let entry = [3u32.to_be_bytes(), (position as u32).to_be_bytes()].concat();
    assert!(fs::read(dir.path("00000000000000170410.index")).unwrap().chunks(8).any(|stored| stored == entry));

    // Only a search that goes straight to the indexed position can get past this.
    edit_file(&dir.path("00000000000000170410.log"), |segment| segment[..position].fill(0xff));
    assert_eq!(read(&log, 170_413, 170_418, 1), [170_413]);
}

#[test]
fn a_log_has_no_files_until_its_first_append_and_then_rolls_by_size() {
    let dir = TestDir::new(|config| config.segment_bytes = 1000);
    let mut log = dir.log();
    flush(&mut log, FlushDepth::Closing);
    assert!(!dir.path("").exists());
    append(&mut log, 12, 1);
    assert_eq!(dir.files(".log"), [FIRST_SEGMENT, "00000000000000000005.log", "00000000000000000010.log"]);
    flush(&mut log, FlushDepth::Everything);
    assert_eq!(
        fs::read_to_string(dir.path("leader-epoch-checkpoint")).unwrap(),
        format!("0\n1\n0 0\n#{:08x}\n", records::checksum(b"0\n1\n0 0\n"))
    );
}

#[test]
fn the_tail_comes_from_memory_and_only_committed_ranges_go_to_sendfile() {
    let dir = TestDir::new(|_| {});
    let mut log = dir.log();
    let produced = batch(500, 0, None);
    let body = produced.parts()[1].as_ptr();
    log.append(produced, LeaderEpoch(0), 0).unwrap();
    assert!(matches!(read_payload(&log, 0, 500, 1, 0).chunks(), [_, Chunk::Memory(bytes)] if bytes.as_ptr() == body));
    log.clear_tail_cache();
    assert!(matches!(read_payload(&log, 0, 500, 1, 499).chunks(), [Chunk::Memory(_)]));
    assert!(matches!(read_payload(&log, 0, 500, 1, 500).chunks(), [Chunk::File(_)]));
    let range = ReadRange { from: Offset(0), until: Offset(500), max_bytes: 1, at_least_one: true };
    let LogRead::FromDisk(cold) = log.reader().read(range, Offset(500)) else {
        panic!("the read should go to disk once the tail cache is empty")
    };
    assert!(matches!(cold.run(ReadMode::Blocking).unwrap().records.chunks(), [Chunk::File(_)]));
}

#[test]
fn a_large_index_is_bisected_on_disk() {
    let dir = TestDir::new(|config| config.index_interval_bytes = 0);
    let mut log = dir.log();
    append(&mut log, 3000, 2);
    flush(&mut log, FlushDepth::Closing);
    let log = dir.recover(6000);
    for offset in (0..6000).step_by(97) {
        assert_eq!(read(&log, offset, 6000, 1), [offset / 2 * 2]);
        assert_eq!(
            log.reader().find_by_time(offset / 2 * 2).unwrap().run().unwrap().unwrap().offset,
            Offset(offset / 2 * 2)
        );
    }
}

#[test]
fn recovery_truncates_a_torn_or_garbled_tail_at_the_last_valid_batch() {
    let size = batch(1, 0, None).header().size;
    type Damage<'a> = &'a dyn Fn(&mut Vec<u8>);
    // Each kind of damage, and the offset at which the log should then end.
    let damages: [(Damage<'_>, i64); 5] = [
        (&|segment| segment.truncate(10 * size - 1), 9),
        (&|segment| segment.extend([0; 500]), 10),
        (&|segment| segment[7 * size + 100] ^= 1, 7),
        (&|segment| segment[7 * size + 7] ^= 1, 7),
        (&|segment| segment[7 * size + 8] = 0x7f, 7),
    ];
    for (damage, end) in damages {
        let dir = TestDir::new(|config| config.index_interval_bytes = 300);
        append(&mut dir.log(), 10, 1);
        edit_file(&dir.path(FIRST_SEGMENT), damage);
        let mut log = dir.recover(5);
        let valid_batches_follow = end == 7;
        assert_eq!((log.end_offset(), dir.files(".kept").len()), (Offset(end), valid_batches_follow.into()));
        append(&mut log, 1, 1);
        assert_eq!(read(&dir.recover(0), 0, 99, 1 << 20), (0..=end).collect::<Vec<_>>());
    }
}

#[test]
fn recovery_removes_a_torn_tail_that_a_power_loss_has_brought_back_to_a_rolled_segment() {
    for has_valid_batch in [false, true] {
        let dir = TestDir::new(|config| config.segment_bytes = 1000);
        append(&mut dir.log(), 20, 1);
        let segments = dir.files(".log");
        let whole = fs::read(dir.path(FIRST_SEGMENT)).unwrap();
        let next = fs::read(dir.path(&segments[1])).unwrap();
        // The start of a batch, or a garbled batch and valid ones after it.
        let mut tail = if has_valid_batch { next } else { next[..23].to_vec() };
        tail[20] ^= 1;
        edit_file(&dir.path(FIRST_SEGMENT), |segment| segment.extend(&tail));

        assert_eq!(dir.recover(0).end_offset(), Offset(20));
        assert!(fs::read(dir.path(FIRST_SEGMENT)).unwrap() == whole);
        assert_eq!(dir.files(".kept").len(), usize::from(has_valid_batch));
    }
}

#[test]
fn recovery_ends_the_log_at_a_hole_in_unflushed_data_and_quarantines_the_later_segments() {
    let dir = TestDir::new(|config| config.segment_bytes = 1000);
    append(&mut dir.log(), 12, 1);
    edit_file(&dir.path(FIRST_SEGMENT), |segment| segment.truncate(segment.len() / 5 * 3));
    assert_eq!((dir.recover(0).end_offset(), dir.files(".log").len()), (Offset(3), 1));
    assert_eq!(dir.files(".kept").len(), 2);
}

#[test]
fn recovery_does_not_let_the_epoch_fall_from_one_segment_to_the_next() {
    let dir = TestDir::new(|config| config.segment_bytes = batch(1, 0, None).header().size as u64);
    append(&mut dir.log(), 3, 1);
    let last_byte_of_epoch = 15;
    edit_file(&dir.path(FIRST_SEGMENT), |content| content[last_byte_of_epoch] = 42);
    assert_eq!(dir.recover(0).end(), EpochEnd { epoch: Some(LeaderEpoch(42)), end_offset: Offset(1) });
}

#[test]
fn lost_and_garbled_indexes_epochs_and_snapshots_are_rebuilt() {
    let dir = TestDir::new(|config| {
        config.segment_bytes = 1000;
        config.index_interval_bytes = 100;
    });
    let mut log = dir.log();
    for sequence in 0..12 {
        log.append(batch(1, sequence.into(), Some(sequence)), LeaderEpoch(sequence / 4), 0).unwrap();
    }
    flush(&mut log, FlushDepth::Closing);
    let derived = [dir.files("index"), dir.files("checkpoint"), dir.files(".snapshot")].concat();
    let contents = || derived.iter().map(|file| fs::read(dir.path(file)).unwrap()).collect::<Vec<_>>();
    let intact = contents();
    for garble in [false, true] {
        for file in derived.iter().map(|file| dir.path(file)) {
            if garble { edit_file(&file, |content| content.fill(0xee)) } else { fs::remove_file(file).unwrap() }
        }
        flush(&mut dir.recover(12), FlushDepth::Closing);
        assert_eq!(contents(), intact);
    }
}

#[test]
fn damage_to_flushed_data_is_quarantined_and_reported_until_the_broker_has_registered() {
    let dir = TestDir::new(|_| {});
    let (store, _) = dir.store();
    let mut log = store.create(log_name(), dir.config.clone(), None);
    append(&mut log, 10, 1);
    flush(&mut log, FlushDepth::Closing);
    store.update_checkpoint(&log, Offset(8));
    store.mark_clean_stop(BrokerEpoch(3)).unwrap();
    assert_eq!(
        fs::read_to_string(dir.directory.path().join("replication-offset-checkpoint")).unwrap(),
        "0\n1\nt 0 8\n"
    );

    let (store, RecoveredLogs { logs, last_shutdown, losses, .. }) = dir.store();
    assert_eq!((logs[0].0.end_offset(), logs[0].1, losses.len()), (Offset(10), Offset(8), 0));
    assert_eq!(last_shutdown, Some(LastShutdown { epoch: BrokerEpoch(3), kind: ShutdownKind::Clean }));
    store.mark_clean_stop(BrokerEpoch(4)).unwrap();
    edit_file(&dir.path(FIRST_SEGMENT), |segment| segment.fill(0xee));
    let damaged = fs::read(dir.path(FIRST_SEGMENT)).unwrap();
    assert_eq!(dir.store().1.losses[&log_name().id], RecoveryLoss::Lost { expected: Offset(10), found: Offset(0) });
    assert_eq!(fs::read(dir.path(&dir.files(".kept")[0])).unwrap(), damaged);
    let (store, recovered) = dir.store();
    assert_eq!(recovered.losses[&log_name().id], RecoveryLoss::Lost { expected: Offset(8), found: Offset(0) });
    store.mark_running(BrokerEpoch(5)).unwrap();
    assert!(dir.store().1.losses.is_empty());
}

#[test]
fn a_shutdown_marker_is_read_only_once_and_says_how_the_broker_stopped() {
    let dir = TestDir::new(|_| {});
    let shutdown_kind = || dir.store().1.last_shutdown.map(|shutdown| shutdown.kind);
    dir.store().0.mark_clean_stop(BrokerEpoch(3)).unwrap();
    assert_eq!([shutdown_kind(), shutdown_kind()], [Some(ShutdownKind::Clean), None]);
    dir.store().0.mark_running(BrokerEpoch(4)).unwrap();
    let knows_its_mount = floodmark_host::Disk::mount_id(&OsDisk, dir.directory.path()).is_some();
    assert_eq!(
        [shutdown_kind(), shutdown_kind()],
        [Some(if knows_its_mount { ShutdownKind::Killed } else { ShutdownKind::Rebooted }), None]
    );
    fs::write(dir.directory.path().join("running"), "5 another-boot\n").unwrap();
    assert_eq!(shutdown_kind(), Some(ShutdownKind::Rebooted));
}

#[test]
fn a_flush_covers_only_what_was_written_before_it_began() {
    let dir = TestDir::new(|_| {});
    let mut log = dir.log();
    append(&mut log, 10, 1);
    let job = FlushJob::plan(&mut log, FlushDepth::Records, Offset(0), 0).unwrap().unwrap();
    append(&mut log, 1, 1);
    job.run().unwrap().apply(&mut log);
    assert_eq!((log.flushed_records_end(), log.fully_flushed_end()), (Offset(10), Offset(0)));
    log.truncator(0).truncate(Offset(4)).unwrap();
    assert_eq!(log.flushed_records_end(), Offset(4));
}

#[test]
fn a_pending_sendfile_range_is_revoked_when_committed_records_are_truncated() {
    let dir = TestDir::new(|_| {});
    let mut log = dir.log();
    append(&mut log, 1, 500);
    log.clear_tail_cache();
    let waiting = read_payload(&log, 0, 500, 1, 500);
    log.revoke_sendfile_ranges();
    log.truncator(0).truncate(Offset(0)).unwrap();
    append(&mut log, 1, 500);
    log.clear_tail_cache();
    assert!(waiting.to_bytes().is_err() && read_payload(&log, 0, 500, 1, 500).to_bytes().is_ok());
}

#[test]
fn old_data_is_verified_before_it_goes_to_sendfile_and_a_read_stops_short_of_damage() {
    let dir = TestDir::new(|_| {});
    let mut log = dir.log();
    let size = batch(500, 0, None).header().size;
    append(&mut log, 8, 500);
    flush(&mut log, FlushDepth::Closing);
    edit_file(&dir.path(FIRST_SEGMENT), |segment| segment[5 * size + 1000] ^= 1);
    let mut log = dir.recover(4000);
    assert!(
        matches!(read_payload(&log, 0, 4000, 1 << 20, 4000).chunks(), [Chunk::File(range)] if range.len == 5 * size)
    );
    let range = ReadRange { from: Offset(2500), until: Offset(4000), max_bytes: 1 << 20, at_least_one: true };
    let LogRead::FromDisk(read) = log.reader().read(range, Offset(4000)) else { panic!("the read should go to disk") };
    assert!(read.run(ReadMode::Blocking).is_err_and(|error| error.is_damage()));
    log.truncator(0).quarantine_from(Offset(2500)).unwrap();
    assert_eq!((log.end_offset(), dir.files(".kept").len()), (Offset(0), 1));
}

#[test]
fn damage_below_the_recovery_point_that_is_met_while_rebuilding_does_not_keep_the_log_from_opening() {
    let dir = TestDir::new(|config| config.segment_bytes = 1000);
    let mut log = dir.log();
    append(&mut log, 12, 1);
    flush(&mut log, FlushDepth::Everything);
    edit_file(&dir.path(FIRST_SEGMENT), |segment| segment[batch(1, 0, None).header().size + 16] ^= 1);
    let log = dir.recover(12);
    assert_eq!((log.end_offset(), log.first_damage().unwrap().offsets), (Offset(12), Offset(1)..Offset(2)));
}

#[test]
fn a_well_formed_but_wrong_leader_epoch_checkpoint_is_rebuilt() {
    for wrong in ["0\n2\n1 0\n3 900\n", "0\n2\n1 0\n7 5\n", "0\n2\n1 0\n3 4\n"] {
        let dir = TestDir::new(|_| {});
        let mut log = dir.log();
        for epoch in [1, 3] {
            log.append(batch(5, 0, None), LeaderEpoch(epoch), 0).unwrap();
        }
        flush(&mut log, FlushDepth::Closing);
        fs::write(dir.path("leader-epoch-checkpoint"), wrong).unwrap();
        let log = dir.recover(10);
        assert_eq!([4, 5, 9].map(|offset| log.epoch_at(Offset(offset)).unwrap().0), [1, 3, 3]);
    }
}

#[test]
fn a_log_whose_topic_id_differs_from_the_checkpoint_is_quarantined_and_reported() {
    let dir = TestDir::new(|_| {});
    let (store, _) = dir.store();
    let mut log = store.create(log_name(), dir.config.clone(), None);
    append(&mut log, 1, 1);
    flush(&mut log, FlushDepth::Closing);
    store.update_checkpoint(&log, Offset(1));
    store.mark_clean_stop(BrokerEpoch(3)).unwrap();
    edit_file(&dir.path("partition.metadata"), |content| content[22..40].fill(b'x'));
    let (_, recovered) = dir.store();
    assert!(recovered.logs.is_empty() && recovered.losses.contains_key(&log_name().id));
    assert!(dir.directory.path().join("0.stray").join(FIRST_SEGMENT).exists());
}

#[test]
fn a_deleted_log_is_removed_even_after_a_crash_and_nothing_else_is() {
    let dir = TestDir::new(|_| {});
    fs::create_dir(dir.directory.path().join("notes.to-delete")).unwrap();
    let (store, _) = dir.store();
    let mut log = store.create(log_name(), dir.config.clone(), None);
    append(&mut log, 1, 1);
    store.delete(&mut log).unwrap();
    dir.store().0.empty_trash().unwrap();
    let entries = fs::read_dir(dir.directory.path()).unwrap().map(|entry| entry.unwrap().path());
    assert_eq!(
        entries.filter(|path| path.is_dir()).collect::<Vec<_>>(),
        [dir.directory.path().join("notes.to-delete")]
    );
}

/// One step of the model-based test.
#[derive(Clone, Debug)]
enum LogOperation {
    Append { records: i64, timestamp: i64, is_new_epoch: bool },
    Truncate(prop::sample::Index),
    Flush { closing: bool },
    Crash,
}

fn operations() -> impl Strategy<Value = Vec<LogOperation>> {
    let append = (1..4i64, 0..50i64, prop::bool::weighted(0.2));
    let operation = prop_oneof![
        8 => append.prop_map(|(records, timestamp, is_new_epoch)| {
            LogOperation::Append { records, timestamp, is_new_epoch }
        }),
        1 => any::<prop::sample::Index>().prop_map(LogOperation::Truncate),
        1 => any::<bool>().prop_map(|closing| LogOperation::Flush { closing }),
        1 => Just(LogOperation::Crash),
    ];
    prop::collection::vec(operation, 1..60)
}

/// Checks that reads, epochs, producer state and time lookups all agree with `model`, a plain list of the log's
/// batches.
fn check_against(log: &Log, model: &[records::BatchHeader]) {
    let end = model.last().map_or(0, |last| last.end_offset().0);
    assert_eq!(log.end(), EpochEnd { epoch: model.last().map(|last| last.leader_epoch), end_offset: Offset(end) });
    for (index, header) in model.iter().enumerate() {
        let base = header.base_offset.0;
        let last = header.last_offset().0;
        assert_eq!(
            (read(log, last, end, 1), read(log, base, last + 1, 9999), read(log, base, last, 9999)),
            (vec![base], vec![base], vec![])
        );
        assert_eq!(log.epoch_at(header.last_offset()), Some(header.leader_epoch));
        let is_remembered = log.check_sequence(header, 0) == Ok(SequenceCheck::Duplicate(header.into()));
        assert_eq!(is_remembered, index + 5 >= model.len());
    }
    for time in (0..55).step_by(6) {
        let found = log.reader().find_by_time(time).and_then(|lookup| lookup.run().unwrap()).map(|found| found.offset);
        assert_eq!(found, model.iter().find(|header| header.max_timestamp >= time).map(|header| header.base_offset));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn indexes_epochs_and_producers_follow_the_log_through_truncations_and_crashes(sequence in operations()) {
        let dir = TestDir::new(|config| {
            config.segment_bytes = 2500;
            config.index_interval_bytes = 400;
        });
        let mut log = dir.log();
        let mut model = Vec::new();
        let mut epoch = LeaderEpoch(0);
        for operation in sequence {
            match operation {
                LogOperation::Append { records, timestamp, is_new_epoch } => {
                    epoch.0 += i32::from(is_new_epoch);
                    let mut batch = batch(records, timestamp, Some(log.end_offset().0 as i32));
                    batch.assign_offset_and_epoch(log.end_offset(), epoch);
                    model.push(*batch.header());
                    log.append(batch, epoch, 0).unwrap();
                }
                LogOperation::Truncate(index) => {
                    let offset = Offset(index.index(log.end_offset().0 as usize + 1) as i64);
                    model.retain(|header| header.last_offset() < offset);
                    log.truncator(0).truncate(offset).unwrap();
                }
                LogOperation::Flush { closing } => {
                    flush(&mut log, if closing { FlushDepth::Closing } else { FlushDepth::Everything });
                }
                LogOperation::Crash if log.has_directory() => log = dir.recover(log.fully_flushed_end().0),
                LogOperation::Crash => {}
            }
            check_against(&log, &model);
        }
    }
}

/// Runs compaction passes until none is due, with an offset map of `key_bytes`. Returns the number of passes.
fn compact_all(log: &mut Log, key_bytes: usize, now_ms: i64) -> usize {
    flush(log, FlushDepth::Everything);
    let plan = |log: &Log| {
        CompactionJob::plan(
            log,
            CompactionBounds { high_watermark: log.end_offset(), compacted_by_all: log.compacted_end() },
            now_ms,
        )
    };
    let mut passes = 0;
    while let Some(mut pass) = plan(log) {
        pass.allocate_offset_map(pass.wanted_map_bytes().min(key_bytes), 7);
        while !pass.is_done() {
            // Small steps make the pass stop and resume inside its segments.
            if let Some(rewritten) = pass.run_step(2000).unwrap() {
                rewritten.commit(rewritten.prepare_swap(log)).unwrap();
                rewritten.swap().unwrap();
                rewritten.replace_in(log);
            }
        }
        pass.finish(log);
        passes += 1;
    }
    flush(log, FlushDepth::Everything);
    passes
}

/// An offset, a timestamp, a key, a value, and the value of a header.
type RecordFields = (i64, i64, Vec<u8>, Option<Vec<u8>>, Option<Vec<u8>>);

fn all_records(log: &Log) -> Vec<RecordFields> {
    let mut records = Vec::new();
    let mut from = log.start_offset().0;
    while from < log.end_offset().0 {
        for batch in
            Batches(read_payload(log, from, log.end_offset().0, 1000, 0).to_bytes().unwrap()).map(Result::unwrap)
        {
            for record in batch.records(1 << 20).unwrap().iter().map(Result::unwrap) {
                let header = record.headers().next().unwrap().1.map(Vec::from);
                records.push((
                    record.offset.0,
                    record.timestamp,
                    record.key.unwrap().into(),
                    record.value.map(Vec::from),
                    header,
                ));
            }
            from = batch.header().end_offset().0;
        }
    }
    records
}

/// A directory for a compacted topic in which each batch gets a segment of its own.
fn compacted_dir(min_dirty_ratio: f64, min_lag_ms: i64) -> TestDir {
    let rules = CompactionRules { min_dirty_ratio, min_lag_ms, max_lag_ms: i64::MAX, delete_retention_ms: 100 };
    TestDir::new(|config| {
        config.compaction = Some(rules);
        config.max_index_bytes = 4;
    })
}

fn append_keyed(log: &mut Log, time: i64, codec: Codec, updates: &[(&[u8], Option<&[u8]>)]) {
    let mut builder = BatchBuilder::default();
    for (index, &(key, value)) in (0..).zip(updates) {
        builder.push_with_headers(time - index, Some(key), value, &[(b"h", value)]);
    }
    log.append(builder.finish(codec, None), LeaderEpoch(time as i32 / 1000), 0).unwrap();
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    /// Empty keys and values must stay distinct from null ones. With the smallest offset map, which holds three keys,
    /// compaction takes many passes.
    #[test]
    fn compaction_keeps_exactly_the_last_record_of_each_key_in_any_amount_of_memory(
        batches in prop::collection::vec((0..5usize, prop::collection::vec((0..9usize, 0..4usize), 1..6)), 1..12),
        key_bytes in prop::sample::select(vec![0, 1 << 20]),
    ) {
        let dir = compacted_dir(0.0, 0);
        let mut log = dir.log();
        for (index, (codec, updates)) in (1..).zip(&batches) {
            let updates = updates.iter().map(|&(key, value)| (&b"12345678"[..key], b"vv".get(..value)));
            append_keyed(&mut log, 400 * index, Codec::ALL[*codec], &Vec::from_iter(updates));
        }
        append_keyed(&mut log, 9000, Codec::None, &[(b"active", Some(b""))]);
        let written = all_records(&log);
        let mut expected = written.clone();
        expected.retain(|record| written.iter().all(|later| later.0 <= record.0 || later.2 != record.2));
        compact_all(&mut log, key_bytes, 0);
        prop_assert_eq!(&all_records(&log), &expected);

        let mut log = dir.recover(0);
        compact_all(&mut log, key_bytes, 99);
        prop_assert_eq!(&all_records(&log), &expected);
        compact_all(&mut log, key_bytes, 100);
        expected.retain(|record| record.3.is_some());
        prop_assert_eq!(&all_records(&dir.recover(log.end_offset().0)), &expected);
        for (_, time, ..) in &written {
            let found = log.reader().find_by_time(*time).and_then(|lookup| lookup.run().unwrap()).map(|found| found.offset.0);
            prop_assert_eq!(found, expected.iter().find(|record| record.1 >= *time).map(|record| record.0));
        }
    }
}

#[test]
fn compaction_waits_for_the_min_dirty_ratio_and_the_min_lag() {
    let dir = compacted_dir(0.4, 500);
    let mut log = dir.log();
    for key in [b"a", b"b", b"c", b"a"] {
        append_keyed(&mut log, 100, Codec::None, &[(key, Some(b"v"))]);
    }
    assert_eq!([599, 600].map(|now_ms| compact_all(&mut log, 1000, now_ms)), [0, 1]);
    let passes = [b"b", b"c", b"d"].map(|key| {
        append_keyed(&mut log, 100, Codec::None, &[(key, Some(b"v"))]);
        compact_all(&mut log, 1000, 600)
    });
    assert_eq!((passes, all_records(&log).len()), ([0, 0, 1], 4));
}

#[test]
fn retention_deletes_whole_segments_by_size_or_age_and_a_read_under_way_still_ends() {
    let size = batch(1, 0, None).header().size as u64;
    for (retention, start) in [
        (RetentionLimits { max_bytes: Some(2 * size - 1), max_age_ms: None }, 3),
        (RetentionLimits { max_bytes: None, max_age_ms: Some(8) }, 2),
    ] {
        let dir = TestDir::new(|config| {
            config.retention = Some(retention);
            config.max_index_bytes = 4;
        });
        let mut log = dir.log();
        append(&mut log, 5, 1);
        flush(&mut log, FlushDepth::Everything);
        let range = ReadRange { from: Offset(0), until: Offset(5), max_bytes: 1000, at_least_one: true };
        let LogRead::FromDisk(under_way) = log.reader().read(range, Offset(5)) else {
            panic!("the read should go to disk after a flush")
        };
        log.advance_start_offset(expired_end(&log, Offset(5), 10));
        while let Some(deletion) = SegmentDeletion::plan(&log) {
            deletion.run().unwrap();
            SegmentDeletion::finish(&mut log);
        }
        assert_eq!((dir.recover(5).start_offset().0, dir.files(".log").len() as i64), (start, 5 - start));
        assert_eq!(under_way.run(ReadMode::Blocking).unwrap().records.len() as u64, size);
    }
}

#[test]
fn a_damaged_log_start_offset_is_ignored() {
    let dir = TestDir::new(|_| {});
    let mut log = dir.log();
    append(&mut log, 9, 1);
    log.advance_start_offset(Offset(1));
    flush(&mut log, FlushDepth::Everything);
    assert_eq!(
        fs::read_to_string(dir.path("cleaning-marks")).unwrap(),
        format!("1 0\n{}", records::checksum(b"1 0\n"))
    );
    assert_eq!(dir.recover(9).start_offset(), Offset(1));
    edit_file(&dir.path("cleaning-marks"), |content| content[0] = b'9');
    assert_eq!(dir.recover(9).start_offset(), Offset(0));
}

#[test]
fn a_log_start_offset_from_before_a_truncation_does_not_delete_later_writes() {
    let dir = TestDir::new(|_| {});
    let mut log = dir.log();
    append(&mut log, 9, 1);
    log.advance_start_offset(Offset(8));
    flush(&mut log, FlushDepth::Everything);
    log.truncator(0).truncate_fully_and_start_at(&LogStartSnapshot::default()).unwrap();
    append(&mut log, 3, 1);
    assert_eq!(dir.recover(0).start_offset(), Offset(0));
}

#[test]
fn a_truncation_that_fails_halfway_leaves_no_start_offset_beyond_the_log_end() {
    let truncations: [fn(&mut Log) -> bool; 3] = [
        |log| log.truncator(0).truncate_fully_and_start_at(&LogStartSnapshot::default()).is_ok(),
        |log| log.truncator(0).truncate(Offset(0)).is_ok(),
        |log| log.truncator(0).quarantine_from(Offset(0)).is_ok(),
    ];
    for truncate in truncations {
        let dir = TestDir::new(|config| config.segment_bytes = 1);
        let mut log = dir.log();
        for _ in 0..4 {
            append(&mut log, 1, 1);
        }
        log.advance_start_offset(Offset(4));
        let unremovable = dir.path("00000000000000000001.index");
        // A directory in place of an index file makes removing that segment fail.
        fs::remove_file(&unremovable).unwrap();
        fs::create_dir(&unremovable).unwrap();

        assert!(!truncate(&mut log));
        assert!(log.end_offset() < Offset(4));
        assert_eq!(log.start_offset(), log.end_offset());
    }
}

#[test]
fn a_follower_that_starts_at_its_leaders_log_start_keeps_the_epoch_and_producers_through_a_crash() {
    let leader = TestDir::new(|_| {});
    let follower = TestDir::new(|_| {});
    let mut leader_log = leader.log();
    let mut follower_log = follower.log();
    append(&mut follower_log, 1, 1);
    flush(&mut follower_log, FlushDepth::Everything);
    leader_log.append(batch(5, 1, Some(0)), LeaderEpoch(3), 0).unwrap();
    leader_log.advance_start_offset(Offset(5));
    leader_log.roll_if_expired().unwrap();
    flush(&mut leader_log, FlushDepth::Everything);
    SegmentDeletion::plan(&leader_log).unwrap().run().unwrap();
    SegmentDeletion::finish(&mut leader_log);
    follower_log.truncator(0).truncate_fully_and_start_at(&LogStartLookup::plan(&leader_log).run(0).unwrap()).unwrap();
    let follower_log = follower.recover(0);
    assert_eq!(follower_log.end(), EpochEnd { epoch: Some(LeaderEpoch(3)), end_offset: Offset(5) });
    assert!(matches!(follower_log.check_sequence(batch(5, 1, Some(0)).header(), 0), Ok(SequenceCheck::Duplicate(_))));
}

#[test]
fn a_producer_snapshot_from_before_the_first_segment_is_ignored() {
    let dir = TestDir::new(|config| config.max_index_bytes = 4);
    let mut log = dir.log();
    for sequence in 0..2 {
        log.append(batch(1, 0, Some(sequence)), LeaderEpoch(0), 0).unwrap();
    }
    flush(&mut log, FlushDepth::Everything);
    log.advance_start_offset(Offset(2));
    log.roll_if_expired().unwrap();
    // As on a full disk, the new segment's name is flushed and its snapshot is not written.
    let job = FlushJob::plan(&mut log, FlushDepth::Records, Offset(2), 0).unwrap().unwrap();
    job.run().unwrap().apply(&mut log);
    while let Some(deletion) = SegmentDeletion::plan(&log) {
        deletion.run().unwrap();
        SegmentDeletion::finish(&mut log);
    }
    assert_eq!(dir.files(".snapshot"), ["00000000000000000001.snapshot"]);
    assert_eq!(dir.recover(2).check_sequence(batch(1, 0, Some(2)).header(), 0), Ok(SequenceCheck::UnknownProducer));
}

#[test]
fn the_name_of_an_empty_segment_left_by_a_crash_is_flushed_before_older_segments_are_deleted() {
    let dir = TestDir::new(|_| {});
    let mut log = dir.log();
    append(&mut log, 1, 1);
    flush(&mut log, FlushDepth::Everything);
    assert!(FlushJob::plan(&mut dir.recover(1), FlushDepth::Records, Offset(1), 0).unwrap().is_none());
    log.advance_start_offset(Offset(1));
    log.roll_if_expired().unwrap();
    let recovered = &mut dir.recover(1);
    recovered.advance_start_offset(Offset(1));
    assert!(SegmentDeletion::plan(recovered).is_none(), "a power failure could leave the log with no segment");
    assert!(FlushJob::plan(recovered, FlushDepth::Records, Offset(1), 0).unwrap().is_some());
}

#[test]
fn lowering_the_decompression_limit_leaves_stored_batches_readable() {
    let dir = TestDir::new(|config| config.produce.max_decompressed_bytes = 10);
    let mut log = dir.log();
    log.append(BatchBuilder::default().push(7, None, Some(&[0; 99])).finish(Codec::Zstd, None), LeaderEpoch(0), 0)
        .unwrap();
    assert_eq!(log.reader().find_by_time(7).unwrap().run().unwrap().unwrap().offset, Offset(0));
}

#[test]
fn a_snapshot_from_an_abandoned_flush_is_removed_when_its_records_are_truncated() {
    let dir = TestDir::new(|_| {});
    let mut log = dir.log();
    append(&mut log, 1, 1);
    log.append(batch(1, 0, Some(0)), LeaderEpoch(0), 0).unwrap();
    FlushJob::plan(&mut log, FlushDepth::Closing, Offset(0), 0).unwrap().unwrap().run().unwrap();
    FlushJob::abandon(&mut log);
    log.truncator(0).truncate(Offset(1)).unwrap();
    append(&mut log, 2, 1);
    assert_eq!(dir.recover(0).check_sequence(batch(1, 0, Some(0)).header(), 0), Ok(SequenceCheck::UnknownProducer));
}

#[test]
fn trash_that_could_not_be_removed_is_tried_again_unless_it_is_gone() {
    let dir = TestDir::new(|_| {});
    let (store, _) = dir.store();
    let mut log = store.create(log_name(), dir.config.clone(), None);
    append(&mut log, 1, 1);
    store.delete(&mut log).unwrap();
    let entries = || fs::read_dir(dir.directory.path()).unwrap().map(|entry| entry.unwrap().path());
    let find_trash = || entries().find(|path| path.is_dir()).unwrap();
    let trash = find_trash();
    let aside = dir.directory.path().join("aside");
    // A plain file in place of the folder makes removing it fail.
    fs::rename(&trash, &aside).unwrap();
    fs::write(&trash, "no folder").unwrap();
    store.empty_trash().unwrap_err();
    fs::remove_file(&trash).unwrap();
    fs::rename(&aside, &trash).unwrap();
    store.empty_trash().unwrap();
    assert!(!trash.exists());

    let mut log = store.create(log_name(), dir.config.clone(), None);
    append(&mut log, 1, 1);
    store.delete(&mut log).unwrap();
    fs::remove_dir_all(find_trash()).unwrap();
    store.empty_trash().unwrap();
}
