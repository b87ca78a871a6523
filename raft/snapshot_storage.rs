//! The applied map on disk: the snapshot file, and the [`AppliedStore`] that spares startup a replay of the journal.
//!
//! The store is written only with a snapshot and at shutdown, so that no failover waits for it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use floodmark_host::{DiskError, DiskResult, Host};
use parking_lot::Mutex;

use crate::format::{self, AppliedState, LogId, MapSnapshot};
use crate::journal::JournalContent;
use crate::{AppliedStore, KeyChange, SNAPSHOT_FILE, VoterId};

/// The store's first key. It holds the voter that the store belongs to, and the [`AppliedState`] that it reflects.
const APPLIED_STATE_KEY: &[u8] = &[0];
/// The prefix of the map's own keys in the store.
const RECORD_PREFIX: &[u8] = &[1];

/// A voter's snapshot file and applied store. Every method may block on the disk, unless it says otherwise.
pub struct SnapshotStorage {
    pub host: Host,
    voter: VoterId,
    /// The applied store, or `None` once it is closed or has failed.
    store: Mutex<Option<Box<dyn AppliedStore>>>,
    /// The changes that are not in the store yet, and the applied state after the last of them.
    pending_changes: Mutex<Option<(AppliedState, Vec<KeyChange>)>>,
    snapshot_path: PathBuf,
    /// The size of the records in the newest snapshot.
    snapshot_bytes: AtomicU64,
    /// Locked while the snapshot file is read or written.
    snapshot_file: Mutex<SnapshotFile>,
}

struct SnapshotFile {
    /// The index of the last entry that the file covers.
    index: Option<u64>,
    /// Prevents any later write, because by then the folder may belong to a new voter.
    is_closed: bool,
}

impl SnapshotStorage {
    /// Opens the storage, and returns it with the map to start from. That is the store's map if `journal` can continue
    /// from it, and otherwise `snapshot`.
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
                || (stored.index() > snapshot_index && stored.last_applied.is_some_and(is_in_journal))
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

    /// Queues applied changes for the next write to the store. This does not block.
    pub fn queue_changes(&self, applied: &AppliedState, changes: Vec<KeyChange>) {
        let mut pending = self.pending_changes.lock();
        let (pending_state, pending_changes) = pending.get_or_insert_default();
        pending_state.clone_from(applied);
        pending_changes.extend(changes);
    }

    pub fn write_pending_changes(&self) {
        let store = &mut *self.store.lock();
        let pending = self.pending_changes.lock().take();
        if let Some((applied, changes)) = pending {
            self.write_store(store, &applied, changes.into_iter());
        }
    }

    /// Replaces the store's whole content with a snapshot.
    pub fn reset_store(&self, MapSnapshot::V1 { applied, records }: &MapSnapshot) {
        let store = &mut *self.store.lock();
        let remove_all = KeyChange { key: Bytes::new(), value: None };
        *self.pending_changes.lock() = None;
        self.write_store(store, applied, std::iter::once(remove_all).chain(records.iter().cloned()));
    }

    /// Writes `changes` and the applied state to the store. After a failure, as on a full disk, the node continues
    /// without the store.
    fn write_store(
        &self,
        store: &mut Option<Box<dyn AppliedStore>>,
        applied: &AppliedState,
        changes: impl Iterator<Item = KeyChange>,
    ) {
        let prefixed = changes.map(|change| KeyChange { key: [RECORD_PREFIX, &change.key].concat().into(), ..change });
        let applied_record =
            KeyChange { key: APPLIED_STATE_KEY.into(), value: Some(format::encode(&(self.voter, applied)).into()) };
        if let Some(open_store) = store
            && let Err(error) = open_store.apply(&Vec::from_iter(prefixed.chain([applied_record])))
        {
            warn_store_failed(&error);
            *store = None;
        }
    }

    /// Reads the snapshot file. Fails if it is not the one that was last written.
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
        let copy_path = self.snapshot_path.with_extension(format!("{}.damaged", self.host.wall_clock_ms()));
        let disk = &self.host.disk;
        if let Ok(Some(bytes)) = disk.read(&self.snapshot_path, format::MAX_BYTES as u64)
            && let Err(error) = disk.replace(&copy_path, &bytes)
        {
            tracing::warn!("the damaged snapshot could not be quarantined: {error}");
        }
    }

    /// Writes the snapshot file, unless it already holds a newer snapshot. That happens if the leader sent one while
    /// this one was being built.
    pub fn write_snapshot(&self, snapshot: &MapSnapshot) -> DiskResult<()> {
        let mut file = self.snapshot_file.lock();
        if snapshot.applied().index() >= file.index && !file.is_closed {
            self.host.disk.replace(&self.snapshot_path, &format::frame(snapshot))?;
            file.index = snapshot.applied().index();
            self.snapshot_bytes.store(snapshot.size_bytes(), Relaxed);
        }
        Ok(())
    }

    /// The size of the records in the newest snapshot. This does not block.
    pub fn snapshot_bytes(&self) -> u64 {
        self.snapshot_bytes.load(Relaxed)
    }

    pub fn close(&self) {
        self.snapshot_file.lock().is_closed = true;
        self.write_pending_changes();
        if let Some(store) = self.store.lock().take()
            && let Err(error) = store.close()
        {
            warn_store_failed(&error);
        }
    }
}

/// The voter that the store belongs to, and the map that it holds. `None` if it is empty or unreadable.
pub fn read_store(store: &dyn AppliedStore) -> Option<(VoterId, MapSnapshot)> {
    let mut stored = store.records().ok()?.into_iter();
    let applied_record = stored.next().filter(|applied_record| applied_record.key == APPLIED_STATE_KEY)?.value?;
    let (owner, applied): (VoterId, AppliedState) = format::decode(&applied_record).ok()?;
    let records = stored.map(|record| KeyChange { key: record.key.slice(RECORD_PREFIX.len()..), ..record }).collect();
    Some((owner, MapSnapshot::V1 { applied, records }))
}

fn warn_store_failed(cause: &io::Error) {
    tracing::warn!("could not save the metadata snapshot, so the next start will replay the quorum's journal: {cause}");
}
