//! Reading and replaying a stored write-ahead log.

use floodmark_host::DiskResult;

use super::*;

/// A node wrote this file. It holds the records `a`, `b` and `c` of `t-0`, each in a frame of its own, and between `b`
/// and `c` a record of a topic that was then deleted.
const SAMPLE: &[u8] = include_bytes!("../../../../tests/data/format-3.wal");

/// Opens a directory that holds nothing but `file` as its write-ahead log, and returns each log's name and end offset.
fn replay(file: &[u8]) -> Vec<(String, i64)> {
    let dir = TestDir::new(|_| ());
    let path = dir.directory.path().join("00000000000000000001.wal");
    fs::write(&path, file).unwrap();
    let (_, recovered) = dir.store();
    assert!(!path.exists());
    recovered.logs.iter().map(|(log, _)| (log.name().to_string(), log.end_offset().0)).collect()
}

fn is_damaged(file: &[u8]) -> bool {
    let mut contents = WalContents::default();
    contents.add_file(&[file, &[0; 2000]].concat());
    contents.is_damaged
}

#[test]
fn a_stored_write_ahead_log_is_replayed_without_its_deleted_topic() {
    assert_eq!(replay(SAMPLE), [("t-0".to_owned(), 3)]);
    assert_eq!(replay(&SAMPLE[..SAMPLE.len() - 5]), [("t-0".to_owned(), 2)]);
}

#[test]
fn a_flipped_bit_in_any_frame_but_the_last_is_damage_and_a_torn_tail_never_is() {
    let frame_bytes = |start: usize| 20 + u32::from_be_bytes(*SAMPLE[start..].first_chunk().unwrap()) as usize;
    let frame_starts =
        std::iter::successors(Some(0), |&start| Some(start + frame_bytes(start)).filter(|&next| next < SAMPLE.len()));
    let last_frame = frame_starts.last().unwrap();
    for position in 0..SAMPLE.len() {
        let mut flipped = SAMPLE.to_vec();
        flipped[position] ^= 1;
        assert_eq!(is_damaged(&flipped), position < last_frame, "a flip at {position}");
        assert!(!is_damaged(&SAMPLE[..position]), "a tear at {position}");
    }
}

/// A broker's two data directories, of which only the first is in use at the start.
struct TwoDirectories {
    root: TempDir,
    boots: u32,
}

impl TwoDirectories {
    /// Directories that have lost power. Five records of `t-0` were acknowledged, and all but the first `flushed` of
    /// them are only in the write-ahead log.
    fn after_power_loss(flushed: i64) -> Self {
        let mut directories = Self { root: TempDir::new().unwrap(), boots: 0 };
        for directory in [directories.path("a"), directories.path("b")] {
            fs::create_dir(&directory).unwrap();
            fs::write(directory.join("meta.properties"), "").unwrap();
        }
        let (store, _) = directories.boot();
        let mut log = store.create(log_name(), Arc::default(), Some(&directories.path("a")));
        append(&mut log, flushed, 1);
        flush(&mut log, FlushDepth::Everything);
        store.update_checkpoint(&log, Offset(flushed));
        store.save_checkpoints().unwrap();
        store.wals().for_each(|(_, wal)| wal.commit().unwrap());
        store.roll_wals().unwrap();
        store.trim_wals().unwrap();
        let flushed_bytes = log.size_bytes() as usize;
        append(&mut log, 5 - flushed, 1);
        store.wals().for_each(|(_, wal)| wal.commit().unwrap());
        log.collect_wal_commits();
        assert_eq!(log.flushed_records_end(), Offset(5));
        store.update_commit_point(&log, Offset(5));
        edit_file(&directories.path("a/t-0").join(FIRST_SEGMENT), |segment| segment.truncate(flushed_bytes));
        directories
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    /// Starts the broker on a machine that has just booted.
    fn boot(&mut self) -> (LogStore, RecoveredLogs) {
        let (store, recovered) = self.boot_without_registering();
        store.mark_running(BrokerEpoch(self.boots.into())).unwrap();
        (store, recovered)
    }

    fn boot_without_registering(&mut self) -> (LogStore, RecoveredLogs) {
        self.boot_with(&["a", "b"]).unwrap()
    }

    fn boot_with(&mut self, log_dirs: &[&str]) -> DiskResult<(LogStore, RecoveredLogs)> {
        self.boots += 1;
        let resources = LogResources::with_wal(Arc::new(OsDisk), 1 << 20, Default::default());
        let paths = Vec::from_iter(log_dirs.iter().map(|name| self.path(name)));
        let boot_id = Some(self.boots.to_string());
        LogStore::open(resources, &paths, &[], &Arc::default(), boot_id, self.boots as i64 * 1000)
    }
}

fn offsets_of_only_log(recovered: &RecoveredLogs) -> Vec<i64> {
    let [(log, _)] = &recovered.logs[..] else { panic!("there are {} logs", recovered.logs.len()) };
    read(log, 0, 99, 1 << 20)
}

#[test]
fn records_follow_a_folder_that_is_moved_to_another_directory_after_a_power_loss() {
    for flushed in [0, 2] {
        let mut directories = TwoDirectories::after_power_loss(flushed);
        directories.rename("a/t-0", "b/t-0");
        let (store, recovered) = directories.boot();
        assert_eq!(offsets_of_only_log(&recovered), [0, 1, 2, 3, 4]);
        assert_eq!(recovered.logs[0].0.data_directory(), directories.path("b"));
        assert!(store.strays().is_empty());
    }
}

#[test]
fn records_wait_in_quarantine_until_their_missing_folder_is_put_back() {
    for destination in ["a/t-0", "b/t-0"] {
        let mut directories = TwoDirectories::after_power_loss(2);
        directories.rename("a/t-0", "elsewhere");
        for _ in 0..2 {
            let (store, recovered) = directories.boot();
            assert!(recovered.logs.is_empty());
            let reasons = Vec::from_iter(store.strays().into_iter().map(|stray| stray.reason));
            assert_eq!(reasons, [Some(StrayReason::MissingFolders)]);
        }
        directories.rename("elsewhere", destination);
        let (store, recovered) = directories.boot();
        assert_eq!(offsets_of_only_log(&recovered), [0, 1, 2, 3, 4]);
        assert!(store.strays().is_empty());
    }
}

#[test]
fn quarantined_records_are_not_replayed_into_a_log_that_was_fetched_anew() {
    let mut directories = TwoDirectories::after_power_loss(2);
    directories.rename("a/t-0", "elsewhere");
    let (store, _) = directories.boot();
    let mut log = store.create(log_name(), Arc::default(), Some(&directories.path("a")));
    append(&mut log, 2, 1);
    flush(&mut log, FlushDepth::Everything);
    store.update_checkpoint(&log, Offset(2));
    store.mark_clean_stop(BrokerEpoch(2)).unwrap();
    directories.rename("a/t-0", "b/t-0");
    let (_, recovered) = directories.boot();
    assert_eq!(offsets_of_only_log(&recovered), [0, 1]);
}

#[test]
fn quarantined_records_are_restored_after_a_startup_that_did_not_register() {
    let mut directories = TwoDirectories::after_power_loss(2);
    directories.rename("a/t-0", "elsewhere");
    directories.boot_without_registering();
    directories.rename("elsewhere", "a/t-0");
    assert_eq!(offsets_of_only_log(&directories.boot().1), [0, 1, 2, 3, 4]);
}

#[test]
fn records_stay_in_quarantine_while_their_moved_folder_lacks_its_segment() {
    let mut directories = TwoDirectories::after_power_loss(2);
    let segment = format!("b/t-0/{FIRST_SEGMENT}");
    directories.rename("a/t-0", "b/t-0");
    directories.rename(&segment, "elsewhere");
    for _ in 0..2 {
        assert_eq!(directories.boot_without_registering().0.strays().len(), 1);
    }
    directories.rename("elsewhere", &segment);
    assert_eq!(offsets_of_only_log(&directories.boot().1), [0, 1, 2, 3, 4]);
}

#[test]
fn a_moved_folder_is_refused_after_a_power_loss_until_its_directory_is_back() {
    let mut directories = TwoDirectories::after_power_loss(2);
    directories.rename("a/t-0", "b/t-0");
    directories.rename("a", "unmounted");
    directories.rename("b", "remounted");
    fs::create_dir(directories.path("a")).unwrap();
    for log_dirs in [&["remounted"][..], &["a", "remounted"]] {
        let error = directories.boot_with(log_dirs).err().expect("the broker has started without three records");
        assert!(error.to_string().contains(&format!("was at {}, ", directories.path("a").display())), "{error}");
    }
    let (_, recovered) = directories.boot_with(&["unmounted", "remounted"]).unwrap();
    assert_eq!(offsets_of_only_log(&recovered), [0, 1, 2, 3, 4]);
}

#[test]
fn a_folder_is_refused_in_a_new_directory_and_after_an_interrupted_startup() {
    let mut directories = TwoDirectories::after_power_loss(2);
    fs::remove_file(directories.path("b/running")).unwrap();
    fs::create_dir(directories.path("c")).unwrap();
    directories.rename("a/t-0", "c/t-0");
    assert!(directories.boot_with(&["c", "b"]).is_err());
}

#[test]
fn a_directory_can_be_dropped_after_a_power_loss_if_no_folder_has_left_it() {
    let mut directories = TwoDirectories::after_power_loss(2);
    fs::write(directories.path("a/heapdump-1"), "").unwrap();
    fs::create_dir(directories.path("a/new-0")).unwrap();
    assert_eq!(offsets_of_only_log(&directories.boot_with(&["a"]).unwrap().1), [0, 1, 2, 3, 4]);
}

#[test]
fn a_moved_folder_is_accepted_without_its_directory_if_the_list_is_removed_but_not_if_it_is_damaged() {
    let mut directories = TwoDirectories::after_power_loss(2);
    directories.rename("a/t-0", "b/t-0");
    fs::write(directories.path("b/log-dirs"), "1 0\n/a\n/b\n").unwrap();
    let error = directories.boot_with(&["b"]).err().expect("the broker has started without three records");
    assert!(error.to_string().contains("the file log-dirs is damaged"), "{error}");

    fs::remove_file(directories.path("b/log-dirs")).unwrap();
    let (_, recovered) = directories.boot_with(&["b"]).unwrap();
    assert_eq!(offsets_of_only_log(&recovered), [0, 1]);
    assert_eq!(recovered.moved_logs.len(), 1);
}

#[test]
fn a_damaged_list_refuses_nothing_if_no_folder_was_moved() {
    let mut directories = TwoDirectories::after_power_loss(2);
    fs::write(directories.path("b/log-dirs"), "").unwrap();
    assert_eq!(offsets_of_only_log(&directories.boot().1), [0, 1, 2, 3, 4]);
}

#[test]
fn a_list_from_before_the_last_incarnation_refuses_nothing() {
    let mut directories = TwoDirectories::after_power_loss(2);
    let (store, _) = directories.boot_with(&["a"]).unwrap();
    store.mark_running(BrokerEpoch(2)).unwrap();
    directories.rename("a/t-0", "b/t-0");
    assert_eq!(offsets_of_only_log(&directories.boot().1), [0, 1, 2, 3, 4]);
}
