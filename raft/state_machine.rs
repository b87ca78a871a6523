//! openraft's state machine: applies committed batches to the subscriber, and builds snapshots from the subscriber's
//! map.

use std::io;
use std::sync::Arc;

use floodmark_host::watch;
use futures_util::{Stream, TryStreamExt};
use openraft::RaftSnapshotBuilder;
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf};

use crate::format::{AppliedState, MapSnapshot, RaftEntry};
use crate::full_disk::retry_while_disk_full;
use crate::journal::JournalContent;
use crate::snapshot_storage::SnapshotStorage;
use crate::{MapSubscriber, Types};

/// Tracks how far the log has been applied. The map itself is held by the subscriber.
pub struct MapStateMachine {
    applied: AppliedState,
    subscriber: Arc<dyn MapSubscriber>,
    pub storage: Arc<SnapshotStorage>,
    /// The size of the entries applied since the last snapshot.
    pub backlog_bytes: watch::Sender<u64>,
}

impl MapStateMachine {
    pub fn new(
        storage: SnapshotStorage,
        MapSnapshot::V1 { applied, records }: MapSnapshot,
        journal: &JournalContent,
        subscriber: Arc<dyn MapSubscriber>,
    ) -> io::Result<Self> {
        subscriber.reset(applied.version, &records).map_err(io::Error::other)?;
        let backlog = journal.entries.values().filter(|entry| Some(entry.id.index) <= applied.index());
        let backlog_bytes = watch::Sender::new(backlog.map(|entry| entry.size_bytes() as u64).sum());
        Ok(Self { applied, subscriber, storage: Arc::new(storage), backlog_bytes })
    }

    /// Runs `job` on a thread that may block.
    fn with_storage<T, F>(&self, job: F) -> impl Future<Output = T> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&SnapshotStorage) -> T + Send + 'static,
    {
        let storage = self.storage.clone();
        self.storage.host.blocking(move || job(&storage))
    }
}

impl RaftStateMachine<Types> for MapStateMachine {
    type SnapshotData = MapSnapshot;
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        let meta = self.applied.meta();
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let mut changes = Vec::new();
        let mut bytes = 0;
        while let Some((entry, responder)) = entries.try_next().await? {
            let entry = RaftEntry::from(entry);
            bytes += entry.size_bytes() as u64;
            let batch = self.applied.advance(entry);
            let is_applied = batch.is_some();
            if let Some(batch) = batch {
                self.subscriber.apply(&batch).map_err(io::Error::other)?;
                changes.extend(batch.changes);
            }
            if let Some(responder) = responder {
                responder.send(is_applied);
            }
        }
        self.storage.queue_changes(&self.applied, changes);
        self.backlog_bytes.send_if_modified(|backlog| {
            *backlog += bytes;
            true
        });
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        let applied = self.applied.clone();
        let subscriber = self.subscriber.clone();
        // Nothing is applied while this waits, so the records match `applied`.
        let records = self.with_storage(move |storage| {
            storage.write_pending_changes();
            subscriber.records()
        });
        let snapshot = MapSnapshot::V1 { applied, records: records.await };
        self.backlog_bytes.send(0);
        SnapshotBuilder { storage: self.storage.clone(), snapshot }
    }

    async fn install_snapshot(&mut self, _: &SnapshotMetaOf<Types>, snapshot: MapSnapshot) -> io::Result<()> {
        let state = (self.storage.clone(), snapshot);
        let (saved, (_, MapSnapshot::V1 { applied, records })) =
            retry_while_disk_full(&self.storage.host, state, |(storage, snapshot)| {
                storage.write_snapshot(snapshot)?;
                storage.reset_store(snapshot);
                Ok(())
            })
            .await;
        saved?;
        self.applied = applied;
        self.backlog_bytes.send(0);
        self.subscriber.reset(self.applied.version, &records).map_err(io::Error::other)
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, MapSnapshot>>> {
        match self.with_storage(SnapshotStorage::read_snapshot).await {
            Err(error) if error.is_damage() => {
                tracing::warn!("{error}; rewriting the snapshot from the metadata in memory");
                self.with_storage(SnapshotStorage::quarantine_damaged_snapshot).await;
                self.get_snapshot_builder().await.build_snapshot().await.map(Some)
            }
            read => Ok(read?.map(with_meta)),
        }
    }
}

/// A snapshot that has been taken in memory, and is yet to be written to disk.
pub struct SnapshotBuilder {
    storage: Arc<SnapshotStorage>,
    snapshot: MapSnapshot,
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = MapSnapshot;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, MapSnapshot>> {
        let state = (self.storage.clone(), std::mem::take(&mut self.snapshot));
        let (written, (_, snapshot)) = retry_while_disk_full(&self.storage.host, state, |(storage, snapshot)| {
            Ok(storage.write_snapshot(snapshot)?)
        })
        .await;
        written.map(|()| with_meta(snapshot))
    }
}

/// Wraps a snapshot in the metadata that openraft expects.
pub fn with_meta(snapshot: MapSnapshot) -> SnapshotOf<Types, MapSnapshot> {
    SnapshotOf::<Types, MapSnapshot> { meta: snapshot.applied().meta(), snapshot }
}
