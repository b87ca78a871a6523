//! Connections to a cluster, its metadata, and retrying.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{Address, Host};
use floodmark_security::SecureConnector;
use floodmark_wire::guard::Guarded;
use floodmark_wire::{ApiError, ErrorCode, NodeId, PartitionId, TopicId, text};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, MetadataRequest};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::connection::unreachable_error;
use crate::{BrokerConnection, ClientError, Result, check_error_code, single_entry};

const INITIAL_BACKOFF: Duration = Duration::from_millis(5);
const MAX_BACKOFF: Duration = Duration::from_millis(200);

#[derive(Clone, Debug)]
pub struct ClientOptions {
    pub bootstrap: Vec<Address>,
    pub client_id: String,
    pub dialer: Arc<SecureConnector>,
    /// For one request.
    pub request_timeout: Duration,
    /// For one operation, with all its retries.
    pub retry_timeout: Duration,
    /// Whether reading stops at open transactions, and skips aborted ones.
    pub reads_committed: bool,
}

impl ClientOptions {
    pub fn new(bootstrap: Vec<Address>) -> Self {
        Self {
            bootstrap,
            client_id: "floodmark".to_owned(),
            dialer: Arc::default(),
            request_timeout: Duration::from_secs(10),
            retry_timeout: Duration::from_secs(30),
            reads_committed: false,
        }
    }
}

/// Clones share their connections.
#[derive(Clone)]
pub struct Client {
    pub(crate) host: Host,
    pub(crate) options: Arc<ClientOptions>,
    state: Arc<Mutex<ClientState>>,
}

#[derive(Default)]
struct ClientState {
    idle_connections: BTreeMap<Address, Vec<BrokerConnection>>,
    /// Where to ask for metadata, the one that last answered first.
    metadata_addresses: Vec<Address>,
    broker_addresses: BTreeMap<NodeId, Address>,
    newest_leader_epochs: BTreeMap<PartitionId, i32>,
}

#[derive(Clone, Debug)]
pub struct ClusterMetadata {
    pub id: Option<String>,
    pub brokers: BTreeMap<NodeId, Address>,
    pub controller: Option<NodeId>,
    pub topics: Vec<TopicInfo>,
}

#[derive(Clone, Debug)]
pub struct TopicInfo {
    pub name: String,
    pub id: TopicId,
    pub is_internal: bool,
    pub partitions: BTreeMap<i32, PartitionInfo>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionInfo {
    pub leader: Option<NodeId>,
    pub leader_epoch: i32,
    pub replicas: Vec<NodeId>,
    pub in_sync_replicas: Vec<NodeId>,
}

impl Client {
    pub fn new(host: Host, options: ClientOptions) -> Self {
        let state = ClientState { metadata_addresses: options.bootstrap.clone(), ..ClientState::default() };
        Self { host, options: Arc::new(options), state: Arc::new(Mutex::new(state)) }
    }

    /// A client with the same options, which asks this broker first.
    pub fn with_bootstrap_broker(&self, broker: Address) -> Self {
        Self::new(self.host.clone(), ClientOptions { bootstrap: vec![broker], ..ClientOptions::clone(&self.options) })
    }

    pub fn reads_committed(&self) -> bool {
        self.options.reads_committed
    }

    /// A client with the same options, which sees past open transactions.
    pub fn with_read_uncommitted(&self) -> Self {
        Self::new(self.host.clone(), ClientOptions { reads_committed: false, ..ClientOptions::clone(&self.options) })
    }

    /// The brokers, and the named topics or else all of them. It asks once, and a missing topic is an error.
    pub async fn fetch_metadata(&self, topics: Option<&[&str]>, auto_create: bool) -> Result<ClusterMetadata> {
        let topics = topics.map(|names| {
            names.iter().map(|name| MetadataRequestTopic::default().with_name(Some(text(name)))).collect()
        });
        let response = self
            .call_any_broker(
                &MetadataRequest::default().with_topics(topics).with_allow_auto_topic_creation(auto_create),
                4..=12,
            )
            .await?;
        let brokers: BTreeMap<_, _> = response
            .brokers
            .iter()
            .map(|broker| (NodeId(broker.node_id.0), Address::new(broker.host.as_str(), broker.port as u16)))
            .collect();
        let mut state = self.state.lock();
        let unknown: Vec<_> =
            brokers.values().filter(|address| !state.metadata_addresses.contains(address)).cloned().collect();
        state.metadata_addresses.extend(unknown);
        state.broker_addresses.extend(brokers.clone());
        let topics = response.topics.iter().map(parse_topic_metadata).collect::<Result<_>>()?;
        let id = response.cluster_id.map(|id| id.to_string());
        Ok(ClusterMetadata { id, brokers, controller: NodeId::from_wire(response.controller_id.0), topics })
    }

    pub async fn fetch_topic_metadata(&self, name: &str) -> Result<TopicInfo> {
        self.reject_stale_metadata(single_entry(self.fetch_metadata(Some(&[name]), false).await?.topics)?)
    }

    /// Never goes back to an earlier leader epoch (KIP-320). A deposed leader that is cut off still names itself, and
    /// would take a producer's next batch for one that is out of order.
    pub fn reject_stale_metadata(&self, topic: TopicInfo) -> Result<TopicInfo> {
        // Without an id, one topic cannot be told from the next.
        if topic.id == TopicId::default() {
            return Ok(topic);
        }
        let (mut state, mut is_stale) = (self.state.lock(), false);
        for (&index, partition) in &topic.partitions {
            let newest =
                state.newest_leader_epochs.entry(PartitionId::new(topic.id, index)).or_insert(partition.leader_epoch);
            is_stale |= partition.leader_epoch < *newest;
            *newest = partition.leader_epoch.max(*newest);
        }
        if is_stale {
            state.metadata_addresses.rotate_left(1);
            return Err(ApiError::new(ErrorCode::FencedLeaderEpoch, "a broker's metadata is out of date").into());
        }
        Ok(topic)
    }

    pub(crate) async fn find_coordinator(&self, kind: i8, key: &str) -> Result<Address> {
        let request = FindCoordinatorRequest::default().with_key_type(kind).with_key(text(key));
        let found = self.call_any_broker(&request, kind.into()..=3).await?;
        check_error_code(found.error_code).map(|()| Address::new(found.host.as_str(), found.port as u16))
    }

    pub(crate) fn cached_address(&self, broker: Option<NodeId>) -> Result<Address> {
        let address = broker.and_then(|id| self.state.lock().broker_addresses.get(&id).cloned());
        Ok(address.ok_or(ErrorCode::LeaderNotAvailable)?)
    }

    /// For a request that only this broker can answer.
    pub(crate) async fn find_broker_address(&self, broker: NodeId) -> Result<Address> {
        if self.cached_address(Some(broker)).is_err() {
            self.fetch_metadata(Some(&[]), false).await?;
        }
        let absent =
            |_| ApiError::new(ErrorCode::BrokerNotAvailable, format!("there is no live broker {broker}")).into();
        self.cached_address(Some(broker)).map_err(absent)
    }

    /// Asks whichever broker answers.
    pub(crate) async fn call_any_broker<R: Guarded>(
        &self,
        request: &R,
        versions: RangeInclusive<i16>,
    ) -> Result<R::Response> {
        let (known, mut failure) = (self.state.lock().metadata_addresses.clone(), None);
        for address in known {
            match self.call(&address, request, versions.clone()).await {
                Err(error @ ClientError::Unreachable { .. }) => drop(failure.get_or_insert(error)),
                answered => {
                    self.state.lock().metadata_addresses.sort_by_key(|other| *other != address);
                    return answered;
                }
            }
        }
        Err(failure.unwrap_or_else(|| ApiError::new(ErrorCode::InvalidConfig, "no bootstrap server is given").into()))
    }

    pub(crate) async fn call<R: Guarded>(
        &self,
        address: &Address,
        request: &R,
        versions: RangeInclusive<i16>,
    ) -> Result<R::Response> {
        self.call_with_extra_timeout(address, request, versions, Duration::ZERO).await
    }

    /// For a request that the broker may rightly hold for `wait`.
    pub(crate) async fn call_with_extra_timeout<R: Guarded>(
        &self,
        address: &Address,
        request: &R,
        versions: RangeInclusive<i16>,
        wait: Duration,
    ) -> Result<R::Response> {
        let mut silence = "it did not answer in time";
        let exchange = async {
            let mut connection = self.take_connection(address).await?;
            silence = "it did not answer in time, perhaps for want of a controller; a change may yet take effect";
            let response = connection.call(request, connection.pick_version::<R>(versions)?).await?;
            self.return_connection(address, connection);
            Ok(response)
        };
        let outcome = timeout(self.options.request_timeout + wait, exchange).await;
        outcome
            .unwrap_or_else(|_| Err(unreachable_error(address, silence)))
            .inspect_err(|_| drop(self.state.lock().idle_connections.remove(address)))
    }

    pub(crate) async fn take_connection(&self, address: &Address) -> Result<BrokerConnection> {
        let idle = self.state.lock().idle_connections.get_mut(address).and_then(Vec::pop);
        match idle.filter(BrokerConnection::is_reusable) {
            Some(connection) => Ok(connection),
            None => BrokerConnection::connect(&self.host, &self.options.dialer, address, &self.options.client_id).await,
        }
    }

    pub(crate) fn return_connection(&self, address: &Address, connection: BrokerConnection) {
        self.state.lock().idle_connections.entry(address.clone()).or_default().push(connection);
    }

    pub fn wall_clock_ms(&self) -> i64 {
        self.host.wall_clock_ms()
    }

    pub fn backoff(&self) -> Backoff {
        Backoff { deadline: Instant::now() + self.options.retry_timeout, next_delay: INITIAL_BACKOFF }
    }
}

/// The pauses between the attempts of one operation.
pub struct Backoff {
    deadline: Instant,
    next_delay: Duration,
}

impl Backoff {
    pub(crate) fn limited_to(self, limit: Duration) -> Self {
        Self { deadline: self.deadline.min(Instant::now() + limit), ..self }
    }

    /// Pauses if the operation should be tried again after `error`, and otherwise returns it.
    pub async fn wait_or_fail(&mut self, error: ClientError) -> Result<()> {
        if !error.is_retriable() || Instant::now() >= self.deadline {
            return Err(error);
        }
        sleep(self.next_delay).await;
        self.next_delay = MAX_BACKOFF.min(2 * self.next_delay);
        Ok(())
    }

    pub async fn retry<T, F: Future<Output = Result<T>>>(mut self, mut attempt: impl FnMut() -> F) -> Result<T> {
        loop {
            match attempt().await {
                Err(error) => self.wait_or_fail(error).await?,
                done => return done,
            }
        }
    }
}

fn parse_topic_metadata(topic: &MetadataResponseTopic) -> Result<TopicInfo> {
    let name = topic.name.as_ref().map(|name| name.to_string()).unwrap_or_default();
    let is_missing = topic.error_code == ErrorCode::UnknownTopicOrPartition.code();
    ApiError::check(
        topic.error_code,
        Some(&format!("the topic {name:?} {}", if is_missing { "does not exist" } else { "cannot be used" })),
    )?;
    let ids = |ids: &[BrokerId]| ids.iter().map(|id| NodeId(id.0)).collect();
    let partitions = topic.partitions.iter().map(|partition| {
        let (replicas, in_sync_replicas) = (ids(&partition.replica_nodes), ids(&partition.isr_nodes));
        let info = PartitionInfo {
            leader: NodeId::from_wire(partition.leader_id.0),
            leader_epoch: partition.leader_epoch,
            replicas,
            in_sync_replicas,
        };
        (partition.partition_index, info)
    });
    Ok(TopicInfo { name, id: topic.topic_id.into(), is_internal: topic.is_internal, partitions: partitions.collect() })
}

impl TopicInfo {
    /// Whether this is another topic than the one with the id `former`. Before Kafka 2.8 there are no ids to tell by.
    pub fn replaces(&self, former: TopicId) -> bool {
        self.id != former && ![self.id, former].contains(&TopicId::default())
    }

    pub fn partition(&self, index: i32) -> Result<&PartitionInfo> {
        self.partitions.get(&index).ok_or_else(|| {
            let problem =
                format!("the topic {:?} has no partition {index}; it has {}", self.name, self.partitions.len());
            ApiError::new(ErrorCode::InvalidPartitions, problem).into()
        })
    }
}
