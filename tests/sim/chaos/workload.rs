//! The clients of a random run. Each checks what it can as it goes.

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

/// A partition and an offset.
type PartitionAndOffset = (i32, i64);

pub struct ProduceConsumeWorkload {
    world: Arc<World>,
    new_client: Box<dyn Fn() -> Client>,
    profile: RunProfile,
    is_winding_down: Cell<bool>,
    pub acknowledged: RefCell<BTreeMap<Bytes, PartitionAndOffset>>,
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

    /// Each writer goes on until a write that began after this has been acknowledged.
    pub fn wind_down(&self) {
        self.is_winding_down.set(true);
    }

    pub async fn run(&self) {
        let readers = async { tokio::join!(biased; self.run_group_consumer(), self.watch_latest_offsets()) };
        tokio::select! {
            biased;
            _ = join_all((0..PARTITIONS).map(|partition| self.run_producer(partition))) => {}
            _ = readers, if !self.profile.allows_data_loss => {}
            () = self.run_admin_client() => {}
        }
    }

    /// Every write must be acknowledged in the end, since the faults all pass.
    async fn run_producer(&self, partition: i32) {
        let options = ProducerOptions { partitioner: Partitioner::Fixed(partition), ..ProducerOptions::default() };
        // A client that has never reached the cluster gives up at once, and the first fault may have killed every node.
        let start = async || Producer::new((self.new_client)(), TOPIC, options).await.ok();
        let (mut producer, mut next) = (eventually("the producer has started", start).await, 0);
        loop {
            let (is_last, numbers) = (self.is_winding_down.get(), next..next + self.world.random(1..4) as i64);
            let values: Vec<Bytes> = numbers.clone().map(|number| format!("{partition}/{number}").into()).collect();
            values
                .iter()
                .for_each(|value| producer.push(ProducerRecord { value: Some(value), ..ProducerRecord::default() }));
            next = numbers.end;
            let first = match producer.flush().await {
                Ok(deliveries) => deliveries[0].offset.unwrap(),
                Err(_) if self.profile.allows_data_loss => continue,
                Err(error) => panic!("a write to partition {partition} has failed: {error}"),
            };
            assert!(
                self.profile.allows_data_loss || first == numbers.start,
                "partition {partition} has lost or repeated a record: {first} is not {}",
                numbers.start
            );
            self.acknowledged_ends.borrow_mut().insert(partition, first + values.len() as i64);
            self.acknowledged.borrow_mut().extend(values.into_iter().zip((first..).map(|offset| (partition, offset))));
            if is_last {
                return;
            }
            sleep(self.world.random_millis(0..100)).await;
        }
    }

    async fn run_group_consumer(&self) {
        let mut member = GroupConsumer::new((self.new_client)(), "readers", TOPIC, StartAt::Earliest);
        loop {
            for record in member.poll().await.unwrap() {
                member.mark_processed(&record);
                let (place, value, mut shown) =
                    ((record.partition, record.offset), record.value.unwrap(), self.consumed.borrow_mut());
                assert!(place.1 == 0 || shown.contains_key(&(place.0, place.1 - 1)), "the group skipped to {place:?}");
                assert_eq!(*shown.entry(place).or_insert(value.clone()), value, "{place:?} was shown with two values");
            }
        }
    }

    /// A new client has no memory of epochs, and so believes whichever node it asks first.
    async fn watch_latest_offsets(&self) {
        loop {
            sleep(self.world.random_millis(100..600)).await;
            let partition = self.world.random(0..PARTITIONS as u64) as i32;
            let (client, known) =
                ((self.new_client)(), self.acknowledged_ends.borrow().get(&partition).copied().unwrap_or(0));
            if let Ok(Ok(ends)) =
                timeout(Duration::from_secs(3), client.resolve_offsets(TOPIC, &[partition], StartAt::Latest)).await
            {
                assert!(
                    ends[&partition] >= known,
                    "the end of partition {partition} went back from {known} to {ends:?}"
                );
            }
        }
    }

    /// Re-creates a topic over and over, and makes other changes that must do no harm. Any of them may fail.
    async fn run_admin_client(&self) {
        let client = (self.new_client)();
        loop {
            sleep(self.world.random_millis(500..5000)).await;
            match self.world.random(0..4) {
                0 => drop(client.elect_leaders(ElectionType::Preferred, None).await),
                // A durable run cuts more power than a topic with any other setting survives.
                1 if !self.profile.is_durable => {
                    let flush_messages = [Some("1"), Some("7"), None][self.world.random(0..3) as usize];
                    drop(
                        client
                            .alter_settings(
                                ConfigResource::Topic(SHORT_LIVED_TOPIC),
                                &[("flush.messages", flush_messages)],
                            )
                            .await,
                    );
                }
                _ => {
                    drop(client.delete_topic(SHORT_LIVED_TOPIC).await);
                    drop(
                        client
                            .create_topic(&NewTopic { name: SHORT_LIVED_TOPIC.to_owned(), ..NewTopic::default() })
                            .await,
                    );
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

pub async fn read_all(client: &Client) -> BTreeMap<PartitionAndOffset, Bytes> {
    let ends = client.resolve_offsets(TOPIC, &Vec::from_iter(0..PARTITIONS), StartAt::Latest).await.unwrap();
    let (mut consumer, mut log) =
        (Consumer::new(client.clone(), TOPIC, None, StartAt::Earliest).await.unwrap(), BTreeMap::new());
    while *consumer.positions() != ends {
        let records = consumer.poll().await.unwrap().into_iter();
        log.extend(records.map(|record| ((record.partition, record.offset), record.value.unwrap())));
    }
    log
}
