//! The faults that the failover benchmark injects, which node each one hits, and how long writes may stall because of
//! it.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use floodmark_wire::NodeId;
use rustix::process::Signal;

use crate::cluster::{BenchCluster, NODES, other_nodes};
use crate::wait::wait_until;

/// A fault in one node. To freeze a node is to send it SIGSTOP. To cut it is to isolate it from the other nodes, while
/// clients can still reach it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Fault {
    Terminate,
    KillLeader,
    KillController,
    FreezeFollower,
    CutFollower,
    FreezeLeader,
    CutLeader,
}

impl Fault {
    /// The target for the median write stall.
    pub fn target_stall(self) -> Duration {
        Duration::from_millis(match self {
            Self::Terminate => 150,
            Self::KillLeader => 300,
            Self::KillController => 800,
            Self::FreezeFollower | Self::CutFollower => 2000,
            Self::FreezeLeader | Self::CutLeader => 3000,
        })
    }

    /// The node to hit in a trial, counted from 1. If the fault suits any node, the controller is the victim in the
    /// second of every three trials.
    pub fn victim(self, trial: u32, controller: NodeId) -> NodeId {
        let [next, last] = other_nodes(controller);
        match self {
            Self::KillLeader => next,
            Self::KillController => controller,
            _ => [last, next, controller][trial as usize % 3],
        }
    }

    pub fn affects_a_leader(self) -> bool {
        !matches!(self, Self::FreezeFollower | Self::CutFollower)
    }

    pub fn is_network_partition(self) -> bool {
        matches!(self, Self::CutFollower | Self::CutLeader)
    }

    /// How many different nodes this fault restarts over several trials. A restart costs a Kafka node its JIT warm-up,
    /// so the faults that restart the fewest run first.
    pub fn nodes_restarted(self) -> usize {
        match self {
            Self::FreezeFollower | Self::CutFollower | Self::FreezeLeader | Self::CutLeader => 0,
            Self::KillLeader => 1,
            Self::Terminate | Self::KillController => NODES.len(),
        }
    }

    /// The request timeout to give the clients, if not their default. No broker can shorten a client's wait for a
    /// leader that has gone silent, which by default is 20 to 60 s.
    pub fn client_timeout(self) -> Option<Duration> {
        matches!(self, Self::FreezeLeader | Self::CutLeader).then_some(Duration::from_secs(1))
    }

    /// How long the fault lasts even if writes resume sooner, so that a second stall is measured too.
    pub fn min_duration(self) -> Duration {
        Duration::from_secs(if self.nodes_restarted() == 0 { 3 } else { 1 })
    }

    /// Injects the fault. If it ends the node's process, waits until the process has exited.
    pub async fn inject(self, cluster: &BenchCluster<'_>, victim: NodeId) -> Result<()> {
        let signal = match self {
            Self::CutFollower | Self::CutLeader => return cluster.network.isolate(victim),
            Self::FreezeFollower | Self::FreezeLeader => return cluster.process(victim).signal(Signal::STOP),
            Self::KillLeader | Self::KillController => Signal::KILL,
            Self::Terminate => Signal::TERM,
        };
        cluster.process(victim).signal(signal)?;
        wait_until("the node has ended", async || cluster.process(victim).has_ended()).await
    }

    /// Reconnects, resumes or restarts the victim, without waiting for it to rejoin the cluster.
    pub fn undo(self, cluster: &BenchCluster<'_>, victim: NodeId) -> Result<()> {
        match self {
            Self::CutFollower | Self::CutLeader => cluster.network.reconnect(victim),
            Self::FreezeFollower | Self::FreezeLeader => cluster.process(victim).signal(Signal::CONT),
            Self::Terminate | Self::KillLeader | Self::KillController => cluster.restart(victim),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Terminate => "SIGTERM of a node",
            Self::KillLeader => "kill -9 of a leader",
            Self::KillController => "kill -9 of a leader and controller",
            Self::FreezeFollower => "a follower frozen",
            Self::CutFollower => "a follower isolated",
            Self::FreezeLeader => "a leader frozen",
            Self::CutLeader => "a leader isolated",
        })
    }
}
