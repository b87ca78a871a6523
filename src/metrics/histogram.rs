//! A latency histogram with fixed buckets.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// The upper bounds of all buckets but the last, in microseconds.
const BUCKET_BOUNDS_MICROS: [u64; 15] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000,
    10_000_000,
];

/// Counts durations by bucket. Any thread can record into it without taking a lock.
#[derive(Default)]
pub struct Histogram {
    buckets: [AtomicU64; BUCKET_BOUNDS_MICROS.len() + 1],
    sum_micros: AtomicU64,
}

impl Histogram {
    pub fn observe(&self, duration: Duration) {
        let micros = duration.as_micros() as u64;
        let index = BUCKET_BOUNDS_MICROS.partition_point(|&bound| bound < micros);
        self.buckets[index].fetch_add(1, Relaxed);
        self.sum_micros.fetch_add(micros, Relaxed);
    }

    pub fn is_empty(&self) -> bool {
        self.buckets.iter().all(|bucket| bucket.load(Relaxed) == 0)
    }

    /// Returns each bucket's upper bound in seconds, with the number of observations at or below it. The last bucket
    /// has no bound.
    pub(crate) fn cumulative(&self) -> impl Iterator<Item = (Option<f64>, u64)> {
        self.buckets.iter().enumerate().scan(0, |total, (index, bucket)| {
            *total += bucket.load(Relaxed);
            Some((BUCKET_BOUNDS_MICROS.get(index).map(|&micros| seconds(micros)), *total))
        })
    }

    pub(crate) fn sum_seconds(&self) -> f64 {
        seconds(self.sum_micros.load(Relaxed))
    }
}

fn seconds(micros: u64) -> f64 {
    micros as f64 / 1e6
}
