//! What becomes of one record when it is delivered, comes back, or is given up.

use std::sync::Arc;
use std::time::Duration;

use floodmark_config::{Backoff, DeliverySettings};
use floodmark_coordinator::{DeadLetterCause, DeliveryTotals};
use tokio::time::Instant;

use super::records::{Lock, Record, RecordState};

/// The fraction by which a back-off varies, either way.
const BACKOFF_JITTER: f64 = 0.2;

pub struct Lifecycle {
    pub settings: DeliverySettings,
    pub totals: DeliveryTotals,
    jitter: fastrand::Rng,
}

impl Lifecycle {
    pub fn new(settings: DeliverySettings, totals: DeliveryTotals, seed: u64) -> Self {
        Self { settings, totals, jitter: fastrand::Rng::with_seed(seed) }
    }

    pub fn new_lock(&self, member: &Arc<str>, now: Instant) -> Arc<Lock> {
        Arc::new(Lock { member: member.clone(), until: now + self.settings.lock_duration })
    }

    /// `delivery_size` is how many records go out together with this one.
    pub fn deliver(&mut self, record: &mut Record, lock: &Arc<Lock>, delivery_size: u32) {
        if record.delivery_count == 0 {
            record.first_delivery_size = delivery_size;
        } else {
            self.totals.redelivered += 1;
        }
        record.delivery_count = record.delivery_count.saturating_add(1);
        record.state = RecordState::Acquired(lock.clone());
    }

    /// Takes back a record that was in flight, for another attempt if it has one left.
    pub fn release(&mut self, record: &mut Record, now: Instant) {
        if record.delivery_count >= self.settings.delivery_limit {
            self.give_up(record, DeadLetterCause::Exhausted);
        } else {
            self.make_available(record, now);
        }
    }

    pub fn give_up(&mut self, record: &mut Record, cause: DeadLetterCause) {
        self.totals.dead += 1;
        record.state =
            if self.settings.has_dead_letter_topic { RecordState::DeadLetter(cause) } else { RecordState::Finished };
    }

    /// Ends a record's lock or back-off if it is due.
    pub fn expire(&mut self, record: &mut Record, now: Instant) {
        match record.state {
            _ if record.state.deadline().is_none_or(|deadline| now < deadline) => {}
            RecordState::Acquired(_) => self.release(record, now),
            _ => record.state = RecordState::Available,
        }
    }

    /// Cuts a record's back-off down to the longest that the settings now allow.
    pub fn limit_backoff(&self, record: &mut Record, now: Instant) {
        let RecordState::BackingOff { until } = &mut record.state else { return };
        match self.settings.backoff {
            Some(backoff) => {
                let longest = backoff_after(record.delivery_count, backoff).mul_f64(1.0 + BACKOFF_JITTER);
                *until = (*until).min(now + longest);
            }
            None => record.state = RecordState::Available,
        }
    }

    /// Lets a record be delivered if it was behind its key.
    pub fn free(&mut self, record: &mut Record, now: Instant) {
        if matches!(record.state, RecordState::BehindKey) {
            self.make_available(record, now);
        }
    }

    /// Makes a record available: at once, or after its back-off if it has been delivered before.
    fn make_available(&mut self, record: &mut Record, now: Instant) {
        let Some(backoff) = self.settings.backoff.filter(|_| record.delivery_count > 0) else {
            record.state = RecordState::Available;
            return;
        };
        let jitter = BACKOFF_JITTER * (2.0 * self.jitter.f64() - 1.0);
        let until = now + backoff_after(record.delivery_count, backoff).mul_f64(1.0 + jitter);
        record.state = RecordState::BackingOff { until };
    }
}

/// The wait after a record's latest delivery, without jitter.
fn backoff_after(delivery_count: i16, Backoff { initial, max }: Backoff) -> Duration {
    initial.saturating_mul(2u32.saturating_pow(delivery_count as u32 - 1)).min(max)
}
