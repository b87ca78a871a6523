//! A group's committed offsets.

use std::collections::BTreeMap;

use bytes::BufMut;
use floodmark_metadata::Image;
use floodmark_metadata::decide::MAX_TOPIC_NAME_LENGTH;
use floodmark_wire::{Cursor, ErrorCode, Malformed, PutExt, TopicId};

use crate::runtime::Step;
use crate::stored::{Kind, new_value, read_value};

const VALUE_VERSION: i16 = 4;
const TOPIC_ID_TAG: u32 = 0;
/// Ours. Kafka has this field only in a version that lacks the topic's id.
const EXPIRY_TAG: u32 = 100;
const REMOVAL_BATCH_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
pub(crate) struct Offsets(BTreeMap<TopicPartition, CommittedOffset>);

impl CommittedOffset {
    /// Offsets go with their topic: one of the same name that is created later starts with none.
    pub fn is_current(&self, image: &Image) -> bool {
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

impl Offsets {
    pub fn all(&self) -> &BTreeMap<TopicPartition, CommittedOffset> {
        &self.0
    }

    pub fn commit(
        &mut self,
        group: &str,
        offsets: Vec<(TopicPartition, CommittedOffset)>,
        step: &mut Step<'_>,
    ) -> Result<(), ErrorCode> {
        let mut records = offsets.iter().map(|(partition, offset)| (key(group, partition), Some(offset.encode())));
        step.journal.append(&mut records).map_err(|error| match error {
            ErrorCode::MessageTooLarge => ErrorCode::InvalidCommitOffsetSize,
            other => other,
        })?;
        self.0.extend(offsets);
        Ok(())
    }

    /// After an error some may be gone.
    pub fn remove_where(
        &mut self,
        group: &str,
        test: impl Fn(&TopicPartition, &CommittedOffset) -> bool,
        step: &mut Step<'_>,
    ) -> Result<(), ErrorCode> {
        let doomed = Vec::from_iter(
            self.0.iter().filter(|(partition, offset)| test(partition, offset)).map(|(partition, _)| partition.clone()),
        );
        for some in doomed.chunks(REMOVAL_BATCH_BYTES / (group.len() + MAX_TOPIC_NAME_LENGTH)) {
            step.journal.append(&mut some.iter().map(|partition| (key(group, partition), None)))?;
            some.iter().for_each(|partition| drop(self.0.remove(partition)));
        }
        Ok(())
    }

    /// `key` is what follows the group's name.
    pub fn replay(&mut self, mut key: Cursor<'_>, value: Option<&[u8]>) -> Result<(), Malformed> {
        let partition = TopicPartition { topic: key.string()?.to_owned(), index: key.i32()? };
        match value {
            Some(value) => self.0.insert(partition, CommittedOffset::decode(value)?),
            None => self.0.remove(&partition),
        };
        Ok(())
    }
}

fn key(group: &str, partition: &TopicPartition) -> Vec<u8> {
    let mut key = Kind::Offset.key(&[group, &partition.topic]);
    key.put_i32(partition.index);
    key
}
