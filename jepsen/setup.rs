//! The parameters of a run, which are also the first line of its history.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::Node;
use crate::history::HistoryEvent;
use crate::nemesis::{Combination, Target};
use crate::workloads::{WORKLOADS, Workload, WorkloadTopic};

/// The parameters of one run. The flags in [`Options`](crate::options::Options) describe the fields.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    pub system: System,
    pub nodes: usize,
    pub replicas: usize,
    pub seconds: u64,
    pub seed: u32,
    /// The rounds to run. If this is empty, the run uses every fault that the system promises to survive.
    pub faults: Vec<Combination>,
    pub targets: Vec<Target>,
    pub workloads: Vec<String>,
    pub acks: Acks,
    /// Whether `flush.messages` is 1.
    pub durable: bool,
    /// Whether Floodmark may acknowledge what it has not flushed. Kafka always may.
    #[serde(default = "default_write_caching")]
    pub write_caching: bool,
    pub unclean: bool,
    pub settings: Vec<String>,
    pub loopback: bool,
}

/// A history without the `write_caching` key is from a release that always cached writes.
fn default_write_caching() -> bool {
    true
}

impl HistoryEvent for Setup {
    const KIND: &str = "setup";
}

/// The broker under test.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum System {
    Floodmark,
    Kafka,
}

/// The producers' `acks` setting.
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

    /// Whether a record acknowledged with acks=all is promised to survive a power loss.
    pub fn flushes_before_acknowledging(&self) -> bool {
        self.durable || (self.system == System::Floodmark && !self.write_caching)
    }

    pub fn min_isr(&self) -> usize {
        self.replicas / 2 + 1
    }

    /// Whether the nodes in `side` include enough of a partition's `replicas` to commit without the other nodes.
    pub fn has_min_isr_within(&self, side: &[Node], replicas: &[Node]) -> bool {
        replicas.iter().filter(|replica| side.contains(replica)).count() >= self.min_isr()
    }

    pub fn chosen_workloads(&self) -> impl Iterator<Item = &'static Workload> {
        WORKLOADS.iter().copied().filter(|workload| self.workloads.iter().any(|name| name == workload.name))
    }

    /// Splits the name of a workload's partition, such as `queue-0`, into its topic and index.
    pub(crate) fn find_partition(&self, name: &str) -> Option<(&'static WorkloadTopic, i32)> {
        let (topic, index) = name.rsplit_once('-')?;
        let topic = self.topics().find(|candidate| candidate.name == topic)?;
        Some((topic, index.parse().ok()?))
    }

    /// Whether the nodes in `side` are sure to be able to take a write to `partition` without the other nodes.
    pub(crate) fn can_serve(&self, side: &[Node], partition: &str, replicas: &[Node]) -> bool {
        self.has_min_isr_within(side, replicas) && !crate::workloads::is_transactional(partition)
    }

    /// The topics that the chosen workloads list, which exist for the whole run.
    pub(crate) fn topics(&self) -> impl Iterator<Item = &'static WorkloadTopic> {
        self.chosen_workloads().flat_map(|workload| workload.topics)
    }

    /// How long a majority may take to serve again after a fault begins. This is well above the longest time that each
    /// system takes to detect a failure.
    pub fn recovery_timeout(&self) -> Duration {
        Duration::from_secs(if self.system == System::Kafka { 60 } else { 15 })
    }

    /// The command line that makes a run with this setup.
    pub fn command_line(&self) -> String {
        let Self { nodes, seconds, seed, .. } = self;
        let profile = if crate::programs::own_profile() == "dist" { "--profile dist" } else { "--release" };
        let mut words =
            vec![format!("cargo run {profile} -p jepsen -- --nodes {nodes} --seconds {seconds} --seed {seed}")];
        let optional_flags = [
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
        for (is_set, flag) in optional_flags {
            if is_set {
                words.push(flag);
            }
        }
        for setting in &self.settings {
            words.push(format!("--set '{}'", setting.replace('\'', r"'\''")));
        }
        words.join(" ")
    }
}

impl fmt::Display for System {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_flag_value(self, formatter)
    }
}

/// Writes `value` as it is spelled on the command line.
pub(crate) fn write_flag_value(value: &impl ValueEnum, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
    value.to_possible_value().map_or(Ok(()), |value| formatter.pad(value.get_name()))
}

pub(crate) fn join(items: impl IntoIterator<Item: ToString>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}
