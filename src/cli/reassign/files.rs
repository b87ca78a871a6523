//! Reading and writing the two JSON file formats of `kafka-reassign-partitions.sh`.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use floodmark_client::{LogDirDescription, TopicPartition};
use floodmark_wire::NodeId;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cli::reassignment::PartitionMove;
use crate::cli::settings::read_file;
use crate::cli::snapshot::ClusterSnapshot;

const MAX_FILE_BYTES: u64 = 256 << 20;
const VERSION: u32 = 1;
/// In `log_dirs`, this leaves the choice of directory to the broker.
const ANY_LOG_DIR: &str = "any";

/// The format of Kafka's `--topics-to-move-json-file`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TopicsFile {
    version: Option<u32>,
    topics: Vec<TopicsFileEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TopicsFileEntry {
    topic: String,
}

/// The format of Kafka's `--reassignment-json-file`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PlanFile {
    version: Option<u32>,
    partitions: Vec<PlanFileEntry>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct PlanFileEntry {
    topic: String,
    partition: i32,
    replicas: Vec<NodeId>,
    /// The log directory of each replica, in the order of `replicas`.
    #[serde(skip_serializing_if = "Option::is_none")]
    log_dirs: Option<Vec<String>>,
}

pub fn read_topics(path: &Path) -> Result<Vec<String>> {
    let TopicsFile { topics, .. } = read_json_file(path, "a list of topics", |file: &TopicsFile| file.version)?;
    ensure!(!topics.is_empty(), "{} lists no topic", path.display());
    Ok(topics.into_iter().map(|entry| entry.topic).collect())
}

/// Reads and validates a plan. Returns a move for every partition in the file, including those that are already in
/// place.
pub fn read_plan(path: &Path, snapshot: &ClusterSnapshot) -> Result<Vec<PartitionMove>> {
    let PlanFile { partitions, .. } = read_json_file(path, "a reassignment", |file: &PlanFile| file.version)?;
    let mut seen = BTreeSet::new();
    ensure!(!partitions.is_empty(), "{} lists no partition", path.display());
    let checked = partitions.into_iter().map(|PlanFileEntry { topic, partition, replicas, log_dirs }| {
        let topic_partition = TopicPartition { topic, partition };
        let unknown = || format!("there is no partition {partition} of a topic {:?}", topic_partition.topic);
        let current = PartitionMove::current(&topic_partition, snapshot).with_context(unknown)?;
        let directories = log_dirs.unwrap_or_else(|| vec![ANY_LOG_DIR.to_owned(); replicas.len()]);
        ensure!(seen.insert(topic_partition.clone()), "{topic_partition} is listed twice");
        ensure!(
            !replicas.is_empty() && BTreeSet::from_iter(&replicas).len() == replicas.len(),
            "{topic_partition} needs one or more replicas, each named once"
        );
        ensure!(
            directories.len() == replicas.len(),
            "{topic_partition} has {} replicas and {} log_dirs",
            replicas.len(),
            directories.len()
        );
        let mut directories =
            Vec::from_iter(replicas.iter().copied().zip(directories).filter(|(_, path)| path != ANY_LOG_DIR));
        for (broker, path) in &directories {
            let has_path = |log_dirs: &Vec<LogDirDescription>| {
                log_dirs.iter().any(|log_dir| Path::new(&log_dir.path) == Path::new(path))
            };
            ensure!(snapshot.log_dirs.get(broker).is_none_or(has_path), "broker {broker} has no directory {path:?}");
        }
        let is_current_dir = |(broker, path): &(NodeId, String)| {
            snapshot.current_log_dir(&topic_partition, *broker).map(Path::new) == Some(Path::new(path))
        };
        // Asking for a replica's current directory is unnecessary, unless that cancels a log directory move in
        // progress.
        directories.retain(|wanted| !is_current_dir(wanted) || !current.directories.is_empty());
        Ok(PartitionMove { to: replicas, directories, ..current })
    });
    checked.collect::<Result<_>>().with_context(|| path.display().to_string())
}

impl PlanFile {
    pub fn new<'a>(partitions: impl Iterator<Item = (&'a TopicPartition, &'a Vec<NodeId>)>) -> Self {
        let entry = |(topic_partition, replicas): (&TopicPartition, &Vec<NodeId>)| PlanFileEntry {
            topic: topic_partition.topic.clone(),
            partition: topic_partition.partition,
            replicas: replicas.clone(),
            log_dirs: None,
        };
        Self { version: Some(VERSION), partitions: partitions.map(entry).collect() }
    }
}

/// Reads a JSON file and checks its version. `what` describes the expected contents, for error messages.
fn read_json_file<T: DeserializeOwned>(path: &Path, what: &str, version: fn(&T) -> Option<u32>) -> Result<T> {
    let content = read_file(path, MAX_FILE_BYTES, what)?;
    let content = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&content);
    let file =
        serde_json::from_slice(content).with_context(|| format!("{} is not {what} in Kafka's JSON", path.display()))?;
    let version = version(&file).unwrap_or(VERSION);
    ensure!(version == VERSION, "{} has version {version}, but only version {VERSION} is supported", path.display());
    Ok(file)
}
