//! Sending a request to whichever broker leads a partition, which may be this one.

use std::time::Duration;

use floodmark_host::Host;
use floodmark_metadata::MetadataImage;
use floodmark_peer::{Channel, MultiplexedClient};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, PartitionId};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::ReplicaManager;

const INITIAL_BACKOFF: Duration = Duration::from_millis(5);
const MAX_BACKOFF: Duration = Duration::from_millis(200);

/// Sends requests of type `Q` over one channel between brokers, and receives responses of type `A` or errors.
pub struct LeaderClient<Q, A> {
    replicas: ReplicaManager,
    connections: MultiplexedClient<Q, Result<A, ApiError>>,
}

impl<Q: Serialize + Send + 'static, A: DeserializeOwned + Send + 'static> LeaderClient<Q, A> {
    pub fn new(host: Host, replicas: ReplicaManager, channel: Channel) -> Self {
        let peers = replicas.context.control.peers.clone();
        let response_timeout = replicas.context.timeouts().failover_timeout() * 3 / 2;
        Self { replicas, connections: MultiplexedClient::new(host, peers, channel, response_timeout) }
    }

    /// Sends one request to the leader of `partition`, or gives it to `handle_here` if this broker leads.
    /// `build_request` is given the leader's epoch. The attempt fails early if that epoch ends.
    pub async fn send<F: Future<Output = Result<A, ApiError>>>(
        &self,
        partition: PartitionId,
        build_request: impl FnOnce(LeaderEpoch) -> Q,
        handle_here: impl FnOnce(Q) -> F,
    ) -> Result<A, ApiError> {
        let image = self.replicas.image();
        let mut images = self.replicas.watch_image();
        let current = image.partition(partition).ok_or(ErrorCode::UnknownTopicOrPartition)?;
        let leader = current.leader.ok_or(ErrorCode::LeaderNotAvailable)?;
        let epoch = current.leader_epoch;
        if leader == self.replicas.broker_id() {
            return handle_here(build_request(epoch)).await;
        }
        let listener = &self.replicas.context.control.config.listeners.inter_broker;
        let address = image.broker(leader).and_then(|broker| broker.endpoints.get(listener));
        let address = address.ok_or(ErrorCode::ListenerNotFound)?;
        let has_new_leader =
            |image: &MetadataImage| image.partition(partition).is_none_or(|now| now.leader_epoch != epoch);
        tokio::select! {
            biased;
            response = self.connections.call(address, build_request(epoch)) => {
                response.ok_or(ErrorCode::NetworkException)?
            }
            () = images.wait_until(|image| has_new_leader(image)) => Err(ErrorCode::NotLeaderOrFollower.into()),
        }
    }

    /// Gives up on the handling of a request before its sender would close the connection, and so fail all its others.
    pub async fn limit_handling(&self, handling: impl Future<Output = Result<A, ApiError>>) -> Result<A, ApiError> {
        let limit = self.replicas.context.timeouts().failover_timeout();
        timeout(limit, handling).await.unwrap_or(Err(ErrorCode::RequestTimedOut.into()))
    }

    /// Repeats `attempt`, with exponential backoff, until it returns `Some`. A metadata change ends a backoff early.
    pub async fn retry_with_backoff<T, F: Future<Output = Option<T>>>(&self, attempt: impl Fn() -> F) -> T {
        let mut backoff = INITIAL_BACKOFF;
        loop {
            let version = self.replicas.image().version;
            if let Some(outcome) = attempt().await {
                return outcome;
            }
            // A timeout only means that the backoff has run its full length.
            let _ = timeout(backoff, self.replicas.watch_image().wait_until(|image| image.version > version)).await;
            backoff = MAX_BACKOFF.min(2 * backoff);
        }
    }
}
