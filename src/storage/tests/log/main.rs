//! A log on the real file system: appending, finding, cutting and recovering.

#![allow(clippy::unwrap_used, clippy::disallowed_methods, reason = "these tests damage real files")]

mod damage;
mod memory;
mod transactions;
mod write_back;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_config::{CompactionRules, Retention, TopicConfig};
use floodmark_host::os::OsDisk;
use floodmark_host::{Chunk, Payload};
use floodmark_storage::*;
use floodmark_wire::records::{Batch, BatchBuilder, Batches, Codec, Sequenced};
use floodmark_wire::*;
use proptest::prelude::*;
use tempfile::TempDir;

const FIRST_SEGMENT: &str = "00000000000000000000.log";

struct Disk {
    directory: TempDir,
    config: Arc<TopicConfig>,
}

fn name() -> LogName {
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
        sequence.map(|base_sequence| Sequenced { id: ProducerId(7), epoch: ProducerEpoch(0), base_sequence }),
    )
}

fn append(log: &mut Log, batches: i64, records_each: i64) {
    for _ in 0..batches {
        log.append(batch(records_each, log.end_offset().0, None), LeaderEpoch(0), 0).unwrap();
    }
}

fn sync(log: &mut Log, closing: bool) {
    if let Some(job) =
        log.begin_sync(if closing { Depth::Closing } else { Depth::Everything }, log.end_offset(), 0).unwrap()
    {
        log.finish_sync(job.run().unwrap());
    }
    log.drop_tail();
}

fn read_payload(log: &Log, from: i64, until: i64, max_bytes: usize, committed: i64) -> Payload {
    match log
        .read(ReadRange { from: Offset(from), until: Offset(until), max_bytes, at_least_one: true }, Offset(committed))
    {
        Read::Ready(fetched) => fetched.records,
        Read::FromDisk(read) => read.run(Access::CachedOnly).or_else(|_| read.run(Access::Blocking)).unwrap().records,
    }
}

/// The base offset of each batch that one read returns.
fn read(log: &Log, from: i64, until: i64, max_bytes: usize) -> Vec<i64> {
    Batches(read_payload(log, from, until, max_bytes, 0).to_bytes().unwrap())
        .map(|batch| batch.unwrap().header().base_offset.0)
        .collect()
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut content = fs::read(path).unwrap();
    change(&mut content);
    fs::write(path, content).unwrap();
}

impl Disk {
    fn new(change: impl FnOnce(&mut TopicConfig)) -> Self {
        let mut config = TopicConfig::default();
        change(&mut config);
        Self { directory: TempDir::new().unwrap(), config: Arc::new(config) }
    }

    fn log(&self) -> Log {
        Log::new(&Resources::new(Arc::new(OsDisk)), self.directory.path(), name(), self.config.clone())
    }

    fn recover(&self, recovery_point: i64) -> Log {
        let mut log = self.log();
        log.recover(Offset(recovery_point), 0).unwrap();
        log
    }

    fn store(&self) -> (LogStore, Recovered) {
        LogStore::open(
            Resources::new(Arc::new(OsDisk)),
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
    let disk = Disk::new(|config| (config.segment_ms, config.index_interval_bytes) = (1_000_000, 0));
    let mut log = disk.log();
    append(&mut log, 10, 17_041);
    for _ in 0..8 {
        log.append(batch(1, 5_000_000, None), LeaderEpoch(0), 0).unwrap();
    }
    sync(&mut log, true);
    assert_eq!(disk.files(".log"), [FIRST_SEGMENT, "00000000000000170410.log"]);
    let position = 3 * batch(1, 0, None).header().size;
    let entry = [3u32.to_be_bytes(), (position as u32).to_be_bytes()].concat();
    assert!(fs::read(disk.path("00000000000000170410.index")).unwrap().chunks(8).any(|each| each == entry));

    // Only a search that goes straight to the indexed position can get past this.
    edit(&disk.path("00000000000000170410.log"), |segment| segment[..position].fill(0xff));
    assert_eq!(read(&log, 170_413, 170_418, 1), [170_413]);
}

#[test]
fn a_log_has_no_files_until_its_first_append_and_then_rolls_by_size() {
    let disk = Disk::new(|config| config.segment_bytes = 1000);
    let mut log = disk.log();
    sync(&mut log, true);
    assert!(!disk.path("").exists());
    append(&mut log, 12, 1);
    assert_eq!(disk.files(".log"), [FIRST_SEGMENT, "00000000000000000005.log", "00000000000000000010.log"]);
    sync(&mut log, false);
    assert_eq!(
        fs::read_to_string(disk.path("leader-epoch-checkpoint")).unwrap(),
        format!("0\n1\n0 0\n#{:08x}\n", records::checksum(b"0\n1\n0 0\n"))
    );
}

#[test]
fn the_tail_comes_from_memory_and_only_committed_ranges_go_to_sendfile() {
    let disk = Disk::new(|_| {});
    let (mut log, produced) = (disk.log(), batch(500, 0, None));
    let body = produced.parts()[1].as_ptr();
    log.append(produced, LeaderEpoch(0), 0).unwrap();
    assert!(matches!(read_payload(&log, 0, 500, 1, 0).chunks(), [_, Chunk::Memory(bytes)] if bytes.as_ptr() == body));
    log.drop_tail();
    assert!(matches!(read_payload(&log, 0, 500, 1, 499).chunks(), [Chunk::Memory(_)]));
    assert!(matches!(read_payload(&log, 0, 500, 1, 500).chunks(), [Chunk::File(_)]));
    let range = ReadRange { from: Offset(0), until: Offset(500), max_bytes: 1, at_least_one: true };
    let Read::FromDisk(cold) = log.read(range, Offset(500)) else { panic!("the tail is gone") };
    assert!(matches!(cold.run(Access::Blocking).unwrap().records.chunks(), [Chunk::File(_)]));
}

#[test]
fn a_large_index_is_bisected_on_disk() {
    let disk = Disk::new(|config| config.index_interval_bytes = 0);
    let mut log = disk.log();
    append(&mut log, 3000, 2);
    sync(&mut log, true);
    let log = disk.recover(6000);
    for offset in (0..6000).step_by(97) {
        assert_eq!(read(&log, offset, 6000, 1), [offset / 2 * 2]);
        assert_eq!(log.find_by_time(offset / 2 * 2).unwrap().run().unwrap().unwrap().offset, Offset(offset / 2 * 2));
    }
}

#[test]
fn recovery_cuts_a_torn_or_garbled_tail_at_the_last_whole_batch() {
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
        let disk = Disk::new(|config| config.index_interval_bytes = 300);
        append(&mut disk.log(), 10, 1);
        edit(&disk.path(FIRST_SEGMENT), damage);
        let mut log = disk.recover(5);
        let whole_batches_follow = end == 7;
        assert_eq!((log.end_offset(), disk.files(".kept").len()), (Offset(end), whole_batches_follow.into()));
        append(&mut log, 1, 1);
        assert_eq!(read(&disk.recover(0), 0, 99, 1 << 20), (0..=end).collect::<Vec<_>>());
    }
}

#[test]
fn recovery_ends_the_log_at_a_hole_in_what_was_never_synced_and_keeps_the_later_segments_aside() {
    let disk = Disk::new(|config| config.segment_bytes = 1000);
    append(&mut disk.log(), 12, 1);
    edit(&disk.path(FIRST_SEGMENT), |segment| segment.truncate(segment.len() / 5 * 3));
    assert_eq!((disk.recover(0).end_offset(), disk.files(".log").len()), (Offset(3), 1));
    assert_eq!(disk.files(".kept").len(), 2);
}

#[test]
fn recovery_does_not_let_the_epoch_fall_from_one_segment_to_the_next() {
    let disk = Disk::new(|config| config.segment_bytes = batch(1, 0, None).header().size as u64);
    append(&mut disk.log(), 3, 1);
    let last_byte_of_epoch = 15;
    edit(&disk.path(FIRST_SEGMENT), |content| content[last_byte_of_epoch] = 42);
    assert_eq!(disk.recover(0).end(), EpochEnd { epoch: Some(LeaderEpoch(42)), end_offset: Offset(1) });
}

#[test]
fn lost_and_garbled_indexes_epochs_and_snapshots_are_rebuilt() {
    let disk = Disk::new(|config| (config.segment_bytes, config.index_interval_bytes) = (1000, 100));
    let mut log = disk.log();
    for sequence in 0..12 {
        log.append(batch(1, sequence.into(), Some(sequence)), LeaderEpoch(sequence / 4), 0).unwrap();
    }
    sync(&mut log, true);
    let derived = [disk.files("index"), disk.files("checkpoint"), disk.files(".snapshot")].concat();
    let contents = || derived.iter().map(|file| fs::read(disk.path(file)).unwrap()).collect::<Vec<_>>();
    let intact = contents();
    for garble in [false, true] {
        for file in derived.iter().map(|file| disk.path(file)) {
            if garble { edit(&file, |content| content.fill(0xee)) } else { fs::remove_file(file).unwrap() }
        }
        sync(&mut disk.recover(12), true);
        assert_eq!(contents(), intact);
    }
}

#[test]
fn damage_to_synced_data_is_kept_aside_and_reported_until_the_controller_has_heard() {
    let disk = Disk::new(|_| {});
    let (store, _) = disk.store();
    let mut log = store.create(name(), disk.config.clone(), None);
    append(&mut log, 10, 1);
    sync(&mut log, true);
    store.note_checkpoint(&log, Offset(8));
    store.mark_clean_stop(BrokerEpoch(3)).unwrap();
    assert_eq!(
        fs::read_to_string(disk.directory.path().join("replication-offset-checkpoint")).unwrap(),
        "0\n1\nt 0 8\n"
    );

    let (store, Recovered { logs, last_life, shortfalls, .. }) = disk.store();
    assert_eq!((logs[0].0.end_offset(), logs[0].1, shortfalls.len()), (Offset(10), Offset(8), 0));
    assert_eq!(last_life, Some(LastLife { epoch: BrokerEpoch(3), ending: Ending::Clean }));
    store.mark_clean_stop(BrokerEpoch(4)).unwrap();
    edit(&disk.path(FIRST_SEGMENT), |segment| segment.fill(0xee));
    let damaged = fs::read(disk.path(FIRST_SEGMENT)).unwrap();
    assert_eq!(disk.store().1.shortfalls[&name().id], Shortfall::Lost { expected: Offset(10), found: Offset(0) });
    assert_eq!(fs::read(disk.path(&disk.files(".kept")[0])).unwrap(), damaged);
    let (store, recovered) = disk.store();
    assert_eq!(recovered.shortfalls[&name().id], Shortfall::Lost { expected: Offset(8), found: Offset(0) });
    store.mark_running(BrokerEpoch(5)).unwrap();
    assert!(disk.store().1.shortfalls.is_empty());
}

#[test]
fn the_mark_of_the_last_life_counts_once_and_says_how_it_ended() {
    let disk = Disk::new(|_| {});
    let ending = || disk.store().1.last_life.map(|life| life.ending);
    disk.store().0.mark_clean_stop(BrokerEpoch(3)).unwrap();
    assert_eq!([ending(), ending()], [Some(Ending::Clean), None]);
    disk.store().0.mark_running(BrokerEpoch(4)).unwrap();
    let knows_its_mount = floodmark_host::Disk::mount_id(&OsDisk, disk.directory.path()).is_some();
    assert_eq!([ending(), ending()], [Some(if knows_its_mount { Ending::Killed } else { Ending::Rebooted }), None]);
    fs::write(disk.directory.path().join("running"), "5 another-boot\n").unwrap();
    assert_eq!(ending(), Some(Ending::Rebooted));
}

#[test]
fn a_sync_vouches_only_for_what_was_written_before_it_began() {
    let disk = Disk::new(|_| {});
    let mut log = disk.log();
    append(&mut log, 10, 1);
    let job = log.begin_sync(Depth::Records, Offset(0), 0).unwrap().unwrap();
    append(&mut log, 1, 1);
    log.finish_sync(job.run().unwrap());
    assert_eq!((log.synced_records_end(), log.fully_synced_end()), (Offset(10), Offset(0)));
    log.truncate(Offset(4), 0).unwrap();
    assert_eq!(log.synced_records_end(), Offset(4));
}

#[test]
fn a_range_that_waits_to_be_sent_is_void_once_committed_records_are_cut() {
    let disk = Disk::new(|_| {});
    let mut log = disk.log();
    append(&mut log, 1, 500);
    log.drop_tail();
    let waiting = read_payload(&log, 0, 500, 1, 500);
    log.recall_committed();
    log.truncate(Offset(0), 0).unwrap();
    append(&mut log, 1, 500);
    log.drop_tail();
    assert!(waiting.to_bytes().is_err() && read_payload(&log, 0, 500, 1, 500).to_bytes().is_ok());
}

#[test]
fn old_data_is_verified_before_it_goes_to_sendfile_and_a_read_stops_short_of_damage() {
    let disk = Disk::new(|_| {});
    let (mut log, size) = (disk.log(), batch(500, 0, None).header().size);
    append(&mut log, 8, 500);
    sync(&mut log, true);
    edit(&disk.path(FIRST_SEGMENT), |segment| segment[5 * size + 1000] ^= 1);
    let mut log = disk.recover(4000);
    assert!(
        matches!(read_payload(&log, 0, 4000, 1 << 20, 4000).chunks(), [Chunk::File(range)] if range.len == 5 * size)
    );
    let range = ReadRange { from: Offset(2500), until: Offset(4000), max_bytes: 1 << 20, at_least_one: true };
    assert!(
        matches!(log.read(range, Offset(4000)), Read::FromDisk(read) if read.run(Access::Blocking).is_err_and(|error| error.is_damage()))
    );
    log.set_aside_from(Offset(2500), 0).unwrap();
    assert_eq!((log.end_offset(), disk.files(".kept").len()), (Offset(0), 1));
}

#[test]
fn damage_below_the_recovery_point_that_is_met_while_rebuilding_does_not_keep_the_log_from_opening() {
    let disk = Disk::new(|config| config.segment_bytes = 1000);
    let mut log = disk.log();
    append(&mut log, 12, 1);
    sync(&mut log, false);
    edit(&disk.path(FIRST_SEGMENT), |segment| segment[batch(1, 0, None).header().size + 16] ^= 1);
    let log = disk.recover(12);
    assert_eq!((log.end_offset(), log.first_damage().unwrap().offsets), (Offset(12), Offset(1)..Offset(2)));
}

#[test]
fn a_file_of_epochs_that_is_well_formed_and_wrong_is_rebuilt() {
    for wrong in ["0\n2\n1 0\n3 900\n", "0\n2\n1 0\n7 5\n", "0\n2\n1 0\n3 4\n"] {
        let disk = Disk::new(|_| {});
        let mut log = disk.log();
        [1, 3].into_iter().for_each(|epoch| drop(log.append(batch(5, 0, None), LeaderEpoch(epoch), 0)));
        sync(&mut log, true);
        fs::write(disk.path("leader-epoch-checkpoint"), wrong).unwrap();
        let log = disk.recover(10);
        assert_eq!([4, 5, 9].map(|offset| log.epoch_at(Offset(offset)).unwrap().0), [1, 3, 3]);
    }
}

#[test]
fn a_log_with_another_topics_id_than_the_checkpoint_has_is_set_aside_and_reported() {
    let disk = Disk::new(|_| {});
    let (store, _) = disk.store();
    let mut log = store.create(name(), disk.config.clone(), None);
    append(&mut log, 1, 1);
    sync(&mut log, true);
    store.note_checkpoint(&log, Offset(1));
    store.mark_clean_stop(BrokerEpoch(3)).unwrap();
    edit(&disk.path("partition.metadata"), |content| content[22..40].fill(b'x'));
    let (_, recovered) = disk.store();
    assert!(recovered.logs.is_empty() && recovered.shortfalls.contains_key(&name().id));
    assert!(disk.directory.path().join("0.stray").join(FIRST_SEGMENT).exists());
}

#[test]
fn a_deleted_log_is_removed_even_after_a_crash_and_nothing_else_is() {
    let disk = Disk::new(|_| {});
    fs::create_dir(disk.directory.path().join("notes.to-delete")).unwrap();
    let (store, _) = disk.store();
    let mut log = store.create(name(), disk.config.clone(), None);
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
enum Step {
    Append { records: i64, timestamp: i64, is_new_epoch: bool },
    Truncate(prop::sample::Index),
    Sync { closing: bool },
    Crash,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let append = (1..4i64, 0..50i64, prop::bool::weighted(0.2));
    let step = prop_oneof![
        8 => append.prop_map(|(records, timestamp, is_new_epoch)| Step::Append { records, timestamp, is_new_epoch }),
        1 => any::<prop::sample::Index>().prop_map(Step::Truncate),
        1 => any::<bool>().prop_map(|closing| Step::Sync { closing }),
        1 => Just(Step::Crash),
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
        let is_remembered = log.check_sequence(header, 0) == Ok(Sequence::Duplicate(header.into()));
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
    fn indexes_epochs_and_producers_follow_the_log_through_cuts_and_crashes(steps in steps()) {
        let disk = Disk::new(|config| (config.segment_bytes, config.index_interval_bytes) = (2500, 400));
        let (mut log, mut model, mut epoch) = (disk.log(), Vec::new(), LeaderEpoch(0));
        for step in steps {
            match step {
                Step::Append { records, timestamp, is_new_epoch } => {
                    epoch.0 += i32::from(is_new_epoch);
                    let mut batch = batch(records, timestamp, Some(log.end_offset().0 as i32));
                    batch.stamp(log.end_offset(), epoch);
                    model.push(*batch.header());
                    log.append(batch, epoch, 0).unwrap();
                }
                Step::Truncate(at) => {
                    let cut = Offset(at.index(log.end_offset().0 as usize + 1) as i64);
                    model.retain(|header| header.last_offset() < cut);
                    log.truncate(cut, 0).unwrap();
                }
                Step::Sync { closing } => sync(&mut log, closing),
                Step::Crash if log.has_directory() => log = disk.recover(log.fully_synced_end().0),
                Step::Crash => {}
            }
            check_against(&log, &model);
        }
    }
}

fn compact_all(log: &mut Log, key_bytes: usize, now_ms: i64) -> usize {
    sync(log, false);
    let plan = |log: &Log| {
        log.plan_compaction(
            CompactionBounds { high_watermark: log.end_offset(), compacted_by_all: log.compacted_end() },
            now_ms,
        )
    };
    let mut passes = 0;
    while let Some(mut pass) = plan(log) {
        pass.note_keys(key_bytes, 7, &|| true).unwrap();
        while !pass.is_done() {
            if let Some(rewritten) = pass.rewrite_next(&|| true).unwrap() {
                rewritten.decide().and_then(|()| rewritten.swap()).unwrap();
                log.adopt(&rewritten);
            }
        }
        log.finish_compaction(&pass);
        passes += 1;
    }
    sync(log, false);
    passes
}

/// An offset, a timestamp, a key, a value, and the value of a header.
type Kept = (i64, i64, Vec<u8>, Option<Vec<u8>>, Option<Vec<u8>>);

fn all_records(log: &Log) -> Vec<Kept> {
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
fn compacted_disk(min_dirty_ratio: f64, min_lag_ms: i64) -> Disk {
    let rules = CompactionRules { min_dirty_ratio, min_lag_ms, max_lag_ms: i64::MAX, tombstone_ms: 100 };
    Disk::new(|config| (config.compaction, config.max_index_bytes) = (Some(rules), 4))
}

fn put(log: &mut Log, time: i64, codec: Codec, updates: &[(&[u8], Option<&[u8]>)]) {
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
        let disk = compacted_disk(0.0, 0);
        let mut log = disk.log();
        for (at, (codec, updates)) in (1..).zip(&batches) {
            let updates = updates.iter().map(|&(key, value)| (&b"12345678"[..key], b"vv".get(..value)));
            put(&mut log, 400 * at, Codec::ALL[*codec], &Vec::from_iter(updates));
        }
        put(&mut log, 9000, Codec::None, &[(b"active", Some(b""))]);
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
fn compaction_waits_for_enough_that_is_new_and_for_that_to_be_old_enough() {
    let disk = compacted_disk(0.4, 500);
    let mut log = disk.log();
    [b"a", b"b", b"c", b"a"].iter().for_each(|key| put(&mut log, 100, Codec::None, &[(*key, Some(b"v"))]));
    assert_eq!([599, 600].map(|now_ms| compact_all(&mut log, 1000, now_ms)), [0, 1]);
    let passes = [b"b", b"c", b"d"].map(|key| {
        put(&mut log, 100, Codec::None, &[(key, Some(b"v"))]);
        compact_all(&mut log, 1000, 600)
    });
    assert_eq!((passes, all_records(&log).len()), ([0, 0, 1], 4));
}

#[test]
fn retention_deletes_whole_segments_by_size_or_age_and_a_read_under_way_still_ends() {
    let size = batch(1, 0, None).header().size as u64;
    for (retention, start) in [
        (Retention { max_bytes: Some(2 * size - 1), max_age_ms: None }, 3),
        (Retention { max_bytes: None, max_age_ms: Some(8) }, 2),
    ] {
        let disk = Disk::new(|config| (config.retention, config.max_index_bytes) = (Some(retention), 4));
        let mut log = disk.log();
        append(&mut log, 5, 1);
        sync(&mut log, false);
        let range = ReadRange { from: Offset(0), until: Offset(5), max_bytes: 1000, at_least_one: true };
        let Read::FromDisk(under_way) = log.read(range, Offset(5)) else { panic!("it is not in memory") };
        log.raise_start(log.expired_end(Offset(5), 10));
        while let Some(removal) = log.begin_removal() {
            removal.run().unwrap();
            log.finish_removal();
        }
        assert_eq!((disk.recover(5).start_offset().0, disk.files(".log").len() as i64), (start, 5 - start));
        assert_eq!(under_way.run(Access::Blocking).unwrap().records.len() as u64, size);
    }
}

#[test]
fn a_damaged_start_is_not_believed() {
    let disk = Disk::new(|_| {});
    let mut log = disk.log();
    append(&mut log, 9, 1);
    log.raise_start(Offset(1));
    sync(&mut log, false);
    assert_eq!(
        fs::read_to_string(disk.path("cleaning-marks")).unwrap(),
        format!("1 0\n{}", records::checksum(b"1 0\n"))
    );
    assert_eq!(disk.recover(9).start_offset(), Offset(1));
    edit(&disk.path("cleaning-marks"), |content| content[0] = b'9');
    assert_eq!(disk.recover(9).start_offset(), Offset(0));
}

#[test]
fn a_start_from_before_a_cut_does_not_delete_what_is_written_afterwards() {
    let disk = Disk::new(|_| {});
    let mut log = disk.log();
    append(&mut log, 9, 1);
    log.raise_start(Offset(8));
    sync(&mut log, false);
    log.restart_at(&Origin::default(), 0).unwrap();
    append(&mut log, 3, 1);
    assert_eq!(disk.recover(0).start_offset(), Offset(0));
}

#[test]
fn a_cut_that_fails_halfway_leaves_no_start_beyond_the_end() {
    let cuts: [fn(&mut Log) -> bool; 3] = [
        |log| log.restart_at(&Origin::default(), 0).is_ok(),
        |log| log.truncate(Offset(0), 0).is_ok(),
        |log| log.set_aside_from(Offset(0), 0).is_ok(),
    ];
    for cut in cuts {
        let disk = Disk::new(|config| config.segment_bytes = 1);
        let mut log = disk.log();
        (0..4).for_each(|_| append(&mut log, 1, 1));
        log.raise_start(Offset(4));
        let stubborn = disk.path("00000000000000000001.index");
        drop(fs::remove_file(&stubborn));
        fs::create_dir(&stubborn).unwrap();

        assert!(!cut(&mut log));
        assert!(log.end_offset() < Offset(4));
        assert_eq!(log.start_offset(), log.end_offset());
    }
}

#[test]
fn a_copy_that_begins_at_its_leaders_start_knows_what_came_before_even_if_it_crashes_at_once() {
    let (leader, follower) = (Disk::new(|_| {}), Disk::new(|_| {}));
    let (mut source, mut copy) = (leader.log(), follower.log());
    append(&mut copy, 1, 1);
    sync(&mut copy, false);
    source.append(batch(5, 1, Some(0)), LeaderEpoch(3), 0).unwrap();
    source.raise_start(Offset(5));
    source.roll_if_spent().unwrap();
    sync(&mut source, false);
    source.begin_removal().unwrap().run().unwrap();
    source.finish_removal();
    copy.restart_at(&source.plan_origin().run(0).unwrap(), 0).unwrap();
    let copy = follower.recover(0);
    assert_eq!(copy.end(), EpochEnd { epoch: Some(LeaderEpoch(3)), end_offset: Offset(5) });
    assert!(matches!(copy.check_sequence(batch(5, 1, Some(0)).header(), 0), Ok(Sequence::Duplicate(_))));
}

#[test]
fn a_snapshot_from_before_deleted_batches_is_not_believed() {
    let disk = Disk::new(|config| config.max_index_bytes = 4);
    let mut log = disk.log();
    for sequence in 0..2 {
        log.append(batch(1, 0, Some(sequence)), LeaderEpoch(0), 0).unwrap();
    }
    sync(&mut log, false);
    log.raise_start(Offset(2));
    log.roll_if_spent().unwrap();
    // As on a full disk, the new segment's name is synced and its snapshot is not written.
    let job = log.begin_sync(Depth::Records, Offset(2), 0).unwrap().unwrap();
    log.finish_sync(job.run().unwrap());
    while let Some(removal) = log.begin_removal() {
        removal.run().unwrap();
        log.finish_removal();
    }
    assert_eq!(disk.files(".snapshot"), ["00000000000000000001.snapshot"]);
    assert_eq!(disk.recover(2).check_sequence(batch(1, 0, Some(2)).header(), 0), Ok(Sequence::Unknown));
}

#[test]
fn the_name_of_an_empty_segment_that_a_crash_left_is_synced_before_it_counts() {
    let disk = Disk::new(|_| {});
    let mut log = disk.log();
    append(&mut log, 1, 1);
    sync(&mut log, false);
    assert!(disk.recover(1).begin_sync(Depth::Records, Offset(1), 0).unwrap().is_none());
    log.raise_start(Offset(1));
    log.roll_if_spent().unwrap();
    let recovered = &mut disk.recover(1);
    recovered.raise_start(Offset(1));
    assert!(recovered.begin_removal().is_none(), "a power cut could leave the log with no segment");
    assert!(recovered.begin_sync(Depth::Records, Offset(1), 0).unwrap().is_some());
}

#[test]
fn a_lowered_limit_does_not_make_damage_of_what_was_once_accepted() {
    let disk = Disk::new(|config| config.produce.max_decompressed_bytes = 10);
    let mut log = disk.log();
    log.append(BatchBuilder::default().push(7, None, Some(&[0; 99])).finish(Codec::Zstd, None), LeaderEpoch(0), 0)
        .unwrap();
    assert_eq!(log.find_by_time(7).unwrap().run().unwrap().unwrap().offset, Offset(0));
}

#[test]
fn a_snapshot_from_an_abandoned_sync_goes_with_the_records_that_it_describes() {
    let disk = Disk::new(|_| {});
    let mut log = disk.log();
    append(&mut log, 1, 1);
    log.append(batch(1, 0, Some(0)), LeaderEpoch(0), 0).unwrap();
    log.begin_sync(Depth::Closing, Offset(0), 0).unwrap().unwrap().run().unwrap();
    log.abandon_sync();
    log.truncate(Offset(1), 0).unwrap();
    append(&mut log, 2, 1);
    assert_eq!(disk.recover(0).check_sequence(batch(1, 0, Some(0)).header(), 0), Ok(Sequence::Unknown));
}

#[test]
fn trash_that_could_not_be_removed_is_tried_again_unless_it_is_gone() {
    let disk = Disk::new(|_| {});
    let (store, _) = disk.store();
    let mut log = store.create(name(), disk.config.clone(), None);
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

    let mut log = store.create(name(), disk.config.clone(), None);
    append(&mut log, 1, 1);
    store.delete(&mut log).unwrap();
    fs::remove_dir_all(find_trash()).unwrap();
    store.empty_trash().unwrap();
}
