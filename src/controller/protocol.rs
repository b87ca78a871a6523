//! The messages on the control channel between nodes. Any change to them must raise the protocol number in the
//! handshake.

use std::time::Duration;

use crate::FailureTimeouts;
use bytes::Bytes;
use floodmark_host::Address;
use floodmark_metadata::AppliedMetadata;
use floodmark_metadata::decide::{BrokerIdAndEpoch, Command};
use floodmark_metadata::timeline::Actor;
use floodmark_peer::Channel;
use floodmark_raft::{ChangeBatch, KeyChange, QuorumId, VoterId};
use floodmark_wire::{ApiError, DirectoryId, FormatLevel, IncarnationId, NodeId, native};
use serde::{Deserialize, Serialize};

/// Any request to a voter.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ControlRequest {
    /// A Raft message. The response holds Raft's own response.
    Raft(Bytes),
    /// Asks for the voter's [`ProbeResponse`].
    Probe,
    /// From here on, the connection carries [`NodeHeartbeat`]s to the voter and [`VoterView`]s back.
    Heartbeats(HeartbeatHello),
    Controller(CallerHistory, ControllerRequest),
}

/// The metadata history that the calling node belongs to. A controller with another history does nothing for it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CallerHistory {
    /// The only quorum that may serve the request, if the node belongs to one.
    pub quorum: Option<QuorumId>,
    /// The newest metadata that the node has acted on.
    pub applied_metadata: Option<AppliedMetadata>,
}

/// The requests that only the active controller serves.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ControllerRequest {
    /// Asks to be brought into the quorum.
    Join(VoterId, Address),
    /// Says that a fenced broker is alive and ready to serve.
    Activate(BrokerIdAndEpoch),
    /// Runs a decision, and responds once its changes are committed. The timeline attributes them to the actor.
    Decide(Command, Option<Actor>),
    /// Asks for the [`QuorumId`] and a [`MetadataDelta`] from this version. The response is held for a while if there
    /// is nothing newer.
    FetchMetadata(u64),
    /// Asks for a metadata version that includes everything committed so far. The controller responds once a majority
    /// has confirmed that it still leads.
    NewestVersion,
    /// Asks for a [`QuorumReport`].
    Describe,
    AddVoter(VoterSelector),
    RemoveVoter(VoterSelector),
    RemoveLearner(NodeId),
}

/// Names a member of the quorum. With no directory id, it matches the node whatever its directory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct VoterSelector {
    pub id: NodeId,
    pub directory: Option<DirectoryId>,
}

/// A voter's response to a [`ControlRequest`].
#[derive(Debug, Serialize, Deserialize)]
pub enum ControlResponse {
    /// The request was handled, and `result` holds its encoded response or its error. For a decision, `version` is a
    /// metadata version that includes its changes.
    Done { result: Result<Bytes, ApiError>, version: u64 },
    /// This voter is not the active controller. It gives the controller's address, if it knows that.
    NotController(Option<Address>),
    /// This controller leads a different quorum from the one that the caller belongs to.
    OtherQuorum,
    /// The history of this controller's quorum lacks metadata that the caller has acted on.
    LacksHistory(Option<QuorumId>),
}

impl ControlResponse {
    pub fn success(value: &impl Serialize) -> Self {
        Self::Done { result: Ok(native::encode(value).into()), version: 0 }
    }

    pub fn from_result(outcome: Result<(), ApiError>) -> Self {
        outcome.map_or_else(Self::error, |()| Self::success(&()))
    }

    pub fn error(error: ApiError) -> Self {
        Self::Done { result: Err(error), version: 0 }
    }
}

/// What a voter says about itself, for forming the quorum and for checking a new address or format level.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ProbeResponse {
    pub voter: VoterId,
    pub history: VoterHistory,
    pub newest_format: FormatLevel,
}

/// Whether a voter has ever been in a quorum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum VoterHistory {
    /// The voter has never been part of a cluster.
    Empty,
    /// The voter's data directories have been part of a cluster, but its quorum files are gone.
    Lost,
    InQuorum,
}

/// The committed metadata that a node outside the quorum needs in order to catch up.
#[derive(Debug, Serialize, Deserialize)]
pub enum MetadataDelta {
    Batches(Vec<ChangeBatch>),
    Snapshot { version: u64, records: Vec<KeyChange> },
}

/// A node's first message on a heartbeat connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeartbeatHello {
    pub incarnation: IncarnationId,
    /// The node's id, if it is a voter.
    pub voter: Option<NodeId>,
    /// Where the voter can connect to the node, on `channel`, to find out whether it has died.
    pub address: Address,
    pub channel: Channel,
    pub heartbeat_interval: Duration,
    /// The version of Floodmark that the node runs.
    pub release: String,
}

/// The message that a node sends to each voter at every heartbeat interval.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct NodeHeartbeat {
    /// The newest metadata version that the node's replicas act on.
    pub applied_version: u64,
    /// The newest [`VoterView::liveness_check`] that the node has received from this voter.
    pub liveness_check: u64,
    /// Whether the heartbeat comes through another voter.
    pub is_relayed: bool,
}

/// One voter's assessment of the brokers, which it sends back on every heartbeat connection.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VoterView {
    pub voter: NodeId,
    pub quorum: Option<QuorumId>,
    /// A counter that the voter raises to find out who is alive right now. Each node echoes it in its heartbeats.
    pub liveness_check: u64,
    /// False for a learner. It does not get the brokers' heartbeats, so its assessment is ignored.
    pub has_vote: bool,
    pub is_controller: bool,
    /// The version of the voter's metadata image.
    pub version: u64,
    /// The active brokers that the voter does not assess as alive.
    pub suspected: Vec<BrokerIdAndEpoch>,
    /// The brokers that are not active in the voter's metadata.
    pub inactive: Vec<BrokerIdAndEpoch>,
    /// The brokers whose heartbeats reach the voter only through another voter.
    pub relayed: Vec<BrokerIdAndEpoch>,
    /// The lowest metadata version that any active and live broker has applied.
    pub version_applied_by_all: u64,
    /// The addresses of all the voters, so that a node configured with only some of them can do without those.
    pub voters: Vec<Address>,
    /// The other voters that this one hears without a relay, and to which it can therefore relay.
    pub voters_heard_directly: Vec<Address>,
    pub heartbeat_interval: Duration,
}

/// The interval at which both ends of a heartbeat connection send. Each end judges the other by its own timeouts, so
/// both use the shorter of their intervals.
pub fn agreed_heartbeat_interval(own_timeouts: FailureTimeouts, peer_interval: Duration) -> Duration {
    own_timeouts.heartbeat_interval.min(peer_interval.max(Duration::from_millis(10)))
}

/// The quorum as its leader sees it. Log ends are counted in Raft entries.
#[derive(Debug, Serialize, Deserialize)]
pub struct QuorumReport {
    pub leader: NodeId,
    pub term: u64,
    pub committed_end: u64,
    /// The name of the leader's controller listener, or empty if it has none.
    pub listener_name: String,
    pub voters: Vec<QuorumMember>,
    /// Learners, and the brokers that follow the metadata from outside the quorum.
    pub observers: Vec<QuorumMember>,
}

/// One voter or observer in a [`QuorumReport`].
#[derive(Debug, Serialize, Deserialize)]
pub struct QuorumMember {
    pub id: NodeId,
    pub directory: DirectoryId,
    /// `None` for a broker outside the quorum.
    pub address: Option<Address>,
    pub log_end: Option<u64>,
    /// The time since the leader last heard from this member.
    pub silence: Option<Duration>,
    /// The version of Floodmark that the member last ran, if it has the controller role and the leader has heard of it.
    pub release: Option<String>,
}
