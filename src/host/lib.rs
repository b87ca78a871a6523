//! All that a node needs from its machine: disk, network, wall clock, randomness and spawning.
//!
//! Everything else in a node reaches the outside through a [`Host`]. That lets the simulator run whole nodes and replay
//! them from a seed. Monotonic time comes from tokio. This crate knows nothing of Kafka or Raft.
//!
//! To keep replays exact, every `select!` in a node is `biased`, and [`watch`] replaces tokio's watch channel.

mod disk;
mod fatal;
mod network;
pub mod os;
mod parallel;
mod pause_aware_clock;
mod payload;
mod planted;
mod rate_limited_log;
mod resolver;
mod slow_disk;
mod steps;
mod task;
pub mod watch;

use std::any::Any;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::Instant;

pub use disk::{Disk, DiskError, DiskResult, DiskSpace, File, FileId, FileLock, IoContext, OpenMode, is_disk_full};
pub use fatal::FatalSignal;
pub use network::{Address, Listener, Network, Socket, SocketReader, SocketWriter};
pub use parallel::try_map_in_parallel;
pub use pause_aware_clock::PauseAwareClock;
pub use payload::{Chunk, FileRange, Payload, SendfileGuard};
pub use planted::PlantedBugs;
pub use rate_limited_log::RateLimitedLog;
pub use slow_disk::SlowDiskLog;
pub use steps::{end_of_step, lock_without_stalling_runtime, run_steps, without_stalling_runtime};
pub use task::{Task, TaskSet};

/// A handle to one machine. Clones are cheap.
#[derive(Clone)]
pub struct Host {
    pub disk: Arc<dyn Disk>,
    pub network: Arc<dyn Network>,
    machine: Arc<dyn Machine>,
    /// Where this handle spawns tasks and blocking jobs.
    plane: Plane,
    /// The instant to which [`Self::next_tick`] aligns all periodic work.
    first_tick: Arc<OnceLock<Instant>>,
    resolver: Arc<resolver::Resolver>,
}

/// The part of a machine that is neither disk nor network.
pub trait Machine: Send + Sync {
    fn spawn(&self, plane: Plane, task: BoxFuture<'static, ()>);
    fn spawn_blocking(&self, plane: Plane, job: BlockingJob);
    /// See [`Host::spawn_disk_job`].
    fn spawn_disk_job(&self, priority: Priority, job: BoxFuture<'static, ()>);
    fn wall_clock_ms(&self) -> i64;
    fn random(&self) -> u64;
    fn host_name(&self) -> String;
    /// How many threads can run at once, within any CPU limit of the process.
    fn cores(&self) -> usize;
    /// An id that changes at every boot, and so whenever the page cache may have been lost. `None` if the system has
    /// none.
    fn boot_id(&self) -> Option<String>;

    /// `None` if the system does not say. This reads files, though not from a disk.
    fn process_usage(&self) -> Option<ProcessUsage> {
        None
    }

    /// The bugs that a test has planted in this node. There are none in production.
    fn planted_bugs(&self) -> PlantedBugs {
        PlantedBugs::default()
    }

    /// See [`Host::report_to_simulator`].
    fn report_to_simulator(&self, _event: &dyn Any) {}
}

/// What a process uses of its machine.
pub struct ProcessUsage {
    pub cpu_seconds: f64,
    /// As a Unix time.
    pub start_time_seconds: f64,
    pub resident_bytes: u64,
    pub virtual_bytes: u64,
    pub threads: u64,
    pub open_descriptors: u64,
}

/// A job that may block on the disk. It returns a closure that delivers its result to the caller. Delivery is a
/// separate step so that the simulator can delay it by the time that the job's fsyncs would have taken.
pub type BlockingJob = Box<dyn FnOnce() -> Box<dyn FnOnce() + Send> + Send>;

/// Where a task runs. The control plane has a thread of its own, so that load cannot delay a heartbeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plane {
    Control,
    Data,
}

/// How a disk job's thread competes for a core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    Normal,
    /// It gets about a tenth of a core that a normal thread also wants.
    Low,
}

impl Host {
    pub fn new(disk: Arc<dyn Disk>, network: Arc<dyn Network>, machine: Arc<dyn Machine>) -> Self {
        Self { disk, network, machine, plane: Plane::Data, first_tick: Arc::default(), resolver: Arc::default() }
    }

    pub fn machine(&self) -> &Arc<dyn Machine> {
        &self.machine
    }

    /// Returns a handle to this machine that spawns onto `plane`.
    pub fn on_plane(&self, plane: Plane) -> Self {
        Self { plane, ..self.clone() }
    }

    /// Runs `future` until it ends or the returned task is dropped.
    pub fn spawn<T: Send + 'static>(&self, future: impl Future<Output = T> + Send + 'static) -> Task<T> {
        let (task, driver) = Task::new(future);
        self.machine.spawn(self.plane, Box::pin(driver));
        task
    }

    /// Runs a job that may block on the disk, on a thread pool. The job starts at once, and runs to completion even if
    /// nobody awaits its result.
    pub fn blocking<T, F>(&self, job: F) -> impl Future<Output = T> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> T + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        let job: BlockingJob = Box::new(move || {
            let result = job();
            // Sending fails only if the caller no longer wants the result.
            Box::new(move || drop(sender.send(result)))
        });
        self.machine.spawn_blocking(self.plane, job);
        async {
            match receiver.await {
                Ok(result) => result,
                // The machine is going down, and the caller with it.
                Err(_) => std::future::pending().await,
            }
        }
    }

    /// Like [`Self::blocking`], but first waits for one of `permits`. The job itself holds the permit until it ends, so
    /// callers that give up cannot pile up jobs.
    pub async fn blocking_with_permit<T: Send + 'static>(
        &self,
        permits: &Arc<Semaphore>,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let permit = permits.clone().acquire_owned().await;
        self.blocking(move || {
            let result = job();
            drop(permit);
            result
        })
        .await
    }

    /// Runs a job that waits for a data directory's disk, in steps (see [`end_of_step`]), on a thread of its own.
    /// Nothing limits the number of these threads, so the caller must.
    pub fn spawn_disk_job(&self, priority: Priority, job: impl Future<Output = ()> + Send + 'static) {
        self.machine.spawn_disk_job(priority, Box::pin(job));
    }

    /// Returns when work that recurs every `period` is next due. All periodic work is aligned to one starting instant,
    /// so that it shares wake-ups, which are most of what an idle node costs.
    pub fn next_tick(&self, period: Duration) -> Instant {
        let now = Instant::now();
        let first_tick = *self.first_tick.get_or_init(|| now);
        let nanos_since_last_tick = (now - first_tick).as_nanos() % period.as_nanos().max(1);
        now + period - Duration::from_nanos(nanos_since_last_tick as u64)
    }

    /// Milliseconds since the Unix epoch. It may jump; measure durations with `tokio::time::Instant`.
    pub fn wall_clock_ms(&self) -> i64 {
        self.machine.wall_clock_ms()
    }

    pub fn random(&self) -> u64 {
        self.machine.random()
    }

    pub fn random_u128(&self) -> u128 {
        u128::from(self.random()) << 64 | u128::from(self.random())
    }

    pub fn host_name(&self) -> String {
        self.machine.host_name()
    }

    pub fn cores(&self) -> usize {
        self.machine.cores()
    }

    pub fn boot_id(&self) -> Option<String> {
        self.machine.boot_id()
    }

    pub fn planted_bugs(&self) -> PlantedBugs {
        self.machine.planted_bugs()
    }

    /// Reports an event that the simulator checks or counts. On a real machine this does nothing.
    pub fn report_to_simulator(&self, event: &dyn Any) {
        self.machine.report_to_simulator(event);
    }
}
