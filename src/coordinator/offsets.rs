//! A group's committed offsets, and the pending offsets that open transactions would commit.

use std::collections::{BTreeMap, BTreeSet};

use bytes::BufMut;
use floodmark_metadata::MetadataImage;
use floodmark_metadata::decide::MAX_TOPIC_NAME_LENGTH;
use floodmark_wire::records::{TransactionMarker, TransactionResult};
use floodmark_wire::{Cursor, ErrorCode, Malformed, ProducerId, PutExt, TopicId};
use serde::{Deserialize, Serialize};

use crate::records::{GroupRecordKind, new_value, read_value};
use crate::runtime::{StepContext, TransactionContext};

const VALUE_VERSION: i16 = 4;
const TOPIC_ID_TAG: u32 = 0;
/// Floodmark's own tagged field. Kafka stores an expiry time only in a record version that lacks the topic id.
const EXPIRY_TAG: u32 = 100;
/// Roughly the largest batch of tombstones that is written at once.
const REMOVAL_BATCH_BYTES: usize = 256 << 10;

/// A partition, identified by its topic's name instead of its id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TopicPartition {
    pub topic: String,
    pub index: i32,
}

/// What a group has committed for one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CommittedOffset {
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: String,
    pub topic_id: TopicId,
    pub committed_ms: i64,
    /// When the offset expires, if an old client gave a retention time of its own.
    pub expires_ms: Option<i64>,
}

/// One group's offsets. Every change is written to the journal before it is made here.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GroupOffsetStore {
    committed: BTreeMap<TopicPartition, CommittedOffset>,
    /// The offsets of open transactions, in log order. If two transactions commit, the offset that was written later
    /// wins, as it does in compaction.
    pending: BTreeMap<TopicPartition, Vec<(ProducerId, CommittedOffset)>>,
}

/// A committed offset before and after a change. `None` means that there is none.
#[derive(Clone, Debug)]
pub struct OffsetChange {
    pub partition: TopicPartition,
    pub old: Option<i64>,
    pub new: Option<i64>,
}

impl TopicPartition {
    /// Groups `partitions`, which must be sorted, into each topic's name with its partition indexes.
    pub fn by_topic<'a>(partitions: impl IntoIterator<Item = &'a Self>) -> Vec<(&'a str, Vec<i32>)> {
        let partitions = Vec::from_iter(partitions);
        let topics = partitions.chunk_by(|one, next| one.topic == next.topic);
        topics
            .map(|partitions| {
                (partitions[0].topic.as_str(), partitions.iter().map(|partition| partition.index).collect())
            })
            .collect()
    }
}

impl CommittedOffset {
    /// Whether the offset's topic still exists. A topic that is created later under the same name starts with no
    /// offsets.
    pub fn is_current(&self, image: &MetadataImage) -> bool {
        image.topic(self.topic_id).is_some()
    }

    fn encode(&self) -> Vec<u8> {
        let mut value = new_value(VALUE_VERSION);
        value.put_i64(self.offset);
        value.put_i32(self.leader_epoch);
        value.put_compact_string(&self.metadata);
        value.put_i64(self.committed_ms);
        let topic_id = self.topic_id.0.to_be_bytes();
        let expiry = self.expires_ms.map(i64::to_be_bytes);
        let expiry_field = expiry.iter().map(|bytes| (EXPIRY_TAG, &bytes[..]));
        let fields = [(TOPIC_ID_TAG, &topic_id[..])].into_iter().chain(expiry_field);
        value.put_tagged_fields(&Vec::from_iter(fields));
        value
    }

    fn decode(value: &[u8]) -> Result<Self, Malformed> {
        let mut value = read_value(value, VALUE_VERSION)?;
        let offset = value.i64()?;
        let leader_epoch = value.i32()?;
        let metadata = value.compact_string()?.to_owned();
        let committed_ms = value.i64()?;
        let mut fields = value.tagged_fields()?;
        let topic_id = fields.get_mut(&TOPIC_ID_TAG).map(Cursor::array).transpose()?.map_or(0, u128::from_be_bytes);
        let expires_ms = fields.get_mut(&EXPIRY_TAG).map(Cursor::i64).transpose()?;
        Ok(Self { offset, leader_epoch, metadata, topic_id: TopicId(topic_id), committed_ms, expires_ms })
    }
}

impl GroupOffsetStore {
    pub fn committed(&self) -> &BTreeMap<TopicPartition, CommittedOffset> {
        &self.committed
    }

    pub(crate) fn offset_of(&self, partition: &TopicPartition) -> Option<i64> {
        self.committed.get(partition).map(|committed| committed.offset)
    }

    /// Whether an open transaction may yet change this offset.
    pub fn is_pending(&self, partition: &TopicPartition) -> bool {
        self.pending.contains_key(partition)
    }

    pub(crate) fn pending_partitions(&self) -> BTreeSet<TopicPartition> {
        self.pending.keys().cloned().collect()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.committed.is_empty() && self.pending.is_empty()
    }

    /// Writes `offsets` as one batch, then stores them: as pending if there is a `transaction`, and otherwise as
    /// committed.
    pub(crate) fn commit(
        &mut self,
        group: &str,
        transaction: Option<TransactionContext>,
        offsets: Vec<(TopicPartition, CommittedOffset)>,
        step: &mut StepContext<'_>,
    ) -> Result<(), ErrorCode> {
        let mut records =
            offsets.iter().map(|(partition, offset)| (offset_key(group, partition), Some(offset.encode())));
        step.journal.append_in_transaction(transaction, &mut records).map_err(|error| match error {
            ErrorCode::MessageTooLarge => ErrorCode::InvalidCommitOffsetSize,
            other => other,
        })?;
        let producer = transaction.map(|transaction| transaction.producer.id);
        for (partition, offset) in offsets {
            self.put(partition, offset, producer);
        }
        Ok(())
    }

    fn put(&mut self, partition: TopicPartition, offset: CommittedOffset, transaction: Option<ProducerId>) {
        if let Some(producer) = transaction {
            let pending = self.pending.entry(partition).or_default();
            pending.retain(|&(other, _)| other != producer);
            pending.push((producer, offset));
        } else {
            // This offset is later in the log than any pending one, so it wins even if their transactions commit.
            self.pending.remove(&partition);
            self.committed.insert(partition, offset);
        }
    }

    /// Commits or discards the pending offsets of the marker's producer.
    pub(crate) fn end_transaction(&mut self, marker: TransactionMarker) {
        self.pending.retain(|partition, pending| {
            let Some(position) = pending.iter().position(|&(producer, _)| producer == marker.producer.id) else {
                return true;
            };
            let (_, offset) = pending.remove(position);
            if marker.result == TransactionResult::Commit {
                // Offsets earlier in the log can no longer win.
                pending.drain(..position);
                self.committed.insert(partition.clone(), offset);
            }
            !pending.is_empty()
        });
    }

    /// Deletes every offset, committed or pending, of the partitions for which `should_remove` is true. The tombstones
    /// may take several batches, so after an error some offsets may already be gone.
    pub(crate) fn remove_where(
        &mut self,
        group: &str,
        should_remove: impl Fn(&TopicPartition, &CommittedOffset) -> bool,
        step: &mut StepContext<'_>,
    ) -> Result<(), ErrorCode> {
        let pending = self.pending.iter().filter_map(|(partition, pending)| Some((partition, &pending.last()?.1)));
        let to_remove =
            self.committed.iter().chain(pending).filter(|(partition, offset)| should_remove(partition, offset));
        let to_remove = Vec::from_iter(BTreeSet::from_iter(to_remove.map(|(partition, _)| partition.clone())));
        for chunk in to_remove.chunks(REMOVAL_BATCH_BYTES / (group.len() + MAX_TOPIC_NAME_LENGTH)) {
            step.journal.append(&mut chunk.iter().map(|partition| (offset_key(group, partition), None)))?;
            for partition in chunk {
                self.remove(partition);
            }
        }
        Ok(())
    }

    fn remove(&mut self, partition: &TopicPartition) {
        self.committed.remove(partition);
        self.pending.remove(partition);
    }

    /// Applies one offset record. `key` is the rest of the record's key, after the group id.
    pub(crate) fn replay(
        &mut self,
        mut key: Cursor<'_>,
        value: Option<&[u8]>,
        transaction: Option<ProducerId>,
    ) -> Result<(), Malformed> {
        let partition = TopicPartition { topic: key.string()?.to_owned(), index: key.i32()? };
        match value {
            Some(value) => self.put(partition, CommittedOffset::decode(value)?, transaction),
            None => self.remove(&partition),
        }
        Ok(())
    }
}

fn offset_key(group: &str, partition: &TopicPartition) -> Vec<u8> {
    let mut key = GroupRecordKind::OffsetCommit.key(&[group, &partition.topic]);
    key.put_i32(partition.index);
    key
}
