//! A partition, by its topic's name.

use std::collections::BTreeMap;
use std::fmt;

use floodmark_wire::text;
use kafka_protocol::messages::TopicName;
use serde::Serialize;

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

/// As requests list them.
pub(crate) fn group_by_topic<'a, T>(
    entries: impl Iterator<Item = (&'a str, T)>,
) -> impl Iterator<Item = (TopicName, Vec<T>)> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    entries.for_each(|(topic, entry)| topics.entry(topic).or_default().push(entry));
    topics.into_iter().map(|(topic, entries)| (text(topic), entries))
}
