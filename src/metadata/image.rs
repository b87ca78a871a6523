//! All the records at one version, arranged for lookup.

use std::sync::Arc;

use floodmark_config::table::{MIN_INSYNC_REPLICAS, UNCLEAN_ELECTION};
use floodmark_config::{Overrides, Sources, Values, default_min_isr, default_replication_factor};
use floodmark_security::Access;
use floodmark_wire::{ClusterId, DirectoryId, FormatLevel, NodeId, PartitionId, ProducerId, TopicId};
use rpds::RedBlackTreeMapSync as Map;

use crate::deletions::DeletedTopics;
use crate::{
    Broker, BrokerState, Change, Lineage, OFFSETS_TOPIC, Owner, Partition, Record, Settings, TRANSACTIONS_TOPIC, Topic,
};

/// The maps share structure: a clone costs nothing, and a change costs what it touches.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Image {
    /// How many batches of changes have been applied.
    pub version: u64,
    pub cluster_id: Option<ClusterId>,
    given_name: Option<Arc<str>>,
    pub format_level: FormatLevel,
    /// The version at which this was last restored from a backup, or 0.
    pub restored_at: u64,
    pub lineage: Arc<Lineage>,
    pub settings: Arc<Settings>,
    pub access: Access,
    /// Changes whenever a topic comes, grows or goes.
    pub topics_fingerprint: u128,
    pub(crate) next_producer_id: ProducerId,
    pub(crate) generated_node_ids: Map<DirectoryId, NodeId>,
    pub(crate) deleted_topics: DeletedTopics,
    brokers: Map<NodeId, Arc<Broker>>,
    topics: Map<TopicId, Arc<Topic>>,
    topics_by_name: Map<Arc<str>, Arc<Topic>>,
    /// Kafka treats `.` and `_` as the same in topic names, because its metrics do.
    names_by_underscored: Map<String, Arc<str>>,
    partitions: Map<PartitionId, Arc<Partition>>,
    overrides: Map<Owner, Arc<Overrides>>,
    /// The size of the records that hold clients' text.
    text_bytes: usize,
}

/// Generous for a partition's record with a dozen replicas.
const PARTITION_BYTES: usize = 128;

impl Image {
    pub fn apply(&mut self, change: &Change) {
        self.text_bytes -= self.text_bytes_at(change);
        self.replace(change.clone());
        self.text_bytes += self.text_bytes_at(change);
    }

    /// About what a snapshot takes.
    pub(crate) fn size_bytes(&self) -> usize {
        self.text_bytes + PARTITION_BYTES * self.partition_count()
    }

    /// Of the record that `change` would replace, if that is of a kind which clients fill.
    fn text_bytes_at(&self, change: &Change) -> usize {
        let topic = |id| self.topics.get(id).cloned().map(Record::Topic);
        let record = match change {
            Change::Put(Record::Topic(new)) => topic(&new.id),
            Change::RemoveTopic(id) => topic(id),
            Change::Put(Record::Overrides(owner, _)) | Change::RemoveOverrides(owner) => {
                self.overrides.get(owner).map(|overrides| Record::Overrides(owner.clone(), overrides.clone()))
            }
            Change::Put(Record::Access(entry)) => self.access.get(entry.key()).map(Record::Access),
            Change::RemoveAccess(key) => self.access.get(key.clone()).map(Record::Access),
            Change::Put(_) => None,
        };
        record.map_or(0, |record| Change::Put(record).size_bytes())
    }

    fn replace(&mut self, change: Change) {
        match change {
            Change::Put(Record::ClusterId(id)) => self.cluster_id = Some(id),
            Change::Put(Record::ClusterName(name)) => self.given_name = Some(name),
            Change::Put(Record::NextProducerId(id)) => self.next_producer_id = id,
            Change::Put(Record::GeneratedNodeId(directory, id)) => self.generated_node_ids.insert_mut(directory, id),
            Change::Put(Record::Broker(broker)) => self.brokers.insert_mut(broker.id, broker),
            Change::Put(Record::Topic(topic)) => {
                self.topics_fingerprint ^=
                    topic.fingerprint() ^ self.topics.get(&topic.id).map_or(0, |old| old.fingerprint());
                self.names_by_underscored.insert_mut(topic.name.replace('.', "_"), topic.name.clone());
                self.topics_by_name.insert_mut(topic.name.clone(), topic.clone());
                self.topics.insert_mut(topic.id, topic);
            }
            Change::Put(Record::Partition(id, partition)) => self.partitions.insert_mut(id, partition),
            Change::Put(Record::Settings(settings)) => self.settings = settings,
            Change::Put(Record::Overrides(owner, overrides)) => self.overrides.insert_mut(owner, overrides),
            Change::Put(Record::FormatLevel(level)) => self.format_level = level,
            Change::Put(Record::Restored(version)) => self.restored_at = version,
            Change::Put(Record::Lineage(lineage)) => self.lineage = lineage,
            Change::Put(Record::Access(entry)) => self.access.put(entry),
            Change::Put(Record::DeletedTopic(serial, id)) => self.deleted_topics.insert(serial, id),
            Change::RemoveAccess(key) => self.access.remove(key),
            Change::RemoveOverrides(owner) => drop(self.overrides.remove_mut(&owner)),
            Change::RemoveTopic(id) => {
                let Some(topic) = self.topics.get(&id).cloned() else { return };
                self.topics_fingerprint ^= topic.fingerprint();
                self.topics.remove_mut(&id);
                self.topics_by_name.remove_mut(&topic.name);
                self.names_by_underscored.remove_mut(&topic.name.replace('.', "_"));
                for index in 0..topic.partition_count {
                    self.partitions.remove_mut(&PartitionId::new(id, index));
                }
            }
        }
    }

    /// The records that, applied to an empty image, give this one.
    pub fn records(&self) -> impl Iterator<Item = Record> {
        (self.cluster_id.map(Record::ClusterId).into_iter())
            .chain([Record::NextProducerId(self.next_producer_id)])
            .chain(self.generated_node_ids.iter().map(|(&directory, &id)| Record::GeneratedNodeId(directory, id)))
            .chain(self.brokers().cloned().map(Record::Broker))
            .chain(self.topics().cloned().map(Record::Topic))
            .chain(self.partitions().map(|(id, partition)| Record::Partition(id, partition.clone())))
            .chain([Record::Settings(self.settings.clone())])
            .chain(self.overrides.iter().map(|(owner, overrides)| Record::Overrides(owner.clone(), overrides.clone())))
            .chain([Record::FormatLevel(self.format_level), Record::Restored(self.restored_at)])
            .chain([Record::Lineage(self.lineage.clone())])
            .chain(self.access.entries().map(Record::Access))
            .chain(self.deleted_topics.records())
            .chain(self.given_name.clone().map(Record::ClusterName))
    }

    /// The cluster's id, as clients and operators know it.
    pub fn cluster_name(&self) -> Option<String> {
        self.given_name.as_deref().map(str::to_owned).or_else(|| Some(self.cluster_id?.to_string()))
    }

    pub fn overrides(&self, owner: &Owner) -> &Overrides {
        const NONE: &Overrides = &Overrides::new();
        self.overrides.get(owner).map_or(NONE, |overrides| overrides)
    }

    pub fn owners_of_overrides(&self) -> impl Iterator<Item = &Owner> {
        self.overrides.keys()
    }

    /// What gives a topic or a group with the overrides `own` its settings on `broker`, whose file has `node`.
    pub fn sources<'a>(&'a self, own: &'a Overrides, broker: NodeId, node: &'a Values) -> Sources<'a> {
        Sources { own, broker: self.overrides(&Owner::Broker(broker)), cluster: &self.settings.overrides, node }
    }

    pub fn broker(&self, id: NodeId) -> Option<&Arc<Broker>> {
        self.brokers.get(&id)
    }

    pub fn brokers(&self) -> impl Iterator<Item = &Arc<Broker>> {
        self.brokers.values()
    }

    pub fn registered_brokers(&self) -> impl Iterator<Item = &Arc<Broker>> {
        self.brokers().filter(|broker| broker.state != BrokerState::Unregistered)
    }

    /// The broker of a replica that could serve: it is active, and the replica's directory works.
    pub fn live_replica(&self, partition: &Partition, id: NodeId) -> Option<&Arc<Broker>> {
        self.active_broker(id).filter(|broker| !partition.offline_replicas.contains(&broker.life()))
    }

    pub fn active_broker(&self, id: NodeId) -> Option<&Arc<Broker>> {
        self.broker(id).filter(|broker| broker.state == BrokerState::Active)
    }

    pub fn active_brokers(&self) -> impl Iterator<Item = &Arc<Broker>> {
        self.brokers().filter(|broker| broker.state == BrokerState::Active)
    }

    pub fn topic(&self, id: TopicId) -> Option<&Arc<Topic>> {
        self.topics.get(&id)
    }

    pub fn topic_named(&self, name: &str) -> Option<&Arc<Topic>> {
        self.topics_by_name.get(name)
    }

    /// The coordinators' topics, as far as they have been created.
    pub fn internal_topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        [OFFSETS_TOPIC, TRANSACTIONS_TOPIC].into_iter().filter_map(|name| self.topic_named(name))
    }

    pub(crate) fn topic_colliding_with(&self, name: &str) -> Option<&str> {
        self.names_by_underscored.get(&name.replace('.', "_")).map(|name| &**name)
    }

    /// In order of name.
    pub fn topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.topics_by_name.values()
    }

    pub fn partition(&self, id: PartitionId) -> Option<&Arc<Partition>> {
        self.partitions.get(&id)
    }

    pub fn partitions(&self) -> impl Iterator<Item = (PartitionId, &Arc<Partition>)> {
        self.partitions.iter().map(|(&id, partition)| (id, partition))
    }

    /// A topic's partitions, from the index `first` on.
    pub fn partitions_of(&self, topic: TopicId, first: i32) -> impl Iterator<Item = (i32, &Arc<Partition>)> {
        let range = PartitionId::new(topic, first)..=PartitionId::new(topic, i32::MAX);
        self.partitions.range(range).map(|(id, partition)| (id.index, partition))
    }

    pub fn topic_count(&self) -> usize {
        self.topics.size()
    }

    pub fn partition_count(&self) -> usize {
        self.partitions.size()
    }

    /// Whether some partition may not yet reflect a change to a broker or a setting.
    pub fn needs_sweep(&self) -> bool {
        self.settings.needs_sweep || self.brokers().any(|broker| !broker.is_swept)
    }

    /// What was set at run time, or else the strictest of the replicas' files; and never more than there are replicas.
    pub(crate) fn min_isr(&self, topic: &Topic, replicas: &[NodeId]) -> u32 {
        let overridden = MIN_INSYNC_REPLICAS.overridden(&topic.overrides, &self.settings.overrides);
        overridden.unwrap_or_else(|| self.min_isr_by_files(replicas)).min(replicas.len() as u32)
    }

    /// The highest `min.insync.replicas` in the files of these replicas' brokers. A file with none counts as the default.
    pub fn min_isr_by_files(&self, replicas: &[NodeId]) -> u32 {
        let default = default_min_isr(replicas.len());
        let of_broker = |broker: &Arc<Broker>| match broker.default_min_isr {
            Broker::MIN_ISR_UNSET => default,
            set => set,
        };
        replicas.iter().filter_map(|&id| self.broker(id)).map(of_broker).max().unwrap_or(default)
    }

    /// The default replication factor, given the brokers that are registered now.
    pub fn default_replication_factor(&self) -> usize {
        default_replication_factor(self.registered_brokers().count())
    }

    /// What was set at run time. Failing that, it takes the controller's file, or those of all the replicas.
    pub fn allows_unclean_election(&self, topic: TopicId, replicas: &[NodeId]) -> bool {
        let overridden = |topic: &Arc<Topic>| UNCLEAN_ELECTION.overridden(&topic.overrides, &self.settings.overrides);
        let allows = |&id| self.broker(id).is_some_and(|broker| broker.allows_unclean_election);
        let by_files = || self.settings.controller_allows_unclean_election || replicas.iter().all(allows);
        self.topic(topic).and_then(overridden).unwrap_or_else(by_files)
    }
}
