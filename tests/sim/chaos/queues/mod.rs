//! The workload of share groups. A producer commits and aborts transactions of keyed records, and two groups work
//! through them under `read_committed`: a plain one, and one with order by key and back-off. Their workers accept,
//! release, reject and renew records, overstay their locks, and drop their connections.

mod history;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;

use floodmark_client::{Client, Consumer, ConsumerRecord, NewTopic, StartAt};
use floodmark_wire::records::TransactionResult;
use floodmark_wire::{ErrorCode, LeaderEpoch, NodeId, PartitionId, TopicId};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use history::{GroupHistory, LOCK_DURATION, Request};

use super::workload::{PARTITIONS, TOPIC};
use crate::cluster::RawClient;
use crate::invariants::InvariantChecker;
use crate::{
    Acknowledge, Cluster, DeliveredRecord, RecordPosition, ShareConsumer, ShareFetched, ShareGroup,
    TransactionProtocol, TransactionalProducer, World, eventually,
};

/// The nodes' settings that let the groups have short locks and a small window.
pub const NODE_SETTINGS: [(&str, &str); 2] =
    [("group.share.min.record.lock.duration.ms", "1"), ("group.share.min.partition.max.record.locks", "1")];
const DEAD_LETTER_TOPIC: &str = "dlq.chaos";
const WORKERS_PER_GROUP: usize = 6;
const KEY_COUNT: u64 = 4;

/// What the groups have done in a run, together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueCounts {
    pub acceptances: usize,
    pub redeliveries: usize,
    pub dead_letters: usize,
}

struct CheckedGroup {
    group: ShareGroup,
    history: RefCell<GroupHistory>,
}

pub struct QueueWorkload {
    world: Arc<World>,
    checker: Arc<InvariantChecker>,
    client: RawClient,
    reader: Client,
    topic_id: TopicId,
    groups: Vec<CheckedGroup>,
    producer: RefCell<Option<TransactionalProducer>>,
    /// The values of the transactions whose commit has been requested. Any other record is open or aborted.
    committable_values: RefCell<BTreeSet<String>>,
    member_count: Cell<usize>,
    is_winding_down: Cell<bool>,
}

impl QueueWorkload {
    /// Creates the dead-letter topic and the groups.
    pub async fn set_up(cluster: &Cluster) -> Self {
        let settings = [("errors.deadletterqueue.group.enable".to_owned(), "true".to_owned())].into();
        let topic = NewTopic { name: DEAD_LETTER_TOPIC.to_owned(), settings, ..NewTopic::default() };
        cluster.client().create_topic(&topic).await.unwrap();
        let lock_ms = LOCK_DURATION.as_millis().to_string();
        let limit = ["8", "2000"][cluster.world.random(0..2) as usize];
        let common = [
            ("share.isolation.level", "read_committed"),
            ("share.record.lock.duration.ms", &lock_ms),
            ("share.delivery.count.limit", "4"),
            ("share.partition.max.record.locks", limit),
            ("errors.deadletterqueue.topic.name", DEAD_LETTER_TOPIC),
            ("errors.deadletterqueue.copy.record.enable", "true"),
        ];
        let ordering = [
            ("floodmark.share.ordering", "key"),
            ("floodmark.share.backoff.ms", "50"),
            ("floodmark.share.max.waiting.records", limit),
        ];
        let mut groups = Vec::new();
        for (id, extra) in [("plain", &[][..]), ("ordered", &ordering[..])] {
            let group = ShareGroup::create(cluster, id, TOPIC, &[&common[..], extra].concat()).await;
            groups.push(CheckedGroup { group, history: GroupHistory::new(!extra.is_empty()).into() });
        }
        Self {
            world: cluster.world.clone(),
            checker: cluster.checker.clone(),
            client: cluster.raw_client(),
            reader: cluster.read_committed_client(),
            topic_id: cluster.image().topic_named(TOPIC).unwrap().id,
            groups,
            producer: Some(TransactionalProducer::new(cluster, "jobs", TOPIC, TransactionProtocol::V2)).into(),
            committable_values: RefCell::default(),
            member_count: Cell::new(0),
            is_winding_down: Cell::new(false),
        }
    }

    /// Tells the producer to stop after one more transaction, and the workers to stop dawdling.
    pub fn wind_down(&self) {
        self.is_winding_down.set(true);
    }

    /// Runs until the producer has stopped and both groups have finished every record.
    pub async fn run(&self) {
        let workers = self.groups.iter().flat_map(|group| (0..WORKERS_PER_GROUP).map(|_| self.run_worker(group)));
        let produce_and_drain = async {
            self.run_producer().await;
            for CheckedGroup { group, .. } in &self.groups {
                let is_drained = async || group.offsets_and_lags().await.iter().all(|&(_, lag)| lag == 0).then_some(());
                eventually("no queue is stuck", is_drained).await;
            }
        };
        tokio::select! {
            biased;
            () = produce_and_drain => {}
            _ = join_all(workers) => {}
        }
    }

    /// Checks that every committed record was accepted, or has a dead letter that carries it.
    pub async fn check(&self) -> QueueCounts {
        let records = self.read_all(TOPIC).await.into_iter();
        let committed = BTreeMap::from_iter(records.map(|record| ((record.partition, record.offset), record.value)));
        let dead_letters = self.read_all(DEAD_LETTER_TOPIC).await;
        let mut counts = QueueCounts { dead_letters: dead_letters.len(), ..QueueCounts::default() };
        for CheckedGroup { group, history } in &self.groups {
            let mut positions = BTreeSet::new();
            for letter in dead_letters.iter().filter(|letter| header(letter, "group") == group.id) {
                let position =
                    (header(letter, "partition").parse().unwrap(), header(letter, "offset").parse().unwrap());
                assert_eq!(Some(&letter.value), committed.get(&position), "a dead letter lacks its record");
                positions.insert(position);
            }
            let history = history.borrow();
            history.check_complete(committed.keys(), &positions);
            counts.acceptances += history.confirmed_acceptances();
            counts.redeliveries += history.redeliveries;
        }
        counts
    }

    async fn run_producer(&self) {
        let mut producer = self.producer.take().unwrap();
        producer.timeout_ms = 4000;
        producer.init().await;
        for number in 0.. {
            let is_last = self.is_winding_down.get();
            match self.run_transaction(&mut producer, number.to_string()).await {
                Ok(()) if is_last => break,
                Ok(()) => sleep(self.world.random_millis(0..400)).await,
                Err(_) => producer.init().await,
            }
        }
        let partitions = Vec::from_iter(0..PARTITIONS);
        let find_ends =
            async |client: &Client| client.resolve_offsets(TOPIC, &partitions, StartAt::Latest).await.unwrap();
        let is_stable = async || {
            (find_ends(&self.reader).await == find_ends(&self.reader.with_read_uncommitted()).await).then_some(())
        };
        eventually("every transaction has ended", is_stable).await;
    }

    async fn run_transaction(&self, producer: &mut TransactionalProducer, value: String) -> Result<(), ErrorCode> {
        for _ in 0..self.world.random(1..3) {
            let record = |_| format!("{}={value}", self.world.random(0..KEY_COUNT));
            let records = Vec::from_iter((0..self.world.random(1..5)).map(record));
            let records = Vec::from_iter(records.iter().map(String::as_str));
            producer.write(self.world.random(0..PARTITIONS as u64) as i32, &records).await?;
        }
        if self.world.random(0..5) == 0 {
            return producer.end_transaction(TransactionResult::Abort).await;
        }
        self.committable_values.borrow_mut().insert(value);
        producer.end_transaction(TransactionResult::Commit).await
    }

    /// Works on one random node after another, each time as a new member.
    async fn run_worker(&self, checked: &CheckedGroup) -> Infallible {
        loop {
            let node = self.client.random_node();
            let member = format!("member-{}", self.member_count.replace(self.member_count.get() + 1));
            if let Some(mut consumer) = checked.group.connect(node, &member).await {
                consumer.is_record_limit = self.world.random(0..2) == 0;
                Worker { workload: self, history: &checked.history, consumer, member, node }.run_session().await;
            }
            sleep(self.world.random_millis(10..100)).await;
        }
    }

    async fn read_all(&self, topic: &str) -> Vec<ConsumerRecord> {
        let mut consumer = Consumer::new(self.reader.clone(), topic, None, StartAt::Earliest).await.unwrap();
        let partitions = Vec::from_iter(consumer.positions().keys().copied());
        let ends = self.reader.resolve_offsets(topic, &partitions, StartAt::Latest).await.unwrap();
        let mut records = Vec::new();
        while consumer.positions().iter().any(|(index, next)| *next < ends[index]) {
            records.extend(consumer.poll().await.unwrap());
        }
        records
    }

    fn leading_epochs(&self, node: i32) -> BTreeMap<i32, LeaderEpoch> {
        let state = self.checker.state.lock();
        let epoch_of = |index| state.leading_epochs.get(&(NodeId(node), PartitionId::new(self.topic_id, index)));
        (0..PARTITIONS).filter_map(|index| Some((index, *epoch_of(index)?))).collect()
    }

    fn newest_epoch(&self, index: i32) -> LeaderEpoch {
        self.checker.state.lock().image.partition(PartitionId::new(self.topic_id, index)).unwrap().leader_epoch
    }
}

/// One member, with its session on one node.
struct Worker<'a> {
    workload: &'a QueueWorkload,
    history: &'a RefCell<GroupHistory>,
    consumer: ShareConsumer,
    member: String,
    node: i32,
}

impl Worker<'_> {
    /// Works until the session fails, the node leads none of the partitions, or the worker chooses to leave.
    async fn run_session(&mut self) -> Option<()> {
        let world = &self.workload.world;
        let mut failed_partitions = BTreeSet::new();
        let mut acknowledgements = BTreeMap::new();
        while failed_partitions.len() < PARTITIONS as usize {
            let fetched = self.send(&acknowledgements, world.random(1..6) as i32).await?;
            failed_partitions.extend(fetched.errors.into_keys());
            let held = fetched.records;
            sleep(world.random_millis(0..40)).await;
            match world.random(0..30) {
                0 | 1 => return None,
                _ if held.is_empty() || self.workload.is_winding_down.get() => {}
                2 => sleep(LOCK_DURATION.mul_f32(1.5)).await,
                3..6 => {
                    sleep(LOCK_DURATION / 2).await;
                    self.send(&for_each(&held, || Acknowledge::Renew), 0).await?;
                    sleep(LOCK_DURATION.mul_f32(0.8)).await;
                }
                _ => {}
            }
            acknowledgements = for_each(&held, || match world.random(0..20) {
                0 => Acknowledge::Reject,
                1..4 => Acknowledge::Release,
                _ => Acknowledge::Accept,
            });
            // The other half of the acknowledgements go with the next fetch.
            if !held.is_empty() && world.random(0..2) == 0 {
                self.send(&std::mem::take(&mut acknowledgements), 0).await?;
            }
        }
        None
    }

    async fn send(
        &mut self,
        acknowledgements: &BTreeMap<RecordPosition, Acknowledge>,
        max_records: i32,
    ) -> Option<ShareFetched> {
        let Self { workload, node, .. } = *self;
        let epochs_at_least = workload.leading_epochs(node);
        let request =
            Request { member: &self.member, node, sent_at: Instant::now(), epochs_at_least, acknowledgements };
        self.history.borrow_mut().on_sent(&request);
        let fetched = self.consumer.fetch(acknowledgements, max_records).await?;
        let mut history = self.history.borrow_mut();
        history.on_response(&request, &fetched.acknowledge_errors);
        for record in &fetched.records {
            assert!(workload.committable_values.borrow().contains(&record.value), "an aborted delivery: {record:?}");
            history.on_delivery(&request, record, workload.newest_epoch(record.position.0));
        }
        Some(fetched)
    }
}

fn for_each(records: &[DeliveredRecord], choose: impl Fn() -> Acknowledge) -> BTreeMap<RecordPosition, Acknowledge> {
    records.iter().map(|record| (record.position, choose())).collect()
}

fn header<'a>(letter: &'a ConsumerRecord, suffix: &str) -> &'a str {
    let name = format!("__dlq.errors.{suffix}");
    let (_, value) = letter.headers.iter().find(|(known, _)| *known == name).unwrap();
    str::from_utf8(value.as_ref().unwrap()).unwrap()
}
