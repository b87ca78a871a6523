//! Adding replicas to a topic that was created while the cluster had too few brokers.
//!
//! An internal topic grows to the replication factor in the brokers' properties files, or to three. Any other topic
//! grows only if it has `floodmark.replication.goal`, which it is given when it is created before every broker has
//! registered.
//!
//! When an operator takes replicas away, the goal is lowered too, or the cluster would put them straight back.

use std::sync::Arc;

use floodmark_config::table::{MIN_INSYNC_REPLICAS, REPLICATION_GOAL};
use floodmark_config::{FULL_REPLICATION_FACTOR, default_min_isr};
use floodmark_wire::{ApiError, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use super::{Decision, DraftBatch, placement, reassignment};
use crate::{ClusterSettings, MetadataImage, MetadataRecord, Partition, Topic, is_internal_topic};

/// Starts the reassignments that bring a topic nearer to its goal, as many as fit into one batch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GrowTopic {
    pub topic: TopicId,
    /// The replication factor to reach, if the topic has no goal of its own.
    pub default_goal: usize,
    /// Whether the topic's own `min.insync.replicas` is a default, which must follow the number of replicas.
    pub has_default_min_isr: bool,
}

impl GrowTopic {
    /// Whether running this decision would change anything.
    pub fn is_due(&self, image: &MetadataImage) -> bool {
        let Some(topic) = image.topic(self.topic) else { return false };
        let goal = self.goal(topic);
        let can_grow = image.partitions_of(topic.id, 0).any(|(_, partition)| can_grow(image, partition, goal));
        can_grow || is_goal_obsolete(image, topic)
    }

    fn goal(&self, topic: &Topic) -> usize {
        topic.replication_goal().unwrap_or(self.default_goal)
    }
}

impl Decision for GrowTopic {
    type Response = ();

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<(), ApiError> {
        let image = draft.image().clone();
        let Some(topic) = image.topic(self.topic) else { return Ok(()) };
        let goal = self.goal(topic);
        let mut grown_to = None;
        for (index, partition) in image.partitions_of(topic.id, 0) {
            if can_grow(&image, partition, goal) && !draft.is_full() {
                let target = placement::extend_replicas(&image, partition.target_replicas(), goal, index as usize);
                grown_to = grown_to.max(Some(target.len()));
                reassignment::set_target_replicas(draft, PartitionId::new(topic.id, index), partition, target);
            }
        }
        if self.has_default_min_isr
            && let Some(replicas) = grown_to
        {
            update_default_min_isr(draft, topic, replicas);
        } else if is_goal_obsolete(draft.image(), topic) {
            set_goal(draft, topic, None);
        }
        Ok(())
    }
}

impl Topic {
    pub fn replication_goal(&self) -> Option<usize> {
        self.overrides.get(REPLICATION_GOAL.setting.name)?.parse().ok()
    }
}

/// Whether a partition is short of `goal`, and some active broker could take a replica. A partition that an operator is
/// moving off a broker is left alone until that reassignment has ended.
fn can_grow(image: &MetadataImage, partition: &Partition, goal: usize) -> bool {
    let target = partition.target_replicas();
    target.len() < goal
        && partition.removing_replicas().is_empty()
        && image.active_brokers().any(|broker| !target.contains(&broker.id) && !image.is_cordoned(broker.id))
}

/// Whether every partition has reached the topic's goal, so that the setting can be removed. An internal topic keeps
/// its goal, since that overrides the replication factor in the properties files.
fn is_goal_obsolete(image: &MetadataImage, topic: &Topic) -> bool {
    let is_reached =
        |goal| image.partitions_of(topic.id, 0).all(|(_, partition)| partition.target_replicas().len() >= goal);
    !is_internal_topic(&topic.name) && topic.replication_goal().is_some_and(is_reached)
}

/// Sets the topic's `min.insync.replicas` to the default for its new number of `replicas`.
fn update_default_min_isr(draft: &mut DraftBatch<'_>, topic: &Topic, replicas: usize) {
    let name = MIN_INSYNC_REPLICAS.setting.name;
    let current = topic.overrides.get(name).and_then(|value| value.parse::<u32>().ok());
    // A value above the highest default must be an operator's choice, and is left alone.
    if current.is_none_or(|current| current > default_min_isr(FULL_REPLICATION_FACTOR)) {
        return;
    }
    let mut topic = topic.clone();
    topic.overrides.insert(name.to_owned(), default_min_isr(replicas).to_string());
    draft.put(MetadataRecord::Topic(Arc::new(topic)));
    let settings = ClusterSettings { needs_reconciliation: true, ..ClusterSettings::clone(&draft.image().settings) };
    draft.put(MetadataRecord::Settings(Arc::new(settings)));
}

/// Keeps a topic from growing back, after an operator has reduced one of its partitions to `replicas`.
pub(super) fn lower_goal_to(draft: &mut DraftBatch<'_>, topic: TopicId, replicas: usize) {
    let Some(topic) = draft.image().topic(topic).cloned() else { return };
    let would_grow_back = match topic.replication_goal() {
        Some(goal) => goal > replicas,
        None => is_internal_topic(&topic.name),
    };
    if would_grow_back {
        set_goal(draft, &topic, Some(replicas));
    }
}

/// Runs when a broker is unregistered. It removes the goal of an internal topic that was reduced to let that broker go,
/// so that the topic grows again when another broker joins.
pub(super) fn clear_goals_lowered_for_removal(draft: &mut DraftBatch<'_>) {
    let image = draft.image().clone();
    let brokers = image.registered_brokers().count();
    for topic in image.internal_topics() {
        if topic.replication_goal().is_some_and(|goal| goal >= brokers) {
            set_goal(draft, topic, None);
        }
    }
}

fn set_goal(draft: &mut DraftBatch<'_>, topic: &Topic, goal: Option<usize>) {
    let name = REPLICATION_GOAL.setting.name;
    let mut topic = topic.clone();
    match goal {
        Some(goal) => topic.overrides.insert(name.to_owned(), goal.to_string()),
        None => topic.overrides.remove(name),
    };
    draft.put(MetadataRecord::Topic(Arc::new(topic)));
}
