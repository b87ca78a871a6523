//! The high watermarks of whole topics, gathered from their leaders. They are kept by topic and then by index, since
//! sorting and searching 100,000 partition ids would be a third of a scrape.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use floodmark_wire::{NodeId, Offset, PartitionId, TopicId};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use crate::questions::Question;
use crate::{Inspector, Sight};

#[derive(Default)]
pub(crate) struct Watermarks(BTreeMap<TopicId, Vec<Option<Offset>>>);

/// The indexes that are wanted of each topic. The answer is in the same order.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct HighWatermarks(BTreeMap<TopicId, Vec<i32>>);

impl Watermarks {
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

impl HighWatermarks {
    fn ids(&self) -> impl Iterator<Item = PartitionId> {
        self.0.iter().flat_map(|(&topic, indexes)| indexes.iter().map(move |&index| PartitionId::new(topic, index)))
    }
}

impl Question for HighWatermarks {
    type Answer = Vec<Option<Offset>>;

    async fn answer(self, inspector: &Arc<Inspector>) -> Option<Self::Answer> {
        let replicas = inspector.broker.get()?.replicas.clone();
        let look_up = move || self.ids().map(|id| Some(replicas.get(id)?.high_watermark())).collect();
        Some(inspector.offload(look_up).await)
    }
}

impl Sight {
    pub(crate) async fn watermarks(&self, topics: BTreeSet<TopicId>) -> Watermarks {
        let questions = self.walk(move |sight| sight.questions_by_leader(topics)).await;
        let ask = async |(leader, question): (NodeId, HighWatermarks)| {
            (self.inspector.ask(leader, question.clone()).await.unwrap_or_default(), question)
        };
        let answers = join_all(questions.into_iter().map(ask)).await;
        self.walk(move |_| {
            let mut watermarks = Watermarks::default();
            for (offsets, question) in answers {
                question.ids().zip(offsets).for_each(|(id, offset)| watermarks.set(id, offset));
            }
            watermarks
        })
        .await
    }

    fn questions_by_leader(&self, topics: BTreeSet<TopicId>) -> BTreeMap<NodeId, HighWatermarks> {
        let mut questions = BTreeMap::<_, HighWatermarks>::new();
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
    fn leaders_may_answer_in_any_order_and_a_silent_one_leaves_a_gap() {
        let (mut watermarks, id) = (Watermarks::default(), |topic, index| PartitionId::new(TopicId(topic), index));
        watermarks.set(id(1, 2), Some(Offset(20)));
        watermarks.set(id(1, 0), Some(Offset(5)));
        let found = [id(1, -1), id(1, 0), id(1, 1), id(1, 2), id(1, 3), id(2, 0)].map(|id| watermarks.get(id));
        assert_eq!(found, [None, Some(Offset(5)), None, Some(Offset(20)), None, None]);
    }
}
