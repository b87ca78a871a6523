//! Disk jobs that run in steps.
//!
//! A disk job is a future that blocks its thread on the disk, and awaits nothing but [`end_of_step`]. On a real machine
//! it simply runs from start to end. The simulator pauses it after each step for as long as the step's fsyncs would
//! have taken, and meanwhile runs the rest of the node, or crashes it. The future is `Send`, so the compiler rejects a
//! job that holds a lock from one step into the next.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::{Handle, RuntimeFlavor};

/// A lock that is held for longer than this is probably held across I/O, and not by a thread that was only preempted.
const LONG_LOCK_WAIT: Duration = Duration::from_millis(10);

/// Ends a step of a disk job. Call it after each operation that waits for the device.
pub async fn end_of_step() {
    let mut has_paused = false;
    std::future::poll_fn(|_| if std::mem::replace(&mut has_paused, true) { Poll::Ready(()) } else { Poll::Pending })
        .await;
}

/// Runs `work`, which may wait for the device, where it cannot be made a disk job. If this thread is one of a
/// runtime's, another thread takes over its other tasks meanwhile.
pub fn without_stalling_runtime<T>(work: impl FnOnce() -> T) -> T {
    let has_workers = Handle::try_current().is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread);
    if has_workers { tokio::task::block_in_place(work) } else { work() }
}

/// Locks a mutex whose holder may, rarely, be waiting for the device. A long wait is done as in
/// [`without_stalling_runtime`].
pub fn lock_without_stalling_runtime<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.try_lock_for(LONG_LOCK_WAIT).unwrap_or_else(|| without_stalling_runtime(|| mutex.lock()))
}

/// Runs all the steps of a disk job on this thread.
pub fn run_steps<T>(job: impl Future<Output = T>) -> T {
    let mut job = pin!(job);
    loop {
        if let Poll::Ready(result) = job.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return result;
        }
    }
}

#[cfg(test)]
#[allow(clippy::disallowed_methods, reason = "this tests a real runtime")]
mod tests {
    use std::sync::{Arc, mpsc};

    use super::*;

    #[test]
    fn other_tasks_run_while_the_only_worker_waits_for_the_device() {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build().unwrap();
        let waiting_task = runtime.spawn(async {
            let (sender, receiver) = mpsc::channel();
            tokio::spawn(async move { sender.send(()) });
            without_stalling_runtime(|| receiver.recv_timeout(Duration::from_secs(60)))
        });
        assert_eq!(runtime.block_on(waiting_task).unwrap(), Ok(()));
    }

    #[test]
    fn other_tasks_run_while_the_only_worker_waits_for_a_lock_that_is_held_for_long() {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build().unwrap();
        let mutex = Arc::new(Mutex::new(()));
        let guard = mutex.lock();
        let (sender, receiver) = mpsc::channel();
        let contended = mutex.clone();
        runtime.spawn(async move {
            tokio::spawn(async move { sender.send(()) });
            drop(lock_without_stalling_runtime(&contended));
        });
        assert_eq!(receiver.recv_timeout(Duration::from_secs(60)), Ok(()));
        drop(guard);
    }
}
