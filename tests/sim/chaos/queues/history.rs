//! What one share group's workers have been told, and the checks of that.
//!
//! A response can be delayed for any time. So a delivery counts as coming after something only if its fetch was sent
//! after that, and a lock counts as live only for its duration from when its request was sent.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use floodmark_wire::{ErrorCode, LeaderEpoch};
use tokio::time::Instant;

use crate::{Acknowledge, DeliveredRecord, RecordPosition};

pub const LOCK_DURATION: Duration = Duration::from_secs(1);

/// One ShareFetch request.
pub struct Request<'a> {
    pub member: &'a str,
    pub node: i32,
    pub sent_at: Instant,
    /// By partition, an epoch that the node had reached as the leader when the request was sent.
    pub epochs_at_least: BTreeMap<i32, LeaderEpoch>,
    pub acknowledgements: &'a BTreeMap<RecordPosition, Acknowledge>,
}

/// A lock that a member believes it has.
struct Lock {
    key: String,
    node: i32,
    epoch_at_least: Option<LeaderEpoch>,
    received_at: Instant,
    live_until: Instant,
}

#[derive(Default)]
pub struct GroupHistory {
    orders_by_key: bool,
    locks: BTreeMap<(RecordPosition, String), Lock>,
    /// By member, a violation that stands if the member's session turns out to have been open still. A broker that sees
    /// a connection end releases the member's records before the member knows.
    suspicions: BTreeMap<String, String>,
    /// When each record's acceptance was first confirmed.
    confirmed_at: BTreeMap<RecordPosition, Instant>,
    /// For each record, how many acceptances have been sent and not refused.
    acceptances: BTreeMap<RecordPosition, usize>,
    /// For each partition and key, when each of its offsets was first received.
    received_at: BTreeMap<(i32, String), BTreeMap<i64, Instant>>,
    pub redeliveries: usize,
}

impl GroupHistory {
    pub fn new(orders_by_key: bool) -> Self {
        Self { orders_by_key, ..Self::default() }
    }

    pub fn on_sent(&mut self, request: &Request<'_>) {
        for (&position, &kind) in request.acknowledgements.iter().filter(|&(_, &kind)| kind != Acknowledge::Renew) {
            self.locks.remove(&(position, request.member.to_owned()));
            *self.acceptances.entry(position).or_default() += usize::from(kind == Acknowledge::Accept);
        }
    }

    /// The request has been answered, and its acknowledgements have these errors.
    pub fn on_response(&mut self, request: &Request<'_>, errors: &BTreeMap<i32, ErrorCode>) {
        if let Some(violation) = self.suspicions.get(request.member) {
            panic!("{violation}");
        }
        for (&position, &kind) in request.acknowledgements {
            let (partition, _) = position;
            match (kind, errors.get(&partition)) {
                (Acknowledge::Accept, None) => drop(self.confirmed_at.entry(position).or_insert_with(Instant::now)),
                (Acknowledge::Accept, Some(ErrorCode::InvalidRecordState | ErrorCode::InvalidRequest)) => {
                    *self.acceptances.entry(position).or_default() -= 1;
                }
                (Acknowledge::Renew, None) => {
                    // The renewal of a record that has been finished since also succeeds, so only a live lock counts.
                    let lock = self.locks.get_mut(&(position, request.member.to_owned()));
                    if let Some(lock) = lock.filter(|lock| Instant::now() < lock.live_until) {
                        lock.live_until = request.sent_at + LOCK_DURATION;
                    }
                }
                _ => {}
            }
        }
    }

    /// `newest_epoch` is the partition's leader epoch now.
    pub fn on_delivery(&mut self, request: &Request<'_>, record: &DeliveredRecord, newest_epoch: LeaderEpoch) {
        let (partition, offset) = record.position;
        let now = Instant::now();
        let is_accepted = self.confirmed_at.get(&record.position).is_some_and(|&at| at < request.sent_at);
        assert!(!is_accepted, "a delivery after a confirmed acceptance: {record:?} from node {}", request.node);

        let of_key = self.received_at.entry((partition, record.key.clone())).or_default();
        let overtaken_by = of_key.range(offset + 1..).find(|&(_, &at)| at < request.sent_at).map(|(&later, _)| later);
        assert!(!self.orders_by_key || overtaken_by.is_none(), "a key out of order: {record:?} after {overtaken_by:?}");
        of_key.entry(offset).or_insert(now);

        self.locks.retain(|_, lock| now < lock.live_until);
        for ((position, holder), lock) in &self.locks {
            let has_same_leader =
                position.0 == partition && lock.node == request.node && lock.epoch_at_least == Some(newest_epoch);
            let violation = if *position == record.position {
                "two holders of a record"
            } else if self.orders_by_key && lock.key == record.key {
                "two records of a key in flight"
            } else {
                continue;
            };
            // Otherwise this delivery's own lock may have expired first, and its response have been held up.
            let overlaps = lock.received_at < request.sent_at + LOCK_DURATION;
            if has_same_leader && overlaps {
                let age = now - request.sent_at;
                let problem = format!("{violation}: {record:?} after {age:?}, and {holder} has {position:?}");
                self.suspicions.insert(holder.clone(), problem);
            }
        }
        let lock = Lock {
            key: record.key.clone(),
            node: request.node,
            epoch_at_least: request.epochs_at_least.get(&partition).copied(),
            received_at: now,
            live_until: request.sent_at + LOCK_DURATION,
        };
        self.locks.insert((record.position, request.member.to_owned()), lock);
        self.redeliveries += usize::from(record.delivery_count > 1);
    }

    /// Checks that each of the `committed` records was accepted or is among the `dead_letters`.
    pub fn check_complete<'a>(
        &self,
        committed: impl Iterator<Item = &'a RecordPosition>,
        dead_letters: &BTreeSet<RecordPosition>,
    ) {
        for position in committed {
            let is_accepted = self.acceptances.get(position).is_some_and(|&count| count > 0);
            assert!(is_accepted || dead_letters.contains(position), "neither accepted nor dead-lettered: {position:?}");
        }
    }

    pub fn confirmed_acceptances(&self) -> usize {
        self.confirmed_at.len()
    }
}
