//! The leader's end of a follower's connection.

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

/// A new high watermark waits this long for records to travel with, before it is sent by itself.
const HIGH_WATERMARK_LINGER: Duration = Duration::from_millis(20);
const MAX_QUEUED_MESSAGES: usize = 256;

/// How a replica reaches the session of a follower that is parked on it.
#[derive(Default)]
pub struct SessionWakers {
    /// There are new records, new demands, or a new role.
    pub changed: ChangeSet,
    /// There is only a new high watermark.
    pub committed: ChangeSet,
}

struct ReplicaFetchSession<'a> {
    replicas: &'a ReplicaManager,
    open: OpenFetchSession,
    wakers: Arc<SessionWakers>,
    pending: BTreeMap<PartitionId, PendingFetch>,
    /// Those to look at, oldest first so that none is starved.
    due: VecDeque<PartitionId>,
    /// Those that this broker does not lead in the follower's epoch, to be looked at again when the metadata changes.
    awaiting_metadata: BTreeSet<PartitionId>,
    /// Those that could not be read, to be tried again with the next keepalive.
    failed: Vec<PartitionId>,
    throttle: SessionThrottle<'a>,
    /// Those that wait for a throttle, and until when.
    throttled: (Vec<PartitionId>, Instant),
}

/// A position that has not been answered, and the last notice that the follower has had or been sent.
struct PendingFetch {
    position: FetchPosition,
    last_update: LeaderUpdate,
}

impl ReplicaManager {
    /// Serves a follower until its connection fails.
    pub async fn serve_follower(&self, mut connection: PeerConnection) -> Result<Infallible, PeerError> {
        let patience = protocol::idle_timeout(self.context.timers());
        let open: OpenFetchSession = timeout(patience, connection.receive()).await.map_err(io::Error::from)??;
        let (queue, queued) = mpsc::channel(MAX_QUEUED_MESSAGES);
        // Apart from the answering, so that a long read or send on this side is not taken for the follower's silence.
        let listen = async {
            loop {
                let frame = timeout(patience, connection.frames.next()).await.map_err(io::Error::from)??;
                if self.image().broker(open.follower.id).is_some() {
                    self.context.contacts.lock().record_follower_contact(open.follower.id);
                }
                drop(queue.send(native::decode(&frame)?).await);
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
            throttled: (Vec::new(), Instant::now()),
        };
        tokio::select! {
            biased;
            ended = listen => ended,
            ended = session.run(queued, &mut *connection.writer) => ended,
        }
    }
}

impl ReplicaFetchSession<'_> {
    async fn run(
        mut self,
        mut queued: mpsc::Receiver<ReplicaFetchRequest>,
        writer: &mut dyn SocketWriter,
    ) -> Result<Infallible, PeerError> {
        let (wakers, mut images) = (self.wakers.clone(), self.replicas.watch_image());
        let interval = protocol::keepalive_interval(self.replicas.context.timers());
        let (mut keepalive, mut linger) = (Box::pin(sleep(interval)), Box::pin(sleep(Duration::ZERO)));
        let (mut is_lingering, mut last_ping) = (false, 0);
        loop {
            let (mut must_reply, mut must_tell) = (false, false);
            tokio::select! {
                biased;
                () = &mut keepalive => {
                    keepalive.as_mut().reset(self.replicas.context.host.next_tick(interval));
                    self.due.extend(self.failed.drain(..));
                    must_reply = true;
                }
                () = &mut linger, if is_lingering => {
                    self.due.extend(wakers.committed.take());
                    (is_lingering, must_tell) = (false, true);
                }
                () = images.next_change() => self.due.extend(std::mem::take(&mut self.awaiting_metadata)),
                () = wakers.committed.wait(), if !is_lingering => {
                    linger.as_mut().reset(Instant::now() + HIGH_WATERMARK_LINGER);
                    is_lingering = true;
                }
                () = async { sleep_until(self.throttled.1).await }, if !self.throttled.0.is_empty() => self.due.extend(self.throttled.0.drain(..)),
                Some(ReplicaFetchRequest { ping, throttled_rate, partitions }) = queued.recv() => {
                    self.throttle.follower_rate = throttled_rate;
                    must_reply = std::mem::replace(&mut last_ping, ping) != ping;
                    self.accept_requests(partitions);
                }
                () = wakers.changed.wait() => {}
                () = std::future::ready(()), if !self.due.is_empty() => {}
            }
            self.due.extend(wakers.changed.take());
            let (answers, records) = self.build_responses(must_tell).await;
            if must_reply || !answers.is_empty() {
                let mut frame = message_frame(&(last_ping, answers));
                frame.splice(records);
                writer.send(frame.finish()).await?;
            }
        }
    }

    fn accept_requests(&mut self, statements: Vec<(PartitionId, PartitionRequest)>) {
        let follower = self.open.follower;
        for (id, statement) in statements {
            match statement {
                PartitionRequest::Fetch(position @ FetchPosition { high_watermark, directives: demands, .. }) => {
                    let told = LeaderUpdate { high_watermark, directives: demands, ..LeaderUpdate::default() };
                    self.pending.insert(id, PendingFetch { position, last_update: told });
                    self.due.push_back(id);
                }
                PartitionRequest::Progress(position) => {
                    if let Some(standing) = self.pending.get_mut(&id) {
                        standing.position.cleaned = position.cleaned;
                        standing.position.expired_end = position.expired_end;
                    }
                    self.replicas.get(id).inspect(|replica| replica.record_follower_progress(follower, position));
                }
                PartitionRequest::Withdraw => drop(self.pending.remove(&id)),
                PartitionRequest::CannotWrite(epoch) => {
                    self.pending.remove(&id);
                    self.replicas.get(id).inspect(|replica| replica.mark_follower_cannot_write(follower.id, epoch));
                }
            }
        }
    }

    /// With `must_tell`, a new high watermark is reason enough for an answer.
    async fn build_responses(&mut self, must_tell: bool) -> (Vec<PartitionResponse>, Payload) {
        let (mut answers, mut records) = (Vec::new(), Payload::default());
        let OpenFetchSession { follower, max_partition_bytes, max_response_bytes: max_reply_bytes } = self.open;
        let mut origin_bytes = 0;
        let mut slice = TimeSlice::start();
        while records.len() + origin_bytes < max_reply_bytes.max(1)
            && let Some(partition) = self.due.pop_front()
        {
            slice.yield_if_elapsed().await;
            let Some(PendingFetch { position, last_update: told }) = self.pending.get_mut(&partition) else { continue };
            let asked = (position.leader_epoch, position.end);
            let mut answer =
                |outcome| answers.push(PartitionResponse { partition, fetched_at: asked, result: outcome });
            let Some(replica) = self.replicas.get(partition) else {
                self.awaiting_metadata.insert(partition);
                continue;
            };
            match replica.serve_fetch(follower, *position, max_partition_bytes, &self.wakers, &mut self.throttle) {
                ServeResult::NotLeading => drop(self.awaiting_metadata.insert(partition)),
                ServeResult::Parked(notice) => {
                    let has_committed = notice.high_watermark > told.high_watermark;
                    if notice.directives != told.directives || has_committed && must_tell {
                        *told = notice;
                        answer(PartitionFetchResult::Matches { update: notice, record_bytes: 0 });
                    } else if has_committed {
                        self.wakers.committed.mark(partition);
                    }
                }
                ServeResult::Mismatch(mismatch) => {
                    answer(PartitionFetchResult::Mismatch(mismatch));
                    self.pending.remove(&partition);
                }
                ServeResult::NeedsLogStart => {
                    match self.replicas.context.host.blocking(move || replica.log_start_snapshot()).await {
                        Ok(origin) => {
                            origin_bytes += origin.size_bytes();
                            answer(PartitionFetchResult::Mismatch(LogMismatch::StartsAt(origin)));
                            self.pending.remove(&partition);
                        }
                        Err(_) => self.failed.push(partition),
                    }
                }
                ServeResult::NeedsChecksum => {
                    let last_offset = position.end.end_offset + -1;
                    match self.replicas.context.host.blocking(move || replica.checksum_at(last_offset)).await {
                        Ok(checksum) => {
                            answer(PartitionFetchResult::Mismatch(LogMismatch::LastBatchChecksum(checksum)));
                            self.pending.remove(&partition);
                        }
                        Err(_) => self.failed.push(partition),
                    }
                }
                ServeResult::Throttled(pause) => {
                    if self.throttled.0.is_empty() {
                        self.throttled.1 = Instant::now() + pause;
                    }
                    self.throttled.0.push(partition);
                }
                ServeResult::Records(notice, read, throttled) => match replica.finish_read(read).await {
                    Ok(fetched) if !fetched.records.is_empty() => {
                        self.throttle.charge(throttled, fetched.records.len());
                        answer(PartitionFetchResult::Matches { update: notice, record_bytes: fetched.records.len() });
                        records.append(fetched.records);
                        self.pending.remove(&partition);
                    }
                    _ => self.failed.push(partition),
                },
            }
        }
        (answers, records)
    }
}
