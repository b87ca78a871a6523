//! A rebalance from its start, through the new generation, to the handing out of assignments.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use floodmark_wire::ErrorCode;
use tokio::time::Instant;

use super::{ClassicGroup, ClassicGroupState, ClassicMember, SyncResponder};
use crate::runtime::StepContext;
use crate::{SyncGroupParams, SyncGroupResult};

impl ClassicGroup {
    pub fn begin_rebalance(&mut self, now: Instant) {
        if matches!(self.state, ClassicGroupState::PreparingRebalance { .. }) {
            return;
        }
        for member in self.members.values_mut() {
            member.sync_deadline = None;
            if let Some(reply) = member.awaiting_sync.take() {
                member.renew_session(now);
                drop(reply.send(Err(ErrorCode::RebalanceInProgress)));
            }
        }
        let deadline = now + self.rebalance_timeout();
        let not_before =
            (self.state == ClassicGroupState::Empty).then(|| deadline.min(now + self.config.initial_rebalance_delay));
        self.state = ClassicGroupState::PreparingRebalance { deadline, not_before };
    }

    /// Carries on after members may have gone from a group that had `former_size`.
    pub(super) fn rebalance_after_departures(&mut self, former_size: usize, step: &mut StepContext<'_>) {
        if self.members.len() < former_size {
            self.begin_rebalance(step.now);
        }
        self.try_complete_join(step);
    }

    pub(super) fn try_complete_join(&mut self, step: &mut StepContext<'_>) {
        let ClassicGroupState::PreparingRebalance { deadline, not_before } = &mut self.state else { return };
        not_before.take_if(|not_before| *not_before <= step.now);
        let has_all =
            self.pending_members.is_empty() && self.members.values().all(|member| member.awaiting_join.is_some());
        if not_before.is_some() || !has_all && step.now < *deadline {
            return;
        }
        // A static member keeps its place for as long as its session lasts.
        self.remove_members_where(|member| member.awaiting_join.is_none() && member.metadata.instance_id.is_none());
        let joiners = || self.members.iter().filter(|(_, member)| member.awaiting_join.is_some()).map(|(id, _)| id);
        let leader = joiners().find(|&id| self.leader.as_ref() == Some(id)).or_else(|| joiners().next()).cloned();
        if leader.is_none() && !self.members.is_empty() {
            let deadline = step.now + self.rebalance_timeout().max(Duration::from_secs(1));
            self.state = ClassicGroupState::PreparingRebalance { deadline, not_before: None };
            return;
        }
        (self.generation, self.leader, self.protocol) =
            (self.generation.wrapping_add(1), leader, self.choose_protocol());
        if self.members.is_empty() {
            self.state = ClassicGroupState::Empty;
            // If this is lost, the next coordinator sees the members expire and comes to the same state.
            let _ = self.write_group_record(step);
            return;
        }
        self.state = ClassicGroupState::CompletingRebalance;
        let sync_by = step.now + self.rebalance_timeout();
        let replies: Vec<_> = self.members.keys().map(|id| self.join_result(id)).collect();
        for (member, joined) in self.members.values_mut().zip(replies) {
            if let Some(reply) = member.awaiting_join.take() {
                member.renew_session(step.now);
                member.sync_deadline = Some(sync_by);
                drop(reply.send(Ok(joined)));
            }
        }
    }

    /// Each member votes for its favourite among the protocols that all of them offer.
    pub(super) fn choose_protocol(&self) -> Option<String> {
        let offered_by_first =
            self.members.values().next()?.metadata.protocols.iter().map(|protocol| protocol.name.as_str());
        let shared: Vec<&str> = offered_by_first
            .filter(|name| self.members.values().all(|member| member.protocol_metadata(name).is_some()))
            .collect();
        let favourite = |member: &ClassicMember| {
            member.metadata.protocols.iter().find_map(|protocol| shared.iter().find(|&&name| name == protocol.name))
        };
        let votes: Vec<_> = self.members.values().filter_map(favourite).collect();
        let winner = shared.iter().rev().max_by_key(|name| votes.iter().filter(|vote| vote == &name).count());
        winner.map(|&name| name.to_owned())
    }

    pub fn sync_group(&mut self, sync: SyncGroupParams, reply: SyncResponder, step: &mut StepContext<'_>) {
        let phase = self.state;
        let is_consistent = sync.protocol_type.is_none_or(|claimed| claimed == self.protocol_type)
            && sync.protocol.is_none_or(|claimed| Some(claimed) == self.protocol);
        let member = match self.find_member_in_generation(&sync.identity, sync.generation) {
            Ok(_) if !is_consistent => Err(ErrorCode::InconsistentGroupProtocol),
            Ok(_) if matches!(phase, ClassicGroupState::PreparingRebalance { .. }) => {
                Err(ErrorCode::RebalanceInProgress)
            }
            found => found,
        };
        let member = match member {
            Ok(member) => member,
            Err(error) => return drop(reply.send(Err(error))),
        };
        member.fail_waiting_requests(ErrorCode::RebalanceInProgress);
        (member.awaiting_sync, member.sync_deadline) = (Some(reply), None);
        if phase == ClassicGroupState::CompletingRebalance && self.leader.as_ref() == Some(&sync.identity.member_id) {
            self.store_assignments(sync.assignments, step);
        }
        if self.state == ClassicGroupState::Stable {
            self.respond_to_waiting_syncs(step.now);
        }
    }

    fn store_assignments(&mut self, mut assignments: BTreeMap<String, Bytes>, step: &mut StepContext<'_>) {
        self.members
            .iter_mut()
            .for_each(|(id, member)| member.metadata.assignment = assignments.remove(id).unwrap_or_default());
        match self.write_group_record(step) {
            Ok(()) => self.state = ClassicGroupState::Stable,
            Err(error) => {
                for member in self.members.values_mut() {
                    member.metadata.assignment = Bytes::new();
                    member.fail_waiting_requests(error);
                }
                self.renew_sessions(step.now);
                self.begin_rebalance(step.now);
            }
        }
    }

    fn respond_to_waiting_syncs(&mut self, now: Instant) {
        for member in self.members.values_mut() {
            if let Some(reply) = member.awaiting_sync.take() {
                member.renew_session(now);
                let (protocol_type, protocol) = (self.protocol_type.clone(), self.protocol.clone().unwrap_or_default());
                drop(reply.send(Ok(SyncGroupResult {
                    protocol_type,
                    protocol,
                    assignment: member.metadata.assignment.clone(),
                })));
            }
        }
    }

    fn rebalance_timeout(&self) -> Duration {
        self.members.values().map(|member| member.metadata.rebalance_timeout).max().unwrap_or_default()
    }
}
