//! What one node asks another on the inspection lane.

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
use crate::brokers::BrokerInfoRequest;
use crate::groups::{GroupDetailRequest, GroupListRequest};
use crate::partitions::LogOffsetsRequest;
use crate::records::ReadRecordsRequest;
use crate::throughput::ThroughputRequest;
use crate::timeline::TimelineRequest;
use crate::watermarks::HighWatermarksRequest;

pub(crate) trait InspectionRequest: Into<AnyQuestion> + Clone {
    type Response: Serialize + DeserializeOwned;
    /// A frozen broker holds up a view for this long, until it is fenced and no longer asked.
    const TIMEOUT: Duration = Duration::from_millis(600);

    /// `None` from a node that cannot say.
    fn handle(self, inspector: &Arc<Inspector>) -> impl Future<Output = Option<Self::Response>> + Send;
}

macro_rules! questions {
    ($($name:ident),*) => {
        /// The encoding is positional, so new ones go at the end.
        #[derive(Serialize, Deserialize)]
#[allow(clippy::enum_variant_names, reason = "each variant is named for the type that it holds")]
        pub(crate) enum AnyQuestion {
            $($name($name)),*
        }

        $(impl From<$name> for AnyQuestion {
            fn from(question: $name) -> Self {
                Self::$name(question)
            }
        })*

        impl AnyQuestion {
            fn answer(self, inspector: &Arc<Inspector>) -> BoxFuture<'_, Bytes> {
                match self {
                    $(Self::$name(question) => {
                        question.handle(inspector).map(|answer| native::encode(&answer).into()).boxed()
                    })*
                }
            }
        }
    };
}

questions!(
    BrokerInfoRequest,
    LogOffsetsRequest,
    ThroughputRequest,
    TimelineRequest,
    HighWatermarksRequest,
    GroupListRequest,
    GroupDetailRequest,
    ReadRecordsRequest
);

impl Inspector {
    pub async fn serve_peer_requests(self: &Arc<Self>, connection: PeerConnection) -> Result<Infallible, PeerError> {
        serve_multiplexed(connection, |question: AnyQuestion| question.answer(self)).await
    }

    /// A node that is no broker has no way in to the brokers, and can ask only itself.
    pub(crate) async fn request_from<Q: InspectionRequest>(
        self: &Arc<Self>,
        node: NodeId,
        question: Q,
    ) -> Option<Q::Response> {
        if self.node_id() == Some(node) {
            return timeout(Q::TIMEOUT, question.handle(self)).await.ok()?;
        }
        self.broker.get()?;
        let image = self.image();
        let address = image.active_broker(node)?.endpoints.get(&self.control.config.listeners.inter_broker)?;
        let answer = timeout(Q::TIMEOUT, self.peer_client.call(address, question.into())).await.ok()??;
        native::decode(&answer).ok()?
    }

    /// This node and every active broker.
    pub(crate) async fn request_from_all<Q: InspectionRequest>(
        self: &Arc<Self>,
        question: Q,
    ) -> Vec<(NodeId, Option<Q::Response>)> {
        let (image, me) = (self.image(), self.node_id());
        let nodes = image.active_brokers().map(|broker| broker.id).filter(|&id| Some(id) != me).chain(me);
        join_all(nodes.map(|node| self.request_from(node, question.clone()).map(move |answer| (node, answer)))).await
    }
}
