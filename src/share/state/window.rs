//! The part of a partition that a queue keeps track of: from its oldest unfinished record to its newest admitted one.
//!
//! This is where records come in from the log and where they leave. What happens to them in between is up to the
//! [`Lifecycle`](super::lifecycle::Lifecycle).

use std::ops::Range;

use floodmark_coordinator::{DeliveryState, StoredRecordState};
use floodmark_wire::Offset;

use super::key_order::{FinishedRecord, KeyOrder};
use super::records::{Record, RecordState, Records};
use super::{ALL_OFFSETS, BatchSummary, KeyHash};

pub struct Window {
    records: Records,
    /// Rises with every change that has to be stored.
    pub revision: u64,
    /// The first offset that has not been admitted.
    end_offset: Offset,
    key_order: Option<KeyOrder>,
}

impl Window {
    /// Every record that is to be delivered starts out behind its key, since the keys are not stored.
    pub fn restore(stored: &DeliveryState, orders_by_key: bool, revision: u64) -> Self {
        let key_order = orders_by_key.then(|| KeyOrder::new(stored.start_offset));
        let mut window = Self { records: Records::default(), revision, end_offset: stored.start_offset, key_order };
        for (offsets, stored_state) in stored.ranges() {
            window.end_offset = offsets.end;
            let (state, delivery_count) = match stored_state {
                StoredRecordState::Finished => continue,
                StoredRecordState::Deliverable { delivery_count } => (RecordState::BehindKey, delivery_count),
                StoredRecordState::DeadLetter { delivery_count, cause } => {
                    (RecordState::DeadLetter(cause), delivery_count)
                }
            };
            let first_delivery_size = (offsets.end - offsets.start) as u32;
            for offset in each_offset(offsets) {
                window.records.push(Record {
                    offset,
                    state: state.clone(),
                    delivery_count,
                    first_delivery_size,
                    key: None,
                });
            }
        }
        window
    }

    pub fn snapshot(&self) -> DeliveryState {
        let unfinished = self.records.within(&ALL_OFFSETS);
        let ranges = unfinished.map(|record| (record.offset..record.offset + 1, record.stored_state()));
        DeliveryState::from_unfinished(ranges, self.end_offset)
    }

    pub fn records(&self) -> &Records {
        &self.records
    }

    /// Every record before this offset is finished.
    pub fn start_offset(&self) -> Offset {
        self.records.first_offset().unwrap_or(self.end_offset)
    }

    pub fn end_offset(&self) -> Offset {
        self.end_offset
    }

    /// The offset up to which the keys are known. `None` without order by key.
    pub fn scanned_end(&self) -> Option<Offset> {
        self.key_order.as_ref().map(|order| order.scanned_end)
    }

    /// The first unfinished record whose key is still needed.
    pub fn first_unscanned(&self) -> Option<Offset> {
        let scanned_end = self.scanned_end().filter(|&scanned_end| scanned_end < self.end_offset)?;
        Some(self.records.within(&(scanned_end..self.end_offset)).next()?.offset)
    }

    /// How many records the order by key keeps track of.
    pub fn keyed_records(&self) -> i64 {
        self.key_order.as_ref().map_or(0, KeyOrder::record_count)
    }

    /// Runs `change` on each unfinished record among `offsets`.
    pub fn change(&mut self, offsets: &Range<Offset>, mut change: impl FnMut(&mut Record)) {
        self.records.change(offsets, |record| {
            let stored_before = record.stored_state();
            change(record);
            if record.stored_state() != stored_before {
                self.revision += 1;
            }
            if let Some((order, key)) = self.key_order.as_mut().zip(record.key).filter(|_| record.is_finished()) {
                order.on_finished(FinishedRecord { offset: record.offset, key, revision: self.revision });
            }
        });
    }

    /// Like [`Self::change`] for all the records. It also makes their earliest deadline exact again.
    pub fn change_all(&mut self, change: impl FnMut(&mut Record)) {
        self.records.forget_deadlines();
        self.change(&ALL_OFFSETS, change);
    }

    /// Admits up to `room` new records of a batch, and discards those of its offsets that have no deliverable record.
    /// Returns the records that were admitted before their keys were known, and have turned out to wait for no other.
    pub fn admit(&mut self, batch: &BatchSummary, mut room: i64) -> Vec<Offset> {
        let Some(records) = &batch.records else {
            for offset in each_offset(self.end_offset..batch.offsets.end.min(self.end_offset + room)) {
                self.admit_record(offset, None);
            }
            return Vec::new();
        };
        let mut freed = Vec::new();
        let mut next = batch.offsets.start;
        for &(offset, key) in records {
            self.discard(next..offset);
            next = offset + 1;
            if offset < self.end_offset {
                freed.extend(self.scan_admitted(offset, key).then_some(offset));
            } else if room > 0 {
                room -= 1;
                self.admit_record(offset, key);
            } else {
                return freed;
            }
        }
        self.discard(next..batch.offsets.end);
        freed
    }

    /// Finishes those of `offsets` that await delivery, admitted or not, because the log has nothing to deliver there.
    /// All earlier offsets must have been admitted, and their keys scanned.
    pub fn discard(&mut self, offsets: Range<Offset>) {
        if offsets.is_empty() {
            return;
        }
        self.change(&offsets, |record| {
            if record.state.awaits_delivery() {
                record.state = RecordState::Finished;
            }
        });
        if self.end_offset < offsets.end {
            self.end_offset = offsets.end;
            self.revision += 1;
        }
        if let Some(order) = &mut self.key_order {
            order.scanned_end = order.scanned_end.max(offsets.end);
        }
    }

    /// Returns the records that no longer wait for their key, now that `revision` is stored.
    pub fn on_stored(&mut self, revision: u64) -> Vec<Offset> {
        self.key_order.as_mut().map(|order| order.on_stored(revision)).unwrap_or_default()
    }

    fn admit_record(&mut self, offset: Offset, key: Option<KeyHash>) {
        let state = if self.scan(offset, key) { RecordState::Available } else { RecordState::BehindKey };
        self.records.push(Record::undelivered(offset, state, key));
        self.end_offset = offset + 1;
    }

    /// Notes the key of an admitted record if that is still needed, and returns whether the record then waits for no
    /// other.
    fn scan_admitted(&mut self, offset: Offset, key: Option<KeyHash>) -> bool {
        if self.scanned_end().is_none_or(|scanned_end| offset < scanned_end) {
            return false;
        }
        let mut is_unfinished = false;
        self.records.change(&(offset..offset + 1), |record| {
            record.key = key;
            is_unfinished = true;
        });
        is_unfinished && self.scan(offset, key)
    }

    /// Notes a record's key, and returns whether the record waits for no other.
    fn scan(&mut self, offset: Offset, key: Option<KeyHash>) -> bool {
        let Some(order) = &mut self.key_order else { return true };
        order.scanned_end = offset + 1;
        key.is_none_or(|key| order.add(offset, key))
    }
}

fn each_offset(offsets: Range<Offset>) -> impl Iterator<Item = Offset> {
    (offsets.start.0..offsets.end.0).map(Offset)
}
