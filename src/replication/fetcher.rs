//! The follower's end of its connection to one leader.

use std::collections::{BTreeSet, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Buf;
use floodmark_host::{SocketWriter, Task};
use floodmark_peer::{Lane, PeerError, message_frame};
use floodmark_wire::{FrameReader, Malformed, NodeId, PartitionId, compact};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::protocol::{Answer, KEEPALIVE, Open, Outcome, Positions};
use crate::{ChangeSet, Replicas};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// A connection that brings no reply for this long is given up.
const PATIENCE: Duration = KEEPALIVE.saturating_mul(10);

/// Dropping this ends the task.
pub struct Fetcher {
    state: Arc<Fetching>,
    _task: Task,
}

struct Fetching {
    replicas: Replicas,
    leader: NodeId,
    partitions: Mutex<BTreeSet<PartitionId>>,
    /// Those whose position the leader has yet to hear.
    moved: ChangeSet,
}

impl Fetcher {
    pub fn start(replicas: &Replicas, leader: NodeId) -> Self {
        let state = Arc::new(Fetching {
            replicas: replicas.clone(),
            leader,
            partitions: Mutex::default(),
            moved: ChangeSet::default(),
        });
        Self { _task: replicas.shared.host.spawn(state.clone().run()), state }
    }

    /// Starts following `partition`, or starts again in a new epoch.
    pub fn add(&self, partition: PartitionId) {
        self.state.partitions.lock().insert(partition);
        self.state.moved.mark(partition);
    }

    /// Returns whether any partition is left.
    pub fn remove(&self, partition: PartitionId) -> bool {
        let mut partitions = self.state.partitions.lock();
        partitions.remove(&partition);
        self.state.moved.mark(partition);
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
        let shared = &self.replicas.shared;
        let address = self
            .replicas
            .image()
            .broker(self.leader)
            .and_then(|broker| broker.endpoints.get(&shared.listener).cloned());
        let address =
            address.ok_or_else(|| PeerError::Refused(format!("it has no listener named {}", shared.listener)))?;
        let dialled = timeout(2 * KEEPALIVE, shared.peers.dial(&address, Lane::Replication)).await;
        let mut connection = dialled.map_err(std::io::Error::from)??;
        let (max_partition_bytes, max_reply_bytes) =
            (shared.config.fetch_partition_bytes, shared.config.fetch_reply_bytes);
        connection.send(&Open { follower: shared.broker, max_partition_bytes, max_reply_bytes }).await?;
        self.partitions.lock().iter().for_each(|&partition| self.moved.mark(partition));
        // At the same time, or each side could be stuck writing to the other.
        tokio::select! {
            biased;
            ended = self.take_answers(&mut connection.frames) => ended,
            ended = self.state_positions(&mut *connection.writer) => ended,
        }
    }

    async fn state_positions(&self, writer: &mut dyn SocketWriter) -> Result<Infallible, PeerError> {
        loop {
            self.moved.wait().await;
            let position = |id| (id, self.replicas.get(id).and_then(|replica| replica.position(Some(self.leader))));
            let positions: Positions = self.moved.take().into_iter().map(position).collect();
            writer.send(message_frame(&positions).finish()).await?;
        }
    }

    async fn take_answers(&self, frames: &mut FrameReader) -> Result<Infallible, PeerError> {
        let (shared, mut failed) = (&self.replicas.shared, VecDeque::new());
        loop {
            let mut frame = timeout(PATIENCE, frames.next()).await.map_err(std::io::Error::from)??;
            let (answers, used): (Vec<Answer>, _) = compact::decode_prefix(&frame)?;
            frame.advance(used);
            for Answer { partition, position, outcome } in answers {
                let replica = self.replicas.get(partition);
                let has_moved = match outcome {
                    Outcome::Matches { record_bytes, .. } if record_bytes > frame.len() => {
                        return Err(Malformed::new("a reply is shorter than its records").into());
                    }
                    Outcome::Matches { high_watermark, record_bytes } => {
                        let records = frame.split_to(record_bytes);
                        replica.map_or(Ok(false), |replica| replica.copy(position, records, high_watermark))
                    }
                    Outcome::Mismatch(mismatch) => {
                        if let Some(replica) = replica {
                            shared.host.blocking(move || replica.reconcile(position, mismatch)).await;
                        }
                        // Even if this job had nothing to do: one from an earlier connection may have moved the replica.
                        Ok(true)
                    }
                };
                match has_moved {
                    Ok(true) => self.moved.mark(partition),
                    // Whatever moved the replica has had its new position stated.
                    Ok(false) => {}
                    // One partition's trouble must not hold up the others, so it alone waits to be asked for again.
                    Err(problem) => {
                        tracing::warn!("cannot copy from broker {}: {problem}", self.leader);
                        failed.push_back((Instant::now() + RETRY_PAUSE, partition));
                    }
                }
            }
            while let Some((_, partition)) = failed.pop_front_if(|(retry, _)| *retry <= Instant::now()) {
                self.moved.mark(partition);
            }
        }
    }
}
