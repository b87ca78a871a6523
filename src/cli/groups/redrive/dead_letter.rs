//! What a record of a dead-letter topic says about the record that it stands for (KIP-1191).

use std::hash::{DefaultHasher, Hash, Hasher};
use std::str::FromStr;

use bytes::Bytes;
use floodmark_client::{ConsumerRecord, TopicPartition};
use floodmark_metadata::decide::check_topic_name;

pub const GROUP_HEADER: &str = "__dlq.errors.group";
const TOPIC_HEADER: &str = "__dlq.errors.topic";
const PARTITION_HEADER: &str = "__dlq.errors.partition";
const OFFSET_HEADER: &str = "__dlq.errors.offset";
/// The beginning of the name of every header that the broker adds.
const HEADER_PREFIX: &str = "__dlq.errors.";

/// What a record of the dead-letter topic is to the group that is redriven.
pub enum Classification {
    /// A dead letter of the group that carries its record.
    Copy(Origin),
    /// A dead letter of the group with neither a key nor a value, because the group does not copy records.
    WithoutRecord,
    /// A record that names the group, but no valid topic, partition and offset.
    Malformed,
    /// A dead letter of another group, or no dead letter at all.
    Unrelated,
}

/// Which record a dead letter is a copy of. Two dead letters with the same origin are duplicates.
///
/// The order of the fields puts the records of one key next to each other, in the order of their offsets.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    pub topic_partition: TopicPartition,
    /// `None` for a null key. Two keys with the same hash are only ordered more strictly than they need to be.
    key_hash: Option<u64>,
    offset: i64,
    /// Tells records apart whose topic was deleted and created again, so that their offsets are the same.
    value_hash: u64,
}

pub fn classify(record: &ConsumerRecord, group: &str) -> Classification {
    if header(record, GROUP_HEADER) != Some(group) {
        return Classification::Unrelated;
    }
    match Origin::parse(record) {
        None => Classification::Malformed,
        Some(_) if record.key.is_none() && record.value.is_none() => Classification::WithoutRecord,
        Some(origin) => Classification::Copy(origin),
    }
}

/// The headers of a dead letter, without those that the broker has added.
pub fn original_headers(record: &ConsumerRecord) -> Vec<(&[u8], Option<&[u8]>)> {
    let original = record.headers.iter().filter(|(name, _)| !name.starts_with(HEADER_PREFIX.as_bytes()));
    original.map(|(name, value)| (&name[..], value.as_deref())).collect()
}

impl Origin {
    fn parse(record: &ConsumerRecord) -> Option<Self> {
        let topic = header(record, TOPIC_HEADER).filter(|topic| check_topic_name(topic).is_ok())?;
        Some(Self {
            topic_partition: TopicPartition::new(topic, number_header(record, PARTITION_HEADER)?),
            key_hash: record.key.as_ref().map(hash),
            offset: number_header(record, OFFSET_HEADER)?,
            value_hash: hash::<Option<Bytes>>(&record.value),
        })
    }

    /// Whether both records have the same key in the same partition. Records with a null key have no order.
    pub fn is_ordered_with(&self, other: &Self) -> bool {
        self.key_hash.is_some() && self.key_hash == other.key_hash && self.topic_partition == other.topic_partition
    }
}

/// The last header with this name, because the broker's headers follow any that the record had.
fn header<'a>(record: &'a ConsumerRecord, name: &str) -> Option<&'a str> {
    let (_, value) = record.headers.iter().rfind(|(other, _)| other == name.as_bytes())?;
    str::from_utf8(value.as_ref()?).ok()
}

fn number_header<T: FromStr>(record: &ConsumerRecord, name: &str) -> Option<T> {
    header(record, name).filter(|text| !text.starts_with('-'))?.parse().ok()
}

fn hash<T: Hash>(value: &T) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
