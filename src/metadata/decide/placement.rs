//! Which brokers hold a new partition.

use floodmark_wire::{ApiError, ErrorCode, NodeId};

use crate::{BrokerState, Image};

/// The replicas of `count` new partitions.
///
/// Leaders go round the active brokers, carrying on from the cluster's earlier partitions, so that many small topics
/// spread as evenly as one large one. Each lap starts the followers one broker further on, so that a dead broker's
/// leaderships scatter over all the others. As in Kafka, brokers that are down make up a shortfall.
pub(super) fn place(image: &Image, count: usize, replication_factor: usize) -> Result<Vec<Vec<NodeId>>, ApiError> {
    let (active, down): (Vec<_>, Vec<_>) = image.brokers().partition(|broker| broker.state == BrokerState::Active);
    let registered = active.len() + down.len();
    if active.is_empty() || replication_factor > registered {
        let reason = match active.len() {
            0 => "All brokers are currently fenced.".to_owned(),
            _ => format!("only {registered} broker(s) are registered."),
        };
        let problem = format!("The replication factor {replication_factor} cannot be reached: {reason}");
        return Err(ApiError::new(ErrorCode::InvalidReplicationFactor, problem));
    }
    let others = active.len() - 1;
    let replicas_of = |ordinal: usize| {
        let (lap, leader) = (ordinal / active.len(), ordinal % active.len());
        let followers = (0..others).map(|step| (leader + 1 + (lap + step) % others) % active.len());
        let live = std::iter::once(leader).chain(followers).map(|position| active[position]);
        let spare = down.iter().copied().cycle().skip(ordinal % down.len().max(1));
        live.chain(spare).take(replication_factor).map(|broker| broker.id).collect()
    };
    Ok((image.partition_count()..).take(count).map(replicas_of).collect())
}

/// Checks replicas that a client chose.
pub(super) fn check(image: &Image, assignment: &[Vec<NodeId>], replication_factor: usize) -> Result<(), ApiError> {
    for replicas in assignment {
        let problem = if replicas.is_empty() {
            "an empty replica list".to_owned()
        } else if let Some(unknown) = replicas.iter().find(|&&id| image.broker(id).is_none()) {
            format!("broker {unknown}, but no such broker is registered")
        } else if let Some(at) = (1..replicas.len()).find(|&at| replicas[..at].contains(&replicas[at])) {
            format!("the broker {} more than once", replicas[at])
        } else if replicas.len() != replication_factor {
            format!("a partition with {} replica(s), where the others have {replication_factor}", replicas.len())
        } else if replicas.iter().all(|&id| image.active_broker(id).is_none()) {
            "a partition whose brokers are all fenced or stopped".to_owned()
        } else {
            continue;
        };
        let problem = format!("The manual partition assignment includes {problem}.");
        return Err(ApiError::new(ErrorCode::InvalidReplicaAssignment, problem));
    }
    Ok(())
}
