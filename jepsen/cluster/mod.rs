//! The cluster under test: starting, stopping and signalling the nodes' processes.
//!
//! Faults overlap, so each node counts the faults that hold it down, and restarts when the last one releases it.

mod fsync_shim;
pub mod network;
mod power;
pub mod segments;
pub mod settings;

use std::fs::{self, File};
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use self::fsync_shim::{FsyncShim, Slowdown};
use self::network::Network;
use self::power::ShadowDisk;
use self::segments::BitFlip;
use crate::Node;
use crate::history::HistoryEvent;
use crate::nemesis::{self, Fault};
use crate::programs::BrokerProgram;
use crate::run::{RunPlan, wait_until};
use crate::setup::join;

/// The exit code of a JVM after an orderly stop on SIGTERM.
const STOPPED_BY_SIGTERM: i32 = 143;

/// All the nodes of a run, and their network.
pub struct Cluster {
    program: BrokerProgram,
    pub network: Network,
    hosts: Vec<NodeHost>,
    /// The bits that were flipped on disk, and that the nodes may not have read yet.
    bit_flips: Mutex<Vec<BitFlip>>,
    /// The crashes that [`Self::restart_crashed`] has not returned yet.
    crashes: Mutex<Vec<Crash>>,
}

/// One node's files and process.
struct NodeHost {
    id: Node,
    address: SocketAddr,
    settings_file: PathBuf,
    data_dir: PathBuf,
    /// The file that receives the node's output.
    log: File,
    /// Present only in a run that may cut the power, since copying what is flushed takes time and memory.
    disk: Option<Arc<ShadowDisk>>,
    /// Present only in a run that may cut the power or slow a disk.
    shim: Option<FsyncShim>,
    state: Mutex<ProcessState>,
}

#[derive(Default)]
struct ProcessState {
    process: Option<Child>,
    /// How many faults are holding the node down.
    holds: usize,
    /// Whether the process was sent SIGTERM, so that an orderly exit is not a crash.
    is_stopping: bool,
}

/// The result of [`Cluster::stop`].
pub struct StopResult {
    pub was_running: bool,
    /// Whether the node exited before it had to be killed.
    pub is_in_time: bool,
}

/// A node exited unexpectedly, or failed to stop when it was asked to.
#[derive(Serialize, Deserialize)]
pub struct Crash {
    pub node: Node,
    pub status: String,
}

impl HistoryEvent for Crash {
    const KIND: &str = "crash";
}

impl Cluster {
    /// Sets up the network and starts every node. It does not wait for the nodes to be ready.
    pub fn start(plan: &RunPlan) -> Result<Self> {
        let setup = &plan.setup;
        let network = Network::new(plan)?;
        let listeners = network.listeners(setup)?;
        let mut hosts = Vec::new();
        for (id, own_listeners) in setup.node_ids().zip(&listeners) {
            let name = format!("node-{id}");
            let data_dir = plan.scratch.join(&name);
            let settings_file = plan.folder.join(format!("{name}.properties"));
            fs::create_dir(&data_dir)?;
            fs::write(&settings_file, settings::properties_file(setup, id, &listeners, &data_dir))?;
            let may_cut_power = nemesis::may_cause(setup, Fault::cuts_power);
            let disk = if may_cut_power { Some(Arc::new(ShadowDisk::new(&data_dir)?)) } else { None };
            let needs_shim = may_cut_power || nemesis::may_cause(setup, Fault::slows_fsyncs);
            let shim = if needs_shim { Some(FsyncShim::install(&plan.scratch, &name, disk.clone())?) } else { None };
            let log = File::options().create(true).append(true).open(plan.folder.join(format!("{name}.log")))?;
            let address = own_listeners.broker;
            hosts.push(NodeHost { id, address, settings_file, data_dir, log, disk, shim, state: Mutex::default() });
        }
        let cluster = Self {
            program: plan.program.clone(),
            network,
            hosts,
            bit_flips: Mutex::default(),
            crashes: Mutex::default(),
        };
        for host in &cluster.hosts {
            cluster.format_storage(host)?;
        }
        for host in &cluster.hosts {
            cluster.launch(host, &mut host.state.lock())?;
        }
        Ok(cluster)
    }

    pub fn address(&self, node: Node) -> SocketAddr {
        self.host(node).address
    }

    pub fn bootstrap(&self) -> String {
        join(self.hosts.iter().map(|host| host.address), ",")
    }

    /// Kills the nodes with SIGKILL, and holds them down until [`Self::release`]. Returns how many were running.
    pub fn kill(&self, nodes: &[Node]) -> Result<u64> {
        let hosts = self.hosts.iter().filter(|host| nodes.contains(&host.id));
        let mut states: Vec<_> = hosts.map(|host| (host.id, host.state.lock())).collect();
        // Signal all the nodes before waiting for any, so that they die at nearly the same moment.
        for (_, state) in &mut states {
            state.holds += 1;
            if let Some(process) = &mut state.process {
                process.kill()?;
            }
        }
        let mut killed = 0;
        for (node, state) in &mut states {
            let Some(mut process) = state.process.take() else { continue };
            let status = process.wait()?;
            if status.signal() == Some(Signal::KILL.as_raw()) {
                killed += 1;
            } else if !(state.is_stopping && is_orderly(status)) {
                self.crashes.lock().push(Crash { node: *node, status: status.to_string() });
            }
        }
        Ok(killed)
    }

    /// Stops a node with SIGTERM, or with SIGKILL after `timeout`, and holds it down until [`Self::release`].
    pub fn stop(&self, node: Node, timeout: Duration) -> Result<StopResult> {
        let state = &self.host(node).state;
        state.lock().holds += 1;
        state.lock().is_stopping = true;
        let was_running = self.signal(node, Signal::TERM)?;
        let has_ended = || state.lock().process.as_mut().is_none_or(|process| !matches!(process.try_wait(), Ok(None)));
        let is_in_time = wait_until(timeout, has_ended);
        self.kill(&[node])?;
        // `kill` has added a second hold.
        state.lock().holds -= 1;
        Ok(StopResult { was_running, is_in_time })
    }

    /// Removes one hold on a node, and restarts the node if that was the last.
    pub fn release(&self, node: Node) -> Result<()> {
        let host = self.host(node);
        let mut state = host.state.lock();
        state.holds -= 1;
        if state.holds == 0 { self.launch(host, &mut state) } else { Ok(()) }
    }

    /// Sends `signal` to a node if it is running, and returns whether it was.
    pub fn signal(&self, node: Node, signal: Signal) -> Result<bool> {
        let mut state = self.host(node).state.lock();
        let Some(process) = &mut state.process else { return Ok(false) };
        // Once a process has been reaped, its id may belong to another process.
        let is_running = process.try_wait()?.is_none();
        if is_running {
            kill_process(Pid::from_child(process), signal)?;
        }
        Ok(is_running)
    }

    /// Restarts the nodes that have exited unexpectedly, as a service manager would. Returns all crashes since the last
    /// call.
    pub fn restart_crashed(&self) -> Result<Vec<Crash>> {
        for host in &self.hosts {
            let state = &mut *host.state.lock();
            if let (0, Some(process)) = (state.holds, &mut state.process)
                && let Some(status) = process.try_wait()?
            {
                self.crashes.lock().push(Crash { node: host.id, status: status.to_string() });
                self.launch(host, state)?;
            }
        }
        // A node aborts if its fsyncs cannot be observed. That is a failure of the harness, and not a crash to report.
        for shim in self.hosts.iter().flat_map(|host| &host.shim) {
            shim.check()?;
        }
        Ok(std::mem::take(&mut self.crashes.lock()))
    }

    /// Simulates a power loss on the disk of a node that is held down, and gives the node a new boot id. Returns how
    /// many bytes it loses.
    pub fn lose_power(&self, node: Node, rng: &mut Rng) -> Result<u64> {
        let host = self.host(node);
        let _state_lock = host.state.lock();
        let (disk, shim) = host.disk.as_ref().zip(host.shim.as_ref()).context("fsyncs are not being observed")?;
        shim.check()?;
        ensure!(disk.has_seen_an_fsync(), "node {node} made no fsync call through a dynamically linked libc");
        self.network.change_boot_id(node)?;
        disk.lose_power(rng).with_context(|| format!("cannot cut the power of node {node}"))
    }

    /// Delays each of a node's fsyncs by `delay_ms`, even across a restart, until the result is dropped.
    pub(crate) fn slow_down_fsyncs(&self, node: Node, delay_ms: u64) -> Result<Slowdown> {
        Ok(self.host(node).shim.as_ref().context("fsyncs are not being observed")?.slow_down(delay_ms))
    }

    /// Empties the data directory of a node that is held down.
    pub fn wipe(&self, node: Node) -> Result<()> {
        let host = self.host(node);
        let _state_lock = host.state.lock();
        fs::remove_dir_all(&host.data_dir)?;
        fs::create_dir(&host.data_dir)?;
        self.bit_flips.lock().retain(|flip| flip.node != node);
        self.format_storage(host)
    }

    fn format_storage(&self, host: &NodeHost) -> Result<()> {
        self.program.format_storage(&host.settings_file)?;
        if let Some(disk) = &host.disk {
            disk.mark_all_flushed()?;
        }
        Ok(())
    }

    fn launch(&self, host: &NodeHost, state: &mut ProcessState) -> Result<()> {
        let mut command = self.network.in_namespace_of(host.id, self.program.node_command(&host.settings_file));
        if let Some(shim) = &host.shim {
            shim.preload_into(&mut command);
        }
        writeln!(&host.log, "--- started at {}", jiff::Timestamp::now())?;
        command.stdin(Stdio::null()).stdout(host.log.try_clone()?).stderr(host.log.try_clone()?);
        state.is_stopping = false;
        state.process = Some(command.spawn().with_context(|| format!("cannot start node {}", host.id))?);
        Ok(())
    }

    fn host(&self, node: Node) -> &NodeHost {
        &self.hosts[node as usize - 1]
    }
}

/// Whether `status` is a proper reaction to SIGTERM. Death by the signal itself counts, since it may arrive before the
/// node has installed its handler.
fn is_orderly(status: ExitStatus) -> bool {
    matches!(status.code(), Some(0 | STOPPED_BY_SIGTERM)) || status.signal() == Some(Signal::TERM.as_raw())
}
