//! A set of changed partitions, which lets a task skip the idle ones.

use std::collections::BTreeSet;

use floodmark_wire::PartitionId;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// The partitions that a task has yet to process. Whoever changes a partition marks it here, and one task waits for
/// marks and takes them.
#[derive(Default)]
pub struct ChangeSet {
    marked: Mutex<BTreeSet<PartitionId>>,
    first_marked: Notify,
}

impl ChangeSet {
    pub fn mark(&self, partition: PartitionId) {
        let mut marked = self.marked.lock();
        let was_empty = marked.is_empty();
        marked.insert(partition);
        drop(marked);
        if was_empty {
            self.first_marked.notify_one();
        }
    }

    /// Waits until at least one partition is marked. Only one task may wait on a set, since a mark wakes one waiter.
    pub async fn wait(&self) {
        while self.marked.lock().is_empty() {
            self.first_marked.notified().await;
        }
    }

    /// Returns the marked partitions, and clears the marks.
    pub fn take(&self) -> BTreeSet<PartitionId> {
        std::mem::take(&mut self.marked.lock())
    }
}
