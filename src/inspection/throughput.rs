//! The recent throughput of topics, summed over all brokers.

use std::sync::Arc;

use floodmark_security::Caller;
use floodmark_wire::TopicId;
use serde::{Deserialize, Serialize};

use crate::peer_requests::InspectionRequest;
use crate::traffic::SLOT_COUNT;
use crate::{AuthorizedView, Inspector, TopicView, TrafficRate};

/// Asks a broker for its recent traffic. The response has one series of rates for each topic.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ThroughputRequest {
    caller: Caller,
    /// `None` asks for a single series, summed over all the topics that the caller may describe.
    topics: Option<Vec<TopicId>>,
    /// The slot after the last one that is wanted. The requester fixes it, so that the brokers' series line up.
    end_slot: u32,
}

impl InspectionRequest for ThroughputRequest {
    type Response = Vec<Vec<TrafficRate>>;

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Self::Response> {
        let Self { caller, topics, end_slot } = self;
        let sum = move |view: &AuthorizedView| match topics {
            Some(topics) => topics.into_iter().map(|topic| view.inspector.traffic.rates([topic], end_slot)).collect(),
            None => vec![view.inspector.traffic.rates(view.visible_topics().map(|topic| topic.id), end_slot)],
        };
        Some(inspector.authorized_view(caller).run_blocking(sum).await)
    }
}

impl AuthorizedView {
    /// The rate in each recent slot, oldest first, summed over all the topics that the caller may describe. The traffic
    /// of a broker that does not respond is missing.
    pub async fn total_throughput(&self) -> Vec<TrafficRate> {
        self.sum_over_brokers(None).await.concat()
    }

    /// Like [`Self::total_throughput`], with one series for each of `topics`.
    pub async fn throughput(&self, topics: &[TopicView]) -> Vec<Vec<TrafficRate>> {
        self.sum_over_brokers(Some(topics.iter().map(|topic_view| topic_view.topic.id).collect())).await
    }

    async fn sum_over_brokers(&self, topics: Option<Vec<TopicId>>) -> Vec<Vec<TrafficRate>> {
        let mut sums = vec![vec![TrafficRate::default(); SLOT_COUNT as usize]; topics.as_ref().map_or(1, Vec::len)];
        let request =
            ThroughputRequest { caller: self.caller.clone(), topics, end_slot: self.inspector.traffic.current_slot() };
        for response in self.inspector.request_from_all(request).await.into_iter().filter_map(|(_, response)| response)
        {
            for (sum, rate) in sums.iter_mut().flatten().zip(response.into_iter().flatten()) {
                sum.add(rate);
            }
        }
        sums
    }
}
