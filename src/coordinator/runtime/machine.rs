//! What a state machine gives the runtime, and what it is given.

use std::time::Duration;

use floodmark_metadata::Image;
use floodmark_replication::Warrant;
use floodmark_wire::records::Marker;
use floodmark_wire::{ErrorCode, LeaderEpoch, Malformed, ProducerId, ProducerLife};
use tokio::time::Instant;

/// For a timer whose work the journal has refused.
pub const EXPIRY_RETRY_PAUSE: Duration = Duration::from_secs(1);

pub trait Machine: Clone + Send + Sync + 'static {
    type State: Default + Send + 'static;

    fn replay(&self, state: &mut Self::State, record: Replayed<'_>) -> Result<(), Malformed>;
    /// For each marker in the log, replayed or new.
    fn end_transaction(&self, _state: &mut Self::State, _marker: Marker) {}
    /// Called once, after the last replay.
    fn start(&self, state: &mut Self::State, step: &mut Step<'_>);
    fn next_deadline(&self, state: &Self::State) -> Option<Instant>;
    fn expire(&self, state: &mut Self::State, step: &mut Step<'_>);
}

pub struct Replayed<'a> {
    pub key: &'a [u8],
    pub value: Option<&'a [u8]>,
    /// The producer of the transaction that it is part of.
    pub transaction: Option<ProducerId>,
}

/// What a machine is given for one step.
pub struct Step<'a> {
    pub now: Instant,
    pub wall_clock_ms: i64,
    pub epoch: LeaderEpoch,
    pub image: &'a Image,
    pub journal: &'a mut dyn Journal,
}

/// A key with its value, or with none to delete it.
pub type Entry = (Vec<u8>, Option<Vec<u8>>);

/// The transaction that a write is part of.
#[derive(Clone, Copy, Debug)]
pub struct Within {
    pub producer: ProducerLife,
    pub warrant: Option<Warrant>,
}

pub trait Journal {
    /// Appends the keys and values as one batch, or none of them. As in Kafka, one that is too large has no code of its own.
    fn append(&mut self, records: &mut dyn Iterator<Item = Entry>) -> Result<(), ErrorCode> {
        self.append_within(None, records).map_err(|error| match error {
            ErrorCode::MessageTooLarge => ErrorCode::UnknownServerError,
            other => other,
        })
    }

    fn append_within(
        &mut self,
        within: Option<Within>,
        records: &mut dyn Iterator<Item = Entry>,
    ) -> Result<(), ErrorCode>;
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    #[derive(Default)]
    pub struct Log {
        pub records: Vec<Entry>,
        pub is_down: bool,
    }

    impl Journal for Log {
        fn append_within(
            &mut self,
            _: Option<Within>,
            records: &mut dyn Iterator<Item = Entry>,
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
