//! The list of faults and targets, with what each fault needs and which guarantees it may exceed.

use std::fmt;
use std::str::FromStr;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::injection::Injection;
use super::{admin_operations, disks, network, processes};
use crate::setup::{Setup, System, join, write_flag_value};

/// A kind of fault. The comments on the variants are the text of `--help`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    /// kill -9 of one node
    Kill,
    /// kill -9 of every node at once
    KillAll,
    /// A follower is kept down until it leaves the ISR, and is restarted once the rest of the ISR has been killed
    KillIsr,
    /// SIGSTOP, and later SIGCONT
    Pause,
    /// SIGTERM and a restart, for one node after another
    RollingRestart,
    /// One node is isolated from all the others
    Isolate,
    /// The largest minority is isolated from the majority
    Split,
    /// Two halves cannot reach each other, but one node still reaches both
    Bridge,
    /// One node's packets to the other nodes are dropped, or their packets to it
    OneWay,
    /// One node is isolated and reconnected, again and again
    Flapping,
    /// A percentage of one node's packets is dropped, including those to and from clients
    PacketLoss,
    /// One node goes silent, loses what it has not flushed, and gets a new boot id
    PowerLoss,
    /// Every node loses power at once
    PowerLossAll,
    /// One node is killed, and returns with an empty disk
    Wipe,
    /// One node is killed, and returns with a flipped bit in a segment, which it is then made to serve
    Corrupt,
    /// One node is killed, and returns without one file of a replica, which it is then made to serve
    LoseFile,
    /// Every fsync of one node takes up to two seconds
    SlowDisk,
    /// Every fsync of every node takes up to two seconds
    SlowDiskAll,
    /// A partition is moved off one node, and back
    Reassign,
    /// One node is removed from the quorum's voters, and added again
    Reseat,
}

impl Fault {
    pub fn all() -> impl Iterator<Item = Self> {
        Self::value_variants().iter().copied()
    }

    /// Causes the fault, lets it last, ends it, and records it.
    pub(super) fn inject(self, injection: Injection<'_>) -> Result<()> {
        let inject = match self {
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
        inject(injection)
    }

    pub fn cuts_power(self) -> bool {
        matches!(self, Self::PowerLoss | Self::PowerLossAll)
    }

    pub fn slows_fsyncs(self) -> bool {
        matches!(self, Self::SlowDisk | Self::SlowDiskAll)
    }

    /// Whether the fault damages one replica and leaves the rest of the node's disk alone.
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

    /// Says why these faults cannot make up a round in this setup, or returns `None` if they can.
    pub fn why_impossible(round: &[Self], setup: &Setup) -> Option<String> {
        let count = |fault| round.iter().filter(|candidate| **candidate == fault).count();
        if let Some(fault) = round.iter().find(|fault| setup.loopback && fault.needs_namespaces()) {
            Some(format!("the fault {fault} needs namespaces, which --loopback does not use"))
        } else if count(Self::Reassign) > 1 || count(Self::Reseat) > 1 {
            Some("a round can have at most one reassign and one reseat".to_owned())
        } else if count(Self::Reseat) > 0 && setup.system == System::Kafka {
            Some("reseat cannot change the static quorum that Kafka is given".to_owned())
        } else if count(Self::Reseat) > 0 && count(Self::Wipe) > 0 && setup.nodes < 5 {
            Some("reseat+wipe would wipe one of only two voters, and so lose the quorum; it takes --nodes 5".to_owned())
        } else {
            None
        }
    }

    /// Whether a node that this fault hits may lose acknowledged records.
    pub fn loses_data(self, setup: &Setup) -> bool {
        let loses_unflushed_records = self.cuts_power() && !setup.flushes_before_acknowledging();
        self == Self::Wipe || self.damages_a_replica() || loses_unflushed_records
    }

    /// Whether this fault, even alone, is more than the system promises to survive.
    pub fn exceeds_promise(self, setup: &Setup) -> bool {
        let loses_every_copy = self == Self::PowerLossAll && !setup.flushes_before_acknowledging();
        // Kafka does not repair a damaged replica.
        let stays_damaged = self.damages_a_replica() && setup.system == System::Kafka;
        loses_every_copy || stays_damaged
    }
}

/// Which node a fault is aimed at. The node is looked up when the fault begins.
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
    /// These faults, overlapping in time.
    Of(Vec<Fault>),
    /// A random pair of faults that the system promises to survive.
    Mixed,
}

impl Combination {
    pub const SHORT_HELP: &str =
        "The faults, with + between those that overlap, as in kill,isolate+pause [default: all that must be survived]";

    /// The long help of `--faults`, which lists every fault.
    pub fn help() -> String {
        let values = Fault::value_variants().iter().filter_map(Fault::to_possible_value);
        let lines =
            values.map(|value| format!("- {}: {}\n", value.get_name(), value.get_help().cloned().unwrap_or_default()));
        format!("{}\n\n{}- mixed: A random pair that must be survived", Self::SHORT_HELP, String::from_iter(lines))
    }

    /// The faults that this combination names. [`Self::Mixed`] names none.
    pub fn faults(&self) -> &[Fault] {
        if let Self::Of(faults) = self { faults } else { &[] }
    }
}

impl FromStr for Combination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unknown = |name| {
            format!(
                "{name:?} is not a fault; the faults are {}, or mixed by itself",
                join(Fault::value_variants(), ", ")
            )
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
