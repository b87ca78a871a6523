//! The state machine of one queue. It does no I/O, and takes the time as an argument.
//!
//! A record is **admitted** when a fetch first reads it, and is then unfinished until it is accepted, given up or
//! deleted from the log. Every change that has to be stored raises the **revision**. No change is ever undone: an
//! acknowledgement takes effect at once, and only its confirmation waits for the store.

mod budget;
mod key_order;
mod lifecycle;
mod records;
#[cfg(test)]
mod tests;
mod window;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_config::DeliverySettings;
use floodmark_coordinator::{DeadLetterCause, DeliveryState};
use floodmark_host::PlantedBugs;
use floodmark_wire::{ApiError, ErrorCode, Offset};
use tokio::time::Instant;

pub use budget::{RecordBudget, RecordLimits};
pub use key_order::KeyHash;
use lifecycle::Lifecycle;
pub use records::{Record, RecordCounts, RecordState};
use window::Window;

use crate::{Acknowledgement, AcknowledgementKind};

/// The most records that are admitted from one batch at once. With the limits of the settings, this bounds a queue's
/// memory, and keeps its stored state within one record of the coordinator's log.
pub const MAX_ADMITTED_AT_ONCE: i64 = 20_000;
/// Between records that are further apart than this, a second read is cheaper than reading on.
const MAX_SKIPPED_OFFSETS: i64 = 256;
/// Ending locks and back-offs looks at every record, so it pauses for this long for each. That keeps its cost near one
/// percent of a core however many deadlines there are, and delays none by more than a few hundredths of a second.
const EXPIRY_PAUSE_PER_RECORD: Duration = Duration::from_micros(1);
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
    window: Window,
    lifecycle: Lifecycle,
    log_start: Offset,
    expiry_paused_until: Instant,
    planted: PlantedBugs,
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
            window: Window::restore(stored, settings.orders_by_key, 0),
            lifecycle: Lifecycle::new(settings, stored.totals, seed),
            log_start: Offset(0),
            expiry_paused_until: now,
            planted,
        };
        state.free_all_unless_ordered(now);
        state.settle(now);
        state
    }

    /// What has to be stored for the current revision.
    pub fn snapshot(&self) -> DeliveryState {
        let mut snapshot = self.window.snapshot();
        snapshot.totals = self.lifecycle.totals;
        snapshot
    }

    pub fn revision(&self) -> u64 {
        self.window.revision
    }

    /// Has the state stored again, changed or not.
    pub fn raise_revision(&mut self) {
        self.window.revision += 1;
    }

    /// Every record before this offset is finished.
    pub fn start_offset(&self) -> Offset {
        self.window.start_offset()
    }

    pub fn counts(&self) -> RecordCounts {
        self.window.records().counts()
    }

    /// The unfinished records, in order.
    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.window.records().within(&ALL_OFFSETS)
    }

    /// Whether any admitted record among `offsets` is still to be delivered.
    pub fn awaits_delivery(&self, offsets: &Range<Offset>) -> bool {
        self.window.records().within(offsets).any(|record| record.state.awaits_delivery())
    }

    /// When [`Self::expire`] must next be called.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.window.records().earliest_deadline().map(|deadline| deadline.max(self.expiry_paused_until))
    }

    /// Where the next record to deliver is, provided that the log reaches so far. `None` if a limit lets nothing out.
    pub fn plan_read(&self) -> Option<ReadPlan> {
        if self.free_locks() <= 0 || self.is_changing_order() {
            return None;
        }
        let admitted = self.window.records().first_available().or_else(|| self.window.first_unscanned());
        let from = admitted.or_else(|| self.has_room().then(|| self.window.end_offset()))?;
        Some(ReadPlan { from, keys_from: self.window.scanned_end() })
    }

    /// About where a read for `plan` should end to find `wanted` records. That is before any long stretch without one.
    pub fn read_end(&self, plan: ReadPlan, mut wanted: i64) -> Offset {
        let unread = self.window.first_unscanned().unwrap_or(self.window.end_offset());
        let mut end = plan.from;
        for record in self.window.records().within(&(plan.from..unread)) {
            if wanted == 0 || record.offset - end > MAX_SKIPPED_OFFSETS {
                return end;
            }
            if record.is_available() {
                end = record.offset + 1;
                wanted -= 1;
            }
        }
        if wanted > 0 && unread - end <= MAX_SKIPPED_OFFSETS { unread + wanted } else { end }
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
            let freed = self.window.admit(batch, if self.has_room() { MAX_ADMITTED_AT_ONCE } else { 0 });
            self.free(freed, now);
            // A range ends for its size only between batches.
            let mut range_size = budget.range_size();
            for record in self.window.records().within(&batch.offsets).filter(|record| record.is_available()) {
                if !budget.take(record, free_locks, self.lifecycle.settings.delivery_limit) {
                    break;
                }
                free_locks -= 1;
                let delivery_count = record.delivery_count.saturating_add(1);
                let records = AcquiredRecords { offsets: record.offset..record.offset + 1, delivery_count };
                records.append_to(&mut acquired, std::mem::replace(&mut range_size, i64::MAX));
            }
            read_end = batch.offsets.end;
            if self.window.end_offset() < read_end {
                break;
            }
        }
        let lock = self.lifecycle.new_lock(member, now);
        for AcquiredRecords { offsets, .. } in &acquired {
            let delivery_size = (offsets.end - offsets.start) as u32;
            self.window.change(offsets, |record| self.lifecycle.deliver(record, &lock, delivery_size));
        }
        acquired
    }

    /// Applies all of `acknowledgements`, which are sorted and do not overlap, or none of them.
    pub fn acknowledge(
        &mut self,
        member: &Arc<str>,
        acknowledgements: &[Acknowledgement],
        now: Instant,
    ) -> Result<(), ApiError> {
        self.expire(now);
        for acknowledgement in acknowledgements {
            self.check_is_held(member, &acknowledgement.offsets)?;
        }
        let renewed_lock = self.lifecycle.new_lock(member, now);
        for Acknowledgement { offsets, kind } in acknowledgements {
            self.window.change(offsets, |record| match kind {
                AcknowledgementKind::Gap | AcknowledgementKind::Accept => record.state = RecordState::Finished,
                AcknowledgementKind::Release => self.lifecycle.release(record, now),
                AcknowledgementKind::Reject => self.lifecycle.give_up(record, DeadLetterCause::Rejected),
                AcknowledgementKind::Renew if self.planted.has(Bug::IgnoresRenewals) => {}
                AcknowledgementKind::Renew => record.state = RecordState::Acquired(renewed_lock.clone()),
            });
        }
        if self.planted.has(Bug::FreesKeyBeforeStoring) {
            self.on_stored(self.revision(), now);
        }
        self.settle(now);
        Ok(())
    }

    /// Releases all that `member` holds, because its share session has ended.
    pub fn release_member(&mut self, member: &str, now: Instant) {
        self.window.change_all(|record| {
            if record.state.is_held_by(member) {
                self.lifecycle.release(record, now);
            }
        });
        self.settle(now);
    }

    /// Ends the locks and back-offs that are due.
    pub fn expire(&mut self, now: Instant) {
        if self.next_deadline().is_some_and(|deadline| deadline <= now) {
            self.window.change_all(|record| self.lifecycle.expire(record, now));
            let unfinished = self.counts().waiting() + self.counts().acquired;
            self.expiry_paused_until = now + EXPIRY_PAUSE_PER_RECORD * unfinished as u32;
            self.settle(now);
        }
    }

    /// The coordinator has committed the snapshot of `revision`.
    pub fn on_stored(&mut self, revision: u64, now: Instant) {
        let freed = self.window.on_stored(revision);
        self.free(freed, now);
    }

    pub fn on_dead_letters_written(&mut self, offsets: &Range<Offset>) {
        self.window.change(offsets, |record| {
            if let RecordState::DeadLetter(_) = record.state {
                record.state = RecordState::Finished;
            }
        });
    }

    pub fn on_log_start(&mut self, log_start: Offset, now: Instant) {
        self.log_start = log_start;
        self.settle(now);
    }

    pub fn on_settings(&mut self, settings: DeliverySettings, now: Instant) {
        self.lifecycle.settings = settings;
        self.window.change_all(|record| self.lifecycle.limit_backoff(record, now));
        self.settle(now);
    }

    fn free_locks(&self) -> i64 {
        self.lifecycle.settings.max_locks - self.counts().acquired
    }

    /// Whether more records may be admitted. A batch is then admitted whole, so that it is parsed only once.
    fn has_room(&self) -> bool {
        let DeliverySettings { max_locks, max_waiting, orders_by_key, backoff, .. } = self.lifecycle.settings;
        if !orders_by_key && backoff.is_none() {
            // This is Kafka's rule, by which one slow record stalls the partition.
            return self.window.end_offset() - self.window.start_offset() < max_locks;
        }
        // The second limit is reached only while finished records wait for the store.
        self.counts().waiting() < max_waiting && self.window.keyed_records() < max_waiting + max_locks
    }

    /// Order by key is switched on or off only while no record is in flight. Until then, no more go out.
    fn is_changing_order(&self) -> bool {
        self.lifecycle.settings.orders_by_key != self.window.scanned_end().is_some()
    }

    /// Checks that `member` holds all of `offsets`. As in Kafka, those before the start offset pass.
    fn check_is_held(&self, member: &str, offsets: &Range<Offset>) -> Result<(), ApiError> {
        let describe = || format!("{}-{}", offsets.start, offsets.end + -1);
        if offsets.end > self.window.end_offset() {
            let problem = format!("The offsets {} go beyond all that this leader has delivered.", describe());
            return Err(ApiError::new(ErrorCode::InvalidRequest, problem));
        }
        let current = offsets.start.max(self.window.start_offset())..offsets.end;
        let held_count =
            self.window.records().within(&current).filter(|record| record.state.is_held_by(member)).count();
        if (held_count as i64) < current.end - current.start {
            let problem =
                format!("This member does not hold all of the offsets {}. A lock may have expired.", describe());
            return Err(ApiError::new(ErrorCode::InvalidRecordState, problem));
        }
        Ok(())
    }

    /// Lets records that were behind their keys be delivered.
    fn free(&mut self, offsets: Vec<Offset>, now: Instant) {
        for offset in offsets {
            self.window.change(&(offset..offset + 1), |record| self.lifecycle.free(record, now));
        }
    }

    fn free_all_unless_ordered(&mut self, now: Instant) {
        if !self.lifecycle.settings.orders_by_key {
            self.window.change_all(|record| self.lifecycle.free(record, now));
        }
    }

    /// Brings the records into line with the log start offset and the settings.
    fn settle(&mut self, now: Instant) {
        let DeliverySettings { has_dead_letter_topic, orders_by_key, .. } = self.lifecycle.settings;
        // A record that is in flight or a dead letter outlives its deletion from the log.
        self.window.discard(self.window.start_offset()..self.log_start);
        if !has_dead_letter_topic && self.counts().dead_letters > 0 {
            self.on_dead_letters_written(&ALL_OFFSETS);
        }
        if self.is_changing_order() && self.counts().acquired == 0 {
            self.window = Window::restore(&self.window.snapshot(), orders_by_key, self.revision());
            self.free_all_unless_ordered(now);
        }
    }
}

impl AcquiredRecords {
    /// Adds these records to a sorted list: to its last range if they continue that, and it is below `range_size`.
    pub fn append_to(self, ranges: &mut Vec<Self>, range_size: i64) {
        match ranges.last_mut() {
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
