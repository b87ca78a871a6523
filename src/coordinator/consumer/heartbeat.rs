//! ConsumerGroupHeartbeat, the one request with which a member joins, stays in and leaves a consumer group.

use floodmark_wire::{ApiError, ErrorCode};

use super::ConsumerGroup;
use super::member::{ConsumerMember, ConsumerMemberMetadata, ConsumerMemberState, CurrentAssignment};
use crate::runtime::StepContext;
use crate::{ConsumerHeartbeat, ConsumerHeartbeatResult, MemberIdentity, PartitionSet, Rebalance, RebalanceReason};

impl ConsumerGroup {
    /// Updates the member's metadata and the group's targets, moves the member towards its target, and renews its
    /// session. The changes are only in memory; the caller writes them.
    pub fn heartbeat(
        &mut self,
        request: ConsumerHeartbeat,
        step: &StepContext<'_>,
    ) -> Result<ConsumerHeartbeatResult, ApiError> {
        let id = request.identity.member_id.clone();
        let old = match request.member_epoch {
            ConsumerHeartbeat::JOIN_EPOCH => self.admit_member(&request.identity, false)?,
            ..ConsumerHeartbeat::JOIN_EPOCH => return self.leave(request, step),
            _ => Some(self.validate_member_epoch(&request)?.clone()),
        };
        // A client sends every field when it may have missed a response, so it is then sent its assignment again.
        let is_full_request = request.rebalance_timeout.is_some()
            && (request.topics.is_some() || request.pattern.is_some())
            && request.owned_partitions.is_some();
        let before = old.as_ref().map(|old| old.current.clone()).unwrap_or_default();
        let is_joining = request.member_epoch == ConsumerHeartbeat::JOIN_EPOCH;
        let old_metadata = old.as_ref().filter(|_| !is_joining).map(|old| old.metadata.clone());
        let metadata = old_metadata.unwrap_or_default().updated_by(&request);
        // A member that has missed a response only gets that response again. If it were moved to yet another epoch and
        // missed that too, it would be fenced.
        let is_behind = !is_joining && request.member_epoch < before.epoch;
        let mut member = self.update_member_and_targets(&id, old, metadata, step);
        if !is_behind {
            self.reconcile_member(&mut member, request.owned_partitions.as_ref());
        }

        let timers = self.timers(step.image);
        member.renew_session(step.now, timers.session_timeout);
        if member.current != before {
            member.restart_timers(step.now, timers.session_timeout);
        }
        let CurrentAssignment { epoch, assigned, .. } = &member.current;
        let sends_assignment = is_full_request || is_joining || *assigned != before.assigned;
        let assignment = sends_assignment.then(|| assigned.clone());
        let result = ConsumerHeartbeatResult {
            member_id: id.clone(),
            member_epoch: *epoch,
            heartbeat_interval: timers.heartbeat_interval,
            assignment,
        };
        self.set_member(&id, Some(member));
        Ok(result)
    }

    /// Checks that a member may join, and returns the existing member whose state it inherits, if any.
    ///
    /// A static member replaces its predecessor with the same instance id. A predecessor that uses the consumer
    /// protocol must have left first, unless `evicts_predecessor` is set.
    pub(super) fn admit_member(
        &mut self,
        MemberIdentity { member_id, instance_id }: &MemberIdentity,
        evicts_predecessor: bool,
    ) -> Result<Option<ConsumerMember>, ApiError> {
        let predecessor = instance_id.as_ref().and_then(|instance| self.static_member_id(instance));
        let Some((old_id, old)) = self.members.get_key_value(predecessor.as_ref().unwrap_or(member_id)) else {
            let problem =
                format!("Group {} has {} members, which is group.consumer.max.size.", self.id, self.config.max_size);
            let is_full = self.members.len() >= self.config.max_size;
            return if is_full { Err(ApiError::new(ErrorCode::GroupMaxSizeReached, problem)) } else { Ok(None) };
        };
        let old_id = old_id.clone();
        let mut member = old.clone();
        let has_left = member.current.epoch == ConsumerHeartbeat::STATIC_LEAVE_EPOCH;
        let is_replaceable = evicts_predecessor || member.is_classic() || has_left;
        if old_id != *member_id && !is_replaceable {
            let problem = format!("Member {old_id} has this instance id, and has not left group {}.", self.id);
            return Err(ApiError::new(ErrorCode::UnreleasedInstanceId, problem));
        }
        if old_id != *member_id || has_left {
            member.current.epoch = 0;
            member.current.previous_epoch = 0;
            for epoch in member.assignment_epochs.values_mut() {
                *epoch = 0;
            }
            self.set_member(&old_id, None);
        }
        Ok(Some(member))
    }

    /// Stores a member's new metadata, brings the group's targets up to date, and returns a copy of the member.
    pub(super) fn update_member_and_targets(
        &mut self,
        id: &str,
        old: Option<ConsumerMember>,
        metadata: ConsumerMemberMetadata,
        step: &StepContext<'_>,
    ) -> ConsumerMember {
        let changes_targets = |old: &ConsumerMemberMetadata| {
            (&old.topics, &old.pattern, old.assignor) != (&metadata.topics, &metadata.pattern, metadata.assignor)
        };
        let reason = match &old {
            None => Some(RebalanceReason::MemberJoined),
            Some(old) => changes_targets(&old.metadata).then_some(RebalanceReason::SubscriptionChanged),
        };
        let rebalance = reason.map(|reason| Rebalance::caused_by(metadata.at_fault(id), reason, step.wall_clock_ms));
        self.set_member(id, Some(ConsumerMember { metadata, ..old.unwrap_or_default() }));
        self.maybe_bump_group_epoch(rebalance, step);
        self.update_target_assignment(step.image);
        self.members.get(id).cloned().unwrap_or_default()
    }

    /// Moves a member as far towards its target assignment as it can get.
    pub(super) fn reconcile_member(&self, member: &mut ConsumerMember, owned: Option<&PartitionSet>) {
        member.reconcile(self.epochs().assignment, owned, |partition| self.holder_counts.contains_key(&partition));
    }

    /// Finds the member and checks its epoch. A member that has missed the response with its new epoch may still use
    /// the previous one, unless it claims partitions that are no longer assigned to it.
    fn validate_member_epoch(&self, request: &ConsumerHeartbeat) -> Result<&ConsumerMember, ApiError> {
        let member = self.find_member(&request.identity)?;
        let CurrentAssignment { epoch, previous_epoch, assigned, .. } = &member.current;
        let has_missed_response = request.member_epoch == *previous_epoch
            && request.member_epoch < *epoch
            && request.owned_partitions.as_ref().is_some_and(|owned| owned.is_subset(assigned));
        if request.member_epoch == *epoch || has_missed_response {
            return Ok(member);
        }
        let problem = format!(
            "The member's epoch is {epoch}, not {}. It must give up its partitions and join again.",
            request.member_epoch
        );
        Err(ApiError::new(ErrorCode::FencedMemberEpoch, problem))
    }

    /// Removes a member. A static member that will be back keeps its assignment instead, until its session expires.
    fn leave(
        &mut self,
        ConsumerHeartbeat { identity, member_epoch: epoch, .. }: ConsumerHeartbeat,
        step: &StepContext<'_>,
    ) -> Result<ConsumerHeartbeatResult, ApiError> {
        let mut member = self.find_member(&identity)?.clone();
        if epoch == ConsumerHeartbeat::STATIC_LEAVE_EPOCH {
            let previous_epoch = member.current.epoch;
            member.set_current_assignment(CurrentAssignment {
                epoch,
                previous_epoch,
                state: ConsumerMemberState::Stable,
                revoking: PartitionSet::new(),
                ..member.current.clone()
            });
            member.rebalance_deadline = None;
            self.set_member(&identity.member_id, Some(member));
        } else {
            self.remove_members(std::slice::from_ref(&identity.member_id), |_| RebalanceReason::MemberLeft, None, step);
        }
        Ok(ConsumerHeartbeatResult {
            member_id: identity.member_id,
            member_epoch: epoch,
            ..ConsumerHeartbeatResult::default()
        })
    }
}

impl ConsumerMemberMetadata {
    /// Applies a heartbeat. The fields that it omits keep their values.
    fn updated_by(self, request: &ConsumerHeartbeat) -> Self {
        let pattern = request.pattern.clone().or(self.pattern).filter(|pattern| !pattern.is_empty());
        Self {
            instance_id: request.identity.instance_id.clone().or(self.instance_id),
            rack: request.rack.clone().or(self.rack),
            client_id: request.client_id.clone(),
            client_host: request.client_host.clone(),
            topics: request.topics.clone().unwrap_or(self.topics),
            viewer: pattern.as_ref().and(request.viewer.clone()),
            pattern,
            rebalance_timeout: request.rebalance_timeout.unwrap_or(self.rebalance_timeout),
            assignor: request.assignor.or(self.assignor),
            classic: None,
        }
    }
}
