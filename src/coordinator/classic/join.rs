//! JoinGroup under the classic protocol: whether a member may join, and whether its join needs a rebalance.

use floodmark_wire::ErrorCode;

use super::{ClassicGroup, ClassicGroupState, ClassicMember, JoinResponder, respond};
use crate::embedded_protocol::Subscription;
use crate::runtime::StepContext;
use crate::{
    JoinGroupError, JoinGroupMember, JoinGroupParams, JoinGroupResult, MemberIdentity, MemberProtocol, Rebalance,
    RebalanceReason,
};

/// What happens to a member whose join is accepted.
enum JoinOutcome {
    /// The member with this id waits for the next generation.
    AwaitRebalance(String, RebalanceReason),
    /// No rebalance is needed, so the member is told of the current generation at once.
    CurrentGeneration(Box<JoinGroupResult>),
}

impl ClassicGroup {
    /// Handles a JoinGroup request. The response goes to `responder`, now or when the join phase ends. `unique_suffix`
    /// completes a new member id, and must never repeat.
    pub fn join(
        &mut self,
        mut join: JoinGroupParams,
        unique_suffix: &str,
        responder: JoinResponder,
        step: &mut StepContext<'_>,
    ) {
        let client_reason = join.reason.take();
        match self.admit_member(join, unique_suffix, step) {
            Ok(JoinOutcome::AwaitRebalance(id, reason)) => {
                if let Some(member) = self.members.get_mut(&id) {
                    member.fail_waiting_requests(ErrorCode::RebalanceInProgress);
                    member.awaiting_join = Some(responder);
                    let rebalance = Rebalance::caused_by(member.at_fault(&id), reason, step.wall_clock_ms);
                    self.begin_rebalance(rebalance.with_client_reason(client_reason.as_deref()), step.now);
                }
                self.try_complete_join(step);
            }
            Ok(JoinOutcome::CurrentGeneration(joined)) => respond(responder, Ok(*joined)),
            Err(error) => respond(responder, Err(error)),
        }
    }

    /// Validates a join, and adds, replaces or updates the member.
    fn admit_member(
        &mut self,
        join: JoinGroupParams,
        unique_suffix: &str,
        step: &mut StepContext<'_>,
    ) -> Result<JoinOutcome, JoinGroupError> {
        let MemberIdentity { member_id, instance_id } = join.identity.clone();
        if !member_id.is_empty() && self.is_vacant() {
            return Err(ErrorCode::UnknownMemberId.into());
        }
        let former_id = instance_id.as_ref().and_then(|instance| self.static_member_id(instance));
        if !self.shares_a_protocol(&join, former_id.as_ref().unwrap_or(&member_id)) {
            return Err(ErrorCode::InconsistentGroupProtocol.into());
        }
        // A pending member has an id, but is joining for the first time.
        let was_pending =
            !member_id.is_empty() && instance_id.is_none() && self.pending_members.remove(&member_id).is_some();
        if !member_id.is_empty() && !was_pending {
            return self.rejoin(join, step);
        }

        let id = if member_id.is_empty() { join.new_member_id(unique_suffix) } else { member_id.clone() };
        if let Some(former_id) = former_id {
            return self.replace_static_member(&former_id, id, join, step);
        }
        if self.members.len() >= self.config.max_size {
            return Err(ErrorCode::GroupMaxSizeReached.into());
        }
        if member_id.is_empty() && instance_id.is_none() && join.requires_known_member_id {
            self.pending_members.insert(id.clone(), step.now + join.session_timeout);
            return Err(JoinGroupError::MemberIdRequired(id));
        }
        // Each new member extends the initial delay, up to the rebalance deadline.
        if let ClassicGroupState::PreparingRebalance { deadline, not_before: Some(not_before) } = &mut self.state {
            *not_before = (*deadline).min(step.now + self.config.initial_rebalance_delay);
        }
        self.protocol_type.clone_from(&join.protocol_type);
        self.leader.get_or_insert_with(|| id.clone());
        self.members.entry(id.clone()).or_default().update(join, step);
        Ok(JoinOutcome::AwaitRebalance(id, RebalanceReason::MemberJoined))
    }

    /// Handles a join from an existing member.
    fn rejoin(&mut self, join: JoinGroupParams, step: &StepContext<'_>) -> Result<JoinOutcome, JoinGroupError> {
        let id = join.identity.member_id.clone();
        let state = self.state;
        let is_leader = self.leader.as_ref() == Some(&id);
        let member = self.find_member(&join.identity)?;
        // The leader of a stable group rejoins to force a rebalance, because the topics have changed. Any other member
        // whose protocols are unchanged has merely missed its response.
        let may_be_retry =
            state == ClassicGroupState::CompletingRebalance || (state == ClassicGroupState::Stable && !is_leader);
        let is_retry = may_be_retry && member.metadata.protocols == join.protocols;
        // A cooperative consumer's metadata also changes with the partitions that it owns.
        let topics_of = |protocols: &[MemberProtocol]| {
            Some(Subscription::decode(&protocols.first()?.metadata, step.image).ok()?.topics)
        };
        let has_same_topics = topics_of(&member.metadata.protocols) == topics_of(&join.protocols);
        let reason =
            if has_same_topics { RebalanceReason::MemberRejoined } else { RebalanceReason::SubscriptionChanged };
        member.update(join, step);
        Ok(if is_retry {
            JoinOutcome::CurrentGeneration(self.join_result(&id).into())
        } else {
            JoinOutcome::AwaitRebalance(id, reason)
        })
    }

    /// Gives a restarted static member its old place under a new member id. A stable group needs no rebalance for that,
    /// unless its protocol would change.
    fn replace_static_member(
        &mut self,
        old_id: &str,
        id: String,
        join: JoinGroupParams,
        step: &mut StepContext<'_>,
    ) -> Result<JoinOutcome, JoinGroupError> {
        let old_leader = self.leader.clone();
        let can_skip_assignment = join.can_skip_assignment;
        self.rename_member(old_id, &id);
        if let Some(member) = self.members.get_mut(&id) {
            member.fail_waiting_requests(ErrorCode::FencedInstanceId);
            member.update(join, step);
        }
        if self.state != ClassicGroupState::Stable || self.choose_protocol() != self.protocol {
            return Ok(JoinOutcome::AwaitRebalance(id, RebalanceReason::StaticMemberRestarted));
        }
        if let Err(error) = self.write_group_record(step) {
            self.rename_member(&id, old_id);
            return Err(error.into());
        }
        let mut joined = JoinGroupResult { awaits_commit: true, ..self.join_result(&id) };
        if joined.leader == id && can_skip_assignment {
            joined.skip_assignment = true;
        } else {
            // Name the old member id as leader. An older client that saw itself as leader would compute an assignment,
            // which a stable group ignores.
            joined.leader = old_leader.unwrap_or_default();
            joined.members = Vec::new();
        }
        Ok(JoinOutcome::CurrentGeneration(joined.into()))
    }

    fn rename_member(&mut self, old_id: &str, new_id: &str) {
        if let Some(member) = self.members.remove(old_id) {
            self.members.insert(new_id.to_owned(), member);
        }
        if self.leader.as_deref() == Some(old_id) {
            self.leader = Some(new_id.to_owned());
        }
    }

    /// Whether the joining member has the group's protocol type, and offers a protocol that every other member offers.
    fn shares_a_protocol(&self, join: &JoinGroupParams, own_id: &str) -> bool {
        let is_shared = |name: &str| {
            self.members.iter().all(|(id, member)| id == own_id || member.protocol_metadata(name).is_some())
        };
        let is_same_type = self.members.is_empty() || self.protocol_type == join.protocol_type;
        !join.protocol_type.is_empty()
            && is_same_type
            && join.protocols.iter().any(|protocol| is_shared(&protocol.name))
    }

    /// The JoinGroup response for member `id` in the current generation.
    pub(super) fn join_result(&self, id: &str) -> JoinGroupResult {
        let protocol = self.protocol.clone().unwrap_or_default();
        let leader = self.leader.clone().unwrap_or_default();
        let describe = |(id, member): (&String, &ClassicMember)| JoinGroupMember {
            identity: MemberIdentity { member_id: id.clone(), instance_id: member.metadata.instance_id.clone() },
            metadata: member.protocol_metadata(&protocol).cloned().unwrap_or_default(),
        };
        let members = if leader == id { self.members.iter().map(describe).collect() } else { Vec::new() };
        let generation = self.generation;
        let protocol_type = self.protocol_type.clone();
        JoinGroupResult {
            generation,
            protocol_type,
            protocol,
            leader,
            member_id: id.to_owned(),
            members,
            ..JoinGroupResult::default()
        }
    }
}

impl ClassicMember {
    /// Takes the member's metadata from its latest join, and renews its session.
    fn update(&mut self, join: JoinGroupParams, step: &StepContext<'_>) {
        let metadata = &mut self.metadata;
        metadata.instance_id = join.identity.instance_id.or(metadata.instance_id.take());
        metadata.client_id = join.client_id;
        metadata.client_host = join.client_host;
        metadata.protocols = join.protocols;
        metadata.session_timeout = join.session_timeout;
        metadata.rebalance_timeout = join.rebalance_timeout;
        self.renew_session(step.now);
    }
}
