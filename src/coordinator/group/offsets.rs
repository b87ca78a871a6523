//! Who may commit, fetch and delete a group's offsets, and when they expire.

use std::collections::BTreeSet;

use floodmark_metadata::MetadataImage;
use floodmark_wire::records::TransactionMarker;
use floodmark_wire::{ErrorCode, PartitionId};

use super::Group;
use crate::runtime::{StepContext, TransactionContext};
use crate::{CommittedOffset, GroupOffsetStore, MemberIdentity, OffsetRequester, TopicPartition};

impl Group {
    pub fn commit_offsets(
        &mut self,
        claim: &OffsetRequester,
        within: Option<TransactionContext>,
        offsets: Vec<(TopicPartition, CommittedOffset)>,
        step: &mut StepContext<'_>,
    ) -> Result<(), ErrorCode> {
        let partitions = offsets.iter().map(|(partition, offset)| PartitionId::new(offset.topic_id, partition.index));
        let admitted = match self.consumer.exists() {
            _ if claim.epoch >= 0 && !self.exists() => Err(ErrorCode::GroupIdNotFound),
            // An older producer cannot say which member it commits for.
            _ if within.is_some() && claim.epoch < 0 && claim.identity == MemberIdentity::default() => Ok(()),
            true => self.consumer.validate_offset_commit(claim, partitions),
            false => self.classic.validate_offset_commit(&claim.identity, claim.epoch, step.now),
        };
        match (admitted, within) {
            // A rebalance is no obstacle, since a partition's next owner waits for pending offsets.
            (Ok(()), _) | (Err(ErrorCode::RebalanceInProgress), Some(_)) => {
                self.offsets.commit(&self.id, within, offsets, step)
            }
            (Err(ErrorCode::GroupIdNotFound | ErrorCode::StaleMemberEpoch), Some(_)) => {
                Err(ErrorCode::IllegalGeneration)
            }
            (refused, _) => refused,
        }
    }

    pub fn end_transaction(&mut self, marker: TransactionMarker) {
        self.offsets.end_transaction(marker);
    }

    pub fn all_offsets(&self) -> &GroupOffsetStore {
        &self.offsets
    }

    /// Only members of the consumer protocol say who they are.
    pub fn offsets_for(&self, claim: Option<&OffsetRequester>) -> Result<&GroupOffsetStore, ErrorCode> {
        claim.filter(|_| self.consumer.exists()).map(|claim| self.consumer.validate_offset_fetch(claim)).transpose()?;
        Ok(&self.offsets)
    }

    /// Returns the topics whose offsets have stayed, because the group reads them.
    pub fn delete_offsets(
        &mut self,
        partitions: &BTreeSet<TopicPartition>,
        step: &mut StepContext<'_>,
    ) -> Result<BTreeSet<String>, ErrorCode> {
        if !self.exists() {
            return Err(ErrorCode::GroupIdNotFound);
        }
        let read = self.subscribed_topics(step.image).ok_or(ErrorCode::NonEmptyGroup)?;
        self.outlives_offsets = true;
        self.offsets.remove_where(
            &self.id,
            |each, _| partitions.contains(each) && !read.contains(&each.topic),
            step,
        )?;
        Ok(read)
    }

    /// Deletes the offsets that have expired or lost their topic, and then the group if nothing is left of it.
    pub fn expire_offsets(&mut self, step: &mut StepContext<'_>) -> Result<(), ErrorCode> {
        let (image, now_ms, retention_ms) = (step.image, step.wall_clock_ms, self.config.offset_retention_ms);
        // In mid-rebalance nobody knows what a classic group reads.
        let read = self.subscribed_topics(image).filter(|_| self.classic.is_empty() || self.classic.is_stable());
        let empty_since_ms = self.classic.empty_since_ms().unwrap_or(i64::MIN);
        let pending = self.offsets.pending_partitions();
        let is_over = |partition: &TopicPartition, offset: &CommittedOffset| {
            let usual_end_ms = offset.committed_ms.max(empty_since_ms).saturating_add(retention_ms);
            let is_unread = read.as_ref().is_some_and(|read| !read.contains(&partition.topic));
            let has_expired = is_unread && now_ms >= offset.expires_ms.unwrap_or(usual_end_ms);
            // A tombstone would take the pending offset along.
            !pending.contains(partition) && (has_expired || !offset.is_current(image))
        };
        self.offsets.remove_where(&self.id, is_over, step)?;
        let is_left_over =
            self.exists() && self.is_empty() && self.offsets.is_empty() && !self.classic.has_pending_members();
        if is_left_over { self.delete(step) } else { Ok(()) }
    }

    fn subscribed_topics(&mut self, image: &MetadataImage) -> Option<BTreeSet<String>> {
        if self.consumer.exists() {
            Some(self.consumer.subscribed_topics(image))
        } else {
            self.classic.subscribed_topics(image)
        }
    }
}
