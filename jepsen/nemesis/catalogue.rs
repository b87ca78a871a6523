//! The faults by name, and what each needs and may do.

use std::fmt;
use std::str::FromStr;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::injection::Injection;
use super::{admin_operations, disks, network, processes};
use crate::setup::{Setup, System, join, write_flag_value};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    /// kill -9 of one node
    Kill,
    /// kill -9 of every node at once
    KillAll,
    /// A follower is held down until it leaves the ISR, and returns when all the rest of that has been killed
    KillIsr,
    /// SIGSTOP, and later SIGCONT
    Pause,
    /// SIGTERM and a new start, for each node in turn
    RollingRestart,
    /// One node is cut off from all the others
    Isolate,
    /// The largest minority is cut off from the majority
    Split,
    /// Two halves are cut apart, and one node still reaches both
    Bridge,
    /// One node's packets to the others vanish, or theirs to it
    OneWay,
    /// One node is cut off and let back, again and again
    Flapping,
    /// A share of one node's packets vanishes, the clients' too
    PacketLoss,
    /// One node goes silent, loses what it has not synced, and gets a new boot id
    PowerLoss,
    /// The same for every node at once
    PowerLossAll,
    /// One node is killed, and returns with an empty disk
    Wipe,
    /// One node is killed, and returns with a flipped bit in a segment, which it is then made to serve
    Corrupt,
    /// One node is killed, and returns without one file of a replica, which it is then made to serve
    LoseFile,
    /// Every sync of one node takes up to two seconds
    SlowDisk,
    /// Every sync of every node takes up to two seconds
    SlowDiskAll,
    /// A partition is moved off one node, and back
    Reassign,
    /// One node's vote is taken, and given back
    Reseat,
}

impl Fault {
    pub fn all() -> impl Iterator<Item = Self> {
        Self::value_variants().iter().copied()
    }

    pub(super) fn inject(self, attack: Injection<'_>) -> Result<()> {
        let strike = match self {
            Self::Kill => processes::kill,
            Self::KillAll => processes::kill_all,
            Self::KillIsr => processes::kill_isr,
            Self::Pause => processes::pause,
            Self::RollingRestart => processes::rolling_restart,
            Self::Isolate => network::isolate,
            Self::Split => network::split,
            Self::Bridge => network::bridge,
            Self::OneWay => network::one_way,
            Self::Flapping => network::flapping,
            Self::PacketLoss => network::packet_loss,
            Self::PowerLoss => disks::power_loss,
            Self::PowerLossAll => disks::power_loss_all,
            Self::Wipe => disks::wipe,
            Self::Corrupt => disks::corrupt,
            Self::LoseFile => disks::lose_file,
            Self::SlowDisk => disks::slow_disk,
            Self::SlowDiskAll => disks::slow_disk_all,
            Self::Reassign => admin_operations::reassign,
            Self::Reseat => admin_operations::reseat,
        };
        strike(attack)
    }

    pub fn cuts_power(self) -> bool {
        matches!(self, Self::PowerLoss | Self::PowerLossAll)
    }

    pub fn slows_fsyncs(self) -> bool {
        matches!(self, Self::SlowDisk | Self::SlowDiskAll)
    }

    /// Whether it harms one replica and leaves the rest of the node's disk alone.
    fn damages_a_replica(self) -> bool {
        matches!(self, Self::Corrupt | Self::LoseFile)
    }

    pub fn needs_namespaces(self) -> bool {
        self.cuts_power()
            || matches!(
                self,
                Self::Isolate | Self::Split | Self::Bridge | Self::OneWay | Self::Flapping | Self::PacketLoss
            )
    }

    /// Why these cannot make up a round.
    pub fn why_impossible(round: &[Self], setup: &Setup) -> Option<String> {
        let count = |fault| round.iter().filter(|each| **each == fault).count();
        if let Some(fault) = round.iter().find(|fault| setup.loopback && fault.needs_namespaces()) {
            Some(format!("the fault {fault} needs namespaces, which --loopback does without"))
        } else if count(Self::Reassign) > 1 || count(Self::Reseat) > 1 {
            Some("a round takes one reassign and one reseat at most".to_owned())
        } else if count(Self::Reseat) > 0 && setup.system == System::Kafka {
            Some("reseat cannot change the static quorum that Kafka is given".to_owned())
        } else if count(Self::Reseat) > 0 && count(Self::Wipe) > 0 && setup.nodes < 5 {
            Some("reseat+wipe would cost one of two voters its disk, and so the quorum; it takes --nodes 5".to_owned())
        } else {
            None
        }
    }

    /// Whether a node that it hits may lose records that were acknowledged.
    pub fn loses_data(self, setup: &Setup) -> bool {
        self == Self::Wipe || self.damages_a_replica() || self.cuts_power() && !setup.flushes_before_acknowledging()
    }

    /// Whether even by itself it is more than the system promises to survive. Kafka does not repair a replica.
    pub fn exceeds_promise(self, setup: &Setup) -> bool {
        self == Self::PowerLossAll && !setup.flushes_before_acknowledging()
            || self.damages_a_replica() && setup.system == System::Kafka
    }
}

/// Whom a fault is aimed at, when it begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Target {
    /// The leader of a partition under load
    Leader,
    /// The leader of the quorum
    Controller,
    /// The groups' coordinator
    Coordinator,
    /// Any node
    Any,
}

/// The faults of one round.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Combination {
    Of(Vec<Fault>),
    /// A random pair that is within the promise.
    Mixed,
}

impl Combination {
    pub const SHORT_HELP: &str =
        "The faults, with + between those that overlap, as in kill,isolate+pause [default: all that must be survived]";

    pub fn help() -> String {
        let values = Fault::value_variants().iter().filter_map(Fault::to_possible_value);
        let lines =
            values.map(|value| format!("- {}: {}\n", value.get_name(), value.get_help().cloned().unwrap_or_default()));
        format!("{}\n\n{}- mixed: A random pair that must be survived", Self::SHORT_HELP, String::from_iter(lines))
    }

    /// Those that it names.
    pub fn faults(&self) -> &[Fault] {
        if let Self::Of(faults) = self { faults } else { &[] }
    }
}

impl FromStr for Combination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unknown = |name| {
            format!("{name:?} is no fault; there are {}, and mixed by itself", join(Fault::value_variants(), ", "))
        };
        let faults = text.split('+').map(|name| Fault::from_str(name, false).map_err(|_| unknown(name)));
        if text == "mixed" { Ok(Self::Mixed) } else { faults.collect::<Result<_, _>>().map(Self::Of) }
    }
}

impl TryFrom<String> for Combination {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Combination> for String {
    fn from(combination: Combination) -> Self {
        combination.to_string()
    }
}

impl fmt::Display for Combination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Of(faults) => formatter.pad(&join(faults, "+")),
            Self::Mixed => formatter.pad("mixed"),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_flag_value(self, formatter)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_flag_value(self, formatter)
    }
}
