//! Fetch sessions (KIP-227). A session reads only the partitions that have changed: either the client has sent a new
//! position, or the replica has something new.
//!
//! A fetch without a session is treated as a session that lasts for a single request.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use floodmark_metadata::decide::MAX_TOPIC_NAME_LENGTH;
use floodmark_replication::{ConsumerFetch, ConsumerFetchResult, FetchWaker, IsolationLevel};
use floodmark_security::Principal;
use floodmark_wire::{ErrorCode, LeaderEpoch, Offset, PartitionId};
use kafka_protocol::messages::FetchRequest;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::PartitionRead;
use crate::api::RequestContext;
use crate::topics::TopicRef;

const NO_SESSION: i32 = 0;
const INITIAL_EPOCH: i32 = 0;
const FINAL_EPOCH: i32 = -1;
/// When every slot is taken, a session that has been unused for this long is evicted to make space for a new one.
const EVICTABLE_AFTER: Duration = Duration::from_secs(120);
/// A session is not cached if it names more partitions than the cluster has, plus this many. This bounds its memory.
const MAX_UNKNOWN_PARTITIONS: usize = 1000;

/// A broker's cache of fetch sessions, by session id.
pub struct FetchSessions {
    max_sessions: usize,
    slots: Mutex<BTreeMap<i32, SessionSlot>>,
}

/// A session's entry in the cache. It stays there while the session is checked out, to reserve the id.
struct SessionSlot {
    /// `None` while a request has the session checked out.
    session: Option<FetchSession>,
    last_used: Instant,
    /// The only principal that can use or close the session.
    owner: Principal,
}

/// A partition as the client names it. It may not exist.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FetchKey {
    pub topic: TopicRef,
    pub index: i32,
}

/// The partitions that one consumer fetches, and what it was last told about each.
#[derive(Default)]
pub struct FetchSession {
    /// Replicas mark their partition here when they change, which also wakes a waiting fetch.
    pub waker: Arc<FetchWaker>,
    id: i32,
    /// The session epoch of the request that is being served, or of the last one.
    epoch: i32,
    uses_topic_ids: bool,
    /// Whether the session names a topic that is too long to exist. Such a session is not cached, to bound its memory.
    has_overlong_topic_name: bool,
    partitions: BTreeMap<FetchKey, CachedPartition>,
    /// Maps the ids in `waker` back to keys, for the partitions that were read successfully.
    watched_keys: BTreeMap<PartitionId, FetchKey>,
    /// The partitions to read, by queue position. One that returns records goes to the back, so that none is starved.
    read_queue: BTreeMap<u64, FetchKey>,
    last_queue_position: u64,
}

/// One partition of a session.
struct CachedPartition {
    /// The position and limits that the client last sent.
    fetch: ConsumerFetch,
    /// The partition's key in `read_queue`, while it is queued.
    queue_position: Option<u64>,
    /// The [`reported_offsets`] that the client was last sent.
    last_sent_offsets: Option<[Offset; 3]>,
}

impl FetchSessions {
    pub fn new(max_sessions: usize) -> Self {
        Self { max_sessions, slots: Mutex::default() }
    }

    /// Takes the session that `request` continues out of the cache, or makes a new one, and applies the request's added
    /// and forgotten partitions to it.
    pub(super) fn check_out(
        &self,
        request: &FetchRequest,
        context: &RequestContext<'_>,
    ) -> Result<FetchSession, ErrorCode> {
        let version = context.header.version;
        let uses_topic_ids = context.header.version >= 13;
        let is_own = |slot: &SessionSlot| slot.owner == context.client.caller.principal;
        let mut session = match request.session_epoch {
            epoch @ (INITIAL_EPOCH | FINAL_EPOCH) => {
                // Both epochs close the session that the request names.
                if request.session_id != NO_SESSION {
                    let mut slots = self.slots.lock();
                    if slots.get(&request.session_id).is_some_and(is_own) {
                        slots.remove(&request.session_id);
                    }
                }
                FetchSession { epoch, uses_topic_ids, ..FetchSession::default() }
            }
            epoch => {
                let mut slots = self.slots.lock();
                let slot = slots
                    .get_mut(&request.session_id)
                    .filter(|slot| is_own(slot))
                    .ok_or(ErrorCode::FetchSessionIdNotFound)?;
                if slot.session.as_ref().is_some_and(|session| session.uses_topic_ids != uses_topic_ids) {
                    return Err(ErrorCode::FetchSessionTopicIdError);
                }
                let is_next_epoch = |session: &mut FetchSession| session.epoch.checked_add(1).unwrap_or(1) == epoch;
                let session = slot.session.take_if(is_next_epoch).ok_or(ErrorCode::InvalidFetchSessionEpoch)?;
                FetchSession { epoch, ..session }
            }
        };
        for topic in &request.topics {
            let topic_ref = TopicRef::new(&topic.topic, topic.topic_id, uses_topic_ids);
            session.has_overlong_topic_name |= topic.topic.len() > MAX_TOPIC_NAME_LENGTH;
            for partition in &topic.partitions {
                let fetch = ConsumerFetch {
                    offset: Offset(partition.fetch_offset),
                    isolation: IsolationLevel::default(),
                    leader_epoch: LeaderEpoch::from_wire(partition.current_leader_epoch),
                    last_fetched_epoch: LeaderEpoch::from_wire(partition.last_fetched_epoch),
                    max_bytes: partition.partition_max_bytes.max(0) as usize,
                    at_least_one: false,
                    allow_follower: version >= 11,
                    into_memory: false,
                };
                let key = FetchKey { topic: topic_ref.clone(), index: partition.partition };
                let unread = CachedPartition { fetch, queue_position: None, last_sent_offsets: None };
                let cached = session.partitions.entry(key.clone()).or_insert(unread);
                cached.fetch = fetch;
                session.enqueue(key);
            }
        }
        for topic in &request.forgotten_topics_data {
            let topic_ref = TopicRef::new(&topic.topic, topic.topic_id, uses_topic_ids);
            for key in topic.partitions.iter().map(|&index| FetchKey { topic: topic_ref.clone(), index }) {
                session.dequeue(&key);
                session.partitions.remove(&key);
            }
        }
        Ok(session)
    }

    /// The topics of the cached session that `request` continues, if it continues one.
    pub fn topics_continued_by(&self, request: &FetchRequest) -> BTreeSet<TopicRef> {
        let slots = self.slots.lock();
        let slot = slots.get(&request.session_id).filter(|_| request.session_epoch > INITIAL_EPOCH);
        let keys =
            slot.and_then(|slot| slot.session.as_ref()).into_iter().flat_map(|session| session.partitions.keys());
        keys.map(|key| key.topic.clone()).collect()
    }

    /// Checks in a session whose response a quota has left empty. A new session is dropped, because clients do not
    /// adopt a session id from such a response.
    pub(super) fn check_in_throttled(&self, session: FetchSession, context: &RequestContext<'_>) -> i32 {
        if session.epoch == INITIAL_EPOCH { NO_SESSION } else { self.check_in(session, context) }
    }

    /// Puts the session back in the cache, if the client wants it kept and there is space. Returns the session id that
    /// the client should use next.
    pub(super) fn check_in(&self, mut session: FetchSession, context: &RequestContext<'_>) -> i32 {
        if session.epoch == FINAL_EPOCH {
            return NO_SESSION;
        }
        let max_partitions = context.broker.replicas.image().partition_count() + MAX_UNKNOWN_PARTITIONS;
        let mut slots = self.slots.lock();
        let now = Instant::now();
        if session.is_empty() || session.has_overlong_topic_name || session.partitions.len() > max_partitions {
            slots.remove(&session.id);
            return NO_SESSION;
        }
        if session.epoch == INITIAL_EPOCH {
            if slots.len() >= self.max_sessions {
                slots.retain(|_, slot| now - slot.last_used < EVICTABLE_AFTER);
            }
            if slots.len() >= self.max_sessions {
                return NO_SESSION;
            }
            while session.id == NO_SESSION || slots.contains_key(&session.id) {
                session.id = (context.broker.host.random() >> 33) as i32;
            }
        } else if !slots.contains_key(&session.id) {
            // The session was closed or evicted while this request had it.
            return NO_SESSION;
        }
        let id = session.id;
        slots.insert(
            id,
            SessionSlot { session: Some(session), last_used: now, owner: context.client.caller.principal.clone() },
        );
        id
    }
}

impl FetchSession {
    pub(super) fn is_empty(&self) -> bool {
        self.partitions.is_empty()
    }

    /// Has every partition read, whether or not it has changed.
    pub(super) fn enqueue_all(&mut self) {
        for key in Vec::from_iter(self.partitions.keys().cloned()) {
            self.enqueue(key);
        }
    }

    /// Queues the partitions that have changed, and returns everything in the queue, in order.
    pub(super) fn partitions_to_read(&mut self) -> Vec<(FetchKey, ConsumerFetch)> {
        for partition in self.waker.take_changed() {
            if let Some(key) = self.watched_keys.remove(&partition) {
                self.enqueue(key);
            }
        }
        self.read_queue.values().filter_map(|key| Some((key.clone(), self.partitions.get(key)?.fetch))).collect()
    }

    /// The lowest `partition_max_bytes` among the session's partitions.
    pub(super) fn lowest_partition_limit(&self) -> usize {
        self.partitions.values().map(|partition| partition.fetch.max_bytes).min().unwrap_or(0)
    }

    /// Returns whether the client may need `read`. If not, the partition leaves the queue until it changes.
    pub(super) fn record_read(&mut self, read: &PartitionRead) -> bool {
        if let Some(partition) = read.partition
            && read.result.is_ok()
        {
            self.watched_keys.insert(partition, read.key.clone());
        }
        let is_useful = read.must_respond_now() || read.record_bytes() > 0 || self.has_changed_for_client(read);
        if !is_useful {
            self.dequeue(&read.key);
        }
        is_useful
    }

    /// Records that `reads` are being sent, and removes from them any that would tell the client nothing new.
    pub(super) fn record_response(&mut self, reads: &mut Vec<PartitionRead>) {
        reads.retain(|read| {
            let has_records = read.record_bytes() > 0;
            let is_needed = has_records || self.has_changed_for_client(read);
            if let Some(entry) = self.partitions.get_mut(&read.key) {
                entry.last_sent_offsets = read.result.as_ref().ok().map(reported_offsets);
            }
            if has_records || !read.must_respond_now() {
                self.dequeue(&read.key);
            }
            if has_records {
                self.enqueue(read.key.clone());
            }
            is_needed
        });
    }

    fn has_changed_for_client(&self, read: &PartitionRead) -> bool {
        let last_sent = self.partitions.get(&read.key).and_then(|entry| entry.last_sent_offsets);
        let is_known =
            |result: &ConsumerFetchResult| !result.redirects_client() && last_sent == Some(reported_offsets(result));
        !read.result.as_ref().is_ok_and(is_known)
    }

    fn enqueue(&mut self, key: FetchKey) {
        if let Some(entry) = self.partitions.get_mut(&key).filter(|entry| entry.queue_position.is_none()) {
            self.last_queue_position += 1;
            entry.queue_position = Some(self.last_queue_position);
            self.read_queue.insert(self.last_queue_position, key);
        }
    }

    fn dequeue(&mut self, key: &FetchKey) {
        if let Some(position) = self.partitions.get_mut(key).and_then(|entry| entry.queue_position.take()) {
            self.read_queue.remove(&position);
        }
    }
}

/// The offsets that a response gives for a partition. A change in any of them is worth sending, even with no records.
fn reported_offsets(result: &ConsumerFetchResult) -> [Offset; 3] {
    [result.log_start, result.last_stable_offset, result.high_watermark]
}
