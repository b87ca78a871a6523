//! What a run is asked to do, which is the first line of its history.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::Node;
use crate::history::HistoryEvent;
use crate::nemesis::{Combination, Target};
use crate::workloads::{WORKLOADS, Workload, WorkloadTopic};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    pub system: System,
    pub nodes: usize,
    pub replicas: usize,
    pub seconds: u64,
    pub seed: u32,
    /// With none, all that stay within what the settings promise.
    pub faults: Vec<Combination>,
    pub targets: Vec<Target>,
    pub workloads: Vec<String>,
    pub acks: Acks,
    /// Whether `flush.messages` is 1.
    pub durable: bool,
    /// Whether Floodmark may acknowledge what it has not synced. Kafka always may.
    #[serde(default = "default_write_caching")]
    pub write_caching: bool,
    pub unclean: bool,
    pub settings: Vec<String>,
    pub loopback: bool,
}

/// A history that does not say is of a release which had no other mode.
fn default_write_caching() -> bool {
    true
}

impl HistoryEvent for Setup {
    const KIND: &str = "setup";
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum System {
    Floodmark,
    Kafka,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Acks {
    #[serde(rename = "all")]
    All,
    #[serde(rename = "1")]
    #[value(name = "1")]
    Leader,
}

impl Setup {
    pub fn node_ids(&self) -> RangeInclusive<Node> {
        1..=self.nodes as Node
    }

    /// Whether what acks=all has acknowledged is promised to survive a power cut.
    pub fn flushes_before_acknowledging(&self) -> bool {
        self.durable || self.system == System::Floodmark && !self.write_caching
    }

    pub fn min_isr(&self) -> usize {
        self.replicas / 2 + 1
    }

    /// Whether `side` holds enough of a partition's `replicas` to commit without the rest.
    pub fn has_min_isr_within(&self, side: &[Node], replicas: &[Node]) -> bool {
        replicas.iter().filter(|replica| side.contains(replica)).count() >= self.min_isr()
    }

    pub fn chosen_workloads(&self) -> impl Iterator<Item = &'static Workload> {
        WORKLOADS.iter().copied().filter(|workload| self.workloads.iter().any(|name| name == workload.name))
    }

    /// The topic and index of a partition that takes records, by its name.
    pub(crate) fn find_partition(&self, name: &str) -> Option<(&'static WorkloadTopic, i32)> {
        let (topic, index) = name.rsplit_once('-')?;
        Some((self.topics().find(|each| each.name == topic)?, index.parse().ok()?))
    }

    /// Whether `side` alone is sure to have all that a write to `partition` takes.
    pub(crate) fn can_serve(&self, side: &[Node], partition: &str, replicas: &[Node]) -> bool {
        self.has_min_isr_within(side, replicas) && !crate::workloads::is_transactional(partition)
    }

    /// The topics that take records.
    pub(crate) fn topics(&self) -> impl Iterator<Item = &'static WorkloadTopic> {
        self.chosen_workloads().flat_map(|workload| workload.topics)
    }

    /// How long a majority may take to serve again. It is well above each system's longest failure detection.
    pub fn recovery_timeout(&self) -> Duration {
        Duration::from_secs(if self.system == System::Kafka { 60 } else { 15 })
    }

    /// The command that makes the same run.
    pub fn command_line(&self) -> String {
        let Self { nodes, seconds, seed, .. } = self;
        let mut words =
            vec![format!("cargo run --release -p jepsen -- --nodes {nodes} --seconds {seconds} --seed {seed}")];
        let unusual = [
            (self.system != System::Floodmark, format!("--system {}", self.system)),
            (self.replicas != 3, format!("--replicas {}", self.replicas)),
            (!self.faults.is_empty(), format!("--faults {}", join(&self.faults, ","))),
            (self.targets != Target::value_variants(), format!("--targets {}", join(&self.targets, ","))),
            (self.workloads.len() != WORKLOADS.len(), format!("--workloads {}", join(&self.workloads, ","))),
            (self.acks == Acks::Leader, "--acks 1".to_owned()),
            (self.durable, "--durable".to_owned()),
            (self.write_caching && self.system == System::Floodmark, "--write-caching".to_owned()),
            (self.unclean, "--unclean".to_owned()),
            (self.loopback, "--loopback".to_owned()),
        ];
        words.extend(unusual.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag)));
        words.extend(self.settings.iter().map(|setting| format!("--set '{}'", setting.replace('\'', r"'\''"))));
        words.join(" ")
    }
}

impl fmt::Display for System {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_flag_value(self, formatter)
    }
}

/// Writes a value as its flag takes it.
pub(crate) fn write_flag_value(value: &impl ValueEnum, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
    value.to_possible_value().map_or(Ok(()), |value| formatter.pad(value.get_name()))
}

pub(crate) fn join(items: impl IntoIterator<Item: ToString>, joint: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(joint)
}
