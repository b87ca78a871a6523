//! Changing who is in the quorum. All of this is for its leader, and one change is made at a time.

use std::collections::BTreeSet;

use openraft::ChangeMembers;
use openraft::async_runtime::watch::WatchReceiver;

use crate::quorum::quorum_error;
use crate::{Quorum, QuorumError, QuorumStatus, VoterId};

impl Quorum {
    /// Brings `newcomer` in as a learner. If its node was a voter under another directory, it then takes that seat.
    pub async fn add_member(&self, newcomer: VoterId, address: String) -> Result<(), QuorumError> {
        let QuorumStatus { voters, addresses, .. } = self.status().borrow().clone();
        let is_former_self = |voter: &VoterId| voter.node == newcomer.node && *voter != newcomer;
        if voters.iter().any(|voter| is_former_self(voter) && self.has_recent_response_from(*voter)) {
            return Err(quorum_error(format!("another voter with the id {newcomer} still answers")));
        }
        if !addresses.contains_key(&newcomer) {
            self.raft().add_learner(newcomer, address, false).await.map_err(quorum_error)?;
        }
        if voters.iter().any(is_former_self) {
            if !self.has_caught_up(newcomer) {
                return Err(quorum_error("it has not caught up yet"));
            }
            let voters = voters.into_iter().map(|voter| if is_former_self(&voter) { newcomer } else { voter });
            self.raft()
                .change_membership(ChangeMembers::ReplaceAllVoters(voters.collect()), false)
                .await
                .map_err(quorum_error)?;
        }
        Ok(())
    }

    /// It is safe with any address, since every message names the voter that it is for.
    pub async fn update_address(&self, member: VoterId, address: String) -> Result<(), QuorumError> {
        self.change_membership(ChangeMembers::SetNodes([(member, address)].into())).await
    }

    pub fn has_caught_up(&self, member: VoterId) -> bool {
        self.has_recent_response_from(member)
            && self.matched_index(member).is_some_and(|index| index + 1 >= self.progress().committed_end)
    }

    pub async fn promote(&self, learner: VoterId) -> Result<(), QuorumError> {
        self.change_membership(ChangeMembers::AddVoterIds([learner].into())).await
    }

    /// It stays as a learner.
    pub async fn demote(&self, voter: VoterId) -> Result<(), QuorumError> {
        self.change_membership(ChangeMembers::RemoveVoters([voter].into())).await
    }

    pub async fn remove_learners(&self, learners: BTreeSet<VoterId>) -> Result<(), QuorumError> {
        self.change_membership(ChangeMembers::RemoveNodes(learners)).await
    }

    /// A change of voters takes two entries, and whoever began it may be gone before the second. Until that is made,
    /// every decision needs a majority of the old voters as well.
    pub async fn complete_membership_change(&self) -> Result<(), QuorumError> {
        let sets =
            self.raft().server_metrics().borrow_watched().membership_config.membership().get_joint_config().clone();
        match &sets[..] {
            [_, goal] => self.change_membership(ChangeMembers::ReplaceAllVoters(goal.clone())).await,
            _ => Ok(()),
        }
    }

    async fn change_membership(&self, change: ChangeMembers<VoterId, String>) -> Result<(), QuorumError> {
        self.raft().change_membership(change, true).await.map(drop).map_err(quorum_error)
    }
}
