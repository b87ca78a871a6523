//! What one node asks another on the inspection lane.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_peer::{Connection, PeerError, answer_all};
use floodmark_wire::{NodeId, native};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::Inspector;
use crate::brokers::Report;
use crate::groups::{DescribeGroup, ListGroups};
use crate::history::Recall;
use crate::partitions::Extents;
use crate::records::ReadRecords;
use crate::throughput::Throughput;
use crate::watermarks::HighWatermarks;

pub(crate) trait Question: Into<AnyQuestion> + Clone {
    type Answer: Serialize + DeserializeOwned;
    /// A frozen broker holds up a view for this long, until it is fenced and no longer asked.
    const PATIENCE: Duration = Duration::from_millis(600);

    /// `None` from a node that cannot say.
    fn answer(self, inspector: &Arc<Inspector>) -> impl Future<Output = Option<Self::Answer>> + Send;
}

macro_rules! questions {
    ($($name:ident),*) => {
        /// The encoding is positional, so new ones go at the end.
        #[derive(Serialize, Deserialize)]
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
                        question.answer(inspector).map(|answer| native::encode(&answer).into()).boxed()
                    })*
                }
            }
        }
    };
}

questions!(Report, Extents, Throughput, Recall, HighWatermarks, ListGroups, DescribeGroup, ReadRecords);

impl Inspector {
    pub async fn serve_questions(self: &Arc<Self>, connection: Connection) -> Result<Infallible, PeerError> {
        answer_all(connection, |question: AnyQuestion| question.answer(self)).await
    }

    /// A node that is no broker has no way in to the brokers, and can ask only itself.
    pub(crate) async fn ask<Q: Question>(self: &Arc<Self>, node: NodeId, question: Q) -> Option<Q::Answer> {
        if self.node_id() == Some(node) {
            return timeout(Q::PATIENCE, question.answer(self)).await.ok()?;
        }
        self.broker.get()?;
        let image = self.image();
        let address = image.active_broker(node)?.endpoints.get(&self.control.config.listeners.inter_broker)?;
        let answer = timeout(Q::PATIENCE, self.exchange.ask(address, question.into())).await.ok()??;
        native::decode(&answer).ok()?
    }

    /// This node and every active broker.
    pub(crate) async fn ask_all<Q: Question>(self: &Arc<Self>, question: Q) -> Vec<(NodeId, Option<Q::Answer>)> {
        let (image, me) = (self.image(), self.node_id());
        let nodes = image.active_brokers().map(|broker| broker.id).filter(|&id| Some(id) != me).chain(me);
        join_all(nodes.map(|node| self.ask(node, question.clone()).map(move |answer| (node, answer)))).await
    }
}
