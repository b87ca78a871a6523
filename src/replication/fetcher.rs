//! The follower's end of one replication connection to a leader. `protocol.rs` describes the messages.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::{Buf, Bytes};
use floodmark_host::{SocketWriter, Task};
use floodmark_peer::{Channel, PeerError, message_frame};
use floodmark_wire::{EpochEnd, FrameReader, Malformed, NodeId, PartitionId, native};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::contacts::LeaderPings;
use crate::disk_scheduler::JobClass;
use crate::protocol::{
    self, FetcherId, LeaderUpdate, LogMismatch, OpenFetchSession, PartitionFetchResult, PartitionRequest,
    PartitionResponse, ReplicaFetchRequest, StreamId,
};
use crate::replica::truncation_jobs;
use crate::replica_state::{AfterResponse, FetchedAt, parse_and_check_batches};
use crate::time_slice::TimeSlice;
use crate::{ChangeSet, Replica, ReplicaManager};

const INITIAL_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
const PARTITION_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// A partition's window holds this many responses of `replica.fetch.max.bytes`. With the default of 1 MiB, that keeps a
/// link of 10 ms full at 800 MB/s.
const RESPONSES_PER_WINDOW: usize = 8;
/// A follower reports at least this often for each window, so that the leader need not pause while it flushes.
const REPORTS_PER_WINDOW: usize = 4;

/// The task that fetches some of the partitions which this broker follows from one leader. Dropping this ends the task.
pub struct ReplicaFetcher {
    state: Arc<FetcherState>,
    _task: Task,
}

/// What a [`ReplicaFetcher`] shares with its task.
struct FetcherState {
    replicas: ReplicaManager,
    leader: NodeId,
    id: FetcherId,
    window_bytes: usize,
    /// This fetcher's partitions, each with its stream if it has one.
    partitions: Mutex<BTreeMap<PartitionId, Option<ReceivedStream>>>,
    outbox: Arc<FetcherOutbox>,
    pings: Arc<LeaderPings>,
}

/// The follower's end of one partition's stream.
#[derive(Clone, Copy)]
struct ReceivedStream {
    id: StreamId,
    fetched_at: FetchedAt,
    /// The size of the records that have arrived since the last report.
    unreported_bytes: usize,
}

/// The partitions for which the fetcher has something to send to the leader. The replicas mark themselves here.
#[derive(Default)]
pub struct FetcherOutbox {
    /// The partitions that need a new stream, because their log was truncated or their role has changed.
    pub new_position: ChangeSet,
    /// The partitions that have progress to report, such as a finished flush. Their stream goes on.
    pub new_progress: ChangeSet,
    /// The partitions that have had an error. They fetch again after a delay, without holding up the others.
    retry_later: ChangeSet,
}

impl ReplicaFetcher {
    pub fn start(replicas: &ReplicaManager, leader: NodeId, id: FetcherId) -> Self {
        let pings = Arc::<LeaderPings>::default();
        replicas.context.contacts.lock().leader_pings.insert((leader, id), Arc::downgrade(&pings));
        let response_bytes = replicas.context.control.config.replication.fetch_partition_bytes;
        let state = Arc::new(FetcherState {
            replicas: replicas.clone(),
            leader,
            id,
            window_bytes: response_bytes.saturating_mul(RESPONSES_PER_WINDOW),
            partitions: Mutex::default(),
            outbox: Arc::default(),
            pings,
        });
        Self { _task: replicas.context.host.spawn(state.clone().run()), state }
    }

    /// Starts following `partition`, or starts again in a new epoch.
    pub fn add(&self, partition: PartitionId) {
        self.state.partitions.lock().insert(partition, None);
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
            fetcher: self.id,
            max_partition_bytes: config.replication.fetch_partition_bytes,
            max_response_bytes: config.replication.fetch_response_bytes,
            window_bytes: self.window_bytes,
        };
        connection.send(&open).await?;
        // The leader's new session has no stream for any partition.
        for (&partition, stream) in self.partitions.lock().iter_mut() {
            *stream = None;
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
        let mut next_stream = StreamId::default();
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
            writer.send(message_frame(&self.build_request(next_stream)).finish()).await?;
            next_stream.0 += 1;
        }
    }

    /// Empties the outbox into one request. Any stream that it starts gets the id `new_stream`.
    fn build_request(&self, new_stream: StreamId) -> ReplicaFetchRequest {
        let new_position = self.outbox.new_position.take();
        let new_progress = self.outbox.new_progress.take();
        let ping = *self.pings.sent.borrow();
        let throttled_rate = self.replicas.context.throttles.lock().follower_share();
        let request_for = |&id| (id, self.partition_request(id, new_position.contains(&id).then_some(new_stream)));
        let partitions = new_position.union(&new_progress).map(request_for).collect();
        ReplicaFetchRequest { ping, throttled_rate, partitions }
    }

    /// Builds one partition's part of a request. It starts `new_stream` if one is given, and otherwise only reports.
    fn partition_request(&self, id: PartitionId, new_stream: Option<StreamId>) -> PartitionRequest {
        // The lock is held throughout. Otherwise the partition could move to another fetcher meanwhile, and its replica
        // would be left with this fetcher's outbox.
        let mut partitions = self.partitions.lock();
        let Some(stream) = partitions.get_mut(&id) else { return PartitionRequest::Withdraw };
        let request = self.replicas.get(id).and_then(|replica| self.ask_replica(&replica));
        let request = request.unwrap_or(PartitionRequest::Withdraw);
        let PartitionRequest::Progress(position) = request else {
            *stream = None;
            if let PartitionRequest::CannotWrite(_) = request {
                self.outbox.retry_later.mark(id);
            }
            return request;
        };
        if let Some(id) = new_stream {
            *stream =
                Some(ReceivedStream { id, fetched_at: (position.leader_epoch, position.end), unreported_bytes: 0 });
            return PartitionRequest::Fetch(id, position);
        }
        if let Some(stream) = stream {
            stream.unreported_bytes = 0;
        }
        request
    }

    /// What a replica has to tell this fetcher's leader. From now on the replica marks itself in the outbox when it has
    /// more. `None` if it does not follow that leader.
    fn ask_replica(&self, replica: &Replica) -> Option<PartitionRequest> {
        replica.handle_locked(|locked, context| {
            let (follower, local) =
                locked.state.follower_mut().filter(|(follower, _)| follower.follows(self.leader))?;
            locked.waiting.set_outbox(&self.outbox);
            Some(follower.request(local, context))
        })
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
            for PartitionResponse { partition, stream, result } in responses {
                slice.yield_if_elapsed().await;
                let current = self.partitions.lock().get(&partition).copied().flatten();
                let current = current.filter(|current| current.id == stream);
                match result {
                    PartitionFetchResult::Matches { record_bytes, .. } if record_bytes > frame.len() => {
                        return Err(Malformed::new("a fetch response has fewer record bytes than it declares").into());
                    }
                    PartitionFetchResult::Matches { update, record_bytes, is_paced } => {
                        let records = frame.split_to(record_bytes);
                        if let Some(current) = current {
                            let began = Instant::now();
                            self.append(partition, current, records, update);
                            if is_paced {
                                context.bulk_pacer.pause_after_step(record_bytes, began.elapsed()).await;
                            } else if self.id != FetcherId::CatchUp {
                                context.bulk_pacer.record_write(record_bytes as u64);
                            }
                        }
                    }
                    PartitionFetchResult::Mismatch { reported_end, mismatch } => {
                        if let Some(current) = current {
                            self.resolve_mismatch(partition, current, reported_end, mismatch);
                        }
                    }
                }
            }
        }
    }

    /// Gives a partition's replica the next response of its stream.
    fn append(&self, partition: PartitionId, mut stream: ReceivedStream, records: Bytes, update: LeaderUpdate) {
        let Some(replica) = self.replicas.get(partition) else { return };
        stream.unreported_bytes += records.len();
        let is_window_filling = stream.unreported_bytes > self.window_bytes / REPORTS_PER_WINDOW;
        self.replicas.context.metrics.replicated_bytes.fetch_add(records.len() as u64, Relaxed);
        // Checksums are verified before the replica's lock is taken.
        let batches = parse_and_check_batches(stream.fetched_at, records);
        let after_response = replica.handle(|state, context| match state.follower_mut() {
            Some((follower, local)) => follower.on_response(local, stream.fetched_at, batches, update, context),
            None => AfterResponse::Restart,
        });
        match after_response {
            AfterResponse::Continue { end, needs_report } => {
                let (leader_epoch, _) = stream.fetched_at;
                self.replace_stream(partition, Some(ReceivedStream { fetched_at: (leader_epoch, end), ..stream }));
                if needs_report || is_window_filling {
                    self.outbox.new_progress.mark(partition);
                }
            }
            AfterResponse::Restart => {
                self.replace_stream(partition, None);
                self.outbox.new_position.mark(partition);
            }
            AfterResponse::RetryLater => {
                self.replace_stream(partition, None);
                self.outbox.retry_later.mark(partition);
            }
        }
    }

    /// Handles a stream that the leader has ended, because the log that ends at `reported_end` does not match its own.
    fn resolve_mismatch(
        &self,
        partition: PartitionId,
        stream: ReceivedStream,
        reported_end: EpochEnd,
        mismatch: LogMismatch,
    ) {
        self.replace_stream(partition, None);
        let (_, end) = stream.fetched_at;
        if end != reported_end {
            // The leader has judged an old report, as when its retention passed that position while later records were
            // on their way. The log as it is now may well match.
            self.outbox.new_position.mark(partition);
            return;
        }
        let Some(replica) = self.replicas.get(partition) else { return };
        let outbox = self.outbox.clone();
        // A truncation takes several fsyncs. The job is not awaited, so that other partitions go on.
        drop(replica.run_log_job(JobClass::Urgent, async move |replica| {
            if truncation_jobs::resolve_mismatch(&replica, stream.fetched_at, mismatch).await.is_err() {
                outbox.retry_later.mark(partition);
            }
        }));
    }

    /// Replaces the stream of `partition`, unless the partition has been removed or added anew since it had one.
    fn replace_stream(&self, partition: PartitionId, new: Option<ReceivedStream>) {
        if let Some(stream @ Some(_)) = self.partitions.lock().get_mut(&partition) {
            *stream = new;
        }
    }
}
