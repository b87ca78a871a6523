//! The log cleanup workload of a chaos run. One client updates a compacted topic, and another writes to a topic whose
//! records are removed by retention and DeleteRecords.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use floodmark_client::{Client, NewTopic, Producer, ProducerOptions, ProducerRecord, StartAt};
use floodmark_wire::text;
use kafka_protocol::messages::DeleteRecordsRequest;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use tokio::time::sleep;

use crate::cluster::RawClient;
use crate::{Cluster, World, eventually};

pub const COMPACTED_TOPIC: &str = "table";
pub const EXPIRING_TOPIC: &str = "stream";
const KEY_COUNT: u64 = 24;

/// The workload's two clients, and a record of what the cluster has acknowledged to them.
pub struct CleanupWorkload {
    world: Arc<World>,
    client: Client,
    raw_client: RawClient,
    /// The last acknowledged value of each key in the compacted topic. A deleted key has no entry.
    acknowledged_values: RefCell<BTreeMap<Vec<u8>, Vec<u8>>>,
    /// The key of the latest write, which may or may not have taken effect when the workload is stopped.
    key_in_flight: RefCell<Vec<u8>>,
    /// The offset of the last DeleteRecords request that succeeded.
    deleted_before: Cell<i64>,
}

/// The compacted topic and the expiring topic, both set up to be cleaned within seconds.
pub fn topics() -> [NewTopic; 2] {
    let topic = |name: &str, settings: &[(&str, &str)]| NewTopic {
        name: name.to_owned(),
        settings: settings.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect(),
        ..NewTopic::default()
    };
    let compacted =
        [("cleanup.policy", "compact"), ("min.cleanable.dirty.ratio", "0.1"), ("delete.retention.ms", "500")];
    [
        topic(COMPACTED_TOPIC, &[&compacted[..], &[("segment.ms", "700")]].concat()),
        topic(EXPIRING_TOPIC, &[("retention.ms", "1500"), ("segment.ms", "700")]),
    ]
}

impl CleanupWorkload {
    pub fn new(cluster: &Cluster) -> Self {
        Self {
            world: cluster.world.clone(),
            client: cluster.client(),
            raw_client: cluster.raw_client(),
            acknowledged_values: RefCell::default(),
            key_in_flight: RefCell::default(),
            deleted_before: Cell::new(0),
        }
    }

    pub async fn run(&self) -> Infallible {
        let (never, _) = tokio::join!(biased; self.write_compacted_topic(), self.write_and_delete());
        never
    }

    async fn start_producer(&self, topic: &str) -> Producer {
        let start = async || Producer::new(self.client.clone(), topic, ProducerOptions::default()).await.ok();
        eventually("the producer has started", start).await
    }

    /// Updates and deletes random keys. Low keys change often and high keys seldom, so that some tombstones stay the
    /// last record of their key for a long time.
    async fn write_compacted_topic(&self) -> Infallible {
        let mut producer = self.start_producer(COMPACTED_TOPIC).await;
        loop {
            sleep(self.world.random_millis(0..150)).await;
            let key = self.world.random(0..self.world.random(1..KEY_COUNT + 1)).to_string().into_bytes();
            let value = (self.world.random(0..3) > 0).then(|| self.world.random(0..1_000_000).to_string().into_bytes());
            self.key_in_flight.replace(key.clone());
            for value in [Some(&b"passing"[..]), value.as_deref()] {
                producer.push(ProducerRecord { key: Some(&key), value, ..ProducerRecord::default() });
            }
            producer.flush().await.unwrap();
            let mut values = self.acknowledged_values.borrow_mut();
            values.remove(&key);
            if let Some(value) = value {
                values.insert(key, value);
            }
        }
    }

    /// Writes to the expiring topic, and now and then deletes its records up to about the end.
    async fn write_and_delete(&self) -> Infallible {
        let mut producer = self.start_producer(EXPIRING_TOPIC).await;
        let mut next_offset = 0;
        loop {
            // Now and then, pause for long enough that the whole log expires.
            let max_pause_ms = if self.world.random(0..30) == 0 { 5000 } else { 200 };
            sleep(self.world.random_millis(0..max_pause_ms)).await;
            for _ in 0..2 {
                producer.push(ProducerRecord { value: Some(b"brief"), ..ProducerRecord::default() });
            }
            assert_eq!(producer.flush().await.unwrap()[0].offset, Some(next_offset), "a record was lost or repeated");
            next_offset += 2;
            if self.world.random(0..4) == 0 {
                self.delete_before(next_offset - self.world.random(0..3) as i64).await;
            }
        }
    }

    async fn delete_before(&self, offset: i64) {
        let partitions = vec![DeleteRecordsPartition::default().with_offset(offset)];
        let topics = vec![DeleteRecordsTopic::default().with_name(text(EXPIRING_TOPIC)).with_partitions(partitions)];
        let request = DeleteRecordsRequest::default().with_topics(topics);
        let response = self.raw_client.call(self.raw_client.random_node(), &request, 2).await;
        if response.is_some_and(|response| response.topics[0].partitions[0].error_code == 0) {
            self.deleted_before.set(offset);
        }
    }

    /// Checks that every replica of the compacted topic has the last value of every key and no deleted key, and that no
    /// deleted record of the expiring topic is back. Call this once every replica is in sync.
    pub async fn check(&self, cluster: &Cluster) {
        let key_in_flight = self.key_in_flight.take();
        let mut expected = self.acknowledged_values.take();
        expected.remove(&key_in_flight);
        for id in &self.client.fetch_topic_metadata(COMPACTED_TOPIC).await.unwrap().partitions[&0].replicas {
            let last_values = BTreeMap::from_iter(
                cluster.stored_records(id.0, "table-0").into_iter().map(|(_, _, key, value)| (key.unwrap(), value)),
            );
            let values = last_values
                .into_iter()
                .filter_map(|(key, value)| Some((key, value?)))
                .filter(|(key, _)| *key != key_in_flight);
            assert_eq!(BTreeMap::from_iter(values), expected, "the compacted topic on node {id} is wrong");
        }
        let start = self.client.resolve_offsets(EXPIRING_TOPIC, &[0], StartAt::Earliest).await.unwrap()[&0];
        assert!(start >= self.deleted_before.get(), "deleted records are back, from offset {start}");
    }
}
