//! Stores a share group's delivery states for the partitions' leaders.
//!
//! A leader first loads a partition's state, under a fencing token that is higher than any before. Only writes with
//! that token succeed. So once a leader has loaded a state, no earlier leader can change it, and nor can an earlier
//! request of the same leader that is still on its way.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::BufMut;
use floodmark_metadata::Topic;
use floodmark_wire::{ApiError, Cursor, ErrorCode, LeaderEpoch, Malformed, Offset, PartitionId, TopicId, native};
use serde::{Deserialize, Serialize};

use super::DeliveryState;
use crate::records::{GroupRecordKind, new_value, read_value};
use crate::runtime::{CoordinatorJournal, CoordinatorRecord};

const VALUE_VERSION: i16 = 0;
/// The most bytes that a change to many partitions or topics writes in one batch.
const MAX_BATCH_BYTES: usize = 256 << 10;
/// More than a record without runs takes, apart from the group id.
const RECORD_OVERHEAD_BYTES: usize = 100;

/// Identifies one load of a delivery state. A later load has a greater token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FencingToken {
    pub leader_epoch: LeaderEpoch,
    /// Rises with each load that the leader attempts.
    pub load_number: u64,
}

/// A leader's write of a partition's whole state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StateWrite {
    pub token: FencingToken,
    /// Rises with each change of the state under one token, so that a delayed write cannot undo a later one.
    pub revision: u64,
    pub state: DeliveryState,
}

/// The value of a partition's record. It is stored in Floodmark's positional encoding, so it must never change.
#[derive(Clone, Serialize, Deserialize)]
struct PartitionEntry {
    newest_token: Option<FencingToken>,
    /// The revision of `state` under that token. `None` after a reset, when the token no longer allows writes.
    revision: Option<u64>,
    state: Option<DeliveryState>,
}

/// The delivery states of one group. Each method writes its records before it changes anything in memory.
pub struct StateStore {
    group_id: Arc<str>,
    /// The topics that the group has read or may read, each with its partition count when the group first had it.
    topics: BTreeMap<TopicId, i32>,
    partitions: BTreeMap<PartitionId, PartitionEntry>,
}

impl StateStore {
    pub fn new(group_id: Arc<str>) -> Self {
        Self { group_id, topics: BTreeMap::new(), partitions: BTreeMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.topics.is_empty() && self.partitions.is_empty()
    }

    pub fn topics(&self) -> impl Iterator<Item = TopicId> {
        self.topics.keys().copied()
    }

    /// A partition's state. `None` if its start offset is not chosen yet.
    ///
    /// A partition that was added after the group had its topic starts at the beginning. Its first records were written
    /// for this group like any others, and `latest` would skip them.
    pub fn state_of(&self, partition: PartitionId) -> Option<DeliveryState> {
        let was_added_later = partition.index >= *self.topics.get(&partition.topic)?;
        let stored = self.partitions.get(&partition).and_then(|entry| entry.state.clone());
        stored.or_else(|| was_added_later.then(|| DeliveryState::starting_at(Offset(0))))
    }

    pub fn partitions_with_dead_letters(&self) -> impl Iterator<Item = PartitionId> {
        let has_dead_letters = |entry: &PartitionEntry| entry.state.iter().any(|state| state.count_dead_letters() > 0);
        self.partitions.iter().filter(move |(_, entry)| has_dead_letters(entry)).map(|(&partition, _)| partition)
    }

    /// Lets the leaders of these topics' partitions load and write states.
    pub fn add_topics<'a>(
        &mut self,
        topics: impl Iterator<Item = &'a Arc<Topic>>,
        journal: &mut dyn CoordinatorJournal,
    ) -> Result<(), ErrorCode> {
        let new = topics.filter(|topic| !self.topics.contains_key(&topic.id));
        let new = Vec::from_iter(new.map(|topic| (topic.id, topic.partition_count)));
        for batch in new.chunks(self.records_per_batch()) {
            journal.append(&mut batch.iter().map(|&(id, count)| (self.topic_key(id), Some(encode_value(&count)))))?;
            self.topics.extend(batch.iter().copied());
        }
        Ok(())
    }

    /// Hands a partition's state to its leader. `None` means that the leader has to choose the start offset.
    pub fn load(
        &mut self,
        partition: PartitionId,
        token: FencingToken,
        journal: &mut dyn CoordinatorJournal,
    ) -> Result<Option<DeliveryState>, ApiError> {
        if !self.topics.contains_key(&partition.topic) {
            let problem = format!("No member of the group {:.300} has subscribed to this topic.", self.group_id);
            return Err(ApiError::new(ErrorCode::InvalidRequest, problem));
        }
        if self.partitions.get(&partition).is_some_and(|entry| entry.newest_token >= Some(token)) {
            return Err(ErrorCode::FencedLeaderEpoch.into());
        }
        let state = self.state_of(partition);
        let entry = PartitionEntry { newest_token: Some(token), revision: Some(0), state: state.clone() };
        self.put_entries(vec![(partition, entry)], journal)?;
        Ok(state)
    }

    /// Stores a leader's state. It appends a record even if nothing has changed, since only the commit of that record
    /// proves that no later coordinator has accepted a greater token.
    pub fn write(
        &mut self,
        partition: PartitionId,
        StateWrite { token, revision, state }: StateWrite,
        journal: &mut dyn CoordinatorJournal,
    ) -> Result<(), ErrorCode> {
        let is_loaded_by_writer =
            |entry: &&PartitionEntry| entry.newest_token == Some(token) && entry.revision.is_some();
        let old = self.partitions.get(&partition).filter(is_loaded_by_writer).ok_or(ErrorCode::FencedStateEpoch)?;
        let entry = if Some(revision) < old.revision {
            old.clone()
        } else {
            PartitionEntry { newest_token: Some(token), revision: Some(revision), state: Some(state) }
        };
        self.put_entries(vec![(partition, entry)], journal)
    }

    /// Replaces the states of partitions with bare start offsets, and fences their leaders. The topics must have been
    /// added.
    pub fn reset(
        &mut self,
        start_offsets: &[(PartitionId, Offset)],
        journal: &mut dyn CoordinatorJournal,
    ) -> Result<(), ErrorCode> {
        for batch in start_offsets.chunks(self.records_per_batch()) {
            let entries = batch.iter().map(|&(partition, offset)| {
                let newest_token = self.partitions.get(&partition).and_then(|entry| entry.newest_token);
                let state = (offset.0 >= 0).then(|| DeliveryState::starting_at(offset));
                (partition, PartitionEntry { newest_token, revision: None, state })
            });
            self.put_entries(entries.collect(), journal)?;
        }
        Ok(())
    }

    /// Deletes all that is stored for the topics that pass `is_removed`.
    pub fn remove_topics(
        &mut self,
        is_removed: impl Fn(TopicId) -> bool,
        journal: &mut dyn CoordinatorJournal,
    ) -> Result<(), ErrorCode> {
        let partitions = Vec::from_iter(self.partitions.keys().copied().filter(|id| is_removed(id.topic)));
        for batch in partitions.chunks(self.records_per_batch()) {
            journal.append(&mut batch.iter().map(|&partition| (self.partition_key(partition), None)))?;
            for partition in batch {
                self.partitions.remove(partition);
            }
        }
        let topics = Vec::from_iter(self.topics().filter(|&id| is_removed(id)));
        for batch in topics.chunks(self.records_per_batch()) {
            journal.append(&mut batch.iter().map(|&topic| (self.topic_key(topic), None)))?;
            for topic in batch {
                self.topics.remove(topic);
            }
        }
        Ok(())
    }

    /// Applies a record of a topic or of a partition. `key` is the rest of the record's key, after the group id.
    pub fn replay(
        &mut self,
        kind: GroupRecordKind,
        mut key: Cursor<'_>,
        value: Option<&[u8]>,
    ) -> Result<(), Malformed> {
        let topic = TopicId(u128::from_be_bytes(key.array()?));
        let value = value.map(|value| read_value(value, VALUE_VERSION)).transpose()?;
        if kind == GroupRecordKind::ShareTopic {
            match value {
                Some(value) => self.topics.insert(topic, native::decode(value.0)?),
                None => self.topics.remove(&topic),
            };
        } else {
            let partition = PartitionId::new(topic, key.i32()?);
            match value {
                Some(value) => {
                    let entry: PartitionEntry = native::decode(value.0)?;
                    entry.state.iter().try_for_each(DeliveryState::check)?;
                    self.partitions.insert(partition, entry)
                }
                None => self.partitions.remove(&partition),
            };
        }
        Ok(())
    }

    fn put_entries(
        &mut self,
        entries: Vec<(PartitionId, PartitionEntry)>,
        journal: &mut dyn CoordinatorJournal,
    ) -> Result<(), ErrorCode> {
        let record = |(partition, entry): &(PartitionId, PartitionEntry)| -> CoordinatorRecord {
            (self.partition_key(*partition), Some(encode_value(entry)))
        };
        journal.append(&mut entries.iter().map(record))?;
        self.partitions.extend(entries);
        Ok(())
    }

    fn records_per_batch(&self) -> usize {
        MAX_BATCH_BYTES / (self.group_id.len() + RECORD_OVERHEAD_BYTES)
    }

    fn topic_key(&self, topic: TopicId) -> Vec<u8> {
        let mut key = GroupRecordKind::ShareTopic.key(&[&self.group_id]);
        key.put_u128(topic.0);
        key
    }

    fn partition_key(&self, partition: PartitionId) -> Vec<u8> {
        let mut key = GroupRecordKind::ShareDeliveryState.key(&[&self.group_id]);
        key.put_u128(partition.topic.0);
        key.put_i32(partition.index);
        key
    }
}

fn encode_value(content: &impl Serialize) -> Vec<u8> {
    let mut value = new_value(VALUE_VERSION);
    value.extend(native::encode(content));
    value
}
