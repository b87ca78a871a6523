//! Share sessions. A session says which partitions a member fetches from this broker, and its end releases the records
//! that the member holds here.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use floodmark_wire::{ApiError, ErrorCode, PartitionId};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::queue::QueueId;

/// One member's session on this broker.
///
/// Each of its partitions is either **ready**, and the next fetch looks at it, or has the session parked in its queue.
/// So a fetch costs nothing for the partitions that have nothing to give.
pub struct ShareSession {
    pub(crate) group: Arc<str>,
    pub(crate) member: Arc<str>,
    /// Unique on this broker.
    pub(crate) number: u64,
    partitions: Mutex<SessionPartitions>,
    woken: Notify,
}

#[derive(Default)]
struct SessionPartitions {
    all: BTreeSet<PartitionId>,
    ready: BTreeSet<PartitionId>,
    /// Whether a partition has become ready since the ready ones were last listed.
    has_news: bool,
    /// Whether a fetch is waiting for that.
    is_waiting: bool,
    /// The partition that was listed first the last time.
    last_first: Option<PartitionId>,
}

impl ShareSession {
    pub(crate) fn queue_id(&self, partition: PartitionId) -> QueueId {
        QueueId { group: self.group.clone(), partition }
    }

    pub fn has(&self, partition: PartitionId) -> bool {
        self.partitions.lock().all.contains(&partition)
    }

    pub fn partition_count(&self) -> usize {
        self.partitions.lock().all.len()
    }

    pub(crate) fn add(&self, partition: PartitionId) {
        let mut partitions = self.partitions.lock();
        partitions.all.insert(partition);
        partitions.ready.insert(partition);
    }

    /// Stops fetching from a partition. The member keeps the records that it holds there.
    pub fn forget(&self, partition: PartitionId) {
        let mut partitions = self.partitions.lock();
        partitions.all.remove(&partition);
        partitions.ready.remove(&partition);
    }

    pub(crate) fn forget_all(&self) {
        *self.partitions.lock() = SessionPartitions::default();
    }

    /// Lists the ready partitions. A different one comes first each time, so that none is starved.
    pub(crate) fn take_turn(&self) -> Vec<PartitionId> {
        let mut partitions = self.partitions.lock();
        let mut ready = Vec::from_iter(partitions.ready.iter().copied());
        let served_before = ready.partition_point(|&partition| Some(partition) <= partitions.last_first);
        ready.rotate_left(served_before);
        partitions.last_first = ready.first().copied().or(partitions.last_first);
        partitions.has_news = false;
        ready
    }

    /// Returns whether a waiting fetch has been woken, and will look at the partition now.
    pub(crate) fn mark_ready(&self, partition: PartitionId) -> bool {
        let mut partitions = self.partitions.lock();
        if !partitions.all.contains(&partition) {
            return false;
        }
        partitions.ready.insert(partition);
        partitions.has_news = true;
        if partitions.is_waiting {
            self.woken.notify_one();
        }
        std::mem::take(&mut partitions.is_waiting)
    }

    /// Returns false if the session no longer has the partition, and so must not be parked there.
    pub(crate) fn mark_parked(&self, partition: PartitionId) -> bool {
        let mut partitions = self.partitions.lock();
        partitions.ready.remove(&partition);
        partitions.all.contains(&partition)
    }

    /// Waits until a partition has become ready since [`Self::take_turn`]. Returns false if none has by `deadline`.
    pub(crate) async fn wait_for_news(&self, deadline: Instant) -> bool {
        loop {
            {
                let mut partitions = self.partitions.lock();
                partitions.is_waiting = !partitions.has_news;
                if partitions.has_news {
                    return true;
                }
            }
            if timeout_at(deadline, self.woken.notified()).await.is_err() {
                return false;
            }
        }
    }

    /// Ends a fetch, and returns the partitions that it leaves ready.
    pub(crate) fn end_fetch(&self) -> Vec<PartitionId> {
        let mut partitions = self.partitions.lock();
        partitions.is_waiting = false;
        partitions.ready.iter().copied().collect()
    }
}

/// All of a broker's sessions, by group and member id.
#[derive(Default)]
pub struct SessionTable {
    sessions: BTreeMap<(Arc<str>, Arc<str>), SessionEntry>,
    opened_count: u64,
}

struct SessionEntry {
    session: Arc<ShareSession>,
    /// The epoch that the next request must have.
    next_epoch: i32,
    /// The number of the connection that has opened the session.
    owner: u64,
}

impl SessionTable {
    /// Opens a session without partitions. Also returns the member's earlier session, which this one replaces.
    pub fn open(
        &mut self,
        group: &str,
        member: &str,
        owner: u64,
        max_sessions: usize,
    ) -> Result<(Arc<ShareSession>, Option<Arc<ShareSession>>), ApiError> {
        let key = (Arc::from(group), Arc::from(member));
        if self.sessions.len() >= max_sessions && !self.sessions.contains_key(&key) {
            let problem = format!("This broker has reached group.share.max.share.sessions, which is {max_sessions}.");
            return Err(ApiError::new(ErrorCode::ShareSessionLimitReached, problem));
        }
        self.opened_count += 1;
        let (group, member) = key.clone();
        let number = self.opened_count;
        let session =
            Arc::new(ShareSession { group, member, number, partitions: Mutex::default(), woken: Notify::new() });
        let replaced = self.sessions.insert(key, SessionEntry { session: session.clone(), next_epoch: 1, owner });
        Ok((session, replaced.map(|entry| entry.session)))
    }

    /// Finds the session for a request with `epoch`, and expects the following epoch from then on.
    pub fn resume(&mut self, group: &str, member: &str, epoch: i32) -> Result<Arc<ShareSession>, ApiError> {
        let entry = self.sessions.get_mut(&(group.into(), member.into())).ok_or(ErrorCode::ShareSessionNotFound)?;
        if epoch != entry.next_epoch {
            let problem = format!("The share session expects the epoch {}, not {epoch}.", entry.next_epoch);
            return Err(ApiError::new(ErrorCode::InvalidShareSessionEpoch, problem));
        }
        entry.next_epoch = epoch.checked_add(1).unwrap_or(1);
        Ok(entry.session.clone())
    }

    pub fn remove(&mut self, group: &str, member: &str) -> Result<Arc<ShareSession>, ApiError> {
        let entry = self.sessions.remove(&(group.into(), member.into())).ok_or(ErrorCode::ShareSessionNotFound)?;
        Ok(entry.session)
    }

    pub fn remove_owned_by(&mut self, owner: u64) -> Vec<Arc<ShareSession>> {
        let owned = self.sessions.extract_if(.., |_, entry| entry.owner == owner);
        owned.map(|(_, entry)| entry.session).collect()
    }
}
