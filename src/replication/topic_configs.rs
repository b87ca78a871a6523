//! The settings that each topic has on this broker.

use std::collections::BTreeSet;
use std::sync::Arc;

use floodmark_config::{NodeConfig, Overrides, ThrottleRates, TopicConfig};
use floodmark_metadata::{MetadataChange, MetadataImage, MetadataRecord, OverridesOwner, Topic, is_internal_topic};
use floodmark_wire::{NodeId, TopicId};

/// The active segment is never compacted, and a new coordinator has to replay all of it.
const MAX_INTERNAL_SEGMENT_BYTES: u64 = 8 << 20;

pub struct TopicConfigs {
    broker: NodeId,
    node: Arc<NodeConfig>,
    /// Shared by every topic that overrides nothing.
    defaults: Arc<TopicConfig>,
    /// Wherever they are held.
    durable_topics: BTreeSet<TopicId>,
}

impl TopicConfigs {
    pub fn new(broker: NodeId, node: Arc<NodeConfig>) -> Self {
        Self { broker, node, defaults: Arc::default(), durable_topics: BTreeSet::new() }
    }

    /// Follows which topics are durable, and returns whether replicas that `changes` do not name may be affected.
    pub fn apply_changes(&mut self, image: &MetadataImage, changes: &[MetadataChange]) -> bool {
        let had_durable_topics = !self.durable_topics.is_empty();
        for change in changes {
            let (id, is_durable) = match change {
                MetadataChange::Put(
                    MetadataRecord::Settings(_) | MetadataRecord::Overrides(OverridesOwner::Broker(_), _),
                )
                | MetadataChange::RemoveOverrides(OverridesOwner::Broker(_)) => return true,
                MetadataChange::Put(MetadataRecord::Topic(topic)) => (topic.id, self.is_durable(image, topic)),
                MetadataChange::RemoveTopic(id) => (*id, false),
                MetadataChange::Put(_) | MetadataChange::RemoveOverrides(_) | MetadataChange::RemoveAccess(_) => {
                    continue;
                }
            };
            self.durable_topics.remove(&id);
            self.durable_topics.extend(is_durable.then_some(id));
        }
        had_durable_topics == self.durable_topics.is_empty()
    }

    pub fn rates(&self, image: &MetadataImage) -> ThrottleRates {
        ThrottleRates::new(image.setting_sources(&Overrides::new(), self.broker, &self.node.values))
    }

    pub fn reload(&mut self, image: &MetadataImage) {
        self.defaults = Arc::new(self.resolve(image, &Overrides::new()));
        self.durable_topics =
            image.topics().filter(|topic| self.is_durable(image, topic)).map(|topic| topic.id).collect();
    }

    fn is_durable(&self, image: &MetadataImage, topic: &Topic) -> bool {
        !is_internal_topic(&topic.name) && self.for_topic(image, topic).is_durable()
    }

    pub fn for_topic(&self, image: &MetadataImage, topic: &Topic) -> Arc<TopicConfig> {
        if is_internal_topic(&topic.name) {
            let config = self.resolve(image, &topic.overrides);
            // After a power loss, a group's offsets must not be older than what it was told that it had committed.
            let write_caching = config.write_caching && self.durable_topics.is_empty();
            let segment_bytes = config.segment_bytes.min(MAX_INTERNAL_SEGMENT_BYTES);
            return Arc::new(TopicConfig { write_caching, segment_bytes, ..config });
        }
        match topic.overrides.is_empty() {
            true => self.defaults.clone(),
            false => Arc::new(self.resolve(image, &topic.overrides)),
        }
    }

    fn resolve(&self, image: &MetadataImage, topic: &Overrides) -> TopicConfig {
        TopicConfig::new(image.setting_sources(topic, self.broker, &self.node.values))
    }
}
