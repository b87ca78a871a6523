//! One log directory as its replicas use it: its disk scheduler, and the group commit of its write-ahead log.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use floodmark_host::{Host, end_of_step};
use floodmark_storage::WriteAheadLog;
use floodmark_wire::PartitionId;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Replica;
use crate::disk_scheduler::{DiskScheduler, JobClass};
use crate::replica_state::{EventContext, ReplicaState};
use crate::replicas::ReplicaContext;

const MAX_WAIT_FOR_REPLICA: Duration = Duration::from_millis(1);

/// One entry of `log.dirs`.
pub struct LogDirectory {
    pub path: PathBuf,
    pub scheduler: Arc<DiskScheduler>,
    wal: Arc<WriteAheadLog>,
    /// The replicas that wait for the next commit. A job for that commit is queued whenever there are any.
    waiting: Mutex<BTreeMap<PartitionId, Weak<Replica>>>,
}

impl LogDirectory {
    pub fn new(host: &Host, path: &Path, wal: &Arc<WriteAheadLog>) -> Arc<Self> {
        let scheduler = DiskScheduler::new(host);
        Arc::new(Self { path: path.to_owned(), scheduler, wal: wal.clone(), waiting: Mutex::default() })
    }

    /// Has the write-ahead log committed soon, and then tells the replica. One commit runs at a time, and
    /// whatever any replica appends meanwhile shares the next.
    pub fn request_commit(self: &Arc<Self>, context: &Arc<ReplicaContext>, id: PartitionId, replica: &Weak<Replica>) {
        let mut waiting = self.waiting.lock();
        let is_first = waiting.is_empty();
        waiting.insert(id, replica.clone());
        drop(waiting);
        if is_first {
            // Dropping the handle leaves the job running.
            drop(self.scheduler.run(JobClass::Commit, None, self.clone().commit(context.clone(), Instant::now())));
        }
    }

    async fn commit(self: Arc<Self>, context: Arc<ReplicaContext>, requested_at: Instant) {
        let watched_job = context.control.watchdog.watch_job("a flush of the write-ahead log");
        // These replicas queued their records before they asked, so the commit below covers them.
        let replicas = std::mem::take(&mut *self.waiting.lock());
        let began = Instant::now();
        let committed = self.wal.commit();
        end_of_step().await;
        let now = Instant::now();
        watched_job.record_progress(now);
        context.metrics.flush_times.observe(now - began);
        context.record_flush_delay(&self.path.display(), now - requested_at);
        match committed {
            Err(error) if error.is_failed_fsync() => context.fail_directory(&self.path, &error),
            // After any other error, each replica flushes its own segments, and reports what is wrong with the disk.
            _ => {}
        }
        for replica in replicas.values().filter_map(Weak::upgrade) {
            let context = context.clone();
            let on_commit = move |state: &mut ReplicaState, event: &mut EventContext| {
                if context.may_flush(&state.local.log) {
                    state.on_wal_commit(event);
                }
            };
            // A replica that is being truncated or moved holds its lock for long, and must not delay the others.
            if replica.try_handle(MAX_WAIT_FOR_REPLICA, &on_commit).is_none() {
                drop(self.scheduler.run(JobClass::Urgent, None, async move { replica.handle(on_commit) }));
            }
        }
        if self.wal.needs_logs_flushed() {
            context.is_flush_round_due.notify_one();
        }
    }
}
