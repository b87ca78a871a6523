//! Runs one state machine for each partition of an internal topic that this broker leads.
//!
//! A machine's memory always matches the end of its log: it changes durable state only once [`Journal::append`] has
//! succeeded. Replies then wait for the high watermark to reach that end within the same leader epoch, so no client
//! is ever told something that a new coordinator could fail to know.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{Host, Task, watch};
use floodmark_metadata::Image;
use floodmark_replication::{Commit, Replica, Replicas, Warrant, WriteTerms};
use floodmark_wire::records::{Batch, BatchBuilder, Batches, Codec, Marker, Sequenced};
use floodmark_wire::{ErrorCode, LeaderEpoch, Malformed, PartitionId, ProducerId, ProducerLife};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};

/// A request waits this long for a load to end, which spares its client a back-off.
const LOAD_PATIENCE: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// For a timer whose work the journal has refused.
pub const EXPIRY_RETRY_PAUSE: Duration = Duration::from_secs(1);
const MAX_BATCH_BYTES: usize = 128 << 20;

pub trait Machine: Clone + Send + Sync + 'static {
    type State: Default + Send + 'static;

    fn replay(&self, state: &mut Self::State, record: Replayed<'_>) -> Result<(), Malformed>;
    /// For each marker in the log, replayed or new.
    fn end_transaction(&self, _state: &mut Self::State, _marker: Marker) {}
    /// Called once, after the last replay.
    fn start(&self, state: &mut Self::State, step: &mut Step<'_>);
    fn next_deadline(&self, state: &Self::State) -> Option<Instant>;
    fn expire(&self, state: &mut Self::State, step: &mut Step<'_>);
}

pub struct Replayed<'a> {
    pub key: &'a [u8],
    pub value: Option<&'a [u8]>,
    /// The producer of the transaction that it is part of.
    pub transaction: Option<ProducerId>,
}

/// What a machine is given for one step.
pub struct Step<'a> {
    pub now: Instant,
    pub wall_clock_ms: i64,
    pub epoch: LeaderEpoch,
    pub image: &'a Image,
    pub journal: &'a mut dyn Journal,
}

/// A key with its value, or with none to delete it.
pub type Entry = (Vec<u8>, Option<Vec<u8>>);

/// The transaction that a write is part of.
#[derive(Clone, Copy, Debug)]
pub struct Within {
    pub producer: ProducerLife,
    pub warrant: Option<Warrant>,
}

pub trait Journal {
    /// Appends the keys and values as one batch, or none of them.
    fn append(&mut self, records: &mut dyn Iterator<Item = Entry>) -> Result<(), ErrorCode> {
        self.append_within(None, records)
    }

    fn append_within(
        &mut self,
        within: Option<Within>,
        records: &mut dyn Iterator<Item = Entry>,
    ) -> Result<(), ErrorCode>;
}

pub struct Runtime<M: Machine> {
    host: Host,
    replicas: Replicas,
    topic: &'static str,
    machine: M,
    commit_timeout: Duration,
    shards: Mutex<BTreeMap<i32, RunningShard<M>>>,
}

/// A shard, and the task that loads it and runs its timers.
type RunningShard<M> = (Arc<Shard<M>>, Task);

/// One partition, for one leader epoch.
pub struct Shard<M: Machine> {
    host: Host,
    replicas: Replicas,
    machine: M,
    replica: Arc<Replica>,
    pub epoch: LeaderEpoch,
    commit_timeout: Duration,
    /// `None` before the load has ended and after the epoch has. Dropping the state fails whatever is parked in it.
    state: Mutex<Option<M::State>>,
    stage: watch::Sender<Stage>,
    deadline_moved: Notify,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Loading,
    Serving,
    Over,
}

impl<M: Machine> Runtime<M> {
    pub fn new(host: Host, replicas: Replicas, topic: &'static str, machine: M, commit_timeout: Duration) -> Self {
        Self { host, replicas, topic, machine, commit_timeout, shards: Mutex::default() }
    }

    /// Loads and unloads shards as leadership comes and goes, so that their timers run without waiting for a request.
    pub async fn follow_leadership(&self) {
        let mut images = self.replicas.images();
        loop {
            let topic = images.borrow_and_update().topic_named(self.topic).cloned();
            match topic {
                Some(topic) => {
                    (0..topic.partition_count).for_each(|index| drop(self.reconcile(PartitionId::new(topic.id, index))))
                }
                None => std::mem::take(&mut *self.shards.lock()).into_values().for_each(|(shard, _)| shard.unload()),
            }
            images.next_change().await;
        }
    }

    /// The partition that holds `key`, chosen as Kafka chooses it.
    pub fn partition_for(&self, key: &str) -> Option<PartitionId> {
        let topic = self.replicas.image().topic_named(self.topic)?.clone();
        let java_hash = key.encode_utf16().fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
        Some(PartitionId::new(topic.id, java_hash.checked_abs().unwrap_or(0) % topic.partition_count))
    }

    pub async fn shard_for(&self, key: &str) -> Result<Arc<Shard<M>>, ErrorCode> {
        self.shard(self.partition_for(key).ok_or(ErrorCode::NotCoordinator)?).await
    }

    pub async fn shard(&self, id: PartitionId) -> Result<Arc<Shard<M>>, ErrorCode> {
        let shard = self.reconcile(id).ok_or(ErrorCode::NotCoordinator)?;
        shard.loaded().await.map(|()| shard)
    }

    /// All that this broker leads, once they are loaded.
    pub async fn shards(&self) -> Result<Vec<Arc<Shard<M>>>, ErrorCode> {
        let shards = self.led_shards();
        for shard in &shards {
            shard.loaded().await?;
        }
        Ok(shards)
    }

    pub fn led_shards(&self) -> Vec<Arc<Shard<M>>> {
        let topic = self.replicas.image().topic_named(self.topic).cloned();
        let ids =
            topic.iter().flat_map(|topic| (0..topic.partition_count).map(|index| PartitionId::new(topic.id, index)));
        ids.filter_map(|id| self.reconcile(id)).collect()
    }

    /// Waits until all that `shard` has shown is committed, and makes sure that no successor could have shown more.
    pub async fn confirm(&self, shard: &Shard<M>) -> Result<(), ErrorCode> {
        if !self.replicas.unconfirmed([shard.replica.id()]).await.is_empty() {
            return Err(ErrorCode::NotCoordinator);
        }
        shard.committed().await
    }

    /// The shard for the epoch in which this broker leads `id` now, if it does.
    fn reconcile(&self, id: PartitionId) -> Option<Arc<Shard<M>>> {
        let mut shards = self.shards.lock();
        let leading = self.replicas.get(id).and_then(|replica| Some((replica.leading_epoch()?, replica)));
        if let Some((shard, _)) = shards.get(&id.index) {
            if leading.as_ref().is_some_and(|(epoch, _)| (*epoch, id) == (shard.epoch, shard.replica.id())) {
                return Some(shard.clone());
            }
            shard.unload();
            shards.remove(&id.index);
        }
        let (epoch, replica) = leading?;
        let shard = Arc::new(Shard {
            host: self.host.clone(),
            replicas: self.replicas.clone(),
            machine: self.machine.clone(),
            replica,
            epoch,
            commit_timeout: self.commit_timeout,
            state: Mutex::new(None),
            stage: watch::Sender::new(Stage::Loading),
            deadline_moved: Notify::new(),
        });
        shards.insert(id.index, (shard.clone(), self.host.spawn(shard.clone().run())));
        Some(shard)
    }
}

impl<M: Machine> Shard<M> {
    pub fn step<T>(&self, work: impl FnOnce(&mut M::State, &mut Step<'_>) -> T) -> Result<T, ErrorCode> {
        let mut state = self.state.lock();
        let state = state.as_mut().ok_or(ErrorCode::NotCoordinator)?;
        let deadline = self.machine.next_deadline(state);
        let (now, wall_clock_ms, image) = (Instant::now(), self.host.wall_clock_ms(), &*self.replicas.image());
        let result = work(state, &mut Step { now, wall_clock_ms, epoch: self.epoch, image, journal: &mut &*self });
        if self.machine.next_deadline(state) != deadline {
            self.deadline_moved.notify_one();
        }
        Ok(result)
    }

    /// Waits until all that has been written so far is committed.
    pub async fn committed(&self) -> Result<(), ErrorCode> {
        let commit = self.replica.commit_all(self.epoch).map_err(for_client)?;
        timeout(self.commit_timeout, commit.wait()).await.unwrap_or(Err(ErrorCode::RequestTimedOut)).map_err(for_client)
    }

    /// Waits for as long as that takes, or the epoch lasts.
    pub async fn committed_at_last(&self) {
        while self.committed().await.is_err() {
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Writes a marker, and has the machine act on it. Errors are those of the log.
    pub fn append_marker(&self, marker: Marker, warrant: Option<Warrant>) -> Result<Commit, ErrorCode> {
        let mut state = self.state.lock();
        let state = state.as_mut().ok_or(ErrorCode::NotLeaderOrFollower)?;
        // A later epoch has a shard of its own, which must not miss the marker.
        let commit = self.replica.append_marker(marker, Some(self.epoch), warrant)?;
        self.machine.end_transaction(state, marker);
        Ok(commit)
    }

    pub async fn ended(&self) {
        self.stage.subscribe().wait_until(|&stage| stage == Stage::Over).await;
    }

    async fn loaded(&self) -> Result<(), ErrorCode> {
        if *self.stage.borrow() > Stage::Loading {
            return Ok(());
        }
        let mut stage = self.stage.subscribe();
        let loaded = timeout(LOAD_PATIENCE, stage.wait_until(|&stage| stage > Stage::Loading)).await;
        loaded.map_err(|_| ErrorCode::CoordinatorLoadInProgress)
    }

    fn unload(&self) {
        *self.state.lock() = None;
        self.stage.send(Stage::Over);
    }

    async fn run(self: Arc<Self>) {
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
            sleep(LOAD_PATIENCE).await;
        };
        // The last coordinator may have acknowledged more than this replica has heard to be committed.
        self.committed_at_last().await;
        *self.state.lock() = Some(state);
        if self.step(|state, step| self.machine.start(state, step)).is_ok() {
            self.stage.send_if_modified(|stage| std::mem::replace(stage, Stage::Serving.max(*stage)) == Stage::Loading);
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
            let chunk = self.replica.load(next, self.epoch).await.map_err(Malformed::from_error)?;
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
        let transaction = batch.header().transaction().map(|producer| producer.id);
        batch.records(MAX_BATCH_BYTES)?.iter().try_for_each(|record| {
            let record = record?;
            self.machine
                .replay(state, Replayed { key: record.key.unwrap_or_default(), value: record.value, transaction })
        })
    }
}

impl<M: Machine> Journal for &Shard<M> {
    fn append_within(
        &mut self,
        within: Option<Within>,
        records: &mut dyn Iterator<Item = Entry>,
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
            Some(Within { producer, warrant }) => {
                (batch.finish_in_transaction(Sequenced::unnumbered(producer)), warrant)
            }
            None => (batch.finish(Codec::None, None), None),
        };
        let terms =
            WriteTerms { needs_commit: true, leader_epoch: Some(self.epoch), sequence_if_unknown: None, warrant };
        self.replica.append(batch, terms).map(drop).map_err(|error| for_client(error.code()))
    }
}

/// A client of a coordinator knows nothing of logs, and can only try again here or look elsewhere.
fn for_client(error: ErrorCode) -> ErrorCode {
    match error {
        ErrorCode::NotLeaderOrFollower | ErrorCode::KafkaStorageError => ErrorCode::NotCoordinator,
        ErrorCode::InvalidProducerEpoch => error,
        _ => ErrorCode::CoordinatorNotAvailable,
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    #[derive(Default)]
    pub struct Log {
        pub records: Vec<Entry>,
        pub is_down: bool,
    }

    impl Journal for Log {
        fn append_within(
            &mut self,
            _: Option<Within>,
            records: &mut dyn Iterator<Item = Entry>,
        ) -> Result<(), ErrorCode> {
            let records = Vec::from_iter(records);
            if self.is_down && !records.is_empty() {
                return Err(ErrorCode::CoordinatorNotAvailable);
            }
            self.records.extend(records);
            Ok(())
        }
    }
}
