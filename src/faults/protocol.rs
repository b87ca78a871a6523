//! The messages between a test cluster's supervisor and one of its nodes. Each is a bincode value in a frame.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use floodmark_broker::fault_hooks::{AcknowledgedWrite, RequestFault};
use floodmark_replication::LogOffsets;
use floodmark_wire::{LeaderEpoch, NodeId, Offset, PartitionId, native};
use serde::{Deserialize, Serialize};

pub const MAX_FRAME_BYTES: usize = 64 << 20;

pub fn encode_frame(message: &impl Serialize) -> Vec<u8> {
    let body = native::encode(message);
    [&(body.len() as u32).to_be_bytes()[..], &body].concat()
}

/// The supervisor's first message. The node reads it before it opens any file or socket.
#[derive(Serialize, Deserialize)]
pub struct NodeSetup {
    pub faults: NodeFaults,
    /// Whether the node reports every write that it acknowledges.
    pub tracks_writes: bool,
    pub chaos_url: Option<String>,
}

/// All the faults that are in effect on one node.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeFaults {
    pub is_paused: bool,
    pub is_disk_full: bool,
    /// How much longer each flush takes.
    pub flush_delay: Duration,
    /// The links that have a fault. The faults of a connection between two nodes are applied by the node that dialled.
    pub links: BTreeMap<Peer, LinkFaults>,
    pub request_rules: Vec<RequestRule>,
}

/// Who is at the other end of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Peer {
    Clients,
    /// The node that listens on this port.
    Port(u16),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkFaults {
    pub is_outbound_cut: bool,
    pub is_inbound_cut: bool,
    /// How much longer data takes in each direction.
    pub delay: Duration,
}

/// Which of the clients' requests get a fault.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RequestRule {
    pub fault: RequestFault,
    /// If this is empty, every API matches.
    pub api_keys: Vec<i16>,
    pub topic: Option<String>,
    pub client_id: Option<String>,
    pub probability: f64,
    /// How many requests get the fault, on all the nodes together.
    pub max_hits: Option<u64>,
    /// A file to which the nodes append one byte for each request that the rule chooses. The kernel orders the appends,
    /// so the nodes agree on which requests come first without asking each other.
    pub hit_file: PathBuf,
}

impl RequestRule {
    /// How many requests have had the fault.
    pub fn hits(&self) -> u64 {
        // The file is gone only if the cluster has just been healed.
        let chosen = std::fs::metadata(&self.hit_file).map_or(0, |file| file.len());
        chosen.min(self.max_hits.unwrap_or(u64::MAX))
    }
}

/// A request from the supervisor. It travels with a number, which the reply repeats.
#[derive(Serialize, Deserialize)]
pub enum NodeRequest {
    /// Replaces the node's faults. The reply is `()`.
    SetFaults(NodeFaults),
    Query(Query),
}

/// A request that needs the running node. Each variant names the type of its reply.
#[derive(Clone, Serialize, Deserialize)]
pub enum Query {
    /// [`NodeStatus`]
    Status,
    /// `Option<NodeId>`
    Leader(PartitionName),
    /// `Option<NodeId>`, for a group.
    Coordinator(String),
    /// `Vec<String>`, the groups that now rebalance.
    Rebalance(Option<String>),
    /// `Vec<String>`, the transactional ids whose transaction was aborted.
    TimeOutTransactions(Option<String>),
    /// `()`
    ElectUnclean(PartitionName),
    /// `Option<LogOffsets>`, of the node's own replica.
    LogOffsets(PartitionName),
    /// `String`, the HTML of the partition's figures and bars.
    RenderLogs(PartitionName, BTreeMap<NodeId, SeenLog>),
    /// `String`, the HTML of the partition's timeline.
    RenderTimeline(PartitionName),
    /// `Vec<EpochFate>`, in the same order.
    EpochFates(Vec<(PartitionId, LeaderEpoch)>),
    /// `()`. One of the node's tasks panics, for the test of what follows from that.
    Panic,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PartitionName {
    pub topic: String,
    pub index: i32,
}

/// The last offsets that a replica has reported to the supervisor.
#[derive(Clone, Serialize, Deserialize)]
pub struct SeenLog {
    pub offsets: LogOffsets,
    pub at_ms: i64,
    pub is_current: bool,
}

/// What has become of the records that were written to a partition in one leader epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EpochFate {
    /// Only the partition's leader can tell.
    Unknown,
    TopicDeleted,
    TruncatedFrom(Offset),
}

/// How a node is doing, and what it knows of the cluster.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeStatus {
    /// Why the node serves no clients, if it does not.
    pub not_ready: Option<String>,
    /// Why the cluster cannot count on the node as much as before a fault, if it cannot.
    pub not_recovered: Option<String>,
    /// Whether the node has the controller role, and has not got its vote back after a wipe.
    pub awaits_vote: bool,
    pub controller: Option<NodeId>,
    pub term: u64,
    pub metadata_version: u64,
}

/// Any message from a node.
#[derive(Serialize, Deserialize)]
pub enum NodeMessage {
    /// The number of the request, and the encoded reply or the reason why there is none.
    Reply(u64, Result<Vec<u8>, String>),
    Acknowledged(AcknowledgedWrite),
}
