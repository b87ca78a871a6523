//! A Kafka Streams application's topology, as far as the coordinator needs it: which topics each part of it uses.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use floodmark_metadata::decide::check_topic_name;
use floodmark_metadata::is_internal_topic;
use floodmark_wire::{ApiError, ErrorCode};

use super::tasks::MAX_SUBTOPOLOGY_ID_BYTES;

/// The largest [`Topology::size_bytes`]. The topology's record is smaller still, and so fits in one batch.
const MAX_TOPOLOGY_BYTES: usize = 768 << 10;
/// How many topics a message names.
const MAX_TOPICS_NAMED: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Topology {
    pub epoch: i32,
    pub subtopologies: BTreeMap<Arc<str>, Subtopology>,
}

/// A part of a topology that is connected to the rest only through topics.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Subtopology {
    /// The topics that it reads, and that the application's owner creates.
    pub source_topics: Vec<String>,
    pub repartition_sources: Vec<InternalTopic>,
    pub repartition_sinks: Vec<String>,
    pub changelogs: Vec<InternalTopic>,
    pub copartition_groups: Vec<CopartitionGroup>,
}

/// A repartition topic or a changelog, which the broker creates.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct InternalTopic {
    pub name: String,
    /// 0 if the coordinator decides.
    pub partitions: i32,
    /// 0 or -1 for the cluster's default.
    pub replication_factor: i16,
    pub configs: BTreeMap<String, String>,
}

/// Topics that are joined, and so must have the same partition count. Each is a position in its subtopology's list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CopartitionGroup {
    pub source_topics: Vec<i16>,
    pub repartition_sources: Vec<i16>,
}

impl Topology {
    /// The source topics and the internal topics. The coordinator is not told of the application's output topics.
    pub fn topic_names(&self) -> BTreeSet<&str> {
        let mut names = BTreeSet::new();
        for subtopology in self.subtopologies.values() {
            names.extend(subtopology.read_topics());
            names.extend(subtopology.repartition_sinks.iter().map(String::as_str));
            names.extend(subtopology.changelogs.iter().map(|topic| &*topic.name));
        }
        names
    }

    /// Roughly the memory that the topology takes.
    pub(super) fn size_bytes(&self) -> usize {
        self.subtopologies.iter().map(|(id, subtopology)| text_bytes(id) + subtopology.size_bytes()).sum()
    }

    /// Checks what can be checked without looking at the cluster's topics.
    pub fn check(&self) -> Result<(), ApiError> {
        let size = self.size_bytes();
        if size > MAX_TOPOLOGY_BYTES {
            return Err(invalid_topology(format!(
                "The topology takes {size} bytes, and may take {MAX_TOPOLOGY_BYTES}."
            )));
        }
        for name in self.topic_names() {
            if is_internal_topic(name) {
                return Err(invalid_topology(format!("A topology may not use the broker's own topic {name}.")));
            }
            if check_topic_name(name).is_err() {
                return Err(invalid_topology(format!("The topology has the invalid topic name {name:.300?}.")));
            }
        }
        let mut readers = BTreeMap::new();
        for (id, subtopology) in &self.subtopologies {
            // Kafka Streams never builds such a topology. It could have far more tasks than there are partitions.
            for name in subtopology.read_topics() {
                if readers.insert(name, id).is_some_and(|other| other != id) {
                    return Err(invalid_topology(format!("Two subtopologies read {name}.")));
                }
            }
            if id.len() > MAX_SUBTOPOLOGY_ID_BYTES {
                let problem = format!("A subtopology id may have {MAX_SUBTOPOLOGY_ID_BYTES} bytes at most.");
                return Err(invalid_topology(problem));
            }
            subtopology.check().map_err(|problem| invalid_topology(format!("Subtopology {id} {problem}.")))?;
        }
        // Which topics get a count does not depend on the counts of the sources.
        let counts = self.repartition_counts(|_| 1);
        let repartitions = self.subtopologies.values().flat_map(|subtopology| &subtopology.repartition_sources);
        match repartitions.into_iter().find(|topic| !counts.contains_key(&*topic.name)) {
            Some(InternalTopic { name, .. }) => {
                Err(invalid_topology(format!("No records of any source topic reach the repartition topic {name}.")))
            }
            None => Ok(()),
        }
    }

    /// The partition count of each repartition topic, before copartitioning. A topic that does not state its count
    /// takes the largest count among the topics that its writers read.
    pub(super) fn repartition_counts(&self, source_count: impl Fn(&str) -> i32) -> BTreeMap<&str, i32> {
        let mut counts = BTreeMap::new();
        let mut readers = BTreeMap::<&str, &str>::new();
        // The subtopologies still to visit, each with the count of one of the topics that it reads.
        let mut frontier = BTreeSet::<(i32, &str)>::new();
        for (id, subtopology) in &self.subtopologies {
            frontier.extend(subtopology.source_topics.iter().map(|name| (source_count(name), &**id)));
            for topic in &subtopology.repartition_sources {
                readers.insert(&topic.name, id);
                if topic.partitions > 0 {
                    counts.insert(&*topic.name, topic.partitions);
                    frontier.insert((topic.partitions, id));
                }
            }
        }
        // The largest counts travel first, so the first to reach a topic is its answer, even around a loop.
        let mut visited = BTreeSet::new();
        while let Some((count, id)) = frontier.pop_last() {
            if !visited.insert(id) {
                continue;
            }
            for sink in &self.subtopologies[id].repartition_sinks {
                if !counts.contains_key(&**sink) {
                    counts.insert(sink, count);
                    frontier.extend(readers.get(&**sink).map(|&reader| (count, reader)));
                }
            }
        }
        counts
    }
}

impl Subtopology {
    /// The source topics and the repartition topics that this subtopology reads.
    pub fn read_topics(&self) -> impl Iterator<Item = &str> {
        let repartitions = self.repartition_sources.iter().map(|topic| &*topic.name);
        self.source_topics.iter().map(String::as_str).chain(repartitions)
    }

    pub(super) fn internal_topics(&self) -> impl Iterator<Item = &InternalTopic> {
        self.repartition_sources.iter().chain(&self.changelogs)
    }

    fn size_bytes(&self) -> usize {
        let names = self.source_topics.iter().chain(&self.repartition_sinks).map(|name| text_bytes(name));
        let internal_topics = self.internal_topics().map(|topic| {
            let configs = topic.configs.iter().map(|(key, value)| text_bytes(key) + text_bytes(value));
            size_of::<InternalTopic>() + topic.name.len() + configs.sum::<usize>()
        });
        let groups = self.copartition_groups.iter().map(|group| {
            size_of::<CopartitionGroup>()
                + size_of_val(&*group.source_topics)
                + size_of_val(&*group.repartition_sources)
        });
        size_of::<Self>() + names.chain(internal_topics).chain(groups).sum::<usize>()
    }

    /// The error completes a sentence whose subject is this subtopology.
    fn check(&self) -> Result<(), String> {
        if self.read_topics().next().is_none() {
            return Err("reads no topic".to_owned());
        }
        if let Some(topic) = self.changelogs.iter().find(|topic| topic.partitions != 0) {
            return Err(format!(
                "states a partition count for the changelog {}, which follows its sources",
                topic.name
            ));
        }
        if let Some(topic) = self.repartition_sources.iter().find(|topic| topic.partitions < 0) {
            return Err(format!("states a negative partition count for {}", topic.name));
        }
        let are_within =
            |positions: &[i16], len| positions.iter().all(|&at| usize::try_from(at).is_ok_and(|at| at < len));
        let is_valid = |group: &CopartitionGroup| {
            are_within(&group.source_topics, self.source_topics.len())
                && are_within(&group.repartition_sources, self.repartition_sources.len())
        };
        if !self.copartition_groups.iter().all(is_valid) {
            return Err("has a copartition group with a topic that it does not read".to_owned());
        }
        Ok(())
    }
}

/// The error for a topology that no cluster could run.
pub fn invalid_topology(problem: impl Into<String>) -> ApiError {
    ApiError::new(ErrorCode::StreamsInvalidTopology, problem.into())
}

/// Names the first few of `items`, and counts the rest.
pub fn summarize<T: ToString>(items: impl ExactSizeIterator<Item = T>) -> String {
    let unnamed = items.len().saturating_sub(MAX_TOPICS_NAMED);
    let named = Vec::from_iter(items.take(MAX_TOPICS_NAMED).map(|item| item.to_string())).join(", ");
    if unnamed > 0 { format!("{named} and {unnamed} more") } else { named }
}

fn text_bytes(text: &str) -> usize {
    size_of::<String>() + text.len()
}
