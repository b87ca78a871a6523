//! Topics and their settings.

use std::sync::Arc;

use floodmark_config::{Scope, Source};
use floodmark_metadata::Topic;
use floodmark_security::{Operation, Resource};
use floodmark_wire::ApiError;

use crate::{Census, Paged, Sight};

pub struct TopicView {
    pub name: Arc<str>,
    pub replication_factor: usize,
    pub census: Census,
    pub(crate) topic: Arc<Topic>,
}

pub struct TopicSetting {
    pub name: &'static str,
    pub value: String,
    pub doc: &'static str,
    pub is_own: bool,
}

impl Sight {
    /// Those after the name `after` whose names hold `part`.
    pub async fn topics(&self, part: String, after: String, only_troubled: bool) -> Paged<TopicView> {
        self.walk(move |sight| {
            let named = sight.topics_seen().filter(|topic| *topic.name > *after && topic.name.contains(&part));
            named.map(|topic| sight.view(topic)).filter(|view| !(only_troubled && view.census.is_healthy())).collect()
        })
        .await
    }

    pub async fn topic_view(&self, name: &str) -> Result<TopicView, ApiError> {
        let topic = self.topic(name)?;
        Ok(self.walk(move |sight| sight.view(&topic)).await)
    }

    /// As they are on this node.
    pub fn settings(&self, TopicView { topic, .. }: &TopicView) -> Result<Vec<TopicSetting>, ApiError> {
        self.require(Operation::DescribeConfigs, Resource::Topic(&topic.name))?;
        let (node, values) = (self.inspector.node_id().unwrap_or_default(), &self.inspector.control.config.values);
        let listed = Scope::Topic.settings().filter(|(_, each)| each.is_listed(&topic.overrides));
        let settings = listed.map(|(name, each)| {
            let (value, synonyms) = each.resolve(self.image.sources(&topic.overrides, node, values));
            let is_own = synonyms.first().is_some_and(|winner| winner.source == Source::Topic);
            TopicSetting { name, value, doc: each.setting.doc, is_own }
        });
        Ok(settings.collect())
    }

    fn view(&self, topic: &Arc<Topic>) -> TopicView {
        let first = self.image.partitions_of(topic.id, 0).next();
        TopicView {
            name: topic.name.clone(),
            replication_factor: first.map_or(0, |(_, partition)| partition.target_replicas().len()),
            census: self.census_of([&**topic]),
            topic: topic.clone(),
        }
    }
}
