//! What the heartbeats know of the data path, from which they are otherwise kept apart.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use floodmark_config::Timers;
use floodmark_host::{Attention, Host, Plane, Task};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

#[derive(Default)]
pub struct Vitals {
    applied_version: AtomicU64,
    is_stuck: AtomicBool,
    next_job: AtomicU64,
    /// Oldest first.
    jobs: Mutex<BTreeMap<u64, (&'static str, Instant)>>,
}

/// A job that is under way, until this is dropped.
#[must_use]
pub struct Job(Arc<Vitals>, u64);

impl Vitals {
    /// `what` completes "… has been stuck".
    pub fn begin(self: &Arc<Self>, what: &'static str) -> Job {
        let number = self.next_job.fetch_add(1, Relaxed);
        self.jobs.lock().insert(number, (what, Instant::now()));
        Job(self.clone(), number)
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

    /// Runs on the control plane.
    pub async fn watch(self: Arc<Self>, host: Host, timers: Timers) {
        let mut attention = Attention::new(3 * timers.session_timeout, Instant::now());
        let mut probe = None;
        loop {
            if probe.as_ref().is_none_or(Task::is_finished) {
                let job = self.begin("every data thread");
                probe = Some(host.on(Plane::Data).spawn(async move { drop(job) }));
            }
            sleep(timers.session_timeout).await;
            attention.tick(Instant::now());
            let oldest = self.jobs.lock().values().next().copied();
            let stuck = oldest.filter(|&(_, start)| attention.since(start) > timers.longest_stall());
            if let (false, Some((what, start))) = (self.is_stuck.swap(stuck.is_some(), Relaxed), stuck) {
                tracing::error!(
                    "{what} has been stuck for {:.0?}, so this broker lets itself be fenced",
                    start.elapsed()
                );
            }
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.0.jobs.lock().remove(&self.1);
    }
}
