//! Transactions over the two partitions of a compacted topic and a group's offset, which commit, abort, or are left open.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;

use floodmark_client::{Client, Consumer, NewTopic, StartAt};
use floodmark_wire::ErrorCode;
use floodmark_wire::records::TransactionResult;
use futures_util::future::join_all;
use tokio::time::sleep;

use crate::{Cluster, TransactionProtocol, TransactionalProducer, World, eventually};

pub const TOPIC: &str = "accounts";
const PARTITIONS: [i32; 2] = [0, 1];
const TIMEOUT_MS: i32 = 4000;

/// A transactional id, and a number that rises with each of its transactions.
type TransactionName = (String, i64);

pub struct TransactionWorkload {
    world: Arc<World>,
    reader: Client,
    producers: RefCell<Vec<TransactionalProducer>>,
    /// `None` for one whose commit was asked for and failed, which says nothing.
    results: RefCell<BTreeMap<TransactionName, Option<TransactionResult>>>,
    consumed: RefCell<BTreeSet<(TransactionName, i32)>>,
    is_winding_down: Cell<bool>,
}

pub fn topic() -> NewTopic {
    NewTopic { name: TOPIC.to_owned(), partitions: Some(2), ..super::cleanup::topics()[0].clone() }
}

impl TransactionWorkload {
    pub fn new(cluster: &Cluster) -> Self {
        let producer = |(id, protocol)| TransactionalProducer::new(cluster, id, TOPIC, protocol);
        let producers = [("older", TransactionProtocol::V1), ("newer", TransactionProtocol::V2)].map(producer);
        let (verdicts, shown, is_over) = Default::default();
        let (world, reader, producers) =
            (cluster.world.clone(), cluster.read_committed_client(), RefCell::new(producers.into()));
        Self { world, reader, producers, results: verdicts, consumed: shown, is_winding_down: is_over }
    }

    /// Each producer goes on until a transaction that began after this has committed.
    pub fn wind_down(&self) {
        self.is_winding_down.set(true);
    }

    pub async fn run(&self) {
        let mut producers = self.producers.take();
        tokio::select! {
            biased;
            _ = join_all(producers.iter_mut().map(|producer| self.run_producer(producer))) => {}
            never = self.run_consumer() => match never {},
        }
        self.producers.replace(producers);
    }

    async fn run_producer(&self, producer: &mut TransactionalProducer) {
        producer.timeout_ms = TIMEOUT_MS;
        producer.init().await;
        let mut number = 0;
        loop {
            let (name, is_last) = ((producer.transactional_id.clone(), number), self.is_winding_down.get());
            self.results.borrow_mut().insert(name.clone(), Some(TransactionResult::Abort));
            match self.run_transaction(producer, &name).await {
                Ok(Some(TransactionResult::Commit)) if is_last => break,
                Ok(Some(_)) => {}
                Ok(None) | Err(_) => producer.init().await,
            }
            sleep(self.world.random_millis(0..2) * self.world.random(0..400) as u32).await;
            number += 1;
        }
        // Ahead of the marker this joins the last transaction. If it opened another, nothing would ever end that.
        if producer.protocol == TransactionProtocol::V1 {
            let late = producer.next_batch(0, &[&format!("{}/{number}", producer.transactional_id)]);
            let _refused = producer.send(&late).await;
        }
    }

    /// `None` if the producer is to die.
    async fn run_transaction(
        &self,
        producer: &mut TransactionalProducer,
        name: &TransactionName,
    ) -> Result<Option<TransactionResult>, ErrorCode> {
        let word = format!("{}/{}", name.0, name.1);
        for index in PARTITIONS {
            producer.write(index, &[&word, &format!("last={word}")]).await?;
        }
        producer.commit_offset(name.1).await?;
        sleep(self.world.random_millis(0..200)).await;
        match self.world.random(0..24) {
            0 => Ok(None),
            1 => {
                sleep(self.world.random_millis(3000..5000)).await;
                Ok(None)
            }
            2 | 3 => {
                let late = producer.next_batch(0, &[&word]);
                producer.end_transaction(TransactionResult::Abort).await?;
                producer.send(&late).await.map(|_| None)
            }
            4..9 => producer.end_transaction(TransactionResult::Abort).await.map(|()| Some(TransactionResult::Abort)),
            _ => {
                self.results.borrow_mut().insert(name.clone(), None);
                producer.end_transaction(TransactionResult::Commit).await?;
                self.results.borrow_mut().insert(name.clone(), Some(TransactionResult::Commit));
                Ok(Some(TransactionResult::Commit))
            }
        }
    }

    async fn run_consumer(&self) -> Infallible {
        let start = async || Consumer::new(self.reader.clone(), TOPIC, None, StartAt::Earliest).await.ok();
        let mut consumer = eventually("the consumer has started", start).await;
        // So that fetches end between a transaction's records and its marker.
        consumer.max_fetch_bytes = 1;
        loop {
            let polled = self.poll(&mut consumer).await;
            self.consumed.borrow_mut().extend(polled);
        }
    }

    async fn poll(&self, consumer: &mut Consumer) -> Vec<(TransactionName, i32)> {
        let (records, verdicts) = (consumer.poll().await.unwrap(), self.results.borrow());
        let names = records.into_iter().map(|record| {
            let (id, number) = str::from_utf8(record.value.as_ref().unwrap()).unwrap().split_once('/').unwrap();
            let name = (id.to_owned(), number.parse().unwrap());
            assert_ne!(
                verdicts[&name],
                Some(TransactionResult::Abort),
                "an aborted read: {name:?} in partition {}",
                record.partition
            );
            (name, record.partition)
        });
        names.collect()
    }

    /// For once the cluster has healed and the producers have ended. Returns how many transactions committed.
    pub async fn check(&self, cluster: &Cluster) -> usize {
        let settled = async || {
            let stable = self.reader.resolve_offsets(TOPIC, &PARTITIONS, StartAt::Latest).await.unwrap();
            (cluster.client().resolve_offsets(TOPIC, &PARTITIONS, StartAt::Latest).await.unwrap() == stable)
                .then_some(stable)
        };
        let ends = eventually("no partition is stuck", settled).await;
        let (mut consumer, mut kept) =
            (Consumer::new(self.reader.clone(), TOPIC, None, StartAt::Earliest).await.unwrap(), BTreeSet::new());
        while consumer.positions().iter().any(|(index, next)| *next < ends[index]) {
            kept.extend(self.poll(&mut consumer).await);
        }
        assert_eq!(self.consumed.borrow().difference(&kept).next(), None, "a record is gone that was shown");
        let mut committed = BTreeSet::new();
        for (name, verdict) in self.results.take() {
            let [first, second] = PARTITIONS.map(|index| kept.contains(&(name.clone(), index)));
            assert_eq!(first, second, "a torn transaction: {name:?}");
            assert!(first || verdict != Some(TransactionResult::Commit), "a committed transaction is gone: {name:?}");
            committed.extend(first.then_some(name));
        }
        for mut producer in self.producers.take() {
            let offset = eventually("no group is stuck", async || producer.stable_offset().await.ok()).await;
            let last =
                committed.iter().rfind(|(id, _)| *id == producer.transactional_id).map_or(-1, |&(_, number)| number);
            assert_eq!(offset, last, "a torn transaction: the offset of {}", producer.transactional_id);
        }
        committed.len()
    }
}
