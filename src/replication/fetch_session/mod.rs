//! The leader's end of a follower's replication connection. `protocol.rs` describes the messages.
//!
//! A session keeps one stream for each partition. It looks at a stream when that starts, whenever the replica wakes the
//! session, and when the follower's report opens a full window. A stream that needs the disk is set aside until its
//! disk job ends. The other streams go on, unless four disk jobs or one throttled read are running.

mod disk_jobs;
mod response;
mod stream;
mod streams;

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::SocketWriter;
use floodmark_peer::{PeerConnection, PeerError, message_frame};
use floodmark_storage::FetchedRecords;
use floodmark_wire::{ErrorCode, PartitionId, native};
use futures_util::future::OptionFuture;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use disk_jobs::{DiskJobs, DiskReply, checksum_reply, log_start_reply};
use response::{Reply, ResponseParts};
pub use stream::FetchStream;
use streams::Streams;

use crate::protocol::{
    self, FetchPosition, OpenFetchSession, PartitionFetchResult, PartitionRequest, ReplicaFetchRequest,
};
use crate::replica::LockedReplica;
use crate::replica_state::{FollowerFetch, ServeResult};
use crate::throttle::SessionThrottle;
use crate::time_slice::{TimeSlice, let_ready_tasks_run};
use crate::{ChangeSet, Replica, ReplicaManager};

/// How long a new high watermark waits for records to travel with, before it is sent by itself.
const HIGH_WATERMARK_LINGER: Duration = Duration::from_millis(20);
const MAX_QUEUED_MESSAGES: usize = 256;
/// Pacing one stream holds up the whole connection. So when a stream that must not be slowed has records to send, no
/// stream is paced for this long.
const FULL_SPEED_TIME: Duration = Duration::from_millis(250);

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
    streams: Streams,
    throttle: SessionThrottle<'a>,
    disk_jobs: DiskJobs,
    /// No stream is paced before this time. See [`FULL_SPEED_TIME`].
    full_speed_until: Instant,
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
            streams: Streams::default(),
            throttle: SessionThrottle::new(&self.context),
            disk_jobs: DiskJobs::default(),
            full_speed_until: Instant::now(),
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
            let mut response = ResponseParts::default();
            tokio::select! {
                biased;
                () = &mut keepalive => {
                    keepalive.as_mut().reset(self.replicas.context.host.next_tick(interval));
                    self.streams.retry_failed();
                    is_keepalive_due = true;
                }
                () = &mut linger, if is_lingering => {
                    self.streams.make_due(wakers.committed.take());
                    is_lingering = false;
                    must_send_high_watermark = true;
                }
                () = images.next_change() => self.streams.retry_those_awaiting_metadata(),
                () = wakers.committed.wait(), if !is_lingering => {
                    linger.as_mut().reset(Instant::now() + HIGH_WATERMARK_LINGER);
                    is_lingering = true;
                }
                Some(()) = OptionFuture::from(self.streams.throttled_until().map(sleep_until)) => {
                    self.streams.retry_throttled();
                }
                Some(reply) = self.disk_jobs.next() => self.finish_disk_job(reply, &mut response),
                Some(request) = requests.recv() => self.accept_request(request),
                () = wakers.changed.wait() => {}
                () = std::future::ready(()), if self.streams.due_count() > 0 && self.disk_jobs.has_room() => {}
            }
            let_ready_tasks_run().await;
            while let Ok(request) = requests.try_recv() {
                self.accept_request(request);
            }
            self.streams.make_due(wakers.changed.take());
            self.serve_due(must_send_high_watermark, &mut response).await;
            if is_keepalive_due || echoed_ping != self.last_ping || !response.partitions.is_empty() {
                echoed_ping = self.last_ping;
                let mut frame = message_frame(&(echoed_ping, response.partitions));
                frame.splice(response.records);
                writer.send(frame.finish()).await?;
            }
        }
    }

    fn accept_request(&mut self, ReplicaFetchRequest { ping, throttled_rate, partitions }: ReplicaFetchRequest) {
        self.last_ping = ping;
        self.throttle.follower_rate = throttled_rate;
        for (id, request) in partitions {
            match request {
                PartitionRequest::Fetch(stream, position) => {
                    self.streams.start(id, FetchStream::new(stream, position, self.open.window_bytes));
                }
                PartitionRequest::Progress(position) => {
                    if let Some(replica) = self.replicas.get(id) {
                        self.record_progress(&replica, position);
                    }
                    let Some(stream) = self.streams.get_mut(id) else { continue };
                    let was_window_full = stream.is_window_full();
                    stream.record_report(position);
                    if was_window_full {
                        self.streams.make_due([id]);
                    }
                }
                PartitionRequest::Withdraw => self.streams.end(id),
                PartitionRequest::CannotWrite(epoch) => {
                    self.streams.end(id);
                    if let Some(replica) = self.replicas.get(id) {
                        replica.handle(|state, _| {
                            if let Ok((leader, _)) = state.leader_mut(Some(epoch)) {
                                leader.leadership.mark_cannot_write(self.open.follower.id);
                            }
                        });
                    }
                }
            }
        }
    }

    fn record_progress(&self, replica: &Replica, position: FetchPosition) {
        let is_active = || self.open.follower.is_active(&self.replicas.context.image.borrow());
        let fetch = FollowerFetch { session: &self.open, position, is_active: &is_active };
        replica.handle(|state, context| {
            if let Ok((leader, local)) = state.leader_mut(Some(position.leader_epoch)) {
                // If the logs do not match, the stream finds that out when it is next served.
                leader.on_follower_position(local, fetch, context);
            }
        });
    }

    /// Serves each partition that is due now, at most once, until the response is full. With
    /// `must_send_high_watermark`, a new high watermark is reason enough for a partition's response.
    async fn serve_due(&mut self, must_send_high_watermark: bool, response: &mut ResponseParts) {
        let mut slice = TimeSlice::start();
        for _ in 0..self.streams.due_count() {
            let is_full = response.size_bytes() >= self.open.max_response_bytes.max(1);
            if is_full || !self.disk_jobs.has_room() {
                break;
            }
            slice.yield_if_elapsed().await;
            if let Some(partition) = self.streams.pop_due() {
                self.serve_partition(partition, must_send_high_watermark, response);
            }
        }
    }

    /// Adds to `response` whatever the partition's stream can send at once, or starts the disk job that it needs.
    fn serve_partition(
        &mut self,
        partition: PartitionId,
        must_send_high_watermark: bool,
        response: &mut ResponseParts,
    ) {
        let Some(stream) = self.streams.get_mut(partition).filter(|stream| !stream.has_disk_job) else { return };
        let Some(replica) = self.replicas.get(partition) else {
            self.streams.await_metadata(partition);
            return;
        };
        let is_active = || self.open.follower.is_active(&self.replicas.context.image.borrow());
        let fetch = FollowerFetch { session: &self.open, position: stream.position, is_active: &is_active };
        let mut may_pace = false;
        let result = replica.handle_locked(|LockedReplica { state, waiting, .. }, context| {
            let Ok((leader, local)) = state.leader_mut(Some(fetch.position.leader_epoch)) else {
                return ServeResult::NotLeading;
            };
            leader.on_follower_position(local, fetch, context).unwrap_or_else(|| {
                waiting.park_session(&self.wakers);
                let may_be_slowed = stream.is_outrunning_producers(local.log.appended_bytes())
                    && !leader.do_writes_wait_for(self.open.follower.id);
                if !may_be_slowed && stream.next_offset() < local.log.end_offset() {
                    self.full_speed_until = context.now + FULL_SPEED_TIME;
                }
                may_pace = may_be_slowed && context.now >= self.full_speed_until;
                let step_bytes = if may_pace { replica.context.bulk_pacer.step_bytes(context.now) } else { usize::MAX };
                let allowance = |sides| Ok(self.throttle.allowance(sides)?.min(step_bytes));
                leader.plan_response(local, &self.open, stream, allowance, context)
            })
        });
        let reported_end = stream.position.end;
        match result {
            ServeResult::NotLeading => self.streams.await_metadata(partition),
            ServeResult::Parked(update) => {
                let has_new_high_watermark = update.high_watermark > stream.last_update.high_watermark;
                let has_new_directives = update.directives != stream.last_update.directives;
                if has_new_directives || (has_new_high_watermark && must_send_high_watermark) {
                    stream.last_update = update;
                    response.add(
                        partition,
                        stream,
                        PartitionFetchResult::Matches { update, record_bytes: 0, is_paced: false },
                    );
                } else if has_new_high_watermark {
                    // Starts the linger, in case records arrive for the high watermark to travel with.
                    self.wakers.committed.mark(partition);
                }
            }
            ServeResult::Throttled(pause) => self.streams.throttle(partition, pause),
            ServeResult::Mismatch(mismatch) => {
                self.send(partition, Ok(Reply::Mismatch(reported_end, mismatch)), response)
            }
            ServeResult::NeedsLogStart => {
                self.disk_jobs.start(partition, stream, log_start_reply(replica, reported_end))
            }
            ServeResult::NeedsChecksum => {
                self.disk_jobs.start(partition, stream, checksum_reply(replica, reported_end))
            }
            ServeResult::Records(update, read, throttled) => {
                // A backlog that fits in one response is no bulk work.
                let is_paced = move |fetched: &FetchedRecords| may_pace && fetched.has_more;
                let reply = move |fetched| Reply::Records { update, throttled, is_paced: is_paced(&fetched), fetched };
                match replica.reader().read_cached(read) {
                    Ok(fetched) => self.send(partition, fetched.map(reply), response),
                    Err(cold) => {
                        if throttled.leader || throttled.follower {
                            self.disk_jobs.mark_throttled();
                        }
                        self.disk_jobs.start(partition, stream, async move {
                            let (fetched, read_time) = replica.reader().read_cold(cold).await?;
                            if is_paced(&fetched) {
                                replica.context.bulk_pacer.pause_after_step(fetched.records.len(), read_time).await;
                            }
                            Ok(reply(fetched))
                        });
                    }
                }
            }
        }
    }

    fn finish_disk_job(&mut self, DiskReply { partition, stream, reply }: DiskReply, response: &mut ResponseParts) {
        let Some(current) = self.streams.get_mut(partition).filter(|current| current.id == stream) else { return };
        current.has_disk_job = false;
        // The stream has ignored its replica's wake-ups during the job.
        if matches!(&reply, Ok(Reply::Records { fetched, .. }) if !fetched.records.is_empty()) {
            self.streams.make_due([partition]);
        }
        self.send(partition, reply, response);
    }

    /// Adds a stream's reply to `response`. After an error the partition waits for the next keepalive, and the others
    /// are still served.
    fn send(&mut self, partition: PartitionId, reply: Result<Reply, ErrorCode>, response: &mut ResponseParts) {
        let Some(stream) = self.streams.get_mut(partition) else { return };
        match reply {
            Ok(Reply::Records { update, fetched, throttled, is_paced }) if !fetched.records.is_empty() => {
                let record_bytes = fetched.records.len();
                self.throttle.charge(throttled, record_bytes);
                stream.record_sent(update, fetched.end_offset, record_bytes);
                response.add(partition, stream, PartitionFetchResult::Matches { update, record_bytes, is_paced });
                response.records.append(fetched.records);
                if fetched.has_more {
                    self.streams.make_due([partition]);
                }
            }
            Ok(Reply::Mismatch(reported_end, mismatch)) => {
                response.add(partition, stream, PartitionFetchResult::Mismatch { reported_end, mismatch });
                self.streams.end(partition);
            }
            Ok(Reply::Records { .. }) | Err(_) => self.streams.mark_failed(partition),
        }
    }
}
