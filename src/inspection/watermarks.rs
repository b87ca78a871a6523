//! The high watermarks of whole topics, gathered from their leaders. They are kept by topic and then by index, since
//! sorting and searching 100,000 partition ids would be a third of a scrape.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use floodmark_wire::{NodeId, Offset, PartitionId, TopicId};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use crate::peer_requests::InspectionRequest;
use crate::{AuthorizedView, Inspector};

#[derive(Default)]
pub(crate) struct WatermarkTable(BTreeMap<TopicId, Vec<Option<Offset>>>);

/// The indexes that are wanted of each topic. The answer is in the same order.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct HighWatermarksRequest(BTreeMap<TopicId, Vec<i32>>);

impl WatermarkTable {
    /// `None` if no leader has said.
    pub fn get(&self, id: PartitionId) -> Option<Offset> {
        *self.0.get(&id.topic)?.get(id.index as usize)?
    }

    fn set(&mut self, id: PartitionId, offset: Option<Offset>) {
        let (of_topic, index) = (self.0.entry(id.topic).or_default(), id.index as usize);
        of_topic.resize(of_topic.len().max(index + 1), None);
        of_topic[index] = offset;
    }
}

impl HighWatermarksRequest {
    fn partition_ids(&self) -> impl Iterator<Item = PartitionId> {
        self.0.iter().flat_map(|(&topic, indexes)| indexes.iter().map(move |&index| PartitionId::new(topic, index)))
    }
}

impl InspectionRequest for HighWatermarksRequest {
    type Response = Vec<Option<Offset>>;

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Self::Response> {
        let replicas = inspector.broker.get()?.replicas.clone();
        let look_up = move || self.partition_ids().map(|id| Some(replicas.get(id)?.high_watermark())).collect();
        Some(inspector.run_blocking(look_up).await)
    }
}

impl AuthorizedView {
    pub(crate) async fn fetch_high_watermarks(&self, topics: BTreeSet<TopicId>) -> WatermarkTable {
        let questions = self.run_blocking(move |sight| sight.requests_by_leader(topics)).await;
        let ask = async |(leader, question): (NodeId, HighWatermarksRequest)| {
            (self.inspector.request_from(leader, question.clone()).await.unwrap_or_default(), question)
        };
        let answers = join_all(questions.into_iter().map(ask)).await;
        self.run_blocking(move |_| {
            let mut watermarks = WatermarkTable::default();
            for (offsets, question) in answers {
                question.partition_ids().zip(offsets).for_each(|(id, offset)| watermarks.set(id, offset));
            }
            watermarks
        })
        .await
    }

    fn requests_by_leader(&self, topics: BTreeSet<TopicId>) -> BTreeMap<NodeId, HighWatermarksRequest> {
        let mut questions = BTreeMap::<_, HighWatermarksRequest>::new();
        for topic in topics {
            for (index, partition) in self.image.partitions_of(topic, 0) {
                let Some(leader) = partition.leader else { continue };
                questions.entry(leader).or_default().0.entry(topic).or_default().push(index);
            }
        }
        questions
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leaders_may_respond_in_any_order_and_a_silent_one_leaves_a_gap() {
        let (mut watermarks, id) = (WatermarkTable::default(), |topic, index| PartitionId::new(TopicId(topic), index));
        watermarks.set(id(1, 2), Some(Offset(20)));
        watermarks.set(id(1, 0), Some(Offset(5)));
        let found = [id(1, -1), id(1, 0), id(1, 1), id(1, 2), id(1, 3), id(2, 0)].map(|id| watermarks.get(id));
        assert_eq!(found, [None, Some(Offset(5)), None, Some(Offset(20)), None, None]);
    }
}
