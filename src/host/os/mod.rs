//! The [`Host`] of a real machine: tokio runtimes, the system's clock, and its disk and network.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "this is the code that the rest must use")]

#[cfg(target_os = "linux")]
mod direct_file;
mod disk;
mod network;
#[cfg(target_os = "linux")]
mod process;
mod removed_file;

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Handle, Runtime};

pub use disk::OsDisk;

use crate::{BlockingJob, Host, Machine, Plane, PlantedBugs, Priority, run_steps};

/// The threads for blocking jobs that are not a log's, such as hashing passwords and building the console's pages.
const MAX_BLOCKING_THREADS: usize = 32;
/// More threads than the disk schedulers of any broker ask for. A thread exists only while it has work, and briefly
/// after.
const MAX_DISK_THREADS: usize = 4096;

/// The threads of a node: one per core for data, one for control, and pools for jobs that block.
pub struct Runtimes {
    data: Runtime,
    control: Runtime,
    /// Of these two runtimes, only the pools of blocking threads are used.
    disk: Runtime,
    low_priority_disk: Runtime,
    planted_bugs: PlantedBugs,
}

impl Runtimes {
    pub fn start() -> io::Result<Self> {
        raise_descriptor_limit();
        let data = Builder::new_multi_thread()
            .thread_name("data")
            .max_blocking_threads(MAX_BLOCKING_THREADS)
            .enable_all()
            .build()?;
        let control = Builder::new_multi_thread().thread_name("control").worker_threads(1).enable_all().build()?;
        let disk = Builder::new_current_thread().thread_name("disk").max_blocking_threads(MAX_DISK_THREADS).build()?;
        let low_priority_disk = Builder::new_current_thread()
            .thread_name("bulk")
            .max_blocking_threads(MAX_DISK_THREADS)
            .on_thread_start(lower_thread_priority)
            .build()?;
        control.spawn(keep_one_thread_each([disk.handle().clone(), low_priority_disk.handle().clone()]));
        Ok(Self { data, control, disk, low_priority_disk, planted_bugs: PlantedBugs::default() })
    }

    /// Plants bugs in the node. Only binaries built by tests call this.
    #[must_use]
    pub fn with_bugs(self, planted_bugs: PlantedBugs) -> Self {
        Self { planted_bugs, ..self }
    }

    /// Runs `main` on the calling thread, then abandons whatever is still running.
    pub fn run<T>(self, main: impl AsyncFnOnce(Host) -> T) -> T {
        let host = host(OsMachine {
            data: self.data.handle().clone(),
            control: self.control.handle().clone(),
            disk: self.disk.handle().clone(),
            low_priority_disk: self.low_priority_disk.handle().clone(),
            planted_bugs: self.planted_bugs,
        });
        let result = self.data.block_on(main(host));
        self.data.shutdown_background();
        self.control.shutdown_background();
        self.disk.shutdown_background();
        self.low_priority_disk.shutdown_background();
        result
    }
}

/// Gives each pool a job more often than an idle thread exits, which is after ten seconds. When the process is at its
/// limit of threads, tokio queues a job for a pool that has a thread, and panics for one that has none.
async fn keep_one_thread_each(pools: [Handle; 2]) {
    const INTERVAL: Duration = Duration::from_secs(7);
    loop {
        for pool in &pools {
            pool.spawn_blocking(|| ());
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// Does nothing except on Linux. Elsewhere, the nice value belongs to the whole process.
fn lower_thread_priority() {
    #[cfg(target_os = "linux")]
    {
        const NICE_INCREMENT: i32 = 10;
        // If a sandbox forbids this, the thread simply keeps its priority.
        let _ = rustix::process::nice(NICE_INCREMENT);
    }
}

/// Asks for SIGCONT when the parent process dies, so that a paused process wakes up and can notice. Works only on
/// Linux.
pub fn resume_when_parent_dies() -> io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::CONT))?;
    Ok(())
}

/// Raises the soft limit on open files as far as allowed. Connections and log files both count against it, and its
/// default is often 1,024 or less.
fn raise_descriptor_limit() {
    // macOS may report no hard limit, yet refuse an unlimited soft one.
    const MACOS_OPEN_MAX: u64 = 10_240;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let raise = |current| setrlimit(Resource::Nofile, Rlimit { current, maximum });
    if raise(maximum).is_err() {
        // If this fails too, the node runs within the limit that it has: see `Disk::max_descriptors`.
        let _ = raise(current.map(|current| current.max(MACOS_OPEN_MAX)));
    }
}

/// Returns a host on the caller's tokio runtime, for clients and tests.
pub fn current() -> Host {
    let runtime = Handle::current();
    host(OsMachine {
        data: runtime.clone(),
        control: runtime.clone(),
        disk: runtime.clone(),
        low_priority_disk: runtime,
        planted_bugs: PlantedBugs::default(),
    })
}

fn host(machine: OsMachine) -> Host {
    Host::new(Arc::new(OsDisk), Arc::new(network::OsNetwork), Arc::new(machine))
}

struct OsMachine {
    data: Handle,
    control: Handle,
    disk: Handle,
    low_priority_disk: Handle,
    planted_bugs: PlantedBugs,
}

impl OsMachine {
    fn runtime(&self, plane: Plane) -> &Handle {
        match plane {
            Plane::Control => &self.control,
            Plane::Data => &self.data,
        }
    }
}

impl Machine for OsMachine {
    fn spawn(&self, plane: Plane, task: BoxFuture<'static, ()>) {
        self.runtime(plane).spawn(task);
    }

    fn spawn_blocking(&self, plane: Plane, job: BlockingJob) {
        self.runtime(plane).spawn_blocking(move || {
            let deliver_result = job();
            deliver_result();
        });
    }

    fn spawn_disk_job(&self, priority: Priority, job: BoxFuture<'static, ()>) {
        let runtime = match priority {
            Priority::Normal => &self.disk,
            Priority::Low => &self.low_priority_disk,
        };
        runtime.spawn_blocking(move || run_steps(job));
    }

    fn wall_clock_ms(&self) -> i64 {
        SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or(Duration::ZERO).as_millis() as i64
    }

    fn random(&self) -> u64 {
        rand::random()
    }

    fn planted_bugs(&self) -> PlantedBugs {
        self.planted_bugs
    }

    fn host_name(&self) -> String {
        rustix::system::uname().nodename().to_string_lossy().into_owned()
    }

    fn cores(&self) -> usize {
        self.data.metrics().num_workers()
    }

    fn process_usage(&self) -> Option<crate::ProcessUsage> {
        process::process_usage()
    }

    fn boot_id(&self) -> Option<String> {
        let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        Some(id.trim().to_owned()).filter(|id| !id.is_empty())
    }
}
