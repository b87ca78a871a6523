//! One fault under load. Each trial has new topics and new clients, so that it inherits no leaders and no backoffs.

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

/// How often a trial is set up before giving up on a cluster that fails over by itself.
const MAX_SET_UP_ATTEMPTS: u32 = 5;
const MIN_LEAD_IN: Duration = Duration::from_secs(1);

pub struct TrialRunner<'a> {
    cluster: &'a BenchCluster<'a>,
    producers: Vec<ProducerProcess>,
    recovery_timeout: Duration,
    /// One for each producer.
    topics: Vec<String>,
    loads_started: u32,
}

impl<'a> TrialRunner<'a> {
    pub fn new(cluster: &'a BenchCluster<'a>, producers: Vec<ProducerProcess>, patience: Duration) -> Self {
        Self { cluster, producers, recovery_timeout: patience, topics: Vec::new(), loads_started: 0 }
    }

    pub async fn warm_up(&mut self, duration: Duration) -> Result<()> {
        self.start_load(&NODES, None).await?;
        sleep(duration).await;
        self.abandon_load("the warm-up").await
    }

    pub async fn run(&mut self, fault: Fault, trial: u32, results: &mut FailoverResults) -> Result<()> {
        let (victim, controller) = self.set_up(fault, trial, results).await?;
        let gaps = self.inject_and_measure(fault, victim).await?;
        fault.undo(self.cluster, victim)?;
        self.stop_load().await?;

        let mut outcomes = Vec::new();
        for (producer, gap) in self.producers.iter().zip(gaps) {
            let acknowledgements = producer.acknowledgements();
            results.add(ReportRow::WriteStall(fault, producer.library), gap, acknowledgements.failed_deliveries);
            let gap = gap.map_or("did not resume".to_owned(), |gap| format!("{:.0} ms", milliseconds(gap)));
            let failures = acknowledgements.describe_failures().map(|failures| format!(" ({failures})"));
            outcomes.push(format!("{} {gap}{}", producer.library, failures.unwrap_or_default()));
        }
        let role = if victim == controller { ", the controller" } else { "" };
        eprintln!("{}: {fault}, trial {trial} (node {victim}{role}): {}", results.variant, outcomes.join(", "));
        self.clean_up().await
    }

    /// Leaves the load running steadily. Returns the victim and the controller.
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
        bail!("the cluster does not stay whole even without a fault")
    }

    fn lead_in(&self, fault: Fault) -> Duration {
        let needed = self.producers.iter().map(|producer| producer.library.time_until_it_can_refresh());
        needed.filter(|_| fault.affects_a_leader()).fold(MIN_LEAD_IN, Duration::max)
    }

    /// Returns each producer's longest gap, or `None` if its writes did not resume. The fault is left in place.
    async fn inject_and_measure(&mut self, fault: Fault, victim: NodeId) -> Result<Vec<Option<Duration>>> {
        let start = SystemTime::now();
        fault.inject(self.cluster, victim).await?;
        let end = SystemTime::now() + fault.min_duration();
        sleep(fault.min_duration()).await;
        let patience = self.recovery_timeout.saturating_sub(start.elapsed()?);
        becomes_true_within(patience, async || self.all_wrote_after(end)).await?;
        Ok(self.producers.iter().map(|producer| producer.acknowledgements().longest_gap(start, end)).collect())
    }

    /// Returns once every partition has been acknowledged.
    async fn start_load(&mut self, leaders: &[NodeId], timeout: Option<Duration>) -> Result<()> {
        self.loads_started += 1;
        self.topics = self.producers.iter().map(|each| format!("{}-{}", each.library, self.loads_started)).collect();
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
        self.producers.iter_mut().try_for_each(ProducerProcess::ensure_running)?;
        Ok(self.producers.iter().all(|producer| producer.acknowledgements().cover_all_partitions_after(time)))
    }

    async fn stop_load(&mut self) -> Result<()> {
        self.producers.iter_mut().try_for_each(ProducerProcess::stop)?;
        wait_until("every producer has stopped", async || {
            self.producers.iter_mut().try_for_each(ProducerProcess::ensure_running)?;
            Ok(self.producers.iter().all(|producer| producer.acknowledgements().are_complete))
        })
        .await
    }

    /// Ends a load that gives no figure. Its failures are still told.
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
