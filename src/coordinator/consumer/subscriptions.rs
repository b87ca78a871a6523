//! From what the members subscribe to, by way of the topics that exist, to their targets.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use floodmark_metadata::{MetadataImage, Topic};
use floodmark_wire::{ApiError, ErrorCode, TopicId};
use regex_lite::{Regex, RegexBuilder};

use super::assignors::{Subscriber, assign};
use super::member::{ConsumerMember, ConsumerMemberMetadata};
use super::{ConsumerGroup, GroupEpochs};

/// Matching takes time in proportion to the first, and memory to the product of the two.
const MAX_COMPILED_PATTERN_BYTES: usize = 64 << 10;
const MAX_CAPTURES: usize = 64;

/// What has been worked out from the members and the cluster's topics.
#[derive(Default)]
pub struct SubscriptionCache {
    /// The fingerprint of all topics that this is for.
    all_topics_fingerprint: u128,
    pattern_matches: BTreeMap<String, Vec<Arc<Topic>>>,
    /// Whether ACLs decide what a pattern finds.
    hides_topics: bool,
    /// The fingerprint of the ACLs that `fingerprint` is for.
    acls_fingerprint: u64,
    /// The topics in any member's target. After a load they stand for what one may see, until it is heard from.
    targeted_topics: BTreeSet<TopicId>,
    /// That of the subscribed ones.
    subscribed_fingerprint: Option<i64>,
}

/// It must match the whole of a name.
pub fn compile_pattern(pattern: &str) -> Result<Regex, ApiError> {
    // RE2, whose syntax clients use, also has \Q and \E around literal text.
    let mut pieces = pattern.split(r"\Q");
    let unquote = |plain: String, piece: &str| {
        let (literal, rest) = piece.split_once(r"\E").unwrap_or((piece, ""));
        plain + &regex_lite::escape(literal) + rest
    };
    let first = pieces.next().unwrap_or_default().to_owned();
    let plain = pieces.fold(first, unquote);
    let build = |text: &str| RegexBuilder::new(text).size_limit(MAX_COMPILED_PATTERN_BYTES).build();
    let problem = match build(&plain).and_then(|_| build(&format!("^(?:{plain})$"))) {
        Ok(regex) if regex.captures_len() <= MAX_CAPTURES => return Ok(regex),
        Ok(_) => format!("it has {MAX_CAPTURES} capturing groups or more"),
        Err(error) => error.to_string(),
    };
    Err(ApiError::new(ErrorCode::InvalidRegularExpression, format!("The pattern is refused ({problem}): {pattern}")))
}

impl SubscriptionCache {
    pub fn new(hides_topics: bool) -> Self {
        Self { hides_topics, ..Self::default() }
    }

    pub fn invalidate(&mut self) {
        self.subscribed_fingerprint = None;
    }

    /// Returns the fingerprint of the subscribed topics. Patterns are matched anew only when a topic has changed.
    fn refresh(&mut self, members: &BTreeMap<String, ConsumerMember>, image: &MetadataImage) -> i64 {
        if self.all_topics_fingerprint != image.topics_fingerprint {
            *self = Self { all_topics_fingerprint: image.topics_fingerprint, ..Self::new(self.hides_topics) };
        }
        if std::mem::replace(&mut self.acls_fingerprint, image.access.acls.fingerprint()) != self.acls_fingerprint {
            self.invalidate();
        }
        if let Some(fingerprint) = self.subscribed_fingerprint {
            return fingerprint;
        }
        let patterns = BTreeSet::from_iter(members.values().filter_map(|member| member.metadata.pattern.as_ref()));
        self.pattern_matches.retain(|pattern, _| patterns.contains(pattern));
        for pattern in patterns {
            let matching = |regex: Regex| image.topics().filter(|topic| regex.is_match(&topic.name)).cloned().collect();
            self.pattern_matches
                .entry(pattern.clone())
                .or_insert_with(|| compile_pattern(pattern).map(matching).unwrap_or_default());
        }
        let targets = members
            .values()
            .filter(|_| self.hides_topics && !self.pattern_matches.is_empty())
            .flat_map(|member| &member.target);
        self.targeted_topics = targets.map(|partition| partition.topic).collect();
        let topics = members.values().flat_map(|member| self.subscribed_topics_of(&member.metadata, image));
        let all =
            BTreeSet::from_iter(topics.map(|topic| topic.fingerprint())).into_iter().fold(0, |all, one| all ^ one);
        // One member may lose sight of a topic that another keeps.
        let hidden = members.values().flat_map(|member| self.topics_matching_pattern(&member.metadata, image, false));
        let hidden = hidden.filter(|topic| self.targeted_topics.contains(&topic.id));
        let all = hidden.fold(all, |all, topic| all.wrapping_add(topic.fingerprint()));
        *self.subscribed_fingerprint.insert((all ^ all >> 64) as i64)
    }

    /// Some may come twice.
    fn subscribed_topics_of<'a>(
        &'a self,
        profile: &'a ConsumerMemberMetadata,
        image: &'a MetadataImage,
    ) -> impl Iterator<Item = &'a Arc<Topic>> {
        profile
            .topics
            .iter()
            .filter_map(|name| image.topic_named(name))
            .chain(self.topics_matching_pattern(profile, image, true))
    }

    /// Of the topics that fit a member's pattern, those that it may see, or else the others.
    fn topics_matching_pattern<'a>(
        &'a self,
        profile: &'a ConsumerMemberMetadata,
        image: &'a MetadataImage,
        are_seen: bool,
    ) -> impl Iterator<Item = &'a Arc<Topic>> {
        let is_seen = |topic: &Topic| match &profile.viewer {
            Some(viewer) => viewer.may_describe(&topic.name, &image.access.acls),
            None => !self.hides_topics || self.targeted_topics.contains(&topic.id),
        };
        let matched = profile.pattern.iter().filter_map(|pattern| self.pattern_matches.get(pattern)).flatten();
        matched.filter(move |topic| is_seen(topic) == are_seen)
    }
}

impl ConsumerGroup {
    /// The names that any member subscribes to.
    pub fn subscribed_topics(&mut self, image: &MetadataImage) -> BTreeSet<String> {
        self.subscriptions.refresh(&self.members, image);
        let topics =
            self.members.values().flat_map(|member| self.subscriptions.subscribed_topics_of(&member.metadata, image));
        topics.map(|topic| topic.name.to_string()).collect()
    }

    /// Raises the group's epoch if it must, or if a subscribed topic has come, grown or gone.
    pub(super) fn maybe_bump_group_epoch(&mut self, must_raise: bool, image: &MetadataImage) {
        let (epochs, topics_fingerprint) = (self.epochs(), self.subscriptions.refresh(&self.members, image));
        if must_raise || topics_fingerprint != epochs.topics_fingerprint {
            self.epochs = Some(GroupEpochs { group: epochs.group.saturating_add(1), topics_fingerprint, ..epochs });
        }
    }

    /// For after [`Self::review_epoch`].
    pub(super) fn update_target_assignment(&mut self, image: &MetadataImage) {
        let epochs = self.epochs();
        if epochs.assignment == epochs.group {
            return;
        }
        // A static member keeps its place in this order, and so its ranges, whatever its member id.
        let mut members = Vec::from_iter(&self.members);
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
        let moved = members.into_iter().zip(subscribers).filter(|((_, member), new)| member.target != new.target);
        let moved =
            moved.map(|((id, member), new)| (id.clone(), ConsumerMember { target: new.target, ..member.clone() }));
        Vec::from_iter(moved).into_iter().for_each(|(id, member)| self.set_member(&id, Some(member)));
        self.epochs = Some(GroupEpochs { assignment: epochs.group, ..epochs });
    }
}
