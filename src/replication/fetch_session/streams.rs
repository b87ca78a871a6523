//! A session's streams, and which of them are to be looked at next.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use floodmark_wire::PartitionId;
use tokio::time::Instant;

use super::FetchStream;

/// One stream for each partition that the follower fetches on this connection.
#[derive(Default)]
pub struct Streams {
    /// The streams are boxed, because about half of the map's slots are empty.
    by_partition: BTreeMap<PartitionId, Box<FetchStream>>,
    /// The partitions whose stream is to be looked at, oldest first so that none is starved.
    due: VecDeque<PartitionId>,
    /// The partitions that this broker does not lead in the follower's epoch.
    awaiting_metadata: BTreeSet<PartitionId>,
    /// The partitions whose log could not be read.
    failed: Vec<PartitionId>,
    /// The partitions that a throttle holds back, and until when.
    throttled: Option<(Vec<PartitionId>, Instant)>,
}

impl Streams {
    /// Replaces the partition's stream with one that is due.
    pub fn start(&mut self, partition: PartitionId, stream: FetchStream) {
        self.by_partition.insert(partition, Box::new(stream));
        self.make_due([partition]);
    }

    pub fn end(&mut self, partition: PartitionId) {
        self.by_partition.remove(&partition);
    }

    pub fn get_mut(&mut self, partition: PartitionId) -> Option<&mut FetchStream> {
        self.by_partition.get_mut(&partition).map(Box::as_mut)
    }

    /// Queues those of `partitions` that have a stream and are not queued yet.
    pub fn make_due(&mut self, partitions: impl IntoIterator<Item = PartitionId>) {
        for partition in partitions {
            if let Some(stream) = self.by_partition.get_mut(&partition)
                && !stream.is_due
            {
                stream.is_due = true;
                self.due.push_back(partition);
            }
        }
    }

    pub fn due_count(&self) -> usize {
        self.due.len()
    }

    /// Takes the first partition off the queue. Returns it unless its stream has ended since it was queued.
    pub fn pop_due(&mut self) -> Option<PartitionId> {
        let partition = self.due.pop_front()?;
        self.by_partition.get_mut(&partition)?.is_due = false;
        Some(partition)
    }

    pub fn await_metadata(&mut self, partition: PartitionId) {
        self.awaiting_metadata.insert(partition);
    }

    pub fn retry_those_awaiting_metadata(&mut self) {
        let partitions = std::mem::take(&mut self.awaiting_metadata);
        self.make_due(partitions);
    }

    pub fn mark_failed(&mut self, partition: PartitionId) {
        self.failed.push(partition);
    }

    pub fn retry_failed(&mut self) {
        let partitions = std::mem::take(&mut self.failed);
        self.make_due(partitions);
    }

    /// Holds a partition back. If others are held back already, it is retried with them instead of after `pause`.
    pub fn throttle(&mut self, partition: PartitionId, pause: Duration) {
        let (partitions, _) = self.throttled.get_or_insert_with(|| (Vec::new(), Instant::now() + pause));
        partitions.push(partition);
    }

    /// When to call [`Self::retry_throttled`], if any partition is held back.
    pub fn throttled_until(&self) -> Option<Instant> {
        self.throttled.as_ref().map(|&(_, until)| until)
    }

    pub fn retry_throttled(&mut self) {
        if let Some((partitions, _)) = self.throttled.take() {
            self.make_due(partitions);
        }
    }
}
