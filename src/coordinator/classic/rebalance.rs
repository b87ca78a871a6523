//! A classic rebalance: the join phase, the new generation, and the distribution of the leader's assignment.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use floodmark_wire::ErrorCode;
use tokio::time::Instant;

use super::{ClassicGroup, ClassicGroupState, ClassicMember, SyncResponder, respond};
use crate::rebalances::RebalanceNote;
use crate::runtime::StepContext;
use crate::{Rebalance, RebalanceReason, SyncGroupParams, SyncGroupResult};

impl ClassicGroup {
    /// Starts the join phase, unless it is already under way. Waiting SyncGroup requests are told to join again.
    pub fn begin_rebalance(&mut self, rebalance: Rebalance, now: Instant) {
        if matches!(self.state, ClassicGroupState::PreparingRebalance { .. }) {
            return;
        }
        self.rebalance_notes.push(RebalanceNote::Began(rebalance.into()));
        for member in self.members.values_mut() {
            member.sync_deadline = None;
            if let Some(responder) = member.awaiting_sync.take() {
                member.renew_session(now);
                respond(responder, Err(ErrorCode::RebalanceInProgress));
            }
        }
        let deadline = now + self.rebalance_timeout();
        let not_before =
            (self.state == ClassicGroupState::Empty).then(|| deadline.min(now + self.config.initial_rebalance_delay));
        self.state = ClassicGroupState::PreparingRebalance { deadline, not_before };
    }

    /// Ends the join phase and starts a new generation, once every member has joined or the deadline has passed.
    pub(super) fn try_complete_join(&mut self, step: &mut StepContext<'_>) {
        let ClassicGroupState::PreparingRebalance { deadline, not_before } = &mut self.state else { return };
        if not_before.is_some_and(|not_before| not_before <= step.now) {
            *not_before = None;
        }
        let have_all_joined =
            self.pending_members.is_empty() && self.members.values().all(|member| member.awaiting_join.is_some());
        let is_waiting_for_members = !have_all_joined && step.now < *deadline;
        if not_before.is_some() || is_waiting_for_members {
            return;
        }
        let late = self.members.iter().filter(|(_, member)| member.awaiting_join.is_none());
        self.rebalance_notes.extend(late.map(|(id, member)| RebalanceNote::HeldUpBy(member.at_fault(id))));
        // Remove the dynamic members that did not join. A static member stays until its session expires.
        self.remove_members_where(|member| member.awaiting_join.is_none() && member.metadata.instance_id.is_none());
        let joiners = || self.members.iter().filter(|(_, member)| member.awaiting_join.is_some()).map(|(id, _)| id);
        let leader = joiners().find(|&id| self.leader.as_ref() == Some(id)).or_else(|| joiners().next()).cloned();
        if leader.is_none() && !self.members.is_empty() {
            // Only static members are left and none has joined, so there is no leader yet. Keep waiting.
            let deadline = step.now + self.rebalance_timeout().max(Duration::from_secs(1));
            self.state = ClassicGroupState::PreparingRebalance { deadline, not_before: None };
            return;
        }
        self.generation = self.generation.wrapping_add(1);
        self.leader = leader;
        self.protocol = self.choose_protocol();
        if self.members.is_empty() {
            self.state = ClassicGroupState::Empty;
            // If this write fails, the next coordinator sees the members expire and reaches the same state.
            let _ = self.write_group_record(step);
            return;
        }
        self.state = ClassicGroupState::CompletingRebalance;
        let sync_deadline = step.now + self.rebalance_timeout();
        let results: Vec<_> = self.members.keys().map(|id| self.join_result(id)).collect();
        for (member, result) in self.members.values_mut().zip(results) {
            if let Some(responder) = member.awaiting_join.take() {
                member.renew_session(step.now);
                member.sync_deadline = Some(sync_deadline);
                respond(responder, Ok(result));
            }
        }
    }

    /// Chooses the group's protocol. Each member votes for the one that it prefers among those that all members offer,
    /// and a tie goes to the first member's preference.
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

    /// Handles a SyncGroup request. The response goes to `responder` once the leader has sent the assignment.
    pub fn sync_group(&mut self, params: SyncGroupParams, responder: SyncResponder, step: &mut StepContext<'_>) {
        let state = self.state;
        let is_consistent = params.protocol_type.is_none_or(|claimed| claimed == self.protocol_type)
            && params.protocol.is_none_or(|claimed| Some(claimed) == self.protocol);
        let member = match self.find_member_in_generation(&params.identity, params.generation) {
            Ok(_) if !is_consistent => Err(ErrorCode::InconsistentGroupProtocol),
            Ok(_) if matches!(state, ClassicGroupState::PreparingRebalance { .. }) => {
                Err(ErrorCode::RebalanceInProgress)
            }
            found => found,
        };
        let member = match member {
            Ok(member) => member,
            Err(error) => {
                respond(responder, Err(error));
                return;
            }
        };
        member.fail_waiting_requests(ErrorCode::RebalanceInProgress);
        member.awaiting_sync = Some(responder);
        member.sync_deadline = None;
        if state == ClassicGroupState::CompletingRebalance && self.leader.as_ref() == Some(&params.identity.member_id) {
            self.store_assignments(params.assignments, step);
        }
        if self.state == ClassicGroupState::Stable {
            self.respond_to_waiting_syncs(step.now);
        }
    }

    /// Writes the leader's assignment, which makes the group stable. If the write fails, the group rebalances again.
    fn store_assignments(&mut self, mut assignments: BTreeMap<String, Bytes>, step: &mut StepContext<'_>) {
        for (id, member) in &mut self.members {
            member.metadata.assignment = assignments.remove(id).unwrap_or_default();
        }
        match self.write_group_record(step) {
            Ok(()) => self.state = ClassicGroupState::Stable,
            Err(error) => {
                for member in self.members.values_mut() {
                    member.metadata.assignment = Bytes::new();
                    member.fail_waiting_requests(error);
                }
                self.renew_sessions(step.now);
                self.begin_rebalance(
                    Rebalance::new(RebalanceReason::AssignmentNotStored, step.wall_clock_ms),
                    step.now,
                );
            }
        }
    }

    fn respond_to_waiting_syncs(&mut self, now: Instant) {
        for member in self.members.values_mut() {
            if let Some(responder) = member.awaiting_sync.take() {
                member.renew_session(now);
                let result = SyncGroupResult {
                    protocol_type: self.protocol_type.clone(),
                    protocol: self.protocol.clone().unwrap_or_default(),
                    assignment: member.metadata.assignment.clone(),
                };
                respond(responder, Ok(result));
            }
        }
    }

    fn rebalance_timeout(&self) -> Duration {
        self.members.values().map(|member| member.metadata.rebalance_timeout).max().unwrap_or_default()
    }
}
