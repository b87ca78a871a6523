//! What a session sends to its follower.

use floodmark_host::Payload;
use floodmark_storage::FetchedRecords;
use floodmark_wire::{EpochEnd, PartitionId};

use super::FetchStream;
use crate::protocol::{LeaderUpdate, LogMismatch, PartitionFetchResult, PartitionResponse};
use crate::throttle::ThrottledSides;

/// What a stream sends next.
pub enum Reply {
    Records {
        update: LeaderUpdate,
        fetched: FetchedRecords,
        /// The throttles that the records count against.
        throttled: ThrottledSides,
        /// Whether they are bulk work (see `bulk_pacer.rs`).
        is_paced: bool,
    },
    /// The log that ended here cannot be continued.
    Mismatch(EpochEnd, LogMismatch),
}

/// A response to a follower, while it is being built.
#[derive(Default)]
pub struct ResponseParts {
    pub partitions: Vec<PartitionResponse>,
    /// The records of each of `partitions`, in the same order.
    pub records: Payload,
    /// The size of the log start snapshots among `partitions`.
    snapshot_bytes: usize,
}

impl ResponseParts {
    pub fn add(&mut self, partition: PartitionId, stream: &FetchStream, result: PartitionFetchResult) {
        if let PartitionFetchResult::Mismatch { mismatch: LogMismatch::StartsAt(snapshot), .. } = &result {
            self.snapshot_bytes += snapshot.size_bytes();
        }
        self.partitions.push(PartitionResponse { partition, stream: stream.id, result });
    }

    /// The size of the records and snapshots so far.
    pub fn size_bytes(&self) -> usize {
        self.records.len() + self.snapshot_bytes
    }
}
