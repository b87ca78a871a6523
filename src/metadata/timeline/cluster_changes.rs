//! Finds what a batch does to brokers and partitions: fencing, elections and changes of the ISR.

use std::collections::BTreeMap;

use super::{AffectedPartition, EventDetail, PartitionEvent};
use crate::{BrokerState, MetadataChange, MetadataImage, MetadataRecord, Partition, is_internal_topic};

/// The most partitions that one event lists. One broker's failure may change 100,000.
const MAX_LISTED_PARTITIONS: usize = 500;

pub(crate) fn find_cluster_events(
    before: &MetadataImage,
    after: &MetadataImage,
    changes: &[MetadataChange],
) -> Vec<EventDetail> {
    let mut events = Vec::new();
    let mut of_partitions = Vec::new();
    // A batch may put a record more than once, and each step counts.
    let mut latest_states = BTreeMap::new();
    let mut latest_partitions = BTreeMap::new();
    for change in changes {
        match change {
            MetadataChange::Put(MetadataRecord::Broker(new)) => {
                let old_state = latest_states.insert(new.id, new.state).or(before.broker(new.id).map(|old| old.state));
                if (old_state == Some(BrokerState::Active)) != (new.state == BrokerState::Active) {
                    events.push(EventDetail::Broker(new.id, new.state));
                }
            }
            MetadataChange::Put(MetadataRecord::Partition(id, new)) => {
                let old = latest_partitions.insert(id, new).or(before.partition(*id));
                let Some((old, topic)) = old.zip(after.topic(id.topic)) else { continue };
                let affected = AffectedPartition {
                    topic: topic.name.clone(),
                    index: id.index,
                    old: old.leader_epoch.0.into(),
                    new: new.leader_epoch.0.into(),
                };
                of_partitions.extend(partition_events(old, new).map(|event| (event, affected.clone())));
            }
            _ => {}
        }
    }
    events.extend(group_partition_events(of_partitions));
    events
}

/// Makes one event of all the partitions to which the same thing has happened. Users' topics are listed first.
pub fn group_partition_events(
    events: impl IntoIterator<Item = (PartitionEvent, AffectedPartition)>,
) -> impl Iterator<Item = EventDetail> {
    let mut grouped = BTreeMap::<_, Vec<_>>::new();
    for (event, partition) in events {
        grouped.entry(event).or_default().push(partition);
    }
    grouped.into_iter().map(|(event, mut partitions)| {
        let rank = |partition: &AffectedPartition| (is_internal_topic(&partition.topic), partition.topic.clone());
        partitions.sort_by_cached_key(|partition| (rank(partition), partition.index));
        let omitted = partitions.len().saturating_sub(MAX_LISTED_PARTITIONS) as u32;
        partitions.truncate(MAX_LISTED_PARTITIONS);
        EventDetail::Partitions { event, partitions, omitted }
    })
}

/// What has happened between two records of a partition.
pub fn partition_events(old: &Partition, new: &Partition) -> impl Iterator<Item = PartitionEvent> {
    let before = &old.in_sync_replicas;
    let after = &new.in_sync_replicas;
    let cause = new.cause;
    let left = before.iter().filter(|id| !after.contains(id)).map(move |&id| PartitionEvent::LeftIsr(id, cause));
    let joined = after.iter().filter(|id| !before.contains(id)).map(move |&id| PartitionEvent::JoinedIsr(id, cause));
    let election = new.leader.map_or(PartitionEvent::LostLeader(cause), |id| PartitionEvent::Elected(id, cause));
    let has_ended_reassignment = old.reassignment.is_some() && new.reassignment.is_none();
    left.chain(joined)
        .chain((new.leader != old.leader).then_some(election))
        .chain(has_ended_reassignment.then_some(PartitionEvent::ReassignmentEnded))
}
