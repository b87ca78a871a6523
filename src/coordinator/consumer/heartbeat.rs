//! ConsumerGroupHeartbeat: joining, staying and leaving.

use floodmark_wire::{ApiError, ErrorCode};

use super::ConsumerGroup;
use super::member::{ConsumerMember, ConsumerMemberMetadata, ConsumerMemberState, CurrentAssignment};
use crate::runtime::StepContext;
use crate::{ConsumerHeartbeat, ConsumerHeartbeatResult, MemberIdentity, PartitionSet};

impl ConsumerGroup {
    pub fn heartbeat(
        &mut self,
        beat: ConsumerHeartbeat,
        step: &StepContext<'_>,
    ) -> Result<ConsumerHeartbeatResult, ApiError> {
        let id = beat.identity.member_id.clone();
        let old = match beat.member_epoch {
            ConsumerHeartbeat::JOIN_EPOCH => self.admit_member(&beat.identity, false)?,
            ..ConsumerHeartbeat::JOIN_EPOCH => return self.leave(beat, step),
            _ => Some(self.validate_member_epoch(&beat)?.clone()),
        };
        // A client sends everything when it may have missed a reply.
        let is_full = beat.rebalance_timeout.is_some()
            && (beat.topics.is_some() || beat.pattern.is_some())
            && beat.owned_partitions.is_some();
        let before = old.as_ref().map(|old| old.current.clone()).unwrap_or_default();
        let profile = old
            .as_ref()
            .filter(|_| beat.member_epoch != ConsumerHeartbeat::JOIN_EPOCH)
            .map(|old| old.metadata.clone())
            .unwrap_or_default()
            .updated_by(&beat);
        // One that has missed a reply is only told it again. Another step, also missed, would get it fenced.
        let is_behind = beat.member_epoch != ConsumerHeartbeat::JOIN_EPOCH && beat.member_epoch < before.epoch;
        let mut member = self.update_member_and_targets(&id, old, profile, step);
        if !is_behind {
            self.reconcile_member(&mut member, beat.owned_partitions.as_ref());
        }

        let timers = self.timers(step.image);
        member.renew_session(step.now, timers.session_timeout);
        if member.current != before {
            member.restart_timers(step.now, timers.session_timeout);
        }
        let CurrentAssignment { epoch, assigned, .. } = &member.current;
        let assignment =
            (is_full || beat.member_epoch == ConsumerHeartbeat::JOIN_EPOCH || *assigned != before.assigned)
                .then(|| assigned.clone());
        let reply = ConsumerHeartbeatResult {
            member_id: id.clone(),
            member_epoch: *epoch,
            heartbeat_interval: timers.heartbeat_interval,
            assignment,
        };
        self.set_member(&id, Some(member));
        Ok(reply)
    }

    /// The member that a joiner carries on as, if any. A static one takes its predecessor's place, and with `evicts`
    /// does so even if that has not said that it is away.
    pub(super) fn admit_member(
        &mut self,
        MemberIdentity { member_id, instance_id }: &MemberIdentity,
        evicts: bool,
    ) -> Result<Option<ConsumerMember>, ApiError> {
        let predecessor = instance_id.as_ref().and_then(|instance| self.static_member_id(instance));
        let Some((old_id, old)) = self.members.get_key_value(predecessor.as_ref().unwrap_or(member_id)) else {
            let problem =
                format!("Group {} has {} members, which is group.consumer.max.size.", self.id, self.config.max_size);
            let is_full = self.members.len() >= self.config.max_size;
            return if is_full { Err(ApiError::new(ErrorCode::GroupMaxSizeReached, problem)) } else { Ok(None) };
        };
        let (old_id, mut member) = (old_id.clone(), old.clone());
        if old_id != *member_id
            && !(evicts || member.is_classic() || member.current.epoch == ConsumerHeartbeat::STATIC_LEAVE_EPOCH)
        {
            let problem = format!("Member {old_id} has this instance id, and has not left group {}.", self.id);
            return Err(ApiError::new(ErrorCode::UnreleasedInstanceId, problem));
        }
        if old_id != *member_id || member.current.epoch == ConsumerHeartbeat::STATIC_LEAVE_EPOCH {
            (member.current.epoch, member.current.previous_epoch) = (0, 0);
            member.assignment_epochs.values_mut().for_each(|since| *since = 0);
            self.set_member(&old_id, None);
        }
        Ok(Some(member))
    }

    /// Gives a member its new profile, brings the targets up to date, and returns it.
    pub(super) fn update_member_and_targets(
        &mut self,
        id: &str,
        old: Option<ConsumerMember>,
        profile: ConsumerMemberMetadata,
        step: &StepContext<'_>,
    ) -> ConsumerMember {
        let changes_targets = |old: &ConsumerMemberMetadata| {
            (&old.topics, &old.pattern, old.assignor) != (&profile.topics, &profile.pattern, profile.assignor)
        };
        let must_raise_epoch = old.as_ref().is_none_or(|old| changes_targets(&old.metadata));
        self.set_member(id, Some(ConsumerMember { metadata: profile, ..old.unwrap_or_default() }));
        self.maybe_bump_group_epoch(must_raise_epoch, step.image);
        self.update_target_assignment(step.image);
        self.members.get(id).cloned().unwrap_or_default()
    }

    /// Takes a member as far towards its target as it can get.
    pub(super) fn reconcile_member(&self, member: &mut ConsumerMember, owned: Option<&PartitionSet>) {
        member.reconcile(self.epochs().assignment, owned, |partition| self.holder_counts.contains_key(&partition));
    }

    /// A member that has missed the reply with its new epoch may go on, unless it claims more than it should have.
    fn validate_member_epoch(&self, beat: &ConsumerHeartbeat) -> Result<&ConsumerMember, ApiError> {
        let member = self.find_member(&beat.identity)?;
        let CurrentAssignment { epoch, previous_epoch, assigned, .. } = &member.current;
        let has_missed_reply = beat.member_epoch == *previous_epoch
            && beat.owned_partitions.as_ref().is_some_and(|owned| owned.is_subset(assigned));
        if beat.member_epoch == *epoch || has_missed_reply && beat.member_epoch < *epoch {
            return Ok(member);
        }
        let problem = format!(
            "The member's epoch is {epoch}, not {}. It must give up its partitions and join again.",
            beat.member_epoch
        );
        Err(ApiError::new(ErrorCode::FencedMemberEpoch, problem))
    }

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
            self.remove_members(std::slice::from_ref(&identity.member_id), step.image);
        }
        Ok(ConsumerHeartbeatResult {
            member_id: identity.member_id,
            member_epoch: epoch,
            ..ConsumerHeartbeatResult::default()
        })
    }
}

impl ConsumerMemberMetadata {
    fn updated_by(self, beat: &ConsumerHeartbeat) -> Self {
        let pattern = beat.pattern.clone().or(self.pattern).filter(|pattern| !pattern.is_empty());
        Self {
            instance_id: beat.identity.instance_id.clone().or(self.instance_id),
            rack: beat.rack.clone().or(self.rack),
            client_id: beat.client_id.clone(),
            client_host: beat.client_host.clone(),
            topics: beat.topics.clone().unwrap_or(self.topics),
            viewer: pattern.as_ref().and(beat.viewer.clone()),
            pattern,
            rebalance_timeout: beat.rebalance_timeout.unwrap_or(self.rebalance_timeout),
            assignor: beat.assignor.or(self.assignor),
            classic: None,
        }
    }
}
