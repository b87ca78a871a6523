//! Reassigning a partition (KIP-455): its new replicas are added and catch up, and only then are the old ones removed.
//!
//! The reassignment is part of the partition's metadata, and any later change to that finishes it if it can. So a
//! new controller has nothing to resume.

use std::collections::BTreeSet;

use floodmark_bugs::Bug;
use floodmark_wire::{ApiError, ErrorCode, NodeId, PartitionId};
use serde::{Deserialize, Serialize};

use super::elections::elect_if_leaderless;
use super::{Decision, DraftBatch, growth, placement};
use crate::{Partition, PartitionChangeCause, Reassignment};

/// Starts, changes or cancels reassignments. The response has an outcome for each partition.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reassign {
    /// The target replicas of each partition. `None` cancels its reassignment, which moves the partition back to its
    /// original replicas under the same rules as any other reassignment.
    pub targets: Vec<(PartitionId, Option<Vec<NodeId>>)>,
    pub may_change_replication_factor: bool,
}

impl Decision for Reassign {
    type Response = Vec<Result<(), ApiError>>;

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<Self::Response, ApiError> {
        let reassign = |(id, target): (PartitionId, Option<Vec<NodeId>>)| {
            let old = draft.image().partition(id).cloned().ok_or(ErrorCode::UnknownTopicOrPartition)?;
            let Some(target) = target else { return cancel(draft, id, &old) };
            placement::check_replicas(draft.image(), &target, &old.replicas)?;
            let factor = old.target_replicas().len();
            let wanted = target.len();
            if factor != wanted && !self.may_change_replication_factor {
                let problem = format!("The replication factor would change from {factor} to {wanted}.");
                return Err(ApiError::new(ErrorCode::InvalidReplicationFactor, problem));
            }
            if wanted < factor {
                growth::lower_goal_to(draft, id.topic, wanted);
            }
            set_target_replicas(draft, id, &old, target);
            Ok(())
        };
        Ok(self.targets.into_iter().map(reassign).collect())
    }
}

fn cancel(draft: &mut DraftBatch<'_>, id: PartitionId, old: &Partition) -> Result<(), ApiError> {
    let reassignment = old.reassignment.as_ref().ok_or(ErrorCode::NoReassignmentInProgress)?;
    set_target_replicas(draft, id, old, reassignment.original.clone());
    Ok(())
}

/// Starts a reassignment to `target`. Until it finishes, the partition has both its current and its target replicas.
pub(super) fn set_target_replicas(draft: &mut DraftBatch<'_>, id: PartitionId, old: &Partition, target: Vec<NodeId>) {
    if old.target_replicas() != target {
        let leaving = BTreeSet::from_iter(old.replicas.iter().filter(|id| !target.contains(id)));
        let replicas = target.iter().chain(leaving).copied().collect();
        let reassignment = Some(Reassignment { original: old.original_replicas().to_vec(), target });
        let new = Partition { replicas, reassignment, ..old.clone() };
        draft.update_partition(id, old, new, PartitionChangeCause::Reassignment);
    }
}

/// Removes the old replicas and ends the partition's reassignment, if it has one and that is safe.
pub(super) fn finish_reassignment_if_ready(draft: &DraftBatch<'_>, id: PartitionId, partition: &mut Partition) {
    if partition.reassignment.is_some() && is_ready_to_finish(draft, id, partition) {
        for replica in partition.removing_replicas() {
            partition.disqualify(replica);
        }
        partition.replicas = partition.target_replicas().to_vec();
        partition.reassignment = None;
        partition.offline_replicas.retain(|broker| partition.replicas.contains(&broker.id));
        // Setting the ISR again works out which replicas stay eligible, now that the ISR may be smaller.
        partition.set_in_sync_replicas(partition.in_sync_replicas.clone());
        elect_if_leaderless(draft.image(), id, partition);
    }
}

/// Whether the replicas that stay can do without the ones that will be removed.
fn is_ready_to_finish(draft: &DraftBatch<'_>, id: PartitionId, partition: &Partition) -> bool {
    let image = draft.image();
    let original = partition.original_replicas();
    let target = partition.target_replicas();
    // A broker that has restarted stays in the ISR until the partition is reconciled, and may have come back empty.
    let is_in_sync =
        |id: &NodeId| partition.in_sync_replicas.contains(id) && image.live_replica(partition, *id).is_some();
    let count_in_sync = |replicas: &[NodeId]| replicas.iter().filter(|id| is_in_sync(id)).count();
    let min_isr = image.topic(id.topic).map_or(partition.min_isr, |topic| image.min_isr(topic, target));
    let min_in_sync = if draft.planted.has(Bug::FinishesReassignmentUnderMinIsr) {
        1
    } else {
        count_in_sync(original).min(target.len()).max(min_isr as usize)
    };
    let removes_no_candidate =
        partition.removing_replicas().iter().all(|&id| !partition.is_clean_election_candidate(id));
    // While the partition has no leader, even a replica that lags may be the best that an unclean election could find.
    let keeps_originals = original.iter().all(|id| target.contains(id));
    partition.adding_replicas().iter().all(is_in_sync)
        && (removes_no_candidate || count_in_sync(target) >= min_in_sync)
        && (partition.leader.is_some() || keeps_originals)
}
