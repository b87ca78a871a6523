//! Resolving the settings that each topic has on this broker, from the metadata and the broker's properties file.

use std::collections::BTreeSet;
use std::sync::Arc;

use floodmark_config::table::NUM_REPLICA_FETCHERS;
use floodmark_config::{NodeConfig, Overrides, ThrottleRates, TopicConfig};
use floodmark_metadata::{MetadataChange, MetadataImage, MetadataRecord, OverridesOwner, Topic, is_internal_topic};
use floodmark_wire::{NodeId, TopicId};

/// The segment size limit for internal topics. The active segment is never compacted, and a new coordinator has to
/// replay all of it.
const MAX_INTERNAL_SEGMENT_BYTES: u64 = 8 << 20;

/// Builds each topic's [`TopicConfig`], and caches what is common to all topics.
pub struct TopicConfigs {
    broker: NodeId,
    node: Arc<NodeConfig>,
    /// The config that every topic without overrides shares.
    defaults: Arc<TopicConfig>,
    /// The user topics that are durable, including those with no replica on this broker.
    durable_topics: BTreeSet<TopicId>,
}

impl TopicConfigs {
    pub fn new(broker: NodeId, node: Arc<NodeConfig>) -> Self {
        Self { broker, node, defaults: Arc::default(), durable_topics: BTreeSet::new() }
    }

    /// Updates the set of durable topics. Returns true if `changes` may affect the config of topics that they do not
    /// name, in which case the caller must [`Self::reload`].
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
                MetadataChange::Put(_)
                | MetadataChange::RemoveOverrides(_)
                | MetadataChange::RemoveAccess(_)
                | MetadataChange::RemoveEvent(_) => {
                    continue;
                }
            };
            if is_durable {
                self.durable_topics.insert(id);
            } else {
                self.durable_topics.remove(&id);
            }
        }
        // The internal topics' config depends on whether any topic is durable.
        let has_durable_topics = !self.durable_topics.is_empty();
        had_durable_topics != has_durable_topics
    }

    pub fn rates(&self, image: &MetadataImage) -> ThrottleRates {
        ThrottleRates::new(image.setting_sources(&Overrides::new(), self.broker, &self.node.values))
    }

    /// `num.replica.fetchers`, or `None` to derive it from the machine.
    pub fn fetcher_count(&self, image: &MetadataImage) -> Option<usize> {
        let count: i32 = image
            .setting_sources(&Overrides::new(), self.broker, &self.node.values)
            .parse_node_setting(&NUM_REPLICA_FETCHERS);
        count.try_into().ok()
    }

    /// Rebuilds everything that is cached from `image`.
    pub fn reload(&mut self, image: &MetadataImage) {
        self.defaults = Arc::new(self.resolve(image, &Overrides::new()));
        self.durable_topics =
            image.topics().filter(|topic| self.is_durable(image, topic)).map(|topic| topic.id).collect();
    }

    fn is_durable(&self, image: &MetadataImage, topic: &Topic) -> bool {
        !is_internal_topic(&topic.name) && self.for_topic(image, topic).requires_flush()
    }

    pub fn for_topic(&self, image: &MetadataImage, topic: &Topic) -> Arc<TopicConfig> {
        if is_internal_topic(&topic.name) {
            let config = self.resolve(image, &topic.overrides);
            // If any topic is durable, so are the internal ones. After a power loss, a group's offsets must not be
            // older than the commits that were acknowledged to it.
            let write_caching = config.write_caching && self.durable_topics.is_empty();
            let segment_bytes = config.segment_bytes.min(MAX_INTERNAL_SEGMENT_BYTES);
            return Arc::new(TopicConfig { write_caching, segment_bytes, ..config });
        }
        if topic.overrides.is_empty() { self.defaults.clone() } else { Arc::new(self.resolve(image, &topic.overrides)) }
    }

    fn resolve(&self, image: &MetadataImage, topic: &Overrides) -> TopicConfig {
        TopicConfig::new(image.setting_sources(topic, self.broker, &self.node.values))
    }
}
