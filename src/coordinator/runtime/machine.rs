//! What a state machine gives the runtime, and what it is given.

use std::time::Duration;

use floodmark_metadata::MetadataImage;
use floodmark_replication::VerificationGuard;
use floodmark_wire::records::TransactionMarker;
use floodmark_wire::{ErrorCode, LeaderEpoch, Malformed, ProducerId, ProducerIdAndEpoch};
use tokio::time::Instant;

/// For a timer whose work the journal has refused.
pub const EXPIRY_RETRY_BACKOFF: Duration = Duration::from_secs(1);

pub trait CoordinatorStateMachine: Clone + Send + Sync + 'static {
    type State: Default + Send + 'static;

    fn replay(&self, state: &mut Self::State, record: ReplayedRecord<'_>) -> Result<(), Malformed>;
    /// For each marker in the log, replayed or new.
    fn end_transaction(&self, _state: &mut Self::State, _marker: TransactionMarker) {}
    /// Called once, after the last replay.
    fn on_loaded(&self, state: &mut Self::State, step: &mut StepContext<'_>);
    fn next_deadline(&self, state: &Self::State) -> Option<Instant>;
    fn expire(&self, state: &mut Self::State, step: &mut StepContext<'_>);
}

pub struct ReplayedRecord<'a> {
    pub key: &'a [u8],
    pub value: Option<&'a [u8]>,
    /// The producer of the transaction that it is part of.
    pub transaction: Option<ProducerId>,
}

/// What a machine is given for one step.
pub struct StepContext<'a> {
    pub now: Instant,
    pub wall_clock_ms: i64,
    pub coordinator_epoch: LeaderEpoch,
    pub image: &'a MetadataImage,
    pub journal: &'a mut dyn CoordinatorJournal,
}

/// A key with its value, or with none to delete it.
pub type CoordinatorRecord = (Vec<u8>, Option<Vec<u8>>);

/// The transaction that a write is part of.
#[derive(Clone, Copy, Debug)]
pub struct TransactionContext {
    pub producer: ProducerIdAndEpoch,
    pub guard: Option<VerificationGuard>,
}

pub trait CoordinatorJournal {
    /// Appends the keys and values as one batch, or none of them. As in Kafka, one that is too large has no code of its own.
    fn append(&mut self, records: &mut dyn Iterator<Item = CoordinatorRecord>) -> Result<(), ErrorCode> {
        self.append_in_transaction(None, records).map_err(|error| match error {
            ErrorCode::MessageTooLarge => ErrorCode::UnknownServerError,
            other => other,
        })
    }

    fn append_in_transaction(
        &mut self,
        within: Option<TransactionContext>,
        records: &mut dyn Iterator<Item = CoordinatorRecord>,
    ) -> Result<(), ErrorCode>;
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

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
