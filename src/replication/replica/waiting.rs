//! Everything that waits on one replica: clients' requests, as in Kafka's purgatory, and the replication connections.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use floodmark_storage::Log;
use floodmark_wire::{ErrorCode, Offset, PartitionId};
use tokio::sync::oneshot;

use crate::fetch_session::SessionWakers;
use crate::fetch_waker::ParkedFetches;
use crate::fetcher::FetcherOutbox;
use crate::replica_state::Milestone;

/// The requests and connections that wait on a replica in its current role.
pub struct Waiting {
    partition: PartitionId,
    /// The consumers' fetches.
    pub fetches: ParkedFetches,
    /// The acks=all writes.
    commits: WaiterQueue<Offset>,
    /// The acks=1 writes that wait for the leader's own flush.
    flushes: WaiterQueue<Offset>,
    /// The DeleteRecords requests.
    deletions: WaiterQueue<Offset>,
    leadership_checks: WaiterQueue<u64>,
    /// The followers' fetch sessions that the next append, or a new directive, wakes. They are kept by session and not
    /// by follower, so that a dying session cannot displace its successor.
    sessions: Vec<Weak<SessionWakers>>,
    /// Where a follower marks itself when it has something to send to its leader.
    outbox: Weak<FetcherOutbox>,
}

/// One request's wait for a [`Milestone`]. The default value is already complete. After an error, the records that were
/// waited for may still become committed.
#[derive(Default)]
pub struct Waiter(Option<oneshot::Receiver<Result<(), ErrorCode>>>);

impl Waiter {
    pub async fn wait(self) -> Result<(), ErrorCode> {
        let Some(outcome) = self.0 else { return Ok(()) };
        outcome.await.unwrap_or(Err(ErrorCode::NotLeaderOrFollower))
    }
}

impl Waiting {
    pub fn new(partition: PartitionId, log_end: Offset) -> Self {
        Self {
            partition,
            fetches: ParkedFetches::new(partition, log_end),
            commits: WaiterQueue::default(),
            flushes: WaiterQueue::default(),
            deletions: WaiterQueue::default(),
            leadership_checks: WaiterQueue::default(),
            sessions: Vec::new(),
            outbox: Weak::new(),
        }
    }

    /// Returns a waiter that completes at `milestone`, or at once if there is none.
    pub fn wait_for(&mut self, milestone: Option<Milestone>) -> Waiter {
        match milestone {
            None => Waiter::default(),
            Some(Milestone::Committed(offset)) => self.commits.add(offset),
            Some(Milestone::Flushed(offset)) => self.flushes.add(offset),
            Some(Milestone::LogStartStored(offset)) => self.deletions.add(offset),
            Some(Milestone::LeadershipConfirmed(number)) => self.leadership_checks.add(number),
        }
    }

    pub fn release(&mut self, reached: Milestone) {
        match reached {
            Milestone::Committed(offset) => self.commits.release(offset),
            Milestone::Flushed(offset) => self.flushes.release(offset),
            Milestone::LogStartStored(offset) => self.deletions.release(offset),
            Milestone::LeadershipConfirmed(number) => self.leadership_checks.release(number),
        }
    }

    pub fn fail_commit_waiters(&mut self, error: ErrorCode) {
        self.commits.fail(error);
    }

    pub fn fail_leadership_checks(&mut self, error: ErrorCode) {
        self.leadership_checks.fail(error);
    }

    /// Fails every request with `NotLeaderOrFollower`, and has every fetch look at the replica again.
    pub fn on_role_change(&mut self) {
        self.commits = WaiterQueue::default();
        self.flushes = WaiterQueue::default();
        self.deletions = WaiterQueue::default();
        self.leadership_checks = WaiterQueue::default();
        self.outbox = Weak::new();
        self.wake_followers();
        self.fetches.wake_all();
    }

    pub fn on_high_watermark(&mut self, high_watermark: Offset, log: &Log) {
        for session in self.sessions.iter().filter_map(Weak::upgrade) {
            session.committed.mark(self.partition);
        }
        self.fetches.on_high_watermark(high_watermark, log.end_offset(), log.appended_bytes());
    }

    /// Parks `session` exactly once, and forgets the sessions that have ended.
    pub fn park_session(&mut self, session: &Arc<SessionWakers>) {
        self.sessions.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(session));
        self.sessions.push(Arc::downgrade(session));
    }

    /// Wakes the parked fetch sessions. Each parks itself again when it next looks at this replica.
    pub fn wake_followers(&mut self) {
        for session in self.sessions.drain(..).filter_map(|session| session.upgrade()) {
            session.changed.mark(self.partition);
        }
    }

    pub fn set_outbox(&mut self, outbox: &Arc<FetcherOutbox>) {
        self.outbox = Arc::downgrade(outbox);
    }

    pub fn report_progress(&self) {
        if let Some(outbox) = self.outbox.upgrade() {
            outbox.new_progress.mark(self.partition);
        }
    }

    pub fn restart_fetch(&self) {
        if let Some(outbox) = self.outbox.upgrade() {
            outbox.new_position.mark(self.partition);
        }
    }
}

/// Waiting requests, sorted by the point `P` that each waits for. Dropping the queue fails them all with
/// `NotLeaderOrFollower`.
#[derive(Default)]
struct WaiterQueue<P>(VecDeque<(P, oneshot::Sender<Result<(), ErrorCode>>)>);

impl<P: Copy + Ord> WaiterQueue<P> {
    /// Adds a request that waits until `point` is reached.
    fn add(&mut self, point: P) -> Waiter {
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
    fn release(&mut self, reached: P) {
        self.complete_first(self.count_through(reached), Ok(()));
    }

    /// Fails every waiting request.
    fn fail(&mut self, error: ErrorCode) {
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
