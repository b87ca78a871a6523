//! Disk jobs that run in steps.
//!
//! A disk job is a future that blocks its thread on the disk, and awaits nothing but [`end_of_step`]. On a real machine
//! it simply runs from start to end. The simulator pauses it after each step for as long as the step's fsyncs would
//! have taken, and meanwhile runs the rest of the node, or crashes it. The future is `Send`, so the compiler rejects a
//! job that holds a lock from one step into the next.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

/// Ends a step of a disk job. Call it after each operation that waits for the device.
pub async fn end_of_step() {
    let mut has_paused = false;
    std::future::poll_fn(|_| if std::mem::replace(&mut has_paused, true) { Poll::Ready(()) } else { Poll::Pending })
        .await;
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
