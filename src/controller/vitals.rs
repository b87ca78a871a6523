//! How the control plane and the data path, which are otherwise kept apart, tell that the other is stuck.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use floodmark_config::Timers;
use floodmark_host::{Attention, Host, Plane, SlowDiskLog, Task};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

#[derive(Default)]
pub struct Vitals {
    applied_version: AtomicU64,
    is_stuck: AtomicBool,
    next_job: AtomicU64,
    jobs: Mutex<BTreeMap<u64, Watched>>,
    /// When any job last made progress.
    last_progress: Mutex<Option<Instant>>,
    slow_disk_log: SlowDiskLog,
    /// When the control thread last showed that it runs.
    control_ran: Mutex<Option<Instant>>,
}

#[derive(Clone, Copy)]
struct Watched {
    what: &'static str,
    /// When it began, or last made progress.
    since: Instant,
    /// Whether it may be waiting its turn behind other jobs.
    is_queued: bool,
}

/// A job that is under way, until this is dropped.
#[must_use]
pub struct Job(Arc<Vitals>, u64);

/// The job that only shows that some data thread runs.
const PROBE: &str = "every data thread";

impl Vitals {
    /// `what` completes "… has been stuck".
    pub fn begin(self: &Arc<Self>, what: &'static str) -> Job {
        self.add(Watched { what, since: Instant::now(), is_queued: false })
    }

    /// For a job that waits behind others, and so is not stuck while any of those makes progress.
    pub fn enqueue(self: &Arc<Self>, what: &'static str) -> Job {
        self.add(Watched { what, since: Instant::now(), is_queued: true })
    }

    fn add(self: &Arc<Self>, job: Watched) -> Job {
        let number = self.next_job.fetch_add(1, Relaxed);
        self.jobs.lock().insert(number, job);
        Job(self.clone(), number)
    }

    /// The job that has gone longest without progress, and since when.
    fn longest_stalled(&self) -> Option<(&'static str, Instant)> {
        let last_progress = *self.last_progress.lock();
        let stalled_since = |job: &Watched| match last_progress {
            Some(progress) if job.is_queued => job.since.max(progress),
            _ => job.since,
        };
        self.jobs.lock().values().map(|job| (job.what, stalled_since(job))).min_by_key(|&(_, since)| since)
    }

    pub fn note_applied(&self, version: u64) {
        self.applied_version.store(version, Relaxed);
    }

    pub(crate) fn applied_version(&self) -> u64 {
        self.applied_version.load(Relaxed)
    }

    pub fn is_stuck(&self) -> bool {
        self.is_stuck.load(Relaxed)
    }

    /// Runs on the control plane, for as long as the node does.
    pub async fn show_control_runs(self: Arc<Self>, host: Host, timers: Timers) {
        loop {
            *self.control_ran.lock() = Some(Instant::now());
            sleep_until(host.next_beat(2 * timers.tick())).await;
        }
    }

    /// Whether the control thread has been stuck for so long that this node is about to be fenced, and would not hear
    /// of it. `attention` is that of the data thread that asks.
    pub fn is_control_stuck(&self, attention: &Attention, timers: Timers) -> bool {
        let limit = timers.session_timeout - timers.heartbeat_interval.max(timers.session_timeout / 4);
        self.control_ran.lock().is_some_and(|ran| attention.since(ran) > limit.max(timers.session_timeout / 2))
    }

    /// Ends once the control thread has not run for three session timeouts since this call. Runs on the data plane.
    pub async fn until_control_stuck(&self, timers: Timers) {
        let began = Instant::now();
        let mut attention = timers.attention(began);
        while attention.since(self.control_ran.lock().unwrap_or(began)) < 3 * timers.session_timeout {
            sleep(timers.tick()).await;
            attention.tick(Instant::now());
        }
    }

    /// Runs on the control plane.
    pub async fn watch(self: Arc<Self>, host: Host, timers: Timers) {
        let mut attention = Attention::new(3 * timers.session_timeout, Instant::now());
        let mut probe = None;
        loop {
            if probe.as_ref().is_none_or(Task::is_finished) {
                let job = self.begin(PROBE);
                probe = Some(host.on(Plane::Data).spawn(async move { drop(job) }));
            }
            sleep(timers.session_timeout).await;
            attention.tick(Instant::now());
            let stuck = self.longest_stalled().filter(|&(_, start)| attention.since(start) > timers.longest_stall());
            if let (false, Some((what, start))) = (self.is_stuck.swap(stuck.is_some(), Relaxed), stuck) {
                tracing::error!(
                    "{what} has been stuck for {:.0?}, so this broker lets itself be fenced",
                    start.elapsed()
                );
            }
        }
    }
}

impl Job {
    /// For when one of the job's steps has ended. A job with many steps on a slow disk is not stuck.
    pub fn note_progress(&self, now: Instant) {
        let Self(vitals, number) = self;
        if let Some(job) = vitals.jobs.lock().get_mut(number) {
            job.since = now;
        }
        let mut last_progress = vitals.last_progress.lock();
        *last_progress = (*last_progress).max(Some(now));
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let job = self.0.jobs.lock().remove(&self.1);
        if let Some(job) = job.filter(|job| job.what != PROBE) {
            self.0.slow_disk_log.note(job.what, job.since.elapsed());
        }
    }
}
