//! Migration between the group protocols. The first consumer-protocol member to join upgrades a classic group, and the
//! last one to leave downgrades it again.

use floodmark_wire::{ApiError, ErrorCode};

use super::Group;
use crate::runtime::StepContext;
use crate::{ConsumerHeartbeat, Rebalance, RebalanceReason};

impl Group {
    /// Makes this a consumer group, for the heartbeat `request`. This is only in memory, and is written or rolled back
    /// together with the heartbeat's other changes.
    pub(super) fn switch_to_consumer_protocol(
        &mut self,
        request: &ConsumerHeartbeat,
        step: &StepContext<'_>,
    ) -> Result<(), ApiError> {
        let refuse =
            |problem: String| ApiError::new(ErrorCode::GroupIdNotFound, format!("Group {} {problem}.", self.id));
        if request.member_epoch != ConsumerHeartbeat::JOIN_EPOCH {
            Err(refuse(if self.exists() { "has the classic protocol" } else { "does not exist" }.to_owned()))
        } else if self.classic.is_empty() {
            self.consumer.create();
            Ok(())
        } else if self.config.consumers.may_upgrade {
            self.consumer
                .convert_from_classic_group(&self.classic, step)
                .map_err(|problem| refuse(format!("cannot leave the classic protocol: {problem}")))
        } else {
            Err(refuse("has the classic protocol, and group.consumer.migration.policy allows no upgrade".to_owned()))
        }
    }

    /// Deletes the records of a consumer group that has no members. It does nothing to a classic group.
    pub(super) fn drop_consumer_protocol(&mut self, step: &mut StepContext<'_>) -> Result<(), ErrorCode> {
        self.consumer.reset();
        self.write_consumer_changes(None, step)
    }

    /// Converts the group to the classic protocol if all its members are classic and the migration policy allows it. If
    /// that cannot be written, the members are served as before until the next change.
    pub(super) fn downgrade_if_all_classic(&mut self, step: &mut StepContext<'_>) {
        if !self.config.consumers.may_downgrade {
            return;
        }
        let Some((generation, members)) = self.consumer.members_for_downgrade(step.image) else { return };
        if members.len() > self.config.max_size {
            return;
        }
        self.classic.convert_from_consumer_group(generation, members);
        self.consumer.reset();
        if self.write_consumer_changes(Some(self.classic.record_before_rebalance(step.wall_clock_ms)), step).is_ok() {
            self.classic.renew_sessions(step.now);
            self.classic
                .begin_rebalance(Rebalance::new(RebalanceReason::ProtocolChanged, step.wall_clock_ms), step.now);
        } else {
            self.classic.reset();
        }
    }
}
