//! The follower's end of its connection to one leader.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Buf;
use floodmark_host::{SocketWriter, Task};
use floodmark_peer::{Lane, PeerError, message_frame};
use floodmark_wire::{FrameReader, Malformed, NodeId, PartitionId, native};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::contacts::Pings;
use crate::protocol::{self, Answer, Open, Outcome, Statement, Statements};
use crate::time_slice::TimeSlice;
use crate::{ChangeSet, Replicas};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Dropping this ends the task.
pub struct Fetcher {
    state: Arc<Fetching>,
    _task: Task,
}

struct Fetching {
    replicas: Replicas,
    leader: NodeId,
    partitions: Mutex<BTreeSet<PartitionId>>,
    outbox: Arc<Outbox>,
    pings: Arc<Pings>,
}

/// The partitions of which the leader has something to hear.
#[derive(Default)]
pub struct Outbox {
    /// They have a new position.
    pub moved: ChangeSet,
    /// They have met a demand.
    pub progressed: ChangeSet,
    /// They are in trouble, and wait to try again without holding up the others.
    later: ChangeSet,
}

impl Fetcher {
    pub fn start(replicas: &Replicas, leader: NodeId) -> Self {
        let (partitions, outbox, pings) = (Mutex::default(), Arc::default(), Arc::<Pings>::default());
        replicas.shared.contacts.lock().leaders.insert(leader, Arc::downgrade(&pings));
        let state = Arc::new(Fetching { replicas: replicas.clone(), leader, partitions, outbox, pings });
        Self { _task: replicas.shared.host.spawn(state.clone().run()), state }
    }

    /// Starts following `partition`, or starts again in a new epoch.
    pub fn add(&self, partition: PartitionId) {
        self.state.partitions.lock().insert(partition);
        self.state.outbox.moved.mark(partition);
    }

    /// Returns whether any partition is left.
    pub fn remove(&self, partition: PartitionId) -> bool {
        let mut partitions = self.state.partitions.lock();
        partitions.remove(&partition);
        self.state.outbox.moved.mark(partition);
        !partitions.is_empty()
    }
}

impl Fetching {
    async fn run(self: Arc<Self>) {
        let (mut images, mut pause) = (self.replicas.images(), FIRST_PAUSE);
        let mut is_reported = false;
        loop {
            let started = Instant::now();
            drop(images.borrow_and_update());
            let Err(error) = self.converse().await;
            if started.elapsed() > 2 * LONGEST_PAUSE {
                (pause, is_reported) = (FIRST_PAUSE, false);
            }
            // A leader that has just died is the controller's news, so only a lasting failure is worth a line.
            if pause == LONGEST_PAUSE && !std::mem::replace(&mut is_reported, true) {
                tracing::warn!("cannot fetch from broker {}: {error}", self.leader);
            }
            let _ = timeout(pause, images.next_change()).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    async fn converse(&self) -> Result<Infallible, PeerError> {
        let (shared, image) = (&self.replicas.shared, self.replicas.image());
        let (config, listener) = (&shared.control.config, &shared.control.config.listeners.inter_broker);
        let address = image.broker(self.leader).and_then(|broker| broker.endpoints.get(listener)).cloned();
        let address = address.ok_or_else(|| PeerError::Refused(format!("it has no listener named {listener}")))?;
        drop(image);
        let mut connection =
            shared.control.peers.dial_within(&address, Lane::Replication, config.timers.session_timeout).await?;
        let (max_partition_bytes, max_reply_bytes) =
            (config.replication.fetch_partition_bytes, config.replication.fetch_reply_bytes);
        connection.send(&Open { follower: shared.broker, max_partition_bytes, max_reply_bytes }).await?;
        self.partitions.lock().iter().for_each(|&partition| self.outbox.moved.mark(partition));
        // At the same time, or each side could be stuck writing to the other.
        tokio::select! {
            biased;
            ended = self.make_statements(&mut *connection.writer) => ended,
            ended = self.take_answers(&mut connection.frames) => ended,
        }
    }

    async fn make_statements(&self, writer: &mut dyn SocketWriter) -> Result<Infallible, PeerError> {
        let (Outbox { moved, progressed, later }, interval) =
            (&*self.outbox, protocol::keepalive(self.replicas.shared.timers()));
        let mut pings = self.pings.sent.subscribe();
        let (mut keepalive, mut last_retry) = (Box::pin(sleep(interval)), Instant::now());
        loop {
            tokio::select! {
                biased;
                () = &mut keepalive => {
                    keepalive.as_mut().reset(self.replicas.shared.host.next_beat(interval));
                    if last_retry.elapsed() >= RETRY_PAUSE {
                        later.take().into_iter().for_each(|partition| moved.mark(partition));
                        last_retry = Instant::now();
                    }
                }
                () = moved.wait() => {}
                () = progressed.wait() => {}
                () = pings.next_change() => {}
            }
            writer.send(message_frame(&self.statements()).finish()).await?;
        }
    }

    fn statements(&self) -> Statements {
        let (moved, progressed) = (self.outbox.moved.take(), self.outbox.progressed.take());
        let statement = |&id: &PartitionId| {
            let replica = self.replicas.get(id);
            let statement = replica.map_or(Statement::Withdraw, |replica| replica.statement(self.leader, &self.outbox));
            match statement {
                Statement::Fetch(position) if !moved.contains(&id) => return (id, Statement::Progress(position)),
                Statement::CannotWrite(_) => self.outbox.later.mark(id),
                _ => {}
            }
            (id, statement)
        };
        let (ping, throttled_rate) =
            (*self.pings.sent.borrow(), self.replicas.shared.throttles.lock().follower_share());
        Statements { ping, throttled_rate, partitions: moved.union(&progressed).map(statement).collect() }
    }

    async fn take_answers(&self, frames: &mut FrameReader) -> Result<Infallible, PeerError> {
        let shared = &self.replicas.shared;
        loop {
            let mut frame =
                timeout(protocol::patience(shared.timers()), frames.next()).await.map_err(io::Error::from)??;
            shared.contacts.lock().hear_peer(self.leader);
            let ((ping, answers), used): ((u64, Vec<Answer>), _) = native::decode_prefix(&frame)?;
            self.pings.repeated.send_if_different(ping);
            frame.advance(used);
            let mut slice = TimeSlice::start();
            for Answer { partition, asked, outcome } in answers {
                slice.yield_if_spent().await;
                let replica = self.replicas.get(partition);
                match outcome {
                    Outcome::Matches { record_bytes, .. } if record_bytes > frame.len() => {
                        return Err(Malformed::new("a reply is shorter than its records").into());
                    }
                    Outcome::Matches { notice, record_bytes } => {
                        let records = frame.split_to(record_bytes);
                        if replica.is_some_and(|replica| replica.copy(asked, records, notice).is_err()) {
                            self.outbox.later.mark(partition);
                        }
                    }
                    Outcome::Mismatch(mismatch) => {
                        let Some(replica) = replica else { continue };
                        let outbox = self.outbox.clone();
                        // A truncation takes several syncs, for which the other partitions must not wait.
                        drop(shared.host.blocking(move || {
                            if replica.reconcile(asked, mismatch).is_err() {
                                outbox.later.mark(partition);
                            }
                        }));
                    }
                }
            }
        }
    }
}
