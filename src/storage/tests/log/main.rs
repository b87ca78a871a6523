//! A log on the real file system: appending, finding, cutting and recovering.

#![allow(clippy::unwrap_used, clippy::disallowed_methods, reason = "these tests damage real files")]

mod damage;
mod memory;
mod transactions;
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

struct TestDir {
    directory: TempDir,
    config: Arc<TopicConfig>,
}

fn log_name() -> LogName {
    LogName { id: PartitionId::new(TopicId(1), 0), topic: "t".into() }
}

/// Records of 100 bytes.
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

fn append(log: &mut Log, batches: i64, records_each: i64) {
    for _ in 0..batches {
        log.append(batch(records_each, log.end_offset().0, None), LeaderEpoch(0), 0).unwrap();
    }
}

fn flush(log: &mut Log, closing: bool) {
    if let Some(job) = log
        .begin_flush(if closing { FlushDepth::Closing } else { FlushDepth::Everything }, log.end_offset(), 0)
        .unwrap()
    {
        log.finish_flush(job.run().unwrap());
    }
    log.clear_tail_cache();
}

fn read_payload(log: &Log, from: i64, until: i64, max_bytes: usize, committed: i64) -> Payload {
    match log
        .read(ReadRange { from: Offset(from), until: Offset(until), max_bytes, at_least_one: true }, Offset(committed))
    {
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
        Self { directory: TempDir::new().unwrap(), config: Arc::new(config) }
    }

    fn log(&self) -> Log {
        Log::new(&LogResources::new(Arc::new(OsDisk)), self.directory.path(), log_name(), self.config.clone())
    }

    fn recover(&self, recovery_point: i64) -> Log {
        let mut log = self.log();
        log.recover(Offset(recovery_point), 0).unwrap();
        log
    }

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

    fn files(&self, extension: &str) -> Vec<String> {
        let names = fs::read_dir(self.path("")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<_> = names.filter(|name| name.ends_with(extension)).collect();
        names.sort();
        names
    }
}

#[test]
fn offset_170413_is_found_in_the_segment_with_base_170410_through_its_index() {
    let disk = TestDir::new(|config| (config.segment_ms, config.index_interval_bytes) = (1_000_000, 0));
    let mut log = disk.log();
    append(&mut log, 10, 17_041);
    for _ in 0..8 {
        log.append(batch(1, 5_000_000, None), LeaderEpoch(0), 0).unwrap();
    }
    flush(&mut log, true);
    assert_eq!(disk.files(".log"), [FIRST_SEGMENT, "00000000000000170410.log"]);
    let position = 3 * batch(1, 0, None).header().size;
    let entry = [3u32.to_be_bytes(), (position as u32).to_be_bytes()].concat();
    assert!(fs::read(disk.path("00000000000000170410.index")).unwrap().chunks(8).any(|each| each == entry));

    // Only a search that goes straight to the indexed position can get past this.
    edit_file(&disk.path("00000000000000170410.log"), |segment| segment[..position].fill(0xff));
    assert_eq!(read(&log, 170_413, 170_418, 1), [170_413]);
}

#[test]
fn a_log_has_no_files_until_its_first_append_and_then_rolls_by_size() {
    let disk = TestDir::new(|config| config.segment_bytes = 1000);
    let mut log = disk.log();
    flush(&mut log, true);
    assert!(!disk.path("").exists());
    append(&mut log, 12, 1);
    assert_eq!(disk.files(".log"), [FIRST_SEGMENT, "00000000000000000005.log", "00000000000000000010.log"]);
    flush(&mut log, false);
    assert_eq!(
        fs::read_to_string(disk.path("leader-epoch-checkpoint")).unwrap(),
        format!("0\n1\n0 0\n#{:08x}\n", records::checksum(b"0\n1\n0 0\n"))
    );
}

#[test]
fn the_tail_comes_from_memory_and_only_committed_ranges_go_to_sendfile() {
    let disk = TestDir::new(|_| {});
    let (mut log, produced) = (disk.log(), batch(500, 0, None));
    let body = produced.parts()[1].as_ptr();
    log.append(produced, LeaderEpoch(0), 0).unwrap();
    assert!(matches!(read_payload(&log, 0, 500, 1, 0).chunks(), [_, Chunk::Memory(bytes)] if bytes.as_ptr() == body));
    log.clear_tail_cache();
    assert!(matches!(read_payload(&log, 0, 500, 1, 499).chunks(), [Chunk::Memory(_)]));
    assert!(matches!(read_payload(&log, 0, 500, 1, 500).chunks(), [Chunk::File(_)]));
    let range = ReadRange { from: Offset(0), until: Offset(500), max_bytes: 1, at_least_one: true };
    let LogRead::FromDisk(cold) = log.read(range, Offset(500)) else { panic!("the tail is gone") };
    assert!(matches!(cold.run(ReadMode::Blocking).unwrap().records.chunks(), [Chunk::File(_)]));
}

#[test]
fn a_large_index_is_bisected_on_disk() {
    let disk = TestDir::new(|config| config.index_interval_bytes = 0);
    let mut log = disk.log();
    append(&mut log, 3000, 2);
    flush(&mut log, true);
    let log = disk.recover(6000);
    for offset in (0..6000).step_by(97) {
        assert_eq!(read(&log, offset, 6000, 1), [offset / 2 * 2]);
        assert_eq!(log.find_by_time(offset / 2 * 2).unwrap().run().unwrap().unwrap().offset, Offset(offset / 2 * 2));
    }
}

#[test]
fn recovery_truncates_a_torn_or_garbled_tail_at_the_last_valid_batch() {
    let size = batch(1, 0, None).header().size;
    type Damage<'a> = &'a dyn Fn(&mut Vec<u8>);
    let damages: [(Damage<'_>, i64); 5] = [
        (&|segment| segment.truncate(10 * size - 1), 9),
        (&|segment| segment.extend([0; 500]), 10),
        (&|segment| segment[7 * size + 100] ^= 1, 7),
        (&|segment| segment[7 * size + 7] ^= 1, 7),
        (&|segment| segment[7 * size + 8] = 0x7f, 7),
    ];
    for (damage, end) in damages {
        let disk = TestDir::new(|config| config.index_interval_bytes = 300);
        append(&mut disk.log(), 10, 1);
        edit_file(&disk.path(FIRST_SEGMENT), damage);
        let mut log = disk.recover(5);
        let whole_batches_follow = end == 7;
        assert_eq!((log.end_offset(), disk.files(".kept").len()), (Offset(end), whole_batches_follow.into()));
        append(&mut log, 1, 1);
        assert_eq!(read(&disk.recover(0), 0, 99, 1 << 20), (0..=end).collect::<Vec<_>>());
    }
}

#[test]
fn recovery_ends_the_log_at_a_hole_in_unflushed_data_and_quarantines_the_later_segments() {
    let disk = TestDir::new(|config| config.segment_bytes = 1000);
    append(&mut disk.log(), 12, 1);
    edit_file(&disk.path(FIRST_SEGMENT), |segment| segment.truncate(segment.len() / 5 * 3));
    assert_eq!((disk.recover(0).end_offset(), disk.files(".log").len()), (Offset(3), 1));
    assert_eq!(disk.files(".kept").len(), 2);
}

#[test]
fn recovery_does_not_let_the_epoch_fall_from_one_segment_to_the_next() {
    let disk = TestDir::new(|config| config.segment_bytes = batch(1, 0, None).header().size as u64);
    append(&mut disk.log(), 3, 1);
    let last_byte_of_epoch = 15;
    edit_file(&disk.path(FIRST_SEGMENT), |content| content[last_byte_of_epoch] = 42);
    assert_eq!(disk.recover(0).end(), EpochEnd { epoch: Some(LeaderEpoch(42)), end_offset: Offset(1) });
}

#[test]
fn lost_and_garbled_indexes_epochs_and_snapshots_are_rebuilt() {
    let disk = TestDir::new(|config| (config.segment_bytes, config.index_interval_bytes) = (1000, 100));
    let mut log = disk.log();
    for sequence in 0..12 {
        log.append(batch(1, sequence.into(), Some(sequence)), LeaderEpoch(sequence / 4), 0).unwrap();
    }
    flush(&mut log, true);
    let derived = [disk.files("index"), disk.files("checkpoint"), disk.files(".snapshot")].concat();
    let contents = || derived.iter().map(|file| fs::read(disk.path(file)).unwrap()).collect::<Vec<_>>();
    let intact = contents();
    for garble in [false, true] {
        for file in derived.iter().map(|file| disk.path(file)) {
            if garble { edit_file(&file, |content| content.fill(0xee)) } else { fs::remove_file(file).unwrap() }
        }
        flush(&mut disk.recover(12), true);
        assert_eq!(contents(), intact);
    }
}

#[test]
fn damage_to_flushed_data_is_quarantined_and_reported_until_the_broker_has_registered() {
    let disk = TestDir::new(|_| {});
    let (store, _) = disk.store();
    let mut log = store.create(log_name(), disk.config.clone(), None);
    append(&mut log, 10, 1);
    flush(&mut log, true);
    store.update_checkpoint(&log, Offset(8));
    store.mark_clean_stop(BrokerEpoch(3)).unwrap();
    assert_eq!(
        fs::read_to_string(disk.directory.path().join("replication-offset-checkpoint")).unwrap(),
        "0\n1\nt 0 8\n"
    );

    let (store, RecoveredLogs { logs, last_shutdown: last_life, losses: shortfalls, .. }) = disk.store();
    assert_eq!((logs[0].0.end_offset(), logs[0].1, shortfalls.len()), (Offset(10), Offset(8), 0));
    assert_eq!(last_life, Some(LastShutdown { epoch: BrokerEpoch(3), kind: ShutdownKind::Clean }));
    store.mark_clean_stop(BrokerEpoch(4)).unwrap();
    edit_file(&disk.path(FIRST_SEGMENT), |segment| segment.fill(0xee));
    let damaged = fs::read(disk.path(FIRST_SEGMENT)).unwrap();
    assert_eq!(disk.store().1.losses[&log_name().id], RecoveryLoss::Lost { expected: Offset(10), found: Offset(0) });
    assert_eq!(fs::read(disk.path(&disk.files(".kept")[0])).unwrap(), damaged);
    let (store, recovered) = disk.store();
    assert_eq!(recovered.losses[&log_name().id], RecoveryLoss::Lost { expected: Offset(8), found: Offset(0) });
    store.mark_running(BrokerEpoch(5)).unwrap();
    assert!(disk.store().1.losses.is_empty());
}

#[test]
fn a_shutdown_marker_is_read_only_once_and_says_how_the_broker_stopped() {
    let disk = TestDir::new(|_| {});
    let ending = || disk.store().1.last_shutdown.map(|life| life.kind);
    disk.store().0.mark_clean_stop(BrokerEpoch(3)).unwrap();
    assert_eq!([ending(), ending()], [Some(ShutdownKind::Clean), None]);
    disk.store().0.mark_running(BrokerEpoch(4)).unwrap();
    let knows_its_mount = floodmark_host::Disk::mount_id(&OsDisk, disk.directory.path()).is_some();
    assert_eq!(
        [ending(), ending()],
        [Some(if knows_its_mount { ShutdownKind::Killed } else { ShutdownKind::Rebooted }), None]
    );
    fs::write(disk.directory.path().join("running"), "5 another-boot\n").unwrap();
    assert_eq!(ending(), Some(ShutdownKind::Rebooted));
}

#[test]
fn a_flush_covers_only_what_was_written_before_it_began() {
    let disk = TestDir::new(|_| {});
    let mut log = disk.log();
    append(&mut log, 10, 1);
    let job = log.begin_flush(FlushDepth::Records, Offset(0), 0).unwrap().unwrap();
    append(&mut log, 1, 1);
    log.finish_flush(job.run().unwrap());
    assert_eq!((log.flushed_records_end(), log.fully_flushed_end()), (Offset(10), Offset(0)));
    log.truncate(Offset(4), 0).unwrap();
    assert_eq!(log.flushed_records_end(), Offset(4));
}

#[test]
fn a_pending_sendfile_range_is_revoked_when_committed_records_are_truncated() {
    let disk = TestDir::new(|_| {});
    let mut log = disk.log();
    append(&mut log, 1, 500);
    log.clear_tail_cache();
    let waiting = read_payload(&log, 0, 500, 1, 500);
    log.revoke_sendfile_ranges();
    log.truncate(Offset(0), 0).unwrap();
    append(&mut log, 1, 500);
    log.clear_tail_cache();
    assert!(waiting.to_bytes().is_err() && read_payload(&log, 0, 500, 1, 500).to_bytes().is_ok());
}

#[test]
fn old_data_is_verified_before_it_goes_to_sendfile_and_a_read_stops_short_of_damage() {
    let disk = TestDir::new(|_| {});
    let (mut log, size) = (disk.log(), batch(500, 0, None).header().size);
    append(&mut log, 8, 500);
    flush(&mut log, true);
    edit_file(&disk.path(FIRST_SEGMENT), |segment| segment[5 * size + 1000] ^= 1);
    let mut log = disk.recover(4000);
    assert!(
        matches!(read_payload(&log, 0, 4000, 1 << 20, 4000).chunks(), [Chunk::File(range)] if range.len == 5 * size)
    );
    let range = ReadRange { from: Offset(2500), until: Offset(4000), max_bytes: 1 << 20, at_least_one: true };
    assert!(
        matches!(log.read(range, Offset(4000)), LogRead::FromDisk(read) if read.run(ReadMode::Blocking).is_err_and(|error| error.is_damage()))
    );
    log.quarantine_from(Offset(2500), 0).unwrap();
    assert_eq!((log.end_offset(), disk.files(".kept").len()), (Offset(0), 1));
}

#[test]
fn damage_below_the_recovery_point_that_is_met_while_rebuilding_does_not_keep_the_log_from_opening() {
    let disk = TestDir::new(|config| config.segment_bytes = 1000);
    let mut log = disk.log();
    append(&mut log, 12, 1);
    flush(&mut log, false);
    edit_file(&disk.path(FIRST_SEGMENT), |segment| segment[batch(1, 0, None).header().size + 16] ^= 1);
    let log = disk.recover(12);
    assert_eq!((log.end_offset(), log.first_damage().unwrap().offsets), (Offset(12), Offset(1)..Offset(2)));
}

#[test]
fn a_well_formed_but_wrong_leader_epoch_checkpoint_is_rebuilt() {
    for wrong in ["0\n2\n1 0\n3 900\n", "0\n2\n1 0\n7 5\n", "0\n2\n1 0\n3 4\n"] {
        let disk = TestDir::new(|_| {});
        let mut log = disk.log();
        [1, 3].into_iter().for_each(|epoch| drop(log.append(batch(5, 0, None), LeaderEpoch(epoch), 0)));
        flush(&mut log, true);
        fs::write(disk.path("leader-epoch-checkpoint"), wrong).unwrap();
        let log = disk.recover(10);
        assert_eq!([4, 5, 9].map(|offset| log.epoch_at(Offset(offset)).unwrap().0), [1, 3, 3]);
    }
}

#[test]
fn a_log_whose_topic_id_differs_from_the_checkpoint_is_quarantined_and_reported() {
    let disk = TestDir::new(|_| {});
    let (store, _) = disk.store();
    let mut log = store.create(log_name(), disk.config.clone(), None);
    append(&mut log, 1, 1);
    flush(&mut log, true);
    store.update_checkpoint(&log, Offset(1));
    store.mark_clean_stop(BrokerEpoch(3)).unwrap();
    edit_file(&disk.path("partition.metadata"), |content| content[22..40].fill(b'x'));
    let (_, recovered) = disk.store();
    assert!(recovered.logs.is_empty() && recovered.losses.contains_key(&log_name().id));
    assert!(disk.directory.path().join("0.stray").join(FIRST_SEGMENT).exists());
}

#[test]
fn a_deleted_log_is_removed_even_after_a_crash_and_nothing_else_is() {
    let disk = TestDir::new(|_| {});
    fs::create_dir(disk.directory.path().join("notes.to-delete")).unwrap();
    let (store, _) = disk.store();
    let mut log = store.create(log_name(), disk.config.clone(), None);
    append(&mut log, 1, 1);
    store.delete(&mut log).unwrap();
    disk.store().0.empty_trash().unwrap();
    let entries = fs::read_dir(disk.directory.path()).unwrap().map(|entry| entry.unwrap().path());
    assert_eq!(
        entries.filter(|path| path.is_dir()).collect::<Vec<_>>(),
        [disk.directory.path().join("notes.to-delete")]
    );
}

#[derive(Clone, Debug)]
enum LogOperation {
    Append { records: i64, timestamp: i64, is_new_epoch: bool },
    Truncate(prop::sample::Index),
    Flush { closing: bool },
    Crash,
}

fn operations() -> impl Strategy<Value = Vec<LogOperation>> {
    let append = (1..4i64, 0..50i64, prop::bool::weighted(0.2));
    let step = prop_oneof![
        8 => append.prop_map(|(records, timestamp, is_new_epoch)| LogOperation::Append { records, timestamp, is_new_epoch }),
        1 => any::<prop::sample::Index>().prop_map(LogOperation::Truncate),
        1 => any::<bool>().prop_map(|closing| LogOperation::Flush { closing }),
        1 => Just(LogOperation::Crash),
    ];
    prop::collection::vec(step, 1..60)
}

/// Everything that can be asked of `log` agrees with a plain list of its batches.
fn check_against(log: &Log, model: &[records::BatchHeader]) {
    let end = model.last().map_or(0, |last| last.end_offset().0);
    assert_eq!(log.end(), EpochEnd { epoch: model.last().map(|last| last.leader_epoch), end_offset: Offset(end) });
    for (at, header) in model.iter().enumerate() {
        let (base, last) = (header.base_offset.0, header.last_offset().0);
        assert_eq!(
            (read(log, last, end, 1), read(log, base, last + 1, 9999), read(log, base, last, 9999)),
            (vec![base], vec![base], vec![])
        );
        assert_eq!(log.epoch_at(header.last_offset()), Some(header.leader_epoch));
        let is_remembered = log.check_sequence(header, 0) == Ok(SequenceCheck::Duplicate(header.into()));
        assert_eq!(is_remembered, at + 5 >= model.len());
    }
    for time in (0..55).step_by(6) {
        let found = log.find_by_time(time).and_then(|lookup| lookup.run().unwrap()).map(|found| found.offset);
        assert_eq!(found, model.iter().find(|header| header.max_timestamp >= time).map(|header| header.base_offset));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn indexes_epochs_and_producers_follow_the_log_through_cuts_and_crashes(steps in operations()) {
        let disk = TestDir::new(|config| (config.segment_bytes, config.index_interval_bytes) = (2500, 400));
        let (mut log, mut model, mut epoch) = (disk.log(), Vec::new(), LeaderEpoch(0));
        for step in steps {
            match step {
                LogOperation::Append { records, timestamp, is_new_epoch } => {
                    epoch.0 += i32::from(is_new_epoch);
                    let mut batch = batch(records, timestamp, Some(log.end_offset().0 as i32));
                    batch.assign_offset_and_epoch(log.end_offset(), epoch);
                    model.push(*batch.header());
                    log.append(batch, epoch, 0).unwrap();
                }
                LogOperation::Truncate(at) => {
                    let cut = Offset(at.index(log.end_offset().0 as usize + 1) as i64);
                    model.retain(|header| header.last_offset() < cut);
                    log.truncate(cut, 0).unwrap();
                }
                LogOperation::Flush { closing } => flush(&mut log, closing),
                LogOperation::Crash if log.has_directory() => log = disk.recover(log.fully_flushed_end().0),
                LogOperation::Crash => {}
            }
            check_against(&log, &model);
        }
    }
}

fn compact_all(log: &mut Log, key_bytes: usize, now_ms: i64) -> usize {
    flush(log, false);
    let plan = |log: &Log| {
        log.plan_compaction(
            CompactionBounds { high_watermark: log.end_offset(), compacted_by_all: log.compacted_end() },
            now_ms,
        )
    };
    let mut passes = 0;
    while let Some(mut pass) = plan(log) {
        pass.build_offset_map(key_bytes, 7, &|| true).unwrap();
        while !pass.is_done() {
            if let Some(rewritten) = pass.rewrite_next(&|| true).unwrap() {
                rewritten.commit().and_then(|()| rewritten.swap()).unwrap();
                log.replace_segments(&rewritten);
            }
        }
        log.finish_compaction(&pass);
        passes += 1;
    }
    flush(log, false);
    passes
}

/// An offset, a timestamp, a key, a value, and the value of a header.
type RecordFields = (i64, i64, Vec<u8>, Option<Vec<u8>>, Option<Vec<u8>>);

fn all_records(log: &Log) -> Vec<RecordFields> {
    let (mut records, mut from) = (Vec::new(), log.start_offset().0);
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

/// Each batch has a segment to itself.
fn compacted_dir(min_dirty_ratio: f64, min_lag_ms: i64) -> TestDir {
    let rules = CompactionRules { min_dirty_ratio, min_lag_ms, max_lag_ms: i64::MAX, delete_retention_ms: 100 };
    TestDir::new(|config| (config.compaction, config.max_index_bytes) = (Some(rules), 4))
}

fn append_keyed(log: &mut Log, time: i64, codec: Codec, updates: &[(&[u8], Option<&[u8]>)]) {
    let mut builder = BatchBuilder::default();
    for (at, &(key, value)) in (0..).zip(updates) {
        builder.push_with_headers(time - at, Some(key), value, &[(b"h", value)]);
    }
    log.append(builder.finish(codec, None), LeaderEpoch(time as i32 / 1000), 0).unwrap();
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    /// Empty keys and values stay apart from null ones, and with room for three keys it takes many passes.
    #[test]
    fn compaction_keeps_exactly_the_last_record_of_each_key_in_any_amount_of_memory(
        batches in prop::collection::vec((0..5usize, prop::collection::vec((0..9usize, 0..4usize), 1..6)), 1..12),
        key_bytes in prop::sample::select(vec![0, 1 << 20]),
    ) {
        let disk = compacted_dir(0.0, 0);
        let mut log = disk.log();
        for (at, (codec, updates)) in (1..).zip(&batches) {
            let updates = updates.iter().map(|&(key, value)| (&b"12345678"[..key], b"vv".get(..value)));
            append_keyed(&mut log, 400 * at, Codec::ALL[*codec], &Vec::from_iter(updates));
        }
        append_keyed(&mut log, 9000, Codec::None, &[(b"active", Some(b""))]);
        let written = all_records(&log);
        let mut expected = written.clone();
        expected.retain(|kept| written.iter().all(|later| later.0 <= kept.0 || later.2 != kept.2));
        compact_all(&mut log, key_bytes, 0);
        prop_assert_eq!(&all_records(&log), &expected);

        let mut log = disk.recover(0);
        compact_all(&mut log, key_bytes, 99);
        prop_assert_eq!(&all_records(&log), &expected);
        compact_all(&mut log, key_bytes, 100);
        expected.retain(|kept| kept.3.is_some());
        prop_assert_eq!(&all_records(&disk.recover(log.end_offset().0)), &expected);
        for (_, time, ..) in &written {
            let found = log.find_by_time(*time).and_then(|lookup| lookup.run().unwrap()).map(|found| found.offset.0);
            prop_assert_eq!(found, expected.iter().find(|kept| kept.1 >= *time).map(|kept| kept.0));
        }
    }
}

#[test]
fn compaction_waits_for_the_min_dirty_ratio_and_the_min_lag() {
    let disk = compacted_dir(0.4, 500);
    let mut log = disk.log();
    [b"a", b"b", b"c", b"a"].iter().for_each(|key| append_keyed(&mut log, 100, Codec::None, &[(*key, Some(b"v"))]));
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
        let disk = TestDir::new(|config| (config.retention, config.max_index_bytes) = (Some(retention), 4));
        let mut log = disk.log();
        append(&mut log, 5, 1);
        flush(&mut log, false);
        let range = ReadRange { from: Offset(0), until: Offset(5), max_bytes: 1000, at_least_one: true };
        let LogRead::FromDisk(under_way) = log.read(range, Offset(5)) else { panic!("it is not in memory") };
        log.advance_start_offset(log.expired_end(Offset(5), 10));
        while let Some(removal) = log.begin_segment_deletion() {
            removal.run().unwrap();
            log.finish_segment_deletion();
        }
        assert_eq!((disk.recover(5).start_offset().0, disk.files(".log").len() as i64), (start, 5 - start));
        assert_eq!(under_way.run(ReadMode::Blocking).unwrap().records.len() as u64, size);
    }
}

#[test]
fn a_damaged_log_start_offset_is_ignored() {
    let disk = TestDir::new(|_| {});
    let mut log = disk.log();
    append(&mut log, 9, 1);
    log.advance_start_offset(Offset(1));
    flush(&mut log, false);
    assert_eq!(
        fs::read_to_string(disk.path("cleaning-marks")).unwrap(),
        format!("1 0\n{}", records::checksum(b"1 0\n"))
    );
    assert_eq!(disk.recover(9).start_offset(), Offset(1));
    edit_file(&disk.path("cleaning-marks"), |content| content[0] = b'9');
    assert_eq!(disk.recover(9).start_offset(), Offset(0));
}

#[test]
fn a_log_start_offset_from_before_a_truncation_does_not_delete_later_writes() {
    let disk = TestDir::new(|_| {});
    let mut log = disk.log();
    append(&mut log, 9, 1);
    log.advance_start_offset(Offset(8));
    flush(&mut log, false);
    log.truncate_fully_and_start_at(&LogStartSnapshot::default(), 0).unwrap();
    append(&mut log, 3, 1);
    assert_eq!(disk.recover(0).start_offset(), Offset(0));
}

#[test]
fn a_truncation_that_fails_halfway_leaves_no_start_offset_beyond_the_log_end() {
    let cuts: [fn(&mut Log) -> bool; 3] = [
        |log| log.truncate_fully_and_start_at(&LogStartSnapshot::default(), 0).is_ok(),
        |log| log.truncate(Offset(0), 0).is_ok(),
        |log| log.quarantine_from(Offset(0), 0).is_ok(),
    ];
    for cut in cuts {
        let disk = TestDir::new(|config| config.segment_bytes = 1);
        let mut log = disk.log();
        (0..4).for_each(|_| append(&mut log, 1, 1));
        log.advance_start_offset(Offset(4));
        let stubborn = disk.path("00000000000000000001.index");
        drop(fs::remove_file(&stubborn));
        fs::create_dir(&stubborn).unwrap();

        assert!(!cut(&mut log));
        assert!(log.end_offset() < Offset(4));
        assert_eq!(log.start_offset(), log.end_offset());
    }
}

#[test]
fn a_follower_that_starts_at_its_leaders_log_start_keeps_the_epoch_and_producers_through_a_crash() {
    let (leader, follower) = (TestDir::new(|_| {}), TestDir::new(|_| {}));
    let (mut source, mut copy) = (leader.log(), follower.log());
    append(&mut copy, 1, 1);
    flush(&mut copy, false);
    source.append(batch(5, 1, Some(0)), LeaderEpoch(3), 0).unwrap();
    source.advance_start_offset(Offset(5));
    source.roll_if_expired().unwrap();
    flush(&mut source, false);
    source.begin_segment_deletion().unwrap().run().unwrap();
    source.finish_segment_deletion();
    copy.truncate_fully_and_start_at(&source.plan_log_start_snapshot().run(0).unwrap(), 0).unwrap();
    let copy = follower.recover(0);
    assert_eq!(copy.end(), EpochEnd { epoch: Some(LeaderEpoch(3)), end_offset: Offset(5) });
    assert!(matches!(copy.check_sequence(batch(5, 1, Some(0)).header(), 0), Ok(SequenceCheck::Duplicate(_))));
}

#[test]
fn a_producer_snapshot_from_before_the_first_segment_is_ignored() {
    let disk = TestDir::new(|config| config.max_index_bytes = 4);
    let mut log = disk.log();
    for sequence in 0..2 {
        log.append(batch(1, 0, Some(sequence)), LeaderEpoch(0), 0).unwrap();
    }
    flush(&mut log, false);
    log.advance_start_offset(Offset(2));
    log.roll_if_expired().unwrap();
    // As on a full disk, the new segment's name is synced and its snapshot is not written.
    let job = log.begin_flush(FlushDepth::Records, Offset(2), 0).unwrap().unwrap();
    log.finish_flush(job.run().unwrap());
    while let Some(removal) = log.begin_segment_deletion() {
        removal.run().unwrap();
        log.finish_segment_deletion();
    }
    assert_eq!(disk.files(".snapshot"), ["00000000000000000001.snapshot"]);
    assert_eq!(disk.recover(2).check_sequence(batch(1, 0, Some(2)).header(), 0), Ok(SequenceCheck::UnknownProducer));
}

#[test]
fn the_name_of_an_empty_segment_left_by_a_crash_is_flushed_before_older_segments_are_deleted() {
    let disk = TestDir::new(|_| {});
    let mut log = disk.log();
    append(&mut log, 1, 1);
    flush(&mut log, false);
    assert!(disk.recover(1).begin_flush(FlushDepth::Records, Offset(1), 0).unwrap().is_none());
    log.advance_start_offset(Offset(1));
    log.roll_if_expired().unwrap();
    let recovered = &mut disk.recover(1);
    recovered.advance_start_offset(Offset(1));
    assert!(recovered.begin_segment_deletion().is_none(), "a power cut could leave the log with no segment");
    assert!(recovered.begin_flush(FlushDepth::Records, Offset(1), 0).unwrap().is_some());
}

#[test]
fn lowering_the_decompression_limit_leaves_stored_batches_readable() {
    let disk = TestDir::new(|config| config.produce.max_decompressed_bytes = 10);
    let mut log = disk.log();
    log.append(BatchBuilder::default().push(7, None, Some(&[0; 99])).finish(Codec::Zstd, None), LeaderEpoch(0), 0)
        .unwrap();
    assert_eq!(log.find_by_time(7).unwrap().run().unwrap().unwrap().offset, Offset(0));
}

#[test]
fn a_snapshot_from_an_abandoned_flush_is_removed_when_its_records_are_truncated() {
    let disk = TestDir::new(|_| {});
    let mut log = disk.log();
    append(&mut log, 1, 1);
    log.append(batch(1, 0, Some(0)), LeaderEpoch(0), 0).unwrap();
    log.begin_flush(FlushDepth::Closing, Offset(0), 0).unwrap().unwrap().run().unwrap();
    log.abandon_flush();
    log.truncate(Offset(1), 0).unwrap();
    append(&mut log, 2, 1);
    assert_eq!(disk.recover(0).check_sequence(batch(1, 0, Some(0)).header(), 0), Ok(SequenceCheck::UnknownProducer));
}

#[test]
fn trash_that_could_not_be_removed_is_tried_again_unless_it_is_gone() {
    let disk = TestDir::new(|_| {});
    let (store, _) = disk.store();
    let mut log = store.create(log_name(), disk.config.clone(), None);
    append(&mut log, 1, 1);
    store.delete(&mut log).unwrap();
    let entries = || fs::read_dir(disk.directory.path()).unwrap().map(|entry| entry.unwrap().path());
    let find_trash = || entries().find(|path| path.is_dir()).unwrap();
    let (trash, aside) = (find_trash(), disk.directory.path().join("aside"));
    fs::rename(&trash, &aside).and_then(|()| fs::write(&trash, "no folder")).unwrap();
    store.empty_trash().unwrap_err();
    fs::remove_file(&trash).and_then(|()| fs::rename(&aside, &trash)).unwrap();
    store.empty_trash().unwrap();
    assert!(!trash.exists());

    let mut log = store.create(log_name(), disk.config.clone(), None);
    append(&mut log, 1, 1);
    store.delete(&mut log).unwrap();
    fs::remove_dir_all(find_trash()).unwrap();
    store.empty_trash().unwrap();
}
