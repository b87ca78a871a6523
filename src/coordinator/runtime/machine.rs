//! The interface between the coordinator runtime and the state machines that it runs.

use std::time::Duration;

use floodmark_metadata::MetadataImage;
use floodmark_replication::VerificationGuard;
use floodmark_wire::records::TransactionMarker;
use floodmark_wire::{ErrorCode, LeaderEpoch, Malformed, NodeId, ProducerId, ProducerIdAndEpoch};
use tokio::time::Instant;

/// How long to wait before handling a timeout again, after the journal has refused its write.
pub const EXPIRY_RETRY_BACKOFF: Duration = Duration::from_secs(1);

/// The logic of a coordinator. The runtime keeps one `State` for each partition that this broker leads.
pub trait CoordinatorStateMachine: Clone + Send + Sync + 'static {
    type State: Default + Send + 'static;

    /// Applies one record of the log, while the partition is being loaded.
    fn replay(&self, state: &mut Self::State, record: ReplayedRecord<'_>) -> Result<(), Malformed>;
    /// Applies a transaction marker, whether it is being replayed or has just been appended.
    fn end_transaction(&self, _state: &mut Self::State, _marker: TransactionMarker) {}
    /// Called once, after the last record is replayed and before any request is served.
    fn on_loaded(&self, state: &mut Self::State, step: &mut StepContext<'_>);
    /// When [`Self::expire`] must next be called.
    fn next_deadline(&self, state: &Self::State) -> Option<Instant>;
    /// Handles the timeouts that are due.
    fn expire(&self, state: &mut Self::State, step: &mut StepContext<'_>);
}

/// A record that was read from the log. A `value` of `None` is a tombstone.
pub struct ReplayedRecord<'a> {
    pub key: &'a [u8],
    pub value: Option<&'a [u8]>,
    /// The producer whose transaction the record is part of, if any.
    pub transaction: Option<ProducerId>,
}

/// Everything that a state machine gets from outside for one step: a request or a timeout, run under the shard's lock.
pub struct StepContext<'a> {
    pub now: Instant,
    pub wall_clock_ms: i64,
    /// The broker that is the coordinator.
    pub broker_id: NodeId,
    pub coordinator_epoch: LeaderEpoch,
    pub image: &'a MetadataImage,
    pub journal: &'a mut dyn CoordinatorJournal,
}

/// A record to append: a key, with a value or with `None` for a tombstone.
pub type CoordinatorRecord = (Vec<u8>, Option<Vec<u8>>);

/// The transaction that a write is part of.
#[derive(Clone, Copy, Debug)]
pub struct TransactionContext {
    pub producer: ProducerIdAndEpoch,
    pub guard: Option<VerificationGuard>,
}

/// The log that a state machine appends to. An append returns before its records are committed.
pub trait CoordinatorJournal {
    /// Appends all of `records` as one batch, or none of them. As in Kafka, a batch that is too large fails with
    /// UNKNOWN_SERVER_ERROR.
    fn append(&mut self, records: &mut dyn Iterator<Item = CoordinatorRecord>) -> Result<(), ErrorCode> {
        self.append_in_transaction(None, records).map_err(|error| match error {
            ErrorCode::MessageTooLarge => ErrorCode::UnknownServerError,
            other => other,
        })
    }

    /// Like [`Self::append`], as part of `transaction` if there is one. A batch that is too large fails with
    /// MESSAGE_TOO_LARGE.
    fn append_in_transaction(
        &mut self,
        transaction: Option<TransactionContext>,
        records: &mut dyn Iterator<Item = CoordinatorRecord>,
    ) -> Result<(), ErrorCode>;
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// A journal in memory, which refuses writes while `is_down`.
    #[derive(Default)]
    pub struct TestJournal {
        pub records: Vec<CoordinatorRecord>,
        pub is_down: bool,
    }

    impl CoordinatorJournal for TestJournal {
        fn append_in_transaction(
            &mut self,
            _: Option<TransactionContext>,
            records: &mut dyn Iterator<Item = CoordinatorRecord>,
        ) -> Result<(), ErrorCode> {
            let records = Vec::from_iter(records);
            if self.is_down && !records.is_empty() {
                return Err(ErrorCode::CoordinatorNotAvailable);
            }
            self.records.extend(records);
            Ok(())
        }
    }
}
