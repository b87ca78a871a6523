//! How far a share group has got in one partition, in the form in which it is stored and sent between brokers.
//!
//! These types are stored in Floodmark's positional encoding, so they must never change.

use std::ops::Range;

use bytes::Bytes;
use floodmark_wire::{Cursor, LeaderEpoch, Malformed, Offset, PutExt};
use serde::{Deserialize, Serialize};

/// More unfinished records than any settings let a leader keep track of.
const MAX_UNFINISHED_RECORDS: i64 = 200_000;

// A run starts with a varint that has its length, and one of these tags in its lowest bits.
const TAG_BITS: u32 = 2;
const FINISHED_TAG: u64 = 0;
const UNDELIVERED_TAG: u64 = 1;
/// A varint with the delivery count follows.
const DELIVERED_TAG: u64 = 2;
/// A varint follows that has the delivery count, and in its lowest bit whether the records were exhausted.
const DEAD_LETTER_TAG: u64 = 3;

/// What must survive a change of the partition's leader. Locks do not, so a record in flight is stored as it was before
/// that delivery.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeliveryState {
    /// Every record before this offset is finished.
    pub start_offset: Offset,
    /// Runs of offsets in the same state, from `start_offset` on and without holes. The records after the last run have
    /// never been delivered. Order by key makes thousands of runs, so they stay packed wherever they are only passed on.
    runs: Bytes,
    /// The epoch of the leader that has written this state. `None` if an operator has set the start offset.
    pub leader_epoch: Option<LeaderEpoch>,
    pub totals: DeliveryTotals,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

    /// Builds a state from the unfinished records in order. All other offsets before `end_offset` are finished.
    pub fn from_unfinished(
        unfinished: impl Iterator<Item = (Range<Offset>, StoredRecordState)>,
        end_offset: Offset,
    ) -> Self {
        let mut unfinished = unfinished.peekable();
        let start_offset = unfinished.peek().map_or(end_offset, |(offsets, _)| offsets.start);
        let mut runs = Vec::new();
        let mut covered_end = start_offset;
        while let Some((mut offsets, state)) = unfinished.next() {
            while let Some((next, _)) = unfinished.next_if(|next| next.0.start == offsets.end && next.1 == state) {
                offsets.end = next.end;
            }
            put_run(&mut runs, offsets.start - covered_end, StoredRecordState::Finished);
            if offsets.end < end_offset || state != (StoredRecordState::Deliverable { delivery_count: 0 }) {
                put_run(&mut runs, offsets.end - offsets.start, state);
            }
            covered_end = offsets.end;
        }
        put_run(&mut runs, end_offset - covered_end, StoredRecordState::Finished);
        Self { start_offset, runs: runs.into(), ..Self::default() }
    }

    /// Each run's offsets and state, in order.
    pub fn ranges(&self) -> impl Iterator<Item = (Range<Offset>, StoredRecordState)> {
        let mut runs = Cursor(&self.runs);
        let mut next = self.start_offset;
        // The runs were checked when they were read from the log, so an error here only marks their end.
        std::iter::from_fn(move || {
            let (len, state) = read_run(&mut runs).ok()?;
            let first = next;
            next = first + len;
            Some((first..next, state))
        })
    }

    /// About how many bytes the state takes when it is stored.
    pub fn size(&self) -> usize {
        self.runs.len()
    }

    /// Checks a state that was read from the log.
    pub(super) fn check(&self) -> Result<(), Malformed> {
        let mut runs = Cursor(&self.runs);
        let mut unfinished: i64 = 0;
        while runs.remaining() > 0 {
            let (len, state) = read_run(&mut runs)?;
            if state != StoredRecordState::Finished {
                unfinished = unfinished.saturating_add(len);
            }
        }
        if unfinished > MAX_UNFINISHED_RECORDS {
            return Err(Malformed::new(format!("a delivery state has {unfinished} unfinished records")));
        }
        Ok(())
    }

    /// Forgets what is known of the offsets from `end` on.
    #[must_use]
    pub fn truncated(&self, end: Offset) -> Self {
        let mut runs = Vec::new();
        for (offsets, state) in self.ranges() {
            put_run(&mut runs, offsets.end.min(end) - offsets.start, state);
        }
        Self { start_offset: self.start_offset.min(end), runs: runs.into(), ..*self }
    }

    #[must_use]
    pub fn written_in(self, leader_epoch: LeaderEpoch) -> Self {
        Self { leader_epoch: Some(leader_epoch), ..self }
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

/// Writes nothing for a run without offsets.
fn put_run(runs: &mut Vec<u8>, len: i64, state: StoredRecordState) {
    if len <= 0 {
        return;
    }
    let (tag, detail) = match state {
        StoredRecordState::Finished => (FINISHED_TAG, None),
        StoredRecordState::Deliverable { delivery_count: 0 } => (UNDELIVERED_TAG, None),
        StoredRecordState::Deliverable { delivery_count } => (DELIVERED_TAG, Some(delivery_count as u64)),
        StoredRecordState::DeadLetter { delivery_count, cause } => {
            (DEAD_LETTER_TAG, Some((delivery_count as u64) << 1 | u64::from(cause == DeadLetterCause::Exhausted)))
        }
    };
    runs.put_unsigned_varint((len as u64) << TAG_BITS | tag);
    if let Some(detail) = detail {
        runs.put_unsigned_varint(detail);
    }
}

fn read_run(runs: &mut Cursor<'_>) -> Result<(i64, StoredRecordState), Malformed> {
    let as_count = |count: u32| i16::try_from(count).map_err(Malformed::from_error);
    let head = runs.unsigned_varlong()?;
    let state = match head % (1 << TAG_BITS) {
        FINISHED_TAG => StoredRecordState::Finished,
        UNDELIVERED_TAG => StoredRecordState::Deliverable { delivery_count: 0 },
        DELIVERED_TAG => StoredRecordState::Deliverable { delivery_count: as_count(runs.unsigned_varint()?)? },
        _ => {
            let detail = runs.unsigned_varint()?;
            let cause = if detail % 2 == 1 { DeadLetterCause::Exhausted } else { DeadLetterCause::Rejected };
            StoredRecordState::DeadLetter { delivery_count: as_count(detail >> 1)?, cause }
        }
    };
    Ok(((head >> TAG_BITS) as i64, state))
}

#[cfg(test)]
mod tests {
    use floodmark_wire::native;

    use super::*;

    fn example() -> DeliveryState {
        let unfinished = [
            (10..11, StoredRecordState::Deliverable { delivery_count: 1 }),
            (11..12, StoredRecordState::Deliverable { delivery_count: 1 }),
            (17..18, StoredRecordState::DeadLetter { delivery_count: 3, cause: DeadLetterCause::Exhausted }),
            (18..20, StoredRecordState::Deliverable { delivery_count: 0 }),
        ];
        let unfinished = unfinished.into_iter().map(|(range, state)| (Offset(range.start)..Offset(range.end), state));
        let mut state = DeliveryState::from_unfinished(unfinished, Offset(20)).written_in(LeaderEpoch(4));
        state.totals = DeliveryTotals { redelivered: 6, dead: 7 };
        state
    }

    #[test]
    fn the_encoding_never_changes() {
        assert_eq!(native::encode(&example()), [20, 5, 10, 1, 20, 7, 7, 1, 8, 6, 7]);
    }

    #[test]
    fn runs_that_are_cut_off_or_absurd_are_refused() {
        let check = |runs: &'static [u8]| DeliveryState { runs: runs.into(), ..example() }.check();
        assert!(example().check().is_ok() && check(&[10]).is_err() && check(&[0xfd, 0xff, 0xff, 0x7f]).is_err());
    }

    #[test]
    fn lag_leaves_out_what_is_finished_or_deleted() {
        let lag = |start, end| example().count_unfinished(Offset(start)..Offset(end));
        assert_eq!([lag(0, 20), lag(11, 20), lag(14, 20), lag(0, 13), lag(0, 5)], [5, 4, 3, 2, 0]);
    }
}
