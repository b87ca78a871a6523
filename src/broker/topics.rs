//! Looks up the topics that requests name, and creates topics automatically, including the internal ones.

use std::sync::Arc;

use floodmark_config::table::{CLEANUP_POLICY, COMPRESSION_TYPE, MIN_INSYNC_REPLICAS, SEGMENT_BYTES, UNCLEAN_ELECTION};
use floodmark_config::{NodeConfig, Overridable, Overrides, default_min_isr};
use floodmark_host::warn_rate_limited;
use floodmark_metadata::decide::{CreateTopic, TopicLayout};
use floodmark_metadata::timeline::Actor;
use floodmark_metadata::{MetadataImage, OFFSETS_TOPIC, TRANSACTIONS_TOPIC, Topic};
use floodmark_wire::{ErrorCode, PartitionId, TopicId};
use tokio::time::{Instant, timeout_at};

use crate::server::{CONTROLLER_TIMEOUT, Server};
use crate::service::run_concurrently;

/// How a request names a topic.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TopicRef {
    Named(Arc<str>),
    WithId(TopicId),
}

impl TopicRef {
    pub fn new(name: &str, id: uuid::Uuid, is_by_id: bool) -> Self {
        if is_by_id { Self::WithId(id.into()) } else { Self::Named(name.into()) }
    }

    /// The topic's name, whether or not the topic exists. Only an unknown id is an error.
    pub fn name<'a>(&'a self, image: &'a MetadataImage) -> Result<&'a str, ErrorCode> {
        match self {
            Self::Named(name) => Ok(name),
            Self::WithId(_) => Ok(&self.find(image)?.name),
        }
    }

    pub fn find<'a>(&self, image: &'a MetadataImage) -> Result<&'a Arc<Topic>, ErrorCode> {
        match self {
            Self::Named(name) => find_topic(image, name),
            Self::WithId(id) => image.topic(*id).ok_or(ErrorCode::UnknownTopicId),
        }
    }
}

pub fn find_topic<'a>(image: &'a MetadataImage, name: &str) -> Result<&'a Arc<Topic>, ErrorCode> {
    image.topic_named(name).ok_or(ErrorCode::UnknownTopicOrPartition)
}

pub fn find_partition(topic: &Topic, index: i32) -> Result<PartitionId, ErrorCode> {
    let exists = (0..topic.partition_count).contains(&index);
    exists.then(|| PartitionId::new(topic.id, index)).ok_or(ErrorCode::UnknownTopicOrPartition)
}

impl Server {
    /// Creates the topics in `names` with default settings, unless they exist. Failures are only logged: the caller
    /// checks the metadata image to see which topics exist afterwards.
    pub async fn auto_create_topics(&self, actor: Option<Actor>, names: &[&str]) {
        let deadline = Instant::now() + CONTROLLER_TIMEOUT;
        let create = async |name: &str| match self
            .forward_to_controller(actor.clone(), self.default_topic_creation(name), deadline)
            .await
        {
            Err(error) if error.code() == ErrorCode::TopicAlreadyExists => {
                // Another client created it first. Wait to see it here; after a timeout the caller finds it
                // missing.
                let mut images = self.watch_image();
                let _ = timeout_at(deadline, images.wait_until(|image| image.topic_named(name).is_some())).await;
            }
            Err(error) => warn_rate_limited!(self.rate_limited_log, "cannot create the topic {name}: {error}"),
            Ok(_) => {}
        };
        run_concurrently(names.iter().map(|name| create(name)).collect()).await;
    }

    pub async fn create_topic_if_missing(&self, name: &str) {
        if self.image().topic_named(name).is_none() {
            self.auto_create_topics(None, &[name]).await;
        }
    }

    /// The controller decision that creates `name` with default settings. Internal topics have defaults of their own.
    fn default_topic_creation(&self, name: &str) -> CreateTopic {
        let NodeConfig { ref groups, transactions, default_partitions, .. } = *self.config;
        let mut overrides = Overrides::new();
        let mut set = |key: &Overridable, value: &dyn ToString| {
            overrides.insert(key.setting.name.to_owned(), value.to_string());
        };
        let layout = match name {
            OFFSETS_TOPIC => {
                set(&CLEANUP_POLICY, &"compact");
                set(&SEGMENT_BYTES, &groups.topic.segment_bytes);
                set(&COMPRESSION_TYPE, &"producer");
                let replication_factor = self.initial_replication_factor(groups.topic);
                TopicLayout::Spread { partitions: groups.topic.partitions, replication_factor }
            }
            TRANSACTIONS_TOPIC => {
                let replication_factor = self.initial_replication_factor(transactions.topic);
                let min_isr = transactions.topic_min_isr.unwrap_or(default_min_isr(replication_factor as usize));
                set(&CLEANUP_POLICY, &"compact");
                set(&SEGMENT_BYTES, &transactions.topic.segment_bytes);
                set(&COMPRESSION_TYPE, &"uncompressed");
                set(&MIN_INSYNC_REPLICAS, &min_isr);
                set(&UNCLEAN_ELECTION, &false);
                TopicLayout::Spread { partitions: transactions.topic.partitions, replication_factor }
            }
            _ => {
                let replication_factor = self.default_replication_factor(&mut overrides);
                TopicLayout::Spread { partitions: default_partitions, replication_factor }
            }
        };
        CreateTopic { id: TopicId::random(&self.host), name: name.to_owned(), layout, overrides, validate_only: false }
    }
}
