//! Replication throttles: which replicas are throttled, and to what rate (KIP-73).

use std::collections::BTreeSet;
use std::str::FromStr;

use floodmark_wire::NodeId;

use crate::table::{
    FOLLOWER_THROTTLED_RATE, FOLLOWER_THROTTLED_REPLICAS, LEADER_THROTTLED_RATE, LEADER_THROTTLED_REPLICAS,
    LOG_DIR_MOVE_RATE,
};
use crate::{ConfigSources, Overridable, Overrides, split_list};

pub const THROTTLED_REPLICAS_SETTINGS: [&str; 2] =
    [LEADER_THROTTLED_REPLICAS.setting.name, FOLLOWER_THROTTLED_REPLICAS.setting.name];
pub const ALL_REPLICAS: &str = "*";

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
        if text.trim() == ALL_REPLICAS {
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

/// The cluster-wide settings by which `--throttle` limits reassignments to `rate`. The rate for moves between log
/// directories is one byte per second higher than the other two. No operator would choose that, so it marks them.
pub fn rates_for_reassignment(rate: u64) -> Overrides {
    let rate = rate.min(i64::MAX as u64 - 1);
    let rates = [(&LEADER_THROTTLED_RATE, rate), (&FOLLOWER_THROTTLED_RATE, rate), (&LOG_DIR_MOVE_RATE, rate + 1)];
    rates.into_iter().map(|(overridable, rate)| (overridable.setting.name.to_owned(), rate.to_string())).collect()
}

/// Whether the cluster-wide settings include those of [`rates_for_reassignment`].
pub fn are_rates_for_reassignment(cluster: &Overrides) -> bool {
    let leader_rate = cluster.get(LEADER_THROTTLED_RATE.setting.name).and_then(|rate| rate.parse().ok());
    leader_rate
        .is_some_and(|rate| rates_for_reassignment(rate).iter().all(|(name, rate)| cluster.get(name) == Some(rate)))
}

/// `None` if a topic with these settings has no throttled replicas. Otherwise, whether both of its lists are `*`.
pub fn throttles_all_replicas(topic: &Overrides) -> Option<bool> {
    let lists = THROTTLED_REPLICAS_SETTINGS.map(|name| topic.get(name).map_or("", String::as_str));
    (lists != ["", ""]).then(|| lists == [ALL_REPLICAS; 2])
}

/// Whether a topic was throttled by `--throttle`, or by Kafka's reassignment tool, which lists single replicas. A topic
/// with `*` and somebody else's rates was throttled for good by an operator.
pub fn is_throttled_for_reassignment(topic: &Overrides, has_rates_for_reassignment: bool) -> bool {
    throttles_all_replicas(topic).is_some_and(|covers_all| has_rates_for_reassignment || !covers_all)
}
