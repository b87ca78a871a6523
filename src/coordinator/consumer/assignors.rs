//! Who is to read which partition.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::successors;

use floodmark_config::Assignor;
use floodmark_wire::{PartitionId, TopicId};

use crate::PartitionSet;

/// For each move, so that its cost does not grow with the number of topics.
const MAX_TOPICS_COMPARED: usize = 32;

pub struct Subscriber {
    /// Each with its partition count.
    pub topics: BTreeMap<TopicId, i32>,
    pub target: PartitionSet,
}

/// Replaces the targets, so that each partition of a subscribed topic is in exactly one.
pub fn assign(assignor: Assignor, members: &mut [Subscriber]) {
    let mut readers = BTreeMap::<(TopicId, i32), Vec<usize>>::new();
    for (at, member) in members.iter().enumerate() {
        member.topics.iter().for_each(|(&topic, &count)| readers.entry((topic, count)).or_default().push(at));
    }
    match assignor {
        Assignor::Range => assign_ranges(members, readers),
        Assignor::Uniform => {
            assign_unowned_partitions(members, readers);
            while balance_load(members) {}
        }
    }
}

/// Topics with the same size and readers are split alike, so that a member gets the same keys from each.
fn assign_ranges(members: &mut [Subscriber], readers: BTreeMap<(TopicId, i32), Vec<usize>>) {
    members.iter_mut().for_each(|member| member.target.clear());
    for ((topic, count), readers) in readers {
        let (share, extra) = (count as usize / readers.len(), count as usize % readers.len());
        let mut partitions = (0..count).map(|index| PartitionId::new(topic, index));
        for (rank, &at) in readers.iter().enumerate() {
            members[at].target.extend(partitions.by_ref().take(share + usize::from(rank < extra)));
        }
    }
}

/// Leaves each partition where it is if it can stay, and gives any other to its reader that has the fewest.
fn assign_unowned_partitions(members: &mut [Subscriber], readers: BTreeMap<(TopicId, i32), Vec<usize>>) {
    let mut taken = PartitionSet::new();
    for Subscriber { topics, target } in members.iter_mut() {
        target.retain(|id| topics.get(&id.topic).is_some_and(|&count| id.index < count) && taken.insert(*id));
    }
    let mut topics = Vec::from_iter(readers);
    topics.sort_by_key(|(_, readers)| readers.len());
    for ((topic, count), readers) in topics {
        let mut by_load = BTreeSet::from_iter(readers.into_iter().map(|at| (members[at].target.len(), at)));
        for partition in (0..count).map(|index| PartitionId::new(topic, index)).filter(|id| !taken.contains(id)) {
            let Some((load, at)) = by_load.pop_first() else { break };
            members[at].target.insert(partition);
            by_load.insert((load + 1, at));
        }
    }
}

/// Moves partitions from the members with the most to readers with at least two fewer. Returns whether it has.
fn balance_load(members: &mut [Subscriber]) -> bool {
    let mut by_load = BTreeSet::from_iter(members.iter().enumerate().map(|(at, member)| (member.target.len(), at)));
    let mut has_moved = false;
    while let Some((most, giver)) = by_load.pop_last() {
        let gift_for = |&(load, taker): &(usize, usize)| {
            let (held, topics) = (&members[giver].target, &members[taker].topics);
            let last_of_each_topic =
                successors(held.last(), |id| held.range(..PartitionId::new(id.topic, 0)).next_back());
            // Highest index first, which takes from each topic in turn rather than one whole.
            let gifts = last_of_each_topic.filter(|id| topics.contains_key(&id.topic)).take(MAX_TOPICS_COMPARED);
            Some((load, taker, *gifts.max_by_key(|gift| gift.index)?))
        };
        if let Some((load, taker, gift)) = by_load.iter().take_while(|&&(load, _)| load + 1 < most).find_map(gift_for) {
            members[giver].target.remove(&gift);
            members[taker].target.insert(gift);
            by_load.remove(&(load, taker));
            by_load.extend([(most - 1, giver), (load + 1, taker)]);
            has_moved = true;
        }
    }
    has_moved
}
