//! Where a replica stands, for people to see.

use std::path::PathBuf;
use std::time::Duration;

use floodmark_wire::{LeaderEpoch, Offset};
use serde::{Deserialize, Serialize};

use super::Replica;
use crate::DamagedLog;

const MAX_EPOCHS: usize = 16;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Extent {
    pub start: Offset,
    pub high_watermark: Offset,
    pub end: Offset,
    pub bytes: u64,
    /// Where the last few leader epochs begin.
    pub epochs: Vec<(LeaderEpoch, Offset)>,
}

/// One replica's part of a [`StorageReport`](crate::StorageReport).
pub(crate) struct ReplicaReport {
    pub damage: Option<DamagedLog>,
    pub kept_files: Vec<PathBuf>,
    pub unsynced_for: Option<Duration>,
}

impl Replica {
    pub(crate) fn storage_report(&self) -> ReplicaReport {
        let state = self.state.lock();
        let is_offline = self.shared.store.is_offline(&state.log);
        ReplicaReport {
            damage: state.damage.map(|_| DamagedLog { name: self.name.clone(), range: state.log.first_damage() }),
            kept_files: state.log.kept_files().collect(),
            unsynced_for: state.unsynced_since.filter(|_| !is_offline).map(|since| since.elapsed()),
        }
    }

    pub fn extent(&self) -> Extent {
        let state = self.state.lock();
        let (log, epochs) = (&state.log, state.log.epoch_starts());
        Extent {
            start: log.start_offset(),
            high_watermark: state.high_watermark,
            end: log.end_offset(),
            bytes: log.size_bytes(),
            epochs: epochs[epochs.len().saturating_sub(MAX_EPOCHS)..].to_vec(),
        }
    }

    pub(crate) fn size_bytes(&self) -> u64 {
        self.state.lock().log.size_bytes()
    }

    pub fn high_watermark(&self) -> Offset {
        self.state.lock().high_watermark
    }
}
