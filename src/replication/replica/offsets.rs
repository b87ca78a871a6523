//! Read-only reports of a replica's offsets and storage, for the console, health checks and metrics.

use std::path::PathBuf;
use std::time::Duration;

use floodmark_wire::{LeaderEpoch, Offset};
use serde::{Deserialize, Serialize};

use super::Replica;
use crate::DamagedLog;

/// How many of the newest leader epochs a [`LogOffsets`] lists.
const MAX_EPOCHS: usize = 16;

/// A snapshot of one replica's offsets and size.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogOffsets {
    pub start: Offset,
    pub high_watermark: Offset,
    pub end: Offset,
    pub bytes: u64,
    /// The last few leader epochs, each with its first offset.
    pub epochs: Vec<(LeaderEpoch, Offset)>,
}

/// One replica's part of a [`StorageReport`](crate::StorageReport).
pub(crate) struct ReplicaStorageReport {
    pub damage: Option<DamagedLog>,
    pub quarantined_files: Vec<PathBuf>,
    pub unflushed_for: Option<Duration>,
}

impl Replica {
    pub(crate) fn storage_report(&self) -> ReplicaStorageReport {
        let state = self.state.lock();
        let is_offline = self.context.store.is_offline(&state.log);
        ReplicaStorageReport {
            damage: state.damage.map(|_| DamagedLog { name: self.name.clone(), range: state.log.first_damage() }),
            quarantined_files: state.log.quarantined_files().collect(),
            unflushed_for: state.unflushed_since.filter(|_| !is_offline).map(|since| since.elapsed()),
        }
    }

    pub fn log_offsets(&self) -> LogOffsets {
        let state = self.state.lock();
        let log = &state.log;
        let epochs = log.epoch_starts();
        LogOffsets {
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
