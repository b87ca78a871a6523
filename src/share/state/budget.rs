//! How many more records one fetch may acquire, over all of its partitions.

use super::records::Record;

/// What a fetch asks for.
#[derive(Clone, Copy, Debug)]
pub struct RecordLimits {
    pub max_records: i64,
    /// Whether `max_records` holds even within a batch. Otherwise the fetch finishes a batch that it has begun.
    pub is_strict: bool,
    /// The size from which a range of acquired records ends at the next boundary between batches.
    pub range_size: i64,
}

pub struct RecordBudget {
    /// `max_records` is what is left.
    limits: RecordLimits,
    has_taken_any: bool,
    /// The delivery count of the suspect records that the fetch has taken, if it has taken any.
    suspect_count: Option<i16>,
}

impl RecordBudget {
    pub fn new(limits: RecordLimits) -> Self {
        Self { limits, has_taken_any: false, suspect_count: None }
    }

    pub fn records_left(&self) -> i64 {
        self.limits.max_records.max(0)
    }

    pub fn range_size(&self) -> i64 {
        self.limits.range_size
    }

    /// Ends the fetch.
    pub fn spend_all(&mut self) {
        self.limits.max_records = 0;
        self.limits.is_strict = true;
    }

    /// Takes an available record if the fetch may have it.
    pub(super) fn take(&mut self, record: &Record, free_locks: i64, delivery_limit: i16) -> bool {
        let piece_size = suspect_piece_size(record, delivery_limit);
        let suspect_count = piece_size.map(|_| record.delivery_count);
        if self.has_taken_any && suspect_count != self.suspect_count {
            self.spend_all();
        } else if let Some(piece_size) = piece_size.filter(|_| !self.has_taken_any) {
            self.limits.max_records = self.limits.max_records.min(piece_size);
            self.limits.is_strict = true;
            self.suspect_count = suspect_count;
        }
        if self.limits.is_strict && self.limits.max_records.min(free_locks) <= 0 {
            return false;
        }
        self.limits.max_records -= 1;
        self.has_taken_any = true;
        true
    }
}

/// How many records may go out together with this one, if it is suspect: it has come back so often that it or a
/// neighbour may be crashing its consumers. Such records go without others, in ever smaller pieces, and alone on their
/// last attempt. A poison record then does not take its neighbours with it.
fn suspect_piece_size(record: &Record, delivery_limit: i16) -> Option<i64> {
    let threshold = (delivery_limit - delivery_limit / 2).max(2);
    if record.delivery_count < threshold {
        return None;
    }
    if record.delivery_count >= delivery_limit - 1 {
        return Some(1);
    }
    let halvings = (record.delivery_count - threshold + 1) as u32;
    Some(record.first_delivery_size.checked_shr(halvings).unwrap_or(0).max(1).into())
}
