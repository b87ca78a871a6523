//! Applying metadata to a broker's replicas: creating and removing them, making each a leader or a follower, and
//! having each follower fetch from its leader.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use floodmark_config::TopicConfig;
use floodmark_controller::MetadataUpdate;
use floodmark_host::DiskResult;
use floodmark_metadata::{BrokerState, MetadataChange, MetadataImage, MetadataRecord, Partition, Topic};
use floodmark_storage::LogName;
use floodmark_wire::{NodeId, PartitionId, TopicId};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::directories::retire_if_offline;
use crate::disk_scheduler::JobClass;
use crate::fetchers::ReplicaFetchers;
use crate::replica::truncation_jobs;
use crate::replica_state::ReplicaState;
use crate::topic_configs::TopicConfigs;
use crate::{Replica, ReplicaManager};

/// The task that applies each metadata update to the replicas, in order.
pub struct RoleAssigner {
    replicas: ReplicaManager,
    configs: TopicConfigs,
    fetchers: ReplicaFetchers,
    /// The throttled followers that are outside the ISR, each with its leader.
    catching_up: BTreeMap<PartitionId, NodeId>,
}

impl RoleAssigner {
    pub fn new(replicas: &ReplicaManager) -> Self {
        Self {
            replicas: replicas.clone(),
            configs: TopicConfigs::new(replicas.context.broker.id, replicas.context.control.config.clone()),
            fetchers: ReplicaFetchers::new(replicas),
            catching_up: BTreeMap::new(),
        }
    }

    /// Applies every update, and stops the node on a disk error.
    pub async fn follow_metadata(mut self, mut updates: mpsc::UnboundedReceiver<MetadataUpdate>) {
        while let Some(MetadataUpdate { image, changes }) = updates.recv().await {
            if let Err(error) = self.apply(image, changes.as_deref()).await {
                self.replicas.context.control.fatal.raise(error);
                return;
            }
        }
    }

    /// Brings the replicas into line with `image`, and then publishes it to the rest of the broker. With `changes`,
    /// only the partitions that they affect are visited. Without, every partition is.
    pub async fn apply(&mut self, image: Arc<MetadataImage>, changes: Option<&[MetadataChange]>) -> DiskResult<()> {
        let context = self.replicas.context.clone();
        let _job = context.control.watchdog.watch_job("a change of roles");
        let me = context.broker.id;
        let has_gap = changes.is_none();
        let affects_all_configs = changes.is_some_and(|changes| self.configs.apply_changes(&image, changes));
        let changes = if affects_all_configs { None } else { changes };
        if changes.is_none() {
            self.configs.reload(&image);
            context.throttles.lock().rates = self.configs.rates(&image);
            self.fetchers.set_count(self.configs.fetcher_count(&image));
        }
        let affected = self.affected_partitions(&image, changes);
        let assigned_here = |id: PartitionId| {
            let partition = image.partition(id).filter(|partition| partition.replicas.contains(&context.broker.id))?;
            Some((image.topic(id.topic)?, partition))
        };

        // Removals come first, so that a topic which is created again finds its directory's name free.
        let is_gone = |id| {
            assigned_here(id)
                .is_none_or(|(topic, partition)| has_gap && self.may_be_left_over(&image, id, topic, partition))
        };
        let mut removed = Vec::new();
        for &id in &affected {
            if is_gone(id)
                && let Some(replica) = self.replicas.table.write().remove(&id)
            {
                removed.push(replica);
            }
        }
        if !removed.is_empty() {
            for replica in &removed {
                self.fetchers.remove(replica.id());
                self.catching_up.remove(&replica.id());
            }
            let predates_restore = image.restored_at_version != self.replicas.image().restored_at_version;
            let remove = |replica: Arc<Replica>| {
                let image = image.clone();
                replica.run_log_job(JobClass::Urgent, move |replica| {
                    truncation_jobs::remove(replica, image, predates_restore)
                })
            };
            for removal in Vec::from_iter(removed.into_iter().map(remove)) {
                removal.await?;
            }
            // The checkpoints must forget the old log before a new one can take its directory's name.
            let store = context.store.clone();
            context.host.blocking(move || store.flush_lowered_checkpoints()).await?;
            context.check_failed_directories();
        }

        let mut leaderless = Vec::new();
        let mut configs: BTreeMap<TopicId, Arc<TopicConfig>> = BTreeMap::new();
        for &id in &affected {
            let Some((topic, partition)) = assigned_here(id) else { continue };
            let config = configs.entry(topic.id).or_insert_with(|| self.configs.for_topic(&image, topic)).clone();
            let is_throttled =
                !partition.in_sync_replicas.contains(&me) && config.throttled_followers.contains(id.index, me);
            self.restore_stray_log(&image, id, topic, &config).await?;
            let replica = self.find_or_create(id, topic, &config);
            replica.handle(|state, context| state.on_metadata(partition, config, &image, context));
            self.fetchers.update(id, partition);
            self.catching_up.remove(&id);
            match partition.leader {
                Some(leader) if is_throttled => {
                    self.catching_up.insert(id, leader);
                }
                Some(_) => {}
                None => leaderless.push(id),
            }
        }

        context.throttles.lock().throttled_leader_count = BTreeSet::from_iter(self.catching_up.values()).len();
        self.record_departures(&image);
        context.image.send(image.clone());
        context.control.watchdog.set_applied_version(image.version);
        // These marks must follow the new image, because the task that takes a mark drops it if its image shows a
        // leader.
        for id in leaderless {
            context.leaderless.mark(id);
        }
        let activates_broker = |change: &MetadataChange| match change {
            MetadataChange::Put(MetadataRecord::Broker(broker)) => broker.state == BrokerState::Active,
            _ => false,
        };
        if changes.is_none_or(|changes| changes.iter().any(activates_broker)) {
            for replica in self.replicas.all() {
                replica.handle(|state, context| state.on_broker_activated(&image, context));
            }
        }
        Ok(())
    }

    /// Whether a compacted log may be left over from an earlier assignment: this broker may have been removed from the
    /// partition and added again, in metadata that it never saw. The other replicas may have removed tombstones
    /// meanwhile, and the old log would bring those keys back.
    fn may_be_left_over(&self, image: &MetadataImage, id: PartitionId, topic: &Topic, partition: &Partition) -> bool {
        let me = self.replicas.context.broker.id;
        // Removing a replica raises the leader epoch, so a replica that is in the current epoch has missed no removal.
        let is_behind = |replica: Arc<Replica>| {
            replica.inspect(ReplicaState::leader_epoch) != Some(partition.leader_epoch) && !retire_if_offline(&replica)
        };
        partition.is_adding_replica(me)
            && !partition.is_clean_election_candidate(me)
            && self.configs.for_topic(image, topic).compaction.is_some()
            && self.replicas.get(id).is_some_and(is_behind)
    }

    /// Records the brokers that were active in the previous image, and are fenced or stopped in `image`.
    fn record_departures(&self, image: &MetadataImage) {
        let before = self.replicas.image();
        let removed =
            image.brokers().filter(|broker| matches!(broker.state, BrokerState::Fenced | BrokerState::Stopped));
        let departed = removed.map(|broker| broker.id_and_epoch()).filter(|broker| broker.is_active(&before));
        self.replicas.context.departures.lock().extend(departed.map(|broker| (broker.id, (broker, Instant::now()))));
    }

    /// The partitions that `changes` may affect. Without `changes`, every partition in the image or on this broker.
    fn affected_partitions(&self, image: &MetadataImage, changes: Option<&[MetadataChange]>) -> BTreeSet<PartitionId> {
        let table = self.replicas.table.read();
        let Some(changes) = changes else {
            return table.keys().copied().chain(image.partitions().map(|(id, _)| id)).collect();
        };
        let replicas_of =
            |topic| table.range(PartitionId::new(topic, 0)..=PartitionId::new(topic, i32::MAX)).map(|(&id, _)| id);
        let mut affected = BTreeSet::new();
        for change in changes {
            match change {
                MetadataChange::Put(MetadataRecord::Partition(id, _)) => {
                    affected.insert(*id);
                }
                MetadataChange::Put(MetadataRecord::Topic(topic)) => affected.extend(replicas_of(topic.id)),
                MetadataChange::RemoveTopic(topic) => affected.extend(replicas_of(*topic)),
                MetadataChange::Put(_)
                | MetadataChange::RemoveOverrides(_)
                | MetadataChange::RemoveAccess(_)
                | MetadataChange::RemoveEvent(_) => {}
            }
        }
        affected
    }

    /// If the partition's log was quarantined under other metadata, makes it the replica's log again.
    async fn restore_stray_log(
        &self,
        image: &MetadataImage,
        id: PartitionId,
        topic: &Topic,
        config: &Arc<TopicConfig>,
    ) -> DiskResult<()> {
        let context = &self.replicas.context;
        let restored_at = image.restored_at_version;
        if self.replicas.get(id).is_some() || !context.store.has_restorable_stray(id, restored_at) {
            return Ok(());
        }
        let store = context.store.clone();
        let name = LogName { id, topic: topic.name.clone() };
        let config = config.clone();
        let now_ms = context.host.wall_clock_ms();
        if let Some(log) = context.host.blocking(move || store.restore_stray(name, restored_at, config, now_ms)).await?
        {
            self.replicas.table.write().insert(id, Replica::new(context.clone(), log.into()));
        }
        Ok(())
    }

    fn find_or_create(&self, id: PartitionId, topic: &Topic, config: &Arc<TopicConfig>) -> Arc<Replica> {
        let context = &self.replicas.context;
        let create = || {
            let directory = context.move_destinations.lock().remove(&id).map(|destination| destination.path);
            let cordoned = context.control.live_config.borrow().cordoned_dirs.clone();
            let name = LogName { id, topic: topic.name.clone() };
            let log = context.store.create_avoiding(&cordoned, name, config.clone(), directory.as_deref());
            Replica::new(context.clone(), log.into())
        };
        self.replicas.table.write().entry(id).or_insert_with(create).clone()
    }
}
