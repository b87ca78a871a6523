//! How the control plane and the data plane, which are otherwise kept apart, each detect that the other is stuck.
//!
//! A node whose data threads or disk are stuck stops its heartbeats, so that it is fenced. A node whose control thread
//! is stuck turns its clients away, since it would not learn that it has been fenced.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::FailureTimeouts;
use floodmark_host::{Host, PauseAwareClock, Plane, SlowDiskLog, Task};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

/// The state that the two planes share in order to watch each other.
#[derive(Default)]
pub struct StallWatchdog {
    /// The newest metadata version that the replicas act on, which heartbeats report.
    applied_version: AtomicU64,
    /// Whether a job on the data plane is stuck.
    is_stuck: AtomicBool,
    next_job_id: AtomicU64,
    jobs: Mutex<BTreeMap<u64, JobProgress>>,
    /// When any job last made progress.
    last_progress: Mutex<Option<Instant>>,
    slow_disk_log: SlowDiskLog,
    /// When the control thread last showed that it is running.
    control_last_ran_at: Mutex<Option<Instant>>,
}

#[derive(Clone, Copy)]
struct JobProgress {
    description: &'static str,
    /// When the job began, or last made progress.
    last_progress_at: Instant,
    /// Whether the job may be queued behind other jobs.
    is_queued: bool,
}

/// A guard that keeps a job under watch until it is dropped.
#[must_use]
pub struct WatchedJob(Arc<StallWatchdog>, u64);

/// The description of an empty job, which only shows that some data thread is running.
const PROBE_JOB: &str = "every data thread";

impl StallWatchdog {
    /// Starts watching a job. `description` is the subject of the log line "… has been stuck".
    pub fn watch_job(self: &Arc<Self>, description: &'static str) -> WatchedJob {
        self.add_job(JobProgress { description, last_progress_at: Instant::now(), is_queued: false })
    }

    /// Starts watching a job that may wait behind others, and so is not stuck while any other job makes progress.
    pub fn watch_queued_job(self: &Arc<Self>, description: &'static str) -> WatchedJob {
        self.add_job(JobProgress { description, last_progress_at: Instant::now(), is_queued: true })
    }

    fn add_job(self: &Arc<Self>, job: JobProgress) -> WatchedJob {
        let job_id = self.next_job_id.fetch_add(1, Relaxed);
        self.jobs.lock().insert(job_id, job);
        WatchedJob(self.clone(), job_id)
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

    /// Whether a job on the data plane has made no progress for the stall timeout.
    pub fn is_stuck(&self) -> bool {
        self.is_stuck.load(Relaxed)
    }

    /// Records at short intervals that the control thread is running. Run it on the control plane.
    pub async fn record_control_ticks(self: Arc<Self>, host: Host, timeouts: FailureTimeouts) {
        loop {
            *self.control_last_ran_at.lock() = Some(Instant::now());
            sleep_until(host.next_tick(2 * timeouts.tick_interval())).await;
        }
    }

    /// Whether the control thread has been stuck for so long that this node is about to be fenced, and would not learn
    /// of that. `clock` belongs to the calling data thread.
    pub fn is_control_stuck(&self, clock: &PauseAwareClock, timeouts: FailureTimeouts) -> bool {
        let limit = timeouts.session_timeout - timeouts.heartbeat_interval.max(timeouts.session_timeout / 4);
        self.control_last_ran_at
            .lock()
            .is_some_and(|last_ran_at| clock.observed_time_since(last_ran_at) > limit.max(timeouts.session_timeout / 2))
    }

    /// Waits until the control thread has not run for three session timeouts since this call. Run it on the data plane.
    pub async fn until_control_stuck(&self, timeouts: FailureTimeouts) {
        let began = Instant::now();
        let mut clock = timeouts.pause_aware_clock(began);
        while clock.observed_time_since(self.control_last_ran_at.lock().unwrap_or(began)) < 3 * timeouts.session_timeout
        {
            sleep(timeouts.tick_interval()).await;
            clock.tick(Instant::now());
        }
    }

    /// Keeps [`Self::is_stuck`] up to date, by checking the watched jobs once in each session timeout. Run it on the
    /// control plane.
    pub async fn watch_data_plane(self: Arc<Self>, host: Host, timeouts: FailureTimeouts) {
        let mut clock = PauseAwareClock::new(3 * timeouts.session_timeout, Instant::now());
        let mut probe = None;
        loop {
            if probe.as_ref().is_none_or(Task::is_finished) {
                let job = self.watch_job(PROBE_JOB);
                probe = Some(host.on_plane(Plane::Data).spawn(async move { drop(job) }));
            }
            sleep(timeouts.session_timeout).await;
            clock.tick(Instant::now());
            let stuck = self
                .longest_stalled()
                .filter(|&(_, start)| clock.observed_time_since(start) > timeouts.stall_timeout());
            let was_stuck = self.is_stuck.swap(stuck.is_some(), Relaxed);
            if !was_stuck && let Some((description, start)) = stuck {
                tracing::error!(
                    "{description} has been stuck for {:.0?}, so this broker lets itself be fenced",
                    start.elapsed()
                );
            }
        }
    }
}

impl WatchedJob {
    /// Records that one of the job's steps has ended, so that a job with many steps on a slow disk does not seem stuck.
    pub fn record_progress(&self, now: Instant) {
        let Self(watchdog, job_id) = self;
        if let Some(job) = watchdog.jobs.lock().get_mut(job_id) {
            job.last_progress_at = now;
        }
        let mut last_progress = watchdog.last_progress.lock();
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
