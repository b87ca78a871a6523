//! What the controller does when a broker reports a damaged log or a failed directory.

use std::sync::Arc;

use floodmark_wire::{ApiError, PartitionId};
use serde::{Deserialize, Serialize};

use super::elections::{elect_if_leaderless, remove_unavailable_replicas};
use super::{BrokerIdAndEpoch, Decision, DraftBatch};
use crate::{Partition, PartitionChangeCause};

/// A broker gives up being electable for logs in which it has found damage. The response lists the logs that it may now
/// truncate and fetch again. A log that is still usable is left alone if no other live replica is complete.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ForfeitLogs {
    pub broker: BrokerIdAndEpoch,
    /// The damaged logs, each with whether the rest of it can still be served.
    pub logs: Vec<(PartitionId, bool)>,
}

impl Decision for ForfeitLogs {
    type Response = Vec<PartitionId>;

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<Vec<PartitionId>, ApiError> {
        let image = draft.image().clone();
        let mut forfeited = Vec::new();
        self.broker.find_registration(&image)?;
        for (id, is_usable) in self.logs {
            let Some(old) = image.partition(id) else { continue };
            let is_complete = |other| old.is_electable(other) || old.intact_replicas.contains(&other);
            let can_replace =
                |&other| other != self.broker.id && is_complete(other) && image.live_replica(old, other).is_some();
            if !is_usable || old.replicas.iter().any(can_replace) {
                // In a new epoch the leader forgets this replica's position, and so cannot propose it for the ISR
                // again.
                let mut new = Partition { leader_epoch: old.leader_epoch.next(), ..Partition::clone(old) };
                new.disqualify(self.broker.id);
                elect_if_leaderless(&image, id, &mut new);
                draft.update_partition(id, old, new, PartitionChangeCause::Damage(self.broker.id));
                forfeited.push(id);
            }
        }
        Ok(forfeited)
    }
}

/// A broker reports that these replicas are in a directory that has failed. For these partitions, the broker counts as
/// fenced until it registers again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TakeOffline {
    pub broker: BrokerIdAndEpoch,
    pub partitions: Vec<PartitionId>,
}

impl Decision for TakeOffline {
    type Response = ();

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<(), ApiError> {
        let image = draft.image().clone();
        self.broker.find_registration(&image)?;
        let is_newly_offline = |old: &&Arc<Partition>| {
            old.replicas.contains(&self.broker.id) && !old.offline_replicas.contains(&self.broker)
        };
        for id in self.partitions {
            let Some(old) = image.partition(id).filter(is_newly_offline) else { continue };
            // In a new epoch the leader forgets this replica's position, and so cannot propose it for the ISR again.
            let mut new = Partition { leader_epoch: old.leader_epoch.next(), ..Partition::clone(old) };
            new.offline_replicas.push(self.broker);
            remove_unavailable_replicas(&image, &mut new);
            elect_if_leaderless(&image, id, &mut new);
            draft.update_partition(id, old, new, PartitionChangeCause::FailedDirectory(self.broker.id));
        }
        Ok(())
    }
}
