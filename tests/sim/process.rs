//! A simulated process, from its start to its exit: a set of tasks that can be paused or killed together.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker, ready};
use std::time::Duration;

use floodmark_host::{BlockingJob, Machine, Plane, PlantedBugs, Priority, watch};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tracing::{Instrument, Span};

use crate::World;
use crate::disk::{Device, SimDisk};
use crate::invariants::InvariantChecker;
use crate::world::describe_panic;

/// The state of a machine that outlives the processes on it, apart from its disk.
pub struct Computer {
    pub name: String,
    /// Serves as the boot id, from which a node learns whether the page cache has survived.
    pub boot_count: Mutex<u32>,
    /// How far this machine's wall clock is ahead of the true time.
    pub clock_error_ms: Mutex<i64>,
    /// The plane whose blocking jobs do not start, as if its disk had hung.
    pub stuck_disk_plane: watch::Sender<Option<Plane>>,
}

impl Computer {
    pub fn new(name: &str) -> Arc<Self> {
        Arc::new(Self {
            name: name.to_owned(),
            boot_count: Mutex::default(),
            clock_error_ms: Mutex::default(),
            stuck_disk_plane: watch::Sender::new(None),
        })
    }
}

/// One run of a node, or the clients. It is the [`Machine`] through which their code spawns tasks and reads the clock.
pub struct Process {
    this: Weak<Self>,
    world: Arc<World>,
    computer: Arc<Computer>,
    device: Arc<Mutex<Device>>,
    checker: Arc<InvariantChecker>,
    span: Span,
    /// The process's tasks, or `None` once it has been killed.
    tasks: Mutex<Option<JoinSet<()>>>,
    pause: Mutex<PauseState>,
}

/// Which of a process's tasks are paused.
#[derive(Default)]
struct PauseState {
    /// The planes whose tasks do not run.
    paused_planes: Vec<Plane>,
    /// The tasks that were polled while paused, to be woken when the process resumes.
    blocked_tasks: Vec<Waker>,
}

impl Process {
    pub fn new(
        world: &Arc<World>,
        computer: &Arc<Computer>,
        disk: &SimDisk,
        checker: &Arc<InvariantChecker>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            world: world.clone(),
            computer: computer.clone(),
            device: disk.device.clone(),
            checker: checker.clone(),
            span: tracing::error_span!(parent: None, "on", host = computer.name),
            tasks: Mutex::new(Some(JoinSet::new())),
            pause: Mutex::default(),
        })
    }

    /// Stops every task for good. Returns once they have all been dropped, which closes their sockets.
    pub async fn kill(&self) {
        let tasks = self.tasks.lock().take();
        tasks.unwrap_or_default().shutdown().await;
    }

    /// Stops polling every task until [`Self::resume`], as SIGSTOP does.
    pub fn pause(&self) {
        self.pause.lock().paused_planes = vec![Plane::Control, Plane::Data];
    }

    pub fn pause_plane(&self, plane: Plane) {
        self.pause.lock().paused_planes.push(plane);
    }

    pub fn resume(&self) {
        let pause = std::mem::take(&mut *self.pause.lock());
        for waker in pause.blocked_tasks {
            waker.wake();
        }
    }
}

impl Machine for Process {
    fn spawn(&self, plane: Plane, task: BoxFuture<'static, ()>) {
        let process = self.this.upgrade().unwrap();
        let mut task = AssertUnwindSafe(task).catch_unwind();
        let pausable_task = std::future::poll_fn(move |context| {
            let mut pause = process.pause.lock();
            if pause.paused_planes.contains(&plane) {
                pause.blocked_tasks.push(context.waker().clone());
                return Poll::Pending;
            }
            drop(pause);
            if let Err(panic) = ready!(task.poll_unpin(context)) {
                process.world.fail(format!("{} panicked: {}", process.computer.name, describe_panic(&panic)));
            }
            Poll::Ready(())
        });
        if let Some(tasks) = &mut *self.tasks.lock() {
            // Remove the finished tasks, so that the set does not grow without bound.
            while tasks.try_join_next().is_some() {}
            tasks.spawn(pausable_task.instrument(self.span.clone()));
        }
    }

    /// Runs `job` in one step after a short random delay. The clock cannot advance inside the job, so the time that its
    /// fsyncs would have taken passes afterwards, before the result is delivered.
    fn spawn_blocking(&self, plane: Plane, job: BlockingJob) {
        let delay = self.world.random_millis(0..3);
        let mut stuck_plane = self.computer.stuck_disk_plane.subscribe();
        let device = self.device.clone();
        let run = async move {
            tokio::time::sleep(delay).await;
            stuck_plane.wait_until(|&stuck_plane| stuck_plane != Some(plane)).await;
            device.lock().slow_fsyncs = 0;
            let deliver_result = job();
            let slow_fsyncs = device.lock().slow_fsyncs;
            // Each fsync takes the disk's current time, so that healing the disk shortens the rest of the job.
            for _ in 0..slow_fsyncs {
                let fsync_time = device.lock().fsync_time;
                tokio::time::sleep(fsync_time).await;
            }
            deliver_result();
        };
        self.spawn(plane, run.boxed());
    }

    /// Runs one step of `job` at a time. After a step with an fsync, the rest of the node runs for as long as that
    /// would have taken, and the process may be killed.
    fn spawn_disk_job(&self, _priority: Priority, mut job: BoxFuture<'static, ()>) {
        let mut stuck_plane = self.computer.stuck_disk_plane.subscribe();
        let device = self.device.clone();
        let world = self.world.clone();
        let run = async move {
            tokio::time::sleep(world.random_millis(0..3)).await;
            loop {
                stuck_plane.wait_until(|&stuck_plane| stuck_plane != Some(Plane::Data)).await;
                device.lock().slow_fsyncs = 0;
                let fsyncs_before = device.lock().fsync_count;
                if (&mut job).now_or_never().is_some() {
                    return;
                }
                let has_fsynced = device.lock().fsync_count > fsyncs_before;
                let jitter = if has_fsynced { world.random_millis(0..2) } else { Duration::ZERO };
                let fsync_time = device.lock().fsync_time;
                let step_time = fsync_time * device.lock().slow_fsyncs + jitter;
                if step_time.is_zero() {
                    tokio::task::yield_now().await;
                } else {
                    tokio::time::sleep(step_time).await;
                }
            }
        };
        self.spawn(Plane::Data, run.boxed());
    }

    fn wall_clock_ms(&self) -> i64 {
        self.world.wall_clock_ms() + *self.computer.clock_error_ms.lock()
    }

    fn random(&self) -> u64 {
        self.world.random(0..u64::MAX)
    }

    fn host_name(&self) -> String {
        self.computer.name.clone()
    }

    fn cores(&self) -> usize {
        2
    }

    fn boot_id(&self) -> Option<String> {
        Some(self.computer.boot_count.lock().to_string())
    }

    fn planted_bugs(&self) -> PlantedBugs {
        self.world.planted_bugs()
    }

    fn report_to_simulator(&self, event: &dyn Any) {
        self.checker.on_event(event);
    }
}
