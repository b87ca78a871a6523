//! Gathers the high watermarks of whole topics from their leaders, for computing the lag of groups.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use floodmark_wire::{NodeId, Offset, PartitionId, TopicId};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use crate::peer_requests::InspectionRequest;
use crate::{AuthorizedView, Inspector};

/// High watermarks by topic and then by partition index. This is not a map by partition id, because sorting and
/// searching 100,000 ids would take a third of the time of a scrape.
#[derive(Default)]
pub(crate) struct WatermarkTable(BTreeMap<TopicId, Vec<Option<Offset>>>);

/// Asks a leader for the high watermarks of these partition indexes of each topic. The response is in the same order.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct HighWatermarksRequest(BTreeMap<TopicId, Vec<i32>>);

impl WatermarkTable {
    /// Returns `None` if the partition's leader has not reported it.
    pub fn get(&self, id: PartitionId) -> Option<Offset> {
        *self.0.get(&id.topic)?.get(id.index as usize)?
    }

    fn set(&mut self, id: PartitionId, offset: Option<Offset>) {
        let topic_watermarks = self.0.entry(id.topic).or_default();
        let index = id.index as usize;
        topic_watermarks.resize(topic_watermarks.len().max(index + 1), None);
        topic_watermarks[index] = offset;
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
        let look_up =
            move || self.partition_ids().map(|id| Some(replicas.get(id)?.reader().high_watermark())).collect();
        Some(inspector.run_blocking(look_up).await)
    }
}

impl AuthorizedView {
    /// Requests the high watermarks of all partitions of `topics`, with one request to each leader.
    pub(crate) async fn fetch_high_watermarks(&self, topics: BTreeSet<TopicId>) -> WatermarkTable {
        let requests = self.run_blocking(move |view| view.requests_by_leader(topics)).await;
        let send = async |(leader, request): (NodeId, HighWatermarksRequest)| {
            let offsets = self.inspector.request_from(leader, request.clone()).await.unwrap_or_default();
            (offsets, request)
        };
        let responses = join_all(requests.into_iter().map(send)).await;
        self.run_blocking(move |_| {
            let mut watermarks = WatermarkTable::default();
            for (offsets, request) in responses {
                for (id, offset) in request.partition_ids().zip(offsets) {
                    watermarks.set(id, offset);
                }
            }
            watermarks
        })
        .await
    }

    fn requests_by_leader(&self, topics: BTreeSet<TopicId>) -> BTreeMap<NodeId, HighWatermarksRequest> {
        let mut requests = BTreeMap::<_, HighWatermarksRequest>::new();
        for topic in topics {
            for (index, partition) in self.image.partitions_of(topic, 0) {
                let Some(leader) = partition.leader else { continue };
                requests.entry(leader).or_default().0.entry(topic).or_default().push(index);
            }
        }
        requests
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leaders_may_respond_in_any_order_and_a_silent_one_leaves_a_gap() {
        let mut watermarks = WatermarkTable::default();
        let id = |topic, index| PartitionId::new(TopicId(topic), index);
        watermarks.set(id(1, 2), Some(Offset(20)));
        watermarks.set(id(1, 0), Some(Offset(5)));
        let found = [id(1, -1), id(1, 0), id(1, 1), id(1, 2), id(1, 3), id(2, 0)].map(|id| watermarks.get(id));
        assert_eq!(found, [None, Some(Offset(5)), None, Some(Offset(20)), None, None]);
    }
}
