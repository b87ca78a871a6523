//! Raft's messages, and sending them over a [`Transport`].

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use floodmark_host::{Host, watch};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse,
    VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotOf, VoteOf};
use openraft::{RaftNetworkFactory, RaftNetworkV2};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::format::{self, LogId, MapSnapshot, RaftEntry, Vote};
use crate::log_store::RaftLogStore;
use crate::serials::{JournalSerials, SerialMap};
use crate::{QuorumId, QuorumStatus, Types, VoterId};

const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(60);

#[async_trait]
pub trait RaftTransport: Send + Sync {
    /// Hands `message` to that voter's [`Quorum::receive`](crate::Quorum::receive), and returns what that returned.
    /// `address` is the one that the voter had when it joined.
    async fn call(&self, to: VoterId, address: &str, message: Vec<u8>) -> io::Result<Vec<u8>>;
}

/// What one voter sends to another.
#[derive(Serialize, Deserialize)]
pub struct RaftEnvelope {
    pub(crate) to: VoterId,
    pub(crate) quorum_id: Option<QuorumId>,
    pub(crate) serials: SerialMap,
    pub(crate) vote: Vote,
    pub(crate) message: RaftRequest,
}

#[derive(Serialize, Deserialize)]
pub struct RaftResponse {
    pub serials: SerialMap,
    /// Encoded, and of the type that the [`Message`] names.
    pub body: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub enum RaftRequest {
    /// Answered with [`Appended`].
    Append { previous: Option<LogId>, entries: Vec<RaftEntry>, committed: Option<LogId> },
    /// Answered with [`Voted`].
    Vote { last: Option<LogId>, is_pre_vote: bool, is_transfer: bool },
    /// Answered with the receiver's [`Vote`].
    Snapshot(MapSnapshot),
    /// Answered with whether it was accepted.
    TransferLeader { successor: VoterId, last: Option<LogId> },
}

#[derive(Serialize, Deserialize)]
pub enum AppendEntriesResult {
    All,
    UpTo(Option<LogId>),
    Conflict,
    HigherVote(Vote),
}

#[derive(Serialize, Deserialize)]
pub struct VoteResult {
    pub vote: Vote,
    pub last: Option<LogId>,
    pub is_granted: bool,
}

/// Serves as the factory, and with a `peer` set as the connection to it.
#[derive(Clone)]
pub struct VoterNetwork {
    pub host: Host,
    pub transport: Arc<dyn RaftTransport>,
    /// In place of openraft's hint of one heartbeat interval, which a sync on a busy disk can outlast.
    pub timeout: Duration,
    pub vote_timeout: Duration,
    /// openraft keeps a connection when only its member's address changes.
    pub status: watch::Receiver<QuorumStatus>,
    pub log: RaftLogStore,
    pub serials: Arc<JournalSerials>,
    pub peer: (VoterId, String),
}

impl VoterNetwork {
    async fn call<T: DeserializeOwned>(
        &self,
        vote: VoteOf<Types>,
        message: RaftRequest,
    ) -> Result<T, Unreachable<Types>> {
        let answer = self.exchange(vote.into(), message).await;
        answer.and_then(|answer| format::decode(&answer)).map_err(|error| Unreachable::new(&error))
    }

    async fn exchange(&self, vote: Vote, message: RaftRequest) -> io::Result<Vec<u8>> {
        self.serials.require_intact()?;
        let to = self.peer.0;
        let address = self.status.borrow().addresses.get(&to).unwrap_or(&self.peer.1).clone();
        let timeout = match message {
            RaftRequest::Snapshot(_) => SNAPSHOT_TIMEOUT,
            RaftRequest::Vote { is_pre_vote: false, .. } => self.vote_timeout,
            _ => self.timeout,
        };
        let envelope = RaftEnvelope {
            to,
            quorum_id: self.log.quorum_id(),
            serials: self.serials.serials_to_announce(),
            vote,
            message,
        };
        let request = format::encode(&envelope);
        let transport = self.transport.clone();
        let (sender, reply) = oneshot::channel();
        // openraft abandons a late heartbeat. If that closed its connection, the next would be later still.
        let call = async move {
            drop(sender.send(tokio::time::timeout(timeout, transport.call(to, &address, request)).await))
        };
        self.host.spawn(call).detach();
        let reply = reply.await.ok().and_then(Result::ok).ok_or(io::ErrorKind::TimedOut)??;
        let response: RaftResponse = format::decode(&reply)?;
        self.serials.merge(&response.serials, &self.status.borrow());
        self.serials.require_intact()?;
        Ok(response.body)
    }

    async fn request_vote(
        &self,
        request: VoteRequest<Types>,
        is_pre_vote: bool,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let (last, is_transfer) = (request.last_log_id.map(Into::into), request.leadership_transfer);
        let voted: VoteResult = self.call(request.vote, RaftRequest::Vote { last, is_pre_vote, is_transfer }).await?;
        Ok(VoteResponse {
            vote: voted.vote.into(),
            vote_granted: voted.is_granted,
            last_log_id: voted.last.map(Into::into),
        })
    }
}

impl RaftNetworkFactory<Types> for VoterNetwork {
    type Network = Self;

    async fn new_client(&mut self, target: VoterId, address: &String) -> Self {
        Self { peer: (target, address.clone()), ..self.clone() }
    }
}

impl RaftNetworkV2<Types> for VoterNetwork {
    type SnapshotData = MapSnapshot;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let message = RaftRequest::Append {
            previous: request.prev_log_id.map(Into::into),
            entries: request.entries.into_iter().map(Into::into).collect(),
            committed: request.leader_commit.map(Into::into),
        };
        Ok(match self.call(request.vote, message).await? {
            AppendEntriesResult::All => AppendEntriesResponse::Success,
            AppendEntriesResult::UpTo(last) => AppendEntriesResponse::PartialSuccess(last.map(Into::into)),
            AppendEntriesResult::Conflict => AppendEntriesResponse::Conflict,
            AppendEntriesResult::HigherVote(vote) => AppendEntriesResponse::HigherVote(vote.into()),
        })
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.request_vote(request, false).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.request_vote(request, true).await
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, MapSnapshot>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            biased;
            closed = cancel => Err(closed.into()),
            vote = self.call::<Vote>(vote, RaftRequest::Snapshot(snapshot.snapshot)) => Ok(SnapshotResponse::new(vote?.into())),
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let message = RaftRequest::TransferLeader {
            successor: *request.to_node_id(),
            last: request.last_log_id().copied().map(Into::into),
        };
        match self.call(*request.from_leader(), message).await? {
            true => Ok(Ok(())),
            false => Err(Unreachable::new(&io::Error::other("the transfer was declined")).into()),
        }
    }
}
