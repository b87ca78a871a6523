//! Moving a partition: its new replicas are added, catch up, and only then are the old ones dropped (KIP-455).

use std::collections::BTreeSet;

use floodmark_host::Bug;
use floodmark_wire::{ApiError, ErrorCode, NodeId, PartitionId};
use serde::{Deserialize, Serialize};

use super::elections::elect_if_leaderless;
use super::{Decision, DraftBatch, growth, placement};
use crate::{Partition, PartitionChangeCause, Reassignment};

/// The reply has an outcome for each partition.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reassign {
    /// With no target, the partition goes back to the replicas that it had, on the same terms as any other move.
    pub targets: Vec<(PartitionId, Option<Vec<NodeId>>)>,
    pub may_change_replication_factor: bool,
}

impl Decision for Reassign {
    type Response = Vec<Result<(), ApiError>>;

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<Self::Response, ApiError> {
        let reassign = |(id, target): (PartitionId, Option<Vec<NodeId>>)| {
            let old = draft.image().partition(id).cloned().ok_or(ErrorCode::UnknownTopicOrPartition)?;
            let target = match target {
                Some(target) => placement::check_replicas(draft.image(), &target).map(|()| target)?,
                None => return cancel(draft, id, &old),
            };
            let (factor, wanted) = (old.target_replicas().len(), target.len());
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
    let moving = old.reassignment.as_ref().ok_or(ErrorCode::NoReassignmentInProgress)?;
    set_target_replicas(draft, id, old, moving.original.clone());
    Ok(())
}

pub(super) fn set_target_replicas(draft: &mut DraftBatch<'_>, id: PartitionId, old: &Partition, target: Vec<NodeId>) {
    if old.target_replicas() != target {
        let leaving = BTreeSet::from_iter(old.replicas.iter().filter(|id| !target.contains(id)));
        let replicas = target.iter().chain(leaving).copied().collect();
        let reassignment = Some(Reassignment { original: old.original_replicas().to_vec(), target });
        draft.update_partition(
            id,
            old,
            Partition { replicas, reassignment, ..old.clone() },
            PartitionChangeCause::Reassignment,
        );
    }
}

pub(super) fn finish_reassignment_if_ready(draft: &DraftBatch<'_>, id: PartitionId, partition: &mut Partition) {
    if partition.reassignment.is_some() && is_ready_to_finish(draft, id, partition) {
        partition.removing_replicas().into_iter().for_each(|id| partition.disqualify(id));
        partition.replicas = partition.target_replicas().to_vec();
        partition.reassignment = None;
        partition.offline_replicas.retain(|broker| partition.replicas.contains(&broker.id));
        // What is left of the ISR decides again whether the high watermark stands still.
        partition.set_in_sync_replicas(partition.in_sync_replicas.clone());
        elect_if_leaderless(draft.image(), id, partition);
    }
}

/// Whether the replicas that stay can do without those that go.
fn is_ready_to_finish(draft: &DraftBatch<'_>, id: PartitionId, partition: &Partition) -> bool {
    let (image, original, target) = (draft.image(), partition.original_replicas(), partition.target_replicas());
    // A member that has restarted is still listed until the sweep reaches it, and may have come back with nothing.
    let is_in_sync =
        |id: &NodeId| partition.in_sync_replicas.contains(id) && image.live_replica(partition, *id).is_some();
    let in_sync_of = |replicas: &[NodeId]| replicas.iter().filter(|id| is_in_sync(id)).count();
    let min_isr = image.topic(id.topic).map_or(partition.min_isr, |topic| image.min_isr(topic, target));
    let fewest = match draft.planted.has(Bug::FinishesMoveUnderMinIsr) {
        true => 1,
        false => in_sync_of(original).min(target.len()).max(min_isr as usize),
    };
    let drops_nothing_of_worth =
        partition.removing_replicas().iter().all(|&id| !partition.is_clean_election_candidate(id));
    // With no leader, even a replica that lags may be the best that an unclean election could find.
    let keeps_originals = original.iter().all(|id| target.contains(id));
    partition.adding_replicas().iter().all(is_in_sync)
        && (drops_nothing_of_worth || in_sync_of(target) >= fewest)
        && (partition.leader.is_some() || keeps_originals)
}
