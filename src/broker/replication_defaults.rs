//! The replication of topics that nobody chose a factor for: at their creation, as the cluster grows, and as described.

use std::sync::Arc;
use std::time::Duration;

use floodmark_config::table::{MIN_INSYNC_REPLICAS, REPLICATION_GOAL};
use floodmark_config::{
    ConfigSource, ConfigSynonym, FULL_REPLICATION_FACTOR, InternalTopicConfig, Overridable, Overrides, default_min_isr,
};
use floodmark_metadata::decide::GrowTopic;
use floodmark_metadata::{MetadataImage, OFFSETS_TOPIC, TRANSACTIONS_TOPIC, Topic};
use floodmark_wire::NodeId;
use tokio::time::{Instant, sleep};

use crate::broker::{Broker, CONTROLLER_TIMEOUT};

/// Looking for topics to grow costs as much as there are topics, so busy metadata has it done no more often than this.
const GROWTH_CHECK_INTERVAL: Duration = Duration::from_secs(1);

impl Broker {
    /// The replication factor of a new topic that was given none, and is not internal.
    ///
    /// If brokers may have yet to register, the topic gets a goal in `overrides`, and its other replicas when they do.
    pub fn default_replication_factor(&self, overrides: &mut Overrides) -> i16 {
        if let Some(factor) = self.config.default_replication_factor {
            return factor;
        }
        let image = self.replicas.image();
        let factor = image.default_replication_factor();
        if factor < FULL_REPLICATION_FACTOR && !self.have_all_brokers_registered(&image) {
            overrides.insert(REPLICATION_GOAL.setting.name.to_owned(), FULL_REPLICATION_FACTOR.to_string());
        }
        factor as i16
    }

    /// The replication factor that an internal topic is created with.
    pub fn initial_replication_factor(&self, topic: InternalTopicConfig) -> i16 {
        topic.replication_factor.unwrap_or_else(|| self.replicas.image().default_replication_factor() as i16)
    }

    /// Only the voters are known before they register. Where brokers are not voters, nothing says how many will come.
    fn have_all_brokers_registered(&self, image: &MetadataImage) -> bool {
        let Some(status) = self.controller_client.quorum_status() else { return false };
        let has_registered = |node: i32| image.broker(NodeId(node)).is_some();
        status.borrow().voters.iter().all(|voter| has_registered(voter.node))
    }

    /// Has replicas added to the topics that are waiting for more brokers. The active broker with the lowest id does it.
    pub async fn run_replication_growth(&self) {
        let mut images = self.replicas.watch_image();
        loop {
            let image = Arc::clone(&images.borrow_and_update());
            let is_in_charge = image.active_brokers().next().is_some_and(|first| first.id == self.id);
            let due = if is_in_charge { self.topics_due_for_growth(&image) } else { Vec::new() };
            drop(image);
            if due.is_empty() {
                images.next_change().await;
            }
            for growth in due {
                if let Err(error) = self.forward_to_controller(growth, Instant::now() + CONTROLLER_TIMEOUT).await {
                    tracing::debug!("adding replicas to a topic will be tried again: {error}");
                    break;
                }
            }
            sleep(GROWTH_CHECK_INTERVAL).await;
        }
    }

    fn topics_due_for_growth(&self, image: &MetadataImage) -> Vec<GrowTopic> {
        let goal_of =
            |topic: InternalTopicConfig| topic.replication_factor.map_or(FULL_REPLICATION_FACTOR, |set| set as usize);
        let growth = |topic: &Arc<Topic>| {
            let default_goal = match &*topic.name {
                OFFSETS_TOPIC => goal_of(self.config.groups.topic),
                TRANSACTIONS_TOPIC => goal_of(self.config.transactions.topic),
                _ => topic.replication_goal()?,
            };
            let has_default_min_isr =
                &*topic.name == TRANSACTIONS_TOPIC && self.config.transactions.topic_min_isr.is_none();
            Some(GrowTopic { topic: topic.id, default_goal, has_default_min_isr })
        };
        image.topics().filter_map(growth).filter(|growth| growth.is_due(image)).collect()
    }

    /// The value of a topic's setting, and every place that gives one, the winner first.
    ///
    /// `min.insync.replicas` depends on the topic's replicas and on their brokers' files, and not on this broker's file.
    pub fn resolve_topic_setting(
        &self,
        image: &MetadataImage,
        topic: &Topic,
        replication_factor: usize,
        setting: &Overridable,
    ) -> (String, Vec<ConfigSynonym>) {
        let (value, mut synonyms) =
            setting.resolve(image.setting_sources(&topic.overrides, self.id, &self.config.values));
        let name = setting.setting.name;
        if name != MIN_INSYNC_REPLICAS.setting.name {
            return (value, synonyms);
        }
        let default = default_min_isr(replication_factor);
        let partitions = image.partitions_of(topic.id, 0);
        let strictest =
            partitions.map(|(_, partition)| image.min_isr_from_broker_files(partition.original_replicas())).max();
        // A topic that is only being validated has no partitions yet.
        let by_files = strictest.or(self.config.default_min_isr).unwrap_or(default);

        synonyms.retain(|synonym| !matches!(synonym.source, ConfigSource::NodeFile | ConfigSource::Default));
        if by_files != default || self.config.default_min_isr == Some(by_files) {
            synonyms.push(ConfigSynonym { name, value: by_files.to_string(), source: ConfigSource::NodeFile });
        }
        synonyms.push(ConfigSynonym { name, value: default.to_string(), source: ConfigSource::Default });
        (synonyms[0].value.clone(), synonyms)
    }
}
