//! Proof in the metadata that a log has been deleted. A broker deletes a log only with such proof, because a topic may
//! also be absent when the metadata is not the one that the log was written under.

use floodmark_wire::{LeaderEpoch, NodeId, PartitionId, TopicId};
use rpds::{RedBlackTreeMapSync as Map, RedBlackTreeSetSync as Set};

use crate::{MetadataImage, MetadataRecord};

/// How many topic deletions the metadata keeps. A broker that misses more than this quarantines the logs of the older
/// ones, and reports them.
const REMEMBERED_DELETIONS: u64 = 20_000;

/// The most recently deleted topics, in a ring buffer.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct DeletedTopics {
    /// The serial number and topic id of the deletion in each slot.
    by_slot: Map<u64, (u64, TopicId)>,
    ids: Set<TopicId>,
    next_serial: u64,
}

/// The ring slot of the deletion with this serial number. Its record replaces the older one in that slot.
pub(crate) fn slot_of(serial: u64) -> u64 {
    serial % REMEMBERED_DELETIONS
}

impl DeletedTopics {
    pub fn insert(&mut self, serial: u64, id: TopicId) {
        if let Some(&(_, forgotten)) = self.by_slot.get(&slot_of(serial)) {
            self.ids.remove_mut(&forgotten);
        }
        self.by_slot.insert_mut(slot_of(serial), (serial, id));
        self.ids.insert_mut(id);
        self.next_serial = self.next_serial.max(serial.saturating_add(1));
    }

    /// The record that adds `id` as the next deletion.
    pub fn record_for(&self, id: TopicId) -> MetadataRecord {
        MetadataRecord::DeletedTopic(self.next_serial, id)
    }

    pub fn records(&self) -> impl Iterator<Item = MetadataRecord> {
        self.by_slot.values().map(|&(serial, id)| MetadataRecord::DeletedTopic(serial, id))
    }
}

/// What a broker knows about one of its logs that the metadata does not assign to it.
#[derive(Clone, Copy, Debug)]
pub struct UnassignedLog {
    pub id: PartitionId,
    pub broker: NodeId,
    /// The leader epoch of the log's last batch.
    pub last_epoch: Option<LeaderEpoch>,
    /// Whether the metadata may have been restored from a backup since it last assigned the log to this broker.
    pub predates_restore: bool,
}

impl MetadataImage {
    /// Whether a committed record has deleted the log's topic, or has moved the partition off its broker.
    pub fn has_deleted(&self, log: UnassignedLog) -> bool {
        let Some(partition) = self.partition(log.id) else { return self.deleted_topics.ids.contains(&log.id.topic) };
        // Removing a replica raises the leader epoch. A restore raises it too, and may have forgotten a reassignment to
        // this broker, so after a restore the epoch proves nothing.
        !partition.replicas.contains(&log.broker)
            && Some(partition.leader_epoch) > log.last_epoch
            && !log.predates_restore
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_newest_deletions_are_remembered() {
        let mut deleted = DeletedTopics::default();
        for serial in 0..=REMEMBERED_DELETIONS {
            deleted.insert(serial, TopicId(serial.into()));
        }
        assert_eq!([0, 1].map(|id| deleted.ids.contains(&TopicId(id))), [false, true]);
        assert_eq!(deleted.records().count() as u64, REMEMBERED_DELETIONS);
        assert_eq!(deleted.record_for(TopicId(7)), MetadataRecord::DeletedTopic(REMEMBERED_DELETIONS + 1, TopicId(7)));
    }
}
