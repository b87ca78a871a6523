//! The leader's end of a follower's replication connection. `protocol.rs` describes the messages.
//!
//! A session keeps one stream for each partition. It looks at a stream when that starts, whenever the replica wakes the
//! session, and when the follower's report opens a full window.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{Payload, SocketWriter};
use floodmark_peer::{PeerConnection, PeerError, message_frame};
use floodmark_wire::{PartitionId, native};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::disk_scheduler::JobClass;
use crate::fetch_stream::FetchStream;
use crate::protocol::{
    self, LogMismatch, OpenFetchSession, PartitionFetchResult, PartitionRequest, PartitionResponse, ReplicaFetchRequest,
};
use crate::replica::ServeResult;
use crate::throttle::SessionThrottle;
use crate::time_slice::{TimeSlice, let_ready_tasks_run};
use crate::{ChangeSet, ReplicaManager};

/// How long a new high watermark waits for records to travel with, before it is sent by itself.
const HIGH_WATERMARK_LINGER: Duration = Duration::from_millis(20);
const MAX_QUEUED_MESSAGES: usize = 256;

/// The sets in which a leader replica marks itself, to wake a follower's session.
#[derive(Default)]
pub struct SessionWakers {
    /// The replicas that have new records, new directives, or a new role.
    pub changed: ChangeSet,
    /// The replicas that have only a new high watermark.
    pub committed: ChangeSet,
}

/// The state of one follower's connection to this broker.
struct ReplicaFetchSession<'a> {
    replicas: &'a ReplicaManager,
    open: OpenFetchSession,
    wakers: Arc<SessionWakers>,
    last_ping: u64,
    streams: BTreeMap<PartitionId, FetchStream>,
    /// The partitions whose stream is to be looked at, oldest first so that none is starved.
    due: VecDeque<PartitionId>,
    /// The partitions that this broker does not lead in the follower's epoch. They are retried on new metadata.
    awaiting_metadata: BTreeSet<PartitionId>,
    /// The partitions whose log could not be read. They are retried with the next keepalive.
    failed: Vec<PartitionId>,
    throttle: SessionThrottle<'a>,
    /// The partitions that a throttle holds back. They are retried at `throttled_until`.
    throttled: Vec<PartitionId>,
    throttled_until: Instant,
}

impl ReplicaManager {
    /// Serves a follower until its connection fails.
    pub async fn serve_follower(&self, mut connection: PeerConnection) -> Result<Infallible, PeerError> {
        let idle_timeout = protocol::idle_timeout(self.context.timeouts());
        let open: OpenFetchSession = timeout(idle_timeout, connection.receive()).await.map_err(io::Error::from)??;
        let (request_sender, requests) = mpsc::channel(MAX_QUEUED_MESSAGES);
        // Receiving runs beside responding, so that a long read or send here is not mistaken for the follower's
        // silence.
        let receive_requests = async {
            loop {
                let frame = timeout(idle_timeout, connection.frames.next()).await.map_err(io::Error::from)??;
                if self.image().broker(open.follower.id).is_some() {
                    self.context.contacts.lock().record_follower_contact(open.follower.id, open.fetcher);
                }
                // The queue closes only when the session has ended, and then this future is dropped too.
                drop(request_sender.send(native::decode(&frame)?).await);
            }
        };
        let session = ReplicaFetchSession {
            replicas: self,
            open,
            wakers: Arc::default(),
            last_ping: 0,
            streams: BTreeMap::new(),
            due: VecDeque::new(),
            awaiting_metadata: BTreeSet::new(),
            failed: Vec::new(),
            throttle: SessionThrottle::new(&self.context),
            throttled: Vec::new(),
            throttled_until: Instant::now(),
        };
        tokio::select! {
            biased;
            ended = receive_requests => ended,
            ended = session.run(requests, &mut *connection.writer) => ended,
        }
    }
}

impl ReplicaFetchSession<'_> {
    /// Waits for any event that makes a partition due, and then sends one response for the due partitions.
    async fn run(
        mut self,
        mut requests: mpsc::Receiver<ReplicaFetchRequest>,
        writer: &mut dyn SocketWriter,
    ) -> Result<Infallible, PeerError> {
        let wakers = self.wakers.clone();
        let mut images = self.replicas.watch_image();
        let interval = protocol::keepalive_interval(self.replicas.context.timeouts());
        let mut keepalive = Box::pin(sleep(interval));
        let mut linger = Box::pin(sleep(Duration::ZERO));
        let mut is_lingering = false;
        let mut echoed_ping = 0;
        loop {
            let mut is_keepalive_due = false;
            let mut must_send_high_watermark = false;
            tokio::select! {
                biased;
                () = &mut keepalive => {
                    keepalive.as_mut().reset(self.replicas.context.host.next_tick(interval));
                    let failed = std::mem::take(&mut self.failed);
                    self.make_due(failed);
                    is_keepalive_due = true;
                }
                () = &mut linger, if is_lingering => {
                    self.make_due(wakers.committed.take());
                    is_lingering = false;
                    must_send_high_watermark = true;
                }
                () = images.next_change() => {
                    let awaiting_metadata = std::mem::take(&mut self.awaiting_metadata);
                    self.make_due(awaiting_metadata);
                }
                () = wakers.committed.wait(), if !is_lingering => {
                    linger.as_mut().reset(Instant::now() + HIGH_WATERMARK_LINGER);
                    is_lingering = true;
                }
                () = async { sleep_until(self.throttled_until).await }, if !self.throttled.is_empty() => {
                    let throttled = std::mem::take(&mut self.throttled);
                    self.make_due(throttled);
                }
                Some(request) = requests.recv() => self.accept_request(request),
                () = wakers.changed.wait() => {}
                () = std::future::ready(()), if !self.due.is_empty() => {}
            }
            let_ready_tasks_run().await;
            while let Ok(request) = requests.try_recv() {
                self.accept_request(request);
            }
            self.make_due(wakers.changed.take());
            let response = self.build_response(must_send_high_watermark).await;
            if is_keepalive_due || echoed_ping != self.last_ping || !response.partitions.is_empty() {
                echoed_ping = self.last_ping;
                let mut frame = message_frame(&(echoed_ping, response.partitions));
                frame.splice(response.records);
                writer.send(frame.finish()).await?;
            }
        }
    }

    /// Queues those of `partitions` that have a stream and are not queued yet.
    fn make_due(&mut self, partitions: impl IntoIterator<Item = PartitionId>) {
        for partition in partitions {
            if let Some(stream) = self.streams.get_mut(&partition)
                && !stream.is_due
            {
                stream.is_due = true;
                self.due.push_back(partition);
            }
        }
    }

    fn accept_request(&mut self, ReplicaFetchRequest { ping, throttled_rate, partitions }: ReplicaFetchRequest) {
        self.last_ping = ping;
        self.throttle.follower_rate = throttled_rate;
        for (id, request) in partitions {
            match request {
                PartitionRequest::Fetch(stream, position) => {
                    self.streams.insert(id, FetchStream::new(stream, position, self.open.window_bytes));
                    self.make_due([id]);
                }
                PartitionRequest::Progress(position) => {
                    if let Some(replica) = self.replicas.get(id) {
                        replica.record_follower_progress(&self.open, position);
                    }
                    let Some(stream) = self.streams.get_mut(&id) else { continue };
                    let was_window_full = stream.is_window_full();
                    stream.record_report(position);
                    if was_window_full {
                        self.make_due([id]);
                    }
                }
                PartitionRequest::Withdraw => {
                    self.streams.remove(&id);
                }
                PartitionRequest::CannotWrite(epoch) => {
                    self.streams.remove(&id);
                    if let Some(replica) = self.replicas.get(id) {
                        replica.mark_follower_cannot_write(self.open.follower.id, epoch);
                    }
                }
            }
        }
    }

    /// Serves each partition that is due now, at most once, until the response is full. With
    /// `must_send_high_watermark`, a new high watermark is reason enough for a partition's response.
    async fn build_response(&mut self, must_send_high_watermark: bool) -> ResponseParts {
        let mut response = ResponseParts::default();
        let mut slice = TimeSlice::start();
        for _ in 0..self.due.len() {
            if response.records.len() + response.snapshot_bytes >= self.open.max_response_bytes.max(1) {
                break;
            }
            slice.yield_if_elapsed().await;
            if let Some(partition) = self.due.pop_front() {
                self.serve_partition(partition, must_send_high_watermark, &mut response).await;
            }
        }
        response
    }

    /// Adds to `response` whatever the partition's stream has to send. A disk error only makes the partition wait in
    /// `failed`, so that the others are still served.
    async fn serve_partition(
        &mut self,
        partition: PartitionId,
        must_send_high_watermark: bool,
        response: &mut ResponseParts,
    ) {
        let Some(stream) = self.streams.get_mut(&partition) else { return };
        stream.is_due = false;
        let Some(replica) = self.replicas.get(partition) else {
            self.awaiting_metadata.insert(partition);
            return;
        };
        match replica.serve_fetch(&self.open, stream, &self.wakers, &mut self.throttle) {
            ServeResult::NotLeading => {
                self.awaiting_metadata.insert(partition);
            }
            ServeResult::Parked(update) => {
                let has_new_high_watermark = update.high_watermark > stream.last_update.high_watermark;
                let has_new_directives = update.directives != stream.last_update.directives;
                if has_new_directives || (has_new_high_watermark && must_send_high_watermark) {
                    stream.last_update = update;
                    response.add(partition, stream, PartitionFetchResult::Matches { update, record_bytes: 0 });
                } else if has_new_high_watermark {
                    // Starts the linger, in case records arrive for the high watermark to travel with.
                    self.wakers.committed.mark(partition);
                }
            }
            ServeResult::Mismatch(mismatch) => self.end_stream(partition, mismatch, response),
            ServeResult::NeedsLogStart => {
                match replica.clone().run_log_job(JobClass::Urgent, async move { replica.log_start_snapshot() }).await {
                    Ok(snapshot) => {
                        response.snapshot_bytes += snapshot.size_bytes();
                        self.end_stream(partition, LogMismatch::StartsAt(snapshot), response);
                    }
                    Err(error) => {
                        tracing::error!("{error}");
                        self.failed.push(partition);
                    }
                }
            }
            ServeResult::NeedsChecksum => {
                let last_offset = stream.position.end.end_offset + -1;
                match replica.clone().run_on_disk(JobClass::Read, async move { replica.checksum_at(last_offset) }).await
                {
                    Ok(checksum) => self.end_stream(partition, LogMismatch::LastBatchChecksum(checksum), response),
                    // The replica has logged the cause.
                    Err(_) => self.failed.push(partition),
                }
            }
            ServeResult::Throttled(pause) => {
                if self.throttled.is_empty() {
                    self.throttled_until = Instant::now() + pause;
                }
                self.throttled.push(partition);
            }
            ServeResult::Records(update, read, throttled) => match replica.finish_read(read).await {
                Ok(fetched) if !fetched.records.is_empty() => {
                    let record_bytes = fetched.records.len();
                    self.throttle.charge(throttled, record_bytes);
                    stream.record_sent(update, fetched.end_offset, record_bytes);
                    response.add(partition, stream, PartitionFetchResult::Matches { update, record_bytes });
                    response.records.append(fetched.records);
                    if fetched.has_more {
                        self.make_due([partition]);
                    }
                }
                _ => self.failed.push(partition),
            },
        }
    }

    fn end_stream(&mut self, partition: PartitionId, mismatch: LogMismatch, response: &mut ResponseParts) {
        if let Some(stream) = self.streams.remove(&partition) {
            let reported_end = stream.position.end;
            response.add(partition, &stream, PartitionFetchResult::Mismatch { reported_end, mismatch });
        }
    }
}

/// A response to a follower, while it is being built.
#[derive(Default)]
struct ResponseParts {
    partitions: Vec<PartitionResponse>,
    /// The records of each of `partitions`, in the same order.
    records: Payload,
    /// The size of the log start snapshots among `partitions`.
    snapshot_bytes: usize,
}

impl ResponseParts {
    fn add(&mut self, partition: PartitionId, stream: &FetchStream, result: PartitionFetchResult) {
        self.partitions.push(PartitionResponse { partition, stream: stream.id, result });
    }
}
