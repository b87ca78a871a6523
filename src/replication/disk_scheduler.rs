//! The scheduler that runs every job that waits for one log directory's disk.
//!
//! Jobs are queued by [`JobClass`], and each class has its own number of threads. So a producer's flush never queues
//! behind a compaction or a cold read, and a slow directory takes no thread from another.
//!
//! The jobs that change one log's files must not overlap. Each log has a [`LogJobs`] for that. A job whose log is busy
//! steps aside without holding a thread, and runs as soon as the log is free.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use floodmark_host::{Host, Priority, end_of_step};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::oneshot;

/// How urgent a job is.
#[derive(Clone, Copy, Debug)]
pub enum JobClass {
    /// A commit of the write-ahead log.
    Commit,
    /// Anything else that a producer, a failover or a change of metadata waits for.
    Urgent,
    /// A read that has missed the page cache.
    Read,
    /// Storing a log start offset. Retention may queue thousands of these at once, so they are not `Urgent`. A
    /// DeleteRecords request waits for one, so they are not `Background` either.
    LogStart,
    /// The periodic flushes, and deleting segments.
    Background,
    /// Work that copies whole segments: compaction, and moves between directories.
    Bulk,
}

impl JobClass {
    const COUNT: usize = Self::Bulk as usize + 1;

    /// The most jobs of this class that run at once. A device serves several fsyncs or reads in the time of one. Reads
    /// and copies also compute checksums, and so can use every core.
    fn max_threads(self, cores: usize) -> usize {
        match self {
            Self::Commit => 1,
            Self::Urgent => 16,
            Self::Read => cores.max(8),
            Self::LogStart | Self::Background => 4,
            Self::Bulk => cores.max(2),
        }
    }

    fn priority(self) -> Priority {
        if let Self::Bulk = self { Priority::Low } else { Priority::Normal }
    }
}

/// One log directory's queues of jobs.
pub struct DiskScheduler {
    host: Host,
    queues: [Mutex<JobQueue>; JobClass::COUNT],
}

/// The jobs of one class.
#[derive(Default)]
struct JobQueue {
    waiting: VecDeque<Job>,
    threads: usize,
}

struct Job {
    class: JobClass,
    /// The log whose files this job changes, if any.
    log: Option<Arc<LogJobs>>,
    /// Whether the log has been handed to this job by the one before it.
    has_log: bool,
    chore: Option<Chore>,
    work: BoxFuture<'static, ()>,
}

/// A job that does whatever of its kind the log needs at the moment when it starts. Queueing it twice would gain
/// nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Chore {
    /// The flush that the leader's directives call for.
    DirectedFlush,
    /// The flush that a timer calls for.
    TimedFlush,
    StoreLogStart,
    DeleteFirstSegment,
}

/// Keeps the jobs that change one log's files from overlapping, whichever directory's scheduler runs them.
#[derive(Default)]
pub struct LogJobs(Mutex<LogJobsState>);

#[derive(Default)]
struct LogJobsState {
    is_busy: bool,
    /// The jobs that found the log busy, oldest first, each with its scheduler.
    set_aside: VecDeque<(Arc<DiskScheduler>, Job)>,
    /// The chores that are queued and have not started.
    queued_chores: BTreeSet<Chore>,
}

impl DiskScheduler {
    pub fn new(host: &Host) -> Arc<Self> {
        Arc::new(Self { host: host.clone(), queues: Default::default() })
    }

    /// Queues a disk job (see [`end_of_step`]). With `log`, it overlaps no other job of that log. It runs to its end
    /// even if nobody awaits the result.
    pub fn run<T, F>(
        self: &Arc<Self>,
        class: JobClass,
        log: Option<&Arc<LogJobs>>,
        job: F,
    ) -> impl Future<Output = T> + Send + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        let work = async move {
            let result = job.await;
            end_of_step().await;
            // Sending fails only if the caller no longer wants the result.
            drop(sender.send(result));
        };
        self.push(
            Job { class, log: log.cloned(), has_log: false, chore: None, work: Box::pin(work) },
            VecDeque::push_back,
        );
        async {
            match receiver.await {
                Ok(result) => result,
                // The machine is going down, and the caller with it.
                Err(_) => std::future::pending().await,
            }
        }
    }

    /// Queues the job that `make_job` returns, unless the same chore of this log is still waiting to start.
    pub fn queue_chore(
        self: &Arc<Self>,
        log: &Arc<LogJobs>,
        chore: Chore,
        make_job: impl FnOnce() -> BoxFuture<'static, ()>,
    ) {
        let class = match chore {
            Chore::DirectedFlush | Chore::TimedFlush => JobClass::Urgent,
            Chore::StoreLogStart => JobClass::LogStart,
            Chore::DeleteFirstSegment => JobClass::Background,
        };
        let is_new = log.0.lock().queued_chores.insert(chore);
        if is_new {
            self.push(
                Job { class, log: Some(log.clone()), has_log: false, chore: Some(chore), work: make_job() },
                VecDeque::push_back,
            );
        }
    }

    /// Adds `job` to its queue with `insert`, and starts another thread if the class may have one.
    fn push(self: &Arc<Self>, job: Job, insert: fn(&mut VecDeque<Job>, Job)) {
        let class = job.class;
        let mut queue = self.queues[class as usize].lock();
        insert(&mut queue.waiting, job);
        let needs_thread = queue.threads < class.max_threads(self.host.cores());
        queue.threads += usize::from(needs_thread);
        drop(queue);
        if needs_thread {
            self.host.spawn_disk_job(class.priority(), Worker { scheduler: self.clone(), class, is_done: false }.run());
        }
    }
}

/// A thread that runs one class's jobs until none is left.
struct Worker {
    scheduler: Arc<DiskScheduler>,
    class: JobClass,
    is_done: bool,
}

impl Worker {
    async fn run(mut self) {
        while let Some(job) = self.next_job() {
            let Some(Job { log, work, .. }) = self.claim_log(job) else { continue };
            let _claim = log.map(LogClaim);
            work.await;
            end_of_step().await;
        }
    }

    fn next_job(&mut self) -> Option<Job> {
        let mut queue = self.scheduler.queues[self.class as usize].lock();
        let job = queue.waiting.pop_front();
        self.is_done = job.is_none();
        queue.threads -= usize::from(self.is_done);
        job
    }

    /// Marks the job's log as busy and returns the job. If the log is busy already, it sets the job aside instead.
    fn claim_log(&self, job: Job) -> Option<Job> {
        let Some(log) = job.log.clone() else { return Some(job) };
        let mut state = log.0.lock();
        if state.is_busy && !job.has_log {
            state.set_aside.push_back((self.scheduler.clone(), job));
            return None;
        }
        state.is_busy = true;
        if let Some(chore) = job.chore {
            state.queued_chores.remove(&chore);
        }
        Some(job)
    }
}

impl Drop for Worker {
    /// A worker is dropped early only when the machine goes down. The queued jobs refer to their scheduler, and would
    /// keep it and its whole node in memory.
    fn drop(&mut self) {
        if !self.is_done {
            let mut queue = self.scheduler.queues[self.class as usize].lock();
            let abandoned = std::mem::take(&mut queue.waiting);
            queue.threads -= 1;
            drop(queue);
            drop(abandoned);
        }
    }
}

/// A running job's hold on its log.
struct LogClaim(Arc<LogJobs>);

impl Drop for LogClaim {
    /// Hands the log to the oldest job that was set aside, so that a stream of flushes cannot starve a truncation.
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        let next = state.set_aside.pop_front();
        state.is_busy = next.is_some();
        drop(state);
        if let Some((scheduler, job)) = next {
            // The log's producers may be waiting behind this job, so it must not wait for a thread of a slower class.
            scheduler.push(Job { class: JobClass::Urgent, has_log: true, ..job }, VecDeque::push_front);
        }
    }
}
