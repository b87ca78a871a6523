//! Replication defaults for topics whose replication factor nobody chose: the factor that they are created with, adding
//! replicas as the cluster grows, and the `min.insync.replicas` that is reported for them.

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

use crate::server::{CONTROLLER_TIMEOUT, Server};

/// The shortest time between two checks for topics that need more replicas. A check visits every topic, so it must not
/// run on every metadata change.
const GROWTH_CHECK_INTERVAL: Duration = Duration::from_secs(1);

impl Server {
    /// The replication factor for a new, non-internal topic whose creator gave none.
    ///
    /// If more brokers may still register, this also adds a replication goal to `overrides`, so that the topic gets its
    /// remaining replicas when they do.
    pub fn default_replication_factor(&self, overrides: &mut Overrides) -> i16 {
        if let Some(factor) = self.config.default_replication_factor {
            return factor;
        }
        let image = self.image();
        let factor = image.default_replication_factor();
        if factor < FULL_REPLICATION_FACTOR && !self.have_all_brokers_registered(&image) {
            overrides.insert(REPLICATION_GOAL.setting.name.to_owned(), FULL_REPLICATION_FACTOR.to_string());
        }
        factor as i16
    }

    /// The replication factor that an internal topic is created with.
    pub fn initial_replication_factor(&self, topic: InternalTopicConfig) -> i16 {
        topic.replication_factor.unwrap_or_else(|| self.image().default_replication_factor() as i16)
    }

    /// Whether every voter has registered as a broker. Only voters are known before they register, so a broker that is
    /// not a voter cannot tell how many more will come, and returns false.
    fn have_all_brokers_registered(&self, image: &MetadataImage) -> bool {
        let Some(status) = self.controller_client.quorum_status() else { return false };
        let has_registered = |node: i32| image.broker(NodeId(node)).is_some();
        status.borrow().voters.iter().all(|voter| has_registered(voter.node))
    }

    /// Asks the controller to add replicas to the topics that were waiting for more brokers. Only the active broker
    /// with the lowest id asks. Never returns.
    pub async fn run_replication_growth(&self) {
        let mut images = self.watch_image();
        loop {
            let image = Arc::clone(&images.borrow_and_update());
            let due = if self.is_first_broker(&image) { self.topics_due_for_growth(&image) } else { Vec::new() };
            drop(image);
            if due.is_empty() {
                images.next_change().await;
            }
            for growth in due {
                if let Err(error) = self.forward_to_controller(None, growth, Instant::now() + CONTROLLER_TIMEOUT).await
                {
                    tracing::debug!("could not add replicas to a topic, and will retry: {error}");
                    break;
                }
            }
            sleep(GROWTH_CHECK_INTERVAL).await;
        }
    }

    fn topics_due_for_growth(&self, image: &MetadataImage) -> Vec<GrowTopic> {
        let goal_of = |topic: InternalTopicConfig| {
            topic.replication_factor.map_or(FULL_REPLICATION_FACTOR, |factor| factor as usize)
        };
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

    /// Returns the value of a topic's setting, and every source that gives a value, in order of precedence.
    ///
    /// `min.insync.replicas` is special: its default depends on the topic's replication factor and on the properties
    /// files of the brokers that hold its replicas, not on this broker's file.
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
        let from_files = strictest.or(self.config.default_min_isr).unwrap_or(default);

        synonyms.retain(|synonym| !matches!(synonym.source, ConfigSource::NodeFile | ConfigSource::Default));
        if from_files != default || self.config.default_min_isr == Some(from_files) {
            synonyms.push(ConfigSynonym { name, value: from_files.to_string(), source: ConfigSource::NodeFile });
        }
        synonyms.push(ConfigSynonym { name, value: default.to_string(), source: ConfigSource::Default });
        (synonyms[0].value.clone(), synonyms)
    }
}
