//! Tests of a transactional id by itself, with a clock and a journal that the test controls.

use floodmark_config::{NodeConfig, Properties};
use floodmark_metadata::MetadataImage;

use super::*;
use crate::runtime::tests::TestJournal;
use ErrorCode::*;
use TransactionResult::{Abort, Commit};

const TIMEOUT_MS: i32 = 5000;
const WEEK_MS: u64 = 7 * 24 * 3_600_000;

/// One transactional id with a fake coordinator around it.
struct TransactionFixture {
    transaction: Transaction,
    journal: TestJournal,
    start: Instant,
    now_ms: u64,
    last_producer_id: i64,
    /// The result and producer epoch of each marker that has been written.
    markers: Vec<(TransactionResult, i16)>,
}

fn producer_at(epoch: i16) -> ProducerIdAndEpoch {
    ProducerIdAndEpoch::new(1, epoch)
}

fn new_transaction() -> Transaction {
    Transaction::new("id".into(), NodeConfig::new(&Properties::default()).unwrap().transactions)
}

impl TransactionFixture {
    /// A transactional id that belongs to producer 1, in epoch 0.
    fn new() -> Self {
        let mut coordinator = Self {
            transaction: new_transaction(),
            journal: TestJournal::default(),
            start: Instant::now(),
            now_ms: 0,
            last_producer_id: 0,
            markers: Vec::new(),
        };
        assert_eq!(coordinator.init(None), Ok(producer_at(0)));
        coordinator
    }

    fn step<T>(&mut self, work: impl FnOnce(&mut Transaction, &mut StepContext<'_>) -> T) -> T {
        let now = self.start + Duration::from_millis(self.now_ms);
        let image = &MetadataImage::default();
        let wall_clock_ms = self.now_ms as i64;
        let broker_id = floodmark_wire::NodeId(1);
        let epoch = LeaderEpoch(0);
        work(
            &mut self.transaction,
            &mut StepContext {
                now,
                wall_clock_ms,
                broker_id,
                coordinator_epoch: epoch,
                image,
                journal: &mut self.journal,
            },
        )
    }

    fn write_markers(&mut self) {
        let TransactionDecision { marker, .. } = self.transaction.take_decision(LeaderEpoch(0)).unwrap();
        self.markers.push((marker.result, marker.producer.epoch.0));
        self.step(|transaction, step| transaction.complete(step));
    }

    /// Runs `work` until it has an outcome, as the real coordinator does. Markers are written only when `work` waits
    /// for them.
    fn run_operation<T>(
        &mut self,
        work: impl Fn(&mut Transaction, Option<ProducerId>, &mut StepContext<'_>) -> Result<T, OperationBlocked>,
    ) -> Result<T, ErrorCode> {
        let mut new_id = None;
        loop {
            match self.step(|transaction, step| work(transaction, new_id, step)) {
                Ok(value) => return Ok(value),
                Err(OperationBlocked::Refused(error)) => return Err(error),
                Err(OperationBlocked::AwaitingMarkers(_)) => self.write_markers(),
                Err(OperationBlocked::NeedsProducerId) => {
                    self.last_producer_id += 1;
                    new_id = Some(ProducerId(self.last_producer_id));
                }
            }
        }
    }

    fn init(&mut self, expected_producer: Option<ProducerIdAndEpoch>) -> Result<ProducerIdAndEpoch, ErrorCode> {
        self.run_operation(|transaction, new_id, step| {
            transaction.init_producer_id(
                InitProducerParams { expected_producer, timeout_ms: TIMEOUT_MS, number: 1 },
                new_id,
                step,
            )
        })
    }

    fn add(&mut self, producer: ProducerIdAndEpoch) -> Result<(), ErrorCode> {
        let partitions = [TopicPartition { topic: "t".to_owned(), index: 0 }];
        self.run_operation(|transaction, _, step| transaction.add_partitions(producer, &partitions, Some(5), step))
    }

    fn end(
        &mut self,
        producer: ProducerIdAndEpoch,
        result: TransactionResult,
        bumps_epoch: bool,
    ) -> Result<ProducerIdAndEpoch, ErrorCode> {
        self.run_operation(|transaction, new_id, step| {
            transaction.end(EndTransactionParams { producer, result, bumps_epoch, connection_number: 5 }, new_id, step)
        })
    }

    fn advance_time(&mut self, ms: u64) {
        self.now_ms += ms;
        self.step(Transaction::expire);
    }

    /// Checks that the last record matches the state in memory, and loads the transactional id again from it.
    fn fail_over(&mut self) {
        let stored =
            self.journal.records.last().unwrap().1.as_deref().map(|value| TransactionMetadata::decode(value).unwrap());
        assert_eq!(stored, self.transaction.metadata);
        self.transaction = Transaction { metadata: stored, ..new_transaction() };
        self.step(|transaction, step| transaction.on_metadata_changed(step));
    }

    fn at_epoch(epoch: i16) -> Self {
        let mut coordinator = Self::new();
        coordinator.transaction.metadata.as_mut().unwrap().producer = producer_at(epoch);
        coordinator
    }
}

#[test]
fn a_retried_end_gets_the_same_response_from_the_next_coordinator_which_resends_the_markers() {
    for (bumps_epoch, next) in [(false, producer_at(0)), (true, producer_at(1))] {
        let mut coordinator = TransactionFixture::new();
        coordinator.add(producer_at(0)).unwrap();
        assert_eq!(coordinator.end(producer_at(0), Commit, bumps_epoch), Ok(next));
        assert!(coordinator.transaction.take_decision(LeaderEpoch(0)).is_some());
        coordinator.fail_over();
        assert_eq!(coordinator.end(producer_at(0), Commit, bumps_epoch), Ok(next));
        assert_eq!(coordinator.end(producer_at(0), Abort, bumps_epoch), Err(InvalidTxnState));
        assert_eq!((coordinator.add(next), coordinator.markers), (Ok(()), vec![(Commit, next.epoch.0)]));
    }
}

#[test]
fn a_new_producer_aborts_what_the_old_one_left_open_and_the_old_one_cannot_come_back() {
    let mut coordinator = TransactionFixture::new();
    coordinator.add(producer_at(0)).unwrap();
    assert_eq!((coordinator.init(None), &coordinator.markers[..]), (Ok(producer_at(2)), &[(Abort, 1)][..]));
    coordinator.add(producer_at(2)).unwrap();
    for old in [producer_at(0), producer_at(1)] {
        assert_eq!([coordinator.init(Some(old)), coordinator.end(old, Abort, true)], [Err(ProducerFenced); 2]);
    }
    assert_eq!(coordinator.end(producer_at(2), Commit, true), Ok(producer_at(3)));
}

#[test]
fn a_timeout_counts_from_the_start_across_a_failover_and_its_producer_can_go_on() {
    let mut coordinator = TransactionFixture::new();
    coordinator.add(producer_at(0)).unwrap();
    coordinator.advance_time(4999);
    coordinator.fail_over();
    coordinator.advance_time(0);
    assert_eq!(coordinator.add(producer_at(0)), Ok(()));
    coordinator.advance_time(1);
    assert_eq!(
        (coordinator.add(producer_at(0)), coordinator.end(producer_at(0), Commit, true)),
        (Err(ProducerFenced), Err(InvalidTxnState))
    );
    assert_eq!(
        [coordinator.end(producer_at(0), Abort, true), coordinator.init(Some(producer_at(0)))],
        [Ok(producer_at(1)); 2]
    );
    assert_eq!(coordinator.markers, [(Abort, 1)]);
}

#[test]
fn a_producer_whose_epochs_are_used_up_gets_a_new_id_however_that_comes_about() {
    let last = producer_at(i16::MAX - 1);
    let new = ProducerIdAndEpoch::new(2, 0);
    assert_eq!(TransactionFixture::at_epoch(last.epoch.0).init(Some(last)), Ok(new));
    for (result, waited_ms) in [(Commit, 0), (Abort, 5000)] {
        let mut coordinator = TransactionFixture::at_epoch(last.epoch.0);
        coordinator.add(last).unwrap();
        coordinator.advance_time(waited_ms);
        assert_eq!(coordinator.end(last, result, true), Ok(new));
        coordinator.fail_over();
        assert_eq!((coordinator.end(last, result, true), coordinator.add(new)), (Ok(new), Ok(())));
        assert_eq!(coordinator.markers, [(result, i16::MAX)]);
    }
}

#[test]
fn an_end_from_an_older_connection_is_accepted_only_when_it_is_retried() {
    let mut coordinator = TransactionFixture::new();
    coordinator.add(producer_at(0)).unwrap();
    let end =
        EndTransactionParams { producer: producer_at(0), result: Commit, bumps_epoch: false, connection_number: 4 };
    let mut send_end = || coordinator.run_operation(|transaction, new_id, step| transaction.end(end, new_id, step));
    assert_eq!([send_end(), send_end()], [Err(ConcurrentTransactions), Ok(producer_at(0))]);
}

#[test]
fn nothing_changes_while_the_journal_is_down_and_an_idle_id_expires_once_it_is_back() {
    let mut coordinator = TransactionFixture::new();
    coordinator.journal.is_down = true;
    assert_eq!(
        (coordinator.add(producer_at(0)), coordinator.init(None)),
        (Err(CoordinatorNotAvailable), Err(CoordinatorNotAvailable))
    );
    coordinator.advance_time(WEEK_MS);
    coordinator.fail_over();
    coordinator.journal.is_down = false;
    coordinator.advance_time(0);
    coordinator.fail_over();
    assert_eq!(coordinator.add(producer_at(0)), Err(InvalidProducerIdMapping));
}

#[test]
fn an_init_that_was_overtaken_while_it_waited_fences_nobody() {
    let mut coordinator = TransactionFixture::new();
    let abandoned = InitProducerParams { expected_producer: None, timeout_ms: TIMEOUT_MS, number: 0 };
    assert_eq!(
        coordinator.run_operation(|transaction, new_id, step| transaction.init_producer_id(abandoned, new_id, step)),
        Err(ConcurrentTransactions)
    );
    assert_eq!(coordinator.add(producer_at(0)), Ok(()));
}

#[test]
fn a_completion_is_stored_only_if_no_transaction_follows_at_once() {
    let mut coordinator = TransactionFixture::new();
    for epoch in 0..2 {
        coordinator.add(producer_at(epoch)).and(coordinator.end(producer_at(epoch), Commit, true)).unwrap();
        coordinator.write_markers();
    }
    assert_eq!(coordinator.journal.records.len(), 5);
    coordinator.advance_time(200);
    coordinator.fail_over();
    assert!(coordinator.journal.records.len() == 6 && coordinator.transaction.take_decision(LeaderEpoch(1)).is_none());
}
