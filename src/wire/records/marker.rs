//! The control record that ends a transaction in one partition.

use serde::{Deserialize, Serialize};

use super::header::{CONTROL, TRANSACTIONAL};
use super::{Batch, BatchBuilder, BatchProducer};
use crate::{Cursor, LeaderEpoch, ProducerIdAndEpoch};

const VERSION: [u8; 2] = [0, 0];
const MAX_MARKER_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TransactionResult {
    Abort = 0,
    Commit = 1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TransactionMarker {
    pub producer: ProducerIdAndEpoch,
    pub result: TransactionResult,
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
    pub fn marker(&self) -> Option<TransactionMarker> {
        let producer = self.header().producer.filter(|_| self.header().is_control())?.id_and_epoch();
        let records = self.records(MAX_MARKER_BYTES).ok()?;
        let record = records.iter().next()?.ok()?;
        let [mut key, mut value] = [record.key?, record.value?].map(|field| Cursor(field.get(2..).unwrap_or_default()));
        let verdict =
            *[TransactionResult::Abort, TransactionResult::Commit].get(usize::try_from(key.i16().ok()?).ok()?)?;
        Some(TransactionMarker { producer, result: verdict, coordinator_epoch: LeaderEpoch(value.i32().ok()?) })
    }
}
