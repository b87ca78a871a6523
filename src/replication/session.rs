//! The leader's end of a follower's connection.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{Payload, SocketWriter};
use floodmark_peer::{Connection, PeerError, message_frame};
use floodmark_wire::{PartitionId, native};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::protocol::{self, Answer, Mismatch, Notice, Open, Outcome, Position, Statement, Statements};
use crate::replica::Served;
use crate::throttle::Gate;
use crate::time_slice::TimeSlice;
use crate::{ChangeSet, Replicas};

/// A new high watermark waits this long for records to travel with, before it is sent by itself.
const HIGH_WATERMARK_LINGER: Duration = Duration::from_millis(20);
const MAX_QUEUED_MESSAGES: usize = 256;

/// How a replica reaches the session of a follower that is parked on it.
#[derive(Default)]
pub struct Wakers {
    /// There are new records, new demands, or a new role.
    pub changed: ChangeSet,
    /// There is only a new high watermark.
    pub committed: ChangeSet,
}

struct Session<'a> {
    replicas: &'a Replicas,
    open: Open,
    wakers: Arc<Wakers>,
    standing: BTreeMap<PartitionId, Standing>,
    /// Those to look at, oldest first so that none is starved.
    due: VecDeque<PartitionId>,
    /// Those that this broker does not lead in the follower's epoch, to be looked at again when the metadata changes.
    unplaced: BTreeSet<PartitionId>,
    /// Those that could not be read, to be tried again with the next keepalive.
    failed: Vec<PartitionId>,
    gate: Gate<'a>,
    /// Those that wait for a throttle, and until when.
    held: (Vec<PartitionId>, Instant),
}

/// A position that has not been answered, and the last notice that the follower has had or been sent.
struct Standing {
    position: Position,
    told: Notice,
}

impl Replicas {
    /// Serves a follower until its connection fails.
    pub async fn serve_follower(&self, mut connection: Connection) -> Result<Infallible, PeerError> {
        let patience = protocol::patience(self.shared.timers());
        let open: Open = timeout(patience, connection.receive()).await.map_err(io::Error::from)??;
        let (queue, queued) = mpsc::channel(MAX_QUEUED_MESSAGES);
        // Apart from the answering, so that a long read or send on this side is not taken for the follower's silence.
        let listen = async {
            loop {
                let frame = timeout(patience, connection.frames.next()).await.map_err(io::Error::from)??;
                if self.image().broker(open.follower.id).is_some() {
                    self.shared.contacts.lock().hear_follower(open.follower.id);
                }
                drop(queue.send(native::decode(&frame)?).await);
            }
        };
        let session = Session {
            replicas: self,
            open,
            wakers: Arc::default(),
            standing: BTreeMap::new(),
            due: VecDeque::new(),
            unplaced: BTreeSet::new(),
            failed: Vec::new(),
            gate: Gate::new(&self.shared),
            held: (Vec::new(), Instant::now()),
        };
        tokio::select! {
            biased;
            ended = listen => ended,
            ended = session.run(queued, &mut *connection.writer) => ended,
        }
    }
}

impl Session<'_> {
    async fn run(
        mut self,
        mut queued: mpsc::Receiver<Statements>,
        writer: &mut dyn SocketWriter,
    ) -> Result<Infallible, PeerError> {
        let (wakers, mut images) = (self.wakers.clone(), self.replicas.images());
        let interval = protocol::keepalive(self.replicas.shared.timers());
        let (mut keepalive, mut linger) = (Box::pin(sleep(interval)), Box::pin(sleep(Duration::ZERO)));
        let (mut is_lingering, mut last_ping) = (false, 0);
        loop {
            let (mut must_reply, mut must_tell) = (false, false);
            tokio::select! {
                biased;
                () = &mut keepalive => {
                    keepalive.as_mut().reset(self.replicas.shared.host.next_beat(interval));
                    self.due.extend(self.failed.drain(..));
                    must_reply = true;
                }
                () = &mut linger, if is_lingering => {
                    self.due.extend(wakers.committed.take());
                    (is_lingering, must_tell) = (false, true);
                }
                () = images.next_change() => self.due.extend(std::mem::take(&mut self.unplaced)),
                () = wakers.committed.wait(), if !is_lingering => {
                    linger.as_mut().reset(Instant::now() + HIGH_WATERMARK_LINGER);
                    is_lingering = true;
                }
                () = async { sleep_until(self.held.1).await }, if !self.held.0.is_empty() => self.due.extend(self.held.0.drain(..)),
                Some(Statements { ping, throttled_rate, partitions }) = queued.recv() => {
                    self.gate.follower_rate = throttled_rate;
                    must_reply = std::mem::replace(&mut last_ping, ping) != ping;
                    self.take(partitions);
                }
                () = wakers.changed.wait() => {}
                () = std::future::ready(()), if !self.due.is_empty() => {}
            }
            self.due.extend(wakers.changed.take());
            let (answers, records) = self.answer_due(must_tell).await;
            if must_reply || !answers.is_empty() {
                let mut frame = message_frame(&(last_ping, answers));
                frame.splice(records);
                writer.send(frame.finish()).await?;
            }
        }
    }

    fn take(&mut self, statements: Vec<(PartitionId, Statement)>) {
        let follower = self.open.follower;
        for (id, statement) in statements {
            match statement {
                Statement::Fetch(position @ Position { high_watermark, demands, .. }) => {
                    let told = Notice { high_watermark, demands, ..Notice::default() };
                    self.standing.insert(id, Standing { position, told });
                    self.due.push_back(id);
                }
                Statement::Progress(position) => {
                    if let Some(standing) = self.standing.get_mut(&id) {
                        standing.position.cleaned = position.cleaned;
                        standing.position.expired_end = position.expired_end;
                    }
                    self.replicas.get(id).inspect(|replica| replica.hear(follower, position));
                }
                Statement::Withdraw => drop(self.standing.remove(&id)),
                Statement::CannotWrite(epoch) => {
                    self.standing.remove(&id);
                    self.replicas.get(id).inspect(|replica| replica.note_cannot_write(follower.id, epoch));
                }
            }
        }
    }

    /// With `must_tell`, a new high watermark is reason enough for an answer.
    async fn answer_due(&mut self, must_tell: bool) -> (Vec<Answer>, Payload) {
        let (mut answers, mut records) = (Vec::new(), Payload::default());
        let Open { follower, max_partition_bytes, max_reply_bytes } = self.open;
        let mut origin_bytes = 0;
        let mut slice = TimeSlice::start();
        while records.len() + origin_bytes < max_reply_bytes.max(1)
            && let Some(partition) = self.due.pop_front()
        {
            slice.yield_if_spent().await;
            let Some(Standing { position, told }) = self.standing.get_mut(&partition) else { continue };
            let asked = (position.leader_epoch, position.end);
            let mut answer = |outcome| answers.push(Answer { partition, asked, outcome });
            let Some(replica) = self.replicas.get(partition) else {
                self.unplaced.insert(partition);
                continue;
            };
            match replica.serve(follower, *position, max_partition_bytes, &self.wakers, &mut self.gate) {
                Served::NotLeading => drop(self.unplaced.insert(partition)),
                Served::Parked(notice) => {
                    let has_committed = notice.high_watermark > told.high_watermark;
                    if notice.demands != told.demands || has_committed && must_tell {
                        *told = notice;
                        answer(Outcome::Matches { notice, record_bytes: 0 });
                    } else if has_committed {
                        self.wakers.committed.mark(partition);
                    }
                }
                Served::Mismatch(mismatch) => {
                    answer(Outcome::Mismatch(mismatch));
                    self.standing.remove(&partition);
                }
                Served::Behind => match self.replicas.shared.host.blocking(move || replica.origin()).await {
                    Ok(origin) => {
                        origin_bytes += origin.size_bytes();
                        answer(Outcome::Mismatch(Mismatch::StartsAt(origin)));
                        self.standing.remove(&partition);
                    }
                    Err(_) => self.failed.push(partition),
                },
                Served::NeedsChecksum => {
                    let last_offset = position.end.end_offset + -1;
                    match self.replicas.shared.host.blocking(move || replica.checksum_at(last_offset)).await {
                        Ok(checksum) => {
                            answer(Outcome::Mismatch(Mismatch::LastBatchChecksum(checksum)));
                            self.standing.remove(&partition);
                        }
                        Err(_) => self.failed.push(partition),
                    }
                }
                Served::Held(pause) => {
                    if self.held.0.is_empty() {
                        self.held.1 = Instant::now() + pause;
                    }
                    self.held.0.push(partition);
                }
                Served::Records(notice, read, throttled) => match replica.finish_read(read).await {
                    Ok(fetched) if !fetched.records.is_empty() => {
                        self.gate.charge(throttled, fetched.records.len());
                        answer(Outcome::Matches { notice, record_bytes: fetched.records.len() });
                        records.append(fetched.records);
                        self.standing.remove(&partition);
                    }
                    _ => self.failed.push(partition),
                },
            }
        }
        (answers, records)
    }
}
