//! How a group changes its kind. The first consumer-protocol member to join upgrades a classic group, and the last one
//! to leave downgrades it again. A streams group replaces, and is replaced by, only a classic group, and only while the
//! group is empty. A share group never changes its kind.
//!
//! The new membership is built beside the old one, and takes its place once its records are written. The old one's
//! tombstones go in the same batch, so that the log never shows a group of two kinds.

use floodmark_wire::{ApiError, ErrorCode};

use super::Group;
use super::membership::Membership;
use crate::classic::ClassicGroup;
use crate::consumer::ConsumerGroup;
use crate::runtime::StepContext;
use crate::streams::StreamsGroup;
use crate::{
    ConsumerHeartbeat, ConsumerHeartbeatResult, GroupKind, JOIN_EPOCH, Rebalance, RebalanceReason, StreamsHeartbeat,
    StreamsHeartbeatResult,
};

impl Group {
    /// Handles a ConsumerGroupHeartbeat for a group that is not yet a consumer group.
    pub(super) fn start_consumer_group(
        &mut self,
        request: ConsumerHeartbeat,
        step: &mut StepContext<'_>,
    ) -> Result<ConsumerHeartbeatResult, ApiError> {
        let classic = self.classic_group_to_replace(request.member_epoch)?;
        let mut group = ConsumerGroup::new(self.id.clone(), self.config.consumers);
        if !classic.is_empty() {
            if !self.config.consumers.may_upgrade {
                let problem = "has the classic protocol, and group.consumer.migration.policy allows no upgrade";
                return Err(self.not_found(problem));
            }
            let converted = group.convert_from_classic_group(classic, step);
            converted.map_err(|problem| self.not_found(&format!("cannot leave the classic protocol: {problem}")))?;
        }
        let outcome = group.heartbeat(request, step);
        let result = group.reconciler.write_or_roll_back(outcome, classic.tombstone(), step.journal)?;
        self.replace_membership(Membership::Consumer(group.into()));
        Ok(result)
    }

    /// Handles a StreamsGroupHeartbeat for a group that is not yet a streams group.
    pub(super) fn start_streams_group(
        &mut self,
        request: StreamsHeartbeat,
        step: &mut StepContext<'_>,
    ) -> Result<StreamsHeartbeatResult, ApiError> {
        let classic = self.classic_group_to_replace(request.member_epoch)?;
        if !classic.is_empty() {
            return Err(self.not_found("has the classic protocol, and can become a streams group only when empty"));
        }
        let mut group = StreamsGroup::new(self.id.clone(), self.config.clone());
        let outcome = group.heartbeat(request, step);
        let other_records = group.topology_record().into_iter().chain(classic.tombstone());
        let result = group.reconciler.write_or_roll_back(outcome, other_records, step.journal)?;
        self.replace_membership(Membership::Streams(group.into()));
        Ok(result)
    }

    /// Deletes the records of a membership that has no members, which leaves a vacant classic one.
    pub(super) fn delete_membership(&mut self, step: &mut StepContext<'_>) -> Result<(), ErrorCode> {
        step.journal.append(&mut self.membership.tombstones().into_iter())?;
        self.replace_membership(Membership::new(GroupKind::Classic, &self.id, &self.config));
        Ok(())
    }

    /// Converts a consumer group to the classic protocol if all its members are classic and the migration policy allows
    /// it. If that cannot be written, the members are served as before until the next change.
    pub(super) fn downgrade_if_all_classic(&mut self, step: &mut StepContext<'_>) {
        let Membership::Consumer(group) = &self.membership else { return };
        if !self.config.consumers.may_downgrade {
            return;
        }
        let Some((generation, members)) = group.members_for_downgrade(step.image) else { return };
        if members.len() > self.config.max_size {
            return;
        }
        let mut classic = ClassicGroup::new(self.id.clone(), self.config.clone());
        classic.convert_from_consumer_group(generation, members);
        let mut records = group.reconciler.tombstones();
        records.push(classic.record_before_rebalance(step.wall_clock_ms));
        if step.journal.append(&mut records.into_iter()).is_ok() {
            classic.renew_sessions(step.now);
            classic.begin_rebalance(Rebalance::new(RebalanceReason::ProtocolChanged, step.wall_clock_ms), step.now);
            self.replace_membership(Membership::Classic(classic));
        }
    }

    /// Only a joining member can change a group's kind, and only if the group is classic.
    fn classic_group_to_replace(&self, member_epoch: i32) -> Result<&ClassicGroup, ApiError> {
        match &self.membership {
            Membership::Classic(classic) if member_epoch == JOIN_EPOCH => Ok(classic),
            _ => Err(self.wrong_kind()),
        }
    }

    /// The error for a request that needs a group of another kind, or one that exists.
    pub(super) fn wrong_kind(&self) -> ApiError {
        if self.exists() {
            self.not_found(&format!("has the {} protocol", self.membership.kind().name()))
        } else {
            self.not_found("does not exist")
        }
    }

    fn replace_membership(&mut self, new: Membership) {
        self.record_rebalances();
        if let Membership::Classic(old) = &mut self.membership {
            // This tells the members whose JoinGroup or SyncGroup is waiting to join again.
            old.reset();
        }
        self.membership = new;
    }

    fn not_found(&self, problem: &str) -> ApiError {
        ApiError::new(ErrorCode::GroupIdNotFound, format!("Group {} {problem}.", self.id))
    }
}
