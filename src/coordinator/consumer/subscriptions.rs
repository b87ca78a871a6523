//! Resolves the members' subscriptions against the topics that exist, and recomputes the target assignment when the
//! result changes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use floodmark_config::Re2Pattern;
use floodmark_metadata::{MetadataImage, Topic};
use floodmark_wire::{ApiError, ErrorCode, TopicId};

use super::ConsumerGroup;
use super::assignors::{Subscriber, assign};
use super::member::{ConsumerMember, ConsumerMemberMetadata};
use crate::Rebalance;
use crate::reconciler::Reconciler;
use crate::runtime::StepContext;

/// What has been derived from the members' subscriptions and the cluster's topics, kept so that an ordinary heartbeat
/// does not derive it again.
#[derive(Default)]
pub struct SubscriptionCache {
    /// The fingerprint of all the cluster's topics when this cache was filled.
    all_topics_fingerprint: u128,
    /// The topics that match each member's pattern, before ACLs are applied.
    pattern_matches: BTreeMap<String, Vec<Arc<Topic>>>,
    /// Whether ACLs decide which topics a pattern matches.
    filters_by_acl: bool,
    /// The revision of the members' metadata that `subscribed_fingerprint` was computed for.
    metadata_revision: u64,
    /// The fingerprint of the ACLs that `subscribed_fingerprint` was computed with.
    acls_fingerprint: u64,
    /// The topics in any member's target. A member's principal is not stored, so after a load these stand in for the
    /// topics that it may describe, until its next heartbeat.
    targeted_topics: BTreeSet<TopicId>,
    /// The fingerprint of the subscribed topics. `None` if it must be computed again.
    subscribed_fingerprint: Option<i64>,
}

/// Compiles a subscription pattern, which must match the whole of a topic's name. A pattern that would be costly to
/// match is refused.
pub fn compile_pattern(pattern: &str) -> Result<Re2Pattern, ApiError> {
    let refuse = |problem| format!("The pattern is refused ({problem}): {pattern}");
    Re2Pattern::for_ascii(pattern)
        .map_err(|problem| ApiError::new(ErrorCode::InvalidRegularExpression, refuse(problem)))
}

impl SubscriptionCache {
    pub fn new(filters_by_acl: bool) -> Self {
        Self { filters_by_acl, ..Self::default() }
    }

    /// Brings the cache up to date, and returns the fingerprint of the subscribed topics. A pattern is matched again
    /// only when the cluster's topics have changed.
    fn refresh(&mut self, reconciler: &Reconciler<ConsumerMemberMetadata>, image: &MetadataImage) -> i64 {
        let members = reconciler.members();
        if self.all_topics_fingerprint != image.topics_fingerprint {
            *self = Self { all_topics_fingerprint: image.topics_fingerprint, ..Self::new(self.filters_by_acl) };
        }
        let acls_fingerprint = image.access.acls.fingerprint();
        if self.acls_fingerprint != acls_fingerprint || self.metadata_revision != reconciler.metadata_revision() {
            self.acls_fingerprint = acls_fingerprint;
            self.metadata_revision = reconciler.metadata_revision();
            self.subscribed_fingerprint = None;
        }
        if let Some(fingerprint) = self.subscribed_fingerprint {
            return fingerprint;
        }
        let patterns = BTreeSet::from_iter(members.values().filter_map(|member| member.metadata.pattern.as_ref()));
        self.pattern_matches.retain(|pattern, _| patterns.contains(pattern));
        for pattern in patterns {
            let matching =
                |regex: Re2Pattern| image.topics().filter(|topic| regex.matches(&topic.name)).cloned().collect();
            // Patterns are validated when members send them. A stored one that does not compile matches nothing.
            self.pattern_matches
                .entry(pattern.clone())
                .or_insert_with(|| compile_pattern(pattern).map(matching).unwrap_or_default());
        }
        self.targeted_topics = if self.filters_by_acl && !self.pattern_matches.is_empty() {
            members.values().flat_map(|member| &member.target).map(|partition| partition.topic).collect()
        } else {
            BTreeSet::new()
        };
        let topics = members.values().flat_map(|member| self.subscribed_topics_of(&member.metadata, image));
        let topic_fingerprints = BTreeSet::from_iter(topics.map(|topic| topic.fingerprint()));
        let mut combined = topic_fingerprints.into_iter().fold(0, |combined, fingerprint| combined ^ fingerprint);
        // One member may lose access to a topic that another member keeps. The set of subscribed topics is then the
        // same, but the targets must change, so such topics also go into the fingerprint.
        let hidden = members.values().flat_map(|member| self.topics_matching_pattern(&member.metadata, image, false));
        for topic in hidden.filter(|topic| self.targeted_topics.contains(&topic.id)) {
            combined = combined.wrapping_add(topic.fingerprint());
        }
        *self.subscribed_fingerprint.insert((combined ^ (combined >> 64)) as i64)
    }

    /// The topics that a member subscribes to, by name or by pattern. A topic that matches both ways comes twice.
    fn subscribed_topics_of<'a>(
        &'a self,
        metadata: &'a ConsumerMemberMetadata,
        image: &'a MetadataImage,
    ) -> impl Iterator<Item = &'a Arc<Topic>> {
        metadata
            .topics
            .iter()
            .filter_map(|name| image.topic_named(name))
            .chain(self.topics_matching_pattern(metadata, image, true))
    }

    /// The topics that match a member's pattern: those that it may describe if `visible`, and otherwise those that it
    /// may not.
    fn topics_matching_pattern<'a>(
        &'a self,
        metadata: &'a ConsumerMemberMetadata,
        image: &'a MetadataImage,
        visible: bool,
    ) -> impl Iterator<Item = &'a Arc<Topic>> {
        let is_visible = |topic: &Topic| match &metadata.viewer {
            Some(viewer) => viewer.may_describe(&topic.name, &image.access.acls),
            None => !self.filters_by_acl || self.targeted_topics.contains(&topic.id),
        };
        let matched = metadata.pattern.iter().filter_map(|pattern| self.pattern_matches.get(pattern)).flatten();
        matched.filter(move |topic| is_visible(topic) == visible)
    }
}

impl ConsumerGroup {
    /// The names of the existing topics that any member subscribes to.
    pub fn subscribed_topics(&mut self, image: &MetadataImage) -> BTreeSet<String> {
        self.subscriptions.refresh(&self.reconciler, image);
        let members = self.reconciler.members().values();
        let topics = members.flat_map(|member| self.subscriptions.subscribed_topics_of(&member.metadata, image));
        topics.map(|topic| topic.name.to_string()).collect()
    }

    /// Bumps the group epoch if the caller has a `rebalance` to begin, or if a subscribed topic has been created, has
    /// grown or has been deleted.
    pub(super) fn maybe_bump_group_epoch(&mut self, rebalance: Option<Rebalance>, step: &StepContext<'_>) {
        let topics_fingerprint = self.subscriptions.refresh(&self.reconciler, step.image);
        self.reconciler.bump_group_epoch_if_needed(rebalance, topics_fingerprint, step);
    }

    /// Runs the assignor if the targets are older than the group epoch. Call it after [`Self::maybe_bump_group_epoch`],
    /// which refreshes the cache.
    pub(super) fn update_target_assignment(&mut self, image: &MetadataImage) {
        if !self.reconciler.needs_assignment() {
            return;
        }
        // Sort by instance id, so that a static member keeps its position, and so its ranges, whatever its member id.
        let mut members = Vec::from_iter(self.reconciler.members());
        members.sort_by_key(|(_, member)| (member.metadata.instance_id.is_none(), &member.metadata.instance_id));
        let subscriber = |&(_, member): &(_, &ConsumerMember)| Subscriber {
            topics: self
                .subscriptions
                .subscribed_topics_of(&member.metadata, image)
                .map(|topic| (topic.id, topic.partition_count))
                .collect(),
            target: member.target.clone(),
        };
        let mut subscribers = Vec::from_iter(members.iter().map(subscriber));
        assign(self.preferred_assignor(), &mut subscribers);
        let targets = members.into_iter().zip(subscribers).map(|((id, _), new)| (id.clone(), new.target));
        self.reconciler.set_targets(targets.collect());
    }
}
