//! The recording process: the steps of one run from start to end, and the state that its threads share.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::clients::threads::ClientThreads;
use crate::clients::{admin, consumer};
use crate::cluster::{Cluster, network, segments};
use crate::history::{self, HistoryEvent, HistoryRecorder, seconds};
use crate::observer::{self, ObservedCluster};
use crate::programs::BrokerProgram;
use crate::setup::Setup;
use crate::{Node, nemesis};

/// This is long because several JVMs that start on few cores need much of it.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(180);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// What the parent process passes to the recording process, as JSON on its command line.
#[derive(Serialize, Deserialize)]
pub struct RunPlan {
    pub setup: Setup,
    pub(crate) program: BrokerProgram,
    /// Where the history and the nodes' logs and properties files go.
    pub(crate) folder: PathBuf,
    /// A temporary directory for the nodes' data.
    pub(crate) scratch: PathBuf,
    /// The host's network namespace, which the run must not change. `None` with `--loopback`.
    pub(crate) host_network_namespace: Option<PathBuf>,
}

impl RunPlan {
    pub fn new(setup: Setup, program: BrokerProgram, folder: &Path, scratch: &Path) -> Result<Self> {
        let host_network_namespace = if setup.loopback { None } else { Some(network::current_namespace()?) };
        Ok(Self {
            setup,
            program,
            folder: folder.to_owned(),
            scratch: std::path::absolute(scratch)?,
            host_network_namespace,
        })
    }
}

/// The replicas of a workload's partition. A fault that reassigns the partition restores them before its round ends.
#[derive(Serialize, Deserialize)]
pub struct Placement {
    pub partition: String,
    pub replicas: Vec<Node>,
}

impl HistoryEvent for Placement {
    const KIND: &str = "placement";
}

/// The last line of a history whose run got to its end.
#[derive(Serialize, Deserialize)]
pub struct RunEnd {}

impl HistoryEvent for RunEnd {
    const KIND: &str = "end";
}

/// The state that the clients, the nemesis and the observer share during a run.
pub struct Run {
    pub(crate) setup: Setup,
    pub(crate) history: HistoryRecorder,
    pub(crate) cluster: Cluster,
    pub(crate) observed: Mutex<ObservedCluster>,
    /// The value that [`Self::next_value`] last returned.
    last_value: AtomicU64,
    is_load_over: AtomicBool,
    clients: ClientThreads,
    /// The first thing that went wrong in the harness itself.
    failure: Mutex<Option<anyhow::Error>>,
}

/// Performs and records the run that `plan`, a [`RunPlan`] in JSON, describes.
pub fn record(plan: &str) -> Result<()> {
    let plan: RunPlan = serde_json::from_str(plan).context("the plan is unreadable")?;
    let history = HistoryRecorder::create(&plan.folder.join(history::FILE_NAME))?;
    history.record(&plan.setup);
    let run = Arc::new(Run {
        history,
        cluster: Cluster::start(&plan)?,
        setup: plan.setup,
        observed: Mutex::default(),
        last_value: AtomicU64::new(0),
        is_load_over: AtomicBool::new(false),
        clients: ClientThreads::default(),
        failure: Mutex::default(),
    });
    let script = run.spawn(|run| {
        run.set_up()?;
        nemesis::run_rounds(run)?;
        run.finish()
    });
    let outcome = run.wait_for_outcome(script);
    if outcome.is_ok() {
        run.history.record(&RunEnd {});
    }
    // Kill the nodes and flush the history even if the run has failed.
    let killed = run.cluster.kill(&Vec::from_iter(run.setup.node_ids()));
    run.history.flush()?;
    outcome?;
    killed?;
    Ok(())
}

impl Run {
    /// Waits for the cluster to start, creates the topics, and starts the workloads.
    fn set_up(self: &Arc<Self>) -> Result<()> {
        observer::start(self);
        ensure!(self.settles_within(STARTUP_TIMEOUT), "the cluster did not start; see the nodes' logs");
        admin::create_topics(self)?;
        let is_placed = || self.observed.lock().placements(&self.setup).is_some();
        ensure!(
            wait_until(STARTUP_TIMEOUT, is_placed) && self.settles_within(STARTUP_TIMEOUT),
            "the topics got no leaders"
        );
        for placement in self.placements() {
            self.history.record(&placement);
        }
        self.print_progress(&format!("{} nodes of {} are up", self.setup.nodes, self.setup.system));
        for workload in self.setup.chosen_workloads() {
            (workload.start)(self);
        }
        // The clients should be working when the first fault begins. If they never get to work, the checker reports
        // that, so a timeout is no error here.
        wait_until(self.setup.recovery_timeout(), || self.is_served_since(0, &Vec::from_iter(self.setup.node_ids())));
        self.history.flush()
    }

    /// Stops the clients once the healed cluster serves them again, and records the final state for the checker.
    fn finish(&self) -> Result<()> {
        self.print_progress("healed; reading everything");
        let healed_at = self.history.now();
        let all_nodes = Vec::from_iter(self.setup.node_ids());
        wait_until(self.setup.recovery_timeout(), || self.is_served_since(healed_at, &all_nodes));
        self.is_load_over.store(true, Relaxed);
        self.clients.join_or_abandon(4 * self.setup.recovery_timeout(), &self.history)?;
        for workload in self.setup.chosen_workloads() {
            (workload.settle)(self);
        }
        consumer::read_everything(self)?;
        for workload in self.setup.chosen_workloads() {
            (workload.finish)(self)?;
        }
        segments::record_replicas(self)?;
        observer::record_crashes(self)
    }

    /// Starts a client, which must end soon after [`Self::is_under_load`] becomes false.
    pub(crate) fn spawn_client(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Arc<Self>) -> Result<()> + Send + 'static,
    ) {
        match thread::Builder::new().name(name.to_owned()).spawn(self.fail_on_error(work)) {
            Ok(client) => self.clients.add(client),
            Err(error) => self.fail(anyhow!("cannot start the client {name}: {error}")),
        }
    }

    /// Runs `work` on a new thread. An error from it ends the whole run.
    pub(crate) fn spawn(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<()> + Send + 'static,
    ) -> JoinHandle<()> {
        thread::spawn(self.fail_on_error(work))
    }

    fn fail_on_error<F: FnOnce(&Arc<Self>) -> Result<()>>(self: &Arc<Self>, work: F) -> impl FnOnce() + use<F> {
        let run = self.clone();
        move || {
            if let Err(error) = work(&run) {
                run.fail(error);
            }
        }
    }

    fn fail(&self, error: anyhow::Error) {
        self.failure.lock().get_or_insert(error);
    }

    /// Waits for `script` to end or for any thread of the harness to fail. The first failure ends the run, since
    /// whatever was recorded after it would be misleading.
    fn wait_for_outcome(&self, script: JoinHandle<()>) -> Result<()> {
        while !script.is_finished() && self.failure.lock().is_none() {
            sleep(POLL_INTERVAL);
        }
        if let Some(error) = self.failure.lock().take() {
            return Err(error);
        }
        script.join().ok().context("the harness has panicked")
    }

    pub(crate) fn is_under_load(&self) -> bool {
        !self.is_load_over.load(Relaxed)
    }

    /// Returns a unique value for a record or an id. It is greater than every earlier one, and never 0.
    pub(crate) fn next_value(&self) -> u64 {
        self.last_value.fetch_add(1, Relaxed) + 1
    }

    pub(crate) fn placements(&self) -> Vec<Placement> {
        self.observed.lock().placements(&self.setup).unwrap_or_default()
    }

    /// Whether every partition that the nodes in `side` can serve alone has its leader among them, and has acknowledged
    /// a send that began at or after `since`.
    pub(crate) fn is_served_since(&self, since: history::Micros, side: &[Node]) -> bool {
        let placements = self.placements();
        let observed = self.observed.lock();
        let is_served = |placement: &Placement| {
            observed.leader(&placement.partition).is_some_and(|leader| side.contains(&leader))
                && observed.has_acknowledged_since(&placement.partition, since)
        };
        let is_servable =
            |placement: &&Placement| self.setup.can_serve(side, &placement.partition, &placement.replicas);
        placements.iter().filter(is_servable).all(is_served)
    }

    pub(crate) fn settles_within(&self, limit: Duration) -> bool {
        self.why_unsettled_after(limit).is_none()
    }

    /// Waits for the cluster to settle: every node reports all brokers alive, a leader and a full ISR for every
    /// partition, and all voters have caught up. Returns what is still wrong if that takes longer than `limit`.
    pub(crate) fn why_unsettled_after(&self, limit: Duration) -> Option<String> {
        let since = self.history.now();
        let mut reason = None;
        wait_until(limit, || {
            reason = self.observed.lock().why_unsettled(&self.setup, since);
            reason.is_none()
        });
        reason
    }

    pub(crate) fn print_progress(&self, progress: &str) {
        println!("{:>6.1} s  {progress}", seconds(self.history.now()));
    }
}

/// Polls `condition` until it holds, and returns whether that happened within `limit`.
pub(crate) fn wait_until(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !condition() {
        if Instant::now() >= deadline {
            return false;
        }
        sleep(POLL_INTERVAL);
    }
    true
}
