//! The types that are stored on disk and sent between voters. They mirror openraft's, so that an upgrade of openraft
//! cannot change the format.
//!
//! The encoding is positional: these types must never change, and their enums may grow only at the end.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use floodmark_host::{Disk, DiskError, DiskResult, IoContext};
use openraft::impls::leader_id_adv::LeaderId;
use openraft::type_config::alias::{EntryOf, LogIdOf, SnapshotMetaOf, StoredMembershipOf, VoteOf};
use openraft::{EntryPayload, Membership};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{ChangeBatch, KeyChange, Types, VoterId};

/// The limit on one encoded value, and therefore on the size of the whole map.
pub const MAX_BYTES: usize = 256 << 20;
/// The size of a frame's header: the content's length, the checksum of that length, and the checksum of the content.
pub const FRAME_HEADER_BYTES: usize = 12;

/// Identifies a log entry by its index, and by the term and the leader that created it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogId {
    pub term: u64,
    pub leader: VoterId,
    pub index: u64,
}

/// The candidate that a voter supports in a term.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vote {
    pub term: u64,
    pub candidate: VoterId,
    /// Whether a majority has granted this vote, which makes the candidate the leader.
    pub is_committed: bool,
}

/// The quorum's membership. A member that has an address but is not a voter is a learner.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QuorumMembers {
    /// One set of voters, or the old and the new set during joint consensus.
    pub voters: Vec<BTreeSet<VoterId>>,
    pub addresses: BTreeMap<VoterId, String>,
}

/// An entry of the Raft log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RaftEntry {
    pub id: LogId,
    pub payload: RaftPayload,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RaftPayload {
    /// The no-op entry that a new leader writes.
    Blank,
    Members(QuorumMembers),
    Batch(ChangeBatch),
}

/// How far the state machine has applied the log.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AppliedState {
    pub last_applied: Option<LogId>,
    /// The entry that set `members`.
    pub members_since: Option<LogId>,
    pub members: QuorumMembers,
    /// The map's version, which rises by one with each batch that is applied.
    pub version: u64,
}

/// The whole map at one log index. A new format needs a new variant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MapSnapshot {
    V1 { applied: AppliedState, records: Vec<KeyChange> },
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    bincode::serde::encode_to_vec(value, bincode::config::standard()).expect("our types all have a known length")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    let invalid = |problem: String| io::Error::new(io::ErrorKind::InvalidData, problem);
    match bincode::serde::decode_from_slice(bytes, bincode::config::standard().with_limit::<MAX_BYTES>()) {
        Ok((value, used)) if used == bytes.len() => Ok(value),
        Ok((_, used)) => Err(invalid(format!("{} bytes follow the value", bytes.len() - used))),
        Err(error) => Err(invalid(error.to_string())),
    }
}

/// Encodes `value` as a frame: a header with checksums, and then the content.
pub fn frame(value: &impl Serialize) -> Vec<u8> {
    let content = encode(value);
    let len = (content.len() as u32).to_be_bytes();
    [&len[..], &checksum(&len), &checksum(&content), &content].concat()
}

/// Splits `bytes` into the content of its first frame and the rest. Returns `None` if that frame is incomplete or
/// damaged.
pub fn unframe(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (header, rest) = bytes.split_first_chunk::<FRAME_HEADER_BYTES>()?;
    let (&[len, len_checksum, content_checksum], _) = header.as_chunks::<4>() else { return None };
    if checksum(&len) != len_checksum {
        return None;
    }
    let len = u32::from_be_bytes(len);
    rest.split_at_checked(len as usize).filter(|(content, _)| checksum(content) == content_checksum)
}

pub fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc_fast::crc32_iscsi(bytes).to_be_bytes()
}

impl From<LogIdOf<Types>> for LogId {
    fn from(id: LogIdOf<Types>) -> Self {
        Self { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
    }
}

impl From<LogId> for LogIdOf<Types> {
    fn from(id: LogId) -> Self {
        Self::new(LeaderId { term: id.term, node_id: id.leader }, id.index)
    }
}

impl From<VoteOf<Types>> for Vote {
    fn from(vote: VoteOf<Types>) -> Self {
        Self { term: vote.leader_id.term, candidate: vote.leader_id.node_id, is_committed: vote.committed }
    }
}

impl From<Vote> for VoteOf<Types> {
    fn from(vote: Vote) -> Self {
        Self { leader_id: LeaderId { term: vote.term, node_id: vote.candidate }, committed: vote.is_committed }
    }
}

impl From<QuorumMembers> for Membership<VoterId, String> {
    fn from(QuorumMembers { voters, addresses }: QuorumMembers) -> Self {
        let nodes = addresses.keys().copied().collect::<Vec<_>>();
        // openraft rejects a membership in which a voter has no address. Fall back to empty addresses.
        Self::new(voters.clone(), addresses).unwrap_or_else(|_| Self::new_with_defaults(voters, nodes))
    }
}

impl From<EntryOf<Types>> for RaftEntry {
    fn from(entry: EntryOf<Types>) -> Self {
        let payload = match entry.payload {
            EntryPayload::Blank => RaftPayload::Blank,
            EntryPayload::Normal(batch) => RaftPayload::Batch(batch),
            EntryPayload::Membership(membership) => RaftPayload::Members(QuorumMembers {
                voters: membership.get_joint_config().clone(),
                addresses: membership.nodes().map(|(&id, address)| (id, address.clone())).collect(),
            }),
        };
        Self { id: entry.log_id.into(), payload }
    }
}

impl From<RaftEntry> for EntryOf<Types> {
    fn from(entry: RaftEntry) -> Self {
        let payload = match entry.payload {
            RaftPayload::Blank => EntryPayload::Blank,
            RaftPayload::Batch(batch) => EntryPayload::Normal(batch),
            RaftPayload::Members(members) => EntryPayload::Membership(members.into()),
        };
        Self { log_id: entry.id.into(), payload }
    }
}

impl RaftEntry {
    /// Roughly what the entry costs to keep or send.
    pub fn size_bytes(&self) -> usize {
        size_of::<Self>() + if let RaftPayload::Batch(batch) = &self.payload { batch.size_bytes() } else { 0 }
    }
}

impl AppliedState {
    /// Applies the next entry to this state. Returns its batch for the caller to apply, unless the batch is based on
    /// another version of the map.
    pub fn advance(&mut self, RaftEntry { id, payload }: RaftEntry) -> Option<ChangeBatch> {
        self.last_applied = Some(id);
        match payload {
            RaftPayload::Batch(batch) if batch.base_version == self.version => {
                self.version += 1;
                return Some(batch);
            }
            RaftPayload::Members(members) => {
                self.members = members;
                self.members_since = Some(id);
            }
            RaftPayload::Batch(_) | RaftPayload::Blank => {}
        }
        None
    }

    pub fn index(&self) -> Option<u64> {
        self.last_applied.map(|id| id.index)
    }

    pub fn meta(&self) -> SnapshotMetaOf<Types> {
        let members = StoredMembershipOf::<Types>::new(self.members_since.map(Into::into), self.members.clone().into());
        SnapshotMetaOf::<Types> { last_log_id: self.last_applied.map(Into::into), last_membership: members }
    }
}

impl Default for MapSnapshot {
    fn default() -> Self {
        Self::V1 { applied: AppliedState::default(), records: Vec::new() }
    }
}

impl MapSnapshot {
    /// Reads a snapshot file. Returns `None` if it does not exist.
    pub fn read(disk: &(dyn Disk + 'static), path: &Path) -> DiskResult<Option<Self>> {
        let Some(bytes) = disk.read(path, MAX_BYTES as u64)? else { return Ok(None) };
        let (content, _) = unframe(&bytes).ok_or_else(|| DiskError::damaged(path, "its checksum is wrong"))?;
        decode(content).map(Some).during("decode", path)
    }

    pub fn applied(&self) -> &AppliedState {
        let Self::V1 { applied, .. } = self;
        applied
    }

    pub fn size_bytes(&self) -> u64 {
        let Self::V1 { records, .. } = self;
        records.iter().map(KeyChange::size_bytes).sum::<usize>() as u64
    }
}
