//! The follower's end of its connection to one leader.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Buf;
use floodmark_host::{SocketWriter, Task};
use floodmark_peer::{Channel, PeerError, message_frame};
use floodmark_wire::{FrameReader, Malformed, NodeId, PartitionId, native};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::contacts::LeaderPings;
use crate::protocol::{
    self, OpenFetchSession, PartitionFetchResult, PartitionRequest, PartitionResponse, ReplicaFetchRequest,
};
use crate::time_slice::TimeSlice;
use crate::{ChangeSet, ReplicaManager};

const INITIAL_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
const PARTITION_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Dropping this ends the task.
pub struct ReplicaFetcher {
    state: Arc<FetcherState>,
    _task: Task,
}

struct FetcherState {
    replicas: ReplicaManager,
    leader: NodeId,
    partitions: Mutex<BTreeSet<PartitionId>>,
    outbox: Arc<FetcherOutbox>,
    pings: Arc<LeaderPings>,
}

/// The partitions of which the leader has something to hear.
#[derive(Default)]
pub struct FetcherOutbox {
    /// They have a new position.
    pub new_position: ChangeSet,
    /// They have met a demand.
    pub new_progress: ChangeSet,
    /// They are in trouble, and wait to try again without holding up the others.
    retry_later: ChangeSet,
}

impl ReplicaFetcher {
    pub fn start(replicas: &ReplicaManager, leader: NodeId) -> Self {
        let (partitions, outbox, pings) = (Mutex::default(), Arc::default(), Arc::<LeaderPings>::default());
        replicas.context.contacts.lock().leader_pings.insert(leader, Arc::downgrade(&pings));
        let state = Arc::new(FetcherState { replicas: replicas.clone(), leader, partitions, outbox, pings });
        Self { _task: replicas.context.host.spawn(state.clone().run()), state }
    }

    /// Starts following `partition`, or starts again in a new epoch.
    pub fn add(&self, partition: PartitionId) {
        self.state.partitions.lock().insert(partition);
        self.state.outbox.new_position.mark(partition);
    }

    /// Returns whether any partition is left.
    pub fn remove(&self, partition: PartitionId) -> bool {
        let mut partitions = self.state.partitions.lock();
        partitions.remove(&partition);
        self.state.outbox.new_position.mark(partition);
        !partitions.is_empty()
    }
}

impl FetcherState {
    async fn run(self: Arc<Self>) {
        let (mut images, mut pause) = (self.replicas.watch_image(), INITIAL_BACKOFF);
        let mut is_reported = false;
        loop {
            let started = Instant::now();
            drop(images.borrow_and_update());
            let Err(error) = self.run_connection().await;
            if started.elapsed() > 2 * MAX_BACKOFF {
                (pause, is_reported) = (INITIAL_BACKOFF, false);
            }
            // A leader that has just died is the controller's news, so only a lasting failure is worth a line.
            if pause == MAX_BACKOFF && !std::mem::replace(&mut is_reported, true) {
                tracing::warn!("cannot fetch from broker {}: {error}", self.leader);
            }
            let _ = timeout(pause, images.next_change()).await;
            pause = MAX_BACKOFF.min(2 * pause);
        }
    }

    async fn run_connection(&self) -> Result<Infallible, PeerError> {
        let (shared, image) = (&self.replicas.context, self.replicas.image());
        let (config, listener) = (&shared.control.config, &shared.control.config.listeners.inter_broker);
        let address = image.broker(self.leader).and_then(|broker| broker.endpoints.get(listener)).cloned();
        let address = address.ok_or_else(|| PeerError::Refused(format!("it has no listener named {listener}")))?;
        drop(image);
        let mut connection = shared
            .control
            .peers
            .connect_within(&address, Channel::Replication, config.timeouts.session_timeout)
            .await?;
        let (max_partition_bytes, max_reply_bytes) =
            (config.replication.fetch_partition_bytes, config.replication.fetch_response_bytes);
        connection
            .send(&OpenFetchSession {
                follower: shared.broker,
                max_partition_bytes,
                max_response_bytes: max_reply_bytes,
            })
            .await?;
        self.partitions.lock().iter().for_each(|&partition| self.outbox.new_position.mark(partition));
        // At the same time, or each side could be stuck writing to the other.
        tokio::select! {
            biased;
            ended = self.send_requests(&mut *connection.writer) => ended,
            ended = self.receive_responses(&mut connection.frames) => ended,
        }
    }

    async fn send_requests(&self, writer: &mut dyn SocketWriter) -> Result<Infallible, PeerError> {
        let (FetcherOutbox { new_position: moved, new_progress: progressed, retry_later: later }, interval) =
            (&*self.outbox, protocol::keepalive_interval(self.replicas.context.timers()));
        let mut pings = self.pings.sent.subscribe();
        let (mut keepalive, mut last_retry) = (Box::pin(sleep(interval)), Instant::now());
        loop {
            tokio::select! {
                biased;
                () = &mut keepalive => {
                    keepalive.as_mut().reset(self.replicas.context.host.next_tick(interval));
                    if last_retry.elapsed() >= PARTITION_RETRY_INTERVAL {
                        later.take().into_iter().for_each(|partition| moved.mark(partition));
                        last_retry = Instant::now();
                    }
                }
                () = moved.wait() => {}
                () = progressed.wait() => {}
                () = pings.next_change() => {}
            }
            writer.send(message_frame(&self.build_request()).finish()).await?;
        }
    }

    fn build_request(&self) -> ReplicaFetchRequest {
        let (moved, progressed) = (self.outbox.new_position.take(), self.outbox.new_progress.take());
        let statement = |&id: &PartitionId| {
            let replica = self.replicas.get(id);
            let statement = replica
                .map_or(PartitionRequest::Withdraw, |replica| replica.partition_request(self.leader, &self.outbox));
            match statement {
                PartitionRequest::Fetch(position) if !moved.contains(&id) => {
                    return (id, PartitionRequest::Progress(position));
                }
                PartitionRequest::CannotWrite(_) => self.outbox.retry_later.mark(id),
                _ => {}
            }
            (id, statement)
        };
        let (ping, throttled_rate) =
            (*self.pings.sent.borrow(), self.replicas.context.throttles.lock().follower_share());
        ReplicaFetchRequest { ping, throttled_rate, partitions: moved.union(&progressed).map(statement).collect() }
    }

    async fn receive_responses(&self, frames: &mut FrameReader) -> Result<Infallible, PeerError> {
        let shared = &self.replicas.context;
        loop {
            let mut frame =
                timeout(protocol::idle_timeout(shared.timers()), frames.next()).await.map_err(io::Error::from)??;
            shared.contacts.lock().record_peer_contact(self.leader);
            let ((ping, answers), used): ((u64, Vec<PartitionResponse>), _) = native::decode_prefix(&frame)?;
            self.pings.echoed.send_if_different(ping);
            frame.advance(used);
            let mut slice = TimeSlice::start();
            for PartitionResponse { partition, fetched_at: asked, result: outcome } in answers {
                slice.yield_if_elapsed().await;
                let replica = self.replicas.get(partition);
                match outcome {
                    PartitionFetchResult::Matches { record_bytes, .. } if record_bytes > frame.len() => {
                        return Err(Malformed::new("a reply is shorter than its records").into());
                    }
                    PartitionFetchResult::Matches { update: notice, record_bytes } => {
                        let records = frame.split_to(record_bytes);
                        if replica.is_some_and(|replica| replica.append_from_leader(asked, records, notice).is_err()) {
                            self.outbox.retry_later.mark(partition);
                        }
                    }
                    PartitionFetchResult::Mismatch(mismatch) => {
                        let Some(replica) = replica else { continue };
                        let outbox = self.outbox.clone();
                        // A truncation takes several syncs, for which the other partitions must not wait.
                        drop(shared.host.blocking(move || {
                            if replica.resolve_mismatch(asked, mismatch).is_err() {
                                outbox.retry_later.mark(partition);
                            }
                        }));
                    }
                }
            }
        }
    }
}
