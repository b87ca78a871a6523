//! The leader's end of a follower's replication connection. `protocol.rs` describes the messages.
//!
//! A session keeps one pending fetch for each partition. It looks at a fetch when that arrives, and again whenever the
//! replica wakes the session, until there is something to respond with.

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

use crate::protocol::{
    self, FetchPosition, LeaderUpdate, LogMismatch, OpenFetchSession, PartitionFetchResult, PartitionRequest,
    PartitionResponse, ReplicaFetchRequest,
};
use crate::replica::ServeResult;
use crate::throttle::SessionThrottle;
use crate::time_slice::TimeSlice;
use crate::{ChangeSet, ReplicaManager};

/// How long a new high watermark waits for records to travel with, before it is sent by itself.
const HIGH_WATERMARK_LINGER: Duration = Duration::from_millis(20);
const MAX_QUEUED_MESSAGES: usize = 256;

/// The sets in which a leader replica marks itself, to wake the session of a follower that has all of its log.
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
    /// The fetches that have had no records or mismatch in response yet.
    pending: BTreeMap<PartitionId, PendingFetch>,
    /// The partitions whose pending fetch is to be looked at, oldest first so that none is starved.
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

/// A follower's fetch of one partition, until the leader responds with records or a mismatch.
struct PendingFetch {
    position: FetchPosition,
    /// The high watermark and directives that the follower already has, or that are on their way to it.
    last_update: LeaderUpdate,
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
                    self.context.contacts.lock().record_follower_contact(open.follower.id);
                }
                // The queue closes only when the session has ended, and then this future is dropped too.
                drop(request_sender.send(native::decode(&frame)?).await);
            }
        };
        let session = ReplicaFetchSession {
            replicas: self,
            open,
            wakers: Arc::default(),
            pending: BTreeMap::new(),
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
        let mut last_ping = 0;
        loop {
            let mut must_respond = false;
            let mut must_send_high_watermark = false;
            tokio::select! {
                biased;
                () = &mut keepalive => {
                    keepalive.as_mut().reset(self.replicas.context.host.next_tick(interval));
                    self.due.extend(self.failed.drain(..));
                    must_respond = true;
                }
                () = &mut linger, if is_lingering => {
                    self.due.extend(wakers.committed.take());
                    is_lingering = false;
                    must_send_high_watermark = true;
                }
                () = images.next_change() => self.due.extend(std::mem::take(&mut self.awaiting_metadata)),
                () = wakers.committed.wait(), if !is_lingering => {
                    linger.as_mut().reset(Instant::now() + HIGH_WATERMARK_LINGER);
                    is_lingering = true;
                }
                () = async { sleep_until(self.throttled_until).await }, if !self.throttled.is_empty() => {
                    self.due.extend(self.throttled.drain(..));
                }
                Some(ReplicaFetchRequest { ping, throttled_rate, partitions }) = requests.recv() => {
                    self.throttle.follower_rate = throttled_rate;
                    must_respond = ping != last_ping;
                    last_ping = ping;
                    self.accept_requests(partitions);
                }
                () = wakers.changed.wait() => {}
                () = std::future::ready(()), if !self.due.is_empty() => {}
            }
            self.due.extend(wakers.changed.take());
            let (responses, records) = self.build_responses(must_send_high_watermark).await;
            if must_respond || !responses.is_empty() {
                let mut frame = message_frame(&(last_ping, responses));
                frame.splice(records);
                writer.send(frame.finish()).await?;
            }
        }
    }

    fn accept_requests(&mut self, requests: Vec<(PartitionId, PartitionRequest)>) {
        let follower = self.open.follower;
        for (id, request) in requests {
            match request {
                PartitionRequest::Fetch(position @ FetchPosition { high_watermark, directives, .. }) => {
                    let last_update = LeaderUpdate { high_watermark, directives, ..LeaderUpdate::default() };
                    self.pending.insert(id, PendingFetch { position, last_update });
                    self.due.push_back(id);
                }
                PartitionRequest::Progress(position) => {
                    if let Some(pending) = self.pending.get_mut(&id) {
                        pending.position.cleaned = position.cleaned;
                        pending.position.expired_end = position.expired_end;
                    }
                    if let Some(replica) = self.replicas.get(id) {
                        replica.record_follower_progress(follower, position);
                    }
                }
                PartitionRequest::Withdraw => {
                    self.pending.remove(&id);
                }
                PartitionRequest::CannotWrite(epoch) => {
                    self.pending.remove(&id);
                    if let Some(replica) = self.replicas.get(id) {
                        replica.mark_follower_cannot_write(follower.id, epoch);
                    }
                }
            }
        }
    }

    /// Serves the due partitions until the response is full. Returns the partitions' responses, and their records in
    /// the same order. With `must_send_high_watermark`, a new high watermark is reason enough for a partition's
    /// response.
    async fn build_responses(&mut self, must_send_high_watermark: bool) -> (Vec<PartitionResponse>, Payload) {
        let mut responses = Vec::new();
        let mut records = Payload::default();
        let OpenFetchSession { follower, max_partition_bytes, max_response_bytes } = self.open;
        let mut snapshot_bytes = 0;
        let mut slice = TimeSlice::start();
        while records.len() + snapshot_bytes < max_response_bytes.max(1)
            && let Some(partition) = self.due.pop_front()
        {
            slice.yield_if_elapsed().await;
            let Some(PendingFetch { position, last_update }) = self.pending.get_mut(&partition) else { continue };
            let fetched_at = (position.leader_epoch, position.end);
            let mut respond = |result| responses.push(PartitionResponse { partition, fetched_at, result });
            let Some(replica) = self.replicas.get(partition) else {
                self.awaiting_metadata.insert(partition);
                continue;
            };
            // A disk error below only makes the partition wait in `failed`, so that the others are still served.
            match replica.serve_fetch(follower, *position, max_partition_bytes, &self.wakers, &mut self.throttle) {
                ServeResult::NotLeading => {
                    self.awaiting_metadata.insert(partition);
                }
                ServeResult::Parked(update) => {
                    let has_new_high_watermark = update.high_watermark > last_update.high_watermark;
                    if update.directives != last_update.directives
                        || (has_new_high_watermark && must_send_high_watermark)
                    {
                        *last_update = update;
                        respond(PartitionFetchResult::Matches { update, record_bytes: 0 });
                    } else if has_new_high_watermark {
                        // Starts the linger, in case records arrive for the high watermark to travel with.
                        self.wakers.committed.mark(partition);
                    }
                }
                ServeResult::Mismatch(mismatch) => {
                    respond(PartitionFetchResult::Mismatch(mismatch));
                    self.pending.remove(&partition);
                }
                ServeResult::NeedsLogStart => {
                    match self.replicas.context.host.blocking(move || replica.log_start_snapshot()).await {
                        Ok(snapshot) => {
                            snapshot_bytes += snapshot.size_bytes();
                            respond(PartitionFetchResult::Mismatch(LogMismatch::StartsAt(snapshot)));
                            self.pending.remove(&partition);
                        }
                        Err(error) => {
                            tracing::error!("{error}");
                            self.failed.push(partition);
                        }
                    }
                }
                ServeResult::NeedsChecksum => {
                    let last_offset = position.end.end_offset + -1;
                    match self.replicas.context.host.blocking(move || replica.checksum_at(last_offset)).await {
                        Ok(checksum) => {
                            respond(PartitionFetchResult::Mismatch(LogMismatch::LastBatchChecksum(checksum)));
                            self.pending.remove(&partition);
                        }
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
                        self.throttle.charge(throttled, fetched.records.len());
                        respond(PartitionFetchResult::Matches { update, record_bytes: fetched.records.len() });
                        records.append(fetched.records);
                        self.pending.remove(&partition);
                    }
                    _ => self.failed.push(partition),
                },
            }
        }
        (responses, records)
    }
}
