//! One state machine on its partition: loading it, stepping it, and running its timers.

use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{Host, watch};
use floodmark_replication::{AppendOptions, CommitWaiter, Replica, ReplicaManager, VerificationGuard};
use floodmark_wire::records::{Batch, BatchBuilder, BatchProducer, Batches, Codec, TransactionMarker};
use floodmark_wire::{ErrorCode, LeaderEpoch, Malformed};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{
    CoordinatorJournal, CoordinatorRecord, CoordinatorStateMachine, ReplayedRecord, StepContext, TransactionContext,
};

/// A request waits this long for a load to end, which spares its client a back-off.
const LOAD_TIMEOUT: Duration = Duration::from_secs(1);
const COMMIT_RETRY_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BATCH_BYTES: usize = 128 << 20;

/// One partition, for one leader epoch.
pub struct Shard<M: CoordinatorStateMachine> {
    host: Host,
    replicas: ReplicaManager,
    machine: M,
    pub(super) replica: Arc<Replica>,
    pub epoch: LeaderEpoch,
    commit_timeout: Duration,
    /// `None` before the load has ended and after the epoch has. Dropping the state fails whatever is parked in it.
    state: Mutex<Option<M::State>>,
    stage: watch::Sender<ShardStage>,
    deadline_moved: Notify,
}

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
        let (state, stage, deadline_moved) = (Mutex::new(None), watch::Sender::new(ShardStage::Loading), Notify::new());
        Self { host, replicas, machine, replica, epoch, commit_timeout, state, stage, deadline_moved }
    }

    pub fn step<T>(&self, work: impl FnOnce(&mut M::State, &mut StepContext<'_>) -> T) -> Result<T, ErrorCode> {
        let mut state = self.state.lock();
        let state = state.as_mut().ok_or(ErrorCode::NotCoordinator)?;
        let deadline = self.machine.next_deadline(state);
        let (now, wall_clock_ms, image) = (Instant::now(), self.host.wall_clock_ms(), &*self.replicas.image());
        let result = work(
            state,
            &mut StepContext { now, wall_clock_ms, coordinator_epoch: self.epoch, image, journal: &mut &*self },
        );
        if self.machine.next_deadline(state) != deadline {
            self.deadline_moved.notify_one();
        }
        Ok(result)
    }

    /// Waits until all that has been written so far is committed.
    pub async fn wait_for_commit(&self) -> Result<(), ErrorCode> {
        let commit = self.replica.commit_waiter_for_log_end(self.epoch).map_err(to_coordinator_error)?;
        timeout(self.commit_timeout, commit.wait())
            .await
            .unwrap_or(Err(ErrorCode::RequestTimedOut))
            .map_err(to_coordinator_error)
    }

    /// Waits for as long as that takes, or the epoch lasts.
    pub async fn wait_for_commit_with_retries(&self) {
        while self.wait_for_commit().await.is_err() {
            sleep(COMMIT_RETRY_BACKOFF).await;
        }
    }

    /// Writes a marker, and has the machine act on it. Errors are those of the log.
    pub fn append_marker(
        &self,
        marker: TransactionMarker,
        warrant: Option<VerificationGuard>,
    ) -> Result<CommitWaiter, ErrorCode> {
        let mut state = self.state.lock();
        let state = state.as_mut().ok_or(ErrorCode::NotLeaderOrFollower)?;
        // A later epoch has a shard of its own, which must not miss the marker.
        let commit = self.replica.append_marker(marker, Some(self.epoch), warrant)?;
        self.machine.end_transaction(state, marker);
        Ok(commit)
    }

    pub async fn wait_until_unloaded(&self) {
        self.stage.subscribe().wait_until(|&stage| stage == ShardStage::Unloaded).await;
    }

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

    pub(super) async fn run(self: Arc<Self>) {
        let mut is_reported = false;
        let state = loop {
            match self.load().await {
                Ok(state) => break state,
                Err(_) if self.replica.leading_epoch() != Some(self.epoch) => return,
                Err(problem) if !std::mem::replace(&mut is_reported, true) => {
                    tracing::error!("{} cannot be loaded, and its clients must wait: {problem}", self.replica.name());
                }
                Err(_) => {}
            }
            sleep(LOAD_TIMEOUT).await;
        };
        // The last coordinator may have acknowledged more than this replica has heard to be committed.
        self.wait_for_commit_with_retries().await;
        *self.state.lock() = Some(state);
        if self.step(|state, step| self.machine.on_loaded(state, step)).is_ok() {
            self.stage.send_if_modified(|stage| {
                std::mem::replace(stage, ShardStage::Serving.max(*stage)) == ShardStage::Loading
            });
        }

        while let Ok(deadline) = self.step(|state, step| {
            self.machine.expire(state, step);
            self.machine.next_deadline(state)
        }) {
            match deadline {
                Some(deadline) => drop(timeout_at(deadline, self.deadline_moved.notified()).await),
                None => self.deadline_moved.notified().await,
            }
        }
    }

    /// Replays the log to its end, and not just to the high watermark.
    async fn load(&self) -> Result<M::State, Malformed> {
        let (mut state, mut next) = (M::State::default(), None);
        loop {
            let chunk = self.replica.read_for_coordinator(next, self.epoch).await.map_err(Malformed::from_error)?;
            if chunk.is_empty() {
                return Ok(state);
            }
            for batch in Batches(chunk) {
                let batch = batch?;
                self.replay(&mut state, &batch)?;
                next = Some(batch.header().end_offset());
            }
            tokio::task::yield_now().await;
        }
    }

    fn replay(&self, state: &mut M::State, batch: &Batch) -> Result<(), Malformed> {
        if batch.header().is_control() {
            batch.marker().into_iter().for_each(|marker| self.machine.end_transaction(state, marker));
            return Ok(());
        }
        let transaction = batch.header().transactional_producer().map(|producer| producer.id);
        batch.records(MAX_BATCH_BYTES)?.iter().try_for_each(|record| {
            let record = record?;
            self.machine
                .replay(state, ReplayedRecord { key: record.key.unwrap_or_default(), value: record.value, transaction })
        })
    }
}

impl<M: CoordinatorStateMachine> CoordinatorJournal for &Shard<M> {
    fn append_in_transaction(
        &mut self,
        within: Option<TransactionContext>,
        records: &mut dyn Iterator<Item = CoordinatorRecord>,
    ) -> Result<(), ErrorCode> {
        let (mut batch, now_ms) = (BatchBuilder::default(), self.host.wall_clock_ms());
        let max_bytes = self.replica.config().produce.max_batch_bytes;
        for (key, value) in records {
            if batch.push(now_ms, Some(&key), value.as_deref()).size() > max_bytes {
                return Err(ErrorCode::MessageTooLarge);
            }
        }
        if batch.count() == 0 {
            return Ok(());
        }
        let (batch, warrant) = match within {
            Some(TransactionContext { producer, guard: warrant }) => {
                (batch.finish_in_transaction(BatchProducer::without_sequence(producer)), warrant)
            }
            None => (batch.finish(Codec::None, None), None),
        };
        let terms = AppendOptions {
            needs_commit: true,
            leader_epoch: Some(self.epoch),
            sequence_if_unknown: None,
            verification_guard: warrant,
        };
        self.replica.append(batch, terms).map(drop).map_err(|error| to_coordinator_error(error.code()))
    }
}

/// A client of a coordinator knows nothing of logs, and can only try again here or look elsewhere.
fn to_coordinator_error(error: ErrorCode) -> ErrorCode {
    match error {
        ErrorCode::NotLeaderOrFollower | ErrorCode::KafkaStorageError => ErrorCode::NotCoordinator,
        ErrorCode::InvalidProducerEpoch => error,
        _ => ErrorCode::CoordinatorNotAvailable,
    }
}
