//! The group coordinator's API for share groups: for their members, for operators, and for the partitions' leaders.

use std::collections::BTreeSet;
use std::sync::Arc;

use floodmark_metadata::Topic;
use floodmark_wire::{ApiError, ErrorCode, Offset, PartitionId, TopicId};

use crate::group::Group;
use crate::messages::member_slots;
use crate::runtime::StepContext;
use crate::{
    ConsumerHeartbeatResult, DeliveryState, DeliveryStates, FencingToken, GroupCoordinator, JOIN_EPOCH, OffsetChange,
    ShareHeartbeat, StateWrite,
};

/// The share groups that this broker coordinates. A result is held back until it is committed, unless a method says
/// otherwise.
#[derive(Clone, Copy)]
pub struct ShareGroups<'a>(pub(crate) &'a GroupCoordinator);

impl ShareGroups<'_> {
    /// Handles ShareGroupHeartbeat.
    pub async fn heartbeat(self, group_id: &str, request: ShareHeartbeat) -> Result<ConsumerHeartbeatResult, ApiError> {
        let needed_slots = member_slots(&[], request.topics.iter().flatten());
        if request.member_epoch == JOIN_EPOCH || needed_slots > 1 {
            let shard = self.0.runtime.shard_for(group_id).await?;
            self.0.check_capacity(&shard, group_id, Some((&request.identity, needed_slots)))?;
        }
        self.0.run_group_operation(group_id, |group, step| group.share_heartbeat(request, step)).await
    }

    /// Gives a partition's delivery state to its leader, and fences whoever had it before. `None` means that the
    /// leader has to choose the start offset.
    pub async fn load_state(
        self,
        group_id: &str,
        partition: PartitionId,
        token: FencingToken,
    ) -> Result<Option<DeliveryState>, ApiError> {
        let load = |group: &mut Group, step: &mut StepContext<'_>| {
            group.share_group()?.states.load(partition, token, step.journal)
        };
        self.0.run_group_operation(group_id, load).await
    }

    /// Fails with FENCED_STATE_EPOCH if the state has been loaded again, reset or deleted since the writer loaded it.
    pub async fn write_state(self, group_id: &str, partition: PartitionId, write: StateWrite) -> Result<(), ErrorCode> {
        let write = |group: &mut Group, step: &mut StepContext<'_>| {
            let group = group.share_group().map_err(|_| ErrorCode::FencedStateEpoch)?;
            group.states.write(partition, write, step.journal)
        };
        self.0.run_group_operation(group_id, write).await
    }

    /// The group's delivery states, once a leadership check has shown that they are the latest.
    pub async fn read_states(self, group_id: &str) -> Result<DeliveryStates, ApiError> {
        let shard = self.0.runtime.shard_for(group_id).await?;
        let read = |group: &mut Group, step: &mut StepContext<'_>| Ok(group.share_group()?.delivery_states(step.image));
        let states = self.0.with_group(&shard, group_id, read)?;
        self.0.runtime.confirm_leadership(&shard).await?;
        states
    }

    /// Like [`Self::read_states`], but waits for nothing, and so may show uncommitted state. `None` unless this broker
    /// has loaded such a share group.
    pub fn peek_states(self, group_id: &str) -> Option<DeliveryStates> {
        let shard = self.0.runtime.reconcile_shard(self.0.partition_for(group_id)?)?;
        let read =
            |group: &mut Group, step: &mut StepContext<'_>| Some(group.as_share_group()?.delivery_states(step.image));
        self.0.with_group(&shard, group_id, read).ok()?
    }

    /// Each group and partition that has dead letters to write. This waits for nothing.
    pub fn peek_dead_letters(self) -> Vec<(Arc<str>, PartitionId)> {
        let mut found = Vec::new();
        for shard in self.0.runtime.led_shards() {
            // A shard that is not loaded has nothing to show yet.
            let _ = shard.step(|table, _| {
                for group in table.existing_groups().filter_map(Group::as_share_group) {
                    let id = group.reconciler.group_id();
                    found.extend(group.states.partitions_with_dead_letters().map(|partition| (id.clone(), partition)));
                }
            });
        }
        found
    }

    /// Sets the start offsets of an empty group, which is created if necessary. `start_offsets` has a topic, a
    /// partition's index and an offset in each entry, and is sorted by topic. Returns what has changed.
    pub async fn reset_offsets(
        self,
        group_id: &str,
        start_offsets: &[(Arc<Topic>, i32, Offset)],
    ) -> Result<Vec<OffsetChange>, ApiError> {
        let shard = self.0.runtime.shard_for(group_id).await?;
        self.0.check_capacity(&shard, group_id, None)?;
        self.0.run_group_operation(group_id, |group, step| group.reset_share_offsets(start_offsets, step)).await
    }

    /// Deletes an empty group's delivery states in `topics`. Returns those of the topics that it had, and what has
    /// changed.
    pub async fn delete_offsets(
        self,
        group_id: &str,
        topics: &BTreeSet<TopicId>,
    ) -> Result<(BTreeSet<TopicId>, Vec<OffsetChange>), ApiError> {
        self.0.run_group_operation(group_id, |group, step| group.delete_share_offsets(topics, step)).await
    }
}
