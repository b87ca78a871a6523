//! One life of one process: its tasks, which can be paused or killed together.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use floodmark_host::{BlockingJob, Machine, Plane, PlantedBugs, watch};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tracing::{Instrument, Span};

use crate::World;
use crate::disk::{Device, SimDisk};
use crate::invariants::InvariantChecker;
use crate::world::describe_panic;

/// What outlives a process.
pub struct Computer {
    pub name: String,
    pub boot_count: Mutex<u32>,
    pub clock_error_ms: Mutex<i64>,
    /// The plane whose blocking jobs get nowhere.
    pub stuck_disk_plane: watch::Sender<Option<Plane>>,
}

impl Computer {
    pub fn new(name: &str) -> Arc<Self> {
        let (boots, clock_error_ms) = Default::default();
        Arc::new(Self {
            name: name.to_owned(),
            boot_count: boots,
            clock_error_ms,
            stuck_disk_plane: watch::Sender::new(None),
        })
    }
}

pub struct Process {
    this: Weak<Self>,
    world: Arc<World>,
    computer: Arc<Computer>,
    device: Arc<Mutex<Device>>,
    checker: Arc<InvariantChecker>,
    span: Span,
    /// `None` once killed.
    tasks: Mutex<Option<JoinSet<()>>>,
    pause: Mutex<PauseState>,
}

#[derive(Default)]
struct PauseState {
    /// The planes whose tasks do not run.
    paused_planes: Vec<Plane>,
    /// The tasks that have tried to run meanwhile.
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

    /// No task runs again. Returns once they have all been dropped, and their sockets with them.
    pub async fn kill(&self) {
        let tasks = self.tasks.lock().take();
        tasks.unwrap_or_default().shutdown().await;
    }

    pub fn pause(&self) {
        self.pause.lock().paused_planes = vec![Plane::Control, Plane::Data];
    }

    pub fn pause_plane(&self, plane: Plane) {
        self.pause.lock().paused_planes.push(plane);
    }

    pub fn resume(&self) {
        let pause = std::mem::take(&mut *self.pause.lock());
        pause.blocked_tasks.into_iter().for_each(Waker::wake);
    }
}

impl Machine for Process {
    fn spawn(&self, plane: Plane, task: BoxFuture<'static, ()>) {
        let (process, mut task) = (self.this.upgrade().unwrap(), AssertUnwindSafe(task).catch_unwind());
        let gated = std::future::poll_fn(move |context| {
            let mut pause = process.pause.lock();
            if pause.paused_planes.contains(&plane) {
                pause.blocked_tasks.push(context.waker().clone());
                return Poll::Pending;
            }
            drop(pause);
            task.poll_unpin(context).map(|outcome| {
                outcome.unwrap_or_else(|panic| {
                    process.world.fail(format!("{} panicked: {}", process.computer.name, describe_panic(&panic)))
                })
            })
        });
        if let Some(tasks) = &mut *self.tasks.lock() {
            while tasks.try_join_next().is_some() {}
            tasks.spawn(gated.instrument(self.span.clone()));
        }
    }

    fn spawn_blocking(&self, plane: Plane, job: BlockingJob) {
        let delay = self.world.random_millis(0..3);
        let mut stuck = self.computer.stuck_disk_plane.subscribe();
        let device = self.device.clone();
        let run = async move {
            tokio::time::sleep(delay).await;
            stuck.wait_until(|&stuck| stuck != Some(plane)).await;
            device.lock().time_in_fsyncs = Duration::ZERO;
            let deliver_result = job();
            let time_in_syncs = std::mem::take(&mut device.lock().time_in_fsyncs);
            if !time_in_syncs.is_zero() {
                tokio::time::sleep(time_in_syncs).await;
            }
            deliver_result();
        };
        self.spawn(plane, run.boxed());
    }

    fn now_in_blocking_job(&self) -> Instant {
        Instant::now() + self.device.lock().time_in_fsyncs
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
