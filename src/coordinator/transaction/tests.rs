//! A transactional id by itself, with a clock and a journal that the test controls.

use floodmark_config::{NodeConfig, Properties};
use floodmark_metadata::Image;

use super::*;
use crate::runtime::tests::Log;
use ErrorCode::*;
use Verdict::{Abort, Commit};

const TIMEOUT_MS: i32 = 5000;
const WEEK_MS: u64 = 7 * 24 * 3_600_000;

struct Coordinator {
    transaction: Transaction,
    log: Log,
    start: Instant,
    now_ms: u64,
    last_id: i64,
    markers: Vec<(Verdict, i16)>,
}

fn life(epoch: i16) -> ProducerLife {
    ProducerLife::new(1, epoch)
}

fn blank() -> Transaction {
    Transaction::new("id".into(), NodeConfig::new(&Properties::default()).unwrap().transactions)
}

impl Coordinator {
    /// The id belongs to producer 1, in epoch 0.
    fn new() -> Self {
        let (log, now_ms, last_id, markers) = Default::default();
        let mut coordinator = Self { transaction: blank(), log, start: Instant::now(), now_ms, last_id, markers };
        assert_eq!(coordinator.init(None), Ok(life(0)));
        coordinator
    }

    fn step<T>(&mut self, work: impl FnOnce(&mut Transaction, &mut Step<'_>) -> T) -> T {
        let (now, image) = (self.start + Duration::from_millis(self.now_ms), &Image::default());
        let (wall_clock_ms, epoch) = (self.now_ms as i64, LeaderEpoch(0));
        work(&mut self.transaction, &mut Step { now, wall_clock_ms, epoch, image, journal: &mut self.log })
    }

    fn write_markers(&mut self) {
        let Decision { marker, .. } = self.transaction.take_decision(LeaderEpoch(0)).unwrap();
        self.markers.push((marker.verdict, marker.producer.epoch.0));
        self.step(|transaction, step| transaction.complete(step));
    }

    /// Markers are written only when a request waits for them.
    fn ask<T>(
        &mut self,
        work: impl Fn(&mut Transaction, Option<ProducerId>, &mut Step<'_>) -> Result<T, Stall>,
    ) -> Result<T, ErrorCode> {
        let mut unused = None;
        loop {
            match self.step(|transaction, step| work(transaction, unused, step)) {
                Ok(answer) => return Ok(answer),
                Err(Stall::Refused(error)) => return Err(error),
                Err(Stall::UntilMarked(_)) => self.write_markers(),
                Err(Stall::UntilGivenId) => {
                    self.last_id += 1;
                    unused = Some(ProducerId(self.last_id));
                }
            }
        }
    }

    fn init(&mut self, claims: Option<ProducerLife>) -> Result<ProducerLife, ErrorCode> {
        self.ask(|transaction, unused, step| {
            transaction.init(Init { claims, timeout_ms: TIMEOUT_MS, number: 1 }, unused, step)
        })
    }

    fn add(&mut self, producer: ProducerLife) -> Result<(), ErrorCode> {
        let partitions = [TopicPartition { topic: "t".to_owned(), index: 0 }];
        self.ask(|transaction, _, step| transaction.add(producer, &partitions, Some(5), step))
    }

    fn end(&mut self, producer: ProducerLife, verdict: Verdict, raises_epoch: bool) -> Result<ProducerLife, ErrorCode> {
        self.ask(|transaction, unused, step| {
            transaction.end(End { producer, verdict, raises_epoch, connection: 5 }, unused, step)
        })
    }

    fn pass(&mut self, ms: u64) {
        self.now_ms += ms;
        self.step(Transaction::expire);
    }

    fn fail_over(&mut self) {
        let stored = self.log.records.last().unwrap().1.as_deref().map(|value| Status::decode(value).unwrap());
        assert_eq!(stored, self.transaction.status);
        self.transaction = Transaction { status: stored, ..blank() };
        self.step(|transaction, step| transaction.take_up(step));
    }

    fn at_epoch(epoch: i16) -> Self {
        let mut coordinator = Self::new();
        coordinator.transaction.status.as_mut().unwrap().producer = life(epoch);
        coordinator
    }
}

#[test]
fn a_retried_end_gets_the_same_answer_from_the_next_coordinator_which_sends_the_markers_again() {
    for (raises_epoch, next) in [(false, life(0)), (true, life(1))] {
        let mut coordinator = Coordinator::new();
        coordinator.add(life(0)).unwrap();
        assert_eq!(coordinator.end(life(0), Commit, raises_epoch), Ok(next));
        assert!(coordinator.transaction.take_decision(LeaderEpoch(0)).is_some());
        coordinator.fail_over();
        assert_eq!(coordinator.end(life(0), Commit, raises_epoch), Ok(next));
        assert_eq!(coordinator.end(life(0), Abort, raises_epoch), Err(InvalidTxnState));
        assert_eq!((coordinator.add(next), coordinator.markers), (Ok(()), vec![(Commit, next.epoch.0)]));
    }
}

#[test]
fn a_new_producer_aborts_what_the_old_one_left_open_and_the_old_one_cannot_come_back() {
    let mut coordinator = Coordinator::new();
    coordinator.add(life(0)).unwrap();
    assert_eq!((coordinator.init(None), &coordinator.markers[..]), (Ok(life(2)), &[(Abort, 1)][..]));
    coordinator.add(life(2)).unwrap();
    for old in [life(0), life(1)] {
        assert_eq!([coordinator.init(Some(old)), coordinator.end(old, Abort, true)], [Err(ProducerFenced); 2]);
    }
    assert_eq!(coordinator.end(life(2), Commit, true), Ok(life(3)));
}

#[test]
fn a_timeout_counts_from_the_start_across_a_failover_and_its_producer_can_go_on() {
    let mut coordinator = Coordinator::new();
    coordinator.add(life(0)).unwrap();
    coordinator.pass(4999);
    coordinator.fail_over();
    coordinator.pass(0);
    assert_eq!(coordinator.add(life(0)), Ok(()));
    coordinator.pass(1);
    assert_eq!(
        (coordinator.add(life(0)), coordinator.end(life(0), Commit, true)),
        (Err(ProducerFenced), Err(InvalidTxnState))
    );
    assert_eq!([coordinator.end(life(0), Abort, true), coordinator.init(Some(life(0)))], [Ok(life(1)); 2]);
    assert_eq!(coordinator.markers, [(Abort, 1)]);
}

#[test]
fn a_producer_whose_epochs_are_used_up_gets_a_new_id_however_that_comes_about() {
    let (last, new) = (life(i16::MAX - 1), ProducerLife::new(2, 0));
    assert_eq!(Coordinator::at_epoch(last.epoch.0).init(Some(last)), Ok(new));
    for (verdict, waited_ms) in [(Commit, 0), (Abort, 5000)] {
        let mut coordinator = Coordinator::at_epoch(last.epoch.0);
        coordinator.add(last).unwrap();
        coordinator.pass(waited_ms);
        assert_eq!(coordinator.end(last, verdict, true), Ok(new));
        coordinator.fail_over();
        assert_eq!((coordinator.end(last, verdict, true), coordinator.add(new)), (Ok(new), Ok(())));
        assert_eq!(coordinator.markers, [(verdict, i16::MAX)]);
    }
}

#[test]
fn an_end_from_an_older_connection_counts_only_if_that_asks_again() {
    let mut coordinator = Coordinator::new();
    coordinator.add(life(0)).unwrap();
    let end = End { producer: life(0), verdict: Commit, raises_epoch: false, connection: 4 };
    let mut ask = || coordinator.ask(|transaction, unused, step| transaction.end(end, unused, step));
    assert_eq!([ask(), ask()], [Err(ConcurrentTransactions), Ok(life(0))]);
}

#[test]
fn nothing_changes_while_the_journal_is_down_and_an_idle_id_expires_once_it_is_back() {
    let mut coordinator = Coordinator::new();
    coordinator.log.is_down = true;
    assert_eq!(
        (coordinator.add(life(0)), coordinator.init(None)),
        (Err(CoordinatorNotAvailable), Err(CoordinatorNotAvailable))
    );
    coordinator.pass(WEEK_MS);
    coordinator.fail_over();
    coordinator.log.is_down = false;
    coordinator.pass(0);
    coordinator.fail_over();
    assert_eq!(coordinator.add(life(0)), Err(InvalidProducerIdMapping));
}

#[test]
fn a_request_for_the_id_that_was_overtaken_while_it_waited_fences_nobody() {
    let (mut coordinator, abandoned) = (Coordinator::new(), Init { claims: None, timeout_ms: TIMEOUT_MS, number: 0 });
    assert_eq!(coordinator.ask(|each, unused, step| each.init(abandoned, unused, step)), Err(ConcurrentTransactions));
    assert_eq!(coordinator.add(life(0)), Ok(()));
}

#[test]
fn a_completion_is_stored_only_if_no_transaction_follows_at_once() {
    let mut coordinator = Coordinator::new();
    for epoch in 0..2 {
        coordinator.add(life(epoch)).and(coordinator.end(life(epoch), Commit, true)).unwrap();
        coordinator.write_markers();
    }
    assert_eq!(coordinator.log.records.len(), 5);
    coordinator.pass(200);
    coordinator.fail_over();
    assert!(coordinator.log.records.len() == 6 && coordinator.transaction.take_decision(LeaderEpoch(1)).is_none());
}
