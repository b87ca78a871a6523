//! The clients of a compacted topic, and of one whose records are deleted.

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

pub struct CleanupWorkload {
    world: Arc<World>,
    client: Client,
    raw_client: RawClient,
    /// The value of each key that has one, as far as that has been acknowledged.
    acknowledged_values: RefCell<BTreeMap<Vec<u8>, Vec<u8>>>,
    /// The one key whose last write may or may not have happened.
    key_in_flight: RefCell<Vec<u8>>,
    deleted_before: Cell<i64>,
}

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
        let (table, unsettled_key, deleted_before) = Default::default();
        Self {
            world: cluster.world.clone(),
            client: cluster.client(),
            raw_client: cluster.raw_client(),
            acknowledged_values: table,
            key_in_flight: unsettled_key,
            deleted_before,
        }
    }

    pub async fn run(&self) -> Infallible {
        tokio::join!(biased; self.write_compacted_topic(), self.write_and_delete()).0
    }

    async fn start_producer(&self, topic: &str) -> Producer {
        let start = async || Producer::new(self.client.clone(), topic, ProducerOptions::default()).await.ok();
        eventually("the producer has started", start).await
    }

    /// Low keys change often and high ones seldom, so that some tombstones are the last word for long.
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
            let mut table = self.acknowledged_values.borrow_mut();
            table.remove(&key);
            table.extend(value.map(|value| (key, value)));
        }
    }

    async fn write_and_delete(&self) -> Infallible {
        let (mut producer, mut next) = (self.start_producer(EXPIRING_TOPIC).await, 0);
        loop {
            // Now and then for long enough that all of the log expires.
            sleep(self.world.random_millis(0..if self.world.random(0..30) == 0 { 5000 } else { 200 })).await;
            (0..2).for_each(|_| producer.push(ProducerRecord { value: Some(b"brief"), ..ProducerRecord::default() }));
            assert_eq!(producer.flush().await.unwrap()[0].offset, Some(next), "a record was lost or repeated");
            next += 2;
            if self.world.random(0..4) == 0 {
                self.delete_before(next - self.world.random(0..3) as i64).await;
            }
        }
    }

    async fn delete_before(&self, offset: i64) {
        let partitions = vec![DeleteRecordsPartition::default().with_offset(offset)];
        let topics = vec![DeleteRecordsTopic::default().with_name(text(EXPIRING_TOPIC)).with_partitions(partitions)];
        let reply = self
            .raw_client
            .call(self.raw_client.random_node(), &DeleteRecordsRequest::default().with_topics(topics), 2)
            .await;
        if reply.is_some_and(|reply| reply.topics[0].partitions[0].error_code == 0) {
            self.deleted_before.set(offset);
        }
    }

    /// For once every replica is in sync.
    pub async fn check(&self, cluster: &Cluster) {
        let (unsettled, mut expected) = (self.key_in_flight.take(), self.acknowledged_values.take());
        expected.remove(&unsettled);
        for id in &self.client.fetch_topic_metadata(COMPACTED_TOPIC).await.unwrap().partitions[&0].replicas {
            let last = BTreeMap::from_iter(
                cluster.stored_records(id.0, "table-0").into_iter().map(|(_, _, key, value)| (key.unwrap(), value)),
            );
            let table =
                last.into_iter().filter_map(|(key, value)| Some((key, value?))).filter(|(key, _)| *key != unsettled);
            assert_eq!(BTreeMap::from_iter(table), expected, "the table on node {id} is wrong");
        }
        let start = self.client.resolve_offsets(EXPIRING_TOPIC, &[0], StartAt::Earliest).await.unwrap()[&0];
        assert!(start >= self.deleted_before.get(), "deleted records are back, from offset {start}");
    }
}
