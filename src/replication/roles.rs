//! Turning metadata into replicas: creating them, deleting them, and telling each whom to follow.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use floodmark_config::TopicConfig;
use floodmark_controller::MetadataUpdate;
use floodmark_host::DiskResult;
use floodmark_metadata::{BrokerState, MetadataChange, MetadataImage, MetadataRecord, Partition, Topic};
use floodmark_storage::LogName;
use floodmark_wire::{LeaderEpoch, NodeId, PartitionId, TopicId};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::fetcher::ReplicaFetcher;
use crate::topic_configs::TopicConfigs;
use crate::{Replica, ReplicaManager};

pub struct RoleAssigner {
    replicas: ReplicaManager,
    configs: TopicConfigs,
    fetchers: BTreeMap<NodeId, ReplicaFetcher>,
    /// Whom each follower fetches from, and in which epoch.
    leaders: BTreeMap<PartitionId, (NodeId, LeaderEpoch)>,
    /// The throttled followers that are outside the ISR, each with its leader.
    catching_up: BTreeMap<PartitionId, NodeId>,
}

impl RoleAssigner {
    pub fn new(replicas: &ReplicaManager) -> Self {
        Self {
            replicas: replicas.clone(),
            configs: TopicConfigs::new(replicas.context.broker.id, replicas.context.control.config.clone()),
            fetchers: BTreeMap::new(),
            leaders: BTreeMap::new(),
            catching_up: BTreeMap::new(),
        }
    }

    pub async fn follow_metadata(mut self, mut updates: mpsc::UnboundedReceiver<MetadataUpdate>) {
        while let Some(MetadataUpdate { image, changes }) = updates.recv().await {
            if let Err(error) = self.apply(image, changes.as_deref()).await {
                return self.replicas.context.control.fatal.raise(error);
            }
        }
    }

    /// With `changes`, this costs what they do. Without, everything is looked at.
    pub async fn apply(&mut self, image: Arc<MetadataImage>, changes: Option<&[MetadataChange]>) -> DiskResult<()> {
        let shared = self.replicas.context.clone();
        let _job = shared.control.watchdog.watch_job("a change of roles");
        let (me, has_gap) = (shared.broker.id, changes.is_none());
        let changes = changes.filter(|changes| !self.configs.apply_changes(&image, changes));
        if changes.is_none() {
            self.configs.reload(&image);
            shared.throttles.lock().rates = self.configs.rates(&image);
        }
        let touched = self.affected_partitions(&image, changes);
        let ours = |id: PartitionId| {
            let partition = image.partition(id).filter(|partition| partition.replicas.contains(&shared.broker.id))?;
            Some((image.topic(id.topic)?, partition))
        };

        // First, so that a topic which is created again finds its directory's name free.
        let is_gone = |id| {
            ours(id).is_none_or(|(topic, partition)| has_gap && self.may_be_left_over(&image, id, topic, partition))
        };
        let gone = touched.iter().filter(|&&id| is_gone(id));
        let gone: Vec<_> = gone.filter_map(|id| self.replicas.table.write().remove(id)).collect();
        if !gone.is_empty() {
            gone.iter().for_each(|replica| self.set_leader(replica.id(), None));
            let predates_restore = image.restored_at_version != self.replicas.image().restored_at_version;
            let (store, image) = (shared.store.clone(), image.clone());
            let remove = move || {
                gone.iter().try_for_each(|replica| replica.remove(&image, predates_restore))?;
                // A checkpoint must not speak of the old log once a new one can have its directory's name.
                store.flush_lowered_checkpoints()
            };
            shared.host.blocking(remove).await?;
            shared.check_failed_directories();
        }

        let mut leaderless = Vec::new();
        let mut configs: BTreeMap<TopicId, Arc<TopicConfig>> = BTreeMap::new();
        for (id, (topic, partition)) in touched.iter().filter_map(|&id| Some((id, ours(id)?))) {
            let config = configs.entry(topic.id).or_insert_with(|| self.configs.for_topic(&image, topic)).clone();
            let is_throttled =
                !partition.in_sync_replicas.contains(&me) && config.throttled_followers.contains(id.index, me);
            self.restore_stray_log(&image, id, topic, &config).await?;
            self.find_or_create(id, topic, &config).apply_partition_record(partition, config, &image);
            self.set_leader(id, leader_to_follow(partition, me));
            self.catching_up.extend(partition.leader.filter(|_| is_throttled).map(|leader| (id, leader)));
            leaderless.extend(partition.leader.is_none().then_some(id));
        }

        shared.throttles.lock().throttled_leader_count = BTreeSet::from_iter(self.catching_up.values()).len();
        self.record_departures(&image);
        shared.image.send(image.clone());
        shared.control.watchdog.set_applied_version(image.version);
        // Only now, since whoever takes a mark drops it if the image shows a leader.
        leaderless.into_iter().for_each(|id| shared.leaderless.mark(id));
        let activates = |change: &MetadataChange| matches!(change, MetadataChange::Put(MetadataRecord::Broker(broker)) if broker.state == BrokerState::Active);
        if changes.is_none_or(|changes| changes.iter().any(activates)) {
            self.replicas.all().iter().for_each(|replica| replica.review_isr(&image));
        }
        Ok(())
    }

    /// Whether a log may be from before this broker was taken off the partition, which it has not seen, and put back.
    /// Meanwhile the others may have dropped tombstones, and it would bring those keys back.
    fn may_be_left_over(&self, image: &MetadataImage, id: PartitionId, topic: &Topic, partition: &Partition) -> bool {
        let me = self.replicas.context.broker.id;
        // A removal raises the leader epoch.
        let is_behind = |replica: Arc<Replica>| {
            replica.leader_epoch() != Some(partition.leader_epoch) && !replica.retire_if_offline()
        };
        partition.is_adding_replica(me)
            && !partition.is_clean_election_candidate(me)
            && self.configs.for_topic(image, topic).compaction.is_some()
            && self.replicas.get(id).is_some_and(is_behind)
    }

    fn record_departures(&self, image: &MetadataImage) {
        let before = self.replicas.image();
        let gone = image.brokers().filter(|broker| matches!(broker.state, BrokerState::Fenced | BrokerState::Stopped));
        let departed = gone.map(|broker| broker.id_and_epoch()).filter(|life| life.is_active(&before));
        self.replicas.context.departures.lock().extend(departed.map(|life| (life.id, (life, Instant::now()))));
    }

    fn affected_partitions(&self, image: &MetadataImage, changes: Option<&[MetadataChange]>) -> BTreeSet<PartitionId> {
        let table = self.replicas.table.read();
        let Some(changes) = changes else {
            return table.keys().copied().chain(image.partitions().map(|(id, _)| id)).collect();
        };
        let held_of =
            |topic| table.range(PartitionId::new(topic, 0)..=PartitionId::new(topic, i32::MAX)).map(|(&id, _)| id);
        let mut touched = BTreeSet::new();
        for change in changes {
            match change {
                MetadataChange::Put(MetadataRecord::Partition(id, _)) => touched.extend([*id]),
                MetadataChange::Put(MetadataRecord::Topic(topic)) => touched.extend(held_of(topic.id)),
                MetadataChange::RemoveTopic(topic) => touched.extend(held_of(*topic)),
                MetadataChange::Put(_) | MetadataChange::RemoveOverrides(_) | MetadataChange::RemoveAccess(_) => {}
            }
        }
        touched
    }

    /// If the partition's log was kept aside under other metadata, makes it the replica's log again.
    async fn restore_stray_log(
        &self,
        image: &MetadataImage,
        id: PartitionId,
        topic: &Topic,
        config: &Arc<TopicConfig>,
    ) -> DiskResult<()> {
        let shared = &self.replicas.context;
        let restored_at = image.restored_at_version;
        if self.replicas.get(id).is_some() || !shared.store.has_restorable_stray(id, restored_at) {
            return Ok(());
        }
        let store = shared.store.clone();
        let name = LogName { id, topic: topic.name.clone() };
        let config = config.clone();
        let now_ms = shared.host.wall_clock_ms();
        if let Some(log) = shared.host.blocking(move || store.restore_stray(name, restored_at, config, now_ms)).await? {
            self.replicas.table.write().insert(id, Replica::new(shared.clone(), log.into()));
        }
        Ok(())
    }

    fn find_or_create(&self, id: PartitionId, topic: &Topic, config: &Arc<TopicConfig>) -> Arc<Replica> {
        let shared = &self.replicas.context;
        let create = || {
            let wanted = shared.move_destinations.lock().remove(&id).map(|destination| destination.path);
            let log = shared.store.create(LogName { id, topic: topic.name.clone() }, config.clone(), wanted.as_deref());
            Replica::new(shared.clone(), log.into())
        };
        self.replicas.table.write().entry(id).or_insert_with(create).clone()
    }

    fn set_leader(&mut self, id: PartitionId, leader: Option<(NodeId, LeaderEpoch)>) {
        self.catching_up.remove(&id);
        let old = match leader {
            Some(leader) => self.leaders.insert(id, leader),
            None => self.leaders.remove(&id),
        };
        if old == leader {
            return;
        }
        if let Some((old, _)) = old
            && self.fetchers.get(&old).is_some_and(|fetcher| !fetcher.remove(id))
        {
            self.fetchers.remove(&old);
        }
        if let Some((new, _)) = leader {
            self.fetchers.entry(new).or_insert_with(|| ReplicaFetcher::start(&self.replicas, new)).add(id);
        }
    }
}

fn leader_to_follow(partition: &Partition, me: NodeId) -> Option<(NodeId, LeaderEpoch)> {
    partition.leader.filter(|&leader| leader != me).map(|leader| (leader, partition.leader_epoch))
}
