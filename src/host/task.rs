//! Spawned tasks that are cancelled when their handle is dropped, so that no task outlives its owner by accident.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::{AbortHandle, abortable};
use tokio::sync::oneshot;

/// A running task. Awaiting it gives its result; dropping it cancels it.
#[must_use = "a task is cancelled when dropped"]
pub struct Task<T = ()> {
    result: oneshot::Receiver<T>,
    abort: Option<AbortHandle>,
}

impl<T> Task<T> {
    /// Returns the task's handle, and the future that the caller must spawn to run it.
    pub(crate) fn new(future: impl Future<Output = T>) -> (Self, impl Future<Output = ()>) {
        let (sender, result) = oneshot::channel();
        let (future, abort) = abortable(future);
        // An async block would take twice the memory: room for the captured future, and again for the awaited one.
        let driver = future.map(|outcome| {
            if let Ok(value) = outcome {
                // Sending fails only if the handle is gone, and then nobody wants the result.
                drop(sender.send(value));
            }
        });
        (Self { result, abort: Some(abort) }, driver)
    }

    /// Lets the task run on without an owner.
    pub fn detach(mut self) {
        self.abort = None;
    }

    /// Cancels the task, and waits until it has really stopped.
    pub async fn cancel(mut self) {
        if let Some(abort) = &self.abort {
            abort.abort();
        }
        if !self.result.is_terminated() {
            // The channel yields a result or an error only once the task has stopped, and either will do.
            drop((&mut self.result).await);
        }
    }

    pub fn is_finished(&self) -> bool {
        !self.result.is_empty() || self.result.is_terminated()
    }
}

impl<T> Future for Task<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        if self.result.is_terminated() {
            return Poll::Pending;
        }
        match Pin::new(&mut self.result).poll(context) {
            Poll::Ready(Ok(value)) => Poll::Ready(value),
            // A task vanishes without a result only when the machine is going down.
            Poll::Ready(Err(_)) | Poll::Pending => Poll::Pending,
        }
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        if let Some(abort) = &self.abort {
            abort.abort();
        }
    }
}

/// Tasks that come and go, such as connections, and are all cancelled when the set is dropped.
#[derive(Default)]
pub struct TaskSet(Vec<Task>);

impl TaskSet {
    pub fn add(&mut self, task: Task) {
        // Remove finished tasks only when the vector is full, and then leave it half empty, so that adding takes
        // constant time on average.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|task| !task.is_finished());
            self.0.reserve(self.0.len());
        }
        self.0.push(task);
    }
}
