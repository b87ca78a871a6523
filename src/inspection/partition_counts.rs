//! How many partitions are in which state.

use floodmark_metadata::{Partition, Topic};

use crate::AuthorizedView;

/// A partition without a leader counts as offline, and as nothing else.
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
        let mut census = Self::default();
        census.add_partition(partition);
        census
    }

    pub(crate) fn add_partition(&mut self, partition: &Partition) {
        let is_led = partition.leader.is_some();
        self.partitions += 1;
        self.offline += usize::from(!is_led);
        self.under_min_isr += usize::from(is_led && partition.is_under_min_isr());
        self.under_replicated += usize::from(is_led && partition.is_under_replicated());
        self.reassigning += usize::from(partition.reassignment.is_some());
    }
}

impl AuthorizedView {
    /// Of the topics that the caller may describe.
    pub async fn partition_counts(&self) -> PartitionCounts {
        self.run_blocking(|sight| sight.count_partitions(sight.visible_topics().map(|topic| &**topic))).await
    }

    pub(crate) fn count_partitions<'a>(&self, topics: impl IntoIterator<Item = &'a Topic>) -> PartitionCounts {
        let mut census = PartitionCounts::default();
        for topic in topics {
            census.topics += 1;
            self.image.partitions_of(topic.id, 0).for_each(|(_, partition)| census.add_partition(partition));
        }
        census
    }
}
