//! One state machine on one partition: loading it from the log, running requests on it, and running its timers.

use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{Host, watch};
use floodmark_replication::{AppendOptions, Replica, ReplicaManager, VerificationGuard, Waiter};
use floodmark_wire::records::{Batch, BatchBuilder, BatchProducer, Batches, Codec, TransactionMarker};
use floodmark_wire::{ErrorCode, LeaderEpoch, Malformed};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{
    CoordinatorJournal, CoordinatorRecord, CoordinatorStateMachine, ReplayedRecord, StepContext, TransactionContext,
};

/// How long a request waits for a shard to finish loading, which spares its client a backoff. A failed load is also
/// retried after this long.
const LOAD_TIMEOUT: Duration = Duration::from_secs(1);
const COMMIT_RETRY_BACKOFF: Duration = Duration::from_millis(200);
/// The most bytes that a batch may decompress to while it is replayed.
const MAX_BATCH_BYTES: usize = 128 << 20;

/// The state machine of one partition, for one leader epoch.
pub struct Shard<M: CoordinatorStateMachine> {
    host: Host,
    replicas: ReplicaManager,
    machine: M,
    pub(super) replica: Arc<Replica>,
    pub epoch: LeaderEpoch,
    commit_timeout: Duration,
    /// `None` before the load has finished and after the epoch has ended. Dropping the state fails any request that is
    /// waiting in it.
    state: Mutex<Option<M::State>>,
    stage: watch::Sender<ShardStage>,
    /// Wakes the timer task when a step has changed the next deadline.
    deadline_moved: Notify,
}

/// A shard only ever moves forward through these stages.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ShardStage {
    Loading,
    Serving,
    Unloaded,
}

impl<M: CoordinatorStateMachine> Shard<M> {
    pub(super) fn new(
        host: Host,
        replicas: ReplicaManager,
        machine: M,
        replica: Arc<Replica>,
        epoch: LeaderEpoch,
        commit_timeout: Duration,
    ) -> Self {
        let state = Mutex::new(None);
        let stage = watch::Sender::new(ShardStage::Loading);
        let deadline_moved = Notify::new();
        Self { host, replicas, machine, replica, epoch, commit_timeout, state, stage, deadline_moved }
    }

    /// Runs `work` on the state, under the shard's lock. Fails with NOT_COORDINATOR if the state is not loaded.
    pub fn step<T>(&self, work: impl FnOnce(&mut M::State, &mut StepContext<'_>) -> T) -> Result<T, ErrorCode> {
        let mut state = self.state.lock();
        let state = state.as_mut().ok_or(ErrorCode::NotCoordinator)?;
        let deadline = self.machine.next_deadline(state);
        let now = Instant::now();
        let wall_clock_ms = self.host.wall_clock_ms();
        let broker_id = self.replicas.broker_id();
        let image = &*self.replicas.image();
        let result = work(
            state,
            &mut StepContext {
                now,
                wall_clock_ms,
                broker_id,
                coordinator_epoch: self.epoch,
                image,
                journal: &mut &*self,
            },
        );
        if self.machine.next_deadline(state) != deadline {
            self.deadline_moved.notify_one();
        }
        Ok(result)
    }

    /// Waits until everything that has been appended so far is committed, for the commit timeout at most.
    pub async fn wait_for_commit(&self) -> Result<(), ErrorCode> {
        let commit = self.replica.commit_waiter(self.epoch, None).map_err(to_coordinator_error)?;
        timeout(self.commit_timeout, commit.wait())
            .await
            .unwrap_or(Err(ErrorCode::RequestTimedOut))
            .map_err(to_coordinator_error)
    }

    /// Waits until everything that has been appended so far is committed, however long that takes. If the epoch ends it
    /// never returns, so the caller must be cancelled then.
    pub async fn wait_for_commit_with_retries(&self) {
        while self.wait_for_commit().await.is_err() {
            sleep(COMMIT_RETRY_BACKOFF).await;
        }
    }

    /// Appends a transaction marker, and applies it to the state. Its errors are a partition leader's, not a
    /// coordinator's.
    pub fn append_marker(
        &self,
        marker: TransactionMarker,
        guard: Option<VerificationGuard>,
    ) -> Result<Waiter, ErrorCode> {
        let mut state = self.state.lock();
        let state = state.as_mut().ok_or(ErrorCode::NotLeaderOrFollower)?;
        // The append requires this shard's epoch. A later epoch has a shard of its own, which would otherwise miss the
        // marker.
        let commit = self.replica.append_marker(marker, Some(self.epoch), guard)?;
        self.machine.end_transaction(state, marker);
        Ok(commit)
    }

    pub async fn wait_until_unloaded(&self) {
        self.stage.subscribe().wait_until(|&stage| stage == ShardStage::Unloaded).await;
    }

    /// Waits for the load to finish, for [`LOAD_TIMEOUT`] at most.
    pub(super) async fn wait_until_loaded(&self) -> Result<(), ErrorCode> {
        if *self.stage.borrow() > ShardStage::Loading {
            return Ok(());
        }
        let mut stage = self.stage.subscribe();
        let loaded = timeout(LOAD_TIMEOUT, stage.wait_until(|&stage| stage > ShardStage::Loading)).await;
        loaded.map_err(|_| ErrorCode::CoordinatorLoadInProgress)
    }

    pub(super) fn unload(&self) {
        *self.state.lock() = None;
        self.stage.send(ShardStage::Unloaded);
    }

    /// The shard's task: it loads the state, retrying until that succeeds, and then handles timeouts until the shard is
    /// unloaded.
    pub(super) async fn run(self: Arc<Self>) {
        let mut is_reported = false;
        let state = loop {
            match self.load().await {
                Ok(state) => break state,
                Err(_) if self.replica.leading_epoch() != Some(self.epoch) => return,
                Err(problem) if !is_reported => {
                    is_reported = true;
                    tracing::error!("{} cannot be loaded, and its clients must wait: {problem}", self.replica.name());
                }
                Err(_) => {}
            }
            sleep(LOAD_TIMEOUT).await;
        };
        // The previous coordinator may have acknowledged records that this replica does not yet know to be committed.
        // So the whole log was loaded, and must be committed before anything is served from it.
        self.wait_for_commit_with_retries().await;
        *self.state.lock() = Some(state);
        if self.step(|state, step| self.machine.on_loaded(state, step)).is_ok() {
            // If the shard has been unloaded meanwhile, it must stay so.
            self.stage.send_if_modified(|stage| {
                let was_loading = *stage == ShardStage::Loading;
                if was_loading {
                    *stage = ShardStage::Serving;
                }
                was_loading
            });
        }

        while let Ok(deadline) = self.step(|state, step| {
            self.machine.expire(state, step);
            self.machine.next_deadline(state)
        }) {
            match deadline {
                Some(deadline) => {
                    // A timeout here is the deadline being reached. Either way, the loop runs `expire` again.
                    let _ = timeout_at(deadline, self.deadline_moved.notified()).await;
                }
                None => self.deadline_moved.notified().await,
            }
        }
    }

    /// Replays the log to its end, and not just to the high watermark.
    async fn load(&self) -> Result<M::State, Malformed> {
        let mut state = M::State::default();
        let mut next_offset = None;
        loop {
            let chunk = self
                .replica
                .reader()
                .read_for_coordinator(next_offset, self.epoch)
                .await
                .map_err(Malformed::from_error)?;
            if chunk.is_empty() {
                return Ok(state);
            }
            for batch in Batches(chunk) {
                let batch = batch?;
                self.replay(&mut state, &batch)?;
                next_offset = Some(batch.header().end_offset());
            }
            tokio::task::yield_now().await;
        }
    }

    fn replay(&self, state: &mut M::State, batch: &Batch) -> Result<(), Malformed> {
        if batch.header().is_control() {
            if let Some(marker) = batch.marker() {
                self.machine.end_transaction(state, marker);
            }
            return Ok(());
        }
        let transaction = batch.header().transactional_producer().map(|producer| producer.id);
        for record in batch.records(MAX_BATCH_BYTES)?.iter() {
            let record = record?;
            let key = record.key.unwrap_or_default();
            self.machine.replay(state, ReplayedRecord { key, value: record.value, transaction })?;
        }
        Ok(())
    }
}

impl<M: CoordinatorStateMachine> CoordinatorJournal for &Shard<M> {
    fn append_in_transaction(
        &mut self,
        transaction: Option<TransactionContext>,
        records: &mut dyn Iterator<Item = CoordinatorRecord>,
    ) -> Result<(), ErrorCode> {
        let mut batch = BatchBuilder::default();
        let now_ms = self.host.wall_clock_ms();
        let max_bytes = self.replica.config().produce.max_batch_bytes;
        for (key, value) in records {
            if batch.push(now_ms, Some(&key), value.as_deref()).size() > max_bytes {
                return Err(ErrorCode::MessageTooLarge);
            }
        }
        if batch.count() == 0 {
            return Ok(());
        }
        let (batch, guard) = match transaction {
            Some(TransactionContext { producer, guard }) => {
                (batch.finish_in_transaction(BatchProducer::without_sequence(producer)), guard)
            }
            None => (batch.finish(Codec::None, None), None),
        };
        let options = AppendOptions {
            needs_commit: true,
            leader_epoch: Some(self.epoch),
            sequence_if_unknown: None,
            verification_guard: guard,
        };
        // The commit waiter is not needed: callers wait for the end of the log instead.
        self.replica.append(batch, options).map_err(|error| to_coordinator_error(error.code()))?;
        Ok(())
    }
}

/// Converts a log's error to one that a coordinator's client understands. Such a client knows nothing of logs, and can
/// only retry here or look for another coordinator.
fn to_coordinator_error(error: ErrorCode) -> ErrorCode {
    match error {
        ErrorCode::NotLeaderOrFollower | ErrorCode::KafkaStorageError => ErrorCode::NotCoordinator,
        ErrorCode::InvalidProducerEpoch => error,
        _ => ErrorCode::CoordinatorNotAvailable,
    }
}
