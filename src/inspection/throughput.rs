//! Recent traffic, summed over the brokers.

use std::sync::Arc;

use floodmark_security::Caller;
use floodmark_wire::TopicId;
use serde::{Deserialize, Serialize};

use crate::questions::Question;
use crate::traffic::SLOTS;
use crate::{Inspector, Rate, Sight, TopicView};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Throughput {
    caller: Caller,
    /// `None` asks for one sum of all that the caller may describe.
    topics: Option<Vec<TopicId>>,
    end: u32,
}

impl Question for Throughput {
    type Answer = Vec<Vec<Rate>>;

    async fn answer(self, inspector: &Arc<Inspector>) -> Option<Self::Answer> {
        let Self { caller, topics, end } = self;
        let sum = move |sight: &Sight| match topics {
            Some(topics) => topics.into_iter().map(|topic| sight.inspector.traffic.rates([topic], end)).collect(),
            None => vec![sight.inspector.traffic.rates(sight.topics_seen().map(|topic| topic.id), end)],
        };
        Some(inspector.sight(caller).walk(sum).await)
    }
}

impl Sight {
    /// Of all the topics that the caller may describe, oldest first. A broker that is down takes its share along.
    pub async fn total_throughput(&self) -> Vec<Rate> {
        self.sum_over_brokers(None).await.concat()
    }

    /// The same for each of `topics`.
    pub async fn throughput(&self, topics: &[TopicView]) -> Vec<Vec<Rate>> {
        self.sum_over_brokers(Some(topics.iter().map(|view| view.topic.id).collect())).await
    }

    async fn sum_over_brokers(&self, topics: Option<Vec<TopicId>>) -> Vec<Vec<Rate>> {
        let mut sums = vec![vec![Rate::default(); SLOTS as usize]; topics.as_ref().map_or(1, Vec::len)];
        let question = Throughput { caller: self.caller.clone(), topics, end: self.inspector.traffic.current_slot() };
        for answer in self.inspector.ask_all(question).await.into_iter().filter_map(|(_, answer)| answer) {
            sums.iter_mut().flatten().zip(answer.into_iter().flatten()).for_each(|(sum, rate)| sum.add(rate));
        }
        sums
    }
}
