//! Electing partition leaders as brokers come and go, from the replicas that are known to hold every committed record.
//! `recovery.rs` handles a partition that has no such replica alive.
//!
//! A change to a broker only marks its registration as not reconciled. [`reconcile_partitions`] then updates that
//! broker's partitions, over several batches if there are many.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_bugs::Bug;
use floodmark_wire::{ApiError, ErrorCode, NodeId, PartitionId};

use super::DraftBatch;
use super::reassignment::finish_reassignment_if_ready;
use crate::{
    BrokerRegistration, BrokerState, ClusterSettings, MetadataImage, MetadataRecord, Partition, PartitionChangeCause,
    PossibleLoss, PossibleLosses,
};

/// Brings the partitions into line with the brokers' registrations and the settings: removes unavailable replicas from
/// each ISR, demotes replicas that may have lost data, and elects leaders where needed.
///
/// If the draft fills up first, the brokers stay marked as not reconciled, and the next batch carries on.
pub fn reconcile_partitions(draft: &mut DraftBatch<'_>) {
    let image = draft.image().clone();
    if !image.needs_reconciliation() {
        return;
    }
    let mut losses = BTreeMap::from_iter(image.brokers().map(|broker| (broker.id, &broker.losses)));
    losses.retain(|_, losses| **losses != PossibleLosses::default() && !draft.planted.has(Bug::TrustsUncleanStop));
    let unreconciled: Vec<_> = image.brokers().filter(|broker| !broker.is_reconciled).map(|broker| broker.id).collect();
    let is_affected = |partition: &Partition| {
        image.settings.needs_reconciliation || partition.replicas.iter().any(|id| unreconciled.contains(id))
    };
    for (id, old) in image.partitions().filter(|(_, partition)| is_affected(partition)) {
        if draft.is_full() {
            return;
        }
        let mut new = Partition::clone(old);
        remove_unavailable_replicas(&image, &mut new);
        for replica in &old.replicas {
            if let Some(loss) = losses.get(replica).and_then(|losses| losses.for_partition(id)) {
                demote_for_loss(&mut new, *replica, loss);
            }
        }
        elect_if_leaderless(&image, id, &mut new);
        finish_reassignment_if_ready(draft, id, &mut new);
        if new != **old {
            let cause = cause_of_reconciliation(&image, old, &new);
            draft.update_partition(id, old, new, cause);
        }
    }
    for broker in image.brokers().filter(|broker| !broker.is_reconciled) {
        let reconciled = BrokerRegistration {
            losses: PossibleLosses::default(),
            is_reconciled: true,
            ..BrokerRegistration::clone(broker)
        };
        draft.put(MetadataRecord::Broker(Arc::new(reconciled)));
    }
    if image.settings.needs_reconciliation {
        draft.put(MetadataRecord::Settings(Arc::new(ClusterSettings {
            needs_reconciliation: false,
            ..ClusterSettings::clone(&image.settings)
        })));
    }
}

/// Names the unreconciled broker that best explains a change: the old leader, the new leader, a replica that has left
/// the ISR, or any other replica. If there is none, a setting must have changed.
fn cause_of_reconciliation(image: &MetadataImage, old: &Partition, new: &Partition) -> PartitionChangeCause {
    let leaders = [old.leader, new.leader].into_iter().flatten().filter(|_| old.leader != new.leader);
    let left_isr = old.in_sync_replicas.iter().filter(|id| !new.in_sync_replicas.contains(id));
    let mut candidates = leaders.chain(left_isr.chain(&old.replicas).copied()).filter_map(|id| image.broker(id));
    candidates
        .find(|broker| !broker.is_reconciled)
        .map_or(PartitionChangeCause::MinIsrChanged, |broker| PartitionChangeCause::Broker(broker.id, broker.state))
}

/// Removes from the leadership and the ISR each replica whose broker is not active or whose directory has failed.
pub(super) fn remove_unavailable_replicas(image: &MetadataImage, partition: &mut Partition) {
    // A failed directory counts only for the broker epoch that reported it.
    partition.offline_replicas.retain(|broker| broker.find_registration(image).is_ok());
    let offline = partition.offline_replicas.clone();
    let is_online_in_state = |state, id| {
        image.broker(id).is_some_and(|broker| broker.state == state && !offline.contains(&broker.id_and_epoch()))
    };
    let mut new_isr = partition.in_sync_replicas.clone();
    if partition.leader.is_some_and(|leader| !is_online_in_state(BrokerState::Active, leader)) {
        partition.leader = None;
    }
    new_isr.retain(|&id| is_online_in_state(BrokerState::Active, id));
    // Fast failure detection must not cost copies: a brief silence does not leave the leader alone in the ISR.
    if partition.leader.is_some() && new_isr.len() == 1 {
        new_isr.clone_from(&partition.in_sync_replicas);
        new_isr
            .retain(|&id| is_online_in_state(BrokerState::Active, id) || is_online_in_state(BrokerState::Silent, id));
    }
    partition.set_in_sync_replicas(new_isr);
}

/// Demotes a replica that has restarted with a possible loss of data. If it were elected as though it were complete,
/// the intact replicas would truncate acknowledged records to match it.
fn demote_for_loss(partition: &mut Partition, replica: NodeId, loss: PossibleLoss) {
    if let Some(index) = partition.eligible_replicas.iter().position(|&id| id == replica) {
        partition.eligible_replicas.remove(index);
        partition.last_known_replicas.push(replica);
        partition.intact_replicas.push(replica);
    }
    match loss {
        PossibleLoss::Unlikely => {}
        // On a durable partition, every committed record was flushed.
        PossibleLoss::Unflushed if partition.is_durable => {}
        PossibleLoss::Unflushed | PossibleLoss::Unknown => partition.intact_replicas.retain(|&id| id != replica),
        PossibleLoss::Certain => partition.disqualify(replica),
    }
}

/// If the partition has no leader, elects its first live replica in the ISR, or else its first live eligible replica.
/// Also brings `min_isr` up to date, once there is a leader.
pub(super) fn elect_if_leaderless(image: &MetadataImage, id: PartitionId, partition: &mut Partition) {
    let first_among = |candidates: &[NodeId]| {
        partition
            .replicas
            .iter()
            .copied()
            .find(|&id| candidates.contains(&id) && image.live_replica(partition, id).is_some())
    };
    let in_sync = first_among(&partition.in_sync_replicas);
    let eligible = first_among(&partition.eligible_replicas);
    partition.leader = partition.leader.or(in_sync);
    if partition.leader.is_none() {
        partition.leader = eligible;
        partition.set_in_sync_replicas(eligible.into_iter().collect());
    }
    // Replicas that are being added do not raise the minimum, or writes would stop until they had caught up.
    let min_isr =
        image.topic(id.topic).map_or(partition.min_isr, |topic| image.min_isr(topic, partition.original_replicas()));
    // Eligibility relies on the high watermark standing still under the old minimum, so it ends when that changes.
    if partition.leader.is_some() && min_isr != partition.min_isr {
        partition.min_isr = min_isr;
        partition.clear_candidates_outside_isr();
    }
}

/// Gives each partition back to its preferred replica, if that is in sync and its broker passes `is_stable`.
pub fn elect_preferred_leaders(draft: &mut DraftBatch<'_>, is_stable: impl Fn(NodeId) -> bool) {
    let image = draft.image().clone();
    for (id, partition) in image.partitions() {
        let preferred = partition.replicas.first().copied();
        if partition.leader != preferred && preferred.is_some_and(&is_stable) && !draft.is_full() {
            // This fails if the preferred replica is not in the ISR, and a later round tries again.
            let _ = elect_preferred(draft, id, partition);
        }
    }
}

/// Makes the partition's first replica its leader, if that replica is active and in the ISR.
pub(super) fn elect_preferred(draft: &mut DraftBatch<'_>, id: PartitionId, old: &Partition) -> Result<(), ApiError> {
    let preferred = old.replicas.first().copied();
    if old.leader == preferred {
        return Err(ApiError::new(ErrorCode::ElectionNotNeeded, "The preferred replica already leads."));
    }
    if preferred.is_none_or(|id| draft.image().active_broker(id).is_none() || !old.in_sync_replicas.contains(&id)) {
        return Err(ApiError::new(ErrorCode::PreferredLeaderNotAvailable, "The preferred replica is not in the ISR."));
    }
    let new = Partition { leader: preferred, ..old.clone() };
    draft.update_partition(id, old, new, PartitionChangeCause::PreferredReplica);
    Ok(())
}
