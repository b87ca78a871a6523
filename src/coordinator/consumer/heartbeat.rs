//! ConsumerGroupHeartbeat, the one request with which a member joins, stays in and leaves a consumer group.

use floodmark_wire::ApiError;

use super::ConsumerGroup;
use super::member::{ConsumerMember, ConsumerMemberMetadata};
use crate::reconciler::MemberMetadata;
use crate::runtime::StepContext;
use crate::{ConsumerHeartbeat, ConsumerHeartbeatResult, JOIN_EPOCH, Rebalance, RebalanceReason};

impl ConsumerGroup {
    /// Updates the member's metadata and the group's targets, moves the member towards its target, and renews its
    /// session. The changes are only in memory; the caller writes them.
    pub fn heartbeat(
        &mut self,
        request: ConsumerHeartbeat,
        step: &StepContext<'_>,
    ) -> Result<ConsumerHeartbeatResult, ApiError> {
        let id = request.identity.member_id.clone();
        let owned = request.owned_partitions.as_ref();
        let old = match request.member_epoch {
            JOIN_EPOCH => self.reconciler.admit_member(&request.identity, self.config.max_size, false)?,
            ..JOIN_EPOCH => return self.leave(request, step),
            epoch => Some(self.reconciler.validate_member_epoch(&request.identity, epoch, owned)?.clone()),
        };
        // A client sends every field when it may have missed a response, so it is then sent its assignment again.
        let is_full_request = request.rebalance_timeout.is_some()
            && (request.topics.is_some() || request.pattern.is_some())
            && owned.is_some();
        let assigned_before = old.as_ref().map(|old| old.current.assigned.clone()).unwrap_or_default();
        let is_joining = request.member_epoch == JOIN_EPOCH;
        let old_metadata = old.as_ref().filter(|_| !is_joining).map(|old| old.metadata.clone());
        let metadata = old_metadata.unwrap_or_default().updated_by(&request);
        self.update_member_and_targets(&id, old, metadata, step);

        let timers = self.timers(step.image);
        let current =
            self.reconciler.advance_member(&id, request.member_epoch, owned, step.now, timers.session_timeout);
        let sends_assignment = is_full_request || is_joining || current.assigned != assigned_before;
        Ok(ConsumerHeartbeatResult {
            member_id: id,
            member_epoch: current.epoch,
            heartbeat_interval: timers.heartbeat_interval,
            assignment: sends_assignment.then_some(current.assigned),
        })
    }

    /// Stores a member's new metadata, and brings the group's targets up to date.
    pub(super) fn update_member_and_targets(
        &mut self,
        id: &str,
        old: Option<ConsumerMember>,
        metadata: ConsumerMemberMetadata,
        step: &StepContext<'_>,
    ) {
        let changes_targets = |old: &ConsumerMemberMetadata| {
            (&old.topics, &old.pattern, old.assignor) != (&metadata.topics, &metadata.pattern, metadata.assignor)
        };
        let reason = match &old {
            None => Some(RebalanceReason::MemberJoined),
            Some(old) => changes_targets(&old.metadata).then_some(RebalanceReason::SubscriptionChanged),
        };
        let rebalance = reason.map(|reason| Rebalance::caused_by(metadata.at_fault(id), reason, step.wall_clock_ms));
        self.reconciler.set_member(id, Some(ConsumerMember { metadata, ..old.unwrap_or_default() }));
        self.maybe_bump_group_epoch(rebalance, step);
        self.update_target_assignment(step.image);
    }

    fn leave(
        &mut self,
        ConsumerHeartbeat { identity, member_epoch: epoch, .. }: ConsumerHeartbeat,
        step: &StepContext<'_>,
    ) -> Result<ConsumerHeartbeatResult, ApiError> {
        let rebalance = self.reconciler.leave(&identity, epoch, step)?;
        self.rebalance_after_departures(rebalance, step);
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
