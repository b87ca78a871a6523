//! The two JSON files of `kafka-reassign-partitions.sh`.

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
/// In place of a directory, this leaves the choice to the broker.
const ANY_LOG_DIR: &str = "any";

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
    #[serde(skip_serializing_if = "Option::is_none")]
    log_dirs: Option<Vec<String>>,
}

pub fn read_topics(path: &Path) -> Result<Vec<String>> {
    let TopicsFile { topics, .. } = read_json_file(path, "a list of topics", |file: &TopicsFile| file.version)?;
    ensure!(!topics.is_empty(), "{} lists no topic", path.display());
    Ok(topics.into_iter().map(|entry| entry.topic).collect())
}

/// Every partition of the file, whether or not it is where that says.
pub fn read_plan(path: &Path, survey: &ClusterSnapshot) -> Result<Vec<PartitionMove>> {
    let (PlanFile { partitions, .. }, mut seen) =
        (read_json_file(path, "a reassignment", |file: &PlanFile| file.version)?, BTreeSet::new());
    ensure!(!partitions.is_empty(), "{} lists no partition", path.display());
    let checked = partitions.into_iter().map(|PlanFileEntry { topic, partition, replicas, log_dirs }| {
        let place = TopicPartition { topic, partition };
        let unknown = || format!("there is no partition {partition} of a topic {:?}", place.topic);
        let current = PartitionMove::current(&place, survey).with_context(unknown)?;
        let directories = log_dirs.unwrap_or_else(|| vec![ANY_LOG_DIR.to_owned(); replicas.len()]);
        ensure!(seen.insert(place.clone()), "{place} is listed twice");
        ensure!(
            !replicas.is_empty() && BTreeSet::from_iter(&replicas).len() == replicas.len(),
            "{place} needs one or more replicas, each named once"
        );
        ensure!(
            directories.len() == replicas.len(),
            "{place} has {} replicas and {} log_dirs",
            replicas.len(),
            directories.len()
        );
        let mut directories =
            Vec::from_iter(replicas.iter().copied().zip(directories).filter(|(_, path)| path != ANY_LOG_DIR));
        for (broker, path) in &directories {
            let has_it = |all: &Vec<LogDirDescription>| all.iter().any(|each| Path::new(&each.path) == Path::new(path));
            ensure!(survey.log_dirs.get(broker).is_none_or(has_it), "broker {broker} has no directory {path:?}");
        }
        let is_there = |(broker, path): &(NodeId, String)| {
            survey.current_log_dir(&place, *broker).map(Path::new) == Some(Path::new(path))
        };
        directories.retain(|wanted| !is_there(wanted) || !current.directories.is_empty());
        Ok(PartitionMove { to: replicas, directories, ..current })
    });
    checked.collect::<Result<_>>().with_context(|| path.display().to_string())
}

impl PlanFile {
    pub fn new<'a>(partitions: impl Iterator<Item = (&'a TopicPartition, &'a Vec<NodeId>)>) -> Self {
        let entry = |(place, replicas): (&TopicPartition, &Vec<NodeId>)| PlanFileEntry {
            topic: place.topic.clone(),
            partition: place.partition,
            replicas: replicas.clone(),
            log_dirs: None,
        };
        Self { version: Some(VERSION), partitions: partitions.map(entry).collect() }
    }
}

fn read_json_file<T: DeserializeOwned>(path: &Path, what: &str, version: fn(&T) -> Option<u32>) -> Result<T> {
    let content = read_file(path, MAX_FILE_BYTES, what)?;
    let content = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&content);
    let file =
        serde_json::from_slice(content).with_context(|| format!("{} is not {what} in Kafka's JSON", path.display()))?;
    let version = version(&file).unwrap_or(VERSION);
    ensure!(version == VERSION, "{} has version {version}, and there is only {VERSION}", path.display());
    Ok(file)
}
