//! Gathers where the logs of whole topics start and end, from their leaders.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use floodmark_wire::{NodeId, Offset, PartitionId, TopicId};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use crate::peer_requests::InspectionRequest;
use crate::{AuthorizedView, Inspector};

/// The offsets between which a consumer can read a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogBounds {
    pub start: Offset,
    pub high_watermark: Offset,
}

/// Log bounds by topic and then by partition index. This is not a map by partition id, because sorting and
/// searching 100,000 ids would take a third of the time of a scrape.
#[derive(Default)]
pub(crate) struct LogBoundsTable(BTreeMap<TopicId, Vec<Option<LogBounds>>>);

/// Asks a leader for the log bounds of these partition indexes of each topic. The response is in the same order.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct LogBoundsRequest(BTreeMap<TopicId, Vec<i32>>);

impl LogBoundsTable {
    /// Returns `None` if the partition's leader has not reported it.
    pub fn get(&self, id: PartitionId) -> Option<LogBounds> {
        *self.0.get(&id.topic)?.get(id.index as usize)?
    }

    fn set(&mut self, id: PartitionId, bounds: Option<LogBounds>) {
        let of_topic = self.0.entry(id.topic).or_default();
        let index = id.index as usize;
        of_topic.resize(of_topic.len().max(index + 1), None);
        of_topic[index] = bounds;
    }
}

impl LogBoundsRequest {
    fn partition_ids(&self) -> impl Iterator<Item = PartitionId> {
        self.0.iter().flat_map(|(&topic, indexes)| indexes.iter().map(move |&index| PartitionId::new(topic, index)))
    }
}

impl InspectionRequest for LogBoundsRequest {
    type Response = Vec<Option<LogBounds>>;

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Self::Response> {
        let replicas = inspector.broker.get()?.replicas.clone();
        let bounds_of = move |id| {
            let (start, high_watermark) = replicas.get(id)?.reader().readable_range();
            Some(LogBounds { start, high_watermark })
        };
        let look_up = move || self.partition_ids().map(bounds_of).collect();
        Some(inspector.run_blocking(look_up).await)
    }
}

impl AuthorizedView {
    /// Requests the log bounds of all partitions of `topics`, with one request to each leader.
    pub(crate) async fn fetch_log_bounds(&self, topics: BTreeSet<TopicId>) -> LogBoundsTable {
        let requests = self.run_blocking(move |view| view.requests_by_leader(topics)).await;
        let send = async |(leader, request): (NodeId, LogBoundsRequest)| {
            let found = self.inspector.request_from(leader, request.clone()).await.unwrap_or_default();
            (found, request)
        };
        let responses = join_all(requests.into_iter().map(send)).await;
        self.run_blocking(move |_| {
            let mut table = LogBoundsTable::default();
            for (found, request) in responses {
                for (id, bounds) in request.partition_ids().zip(found) {
                    table.set(id, bounds);
                }
            }
            table
        })
        .await
    }

    fn requests_by_leader(&self, topics: BTreeSet<TopicId>) -> BTreeMap<NodeId, LogBoundsRequest> {
        let mut requests = BTreeMap::<_, LogBoundsRequest>::new();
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
        let mut table = LogBoundsTable::default();
        let bounds = |end| Some(LogBounds { start: Offset(0), high_watermark: Offset(end) });
        let id = |topic, index| PartitionId::new(TopicId(topic), index);
        table.set(id(1, 2), bounds(20));
        table.set(id(1, 0), bounds(5));
        let found = [id(1, -1), id(1, 0), id(1, 1), id(1, 2), id(1, 3), id(2, 0)].map(|id| table.get(id));
        assert_eq!(found, [None, bounds(5), None, bounds(20), None, None]);
    }
}
