//! The members of a group under the consumer protocol (KIP-848), where the coordinator assigns partitions. This module
//! decides what each member should have, and the [`Reconciler`] takes it there.

mod assignors;
mod classic_members;
mod heartbeat;
mod member;
mod records;
mod subscriptions;

use std::sync::Arc;

use floodmark_config::{Assignor, ConsumerProtocolConfig, MemberTimers};
use floodmark_metadata::{MetadataImage, OverridesOwner};
use floodmark_wire::{ErrorCode, PartitionId};
use tokio::time::Instant;

pub use assignors::{Subscriber, subscribers_by_topic};
use member::ConsumerMemberMetadata;
use subscriptions::SubscriptionCache;
pub use subscriptions::compile_pattern;

use crate::embedded_protocol::PROTOCOL_TYPE;
use crate::reconciler::{FIRST_EPOCH, Reconciler};
use crate::runtime::StepContext;
use crate::{GroupDescription, GroupKind, GroupListing, OffsetRequester, Rebalance, RebalanceReason};

/// A group's membership under the consumer protocol. Its methods change it only in memory, and the caller ends each
/// operation with [`Reconciler::write_or_roll_back`].
pub(crate) struct ConsumerGroup {
    config: ConsumerProtocolConfig,
    pub reconciler: Reconciler<ConsumerMemberMetadata>,
    subscriptions: SubscriptionCache,
}

impl ConsumerGroup {
    pub fn new(id: Arc<str>, config: ConsumerProtocolConfig) -> Self {
        Self {
            config,
            reconciler: Reconciler::new(id, FIRST_EPOCH),
            subscriptions: SubscriptionCache::new(config.filters_topics_by_acl),
        }
    }

    pub fn renew_sessions(&mut self, now: Instant, image: &MetadataImage) {
        self.reconciler.renew_sessions(now, self.timers(image).session_timeout);
    }

    /// Removes the members whose session or rebalance deadline has passed.
    pub fn expire(&mut self, step: &StepContext<'_>) {
        let rebalance = self.reconciler.remove_expired_members(step);
        self.rebalance_after_departures(rebalance, step);
    }

    /// Has every member revoke all its partitions before it gets its target.
    pub fn force_rebalance(&mut self, step: &StepContext<'_>) {
        self.reconciler.require_full_revocation();
        self.maybe_bump_group_epoch(Some(Rebalance::new(RebalanceReason::Forced, step.wall_clock_ms)), step);
    }

    /// Checks that `requester` may commit offsets for `partitions`.
    pub fn validate_offset_commit(
        &self,
        requester: &OffsetRequester,
        mut partitions: impl Iterator<Item = PartitionId>,
    ) -> Result<(), ErrorCode> {
        self.reconciler.validate_offset_commit(requester, |member| {
            partitions.all(|partition| member.has_held_since(&partition, requester.epoch))
        })
    }

    pub fn listing(&self) -> GroupListing {
        GroupListing {
            id: self.reconciler.group_id().to_string(),
            kind: GroupKind::Consumer,
            protocol_type: PROTOCOL_TYPE.to_owned(),
            state: self.reconciler.state(),
        }
    }

    pub fn describe(&self) -> GroupDescription {
        GroupDescription::Consumer {
            listing: self.listing(),
            epoch: self.reconciler.epochs().group,
            assignment_epoch: self.reconciler.epochs().assignment,
            assignor: self.preferred_assignor(),
            members: self.reconciler.members().iter().map(|(id, member)| member.describe(id)).collect(),
        }
    }

    /// The session timeout and heartbeat interval, with this group's overrides applied.
    fn timers(&self, image: &MetadataImage) -> MemberTimers {
        self.config.timers(image.overrides(&OverridesOwner::Group(self.reconciler.group_id().clone())))
    }

    /// The assignor that most members have asked for. A tie goes to the configured default.
    fn preferred_assignor(&self) -> Assignor {
        let members = self.reconciler.members();
        let votes = |assignor| members.values().filter(|member| member.metadata.assignor == Some(assignor)).count();
        let default = self.config.default_assignor;
        [Assignor::Uniform, Assignor::Range]
            .into_iter()
            .max_by_key(|&assignor| (votes(assignor), assignor == default))
            .unwrap_or(default)
    }

    /// `rebalance` is `None` if no member has gone.
    fn rebalance_after_departures(&mut self, rebalance: Option<Rebalance>, step: &StepContext<'_>) {
        if rebalance.is_some() {
            self.maybe_bump_group_epoch(rebalance, step);
        }
    }
}
