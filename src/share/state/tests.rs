//! Tests of a queue's state machine by itself, over a log in memory.

use std::collections::{BTreeMap, BTreeSet};

use floodmark_config::Backoff;
use proptest::prelude::*;

use super::*;
use crate::AcknowledgementKind::{Accept, Reject, Release, Renew};

const LOCK: Duration = Duration::from_secs(30);
const SECOND: Duration = Duration::from_secs(1);
const PLAIN: DeliverySettings = DeliverySettings {
    lock_duration: LOCK,
    delivery_limit: 5,
    max_locks: 100,
    max_waiting: 1000,
    orders_by_key: false,
    backoff: None,
    has_dead_letter_topic: false,
};
const ORDERED: DeliverySettings = DeliverySettings { orders_by_key: true, ..PLAIN };
const BACKING_OFF: DeliverySettings =
    DeliverySettings { backoff: Some(Backoff { initial: SECOND, max: Duration::from_secs(3) }), ..PLAIN };

struct Fixture {
    state: QueueState,
    /// The key of each record, by offset.
    keys: Vec<KeyHash>,
    batch_len: i64,
    stored: DeliveryState,
    now: Instant,
}

impl Fixture {
    fn new(settings: DeliverySettings, keys: impl IntoIterator<Item = KeyHash>, batch_len: i64) -> Self {
        let stored = DeliveryState::default();
        let now = Instant::now();
        let state = QueueState::new(&stored, settings, 1, PlantedBugs::default(), now);
        Self { state, keys: keys.into_iter().collect(), batch_len, stored, now }
    }

    /// Fetches as a broker does, one batch at a time. Returns each record's offset and delivery count.
    fn fetch_with(&mut self, member: &str, max_records: i64, is_strict: bool) -> Vec<(i64, i16)> {
        let mut budget = RecordBudget::new(RecordLimits { max_records, is_strict, range_size: i64::MAX });
        let mut delivered = Vec::new();
        let log_end = self.keys.len() as i64;
        while let Some(plan) = self.state.plan_read().filter(|plan| plan.from.0 < log_end && budget.records_left() > 0)
        {
            let end = log_end.min((plan.from.0 / self.batch_len + 1) * self.batch_len);
            let with_keys = (plan.from.0..end).map(|offset| (Offset(offset), Some(self.keys[offset as usize])));
            let records = plan.keys_from.filter(|keys_from| keys_from.0 < end).map(|_| with_keys.collect());
            let batch = BatchSummary { offsets: plan.from..Offset(end), records };
            for AcquiredRecords { offsets, delivery_count } in
                self.state.acquire(&member.into(), plan, &[batch], &mut budget, self.now)
            {
                delivered.extend((offsets.start.0..offsets.end.0).map(|offset| (offset, delivery_count)));
            }
        }
        delivered
    }

    fn fetch(&mut self, member: &str, max_records: i64) -> Vec<i64> {
        self.fetch_with(member, max_records, true).into_iter().map(|(offset, _)| offset).collect()
    }

    fn try_acknowledge(&mut self, member: &str, offsets: &[i64], kind: AcknowledgementKind) -> Result<(), ErrorCode> {
        let each = offsets.iter().map(|&offset| Acknowledgement { offsets: Offset(offset)..Offset(offset + 1), kind });
        self.state.acknowledge(&member.into(), &Vec::from_iter(each), self.now).map_err(|error| error.code())
    }

    fn acknowledge(&mut self, member: &str, offsets: &[i64], kind: AcknowledgementKind) {
        self.try_acknowledge(member, offsets, kind).unwrap();
        self.store();
    }

    fn store(&mut self) {
        self.stored = self.state.snapshot();
        self.state.on_stored(self.state.revision(), self.now);
    }

    fn fail_over(&mut self) {
        self.state = QueueState::new(&self.stored, self.state.lifecycle.settings, 2, PlantedBugs::default(), self.now);
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.state.expire(self.now);
    }

    /// Accepts records until there are no more, and returns their number.
    fn drain(&mut self) -> usize {
        let round = || {
            let offsets = self.fetch("drainer", 50);
            self.acknowledge("drainer", &offsets, Accept);
            Some(offsets.len()).filter(|&count| count > 0)
        };
        std::iter::from_fn(round).sum()
    }
}

#[test]
fn a_fetch_finishes_its_batch_unless_its_limit_is_strict() {
    let mut queue = Fixture::new(PLAIN, 0..12, 3);
    assert_eq!(queue.fetch_with("a", 4, false).len(), 6);
    assert_eq!(queue.fetch("b", 4), [6, 7, 8, 9]);
    assert_eq!(queue.fetch("c", 4), [10, 11]);
}

#[test]
fn acknowledgements_apply_wholly_or_not_at_all() {
    let mut queue = Fixture::new(PLAIN, 0..4, 4);
    queue.fetch("a", 2);
    queue.fetch("b", 1);
    assert_eq!(queue.try_acknowledge("a", &[0, 2], Accept), Err(ErrorCode::InvalidRecordState));
    assert_eq!(queue.try_acknowledge("a", &[0, 4], Accept), Err(ErrorCode::InvalidRequest));
    assert_eq!(queue.state.counts().acquired, 3);
    queue.acknowledge("a", &[0, 1], Accept);
    assert_eq!(queue.stored.start_offset, Offset(2));
    assert_eq!(queue.try_acknowledge("a", &[1], Reject), Ok(()));
    assert_eq!(queue.state.snapshot().totals.dead, 0);
}

#[test]
fn a_lock_ends_on_time_unless_it_is_renewed() {
    let mut queue = Fixture::new(PLAIN, 0..2, 2);
    queue.fetch("a", 2);
    queue.pass(LOCK - SECOND);
    queue.acknowledge("a", &[1], Renew);
    queue.pass(SECOND);
    assert_eq!(queue.fetch_with("b", 9, true), [(0, 2)]);
    assert_eq!(queue.try_acknowledge("a", &[0], Accept), Err(ErrorCode::InvalidRecordState));
    queue.state.release_member("a", queue.now);
    assert_eq!(queue.fetch_with("b", 9, true), [(1, 2)]);
}

#[test]
fn suspect_records_go_out_in_smaller_pieces_and_last_alone() {
    let mut queue = Fixture::new(DeliverySettings { has_dead_letter_topic: true, ..PLAIN }, 0..8, 8);
    let mut sizes = Vec::new();
    for _ in 0..9 {
        let offsets = queue.fetch("a", 100);
        queue.acknowledge("a", &offsets, Release);
        sizes.push(offsets.len());
    }
    assert_eq!(sizes, [8, 8, 8, 4, 1, 1, 1, 1, 4]);
    assert_eq!((queue.stored.count_dead_letters(), queue.stored.totals.dead), (4, 4));
}

#[test]
fn one_slow_record_stalls_a_plain_queue_and_not_one_that_backs_off() {
    for (settings, passed) in [(PLAIN, 99), (BACKING_OFF, 4999)] {
        let mut queue = Fixture::new(settings, 0..5000, 10);
        queue.fetch("slow", 1);
        assert_eq!(queue.drain(), passed);
    }
}

#[test]
fn a_backoff_doubles_up_to_its_limit_and_varies() {
    let mut queue = Fixture::new(BACKING_OFF, 0..1, 1);
    let mut factors = Vec::new();
    for seconds in [1.0, 2.0, 3.0, 3.0] {
        assert_eq!(queue.fetch("a", 1), [0]);
        queue.acknowledge("a", &[0], Release);
        assert!(queue.fetch("a", 1).is_empty());
        let wait = queue.state.records().find_map(|record| record.state.deadline()).unwrap() - queue.now;
        factors.push(wait.as_secs_f64() / seconds);
        queue.pass(wait);
    }
    assert!(factors.iter().all(|factor| (0.8..=1.2).contains(factor)) && factors[2] != factors[3], "{factors:?}");
}

#[test]
fn a_backoff_that_is_shortened_or_removed_ends_sooner() {
    let an_hour = Backoff { initial: 3600 * SECOND, max: 3600 * SECOND };
    for (mended, wait) in [(PLAIN, Duration::ZERO), (BACKING_OFF, 2 * SECOND)] {
        let mut queue = Fixture::new(DeliverySettings { backoff: Some(an_hour), ..PLAIN }, 0..1, 1);
        queue.fetch("a", 1);
        queue.acknowledge("a", &[0], Release);
        queue.state.on_settings(mended, queue.now);
        queue.pass(wait);
        assert_eq!(queue.fetch("a", 1), [0]);
    }
}

#[test]
fn thousands_of_backoffs_end_in_few_passes() {
    let mut queue =
        Fixture::new(DeliverySettings { max_locks: 10_000, max_waiting: 10_000, ..BACKING_OFF }, 0..10_000, 100);
    let offsets = queue.fetch("a", 10_000);
    queue.acknowledge("a", &offsets, Release);
    let mut passes = 0;
    while let Some(deadline) = queue.state.next_deadline() {
        queue.pass(deadline - queue.now);
        passes += 1;
    }
    assert_eq!(queue.state.counts().available, 10_000);
    assert!((10..50).contains(&passes), "{passes}");
}

#[test]
fn a_key_goes_on_only_once_its_acceptance_is_stored() {
    let mut queue = Fixture::new(ORDERED, [7, 7, 8, 7, 8], 5);
    assert_eq!(queue.fetch("a", 9), [0, 2]);
    queue.try_acknowledge("a", &[0], Accept).unwrap();
    assert!(queue.fetch("b", 9).is_empty());
    queue.store();
    assert_eq!(queue.fetch("b", 9), [1]);
    queue.fail_over();
    assert_eq!(queue.fetch("c", 9), [1, 2]);
}

#[test]
fn a_stuck_key_holds_up_the_others_only_at_the_limit_of_waiting_records() {
    let every_tenth_is_stuck = (0..50_000).map(|offset| if offset % 10 == 0 { 0 } else { offset });
    let mut queue = Fixture::new(ORDERED, every_tenth_is_stuck, 100);
    queue.fetch("stuck", 1);
    assert!(queue.drain() >= 9 * ORDERED.max_waiting as usize);
    assert!((ORDERED.max_waiting..ORDERED.max_waiting + 100).contains(&queue.state.counts().waiting()));
}

#[test]
fn order_by_key_begins_once_nothing_is_in_flight() {
    let mut queue = Fixture::new(PLAIN, [7; 4], 4);
    assert_eq!(queue.fetch("a", 2), [0, 1]);
    queue.state.on_settings(ORDERED, queue.now);
    queue.acknowledge("a", &[0], Release);
    assert!(queue.fetch("b", 9).is_empty());
    queue.acknowledge("a", &[1], Accept);
    assert_eq!(queue.fetch("b", 9), [0]);
}

#[test]
fn the_log_start_passes_waiting_records_and_not_held_ones_or_dead_letters() {
    let mut queue = Fixture::new(DeliverySettings { has_dead_letter_topic: true, ..PLAIN }, 0..9, 9);
    queue.fetch("a", 3);
    queue.acknowledge("a", &[0], Reject);
    queue.state.on_log_start(Offset(7), queue.now);
    assert_eq!(queue.fetch("b", 9), [7, 8]);
    queue.acknowledge("a", &[1], Accept);
    queue.acknowledge("a", &[2], Release);
    assert_eq!(queue.state.counts(), RecordCounts { acquired: 2, dead_letters: 1, ..RecordCounts::default() });
}

#[derive(Clone, Debug)]
enum Event {
    Fetch(i64, bool),
    Acknowledge(prop::sample::Index, AcknowledgementKind),
    Store,
    FailOver,
    Pass(u64),
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let kind = prop::sample::select(vec![Accept, Accept, Accept, Release, Reject, Renew]);
    let event = prop_oneof![
        4 => (1..6i64, any::<bool>()).prop_map(|(count, is_strict)| Event::Fetch(count, is_strict)),
        8 => (any::<prop::sample::Index>(), kind).prop_map(|(index, kind)| Event::Acknowledge(index, kind)),
        3 => Just(Event::Store),
        1 => Just(Event::FailOver),
        1 => (1..20u64).prop_map(Event::Pass),
    ];
    prop::collection::vec(event, 0..150)
}

proptest! {
    #[test]
    fn no_record_is_lost_held_twice_or_out_of_order(
        settings in prop::sample::select(vec![PLAIN, ORDERED, BACKING_OFF, DeliverySettings { orders_by_key: true, ..BACKING_OFF }]),
        limit in 1..12i64,
        keys in prop::collection::vec(0..5u64, 40),
        batch_len in 1..8i64,
        events in events(),
    ) {
        let settings = DeliverySettings { max_locks: limit, max_waiting: limit, delivery_limit: i16::MAX, ..settings };
        let mut queue = Fixture::new(settings, keys.clone(), batch_len);
        let mut lock_ends = BTreeMap::new();
        let mut finished = BTreeSet::new();
        let mut stored_as_finished = BTreeSet::new();
        for event in events {
            match event {
                Event::Fetch(count, is_strict) => {
                    for (offset, _) in queue.fetch_with("a", count, is_strict) {
                        prop_assert!(!finished.contains(&offset));
                        prop_assert!(lock_ends.insert(offset, queue.now + LOCK).is_none());
                        let mut earlier = (0..offset).filter(|&other| keys[other as usize] == keys[offset as usize]);
                        prop_assert!(!settings.orders_by_key || earlier.all(|other| stored_as_finished.contains(&other)));
                    }
                }
                Event::Acknowledge(index, kind) if !lock_ends.is_empty() => {
                    let offset = *lock_ends.keys().nth(index.index(lock_ends.len())).unwrap();
                    queue.try_acknowledge("a", &[offset], kind).unwrap();
                    lock_ends.remove(&offset);
                    match kind {
                        Renew => drop(lock_ends.insert(offset, queue.now + LOCK)),
                        Release => {}
                        _ => drop(finished.insert(offset)),
                    }
                }
                Event::Acknowledge(..) => {}
                Event::Store => {
                    queue.store();
                    stored_as_finished.clone_from(&finished);
                }
                Event::FailOver => {
                    queue.fail_over();
                    lock_ends.clear();
                    finished.clone_from(&stored_as_finished);
                }
                Event::Pass(seconds) => {
                    queue.pass(Duration::from_secs(seconds));
                    lock_ends.retain(|_, end| *end > queue.now);
                }
            }
            prop_assert_eq!(queue.state.counts().acquired, lock_ends.len() as i64);
        }
        queue.pass(LOCK);
        queue.store();
        let mut remaining = keys.len() - finished.len();
        for _ in 0..keys.len() {
            queue.pass(LOCK);
            remaining -= queue.drain();
        }
        prop_assert_eq!((remaining, queue.stored.start_offset, queue.stored.ranges().count()), (0, Offset(40), 0));
    }
}
