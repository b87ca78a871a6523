//! The faults, whom each strikes, and how long writes may stall for it.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use floodmark_wire::NodeId;
use rustix::process::Signal;

use crate::cluster::{BenchCluster, NODES, other_nodes};
use crate::wait::wait_until;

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
    /// The median to reach.
    pub fn target_stall(self) -> Duration {
        Duration::from_millis(match self {
            Self::Terminate => 150,
            Self::KillLeader => 300,
            Self::KillController => 800,
            Self::FreezeFollower | Self::CutFollower => 2000,
            Self::FreezeLeader | Self::CutLeader => 3000,
        })
    }

    /// Where either will do, the controller is the victim of the second trial in every three.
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

    /// Over several trials. A restart costs Kafka its warm-up, so the faults with the fewest go first.
    pub fn nodes_restarted(self) -> usize {
        match self {
            Self::FreezeFollower | Self::CutFollower | Self::FreezeLeader | Self::CutLeader => 0,
            Self::KillLeader => 1,
            Self::Terminate | Self::KillController => NODES.len(),
        }
    }

    /// No broker can shorten a client's wait for a leader that has gone silent, which by default is 20 to 60 s.
    pub fn client_timeout(self) -> Option<Duration> {
        matches!(self, Self::FreezeLeader | Self::CutLeader).then_some(Duration::from_secs(1))
    }

    /// How long the fault lasts even if writes resume sooner, so that a second stall is seen too.
    pub fn min_duration(self) -> Duration {
        Duration::from_secs(if self.nodes_restarted() == 0 { 3 } else { 1 })
    }

    /// Returns when the fault is complete: a node that is to end has ended.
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

    /// Does not wait for the node to rejoin.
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
            Self::CutFollower => "a follower cut off",
            Self::FreezeLeader => "a leader frozen",
            Self::CutLeader => "a leader cut off",
        })
    }
}
