//! The part of a partition that a queue keeps track of: from its oldest unfinished record to its newest admitted one.
//!
//! This is where records come in from the log and where they leave. What happens to them in between is up to
//! [`QueueState`](super::QueueState).

use std::ops::Range;

use floodmark_coordinator::{DeliveryState, StoredRecordState};
use floodmark_wire::Offset;

use super::key_order::KeyOrder;
use super::spans::{RecordState, Span, Spans};
use super::{BatchSummary, KeyHash};

pub struct Window {
    pub spans: Spans,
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
        let mut window = Self { spans: Spans::default(), revision, end_offset: stored.start_offset, key_order };
        for (offsets, stored_state) in stored.ranges() {
            window.end_offset = offsets.end;
            let (state, delivery_count) = match stored_state {
                StoredRecordState::Finished => continue,
                StoredRecordState::Deliverable { delivery_count } => (RecordState::BehindKey, delivery_count),
                StoredRecordState::DeadLetter { delivery_count, cause } => {
                    (RecordState::DeadLetter(cause), delivery_count)
                }
            };
            let first_delivery_size = if delivery_count > 0 { offsets.end - offsets.start } else { 0 };
            window.spans.insert(Span { offsets, state, delivery_count, first_delivery_size });
        }
        window
    }

    pub fn snapshot(&self) -> DeliveryState {
        let mut stored = DeliveryState::starting_at(self.start_offset());
        let mut covered_end = stored.start_offset;
        for span in self.spans.iter() {
            let delivery_count = span.delivery_count;
            let state = match span.state {
                RecordState::DeadLetter(cause) => StoredRecordState::DeadLetter { delivery_count, cause },
                // A delivery that a failover cuts short does not count against the record.
                RecordState::Acquired { .. } => StoredRecordState::Deliverable { delivery_count: delivery_count - 1 },
                _ => StoredRecordState::Deliverable { delivery_count },
            };
            stored.push(span.offsets.start - covered_end, StoredRecordState::Finished);
            stored.push(span.len(), state);
            covered_end = span.offsets.end;
        }
        stored.push(self.end_offset - covered_end, StoredRecordState::Finished);
        stored.runs.pop_if(|last| last.state == StoredRecordState::Deliverable { delivery_count: 0 });
        stored
    }

    /// Every record before this offset is finished.
    pub fn start_offset(&self) -> Offset {
        self.spans.first_offset().unwrap_or(self.end_offset)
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
        let unscanned = self.scanned_end()?..self.end_offset;
        Some(self.spans.overlapping(&unscanned).next()?.offsets_within(&unscanned).start)
    }

    /// How many records the order by key keeps track of.
    pub fn keyed_records(&self) -> i64 {
        self.key_order.as_ref().map_or(0, KeyOrder::len)
    }

    /// Admits up to `room` new records of a batch, and discards those of its offsets that have no deliverable record.
    /// Returns the records that were admitted before their keys were known, and have turned out to wait for no other.
    pub fn admit(&mut self, batch: &BatchSummary, mut room: i64) -> Vec<Offset> {
        let Some(records) = &batch.records else {
            let end = batch.offsets.end.min(self.end_offset + room);
            self.spans.insert(Span::undelivered(self.end_offset..end, RecordState::Available));
            self.end_offset = self.end_offset.max(end);
            return Vec::new();
        };
        let mut freed = Vec::new();
        let mut next = batch.offsets.start;
        for &(offset, key) in records {
            self.discard(next..offset);
            next = offset + 1;
            if offset < self.end_offset {
                let is_unscanned = self.scanned_end().is_some_and(|scanned_end| offset >= scanned_end);
                let is_unfinished = || self.spans.overlapping(&(offset..next)).next().is_some();
                if is_unscanned && is_unfinished() && self.scan(offset, key) {
                    freed.push(offset);
                }
            } else if room > 0 {
                room -= 1;
                let state = if self.scan(offset, key) { RecordState::Available } else { RecordState::BehindKey };
                self.spans.insert(Span::undelivered(offset..next, state));
                self.end_offset = next;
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
        for span in self.spans.take(&offsets, RecordState::awaits_delivery) {
            self.finish(span);
        }
        if self.end_offset < offsets.end {
            self.end_offset = offsets.end;
            self.revision += 1;
        }
        if let Some(order) = &mut self.key_order {
            order.scanned_end = order.scanned_end.max(offsets.end);
        }
    }

    /// Ends records that have been taken out of [`Self::spans`].
    pub fn finish(&mut self, span: Span) {
        self.revision += 1;
        if let Some(order) = &mut self.key_order {
            order.on_finished(span.offsets, self.revision);
        }
    }

    /// Returns the records that no longer wait for their key, now that `revision` is stored.
    pub fn on_stored(&mut self, revision: u64) -> Vec<Offset> {
        self.key_order.as_mut().map(|order| order.on_stored(revision)).unwrap_or_default()
    }

    /// Notes a record's key, and returns whether the record waits for no other.
    fn scan(&mut self, offset: Offset, key: Option<KeyHash>) -> bool {
        let Some(order) = &mut self.key_order else { return true };
        order.scanned_end = offset + 1;
        key.is_none_or(|key| order.add(offset, key))
    }
}
