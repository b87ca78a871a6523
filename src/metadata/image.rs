//! The metadata image: all the records at one version, arranged for lookup.

use std::sync::Arc;

use floodmark_config::table::{MIN_INSYNC_REPLICAS, UNCLEAN_ELECTION};
use floodmark_config::{ConfigSources, ConfigValues, Overrides, default_min_isr, default_replication_factor};
use floodmark_security::AccessMetadata;
use floodmark_wire::{ClusterId, DirectoryId, FormatLevel, NodeId, PartitionId, ProducerId, TopicId};
use rpds::RedBlackTreeMapSync as Map;

use crate::deletions::DeletedTopics;
use crate::timeline::Timeline;
use crate::{
    BrokerRegistration, BrokerState, ClusterSettings, ControllerHistory, MetadataChange, MetadataRecord, OFFSETS_TOPIC,
    OverridesOwner, Partition, TRANSACTIONS_TOPIC, Topic,
};

/// A snapshot of the cluster's metadata. Its maps are persistent and share structure, so a clone is cheap, and a change
/// costs only as much as it touches.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MetadataImage {
    /// How many batches of changes have been applied.
    pub version: u64,
    pub cluster_id: Option<ClusterId>,
    configured_cluster_name: Option<Arc<str>>,
    pub format_level: FormatLevel,
    /// The version at which this metadata was last restored from a backup, or 0.
    pub restored_at_version: u64,
    pub controller_history: Arc<ControllerHistory>,
    pub settings: Arc<ClusterSettings>,
    pub access: AccessMetadata,
    pub timeline: Timeline,
    /// Changes whenever a topic is created, deleted or given more partitions.
    pub topics_fingerprint: u128,
    pub(crate) next_producer_id: ProducerId,
    pub(crate) generated_node_ids: Map<DirectoryId, NodeId>,
    pub(crate) deleted_topics: DeletedTopics,
    brokers: Map<NodeId, Arc<BrokerRegistration>>,
    cordoned: Map<NodeId, bool>,
    topics: Map<TopicId, Arc<Topic>>,
    topics_by_name: Map<Arc<str>, Arc<Topic>>,
    /// Each topic's name, keyed by that name with `.` replaced by `_`. Kafka treats two names that differ only in those
    /// characters as colliding, because its metrics cannot tell them apart.
    names_by_collision_key: Map<String, Arc<str>>,
    partitions: Map<PartitionId, Arc<Partition>>,
    overrides: Map<OverridesOwner, Arc<Overrides>>,
    /// The total encoded size of the records whose contents clients choose: topics, overrides and access entries.
    client_record_bytes: usize,
}

/// The size that a partition's metadata is counted as. It is generous even for a dozen replicas.
const PARTITION_BYTES: usize = 128;

impl MetadataImage {
    /// Applies one change. The caller raises `version` after a whole batch.
    pub fn apply(&mut self, change: &MetadataChange) {
        self.client_record_bytes -= self.client_record_bytes_at(change);
        self.apply_to_maps(change.clone());
        self.client_record_bytes += self.client_record_bytes_at(change);
    }

    /// The approximate size of a snapshot of this image.
    pub(crate) fn size_bytes(&self) -> usize {
        self.client_record_bytes + PARTITION_BYTES * self.partition_count() + self.timeline.size_bytes()
    }

    /// The encoded size of the record that is now under the key of `change`, if that record counts towards
    /// `client_record_bytes`. Otherwise 0.
    fn client_record_bytes_at(&self, change: &MetadataChange) -> usize {
        let topic = |id| self.topics.get(id).cloned().map(MetadataRecord::Topic);
        let record = match change {
            MetadataChange::Put(MetadataRecord::Topic(new)) => topic(&new.id),
            MetadataChange::RemoveTopic(id) => topic(id),
            MetadataChange::Put(MetadataRecord::Overrides(owner, _)) | MetadataChange::RemoveOverrides(owner) => {
                self.overrides.get(owner).map(|overrides| MetadataRecord::Overrides(owner.clone(), overrides.clone()))
            }
            MetadataChange::Put(MetadataRecord::Access(entry)) => {
                self.access.get(entry.key()).map(MetadataRecord::Access)
            }
            MetadataChange::RemoveAccess(key) => self.access.get(key.clone()).map(MetadataRecord::Access),
            MetadataChange::Put(_) | MetadataChange::RemoveEvent(_) => None,
        };
        record.map_or(0, |record| MetadataChange::Put(record).size_bytes())
    }

    fn apply_to_maps(&mut self, change: MetadataChange) {
        match change {
            MetadataChange::Put(MetadataRecord::ClusterId(id)) => self.cluster_id = Some(id),
            MetadataChange::Put(MetadataRecord::ClusterName(name)) => self.configured_cluster_name = Some(name),
            MetadataChange::Put(MetadataRecord::NextProducerId(id)) => self.next_producer_id = id,
            MetadataChange::Put(MetadataRecord::GeneratedNodeId(directory, id)) => {
                self.generated_node_ids.insert_mut(directory, id)
            }
            MetadataChange::Put(MetadataRecord::Broker(broker)) => self.brokers.insert_mut(broker.id, broker),
            MetadataChange::Put(MetadataRecord::Topic(topic)) => {
                self.topics_fingerprint ^=
                    topic.fingerprint() ^ self.topics.get(&topic.id).map_or(0, |old| old.fingerprint());
                self.names_by_collision_key.insert_mut(topic.name.replace('.', "_"), topic.name.clone());
                self.topics_by_name.insert_mut(topic.name.clone(), topic.clone());
                self.topics.insert_mut(topic.id, topic);
            }
            MetadataChange::Put(MetadataRecord::Partition(id, partition)) => self.partitions.insert_mut(id, partition),
            MetadataChange::Put(MetadataRecord::Settings(settings)) => self.settings = settings,
            MetadataChange::Put(MetadataRecord::Overrides(owner, overrides)) => {
                self.overrides.insert_mut(owner, overrides)
            }
            MetadataChange::Put(MetadataRecord::FormatLevel(level)) => self.format_level = level,
            MetadataChange::Put(MetadataRecord::Restored(version)) => self.restored_at_version = version,
            MetadataChange::Put(MetadataRecord::ControllerHistory(history)) => self.controller_history = history,
            MetadataChange::Put(MetadataRecord::Access(entry)) => self.access.put(entry),
            MetadataChange::Put(MetadataRecord::DeletedTopic(serial, id)) => self.deleted_topics.insert(serial, id),
            MetadataChange::Put(MetadataRecord::Event(serial, event)) => self.timeline.insert(serial, event),
            MetadataChange::Put(MetadataRecord::Cordoned(id, is_cordoned)) => self.cordoned.insert_mut(id, is_cordoned),
            MetadataChange::RemoveEvent(serial) => self.timeline.remove(serial),
            MetadataChange::RemoveAccess(key) => self.access.remove(key),
            MetadataChange::RemoveOverrides(owner) => {
                self.overrides.remove_mut(&owner);
            }
            MetadataChange::RemoveTopic(id) => {
                let Some(topic) = self.topics.get(&id).cloned() else { return };
                self.topics_fingerprint ^= topic.fingerprint();
                self.topics.remove_mut(&id);
                self.topics_by_name.remove_mut(&topic.name);
                self.names_by_collision_key.remove_mut(&topic.name.replace('.', "_"));
                for index in 0..topic.partition_count {
                    self.partitions.remove_mut(&PartitionId::new(id, index));
                }
            }
        }
    }

    /// The records that, applied to an empty image, give this one.
    pub fn records(&self) -> impl Iterator<Item = MetadataRecord> {
        (self.cluster_id.map(MetadataRecord::ClusterId).into_iter())
            .chain([MetadataRecord::NextProducerId(self.next_producer_id)])
            .chain(
                self.generated_node_ids.iter().map(|(&directory, &id)| MetadataRecord::GeneratedNodeId(directory, id)),
            )
            .chain(self.brokers().cloned().map(MetadataRecord::Broker))
            .chain(self.cordoned.iter().map(|(&id, &is_cordoned)| MetadataRecord::Cordoned(id, is_cordoned)))
            .chain(self.topics().cloned().map(MetadataRecord::Topic))
            .chain(self.partitions().map(|(id, partition)| MetadataRecord::Partition(id, partition.clone())))
            .chain([MetadataRecord::Settings(self.settings.clone())])
            .chain(
                self.overrides
                    .iter()
                    .map(|(owner, overrides)| MetadataRecord::Overrides(owner.clone(), overrides.clone())),
            )
            .chain([MetadataRecord::FormatLevel(self.format_level), MetadataRecord::Restored(self.restored_at_version)])
            .chain([MetadataRecord::ControllerHistory(self.controller_history.clone())])
            .chain(self.access.entries().map(MetadataRecord::Access))
            .chain(self.deleted_topics.records())
            .chain(self.timeline.records())
            .chain(self.configured_cluster_name.clone().map(MetadataRecord::ClusterName))
    }

    /// The cluster's id, as clients and operators know it.
    pub fn cluster_name(&self) -> Option<String> {
        self.configured_cluster_name.as_deref().map(str::to_owned).or_else(|| Some(self.cluster_id?.to_string()))
    }

    pub fn overrides(&self, owner: &OverridesOwner) -> &Overrides {
        const NONE: &Overrides = &Overrides::new();
        self.overrides.get(owner).map_or(NONE, |overrides| overrides)
    }

    /// The name and the settings of each subscription to clients' metrics.
    pub fn subscriptions(&self) -> impl Iterator<Item = (&Arc<str>, &Arc<Overrides>)> {
        let from_first = self.overrides.range(OverridesOwner::Subscription("".into())..);
        from_first.map_while(|(owner, overrides)| match owner {
            OverridesOwner::Subscription(name) => Some((name, overrides)),
            _ => None,
        })
    }

    pub fn owners_of_overrides(&self) -> impl Iterator<Item = &OverridesOwner> {
        self.overrides.keys()
    }

    /// The sources from which a topic or a group gets its settings on `broker`. `resource` holds its own overrides, and
    /// `node` the values in the broker's properties file.
    pub fn setting_sources<'a>(
        &'a self,
        resource: &'a Overrides,
        broker: NodeId,
        node: &'a ConfigValues,
    ) -> ConfigSources<'a> {
        ConfigSources {
            resource,
            broker: self.overrides(&OverridesOwner::Broker(broker)),
            cluster: &self.settings.overrides,
            node,
        }
    }

    pub fn broker(&self, id: NodeId) -> Option<&Arc<BrokerRegistration>> {
        self.brokers.get(&id)
    }

    /// Every broker that has a registration, including the unregistered ones.
    pub fn brokers(&self) -> impl Iterator<Item = &Arc<BrokerRegistration>> {
        self.brokers.values()
    }

    pub fn registered_brokers(&self) -> impl Iterator<Item = &Arc<BrokerRegistration>> {
        self.brokers().filter(|broker| broker.state != BrokerState::Unregistered)
    }

    /// Whether the broker is to be given no new replicas.
    pub fn is_cordoned(&self, id: NodeId) -> bool {
        self.cordoned.get(&id) == Some(&true)
    }

    /// The registered brokers that can be given new replicas.
    pub fn uncordoned_brokers(&self) -> impl Iterator<Item = &Arc<BrokerRegistration>> {
        self.registered_brokers().filter(|broker| !self.is_cordoned(broker.id))
    }

    /// The broker `id`, if its replica of `partition` could serve: the broker is active, and the replica's directory
    /// works.
    pub fn live_replica(&self, partition: &Partition, id: NodeId) -> Option<&Arc<BrokerRegistration>> {
        self.active_broker(id).filter(|broker| !partition.offline_replicas.contains(&broker.id_and_epoch()))
    }

    pub fn active_broker(&self, id: NodeId) -> Option<&Arc<BrokerRegistration>> {
        self.broker(id).filter(|broker| broker.state == BrokerState::Active)
    }

    pub fn active_brokers(&self) -> impl Iterator<Item = &Arc<BrokerRegistration>> {
        self.brokers().filter(|broker| broker.state == BrokerState::Active)
    }

    pub fn topic(&self, id: TopicId) -> Option<&Arc<Topic>> {
        self.topics.get(&id)
    }

    pub fn topic_named(&self, name: &str) -> Option<&Arc<Topic>> {
        self.topics_by_name.get(name)
    }

    /// The coordinators' topics that exist so far.
    pub fn internal_topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        [OFFSETS_TOPIC, TRANSACTIONS_TOPIC].into_iter().filter_map(|name| self.topic_named(name))
    }

    pub(crate) fn topic_colliding_with(&self, name: &str) -> Option<&str> {
        self.names_by_collision_key.get(&name.replace('.', "_")).map(|name| &**name)
    }

    /// Every topic, in order of name.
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
    pub fn needs_reconciliation(&self) -> bool {
        self.settings.needs_reconciliation || self.brokers().any(|broker| !broker.is_reconciled)
    }

    /// The effective `min.insync.replicas` for a partition with these replicas. It is the value set at run time, or
    /// else the highest in the replicas' properties files, and never more than the number of replicas.
    pub(crate) fn min_isr(&self, topic: &Topic, replicas: &[NodeId]) -> u32 {
        let overridden = MIN_INSYNC_REPLICAS.overridden(&topic.overrides, &self.settings.overrides);
        overridden.unwrap_or_else(|| self.min_isr_from_broker_files(replicas)).min(replicas.len() as u32)
    }

    /// The highest `min.insync.replicas` in the properties files of these replicas' brokers. A file that has none
    /// counts as the default.
    pub fn min_isr_from_broker_files(&self, replicas: &[NodeId]) -> u32 {
        let default = default_min_isr(replicas.len());
        let of_broker = |broker: &Arc<BrokerRegistration>| match broker.default_min_isr {
            BrokerRegistration::MIN_ISR_UNSET => default,
            set => set,
        };
        replicas.iter().filter_map(|&id| self.broker(id)).map(of_broker).max().unwrap_or(default)
    }

    /// The default replication factor, given the brokers that are registered now.
    pub fn default_replication_factor(&self) -> usize {
        default_replication_factor(self.registered_brokers().count())
    }

    /// The effective `unclean.leader.election.enable` for a partition. A value set at run time decides. Without one, it
    /// must be on in the controller's properties file, or in the files of all the replicas.
    pub fn allows_unclean_election(&self, topic: TopicId, replicas: &[NodeId]) -> bool {
        let overridden = |topic: &Arc<Topic>| UNCLEAN_ELECTION.overridden(&topic.overrides, &self.settings.overrides);
        let allows = |&id| self.broker(id).is_some_and(|broker| broker.allows_unclean_election);
        let by_properties_files = || self.settings.controller_allows_unclean_election || replicas.iter().all(allows);
        self.topic(topic).and_then(overridden).unwrap_or_else(by_properties_files)
    }
}
