//! How long something takes.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// The upper bounds of all buckets but the last, in microseconds.
const BUCKET_BOUNDS_MICROS: [u64; 15] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000,
    10_000_000,
];

#[derive(Default)]
pub struct Histogram {
    buckets: [AtomicU64; BUCKET_BOUNDS_MICROS.len() + 1],
    sum_micros: AtomicU64,
}

impl Histogram {
    pub fn observe(&self, duration: Duration) {
        let micros = duration.as_micros() as u64;
        self.buckets[BUCKET_BOUNDS_MICROS.partition_point(|&bound| bound < micros)].fetch_add(1, Relaxed);
        self.sum_micros.fetch_add(micros, Relaxed);
    }

    pub fn is_empty(&self) -> bool {
        self.buckets.iter().all(|bucket| bucket.load(Relaxed) == 0)
    }

    /// Each bound in seconds, with how many were no longer than that. The last has no bound.
    pub(crate) fn cumulative(&self) -> impl Iterator<Item = (Option<f64>, u64)> {
        self.buckets.iter().enumerate().scan(0, |total, (at, bucket)| {
            *total += bucket.load(Relaxed);
            Some((BUCKET_BOUNDS_MICROS.get(at).map(|&micros| seconds(micros)), *total))
        })
    }

    pub(crate) fn sum_seconds(&self) -> f64 {
        seconds(self.sum_micros.load(Relaxed))
    }
}

fn seconds(micros: u64) -> f64 {
    micros as f64 / 1e6
}
