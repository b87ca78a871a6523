//! Topics and their settings.

use std::sync::Arc;

use floodmark_config::{ConfigSource, OverrideScope};
use floodmark_metadata::Topic;
use floodmark_security::{Operation, Resource};
use floodmark_wire::ApiError;

use crate::{AuthorizedView, Paged, PartitionCounts};

pub struct TopicView {
    pub name: Arc<str>,
    pub replication_factor: usize,
    pub counts: PartitionCounts,
    pub(crate) topic: Arc<Topic>,
}

pub struct TopicSetting {
    pub name: &'static str,
    pub value: String,
    pub doc: &'static str,
    pub is_topic_override: bool,
}

impl AuthorizedView {
    /// Those after the name `after` whose names hold `part`.
    pub async fn topics(&self, part: String, after: String, only_troubled: bool) -> Paged<TopicView> {
        self.run_blocking(move |sight| {
            let named = sight.visible_topics().filter(|topic| *topic.name > *after && topic.name.contains(&part));
            named
                .map(|topic| sight.build_topic_view(topic))
                .filter(|view| !(only_troubled && view.counts.is_healthy()))
                .collect()
        })
        .await
    }

    pub async fn topic_view(&self, name: &str) -> Result<TopicView, ApiError> {
        let topic = self.topic(name)?;
        Ok(self.run_blocking(move |sight| sight.build_topic_view(&topic)).await)
    }

    /// As they are on this node.
    pub fn settings(&self, TopicView { topic, .. }: &TopicView) -> Result<Vec<TopicSetting>, ApiError> {
        self.require_permission(Operation::DescribeConfigs, Resource::Topic(&topic.name))?;
        let (node, values) = (self.inspector.node_id().unwrap_or_default(), &self.inspector.control.config.values);
        let listed = OverrideScope::Topic.settings().filter(|(_, each)| each.is_listed(&topic.overrides));
        let settings = listed.map(|(name, each)| {
            let (value, synonyms) = each.resolve(self.image.setting_sources(&topic.overrides, node, values));
            let is_own = synonyms.first().is_some_and(|winner| winner.source == ConfigSource::Topic);
            TopicSetting { name, value, doc: each.setting.doc, is_topic_override: is_own }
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
