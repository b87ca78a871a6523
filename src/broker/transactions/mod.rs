//! What transactions need between brokers: a leader asks a coordinator whether one may write, and a coordinator has
//! leaders write its markers. Each errand goes to whoever leads some partition, which may be this broker.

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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum TransactionRequest {
    VerifyPartitions(VerifyPartitionsRequest),
    WriteMarker(WriteMarkerRequest),
}

/// An admission for the one kind, and none for the other.
pub type TransactionResponse = Result<Option<PartitionVerification>, ApiError>;

impl Broker {
    pub async fn serve_transaction_requests(&self, connection: PeerConnection) -> Result<Infallible, PeerError> {
        serve_multiplexed(connection, |errand| self.handle_transaction_request(errand)).await
    }

    async fn handle_transaction_request(&self, errand: TransactionRequest) -> TransactionResponse {
        let run = async {
            match errand {
                TransactionRequest::VerifyPartitions(admit) => self.handle_verify_partitions(admit).await.map(Some),
                TransactionRequest::WriteMarker(mark) => self.handle_write_marker(mark).await.map(|()| None),
            }
        };
        Ok(timeout(self.config.timeouts.failover_timeout(), run).await.unwrap_or(Err(ErrorCode::RequestTimedOut))?)
    }

    /// One attempt, which ends early if `partition` gets another leader.
    async fn send_to_leader(
        &self,
        partition: PartitionId,
        errand: impl FnOnce(LeaderEpoch) -> TransactionRequest,
    ) -> TransactionResponse {
        let (image, mut images) = (self.replicas.image(), self.replicas.watch_image());
        let current = image.partition(partition).ok_or(ErrorCode::UnknownTopicOrPartition)?;
        let (leader, epoch) = (current.leader.ok_or(ErrorCode::LeaderNotAvailable)?, current.leader_epoch);
        if leader == self.id {
            return self.handle_transaction_request(errand(epoch)).await;
        }
        let address = image.broker(leader).and_then(|broker| broker.endpoints.get(&self.config.listeners.inter_broker));
        let has_moved = |image: &MetadataImage| image.partition(partition).is_none_or(|now| now.leader_epoch != epoch);
        tokio::select! {
            biased;
            report = self.transaction_exchange.call(address.ok_or(ErrorCode::ListenerNotFound)?, errand(epoch)) => {
                report.ok_or(ErrorCode::NetworkException)?
            }
            () = images.wait_until(|image| has_moved(image)) => Err(ErrorCode::NotLeaderOrFollower.into()),
        }
    }

    /// Repeats `attempt` until it gives something. News from the controller cuts a pause short.
    async fn retry_with_backoff<T, F: Future<Output = Option<T>>>(&self, attempt: impl Fn() -> F) -> T {
        let mut pause = INITIAL_BACKOFF;
        loop {
            let version = self.replicas.image().version;
            if let Some(outcome) = attempt().await {
                return outcome;
            }
            let _ = timeout(pause, self.replicas.watch_image().wait_until(|image| image.version > version)).await;
            pause = MAX_BACKOFF.min(2 * pause);
        }
    }
}
