//! The kinds of record in `__consumer_offsets`, and helpers for encoding coordinator records. Keys and values are in
//! Kafka's formats, so that Kafka's tools can print them.

use std::time::Duration;

use bytes::BufMut;
use floodmark_wire::{Cursor, Malformed, PutExt};

use crate::GroupKind;

/// The kind of a record, which starts its key. The numbers are Kafka's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupRecordKind {
    OffsetCommit = 1,
    ClassicGroup = 2,
    GroupEpoch = 3,
    MemberMetadata = 5,
    AssignmentEpoch = 6,
    TargetAssignment = 7,
    CurrentAssignment = 8,
    StreamsGroupEpoch = 17,
    StreamsMemberMetadata = 19,
    StreamsAssignmentEpoch = 20,
    StreamsTargetAssignment = 21,
    StreamsCurrentAssignment = 22,
    StreamsTopology = 23,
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
            StreamsGroupEpoch,
            StreamsMemberMetadata,
            StreamsAssignmentEpoch,
            StreamsTargetAssignment,
            StreamsCurrentAssignment,
            StreamsTopology,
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
