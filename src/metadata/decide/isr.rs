//! A partition leader's proposals to change its ISR, as in Kafka's AlterPartition (KIP-497).

use floodmark_bugs::Bug;
use floodmark_wire::{ApiError, LeaderEpoch, NodeId, PartitionEpoch, PartitionId};
use serde::{Deserialize, Serialize};

use super::{BrokerIdAndEpoch, Decision, DraftBatch};
use crate::{Partition, PartitionChangeCause};

/// A broker's proposals for the partitions that it leads. The response does not say which were accepted: the leader
/// learns that from each partition's next record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AlterIsr {
    pub leader: BrokerIdAndEpoch,
    pub proposals: Vec<(PartitionId, IsrProposal)>,
}

/// A change to one partition. It is a compare-and-set, and applies only if the partition still has both epochs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IsrProposal {
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: PartitionEpoch,
    /// The replicas to add, each with the broker epoch in which it was seen to catch up. A later incarnation may have
    /// come back with less data (KIP-903).
    pub add: Vec<BrokerIdAndEpoch>,
    pub remove: Vec<NodeId>,
    /// A member of the ISR that is to take over the leadership.
    pub successor: Option<NodeId>,
    /// The new value of [`Partition::is_durable`].
    pub is_durable: bool,
    pub cause: PartitionChangeCause,
}

impl Decision for AlterIsr {
    type Response = ();

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<(), ApiError> {
        self.leader.find_registration(draft.image())?;
        for (id, proposal) in self.proposals {
            let Some(old) = draft.image().partition(id).cloned() else { continue };
            let assumed = (Some(self.leader.id), proposal.leader_epoch, proposal.partition_epoch);
            if assumed != (old.leader, old.leader_epoch, old.partition_epoch) {
                continue;
            }
            let is_active = |id| draft.image().live_replica(&old, id).is_some();
            let is_current = |broker: &BrokerIdAndEpoch| {
                broker.is_active(draft.image()) || draft.planted.has(Bug::AdmitsStaleBrokerEpoch)
            };
            let may_join = |broker: &BrokerIdAndEpoch| {
                is_active(broker.id) && is_current(broker) && old.replicas.contains(&broker.id)
            };
            let is_added = |id: &NodeId| proposal.add.iter().any(|broker| broker.id == *id);
            let stays = |id: &NodeId| old.in_sync_replicas.contains(id) && !proposal.remove.contains(id);
            let leader = proposal.successor.unwrap_or(self.leader.id);
            let mut new = Partition::clone(&old);
            let mut cause = old.cause;
            let is_accepted = proposal.add.iter().all(may_join) && stays(&leader) && is_active(leader);
            if is_accepted {
                new.set_in_sync_replicas(old.replicas.iter().copied().filter(|id| stays(id) || is_added(id)).collect());
                new.leader = Some(leader);
                new.is_durable = proposal.is_durable;
                cause = proposal.cause;
            }
            // A refusal raises the partition epoch too. Otherwise a copy of the proposal that is still in flight could
            // be accepted after the leader had stopped waiting for the replicas in it.
            draft.update_partition(id, &old, new, cause);
        }
        Ok(())
    }
}
