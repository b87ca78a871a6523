//! Requests that wait for a leader to reach some point, within one epoch.

use std::collections::VecDeque;

use floodmark_wire::ErrorCode;
use tokio::sync::oneshot;

/// In order of the point that each waits for. Dropping it tells them that the epoch is over.
#[derive(Default)]
pub struct Waiters<P>(VecDeque<(P, oneshot::Sender<Result<(), ErrorCode>>)>);

/// One such wait. After an error, records that were waited for may be committed all the same.
#[derive(Default)]
pub struct CommitWaiter(Option<oneshot::Receiver<Result<(), ErrorCode>>>);

impl<P: Copy + Ord> Waiters<P> {
    pub fn add(&mut self, point: P) -> CommitWaiter {
        // While the leader is stuck, those that have given up must not pile up.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|(_, waiter)| !waiter.is_closed());
        }
        let (sender, receiver) = oneshot::channel();
        self.0.insert(self.count_through(point), (point, sender));
        CommitWaiter(Some(receiver))
    }

    pub fn release(&mut self, reached: P) {
        self.complete_first(self.count_through(reached), Ok(()));
    }

    pub fn fail(&mut self, error: ErrorCode) {
        self.complete_first(self.0.len(), Err(error));
    }

    fn count_through(&self, point: P) -> usize {
        self.0.partition_point(|&(awaited, _)| awaited <= point)
    }

    fn complete_first(&mut self, count: usize, outcome: Result<(), ErrorCode>) {
        for (_, waiter) in self.0.drain(..count) {
            let _ = waiter.send(outcome);
        }
    }
}

impl CommitWaiter {
    pub async fn wait(self) -> Result<(), ErrorCode> {
        let Some(outcome) = self.0 else { return Ok(()) };
        outcome.await.unwrap_or(Err(ErrorCode::NotLeaderOrFollower))
    }
}
