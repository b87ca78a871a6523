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
use floodmark_replication::{Replica, Replicas, WriteTerms};
use floodmark_wire::records::{BatchBuilder, Batches, Codec};
use floodmark_wire::{ErrorCode, LeaderEpoch, Malformed, PartitionId};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};

/// A request waits this long for a load to end, which spares its client a back-off.
const LOAD_PATIENCE: Duration = Duration::from_secs(1);
const LOAD_RETRY_PAUSE: Duration = Duration::from_millis(200);

pub trait Machine: Clone + Send + Sync + 'static {
    type State: Default + Send + 'static;

    fn replay(&self, state: &mut Self::State, key: &[u8], value: Option<&[u8]>) -> Result<(), Malformed>;
    /// Called once, after the last replay.
    fn start(&self, state: &mut Self::State, now: Instant, image: &Image);
    fn next_deadline(&self, state: &Self::State) -> Option<Instant>;
    fn expire(&self, state: &mut Self::State, step: &mut Step<'_>);
}

/// What a machine is given for one step.
pub struct Step<'a> {
    pub now: Instant,
    pub wall_clock_ms: i64,
    pub image: &'a Image,
    pub journal: &'a mut dyn Journal,
}

/// A key with its value, or with none to delete it.
pub type Entry = (Vec<u8>, Option<Vec<u8>>);

pub trait Journal {
    /// Appends the keys and values as one batch, or none of them.
    fn append(&mut self, records: &mut dyn Iterator<Item = Entry>) -> Result<(), ErrorCode>;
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
    epoch: LeaderEpoch,
    commit_timeout: Duration,
    /// `None` before the load has ended and after the epoch has. Dropping the state fails whatever is parked in it.
    state: Mutex<Option<M::State>>,
    is_loaded: watch::Sender<bool>,
    deadline_moved: Notify,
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
        let shard = self.partition_for(key).and_then(|id| self.reconcile(id)).ok_or(ErrorCode::NotCoordinator)?;
        shard.loaded().await.map(|()| shard)
    }

    /// All that this broker leads.
    pub async fn shards(&self) -> Result<Vec<Arc<Shard<M>>>, ErrorCode> {
        let topic = self.replicas.image().topic_named(self.topic).cloned();
        let ids =
            topic.iter().flat_map(|topic| (0..topic.partition_count).map(|index| PartitionId::new(topic.id, index)));
        let shards = Vec::from_iter(ids.filter_map(|id| self.reconcile(id)));
        for shard in &shards {
            shard.loaded().await?;
        }
        Ok(shards)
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
            is_loaded: watch::Sender::new(false),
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
        let result = work(state, &mut Step { now, wall_clock_ms, image, journal: &mut &*self });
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

    async fn loaded(&self) -> Result<(), ErrorCode> {
        let mut is_loaded = self.is_loaded.subscribe();
        let loaded = timeout(LOAD_PATIENCE, is_loaded.wait_until(|&is_loaded| is_loaded)).await;
        loaded.map_err(|_| ErrorCode::CoordinatorLoadInProgress)
    }

    fn unload(&self) {
        *self.state.lock() = None;
        self.is_loaded.send(true);
    }

    async fn run(self: Arc<Self>) {
        let mut is_reported = false;
        let mut state = loop {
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
        while self.committed().await.is_err() {
            sleep(LOAD_RETRY_PAUSE).await;
        }
        self.machine.start(&mut state, Instant::now(), &self.replicas.image());
        *self.state.lock() = Some(state);
        self.is_loaded.send(true);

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
        let max_bytes = self.replica.config().produce.max_decompressed_bytes;
        loop {
            let chunk = self.replica.load(next, self.epoch).await.map_err(Malformed::from_error)?;
            if chunk.is_empty() {
                return Ok(state);
            }
            for batch in Batches(chunk) {
                let batch = batch?;
                for record in batch.records(max_bytes)?.iter() {
                    let record = record?;
                    self.machine.replay(&mut state, record.key.unwrap_or_default(), record.value)?;
                }
                next = Some(batch.header().end_offset());
            }
            tokio::task::yield_now().await;
        }
    }
}

impl<M: Machine> Journal for &Shard<M> {
    fn append(&mut self, records: &mut dyn Iterator<Item = Entry>) -> Result<(), ErrorCode> {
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
        let terms = WriteTerms { needs_commit: true, leader_epoch: Some(self.epoch), sequence_if_unknown: None };
        self.replica.append(batch.finish(Codec::None, None), terms).map(drop).map_err(|error| for_client(error.code()))
    }
}

/// A client of a coordinator knows nothing of logs, and can only try again here or look elsewhere.
fn for_client(error: ErrorCode) -> ErrorCode {
    match error {
        ErrorCode::NotLeaderOrFollower | ErrorCode::KafkaStorageError => ErrorCode::NotCoordinator,
        _ => ErrorCode::CoordinatorNotAvailable,
    }
}
