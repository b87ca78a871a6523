//! The requests that nodes send each other on the inspection channel, for what only the other node knows.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_peer::{PeerConnection, PeerError, serve_multiplexed};
use floodmark_wire::{NodeId, native};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::Inspector;
use crate::brokers::BrokerReportRequest;
use crate::clients::ClientRowsRequest;
use crate::groups::log_bounds::LogBoundsRequest;
use crate::groups::record_ages::NextRecordsRequest;
use crate::groups::{GroupDetailRequest, GroupListRequest};
use crate::partitions::LogOffsetsRequest;
use crate::records::{ReadRecordsRequest, SearchRequest};
use crate::throughput::ThroughputRequest;

/// A request together with its handler. Each one must also be listed in `inspection_requests!` below.
pub(crate) trait InspectionRequest: Into<AnyInspectionRequest> + Clone {
    type Response: Serialize + DeserializeOwned;
    /// How long to wait for the response. A frozen broker delays every view by this long, until it is fenced and so
    /// gets no more requests.
    const TIMEOUT: Duration = Duration::from_millis(600);

    /// Computes the response. Returns `None` if this node cannot, as when it has no broker role or no such replica.
    fn handle(self, inspector: &Arc<Inspector>) -> impl Future<Output = Option<Self::Response>> + Send;
}

/// Defines [`AnyInspectionRequest`] with a variant for each request type, and dispatches to their handlers.
macro_rules! inspection_requests {
    ($($name:ident),*) => {
        /// Any request, as it is sent. The encoding is positional, so new requests go at the end.
        #[derive(Serialize, Deserialize)]
        #[allow(clippy::enum_variant_names, reason = "each variant is named after its request type")]
        pub(crate) enum AnyInspectionRequest {
            $($name($name)),*
        }

        $(impl From<$name> for AnyInspectionRequest {
            fn from(request: $name) -> Self {
                Self::$name(request)
            }
        })*

        impl AnyInspectionRequest {
            fn handle(self, inspector: &Arc<Inspector>) -> BoxFuture<'_, Bytes> {
                match self {
                    $(Self::$name(request) => {
                        request.handle(inspector).map(|response| native::encode(&response).into()).boxed()
                    })*
                }
            }
        }
    };
}

inspection_requests!(
    BrokerReportRequest,
    LogOffsetsRequest,
    ThroughputRequest,
    ClientRowsRequest,
    LogBoundsRequest,
    NextRecordsRequest,
    GroupListRequest,
    GroupDetailRequest,
    ReadRecordsRequest,
    SearchRequest
);

impl Inspector {
    /// Serves the requests that another node sends on `connection`, until the connection fails.
    pub async fn serve_peer_requests(self: &Arc<Self>, connection: PeerConnection) -> Result<Infallible, PeerError> {
        serve_multiplexed(connection, |request: AnyInspectionRequest| request.handle(self)).await
    }

    /// Sends `request` to `node`, or handles it here if that is this node. Returns `None` for any failure, which the
    /// views show as a gap.
    pub(crate) async fn request_from<Q: InspectionRequest>(
        self: &Arc<Self>,
        node: NodeId,
        request: Q,
    ) -> Option<Q::Response> {
        if self.node_id() == Some(node) {
            return timeout(Q::TIMEOUT, request.handle(self)).await.ok()?;
        }
        // A node without the broker role cannot connect to the brokers' listeners, so it can query only itself.
        self.broker.get()?;
        let image = self.image();
        let address = image.active_broker(node)?.endpoints.get(&self.control.config.listeners.inter_broker)?;
        let response = timeout(Q::TIMEOUT, self.peer_client.call(address, request.into())).await.ok()??;
        native::decode(&response).ok()?
    }

    /// Sends `request` to this node and to every other active broker, all at once.
    pub(crate) async fn request_from_all<Q: InspectionRequest>(
        self: &Arc<Self>,
        request: Q,
    ) -> Vec<(NodeId, Option<Q::Response>)> {
        let image = self.image();
        let own_id = self.node_id();
        let nodes = image.active_brokers().map(|broker| broker.id).filter(|&id| Some(id) != own_id).chain(own_id);
        join_all(nodes.map(|node| self.request_from(node, request.clone()).map(move |response| (node, response)))).await
    }
}
