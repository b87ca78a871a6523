//! Changes the quorum's membership. Only the leader can do this, and it makes one change at a time.

use std::collections::BTreeSet;

use openraft::ChangeMembers;
use openraft::async_runtime::watch::WatchReceiver;

use crate::quorum::quorum_error;
use crate::{Quorum, QuorumError, QuorumStatus, VoterId};

impl Quorum {
    /// Adds `member` as a learner. If its node is already a voter under an older identity, `member` replaces that
    /// voter. That fails until it has caught up, so the caller must retry.
    pub async fn add_member(&self, member: VoterId, address: String) -> Result<(), QuorumError> {
        let QuorumStatus { voters, addresses, .. } = self.status().borrow().clone();
        let is_old_identity = |voter: &VoterId| voter.node == member.node && *voter != member;
        if voters.iter().any(|voter| is_old_identity(voter) && self.has_recent_response_from(*voter)) {
            return Err(quorum_error(format!(
                "another voter with the id {member} is still responding; give this node another node.id, or stop \
                 that one"
            )));
        }
        if !addresses.contains_key(&member) {
            self.raft().add_learner(member, address, false).await.map_err(quorum_error)?;
        }
        if voters.iter().any(is_old_identity) {
            if !self.has_caught_up(member) {
                return Err(quorum_error("the joining node has not caught up with the quorum's log yet"));
            }
            let voters = voters.into_iter().map(|voter| if is_old_identity(&voter) { member } else { voter });
            self.raft()
                .change_membership(ChangeMembers::ReplaceAllVoters(voters.collect()), false)
                .await
                .map_err(quorum_error)?;
        }
        Ok(())
    }

    /// Changes a member's address. Even a wrong address is safe, since every message names the voter that it is for.
    pub async fn update_address(&self, member: VoterId, address: String) -> Result<(), QuorumError> {
        self.change_membership(ChangeMembers::SetNodes([(member, address)].into())).await
    }

    /// Whether `member` is responding, and has every entry that this leader has applied.
    pub fn has_caught_up(&self, member: VoterId) -> bool {
        self.has_recent_response_from(member)
            && self.matched_index(member).is_some_and(|index| index + 1 >= self.progress().committed_end)
    }

    /// Makes a learner a voter.
    pub async fn promote(&self, learner: VoterId) -> Result<(), QuorumError> {
        self.change_membership(ChangeMembers::AddVoterIds([learner].into())).await
    }

    /// Makes a voter a learner.
    pub async fn demote(&self, voter: VoterId) -> Result<(), QuorumError> {
        self.change_membership(ChangeMembers::RemoveVoters([voter].into())).await
    }

    pub async fn remove_learners(&self, learners: BTreeSet<VoterId>) -> Result<(), QuorumError> {
        self.change_membership(ChangeMembers::RemoveNodes(learners)).await
    }

    /// Finishes a change of voters that was left in joint consensus. Such a change takes two entries, and the leader
    /// that began it may be gone before the second. Until it is finished, every decision also needs a majority of the
    /// old voters.
    pub async fn complete_membership_change(&self) -> Result<(), QuorumError> {
        let voter_sets =
            self.raft().server_metrics().borrow_watched().membership_config.membership().get_joint_config().clone();
        match &voter_sets[..] {
            [_, new_voters] => self.change_membership(ChangeMembers::ReplaceAllVoters(new_voters.clone())).await,
            _ => Ok(()),
        }
    }

    async fn change_membership(&self, change: ChangeMembers<VoterId, String>) -> Result<(), QuorumError> {
        self.raft().change_membership(change, true).await.map(drop).map_err(quorum_error)
    }
}
