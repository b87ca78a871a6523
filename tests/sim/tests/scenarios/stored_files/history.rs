//! A short history of writes that leaves a node with every permanent kind of file, and the records that a consumer must
//! see afterwards.

use std::path::Path;
use std::time::Duration;

use floodmark_client::{ConfigResource, Consumer, ElectionType, NewTopic, StartAt, TopicPartition};
use floodmark_sim::{Cluster, TransactionProtocol, TransactionalProducer, eventually};
use floodmark_wire::records::{BatchBuilder, BatchProducer, Codec, TransactionResult};
use floodmark_wire::{NodeId, PartitionId, ProducerEpoch, ProducerId, text};
use tokio::time::{sleep, timeout};

use super::damage::{FileContents, files_under};
use crate::helpers::*;
use crate::log_cleanup::delete_before;

/// A topic with transactions, an idempotent producer, several leader epochs, and a log start offset that has moved
/// twice.
pub const STREAM_TOPIC: &str = "t";
/// A compacted topic, in which one key's tombstone has been written and then removed.
pub const COMPACTED_TOPIC: &str = "table";
/// The values that a `read_committed` consumer gets from each topic. The history writes capital letters in aborted
/// transactions, and digits in records that are later deleted, so neither may ever be seen.
pub const EXPECTED_VALUES: [(&str, &str); 2] = [(STREAM_TOPIC, "abcdefgh"), (COMPACTED_TOPIC, "kn")];
/// The offset of the record that [`write_retriable`] writes.
pub const RETRIABLE_OFFSET: i64 = 20;

pub const SETTINGS: [(&str, &str); 8] = [
    ("auto.leader.rebalance.enable", "false"),
    ("log.cleaner.backoff.ms", "200"),
    ("log.index.interval.bytes", "0"),
    ("log.retention.check.interval.ms", "500"),
    ("log.roll.ms", "300"),
    ("metadata.log.max.record.bytes.between.snapshots", "600"),
    ("replica.high.watermark.checkpoint.interval.ms", "200"),
    ("transaction.state.log.num.partitions", "1"),
];
/// Long enough for the next write to roll a new segment, and for all earlier writes to be flushed and checkpointed.
const ROLL_TIME: Duration = Duration::from_millis(500);

/// Writes the history, and returns the files of node `id` as they were halfway through it. Node 1 leads at the end.
pub async fn write_history(cluster: &mut Cluster, id: i32) -> FileContents {
    let replicas = cluster.ids();
    create_topic(cluster, &[&replicas]).await;
    let settings = [("cleanup.policy", "compact"), ("max.compaction.lag.ms", "200"), ("delete.retention.ms", "200")];
    let table = NewTopic {
        name: COMPACTED_TOPIC.to_owned(),
        assignment: vec![replicas.iter().copied().map(NodeId).collect()],
        settings: settings.map(|(name, value)| (name.to_owned(), value.to_owned())).into(),
        ..NewTopic::default()
    };
    cluster.client().create_topic(&table).await.unwrap();
    let transactional = &mut TransactionalProducer::new(cluster, "p", STREAM_TOPIC, TransactionProtocol::V2);
    transactional.init().await;
    // A compaction of this topic after the restart would look like the destruction of its batches.
    let never_compact = [("min.compaction.lag.ms", Some("86400000"))];
    cluster.client().alter_settings(ConfigResource::Topic("__transaction_state"), &never_compact).await.unwrap();

    write(cluster, STREAM_TOPIC, "", Some("0")).await;
    write(cluster, COMPACTED_TOPIC, "kept", Some("k")).await;
    write(cluster, COMPACTED_TOPIC, "deleted", Some("1")).await;
    write(cluster, COMPACTED_TOPIC, "changed", Some("2")).await;
    sleep(ROLL_TIME).await;
    write(cluster, STREAM_TOPIC, "", Some("1")).await;
    write(cluster, STREAM_TOPIC, "", Some("a")).await;
    transact(transactional, "W", TransactionResult::Abort).await;
    transact(transactional, "b", TransactionResult::Commit).await;
    delete_before(&mut cluster.connect(1).await, 1).await.unwrap();
    sleep(ROLL_TIME).await;
    write(cluster, STREAM_TOPIC, "", Some("c")).await;
    sleep(ROLL_TIME).await;
    let older = files_under(&*cluster.disk(id), Path::new("/data"));

    begin_new_epoch(cluster).await;
    transact(transactional, "X", TransactionResult::Abort).await;
    write(cluster, COMPACTED_TOPIC, "deleted", None).await;
    write(cluster, COMPACTED_TOPIC, "changed", Some("n")).await;
    delete_before(&mut cluster.connect(1).await, 2).await.unwrap();
    let is_compacted = |&id: &i32| cluster.stored_records(id, "table-0").len() == 2;
    eventually("the tombstone is gone", async || replicas.iter().all(is_compacted).then_some(())).await;
    transact(transactional, "d", TransactionResult::Commit).await;
    transact(transactional, "Y", TransactionResult::Abort).await;
    write(cluster, STREAM_TOPIC, "", Some("e")).await;
    sleep(ROLL_TIME).await;
    // If the node is killed right after the history, these writes lie beyond its last checkpoint.
    write(cluster, STREAM_TOPIC, "", Some("f")).await;
    transact(transactional, "Z", TransactionResult::Abort).await;
    transact(transactional, "g", TransactionResult::Commit).await;
    eventually("the marker is written", async || {
        read_committed(cluster, STREAM_TOPIC).await.filter(|values| values.ends_with('g'))
    })
    .await;
    assert_eq!(write_retriable(cluster).await, Some(RETRIABLE_OFFSET));
    older
}

/// Writes the last record of the stream topic, and returns its offset. Every call sends the same idempotent batch, so
/// later calls must be recognized as retries.
pub async fn write_retriable(cluster: &Cluster) -> Option<i64> {
    let producer = BatchProducer { id: ProducerId(1 << 40), epoch: ProducerEpoch(0), base_sequence: 0 };
    let mut batch = BatchBuilder::default();
    batch.push(cluster.world.wall_clock_ms(), None, Some(b"h"));
    let leader = &mut cluster.connect(leader_of(cluster, STREAM_TOPIC)?).await;
    try_produce(leader, batch.finish(Codec::None, Some(producer)).to_bytes()).await.ok()
}

/// Writes one record with acks=all to the topic's current leader, with retries.
pub async fn write(cluster: &Cluster, topic: &str, key: &str, value: Option<&str>) {
    eventually("the write is acknowledged", async || {
        let mut batch = BatchBuilder::default();
        batch.push(cluster.world.wall_clock_ms(), Some(key.as_bytes()), value.map(str::as_bytes));
        let mut request = produce_request(ACKS_ALL, batch.finish(Codec::None, None).to_bytes());
        request.topic_data[0].name = text(topic);
        let leader = &mut cluster.connect(leader_of(cluster, topic)?).await;
        produced_offset(&leader.call(&request, 9).await.ok()?).ok()
    })
    .await;
}

async fn transact(transactional: &mut TransactionalProducer, value: &str, result: TransactionResult) {
    transactional.write(0, &[value]).await.unwrap();
    transactional.end_transaction(result).await.unwrap();
}

/// Starts a new leader epoch in both topics, and leaves node 1 as their leader.
async fn begin_new_epoch(cluster: &mut Cluster) {
    if cluster.ids().len() == 1 {
        cluster.stop(1).await;
        cluster.start(1);
        cluster.wait_until_all_active().await;
    } else {
        make_leader(cluster, 2).await;
    }
    make_leader(cluster, 1).await;
}

pub fn leader_of(cluster: &Cluster, topic: &str) -> Option<i32> {
    let image = cluster.image();
    Some(image.partition(PartitionId::new(image.topic_named(topic)?.id, 0))?.leader?.0)
}

/// Makes node `id` the preferred replica of both topics, and holds elections until it leads both.
pub async fn make_leader(cluster: &Cluster, id: i32) {
    let others = cluster.ids().into_iter().filter(|&other| other != id);
    let replicas = Vec::from_iter([id].into_iter().chain(others).map(NodeId));
    let reassignments =
        [STREAM_TOPIC, COMPACTED_TOPIC].map(|topic| (TopicPartition::new(topic, 0), Some(replicas.clone())));
    let client = cluster.client_via(&[id]);
    eventually(&format!("node {id} leads"), async || {
        client.alter_reassignments(&reassignments).await.ok()?;
        client.elect_leaders(ElectionType::Preferred, None).await.ok()?;
        for topic in [STREAM_TOPIC, COMPACTED_TOPIC] {
            let metadata = client.fetch_topic_metadata(topic).await.ok()?;
            if metadata.partitions[&0].leader != Some(NodeId(id)) {
                return None;
            }
        }
        Some(())
    })
    .await;
}

/// The values that a `read_committed` consumer gets, or `None` if it cannot reach the end within three seconds. Panics
/// if it gets an aborted or deleted value.
pub async fn read_committed(cluster: &Cluster, topic: &str) -> Option<String> {
    let mut values = String::new();
    let read_to_end = async {
        let end = cluster.client().resolve_offsets(topic, &[0], StartAt::Latest).await.ok()?[&0];
        let mut consumer =
            Consumer::new(cluster.read_committed_client(), topic, Some(&[0]), StartAt::Earliest).await.ok()?;
        while consumer.positions()[&0] < end {
            for record in consumer.poll().await.ok()? {
                values.push_str(str::from_utf8(&record.value.unwrap_or_default()).unwrap());
            }
        }
        Some(())
    };
    let has_ended = timeout(Duration::from_secs(3), read_to_end).await.is_ok_and(|ended| ended.is_some());
    assert!(
        values.chars().all(|value| value.is_ascii_lowercase()),
        "a consumer of {topic} got aborted or deleted records: {values}"
    );
    has_ended.then_some(values)
}
