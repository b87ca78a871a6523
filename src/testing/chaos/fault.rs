//! The faults that can be asked for. This one definition gives the command line, the JSON and the Rust API.
//!
//! The doc comments are the help text of `floodmark chaos`.

use clap::{Args, Subcommand};
use serde::{Deserialize, Serialize};

use super::target::{LinkEnd, PartitionTarget, Target, deserialize_node_id, deserialize_optional_text, parse_node_id};

// A fault to inject, or an action that ends one.
#[derive(Clone, Debug, PartialEq, Subcommand, Serialize, Deserialize)]
#[serde(tag = "fault", rename_all = "kebab-case", deny_unknown_fields)]
pub enum Fault {
    /// End a node at once, as kill -9 does.
    #[command(after_help = "Example:\n  floodmark chaos kill leader:orders-0")]
    Kill {
        /// A node's id, controller, leader:TOPIC-PARTITION or coordinator:GROUP
        node: Target,
    },
    /// Shut a node down cleanly.
    #[command(after_help = "Example:\n  floodmark chaos stop controller")]
    Stop {
        /// The node, named as for kill
        node: Target,
    },
    /// Start a node that is down, and wait until it is ready if it can be.
    #[command(after_help = "Example:\n  floodmark chaos start 2")]
    Start {
        /// The node's id
        #[arg(value_parser = parse_node_id)]
        #[serde(deserialize_with = "deserialize_node_id")]
        node: u16,
    },
    /// Freeze a node. Its connections stay open.
    #[command(after_help = "Example:\n  floodmark chaos pause coordinator:billing")]
    Pause {
        /// The node, named as for kill
        node: Target,
    },
    /// Let a paused node go on.
    #[command(after_help = "Example:\n  floodmark chaos resume 2")]
    Resume {
        /// The node's id
        #[arg(value_parser = parse_node_id)]
        #[serde(deserialize_with = "deserialize_node_id")]
        node: u16,
    },
    /// Cut a node's links to all the other nodes. Clients still reach it.
    #[command(after_help = "Example:\n  floodmark chaos isolate leader:orders-0")]
    Isolate {
        /// The node, named as for kill
        node: Target,
    },
    /// Cut the link between two nodes, or between a node and its clients. A cut link is silent.
    #[command(
        after_help = "Example:\n  floodmark chaos cut 1 2\n  floodmark chaos cut leader:orders-0 clients --one-way"
    )]
    Cut {
        /// A node, named as for kill, or clients
        from: LinkEnd,
        /// The other end
        to: LinkEnd,
        /// Drop only what FROM sends to TO
        #[arg(long)]
        #[serde(default)]
        one_way: bool,
    },
    /// Slow down one link, or all of a node's links to the other nodes.
    #[command(after_help = "Example:\n  floodmark chaos delay 1 clients --ms 200")]
    Delay {
        /// A node, named as for kill, or clients
        from: LinkEnd,
        /// The other end [default: every node]
        to: Option<LinkEnd>,
        /// The extra time in each direction
        #[arg(long)]
        ms: u32,
    },
    /// End the cut and the delay of one link.
    #[command(after_help = "Example:\n  floodmark chaos reconnect 1 2")]
    Reconnect {
        /// A node, named as for kill, or clients
        from: LinkEnd,
        /// The other end
        to: LinkEnd,
    },
    /// Slow down every flush of a node's disk.
    #[command(after_help = "Example:\n  floodmark chaos slow-disk 3 --ms 500")]
    SlowDisk {
        /// The node, named as for kill
        node: Target,
        /// The extra time for each flush
        #[arg(long)]
        ms: u32,
    },
    /// Make a node's disk seem full. Nothing is written to fill it.
    #[command(after_help = "Example:\n  floodmark chaos fill-disk 3")]
    FillDisk {
        /// The node, named as for kill
        node: Target,
    },
    /// Kill a node and delete all its data. It stays down until start or heal.
    #[command(after_help = "Example:\n  floodmark chaos wipe 3")]
    Wipe {
        /// The node, named as for kill
        node: Target,
    },
    /// Fail or delay the clients' requests.
    #[command(after_help = "Example:\n  \
        floodmark chaos requests --api Produce --topic orders --error NOT_ENOUGH_REPLICAS --count 3\n  \
        floodmark chaos requests --api Produce --drop-reply --probability 0.1")]
    Requests(RequestFaults),
    /// Have the members of a group give up their partitions and be assigned again.
    #[command(after_help = "Example:\n  floodmark chaos rebalance billing")]
    Rebalance {
        /// The group [default: all]
        group: Option<String>,
    },
    /// Abort an open transaction as its timeout would.
    #[command(after_help = "Example:\n  floodmark chaos time-out-transaction payments-1")]
    TimeOutTransaction {
        /// The transactional id [default: all]
        id: Option<String>,
    },
    /// Give a partition without a leader to its best live replica, even if that loses records.
    #[command(after_help = "Example:\n  floodmark chaos elect-unclean orders-0")]
    ElectUnclean {
        /// TOPIC-PARTITION
        partition: PartitionTarget,
    },
    /// End every fault, start every node that is down, and wait until all replicas are in sync.
    #[command(after_help = "Example:\n  floodmark chaos heal")]
    Heal {},
}

// Which requests get a fault, and which fault. Exactly one of `error`, `delay_ms`, `close` and `drop_reply` must be set.
#[derive(Args, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RequestFaults {
    /// Answer with this Kafka error, by name or code. The request has no effect
    #[arg(long, allow_negative_numbers = true)]
    #[serde(deserialize_with = "deserialize_optional_text")]
    pub error: Option<String>,
    /// Serve the request this much later
    #[arg(long, value_name = "MS")]
    pub delay_ms: Option<u32>,
    /// Close the connection. The request has no effect
    #[arg(long)]
    pub close: bool,
    /// Apply the request, and close the connection in place of the reply
    #[arg(long)]
    pub drop_reply: bool,
    /// Only requests of this API, such as Produce or OffsetCommit
    #[arg(long)]
    pub api: Option<String>,
    /// Only requests about this topic
    #[arg(long)]
    pub topic: Option<String>,
    /// Only requests with this client.id
    #[arg(long)]
    pub client_id: Option<String>,
    /// Only this many requests, on all the nodes together [default: no limit]
    #[arg(long)]
    pub count: Option<u64>,
    /// The chance that a matching request gets the fault [default: 1]
    #[arg(long)]
    pub probability: Option<f64>,
}
