//! Runs one state machine, called a shard, for each partition of an internal topic that this broker leads.
//!
//! A shard's memory always matches the end of its log: a change to stored state is kept only if
//! [`CoordinatorJournal::append`] succeeds. Responses then wait for the high watermark to reach that end within the
//! same leader epoch, so no client is ever told something that a new coordinator might not know.

mod machine;
mod shard;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{Host, Task};
use floodmark_replication::ReplicaManager;
use floodmark_wire::{ErrorCode, PartitionId};
use parking_lot::RwLock;

pub use machine::*;
pub use shard::Shard;

/// The shards of one internal topic on this broker.
pub struct CoordinatorRuntime<M: CoordinatorStateMachine> {
    host: Host,
    replicas: ReplicaManager,
    topic: &'static str,
    machine: M,
    commit_timeout: Duration,
    /// The shards, by partition index.
    shards: RwLock<BTreeMap<i32, RunningShard<M>>>,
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
        Self { host, replicas, topic, machine, commit_timeout, shards: RwLock::default() }
    }

    /// Loads and unloads shards as leadership comes and goes, so that their timers run without waiting for a request.
    pub async fn follow_leadership(&self) {
        let mut images = self.replicas.watch_image();
        loop {
            let topic = images.borrow_and_update().topic_named(self.topic).cloned();
            match topic {
                Some(topic) => {
                    for index in 0..topic.partition_count {
                        self.reconcile_shard(PartitionId::new(topic.id, index));
                    }
                }
                None => {
                    let mut shards = self.shards.write();
                    for (shard, _task) in std::mem::take(&mut *shards).into_values() {
                        shard.unload();
                    }
                }
            }
            images.next_change().await;
        }
    }

    /// The partition that holds `key`, chosen by Java's string hash as in Kafka. `None` until the topic exists.
    pub fn partition_for(&self, key: &str) -> Option<PartitionId> {
        let topic = self.replicas.image().topic_named(self.topic)?.clone();
        let java_hash = key.encode_utf16().fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
        Some(PartitionId::new(topic.id, java_hash.checked_abs().unwrap_or(0) % topic.partition_count))
    }

    /// The loaded shard that holds `key`.
    pub async fn shard_for(&self, key: &str) -> Result<Arc<Shard<M>>, ErrorCode> {
        self.loaded_shard(self.partition_for(key).ok_or(ErrorCode::NotCoordinator)?).await
    }

    /// The shard of partition `id`, after a brief wait if it is still loading.
    pub async fn loaded_shard(&self, id: PartitionId) -> Result<Arc<Shard<M>>, ErrorCode> {
        let shard = self.reconcile_shard(id).ok_or(ErrorCode::NotCoordinator)?;
        shard.wait_until_loaded().await?;
        Ok(shard)
    }

    /// The shards of all the partitions that this broker leads, once they are loaded.
    pub async fn loaded_shards(&self) -> Result<Vec<Arc<Shard<M>>>, ErrorCode> {
        let shards = self.led_shards();
        for shard in &shards {
            shard.wait_until_loaded().await?;
        }
        Ok(shards)
    }

    /// The shards of all the partitions that this broker leads, whether or not they are loaded.
    pub fn led_shards(&self) -> Vec<Arc<Shard<M>>> {
        let topic = self.replicas.image().topic_named(self.topic).cloned();
        let ids =
            topic.iter().flat_map(|topic| (0..topic.partition_count).map(|index| PartitionId::new(topic.id, index)));
        ids.filter_map(|id| self.reconcile_shard(id)).collect()
    }

    /// Checks that this broker is still the partition's leader, so that no successor can have newer state. Then it
    /// waits until everything in `shard` is committed.
    pub async fn confirm_leadership(&self, shard: &Shard<M>) -> Result<(), ErrorCode> {
        if !self.replicas.unconfirmed_leaderships([shard.replica.id()]).await.is_empty() {
            return Err(ErrorCode::NotCoordinator);
        }
        shard.wait_for_commit().await
    }

    /// Returns the shard for the epoch in which this broker currently leads `id`, and starts it if necessary. A shard
    /// of any other epoch is unloaded. Returns `None` if this broker is not the leader.
    pub fn reconcile_shard(&self, id: PartitionId) -> Option<Arc<Shard<M>>> {
        // The usual case takes no lock that the requests for other shards would wait for.
        let running = self.shards.read().get(&id.index).map(|(shard, _)| shard.clone());
        let is_current =
            |shard: &Arc<Shard<M>>| shard.replica.id() == id && shard.replica.leading_epoch() == Some(shard.epoch);
        running.filter(is_current).or_else(|| self.replace_shard(id))
    }

    fn replace_shard(&self, id: PartitionId) -> Option<Arc<Shard<M>>> {
        let mut shards = self.shards.write();
        let leading = self.replicas.get(id).and_then(|replica| Some((replica.leading_epoch()?, replica)));
        if let Some((shard, _)) = shards.get(&id.index) {
            if leading.as_ref().is_some_and(|(epoch, _)| (*epoch, id) == (shard.epoch, shard.replica.id())) {
                return Some(shard.clone());
            }
            shard.unload();
            shards.remove(&id.index);
        }
        let (epoch, replica) = leading?;
        let host = self.host.clone();
        let replicas = self.replicas.clone();
        let machine = self.machine.clone();
        let shard = Arc::new(Shard::new(host, replicas, machine, replica, epoch, self.commit_timeout));
        shards.insert(id.index, (shard.clone(), self.host.spawn(shard.clone().run())));
        Some(shard)
    }
}
