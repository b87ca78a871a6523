//! A machine whose tasks can be paused and killed, and whose panics are caught.

use std::any::Any;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Poll, Waker};

use floodmark_host::{BlockingJob, FatalSignal, Machine, Plane, Priority, ProcessUsage};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::mpsc;

pub struct PausableMachine {
    inner: Arc<dyn Machine>,
    gate: Arc<TaskGate>,
    /// Raised by the first panic. In the `floodmark` binary a panic aborts the process before that.
    pub panic: FatalSignal,
    /// Every task holds a clone of this sender, so the receiver learns when the last task has been dropped. It is `None`
    /// after a kill, and no task starts then.
    task_token: Mutex<Option<mpsc::Sender<()>>>,
    task_tokens: Mutex<mpsc::Receiver<()>>,
}

/// Holds the tasks back while the node is paused.
#[derive(Default)]
struct TaskGate {
    is_closed: AtomicBool,
    waiting: Mutex<Vec<Waker>>,
}

impl TaskGate {
    /// Returns true, and wakes `waker` when the gate opens, if it is closed.
    fn holds_back(&self, waker: &Waker) -> bool {
        if !self.is_closed.load(SeqCst) {
            return false;
        }
        let mut waiting = self.waiting.lock();
        waiting.push(waker.clone());
        // The gate may have opened, and woken the others, before the lock was taken.
        self.is_closed.load(SeqCst)
    }
}

impl PausableMachine {
    pub fn new(inner: Arc<dyn Machine>) -> Arc<Self> {
        let (task_token, task_tokens) = mpsc::channel(1);
        Arc::new(Self {
            inner,
            gate: Arc::default(),
            panic: FatalSignal::default(),
            task_token: Mutex::new(Some(task_token)),
            task_tokens: Mutex::new(task_tokens),
        })
    }

    /// A disk job that has begun runs on during a pause, as a write does that is already with the kernel.
    pub fn set_paused(&self, is_paused: bool) {
        let task_token = self.task_token.lock();
        let is_killed = task_token.is_none();
        self.gate.is_closed.store(is_paused || is_killed, SeqCst);
        drop(task_token);
        let waiting = std::mem::take(&mut *self.gate.waiting.lock());
        for waker in waiting {
            waker.wake();
        }
    }

    pub fn kill(&self) {
        self.task_token.lock().take();
        self.set_paused(true);
    }

    pub fn wait_until_tasks_are_dropped(&self) {
        self.task_tokens.lock().blocking_recv();
    }

    /// Runs `future` except while the machine is paused. Returns `None` if it panics.
    pub fn run<F: Future>(&self, future: F) -> impl Future<Output = Option<F::Output>> + use<F> {
        let gate = self.gate.clone();
        let future = catch_panic(future, self.panic.clone());
        async move {
            let mut future = pin!(future);
            poll_fn(
                |context| if gate.holds_back(context.waker()) { Poll::Pending } else { future.as_mut().poll(context) },
            )
            .await
        }
    }
}

fn catch_panic<F: Future>(future: F, signal: FatalSignal) -> impl Future<Output = Option<F::Output>> {
    AssertUnwindSafe(future).catch_unwind().map(move |outcome| outcome.map_err(|panic| report(&signal, &*panic)).ok())
}

fn report(signal: &FatalSignal, panic: &(dyn Any + Send)) {
    let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    signal.raise(message.unwrap_or("a panic without a message"));
}

impl Machine for PausableMachine {
    fn spawn(&self, plane: Plane, task: BoxFuture<'static, ()>) {
        let Some(token) = self.task_token.lock().clone() else { return };
        // `map` drops its future before its closure, so the token outlasts the task's sockets.
        self.inner.spawn(plane, Box::pin(self.run(task).map(move |_| drop(token))));
    }

    fn spawn_blocking(&self, plane: Plane, job: BlockingJob) {
        let signal = self.panic.clone();
        let caught_job = move || {
            catch_unwind(AssertUnwindSafe(job)).unwrap_or_else(|panic| {
                report(&signal, &*panic);
                Box::new(|| ())
            })
        };
        self.inner.spawn_blocking(plane, Box::new(caught_job));
    }

    fn spawn_disk_job(&self, priority: Priority, job: BoxFuture<'static, ()>) {
        self.inner.spawn_disk_job(priority, Box::pin(catch_panic(job, self.panic.clone()).map(drop)));
    }

    fn wall_clock_ms(&self) -> i64 {
        self.inner.wall_clock_ms()
    }

    fn random(&self) -> u64 {
        self.inner.random()
    }

    fn host_name(&self) -> String {
        self.inner.host_name()
    }

    fn cores(&self) -> usize {
        self.inner.cores()
    }

    fn process_usage(&self) -> Option<ProcessUsage> {
        self.inner.process_usage()
    }

    fn boot_id(&self) -> Option<String> {
        self.inner.boot_id()
    }
}
