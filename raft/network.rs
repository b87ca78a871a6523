//! Raft's messages, and both ends of their way over a [`Transport`].

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use floodmark_host::{Host, watch};
use openraft::async_runtime::watch::WatchReceiver;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse,
    VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotOf, VoteOf};
use openraft::{Raft, RaftNetworkFactory, RaftNetworkV2};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::campaign::Vigil;
use crate::format::{self, Entry, LogId, Snapshot, Vote};
use crate::state_machine::{StateMachine, with_meta};
use crate::{Status, Types, VoterId};

const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(60);

#[async_trait]
pub trait Transport: Send + Sync {
    /// Hands `message` to that voter's [`Quorum::receive`](crate::Quorum::receive), and returns what that returned.
    /// `address` is the one that the voter had when it joined.
    async fn call(&self, to: VoterId, address: &str, message: Vec<u8>) -> io::Result<Vec<u8>>;
}

/// What one voter sends to another.
#[derive(Serialize, Deserialize)]
pub struct Envelope {
    to: VoterId,
    vote: Vote,
    message: Message,
}

#[derive(Serialize, Deserialize)]
enum Message {
    /// Answered with [`Appended`].
    Append { previous: Option<LogId>, entries: Vec<Entry>, committed: Option<LogId> },
    /// Answered with [`Voted`].
    Vote { last: Option<LogId>, is_pre_vote: bool, is_transfer: bool },
    /// Answered with the receiver's [`Vote`].
    Snapshot(Snapshot),
    /// Answered with whether it was accepted.
    TransferLeader { successor: VoterId, last: Option<LogId> },
}

#[derive(Serialize, Deserialize)]
enum Appended {
    All,
    UpTo(Option<LogId>),
    Conflict,
    HigherVote(Vote),
}

#[derive(Serialize, Deserialize)]
struct Voted {
    vote: Vote,
    last: Option<LogId>,
    is_granted: bool,
}

pub async fn receive(raft: &Raft<Types, StateMachine>, vigil: &Vigil, bytes: &[u8]) -> io::Result<Vec<u8>> {
    let Envelope { to, vote, message } = format::decode(bytes)?;
    if to != *raft.node_id() {
        return Err(io::Error::other(format!("this is not the voter {to} that joined; its directory has changed")));
    }
    let vote: VoteOf<Types> = vote.into();
    // Before the message is handled, which may wait for a slow disk.
    if vote.committed && vote >= raft.server_metrics().borrow_watched().vote {
        vigil.note_contact();
    }
    Ok(match message {
        Message::Append { previous, entries, committed } => {
            let entries = entries.into_iter().map(Into::into).collect();
            let (prev_log_id, leader_commit) = (previous.map(Into::into), committed.map(Into::into));
            let request = AppendEntriesRequest { vote, prev_log_id, entries, leader_commit };
            format::encode(&match raft.append_entries(request).await.map_err(io::Error::other)? {
                AppendEntriesResponse::Success => Appended::All,
                AppendEntriesResponse::PartialSuccess(last) => Appended::UpTo(last.map(Into::into)),
                AppendEntriesResponse::Conflict => Appended::Conflict,
                AppendEntriesResponse::HigherVote(vote) => Appended::HigherVote(vote.into()),
            })
        }
        Message::Vote { last, is_pre_vote, is_transfer } => {
            let request = VoteRequest { vote, last_log_id: last.map(Into::into), leadership_transfer: is_transfer };
            let response = if is_pre_vote { raft.pre_vote(request).await } else { raft.vote(request).await };
            let VoteResponse { vote, vote_granted, last_log_id } = response.map_err(io::Error::other)?;
            if vote_granted && !is_pre_vote {
                vigil.note_contact();
            }
            format::encode(&Voted { vote: vote.into(), last: last_log_id.map(Into::into), is_granted: vote_granted })
        }
        Message::Snapshot(snapshot) => {
            let response = raft.install_full_snapshot(vote, with_meta(snapshot)).await.map_err(io::Error::other)?;
            format::encode(&Vote::from(response.vote))
        }
        Message::TransferLeader { successor, last } => {
            let request = TransferLeaderRequest::new(vote, successor, last.map(Into::into));
            format::encode(&raft.handle_transfer_leader(request).await.map_err(io::Error::other)?.is_ok())
        }
    })
}

/// Serves as the factory, and with a `peer` set as the connection to it.
#[derive(Clone)]
pub struct Network {
    host: Host,
    transport: Arc<dyn Transport>,
    /// In place of openraft's hint of one heartbeat interval, which a sync on a busy disk can outlast.
    timeout: Duration,
    /// openraft keeps a connection when only its member's address changes.
    status: watch::Receiver<Status>,
    peer: (VoterId, String),
}

impl Network {
    pub fn new(host: Host, transport: Arc<dyn Transport>, timeout: Duration, status: watch::Receiver<Status>) -> Self {
        Self { host, transport, timeout, status, peer: Default::default() }
    }

    async fn call<T: DeserializeOwned>(&self, vote: VoteOf<Types>, message: Message) -> Result<T, Unreachable<Types>> {
        let (transport, to) = (self.transport.clone(), self.peer.0);
        let address = self.status.borrow().addresses.get(&to).unwrap_or(&self.peer.1).clone();
        let timeout = if matches!(message, Message::Snapshot(_)) { SNAPSHOT_TIMEOUT } else { self.timeout };
        let (message, (sender, reply)) =
            (format::encode(&Envelope { to, vote: vote.into(), message }), oneshot::channel());
        // openraft abandons a late heartbeat. If that closed its connection, the next would be later still.
        let call = async move {
            drop(sender.send(tokio::time::timeout(timeout, transport.call(to, &address, message)).await))
        };
        self.host.spawn(call).detach();
        let reply = reply.await.ok().and_then(Result::ok).unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()));
        reply.and_then(|reply| format::decode(&reply)).map_err(|error| Unreachable::new(&error))
    }

    async fn ask_vote(
        &self,
        request: VoteRequest<Types>,
        is_pre_vote: bool,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let (last, is_transfer) = (request.last_log_id.map(Into::into), request.leadership_transfer);
        let voted: Voted = self.call(request.vote, Message::Vote { last, is_pre_vote, is_transfer }).await?;
        Ok(VoteResponse {
            vote: voted.vote.into(),
            vote_granted: voted.is_granted,
            last_log_id: voted.last.map(Into::into),
        })
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Self;

    async fn new_client(&mut self, target: VoterId, address: &String) -> Self {
        Self { peer: (target, address.clone()), ..self.clone() }
    }
}

impl RaftNetworkV2<Types> for Network {
    type SnapshotData = Snapshot;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let message = Message::Append {
            previous: request.prev_log_id.map(Into::into),
            entries: request.entries.into_iter().map(Into::into).collect(),
            committed: request.leader_commit.map(Into::into),
        };
        Ok(match self.call(request.vote, message).await? {
            Appended::All => AppendEntriesResponse::Success,
            Appended::UpTo(last) => AppendEntriesResponse::PartialSuccess(last.map(Into::into)),
            Appended::Conflict => AppendEntriesResponse::Conflict,
            Appended::HigherVote(vote) => AppendEntriesResponse::HigherVote(vote.into()),
        })
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_vote(request, false).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_vote(request, true).await
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, Snapshot>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            biased;
            closed = cancel => Err(closed.into()),
            vote = self.call::<Vote>(vote, Message::Snapshot(snapshot.snapshot)) => Ok(SnapshotResponse::new(vote?.into())),
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let message = Message::TransferLeader {
            successor: *request.to_node_id(),
            last: request.last_log_id().copied().map(Into::into),
        };
        match self.call(*request.from_leader(), message).await? {
            true => Ok(Ok(())),
            false => Err(Unreachable::new(&io::Error::other("the transfer was declined")).into()),
        }
    }
}
