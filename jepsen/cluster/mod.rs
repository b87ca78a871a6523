//! The nodes as processes.
//!
//! Faults overlap, so a node counts those that hold it down, and starts again when the last lets go.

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

/// What a JVM exits with after an orderly stop on SIGTERM.
const STOPPED_BY_SIGTERM: i32 = 143;

pub struct Cluster {
    program: BrokerProgram,
    pub network: Network,
    hosts: Vec<NodeHost>,
    bit_flips: Mutex<Vec<BitFlip>>,
    crashes: Mutex<Vec<Crash>>,
}

struct NodeHost {
    id: Node,
    address: SocketAddr,
    settings_file: PathBuf,
    data_dir: PathBuf,
    log: File,
    /// Only in a run that may cut the power, since copying what is synced takes time and memory.
    disk: Option<Arc<ShadowDisk>>,
    /// Only in a run that may cut the power or slow a disk.
    shim: Option<FsyncShim>,
    state: Mutex<ProcessState>,
}

#[derive(Default)]
struct ProcessState {
    process: Option<Child>,
    holds: usize,
    is_stopping: bool,
}

pub struct StopResult {
    pub was_running: bool,
    pub is_in_time: bool,
}

/// A node has ended when nobody asked it to, or has failed to stop as asked.
#[derive(Serialize, Deserialize)]
pub struct Crash {
    pub node: Node,
    pub status: String,
}

impl HistoryEvent for Crash {
    const KIND: &str = "crash";
}

impl Cluster {
    /// Does not wait for the nodes to be ready.
    pub fn start(plan: &RunPlan) -> Result<Self> {
        let (setup, network) = (&plan.setup, Network::new(plan)?);
        let (listeners, mut hosts) = (network.listeners(setup)?, Vec::new());
        for (id, own) in setup.node_ids().zip(&listeners) {
            let name = format!("node-{id}");
            let (data, settings) = (plan.scratch.join(&name), plan.folder.join(format!("{name}.properties")));
            fs::create_dir(&data)?;
            fs::write(&settings, settings::properties_file(setup, id, &listeners, &data))?;
            let may_cut_power = nemesis::may_cause(setup, Fault::cuts_power);
            let disk = if may_cut_power { Some(Arc::new(ShadowDisk::new(&data)?)) } else { None };
            let needs_shim = may_cut_power || nemesis::may_cause(setup, Fault::slows_fsyncs);
            let shim = if needs_shim { Some(FsyncShim::install(&plan.scratch, &name, disk.clone())?) } else { None };
            let log = File::options().create(true).append(true).open(plan.folder.join(format!("{name}.log")))?;
            hosts.push(NodeHost {
                id,
                address: own.broker,
                settings_file: settings,
                data_dir: data,
                log,
                disk,
                shim,
                state: Mutex::default(),
            });
        }
        let cluster = Self {
            program: plan.program.clone(),
            network,
            hosts,
            bit_flips: Mutex::default(),
            crashes: Mutex::default(),
        };
        cluster.hosts.iter().try_for_each(|host| cluster.format_storage(host))?;
        cluster.hosts.iter().try_for_each(|host| cluster.launch(host, &mut host.state.lock()))?;
        Ok(cluster)
    }

    pub fn address(&self, node: Node) -> SocketAddr {
        self.host(node).address
    }

    pub fn bootstrap(&self) -> String {
        join(self.hosts.iter().map(|host| host.address), ",")
    }

    /// Holds the nodes down until [`Self::release`]. Returns how many were running.
    pub fn kill(&self, nodes: &[Node]) -> Result<u64> {
        let hosts = self.hosts.iter().filter(|host| nodes.contains(&host.id));
        let mut states: Vec<_> = hosts.map(|host| (host.id, host.state.lock())).collect();
        for (_, state) in &mut states {
            state.holds += 1;
            state.process.iter_mut().try_for_each(Child::kill)?;
        }
        let mut killed = 0;
        for (node, state) in &mut states {
            let Some(status) = state.process.take().map(|mut process| process.wait()).transpose()? else { continue };
            if status.signal() == Some(Signal::KILL.as_raw()) {
                killed += 1;
            } else if !(state.is_stopping && is_orderly(status)) {
                self.crashes.lock().push(Crash { node: *node, status: status.to_string() });
            }
        }
        Ok(killed)
    }

    /// The same by SIGTERM, and by SIGKILL after `patience`.
    pub fn stop(&self, node: Node, patience: Duration) -> Result<StopResult> {
        let state = &self.host(node).state;
        state.lock().holds += 1;
        state.lock().is_stopping = true;
        let was_running = self.signal(node, Signal::TERM)?;
        let has_ended = || state.lock().process.as_mut().is_none_or(|process| !matches!(process.try_wait(), Ok(None)));
        let is_in_time = wait_until(patience, has_ended);
        self.kill(&[node])?;
        state.lock().holds -= 1;
        Ok(StopResult { was_running, is_in_time })
    }

    pub fn release(&self, node: Node) -> Result<()> {
        let host = self.host(node);
        let mut state = host.state.lock();
        state.holds -= 1;
        if state.holds == 0 { self.launch(host, &mut state) } else { Ok(()) }
    }

    /// Returns whether the node was running.
    pub fn signal(&self, node: Node, signal: Signal) -> Result<bool> {
        let mut state = self.host(node).state.lock();
        let Some(process) = &mut state.process else { return Ok(false) };
        // Once it has been waited for, its id may be another's.
        let is_running = process.try_wait()?.is_none();
        if is_running {
            kill_process(Pid::from_child(process), signal)?;
        }
        Ok(is_running)
    }

    /// Starts the nodes that have ended unasked, as a service manager would. Returns all crashes since the last call.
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
        // A node aborts if its syncs cannot be observed, which is not its fault.
        self.hosts.iter().flat_map(|host| &host.shim).try_for_each(FsyncShim::check)?;
        Ok(std::mem::take(&mut self.crashes.lock()))
    }

    /// For a node that is held down. Returns how many bytes it loses.
    pub fn lose_power(&self, node: Node, rng: &mut Rng) -> Result<u64> {
        let host = self.host(node);
        let _turn = host.state.lock();
        let (disk, shim) = host.disk.as_ref().zip(host.shim.as_ref()).context("syncs are not being watched")?;
        shim.check()?;
        ensure!(disk.has_seen_an_fsync(), "node {node} was never seen to sync: it must call libc, linked dynamically");
        self.network.change_boot_id(node)?;
        disk.lose_power(rng).with_context(|| format!("cannot cut the power of node {node}"))
    }

    /// Makes each of a node's syncs take this much longer, also after a restart, until the result is dropped.
    pub(crate) fn slow_down_fsyncs(&self, node: Node, delay_ms: u64) -> Result<Slowdown> {
        Ok(self.host(node).shim.as_ref().context("syncs are not being watched")?.slow_down(delay_ms))
    }

    /// For a node that is held down.
    pub fn wipe(&self, node: Node) -> Result<()> {
        let host = self.host(node);
        let _turn = host.state.lock();
        fs::remove_dir_all(&host.data_dir).and_then(|()| fs::create_dir(&host.data_dir))?;
        self.bit_flips.lock().retain(|flip| flip.node != node);
        self.format_storage(host)
    }

    fn format_storage(&self, host: &NodeHost) -> Result<()> {
        self.program.format_storage(&host.settings_file)?;
        Ok(host.disk.iter().try_for_each(|disk| disk.mark_all_flushed())?)
    }

    fn launch(&self, host: &NodeHost, state: &mut ProcessState) -> Result<()> {
        let mut command = self.network.in_namespace_of(host.id, self.program.node_command(&host.settings_file));
        host.shim.iter().for_each(|shim| shim.preload_into(&mut command));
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

/// SIGTERM ends a node outright if it comes before the node has set up its handler.
fn is_orderly(status: ExitStatus) -> bool {
    matches!(status.code(), Some(0 | STOPPED_BY_SIGTERM)) || status.signal() == Some(Signal::TERM.as_raw())
}
