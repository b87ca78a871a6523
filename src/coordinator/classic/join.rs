//! JoinGroup: who is let in, and whether that calls for a rebalance.

use floodmark_wire::ErrorCode;

use super::{ClassicGroup, ClassicGroupState, ClassicMember, JoinResponder};
use crate::runtime::StepContext;
use crate::{JoinGroupError, JoinGroupMember, JoinGroupParams, JoinGroupResult, MemberIdentity};

enum JoinOutcome {
    /// The member waits for the next generation.
    AwaitRebalance(String),
    /// The current generation still stands.
    CurrentGeneration(Box<JoinGroupResult>),
}

impl ClassicGroup {
    /// `unique` is never the same twice.
    pub fn join(&mut self, join: JoinGroupParams, unique: &str, reply: JoinResponder, step: &mut StepContext<'_>) {
        match self.admit_member(join, unique, step) {
            Ok(JoinOutcome::AwaitRebalance(id)) => {
                if let Some(member) = self.members.get_mut(&id) {
                    member.fail_waiting_requests(ErrorCode::RebalanceInProgress);
                    member.awaiting_join = Some(reply);
                }
                self.begin_rebalance(step.now);
                self.try_complete_join(step);
            }
            Ok(JoinOutcome::CurrentGeneration(joined)) => drop(reply.send(Ok(*joined))),
            Err(refusal) => drop(reply.send(Err(refusal))),
        }
    }

    fn admit_member(
        &mut self,
        join: JoinGroupParams,
        unique: &str,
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
        if !member_id.is_empty() && (instance_id.is_some() || self.pending_members.remove(&member_id).is_none()) {
            return self.rejoin(join, step);
        }

        let id = if member_id.is_empty() { join.new_member_id(unique) } else { member_id.clone() };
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
        if let ClassicGroupState::PreparingRebalance { deadline, not_before: Some(not_before) } = &mut self.state {
            *not_before = (*deadline).min(step.now + self.config.initial_rebalance_delay);
        }
        self.protocol_type.clone_from(&join.protocol_type);
        self.leader.get_or_insert_with(|| id.clone());
        self.members.entry(id.clone()).or_default().update(join, step);
        Ok(JoinOutcome::AwaitRebalance(id))
    }

    fn rejoin(&mut self, join: JoinGroupParams, step: &StepContext<'_>) -> Result<JoinOutcome, JoinGroupError> {
        let (id, phase) = (join.identity.member_id.clone(), self.state);
        let is_leader = self.leader.as_ref() == Some(&id);
        let member = self.find_member(&join.identity)?;
        // A leader joins again when the topics have changed. Anyone else who has not changed merely missed the reply.
        let is_repeat = member.metadata.protocols == join.protocols
            && (phase == ClassicGroupState::CompletingRebalance || phase == ClassicGroupState::Stable && !is_leader);
        member.update(join, step);
        Ok(if is_repeat {
            JoinOutcome::CurrentGeneration(self.join_result(&id).into())
        } else {
            JoinOutcome::AwaitRebalance(id)
        })
    }

    /// A static member that restarts takes over its old place, which in a stable group needs no rebalance.
    fn replace_static_member(
        &mut self,
        old_id: &str,
        id: String,
        join: JoinGroupParams,
        step: &mut StepContext<'_>,
    ) -> Result<JoinOutcome, JoinGroupError> {
        let (old_leader, can_skip_assignment) = (self.leader.clone(), join.can_skip_assignment);
        self.rename_member(old_id, &id);
        if let Some(member) = self.members.get_mut(&id) {
            member.fail_waiting_requests(ErrorCode::FencedInstanceId);
            member.update(join, step);
        }
        if self.state != ClassicGroupState::Stable || self.choose_protocol() != self.protocol {
            return Ok(JoinOutcome::AwaitRebalance(id));
        }
        if let Err(error) = self.write_group_record(step) {
            self.rename_member(&id, old_id);
            return Err(error.into());
        }
        let mut joined = JoinGroupResult { awaits_commit: true, ..self.join_result(&id) };
        if joined.leader == id && can_skip_assignment {
            joined.skip_assignment = true;
        } else {
            // An older client that saw itself as leader would work out an assignment that a stable group ignores.
            (joined.leader, joined.members) = (old_leader.unwrap_or_default(), Vec::new());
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

    /// Whether the joiner offers a protocol that every other member does.
    fn shares_a_protocol(&self, join: &JoinGroupParams, own_id: &str) -> bool {
        let is_shared = |name: &str| {
            self.members.iter().all(|(id, member)| id == own_id || member.protocol_metadata(name).is_some())
        };
        let is_same_type = self.members.is_empty() || self.protocol_type == join.protocol_type;
        !join.protocol_type.is_empty()
            && is_same_type
            && join.protocols.iter().any(|protocol| is_shared(&protocol.name))
    }

    /// The current generation, as member `id` is told of it.
    pub(super) fn join_result(&self, id: &str) -> JoinGroupResult {
        let (protocol, leader) = (self.protocol.clone().unwrap_or_default(), self.leader.clone().unwrap_or_default());
        let describe = |(id, member): (&String, &ClassicMember)| JoinGroupMember {
            identity: MemberIdentity { member_id: id.clone(), instance_id: member.metadata.instance_id.clone() },
            metadata: member.protocol_metadata(&protocol).cloned().unwrap_or_default(),
        };
        let members = if leader == id { self.members.iter().map(describe).collect() } else { Vec::new() };
        let (generation, protocol_type) = (self.generation, self.protocol_type.clone());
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
    fn update(&mut self, join: JoinGroupParams, step: &StepContext<'_>) {
        let seat = &mut self.metadata;
        seat.instance_id = join.identity.instance_id.or(seat.instance_id.take());
        (seat.client_id, seat.client_host, seat.protocols) = (join.client_id, join.client_host, join.protocols);
        (seat.session_timeout, seat.rebalance_timeout) = (join.session_timeout, join.rebalance_timeout);
        self.renew_session(step.now);
    }
}
