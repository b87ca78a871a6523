//! `floodmark health`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use floodmark_client::{Client, PartitionInfo, QuorumDescription, QuorumReplica, TopicPartition};
use floodmark_config::table::MIN_INSYNC_REPLICAS;
use floodmark_config::{default_min_isr, default_replication_factor};
use floodmark_metadata::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use floodmark_wire::{NodeId, StorageFinding};
use futures_util::future::join_all;
use serde::Serialize;
use serde_json::json;
use tokio::time::timeout;

use super::connect::ConnectionArgs;
use super::output::{format_count, format_size};
use super::reassignment::PartitionMove;
use super::reassignment::throttle::find_topics_throttled_for_reassignment;
use super::snapshot::ClusterSnapshot;
use super::{NegativeAnswer, parse_node_id};

/// A controller that has not answered in this long is taken to be missing.
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_VOTER_SILENCE_MS: i64 = 1000;
const MIN_FREE_DISK_PERCENT: u64 = 5;
/// How many partitions a sentence names.
const MAX_PARTITIONS_NAMED: usize = 5;

/// Say what is wrong with a cluster, or whether a node can be restarted. Exits with 0 for healthy or safe, and 3 if not.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark health\n  floodmark health --restart 2 && systemctl restart floodmark")]
pub struct HealthCommand {
    /// Ask only whether writes and the quorum would go on without this node
    #[arg(long, value_name = "NODE", value_parser = parse_node_id)]
    restart: Option<NodeId>,
    #[command(flatten)]
    connect: ConnectionArgs,
}

#[derive(Serialize)]
struct HealthProblem {
    kind: String,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<NodeId>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    partitions: Vec<TopicPartition>,
}

struct HealthCheck {
    snapshot: ClusterSnapshot,
    quorum: Option<QuorumDescription>,
    min_isr_by_topic: BTreeMap<String, usize>,
    problems: Vec<HealthProblem>,
}

impl HealthCommand {
    pub async fn run(self) -> Result<()> {
        let client = self.connect.connect().await?;
        let mut examination = HealthCheck::start(&client).await?;
        let (answer, yes, no) = match self.restart {
            Some(node) => {
                examination.check_restart(node)?;
                (
                    "safe_to_restart",
                    format!("Node {node} is safe to restart."),
                    format!("Node {node} is not safe to restart:"),
                )
            }
            None => {
                examination.check_nodes();
                examination.check_partitions();
                examination.check_storage(&client).await;
                examination.check_internal_topics();
                examination.check_throttles(&client).await?;
                let ClusterSnapshot { brokers, partitions, .. } = &examination.snapshot;
                let moving = PartitionMove::all_in_progress(&examination.snapshot);
                let [brokers, partitions] =
                    [format_count(brokers.len(), "broker"), format_count(partitions.len(), "partition")];
                (
                    "healthy",
                    format!("Healthy: {brokers} and {partitions}, of which {} are moving.", moving.len()),
                    "Not healthy:".to_owned(),
                )
            }
        };
        let problems = examination.problems;
        let text = if problems.is_empty() {
            yes
        } else {
            problems.iter().fold(no, |text, problem| text + "\n- " + &problem.message)
        };
        self.connect.print_result(&json!({ answer: problems.is_empty(), "problems": problems }), text)?;
        ensure!(problems.is_empty(), NegativeAnswer);
        Ok(())
    }
}

impl HealthCheck {
    async fn start(client: &Client) -> Result<Self> {
        let quorum = timeout(CONTROLLER_TIMEOUT, client.describe_quorum()).await.ok().and_then(Result::ok);
        let survey = if quorum.is_some() {
            ClusterSnapshot::fetch(client).await?
        } else {
            ClusterSnapshot::fetch_without_reassignments(client).await?
        };
        let settings =
            client.describe_topic_settings(&survey.topic_names(), &[MIN_INSYNC_REPLICAS.setting.name]).await?;
        // A default that is described as 2 is that of the topic's largest partitions. Each of the rest has its own.
        let min_isr = settings
            .into_iter()
            .filter(|(_, found)| {
                !found.iter().any(|each| each.source == "default" && each.value.as_deref() == Some("2"))
            })
            .filter_map(|(topic, found)| Some((topic, found.first()?.value.as_ref()?.parse().ok()?)));
        let mut examination =
            Self { min_isr_by_topic: min_isr.collect(), snapshot: survey, quorum, problems: Vec::new() };
        if examination.quorum.is_none() {
            let message =
                "No controller answers, so nothing can fail over. It takes a majority of the voters.".to_owned();
            examination.problems.push(HealthProblem::new("no_controller", None, message));
        }
        Ok(examination)
    }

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
            self.snapshot.log_dirs.iter().flat_map(|(id, all)| all.iter().map(move |each| (id, each)))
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

    fn check_partitions(&mut self) {
        let stage = |this: &Self, place: &TopicPartition, info: &PartitionInfo| {
            let added = this.snapshot.reassignments.get(place).map_or(0, |moving| moving.adding_replicas.len());
            let is_whole = info.in_sync_replicas.len() + added >= info.replicas.len();
            [info.leader.is_none(), info.in_sync_replicas.len() < this.min_isr(place, info), !is_whole]
                .iter()
                .position(|&is_so| is_so)
        };
        let stages = [
            ("no_leader", "without a leader (`floodmark topics describe` says whom each waits for)"),
            ("under_min_isr", "under min.insync.replicas, refusing acks=all"),
            ("under_replicated", "with a replica out of sync"),
        ];
        for (at, (kind, what)) in stages.into_iter().enumerate() {
            self.report_partitions(kind, what, |this, place, info| stage(this, place, info) == Some(at));
        }
    }

    async fn check_storage(&mut self, client: &Client) {
        let ask = async |&broker: &NodeId| (broker, client.fetch_storage_findings(broker).await);
        for (broker, answer) in join_all(self.snapshot.log_dirs.keys().map(ask)).await {
            let findings = match answer {
                Ok(findings) => findings,
                Err(error) => {
                    let message = format!("Broker {broker} does not say how its stored data is: {error}.");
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

    /// Every group or every transaction depends on these, so one lost disk must not take a partition of them.
    fn check_internal_topics(&mut self) {
        let wanted = default_replication_factor(self.snapshot.brokers.len());
        for topic in [OFFSETS_TOPIC, TRANSACTIONS_TOPIC] {
            let remedy = match self.snapshot.reassignments.keys().any(|place| place.topic == topic) {
                true => "more are being copied".to_owned(),
                false => format!("`floodmark topics alter {topic} --replication-factor {wanted}` adds them"),
            };
            let what = format!("of {topic} with fewer than {wanted} replicas ({remedy})");
            self.report_partitions("internal_topic_short_of_replicas", &what, |this, place, info| {
                let added = this.snapshot.reassignments.get(place).map_or(0, |moving| moving.adding_replicas.len());
                place.topic == topic && info.replicas.len() < wanted + added
            });
        }
    }

    /// One that was left behind slows every later recovery.
    async fn check_throttles(&mut self, client: &Client) -> Result<()> {
        if self.quorum.is_some() && self.snapshot.is_nothing_moving() {
            for topic in find_topics_throttled_for_reassignment(client, &self.snapshot).await? {
                let message = format!("The topic {topic} is still throttled; verifying its move's plan lifts that.");
                self.problems.push(HealthProblem::new("throttle_left", None, message));
            }
        }
        Ok(())
    }

    fn check_restart(&mut self, node: NodeId) -> Result<()> {
        if let Some(QuorumDescription { voters, observers, .. }) = &self.quorum {
            let is_known = self.snapshot.brokers.contains_key(&node)
                || voters.iter().chain(observers).any(|member| member.node == node);
            ensure!(is_known, "there is no node {node}");
            let left = voters.iter().filter(|voter| voter.node != node && is_responsive(voter)).count();
            if 2 * left <= voters.len() {
                let message = format!(
                    "The quorum would have {left} of {}, which is no majority.",
                    format_count(voters.len(), "voter")
                );
                self.problems.push(HealthProblem::new("would_lose_quorum", Some(node), message));
            }
        }
        let what = "would have fewer replicas in sync than min.insync.replicas, or none";
        self.report_partitions("would_stop_writes", what, |this, place, info| {
            let others = info.in_sync_replicas.iter().filter(|&&id| id != node && !this.snapshot.is_down(id));
            info.in_sync_replicas.contains(&node) && others.count() < this.min_isr(place, info)
        });
        Ok(())
    }

    fn min_isr(&self, place: &TopicPartition, info: &PartitionInfo) -> usize {
        let added = self.snapshot.reassignments.get(place).map_or(0, |moving| moving.adding_replicas.len());
        let replicas = info.replicas.len().saturating_sub(added);
        self.min_isr_by_topic.get(&place.topic).copied().unwrap_or(default_min_isr(replicas) as usize).min(replicas)
    }

    fn report_partitions(
        &mut self,
        kind: &'static str,
        what: &str,
        is_meant: impl Fn(&Self, &TopicPartition, &PartitionInfo) -> bool,
    ) {
        let meant = self.snapshot.partitions.iter().filter(|(place, info)| is_meant(self, place, info));
        let partitions = Vec::from_iter(meant.map(|(place, _)| place.clone()));
        if !partitions.is_empty() {
            let (examples, more) = (
                Vec::from_iter(partitions.iter().take(MAX_PARTITIONS_NAMED).map(TopicPartition::to_string)),
                partitions.len() > MAX_PARTITIONS_NAMED,
            );
            let message = format!(
                "{} {what}: {}{}.",
                format_count(partitions.len(), "partition"),
                examples.join(", "),
                if more { " and more" } else { "" }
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
