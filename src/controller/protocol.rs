//! What nodes say on the control lane. The encoding is positional, so enums grow only at the end.

use bytes::Bytes;
use floodmark_host::Address;
use floodmark_metadata::decide::{BrokerLife, Command};
use floodmark_raft::{Batch, Change, VoterId};
use floodmark_wire::{ApiError, compact};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// For any voter. Answered with Raft's reply.
    Raft(Bytes),
    /// For any voter. Answered with its [`Standing`].
    Probe,
    /// Asks to be brought into the quorum. This and the rest are for the active controller.
    Join(VoterId, Address),
    /// Says that the broker is alive and ready to serve.
    Heartbeat(BrokerLife),
    Decide(Command),
    /// Answered with [`News`], as soon as there is any after this version.
    Follow(u64),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// `version` is that of an image which holds whatever the request changed.
    Done { result: Result<Bytes, ApiError>, version: u64 },
    /// With the address of the controller, if it is known.
    NotController(Option<Address>),
}

impl Reply {
    pub fn value(value: &impl Serialize) -> Self {
        Self::Done { result: Ok(compact::encode(value).into()), version: 0 }
    }

    pub fn refusal(error: ApiError) -> Self {
        Self::Done { result: Err(error), version: 0 }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Standing {
    pub voter: VoterId,
    pub history: History,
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
