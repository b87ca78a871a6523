//! One life of one process: its tasks, which can be paused or killed together.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use floodmark_host::{Machine, Plane};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tracing::{Instrument, Span};

use crate::World;

pub struct Process {
    this: Weak<Self>,
    world: Arc<World>,
    name: String,
    span: Span,
    /// `None` once killed.
    tasks: Mutex<Option<JoinSet<()>>>,
    /// `Some` while paused, with the tasks that have tried to run since.
    held: Mutex<Option<Vec<Waker>>>,
}

impl Process {
    pub fn new(world: &Arc<World>, name: &str) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            world: world.clone(),
            name: name.to_owned(),
            span: tracing::error_span!(parent: None, "on", host = name),
            tasks: Mutex::new(Some(JoinSet::new())),
            held: Mutex::new(None),
        })
    }

    /// No task runs again. Returns once they have all been dropped, and their sockets with them.
    pub async fn kill(&self) {
        let tasks = self.tasks.lock().take();
        tasks.unwrap_or_default().shutdown().await;
    }

    pub fn pause(&self) {
        self.held.lock().get_or_insert_default();
    }

    pub fn resume(&self) {
        self.held.lock().take().into_iter().flatten().for_each(Waker::wake);
    }
}

impl Machine for Process {
    fn spawn(&self, _: Plane, task: BoxFuture<'static, ()>) {
        let (process, mut task) = (self.this.upgrade().unwrap(), AssertUnwindSafe(task).catch_unwind());
        let gated = std::future::poll_fn(move |context| {
            if let Some(held) = &mut *process.held.lock() {
                held.push(context.waker().clone());
                return Poll::Pending;
            }
            task.poll_unpin(context).map(|outcome| outcome.unwrap_or_else(|_| process.world.note_panic()))
        });
        if let Some(tasks) = &mut *self.tasks.lock() {
            while tasks.try_join_next().is_some() {}
            tasks.spawn(gated.instrument(self.span.clone()));
        }
    }

    fn spawn_blocking(&self, plane: Plane, job: Box<dyn FnOnce() + Send>) {
        self.spawn(plane, tokio::time::sleep(self.world.random_millis(0..3)).map(|()| job()).boxed());
    }

    fn wall_clock_ms(&self) -> i64 {
        self.world.wall_clock_ms()
    }

    fn random(&self) -> u64 {
        self.world.random(0..u64::MAX)
    }

    fn host_name(&self) -> String {
        self.name.clone()
    }
}
