//! Views of topics and their settings.

use std::sync::Arc;

use floodmark_config::ConfigSource;
use floodmark_config::table::TOPIC_SETTINGS;
use floodmark_metadata::Topic;
use floodmark_security::{Operation, Resource};
use floodmark_wire::ApiError;

use crate::{AuthorizedView, NameSearch, Paged, PartitionCounts};

/// One topic, with the health of its partitions.
pub struct TopicView {
    pub name: Arc<str>,
    /// The replica count of the first partition, as it will be after any reassignment.
    pub replication_factor: usize,
    pub counts: PartitionCounts,
    pub(crate) topic: Arc<Topic>,
}

/// The effective value of one setting of a topic.
pub struct TopicSetting {
    pub name: &'static str,
    pub value: String,
    pub doc: &'static str,
    /// Whether the value is set on the topic itself, and not inherited from a default.
    pub is_topic_override: bool,
}

impl AuthorizedView {
    /// One page of the topics whose names match `search`. `only_troubled` leaves out the healthy ones.
    pub async fn topics(&self, search: NameSearch, only_troubled: bool, skipped: usize) -> Paged<TopicView> {
        self.run_blocking(move |view| {
            let is_wanted = |topic: &&Arc<Topic>| {
                search.matches(&topic.name) && !(only_troubled && view.count_partitions([&***topic]).is_healthy())
            };
            Paged::of(view.visible_topics().filter(is_wanted), skipped).map(|topic| view.build_topic_view(topic))
        })
        .await
    }

    pub async fn topic_view(&self, name: &str) -> Result<TopicView, ApiError> {
        let topic = self.topic(name)?;
        Ok(self.run_blocking(move |view| view.build_topic_view(&topic)).await)
    }

    /// The topic's settings as this node resolves them. Another broker may have different defaults.
    pub fn settings(&self, TopicView { topic, .. }: &TopicView) -> Result<Vec<TopicSetting>, ApiError> {
        self.require_permission(Operation::DescribeConfigs, Resource::Topic(&topic.name))?;
        let node = self.inspector.node_id().unwrap_or_default();
        let values = &self.inspector.control.config.values;
        let listed = TOPIC_SETTINGS.iter().filter(|topic_setting| topic_setting.is_listed(&topic.overrides));
        let settings = listed.map(|topic_setting| {
            let (value, synonyms) = topic_setting.resolve(self.image.setting_sources(&topic.overrides, node, values));
            let is_topic_override = synonyms.first().is_some_and(|winner| winner.source == ConfigSource::Topic);
            TopicSetting { name: topic_setting.setting.name, value, doc: topic_setting.setting.doc, is_topic_override }
        });
        Ok(settings.collect())
    }

    fn build_topic_view(&self, topic: &Arc<Topic>) -> TopicView {
        let first = self.image.partitions_of(topic.id, 0).next();
        TopicView {
            name: topic.name.clone(),
            replication_factor: first.map_or(0, |(_, partition)| partition.target_replicas().len()),
            counts: self.count_partitions([&**topic]),
            topic: topic.clone(),
        }
    }
}
