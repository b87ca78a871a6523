//! Runs trials, each of which injects one fault under load. Every trial has new topics and new clients, so that it
//! inherits no leaders and no backoffs from the one before.

use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use floodmark_wire::NodeId;
use tokio::time::sleep;

use super::fault::Fault;
use super::producers::{PARTITIONS, ProducerProcess};
use super::report::{FailoverResults, ReportRow, milliseconds};
use super::topics;
use crate::cluster::{BenchCluster, NODES, other_nodes};
use crate::wait::{becomes_true_within, wait_until};

/// How often a trial is set up before giving up on a cluster that fails over without any fault.
const MAX_SET_UP_ATTEMPTS: u32 = 5;
/// The shortest time for which the load runs before a fault.
const MIN_LEAD_IN: Duration = Duration::from_secs(1);

/// Runs trials one after another on one cluster.
pub struct TrialRunner<'a> {
    cluster: &'a BenchCluster<'a>,
    producers: Vec<ProducerProcess>,
    /// How long a trial waits for writes to resume, from the start of the fault.
    recovery_timeout: Duration,
    /// The current topics, one for each producer.
    topics: Vec<String>,
    loads_started: u32,
}

impl<'a> TrialRunner<'a> {
    pub fn new(cluster: &'a BenchCluster<'a>, producers: Vec<ProducerProcess>, recovery_timeout: Duration) -> Self {
        Self { cluster, producers, recovery_timeout, topics: Vec::new(), loads_started: 0 }
    }

    pub async fn warm_up(&mut self, duration: Duration) -> Result<()> {
        self.start_load(&NODES, None).await?;
        sleep(duration).await;
        self.abandon_load("the warm-up").await
    }

    /// Runs one trial, and adds each producer's longest stall to `results`.
    pub async fn run(&mut self, fault: Fault, trial: u32, results: &mut FailoverResults) -> Result<()> {
        let (victim, controller) = self.set_up(fault, trial, results).await?;
        let gaps = self.inject_and_measure(fault, victim).await?;
        fault.undo(self.cluster, victim)?;
        self.stop_load().await?;

        let mut summaries = Vec::new();
        for (producer, gap) in self.producers.iter().zip(gaps) {
            let acknowledgements = producer.acknowledgements();
            results.add(ReportRow::WriteStall(fault, producer.library), gap, acknowledgements.failed_deliveries);
            let gap = gap.map_or("did not resume".to_owned(), |gap| format!("{:.0} ms", milliseconds(gap)));
            let failures = acknowledgements.describe_failures().map(|failures| format!(" ({failures})"));
            summaries.push(format!("{} {gap}{}", producer.library, failures.unwrap_or_default()));
        }
        let role = if victim == controller { ", the controller" } else { "" };
        eprintln!("{}: {fault}, trial {trial} (node {victim}{role}): {}", results.variant, summaries.join(", "));
        self.clean_up().await
    }

    /// Starts the load, and lets it run until it is steady. Returns the victim and the controller.
    async fn set_up(&mut self, fault: Fault, trial: u32, results: &mut FailoverResults) -> Result<(NodeId, NodeId)> {
        for _ in 0..MAX_SET_UP_ATTEMPTS {
            let controller = self.cluster.controller().await?;
            let victim = fault.victim(trial, controller);
            let leaders = if fault.affects_a_leader() { &NODES[..] } else { &other_nodes(victim) };
            self.start_load(leaders, fault.client_timeout()).await?;
            sleep(self.lead_in(fault)).await;
            if topics::are_in_sync_with_preferred_leaders(self.cluster, &self.topics).await
                && self.cluster.controller().await? == controller
            {
                return Ok((victim, controller));
            }
            results.add_note(format!(
                "trial {trial} of \"{fault}\" was set up anew: the cluster changed before the fault"
            ));
            self.abandon_load("that attempt").await?;
        }
        bail!("leaders, ISRs or the controller keep changing even without a fault")
    }

    /// How long the load runs before `fault`. Clients need to refresh their metadata only if a leader fails.
    fn lead_in(&self, fault: Fault) -> Duration {
        let needed = self.producers.iter().map(|producer| producer.library.time_until_it_can_refresh());
        needed.filter(|_| fault.affects_a_leader()).fold(MIN_LEAD_IN, Duration::max)
    }

    /// Injects the fault and leaves it in place. Returns each producer's longest stall, or `None` for a producer whose
    /// writes did not resume.
    async fn inject_and_measure(&mut self, fault: Fault, victim: NodeId) -> Result<Vec<Option<Duration>>> {
        let start = SystemTime::now();
        fault.inject(self.cluster, victim).await?;
        let end = SystemTime::now() + fault.min_duration();
        sleep(fault.min_duration()).await;
        let time_left = self.recovery_timeout.saturating_sub(start.elapsed()?);
        becomes_true_within(time_left, async || self.all_wrote_after(end)).await?;
        Ok(self.producers.iter().map(|producer| producer.acknowledgements().longest_gap(start, end)).collect())
    }

    /// Creates new topics and starts the producers. Returns once every partition has acknowledged a record.
    async fn start_load(&mut self, leaders: &[NodeId], timeout: Option<Duration>) -> Result<()> {
        self.loads_started += 1;
        self.topics =
            self.producers.iter().map(|producer| format!("{}-{}", producer.library, self.loads_started)).collect();
        for topic in &self.topics {
            topics::create(self.cluster, topic, PARTITIONS, leaders).await?;
        }
        for topic in &self.topics {
            self.cluster.wait_until_replicated(topic, 0).await?;
        }
        let start = SystemTime::now();
        for (producer, topic) in self.producers.iter_mut().zip(&self.topics) {
            producer.start(&self.cluster.bootstrap(), topic, timeout)?;
        }
        wait_until("every partition is being written", async || self.all_wrote_after(start)).await
    }

    fn all_wrote_after(&mut self, time: SystemTime) -> Result<bool> {
        self.ensure_producers_are_running()?;
        Ok(self.producers.iter().all(|producer| producer.acknowledgements().cover_all_partitions_after(time)))
    }

    fn ensure_producers_are_running(&mut self) -> Result<()> {
        for producer in &mut self.producers {
            producer.ensure_running()?;
        }
        Ok(())
    }

    async fn stop_load(&mut self) -> Result<()> {
        for producer in &mut self.producers {
            producer.stop()?;
        }
        wait_until("every producer has stopped", async || {
            self.ensure_producers_are_running()?;
            Ok(self.producers.iter().all(|producer| producer.acknowledgements().are_complete))
        })
        .await
    }

    /// Ends a load that is not measured, such as the warm-up. Failed deliveries are still printed.
    async fn abandon_load(&mut self, occasion: &str) -> Result<()> {
        self.stop_load().await?;
        for producer in &self.producers {
            if let Some(failures) = producer.acknowledgements().describe_failures() {
                eprintln!("{} in {occasion}: {failures}", producer.library);
            }
        }
        self.clean_up().await
    }

    async fn clean_up(&mut self) -> Result<()> {
        topics::wait_until_in_sync(self.cluster, &self.topics).await?;
        for topic in &self.topics {
            self.cluster.delete_topic(topic).await?;
        }
        Ok(())
    }
}
