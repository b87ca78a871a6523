//! Turning metadata into replicas: creating them, deleting them, and telling each whom to follow.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use floodmark_config::TopicConfig;
use floodmark_controller::Update;
use floodmark_host::DiskResult;
use floodmark_metadata::{BrokerState, Change, Image, Partition, Record, Topic};
use floodmark_storage::LogName;
use floodmark_wire::{LeaderEpoch, NodeId, PartitionId, TopicId};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::fetcher::Fetcher;
use crate::topic_configs::TopicConfigs;
use crate::{Replica, Replicas};

pub struct Roles {
    replicas: Replicas,
    configs: TopicConfigs,
    fetchers: BTreeMap<NodeId, Fetcher>,
    /// Whom each follower fetches from, and in which epoch.
    leaders: BTreeMap<PartitionId, (NodeId, LeaderEpoch)>,
    /// The throttled followers that are outside the ISR, each with its leader.
    catching_up: BTreeMap<PartitionId, NodeId>,
}

impl Roles {
    pub fn new(replicas: &Replicas) -> Self {
        Self {
            replicas: replicas.clone(),
            configs: TopicConfigs::new(replicas.shared.broker.id, replicas.shared.control.config.clone()),
            fetchers: BTreeMap::new(),
            leaders: BTreeMap::new(),
            catching_up: BTreeMap::new(),
        }
    }

    pub async fn follow(mut self, mut updates: mpsc::UnboundedReceiver<Update>) {
        while let Some(Update { image, changes }) = updates.recv().await {
            if let Err(error) = self.apply(image, changes.as_deref()).await {
                return self.replicas.shared.control.fatal.raise(error);
            }
        }
    }

    /// With `changes`, this costs what they do. Without, everything is looked at.
    pub async fn apply(&mut self, image: Arc<Image>, changes: Option<&[Change]>) -> DiskResult<()> {
        let shared = self.replicas.shared.clone();
        let _job = shared.control.vitals.begin("a change of roles");
        let (me, has_gap) = (shared.broker.id, changes.is_none());
        let changes = changes.filter(|changes| !self.configs.follow(&image, changes));
        if changes.is_none() {
            self.configs.read_defaults(&image);
            shared.throttles.lock().rates = self.configs.rates(&image);
        }
        let touched = self.touched(&image, changes);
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
            let predates_restore = image.restored_at != self.replicas.image().restored_at;
            let (store, image) = (shared.store.clone(), image.clone());
            let remove = move || {
                gone.iter().try_for_each(|replica| replica.remove(&image, predates_restore))?;
                // A checkpoint must not speak of the old log once a new one can have its directory's name.
                store.lower_checkpoints()
            };
            shared.host.blocking(remove).await?;
            shared.note_outage();
        }

        let mut leaderless = Vec::new();
        let mut configs: BTreeMap<TopicId, Arc<TopicConfig>> = BTreeMap::new();
        for (id, (topic, partition)) in touched.iter().filter_map(|&id| Some((id, ours(id)?))) {
            let config = configs.entry(topic.id).or_insert_with(|| self.configs.of(&image, topic)).clone();
            let is_throttled =
                !partition.in_sync_replicas.contains(&me) && config.throttled_followers.contains(id.index, me);
            self.take_back_stray(&image, id, topic, &config).await?;
            self.find_or_create(id, topic, &config).assume(partition, config, &image);
            self.set_leader(id, leader_to_follow(partition, me));
            self.catching_up.extend(partition.leader.filter(|_| is_throttled).map(|leader| (id, leader)));
            leaderless.extend(partition.leader.is_none().then_some(id));
        }

        shared.throttles.lock().sources = BTreeSet::from_iter(self.catching_up.values()).len();
        self.note_departures(&image);
        shared.image.send(image.clone());
        shared.control.vitals.note_applied(image.version);
        // Only now, since whoever takes a mark drops it if the image shows a leader.
        leaderless.into_iter().for_each(|id| shared.leaderless.mark(id));
        let activates = |change: &Change| matches!(change, Change::Put(Record::Broker(broker)) if broker.state == BrokerState::Active);
        if changes.is_none_or(|changes| changes.iter().any(activates)) {
            self.replicas.all().iter().for_each(|replica| replica.review_isr(&image));
        }
        Ok(())
    }

    /// Whether a log may be from before this broker was taken off the partition, which it has not seen, and put back.
    /// Meanwhile the others may have dropped tombstones, and it would bring those keys back.
    fn may_be_left_over(&self, image: &Image, id: PartitionId, topic: &Topic, partition: &Partition) -> bool {
        let me = self.replicas.shared.broker.id;
        // A removal raises the leader epoch.
        let is_behind = |replica: Arc<Replica>| {
            replica.leader_epoch() != Some(partition.leader_epoch) && !replica.retire_if_offline()
        };
        partition.is_newcomer(me)
            && !partition.has_standing(me)
            && self.configs.of(image, topic).compaction.is_some()
            && self.replicas.get(id).is_some_and(is_behind)
    }

    fn note_departures(&self, image: &Image) {
        let before = self.replicas.image();
        let gone = image.brokers().filter(|broker| matches!(broker.state, BrokerState::Fenced | BrokerState::Stopped));
        let departed = gone.map(|broker| broker.life()).filter(|life| life.is_active(&before));
        self.replicas.shared.departures.lock().extend(departed.map(|life| (life.id, (life, Instant::now()))));
    }

    fn touched(&self, image: &Image, changes: Option<&[Change]>) -> BTreeSet<PartitionId> {
        let table = self.replicas.table.read();
        let Some(changes) = changes else {
            return table.keys().copied().chain(image.partitions().map(|(id, _)| id)).collect();
        };
        let held_of =
            |topic| table.range(PartitionId::new(topic, 0)..=PartitionId::new(topic, i32::MAX)).map(|(&id, _)| id);
        let mut touched = BTreeSet::new();
        for change in changes {
            match change {
                Change::Put(Record::Partition(id, _)) => touched.extend([*id]),
                Change::Put(Record::Topic(topic)) => touched.extend(held_of(topic.id)),
                Change::RemoveTopic(topic) => touched.extend(held_of(*topic)),
                Change::Put(_) | Change::RemoveOverrides(_) | Change::RemoveAccess(_) => {}
            }
        }
        touched
    }

    /// If the partition's log was kept aside under other metadata, makes it the replica's log again.
    async fn take_back_stray(
        &self,
        image: &Image,
        id: PartitionId,
        topic: &Topic,
        config: &Arc<TopicConfig>,
    ) -> DiskResult<()> {
        let shared = &self.replicas.shared;
        let restored_at = image.restored_at;
        if self.replicas.get(id).is_some() || !shared.store.has_stray_of(id, restored_at) {
            return Ok(());
        }
        let store = shared.store.clone();
        let name = LogName { id, topic: topic.name.clone() };
        let config = config.clone();
        let now_ms = shared.host.wall_clock_ms();
        if let Some(log) = shared.host.blocking(move || store.take_back(name, restored_at, config, now_ms)).await? {
            self.replicas.table.write().insert(id, Replica::new(shared.clone(), log.into()));
        }
        Ok(())
    }

    fn find_or_create(&self, id: PartitionId, topic: &Topic, config: &Arc<TopicConfig>) -> Arc<Replica> {
        let shared = &self.replicas.shared;
        let create = || {
            let wanted = shared.destinations.lock().remove(&id).map(|destination| destination.path);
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
            self.fetchers.entry(new).or_insert_with(|| Fetcher::start(&self.replicas, new)).add(id);
        }
    }
}

fn leader_to_follow(partition: &Partition, me: NodeId) -> Option<(NodeId, LeaderEpoch)> {
    partition.leader.filter(|&leader| leader != me).map(|leader| (leader, partition.leader_epoch))
}
