//! Why a partition's metadata last changed.

use std::fmt;

use floodmark_wire::NodeId;
use serde::{Deserialize, Serialize};

use crate::BrokerState;

/// The reason for a change to a partition, to show to people. No election or replication rule depends on it. It is
/// stored, so new variants go at the end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PartitionChangeCause {
    #[default]
    Creation,
    /// A replica's broker has changed to this state.
    Broker(NodeId, BrokerState),
    MinIsrChanged,
    DurabilityChanged,
    FollowersCaughtUp,
    FollowersLag,
    LeaderCannotWrite,
    NoFollowerResponds,
    PreferredReplica,
    Damage(NodeId),
    FailedDirectory(NodeId),
    Reassignment,
    LogsCompared,
    UncleanElection,
    Restore,
}

/// Writes a clause that completes "because …".
impl fmt::Display for PartitionChangeCause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Broker(id, state) => return write!(formatter, "broker {id} {}", state.describe_transition()),
            Self::Damage(id) => return write!(formatter, "broker {id} has found damage in its log"),
            Self::FailedDirectory(id) => return write!(formatter, "a directory of broker {id} has failed"),
            Self::Creation => "the partition was created",
            Self::MinIsrChanged => "min.insync.replicas has changed",
            Self::DurabilityChanged => "write.caching or flush.messages has taken effect",
            Self::FollowersCaughtUp => "a follower has caught up",
            Self::FollowersLag => "a follower does not keep up",
            Self::LeaderCannotWrite => "the leader cannot write to its disk",
            Self::NoFollowerResponds => "the leader hears from no follower",
            Self::PreferredReplica => "the preferred replica is in sync",
            Self::Reassignment => "the partition is reassigned",
            Self::LogsCompared => "the replicas have compared their logs",
            Self::UncleanElection => "no live replica is known to hold every committed record",
            Self::Restore => "the metadata was restored",
        })
    }
}

impl BrokerState {
    /// Describes a broker that has just changed to this state, in words that complete "broker 1 …".
    pub fn describe_transition(self) -> &'static str {
        match self {
            Self::Active => "is active",
            Self::Fenced => "is down",
            Self::Silent => "has gone silent",
            Self::Stopped => "is stopping",
            Self::Unregistered => "is unregistered",
        }
    }
}
