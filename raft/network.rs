//! The Raft messages that voters exchange, and the client side that sends them over a [`RaftTransport`].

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

/// Carries encoded messages between voters.
#[async_trait]
pub trait RaftTransport: Send + Sync {
    /// Delivers `message` to [`Quorum::receive`](crate::Quorum::receive) on the voter `to`, and returns the response.
    /// `address` is the one that the quorum's membership lists for that voter.
    async fn call(&self, to: VoterId, address: &str, message: Vec<u8>) -> io::Result<Vec<u8>>;
}

/// A request from one voter to another, with the fields that all requests share.
#[derive(Serialize, Deserialize)]
pub struct RaftEnvelope {
    pub(crate) to: VoterId,
    pub(crate) quorum_id: Option<QuorumId>,
    pub(crate) serials: SerialMap,
    /// The sender's vote, which names its term and its leader or candidate.
    pub(crate) vote: Vote,
    pub(crate) message: RaftRequest,
}

/// The response to a [`RaftEnvelope`].
#[derive(Serialize, Deserialize)]
pub struct RaftResponse {
    pub serials: SerialMap,
    /// The encoded result. Its type depends on the [`RaftRequest`].
    pub body: Vec<u8>,
}

/// The Raft RPCs.
#[derive(Serialize, Deserialize)]
pub enum RaftRequest {
    /// AppendEntries, which is a heartbeat if it has no entries. The result is an [`AppendEntriesResult`].
    Append { previous: Option<LogId>, entries: Vec<RaftEntry>, committed: Option<LogId> },
    /// RequestVote. The result is a [`VoteResult`].
    Vote { last: Option<LogId>, is_pre_vote: bool, is_transfer: bool },
    /// InstallSnapshot. The result is the receiver's [`Vote`].
    Snapshot(MapSnapshot),
    /// A leadership transfer. The result is a `bool` that says whether it was accepted.
    TransferLeader { successor: VoterId, last: Option<LogId> },
}

/// The wire form of openraft's [`AppendEntriesResponse`].
#[derive(Serialize, Deserialize)]
pub enum AppendEntriesResult {
    All,
    UpTo(Option<LogId>),
    Conflict,
    HigherVote(Vote),
}

/// The wire form of openraft's [`VoteResponse`].
#[derive(Serialize, Deserialize)]
pub struct VoteResult {
    pub vote: Vote,
    pub last: Option<LogId>,
    pub is_granted: bool,
}

/// openraft's network. One type serves as the factory and, with `peer` set, as the client for that peer.
#[derive(Clone)]
pub struct VoterNetwork {
    pub host: Host,
    pub transport: Arc<dyn RaftTransport>,
    /// The request timeout. It replaces openraft's hint of one heartbeat interval, which an fsync on a busy disk can
    /// exceed.
    pub timeout: Duration,
    pub vote_timeout: Duration,
    /// The source of each member's current address. openraft keeps using a client when only its member's address
    /// changes.
    pub status: watch::Receiver<QuorumStatus>,
    pub log: RaftLogStore,
    pub serials: Arc<JournalSerials>,
    /// The target, and its address when this client was created.
    pub peer: (VoterId, String),
}

impl VoterNetwork {
    async fn call<T: DeserializeOwned>(
        &self,
        vote: VoteOf<Types>,
        message: RaftRequest,
    ) -> Result<T, Unreachable<Types>> {
        let body = self.exchange(vote.into(), message).await;
        body.and_then(|body| format::decode(&body)).map_err(|error| Unreachable::new(&error))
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
        let (sender, receiver) = oneshot::channel();
        // The call runs in a task of its own, because openraft drops a heartbeat that is late. If that closed the
        // connection, the next heartbeat would be later still.
        let call = async move {
            let result = tokio::time::timeout(timeout, transport.call(to, &address, request)).await;
            // Sending fails only if openraft has stopped waiting.
            drop(sender.send(result));
        };
        self.host.spawn(call).detach();
        let Ok(Ok(call_result)) = receiver.await else { return Err(io::ErrorKind::TimedOut.into()) };
        let response: RaftResponse = format::decode(&call_result?)?;
        self.serials.merge(&response.serials, &self.status.borrow());
        self.serials.require_intact()?;
        Ok(response.body)
    }

    async fn request_vote(
        &self,
        request: VoteRequest<Types>,
        is_pre_vote: bool,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let last = request.last_log_id.map(Into::into);
        let is_transfer = request.leadership_transfer;
        let result: VoteResult = self.call(request.vote, RaftRequest::Vote { last, is_pre_vote, is_transfer }).await?;
        Ok(VoteResponse {
            vote: result.vote.into(),
            vote_granted: result.is_granted,
            last_log_id: result.last.map(Into::into),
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
            vote = self.call::<Vote>(vote, RaftRequest::Snapshot(snapshot.snapshot)) => {
                Ok(SnapshotResponse::new(vote?.into()))
            }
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
        let is_accepted: bool = self.call(*request.from_leader(), message).await?;
        if !is_accepted {
            return Err(Unreachable::new(&io::Error::other("the leadership transfer was declined")).into());
        }
        Ok(Ok(()))
    }
}
