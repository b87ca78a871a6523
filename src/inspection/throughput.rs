//! The recent throughput of topics, summed over all brokers.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_security::Caller;
use floodmark_wire::{NodeId, TopicId};
use serde::{Deserialize, Serialize};

use crate::peer_requests::InspectionRequest;
use crate::traffic::SLOT_COUNT;
use crate::{AuthorizedView, Inspector, SLOT_SECONDS, TopicView, TrafficRate};

/// The rate in each recent slot, oldest first, for each of some topics.
pub struct Throughput {
    pub series: Vec<Vec<TrafficRate>>,
    /// Why the rates may be too low.
    pub gaps: Vec<ThroughputGap>,
}

/// Each broker keeps only its own traffic, and only in memory.
pub enum ThroughputGap {
    /// All of this broker's traffic is missing, even that from when it still answered.
    NoAnswer(NodeId),
    /// This broker has started this many seconds ago.
    StartedLately(NodeId, u32),
}

/// Asks a broker for its recent traffic. The response has one series of rates for each topic, and the slot in which the
/// broker began to count.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ThroughputRequest {
    caller: Caller,
    /// `None` asks for a single series, summed over all the topics that the caller may describe.
    topics: Option<Vec<TopicId>>,
    /// The slot after the last one that is wanted. The requester fixes it, so that the brokers' series line up.
    end_slot: u32,
}

impl InspectionRequest for ThroughputRequest {
    type Response = (Vec<Vec<TrafficRate>>, u32);

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Self::Response> {
        let Self { caller, topics, end_slot } = self;
        let sum = move |view: &AuthorizedView| match topics {
            Some(topics) => topics.into_iter().map(|topic| view.inspector.traffic.rates([topic], end_slot)).collect(),
            None => vec![view.inspector.traffic.rates(view.visible_topics().map(|topic| topic.id), end_slot)],
        };
        Some((inspector.authorized_view(caller).run_blocking(sum).await, inspector.traffic.first_slot))
    }
}

impl AuthorizedView {
    /// One series, summed over all the topics that the caller may describe.
    pub async fn total_throughput(&self) -> Throughput {
        self.sum_over_brokers(None).await
    }

    /// One series for each of `topics`.
    pub async fn throughput(&self, topics: &[TopicView]) -> Throughput {
        self.sum_over_brokers(Some(topics.iter().map(|topic_view| topic_view.topic.id).collect())).await
    }

    async fn sum_over_brokers(&self, topics: Option<Vec<TopicId>>) -> Throughput {
        let mut series = vec![vec![TrafficRate::default(); SLOT_COUNT as usize]; topics.as_ref().map_or(1, Vec::len)];
        let end_slot = self.inspector.traffic.current_slot();
        let request = ThroughputRequest { caller: self.caller.clone(), topics, end_slot };
        let mut responses = BTreeMap::from_iter(self.inspector.request_from_all(request).await);
        let mut gaps = Vec::new();
        for broker in self.image.registered_brokers() {
            let Some((rates, first_slot)) = responses.remove(&broker.id).flatten() else {
                gaps.push(ThroughputGap::NoAnswer(broker.id));
                continue;
            };
            let counted_slots = end_slot.saturating_sub(first_slot);
            if counted_slots < SLOT_COUNT {
                gaps.push(ThroughputGap::StartedLately(broker.id, counted_slots * SLOT_SECONDS));
            }
            for (sum, rate) in series.iter_mut().flatten().zip(rates.into_iter().flatten()) {
                sum.add(rate);
            }
        }
        Throughput { series, gaps }
    }
}
