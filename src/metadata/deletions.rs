//! What the metadata can show to have been deleted. A broker removes a log on no other ground: that a topic is absent
//! may also mean that the metadata is not the one that the log was written under.

use floodmark_wire::{LeaderEpoch, NodeId, PartitionId, TopicId};
use rpds::{RedBlackTreeMapSync as Map, RedBlackTreeSetSync as Set};

use crate::{MetadataImage, MetadataRecord};

/// A broker that misses more deletions than this keeps the logs of the older ones aside, and reports them.
const REMEMBERED_DELETIONS: u64 = 20_000;

/// The topics that were deleted last, in a ring.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct DeletedTopics {
    by_slot: Map<u64, (u64, TopicId)>,
    ids: Set<TopicId>,
    next_serial: u64,
}

/// A deletion's record takes the place of the one this many deletions before it.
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

    pub fn record_for(&self, id: TopicId) -> MetadataRecord {
        MetadataRecord::DeletedTopic(self.next_serial, id)
    }

    pub fn records(&self) -> impl Iterator<Item = MetadataRecord> {
        self.by_slot.values().map(|&(serial, id)| MetadataRecord::DeletedTopic(serial, id))
    }
}

/// What a broker knows of one of its logs, for which it has no place in the metadata.
#[derive(Clone, Copy, Debug)]
pub struct UnassignedLog {
    pub id: PartitionId,
    pub broker: NodeId,
    /// The epoch of its last batch.
    pub last_epoch: Option<LeaderEpoch>,
    /// Whether the metadata may have been restored from a backup since it last put the log on this broker.
    pub predates_restore: bool,
}

impl MetadataImage {
    /// Whether a committed record has deleted the log's topic, or has moved the partition off its broker.
    pub fn has_deleted(&self, log: UnassignedLog) -> bool {
        let Some(partition) = self.partition(log.id) else { return self.deleted_topics.ids.contains(&log.id.topic) };
        // Dropping a replica raises the leader epoch. A restore raises it too, and may have forgotten a move here.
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
