//! How the control plane and the data path, which are otherwise kept apart, tell that the other is stuck.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use floodmark_config::FailureTimeouts;
use floodmark_host::{Host, PauseAwareClock, Plane, SlowDiskLog, Task};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

#[derive(Default)]
pub struct StallWatchdog {
    applied_version: AtomicU64,
    is_stuck: AtomicBool,
    next_job_id: AtomicU64,
    jobs: Mutex<BTreeMap<u64, JobProgress>>,
    /// When any job last made progress.
    last_progress: Mutex<Option<Instant>>,
    slow_disk_log: SlowDiskLog,
    /// When the control thread last showed that it runs.
    control_last_ran_at: Mutex<Option<Instant>>,
}

#[derive(Clone, Copy)]
struct JobProgress {
    description: &'static str,
    /// When it began, or last made progress.
    last_progress_at: Instant,
    /// Whether it may be waiting its turn behind other jobs.
    is_queued: bool,
}

/// A job that is under way, until this is dropped.
#[must_use]
pub struct WatchedJob(Arc<StallWatchdog>, u64);

/// The job that only shows that some data thread runs.
const PROBE_JOB: &str = "every data thread";

impl StallWatchdog {
    /// `what` completes "… has been stuck".
    pub fn watch_job(self: &Arc<Self>, what: &'static str) -> WatchedJob {
        self.add_job(JobProgress { description: what, last_progress_at: Instant::now(), is_queued: false })
    }

    /// For a job that waits behind others, and so is not stuck while any of those makes progress.
    pub fn watch_queued_job(self: &Arc<Self>, what: &'static str) -> WatchedJob {
        self.add_job(JobProgress { description: what, last_progress_at: Instant::now(), is_queued: true })
    }

    fn add_job(self: &Arc<Self>, job: JobProgress) -> WatchedJob {
        let number = self.next_job_id.fetch_add(1, Relaxed);
        self.jobs.lock().insert(number, job);
        WatchedJob(self.clone(), number)
    }

    /// The job that has gone longest without progress, and since when.
    fn longest_stalled(&self) -> Option<(&'static str, Instant)> {
        let last_progress = *self.last_progress.lock();
        let stalled_since = |job: &JobProgress| match last_progress {
            Some(progress) if job.is_queued => job.last_progress_at.max(progress),
            _ => job.last_progress_at,
        };
        self.jobs.lock().values().map(|job| (job.description, stalled_since(job))).min_by_key(|&(_, since)| since)
    }

    pub fn set_applied_version(&self, version: u64) {
        self.applied_version.store(version, Relaxed);
    }

    pub(crate) fn applied_version(&self) -> u64 {
        self.applied_version.load(Relaxed)
    }

    pub fn is_stuck(&self) -> bool {
        self.is_stuck.load(Relaxed)
    }

    /// Runs on the control plane, for as long as the node does.
    pub async fn record_control_ticks(self: Arc<Self>, host: Host, timers: FailureTimeouts) {
        loop {
            *self.control_last_ran_at.lock() = Some(Instant::now());
            sleep_until(host.next_tick(2 * timers.tick_interval())).await;
        }
    }

    /// Whether the control thread has been stuck for so long that this node is about to be fenced, and would not hear
    /// of it. `attention` is that of the data thread that asks.
    pub fn is_control_stuck(&self, attention: &PauseAwareClock, timers: FailureTimeouts) -> bool {
        let limit = timers.session_timeout - timers.heartbeat_interval.max(timers.session_timeout / 4);
        self.control_last_ran_at
            .lock()
            .is_some_and(|ran| attention.observed_time_since(ran) > limit.max(timers.session_timeout / 2))
    }

    /// Ends once the control thread has not run for three session timeouts since this call. Runs on the data plane.
    pub async fn until_control_stuck(&self, timers: FailureTimeouts) {
        let began = Instant::now();
        let mut attention = timers.pause_aware_clock(began);
        while attention.observed_time_since(self.control_last_ran_at.lock().unwrap_or(began))
            < 3 * timers.session_timeout
        {
            sleep(timers.tick_interval()).await;
            attention.tick(Instant::now());
        }
    }

    /// Runs on the control plane.
    pub async fn watch_data_plane(self: Arc<Self>, host: Host, timers: FailureTimeouts) {
        let mut attention = PauseAwareClock::new(3 * timers.session_timeout, Instant::now());
        let mut probe = None;
        loop {
            if probe.as_ref().is_none_or(Task::is_finished) {
                let job = self.watch_job(PROBE_JOB);
                probe = Some(host.on_plane(Plane::Data).spawn(async move { drop(job) }));
            }
            sleep(timers.session_timeout).await;
            attention.tick(Instant::now());
            let stuck = self
                .longest_stalled()
                .filter(|&(_, start)| attention.observed_time_since(start) > timers.stall_timeout());
            if let (false, Some((what, start))) = (self.is_stuck.swap(stuck.is_some(), Relaxed), stuck) {
                tracing::error!(
                    "{what} has been stuck for {:.0?}, so this broker lets itself be fenced",
                    start.elapsed()
                );
            }
        }
    }
}

impl WatchedJob {
    /// For when one of the job's steps has ended. A job with many steps on a slow disk is not stuck.
    pub fn record_progress(&self, now: Instant) {
        let Self(vitals, number) = self;
        if let Some(job) = vitals.jobs.lock().get_mut(number) {
            job.last_progress_at = now;
        }
        let mut last_progress = vitals.last_progress.lock();
        *last_progress = (*last_progress).max(Some(now));
    }
}

impl Drop for WatchedJob {
    fn drop(&mut self) {
        let job = self.0.jobs.lock().remove(&self.1);
        if let Some(job) = job.filter(|job| job.description != PROBE_JOB) {
            self.0.slow_disk_log.log_if_slow(job.description, job.last_progress_at.elapsed());
        }
    }
}
