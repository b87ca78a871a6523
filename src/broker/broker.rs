//! What every handler of a broker shares.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use floodmark_config::table::{CLEANUP_POLICY, COMPRESSION_TYPE, SEGMENT_BYTES};
use floodmark_config::{NodeConfig, Overrides};
use floodmark_controller::{Control, Feed, Link, Pulse};
use floodmark_coordinator::Groups;
use floodmark_host::Host;
use floodmark_metadata::decide::{AllocateProducerIds, CreateTopic, Decision, Layout};
use floodmark_metadata::{Image, OFFSETS_TOPIC, Topic};
use floodmark_peer::Peers;
use floodmark_replication::{Replica, Replicas};
use floodmark_wire::{ApiError, ErrorCode, NodeId, PartitionId, ProducerId, TopicId};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use crate::api::FetchSessions;

/// How long a request that is not about administration waits for the controller. Its client will ask again.
const CONTROLLER_PATIENCE: Duration = Duration::from_secs(2);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

pub struct Broker {
    pub host: Host,
    pub id: NodeId,
    pub config: Arc<NodeConfig>,
    pub peers: Arc<Peers>,
    pub link: Link,
    pub feed: Arc<Feed>,
    pub pulse: Arc<Pulse>,
    pub replicas: Replicas,
    pub groups: Groups,
    pub fetch_sessions: FetchSessions,
    /// What is left of this broker's block. A restart abandons it.
    producer_ids: tokio::sync::Mutex<Range<i64>>,
    last_warning: Mutex<Option<Instant>>,
}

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
    pub fn new(host: Host, id: NodeId, control: &Control, link: Link, replicas: Replicas) -> Self {
        Self {
            groups: Groups::new(host.clone(), replicas.clone(), control.config.groups),
            fetch_sessions: FetchSessions::new(control.config.fetch_session_slots),
            host,
            id,
            config: control.config.clone(),
            peers: control.peers.clone(),
            feed: control.feed.clone(),
            pulse: control.pulse.clone(),
            link,
            replicas,
            producer_ids: tokio::sync::Mutex::new(0..0),
            last_warning: Mutex::new(None),
        }
    }

    pub fn replica(&self, topic: &Topic, index: i32) -> Result<Arc<Replica>, ErrorCode> {
        self.replicas.get(find_partition(topic, index)?).ok_or(ErrorCode::NotLeaderOrFollower)
    }

    /// Every broker forwards admin writes, so any live one will do if the controller is not a broker.
    pub fn controller_for_clients(&self, image: &Image) -> NodeId {
        let controller = self.link.controller_id().and_then(|id| image.active_broker(id));
        controller.or_else(|| image.active_brokers().next()).map_or(self.id, |broker| broker.id)
    }

    /// Has the controller decide, and waits until this broker sees the outcome, so that a client reads its own write.
    pub async fn forward<D: Decision<Reply: Send + 'static>>(
        &self,
        decision: D,
        deadline: Instant,
    ) -> Result<D::Reply, ApiError> {
        let timed_out = |_| ApiError::new(ErrorCode::RequestTimedOut, "No controller answered in time.");
        let (reply, version) = timeout_at(deadline, self.link.submit(decision)).await.map_err(timed_out)??;
        let _ = timeout_at(deadline, self.replicas.images().wait_until(|image| image.version >= version)).await;
        Ok(reply)
    }

    /// Creates those of `names` that are missing, with the defaults. The caller looks at the image for the outcome.
    pub async fn auto_create(&self, names: &[&str]) {
        let deadline = Instant::now() + CONTROLLER_PATIENCE;
        let create = async |name: &str| match self.forward(self.default_topic(name), deadline).await {
            Err(error) if error.code() == ErrorCode::TopicAlreadyExists => {
                let _ =
                    timeout_at(deadline, self.replicas.images().wait_until(|image| image.topic_named(name).is_some()))
                        .await;
            }
            Err(error) => self.warn(format_args!("cannot create the topic {name}: {error}")),
            Ok(_) => {}
        };
        crate::api::concurrently(names.iter().map(|name| create(name)).collect()).await;
    }

    fn default_topic(&self, name: &str) -> CreateTopic {
        let NodeConfig { groups, default_partitions, default_replication_factor, .. } = *self.config;
        let (partitions, replication_factor, overrides) = match name {
            OFFSETS_TOPIC => {
                let overrides = [
                    (CLEANUP_POLICY.setting.name, "compact".to_owned()),
                    (COMPRESSION_TYPE.setting.name, "producer".to_owned()),
                    (SEGMENT_BYTES.setting.name, groups.topic_segment_bytes.to_string()),
                ];
                (
                    groups.topic_partitions,
                    groups.topic_replication_factor,
                    overrides.map(|(name, value)| (name.to_owned(), value)).into(),
                )
            }
            _ => (default_partitions, default_replication_factor, Overrides::new()),
        };
        let (id, layout) = (TopicId::random(&self.host), Layout::Spread { partitions, replication_factor });
        CreateTopic { id, name: name.to_owned(), layout, overrides, validate_only: false }
    }

    pub async fn next_producer_id(&self) -> Option<ProducerId> {
        let deadline = Instant::now() + CONTROLLER_PATIENCE;
        let mut block = timeout_at(deadline, self.producer_ids.lock()).await.ok()?;
        if block.is_empty() {
            *block = self.forward(AllocateProducerIds, deadline).await.ok()?;
        }
        block.next().map(ProducerId)
    }

    /// For what a client can cause as often as it likes: most of these are logged at debug level only.
    pub fn warn(&self, message: std::fmt::Arguments<'_>) {
        let mut last = self.last_warning.lock();
        if last.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL) {
            *last = Some(Instant::now());
            tracing::warn!("{message}");
        } else {
            tracing::debug!("{message}");
        }
    }
}
