//! The main workload of a chaos run: an idempotent producer for each partition, a consumer in a classic group, a
//! watcher of the latest offsets, and an admin client. Each client checks what it can while it runs.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_client::{
    Client, ConfigResource, Consumer, ElectionType, GroupConsumer, NewTopic, Partitioner, Producer, ProducerOptions,
    ProducerRecord, StartAt,
};
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::RunProfile;
use crate::{Cluster, World, eventually};

pub const TOPIC: &str = "chaos";
pub const PARTITIONS: i32 = 3;
const SHORT_LIVED_TOPIC: &str = "passing";

/// A partition index and an offset.
type PartitionAndOffset = (i32, i64);

/// The workload's clients, and a record of what the cluster has told them. Every record has a unique value.
pub struct ProduceConsumeWorkload {
    world: Arc<World>,
    new_client: Box<dyn Fn() -> Client>,
    profile: RunProfile,
    is_winding_down: Cell<bool>,
    /// Where each acknowledged value was written.
    pub acknowledged: RefCell<BTreeMap<Bytes, PartitionAndOffset>>,
    /// The value that the consumer got at each offset.
    pub consumed: RefCell<BTreeMap<PartitionAndOffset, Bytes>>,
    /// One past the last acknowledged offset of each partition.
    acknowledged_ends: RefCell<BTreeMap<i32, i64>>,
}

impl ProduceConsumeWorkload {
    pub fn new(cluster: &Cluster, profile: RunProfile) -> Self {
        Self {
            world: cluster.world.clone(),
            new_client: cluster.client_factory(),
            profile,
            is_winding_down: Cell::new(false),
            acknowledged: RefCell::default(),
            consumed: RefCell::default(),
            acknowledged_ends: RefCell::default(),
        }
    }

    /// Tells each producer to stop once a write that began after this call has been acknowledged.
    pub fn wind_down(&self) {
        self.is_winding_down.set(true);
    }

    /// Runs all the clients until the producers have stopped.
    pub async fn run(&self) {
        let readers = async { tokio::join!(biased; self.run_group_consumer(), self.watch_latest_offsets()) };
        tokio::select! {
            biased;
            _ = join_all((0..PARTITIONS).map(|partition| self.run_producer(partition))) => {}
            _ = readers, if !self.profile.allows_data_loss => {}
            () = self.run_admin_client() => {}
        }
    }

    /// Writes consecutive numbers to one partition. Unless data loss is allowed, every write must be acknowledged in
    /// the end, since every fault is healed, and each number must get the offset that equals it.
    async fn run_producer(&self, partition: i32) {
        let options = ProducerOptions { partitioner: Partitioner::Fixed(partition), ..ProducerOptions::default() };
        // Retry, because a client that has never reached the cluster gives up at once, and the first fault may have
        // killed every node.
        let start = async || Producer::new((self.new_client)(), TOPIC, options).await.ok();
        let mut producer = eventually("the producer has started", start).await;
        let mut next_number = 0;
        loop {
            let is_last = self.is_winding_down.get();
            let numbers = next_number..next_number + self.world.random(1..4) as i64;
            let values: Vec<Bytes> = numbers.clone().map(|number| format!("{partition}/{number}").into()).collect();
            for value in &values {
                producer.push(ProducerRecord { value: Some(value), ..ProducerRecord::default() });
            }
            next_number = numbers.end;
            let base_offset = match producer.flush().await {
                Ok(deliveries) => deliveries[0].offset.unwrap(),
                Err(_) if self.profile.allows_data_loss => continue,
                Err(error) => panic!("a write to partition {partition} has failed: {error}"),
            };
            assert!(
                self.profile.allows_data_loss || base_offset == numbers.start,
                "partition {partition} has lost or repeated a record: {base_offset} is not {}",
                numbers.start
            );
            self.acknowledged_ends.borrow_mut().insert(partition, base_offset + values.len() as i64);
            self.acknowledged
                .borrow_mut()
                .extend(values.into_iter().zip((base_offset..).map(|offset| (partition, offset))));
            if is_last {
                return;
            }
            sleep(self.world.random_millis(0..100)).await;
        }
    }

    /// Checks that the group skips no offset, and that an offset which is consumed again has the same value.
    async fn run_group_consumer(&self) {
        let mut member = GroupConsumer::new((self.new_client)(), "readers", TOPIC, StartAt::Earliest);
        loop {
            for record in member.poll().await.unwrap() {
                member.mark_processed(&record);
                let position = (record.partition, record.offset);
                let value = record.value.unwrap();
                let mut consumed = self.consumed.borrow_mut();
                let follows_previous =
                    record.offset == 0 || consumed.contains_key(&(record.partition, record.offset - 1));
                assert!(follows_previous, "the group skipped to {position:?}");
                assert_eq!(
                    *consumed.entry(position).or_insert(value.clone()),
                    value,
                    "{position:?} was consumed with two values"
                );
            }
        }
    }

    /// Checks that a partition's latest offset is never below an acknowledged record. Each check uses a new client,
    /// which has seen no leader epoch and so believes whichever node it asks first, even a stale leader.
    async fn watch_latest_offsets(&self) {
        loop {
            sleep(self.world.random_millis(100..600)).await;
            let partition = self.world.random(0..PARTITIONS as u64) as i32;
            let client = (self.new_client)();
            let acknowledged_end = self.acknowledged_ends.borrow().get(&partition).copied().unwrap_or(0);
            if let Ok(Ok(ends)) =
                timeout(Duration::from_secs(3), client.resolve_offsets(TOPIC, &[partition], StartAt::Latest)).await
            {
                assert!(
                    ends[&partition] >= acknowledged_end,
                    "the end of partition {partition} went back from {acknowledged_end} to {ends:?}"
                );
            }
        }
    }

    /// Deletes and re-creates a topic over and over, and makes other changes that must do no harm. The results are
    /// ignored, because under faults any request may fail.
    async fn run_admin_client(&self) {
        let client = (self.new_client)();
        loop {
            sleep(self.world.random_millis(500..5000)).await;
            match self.world.random(0..4) {
                0 => drop(client.elect_leaders(ElectionType::Preferred, None).await),
                // A durable run cuts the power of more machines than a topic with other flush settings would survive.
                1 if !self.profile.is_durable => {
                    let flush_messages = [Some("1"), Some("7"), None][self.world.random(0..3) as usize];
                    let topic = ConfigResource::Topic(SHORT_LIVED_TOPIC);
                    drop(client.alter_settings(topic, &[("flush.messages", flush_messages)]).await);
                }
                _ => {
                    drop(client.delete_topic(SHORT_LIVED_TOPIC).await);
                    let topic = NewTopic { name: SHORT_LIVED_TOPIC.to_owned(), ..NewTopic::default() };
                    drop(client.create_topic(&topic).await);
                }
            }
            if let Ok(mut producer) = Producer::new(client.clone(), SHORT_LIVED_TOPIC, ProducerOptions::default()).await
            {
                producer.push(ProducerRecord { value: Some(b"passing"), ..ProducerRecord::default() });
                drop(timeout(Duration::from_secs(3), producer.flush()).await);
            }
        }
    }
}

/// Reads every record of the workload's topic.
pub async fn read_all(client: &Client) -> BTreeMap<PartitionAndOffset, Bytes> {
    let ends = client.resolve_offsets(TOPIC, &Vec::from_iter(0..PARTITIONS), StartAt::Latest).await.unwrap();
    let mut consumer = Consumer::new(client.clone(), TOPIC, None, StartAt::Earliest).await.unwrap();
    let mut log = BTreeMap::new();
    while *consumer.positions() != ends {
        let records = consumer.poll().await.unwrap().into_iter();
        log.extend(records.map(|record| ((record.partition, record.offset), record.value.unwrap())));
    }
    log
}
