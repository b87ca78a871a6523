//! JoinGroup: who is let in, and whether that calls for a rebalance.

use floodmark_wire::ErrorCode;

use super::{ClassicGroup, JoinReply, Member, Phase};
use crate::runtime::Step;
use crate::{Identity, Join, JoinRefusal, Joined, JoinedMember};

enum Admission {
    /// The member waits for the next generation.
    Rebalance(String),
    /// The current generation still stands.
    Current(Box<Joined>),
}

impl ClassicGroup {
    /// `unique` is never the same twice.
    pub fn join(&mut self, join: Join, unique: &str, reply: JoinReply, step: &mut Step<'_>) {
        match self.admit(join, unique, step) {
            Ok(Admission::Rebalance(id)) => {
                if let Some(member) = self.members.get_mut(&id) {
                    member.refuse_waiting(ErrorCode::RebalanceInProgress);
                    member.joining = Some(reply);
                }
                self.begin_rebalance(step.now);
                self.try_complete_join(step);
            }
            Ok(Admission::Current(joined)) => drop(reply.send(Ok(*joined))),
            Err(refusal) => drop(reply.send(Err(refusal))),
        }
    }

    fn admit(&mut self, join: Join, unique: &str, step: &mut Step<'_>) -> Result<Admission, JoinRefusal> {
        let Identity { member_id, instance_id } = join.identity.clone();
        if !member_id.is_empty() && self.is_blank() {
            return Err(ErrorCode::UnknownMemberId.into());
        }
        let former_id = instance_id.as_ref().and_then(|instance| self.member_id_of(instance));
        if !self.shares_a_protocol(&join, former_id.as_ref().unwrap_or(&member_id)) {
            return Err(ErrorCode::InconsistentGroupProtocol.into());
        }
        if !member_id.is_empty() && (instance_id.is_some() || self.expected.remove(&member_id).is_none()) {
            return self.rejoin(join, step);
        }

        let id = if member_id.is_empty() { join.new_member_id(unique) } else { member_id.clone() };
        if let Some(former_id) = former_id {
            return self.replace_static_member(&former_id, id, join, step);
        }
        if self.members.len() >= self.config.max_size {
            return Err(ErrorCode::GroupMaxSizeReached.into());
        }
        if member_id.is_empty() && instance_id.is_none() && join.takes_id_first {
            self.expected.insert(id.clone(), step.now + join.session_timeout);
            return Err(JoinRefusal::MemberIdRequired(id));
        }
        if let Phase::Preparing { deadline, not_before: Some(not_before) } = &mut self.phase {
            *not_before = (*deadline).min(step.now + self.config.initial_rebalance_delay);
        }
        self.protocol_type.clone_from(&join.protocol_type);
        self.leader.get_or_insert_with(|| id.clone());
        self.members.entry(id.clone()).or_default().update(join, step);
        Ok(Admission::Rebalance(id))
    }

    fn rejoin(&mut self, join: Join, step: &Step<'_>) -> Result<Admission, JoinRefusal> {
        let (id, phase) = (join.identity.member_id.clone(), self.phase);
        let is_leader = self.leader.as_ref() == Some(&id);
        let member = self.member(&join.identity)?;
        // A leader joins again when the topics have changed. Anyone else who has not changed merely missed the reply.
        let is_repeat = member.seat.protocols == join.protocols
            && (phase == Phase::Completing || phase == Phase::Stable && !is_leader);
        member.update(join, step);
        Ok(if is_repeat { Admission::Current(self.joined(&id).into()) } else { Admission::Rebalance(id) })
    }

    /// A static member that restarts takes over its old place, which in a stable group needs no rebalance.
    fn replace_static_member(
        &mut self,
        old_id: &str,
        id: String,
        join: Join,
        step: &mut Step<'_>,
    ) -> Result<Admission, JoinRefusal> {
        let (old_leader, can_skip_assignment) = (self.leader.clone(), join.can_skip_assignment);
        self.rename_member(old_id, &id);
        if let Some(member) = self.members.get_mut(&id) {
            member.refuse_waiting(ErrorCode::FencedInstanceId);
            member.update(join, step);
        }
        if self.phase != Phase::Stable || self.choose_protocol() != self.protocol {
            return Ok(Admission::Rebalance(id));
        }
        if let Err(error) = self.record(step) {
            self.rename_member(&id, old_id);
            return Err(error.into());
        }
        let mut joined = Joined { was_recorded: true, ..self.joined(&id) };
        if joined.leader == id && can_skip_assignment {
            joined.skip_assignment = true;
        } else {
            // An older client that saw itself as leader would work out an assignment that a stable group ignores.
            (joined.leader, joined.members) = (old_leader.unwrap_or_default(), Vec::new());
        }
        Ok(Admission::Current(joined.into()))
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
    fn shares_a_protocol(&self, join: &Join, own_id: &str) -> bool {
        let is_shared =
            |name: &str| self.members.iter().all(|(id, member)| id == own_id || member.metadata(name).is_some());
        let is_same_type = self.members.is_empty() || self.protocol_type == join.protocol_type;
        !join.protocol_type.is_empty()
            && is_same_type
            && join.protocols.iter().any(|protocol| is_shared(&protocol.name))
    }

    /// The current generation, as member `id` is told of it.
    pub(super) fn joined(&self, id: &str) -> Joined {
        let (protocol, leader) = (self.protocol.clone().unwrap_or_default(), self.leader.clone().unwrap_or_default());
        let describe = |(id, member): (&String, &Member)| JoinedMember {
            identity: Identity { member_id: id.clone(), instance_id: member.seat.instance_id.clone() },
            metadata: member.metadata(&protocol).cloned().unwrap_or_default(),
        };
        let members = if leader == id { self.members.iter().map(describe).collect() } else { Vec::new() };
        let (generation, protocol_type) = (self.generation, self.protocol_type.clone());
        Joined { generation, protocol_type, protocol, leader, member_id: id.to_owned(), members, ..Joined::default() }
    }
}

impl Member {
    fn update(&mut self, join: Join, step: &Step<'_>) {
        let seat = &mut self.seat;
        seat.instance_id = join.identity.instance_id.or(seat.instance_id.take());
        (seat.client_id, seat.client_host, seat.protocols) = (join.client_id, join.client_host, join.protocols);
        (seat.session_timeout, seat.rebalance_timeout) = (join.session_timeout, join.rebalance_timeout);
        self.renew_session(step.now);
    }
}
