//! Runs one state machine for each partition of an internal topic that this broker leads.
//!
//! A machine's memory always matches the end of its log: it changes durable state only once [`Journal::append`] has
//! succeeded. Replies then wait for the high watermark to reach that end within the same leader epoch, so no client
//! is ever told something that a new coordinator could fail to know.

mod machine;
mod shard;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{Host, Task};
use floodmark_replication::ReplicaManager;
use floodmark_wire::{ErrorCode, PartitionId};
use parking_lot::Mutex;

pub use machine::*;
pub use shard::Shard;

pub struct CoordinatorRuntime<M: CoordinatorStateMachine> {
    host: Host,
    replicas: ReplicaManager,
    topic: &'static str,
    machine: M,
    commit_timeout: Duration,
    shards: Mutex<BTreeMap<i32, RunningShard<M>>>,
}

/// A shard, and the task that loads it and runs its timers.
type RunningShard<M> = (Arc<Shard<M>>, Task);

impl<M: CoordinatorStateMachine> CoordinatorRuntime<M> {
    pub fn new(
        host: Host,
        replicas: ReplicaManager,
        topic: &'static str,
        machine: M,
        commit_timeout: Duration,
    ) -> Self {
        Self { host, replicas, topic, machine, commit_timeout, shards: Mutex::default() }
    }

    /// Loads and unloads shards as leadership comes and goes, so that their timers run without waiting for a request.
    pub async fn follow_leadership(&self) {
        let mut images = self.replicas.watch_image();
        loop {
            let topic = images.borrow_and_update().topic_named(self.topic).cloned();
            match topic {
                Some(topic) => (0..topic.partition_count)
                    .for_each(|index| drop(self.reconcile_shard(PartitionId::new(topic.id, index)))),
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
        self.loaded_shard(self.partition_for(key).ok_or(ErrorCode::NotCoordinator)?).await
    }

    pub async fn loaded_shard(&self, id: PartitionId) -> Result<Arc<Shard<M>>, ErrorCode> {
        let shard = self.reconcile_shard(id).ok_or(ErrorCode::NotCoordinator)?;
        shard.wait_until_loaded().await.map(|()| shard)
    }

    /// All that this broker leads, once they are loaded.
    pub async fn loaded_shards(&self) -> Result<Vec<Arc<Shard<M>>>, ErrorCode> {
        let shards = self.led_shards();
        for shard in &shards {
            shard.wait_until_loaded().await?;
        }
        Ok(shards)
    }

    pub fn led_shards(&self) -> Vec<Arc<Shard<M>>> {
        let topic = self.replicas.image().topic_named(self.topic).cloned();
        let ids =
            topic.iter().flat_map(|topic| (0..topic.partition_count).map(|index| PartitionId::new(topic.id, index)));
        ids.filter_map(|id| self.reconcile_shard(id)).collect()
    }

    /// Waits until all that `shard` has shown is committed, and makes sure that no successor could have shown more.
    pub async fn confirm_leadership(&self, shard: &Shard<M>) -> Result<(), ErrorCode> {
        if !self.replicas.unconfirmed_leaderships([shard.replica.id()]).await.is_empty() {
            return Err(ErrorCode::NotCoordinator);
        }
        shard.wait_for_commit().await
    }

    /// The shard for the epoch in which this broker leads `id` now, if it does.
    pub fn reconcile_shard(&self, id: PartitionId) -> Option<Arc<Shard<M>>> {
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
        let (host, replicas, machine) = (self.host.clone(), self.replicas.clone(), self.machine.clone());
        let shard = Arc::new(Shard::new(host, replicas, machine, replica, epoch, self.commit_timeout));
        shards.insert(id.index, (shard.clone(), self.host.spawn(shard.clone().run())));
        Some(shard)
    }
}
