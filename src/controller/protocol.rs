//! What nodes say on the control lane. Any change here raises the protocol number in the handshake.

use std::time::Duration;

use bytes::Bytes;
use floodmark_config::Timers;
use floodmark_host::Address;
use floodmark_metadata::ActedOn;
use floodmark_metadata::decide::{BrokerLife, Command};
use floodmark_peer::Lane;
use floodmark_raft::{Batch, Change, QuorumId, VoterId};
use floodmark_wire::{ApiError, DirectoryId, FormatLevel, IncarnationId, NodeId, native};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered with Raft's reply.
    Raft(Bytes),
    /// Answered with the voter's [`Standing`].
    Probe,
    /// From here on the connection carries [`Beat`]s one way, and [`View`]s the other.
    Heartbeats(Introduction),
    Controller(Caller, ControllerRequest),
}

/// The history that a node belongs to. A controller with another history does nothing for it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Caller {
    /// The only quorum that may answer, if the node is tied to one.
    pub quorum: Option<QuorumId>,
    pub acted_on: Option<ActedOn>,
}

/// What only the active controller answers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ControllerRequest {
    /// Asks to be brought into the quorum.
    Join(VoterId, Address),
    /// Says that a fenced broker is alive and ready to serve.
    Activate(BrokerLife),
    Decide(Command),
    /// Answered with the [`QuorumId`] and [`News`], as soon as there is any after this version.
    Follow(u64),
    /// Answered, once a majority has confirmed the controller, with a version that holds all that has been decided.
    NewestVersion,
    /// Answered with a [`QuorumReport`].
    Describe,
    AddVoter(Seat),
    RemoveVoter(Seat),
}

/// A member of the quorum. With no directory, whichever that node has.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Seat {
    pub id: NodeId,
    pub directory: Option<DirectoryId>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// `version` is that of an image which holds whatever the request changed.
    Done { result: Result<Bytes, ApiError>, version: u64 },
    /// With the address of the controller, if it is known.
    NotController(Option<Address>),
    /// From the controller of a quorum other than the one that the caller is tied to.
    OtherQuorum,
    /// From the controller of this quorum, whose history lacks what the caller has acted on.
    LacksHistory(Option<QuorumId>),
}

impl Reply {
    pub fn value(value: &impl Serialize) -> Self {
        Self::Done { result: Ok(native::encode(value).into()), version: 0 }
    }

    pub fn of(outcome: Result<(), ApiError>) -> Self {
        outcome.map_or_else(Self::refusal, |()| Self::value(&()))
    }

    pub fn refusal(error: ApiError) -> Self {
        Self::Done { result: Err(error), version: 0 }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Standing {
    pub voter: VoterId,
    pub history: History,
    pub newest_format: FormatLevel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum History {
    /// It has never been part of a cluster.
    Empty,
    /// Its data directories have been, but its quorum files are gone.
    Lost,
    InQuorum,
}

/// The committed records, for a node that is not in the quorum.
#[derive(Debug, Serialize, Deserialize)]
pub enum News {
    Batches(Vec<Batch>),
    Everything { version: u64, records: Vec<Change> },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Introduction {
    pub process: IncarnationId,
    /// Its id, if it is a voter.
    pub voter: Option<NodeId>,
    /// Where to dial it, to find out whether it has died.
    pub address: Address,
    pub lane: Lane,
    pub heartbeat_interval: Duration,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Beat {
    /// The newest metadata that its replicas act on.
    pub applied_version: u64,
    /// The newest [`View::liveness_check`] that it has had from the voter that it beats to.
    pub liveness_check: u64,
}

/// One voter's opinion of the brokers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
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
    pub suspected: Vec<BrokerLife>,
    pub inactive: Vec<BrokerLife>,
    pub applied_by_all: u64,
    /// So that a node which was told of only some of them can do without those.
    pub voters: Vec<Address>,
    pub heartbeat_interval: Duration,
}

/// Each side judges the other by its own timers, so both keep to the shorter interval.
pub fn shared_interval(ours: Timers, theirs: Duration) -> Duration {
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
    pub voters: Vec<Member>,
    /// Learners, and the brokers that follow the metadata from outside the quorum.
    pub observers: Vec<Member>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Member {
    pub id: NodeId,
    pub directory: DirectoryId,
    /// Only those in the quorum have one.
    pub address: Option<Address>,
    pub log_end: Option<u64>,
    /// The time since it was last heard.
    pub silence: Option<Duration>,
}
