//! Who leads a partition when brokers come and go, among the replicas that hold every committed record.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_host::Bug;
use floodmark_wire::{ApiError, ErrorCode, NodeId, PartitionId};

use super::DraftBatch;
use super::reassignment::finish_reassignment_if_ready;
use crate::{
    BrokerRegistration, BrokerState, ClusterSettings, MetadataImage, MetadataRecord, Partition, PartitionChangeCause,
    PossibleLoss, PossibleLosses,
};

/// Brings every partition into line with the brokers' records and the settings, or as many as fit into the draft.
pub fn reconcile_partitions(draft: &mut DraftBatch<'_>) {
    let image = draft.image().clone();
    if !image.needs_reconciliation() {
        return;
    }
    let mut losses = BTreeMap::from_iter(image.brokers().map(|broker| (broker.id, &broker.losses)));
    losses.retain(|_, losses| **losses != PossibleLosses::default() && !draft.planted.has(Bug::TrustsUncleanStop));
    let unswept: Vec<_> = image.brokers().filter(|broker| !broker.is_reconciled).map(|broker| broker.id).collect();
    let is_affected = |partition: &Partition| {
        image.settings.needs_reconciliation || partition.replicas.iter().any(|id| unswept.contains(id))
    };
    for (id, old) in image.partitions().filter(|(_, partition)| is_affected(partition)) {
        if draft.is_full() {
            return;
        }
        let mut new = Partition::clone(old);
        remove_unavailable_replicas(&image, &mut new);
        for replica in &old.replicas {
            losses
                .get(replica)
                .and_then(|losses| losses.for_partition(id))
                .inspect(|&loss| demote_for_loss(&mut new, *replica, loss));
        }
        elect_if_leaderless(&image, id, &mut new);
        finish_reassignment_if_ready(draft, id, &mut new);
        if new != **old {
            let cause = cause_of_reconciliation(&image, old, &new);
            draft.update_partition(id, old, new, cause);
        }
    }
    for broker in image.brokers().filter(|broker| !broker.is_reconciled) {
        let swept = BrokerRegistration {
            losses: PossibleLosses::default(),
            is_reconciled: true,
            ..BrokerRegistration::clone(broker)
        };
        draft.put(MetadataRecord::Broker(Arc::new(swept)));
    }
    if image.settings.needs_reconciliation {
        draft.put(MetadataRecord::Settings(Arc::new(ClusterSettings {
            needs_reconciliation: false,
            ..ClusterSettings::clone(&image.settings)
        })));
    }
}

/// Of the brokers that have changed, the one that matters most: the old leader, the new one, or one that has left the ISR.
fn cause_of_reconciliation(image: &MetadataImage, old: &Partition, new: &Partition) -> PartitionChangeCause {
    let leaders = [old.leader, new.leader].into_iter().flatten().filter(|_| old.leader != new.leader);
    let leavers = old.in_sync_replicas.iter().filter(|id| !new.in_sync_replicas.contains(id));
    let mut suspects = leaders.chain(leavers.chain(&old.replicas).copied()).filter_map(|id| image.broker(id));
    suspects
        .find(|broker| !broker.is_reconciled)
        .map_or(PartitionChangeCause::MinIsrChanged, |broker| PartitionChangeCause::Broker(broker.id, broker.state))
}

pub(super) fn remove_unavailable_replicas(image: &MetadataImage, partition: &mut Partition) {
    partition.offline_replicas.retain(|broker| broker.find_registration(image).is_ok());
    let offline = partition.offline_replicas.clone();
    let is_in = |state, id| {
        image.broker(id).is_some_and(|broker| broker.state == state && !offline.contains(&broker.id_and_epoch()))
    };
    let mut members = partition.in_sync_replicas.clone();
    partition.leader.take_if(|leader| !is_in(BrokerState::Active, *leader));
    members.retain(|&id| is_in(BrokerState::Active, id));
    // Speed must not cost copies: a brief silence does not leave the leader as the only in-sync replica.
    if partition.leader.is_some() && members.len() == 1 {
        members.clone_from(&partition.in_sync_replicas);
        members.retain(|&id| is_in(BrokerState::Active, id) || is_in(BrokerState::Silent, id));
    }
    partition.set_in_sync_replicas(members);
}

/// Elected first, a replica that lost its tail would make the intact ones cut acknowledged records to match.
fn demote_for_loss(partition: &mut Partition, replica: NodeId, loss: PossibleLoss) {
    if let Some(at) = partition.eligible_replicas.iter().position(|&id| id == replica) {
        partition.eligible_replicas.remove(at);
        partition.last_known_replicas.push(replica);
        partition.intact_replicas.push(replica);
    }
    match loss {
        PossibleLoss::Unlikely => {}
        PossibleLoss::Unflushed if partition.is_durable => {}
        PossibleLoss::Unflushed | PossibleLoss::Unknown => partition.intact_replicas.retain(|&id| id != replica),
        PossibleLoss::Certain => partition.disqualify(replica),
    }
}

/// Elects from the ISR, or else from the eligible replicas, if there is no leader.
pub(super) fn elect_if_leaderless(image: &MetadataImage, id: PartitionId, partition: &mut Partition) {
    let first_among = |candidates: &[NodeId]| {
        partition
            .replicas
            .iter()
            .copied()
            .find(|&id| candidates.contains(&id) && image.live_replica(partition, id).is_some())
    };
    let (in_sync, eligible) = (first_among(&partition.in_sync_replicas), first_among(&partition.eligible_replicas));
    partition.leader = partition.leader.or(in_sync);
    if partition.leader.is_none() {
        partition.leader = eligible;
        partition.set_in_sync_replicas(eligible.into_iter().collect());
    }
    // Replicas that are being added do not raise the minimum, or writes would stop until they had caught up.
    let min_isr =
        image.topic(id.topic).map_or(partition.min_isr, |topic| image.min_isr(topic, partition.original_replicas()));
    // Eligibility rests on the high watermark standing still under the old minimum, so it cannot outlive that.
    if partition.leader.is_some() && min_isr != partition.min_isr {
        partition.min_isr = min_isr;
        partition.clear_candidates_outside_isr();
    }
}

/// Gives each partition back to its first replica, where that is in sync and `is_steady`.
pub fn elect_preferred_leaders(draft: &mut DraftBatch<'_>, is_steady: impl Fn(NodeId) -> bool) {
    let image = draft.image().clone();
    for (id, partition) in image.partitions() {
        let preferred = partition.replicas.first().copied();
        if partition.leader != preferred && preferred.is_some_and(&is_steady) && !draft.is_full() {
            let _ = elect_preferred(draft, id, partition);
        }
    }
}

pub(super) fn elect_preferred(draft: &mut DraftBatch<'_>, id: PartitionId, old: &Partition) -> Result<(), ApiError> {
    let preferred = old.replicas.first().copied();
    if old.leader == preferred {
        return Err(ApiError::new(ErrorCode::ElectionNotNeeded, "The preferred replica already leads."));
    }
    if preferred.is_none_or(|id| draft.image().active_broker(id).is_none() || !old.in_sync_replicas.contains(&id)) {
        return Err(ApiError::new(ErrorCode::PreferredLeaderNotAvailable, "The preferred replica is not in the ISR."));
    }
    draft.update_partition(
        id,
        old,
        Partition { leader: preferred, ..old.clone() },
        PartitionChangeCause::PreferredReplica,
    );
    Ok(())
}
