//! The names by which a fault finds its node, link or partition.

use std::fmt;
use std::str::FromStr;

use floodmark_faults::protocol::PartitionName;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::Value;

/// A node, by its id or by a role that it has when the fault is applied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Id(u16),
    Controller,
    Leader(PartitionTarget),
    /// The coordinator of this group.
    Coordinator(String),
}

/// One end of a link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LinkEnd {
    Node(Target),
    /// All the Kafka clients.
    Clients,
}

/// A partition, written as `orders-0`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionTarget {
    pub topic: String,
    pub index: i32,
}

impl Target {
    pub fn leader(topic: &str, index: i32) -> Self {
        Self::Leader(PartitionTarget { topic: topic.to_owned(), index })
    }
}

impl From<u16> for Target {
    fn from(id: u16) -> Self {
        Self::Id(id)
    }
}

impl From<u16> for LinkEnd {
    fn from(id: u16) -> Self {
        Self::Node(Target::Id(id))
    }
}

impl From<&PartitionTarget> for PartitionName {
    fn from(partition: &PartitionTarget) -> Self {
        Self { topic: partition.topic.clone(), index: partition.index }
    }
}

impl FromStr for PartitionTarget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (topic, index) = text.rsplit_once('-')?;
            Some(Self { topic: topic.to_owned(), index: index.parse().ok()? })
        };
        parse().ok_or_else(|| format!("{text:?} is not a partition such as orders-0"))
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once(':') {
            Some(("leader", partition)) => partition.parse().map(Self::Leader),
            Some(("coordinator", group)) if !group.is_empty() => Ok(Self::Coordinator(group.to_owned())),
            None if text == "controller" => Ok(Self::Controller),
            _ => text.parse().map(Self::Id).map_err(|_| {
                format!("{text:?} names no node; use an id, controller, leader:TOPIC-PARTITION or coordinator:GROUP")
            }),
        }
    }
}

impl FromStr for LinkEnd {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text == "clients" { Ok(Self::Clients) } else { text.parse().map(Self::Node) }
    }
}

impl fmt::Display for PartitionTarget {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.topic, self.index)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => write!(formatter, "{id}"),
            Self::Controller => write!(formatter, "controller"),
            Self::Leader(partition) => write!(formatter, "leader:{partition}"),
            Self::Coordinator(group) => write!(formatter, "coordinator:{group}"),
        }
    }
}

impl fmt::Display for LinkEnd {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(target) => target.fmt(formatter),
            Self::Clients => write!(formatter, "clients"),
        }
    }
}

pub fn parse_node_id(text: &str) -> Result<u16, String> {
    text.parse().map_err(|_| format!("{text:?} is not a node's id; a node that is down or paused has no role"))
}

pub fn deserialize_node_id<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u16, D::Error> {
    parse_node_id(&deserialize_text(deserializer)?).map_err(de::Error::custom)
}

/// Reads a JSON string, or a number as its digits.
fn deserialize_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Value::deserialize(deserializer).map(into_text)
}

pub fn deserialize_optional_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    Ok(Option::<Value>::deserialize(deserializer)?.map(into_text))
}

fn into_text(value: Value) -> String {
    match value {
        Value::String(text) => text,
        other => other.to_string(),
    }
}

/// In JSON each of these types is its text. A node's id is a number, and may be given as either.
macro_rules! json_as_text {
    ($($name:ty),*) => {$(
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let text = self.to_string();
                text.parse::<u16>().map_or(Value::String(text), Value::from).serialize(serializer)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserialize_text(deserializer)?.parse().map_err(de::Error::custom)
            }
        }
    )*};
}

json_as_text!(Target, LinkEnd, PartitionTarget);
