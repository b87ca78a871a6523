//! Requests that wait for a leader to reach some offset or check number, within one leader epoch. They play the part of
//! Kafka's purgatory.

use std::collections::VecDeque;

use floodmark_wire::ErrorCode;
use tokio::sync::oneshot;

/// A queue of waiting requests, sorted by the point `P` that each waits for. Dropping the queue fails them all with
/// `NotLeaderOrFollower`.
#[derive(Default)]
pub struct Waiters<P>(VecDeque<(P, oneshot::Sender<Result<(), ErrorCode>>)>);

/// One request's wait in a `Waiters` queue. The default value is already complete. After an error, the records that
/// were waited for may still become committed.
#[derive(Default)]
pub struct Waiter(Option<oneshot::Receiver<Result<(), ErrorCode>>>);

impl<P: Copy + Ord> Waiters<P> {
    /// Adds a request that waits until `point` is reached.
    pub fn add(&mut self, point: P) -> Waiter {
        // While the leader is stuck, requests that have timed out must not pile up. Pruning only when the queue would
        // have to grow keeps this cheap.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|(_, waiter)| !waiter.is_closed());
        }
        let (sender, receiver) = oneshot::channel();
        self.0.insert(self.count_through(point), (point, sender));
        Waiter(Some(receiver))
    }

    /// Completes every request that waits for `reached` or an earlier point.
    pub fn release(&mut self, reached: P) {
        self.complete_first(self.count_through(reached), Ok(()));
    }

    /// Fails every waiting request.
    pub fn fail(&mut self, error: ErrorCode) {
        self.complete_first(self.0.len(), Err(error));
    }

    fn count_through(&self, point: P) -> usize {
        self.0.partition_point(|&(awaited, _)| awaited <= point)
    }

    fn complete_first(&mut self, count: usize, outcome: Result<(), ErrorCode>) {
        for (_, waiter) in self.0.drain(..count) {
            // Sending fails only if the request has stopped waiting.
            let _ = waiter.send(outcome);
        }
    }
}

impl Waiter {
    pub async fn wait(self) -> Result<(), ErrorCode> {
        let Some(outcome) = self.0 else { return Ok(()) };
        outcome.await.unwrap_or(Err(ErrorCode::NotLeaderOrFollower))
    }
}
