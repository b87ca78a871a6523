//! The server side of the Raft RPCs: checks and handles the requests of other voters.

use std::io;

use floodmark_host::warn_rate_limited;
use openraft::async_runtime::watch::WatchReceiver;
use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse, TransferLeaderRequest, VoteRequest};
use openraft::type_config::alias::VoteOf;
use tokio::time::timeout;

use crate::format::{self, LogId, RaftEntry, Vote};
use crate::instance::RaftInstance;
use crate::network::{AppendEntriesResult, RaftEnvelope, RaftRequest, RaftResponse, VoteResult};
use crate::state_machine::with_meta;
use crate::{QuorumId, Types};

/// Handles an encoded [`RaftEnvelope`], and returns an encoded [`RaftResponse`].
pub async fn receive(instance: &RaftInstance, bytes: &[u8]) -> io::Result<Vec<u8>> {
    let RaftInstance { raft, serials, .. } = instance;
    let RaftEnvelope { to, quorum_id, serials: announced, vote, message } = format::decode(bytes)?;
    if to != *raft.node_id() {
        return Err(io::Error::other(format!("this is not the voter {to} that joined; its directory has changed")));
    }
    check_quorum_id(instance, quorum_id, vote)?;
    serials.merge(&announced, &instance.status.borrow());
    serials.require_intact()?;
    // The sender is the current leader. Record the contact before handling the request, which may wait for a slow disk.
    if vote.is_committed && VoteOf::<Types>::from(vote) >= raft.server_metrics().borrow_watched().vote {
        check_history(instance, &message)?;
        instance.election_signals.record_contact();
        instance.on_leader_known();
    }
    let body = match message {
        RaftRequest::Append { previous, entries, committed } => {
            format::encode(&handle_append(instance, vote, previous, entries, committed).await?)
        }
        RaftRequest::Vote { last, is_pre_vote, is_transfer } => {
            let request =
                VoteRequest { vote: vote.into(), last_log_id: last.map(Into::into), leadership_transfer: is_transfer };
            format::encode(&handle_vote_request(instance, request, is_pre_vote).await?)
        }
        RaftRequest::Snapshot(snapshot) => {
            let response =
                raft.install_full_snapshot(vote.into(), with_meta(snapshot)).await.map_err(io::Error::other)?;
            format::encode(&Vote::from(response.vote))
        }
        RaftRequest::TransferLeader { successor, last } => {
            let request = TransferLeaderRequest::new(vote.into(), successor, last.map(Into::into));
            format::encode(&raft.handle_transfer_leader(request).await.map_err(io::Error::other)?.is_ok())
        }
    };
    Ok(format::encode(&RaftResponse { serials: serials.serials_to_announce(), body }))
}

/// Rejects a request from another quorum. A voter that is in no quorum yet joins that of the first leader to contact
/// it.
fn check_quorum_id(instance: &RaftInstance, sender_id: Option<QuorumId>, vote: Vote) -> io::Result<()> {
    match (instance.log.quorum_id(), sender_id) {
        (Some(own_id), sender_id) if sender_id != Some(own_id) => {
            return Err(io::Error::other("it belongs to another quorum"));
        }
        (None, Some(sender_id)) if vote.is_committed => instance.log.join(sender_id),
        _ => {}
    }
    Ok(())
}

/// Rejects a leader whose log would replace entries that this voter has already applied.
///
/// A majority whose journals have rolled back unnoticed can elect such a leader. openraft assumes that this cannot
/// happen, and would apply the leader's entries on top of a state that they were not based on.
fn check_history(instance: &RaftInstance, message: &RaftRequest) -> io::Result<()> {
    let RaftRequest::Append { previous, entries, .. } = message else { return Ok(()) };
    let Some(applied) = instance.raft.metrics().borrow_watched().last_applied.map(LogId::from) else { return Ok(()) };
    let replaces_applied =
        |id: LogId| id.index <= applied.index && (id.term > applied.term || instance.log.has_conflicting_entry(id));
    if previous.iter().copied().chain(entries.iter().map(|entry| entry.id)).any(replaces_applied) {
        warn_rate_limited!(
            instance.rate_limited_log,
            "the quorum's leader lacks entries that this voter has applied, so this voter does not follow it; put back \
             the other voters' newest files, or run `floodmark quorum restore` on this node"
        );
        return Err(io::Error::other("the leader lacks entries that the voter has applied"));
    }
    Ok(())
}

async fn handle_append(
    instance: &RaftInstance,
    vote: Vote,
    previous: Option<LogId>,
    entries: Vec<RaftEntry>,
    committed: Option<LogId>,
) -> io::Result<AppendEntriesResult> {
    let is_heartbeat = entries.is_empty();
    let request = AppendEntriesRequest {
        vote: vote.into(),
        prev_log_id: previous.map(Into::into),
        entries: entries.into_iter().map(Into::into).collect(),
        leader_commit: committed.map(Into::into),
    };
    let mut response = std::pin::pin!(instance.raft.append_entries(request));
    // openraft responds to a heartbeat only once all earlier writes are flushed. On a slow disk that would cost the
    // leader its lease with every entry. So the heartbeat is acknowledged here if it depends on none of those writes.
    let response = match timeout(instance.lease / 30, &mut response).await {
        Ok(response) => response,
        Err(_) if is_heartbeat && instance.log.can_acknowledge_heartbeat(vote, previous) => {
            return Ok(AppendEntriesResult::All);
        }
        Err(_) => response.await,
    };
    Ok(match response.map_err(io::Error::other)? {
        AppendEntriesResponse::Success => AppendEntriesResult::All,
        AppendEntriesResponse::PartialSuccess(last) => AppendEntriesResult::UpTo(last.map(Into::into)),
        AppendEntriesResponse::Conflict => AppendEntriesResult::Conflict,
        AppendEntriesResponse::HigherVote(vote) => AppendEntriesResult::HigherVote(vote.into()),
    })
}

async fn handle_vote_request(
    instance: &RaftInstance,
    request: VoteRequest<Types>,
    is_pre_vote: bool,
) -> io::Result<VoteResult> {
    // A new election would invalidate the vote that is being flushed, and on a slow disk no election would ever finish.
    if is_pre_vote && instance.log.is_saving_vote() {
        return Err(io::Error::other("an election is under way"));
    }
    let response = if is_pre_vote { instance.raft.pre_vote(request).await } else { instance.raft.vote(request).await };
    let response = response.map_err(io::Error::other)?;
    if response.vote_granted && !is_pre_vote {
        instance.election_signals.record_contact();
    }
    Ok(VoteResult {
        vote: response.vote.into(),
        last: response.last_log_id.map(Into::into),
        is_granted: response.vote_granted,
    })
}
