//! The keys of `__consumer_offsets`. Keys and values are in Kafka's formats, so that its tools can print them.

use std::time::Duration;

use bytes::BufMut;
use floodmark_wire::{Cursor, Malformed, PutExt};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupRecordKind {
    OffsetCommit = 1,
    ClassicGroup = 2,
    GroupEpoch = 3,
    MemberMetadata = 5,
    AssignmentEpoch = 6,
    TargetAssignment = 7,
    CurrentAssignment = 8,
}

impl GroupRecordKind {
    /// `None` for one that a later version has added.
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
        ];
        all.into_iter().find(|&kind| kind as i16 == number)
    }

    /// The first name is the group's.
    pub fn key(self, names: &[&str]) -> Vec<u8> {
        let mut key = Vec::new();
        key.put_i16(self as i16);
        names.iter().for_each(|name| key.put_string(name));
        key
    }
}

pub fn new_value(version: i16) -> Vec<u8> {
    version.to_be_bytes().into()
}

pub fn read_value(value: &[u8], known: i16) -> Result<Cursor<'_>, Malformed> {
    let mut cursor = Cursor(value);
    match cursor.i16()? {
        version if version == known => Ok(cursor),
        version => Err(Malformed::new(format!("a record has the version {version}, and only {known} is known"))),
    }
}

pub fn read_millis(cursor: &mut Cursor<'_>) -> Result<Duration, Malformed> {
    cursor.i32().map(|ms| Duration::from_millis(ms.max(0) as u64))
}
