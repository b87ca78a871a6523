//! openraft's state machine: applies batches to the subscriber and the store, and keeps the snapshot.
//!
//! The store is written only when it is about to be read or closed, so that no failover waits for it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use floodmark_host::{DiskError, DiskResult, Host, watch};
use futures_util::{Stream, TryStreamExt};
use openraft::RaftSnapshotBuilder;
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use parking_lot::Mutex;

use crate::format::{self, Entry, Payload, Progress, Snapshot};
use crate::journal::Content;
use crate::room::with_room;
use crate::{AppliedStore, Change, MemoryStore, Subscriber, Types, VoterId};

/// The store's first key. It holds the voter that the store belongs to, and the [`Progress`] that it reflects.
const PROGRESS_KEY: &[u8] = &[0];
const RECORD_PREFIX: &[u8] = &[1];

pub struct StateMachine {
    host: Host,
    progress: Progress,
    subscriber: Arc<dyn Subscriber>,
    pub storage: Arc<Storage>,
    /// The size of the entries applied since the last snapshot.
    pub backlog_bytes: watch::Sender<u64>,
}

/// The blocking half of the state machine.
pub struct Storage {
    host: Host,
    voter: VoterId,
    /// `None` once closed.
    store: Mutex<Option<Box<dyn AppliedStore>>>,
    /// What the store lacks, and where that leads. Taken after `store`.
    unstored: Mutex<Option<(Progress, Vec<Change>)>>,
    snapshot_path: PathBuf,
    /// The size of the records in the newest snapshot.
    snapshot_bytes: AtomicU64,
    /// The index that the snapshot file reaches. Held while that file is written.
    snapshot_index: Mutex<Option<u64>>,
}

impl StateMachine {
    /// Starts from the store if `journal` can carry on from there, and otherwise from the snapshot. May block.
    pub fn open(
        host: &Host,
        voter: VoterId,
        snapshot_path: &Path,
        store: Box<dyn AppliedStore>,
        journal: &Content,
        subscriber: Arc<dyn Subscriber>,
    ) -> io::Result<Self> {
        let storage = Storage {
            host: host.clone(),
            voter,
            store: Mutex::new(Some(store)),
            unstored: Mutex::new(None),
            snapshot_path: snapshot_path.to_owned(),
            snapshot_bytes: AtomicU64::new(0),
            snapshot_index: Mutex::new(None),
        };
        let snapshot = storage.read_snapshot()?.unwrap_or_default();
        let snapshot_progress = snapshot.progress();
        if journal.last_purged.map(|id| id.index) > snapshot_progress.index() {
            return Err(
                DiskError::damaged(snapshot_path, "it is missing, or older than the start of the journal").into()
            );
        }
        *storage.snapshot_index.lock() = snapshot_progress.index();
        storage.note_size(&snapshot);

        let is_in_journal = |id: format::LogId| journal.entries.get(&id.index).is_some_and(|entry| entry.id == id);
        let is_usable = |stored: &Snapshot| {
            let stored = stored.progress();
            stored == snapshot_progress
                || stored.index() > snapshot_progress.index() && stored.last_applied.is_some_and(is_in_journal)
        };
        let Snapshot::V1 { progress, records } = match storage.read_store().ok().filter(is_usable) {
            Some(stored) => stored,
            None => storage.fill_store(&snapshot).map(|()| snapshot)?,
        };
        subscriber.reset(progress.version, &records).map_err(io::Error::other)?;
        let backlog = journal.entries.values().filter(|entry| Some(entry.id.index) <= progress.index());
        let backlog_bytes = watch::Sender::new(backlog.map(|entry| entry.size_bytes() as u64).sum());
        Ok(Self { host: host.clone(), progress, subscriber, storage: Arc::new(storage), backlog_bytes })
    }

    fn with_storage<T, F>(&self, job: F) -> impl Future<Output = T> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Storage) -> T + Send + 'static,
    {
        let storage = self.storage.clone();
        self.host.blocking(move || job(&storage))
    }
}

impl Storage {
    fn with_store<T>(&self, job: impl FnOnce(&mut dyn AppliedStore) -> io::Result<T>) -> io::Result<T> {
        job(self.store.lock().as_deref_mut().ok_or_else(closed)?)
    }

    fn read_store(&self) -> io::Result<Snapshot> {
        let mut stored = self.with_store(|store| store.records())?.into_iter();
        let head = stored.next().filter(|head| head.key == PROGRESS_KEY).and_then(|head| head.value);
        let (owner, progress): (VoterId, Progress) = format::decode(&head.unwrap_or_default())?;
        if owner != self.voter {
            return Err(io::Error::other("the applied store is another voter's"));
        }
        let records = stored.map(|record| Change { key: record.key.slice(RECORD_PREFIX.len()..), ..record }).collect();
        Ok(Snapshot::V1 { progress, records })
    }

    fn catch_up(&self, store: &mut dyn AppliedStore) -> io::Result<()> {
        let Some((progress, changes)) = self.unstored.lock().take() else { return Ok(()) };
        store.apply(&self.stored_form(&progress, changes.into_iter()))
    }

    fn stored_form(&self, progress: &Progress, changes: impl Iterator<Item = Change>) -> Vec<Change> {
        let prefixed = changes.map(|change| Change { key: [RECORD_PREFIX, &change.key].concat().into(), ..change });
        let head = Change { key: PROGRESS_KEY.into(), value: Some(format::encode(&(self.voter, progress)).into()) };
        prefixed.chain([head]).collect()
    }

    fn fill_store(&self, snapshot @ Snapshot::V1 { progress, records }: &Snapshot) -> io::Result<()> {
        let remove_all = Change { key: Bytes::new(), value: None };
        let changes = std::iter::once(remove_all).chain(records.iter().cloned());
        let filled = self.with_store(|store| {
            *self.unstored.lock() = None;
            store.apply(&self.stored_form(progress, changes))
        });
        filled.or_else(|error| self.move_store_to_memory(&error, snapshot))
    }

    /// The store only spares the next start a replay, so its failure, as on a full disk, need not stop the node.
    fn move_store_to_memory(&self, cause: &io::Error, Snapshot::V1 { progress, records }: &Snapshot) -> io::Result<()> {
        let mut memory = MemoryStore::default();
        memory.apply(&self.stored_form(progress, records.iter().cloned()))?;
        let mut store = self.store.lock();
        *store.as_mut().ok_or_else(closed)? = Box::new(memory);
        tracing::warn!("the applied metadata stays in memory until this node restarts: {cause}");
        Ok(())
    }

    fn read_snapshot(&self) -> DiskResult<Option<Snapshot>> {
        Snapshot::read(&*self.host.disk, &self.snapshot_path)
    }

    /// A snapshot that was built slowly must not replace a newer one that the leader has sent since.
    fn write_snapshot(&self, snapshot: &Snapshot) -> DiskResult<()> {
        let mut index = self.snapshot_index.lock();
        if snapshot.progress().index() >= *index {
            self.host.disk.replace(&self.snapshot_path, &format::frame(snapshot))?;
            *index = snapshot.progress().index();
            self.note_size(snapshot);
        }
        Ok(())
    }

    fn note_size(&self, Snapshot::V1 { records, .. }: &Snapshot) {
        self.snapshot_bytes.store(records.iter().map(Change::size_bytes).sum::<usize>() as u64, Relaxed);
    }

    pub fn snapshot_bytes(&self) -> u64 {
        self.snapshot_bytes.load(Relaxed)
    }

    pub fn close(&self) {
        let close = |mut store: Box<dyn AppliedStore>| self.catch_up(&mut *store).and_then(|()| store.close());
        if let Some(Err(error)) = self.store.lock().take().map(close) {
            tracing::warn!("the next start will replay the quorum's journal: {error}");
        }
    }
}

fn closed() -> io::Error {
    io::Error::other("the applied store is closed")
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = Snapshot;
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        let meta = self.progress.meta();
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let (mut changes, mut bytes) = (Vec::new(), 0);
        while let Some((entry, responder)) = entries.try_next().await? {
            let entry = Entry::from(entry);
            bytes += entry.size_bytes() as u64;
            self.progress.last_applied = Some(entry.id);
            let mut is_applied = true;
            match entry.payload {
                Payload::Blank => {}
                Payload::Members(members) => {
                    (self.progress.members, self.progress.members_since) = (members, Some(entry.id))
                }
                Payload::Batch(batch) if batch.based_on == self.progress.version => {
                    self.subscriber.apply(&batch).map_err(io::Error::other)?;
                    self.progress.version += 1;
                    changes.extend(batch.changes);
                }
                Payload::Batch(_) => is_applied = false,
            }
            if let Some(responder) = responder {
                responder.send(is_applied);
            }
        }
        let mut unstored = self.storage.unstored.lock();
        let (progress, unstored) = unstored.get_or_insert_default();
        progress.clone_from(&self.progress);
        unstored.extend(changes);
        self.backlog_bytes.send_if_modified(|backlog| {
            *backlog += bytes;
            true
        });
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        let (progress, subscriber) = (self.progress.clone(), self.subscriber.clone());
        let catch_up = self.with_storage(move |storage| {
            storage.with_store(|store| storage.catch_up(store)).or_else(|error| {
                storage.move_store_to_memory(&error, &Snapshot::V1 { progress, records: subscriber.records() })
            })
        });
        // It fails only once the store is closed, which the builder will report.
        drop(catch_up.await);
        self.backlog_bytes.send(0);
        SnapshotBuilder { storage: self.storage.clone() }
    }

    async fn install_snapshot(&mut self, _: &SnapshotMetaOf<Types>, snapshot: Snapshot) -> io::Result<()> {
        let (saved, (_, Snapshot::V1 { progress, records })) =
            with_room(&self.host, (self.storage.clone(), snapshot), |(storage, snapshot)| {
                storage.write_snapshot(snapshot)?;
                storage.fill_store(snapshot)
            })
            .await;
        saved?;
        self.progress = progress;
        self.backlog_bytes.send(0);
        self.subscriber.reset(self.progress.version, &records).map_err(io::Error::other)
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Snapshot>>> {
        Ok(self.with_storage(Storage::read_snapshot).await?.map(with_meta))
    }
}

pub struct SnapshotBuilder {
    storage: Arc<Storage>,
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = Snapshot;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Snapshot>> {
        let build = |storage: &mut Arc<Storage>| {
            let snapshot = storage.read_store()?;
            storage.write_snapshot(&snapshot)?;
            Ok(with_meta(snapshot))
        };
        with_room(&self.storage.host, self.storage.clone(), build).await.0
    }
}

pub fn with_meta(snapshot: Snapshot) -> SnapshotOf<Types, Snapshot> {
    SnapshotOf::<Types, Snapshot> { meta: snapshot.progress().meta(), snapshot }
}
