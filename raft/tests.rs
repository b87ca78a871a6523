//! Tests of a single voter on real files: openraft's storage suite, recovery from damage, and the stored format.

#![allow(clippy::disallowed_methods, reason = "these tests damage real files")]

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{FatalSignal, os};
use openraft::StorageError;
use openraft::storage::RaftLogStorage;
use openraft::testing::log::{StoreBuilder, Suite};
use parking_lot::Mutex;
use tempfile::TempDir;

use super::*;
use crate::format::{AppliedState, LogId, MapSnapshot, QuorumMembers, RaftEntry, RaftPayload, Vote};
use crate::journal::JournalOperation;
use crate::log_store::RaftLogStore;
use crate::state_machine::MapStateMachine;

const VOTER: VoterId = VoterId { node: 1, directory: 7 };

impl From<u64> for VoterId {
    fn from(node: u64) -> Self {
        Self { node: node as i32, directory: 0 }
    }
}

/// The map as a subscriber sees it, and the version at which it was last reset.
#[derive(Default)]
struct RecordingSubscriber(Mutex<(MemoryStore, u64)>);

impl MapSubscriber for RecordingSubscriber {
    fn reset(&self, version: u64, records: &[KeyChange]) -> Result<(), String> {
        *self.0.lock() = (MemoryStore::default(), version);
        self.apply(&ChangeBatch { base_version: 0, changes: records.to_vec() })
    }

    fn apply(&self, batch: &ChangeBatch) -> Result<(), String> {
        self.0.lock().0.apply(&batch.changes).map_err(|error| error.to_string())
    }

    fn records(&self) -> Vec<KeyChange> {
        self.0.lock().0.records().unwrap()
    }
}

struct DisconnectedTransport;

#[async_trait::async_trait]
impl RaftTransport for DisconnectedTransport {
    async fn call(&self, _: VoterId, _: &str, _: Vec<u8>) -> std::io::Result<Vec<u8>> {
        Err(std::io::ErrorKind::NotConnected.into())
    }
}

struct OnDiskStoreBuilder;

impl StoreBuilder<Types, RaftLogStore, MapStateMachine, TempDir> for OnDiskStoreBuilder {
    async fn build(&self) -> Result<(TempDir, RaftLogStore, MapStateMachine), StorageError<Types>> {
        let directory = TempDir::new().unwrap();
        let options = options(directory.path(), Arc::default());
        let files = files::open(&os::current(), &options, &Default::default()).unwrap();
        let stores = instance::RaftStores::open(&os::current(), &options, files, Default::default()).unwrap();
        Ok((directory, stores.log, stores.state_machine))
    }
}

#[tokio::test]
async fn openrafts_storage_suite_passes() {
    let environment = runtime::RuntimeEnvironment {
        host: os::current(),
        election_timeout_min: Duration::ZERO,
        vote_timeout: Duration::ZERO,
    };
    runtime::ENVIRONMENT.scope(environment, Suite::test_all(OnDiskStoreBuilder)).await.unwrap();
}

fn options(directory: &Path, subscriber: Arc<RecordingSubscriber>) -> QuorumOptions {
    QuorumOptions {
        voter: VOTER,
        directory: directory.to_owned(),
        serials_file: directory.join("serials"),
        has_been_in_cluster: false,
        is_only_initial_voter: true,
        lease: Duration::from_millis(60),
        snapshot_bytes: 5000,
        open_store: Box::new(SledStore::open),
        transport: Arc::new(DisconnectedTransport),
        subscriber,
        fatal: FatalSignal::default(),
    }
}

async fn start(directory: &Path) -> Result<(Quorum, Arc<RecordingSubscriber>), QuorumError> {
    let subscriber = Arc::new(RecordingSubscriber::default());
    let quorum = Quorum::start(&os::current(), options(directory, subscriber.clone())).await?;
    if quorum.status().borrow().voters.is_empty() {
        quorum.initialize([(VOTER, String::new())].into()).await?;
    }
    quorum.status().wait_until(|status| status.leader.is_some()).await;
    quorum.catch_up_as_leader().await?;
    Ok((quorum, subscriber))
}

/// The batch that takes the map from `version` to the next one, by adding a key.
fn put(version: u64) -> ChangeBatch {
    ChangeBatch {
        base_version: version,
        changes: vec![KeyChange { key: version.to_be_bytes().to_vec().into(), value: Some("x".into()) }],
    }
}

/// Runs a sole voter that writes `versions`. Returns the version that it started from without replay.
async fn run_voter(directory: &Path, versions: std::ops::Range<u64>) -> u64 {
    let (quorum, subscriber) = start(directory).await.unwrap();
    let expected: Vec<_> = (0..versions.start).flat_map(|version| put(version).changes).collect();
    assert_eq!(subscriber.0.lock().0.records().unwrap(), expected);
    for version in versions {
        quorum.commit(put(version)).await.unwrap();
    }
    quorum.stop().await.unwrap();
    subscriber.0.lock().1
}

fn copy_folder(from: &Path, to: &Path) {
    // The destination may not exist yet.
    let _ = fs::remove_dir_all(to);
    assert!(std::process::Command::new("cp").arg("-R").args([from, to]).status().unwrap().success());
}

#[tokio::test]
async fn the_map_comes_back_whole_with_sled_deleted_stale_or_corrupt() {
    let temporary = TempDir::new().unwrap();
    let directory = temporary.path().join("quorum");
    let old_sled = temporary.path().join("old");
    let sled = directory.join("sled");
    run_voter(&directory, 0..5).await;
    copy_folder(&sled, &old_sled);
    assert_eq!(run_voter(&directory, 5..10).await, 5, "an intact store needs no replay");

    copy_folder(&old_sled, &sled);
    assert_eq!(run_voter(&directory, 10..300).await, 5, "a stale store is caught up from the journal");
    assert!(fs::metadata(directory.join("journal")).unwrap().len() < 5000, "the log has been purged");
    copy_folder(&old_sled, &sled);
    assert!(run_voter(&directory, 300..305).await > 200, "a store from before the snapshot is replaced");

    fs::remove_dir_all(&sled).unwrap();
    run_voter(&directory, 305..310).await;
    for file in ["db", "conf", "seal"] {
        let garbled: Vec<u8> = fs::read(sled.join(file)).unwrap().iter().map(|byte| byte ^ 0x55).collect();
        fs::write(sled.join(file), garbled).unwrap();
        run_voter(&directory, 310..310).await;
    }
}

#[tokio::test]
async fn a_batch_decided_on_a_stale_version_is_skipped() {
    let directory = TempDir::new().unwrap();
    let (quorum, subscriber) = start(directory.path()).await.unwrap();
    quorum.commit(put(0)).await.unwrap();
    assert!(quorum.commit(ChangeBatch { base_version: 0, ..put(1) }).await.is_err());
    assert_eq!(subscriber.0.lock().0.records().unwrap(), put(0).changes);
}

#[tokio::test]
async fn a_torn_journal_is_truncated_and_a_damaged_one_is_refused() {
    let directory = TempDir::new().unwrap();
    let journal = directory.path().join("journal");
    run_voter(directory.path(), 0..3).await;
    let torn = format::frame(&vec![JournalOperation::Truncate(0)]);
    fs::write(&journal, [&fs::read(&journal).unwrap(), &torn[..torn.len() - 1]].concat()).unwrap();
    run_voter(directory.path(), 3..4).await;

    let mut damaged = fs::read(&journal).unwrap();
    damaged[20] ^= 1;
    fs::write(&journal, &damaged).unwrap();
    let error = start(directory.path()).await.err().unwrap().to_string();
    assert!(error.contains("journal: it is damaged at byte 8"), "{error}");
    assert_eq!(fs::read(&journal).unwrap(), damaged);
}

#[tokio::test]
async fn a_voter_whose_journal_is_zeroed_or_gone_does_not_start_as_its_old_self() {
    let directory = TempDir::new().unwrap();
    let journal = directory.path().join("journal");
    run_voter(directory.path(), 0..300).await;
    let refusal = async || start(directory.path()).await.err().unwrap().to_string();
    fs::write(&journal, b"FMQJ\0\0\0\x02").unwrap();
    assert!(refusal().await.contains("has format 2"));
    fs::write(&journal, [0; 4096]).unwrap();
    assert!(refusal().await.contains("it is damaged at byte 0"));
    fs::remove_file(&journal).unwrap();
    assert!(refusal().await.contains("its quorum files are gone"));
}

#[tokio::test]
async fn a_flipped_bit_in_the_last_frame_is_no_torn_write_even_without_the_serials() {
    let directory = TempDir::new().unwrap();
    let journal = directory.path().join("journal");
    run_voter(directory.path(), 0..3).await;
    fs::remove_file(directory.path().join("serials")).unwrap();
    let mut damaged = fs::read(&journal).unwrap();
    *damaged.last_mut().unwrap() ^= 1;
    fs::write(&journal, &damaged).unwrap();
    let error = start(directory.path()).await.err().unwrap().to_string();
    assert!(error.contains("a bit has flipped"), "{error}");
}

#[tokio::test]
async fn the_whole_map_is_salvaged_from_sled_once_the_journal_and_the_snapshot_are_gone() {
    let directory = TempDir::new().unwrap();
    run_voter(directory.path(), 0..300).await;
    for name in ["journal", "snapshot"] {
        fs::remove_file(directory.path().join(name)).unwrap();
    }
    let open_store: OpenStore = Box::new(SledStore::open);
    let salvaged = Backup::salvage(&os::OsDisk, directory.path(), &open_store).unwrap();
    assert_eq!(salvaged.records, Vec::from_iter((0..300).flat_map(|version| put(version).changes)));
}

#[tokio::test]
async fn every_write_after_a_failed_one_gives_the_first_cause() {
    let (directory, mut log_store, _) = OnDiskStoreBuilder.build().await.unwrap();
    directory.close().unwrap();
    log_store.purge(LogId { term: 1, leader: VOTER, index: 0 }.into()).await.unwrap();
    let first = log_store.truncate_after(None).await.unwrap_err().to_string();
    assert!(first.contains("journal.tmp"), "{first}");
    assert_eq!(log_store.truncate_after(None).await.unwrap_err().to_string(), first);
}

#[test]
fn the_stored_bytes_never_change() {
    let id = LogId { term: 2, leader: VOTER, index: 3 };
    let members = QuorumMembers { voters: vec![[VOTER].into()], addresses: [(VOTER, "a".into())].into() };
    let records = vec![KeyChange { key: "k".into(), value: Some("v".into()) }];
    let operations = vec![
        JournalOperation::Vote(Vote { term: 2, candidate: VOTER, is_committed: true }),
        JournalOperation::Append(RaftEntry { id, payload: RaftPayload::Members(members.clone()) }),
        JournalOperation::Append(RaftEntry {
            id,
            payload: RaftPayload::Batch(ChangeBatch { base_version: 9, changes: records.clone() }),
        }),
        JournalOperation::Truncate(4),
        JournalOperation::Purge(id),
    ];
    let pinned = b"\x05\0\x02\x02\x07\x01\x01\x02\x02\x07\x03\x01\x01\x01\x02\x07\x01\x02\x07\x01a\
        \x01\x02\x02\x07\x03\x02\x09\x01\x01k\x01\x01v\x02\x04\x03\x02\x02\x07\x03";
    assert_eq!(format::encode(&operations), pinned);
    let applied = AppliedState { last_applied: Some(id), members_since: None, members, version: 9 };
    let pinned = b"\0\x01\x02\x02\x07\x03\0\x01\x01\x02\x07\x01\x02\x07\x01a\x09\x01\x01k\x01\x01v";
    assert_eq!(format::encode(&MapSnapshot::V1 { applied, records }), pinned);
    let operations = [
        JournalOperation::Serial(9),
        JournalOperation::Owner(VOTER),
        JournalOperation::Quorum(QuorumId { restored_ms: 1, random: 3 }),
    ];
    assert_eq!(format::encode(&operations), [4, 9, 5, 2, 7, 6, 2, 3]);
    assert_eq!(format::encode(&RaftPayload::Blank), [0]);
    assert!(journal::encode_file(&[]).starts_with(b"FMQJ\0\0\0\x01\0\0\0\x01"));
    assert_eq!(format::frame(&()), [0, 0, 0, 0, 0x48, 0x67, 0x4b, 0xc7, 0, 0, 0, 0]);
}
