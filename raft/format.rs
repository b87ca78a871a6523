//! What goes on disk and between voters, in types of our own, so that an upgrade of openraft cannot change it.
//!
//! The encoding is positional: these types never change, and their enums grow only at the end.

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

/// The most that one file or message may hold, and so the most that the whole map may.
pub const MAX_BYTES: usize = 256 << 20;
/// A length, the checksum of that length, and the checksum of the content.
pub const FRAME_HEADER_BYTES: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogId {
    pub term: u64,
    pub leader: VoterId,
    pub index: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vote {
    pub term: u64,
    pub candidate: VoterId,
    pub is_committed: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QuorumMembers {
    /// One set, or two during a change of membership.
    pub voters: Vec<BTreeSet<VoterId>>,
    pub addresses: BTreeMap<VoterId, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RaftEntry {
    pub id: LogId,
    pub payload: RaftPayload,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RaftPayload {
    Blank,
    Members(QuorumMembers),
    Batch(ChangeBatch),
}

/// How far the state machine has come.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AppliedState {
    pub last_applied: Option<LogId>,
    pub members_since: Option<LogId>,
    pub members: QuorumMembers,
    pub version: u64,
}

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

pub fn frame(value: &impl Serialize) -> Vec<u8> {
    let content = encode(value);
    let len = (content.len() as u32).to_be_bytes();
    [&len[..], &checksum(&len), &checksum(&content), &content].concat()
}

/// The content of the frame at the start of `bytes` and what follows it, if that frame is whole and undamaged.
pub fn unframe(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (header, rest) = bytes.split_first_chunk::<FRAME_HEADER_BYTES>()?;
    let (&[len, len_checksum, content_checksum], _) = header.as_chunks::<4>() else { return None };
    let len = (checksum(&len) == len_checksum).then(|| u32::from_be_bytes(len))?;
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
    /// Takes note of the next entry. Returns its batch, unless that was decided on a version that is gone.
    pub fn advance(&mut self, RaftEntry { id, payload }: RaftEntry) -> Option<ChangeBatch> {
        self.last_applied = Some(id);
        match payload {
            RaftPayload::Batch(batch) if batch.base_version == self.version => {
                self.version += 1;
                return Some(batch);
            }
            RaftPayload::Members(members) => (self.members, self.members_since) = (members, Some(id)),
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
    /// `None` if there is no such file.
    pub fn read(disk: &(dyn Disk + 'static), path: &Path) -> DiskResult<Option<Self>> {
        let Some(bytes) = disk.read(path, MAX_BYTES as u64)? else { return Ok(None) };
        let (content, _) = unframe(&bytes).ok_or_else(|| DiskError::damaged(path, "its checksum is wrong"))?;
        decode(content).map(Some).during("decode", path)
    }

    pub fn applied(&self) -> &AppliedState {
        let Self::V1 { applied: progress, .. } = self;
        progress
    }

    pub fn size_bytes(&self) -> u64 {
        let Self::V1 { records, .. } = self;
        records.iter().map(KeyChange::size_bytes).sum::<usize>() as u64
    }
}
