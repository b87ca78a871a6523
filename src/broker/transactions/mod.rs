//! The requests that transactions need between brokers. A partition's leader asks a coordinator whether a producer may
//! write ([`verification`]), and a coordinator asks leaders to write its markers ([`markers`]). Each request goes to
//! the leader of some partition, which may be this broker.

mod markers;
mod verification;

use std::convert::Infallible;
use std::time::Duration;

use floodmark_coordinator::PartitionVerification;
use floodmark_metadata::MetadataImage;
use floodmark_peer::{PeerConnection, PeerError, serve_multiplexed};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, PartitionId};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use markers::WriteMarkerRequest;
use verification::VerifyPartitionsRequest;
pub use verification::{TransactionalWrite, VerificationGuards};

use crate::broker::Broker;

const INITIAL_BACKOFF: Duration = Duration::from_millis(5);
const MAX_BACKOFF: Duration = Duration::from_millis(200);

/// A request on the transactions channel between brokers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum TransactionRequest {
    VerifyPartitions(VerifyPartitionsRequest),
    WriteMarker(WriteMarkerRequest),
}

/// On success, `Some` for a `VerifyPartitions` request and `None` for a `WriteMarker` request.
pub type TransactionResponse = Result<Option<PartitionVerification>, ApiError>;

impl Broker {
    /// Serves another broker's connection on the transactions channel.
    pub async fn serve_transaction_requests(&self, connection: PeerConnection) -> Result<Infallible, PeerError> {
        serve_multiplexed(connection, |request| self.handle_transaction_request(request)).await
    }

    async fn handle_transaction_request(&self, request: TransactionRequest) -> TransactionResponse {
        let run = async {
            match request {
                TransactionRequest::VerifyPartitions(request) => self.handle_verify_partitions(request).await.map(Some),
                TransactionRequest::WriteMarker(request) => self.handle_write_marker(request).await.map(|()| None),
            }
        };
        Ok(timeout(self.timeouts.failover_timeout(), run).await.unwrap_or(Err(ErrorCode::RequestTimedOut))?)
    }

    /// Sends one request to the leader of `partition`, or handles it here if this broker leads. `build_request` is
    /// given the leader's epoch. The attempt fails early if that epoch ends.
    async fn send_to_leader(
        &self,
        partition: PartitionId,
        build_request: impl FnOnce(LeaderEpoch) -> TransactionRequest,
    ) -> TransactionResponse {
        let image = self.replicas.image();
        let mut images = self.replicas.watch_image();
        let current = image.partition(partition).ok_or(ErrorCode::UnknownTopicOrPartition)?;
        let leader = current.leader.ok_or(ErrorCode::LeaderNotAvailable)?;
        let epoch = current.leader_epoch;
        if leader == self.id {
            return self.handle_transaction_request(build_request(epoch)).await;
        }
        let address = image.broker(leader).and_then(|broker| broker.endpoints.get(&self.config.listeners.inter_broker));
        let address = address.ok_or(ErrorCode::ListenerNotFound)?;
        let has_new_leader =
            |image: &MetadataImage| image.partition(partition).is_none_or(|now| now.leader_epoch != epoch);
        tokio::select! {
            biased;
            response = self.transaction_exchange.call(address, build_request(epoch)) => {
                response.ok_or(ErrorCode::NetworkException)?
            }
            () = images.wait_until(|image| has_new_leader(image)) => Err(ErrorCode::NotLeaderOrFollower.into()),
        }
    }

    /// Repeats `attempt`, with exponential backoff, until it returns `Some`. A metadata change ends a backoff early.
    async fn retry_with_backoff<T, F: Future<Output = Option<T>>>(&self, attempt: impl Fn() -> F) -> T {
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
