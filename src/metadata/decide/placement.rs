//! Choosing the brokers for a partition's replicas, and checking the ones that a client chose.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use floodmark_wire::{ApiError, ErrorCode, NodeId};

use crate::{BrokerRegistration, BrokerState, MetadataImage};

/// Chooses the replicas of `count` new partitions.
///
/// Leaders go round the active brokers, carrying on from the cluster's earlier partitions, so that many small topics
/// spread as evenly as one large one. Each lap starts the followers one broker further on, so that a dead broker's
/// leaderships scatter over all the others. No rack gets a second replica before every rack has one. As in Kafka,
/// brokers that are down are used if there are too few active ones.
pub(super) fn place_partitions(
    image: &MetadataImage,
    count: usize,
    replication_factor: usize,
) -> Result<Vec<Vec<NodeId>>, ApiError> {
    let (active, down): (Vec<_>, Vec<_>) =
        image.uncordoned_brokers().partition(|broker| broker.state == BrokerState::Active);
    let registered = active.len() + down.len();
    if active.is_empty() || replication_factor > registered {
        let reason = match active.len() {
            0 => "All brokers are currently fenced or cordoned.".to_owned(),
            _ => format!("only {registered} broker(s) are registered and not cordoned."),
        };
        let problem = format!("The replication factor {replication_factor} cannot be reached: {reason}");
        return Err(ApiError::new(ErrorCode::InvalidReplicationFactor, problem));
    }
    let follower_count = active.len() - 1;
    let active = interleave_racks(active);
    let replicas_of = |ordinal: usize| {
        let lap = ordinal / active.len();
        let leader = ordinal % active.len();
        let followers = (0..follower_count).map(|step| (leader + 1 + (lap + step) % follower_count) % active.len());
        let live = interleave_racks(std::iter::once(leader).chain(followers).map(|position| active[position]));
        let spare = down.iter().copied().cycle().skip(ordinal % down.len().max(1));
        live.into_iter().chain(spare).take(replication_factor).map(|broker| broker.id).collect()
    };
    Ok((image.partition_count()..).take(count).map(replicas_of).collect())
}

/// Returns `replicas`, followed by as many other active brokers as it takes to reach `replication_factor`, if there are
/// enough.
///
/// Racks that have no replica come first. `ordinal` varies the choice among equals from one partition to the next.
pub(super) fn extend_replicas(
    image: &MetadataImage,
    replicas: &[NodeId],
    replication_factor: usize,
    ordinal: usize,
) -> Vec<NodeId> {
    let is_candidate =
        |broker: &&Arc<BrokerRegistration>| !replicas.contains(&broker.id) && !image.is_cordoned(broker.id);
    let mut candidates = Vec::from_iter(image.active_brokers().filter(is_candidate));
    let first = ordinal % candidates.len().max(1);
    candidates.rotate_left(first);
    let current_brokers = replicas.iter().filter_map(|&id| image.broker(id));
    let ranked = interleave_racks(current_brokers.chain(candidates));
    let added = ranked.into_iter().map(|broker| broker.id).filter(|id| !replicas.contains(id));
    replicas.iter().copied().chain(added).take(replication_factor).collect()
}

/// Reorders brokers: the first of each rack, then the second of each, and so on. Otherwise their order is kept.
fn interleave_racks<'a>(
    brokers: impl IntoIterator<Item = &'a Arc<BrokerRegistration>>,
) -> Vec<&'a Arc<BrokerRegistration>> {
    let mut counts = BTreeMap::<_, usize>::new();
    let mut ranked = Vec::new();
    for broker in brokers {
        let count_in_rack = counts.entry(&broker.rack).or_default();
        ranked.push((*count_in_rack, broker));
        *count_in_rack += 1;
    }
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().map(|(_, broker)| broker).collect()
}

/// Checks the replicas that a client chose for new partitions.
pub(super) fn check_assignment(
    image: &MetadataImage,
    assignment: &[Vec<NodeId>],
    replication_factor: usize,
) -> Result<(), ApiError> {
    for replicas in assignment {
        check_replicas(image, replicas, &[])?;
        if replicas.len() != replication_factor {
            let count = replicas.len();
            return Err(invalid_assignment(format!(
                "a partition with {count} replica(s), where the others have {replication_factor}"
            )));
        }
        if replicas.iter().all(|&id| image.active_broker(id).is_none()) {
            return Err(invalid_assignment("a partition whose brokers are all fenced or stopped".to_owned()));
        }
    }
    Ok(())
}

/// Checks that a list of replicas is not empty, and names each broker once and only registered ones. A cordoned broker
/// must be among the partition's `current` replicas. These rules apply to a reassignment too.
pub(super) fn check_replicas(image: &MetadataImage, replicas: &[NodeId], current: &[NodeId]) -> Result<(), ApiError> {
    let mut seen = BTreeSet::new();
    for &id in replicas {
        if image.broker(id).is_none_or(|broker| broker.state == BrokerState::Unregistered) {
            return Err(invalid_assignment(format!("broker {id}, but no such broker is registered")));
        }
        if image.is_cordoned(id) && !current.contains(&id) {
            return Err(invalid_assignment(format!("broker {id}, whose log directories are all cordoned")));
        }
        if !seen.insert(id) {
            return Err(invalid_assignment(format!("the broker {id} more than once")));
        }
    }
    if replicas.is_empty() { Err(invalid_assignment("an empty replica list".to_owned())) } else { Ok(()) }
}

fn invalid_assignment(what: String) -> ApiError {
    ApiError::new(ErrorCode::InvalidReplicaAssignment, format!("The manual partition assignment includes {what}."))
}
