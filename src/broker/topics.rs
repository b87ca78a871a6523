//! Finding the topics that requests name, and creating those that come by themselves.

use std::sync::Arc;

use floodmark_config::table::{CLEANUP_POLICY, COMPRESSION_TYPE, MIN_INSYNC_REPLICAS, SEGMENT_BYTES, UNCLEAN_ELECTION};
use floodmark_config::{InternalTopic, NodeConfig, Overridable, Overrides};
use floodmark_host::complain;
use floodmark_metadata::decide::{CreateTopic, Layout};
use floodmark_metadata::{Image, OFFSETS_TOPIC, TRANSACTIONS_TOPIC, Topic};
use floodmark_wire::{ErrorCode, PartitionId, TopicId};
use tokio::time::{Instant, timeout_at};

use crate::broker::{Broker, CONTROLLER_PATIENCE};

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

    pub fn find<'a>(&self, image: &'a Image) -> Result<&'a Arc<Topic>, ErrorCode> {
        match self {
            Self::Named(name) => find_topic(image, name),
            Self::WithId(id) => image.topic(*id).ok_or(ErrorCode::UnknownTopicId),
        }
    }
}

pub fn find_topic<'a>(image: &'a Image, name: &str) -> Result<&'a Arc<Topic>, ErrorCode> {
    image.topic_named(name).ok_or(ErrorCode::UnknownTopicOrPartition)
}

pub fn find_partition(topic: &Topic, index: i32) -> Result<PartitionId, ErrorCode> {
    let exists = (0..topic.partition_count).contains(&index);
    exists.then(|| PartitionId::new(topic.id, index)).ok_or(ErrorCode::UnknownTopicOrPartition)
}

impl Broker {
    /// Creates those of `names` that are missing, with the defaults. The caller looks at the image for the outcome.
    pub async fn auto_create(&self, names: &[&str]) {
        let deadline = Instant::now() + CONTROLLER_PATIENCE;
        let create = async |name: &str| match self.forward(self.default_topic(name), deadline).await {
            Err(error) if error.code() == ErrorCode::TopicAlreadyExists => {
                let _ =
                    timeout_at(deadline, self.replicas.images().wait_until(|image| image.topic_named(name).is_some()))
                        .await;
            }
            Err(error) => complain!(self.complaints, "cannot create the topic {name}: {error}"),
            Ok(_) => {}
        };
        crate::api::concurrently(names.iter().map(|name| create(name)).collect()).await;
    }

    pub async fn create_if_missing(&self, name: &str) {
        if self.replicas.image().topic_named(name).is_none() {
            self.auto_create(&[name]).await;
        }
    }

    fn default_topic(&self, name: &str) -> CreateTopic {
        let NodeConfig { groups, transactions, default_partitions, default_replication_factor, .. } = *self.config;
        let internal = |topic: InternalTopic, more: &[(&Overridable, &str)]| {
            let segment_bytes = topic.segment_bytes.to_string();
            let common = [(&CLEANUP_POLICY, "compact"), (&SEGMENT_BYTES, &segment_bytes)];
            let overrides =
                common.iter().chain(more).map(|&(key, value)| (key.setting.name.to_owned(), value.to_owned()));
            (topic.partitions, topic.replication_factor, overrides.collect())
        };
        let (partitions, replication_factor, overrides) = match name {
            OFFSETS_TOPIC => internal(groups.topic, &[(&COMPRESSION_TYPE, "producer")]),
            TRANSACTIONS_TOPIC => internal(
                transactions.topic,
                &[
                    (&COMPRESSION_TYPE, "uncompressed"),
                    (&MIN_INSYNC_REPLICAS, &transactions.topic_min_isr.to_string()),
                    (&UNCLEAN_ELECTION, "false"),
                ],
            ),
            _ => (default_partitions, default_replication_factor, Overrides::new()),
        };
        let (id, layout) = (TopicId::random(&self.host), Layout::Spread { partitions, replication_factor });
        CreateTopic { id, name: name.to_owned(), layout, overrides, validate_only: false }
    }
}
