//! How work follows change: whoever changes a partition marks it, and one task deals with what is marked.

use std::collections::BTreeSet;

use floodmark_wire::PartitionId;
use parking_lot::Mutex;
use tokio::sync::Notify;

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

    /// Waits until something is marked. It is for one task only.
    pub async fn wait(&self) {
        while self.marked.lock().is_empty() {
            self.first_marked.notified().await;
        }
    }

    pub fn take(&self) -> BTreeSet<PartitionId> {
        std::mem::take(&mut self.marked.lock())
    }
}
