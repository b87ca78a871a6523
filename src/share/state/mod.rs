//! The state machine of one queue. It does no I/O, and takes the time as an argument.
//!
//! A record is **admitted** when a fetch first reads it, and is then unfinished until it is accepted, given up or
//! deleted from the log. Every change that has to be stored raises the **revision**. No change is ever undone: an
//! acknowledgement takes effect at once, and only its confirmation waits for the store.

mod budget;
mod key_order;
mod spans;
#[cfg(test)]
mod tests;
mod window;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_config::{Backoff, DeliverySettings};
use floodmark_coordinator::{DeadLetterCause, DeliveryState, DeliveryTotals};
use floodmark_host::PlantedBugs;
use floodmark_wire::{ApiError, ErrorCode, Offset};
use tokio::time::Instant;

pub use budget::{RecordBudget, RecordLimits};
pub use key_order::KeyHash;
pub use spans::{RecordCounts, RecordState, Span};
use window::Window;

use crate::{Acknowledgement, AcknowledgementKind};

/// The most records that are admitted from one batch at once. With the limits of the settings, this bounds a queue's
/// memory, and keeps its stored state within one record of the coordinator's log.
pub const MAX_ADMITTED_AT_ONCE: i64 = 20_000;
/// Between records that are further apart than this, a second read is cheaper than reading on.
const MAX_SKIPPED_OFFSETS: i64 = 256;
/// The fraction by which a back-off varies, either way.
const BACKOFF_JITTER: f64 = 0.2;
const ALL_OFFSETS: Range<Offset> = Offset(0)..Offset(i64::MAX);

/// Where a fetch has to read the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadPlan {
    pub from: Offset,
    /// The offset from which the records' keys are needed. `None` without order by key.
    pub keys_from: Option<Offset>,
}

/// What the state machine needs to know of a batch that was read, or of its part from the read's first offset on.
#[derive(Clone, Debug)]
pub struct BatchSummary {
    pub offsets: Range<Offset>,
    /// The deliverable records, in order, each with its key if that is needed and not null. `None` stands for a record
    /// at every offset. The list is empty for a marker or an aborted batch.
    pub records: Option<Vec<(Offset, Option<KeyHash>)>>,
}

/// Consecutive records that a fetch has locked for its member.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AcquiredRecords {
    pub offsets: Range<Offset>,
    pub delivery_count: i16,
}

pub struct QueueState {
    settings: DeliverySettings,
    window: Window,
    log_start: Offset,
    totals: DeliveryTotals,
    planted: PlantedBugs,
    jitter: fastrand::Rng,
}

impl QueueState {
    pub fn new(
        stored: &DeliveryState,
        settings: DeliverySettings,
        seed: u64,
        planted: PlantedBugs,
        now: Instant,
    ) -> Self {
        let mut state = Self {
            settings,
            window: Window::restore(stored, settings.orders_by_key, 0),
            log_start: Offset(0),
            totals: stored.totals,
            planted,
            jitter: fastrand::Rng::with_seed(seed),
        };
        state.free_all_unless_ordered(now);
        state.settle(now);
        state
    }

    /// What has to be stored for the current revision.
    pub fn snapshot(&self) -> DeliveryState {
        DeliveryState { totals: self.totals, ..self.window.snapshot() }
    }

    pub fn revision(&self) -> u64 {
        self.window.revision
    }

    /// Has the state stored again, changed or not.
    pub fn raise_revision(&mut self) {
        self.window.revision += 1;
    }

    pub fn counts(&self) -> RecordCounts {
        self.window.spans.counts()
    }

    /// The unfinished records, in order.
    pub fn spans(&self) -> impl Iterator<Item = &Span> {
        self.window.spans.iter()
    }

    /// When [`Self::expire`] must next be called.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.window.spans.next_deadline()
    }

    /// Where the next record to deliver is, provided that the log reaches so far. `None` if a limit lets nothing out.
    pub fn plan_read(&self) -> Option<ReadPlan> {
        if self.free_locks() <= 0 || self.is_changing_order() {
            return None;
        }
        let admitted = self.window.spans.first_available().or_else(|| self.window.first_unscanned());
        let from = admitted.or_else(|| (self.room() > 0).then(|| self.window.end_offset()))?;
        Some(ReadPlan { from, keys_from: self.window.scanned_end() })
    }

    /// About how many offsets a read for `plan` should cover to find `wanted` records. It ends before a long stretch
    /// that has none.
    pub fn offsets_to_read(&self, plan: ReadPlan, mut wanted: i64) -> i64 {
        let unread = self.window.first_unscanned().unwrap_or(self.window.end_offset())..ALL_OFFSETS.end;
        let mut end = plan.from;
        for offsets in self.window.spans.available_from(plan.from).chain([unread]) {
            if wanted <= 0 || offsets.start - end > MAX_SKIPPED_OFFSETS {
                break;
            }
            let len = wanted.min(offsets.end - offsets.start);
            end = offsets.start + len;
            wanted -= len;
        }
        (end - plan.from).max(1)
    }

    /// Admits the `batches` that were read for `plan`, and locks available records among them for `member`.
    pub fn acquire(
        &mut self,
        member: &Arc<str>,
        plan: ReadPlan,
        batches: &[BatchSummary],
        budget: &mut RecordBudget,
        now: Instant,
    ) -> Vec<AcquiredRecords> {
        // A change of the settings during the read may have left it without keys that are needed now.
        if self.is_changing_order() || plan.keys_from != self.window.scanned_end() {
            return Vec::new();
        }
        let mut acquired = Vec::<AcquiredRecords>::new();
        let mut free_locks = self.free_locks();
        let mut read_end = plan.from;
        for batch in batches {
            if budget.records_left() == 0 || free_locks <= 0 {
                break;
            }
            self.window.discard(read_end..batch.offsets.start);
            for offset in self.window.admit(batch, self.room()) {
                self.free(offset..offset + 1, now);
            }
            let available = self.window.spans.overlapping(&batch.offsets);
            for span in available.filter(|span| span.state == RecordState::Available) {
                let Range { start, end } = span.offsets_within(&batch.offsets);
                let len = budget.take(span, end - start, free_locks, self.settings.delivery_limit);
                free_locks -= len;
                let records = AcquiredRecords {
                    offsets: start..start + len,
                    delivery_count: span.delivery_count.saturating_add(1),
                };
                records.append_to(&mut acquired, budget.range_size());
            }
            read_end = batch.offsets.end;
            if self.window.end_offset() < read_end {
                break;
            }
        }
        for records in &acquired {
            self.lock(member, records, now);
        }
        acquired
    }

    /// Applies all of `acknowledgements`, which are sorted and do not overlap, or none of them.
    pub fn acknowledge(
        &mut self,
        member: &str,
        acknowledgements: &[Acknowledgement],
        now: Instant,
    ) -> Result<(), ApiError> {
        self.expire(now);
        for acknowledgement in acknowledgements {
            self.check_is_held(member, &acknowledgement.offsets)?;
        }
        for Acknowledgement { offsets, kind } in acknowledgements {
            for mut span in self.window.spans.take(offsets, |state| state.is_held_by(member)) {
                match kind {
                    AcknowledgementKind::Gap | AcknowledgementKind::Accept => self.window.finish(span),
                    AcknowledgementKind::Release => self.release(span, now),
                    AcknowledgementKind::Reject => self.give_up(span, DeadLetterCause::Rejected),
                    AcknowledgementKind::Renew => {
                        if let RecordState::Acquired { until, .. } = &mut span.state
                            && !self.planted.has(Bug::IgnoresRenewals)
                        {
                            *until = now + self.settings.lock_duration;
                        }
                        self.window.spans.insert(span);
                    }
                }
            }
        }
        if self.planted.has(Bug::FreesKeyBeforeStoring) {
            self.on_stored(self.revision(), now);
        }
        self.settle(now);
        Ok(())
    }

    /// Releases all that `member` holds, because its share session has ended.
    pub fn release_member(&mut self, member: &str, now: Instant) {
        for span in self.window.spans.take(&ALL_OFFSETS, |state| state.is_held_by(member)) {
            self.release(span, now);
        }
        self.settle(now);
    }

    /// Ends the locks and back-offs that are due.
    pub fn expire(&mut self, now: Instant) {
        while let Some(span) = self.window.spans.take_due(now) {
            match span.state {
                RecordState::Acquired { .. } => self.release(span, now),
                _ => self.window.spans.insert(Span { state: RecordState::Available, ..span }),
            }
        }
        self.settle(now);
    }

    /// The coordinator has committed the snapshot of `revision`.
    pub fn on_stored(&mut self, revision: u64, now: Instant) {
        for offset in self.window.on_stored(revision) {
            self.free(offset..offset + 1, now);
        }
    }

    pub fn on_dead_letters_written(&mut self, offsets: &Range<Offset>) {
        for span in self.window.spans.take(offsets, RecordState::is_dead_letter) {
            self.window.finish(span);
        }
    }

    pub fn on_log_start(&mut self, log_start: Offset, now: Instant) {
        self.log_start = log_start;
        self.settle(now);
    }

    pub fn on_settings(&mut self, settings: DeliverySettings, now: Instant) {
        self.settings = settings;
        self.settle(now);
    }

    fn free_locks(&self) -> i64 {
        self.settings.max_locks - self.counts().acquired
    }

    /// How many more records may be admitted.
    fn room(&self) -> i64 {
        let DeliverySettings { max_locks, max_waiting, orders_by_key, backoff, .. } = self.settings;
        if !orders_by_key && backoff.is_none() {
            // This is Kafka's rule, by which one slow record stalls the partition. A batch is admitted whole.
            let span = self.window.end_offset() - self.window.start_offset();
            return if span < max_locks { MAX_ADMITTED_AT_ONCE } else { 0 };
        }
        // The second limit is reached only while finished records wait for the store.
        let room = (max_waiting - self.counts().waiting()).min(max_waiting + max_locks - self.window.keyed_records());
        room.clamp(0, MAX_ADMITTED_AT_ONCE)
    }

    /// Order by key is switched on or off only while no record is in flight. Until then, no more go out.
    fn is_changing_order(&self) -> bool {
        self.settings.orders_by_key != self.window.scanned_end().is_some()
    }

    /// Checks that `member` holds all of `offsets`. As in Kafka, those before the start offset pass.
    fn check_is_held(&self, member: &str, offsets: &Range<Offset>) -> Result<(), ApiError> {
        let describe = || format!("{}-{}", offsets.start, offsets.end + -1);
        if offsets.end > self.window.end_offset() {
            let problem = format!("The offsets {} go beyond all that this leader has delivered.", describe());
            return Err(ApiError::new(ErrorCode::InvalidRequest, problem));
        }
        let current = offsets.start.max(self.window.start_offset())..offsets.end;
        let held = self.window.spans.overlapping(&current).filter(|span| span.state.is_held_by(member));
        let held_count: i64 = held.map(|span| span.offsets_within(&current)).map(|part| part.end - part.start).sum();
        if held_count < current.end - current.start {
            let problem =
                format!("This member does not hold all of the offsets {}. A lock may have expired.", describe());
            return Err(ApiError::new(ErrorCode::InvalidRecordState, problem));
        }
        Ok(())
    }

    fn lock(&mut self, member: &Arc<str>, records: &AcquiredRecords, now: Instant) {
        let state = RecordState::Acquired { member: member.clone(), until: now + self.settings.lock_duration };
        for mut span in self.window.spans.take(&records.offsets, RecordState::awaits_delivery) {
            if span.delivery_count == 0 {
                span.first_delivery_size = records.offsets.end - records.offsets.start;
            } else {
                self.totals.redelivered += span.len() as u64;
            }
            self.window.spans.insert(Span { state: state.clone(), delivery_count: records.delivery_count, ..span });
        }
    }

    /// Takes back records that were in flight, for another attempt if they have one left.
    fn release(&mut self, span: Span, now: Instant) {
        if span.delivery_count >= self.settings.delivery_limit {
            self.give_up(span, DeadLetterCause::Exhausted);
        } else {
            self.raise_revision();
            self.make_available(span, now);
        }
    }

    fn give_up(&mut self, span: Span, cause: DeadLetterCause) {
        self.totals.dead += span.len() as u64;
        if self.settings.has_dead_letter_topic {
            self.raise_revision();
            self.window.spans.insert(Span { state: RecordState::DeadLetter(cause), ..span });
        } else {
            self.window.finish(span);
        }
    }

    /// Lets the records among `offsets` that were behind their key be delivered.
    fn free(&mut self, offsets: Range<Offset>, now: Instant) {
        for span in self.window.spans.take(&offsets, |state| *state == RecordState::BehindKey) {
            self.make_available(span, now);
        }
    }

    fn free_all_unless_ordered(&mut self, now: Instant) {
        if !self.settings.orders_by_key {
            self.free(ALL_OFFSETS, now);
        }
    }

    /// Makes records available: at once, or after their back-off if they have been delivered before.
    fn make_available(&mut self, span: Span, now: Instant) {
        let state = match self.settings.backoff.filter(|_| span.delivery_count > 0) {
            Some(backoff) => RecordState::BackingOff { until: now + self.backoff_after(span.delivery_count, backoff) },
            None => RecordState::Available,
        };
        self.window.spans.insert(Span { state, ..span });
    }

    fn backoff_after(&mut self, delivery_count: i16, Backoff { initial, max }: Backoff) -> Duration {
        let doubled = initial.saturating_mul(2u32.saturating_pow(delivery_count as u32 - 1));
        doubled.min(max).mul_f64(1.0 + BACKOFF_JITTER * (2.0 * self.jitter.f64() - 1.0))
    }

    /// Brings the records into line with the log start offset and the settings.
    fn settle(&mut self, now: Instant) {
        // A record that is in flight or a dead letter outlives its deletion from the log.
        self.window.discard(self.window.start_offset()..self.log_start);
        if !self.settings.has_dead_letter_topic && self.counts().dead_letters > 0 {
            self.on_dead_letters_written(&ALL_OFFSETS);
        }
        if self.is_changing_order() && self.counts().acquired == 0 {
            self.window = Window::restore(&self.window.snapshot(), self.settings.orders_by_key, self.revision());
            self.free_all_unless_ordered(now);
        }
    }
}

impl AcquiredRecords {
    /// Adds these records to a sorted list: to its last range if they continue that, and it is below `range_size`.
    pub fn append_to(self, ranges: &mut Vec<Self>, range_size: i64) {
        match ranges.last_mut() {
            _ if self.offsets.is_empty() => {}
            Some(last)
                if last.offsets.end == self.offsets.start
                    && last.delivery_count == self.delivery_count
                    && last.offsets.end - last.offsets.start < range_size =>
            {
                last.offsets.end = self.offsets.end;
            }
            _ => ranges.push(self),
        }
    }
}
