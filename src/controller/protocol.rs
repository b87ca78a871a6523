//! What nodes say on the control lane. Any change here raises the protocol number in the handshake.

use std::time::Duration;

use bytes::Bytes;
use floodmark_config::FailureTimeouts;
use floodmark_host::Address;
use floodmark_metadata::AppliedMetadata;
use floodmark_metadata::decide::{BrokerIdAndEpoch, Command};
use floodmark_peer::Channel;
use floodmark_raft::{ChangeBatch, KeyChange, QuorumId, VoterId};
use floodmark_wire::{ApiError, DirectoryId, FormatLevel, IncarnationId, NodeId, native};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ControlRequest {
    /// Answered with Raft's reply.
    Raft(Bytes),
    /// Answered with the voter's [`Standing`].
    Probe,
    /// From here on the connection carries [`Beat`]s one way, and [`View`]s the other.
    Heartbeats(HeartbeatHello),
    Controller(CallerHistory, ControllerRequest),
}

/// The history that a node belongs to. A controller with another history does nothing for it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CallerHistory {
    /// The only quorum that may answer, if the node is tied to one.
    pub quorum: Option<QuorumId>,
    pub applied_metadata: Option<AppliedMetadata>,
}

/// What only the active controller answers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ControllerRequest {
    /// Asks to be brought into the quorum.
    Join(VoterId, Address),
    /// Says that a fenced broker is alive and ready to serve.
    Activate(BrokerIdAndEpoch),
    Decide(Command),
    /// Answered with the [`QuorumId`] and [`News`], as soon as there is any after this version.
    FetchMetadata(u64),
    /// Answered, once a majority has confirmed the controller, with a version that holds all that has been decided.
    NewestVersion,
    /// Answered with a [`QuorumReport`].
    Describe,
    AddVoter(VoterSelector),
    RemoveVoter(VoterSelector),
}

/// A member of the quorum. With no directory, whichever that node has.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct VoterSelector {
    pub id: NodeId,
    pub directory: Option<DirectoryId>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ControlResponse {
    /// `version` is that of an image which holds whatever the request changed.
    Done { result: Result<Bytes, ApiError>, version: u64 },
    /// With the address of the controller, if it is known.
    NotController(Option<Address>),
    /// From the controller of a quorum other than the one that the caller is tied to.
    OtherQuorum,
    /// From the controller of this quorum, whose history lacks what the caller has acted on.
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

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ProbeResponse {
    pub voter: VoterId,
    pub history: VoterHistory,
    pub newest_format: FormatLevel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum VoterHistory {
    /// It has never been part of a cluster.
    Empty,
    /// Its data directories have been, but its quorum files are gone.
    Lost,
    InQuorum,
}

/// The committed records, for a node that is not in the quorum.
#[derive(Debug, Serialize, Deserialize)]
pub enum MetadataDelta {
    Batches(Vec<ChangeBatch>),
    Snapshot { version: u64, records: Vec<KeyChange> },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeartbeatHello {
    pub incarnation: IncarnationId,
    /// Its id, if it is a voter.
    pub voter: Option<NodeId>,
    /// Where to dial it, to find out whether it has died.
    pub address: Address,
    pub channel: Channel,
    pub heartbeat_interval: Duration,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct NodeHeartbeat {
    /// The newest metadata that its replicas act on.
    pub applied_version: u64,
    /// The newest [`View::liveness_check`] that it has had from the voter that it beats to.
    pub liveness_check: u64,
}

/// One voter's opinion of the brokers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VoterView {
    pub voter: NodeId,
    pub quorum: Option<QuorumId>,
    /// Raised to find out who is alive right now. Each node repeats it in its beats.
    pub liveness_check: u64,
    /// Without one it does not hear the brokers, and its opinion of them is worth nothing.
    pub has_vote: bool,
    pub is_controller: bool,
    /// That of its image.
    pub version: u64,
    /// The active brokers that it does not hear.
    pub suspected: Vec<BrokerIdAndEpoch>,
    pub inactive: Vec<BrokerIdAndEpoch>,
    pub version_applied_by_all: u64,
    /// So that a node which was told of only some of them can do without those.
    pub voters: Vec<Address>,
    pub heartbeat_interval: Duration,
}

/// Each side judges the other by its own timers, so both keep to the shorter interval.
pub fn agreed_heartbeat_interval(ours: FailureTimeouts, theirs: Duration) -> Duration {
    ours.heartbeat_interval.min(theirs.max(Duration::from_millis(10)))
}

/// The quorum as its leader sees it. Ends are counted in log entries.
#[derive(Debug, Serialize, Deserialize)]
pub struct QuorumReport {
    pub leader: NodeId,
    pub term: u64,
    pub committed_end: u64,
    /// That of the leader's controller listener, if it has one.
    pub listener_name: String,
    pub voters: Vec<QuorumMember>,
    /// Learners, and the brokers that follow the metadata from outside the quorum.
    pub observers: Vec<QuorumMember>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct QuorumMember {
    pub id: NodeId,
    pub directory: DirectoryId,
    /// Only those in the quorum have one.
    pub address: Option<Address>,
    pub log_end: Option<u64>,
    /// The time since it was last heard.
    pub silence: Option<Duration>,
}
