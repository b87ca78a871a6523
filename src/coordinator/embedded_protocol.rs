//! What consumers put in the classic protocol's opaque bytes. A later version only adds fields at the end.

use std::collections::BTreeSet;

use bytes::{BufMut, Bytes};
use floodmark_metadata::MetadataImage;
use floodmark_wire::{Cursor, Malformed, PartitionId, PutExt};

use crate::{PartitionSet, indexes_by_topic};

pub const PROTOCOL_TYPE: &str = "consumer";
const NEWEST_VERSION: i16 = 3;

pub struct Subscription {
    pub version: i16,
    pub topics: BTreeSet<String>,
    /// What a cooperative member holds on to while it joins.
    pub owned: PartitionSet,
    pub rack: Option<String>,
}

impl Subscription {
    pub fn decode(metadata: &[u8], image: &MetadataImage) -> Result<Self, Malformed> {
        let mut cursor = Cursor(metadata);
        let (version, topics) = (cursor.i16()?, cursor.list(|cursor| cursor.string().map(str::to_owned))?);
        let _user_data = cursor.bytes()?;
        let owned = if version >= 1 { decode_partitions(&mut cursor, image)? } else { PartitionSet::new() };
        let rack = if version >= 3 { cursor.i32().and_then(|_generation| cursor.nullable_string())? } else { None };
        Ok(Self { version, topics, owned, rack: rack.map(str::to_owned) })
    }
}

/// Refuses one that carries data of a client's own assignor, which no assignor here could keep up.
pub fn decode_assignment(assignment: &[u8], image: &MetadataImage) -> Result<PartitionSet, Malformed> {
    if assignment.is_empty() {
        return Ok(PartitionSet::new());
    }
    let mut cursor = Cursor(assignment);
    let (_version, partitions, user_data) = (cursor.i16()?, decode_partitions(&mut cursor, image)?, cursor.bytes()?);
    if user_data.is_empty() { Ok(partitions) } else { Err(Malformed::new("an assignment has user data")) }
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
        indexes.into_iter().for_each(|index| out.put_i32(index));
    }
    // No user data.
    out.put_i32(-1);
    out.into()
}

/// Leaves out those that do not exist.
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
