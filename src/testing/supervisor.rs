//! Starts a local cluster with its chaos controls, and stops it again.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use floodmark_host::{Address, Task, os};
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::chaos::{AppliedFault, Chaos, Fault, ProducerRisk, TimelineEntry, run_schedule};
use crate::cluster::{ClusterNode, ClusterOptions, LocalCluster, NodeExit, WantedTopic};
use crate::control::{self, ControlEndpoint};

/// How long a temporary cluster may take to start. Any other cluster may have logs to recover, which has no limit.
const TEMPORARY_START_TIMEOUT: Duration = Duration::from_secs(30);

/// Owns a local cluster. It must be used within one tokio runtime, and ended with [`Self::stop`].
pub struct Supervisor {
    pub cluster: Arc<LocalCluster>,
    pub control: ControlEndpoint,
    pub(crate) chaos: Arc<Chaos>,
    unexpected_exits: tokio::sync::Mutex<mpsc::UnboundedReceiver<NodeExit>>,
    control_server: Task,
}

impl Supervisor {
    /// Reserves the ports, writes the nodes' settings and opens the chaos controls. It starts no node.
    pub async fn new(options: ClusterOptions) -> Result<Self> {
        let host = os::current();
        let listener = host.network.listen(&Address::new("127.0.0.1", 0)).await;
        let listener = listener.context("cannot find a free port on 127.0.0.1")?;
        let control = ControlEndpoint::generate(&host, listener.port());
        let (exit_sender, unexpected_exits) = mpsc::unbounded_channel();
        let cluster = Arc::new(LocalCluster::new(options, control.url.clone(), exit_sender)?);
        control.save(&cluster.directory)?;
        let chaos = Arc::new(Chaos::new(cluster.clone()));
        let control_server = control::serve(&host, listener, &control, chaos.clone());
        Ok(Self { cluster, control, chaos, unexpected_exits: unexpected_exits.into(), control_server })
    }

    /// Starts the nodes, creates `topics`, and waits until the cluster takes writes.
    pub async fn start(&self, topics: &[WantedTopic]) -> Result<()> {
        for node in self.cluster.nodes() {
            self.cluster.start_node(node.id, Default::default())?;
        }
        tokio::select! {
            outcome = self.cluster.readiness.wait_until_ready(topics) => outcome?,
            exit = self.next_unexpected_exit() => bail!("node {} did not start: {}", exit.node, exit.reason),
            () = sleep(TEMPORARY_START_TIMEOUT), if self.cluster.directory.is_temporary() => {
                let warning = self.cluster.nodes().iter().find_map(ClusterNode::last_warning);
                let cause = warning.map(|warning| format!("; a node has logged: {warning}")).unwrap_or_default();
                bail!("the cluster is not ready after {TEMPORARY_START_TIMEOUT:?}{cause}");
            }
        }
        self.chaos.start_timeline();
        Ok(())
    }

    /// Waits until a node exits that no fault has killed or stopped.
    pub async fn next_unexpected_exit(&self) -> NodeExit {
        match self.unexpected_exits.lock().await.recv().await {
            Some(exit) => exit,
            // The cluster holds a sender.
            None => std::future::pending().await,
        }
    }

    /// Returns once `fault` is in effect.
    pub async fn apply(&self, fault: Fault) -> Result<AppliedFault> {
        self.chaos.apply(fault).await
    }

    /// Injects the faults that `seed` chooses, one at a time, until the future is dropped.
    pub async fn run_schedule(&self, seed: u64) -> Infallible {
        run_schedule(&self.chaos, seed).await
    }

    pub fn timeline(&self) -> Vec<TimelineEntry> {
        self.chaos.timeline()
    }

    /// Heals the cluster, and then checks every acknowledged write against the logs. It needs
    /// [`ClusterOptions::tracks_writes`].
    pub async fn assess_producers(&self) -> Result<Vec<ProducerRisk>> {
        self.chaos.assess_producers().await
    }

    /// Stops the nodes, and removes a temporary cluster's directory.
    pub async fn stop(self) -> Result<()> {
        self.control_server.cancel().await;
        self.cluster.stop().await
    }
}
