//! The core of [`Client`]: its connection pool, its cached cluster metadata, and retries with backoff.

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

/// The settings of a [`Client`].
#[derive(Clone, Debug)]
pub struct ClientOptions {
    /// The brokers to ask for metadata first.
    pub bootstrap: Vec<Address>,
    pub client_id: String,
    /// Opens connections, with TLS and SASL if they are configured.
    pub connector: Arc<SecureConnector>,
    /// The time limit for one request, including the time to connect.
    pub request_timeout: Duration,
    /// How long one operation keeps being retried after retriable errors.
    pub retry_timeout: Duration,
    /// Whether the isolation level is `read_committed`: reads stop at open transactions and skip aborted ones.
    pub reads_committed: bool,
}

impl ClientOptions {
    pub fn new(bootstrap: Vec<Address>) -> Self {
        Self {
            bootstrap,
            client_id: "floodmark".to_owned(),
            connector: Arc::default(),
            request_timeout: Duration::from_secs(10),
            retry_timeout: Duration::from_secs(30),
            reads_committed: false,
        }
    }
}

/// A handle to one cluster. Clones share their connections and cached metadata.
///
/// The other modules of this crate add its administrative methods.
#[derive(Clone)]
pub struct Client {
    pub(crate) host: Host,
    pub(crate) options: Arc<ClientOptions>,
    state: Arc<Mutex<ClientState>>,
}

/// The state that the clones of a [`Client`] share.
#[derive(Default)]
struct ClientState {
    /// Open connections that have no request in flight.
    idle_connections: BTreeMap<Address, Vec<BrokerConnection>>,
    /// The bootstrap addresses and every broker address seen since, in the order to try them. The broker that responded
    /// last is first.
    metadata_addresses: Vec<Address>,
    broker_addresses: BTreeMap<NodeId, Address>,
    /// The highest leader epoch seen for each partition, used to detect stale metadata.
    newest_leader_epochs: BTreeMap<PartitionId, i32>,
}

/// The contents of a Metadata response.
#[derive(Clone, Debug)]
pub struct ClusterMetadata {
    pub id: Option<String>,
    pub brokers: BTreeMap<NodeId, Address>,
    pub controller: Option<NodeId>,
    pub topics: Vec<TopicInfo>,
}

/// One topic of a Metadata response.
#[derive(Clone, Debug)]
pub struct TopicInfo {
    pub name: String,
    /// The default (nil) id if the broker is older than Kafka 2.8.
    pub id: TopicId,
    pub is_internal: bool,
    pub partitions: BTreeMap<i32, PartitionInfo>,
}

/// One partition of a Metadata response.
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

    /// Creates a separate client with the same options, which sends its requests to `broker` first.
    pub fn with_bootstrap_broker(&self, broker: Address) -> Self {
        Self::new(self.host.clone(), ClientOptions { bootstrap: vec![broker], ..ClientOptions::clone(&self.options) })
    }

    pub fn reads_committed(&self) -> bool {
        self.options.reads_committed
    }

    /// Creates a separate client with the same options, but with the isolation level `read_uncommitted`.
    pub fn with_read_uncommitted(&self) -> Self {
        Self::new(self.host.clone(), ClientOptions { reads_committed: false, ..ClientOptions::clone(&self.options) })
    }

    /// Fetches the brokers and the named topics, or all topics if `topics` is `None`. Does not retry. A named topic
    /// that does not exist is an error.
    pub async fn fetch_metadata(&self, topics: Option<&[&str]>, auto_create: bool) -> Result<ClusterMetadata> {
        let topics = topics.map(|names| {
            names.iter().map(|name| MetadataRequestTopic::default().with_name(Some(text(name)))).collect()
        });
        let request = MetadataRequest::default().with_topics(topics).with_allow_auto_topic_creation(auto_create);
        let response = self.call_any_broker(&request, 4..=12).await?;
        let brokers: BTreeMap<_, _> = response
            .brokers
            .iter()
            .map(|broker| (NodeId(broker.node_id.0), Address::new(broker.host.as_str(), broker.port as u16)))
            .collect();
        let mut state = self.state.lock();
        let new_addresses: Vec<_> =
            brokers.values().filter(|address| !state.metadata_addresses.contains(address)).cloned().collect();
        state.metadata_addresses.extend(new_addresses);
        state.broker_addresses.extend(brokers.clone());
        let topics = response.topics.iter().map(parse_topic_metadata).collect::<Result<_>>()?;
        let id = response.cluster_id.map(|id| id.to_string());
        Ok(ClusterMetadata { id, brokers, controller: NodeId::from_wire(response.controller_id.0), topics })
    }

    /// Fetches one topic's metadata, and fails if it is older than what this client has already seen. Does not retry.
    pub async fn fetch_topic_metadata(&self, name: &str) -> Result<TopicInfo> {
        let metadata = self.fetch_metadata(Some(&[name]), false).await?;
        self.reject_stale_metadata(single_entry(metadata.topics)?)
    }

    /// Fails with a retriable error if `topic` has an older leader epoch than this client has already seen (KIP-320).
    ///
    /// A former leader that is isolated still names itself as the leader. If a producer went back to it, it would
    /// reject the next batch as out of order.
    pub fn reject_stale_metadata(&self, topic: TopicInfo) -> Result<TopicInfo> {
        // Without a topic id, a re-created topic, whose epochs start again, would look stale forever.
        if topic.id == TopicId::default() {
            return Ok(topic);
        }
        let mut state = self.state.lock();
        let mut is_stale = false;
        for (&index, partition) in &topic.partitions {
            let newest =
                state.newest_leader_epochs.entry(PartitionId::new(topic.id, index)).or_insert(partition.leader_epoch);
            is_stale |= partition.leader_epoch < *newest;
            *newest = partition.leader_epoch.max(*newest);
        }
        if is_stale {
            // The first address is the broker that responded last. Ask a different one next time.
            state.metadata_addresses.rotate_left(1);
            return Err(ApiError::new(ErrorCode::FencedLeaderEpoch, "a broker's metadata is out of date").into());
        }
        Ok(topic)
    }

    pub(crate) async fn find_coordinator(&self, key_type: i8, key: &str) -> Result<Address> {
        let request = FindCoordinatorRequest::default().with_key_type(key_type).with_key(text(key));
        let response = self.call_any_broker(&request, key_type.into()..=3).await?;
        check_error_code(response.error_code)?;
        Ok(Address::new(response.host.as_str(), response.port as u16))
    }

    /// Looks up a broker's address in the cached metadata. `None` stands for a partition without a leader. Both that
    /// and an unknown broker give the retriable `LeaderNotAvailable`.
    pub(crate) fn cached_address(&self, broker: Option<NodeId>) -> Result<Address> {
        let address = broker.and_then(|id| self.state.lock().broker_addresses.get(&id).cloned());
        Ok(address.ok_or(ErrorCode::LeaderNotAvailable)?)
    }

    /// Looks up the address of one particular broker, and fetches metadata if it is not cached.
    pub(crate) async fn find_broker_address(&self, broker: NodeId) -> Result<Address> {
        if self.cached_address(Some(broker)).is_err() {
            self.fetch_metadata(Some(&[]), false).await?;
        }
        let no_such_broker =
            |_| ApiError::new(ErrorCode::BrokerNotAvailable, format!("there is no live broker {broker}")).into();
        self.cached_address(Some(broker)).map_err(no_such_broker)
    }

    /// Sends a request to the known brokers one after another until one is reachable. If none is, returns the first
    /// error.
    pub(crate) async fn call_any_broker<R: Guarded>(
        &self,
        request: &R,
        versions: RangeInclusive<i16>,
    ) -> Result<R::Response> {
        let addresses = self.state.lock().metadata_addresses.clone();
        let mut first_error = None;
        for address in addresses {
            match self.call(&address, request, versions.clone()).await {
                Err(error @ ClientError::Unreachable { .. }) => {
                    first_error.get_or_insert(error);
                }
                result => {
                    // Move this address to the front. The sort is stable, so the others keep their order.
                    self.state.lock().metadata_addresses.sort_by_key(|other| *other != address);
                    return result;
                }
            }
        }
        let no_servers = || ApiError::new(ErrorCode::InvalidConfig, "no bootstrap server is given").into();
        Err(first_error.unwrap_or_else(no_servers))
    }

    /// Sends a request to one broker, at the newest of `versions` that the broker supports. Does not retry.
    pub(crate) async fn call<R: Guarded>(
        &self,
        address: &Address,
        request: &R,
        versions: RangeInclusive<i16>,
    ) -> Result<R::Response> {
        self.call_with_extra_timeout(address, request, versions, Duration::ZERO).await
    }

    /// Like [`Self::call`], for a request that the broker may legitimately hold for up to `extra_timeout`, such as
    /// Fetch or JoinGroup.
    pub(crate) async fn call_with_extra_timeout<R: Guarded>(
        &self,
        address: &Address,
        request: &R,
        versions: RangeInclusive<i16>,
        extra_timeout: Duration,
    ) -> Result<R::Response> {
        // The message for a timeout depends on whether the request may already have reached the broker.
        let mut timeout_cause = "it did not answer in time";
        let exchange = async {
            let mut connection = self.take_connection(address).await?;
            timeout_cause =
                "it did not answer in time, perhaps because there is no controller; a change may still take effect";
            let response = connection.call(request, connection.pick_version::<R>(versions)?).await?;
            self.return_connection(address, connection);
            Ok(response)
        };
        let timed = timeout(self.options.request_timeout + extra_timeout, exchange).await;
        let result = timed.unwrap_or_else(|_| Err(unreachable_error(address, timeout_cause)));
        if result.is_err() {
            // The other idle connections to this broker are probably broken too.
            self.state.lock().idle_connections.remove(address);
        }
        result
    }

    /// Takes an idle connection out of the pool, or opens a new one.
    pub(crate) async fn take_connection(&self, address: &Address) -> Result<BrokerConnection> {
        let idle = self.state.lock().idle_connections.get_mut(address).and_then(Vec::pop);
        match idle.filter(BrokerConnection::is_reusable) {
            Some(connection) => Ok(connection),
            None => {
                BrokerConnection::connect(&self.host, &self.options.connector, address, &self.options.client_id).await
            }
        }
    }

    /// Puts a connection back into the pool. It must have no response outstanding.
    pub(crate) fn return_connection(&self, address: &Address, connection: BrokerConnection) {
        self.state.lock().idle_connections.entry(address.clone()).or_default().push(connection);
    }

    pub fn wall_clock_ms(&self) -> i64 {
        self.host.wall_clock_ms()
    }

    /// Starts the retry schedule for one operation, which ends after [`ClientOptions::retry_timeout`].
    pub fn backoff(&self) -> Backoff {
        Backoff { deadline: Instant::now() + self.options.retry_timeout, next_delay: INITIAL_BACKOFF }
    }
}

/// Exponential backoff between the attempts of one operation, up to a deadline.
pub struct Backoff {
    deadline: Instant,
    next_delay: Duration,
}

impl Backoff {
    /// Moves the deadline closer, so that it is at most `limit` from now.
    pub(crate) fn limited_to(self, limit: Duration) -> Self {
        Self { deadline: self.deadline.min(Instant::now() + limit), ..self }
    }

    /// Sleeps before the next attempt. Returns `error` instead if it is not retriable or the deadline has passed.
    pub async fn wait_or_fail(&mut self, error: ClientError) -> Result<()> {
        if !error.is_retriable() || Instant::now() >= self.deadline {
            return Err(error);
        }
        sleep(self.next_delay).await;
        self.next_delay = MAX_BACKOFF.min(2 * self.next_delay);
        Ok(())
    }

    /// Runs `attempt` until it succeeds, fails with an error that is not retriable, or the deadline passes.
    pub async fn retry<T, F: Future<Output = Result<T>>>(mut self, mut attempt: impl FnMut() -> F) -> Result<T> {
        loop {
            match attempt().await {
                Err(error) => self.wait_or_fail(error).await?,
                success => return success,
            }
        }
    }
}

fn parse_topic_metadata(topic: &MetadataResponseTopic) -> Result<TopicInfo> {
    let name = topic.name.as_ref().map(|name| name.to_string()).unwrap_or_default();
    let is_missing = topic.error_code == ErrorCode::UnknownTopicOrPartition.code();
    let problem = if is_missing { "does not exist" } else { "cannot be used" };
    ApiError::check(topic.error_code, Some(&format!("the topic {name:?} {problem}")))?;
    let to_node_ids = |ids: &[BrokerId]| ids.iter().map(|id| NodeId(id.0)).collect();
    let partitions = topic.partitions.iter().map(|partition| {
        let info = PartitionInfo {
            leader: NodeId::from_wire(partition.leader_id.0),
            leader_epoch: partition.leader_epoch,
            replicas: to_node_ids(&partition.replica_nodes),
            in_sync_replicas: to_node_ids(&partition.isr_nodes),
        };
        (partition.partition_index, info)
    });
    Ok(TopicInfo { name, id: topic.topic_id.into(), is_internal: topic.is_internal, partitions: partitions.collect() })
}

impl TopicInfo {
    /// Whether this is a re-created topic, with a different id than `former_id`. Always false before Kafka 2.8, which
    /// has no topic ids.
    pub fn replaces(&self, former_id: TopicId) -> bool {
        self.id != former_id && ![self.id, former_id].contains(&TopicId::default())
    }

    pub fn partition(&self, index: i32) -> Result<&PartitionInfo> {
        self.partitions.get(&index).ok_or_else(|| {
            let problem =
                format!("the topic {:?} has no partition {index}; it has {}", self.name, self.partitions.len());
            ApiError::new(ErrorCode::InvalidPartitions, problem).into()
        })
    }
}
