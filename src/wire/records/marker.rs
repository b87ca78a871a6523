//! The control record that ends a transaction in one partition.

use serde::{Deserialize, Serialize};

use super::header::{CONTROL, TRANSACTIONAL};
use super::{Batch, BatchBuilder, BatchProducer};
use crate::{Cursor, LeaderEpoch, ProducerIdAndEpoch};

/// The version field that begins both the key and the value of a control record.
const VERSION: [u8; 2] = [0, 0];
const MAX_MARKER_BYTES: usize = 1024;

/// How a transaction ended, numbered as in the control record's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TransactionResult {
    Abort = 0,
    Commit = 1,
}

/// The contents of a commit or abort marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TransactionMarker {
    pub producer: ProducerIdAndEpoch,
    pub result: TransactionResult,
    /// The leader epoch of the coordinator's partition of `__transaction_state`.
    pub coordinator_epoch: LeaderEpoch,
}

impl TransactionResult {
    pub fn new(is_commit: bool) -> Self {
        if is_commit { Self::Commit } else { Self::Abort }
    }
}

impl TransactionMarker {
    pub fn to_batch(self, now_ms: i64) -> Batch {
        let key = [VERSION, (self.result as i16).to_be_bytes()].concat();
        let value = [&VERSION[..], &self.coordinator_epoch.0.to_be_bytes()].concat();
        let mut builder = BatchBuilder::default();
        builder.push(now_ms, Some(&key), Some(&value));
        builder.finish_with(TRANSACTIONAL | CONTROL, Some(BatchProducer::without_sequence(self.producer)))
    }
}

impl Batch {
    /// Parses this batch as a transaction marker. Returns `None` if it is not a control batch, or not a valid marker.
    pub fn marker(&self) -> Option<TransactionMarker> {
        let producer = self.header().producer.filter(|_| self.header().is_control())?.id_and_epoch();
        let records = self.records(MAX_MARKER_BYTES).ok()?;
        let record = records.iter().next()?.ok()?;
        let [mut key, mut value] =
            [record.key?, record.value?].map(|field| Cursor(field.get(VERSION.len()..).unwrap_or_default()));
        let result = match key.i16().ok()? {
            0 => TransactionResult::Abort,
            1 => TransactionResult::Commit,
            _ => return None,
        };
        Some(TransactionMarker { producer, result, coordinator_epoch: LeaderEpoch(value.i32().ok()?) })
    }
}
