//! A group's records in `__consumer_offsets`, in Kafka's formats so that its tools can print them.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use floodmark_wire::{Cursor, ErrorCode, Malformed, PutExt, TopicId};

use super::{CommittedOffset, Group, Member, Phase, Protocol, TopicPartition};
use crate::runtime::Step;

const OFFSET_KEY: i16 = 1;
const OFFSET_VALUE_VERSION: i16 = 4;
const TOPIC_ID_TAG: u8 = 0;
const GROUP_KEY: i16 = 2;
const GROUP_VALUE_VERSION: i16 = 3;

pub enum Stored {
    /// `None` deletes the offset.
    Offset(TopicPartition, Option<CommittedOffset>),
    Generation(Generation),
}

#[derive(Default)]
pub struct Generation {
    protocol_type: String,
    number: i32,
    protocol: Option<String>,
    leader: Option<String>,
    members: BTreeMap<String, Member>,
}

pub(super) fn offset_record(
    group: &str,
    partition: &TopicPartition,
    offset: &CommittedOffset,
    now_ms: i64,
) -> (Vec<u8>, Vec<u8>) {
    let (mut key, mut value) = (Vec::new(), Vec::new());
    key.put_i16(OFFSET_KEY);
    key.put_string(group);
    key.put_string(&partition.topic);
    key.put_i32(partition.index);
    value.put_i16(OFFSET_VALUE_VERSION);
    value.put_i64(offset.offset);
    value.put_i32(offset.leader_epoch);
    value.put_compact_string(&offset.metadata);
    value.put_i64(now_ms);
    // One tagged field, of 16 bytes.
    value.put_slice(&[1, TOPIC_ID_TAG, 16]);
    value.put_u128(offset.topic_id.0);
    (key, value)
}

impl Group {
    /// Writes the current generation to the journal.
    pub(super) fn record(&self, step: &mut Step<'_>) -> Result<(), ErrorCode> {
        let (mut key, mut value) = (Vec::new(), Vec::new());
        key.put_i16(GROUP_KEY);
        key.put_string(&self.id);
        value.put_i16(GROUP_VALUE_VERSION);
        value.put_string(&self.protocol_type);
        value.put_i32(self.generation);
        value.put_nullable_string(self.protocol.as_deref());
        value.put_nullable_string(self.leader.as_deref());
        value.put_i64(step.wall_clock_ms);
        value.put_i32(self.members.len() as i32);
        for (id, member) in &self.members {
            value.put_string(id);
            value.put_nullable_string(member.instance_id.as_deref());
            value.put_string(&member.client_id);
            value.put_string(&member.client_host);
            value.put_i32(member.rebalance_timeout.as_millis() as i32);
            value.put_i32(member.session_timeout.as_millis() as i32);
            value.put_sized_bytes(
                self.protocol.as_ref().and_then(|name| member.metadata(name)).map_or(&[], |bytes| bytes),
            );
            value.put_sized_bytes(&member.assignment);
        }
        step.journal.append(&mut std::iter::once((key, value))).map_err(|error| match error {
            ErrorCode::MessageTooLarge => ErrorCode::UnknownServerError,
            other => other,
        })
    }

    pub fn restore(&mut self, stored: Stored) {
        match stored {
            Stored::Offset(partition, Some(offset)) => drop(self.offsets.insert(partition, offset)),
            Stored::Offset(partition, None) => drop(self.offsets.remove(&partition)),
            Stored::Generation(Generation { protocol_type, number, protocol, leader, members }) => {
                self.phase = if members.is_empty() { Phase::Empty } else { Phase::Stable };
                (self.protocol_type, self.generation, self.protocol) = (protocol_type, number, protocol);
                (self.leader, self.members) = (leader, members);
            }
        }
    }
}

/// The group that a record is for and what it says, or `None` for a kind of record that a later version added.
pub fn decode<'a>(key: &'a [u8], value: Option<&[u8]>) -> Result<Option<(&'a str, Stored)>, Malformed> {
    let mut key = Cursor(key);
    Ok(match key.i16()? {
        OFFSET_KEY => {
            let (group, partition) =
                (key.string()?, TopicPartition { topic: key.string()?.to_owned(), index: key.i32()? });
            Some((group, Stored::Offset(partition, value.map(decode_offset).transpose()?)))
        }
        GROUP_KEY => {
            Some((key.string()?, Stored::Generation(value.map(decode_generation).transpose()?.unwrap_or_default())))
        }
        _ => None,
    })
}

fn versioned(value: &[u8], known: i16) -> Result<Cursor<'_>, Malformed> {
    let mut cursor = Cursor(value);
    match cursor.i16()? {
        version if version == known => Ok(cursor),
        version => Err(Malformed::new(format!("a record has the version {version}, and only {known} is known"))),
    }
}

fn decode_offset(value: &[u8]) -> Result<CommittedOffset, Malformed> {
    let mut value = versioned(value, OFFSET_VALUE_VERSION)?;
    let (offset, leader_epoch, metadata) = (value.i64()?, value.i32()?, value.compact_string()?.to_owned());
    let (_committed_at, mut topic_id) = (value.i64()?, TopicId::default());
    for _ in 0..value.unsigned_varint()? {
        let (tag, len) = (value.unsigned_varint()?, value.unsigned_varint()?);
        let mut content = Cursor(value.take(len as usize)?);
        if tag == u32::from(TOPIC_ID_TAG) {
            topic_id = TopicId(u128::from_be_bytes(content.array()?));
        }
    }
    Ok(CommittedOffset { offset, leader_epoch, metadata, topic_id })
}

fn decode_generation(value: &[u8]) -> Result<Generation, Malformed> {
    let mut value = versioned(value, GROUP_VALUE_VERSION)?;
    let (protocol_type, number) = (value.string()?.to_owned(), value.i32()?);
    let (protocol, leader) = (value.nullable_string()?.map(str::to_owned), value.nullable_string()?.map(str::to_owned));
    let (_recorded_at, mut members) = (value.i64()?, BTreeMap::new());
    let millis = |ms: i32| Duration::from_millis(ms.max(0) as u64);
    for _ in 0..value.i32()? {
        let id = value.string()?.to_owned();
        let member = Member {
            instance_id: value.nullable_string()?.map(str::to_owned),
            client_id: value.string()?.to_owned(),
            client_host: value.string()?.to_owned(),
            rebalance_timeout: millis(value.i32()?),
            session_timeout: millis(value.i32()?),
            protocols: vec![Protocol {
                name: protocol.clone().unwrap_or_default(),
                metadata: Bytes::copy_from_slice(value.bytes()?),
            }],
            assignment: Bytes::copy_from_slice(value.bytes()?),
            ..Member::default()
        };
        members.insert(id, member);
    }
    Ok(Generation { protocol_type, number, protocol, leader, members })
}
