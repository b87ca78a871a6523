//! A queue's unfinished records, in offset order.
//!
//! A finished record stays in the list as a placeholder until those make up half of it. So every change happens in
//! place, and the list's length does not depend on how far apart the unfinished records lie.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use floodmark_coordinator::{DeadLetterCause, StoredRecordState};
use floodmark_wire::Offset;
use tokio::time::Instant;

use super::{ALL_OFFSETS, KeyHash};

/// How far a search walks from where the last one has ended, before it searches the whole list.
const NEARBY_RECORDS: usize = 64;
/// A list of this capacity is not worth shrinking.
const SMALL_CAPACITY: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RecordState {
    Available,
    BackingOff {
        until: Instant,
    },
    /// An earlier record with the same key is unfinished, or the keys have not been read this far yet.
    BehindKey,
    Acquired(Arc<Lock>),
    /// Given up, and not yet in the dead-letter topic.
    DeadLetter(DeadLetterCause),
    Finished,
}

/// The lock that a member has on the records of one fetch or one renewal.
#[derive(Debug, PartialEq, Eq)]
pub struct Lock {
    pub member: Arc<str>,
    pub until: Instant,
}

#[derive(Clone, Debug)]
pub struct Record {
    pub offset: Offset,
    pub state: RecordState,
    pub delivery_count: i16,
    /// How many records were first delivered together with this one.
    pub first_delivery_size: u32,
    /// Set once the record is in the chain of its key.
    pub key: Option<KeyHash>,
}

/// How many records are in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RecordCounts {
    pub available: i64,
    pub backing_off: i64,
    pub behind_key: i64,
    pub acquired: i64,
    pub dead_letters: i64,
}

#[derive(Default)]
pub struct Records {
    /// Its first record is never a placeholder.
    list: VecDeque<Record>,
    summary: Summary,
    /// Where in the list the last search has ended. The next one usually ends a little further on.
    last_found: Cell<usize>,
}

/// What is known of all the records without looking at them.
#[derive(Default)]
struct Summary {
    counts: RecordCounts,
    first_available: Option<Offset>,
    /// No lock or back-off ends before this.
    earliest_deadline: Option<Instant>,
}

impl RecordState {
    /// Whether the record is still to be delivered, and nobody holds it.
    pub fn awaits_delivery(&self) -> bool {
        matches!(self, Self::Available | Self::BackingOff { .. } | Self::BehindKey)
    }

    pub fn is_held_by(&self, member: &str) -> bool {
        matches!(self, Self::Acquired(lock) if *lock.member == *member)
    }

    /// When the record's lock or back-off ends.
    pub fn deadline(&self) -> Option<Instant> {
        match self {
            Self::BackingOff { until } => Some(*until),
            Self::Acquired(lock) => Some(lock.until),
            _ => None,
        }
    }
}

impl Record {
    pub fn undelivered(offset: Offset, state: RecordState, key: Option<KeyHash>) -> Self {
        Self { offset, state, delivery_count: 0, first_delivery_size: 0, key }
    }

    pub fn is_available(&self) -> bool {
        matches!(self.state, RecordState::Available)
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.state, RecordState::Finished)
    }

    /// What a new leader is to know of the record.
    pub fn stored_state(&self) -> StoredRecordState {
        let delivery_count = self.delivery_count;
        match self.state {
            RecordState::Finished => StoredRecordState::Finished,
            RecordState::DeadLetter(cause) => StoredRecordState::DeadLetter { delivery_count, cause },
            // A delivery that a failover cuts short does not count against the record.
            RecordState::Acquired(_) => StoredRecordState::Deliverable { delivery_count: delivery_count - 1 },
            _ => StoredRecordState::Deliverable { delivery_count },
        }
    }
}

impl RecordCounts {
    /// The unfinished records that no consumer holds.
    pub fn waiting(&self) -> i64 {
        self.available + self.backing_off + self.behind_key + self.dead_letters
    }

    fn add(&mut self, state: &RecordState, count: i64) {
        match state {
            RecordState::Available => self.available += count,
            RecordState::BackingOff { .. } => self.backing_off += count,
            RecordState::BehindKey => self.behind_key += count,
            RecordState::Acquired(_) => self.acquired += count,
            RecordState::DeadLetter(_) => self.dead_letters += count,
            RecordState::Finished => {}
        }
    }
}

impl Summary {
    fn add(&mut self, record: &Record) {
        self.counts.add(&record.state, 1);
        if record.is_available() && self.first_available.is_none_or(|first| record.offset < first) {
            self.first_available = Some(record.offset);
        }
        if let Some(deadline) = record.state.deadline()
            && self.earliest_deadline.is_none_or(|earliest| deadline < earliest)
        {
            self.earliest_deadline = Some(deadline);
        }
    }
}

impl Records {
    pub fn counts(&self) -> RecordCounts {
        self.summary.counts
    }

    /// The unfinished records among `offsets`, in order.
    pub fn within(&self, offsets: &Range<Offset>) -> impl Iterator<Item = &Record> + use<'_> {
        let end = offsets.end;
        let from_start = self.list.range(self.position_of(offsets.start)..);
        from_start.take_while(move |record| record.offset < end).filter(|record| !record.is_finished())
    }

    pub fn first_offset(&self) -> Option<Offset> {
        self.list.front().map(|record| record.offset)
    }

    pub fn first_available(&self) -> Option<Offset> {
        self.summary.first_available
    }

    /// No lock or back-off ends before this time. It can be too early, until [`Self::forget_deadlines`] is called.
    pub fn earliest_deadline(&self) -> Option<Instant> {
        self.summary.earliest_deadline
    }

    /// The caller must then pass all the records through [`Self::change`], which finds their earliest deadline.
    pub fn forget_deadlines(&mut self) {
        self.summary.earliest_deadline = None;
    }

    /// Adds an unfinished record after all the others.
    pub fn push(&mut self, record: Record) {
        self.summary.add(&record);
        self.list.push_back(record);
    }

    /// Runs `change` on each unfinished record among `offsets`.
    pub fn change(&mut self, offsets: &Range<Offset>, mut change: impl FnMut(&mut Record)) {
        let from_start = self.list.range_mut(self.position_of(offsets.start)..);
        for record in from_start.take_while(|record| record.offset < offsets.end).filter(|record| !record.is_finished())
        {
            self.summary.counts.add(&record.state, -1);
            change(record);
            self.summary.add(record);
        }
        if let Some(first) = self.summary.first_available.filter(|first| offsets.contains(first)) {
            let has_any = self.summary.counts.available > 0;
            let later =
                self.within(&(first..ALL_OFFSETS.end)).take_while(|_| has_any).find(|record| record.is_available());
            self.summary.first_available = later.map(|record| record.offset);
        }
        self.drop_placeholders();
    }

    fn drop_placeholders(&mut self) {
        while self.list.pop_front_if(|record| record.is_finished()).is_some() {}
        let unfinished = (self.summary.counts.waiting() + self.summary.counts.acquired) as usize;
        if self.list.len() > 2 * unfinished {
            self.list.retain(|record| !record.is_finished());
        }
        if self.list.capacity() > SMALL_CAPACITY.max(8 * self.list.len()) {
            self.list.shrink_to(2 * self.list.len());
        }
    }

    /// How many records of the list come before `offset`.
    fn position_of(&self, offset: Offset) -> usize {
        let from = self.last_found.get();
        let is_ahead = self.list.get(from).is_some_and(|record| record.offset <= offset);
        let find_nearby = || self.list.range(from..).take(NEARBY_RECORDS).position(|record| record.offset >= offset);
        let nearby = is_ahead.then(find_nearby).flatten().map(|distance| from + distance);
        let position = nearby.unwrap_or_else(|| self.list.partition_point(|record| record.offset < offset));
        self.last_found.set(position);
        position
    }
}
