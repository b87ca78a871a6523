//! Keeping bulk work from delaying producers. That work is a replica catching up, a compaction, or a move between
//! directories.
//!
//! While nobody writes to the broker, it runs at full speed. Otherwise it takes small steps, so that no write queues
//! behind a large one, and pauses between them. It may always move a few times as many bytes as the producers do
//! without a pause, so that a compaction or a move cannot fall behind them for good. A follower's broker does not see
//! the producers that it must outrun, so the leader says which responses may be paced (`fetch_session/`).

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

/// Producers count as active for this long after a write was noticed.
const ACTIVE_TIME: Duration = Duration::from_secs(1);
/// A step of this size occupies a disk or a core for about as long as a producer's flush takes.
const SMALL_STEP_BYTES: u64 = 256 << 10;
/// Paced work gets one core's time for every this many cores.
const CORES_PER_BULK_CORE: u32 = 8;
/// What a compaction reads and writes for each new byte of its log, at the default `min.cleanable.dirty.ratio`.
const FREE_BYTES_PER_WRITTEN_BYTE: u64 = 4;
const MAX_FREE_BYTES: u64 = 64 << 20;
/// A step that has waited for a stalled disk earns no longer pause than this.
const MAX_PAUSE: Duration = Duration::from_millis(250);
/// A shorter pause is saved up, since a timer could not keep it.
const MIN_PAUSE: Duration = Duration::from_millis(1);

/// The pace of all bulk work on one broker.
pub struct BulkPacer {
    cores: u32,
    /// What producers have written since `state` was last updated. Writers touch nothing else.
    new_written_bytes: AtomicU64,
    state: Mutex<PacerState>,
}

struct PacerState {
    active_until: Instant,
    /// How much bulk work may be done without a pause.
    free_bytes: u64,
    /// When the pause for the steps so far ends.
    resume_at: Instant,
}

impl BulkPacer {
    pub fn new(cores: usize, now: Instant) -> Self {
        let state = Mutex::new(PacerState { active_until: now, free_bytes: 0, resume_at: now });
        Self { cores: cores.max(1) as u32, new_written_bytes: AtomicU64::new(0), state }
    }

    /// Counts a write that a producer waits for, on a leader or on an in-sync follower.
    pub fn record_write(&self, bytes: u64) {
        self.new_written_bytes.fetch_add(bytes, Relaxed);
    }

    /// The most bytes that the next step of bulk work should move.
    pub fn step_bytes(&self, now: Instant) -> usize {
        let mut state = self.state.lock();
        if self.are_producers_active(&mut state, now) {
            state.free_bytes.max(SMALL_STEP_BYTES) as usize
        } else {
            usize::MAX
        }
    }

    /// Records a step that has moved `bytes` in `step_time`, and pauses if bulk work is over its share of the time.
    pub async fn pause_after_step(&self, bytes: usize, step_time: Duration) {
        let now = Instant::now();
        let pause = self.charge(bytes as u64, now - step_time, now);
        if pause >= MIN_PAUSE {
            sleep(pause).await;
        }
    }

    /// Records a step, and returns how long to pause after it.
    fn charge(&self, bytes: u64, began: Instant, now: Instant) -> Duration {
        let mut state = self.state.lock();
        if !self.are_producers_active(&mut state, now) {
            return Duration::ZERO;
        }
        let free_bytes = bytes.min(state.free_bytes);
        state.free_bytes -= free_bytes;
        if free_bytes == bytes {
            return Duration::ZERO;
        }
        let paced_time = (now - began).mul_f64((bytes - free_bytes) as f64 / bytes as f64);
        let resume_at = state.resume_at.max(began) + paced_time * CORES_PER_BULK_CORE / self.cores;
        state.resume_at = resume_at.min(now + MAX_PAUSE);
        state.resume_at.saturating_duration_since(now)
    }

    fn are_producers_active(&self, state: &mut PacerState, now: Instant) -> bool {
        let written_bytes = self.new_written_bytes.swap(0, Relaxed);
        if written_bytes > 0 {
            state.active_until = now + ACTIVE_TIME;
            let earned_bytes = written_bytes.saturating_mul(FREE_BYTES_PER_WRITTEN_BYTE);
            state.free_bytes = state.free_bytes.saturating_add(earned_bytes).min(MAX_FREE_BYTES);
        }
        now < state.active_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP_TIME: Duration = Duration::from_millis(2);

    #[test]
    fn bulk_work_is_paced_only_while_producers_write() {
        let start = Instant::now();
        let pacer = BulkPacer::new(2, start);
        assert_eq!(pacer.step_bytes(start), usize::MAX);
        assert_eq!(pacer.charge(1 << 20, start, start + STEP_TIME), Duration::ZERO);

        pacer.record_write(1);
        assert_eq!(pacer.step_bytes(start), SMALL_STEP_BYTES as usize);
        let pause = pacer.charge(SMALL_STEP_BYTES, start, start + STEP_TIME);
        assert!(pause.abs_diff(3 * STEP_TIME) < Duration::from_micros(10), "{pause:?}");

        assert_eq!(pacer.step_bytes(start + 2 * ACTIVE_TIME), usize::MAX);
    }

    #[test]
    fn bulk_work_may_move_four_times_what_is_written_without_a_pause() {
        let mut now = Instant::now();
        let pacer = BulkPacer::new(1, now);
        for _ in 0..100 {
            pacer.record_write(1 << 20);
            assert_eq!(pacer.step_bytes(now), 4 << 20);
            assert_eq!(pacer.charge(4 << 20, now, now + STEP_TIME), Duration::ZERO);
            now += STEP_TIME;
        }
    }
}
