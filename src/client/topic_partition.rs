//! [`TopicPartition`], and grouping a request's partitions by topic.

use std::collections::BTreeMap;
use std::fmt;

use floodmark_wire::text;
use kafka_protocol::messages::TopicName;
use serde::Serialize;

/// A partition, identified by its topic's name and its index. Displayed as `orders-3`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct TopicPartition {
    pub topic: String,
    pub partition: i32,
}

impl TopicPartition {
    pub fn new(topic: &str, partition: i32) -> Self {
        Self { topic: topic.to_owned(), partition }
    }
}

impl fmt::Display for TopicPartition {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.topic.escape_debug(), self.partition)
    }
}

/// Groups per-partition entries by topic name, which is how Kafka's requests list them.
pub(crate) fn group_by_topic<'a, T>(
    entries: impl Iterator<Item = (&'a str, T)>,
) -> impl Iterator<Item = (TopicName, Vec<T>)> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    for (topic, entry) in entries {
        topics.entry(topic).or_default().push(entry);
    }
    topics.into_iter().map(|(topic, entries)| (text(topic), entries))
}
