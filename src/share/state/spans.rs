//! A queue's unfinished records, kept as spans of consecutive offsets that are in the same state.
//!
//! A finished record is simply absent. So the cost of an operation depends on how many spans it touches, and not on how
//! many records they have or how far apart they lie.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use floodmark_coordinator::DeadLetterCause;
use floodmark_wire::Offset;
use tokio::time::Instant;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RecordState {
    Available,
    BackingOff {
        until: Instant,
    },
    /// An earlier record with the same key is unfinished, or the keys have not been read this far yet.
    BehindKey,
    Acquired {
        member: Arc<str>,
        until: Instant,
    },
    /// Given up, and not yet in the dead-letter topic.
    DeadLetter(DeadLetterCause),
}

#[derive(Clone, Debug)]
pub struct Span {
    pub offsets: Range<Offset>,
    pub state: RecordState,
    pub delivery_count: i16,
    /// How many records were first delivered together with these. Zero before that delivery.
    pub first_delivery_size: i64,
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

/// Spans that do not overlap, with indexes that are always in step with them.
#[derive(Default)]
pub struct Spans {
    by_first_offset: BTreeMap<Offset, Span>,
    /// The first offset of each available span.
    available: BTreeSet<Offset>,
    /// The end of each lock and back-off, with its span's first offset.
    deadlines: BTreeSet<(Instant, Offset)>,
    counts: RecordCounts,
}

impl RecordState {
    /// Whether the record is still to be delivered, and nobody holds it.
    pub fn awaits_delivery(&self) -> bool {
        matches!(self, Self::Available | Self::BackingOff { .. } | Self::BehindKey)
    }

    pub fn is_held_by(&self, holder: &str) -> bool {
        matches!(self, Self::Acquired { member, .. } if **member == *holder)
    }

    pub fn is_dead_letter(&self) -> bool {
        matches!(self, Self::DeadLetter(_))
    }

    fn deadline(&self) -> Option<Instant> {
        match self {
            Self::BackingOff { until } | Self::Acquired { until, .. } => Some(*until),
            _ => None,
        }
    }
}

impl Span {
    pub fn undelivered(offsets: Range<Offset>, state: RecordState) -> Self {
        Self { offsets, state, delivery_count: 0, first_delivery_size: 0 }
    }

    pub fn len(&self) -> i64 {
        self.offsets.end - self.offsets.start
    }

    /// Those of the span's offsets that are within `bounds`.
    pub fn offsets_within(&self, bounds: &Range<Offset>) -> Range<Offset> {
        self.offsets.start.max(bounds.start)..self.offsets.end.min(bounds.end)
    }

    fn is_continued_by(&self, next: &Self) -> bool {
        self.offsets.end == next.offsets.start
            && self.delivery_count == next.delivery_count
            && self.first_delivery_size == next.first_delivery_size
            && self.state == next.state
    }
}

impl RecordCounts {
    /// The unfinished records that no consumer holds.
    pub fn waiting(&self) -> i64 {
        self.available + self.backing_off + self.behind_key + self.dead_letters
    }

    fn of(&mut self, state: &RecordState) -> &mut i64 {
        match state {
            RecordState::Available => &mut self.available,
            RecordState::BackingOff { .. } => &mut self.backing_off,
            RecordState::BehindKey => &mut self.behind_key,
            RecordState::Acquired { .. } => &mut self.acquired,
            RecordState::DeadLetter(_) => &mut self.dead_letters,
        }
    }
}

impl Spans {
    pub fn counts(&self) -> RecordCounts {
        self.counts
    }

    pub fn iter(&self) -> impl Iterator<Item = &Span> {
        self.by_first_offset.values()
    }

    /// The spans that have any of `offsets`, in order.
    pub fn overlapping(&self, offsets: &Range<Offset>) -> impl Iterator<Item = &Span> + use<'_> {
        let Range { start, end } = *offsets;
        let preceding = self.by_first_offset.range(..start).next_back().map(|(_, span)| span);
        let straddling = preceding.filter(|span| span.offsets.end > start && start < end);
        straddling.into_iter().chain(self.by_first_offset.range(start..end.max(start)).map(|(_, span)| span))
    }

    pub fn first_offset(&self) -> Option<Offset> {
        self.by_first_offset.keys().next().copied()
    }

    pub fn first_available(&self) -> Option<Offset> {
        self.available.first().copied()
    }

    /// The offsets of the available spans that begin at `from` or later.
    pub fn available_from(&self, from: Offset) -> impl Iterator<Item = Range<Offset>> {
        self.available.range(from..).filter_map(|first| Some(self.by_first_offset.get(first)?.offsets.clone()))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    /// Adds a span, none of whose offsets may be here already.
    pub fn insert(&mut self, span: Span) {
        if span.offsets.is_empty() {
            return;
        }
        *self.counts.of(&span.state) += span.len();
        let first = span.offsets.start;
        if let Some((_, previous)) = self.by_first_offset.range_mut(..first).next_back()
            && previous.is_continued_by(&span)
        {
            previous.offsets.end = span.offsets.end;
            return;
        }
        if span.state == RecordState::Available {
            self.available.insert(first);
        }
        self.deadlines.extend(span.state.deadline().map(|deadline| (deadline, first)));
        self.by_first_offset.insert(first, span);
    }

    /// Removes and returns the records among `offsets` whose state passes `is_wanted`.
    pub fn take(&mut self, offsets: &Range<Offset>, is_wanted: impl Fn(&RecordState) -> bool) -> Vec<Span> {
        let mut taken = Vec::from_iter(self.overlapping(offsets).filter(|span| is_wanted(&span.state)).cloned());
        for span in &mut taken {
            self.remove(span.offsets.start);
            let inside = span.offsets_within(offsets);
            for outside in [span.offsets.start..inside.start, inside.end..span.offsets.end] {
                if !outside.is_empty() {
                    self.insert(Span { offsets: outside, ..span.clone() });
                }
            }
            span.offsets = inside;
        }
        taken
    }

    /// Removes and returns a span whose lock or back-off has ended by `now`.
    pub fn take_due(&mut self, now: Instant) -> Option<Span> {
        let &(_, first) = self.deadlines.first().filter(|&&(deadline, _)| deadline <= now)?;
        self.remove(first)
    }

    fn remove(&mut self, first: Offset) -> Option<Span> {
        let span = self.by_first_offset.remove(&first)?;
        *self.counts.of(&span.state) -= span.len();
        if span.state == RecordState::Available {
            self.available.remove(&first);
        }
        if let Some(deadline) = span.state.deadline() {
            self.deadlines.remove(&(deadline, first));
        }
        Some(span)
    }
}
