//! The subscriptions and assignments that consumers embed in the classic protocol's opaque bytes (Kafka's
//! `ConsumerProtocol`). A later version only adds fields at the end, so any version can be read.

use std::collections::BTreeSet;

use bytes::{BufMut, Bytes};
use floodmark_metadata::MetadataImage;
use floodmark_wire::{Cursor, Malformed, PartitionId, PutExt};

use crate::{PartitionSet, indexes_by_topic};

pub const PROTOCOL_TYPE: &str = "consumer";
const NEWEST_VERSION: i16 = 3;

/// What a consumer sends as its protocol metadata in JoinGroup.
pub struct Subscription {
    pub version: i16,
    pub topics: BTreeSet<String>,
    /// The partitions that a cooperative member keeps while it rejoins.
    pub owned: PartitionSet,
    pub rack: Option<String>,
}

impl Subscription {
    pub fn decode(metadata: &[u8], image: &MetadataImage) -> Result<Self, Malformed> {
        let mut cursor = Cursor(metadata);
        let version = cursor.i16()?;
        let topics = cursor.list(|cursor| cursor.string().map(str::to_owned))?;
        let _user_data = cursor.bytes()?;
        let owned = if version >= 1 { decode_partitions(&mut cursor, image)? } else { PartitionSet::new() };
        let mut rack = None;
        if version >= 3 {
            let _generation = cursor.i32()?;
            rack = cursor.nullable_string()?;
        }
        Ok(Self { version, topics, owned, rack: rack.map(str::to_owned) })
    }
}

/// Decodes an assignment. One with user data is refused: that data belongs to a client-side assignor, and no
/// server-side assignor could maintain it.
pub fn decode_assignment(assignment: &[u8], image: &MetadataImage) -> Result<PartitionSet, Malformed> {
    if assignment.is_empty() {
        return Ok(PartitionSet::new());
    }
    let mut cursor = Cursor(assignment);
    let _version = cursor.i16()?;
    let partitions = decode_partitions(&mut cursor, image)?;
    let user_data = cursor.bytes()?;
    if user_data.is_empty() { Ok(partitions) } else { Err(Malformed::new("an assignment has user data")) }
}

/// The partitions of an assignment, whatever else it holds. One that cannot be read has none.
pub fn assigned_partitions(assignment: &[u8], image: &MetadataImage) -> PartitionSet {
    let mut cursor = Cursor(assignment);
    cursor.i16().and_then(|_version| decode_partitions(&mut cursor, image)).unwrap_or_default()
}

pub fn encode_assignment(partitions: &PartitionSet, version: i16, image: &MetadataImage) -> Bytes {
    let topics = Vec::from_iter(
        indexes_by_topic(partitions).into_iter().filter_map(|(id, indexes)| Some((image.topic(id)?, indexes))),
    );
    let mut out = Vec::new();
    out.put_i16(version.clamp(0, NEWEST_VERSION));
    out.put_i32(topics.len() as i32);
    for (topic, indexes) in topics {
        out.put_string(&topic.name);
        out.put_i32(indexes.len() as i32);
        for index in indexes {
            out.put_i32(index);
        }
    }
    // No user data.
    out.put_i32(-1);
    out.into()
}

/// Decodes a list of partitions by topic name, leaving out the partitions that do not exist.
fn decode_partitions(cursor: &mut Cursor<'_>, image: &MetadataImage) -> Result<PartitionSet, Malformed> {
    let mut partitions = PartitionSet::new();
    cursor.list::<_, ()>(|cursor| {
        let topic = image.topic_named(cursor.string()?);
        cursor.list(|cursor| {
            let index = cursor.i32()?;
            partitions.extend(
                topic.map(|topic| PartitionId::new(topic.id, index)).filter(|&id| image.partition(id).is_some()),
            );
            Ok(())
        })
    })?;
    Ok(partitions)
}
