//! The server-side assignors of the consumer protocol: range and uniform.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::successors;

use floodmark_config::Assignor;
use floodmark_wire::{PartitionId, TopicId};

use crate::PartitionSet;

/// How many topics are considered when choosing a partition to move, so that the cost of a move does not grow with the
/// number of topics.
const MAX_TOPICS_COMPARED: usize = 32;

/// For each topic id and partition count, the positions of the members that subscribe to the topic.
type SubscribersByTopic = BTreeMap<(TopicId, i32), Vec<usize>>;

/// A member as an assignor sees it.
pub struct Subscriber {
    /// The subscribed topics, each with its partition count.
    pub topics: BTreeMap<TopicId, i32>,
    /// The previous target assignment on the way in, and the new one on the way out.
    pub target: PartitionSet,
}

/// Replaces the members' targets, so that each partition of a subscribed topic is in exactly one.
pub fn assign(assignor: Assignor, members: &mut [Subscriber]) {
    let subscribers = subscribers_by_topic(members);
    match assignor {
        Assignor::Range => assign_ranges(members, subscribers),
        Assignor::Uniform => {
            assign_unowned_partitions(members, subscribers);
            while balance_load(members) {}
        }
    }
}

pub fn subscribers_by_topic(members: &[Subscriber]) -> SubscribersByTopic {
    let mut subscribers = SubscribersByTopic::new();
    for (position, member) in members.iter().enumerate() {
        for (&topic, &count) in &member.topics {
            subscribers.entry((topic, count)).or_default().push(position);
        }
    }
    subscribers
}

/// Splits each topic into ranges. Topics with the same partition count and subscribers are split alike, so that a
/// member gets the same keys from each.
fn assign_ranges(members: &mut [Subscriber], subscribers: SubscribersByTopic) {
    for member in members.iter_mut() {
        member.target.clear();
    }
    for ((topic, count), subscribers) in subscribers {
        let share = count as usize / subscribers.len();
        let extra = count as usize % subscribers.len();
        let mut partitions = (0..count).map(|index| PartitionId::new(topic, index));
        for (rank, &position) in subscribers.iter().enumerate() {
            members[position].target.extend(partitions.by_ref().take(share + usize::from(rank < extra)));
        }
    }
}

/// Leaves each partition with its member if it can stay there, and gives every other one to the subscriber that has the
/// fewest. Topics with few subscribers go first, since they leave the least choice.
fn assign_unowned_partitions(members: &mut [Subscriber], subscribers: SubscribersByTopic) {
    let mut taken = PartitionSet::new();
    for Subscriber { topics, target } in members.iter_mut() {
        target.retain(|id| topics.get(&id.topic).is_some_and(|&count| id.index < count) && taken.insert(*id));
    }
    let mut topics = Vec::from_iter(subscribers);
    topics.sort_by_key(|(_, subscribers)| subscribers.len());
    for ((topic, count), subscribers) in topics {
        let mut by_load =
            BTreeSet::from_iter(subscribers.into_iter().map(|position| (members[position].target.len(), position)));
        for partition in (0..count).map(|index| PartitionId::new(topic, index)).filter(|id| !taken.contains(id)) {
            let Some((load, position)) = by_load.pop_first() else { break };
            members[position].target.insert(partition);
            by_load.insert((load + 1, position));
        }
    }
}

/// Moves partitions from the members with the most to subscribers with at least two fewer. Returns whether it moved
/// any.
fn balance_load(members: &mut [Subscriber]) -> bool {
    let mut by_load =
        BTreeSet::from_iter(members.iter().enumerate().map(|(position, member)| (member.target.len(), position)));
    let mut has_moved = false;
    while let Some((giver_load, giver)) = by_load.pop_last() {
        let find_move = |&(load, taker): &(usize, usize)| {
            let held = &members[giver].target;
            let topics = &members[taker].topics;
            let last_of_each_topic =
                successors(held.last(), |id| held.range(..PartitionId::new(id.topic, 0)).next_back());
            // Move the highest index first, which draws evenly on the topics instead of moving one whole topic.
            let candidates = last_of_each_topic.filter(|id| topics.contains_key(&id.topic)).take(MAX_TOPICS_COMPARED);
            Some((load, taker, *candidates.max_by_key(|partition| partition.index)?))
        };
        if let Some((load, taker, partition)) =
            by_load.iter().take_while(|&&(load, _)| load + 1 < giver_load).find_map(find_move)
        {
            members[giver].target.remove(&partition);
            members[taker].target.insert(partition);
            by_load.remove(&(load, taker));
            by_load.extend([(giver_load - 1, giver), (load + 1, taker)]);
            has_moved = true;
        }
    }
    has_moved
}
