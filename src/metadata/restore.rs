//! Making a backup fit to take the place of metadata that has since gone on without it.

use std::sync::Arc;

use floodmark_wire::{LeaderEpoch, ProducerId};

use crate::{
    BrokerRegistration, BrokerState, MetadataChange, MetadataImage, MetadataRecord, Partition, PartitionChangeCause,
};

/// The start of 2020, in Unix seconds.
const CLOCK_ORIGIN_SECONDS: i64 = 1_577_836_800;
/// Room for a clock that is behind.
const CLOCK_SKEW_SECONDS: u64 = 3600;

/// Sets a counter by the clock, so that it is past all that was issued since a backup, even after an earlier restore
/// of the same one.
#[derive(Clone, Copy)]
pub struct CounterAdvance {
    seconds: u64,
}

impl CounterAdvance {
    pub fn at(now_ms: i64) -> Self {
        Self { seconds: (now_ms / 1000 - CLOCK_ORIGIN_SECONDS).clamp(0, i32::MAX.into()) as u64 }
    }

    /// For a counter that rises by less than `per_second`, in the long run.
    pub fn advance(self, old: u64, per_second: u32) -> u64 {
        let per_second = u64::from(per_second);
        old.min(u64::MAX / 4).max(self.seconds * per_second) + CLOCK_SKEW_SECONDS * per_second
    }
}

impl MetadataImage {
    /// What this says of who holds the committed records may be out of date, so every partition is left to be decided
    /// by comparing all of its logs. `epoch_id` is random, and begins the restored history.
    #[must_use]
    pub fn restored(&self, now_ms: i64, epoch_id: u64) -> Self {
        let leap = CounterAdvance::at(now_ms);
        let mut restored = self.clone();
        restored.version = leap.advance(self.version, 1 << 16);
        restored.restored_at_version = restored.version;
        restored.controller_history = Arc::new(self.controller_history.restored(epoch_id, self.version + 1, now_ms));
        restored.next_producer_id = ProducerId(leap.advance(self.next_producer_id.0 as u64, 1 << 24) as i64);
        for broker in self.registered_brokers() {
            let fenced = BrokerRegistration { state: BrokerState::Fenced, ..BrokerRegistration::clone(broker) };
            restored.apply(&MetadataChange::Put(MetadataRecord::Broker(Arc::new(fenced))));
        }
        for (id, old) in self.partitions() {
            let new = Partition {
                replicas: old.replicas.clone(),
                leader_epoch: LeaderEpoch(leap.advance(old.leader_epoch.0 as u64, 1).try_into().unwrap_or(i32::MAX)),
                last_known_replicas: old.replicas.clone(),
                reassignment: old.reassignment.clone(),
                min_isr: old.min_isr,
                lossy_epoch: old.lossy_epoch,
                cause: PartitionChangeCause::Restore,
                ..Partition::default()
            };
            restored.apply(&MetadataChange::Put(MetadataRecord::Partition(id, Arc::new(new))));
        }
        restored
    }
}
