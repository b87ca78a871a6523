//! `floodmark health`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use floodmark_client::{Client, PartitionInfo, Place, QuorumDescription, QuorumReplica};
use floodmark_config::table::MIN_INSYNC_REPLICAS;
use floodmark_config::{default_min_isr, default_replication_factor};
use floodmark_metadata::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use floodmark_wire::{Finding, NodeId};
use futures_util::future::join_all;
use serde::Serialize;
use serde_json::json;
use tokio::time::timeout;

use super::connect::Connect;
use super::moves::Move;
use super::moves::throttle::throttled_for_a_move;
use super::output::{counted, size};
use super::survey::Survey;
use super::{Negative, parse_node};

/// A controller that has not answered in this long is taken to be missing.
const CONTROLLER_PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_VOTER_SILENCE_MS: i64 = 1000;
const LEAST_FREE_PERCENT: u64 = 5;
/// How many partitions a sentence names.
const EXAMPLES: usize = 5;

/// Say what is wrong with a cluster, or whether a node can be restarted. Exits with 0 for healthy or safe, and 3 if not.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark health\n  floodmark health --restart 2 && systemctl restart floodmark")]
pub struct Health {
    /// Ask only whether writes and the quorum would go on without this node
    #[arg(long, value_name = "NODE", value_parser = parse_node)]
    restart: Option<NodeId>,
    #[command(flatten)]
    connect: Connect,
}

#[derive(Serialize)]
struct Problem {
    kind: String,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<NodeId>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    partitions: Vec<Place>,
}

struct Examination {
    survey: Survey,
    quorum: Option<QuorumDescription>,
    min_isr: BTreeMap<String, usize>,
    problems: Vec<Problem>,
}

impl Health {
    pub async fn run(self) -> Result<()> {
        let client = self.connect.client().await?;
        let mut examination = Examination::begin(&client).await?;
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
                let Survey { brokers, partitions, .. } = &examination.survey;
                let moving = Move::all_under_way(&examination.survey);
                let [brokers, partitions] = [counted(brokers.len(), "broker"), counted(partitions.len(), "partition")];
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
        self.connect.show(&json!({ answer: problems.is_empty(), "problems": problems }), text)?;
        ensure!(problems.is_empty(), Negative);
        Ok(())
    }
}

impl Examination {
    async fn begin(client: &Client) -> Result<Self> {
        let quorum = timeout(CONTROLLER_PATIENCE, client.describe_quorum()).await.ok().and_then(Result::ok);
        let survey =
            if quorum.is_some() { Survey::take(client).await? } else { Survey::without_controller(client).await? };
        let settings = client.settings_of_topics(&survey.topics(), &[MIN_INSYNC_REPLICAS.setting.name]).await?;
        // A default that is described as 2 is that of the topic's largest partitions. Each of the rest has its own.
        let min_isr = settings
            .into_iter()
            .filter(|(_, found)| {
                !found.iter().any(|each| each.source == "default" && each.value.as_deref() == Some("2"))
            })
            .filter_map(|(topic, found)| Some((topic, found.first()?.value.as_ref()?.parse().ok()?)));
        let mut examination = Self { min_isr: min_isr.collect(), survey, quorum, problems: Vec::new() };
        if examination.quorum.is_none() {
            let message =
                "No controller answers, so nothing can fail over. It takes a majority of the voters.".to_owned();
            examination.problems.push(Problem::new("no_controller", None, message));
        }
        Ok(examination)
    }

    fn check_nodes(&mut self) {
        let mut report = |kind, node, message| self.problems.push(Problem::new(kind, Some(node), message));
        for &id in self.survey.brokers.keys().filter(|&&id| self.survey.is_down(id)) {
            report("broker_down", id, format!("Broker {id} is down."));
        }
        for &QuorumReplica { node, .. } in
            self.quorum.iter().flat_map(|quorum| &quorum.voters).filter(|voter| !is_heard(voter))
        {
            report("voter_silent", node, format!("Voter {node} does not answer the controller."));
        }
        for (&id, directory) in
            self.survey.directories.iter().flat_map(|(id, all)| all.iter().map(move |each| (id, each)))
        {
            let path = directory.path.escape_debug();
            if directory.has_failed {
                report("directory_failed", id, format!("The directory {path} of broker {id} has failed."));
            } else if let Some((free, _)) =
                directory.space.filter(|&(free, total)| free < total / 100 * LEAST_FREE_PERCENT)
            {
                report(
                    "disk_nearly_full",
                    id,
                    format!("The directory {path} of broker {id} has only {} free.", size(free)),
                );
            }
        }
    }

    fn check_partitions(&mut self) {
        let stage = |this: &Self, place: &Place, info: &PartitionInfo| {
            let added = this.survey.moving.get(place).map_or(0, |moving| moving.adding.len());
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
        let ask = async |&broker: &NodeId| (broker, client.storage_findings(broker).await);
        for (broker, answer) in join_all(self.survey.directories.keys().map(ask)).await {
            let findings = match answer {
                Ok(findings) => findings,
                Err(error) => {
                    let message = format!("Broker {broker} does not say how its stored data is: {error}.");
                    self.problems.push(Problem::new("storage_unknown", Some(broker), message));
                    continue;
                }
            };
            for Finding { kind, message, partition } in findings {
                let partitions = Vec::from_iter(partition.map(|(topic, index)| Place::new(&topic, index)));
                self.problems.push(Problem { partitions, ..Problem::new(&kind, Some(broker), message) });
            }
        }
    }

    /// Every group or every transaction depends on these, so one lost disk must not take a partition of them.
    fn check_internal_topics(&mut self) {
        let wanted = default_replication_factor(self.survey.brokers.len());
        for topic in [OFFSETS_TOPIC, TRANSACTIONS_TOPIC] {
            let remedy = match self.survey.moving.keys().any(|place| place.topic == topic) {
                true => "more are being copied".to_owned(),
                false => format!("`floodmark topics alter {topic} --replication-factor {wanted}` adds them"),
            };
            let what = format!("of {topic} with fewer than {wanted} replicas ({remedy})");
            self.report_partitions("internal_topic_short_of_replicas", &what, |this, place, info| {
                let added = this.survey.moving.get(place).map_or(0, |moving| moving.adding.len());
                place.topic == topic && info.replicas.len() < wanted + added
            });
        }
    }

    /// One that was left behind slows every later recovery.
    async fn check_throttles(&mut self, client: &Client) -> Result<()> {
        if self.quorum.is_some() && self.survey.is_idle() {
            for topic in throttled_for_a_move(client, &self.survey).await? {
                let message = format!("The topic {topic} is still throttled; verifying its move's plan lifts that.");
                self.problems.push(Problem::new("throttle_left", None, message));
            }
        }
        Ok(())
    }

    fn check_restart(&mut self, node: NodeId) -> Result<()> {
        if let Some(QuorumDescription { voters, observers, .. }) = &self.quorum {
            let is_known = self.survey.brokers.contains_key(&node)
                || voters.iter().chain(observers).any(|member| member.node == node);
            ensure!(is_known, "there is no node {node}");
            let left = voters.iter().filter(|voter| voter.node != node && is_heard(voter)).count();
            if 2 * left <= voters.len() {
                let message = format!(
                    "The quorum would have {left} of {}, which is no majority.",
                    counted(voters.len(), "voter")
                );
                self.problems.push(Problem::new("would_lose_quorum", Some(node), message));
            }
        }
        let what = "would have fewer replicas in sync than min.insync.replicas, or none";
        self.report_partitions("would_stop_writes", what, |this, place, info| {
            let others = info.in_sync_replicas.iter().filter(|&&id| id != node && !this.survey.is_down(id));
            info.in_sync_replicas.contains(&node) && others.count() < this.min_isr(place, info)
        });
        Ok(())
    }

    fn min_isr(&self, place: &Place, info: &PartitionInfo) -> usize {
        let added = self.survey.moving.get(place).map_or(0, |moving| moving.adding.len());
        let replicas = info.replicas.len().saturating_sub(added);
        self.min_isr.get(&place.topic).copied().unwrap_or(default_min_isr(replicas) as usize).min(replicas)
    }

    fn report_partitions(
        &mut self,
        kind: &'static str,
        what: &str,
        is_meant: impl Fn(&Self, &Place, &PartitionInfo) -> bool,
    ) {
        let meant = self.survey.partitions.iter().filter(|(place, info)| is_meant(self, place, info));
        let partitions = Vec::from_iter(meant.map(|(place, _)| place.clone()));
        if !partitions.is_empty() {
            let (examples, more) =
                (Vec::from_iter(partitions.iter().take(EXAMPLES).map(Place::to_string)), partitions.len() > EXAMPLES);
            let message = format!(
                "{} {what}: {}{}.",
                counted(partitions.len(), "partition"),
                examples.join(", "),
                if more { " and more" } else { "" }
            );
            self.problems.push(Problem { partitions, ..Problem::new(kind, None, message) });
        }
    }
}

impl Problem {
    fn new(kind: &str, node: Option<NodeId>, message: String) -> Self {
        Self { kind: kind.to_owned(), message, node, partitions: Vec::new() }
    }
}

fn is_heard(voter: &QuorumReplica) -> bool {
    voter.silence_ms.is_some_and(|ms| ms <= LONGEST_VOTER_SILENCE_MS)
}
