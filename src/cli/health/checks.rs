//! The checks of `floodmark health`, each of which adds the problems that it finds to a list.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use floodmark_client::{Client, PartitionInfo, QuorumDescription, QuorumReplica, TopicPartition};
use floodmark_config::table::MIN_INSYNC_REPLICAS;
use floodmark_config::{default_min_isr, default_replication_factor};
use floodmark_metadata::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use floodmark_wire::{NodeId, StorageFinding};
use futures_util::future::join_all;
use serde::Serialize;
use tokio::time::timeout;

use crate::cli::output::{format_count, format_size};
use crate::cli::reassignment::PartitionMove;
use crate::cli::reassignment::throttle::find_topics_throttled_for_reassignment;
use crate::cli::snapshot::ClusterSnapshot;

/// If the controller does not respond within this time, the cluster is reported as having none.
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(5);
/// A voter that the quorum's leader has not heard from for longer than this is reported as silent.
const MAX_VOTER_SILENCE_MS: i64 = 1000;
const MIN_FREE_DISK_PERCENT: u64 = 5;
/// How many partitions a problem's message lists as examples.
const MAX_PARTITIONS_NAMED: usize = 5;

/// One problem found. `--json` prints it in its serialized form.
#[derive(Serialize)]
pub struct HealthProblem {
    /// A stable identifier for scripts, such as `broker_down`.
    kind: String,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<NodeId>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    partitions: Vec<TopicPartition>,
}

/// What is known about the cluster, and the problems found so far.
struct HealthCheck {
    snapshot: ClusterSnapshot,
    /// `None` if no controller responded.
    quorum: Option<QuorumDescription>,
    /// Each topic's `min.insync.replicas`. A topic that is missing here uses the default for each partition's replica
    /// count.
    min_isr_by_topic: BTreeMap<String, usize>,
    problems: Vec<HealthProblem>,
}

/// The outcome of checking a cluster once.
pub struct HealthReport {
    pub problems: Vec<HealthProblem>,
    /// The cluster's size, such as `3 brokers and 12 partitions`.
    pub summary: String,
}

/// Finds what is wrong with the cluster or, with `restart`, what would go wrong without that node.
pub async fn check_health(client: &Client, restart: Option<NodeId>) -> Result<HealthReport> {
    let mut check = HealthCheck::start(client).await?;
    match restart {
        Some(node) => check.check_restart(node)?,
        None => {
            check.check_nodes();
            check.check_partitions();
            check.check_storage(client).await;
            check.check_internal_topics();
            check.check_throttles(client).await?;
        }
    }
    Ok(HealthReport { summary: summarize(&check.snapshot), problems: check.problems })
}

fn summarize(snapshot: &ClusterSnapshot) -> String {
    let brokers = format_count(snapshot.brokers.len(), "broker");
    let partitions = format_count(snapshot.partitions.len(), "partition");
    match PartitionMove::all_in_progress(snapshot).len() {
        0 => format!("{brokers} and {partitions}"),
        moving => format!("{brokers} and {partitions}, with {moving} being reassigned"),
    }
}

impl HealthCheck {
    async fn start(client: &Client) -> Result<Self> {
        // Any failure here is reported below as a missing controller.
        let quorum = timeout(CONTROLLER_TIMEOUT, client.describe_quorum()).await.ok().and_then(Result::ok);
        let snapshot = if quorum.is_some() {
            ClusterSnapshot::fetch(client).await?
        } else {
            ClusterSnapshot::fetch_without_reassignments(client).await?
        };
        let settings =
            client.describe_topic_settings(&snapshot.topic_names(), &[MIN_INSYNC_REPLICAS.setting.name]).await?;
        // The default of `min.insync.replicas` depends on a partition's replica count. A topic describes it as 2 if
        // that holds for its largest partitions, so such topics are left out, and `min_isr` computes the value for each
        // partition.
        let min_isr = settings
            .into_iter()
            .filter(|(_, described)| {
                !described.iter().any(|setting| setting.source == "default" && setting.value.as_deref() == Some("2"))
            })
            .filter_map(|(topic, described)| Some((topic, described.first()?.value.as_ref()?.parse().ok()?)));
        let mut check = Self { min_isr_by_topic: min_isr.collect(), snapshot, quorum, problems: Vec::new() };
        if check.quorum.is_none() {
            let message =
                "No controller answers, so nothing can fail over. A majority of the voters must be running.".to_owned();
            check.problems.push(HealthProblem::new("no_controller", None, message));
        }
        Ok(check)
    }

    /// Reports brokers that are down, silent voters, and log directories that have failed or are nearly full.
    fn check_nodes(&mut self) {
        let mut report = |kind, node, message| self.problems.push(HealthProblem::new(kind, Some(node), message));
        for &id in self.snapshot.brokers.keys().filter(|&&id| self.snapshot.is_down(id)) {
            report("broker_down", id, format!("Broker {id} is down."));
        }
        for &QuorumReplica { node, .. } in
            self.quorum.iter().flat_map(|quorum| &quorum.voters).filter(|voter| !is_responsive(voter))
        {
            report("voter_silent", node, format!("Voter {node} does not answer the controller."));
        }
        for (&id, directory) in
            self.snapshot.log_dirs.iter().flat_map(|(id, dirs)| dirs.iter().map(move |dir| (id, dir)))
        {
            let path = directory.path.escape_debug();
            if directory.has_failed {
                report("directory_failed", id, format!("The directory {path} of broker {id} has failed."));
            } else if let Some((free, _)) =
                directory.usable_and_total_bytes.filter(|&(free, total)| free < total / 100 * MIN_FREE_DISK_PERCENT)
            {
                report(
                    "disk_nearly_full",
                    id,
                    format!("The directory {path} of broker {id} has only {} free.", format_size(free)),
                );
            }
        }
    }

    /// Reports partitions that have no leader, are under `min.insync.replicas`, or are under-replicated. Each is
    /// reported only under the worst of these that applies.
    fn check_partitions(&mut self) {
        let worst_problem = |check: &Self, topic_partition: &TopicPartition, info: &PartitionInfo| {
            let in_sync = info.in_sync_replicas.len();
            if info.leader.is_none() {
                Some("no_leader")
            } else if in_sync < check.min_isr(topic_partition, info) {
                Some("under_min_isr")
            } else if in_sync + check.adding_replica_count(topic_partition) < info.replicas.len() {
                Some("under_replicated")
            } else {
                None
            }
        };
        let kinds = [
            ("no_leader", "without a leader (`floodmark topics describe` shows which brokers each waits for)"),
            ("under_min_isr", "under min.insync.replicas, refusing acks=all"),
            ("under_replicated", "with a replica out of sync"),
        ];
        for (kind, description) in kinds {
            self.report_partitions(kind, description, |check, topic_partition, info| {
                worst_problem(check, topic_partition, info) == Some(kind)
            });
        }
    }

    /// Reports the problems that each live broker has found in its stored data.
    async fn check_storage(&mut self, client: &Client) {
        let fetch_findings = async |&broker: &NodeId| (broker, client.fetch_storage_findings(broker).await);
        for (broker, result) in join_all(self.snapshot.log_dirs.keys().map(fetch_findings)).await {
            let findings = match result {
                Ok(findings) => findings,
                Err(error) => {
                    let message = format!("Broker {broker} did not report the state of its stored data: {error}.");
                    self.problems.push(HealthProblem::new("storage_unknown", Some(broker), message));
                    continue;
                }
            };
            for StorageFinding { kind, message, partition } in findings {
                let partitions = Vec::from_iter(partition.map(|(topic, index)| TopicPartition::new(&topic, index)));
                self.problems.push(HealthProblem { partitions, ..HealthProblem::new(&kind, Some(broker), message) });
            }
        }
    }

    /// Reports internal topics with too few replicas. All groups and transactions depend on them, so the loss of one
    /// disk must not lose one of their partitions.
    fn check_internal_topics(&mut self) {
        let wanted = default_replication_factor(self.snapshot.brokers.len());
        for topic in [OFFSETS_TOPIC, TRANSACTIONS_TOPIC] {
            let is_being_reassigned =
                self.snapshot.reassignments.keys().any(|topic_partition| topic_partition.topic == topic);
            let remedy = if is_being_reassigned {
                "more are being copied".to_owned()
            } else {
                format!("`floodmark topics alter {topic} --replication-factor {wanted}` adds them")
            };
            let description = format!("of {topic} with fewer than {wanted} replicas ({remedy})");
            self.report_partitions("internal_topic_short_of_replicas", &description, |check, topic_partition, info| {
                topic_partition.topic == topic
                    && info.replicas.len() < wanted + check.adding_replica_count(topic_partition)
            });
        }
    }

    /// Reports throttles left behind by a finished reassignment. They would slow down every later recovery.
    async fn check_throttles(&mut self, client: &Client) -> Result<()> {
        if self.quorum.is_some() && self.snapshot.is_nothing_moving() {
            for topic in find_topics_throttled_for_reassignment(client, &self.snapshot).await? {
                let message = format!(
                    "The topic {topic} is still throttled; `floodmark reassign verify` with its plan removes that."
                );
                self.problems.push(HealthProblem::new("throttle_left", None, message));
            }
        }
        Ok(())
    }

    /// Reports whether stopping `node` would cost the quorum its majority, or stop acks=all writes to a partition.
    fn check_restart(&mut self, node: NodeId) -> Result<()> {
        if let Some(QuorumDescription { voters, observers, .. }) = &self.quorum {
            let is_known = self.snapshot.brokers.contains_key(&node)
                || voters.iter().chain(observers).any(|member| member.node == node);
            ensure!(is_known, "there is no node {node}");
            let remaining = voters.iter().filter(|voter| voter.node != node && is_responsive(voter)).count();
            if 2 * remaining <= voters.len() {
                let message = format!(
                    "The quorum would have {remaining} of {}, which is not a majority.",
                    format_count(voters.len(), "voter")
                );
                self.problems.push(HealthProblem::new("would_lose_quorum", Some(node), message));
            }
        }
        let description = "would have fewer replicas in sync than min.insync.replicas, or none";
        self.report_partitions("would_stop_writes", description, |check, topic_partition, info| {
            let others = info.in_sync_replicas.iter().filter(|&&id| id != node && !check.snapshot.is_down(id));
            info.in_sync_replicas.contains(&node) && others.count() < check.min_isr(topic_partition, info)
        });
        Ok(())
    }

    /// How many replicas a reassignment is adding to the partition. They are not expected to be in sync yet.
    fn adding_replica_count(&self, topic_partition: &TopicPartition) -> usize {
        self.snapshot.reassignments.get(topic_partition).map_or(0, |ongoing| ongoing.adding_replicas.len())
    }

    /// The partition's effective `min.insync.replicas`, which is never more than its replica count.
    fn min_isr(&self, topic_partition: &TopicPartition, info: &PartitionInfo) -> usize {
        let replicas = info.replicas.len().saturating_sub(self.adding_replica_count(topic_partition));
        self.min_isr_by_topic
            .get(&topic_partition.topic)
            .copied()
            .unwrap_or(default_min_isr(replicas) as usize)
            .min(replicas)
    }

    /// Reports one problem for all partitions that are affected, if there are any. In the message, `description`
    /// follows the number of partitions.
    fn report_partitions(
        &mut self,
        kind: &'static str,
        description: &str,
        is_affected: impl Fn(&Self, &TopicPartition, &PartitionInfo) -> bool,
    ) {
        let affected =
            self.snapshot.partitions.iter().filter(|(topic_partition, info)| is_affected(self, topic_partition, info));
        let partitions = Vec::from_iter(affected.map(|(topic_partition, _)| topic_partition.clone()));
        if !partitions.is_empty() {
            let examples = Vec::from_iter(partitions.iter().take(MAX_PARTITIONS_NAMED).map(TopicPartition::to_string));
            let has_more = partitions.len() > MAX_PARTITIONS_NAMED;
            let message = format!(
                "{} {description}: {}{}.",
                format_count(partitions.len(), "partition"),
                examples.join(", "),
                if has_more { " and more" } else { "" }
            );
            self.problems.push(HealthProblem { partitions, ..HealthProblem::new(kind, None, message) });
        }
    }
}

impl HealthProblem {
    fn new(kind: &str, node: Option<NodeId>, message: String) -> Self {
        Self { kind: kind.to_owned(), message, node, partitions: Vec::new() }
    }
}

fn is_responsive(voter: &QuorumReplica) -> bool {
    voter.silence_ms.is_some_and(|ms| ms <= MAX_VOTER_SILENCE_MS)
}
