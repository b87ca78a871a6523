//! The settings that each topic has on this broker.

use std::collections::BTreeSet;
use std::sync::Arc;

use floodmark_config::{NodeConfig, Overrides, Rates, TopicConfig};
use floodmark_metadata::{Change, Image, Owner, Record, Topic, is_internal_topic};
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
    pub fn follow(&mut self, image: &Image, changes: &[Change]) -> bool {
        let had_durable_topics = !self.durable_topics.is_empty();
        for change in changes {
            let (id, is_durable) = match change {
                Change::Put(Record::Settings(_) | Record::Overrides(Owner::Broker(_), _))
                | Change::RemoveOverrides(Owner::Broker(_)) => return true,
                Change::Put(Record::Topic(topic)) => (topic.id, self.is_durable(image, topic)),
                Change::RemoveTopic(id) => (*id, false),
                Change::Put(_) | Change::RemoveOverrides(_) | Change::RemoveAccess(_) => continue,
            };
            self.durable_topics.remove(&id);
            self.durable_topics.extend(is_durable.then_some(id));
        }
        had_durable_topics == self.durable_topics.is_empty()
    }

    pub fn rates(&self, image: &Image) -> Rates {
        Rates::new(image.sources(&Overrides::new(), self.broker, &self.node.values))
    }

    pub fn read_defaults(&mut self, image: &Image) {
        self.defaults = Arc::new(self.resolve(image, &Overrides::new()));
        self.durable_topics =
            image.topics().filter(|topic| self.is_durable(image, topic)).map(|topic| topic.id).collect();
    }

    fn is_durable(&self, image: &Image, topic: &Topic) -> bool {
        !is_internal_topic(&topic.name) && self.of(image, topic).is_durable()
    }

    pub fn of(&self, image: &Image, topic: &Topic) -> Arc<TopicConfig> {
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

    fn resolve(&self, image: &Image, topic: &Overrides) -> TopicConfig {
        TopicConfig::new(image.sources(topic, self.broker, &self.node.values))
    }
}
