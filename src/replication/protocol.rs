//! The replication lane: one connection from each follower to each of its leaders.
//!
//! A follower states its position in a partition. That is a fetch with no time limit: the leader answers it once, when
//! it has records or finds that the logs diverge, and the follower then states its new position. A partition with no
//! news costs neither side anything. There are no errors and no back-off either: a position in an epoch that the
//! leader does not know yet simply waits until it does.

use std::time::Duration;

use floodmark_metadata::decide::BrokerLife;
use floodmark_wire::{EpochEnd, LeaderEpoch, Offset, PartitionId};
use serde::{Deserialize, Serialize};

/// A leader with nothing to say sends an empty reply this often, so that silence means a dead connection.
pub const KEEPALIVE: Duration = Duration::from_secs(1);

/// The follower's first message.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Open {
    pub follower: BrokerLife,
    pub max_partition_bytes: usize,
    pub max_reply_bytes: usize,
}

/// Each of the follower's later messages. `None` withdraws a position.
pub type Positions = Vec<(PartitionId, Option<Position>)>;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Position {
    pub leader_epoch: LeaderEpoch,
    pub end: EpochEnd,
    pub high_watermark: Offset,
}

/// A reply is a list of these, followed in the same frame by the records of each.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub partition: PartitionId,
    /// The position that this answers. It is void if the follower has moved since.
    pub position: Position,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Outcome {
    /// With no records this only brings the high watermark, and the position stands.
    Matches {
        high_watermark: Offset,
        record_bytes: usize,
    },
    Mismatch(Mismatch),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Mismatch {
    /// The leader's largest epoch not above the follower's last, and where it ends (KIP-595).
    Diverges(EpochEnd),
    /// The follower's log ends before the leader's begins.
    StartsAt(Offset),
}
