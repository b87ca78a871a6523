//! The follower's end of its replication connection to one leader. `protocol.rs` describes the messages.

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

/// The task that fetches every partition which this broker follows from one leader. Dropping this ends the task.
pub struct ReplicaFetcher {
    state: Arc<FetcherState>,
    _task: Task,
}

/// What a [`ReplicaFetcher`] shares with its task.
struct FetcherState {
    replicas: ReplicaManager,
    leader: NodeId,
    partitions: Mutex<BTreeSet<PartitionId>>,
    outbox: Arc<FetcherOutbox>,
    pings: Arc<LeaderPings>,
}

/// The partitions for which the fetcher has something to send to the leader. The replicas mark themselves here.
#[derive(Default)]
pub struct FetcherOutbox {
    /// The partitions that need a new fetch, because their log end or their role has changed.
    pub new_position: ChangeSet,
    /// The partitions that have progress to report, such as a finished flush. Their pending fetch stays valid.
    pub new_progress: ChangeSet,
    /// The partitions that have had an error. They fetch again after a delay, without holding up the others.
    retry_later: ChangeSet,
}

impl ReplicaFetcher {
    pub fn start(replicas: &ReplicaManager, leader: NodeId) -> Self {
        let pings = Arc::<LeaderPings>::default();
        replicas.context.contacts.lock().leader_pings.insert(leader, Arc::downgrade(&pings));
        let state = Arc::new(FetcherState {
            replicas: replicas.clone(),
            leader,
            partitions: Mutex::default(),
            outbox: Arc::default(),
            pings,
        });
        Self { _task: replicas.context.host.spawn(state.clone().run()), state }
    }

    /// Starts following `partition`, or starts again in a new epoch.
    pub fn add(&self, partition: PartitionId) {
        self.state.partitions.lock().insert(partition);
        self.state.outbox.new_position.mark(partition);
    }

    /// Stops following `partition`. Returns whether this fetcher has any partition left.
    pub fn remove(&self, partition: PartitionId) -> bool {
        let mut partitions = self.state.partitions.lock();
        partitions.remove(&partition);
        self.state.outbox.new_position.mark(partition);
        !partitions.is_empty()
    }
}

impl FetcherState {
    /// Keeps a connection to the leader, reconnecting with a back-off whenever it fails.
    async fn run(self: Arc<Self>) {
        let mut images = self.replicas.watch_image();
        let mut backoff = INITIAL_BACKOFF;
        let mut is_logged = false;
        loop {
            let started = Instant::now();
            // Marks the current image as seen, so that only newer metadata ends the back-off below.
            drop(images.borrow_and_update());
            let Err(error) = self.run_connection().await;
            if started.elapsed() > 2 * MAX_BACKOFF {
                backoff = INITIAL_BACKOFF;
                is_logged = false;
            }
            // The controller logs a leader's death, so only a lasting failure is worth a warning here.
            if backoff == MAX_BACKOFF && !is_logged {
                is_logged = true;
                tracing::warn!("cannot fetch from broker {}: {error}", self.leader);
            }
            // Reconnect after the back-off, or at once on new metadata, which may hold the leader's new address.
            let _ = timeout(backoff, images.next_change()).await;
            backoff = MAX_BACKOFF.min(2 * backoff);
        }
    }

    async fn run_connection(&self) -> Result<Infallible, PeerError> {
        let context = &self.replicas.context;
        let image = self.replicas.image();
        let config = &context.control.config;
        let listener = &config.listeners.inter_broker;
        let address = image.broker(self.leader).and_then(|broker| broker.endpoints.get(listener)).cloned();
        let address = address.ok_or_else(|| PeerError::Refused(format!("it has no listener named {listener}")))?;
        drop(image);
        let peers = &context.control.peers;
        let mut connection =
            peers.connect_within(&address, Channel::Replication, context.timeouts().session_timeout).await?;
        let open = OpenFetchSession {
            follower: context.broker,
            max_partition_bytes: config.replication.fetch_partition_bytes,
            max_response_bytes: config.replication.fetch_response_bytes,
        };
        connection.send(&open).await?;
        // The leader's new session has no pending fetch for any partition.
        for &partition in self.partitions.lock().iter() {
            self.outbox.new_position.mark(partition);
        }
        // Sending and receiving run concurrently. Otherwise both sides could block while writing to each other.
        tokio::select! {
            biased;
            ended = self.send_requests(&mut *connection.writer) => ended,
            ended = self.receive_responses(&mut connection.frames) => ended,
        }
    }

    /// Sends a request whenever the outbox has a mark, a ping is due, or the keepalive interval has passed.
    async fn send_requests(&self, writer: &mut dyn SocketWriter) -> Result<Infallible, PeerError> {
        let FetcherOutbox { new_position, new_progress, retry_later } = &*self.outbox;
        let interval = protocol::keepalive_interval(self.replicas.context.timeouts());
        let mut pings = self.pings.sent.subscribe();
        let mut keepalive = Box::pin(sleep(interval));
        let mut last_retry = Instant::now();
        loop {
            tokio::select! {
                biased;
                () = &mut keepalive => {
                    keepalive.as_mut().reset(self.replicas.context.host.next_tick(interval));
                    if last_retry.elapsed() >= PARTITION_RETRY_INTERVAL {
                        for partition in retry_later.take() {
                            new_position.mark(partition);
                        }
                        last_retry = Instant::now();
                    }
                }
                () = new_position.wait() => {}
                () = new_progress.wait() => {}
                () = pings.next_change() => {}
            }
            writer.send(message_frame(&self.build_request()).finish()).await?;
        }
    }

    /// Empties the outbox into one request.
    fn build_request(&self) -> ReplicaFetchRequest {
        let new_position = self.outbox.new_position.take();
        let new_progress = self.outbox.new_progress.take();
        let ping = *self.pings.sent.borrow();
        let throttled_rate = self.replicas.context.throttles.lock().follower_share();
        let mut partitions = Vec::with_capacity(new_position.len().max(new_progress.len()));
        for &id in new_position.union(&new_progress) {
            let mut request = match self.replicas.get(id) {
                Some(replica) => replica.partition_request(self.leader, &self.outbox),
                None => PartitionRequest::Withdraw,
            };
            match request {
                // The leader already has this fetch, or its response is on the way, so it must not be sent twice.
                PartitionRequest::Fetch(position) if !new_position.contains(&id) => {
                    request = PartitionRequest::Progress(position);
                }
                PartitionRequest::CannotWrite(_) => self.outbox.retry_later.mark(id),
                _ => {}
            }
            partitions.push((id, request));
        }
        ReplicaFetchRequest { ping, throttled_rate, partitions }
    }

    /// Passes each partition's response to its replica, which appends the records or resolves the mismatch.
    async fn receive_responses(&self, frames: &mut FrameReader) -> Result<Infallible, PeerError> {
        let context = &self.replicas.context;
        loop {
            let mut frame =
                timeout(protocol::idle_timeout(context.timeouts()), frames.next()).await.map_err(io::Error::from)??;
            context.contacts.lock().record_peer_contact(self.leader);
            let ((ping, responses), header_bytes): ((u64, Vec<PartitionResponse>), _) = native::decode_prefix(&frame)?;
            self.pings.echoed.send_if_different(ping);
            frame.advance(header_bytes);
            let mut slice = TimeSlice::start();
            for PartitionResponse { partition, fetched_at, result } in responses {
                slice.yield_if_elapsed().await;
                let replica = self.replicas.get(partition);
                match result {
                    PartitionFetchResult::Matches { record_bytes, .. } if record_bytes > frame.len() => {
                        return Err(Malformed::new("a fetch response has fewer record bytes than it declares").into());
                    }
                    PartitionFetchResult::Matches { update, record_bytes } => {
                        let records = frame.split_to(record_bytes);
                        if let Some(replica) = replica
                            && replica.append_from_leader(fetched_at, records, update).is_err()
                        {
                            self.outbox.retry_later.mark(partition);
                        }
                    }
                    PartitionFetchResult::Mismatch(mismatch) => {
                        let Some(replica) = replica else { continue };
                        let outbox = self.outbox.clone();
                        // A truncation takes several fsyncs. The job is not awaited, so that other partitions go on.
                        drop(context.host.blocking(move || {
                            if replica.resolve_mismatch(fetched_at, mismatch).is_err() {
                                outbox.retry_later.mark(partition);
                            }
                        }));
                    }
                }
            }
        }
    }
}
