//! Translates tasks into the partitions that they read.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_metadata::{MetadataImage, Topic};
use floodmark_wire::PartitionId;

use super::tasks::{TaskCopy, TaskRole, TaskSet};
use super::topology::{Subtopology, Topology};
use crate::PartitionSet;

/// For each subtopology, the existing topics that it reads, with the largest first.
pub struct SourceTopics<'a>(BTreeMap<&'a str, Vec<&'a Arc<Topic>>>);

impl<'a> SourceTopics<'a> {
    pub fn new(topology: &'a Topology, image: &'a MetadataImage) -> Self {
        let sorted_topics = |subtopology: &Subtopology| {
            let mut topics = Vec::from_iter(subtopology.read_topics().filter_map(|name| image.topic_named(name)));
            topics.sort_by_key(|topic| (Reverse(topic.partition_count), topic.id));
            topics.dedup_by_key(|topic| topic.id);
            topics
        };
        Self(topology.subtopologies.iter().map(|(id, subtopology)| (&**id, sorted_topics(subtopology))).collect())
    }

    /// The partitions of the tasks that `tasks` has in `role`.
    pub fn partition_ids(&self, tasks: &TaskSet, role: TaskRole) -> PartitionSet {
        self.partitions(tasks, role).map(|(topic, index)| PartitionId::new(topic.id, index)).collect()
    }

    /// The indexes of the partitions of the tasks that `tasks` has in `role`, by topic name.
    pub fn partitions_by_name(&self, tasks: &TaskSet, role: TaskRole) -> BTreeMap<Arc<str>, Vec<i32>> {
        let mut topics = BTreeMap::<_, Vec<_>>::new();
        for (topic, index) in self.partitions(tasks, role) {
            topics.entry(topic.name.clone()).or_default().push(index);
        }
        topics
    }

    fn partitions(&self, tasks: &TaskSet, role: TaskRole) -> impl Iterator<Item = (&Topic, i32)> {
        tasks.iter().filter(move |copy| copy.role == role).flat_map(|TaskCopy { task, .. }| {
            let topics = self.0.get(&*task.subtopology).into_iter().flatten();
            topics.take_while(|topic| task.partition < topic.partition_count).map(|&topic| (&**topic, task.partition))
        })
    }
}
