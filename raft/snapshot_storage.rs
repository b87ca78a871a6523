//! The applied map on disk: the snapshot file, and the store that spares a start its replay. Every call may block.
//!
//! The store is written only with a snapshot and at the close, so that no failover waits for it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use floodmark_host::{DiskError, DiskResult, Host};
use parking_lot::Mutex;

use crate::format::{self, AppliedState, LogId, MapSnapshot};
use crate::journal::JournalContent;
use crate::{AppliedStore, KeyChange, SNAPSHOT_FILE, VoterId};

/// The store's first key. It holds the voter that the store belongs to, and the [`Applied`] that it reflects.
const APPLIED_STATE_KEY: &[u8] = &[0];
const RECORD_PREFIX: &[u8] = &[1];

pub struct SnapshotStorage {
    pub host: Host,
    voter: VoterId,
    /// `None` once it is closed, or has failed.
    store: Mutex<Option<Box<dyn AppliedStore>>>,
    /// What the store lacks, and where that leads.
    pending_changes: Mutex<Option<(AppliedState, Vec<KeyChange>)>>,
    snapshot_path: PathBuf,
    /// The size of the records in the newest snapshot.
    snapshot_bytes: AtomicU64,
    /// Held while that file is read or written.
    snapshot_file: Mutex<SnapshotFile>,
}

struct SnapshotFile {
    /// The index that the file reaches.
    index: Option<u64>,
    /// Once the storage is closed, its folder may be another voter's.
    is_closed: bool,
}

impl SnapshotStorage {
    /// Also returns the map to start from: the store's if `journal` can carry on from there, or else the snapshot's.
    pub fn open(
        host: &Host,
        voter: VoterId,
        directory: &Path,
        store: Box<dyn AppliedStore>,
        journal: &JournalContent,
        snapshot: MapSnapshot,
    ) -> (Self, MapSnapshot) {
        let snapshot_path = directory.join(SNAPSHOT_FILE);
        let snapshot_index = snapshot.applied().index();
        let is_in_journal = |id: LogId| journal.entries.get(&id.index).is_some_and(|entry| entry.id == id);
        let is_usable = |stored: &AppliedState| {
            stored == snapshot.applied()
                || stored.index() > snapshot_index && stored.last_applied.is_some_and(is_in_journal)
        };
        let stored = read_store(&*store).filter(|(owner, stored)| *owner == voter && is_usable(stored.applied()));
        let stored = stored.map(|(_, stored)| stored);
        let storage = Self {
            host: host.clone(),
            voter,
            store: Mutex::new(Some(store)),
            pending_changes: Mutex::new(None),
            snapshot_path,
            snapshot_bytes: AtomicU64::new(snapshot.size_bytes()),
            snapshot_file: Mutex::new(SnapshotFile { index: snapshot_index, is_closed: false }),
        };
        if stored.is_none() {
            storage.reset_store(&snapshot);
        }
        (storage, stored.unwrap_or(snapshot))
    }

    /// Does not block.
    pub fn queue_changes(&self, progress: &AppliedState, changes: Vec<KeyChange>) {
        let mut unstored = self.pending_changes.lock();
        let (reached, unstored) = unstored.get_or_insert_default();
        reached.clone_from(progress);
        unstored.extend(changes);
    }

    pub fn write_pending_changes(&self) {
        let store = &mut *self.store.lock();
        let unstored = self.pending_changes.lock().take();
        if let Some((progress, changes)) = unstored {
            self.write_store(store, &progress, changes.into_iter());
        }
    }

    pub fn reset_store(&self, MapSnapshot::V1 { applied: progress, records }: &MapSnapshot) {
        let (store, remove_all) = (&mut *self.store.lock(), KeyChange { key: Bytes::new(), value: None });
        *self.pending_changes.lock() = None;
        self.write_store(store, progress, std::iter::once(remove_all).chain(records.iter().cloned()));
    }

    /// A failure, as on a full disk, need not stop the node.
    fn write_store(
        &self,
        store: &mut Option<Box<dyn AppliedStore>>,
        progress: &AppliedState,
        changes: impl Iterator<Item = KeyChange>,
    ) {
        let prefixed = changes.map(|change| KeyChange { key: [RECORD_PREFIX, &change.key].concat().into(), ..change });
        let head =
            KeyChange { key: APPLIED_STATE_KEY.into(), value: Some(format::encode(&(self.voter, progress)).into()) };
        if let Some(Err(error)) = store.as_mut().map(|store| store.apply(&Vec::from_iter(prefixed.chain([head])))) {
            warn_store_failed(&error);
            *store = None;
        }
    }

    /// Fails if the file is not the one that was last written.
    pub fn read_snapshot(&self) -> DiskResult<Option<MapSnapshot>> {
        let file = self.snapshot_file.lock();
        let snapshot = MapSnapshot::read(&*self.host.disk, &self.snapshot_path)?;
        if snapshot.as_ref().and_then(|snapshot| snapshot.applied().index()) != file.index {
            return Err(DiskError::damaged(&self.snapshot_path, "it has been removed or replaced"));
        }
        Ok(snapshot)
    }

    /// Keeps a copy of a damaged snapshot file, which is about to be replaced.
    pub fn quarantine_damaged_snapshot(&self) {
        let kept = self.snapshot_path.with_extension(format!("{}.damaged", self.host.wall_clock_ms()));
        let disk = &self.host.disk;
        if let Ok(Some(bytes)) = disk.read(&self.snapshot_path, format::MAX_BYTES as u64)
            && let Err(error) = disk.replace(&kept, &bytes)
        {
            tracing::warn!("the damaged snapshot could not be kept: {error}");
        }
    }

    /// A snapshot that was built slowly must not replace a newer one that the leader has sent since.
    pub fn write_snapshot(&self, snapshot: &MapSnapshot) -> DiskResult<()> {
        let mut file = self.snapshot_file.lock();
        if snapshot.applied().index() >= file.index && !file.is_closed {
            self.host.disk.replace(&self.snapshot_path, &format::frame(snapshot))?;
            file.index = snapshot.applied().index();
            self.snapshot_bytes.store(snapshot.size_bytes(), Relaxed);
        }
        Ok(())
    }

    /// Does not block.
    pub fn snapshot_bytes(&self) -> u64 {
        self.snapshot_bytes.load(Relaxed)
    }

    pub fn close(&self) {
        self.snapshot_file.lock().is_closed = true;
        self.write_pending_changes();
        if let Some(Err(error)) = self.store.lock().take().map(AppliedStore::close) {
            warn_store_failed(&error);
        }
    }
}

/// The voter that the store belongs to, and the map that it holds. `None` if it is empty or unreadable.
pub fn read_store(store: &dyn AppliedStore) -> Option<(VoterId, MapSnapshot)> {
    let mut stored = store.records().ok()?.into_iter();
    let head = stored.next().filter(|head| head.key == APPLIED_STATE_KEY)?.value?;
    let (owner, progress): (VoterId, AppliedState) = format::decode(&head).ok()?;
    let records = stored.map(|record| KeyChange { key: record.key.slice(RECORD_PREFIX.len()..), ..record }).collect();
    Some((owner, MapSnapshot::V1 { applied: progress, records }))
}

fn warn_store_failed(cause: &io::Error) {
    tracing::warn!("the next start will replay the quorum's journal: {cause}");
}
