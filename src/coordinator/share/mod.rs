//! A share group (KIP-932) at its coordinator: the members, and the stored delivery state of each partition.
//!
//! The coordinator only assigns partitions, each to several members if there are enough. Which member gets which record
//! is up to the partition's leader, which keeps its state here.

mod assignor;
mod delivery_state;
mod member;
mod state_store;

use std::collections::BTreeSet;
use std::sync::Arc;

use floodmark_config::{MemberTimers, ShareProtocolConfig};
use floodmark_metadata::{MetadataImage, OverridesOwner, Topic};
use floodmark_wire::{ApiError, Cursor, ErrorCode, Malformed, PartitionId};
use tokio::time::Instant;

pub use delivery_state::*;
use member::ShareMember;
pub use member::ShareMemberMetadata;
use state_store::StateStore;
pub use state_store::{FencingToken, StateWrite};

use crate::consumer::Subscriber;
use crate::reconciler::{FIRST_EPOCH, MemberMetadata, Reconciler};
use crate::records::GroupRecordKind;
use crate::runtime::StepContext;
use crate::{
    ConsumerHeartbeatResult, GroupKind, GroupListing, JOIN_EPOCH, PartitionSet, Rebalance, RebalanceReason,
    ShareGroupDescription, ShareHeartbeat, ShareMemberDescription,
};

const PROTOCOL_TYPE: &str = "share";
/// What the reconciler is told that a member owns. The member then has nothing to revoke, and gets its target at once.
const NOTHING_OWNED: Option<&PartitionSet> = Some(&PartitionSet::new());

/// The state of each partition of a group's topics. It is `None` where the start offset is not chosen yet.
pub type DeliveryStates = Vec<(PartitionId, Option<DeliveryState>)>;

/// A share group. Its methods change the members only in memory, and the caller ends each operation with
/// [`Reconciler::write_or_roll_back`].
pub(crate) struct ShareGroup {
    config: ShareProtocolConfig,
    pub reconciler: Reconciler<ShareMemberMetadata>,
    pub states: StateStore,
    subscribed_fingerprint: Option<CachedFingerprint>,
}

/// The fingerprint of the subscribed topics, kept so that an ordinary heartbeat does not visit every member.
struct CachedFingerprint {
    /// The fingerprint of all the cluster's topics, and the revision of the members' metadata.
    computed_for: (u128, u64),
    fingerprint: i64,
}

impl ShareGroup {
    pub fn new(id: Arc<str>, config: ShareProtocolConfig) -> Self {
        let states = StateStore::new(id.clone());
        Self { config, reconciler: Reconciler::new(id, FIRST_EPOCH), states, subscribed_fingerprint: None }
    }

    /// Whether the log has no record of this group.
    pub fn is_vacant(&self) -> bool {
        self.reconciler.is_vacant() && self.states.is_empty()
    }

    /// Updates the member's metadata and the group's targets, gives the member its target, and renews its session.
    pub fn heartbeat(
        &mut self,
        request: ShareHeartbeat,
        step: &StepContext<'_>,
    ) -> Result<ConsumerHeartbeatResult, ApiError> {
        let member_id = request.identity.member_id.clone();
        let claimed_epoch = request.member_epoch;
        let old = match claimed_epoch {
            JOIN_EPOCH => self.reconciler.admit_member(&request.identity, self.config.max_size, false)?,
            ..JOIN_EPOCH => {
                let rebalance = self.reconciler.leave(&request.identity, claimed_epoch, step)?;
                self.maybe_bump_group_epoch(rebalance, step);
                return Ok(ConsumerHeartbeatResult { member_id, member_epoch: claimed_epoch, ..Default::default() });
            }
            _ => Some(self.reconciler.validate_member_epoch(&request.identity, claimed_epoch, NOTHING_OWNED)?.clone()),
        };
        let is_new = old.is_none();
        let old = old.unwrap_or_default();
        // A client sends its topics again when it may have missed a response.
        let may_lack_assignment = request.topics.is_some() || claimed_epoch != old.current.epoch;
        let assigned_before = old.current.assigned.clone();
        let metadata = old.metadata.clone().updated_by(request);
        let reason = if is_new {
            Some(RebalanceReason::MemberJoined)
        } else {
            (metadata.topics != old.metadata.topics).then_some(RebalanceReason::SubscriptionChanged)
        };
        let rebalance =
            reason.map(|reason| Rebalance::caused_by(metadata.at_fault(&member_id), reason, step.wall_clock_ms));
        self.reconciler.set_member(&member_id, Some(ShareMember { metadata, ..old }));
        self.maybe_bump_group_epoch(rebalance, step);
        self.update_target_assignment(step.image);

        let MemberTimers { heartbeat_interval, session_timeout } = self.timers(step.image);
        let current =
            self.reconciler.advance_member(&member_id, claimed_epoch, NOTHING_OWNED, step.now, session_timeout);
        let sends_assignment = may_lack_assignment || current.assigned != assigned_before;
        let assignment = sends_assignment.then_some(current.assigned);
        Ok(ConsumerHeartbeatResult { member_id, member_epoch: current.epoch, heartbeat_interval, assignment })
    }

    /// Makes sure that the store has the topics of a member, before that member learns of its partitions.
    pub fn store_topics_of(&mut self, member_id: &str, step: &mut StepContext<'_>) -> Result<(), ErrorCode> {
        let Some(member) = self.reconciler.members().get(member_id) else { return Ok(()) };
        self.states.add_topics(subscribed_topics(member, step.image), step.journal)
    }

    pub fn renew_sessions(&mut self, now: Instant, image: &MetadataImage) {
        self.reconciler.renew_sessions(now, self.timers(image).session_timeout);
    }

    /// Removes the members whose session has expired.
    pub fn expire(&mut self, step: &StepContext<'_>) {
        let rebalance = self.reconciler.remove_expired_members(step);
        self.maybe_bump_group_epoch(rebalance, step);
    }

    /// Gives every member a new epoch. The members have no partitions of their own to give up.
    pub fn force_rebalance(&mut self, step: &StepContext<'_>) {
        self.maybe_bump_group_epoch(Some(Rebalance::new(RebalanceReason::Forced, step.wall_clock_ms)), step);
    }

    pub fn listing(&self) -> GroupListing {
        GroupListing {
            id: self.reconciler.group_id().to_string(),
            kind: GroupKind::Share,
            protocol_type: PROTOCOL_TYPE.to_owned(),
            state: if self.reconciler.is_empty() { "Empty" } else { "Stable" },
        }
    }

    pub fn describe(&self) -> ShareGroupDescription {
        let describe_member = |(id, member): (&String, &ShareMember)| ShareMemberDescription {
            member_id: id.clone(),
            metadata: member.metadata.clone(),
            epoch: member.current.epoch,
            assigned: member.current.assigned.clone(),
        };
        ShareGroupDescription {
            listing: self.listing(),
            epoch: self.reconciler.epochs().group,
            assignment_epoch: self.reconciler.epochs().assignment,
            members: self.reconciler.members().iter().map(describe_member).collect(),
        }
    }

    /// Leaves out the topics that have been deleted.
    pub fn delivery_states(&self, image: &MetadataImage) -> DeliveryStates {
        let topics = self.states.topics().filter_map(|id| image.topic(id));
        let partitions =
            topics.flat_map(|topic| (0..topic.partition_count).map(|index| PartitionId::new(topic.id, index)));
        partitions.map(|partition| (partition, self.states.state_of(partition))).collect()
    }

    /// Applies one record. `key` is the rest of the record's key, after the group id.
    pub fn replay(&mut self, kind: GroupRecordKind, key: Cursor<'_>, value: Option<&[u8]>) -> Result<(), Malformed> {
        match kind {
            GroupRecordKind::ShareTopic | GroupRecordKind::ShareDeliveryState => self.states.replay(kind, key, value),
            _ => self.reconciler.replay(kind, key, value),
        }
    }

    /// The session timeout and heartbeat interval, with this group's overrides applied.
    fn timers(&self, image: &MetadataImage) -> MemberTimers {
        self.config.timers(image.overrides(&OverridesOwner::Group(self.reconciler.group_id().clone())))
    }

    /// Bumps the group epoch if the caller has a `rebalance` to begin, or if a subscribed topic has been created, has
    /// grown or has been deleted.
    fn maybe_bump_group_epoch(&mut self, rebalance: Option<Rebalance>, step: &StepContext<'_>) {
        let fingerprint = self.subscribed_fingerprint(step.image);
        self.reconciler.bump_group_epoch_if_needed(rebalance, fingerprint, step);
    }

    fn subscribed_fingerprint(&mut self, image: &MetadataImage) -> i64 {
        let computed_for = (image.topics_fingerprint, self.reconciler.metadata_revision());
        if let Some(cached) = self.subscribed_fingerprint.as_ref().filter(|cached| cached.computed_for == computed_for)
        {
            return cached.fingerprint;
        }
        let topics = self.reconciler.members().values().flat_map(|member| subscribed_topics(member, image));
        let distinct = BTreeSet::from_iter(topics.map(|topic| topic.fingerprint()));
        let fingerprint = distinct.into_iter().fold(0, |combined, one| combined ^ one ^ (one >> 64)) as i64;
        self.subscribed_fingerprint = Some(CachedFingerprint { computed_for, fingerprint });
        fingerprint
    }

    /// Runs the assignor if the targets are older than the group epoch.
    fn update_target_assignment(&mut self, image: &MetadataImage) {
        if !self.reconciler.needs_assignment() {
            return;
        }
        let members = self.reconciler.members();
        let mut subscribers = Vec::from_iter(members.values().map(|member| Subscriber {
            topics: subscribed_topics(member, image).map(|topic| (topic.id, topic.partition_count)).collect(),
            target: member.target.clone(),
        }));
        assignor::assign(&mut subscribers);
        let targets = members.keys().cloned().zip(subscribers.into_iter().map(|subscriber| subscriber.target));
        self.reconciler.set_targets(targets.collect());
    }
}

fn subscribed_topics<'a>(member: &'a ShareMember, image: &'a MetadataImage) -> impl Iterator<Item = &'a Arc<Topic>> {
    member.metadata.topics.iter().filter_map(|name| image.topic_named(name))
}
