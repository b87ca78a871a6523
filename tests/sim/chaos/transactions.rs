//! The transactional workload of a chaos run. Each transaction writes to both partitions of a compacted topic and
//! commits a group offset, and is then committed, aborted or abandoned. A `read_committed` consumer must never see an
//! aborted record, and each transaction must take effect completely or not at all.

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

/// Identifies a transaction: its transactional id, and a number that rises with each transaction of that id.
type TransactionName = (String, i64);

/// One transactional producer for each protocol version, and a `read_committed` consumer.
pub struct TransactionWorkload {
    world: Arc<World>,
    reader: Client,
    producers: RefCell<Vec<TransactionalProducer>>,
    /// The result of each transaction. It is `Abort` until a commit is requested, and `None` (unknown) from then until
    /// the commit succeeds.
    results: RefCell<BTreeMap<TransactionName, Option<TransactionResult>>>,
    /// The transactions that the consumer has seen, each with the partition in which it saw them.
    consumed: RefCell<BTreeSet<(TransactionName, i32)>>,
    is_winding_down: Cell<bool>,
}

/// The workload's topic, which has the settings of the cleanup workload's compacted topic.
pub fn topic() -> NewTopic {
    NewTopic { name: TOPIC.to_owned(), partitions: Some(2), ..super::cleanup::topics()[0].clone() }
}

impl TransactionWorkload {
    pub fn new(cluster: &Cluster) -> Self {
        let producer = |(id, protocol)| TransactionalProducer::new(cluster, id, TOPIC, protocol);
        let producers = [("older", TransactionProtocol::V1), ("newer", TransactionProtocol::V2)].map(producer);
        Self {
            world: cluster.world.clone(),
            reader: cluster.read_committed_client(),
            producers: RefCell::new(producers.into()),
            results: RefCell::default(),
            consumed: RefCell::default(),
            is_winding_down: Cell::new(false),
        }
    }

    /// Tells each producer to stop once it has committed a transaction that began after this call.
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
            let name = (producer.transactional_id.clone(), number);
            let is_last = self.is_winding_down.get();
            self.results.borrow_mut().insert(name.clone(), Some(TransactionResult::Abort));
            match self.run_transaction(producer, &name).await {
                Ok(Some(TransactionResult::Commit)) if is_last => break,
                Ok(Some(_)) => {}
                Ok(None) | Err(_) => producer.init().await,
            }
            // Half of the transactions follow the previous one without a pause.
            sleep(self.world.random_millis(0..2) * self.world.random(0..400) as u32).await;
            number += 1;
        }
        // Send a write after the last commit. If it arrives before the marker, it joins that transaction, and otherwise
        // it must be refused, so either response is fine. If it opened a new transaction, nothing would ever end that,
        // and `check` would find the partition stuck.
        if producer.protocol == TransactionProtocol::V1 {
            let late_write = producer.next_batch(0, &[&format!("{}/{number}", producer.transactional_id)]);
            let _refused = producer.send(&late_write).await;
        }
    }

    /// Runs one transaction, and returns how it ended. `None` means that the producer is to be treated as crashed, and
    /// must be initialized again.
    async fn run_transaction(
        &self,
        producer: &mut TransactionalProducer,
        name: &TransactionName,
    ) -> Result<Option<TransactionResult>, ErrorCode> {
        let value = format!("{}/{}", name.0, name.1);
        for index in PARTITIONS {
            producer.write(index, &[&value, &format!("last={value}")]).await?;
        }
        producer.commit_offset(name.1).await?;
        sleep(self.world.random_millis(0..200)).await;
        match self.world.random(0..24) {
            // Crash with the transaction open.
            0 => Ok(None),
            // Hang for about as long as the transaction timeout, and then crash.
            1 => {
                sleep(self.world.random_millis(3000..5000)).await;
                Ok(None)
            }
            // Abort, with a write that arrives after the abort.
            2 | 3 => {
                let late_write = producer.next_batch(0, &[&value]);
                producer.end_transaction(TransactionResult::Abort).await?;
                producer.send(&late_write).await.map(|_| None)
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
        // Fetch one batch at a time, so that fetches end between a transaction's records and its marker.
        consumer.max_fetch_bytes = 1;
        loop {
            let polled = self.poll(&mut consumer).await;
            self.consumed.borrow_mut().extend(polled);
        }
    }

    /// Polls once, and panics on an aborted record. Returns the transaction and the partition of each record.
    async fn poll(&self, consumer: &mut Consumer) -> Vec<(TransactionName, i32)> {
        let records = consumer.poll().await.unwrap();
        let results = self.results.borrow();
        let names = records.into_iter().map(|record| {
            let (id, number) = str::from_utf8(record.value.as_ref().unwrap()).unwrap().split_once('/').unwrap();
            let name = (id.to_owned(), number.parse().unwrap());
            assert_ne!(
                results[&name],
                Some(TransactionResult::Abort),
                "an aborted read: {name:?} in partition {}",
                record.partition
            );
            (name, record.partition)
        });
        names.collect()
    }

    /// Checks that no transaction is left open, that each took effect completely or not at all, and that nothing
    /// committed or consumed is gone. Returns how many transactions committed. Call this once the cluster has healed
    /// and the producers have stopped.
    pub async fn check(&self, cluster: &Cluster) -> usize {
        let stable_end_offsets = async || {
            let stable = self.reader.resolve_offsets(TOPIC, &PARTITIONS, StartAt::Latest).await.unwrap();
            let high_watermarks = cluster.client().resolve_offsets(TOPIC, &PARTITIONS, StartAt::Latest).await.unwrap();
            (high_watermarks == stable).then_some(stable)
        };
        let ends = eventually("no partition is stuck", stable_end_offsets).await;
        let mut consumer = Consumer::new(self.reader.clone(), TOPIC, None, StartAt::Earliest).await.unwrap();
        let mut in_final_log = BTreeSet::new();
        while consumer.positions().iter().any(|(index, next)| *next < ends[index]) {
            in_final_log.extend(self.poll(&mut consumer).await);
        }
        assert_eq!(self.consumed.borrow().difference(&in_final_log).next(), None, "a consumed record is gone");
        let mut committed = BTreeSet::new();
        for (name, result) in self.results.take() {
            let [is_in_first, is_in_second] = PARTITIONS.map(|index| in_final_log.contains(&(name.clone(), index)));
            assert_eq!(is_in_first, is_in_second, "a torn transaction: {name:?}");
            assert!(
                is_in_first || result != Some(TransactionResult::Commit),
                "a committed transaction is gone: {name:?}"
            );
            if is_in_first {
                committed.insert(name);
            }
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
