//! Preparing a backup to replace metadata that has moved on since the backup was taken.
//!
//! The lost quorum may have issued versions, leader epochs and producer ids that the backup does not know of. So each
//! of those counters is set by the wall clock, to a value beyond any that could have been issued.

use std::sync::Arc;

use floodmark_wire::{LeaderEpoch, ProducerId};

use crate::{
    BrokerRegistration, BrokerState, MetadataChange, MetadataImage, MetadataRecord, Partition, PartitionChangeCause,
};

/// The start of 2020, in Unix seconds.
const CLOCK_ORIGIN_SECONDS: i64 = 1_577_836_800;
/// A margin for a clock that is behind.
const CLOCK_SKEW_SECONDS: u64 = 3600;

/// Sets a counter by the wall clock, so that it is past every value issued since a backup was taken, even after an
/// earlier restore of the same backup.
#[derive(Clone, Copy)]
pub struct CounterAdvance {
    seconds: u64,
}

impl CounterAdvance {
    pub fn at(now_ms: i64) -> Self {
        Self { seconds: (now_ms / 1000 - CLOCK_ORIGIN_SECONDS).clamp(0, i32::MAX.into()) as u64 }
    }

    /// The new value of a counter that was `old` in the backup, and in the long run rises by less than `per_second`.
    pub fn advance(self, old: u64, per_second: u32) -> u64 {
        let per_second = u64::from(per_second);
        old.min(u64::MAX / 4).max(self.seconds * per_second) + CLOCK_SKEW_SECONDS * per_second
    }
}

impl MetadataImage {
    /// This image as it is restored at `now_ms`. `epoch_id` is random, and begins the restored history.
    ///
    /// The backup may be wrong about which replicas hold the committed records. So every broker is fenced, and every
    /// partition is left without a leader, to be decided by comparing all of its logs.
    #[must_use]
    pub fn restored(&self, now_ms: i64, epoch_id: u64) -> Self {
        let counters = CounterAdvance::at(now_ms);
        let mut restored = self.clone();
        restored.version = counters.advance(self.version, 1 << 16);
        restored.restored_at_version = restored.version;
        restored.controller_history = Arc::new(self.controller_history.restored(epoch_id, self.version + 1, now_ms));
        restored.next_producer_id = ProducerId(counters.advance(self.next_producer_id.0 as u64, 1 << 24) as i64);
        for broker in self.registered_brokers() {
            let fenced = BrokerRegistration { state: BrokerState::Fenced, ..BrokerRegistration::clone(broker) };
            restored.apply(&MetadataChange::Put(MetadataRecord::Broker(Arc::new(fenced))));
        }
        for (id, old) in self.partitions() {
            let new = Partition {
                replicas: old.replicas.clone(),
                leader_epoch: LeaderEpoch(
                    counters.advance(old.leader_epoch.0 as u64, 1).try_into().unwrap_or(i32::MAX),
                ),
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
