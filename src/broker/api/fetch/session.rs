//! Fetch sessions (KIP-227). A session looks only at the partitions that have changed, on either side.
//!
//! A fetch without a session is one that lasts for a single request.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use floodmark_metadata::decide::MAX_TOPIC_NAME_LENGTH;
use floodmark_replication::{ChangeSet, Consumed, FetchFrom, Isolation};
use floodmark_security::Principal;
use floodmark_wire::{ErrorCode, LeaderEpoch, Offset, PartitionId};
use kafka_protocol::messages::FetchRequest;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Answer;
use crate::api::Call;
use crate::topics::TopicRef;

const NO_SESSION: i32 = 0;
const OPENING_EPOCH: i32 = 0;
const CLOSING_EPOCH: i32 = -1;
/// When every slot is taken, a session that has been unused this long gives way to a new one.
const EVICTABLE_AFTER: Duration = Duration::from_secs(120);
/// A session that names this many more partitions than the cluster has is not worth its memory.
const MAX_UNKNOWN_PARTITIONS: usize = 1000;

pub struct FetchSessions {
    max_sessions: usize,
    slots: Mutex<BTreeMap<i32, Slot>>,
}

struct Slot {
    /// `None` while a request has it.
    session: Option<Session>,
    last_used: Instant,
    /// Nobody else can use it or end it.
    owner: Principal,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub topic: TopicRef,
    pub index: i32,
}

#[derive(Default)]
pub struct Session {
    pub waker: Arc<ChangeSet>,
    id: i32,
    /// Of the request that is being served.
    epoch: i32,
    is_by_id: bool,
    /// Whether it names a topic that cannot exist, which is not worth its memory either.
    has_absurd_name: bool,
    entries: BTreeMap<Key, Entry>,
    keys: BTreeMap<PartitionId, Key>,
    /// The entries to read, by turn. One that returns records goes to the back, so that none is starved.
    due: BTreeMap<u64, Key>,
    turns: u64,
}

struct Entry {
    from: FetchFrom,
    turn: Option<u64>,
    /// The bounds that the client last heard.
    told: Option<[Offset; 3]>,
}

impl FetchSessions {
    pub fn new(max_sessions: usize) -> Self {
        Self { max_sessions, slots: Mutex::default() }
    }

    /// The session that `request` opens or continues, brought up to date with it.
    pub(super) fn check_out(&self, request: &FetchRequest, call: &Call<'_>) -> Result<Session, ErrorCode> {
        let (version, is_by_id) = (call.head.version, call.head.version >= 13);
        let is_own = |slot: &Slot| slot.owner == call.client.caller.principal;
        let mut session = match request.session_epoch {
            epoch @ (OPENING_EPOCH | CLOSING_EPOCH) => {
                if request.session_id != NO_SESSION {
                    self.slots
                        .lock()
                        .extract_if(request.session_id..=request.session_id, |_, slot| is_own(slot))
                        .for_each(drop);
                }
                Session { epoch, is_by_id, ..Session::default() }
            }
            epoch => {
                let mut slots = self.slots.lock();
                let slot = slots
                    .get_mut(&request.session_id)
                    .filter(|slot| is_own(slot))
                    .ok_or(ErrorCode::FetchSessionIdNotFound)?;
                if slot.session.as_ref().is_some_and(|session| session.is_by_id != is_by_id) {
                    return Err(ErrorCode::FetchSessionTopicIdError);
                }
                let follows = |session: &mut Session| session.epoch.checked_add(1).unwrap_or(1) == epoch;
                Session { epoch, ..slot.session.take_if(follows).ok_or(ErrorCode::InvalidFetchSessionEpoch)? }
            }
        };
        for topic in &request.topics {
            let named = TopicRef::new(&topic.topic, topic.topic_id, is_by_id);
            session.has_absurd_name |= topic.topic.len() > MAX_TOPIC_NAME_LENGTH;
            for partition in &topic.partitions {
                let from = FetchFrom {
                    offset: Offset(partition.fetch_offset),
                    isolation: Isolation::default(),
                    leader_epoch: LeaderEpoch::from_wire(partition.current_leader_epoch),
                    last_epoch: LeaderEpoch::from_wire(partition.last_fetched_epoch),
                    max_bytes: partition.partition_max_bytes.max(0) as usize,
                    at_least_one: false,
                    allow_follower: version >= 11,
                };
                let key = Key { topic: named.clone(), index: partition.partition };
                session.entries.entry(key.clone()).or_insert(Entry { from, turn: None, told: None }).from = from;
                session.make_due(key);
            }
        }
        for topic in &request.forgotten_topics_data {
            let named = TopicRef::new(&topic.topic, topic.topic_id, is_by_id);
            for key in topic.partitions.iter().map(|&index| Key { topic: named.clone(), index }) {
                session.rest(&key);
                session.entries.remove(&key);
            }
        }
        Ok(session)
    }

    /// For a reply that a quota has left empty. A client takes no session from such a one.
    pub(super) fn put_back_unread(&self, session: Session, call: &Call<'_>) -> i32 {
        if session.epoch == OPENING_EPOCH { NO_SESSION } else { self.check_in(session, call) }
    }

    /// Keeps the session if it is wanted and there is room. Returns the id that the client should use next.
    pub(super) fn check_in(&self, mut session: Session, call: &Call<'_>) -> i32 {
        if session.epoch == CLOSING_EPOCH {
            return NO_SESSION;
        }
        let max_entries = call.broker.replicas.image().partition_count() + MAX_UNKNOWN_PARTITIONS;
        let (mut slots, now) = (self.slots.lock(), Instant::now());
        if session.is_empty() || session.has_absurd_name || session.entries.len() > max_entries {
            slots.remove(&session.id);
            return NO_SESSION;
        }
        if session.epoch == OPENING_EPOCH {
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
        slots.insert(id, Slot { session: Some(session), last_used: now, owner: call.client.caller.principal.clone() });
        id
    }
}

impl Session {
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// What to read now, in turn.
    pub(super) fn due(&mut self) -> Vec<(Key, FetchFrom)> {
        for partition in self.waker.take() {
            if let Some(key) = self.keys.remove(&partition) {
                self.make_due(key);
            }
        }
        self.due.values().filter_map(|key| Some((key.clone(), self.entries.get(key)?.from))).collect()
    }

    /// Returns whether `answer` may be of use to the client. If not, its partition rests until it changes.
    pub(super) fn take_note(&mut self, answer: &Answer) -> bool {
        if let (Some(partition), Ok(_)) = (answer.partition, &answer.result) {
            self.keys.insert(partition, answer.key.clone());
        }
        let is_of_use = answer.is_urgent() || answer.record_bytes() > 0 || self.is_news(answer);
        if !is_of_use {
            self.rest(&answer.key);
        }
        is_of_use
    }

    /// Records that `answers` are being sent, and drops from them any that the client has no need of.
    pub(super) fn settle(&mut self, answers: &mut Vec<Answer>) {
        answers.retain(|answer| {
            let has_records = answer.record_bytes() > 0;
            let is_needed = has_records || self.is_news(answer);
            if let Some(entry) = self.entries.get_mut(&answer.key) {
                entry.told = answer.result.as_ref().ok().map(bounds);
            }
            if has_records || !answer.is_urgent() {
                self.rest(&answer.key);
            }
            if has_records {
                self.make_due(answer.key.clone());
            }
            is_needed
        });
    }

    fn is_news(&self, answer: &Answer) -> bool {
        let told = self.entries.get(&answer.key).and_then(|entry| entry.told);
        let is_known = |consumed: &Consumed| !consumed.sends_elsewhere() && told == Some(bounds(consumed));
        !answer.result.as_ref().is_ok_and(is_known)
    }

    fn make_due(&mut self, key: Key) {
        if let Some(entry) = self.entries.get_mut(&key).filter(|entry| entry.turn.is_none()) {
            self.turns += 1;
            entry.turn = Some(self.turns);
            self.due.insert(self.turns, key);
        }
    }

    fn rest(&mut self, key: &Key) {
        if let Some(turn) = self.entries.get_mut(key).and_then(|entry| entry.turn.take()) {
            self.due.remove(&turn);
        }
    }
}

fn bounds(consumed: &Consumed) -> [Offset; 3] {
    [consumed.log_start, consumed.last_stable_offset, consumed.high_watermark]
}
