//! The requests that transactions need between brokers. A partition's leader asks a coordinator whether a producer may
//! write ([`verification`]), and a coordinator asks leaders to write its markers ([`markers`]). Each request goes to
//! the leader of some partition, which may be this broker.

mod markers;
mod verification;

use std::convert::Infallible;

use floodmark_coordinator::PartitionVerification;
use floodmark_peer::{PeerConnection, PeerError, serve_multiplexed};
use floodmark_wire::{ApiError, LeaderEpoch, PartitionId};
use futures_util::TryFutureExt;
use serde::{Deserialize, Serialize};

use markers::WriteMarkerRequest;
use verification::VerifyPartitionsRequest;
pub use verification::{TransactionalWrite, VerificationGuards};

use crate::broker::Broker;

/// A request on the transactions channel between brokers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum TransactionRequest {
    VerifyPartitions(VerifyPartitionsRequest),
    WriteMarker(WriteMarkerRequest),
}

/// On success, `Some` for a `VerifyPartitions` request and `None` for a `WriteMarker` request.
type TransactionResponse = Result<Option<PartitionVerification>, ApiError>;

impl Broker {
    /// Serves another broker's connection on the transactions channel.
    pub async fn serve_transaction_requests(&self, connection: PeerConnection) -> Result<Infallible, PeerError> {
        serve_multiplexed(connection, |request| self.handle_transaction_request(request)).await
    }

    async fn handle_transaction_request(&self, request: TransactionRequest) -> TransactionResponse {
        let handling = async {
            match request {
                TransactionRequest::VerifyPartitions(request) => self.handle_verify_partitions(request).await.map(Some),
                TransactionRequest::WriteMarker(request) => self.handle_write_marker(request).await.map(|()| None),
            }
        };
        self.transaction_exchange.limit_handling(handling.err_into()).await
    }

    /// Sends one request to the leader of `partition`, or handles it here if this broker leads. `build_request` is
    /// given the leader's epoch.
    async fn send_to_leader(
        &self,
        partition: PartitionId,
        build_request: impl FnOnce(LeaderEpoch) -> TransactionRequest,
    ) -> TransactionResponse {
        self.transaction_exchange
            .send(partition, build_request, |request| self.handle_transaction_request(request))
            .await
    }
}
