//! Changing a group's protocol. The first member of the consumer protocol brings that in, and the last takes it away.

use floodmark_wire::{ApiError, ErrorCode};

use super::Group;
use crate::ConsumerHeartbeat;
use crate::runtime::StepContext;

impl Group {
    /// Part of the change that `beat` makes.
    pub(super) fn switch_to_consumer_protocol(
        &mut self,
        beat: &ConsumerHeartbeat,
        step: &StepContext<'_>,
    ) -> Result<(), ApiError> {
        let refuse = |why: String| ApiError::new(ErrorCode::GroupIdNotFound, format!("Group {} {why}.", self.id));
        if beat.member_epoch != ConsumerHeartbeat::JOIN_EPOCH {
            Err(refuse(if self.exists() { "has the classic protocol" } else { "does not exist" }.to_owned()))
        } else if self.classic.is_empty() {
            self.consumer.create();
            Ok(())
        } else if self.config.consumers.may_upgrade {
            self.consumer
                .convert_from_classic_group(&self.classic, step)
                .map_err(|why| refuse(format!("cannot leave the classic protocol: {why}")))
        } else {
            Err(refuse("has the classic protocol, and group.consumer.migration.policy allows no upgrade".to_owned()))
        }
    }

    /// For a consumer group with no members.
    pub(super) fn drop_consumer_protocol(&mut self, step: &mut StepContext<'_>) -> Result<(), ErrorCode> {
        self.consumer.reset();
        self.write_consumer_changes(None, step)
    }

    /// If that cannot be written, the members are served as before until the next change.
    pub(super) fn downgrade_if_all_classic(&mut self, step: &mut StepContext<'_>) {
        let seats =
            self.config.consumers.may_downgrade.then(|| self.consumer.members_for_downgrade(step.image)).flatten();
        let Some((generation, seats)) = seats.filter(|(_, seats)| seats.len() <= self.config.max_size) else { return };
        self.classic.convert_from_consumer_group(generation, seats);
        self.consumer.reset();
        if self.write_consumer_changes(Some(self.classic.record_before_rebalance(step.wall_clock_ms)), step).is_ok() {
            self.classic.renew_sessions(step.now);
            self.classic.begin_rebalance(step.now);
        } else {
            self.classic.reset();
        }
    }
}
