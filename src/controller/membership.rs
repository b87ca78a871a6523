//! Adding and removing voters while the quorum runs (KIP-853), and removing learners that have gone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::{FailureTimeouts, Voter};
use floodmark_host::Address;
use floodmark_raft::{Quorum, QuorumError, QuorumStatus, VoterId};
use floodmark_wire::{ApiError, ErrorCode, NodeId};
use tokio::time::{Instant, sleep, timeout};

use crate::protocol::{ControlResponse, VoterSelector};

impl Voter {
    /// Adds a node to the quorum. If it is a member already and has a new address, the quorum uses that address from
    /// now on, provided that the member is silent at the old one and responds at the new one.
    pub(crate) async fn admit(&self, member: VoterId, address: &Address) -> Result<(), QuorumError> {
        let known = self.quorum.status().borrow().addresses.get(&member).cloned();
        if known.is_some_and(|known| known != address.to_string())
            && !self.quorum.has_recent_response_from(member)
            && self.probe(address).await.is_ok_and(|response| response.voter == member)
        {
            self.quorum.update_address(member, address.to_string()).await?;
        }
        self.quorum.add_member(member, address.to_string()).await
    }

    /// Promotes a learner to a voter, after waiting up to a session timeout for it to catch up.
    pub(crate) async fn add_voter(&self, selector: VoterSelector) -> Result<(), ApiError> {
        let QuorumStatus { voters, addresses, .. } = self.quorum.status().borrow().clone();
        let id = selector.id;
        if voters.iter().any(|voter| voter.node == id.0) {
            return Err(ApiError::new(ErrorCode::DuplicateVoter, format!("Node {id} is a voter already.")));
        }
        let is_ready = |member: &&VoterId| selector.matches(**member) && self.quorum.has_caught_up(**member);
        let caught_up = async {
            loop {
                match addresses.keys().find(is_ready) {
                    Some(learner) => return *learner,
                    None => sleep(self.control.timeouts.tick_interval()).await,
                }
            }
        };
        let Ok(learner) = timeout(self.control.timeouts.session_timeout, caught_up).await else {
            let problem =
                format!("Node {id} lacks the controller role, is not running, or has not caught up with the quorum.");
            return Err(ApiError::new(ErrorCode::RequestTimedOut, problem));
        };
        self.quorum.promote(learner).await.map_err(unfinished_change_error)?;
        tracing::info!("node {id} has become a voter");
        Ok(())
    }

    /// Demotes a voter, unless the remaining voters would lack a responsive majority. If the voter is this node, it
    /// transfers the leadership and returns `None`, so that the caller sends the request to the next controller.
    pub(crate) async fn remove_voter(&self, selector: VoterSelector) -> Option<ControlResponse> {
        let mut voters = self.quorum.status().borrow().voters.clone();
        let id = selector.id;
        let Some(voter) = voters.extract_if(.., |voter| selector.matches(*voter)).next() else {
            return Some(ControlResponse::error(ApiError::new(
                ErrorCode::VoterNotFound,
                format!("Node {id} is not a voter, or has another directory."),
            )));
        };
        // Only responses from after the request count. A voter that was stopped just before it has responded recently.
        let requested_at = Instant::now();
        let count_responsive =
            || voters.iter().filter(|voter| self.quorum.has_response_within(**voter, requested_at.elapsed())).count();
        let timeouts = self.control.timeouts;
        let deadline = requested_at + timeouts.session_timeout;
        while 2 * count_responsive() <= voters.len() && Instant::now() < deadline {
            sleep(timeouts.tick_interval()).await;
        }
        let heard = count_responsive();
        if 2 * heard <= voters.len() {
            let problem = format!(
                "Without node {id} there would be {} voters, of which {heard} answer: that is not a majority.",
                voters.len()
            );
            return Some(ControlResponse::error(ApiError::new(ErrorCode::InvalidRequest, problem)));
        }
        if voter == self.quorum.voter() {
            self.transfer_leadership().await;
            return None;
        }
        let outcome = self.quorum.demote(voter).await.map_err(unfinished_change_error);
        if outcome.is_ok() {
            tracing::info!("node {id} is no longer a voter");
        }
        Some(ControlResponse::from_result(outcome))
    }

    /// Removes a member that has no vote, without waiting for it to have been silent. If it still runs, it joins again.
    pub(crate) async fn remove_learner(&self, id: NodeId) -> Result<(), ApiError> {
        let QuorumStatus { voters, addresses, .. } = self.quorum.status().borrow().clone();
        if voters.iter().any(|voter| voter.node == id.0) {
            let problem = format!("Node {id} is a voter, and must be removed from the voters first.");
            return Err(ApiError::new(ErrorCode::InvalidRequest, problem));
        }
        let learners = BTreeSet::from_iter(addresses.into_keys().filter(|member| member.node == id.0));
        if learners.is_empty() {
            return Err(ApiError::new(ErrorCode::ControllerIdNotRegistered, format!("There is no controller {id}.")));
        }
        self.quorum.remove_learners(learners).await.map_err(unfinished_change_error)
    }
}

impl VoterSelector {
    fn matches(self, member: VoterId) -> bool {
        member.node == self.id.0 && self.directory.is_none_or(|directory| member.belongs_to_directory(directory.0))
    }
}

fn unfinished_change_error(error: QuorumError) -> ApiError {
    ApiError::new(ErrorCode::RequestTimedOut, format!("The change of voters has not finished: {error}"))
}

/// While this node leads the quorum, finishes any membership change that was left half made, and removes the learners
/// that have long been silent. A learner that was only away joins again by itself.
pub(crate) async fn clean_up_membership(quorum: Arc<Quorum>, timeouts: FailureTimeouts) {
    let mut silent_since = BTreeMap::<VoterId, Instant>::new();
    loop {
        sleep(timeouts.session_timeout).await;
        let QuorumStatus { leader, voters, addresses, .. } = quorum.status().borrow().clone();
        let is_leader = leader == Some(quorum.voter());
        let silent = addresses
            .into_keys()
            .filter(|member| is_leader && !voters.contains(member) && !quorum.has_recent_response_from(*member));
        silent_since =
            silent.map(|learner| (learner, silent_since.get(&learner).copied().unwrap_or_else(Instant::now))).collect();
        let gone = silent_since.iter().filter(|(_, since)| since.elapsed() > timeouts.stall_timeout());
        let gone: BTreeSet<VoterId> = gone.map(|(learner, _)| *learner).collect();
        // Errors are ignored, since the next round tries again.
        if !gone.is_empty() {
            drop(quorum.remove_learners(gone).await);
        } else if is_leader {
            drop(quorum.complete_membership_change().await);
        }
    }
}
