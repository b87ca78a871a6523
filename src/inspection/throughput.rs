//! Recent traffic, summed over the brokers.

use std::sync::Arc;

use floodmark_security::Caller;
use floodmark_wire::TopicId;
use serde::{Deserialize, Serialize};

use crate::peer_requests::InspectionRequest;
use crate::traffic::SLOT_COUNT;
use crate::{AuthorizedView, Inspector, TopicView, TrafficRate};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ThroughputRequest {
    caller: Caller,
    /// `None` asks for one sum of all that the caller may describe.
    topics: Option<Vec<TopicId>>,
    end_slot: u32,
}

impl InspectionRequest for ThroughputRequest {
    type Response = Vec<Vec<TrafficRate>>;

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Self::Response> {
        let Self { caller, topics, end_slot: end } = self;
        let sum = move |sight: &AuthorizedView| match topics {
            Some(topics) => topics.into_iter().map(|topic| sight.inspector.traffic.rates([topic], end)).collect(),
            None => vec![sight.inspector.traffic.rates(sight.visible_topics().map(|topic| topic.id), end)],
        };
        Some(inspector.authorized_view(caller).run_blocking(sum).await)
    }
}

impl AuthorizedView {
    /// Of all the topics that the caller may describe, oldest first. A broker that is down takes its share along.
    pub async fn total_throughput(&self) -> Vec<TrafficRate> {
        self.sum_over_brokers(None).await.concat()
    }

    /// The same for each of `topics`.
    pub async fn throughput(&self, topics: &[TopicView]) -> Vec<Vec<TrafficRate>> {
        self.sum_over_brokers(Some(topics.iter().map(|view| view.topic.id).collect())).await
    }

    async fn sum_over_brokers(&self, topics: Option<Vec<TopicId>>) -> Vec<Vec<TrafficRate>> {
        let mut sums = vec![vec![TrafficRate::default(); SLOT_COUNT as usize]; topics.as_ref().map_or(1, Vec::len)];
        let question =
            ThroughputRequest { caller: self.caller.clone(), topics, end_slot: self.inspector.traffic.current_slot() };
        for answer in self.inspector.request_from_all(question).await.into_iter().filter_map(|(_, answer)| answer) {
            sums.iter_mut().flatten().zip(answer.into_iter().flatten()).for_each(|(sum, rate)| sum.add(rate));
        }
        sums
    }
}
