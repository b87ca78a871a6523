//! The assignor of share groups, which Kafka calls `simple`.
//!
//! Partitions that have the same subscribers form a pool. Each partition of a pool gets the same number of members: the
//! fewest with which every subscriber has a partition.

use std::collections::{BTreeMap, BTreeSet};

use floodmark_wire::PartitionId;

use crate::PartitionSet;
use crate::consumer::{Subscriber, subscribers_by_topic};

/// Replaces the members' targets. A member keeps the partitions that it has, as far as the balance allows.
pub fn assign(members: &mut [Subscriber]) {
    let mut pools = BTreeMap::<Vec<usize>, PartitionSet>::new();
    for ((topic, count), subscribers) in subscribers_by_topic(members) {
        pools.entry(subscribers).or_default().extend((0..count).map(|index| PartitionId::new(topic, index)));
    }
    let old_targets = Vec::from_iter(members.iter_mut().map(|member| std::mem::take(&mut member.target)));
    for (subscribers, partitions) in pools {
        let old_targets = Vec::from_iter(subscribers.iter().map(|&position| &old_targets[position]));
        for (position, target) in subscribers.into_iter().zip(assign_pool(&partitions, &old_targets)) {
            members[position].target.extend(target);
        }
    }
}

/// Returns each subscriber's part of `partitions`, in the order of `old_targets`.
fn assign_pool(partitions: &PartitionSet, old_targets: &[&PartitionSet]) -> Vec<PartitionSet> {
    let members_per_partition = old_targets.len().div_ceil(partitions.len());
    let places = members_per_partition * partitions.len();
    let least_load = places / old_targets.len();
    let mut extra_places = places % old_targets.len();
    let mut open_places = BTreeMap::from_iter(partitions.iter().map(|&partition| (partition, members_per_partition)));

    let mut targets = vec![PartitionSet::new(); old_targets.len()];
    for (target, old) in targets.iter_mut().zip(old_targets) {
        let allowed_load = least_load + usize::from(extra_places > 0);
        for partition in old.intersection(partitions) {
            if let Some(open @ 1..) = open_places.get_mut(partition).filter(|_| target.len() < allowed_load) {
                *open -= 1;
                target.insert(*partition);
            }
        }
        extra_places -= usize::from(target.len() > least_load);
    }

    let mut by_load = BTreeSet::from_iter(targets.iter().map(PartitionSet::len).zip(0..));
    for (partition, open) in open_places {
        let candidates = by_load.iter().filter(|&&(_, member): &&(_, usize)| !targets[member].contains(&partition));
        for (load, member) in Vec::from_iter(candidates.take(open).copied()) {
            targets[member].insert(partition);
            by_load.remove(&(load, member));
            by_load.insert((load + 1, member));
        }
    }
    targets
}

#[cfg(test)]
mod tests {
    use floodmark_wire::TopicId;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn every_member_has_work_and_every_partition_its_share_of_members(
            partitions in 1..12,
            sizes in prop::collection::vec(1..30usize, 1..6),
        ) {
            let subscriber = || Subscriber { topics: [(TopicId(1), partitions)].into(), target: PartitionSet::new() };
            let targets = |members: &[Subscriber]| Vec::from_iter(members.iter().map(|member| member.target.clone()));
            let mut members = Vec::new();
            for size in sizes {
                members.resize_with(size, subscriber);
                assign(&mut members);
                prop_assert!(members.iter().all(|member| !member.target.is_empty()));
                for id in (0..partitions).map(|index| PartitionId::new(TopicId(1), index)) {
                    let sharers = members.iter().filter(|member| member.target.contains(&id)).count();
                    prop_assert_eq!(sharers, size.div_ceil(partitions as usize));
                }
                let before = targets(&members);
                assign(&mut members);
                prop_assert_eq!(targets(&members), before);
            }
        }
    }
}
