//! Fits a topology to the cluster's topics: how many partitions each internal topic needs, and how many tasks follow.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use floodmark_metadata::MetadataImage;

use super::tasks::{MAX_TASKS, TaskId};
use super::topology::{CopartitionGroup, InternalTopic, Subtopology, Topology, summarize};
use crate::{StreamsStatus, StreamsStatusCode};

/// A topology's sizes in one version of the cluster's topics.
#[derive(Debug, Default)]
pub struct TopologySizes {
    /// The fingerprint of all the cluster's topics, which says when the sizes must be computed again.
    pub all_topics_fingerprint: u128,
    /// The fingerprint of the topology's own topics.
    pub topics_fingerprint: i64,
    /// Why no tasks can be assigned, if that is so.
    pub problem: Option<StreamsStatus>,
    /// The internal topics to create, each with its partition count.
    pub missing_topics: Vec<InternalTopic>,
    /// The partition count of each internal topic. It is empty if there is a `problem`.
    pub internal_counts: BTreeMap<String, i32>,
    /// The number of tasks of each subtopology. It is empty if there is a `problem`.
    pub task_counts: BTreeMap<Arc<str>, i32>,
}

impl TopologySizes {
    pub fn new(topology: &Topology, image: &MetadataImage) -> Self {
        let topics = topology.topic_names().into_iter().filter_map(|name| image.topic_named(name));
        let combined = topics.fold(0, |combined, topic| combined ^ topic.fingerprint());
        let mut sizes = Self {
            all_topics_fingerprint: image.topics_fingerprint,
            topics_fingerprint: (combined ^ (combined >> 64)) as i64,
            ..Self::default()
        };
        sizes.problem = sizes.fill_in(topology, image).err();
        sizes
    }

    pub fn has_task(&self, task: &TaskId) -> bool {
        self.task_counts.get(&task.subtopology).is_some_and(|&count| (0..count).contains(&task.partition))
    }

    fn fill_in(&mut self, topology: &Topology, image: &MetadataImage) -> Result<(), StreamsStatus> {
        let subtopologies = || topology.subtopologies.values();
        let sources = subtopologies().flat_map(|subtopology| &subtopology.source_topics);
        let missing = BTreeSet::from_iter(sources.filter(|name| image.topic_named(name).is_none()));
        if !missing.is_empty() {
            let detail = format!("Source topics are missing: {}", summarize(missing.into_iter()));
            return Err(StreamsStatus { code: StreamsStatusCode::MissingSourceTopics, detail });
        }

        let existing_count = |name: &str| image.topic_named(name).map_or(0, |topic| topic.partition_count);
        let mut counts = PartitionCounts { image, needed: topology.repartition_counts(existing_count) };
        for subtopology in subtopologies() {
            for group in &subtopology.copartition_groups {
                counts.copartition(subtopology, group)?;
            }
        }
        let task_count = |subtopology: &Subtopology| subtopology.read_topics().map(|name| counts.of(name)).max();
        let task_counts = topology.subtopologies.iter().map(|(id, it)| (id.clone(), task_count(it).unwrap_or(0)));
        let task_counts = BTreeMap::from_iter(task_counts);
        let total: i64 = task_counts.values().copied().map(i64::from).sum();
        if total > MAX_TASKS as i64 {
            return Err(incorrectly_partitioned(format!("The topology has {total} tasks, and may have {MAX_TASKS}.")));
        }
        for (subtopology, &task_count) in subtopologies().zip(task_counts.values()) {
            for changelog in &subtopology.changelogs {
                let needed = counts.needed.entry(&changelog.name).or_default();
                *needed = task_count.max(*needed);
            }
        }

        self.missing_topics = counts.missing_internal_topics(topology)?;
        if !self.missing_topics.is_empty() {
            let names = summarize(self.missing_topics.iter().map(|topic| &topic.name));
            let detail = format!("Internal topics are missing: {names}");
            return Err(StreamsStatus { code: StreamsStatusCode::MissingInternalTopics, detail });
        }
        self.internal_counts = counts.needed.into_iter().map(|(name, count)| (name.to_owned(), count)).collect();
        self.task_counts = task_counts;
        Ok(())
    }
}

/// The partition counts of a topology's topics, while they are being decided.
struct PartitionCounts<'a> {
    image: &'a MetadataImage,
    /// The count that each internal topic should have.
    needed: BTreeMap<&'a str, i32>,
}

impl<'a> PartitionCounts<'a> {
    /// The count that a topic has, or else the one that it will be created with.
    fn of(&self, name: &str) -> i32 {
        let existing = self.image.topic_named(name).map(|topic| topic.partition_count);
        existing.or_else(|| self.needed.get(name).copied()).unwrap_or(0)
    }

    /// Gives the topics of `group` one count. Its source topics, and the repartition topics that state a count, must
    /// agree on it. If it has neither, it takes its largest count.
    fn copartition(&mut self, subtopology: &'a Subtopology, group: &CopartitionGroup) -> Result<(), StreamsStatus> {
        let sources = group.source_topics.iter().filter_map(|&at| subtopology.source_topics.get(at as usize));
        let repartitions = group.repartition_sources.iter();
        let repartitions = repartitions.filter_map(|&at| subtopology.repartition_sources.get(at as usize));
        let stated = repartitions.clone().filter(|topic| topic.partitions > 0);
        let mut fixed = BTreeMap::from_iter(sources.map(|name| (name, self.of(name))));
        fixed.extend(stated.map(|topic| (&topic.name, topic.partitions)));

        let examples = BTreeMap::from_iter(fixed.into_iter().map(|(name, count)| (count, name)));
        if examples.len() > 1 {
            let topics = summarize(examples.into_iter().map(|(count, name)| format!("{name} has {count}")));
            return Err(incorrectly_partitioned(format!("Joined topics must have the same partition count: {topics}")));
        }
        let largest = || repartitions.clone().map(|topic| self.of(&topic.name)).max();
        if let Some(count) = examples.into_keys().next().or_else(largest) {
            self.needed.extend(repartitions.map(|topic| (&*topic.name, count)));
        }
        Ok(())
    }

    /// Fails if an internal topic exists with another count than it needs.
    fn missing_internal_topics(&self, topology: &Topology) -> Result<Vec<InternalTopic>, StreamsStatus> {
        let mut missing = BTreeMap::new();
        for topic in topology.subtopologies.values().flat_map(Subtopology::internal_topics) {
            let name = &topic.name;
            let needed = self.needed.get(&**name).copied().unwrap_or(0);
            match self.image.topic_named(name).map(|existing| existing.partition_count) {
                None => {
                    missing.insert(name, InternalTopic { partitions: needed, ..topic.clone() });
                }
                Some(count) if count != needed => {
                    let detail = format!("The internal topic {name} has {count} partitions, and needs {needed}.");
                    return Err(incorrectly_partitioned(detail));
                }
                Some(_) => {}
            }
        }
        Ok(missing.into_values().collect())
    }
}

fn incorrectly_partitioned(detail: String) -> StreamsStatus {
    StreamsStatus { code: StreamsStatusCode::IncorrectlyPartitionedTopics, detail }
}

#[cfg(test)]
mod tests {
    use floodmark_metadata::{MetadataChange, MetadataRecord, Topic};
    use floodmark_wire::{ErrorCode, TopicId};

    use super::*;

    fn internal(name: &str, partitions: i32) -> InternalTopic {
        InternalTopic { name: name.to_owned(), partitions, ..InternalTopic::default() }
    }

    /// A topic whose name starts with `r` is a repartition topic. Each list is separated by spaces.
    fn subtopology(reads: &str, writes: &str, changelogs: &str) -> Subtopology {
        let (repartitions, sources): (Vec<_>, Vec<_>) = reads.split_whitespace().partition(|it| it.starts_with('r'));
        Subtopology {
            source_topics: sources.into_iter().map(str::to_owned).collect(),
            repartition_sources: repartitions.into_iter().map(|name| internal(name, 0)).collect(),
            repartition_sinks: writes.split_whitespace().map(str::to_owned).collect(),
            changelogs: changelogs.split_whitespace().map(|name| internal(name, 0)).collect(),
            copartition_groups: Vec::new(),
        }
    }

    fn joining_all(mut subtopology: Subtopology) -> Subtopology {
        subtopology.copartition_groups.push(CopartitionGroup {
            source_topics: (0..subtopology.source_topics.len() as i16).collect(),
            repartition_sources: (0..subtopology.repartition_sources.len() as i16).collect(),
        });
        subtopology
    }

    fn topology(subtopologies: Vec<Subtopology>) -> Topology {
        Topology { epoch: 0, subtopologies: (0..).map(|id: i32| id.to_string().into()).zip(subtopologies).collect() }
    }

    fn sizes(subtopologies: Vec<Subtopology>, topics: &[(&str, i32)]) -> TopologySizes {
        let mut image = MetadataImage::default();
        for (id, &(name, partition_count)) in (1..).zip(topics) {
            let topic = Topic { id: TopicId(id), name: name.into(), partition_count, overrides: Default::default() };
            image.apply(&MetadataChange::Put(MetadataRecord::Topic(topic.into())));
        }
        let topology = topology(subtopologies);
        topology.check().unwrap();
        TopologySizes::new(&topology, &image)
    }

    fn missing(sizes: &TopologySizes) -> Vec<(&str, i32)> {
        sizes.missing_topics.iter().map(|topic| (&*topic.name, topic.partitions)).collect()
    }

    #[test]
    fn a_repartition_topic_takes_the_largest_count_upstream_even_around_a_loop() {
        let parts =
            vec![subtopology("a", "r1", ""), subtopology("r1 r2", "r3", "log"), subtopology("b r3", "r1 r2", "")];
        assert_eq!(missing(&sizes(parts, &[("a", 2), ("b", 5)])), [("log", 5), ("r1", 5), ("r2", 5), ("r3", 5)]);
    }

    #[test]
    fn a_joined_repartition_topic_takes_the_count_of_what_it_is_joined_with() {
        let parts = vec![subtopology("a", "r1", ""), joining_all(subtopology("b r1", "", "log"))];
        assert_eq!(missing(&sizes(parts.clone(), &[("a", 9), ("b", 3)])), [("log", 3), ("r1", 3)]);
        let ready = sizes(parts, &[("a", 9), ("b", 3), ("log", 3), ("r1", 3)]);
        assert_eq!(ready.problem, None);
        assert_eq!(Vec::from_iter(ready.task_counts.into_values()), [9, 3]);

        let mut join = joining_all(subtopology("r1 r2", "", ""));
        let mut parts = vec![subtopology("a", "r1", ""), subtopology("b", "r2", ""), join.clone()];
        assert_eq!(missing(&sizes(parts.clone(), &[("a", 9), ("b", 3)])), [("r1", 9), ("r2", 9)]);
        join.repartition_sources[1].partitions = 4;
        parts[2] = join;
        assert_eq!(missing(&sizes(parts, &[("a", 9), ("b", 3)])), [("r1", 4), ("r2", 4)]);
    }

    #[test]
    fn wrong_topics_leave_no_tasks_and_nothing_to_create() {
        let join = || vec![joining_all(subtopology("a b", "", "log"))];
        for (topics, detail) in [
            (&[("a", 2)][..], "Source topics are missing: b"),
            (&[("a", 2), ("b", 3)], "Joined topics must have the same partition count: a has 2, b has 3"),
            (&[("a", 2), ("b", 2), ("log", 1)], "The internal topic log has 1 partitions, and needs 2."),
            (&[("a", 20_001), ("b", 20_001)], "The topology has 20001 tasks, and may have 20000."),
        ] {
            let sizes = sizes(join(), topics);
            assert_eq!(sizes.problem.unwrap().detail, detail);
            assert!(sizes.task_counts.is_empty() && sizes.missing_topics.is_empty());
        }
    }

    #[test]
    fn a_topology_that_cannot_be_sized_or_is_too_large_is_invalid() {
        let mut stray_join = joining_all(subtopology("a", "", ""));
        stray_join.copartition_groups[0].source_topics.push(-1);
        let chain = (0..5000).map(|link| subtopology(&format!("a r{link}"), &format!("r{}", (link + 1) % 5000), ""));
        for (parts, problem) in [
            (vec![subtopology("", "", "")], "reads no topic"),
            (vec![subtopology("a r1", "", "")], "reach the repartition topic r1"),
            (vec![subtopology("r1", "r2", ""), subtopology("r2", "r1", "")], "reach the repartition topic r1"),
            (vec![subtopology("a", "", ""), subtopology("a", "", "")], "Two subtopologies read a"),
            (vec![stray_join], "a topic that it does not read"),
            (chain.collect(), "may take 786432"),
        ] {
            let error = topology(parts).check().unwrap_err();
            assert_eq!(error.code(), ErrorCode::StreamsInvalidTopology);
            assert!(error.to_string().contains(problem), "{error}");
        }
    }
}
