//! The leader's end of a follower's connection.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::Payload;
use floodmark_peer::{Connection, PeerError, message_frame};
use floodmark_wire::PartitionId;
use tokio::time::{Instant, sleep};

use crate::protocol::{Answer, KEEPALIVE, Open, Outcome, Position, Positions};
use crate::replica::Served;
use crate::{ChangeSet, Replicas};

/// A new high watermark waits this long for records to travel with, before it is sent by itself.
const HIGH_WATERMARK_LINGER: Duration = Duration::from_millis(20);

/// How a replica reaches the session of a follower that is parked on it.
#[derive(Default)]
pub struct Wakers {
    /// There are new records, or a new role.
    pub changed: ChangeSet,
    /// There is only a new high watermark.
    pub committed: ChangeSet,
}

struct Session<'a> {
    replicas: &'a Replicas,
    open: Open,
    wakers: Arc<Wakers>,
    /// The positions that have not been answered.
    positions: BTreeMap<PartitionId, Position>,
    /// Those to look at, oldest first so that none is starved.
    due: VecDeque<PartitionId>,
    /// Those that this broker does not lead in the follower's epoch, to be looked at again when the metadata changes.
    unplaced: BTreeSet<PartitionId>,
    /// Those that could not be read, to be tried again with the next keepalive.
    failed: Vec<PartitionId>,
}

impl Replicas {
    /// Serves a follower until its connection fails.
    pub async fn serve_follower(&self, mut connection: Connection) -> Result<Infallible, PeerError> {
        let mut images = self.images();
        let mut session = Session {
            replicas: self,
            open: connection.receive().await?,
            wakers: Arc::default(),
            positions: BTreeMap::new(),
            due: VecDeque::new(),
            unplaced: BTreeSet::new(),
            failed: Vec::new(),
        };
        let wakers = session.wakers.clone();
        let (mut keepalive, mut linger) = (Box::pin(sleep(KEEPALIVE)), Box::pin(sleep(Duration::ZERO)));
        let mut is_lingering = false;
        loop {
            let (mut must_reply, mut must_tell) = (false, false);
            tokio::select! {
                biased;
                () = &mut keepalive => {
                    keepalive.as_mut().reset(Instant::now() + KEEPALIVE);
                    session.due.extend(session.failed.drain(..));
                    must_reply = true;
                }
                () = &mut linger, if is_lingering => {
                    session.due.extend(wakers.committed.take());
                    (is_lingering, must_tell) = (false, true);
                }
                () = images.next_change() => session.due.extend(std::mem::take(&mut session.unplaced)),
                () = wakers.committed.wait(), if !is_lingering => {
                    linger.as_mut().reset(Instant::now() + HIGH_WATERMARK_LINGER);
                    is_lingering = true;
                }
                positions = connection.receive() => session.take_positions(positions?),
                () = wakers.changed.wait() => {}
                () = std::future::ready(()), if !session.due.is_empty() => {}
            }
            session.due.extend(wakers.changed.take());
            let (answers, records) = session.answer_due(must_tell).await;
            if must_reply || !answers.is_empty() {
                let mut frame = message_frame(&answers);
                frame.splice(records);
                connection.writer.send(frame.finish()).await?;
            }
        }
    }
}

impl Session<'_> {
    fn take_positions(&mut self, positions: Positions) {
        for (id, position) in positions {
            match position {
                Some(position) => {
                    self.positions.insert(id, position);
                    self.due.push_back(id);
                }
                None => drop(self.positions.remove(&id)),
            }
        }
    }

    /// With `must_tell`, a new high watermark is reason enough for an answer.
    async fn answer_due(&mut self, must_tell: bool) -> (Vec<Answer>, Payload) {
        let (mut answers, mut records) = (Vec::new(), Payload::default());
        let Open { follower, max_partition_bytes, max_reply_bytes } = self.open;
        while records.len() < max_reply_bytes.max(1)
            && let Some(partition) = self.due.pop_front()
        {
            let Some(position) = self.positions.get_mut(&partition) else { continue };
            let mut answer = |position, outcome| answers.push(Answer { partition, position, outcome });
            let Some(replica) = self.replicas.get(partition) else {
                self.unplaced.insert(partition);
                continue;
            };
            match replica.serve(follower, *position, max_partition_bytes, &self.wakers) {
                Served::NotLeading => drop(self.unplaced.insert(partition)),
                Served::Parked { high_watermark } if high_watermark <= position.high_watermark => {}
                Served::Parked { high_watermark } if must_tell => {
                    position.high_watermark = high_watermark;
                    answer(*position, Outcome::Matches { high_watermark, record_bytes: 0 });
                }
                Served::Parked { .. } => self.wakers.committed.mark(partition),
                Served::Mismatch(mismatch) => {
                    answer(*position, Outcome::Mismatch(mismatch));
                    self.positions.remove(&partition);
                }
                Served::Records { high_watermark, read } => match replica.finish_read(read).await {
                    Ok(fetched) if !fetched.records.is_empty() => {
                        answer(*position, Outcome::Matches { high_watermark, record_bytes: fetched.records.len() });
                        records.append(fetched.records);
                        self.positions.remove(&partition);
                    }
                    _ => self.failed.push(partition),
                },
            }
        }
        (answers, records)
    }
}
