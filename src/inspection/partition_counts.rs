//! Counts the partitions that are offline, under-replicated and so on.

use floodmark_metadata::{Partition, Topic};

use crate::AuthorizedView;

/// How many partitions are in each state. A partition without a leader counts as offline, and not also as
/// under-replicated or under its minimum ISR.
#[derive(Clone, Copy, Debug, Default)]
pub struct PartitionCounts {
    pub topics: usize,
    pub partitions: usize,
    pub offline: usize,
    pub under_min_isr: usize,
    pub under_replicated: usize,
    pub reassigning: usize,
}

impl PartitionCounts {
    pub fn is_healthy(&self) -> bool {
        self.offline + self.under_min_isr + self.under_replicated == 0
    }

    pub(crate) fn of_partition(partition: &Partition) -> Self {
        let mut counts = Self::default();
        counts.add_partition(partition);
        counts
    }

    pub(crate) fn add_partition(&mut self, partition: &Partition) {
        let has_leader = partition.leader.is_some();
        self.partitions += 1;
        self.offline += usize::from(!has_leader);
        self.under_min_isr += usize::from(has_leader && partition.is_under_min_isr());
        self.under_replicated += usize::from(has_leader && partition.is_under_replicated());
        self.reassigning += usize::from(partition.reassignment.is_some());
    }
}

impl AuthorizedView {
    /// Counts the partitions of all the topics that the caller may describe.
    pub async fn partition_counts(&self) -> PartitionCounts {
        self.run_blocking(|view| view.count_partitions(view.visible_topics().map(|topic| &**topic))).await
    }

    pub(crate) fn count_partitions<'a>(&self, topics: impl IntoIterator<Item = &'a Topic>) -> PartitionCounts {
        let mut counts = PartitionCounts::default();
        for topic in topics {
            counts.topics += 1;
            for (_, partition) in self.image.partitions_of(topic.id, 0) {
                counts.add_partition(partition);
            }
        }
        counts
    }
}
