//! One run from start to end, and what its threads share.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::clients::{admin, consumer};
use crate::cluster::{Cluster, network, segments};
use crate::history::{self, HistoryEvent, HistoryRecorder, seconds};
use crate::observer::{self, ObservedCluster};
use crate::programs::BrokerProgram;
use crate::setup::Setup;
use crate::{Node, nemesis};

/// Several JVMs starting on few cores take a good part of this.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(180);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// What the recording process is told.
#[derive(Serialize, Deserialize)]
pub struct RunPlan {
    pub setup: Setup,
    pub(crate) program: BrokerProgram,
    pub(crate) folder: PathBuf,
    pub(crate) scratch: PathBuf,
    /// The network namespace that must not be touched.
    pub(crate) host_network_namespace: Option<PathBuf>,
}

impl RunPlan {
    pub fn new(setup: Setup, program: BrokerProgram, folder: &Path, scratch: &Path) -> Result<Self> {
        let host_network = (!setup.loopback).then(network::current_namespace).transpose()?;
        Ok(Self {
            setup,
            program,
            folder: folder.to_owned(),
            scratch: std::path::absolute(scratch)?,
            host_network_namespace: host_network,
        })
    }
}

/// Where a partition that takes records lives between rounds.
#[derive(Serialize, Deserialize)]
pub struct Placement {
    pub partition: String,
    pub replicas: Vec<Node>,
}

impl HistoryEvent for Placement {
    const KIND: &str = "placement";
}

/// The last line of a whole history.
#[derive(Serialize, Deserialize)]
pub struct RunEnd {}

impl HistoryEvent for RunEnd {
    const KIND: &str = "end";
}

pub struct Run {
    pub(crate) setup: Setup,
    pub(crate) history: HistoryRecorder,
    pub(crate) cluster: Cluster,
    pub(crate) observed: Mutex<ObservedCluster>,
    last_value: AtomicU64,
    is_load_over: AtomicBool,
    clients: Mutex<Vec<JoinHandle<()>>>,
    /// The first thing that went wrong in the harness itself.
    failure: Mutex<Option<anyhow::Error>>,
}

/// Makes the run that `plan` describes in JSON.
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
        clients: Mutex::default(),
        failure: Mutex::default(),
    });
    let script = run.spawn(|run| run.set_up().and_then(|()| nemesis::run_rounds(run)).and_then(|()| run.finish()));
    let outcome = run.wait_for_outcome(script).map(|()| run.history.record(&RunEnd {}));
    let killed = run.cluster.kill(&Vec::from_iter(run.setup.node_ids()));
    run.history.flush().and(outcome).and(killed.map(drop))
}

impl Run {
    fn set_up(self: &Arc<Self>) -> Result<()> {
        observer::start(self);
        ensure!(self.settles_within(STARTUP_TIMEOUT), "the cluster did not start; see the nodes' logs");
        admin::create_topics(self)?;
        let is_placed = || self.observed.lock().placements(&self.setup).is_some();
        ensure!(
            wait_until(STARTUP_TIMEOUT, is_placed) && self.settles_within(STARTUP_TIMEOUT),
            "the topics got no leaders"
        );
        self.placements().iter().for_each(|placement| self.history.record(placement));
        self.print_progress(&format!("{} nodes of {} are up", self.setup.nodes, self.setup.system));
        self.setup.chosen_workloads().for_each(|workload| (workload.start)(self));
        // The first fault should meet clients that are at work. If they never are, the checker says so.
        wait_until(self.setup.recovery_timeout(), || self.is_served_since(0, &Vec::from_iter(self.setup.node_ids())));
        self.history.flush()
    }

    fn finish(&self) -> Result<()> {
        self.print_progress("healed; reading everything");
        let (healed, all) = (self.history.now(), Vec::from_iter(self.setup.node_ids()));
        wait_until(self.setup.recovery_timeout(), || self.is_served_since(healed, &all));
        self.is_load_over.store(true, Relaxed);
        let have_ended = || self.clients.lock().iter().all(JoinHandle::is_finished);
        ensure!(wait_until(4 * self.setup.recovery_timeout(), have_ended), "a client does not end");
        ensure!(self.clients.lock().drain(..).all(|client| client.join().is_ok()), "a client has panicked");
        consumer::read_everything(self)?;
        self.setup.chosen_workloads().try_for_each(|workload| (workload.finish)(self))?;
        segments::record_replicas(self)?;
        observer::record_crashes(self)
    }

    /// Starts a client, which must end soon after [`Self::is_under_load`] turns false.
    pub(crate) fn spawn_client(self: &Arc<Self>, work: impl FnOnce(&Arc<Self>) -> Result<()> + Send + 'static) {
        let client = self.spawn(work);
        self.clients.lock().push(client);
    }

    pub(crate) fn spawn(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<()> + Send + 'static,
    ) -> JoinHandle<()> {
        let run = self.clone();
        thread::spawn(move || {
            if let Err(error) = work(&run) {
                run.failure.lock().get_or_insert(error);
            }
        })
    }

    /// The first failure in any part of the harness ends the run, since what follows from it would mislead.
    fn wait_for_outcome(&self, script: JoinHandle<()>) -> Result<()> {
        while !script.is_finished() && self.failure.lock().is_none() {
            sleep(POLL_INTERVAL);
        }
        self.failure.lock().take().map_or(Ok(()), Err)?;
        script.join().ok().context("the harness has panicked")
    }

    pub(crate) fn is_under_load(&self) -> bool {
        !self.is_load_over.load(Relaxed)
    }

    /// Greater than every earlier one, and never 0.
    pub(crate) fn next_value(&self) -> u64 {
        self.last_value.fetch_add(1, Relaxed) + 1
    }

    pub(crate) fn placements(&self) -> Vec<Placement> {
        self.observed.lock().placements(&self.setup).unwrap_or_default()
    }

    /// Whether each partition that `side` could serve is led from there, and has acknowledged a send begun `since`.
    pub(crate) fn is_served_since(&self, since: history::Micros, side: &[Node]) -> bool {
        let (placements, board) = (self.placements(), self.observed.lock());
        placements.iter().filter(|placement| self.setup.can_serve(side, &placement.partition, &placement.replicas)).all(
            |placement| {
                board.leader(&placement.partition).is_some_and(|leader| side.contains(&leader))
                    && board.has_acknowledged_since(&placement.partition, since)
            },
        )
    }

    pub(crate) fn settles_within(&self, limit: Duration) -> bool {
        self.why_unsettled_after(limit).is_none()
    }

    /// Waits for every node to report every broker, leader, ISR and voter in order, or says what still is not.
    pub(crate) fn why_unsettled_after(&self, limit: Duration) -> Option<String> {
        let (since, mut reason) = (self.history.now(), None);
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

/// Returns whether the condition came about in time.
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
