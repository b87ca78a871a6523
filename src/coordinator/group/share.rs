//! The operations that only a share group has.

use std::collections::BTreeSet;
use std::sync::Arc;

use floodmark_config::table::DEAD_LETTER_TOPIC;
use floodmark_metadata::{MetadataImage, OverridesOwner, Topic};
use floodmark_wire::{ApiError, ErrorCode, Offset, PartitionId, TopicId};

use super::Group;
use super::membership::Membership;
use crate::runtime::StepContext;
use crate::share::ShareGroup;
use crate::{ConsumerHeartbeatResult, JOIN_EPOCH, OffsetChange, ShareHeartbeat, TopicPartition};

impl Group {
    pub fn is_share_group(&self) -> bool {
        self.as_share_group().is_some()
    }

    pub fn as_share_group(&self) -> Option<&ShareGroup> {
        if let Membership::Share(group) = &self.membership { Some(group) } else { None }
    }

    /// Fails with GROUP_ID_NOT_FOUND unless this is a share group.
    pub fn share_group(&mut self) -> Result<&mut ShareGroup, ApiError> {
        match self.membership {
            Membership::Share(ref mut group) => Ok(group),
            _ => Err(self.wrong_kind()),
        }
    }

    pub fn share_heartbeat(
        &mut self,
        request: ShareHeartbeat,
        step: &mut StepContext<'_>,
    ) -> Result<ConsumerHeartbeatResult, ApiError> {
        self.with_share_group(request.member_epoch == JOIN_EPOCH, |group| {
            let outcome = group.heartbeat(request, step);
            let result = group.reconciler.write_or_roll_back(outcome, None, step.journal)?;
            group.store_topics_of(&result.member_id, step)?;
            Ok(result)
        })
    }

    /// Sets start offsets, and creates the group if it does not exist. It must have no members. Returns what has
    /// changed.
    pub fn reset_share_offsets(
        &mut self,
        start_offsets: &[(Arc<Topic>, i32, Offset)],
        step: &mut StepContext<'_>,
    ) -> Result<Vec<OffsetChange>, ApiError> {
        self.with_share_group(true, |group| {
            require_empty(group)?;
            // This writes the epochs of a new group.
            group.reconciler.write_or_roll_back(Ok::<(), ErrorCode>(()), None, step.journal)?;
            let by_id =
                start_offsets.iter().map(|(topic, index, offset)| (PartitionId::new(topic.id, *index), *offset));
            let by_id = Vec::from_iter(by_id);
            let reset = BTreeSet::from_iter(by_id.iter().map(|&(id, _)| id));
            require_no_dead_letters(group, |id| reset.contains(&id), step.image)?;
            let changes = by_id.iter().filter_map(|&(id, offset)| describe_change(group, id, Some(offset), step.image));
            let changes = changes.collect();
            let topics = start_offsets.chunk_by(|(one, ..), (next, ..)| one.id == next.id).map(|same| &same[0].0);
            group.states.add_topics(topics, step.journal)?;
            group.states.reset(&by_id, step.journal)?;
            Ok(changes)
        })
    }

    /// Deletes the delivery states of `topics`. The group must have no members. Returns those of the topics that it
    /// had, and what has changed.
    pub fn delete_share_offsets(
        &mut self,
        topics: &BTreeSet<TopicId>,
        step: &mut StepContext<'_>,
    ) -> Result<(BTreeSet<TopicId>, Vec<OffsetChange>), ApiError> {
        let group = self.share_group()?;
        require_empty(group)?;
        require_no_dead_letters(group, |id| topics.contains(&id.topic), step.image)?;
        let known = group.states.topics().filter(|id| topics.contains(id)).collect();
        let partitions = group.delivery_states(step.image).into_iter().filter(|(id, _)| topics.contains(&id.topic));
        let changes = partitions.filter_map(|(id, _)| describe_change(group, id, None, step.image)).collect();
        group.states.remove_topics(|id| topics.contains(&id), step.journal)?;
        Ok((known, changes))
    }

    /// Fails if this is a share group whose deletion would drop dead letters.
    pub fn check_no_dead_letters(&self, image: &MetadataImage) -> Result<(), ApiError> {
        self.as_share_group().map_or(Ok(()), |group| require_no_dead_letters(group, |_| true, image))
    }

    /// Runs `work` on this share group. With `may_create`, a group that does not exist becomes one, provided that
    /// `work` writes something.
    fn with_share_group<T>(
        &mut self,
        may_create: bool,
        work: impl FnOnce(&mut ShareGroup) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        if self.exists() || !may_create {
            return work(self.share_group()?);
        }
        let mut group = ShareGroup::new(self.id.clone(), self.config.shares);
        let outcome = work(&mut group);
        if !group.is_vacant() {
            self.membership = Membership::Share(group.into());
        }
        outcome
    }
}

fn require_empty(group: &ShareGroup) -> Result<(), ApiError> {
    match group.reconciler.members().len() {
        0 => Ok(()),
        count => Err(ApiError::new(ErrorCode::NonEmptyGroup, format!("The group still has members ({count})."))),
    }
}

/// Fails if a partition that passes `is_affected` has dead letters that are not written yet. They would be lost with its
/// state. An operator who wants that removes the group's dead-letter topic first.
fn require_no_dead_letters(
    group: &ShareGroup,
    is_affected: impl Fn(PartitionId) -> bool,
    image: &MetadataImage,
) -> Result<(), ApiError> {
    let setting = DEAD_LETTER_TOPIC.setting.name;
    let overrides = image.overrides(&OverridesOwner::Group(group.reconciler.group_id().clone()));
    let Some(dead_letter_topic) = overrides.get(setting).filter(|name| !name.is_empty()) else { return Ok(()) };
    let mut affected = group.states.partitions_with_dead_letters().filter(|&id| is_affected(id));
    let Some((topic, index)) = affected.find_map(|id| Some((image.topic(id.topic)?, id.index))) else { return Ok(()) };
    let problem = format!(
        "Dead letters from {}-{index} have yet to be written to {dead_letter_topic}. Wait for that, or give them up by \
         deleting the group's {setting}.",
        topic.name
    );
    Err(ApiError::new(ErrorCode::NonEmptyGroup, problem))
}

/// Describes a partition's start offset becoming `new`. `None` if it is that already.
fn describe_change(
    group: &ShareGroup,
    partition: PartitionId,
    new: Option<Offset>,
    image: &MetadataImage,
) -> Option<OffsetChange> {
    let old = group.states.state_of(partition).map(|state| state.start_offset.0);
    let new = new.map(|offset| offset.0);
    let partition = TopicPartition { topic: image.topic(partition.topic)?.name.to_string(), index: partition.index };
    (old != new).then_some(OffsetChange { partition, old, new })
}
