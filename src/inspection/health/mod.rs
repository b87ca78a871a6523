//! The one judgement of a cluster's health. `floodmark health`, the console and the metrics each gather the same facts,
//! and pass them to [`ClusterFacts::find_problems`].

mod dead_letters;
mod observe;
mod partition_counts;
mod storage_findings;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use floodmark_config::default_replication_factor;
use floodmark_metadata::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use floodmark_wire::NodeId;
use serde::{Deserialize, Serialize};

pub use observe::ObservedCluster;
pub use partition_counts::{Liveness, PartitionCounts, PartitionFacts};

use crate::DirectoryView;

/// A voter that the controller has not heard from for longer than this counts as silent.
const MAX_VOTER_SILENCE: Duration = Duration::from_secs(1);
const MIN_FREE_DISK_PERCENT: u64 = 5;
/// How many partitions a problem's message lists as examples.
const MAX_PARTITIONS_NAMED: usize = 5;

/// What an observer has found out about the nodes.
#[derive(Default)]
pub struct ClusterFacts {
    /// Every registered broker.
    pub brokers: BTreeMap<NodeId, BrokerFacts>,
    /// How long ago the controller has heard from each voter, if ever. `None` if no controller answers.
    pub voters: Option<BTreeMap<NodeId, Option<Duration>>>,
    /// The topics that have a reassignment's throttle, although nothing is moving.
    pub throttled_topics: Vec<String>,
}

pub enum BrokerFacts {
    /// The metadata says that the broker is out of service.
    Fenced,
    /// The metadata says that the broker is active, but it has not answered.
    Unreachable,
    /// The metadata says that the broker is active, and the observer has no way to ask it.
    NotAsked,
    Answered {
        directories: Vec<DirectoryView>,
        /// What it has found wrong with its stored data and its dead letters, or why it has not said.
        storage_problems: Result<Vec<HealthProblem>, String>,
    },
}

/// One thing that is wrong. `floodmark health --json` prints it in its serialized form.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HealthProblem {
    /// A stable name for scripts, such as `broker_down`.
    pub kind: String,
    /// What is wrong and what to do about it, in sentences.
    pub message: String,
    pub node: Option<NodeId>,
    pub partitions: Vec<(String, i32)>,
}

pub fn is_voter_responsive(silence: Option<Duration>) -> bool {
    silence.is_some_and(|silence| silence <= MAX_VOTER_SILENCE)
}

impl ClusterFacts {
    pub fn liveness(&self) -> Liveness {
        if self.voters.is_some() {
            Liveness::KeptByController
        } else if self.brokers.values().any(|broker| matches!(broker, BrokerFacts::NotAsked)) {
            Liveness::Unknown
        } else {
            let answered = self.brokers.iter().filter(|(_, broker)| matches!(broker, BrokerFacts::Answered { .. }));
            Liveness::Observed(answered.map(|(&id, _)| id).collect())
        }
    }

    /// The cluster is healthy if this finds nothing.
    pub fn find_problems<'a>(&self, partitions: impl Iterator<Item = PartitionFacts<'a>>) -> Vec<HealthProblem> {
        let mut problems = Vec::from_iter(self.missing_controller());
        for (&id, broker) in &self.brokers {
            problems.extend(broker.problems(id));
        }
        for (&id, _) in self.voters.iter().flatten().filter(|&(_, &silence)| !is_voter_responsive(silence)) {
            let message = format!("Voter {id} does not answer the controller.");
            problems.push(HealthProblem::new("voter_silent", Some(id), message));
        }
        problems.extend(self.partition_problems(partitions));
        for topic in &self.throttled_topics {
            let message = format!(
                "The topic {topic} is still throttled; `floodmark reassign verify` with its plan removes that."
            );
            problems.push(HealthProblem::new("throttle_left", None, message));
        }
        problems
    }

    pub fn missing_controller(&self) -> Option<HealthProblem> {
        let message = "No controller answers, so nothing can fail over. A majority of the voters must be running.";
        self.voters.is_none().then(|| HealthProblem::new("no_controller", None, message.to_owned()))
    }

    /// A partition is reported only under the worst state that applies.
    fn partition_problems<'a>(&self, partitions: impl Iterator<Item = PartitionFacts<'a>>) -> Vec<HealthProblem> {
        let liveness = self.liveness();
        let wanted_replicas = default_replication_factor(self.brokers.len());
        let mut troubled: [Vec<_>; 3] = Default::default();
        let mut short_of_replicas = BTreeMap::<_, Vec<_>>::new();
        let mut growing_topics = BTreeSet::new();
        for partition in partitions {
            let PartitionCounts { offline, under_min_isr, under_replicated, .. } = partition.judge(&liveness);
            if let Some(worst) = [offline, under_min_isr, under_replicated].iter().position(|&count| count > 0) {
                troubled[worst].push(partition.name());
            }
            // All groups and transactions depend on these, so the loss of one disk must not lose one of their partitions.
            if [OFFSETS_TOPIC, TRANSACTIONS_TOPIC].contains(&partition.topic) {
                growing_topics.extend(partition.is_reassigning.then_some(partition.topic));
                if partition.replication_factor < wanted_replicas {
                    short_of_replicas.entry(partition.topic).or_default().push(partition.name());
                }
            }
        }
        let kinds = [
            (
                "no_leader",
                "without a leader that is up (`floodmark topics describe` shows which brokers each waits for)",
            ),
            ("under_min_isr", "under min.insync.replicas, refusing acks=all"),
            ("under_replicated", "with a replica out of sync"),
        ];
        let mut problems = Vec::new();
        for ((kind, description), partitions) in kinds.into_iter().zip(troubled) {
            problems.extend(HealthProblem::of_partitions(kind, description, partitions));
        }
        for (topic, partitions) in short_of_replicas {
            let remedy = if growing_topics.contains(topic) {
                "more are being copied".to_owned()
            } else {
                format!("`floodmark topics alter {topic} --replication-factor {wanted_replicas}` adds them")
            };
            let description = format!("of {topic} with fewer than {wanted_replicas} replicas ({remedy})");
            problems.extend(HealthProblem::of_partitions("internal_topic_short_of_replicas", &description, partitions));
        }
        problems
    }
}

impl BrokerFacts {
    fn problems(&self, id: NodeId) -> Vec<HealthProblem> {
        let problem = |kind, message| HealthProblem::new(kind, Some(id), message);
        let (directories, storage_problems) = match self {
            Self::NotAsked => return Vec::new(),
            Self::Fenced => return vec![problem("broker_down", format!("Broker {id} is down."))],
            Self::Unreachable => {
                return vec![problem("broker_down", format!("Broker {id} is down, or cannot be reached from here."))];
            }
            Self::Answered { directories, storage_problems } => (directories, storage_problems),
        };
        let mut problems = Vec::new();
        for DirectoryView { path, has_failed, space } in directories {
            let directory = format!("The directory {} of broker {id}", path.escape_debug());
            if *has_failed {
                problems.push(problem("directory_failed", format!("{directory} has failed.")));
            } else if let Some((free, _)) = space.filter(|&(free, total)| free < total / 100 * MIN_FREE_DISK_PERCENT) {
                problems
                    .push(problem("disk_nearly_full", format!("{directory} has only {} MB free.", free / 1_000_000)));
            }
        }
        match storage_problems {
            Ok(found) => problems.extend_from_slice(found),
            Err(reason) => {
                let message = format!("Broker {id} did not report the state of its stored data: {reason}.");
                problems.push(problem("storage_unknown", message));
            }
        }
        problems
    }
}

impl HealthProblem {
    pub fn new(kind: &str, node: Option<NodeId>, message: String) -> Self {
        Self { kind: kind.to_owned(), message, node, partitions: Vec::new() }
    }

    /// One problem for all of `partitions`, if there are any. In the message, `description` follows their number.
    pub fn of_partitions(kind: &str, description: &str, partitions: Vec<(String, i32)>) -> Option<Self> {
        let noun = match partitions.len() {
            0 => return None,
            1 => "partition",
            _ => "partitions",
        };
        let examples = partitions.iter().take(MAX_PARTITIONS_NAMED);
        let examples = Vec::from_iter(examples.map(|(topic, index)| format!("{}-{index}", topic.escape_debug())));
        let more = if partitions.len() > MAX_PARTITIONS_NAMED { " and more" } else { "" };
        let message = format!("{} {noun} {description}: {}{more}.", partitions.len(), examples.join(", "));
        Some(Self { partitions, ..Self::new(kind, None, message) })
    }
}
