//! Gathers the facts for `floodmark health` through Kafka's protocol, and has them judged as the console does.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use floodmark_client::{Client, LogDirDescription, PartitionInfo, QuorumDescription, QuorumReplica, TopicPartition};
use floodmark_config::default_min_isr;
use floodmark_config::table::MIN_INSYNC_REPLICAS;
use floodmark_inspection::{
    BrokerFacts, ClusterFacts, DirectoryView, HealthProblem, OperatorQuery, PartitionFacts, is_voter_responsive,
};
use floodmark_wire::NodeId;
use futures_util::future::join_all;
use tokio::time::timeout;

use crate::cli::operator_query;
use crate::cli::output::format_count;
use crate::cli::reassignment::PartitionMove;
use crate::cli::reassignment::throttle::find_topics_throttled_for_reassignment;
use crate::cli::snapshot::ClusterSnapshot;

/// If the controller does not respond within this time, the cluster is reported as having none.
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(5);

/// What is known about the cluster.
struct HealthCheck {
    snapshot: ClusterSnapshot,
    /// `None` if no controller responded.
    quorum: Option<QuorumDescription>,
    /// Each topic's `min.insync.replicas`. A topic that is missing here uses the default for each partition's replica
    /// count.
    min_isr_by_topic: BTreeMap<String, usize>,
}

/// The outcome of checking a cluster once.
pub struct HealthReport {
    pub problems: Vec<HealthProblem>,
    /// The cluster's size, such as `3 brokers and 12 partitions`.
    pub summary: String,
}

/// Finds what is wrong with the cluster or, with `restart`, what would go wrong without that node.
pub async fn check_health(client: &Client, restart: Option<NodeId>) -> Result<HealthReport> {
    let check = HealthCheck::start(client).await?;
    let problems = match restart {
        Some(node) => check.find_restart_problems(node)?,
        None => check.gather_facts(client).await?.find_problems(check.partition_facts()),
    };
    Ok(HealthReport { summary: summarize(&check.snapshot), problems })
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
        // that holds for its largest partitions, so such topics are left out, and `facts_of` computes the value for each
        // partition.
        let min_isr = settings
            .into_iter()
            .filter(|(_, described)| {
                !described.iter().any(|setting| setting.source == "default" && setting.value.as_deref() == Some("2"))
            })
            .filter_map(|(topic, described)| Some((topic, described.first()?.value.as_ref()?.parse().ok()?)));
        Ok(Self { min_isr_by_topic: min_isr.collect(), snapshot, quorum })
    }

    async fn gather_facts(&self, client: &Client) -> Result<ClusterFacts> {
        let facts_of = async |&broker: &NodeId| (broker, self.gather_broker_facts(client, broker).await);
        let brokers = join_all(self.snapshot.brokers.keys().map(facts_of)).await;
        let throttled_topics = if self.quorum.is_some() && self.snapshot.is_nothing_moving() {
            find_topics_throttled_for_reassignment(client, &self.snapshot).await?
        } else {
            Vec::new()
        };
        Ok(ClusterFacts { brokers: brokers.into_iter().collect(), voters: self.voter_silences(), throttled_topics })
    }

    async fn gather_broker_facts(&self, client: &Client, broker: NodeId) -> BrokerFacts {
        let Some(directories) = self.snapshot.log_dirs.get(&broker) else { return BrokerFacts::Fenced };
        let view = |directory: &LogDirDescription| DirectoryView {
            path: directory.path.clone(),
            has_failed: directory.has_failed,
            space: directory.usable_and_total_bytes,
        };
        // Apache Kafka reports no problems with its stored data.
        let answer = operator_query::ask(client, Some(broker), &OperatorQuery::StorageProblems).await;
        let storage_problems = answer.map(Option::unwrap_or_default).map_err(|error| error.to_string());
        BrokerFacts::Answered { directories: directories.iter().map(view).collect(), storage_problems }
    }

    fn voter_silences(&self) -> Option<BTreeMap<NodeId, Option<Duration>>> {
        Some(self.quorum.as_ref()?.voters.iter().map(|voter| (voter.node, silence_of(voter))).collect())
    }

    /// Finds whether stopping `node` would cost the quorum its majority, or stop acks=all writes to a partition.
    fn find_restart_problems(&self, node: NodeId) -> Result<Vec<HealthProblem>> {
        let facts = ClusterFacts { voters: self.voter_silences(), ..ClusterFacts::default() };
        let mut problems = Vec::from_iter(facts.missing_controller());
        if let Some(QuorumDescription { voters, observers, .. }) = &self.quorum {
            let is_known = self.snapshot.brokers.contains_key(&node)
                || voters.iter().chain(observers).any(|member| member.node == node);
            ensure!(is_known, "there is no node {node}");
            let remaining =
                voters.iter().filter(|voter| voter.node != node && is_voter_responsive(silence_of(voter))).count();
            if 2 * remaining <= voters.len() {
                let message = format!(
                    "The quorum would have {remaining} of {}, which is not a majority.",
                    format_count(voters.len(), "voter")
                );
                problems.push(HealthProblem::new("would_lose_quorum", Some(node), message));
            }
        }
        let would_stop_writes = |partition: &PartitionFacts<'_>| {
            let others = partition.in_sync_replicas.iter().filter(|&&id| id != node && !self.snapshot.is_down(id));
            partition.in_sync_replicas.contains(&node) && others.count() < partition.min_isr
        };
        let affected = self.partition_facts().filter(would_stop_writes).map(|partition| partition.name());
        let description = "would have fewer replicas in sync than min.insync.replicas, or none";
        problems.extend(HealthProblem::of_partitions("would_stop_writes", description, affected.collect()));
        Ok(problems)
    }

    fn partition_facts(&self) -> impl Iterator<Item = PartitionFacts<'_>> {
        self.snapshot.partitions.iter().map(|(topic_partition, info)| self.facts_of(topic_partition, info))
    }

    fn facts_of<'a>(&self, topic_partition: &'a TopicPartition, info: &'a PartitionInfo) -> PartitionFacts<'a> {
        let reassignment = self.snapshot.reassignments.get(topic_partition);
        let adding_count = reassignment.map_or(0, |ongoing| ongoing.adding_replicas.len());
        let replication_factor = info.replicas.len().saturating_sub(adding_count);
        let configured_min_isr = self.min_isr_by_topic.get(&topic_partition.topic).copied();
        PartitionFacts {
            topic: &topic_partition.topic,
            index: topic_partition.partition,
            leader: info.leader,
            in_sync_replicas: &info.in_sync_replicas,
            replication_factor,
            min_isr: configured_min_isr.unwrap_or(default_min_isr(replication_factor) as usize).min(replication_factor),
            is_reassigning: reassignment.is_some(),
        }
    }
}

fn silence_of(voter: &QuorumReplica) -> Option<Duration> {
    voter.silence_ms.map(|ms| Duration::from_millis(ms.max(0) as u64))
}
