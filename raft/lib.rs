//! A replicated, ordered key-value map, on openraft.
//!
//! This is the only crate that imports openraft or sled, and it knows nothing of Kafka: keys and values are bytes. Its
//! disk comes from the host, and its [`RaftTransport`] and [`AppliedStore`] from the caller.
//!
//! ```text
//! commit(batch) ─► journal (flushed) ─► a majority ─► state machine ─► MapSubscriber ─► snapshot (flushed)
//!                                                           └─► AppliedStore (sled)
//! ```

mod applied_store;
mod backup;
mod bit_repair;
mod campaign;
mod files;
mod format;
mod full_disk;
mod instance;
mod journal;
mod log_store;
mod membership;
mod network;
mod quorum;
mod receive;
mod runtime;
mod serials;
mod sled_store;
mod snapshot_storage;
mod state_machine;
#[cfg(test)]
mod tests;

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use applied_store::{AppliedStore, MemoryStore, OpenStore};
pub use backup::Backup;
pub use files::quarantine_quorum_directory;
pub use network::{RaftEnvelope, RaftTransport};
pub use quorum::{Quorum, QuorumError, QuorumOptions, QuorumProgress, QuorumStatus};
pub use sled_store::SledStore;

use types::Types;

const JOURNAL_FILE: &str = "journal";
const SNAPSHOT_FILE: &str = "snapshot";
const STORE_FOLDER: &str = "sled";

mod types {
    openraft::declare_raft_types!(
        pub Types:
            D = crate::ChangeBatch,
            R = bool,
            NodeId = crate::VoterId,
            Node = String,
            AsyncRuntime = crate::runtime::HostRuntime,
    );
}

/// A voter's identity: its node id and its directory id (KIP-853). A voter that has lost any of its log or its votes
/// comes back under a new identity, so that it is not mistaken for the voter that made those promises.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct VoterId {
    pub node: i32,
    /// Initially the id of the voter's data directory. [`Self::with_new_identity`] replaces the lower 64 bits.
    pub directory: u128,
}

/// Distinguishes quorums of the same cluster. A quorum gets a new id when it is initialized or restored, and rejects
/// messages from any other. A quorum that was initialized in data format 1 has the default id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QuorumId {
    /// When the quorum was restored from a backup, in Unix milliseconds, or 0 if it never was.
    pub restored_ms: i64,
    pub random: u64,
}

/// Changes that are applied atomically. The whole batch is skipped unless the map is still at `base_version`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangeBatch {
    pub base_version: u64,
    pub changes: Vec<KeyChange>,
}

/// Sets one key, or removes all keys with a prefix.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyChange {
    pub key: Bytes,
    /// `None` removes every key that starts with `key`.
    pub value: Option<Bytes>,
}

/// Receives the map's content at startup, and then every change. An error stops the quorum on this node.
pub trait MapSubscriber: Send + Sync {
    /// The map now holds exactly `records`, which are sorted by key.
    fn reset(&self, version: u64, records: &[KeyChange]) -> Result<(), String>;
    /// The map has moved to the version after `batch.base_version`.
    fn apply(&self, batch: &ChangeBatch) -> Result<(), String>;
    /// The map as the subscriber holds it, sorted by key. This is the source of snapshots. It may block.
    fn records(&self) -> Vec<KeyChange>;
}

impl VoterId {
    /// A new identity for the same node and data directory.
    #[must_use]
    pub fn with_new_identity(self, random: u64) -> Self {
        Self { node: self.node, directory: self.directory >> 64 << 64 | u128::from(random) }
    }

    /// Whether this is one of the identities that a voter has had in the data directory with the id `directory`.
    pub fn belongs_to_directory(self, directory: u128) -> bool {
        self.directory >> 64 == directory >> 64
    }
}

impl ChangeBatch {
    pub fn size_bytes(&self) -> usize {
        self.changes.iter().map(KeyChange::size_bytes).sum()
    }
}

impl KeyChange {
    fn size_bytes(&self) -> usize {
        self.key.len() + self.value.as_ref().map_or(0, Bytes::len)
    }
}

impl fmt::Display for VoterId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.node.fmt(formatter)
    }
}

impl fmt::Display for ChangeBatch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} changes to version {}", self.changes.len(), self.base_version)
    }
}
