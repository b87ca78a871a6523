//! The rules for a group's offsets: who may commit, fetch and delete them, and when they expire.

use std::collections::BTreeSet;

use floodmark_wire::ErrorCode;
use floodmark_wire::records::TransactionMarker;

use super::Group;
use super::membership::Membership;
use crate::classic::ClassicGroup;
use crate::runtime::{StepContext, TransactionContext};
use crate::{CommittedOffset, GroupOffsetStore, MemberIdentity, OffsetChange, OffsetRequester, TopicPartition};

impl Group {
    /// Checks that `requester` may commit for this group, then commits `offsets`.
    pub fn commit_offsets(
        &mut self,
        requester: &OffsetRequester,
        transaction: Option<TransactionContext>,
        offsets: Vec<(TopicPartition, CommittedOffset)>,
        step: &mut StepContext<'_>,
    ) -> Result<(), ErrorCode> {
        // An older transactional producer cannot say which member it commits for.
        let is_anonymous_producer =
            transaction.is_some() && requester.epoch < 0 && requester.identity == MemberIdentity::default();
        let validation = if self.is_share_group() || (requester.epoch >= 0 && !self.exists()) {
            Err(ErrorCode::GroupIdNotFound)
        } else if is_anonymous_producer {
            Ok(())
        } else {
            self.membership.validate_offset_commit(requester, &offsets, step.now)
        };
        match (validation, transaction) {
            // A transaction may commit during a rebalance, because a partition's next owner waits for pending offsets.
            (Ok(()), _) | (Err(ErrorCode::RebalanceInProgress), Some(_)) => {
                self.offsets.commit(&self.id, transaction, offsets, step)
            }
            (refused, _) => refused,
        }
    }

    /// Runs `work`, and also returns how that has changed the committed offsets of `partitions`.
    pub fn track_offset_changes<T>(
        &mut self,
        partitions: BTreeSet<TopicPartition>,
        work: impl FnOnce(&mut Self) -> Result<T, ErrorCode>,
    ) -> Result<(T, Vec<OffsetChange>), ErrorCode> {
        let before = Vec::from_iter(partitions.iter().map(|partition| self.offsets.offset_of(partition)));
        let result = work(self)?;
        let changes = partitions.into_iter().zip(before).filter_map(|(partition, old)| {
            let new = self.offsets.offset_of(&partition);
            (old != new).then_some(OffsetChange { partition, old, new })
        });
        Ok((result, changes.collect()))
    }

    pub fn end_transaction(&mut self, marker: TransactionMarker) {
        self.offsets.end_transaction(marker);
    }

    pub fn all_offsets(&self) -> &GroupOffsetStore {
        &self.offsets
    }

    /// The group's offsets, after checking the member id and epoch of any `requester`. Members of a classic group
    /// do not give those when they fetch.
    pub fn offsets_for(&self, requester: Option<&OffsetRequester>) -> Result<&GroupOffsetStore, ErrorCode> {
        if let Some(requester) = requester {
            self.membership.validate_offset_fetch(requester)?;
        }
        Ok(&self.offsets)
    }

    /// Deletes the offsets of `partitions`, except in topics that the group subscribes to. Returns the subscribed
    /// topics.
    pub fn delete_offsets(
        &mut self,
        partitions: &BTreeSet<TopicPartition>,
        step: &mut StepContext<'_>,
    ) -> Result<BTreeSet<String>, ErrorCode> {
        if !self.exists() || self.is_share_group() {
            return Err(ErrorCode::GroupIdNotFound);
        }
        let subscribed = self.membership.subscribed_topics(step.image).ok_or(ErrorCode::NonEmptyGroup)?;
        self.outlives_offsets = true;
        self.offsets.remove_where(
            &self.id,
            |partition, _| partitions.contains(partition) && !subscribed.contains(&partition.topic),
            step,
        )?;
        Ok(subscribed)
    }

    /// Deletes the offsets that have expired or whose topic is gone, and then the group itself if nothing is left of
    /// it. Offsets in a subscribed topic never expire.
    pub fn expire_offsets(&mut self, step: &mut StepContext<'_>) -> Result<(), ErrorCode> {
        let image = step.image;
        if let Membership::Share(group) = &mut self.membership {
            // As in Kafka, a share group and its delivery states never expire.
            return group.states.remove_topics(|id| image.topic(id).is_none(), step.journal);
        }
        let now_ms = step.wall_clock_ms;
        let retention_ms = self.config.offset_retention_ms;
        let subscribed = self.membership.subscribed_topics(image);
        let classic = if let Membership::Classic(classic) = &self.membership { Some(classic) } else { None };
        // During a classic rebalance the subscriptions are unknown, so no offset expires.
        let subscribed = subscribed.filter(|_| classic.is_none_or(|classic| classic.is_empty() || classic.is_stable()));
        let empty_since_ms = classic.and_then(ClassicGroup::empty_since_ms).unwrap_or(i64::MIN);
        let has_pending_members = classic.is_some_and(ClassicGroup::has_pending_members);
        let pending = self.offsets.pending_partitions();
        let should_remove = |partition: &TopicPartition, offset: &CommittedOffset| {
            let default_expiry_ms = offset.committed_ms.max(empty_since_ms).saturating_add(retention_ms);
            let is_unsubscribed = subscribed.as_ref().is_some_and(|subscribed| !subscribed.contains(&partition.topic));
            let has_expired = is_unsubscribed && now_ms >= offset.expires_ms.unwrap_or(default_expiry_ms);
            // A partition with a pending offset is skipped, because its tombstone would delete the pending offset too.
            !pending.contains(partition) && (has_expired || !offset.is_current(image))
        };
        self.offsets.remove_where(&self.id, should_remove, step)?;
        let is_unused = self.exists() && self.membership.is_empty() && self.offsets.is_empty() && !has_pending_members;
        if is_unused { self.delete(step) } else { Ok(()) }
    }
}
