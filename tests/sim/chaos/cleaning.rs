//! The clients of a compacted topic, and of one whose records are deleted.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use floodmark_client::{Client, NewRecord, NewTopic, Producer, ProducerOptions, StartAt};
use floodmark_wire::text;
use kafka_protocol::messages::DeleteRecordsRequest;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use tokio::time::sleep;

use crate::cluster::Dialer;
use crate::{Cluster, World, eventually};

pub const TABLE: &str = "table";
pub const STREAM: &str = "stream";
const KEYS: u64 = 24;

pub struct Cleaning {
    world: Arc<World>,
    client: Client,
    dialer: Dialer,
    /// The value of each key that has one, as far as that has been acknowledged.
    table: RefCell<BTreeMap<Vec<u8>, Vec<u8>>>,
    /// The one key whose last write may or may not have happened.
    unsettled_key: RefCell<Vec<u8>>,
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
        topic(TABLE, &[&compacted[..], &[("segment.ms", "700")]].concat()),
        topic(STREAM, &[("retention.ms", "1500"), ("segment.ms", "700")]),
    ]
}

impl Cleaning {
    pub fn new(cluster: &Cluster) -> Self {
        let (table, unsettled_key, deleted_before) = Default::default();
        Self {
            world: cluster.world.clone(),
            client: cluster.client(),
            dialer: cluster.dialer(),
            table,
            unsettled_key,
            deleted_before,
        }
    }

    pub async fn run(&self) -> Infallible {
        tokio::join!(biased; self.update_table(), self.write_and_delete()).0
    }

    async fn producer(&self, topic: &str) -> Producer {
        let start = async || Producer::new(self.client.clone(), topic, ProducerOptions::default()).await.ok();
        eventually("the producer has started", start).await
    }

    /// Low keys change often and high ones seldom, so that some tombstones are the last word for long.
    async fn update_table(&self) -> Infallible {
        let mut producer = self.producer(TABLE).await;
        loop {
            sleep(self.world.random_millis(0..150)).await;
            let key = self.world.random(0..self.world.random(1..KEYS + 1)).to_string().into_bytes();
            let value = (self.world.random(0..3) > 0).then(|| self.world.random(0..1_000_000).to_string().into_bytes());
            self.unsettled_key.replace(key.clone());
            for value in [Some(&b"passing"[..]), value.as_deref()] {
                producer.push(NewRecord { key: Some(&key), value, ..NewRecord::default() });
            }
            producer.flush().await.unwrap();
            let mut table = self.table.borrow_mut();
            table.remove(&key);
            table.extend(value.map(|value| (key, value)));
        }
    }

    async fn write_and_delete(&self) -> Infallible {
        let (mut producer, mut next) = (self.producer(STREAM).await, 0);
        loop {
            // Now and then for long enough that all of the log expires.
            sleep(self.world.random_millis(0..if self.world.random(0..30) == 0 { 5000 } else { 200 })).await;
            (0..2).for_each(|_| producer.push(NewRecord { value: Some(b"brief"), ..NewRecord::default() }));
            assert_eq!(producer.flush().await.unwrap()[0].offset, Some(next), "a record was lost or repeated");
            next += 2;
            if self.world.random(0..4) == 0 {
                self.delete_before(next - self.world.random(0..3) as i64).await;
            }
        }
    }

    async fn delete_before(&self, offset: i64) {
        let partitions = vec![DeleteRecordsPartition::default().with_offset(offset)];
        let topics = vec![DeleteRecordsTopic::default().with_name(text(STREAM)).with_partitions(partitions)];
        let reply =
            self.dialer.call(self.dialer.any_node(), &DeleteRecordsRequest::default().with_topics(topics), 2).await;
        if reply.is_some_and(|reply| reply.topics[0].partitions[0].error_code == 0) {
            self.deleted_before.set(offset);
        }
    }

    /// For once every replica is in sync.
    pub async fn check(&self, cluster: &Cluster) {
        let (unsettled, mut expected) = (self.unsettled_key.take(), self.table.take());
        expected.remove(&unsettled);
        for id in &self.client.topic(TABLE).await.unwrap().partitions[&0].replicas {
            let last = BTreeMap::from_iter(
                cluster.stored(id.0, "table-0").into_iter().map(|(_, _, key, value)| (key.unwrap(), value)),
            );
            let table =
                last.into_iter().filter_map(|(key, value)| Some((key, value?))).filter(|(key, _)| *key != unsettled);
            assert_eq!(BTreeMap::from_iter(table), expected, "the table on node {id} is wrong");
        }
        let start = self.client.offsets(STREAM, &[0], StartAt::Earliest).await.unwrap()[&0];
        assert!(start >= self.deleted_before.get(), "deleted records are back, from offset {start}");
    }
}
