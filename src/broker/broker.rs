//! What every handler of a broker shares.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use floodmark_config::table::{CLEANUP_POLICY, COMPRESSION_TYPE, MIN_INSYNC_REPLICAS, SEGMENT_BYTES, UNCLEAN_ELECTION};
use floodmark_config::{InternalTopic, NodeConfig, Overridable, Overrides};
use floodmark_controller::{Feed, Link, Pulse};
use floodmark_coordinator::{Groups, Transactions};
use floodmark_host::{Complaints, Host, Task, complain};
use floodmark_inspection::Inspector;
use floodmark_metadata::decide::{AllocateProducerIds, CreateTopic, Decision, Layout};
use floodmark_metadata::{Image, OFFSETS_TOPIC, TRANSACTIONS_TOPIC, Topic};
use floodmark_peer::{Exchange, Lane, Peers};
use floodmark_replication::{Replica, Replicas};
use floodmark_security::{Meter, Meters};
use floodmark_wire::{ApiError, Budget, ErrorCode, NodeId, PartitionId, ProducerId, TopicId};
use tokio::time::{Instant, timeout_at};

use crate::Loggers;
use crate::api::FetchSessions;
use crate::transactions::{Errand, Report};

/// How long a request that is not about administration waits for the controller. Its client will ask again.
pub const CONTROLLER_PATIENCE: Duration = Duration::from_secs(2);

pub struct Broker {
    pub host: Host,
    pub id: NodeId,
    pub config: Arc<NodeConfig>,
    pub peers: Arc<Peers>,
    pub link: Link,
    pub feed: Arc<Feed>,
    pub pulse: Arc<Pulse>,
    pub replicas: Replicas,
    pub groups: Arc<Groups>,
    pub transactions: Transactions,
    pub errands: Exchange<Errand, Report>,
    pub request_memory: Arc<Budget>,
    pub reply_memory: Arc<Budget>,
    pub connection_rate: Option<Meter>,
    pub meters: Meters,
    pub complaints: Complaints,
    pub fetch_sessions: FetchSessions,
    pub loggers: Arc<Loggers>,
    pub inspector: Arc<Inspector>,
    /// What is left of this broker's block. A restart abandons it.
    producer_ids: tokio::sync::Mutex<Range<i64>>,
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

/// For a call to the controller, which would go on trying for ever.
pub async fn by_deadline<T>(deadline: Instant, call: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
    timeout_at(deadline, call)
        .await
        .map_err(|_| ApiError::new(ErrorCode::RequestTimedOut, "No controller answered in time."))?
}

impl Broker {
    /// The task runs its coordinators.
    pub fn start(
        inspector: Arc<Inspector>,
        id: NodeId,
        link: Link,
        replicas: Replicas,
        loggers: Arc<Loggers>,
    ) -> (Arc<Self>, Task) {
        let (host, control) = (inspector.host.clone(), inspector.control.clone());
        let NodeConfig { groups, transactions, timers, ref connections, quota_windows, .. } = *control.config;
        let (transactions, decisions) = Transactions::new(host.clone(), replicas.clone(), transactions, timers);
        let groups = Arc::new(Groups::new(host.clone(), replicas.clone(), groups));
        inspector.note_broker(replicas.clone(), groups.clone());
        let broker = Arc::new(Self {
            groups,
            transactions,
            errands: Exchange::new(
                host.clone(),
                control.peers.clone(),
                Lane::Transactions,
                timers.failover_patience() * 3 / 2,
            ),
            request_memory: Budget::new(connections.max_buffered_bytes),
            reply_memory: Budget::new(connections.max_buffered_bytes),
            connection_rate: connections.max_per_second.map(|rate| Meter::new(rate.into(), quota_windows.one)),
            meters: Meters::default(),
            complaints: Complaints::default(),
            fetch_sessions: FetchSessions::new(control.config.fetch_session_slots),
            host,
            id,
            config: control.config.clone(),
            peers: control.peers.clone(),
            feed: control.feed.clone(),
            pulse: control.pulse.clone(),
            link,
            replicas,
            loggers,
            inspector,
            producer_ids: tokio::sync::Mutex::new(0..0),
        });
        let this = broker.clone();
        let coordinate = async move {
            tokio::join!(biased; this.groups.run(), this.transactions.run(), this.carry_out(decisions));
        };
        (broker.clone(), broker.host.spawn(coordinate))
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
        let (reply, version) = by_deadline(deadline, self.link.submit(decision)).await?;
        let _ = timeout_at(deadline, self.replicas.images().wait_until(|image| image.version >= version)).await;
        Ok(reply)
    }

    /// One that holds all that was decided before this call.
    pub async fn newest_image(&self, deadline: Instant) -> Result<Arc<Image>, ApiError> {
        by_deadline(deadline, self.link.newest_image(self.replicas.images())).await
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

    pub async fn next_producer_id(&self) -> Option<ProducerId> {
        let deadline = Instant::now() + CONTROLLER_PATIENCE;
        let mut block = timeout_at(deadline, self.producer_ids.lock()).await.ok()?;
        if block.is_empty() {
            *block = self.forward(AllocateProducerIds, deadline).await.ok()?;
        }
        block.next().map(ProducerId)
    }
}
