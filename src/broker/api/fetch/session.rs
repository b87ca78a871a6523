//! Fetch sessions (KIP-227). A session looks only at the partitions that have changed, on either side.
//!
//! A fetch without a session is one that lasts for a single request.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use floodmark_metadata::decide::MAX_TOPIC_NAME_LENGTH;
use floodmark_replication::{ChangeSet, ConsumerFetch, ConsumerFetchResult, IsolationLevel};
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
/// When every slot is taken, a session that has been unused this long gives way to a new one.
const EVICTABLE_AFTER: Duration = Duration::from_secs(120);
/// A session that names this many more partitions than the cluster has is not worth its memory.
const MAX_UNKNOWN_PARTITIONS: usize = 1000;

pub struct FetchSessions {
    max_sessions: usize,
    slots: Mutex<BTreeMap<i32, SessionSlot>>,
}

struct SessionSlot {
    /// `None` while a request has it.
    session: Option<FetchSession>,
    last_used: Instant,
    /// Nobody else can use it or end it.
    owner: Principal,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FetchKey {
    pub topic: TopicRef,
    pub index: i32,
}

#[derive(Default)]
pub struct FetchSession {
    pub changed_partitions: Arc<ChangeSet>,
    id: i32,
    /// Of the request that is being served.
    epoch: i32,
    uses_topic_ids: bool,
    /// Whether it names a topic that cannot exist, which is not worth its memory either.
    has_overlong_topic_name: bool,
    partitions: BTreeMap<FetchKey, CachedPartition>,
    watched_keys: BTreeMap<PartitionId, FetchKey>,
    /// The entries to read, by turn. One that returns records goes to the back, so that none is starved.
    read_queue: BTreeMap<u64, FetchKey>,
    last_queue_position: u64,
}

struct CachedPartition {
    from: ConsumerFetch,
    queue_position: Option<u64>,
    /// The bounds that the client last heard.
    last_sent_offsets: Option<[Offset; 3]>,
}

impl FetchSessions {
    pub fn new(max_sessions: usize) -> Self {
        Self { max_sessions, slots: Mutex::default() }
    }

    /// The session that `request` opens or continues, brought up to date with it.
    pub(super) fn check_out(
        &self,
        request: &FetchRequest,
        call: &RequestContext<'_>,
    ) -> Result<FetchSession, ErrorCode> {
        let (version, is_by_id) = (call.header.version, call.header.version >= 13);
        let is_own = |slot: &SessionSlot| slot.owner == call.client.caller.principal;
        let mut session = match request.session_epoch {
            epoch @ (INITIAL_EPOCH | FINAL_EPOCH) => {
                if request.session_id != NO_SESSION {
                    self.slots
                        .lock()
                        .extract_if(request.session_id..=request.session_id, |_, slot| is_own(slot))
                        .for_each(drop);
                }
                FetchSession { epoch, uses_topic_ids: is_by_id, ..FetchSession::default() }
            }
            epoch => {
                let mut slots = self.slots.lock();
                let slot = slots
                    .get_mut(&request.session_id)
                    .filter(|slot| is_own(slot))
                    .ok_or(ErrorCode::FetchSessionIdNotFound)?;
                if slot.session.as_ref().is_some_and(|session| session.uses_topic_ids != is_by_id) {
                    return Err(ErrorCode::FetchSessionTopicIdError);
                }
                let follows = |session: &mut FetchSession| session.epoch.checked_add(1).unwrap_or(1) == epoch;
                FetchSession { epoch, ..slot.session.take_if(follows).ok_or(ErrorCode::InvalidFetchSessionEpoch)? }
            }
        };
        for topic in &request.topics {
            let named = TopicRef::new(&topic.topic, topic.topic_id, is_by_id);
            session.has_overlong_topic_name |= topic.topic.len() > MAX_TOPIC_NAME_LENGTH;
            for partition in &topic.partitions {
                let from = ConsumerFetch {
                    offset: Offset(partition.fetch_offset),
                    isolation: IsolationLevel::default(),
                    leader_epoch: LeaderEpoch::from_wire(partition.current_leader_epoch),
                    last_fetched_epoch: LeaderEpoch::from_wire(partition.last_fetched_epoch),
                    max_bytes: partition.partition_max_bytes.max(0) as usize,
                    at_least_one: false,
                    allow_follower: version >= 11,
                };
                let key = FetchKey { topic: named.clone(), index: partition.partition };
                session
                    .partitions
                    .entry(key.clone())
                    .or_insert(CachedPartition { from, queue_position: None, last_sent_offsets: None })
                    .from = from;
                session.enqueue(key);
            }
        }
        for topic in &request.forgotten_topics_data {
            let named = TopicRef::new(&topic.topic, topic.topic_id, is_by_id);
            for key in topic.partitions.iter().map(|&index| FetchKey { topic: named.clone(), index }) {
                session.dequeue(&key);
                session.partitions.remove(&key);
            }
        }
        Ok(session)
    }

    /// For a reply that a quota has left empty. A client takes no session from such a one.
    pub(super) fn check_in_throttled(&self, session: FetchSession, call: &RequestContext<'_>) -> i32 {
        if session.epoch == INITIAL_EPOCH { NO_SESSION } else { self.check_in(session, call) }
    }

    /// Keeps the session if it is wanted and there is room. Returns the id that the client should use next.
    pub(super) fn check_in(&self, mut session: FetchSession, call: &RequestContext<'_>) -> i32 {
        if session.epoch == FINAL_EPOCH {
            return NO_SESSION;
        }
        let max_entries = call.broker.replicas.image().partition_count() + MAX_UNKNOWN_PARTITIONS;
        let (mut slots, now) = (self.slots.lock(), Instant::now());
        if session.is_empty() || session.has_overlong_topic_name || session.partitions.len() > max_entries {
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
                session.id = (call.broker.host.random() >> 33) as i32;
            }
        } else if !slots.contains_key(&session.id) {
            return NO_SESSION;
        }
        let id = session.id;
        slots.insert(
            id,
            SessionSlot { session: Some(session), last_used: now, owner: call.client.caller.principal.clone() },
        );
        id
    }
}

impl FetchSession {
    pub(super) fn is_empty(&self) -> bool {
        self.partitions.is_empty()
    }

    /// What to read now, in turn.
    pub(super) fn partitions_to_read(&mut self) -> Vec<(FetchKey, ConsumerFetch)> {
        for partition in self.changed_partitions.take() {
            if let Some(key) = self.watched_keys.remove(&partition) {
                self.enqueue(key);
            }
        }
        self.read_queue.values().filter_map(|key| Some((key.clone(), self.partitions.get(key)?.from))).collect()
    }

    /// Returns whether `answer` may be of use to the client. If not, its partition rests until it changes.
    pub(super) fn record_read(&mut self, answer: &PartitionRead) -> bool {
        if let (Some(partition), Ok(_)) = (answer.partition, &answer.result) {
            self.watched_keys.insert(partition, answer.key.clone());
        }
        let is_of_use = answer.must_respond_now() || answer.record_bytes() > 0 || self.has_changed_for_client(answer);
        if !is_of_use {
            self.dequeue(&answer.key);
        }
        is_of_use
    }

    /// Records that `answers` are being sent, and drops from them any that the client has no need of.
    pub(super) fn record_response(&mut self, answers: &mut Vec<PartitionRead>) {
        answers.retain(|answer| {
            let has_records = answer.record_bytes() > 0;
            let is_needed = has_records || self.has_changed_for_client(answer);
            if let Some(entry) = self.partitions.get_mut(&answer.key) {
                entry.last_sent_offsets = answer.result.as_ref().ok().map(reported_offsets);
            }
            if has_records || !answer.must_respond_now() {
                self.dequeue(&answer.key);
            }
            if has_records {
                self.enqueue(answer.key.clone());
            }
            is_needed
        });
    }

    fn has_changed_for_client(&self, answer: &PartitionRead) -> bool {
        let told = self.partitions.get(&answer.key).and_then(|entry| entry.last_sent_offsets);
        let is_known =
            |consumed: &ConsumerFetchResult| !consumed.redirects_client() && told == Some(reported_offsets(consumed));
        !answer.result.as_ref().is_ok_and(is_known)
    }

    fn enqueue(&mut self, key: FetchKey) {
        if let Some(entry) = self.partitions.get_mut(&key).filter(|entry| entry.queue_position.is_none()) {
            self.last_queue_position += 1;
            entry.queue_position = Some(self.last_queue_position);
            self.read_queue.insert(self.last_queue_position, key);
        }
    }

    fn dequeue(&mut self, key: &FetchKey) {
        if let Some(turn) = self.partitions.get_mut(key).and_then(|entry| entry.queue_position.take()) {
            self.read_queue.remove(&turn);
        }
    }
}

fn reported_offsets(consumed: &ConsumerFetchResult) -> [Offset; 3] {
    [consumed.log_start, consumed.last_stable_offset, consumed.high_watermark]
}
