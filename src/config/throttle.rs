//! Replication throttles: which replicas are throttled, and to what rate (KIP-73).

use std::collections::BTreeSet;
use std::str::FromStr;

use floodmark_wire::NodeId;

use crate::table::{FOLLOWER_THROTTLED_RATE, LEADER_THROTTLED_RATE, LOG_DIR_MOVE_RATE};
use crate::{ConfigSources, Overridable, split_list};

/// The replicas of one topic that a throttle applies to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ThrottledReplicas {
    All,
    /// Pairs of partition index and broker.
    Listed(BTreeSet<(i32, NodeId)>),
}

/// One broker's throttle rates, in bytes per second. `None` means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ThrottleRates {
    pub leader: Option<u64>,
    pub follower: Option<u64>,
    pub log_dir_move: Option<u64>,
}

impl ThrottledReplicas {
    pub fn contains(&self, partition: i32, broker: NodeId) -> bool {
        match self {
            Self::All => true,
            Self::Listed(replicas) => replicas.contains(&(partition, broker)),
        }
    }
}

impl FromStr for ThrottledReplicas {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = |text: &str| text.parse::<i32>().ok().filter(|number| *number >= 0);
        let replica = |item: &str| {
            let pair =
                item.split_once(':').and_then(|(partition, broker)| number(partition).zip(number(broker).map(NodeId)));
            pair.ok_or_else(|| format!("expected * alone, or a list of PARTITION:BROKER, which {item:?} is not"))
        };
        if text.trim() == "*" {
            Ok(Self::All)
        } else {
            split_list(text).map(replica).collect::<Result<_, _>>().map(Self::Listed)
        }
    }
}

impl ThrottleRates {
    pub fn new(sources: ConfigSources<'_>) -> Self {
        let rate = |setting: &Overridable| Some(sources.parse::<u64>(setting)).filter(|&rate| rate < i64::MAX as u64);
        Self {
            leader: rate(&LEADER_THROTTLED_RATE),
            follower: rate(&FOLLOWER_THROTTLED_RATE),
            log_dir_move: rate(&LOG_DIR_MOVE_RATE),
        }
    }
}
