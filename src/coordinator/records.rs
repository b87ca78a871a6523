//! The kinds of record in `__consumer_offsets`, and helpers for encoding coordinator records. The kinds that Kafka has
//! are in its formats, so that its tools can print them.

use std::time::Duration;

use bytes::BufMut;
use floodmark_wire::{Cursor, Malformed, PartitionId, PutExt, TopicId};

use crate::{GroupKind, PartitionSet, indexes_by_topic};

/// The kind of a record, which starts its key. The numbers are Kafka's, except those from 7001 on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupRecordKind {
    OffsetCommit = 1,
    ClassicGroup = 2,
    GroupEpoch = 3,
    MemberMetadata = 5,
    AssignmentEpoch = 6,
    TargetAssignment = 7,
    CurrentAssignment = 8,
    ShareMemberMetadata = 10,
    ShareGroupEpoch = 11,
    ShareAssignmentEpoch = 12,
    ShareTargetAssignment = 13,
    ShareCurrentAssignment = 14,
    StreamsGroupEpoch = 17,
    StreamsMemberMetadata = 19,
    StreamsAssignmentEpoch = 20,
    StreamsTargetAssignment = 21,
    StreamsCurrentAssignment = 22,
    StreamsTopology = 23,
    ShareTopic = 7001,
    ShareDeliveryState = 7002,
}

impl GroupRecordKind {
    /// Returns `None` for a kind that this version does not know.
    pub fn from_number(number: i16) -> Option<Self> {
        use GroupRecordKind::*;
        let all = [
            OffsetCommit,
            ClassicGroup,
            GroupEpoch,
            MemberMetadata,
            AssignmentEpoch,
            TargetAssignment,
            CurrentAssignment,
            ShareMemberMetadata,
            ShareGroupEpoch,
            ShareAssignmentEpoch,
            ShareTargetAssignment,
            ShareCurrentAssignment,
            StreamsGroupEpoch,
            StreamsMemberMetadata,
            StreamsAssignmentEpoch,
            StreamsTargetAssignment,
            StreamsCurrentAssignment,
            StreamsTopology,
            ShareTopic,
            ShareDeliveryState,
        ];
        all.into_iter().find(|&kind| kind as i16 == number)
    }

    /// The kind of group that has such records. `None` for an offset, which any group may have.
    pub fn group_kind(self) -> Option<GroupKind> {
        use GroupRecordKind::*;
        match self {
            OffsetCommit => None,
            ClassicGroup => Some(GroupKind::Classic),
            GroupEpoch | MemberMetadata | AssignmentEpoch | TargetAssignment | CurrentAssignment => {
                Some(GroupKind::Consumer)
            }
            StreamsGroupEpoch
            | StreamsMemberMetadata
            | StreamsAssignmentEpoch
            | StreamsTargetAssignment
            | StreamsCurrentAssignment
            | StreamsTopology => Some(GroupKind::Streams),
            ShareMemberMetadata
            | ShareGroupEpoch
            | ShareAssignmentEpoch
            | ShareTargetAssignment
            | ShareCurrentAssignment
            | ShareTopic
            | ShareDeliveryState => Some(GroupKind::Share),
        }
    }

    /// Builds a key from this kind and `names`, the first of which is the group id.
    pub fn key(self, names: &[&str]) -> Vec<u8> {
        let mut key = Vec::new();
        key.put_i16(self as i16);
        for name in names {
            key.put_string(name);
        }
        key
    }
}

/// Starts a record's value with its version.
pub fn new_value(version: i16) -> Vec<u8> {
    version.to_be_bytes().into()
}

/// Checks that a record's value has the `known` version, and returns a cursor over the rest.
pub fn read_value(value: &[u8], known: i16) -> Result<Cursor<'_>, Malformed> {
    let mut cursor = Cursor(value);
    match cursor.i16()? {
        version if version == known => Ok(cursor),
        version => Err(Malformed::new(format!("a record has the version {version}, and only {known} is known"))),
    }
}

pub fn put_nullable_string(value: &mut Vec<u8>, text: Option<&str>) {
    value.put_compact_bytes(text.map(str::as_bytes));
}

pub fn read_nullable_string(value: &mut Cursor<'_>) -> Result<Option<String>, Malformed> {
    Ok(value.compact_nullable_string()?.map(str::to_owned))
}

/// Reads a duration in milliseconds. A negative one counts as zero.
pub fn read_millis(cursor: &mut Cursor<'_>) -> Result<Duration, Malformed> {
    cursor.i32().map(|ms| Duration::from_millis(ms.max(0) as u64))
}

pub fn put_partitions(value: &mut Vec<u8>, partitions: &PartitionSet) {
    value.put_compact_list(indexes_by_topic(partitions), |value, (topic, indexes)| {
        value.put_u128(topic.0);
        value.put_compact_list(indexes, BufMut::put_i32);
        value.put_tagged_fields(&[]);
    });
}

pub fn read_partitions(value: &mut Cursor<'_>) -> Result<PartitionSet, Malformed> {
    let read_topic = |value: &mut Cursor<'_>| {
        let topic = TopicId(u128::from_be_bytes(value.array()?));
        let partitions: Vec<_> = value.compact_list(|value| Ok(PartitionId::new(topic, value.i32()?)))?;
        value.tagged_fields()?;
        Ok(partitions)
    };
    Ok(value.compact_list::<_, Vec<_>>(read_topic)?.into_iter().flatten().collect())
}
