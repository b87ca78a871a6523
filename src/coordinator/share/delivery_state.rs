//! How far a share group has got in one partition, in the form in which it is stored and sent between brokers.
//!
//! These types are stored in Floodmark's positional encoding, so they must never change.

use std::ops::Range;

use floodmark_wire::{LeaderEpoch, Offset};
use serde::{Deserialize, Serialize};

/// What must survive a change of the partition's leader. Locks do not, so a record in flight is stored as it was before
/// that delivery.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeliveryState {
    /// Every record before this offset is finished.
    pub start_offset: Offset,
    /// The offsets from `start_offset` on, without holes. The records after the last run have never been delivered.
    pub runs: Vec<StoredRun>,
    /// The epoch of the leader that has written this state. `None` if an operator has set the start offset.
    pub leader_epoch: Option<LeaderEpoch>,
    pub totals: DeliveryTotals,
}

/// Consecutive offsets that are in the same state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredRun {
    pub len: u64,
    pub state: StoredRecordState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StoredRecordState {
    /// Accepted, given up, or no record at all. Kafka calls that acknowledged or archived.
    Finished,
    Deliverable {
        delivery_count: i16,
    },
    /// Given up, and not yet in the dead-letter topic. Kafka calls that archiving.
    DeadLetter {
        delivery_count: i16,
        cause: DeadLetterCause,
    },
}

/// Why a record was given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeadLetterCause {
    Rejected,
    /// It has been delivered `share.delivery.count.limit` times.
    Exhausted,
}

/// Counts since the group began in the partition, or its start offset was last set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeliveryTotals {
    /// The deliveries that were not their record's first.
    pub redelivered: u64,
    /// The records that were rejected or exhausted, whether or not the group has a dead-letter topic.
    pub dead: u64,
}

impl DeliveryState {
    pub fn starting_at(start_offset: Offset) -> Self {
        Self { start_offset, ..Self::default() }
    }

    /// Each run's offsets and state, in order.
    pub fn ranges(&self) -> impl Iterator<Item = (Range<Offset>, StoredRecordState)> {
        self.runs.iter().scan(self.start_offset, |next, run| {
            let first = *next;
            *next = Offset(first.0.saturating_add_unsigned(run.len));
            Some((first..*next, run.state))
        })
    }

    /// Adds the next `len` offsets.
    pub fn push(&mut self, len: i64, state: StoredRecordState) {
        match self.runs.last_mut() {
            _ if len <= 0 => {}
            Some(last) if last.state == state => last.len += len as u64,
            _ => self.runs.push(StoredRun { len: len as u64, state }),
        }
    }

    /// Forgets what is known of the offsets from `end` on.
    #[must_use]
    pub fn truncated(&self, end: Offset) -> Self {
        let mut kept = Self { start_offset: self.start_offset.min(end), runs: Vec::new(), ..*self };
        for (offsets, state) in self.ranges() {
            kept.push(offsets.end.min(end) - offsets.start, state);
        }
        kept
    }

    /// How many of the offsets in `log` are not finished. This is the group's lag.
    pub fn count_unfinished(&self, log: Range<Offset>) -> i64 {
        let count_in_log = |offsets: Range<Offset>| (offsets.end.min(log.end) - offsets.start.max(log.start)).max(0);
        let finished = self.ranges().filter(|(_, state)| *state == StoredRecordState::Finished);
        count_in_log(self.start_offset..log.end) - finished.map(|(offsets, _)| count_in_log(offsets)).sum::<i64>()
    }

    /// How many records wait to be written to the dead-letter topic.
    pub fn count_dead_letters(&self) -> i64 {
        let dead_letters = self.ranges().filter(|(_, state)| matches!(state, StoredRecordState::DeadLetter { .. }));
        dead_letters.map(|(offsets, _)| offsets.end - offsets.start).sum()
    }
}

#[cfg(test)]
mod tests {
    use floodmark_wire::native;

    use super::*;

    fn example() -> DeliveryState {
        let mut state = DeliveryState::starting_at(Offset(10));
        state.push(2, StoredRecordState::Deliverable { delivery_count: 1 });
        state.push(5, StoredRecordState::Finished);
        state.push(1, StoredRecordState::DeadLetter { delivery_count: 3, cause: DeadLetterCause::Exhausted });
        state.leader_epoch = Some(LeaderEpoch(4));
        state.totals = DeliveryTotals { redelivered: 6, dead: 7 };
        state
    }

    #[test]
    fn the_encoding_never_changes() {
        assert_eq!(native::encode(&example()), [20, 3, 2, 1, 2, 5, 0, 1, 2, 6, 1, 1, 8, 6, 7]);
    }

    #[test]
    fn lag_leaves_out_what_is_finished_or_deleted() {
        let lag = |start, end| example().count_unfinished(Offset(start)..Offset(end));
        assert_eq!([lag(0, 20), lag(11, 20), lag(14, 20), lag(0, 13), lag(0, 5)], [5, 4, 3, 2, 0]);
    }
}
