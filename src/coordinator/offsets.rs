//! A group's committed offsets, and those that open transactions would commit.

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
/// Ours. Kafka has this field only in a version that lacks the topic's id.
const EXPIRY_TAG: u32 = 100;
const REMOVAL_BATCH_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TopicPartition {
    pub topic: String,
    pub index: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CommittedOffset {
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: String,
    pub topic_id: TopicId,
    pub committed_ms: i64,
    /// Old clients can say when.
    pub expires_ms: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GroupOffsetStore {
    committed: BTreeMap<TopicPartition, CommittedOffset>,
    /// In the order of the log. Of two that commit, the one that was written later counts, as it does for compaction.
    pending: BTreeMap<TopicPartition, Vec<(ProducerId, CommittedOffset)>>,
}

impl TopicPartition {
    /// Each topic with its indexes, of partitions that are in order.
    pub fn by_topic<'a>(partitions: impl IntoIterator<Item = &'a Self>) -> Vec<(&'a str, Vec<i32>)> {
        let partitions = Vec::from_iter(partitions);
        let topics = partitions.chunk_by(|one, next| one.topic == next.topic);
        topics.map(|same| (same[0].topic.as_str(), same.iter().map(|partition| partition.index).collect())).collect()
    }
}

impl CommittedOffset {
    /// Offsets go with their topic: one of the same name that is created later starts with none.
    pub fn is_current(&self, image: &MetadataImage) -> bool {
        image.topic(self.topic_id).is_some()
    }

    fn encode(&self) -> Vec<u8> {
        let mut value = new_value(VALUE_VERSION);
        value.put_i64(self.offset);
        value.put_i32(self.leader_epoch);
        value.put_compact_string(&self.metadata);
        value.put_i64(self.committed_ms);
        let (topic_id, expiry) = (self.topic_id.0.to_be_bytes(), self.expires_ms.map(i64::to_be_bytes));
        let fields = [(TOPIC_ID_TAG, &topic_id[..])].into_iter().chain(expiry.iter().map(|at| (EXPIRY_TAG, &at[..])));
        value.put_tagged_fields(&Vec::from_iter(fields));
        value
    }

    fn decode(value: &[u8]) -> Result<Self, Malformed> {
        let mut value = read_value(value, VALUE_VERSION)?;
        let (offset, leader_epoch, metadata) = (value.i64()?, value.i32()?, value.compact_string()?.to_owned());
        let (committed_ms, mut fields) = (value.i64()?, value.tagged_fields()?);
        let topic_id = fields.get_mut(&TOPIC_ID_TAG).map(Cursor::array).transpose()?.map_or(0, u128::from_be_bytes);
        let expires_ms = fields.get_mut(&EXPIRY_TAG).map(Cursor::i64).transpose()?;
        Ok(Self { offset, leader_epoch, metadata, topic_id: TopicId(topic_id), committed_ms, expires_ms })
    }
}

impl GroupOffsetStore {
    pub fn committed(&self) -> &BTreeMap<TopicPartition, CommittedOffset> {
        &self.committed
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

    pub(crate) fn commit(
        &mut self,
        group: &str,
        within: Option<TransactionContext>,
        offsets: Vec<(TopicPartition, CommittedOffset)>,
        step: &mut StepContext<'_>,
    ) -> Result<(), ErrorCode> {
        let mut records =
            offsets.iter().map(|(partition, offset)| (offset_key(group, partition), Some(offset.encode())));
        step.journal.append_in_transaction(within, &mut records).map_err(|error| match error {
            ErrorCode::MessageTooLarge => ErrorCode::InvalidCommitOffsetSize,
            other => other,
        })?;
        let transaction = within.map(|within| within.producer.id);
        offsets.into_iter().for_each(|(partition, offset)| self.put(partition, offset, transaction));
        Ok(())
    }

    fn put(&mut self, partition: TopicPartition, offset: CommittedOffset, transaction: Option<ProducerId>) {
        if let Some(producer) = transaction {
            let pending = self.pending.entry(partition).or_default();
            pending.retain(|&(other, _)| other != producer);
            pending.push((producer, offset));
        } else {
            self.pending.remove(&partition);
            self.committed.insert(partition, offset);
        }
    }

    pub(crate) fn end_transaction(&mut self, marker: TransactionMarker) {
        self.pending.retain(|partition, pending| {
            let Some(at) = pending.iter().position(|&(producer, _)| producer == marker.producer.id) else {
                return true;
            };
            let (_, offset) = pending.remove(at);
            if marker.result == TransactionResult::Commit {
                pending.drain(..at);
                self.committed.insert(partition.clone(), offset);
            }
            !pending.is_empty()
        });
    }

    /// Pending ones too. After an error some may be gone.
    pub(crate) fn remove_where(
        &mut self,
        group: &str,
        test: impl Fn(&TopicPartition, &CommittedOffset) -> bool,
        step: &mut StepContext<'_>,
    ) -> Result<(), ErrorCode> {
        let pending = self.pending.iter().filter_map(|(partition, pending)| Some((partition, &pending.last()?.1)));
        let doomed = self.committed.iter().chain(pending).filter(|(partition, offset)| test(partition, offset));
        let doomed = Vec::from_iter(BTreeSet::from_iter(doomed.map(|(partition, _)| partition.clone())));
        for some in doomed.chunks(REMOVAL_BATCH_BYTES / (group.len() + MAX_TOPIC_NAME_LENGTH)) {
            step.journal.append(&mut some.iter().map(|partition| (offset_key(group, partition), None)))?;
            some.iter().for_each(|partition| self.remove(partition));
        }
        Ok(())
    }

    fn remove(&mut self, partition: &TopicPartition) {
        self.committed.remove(partition);
        self.pending.remove(partition);
    }

    /// `key` is what follows the group's name.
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
