//! One run of random faults under load, and the checks at its end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use floodmark_client::{
    Client, Consumer, GroupConsumer, NewRecord, NewTopic, Partitioner, Producer, ProducerOptions, StartAt,
};
use tokio::time::sleep;

use crate::{BROKER_PORT, CONTROLLER_PORT, Cluster, World, eventually};

const TOPIC: &str = "chaos";
const PARTITIONS: i32 = 3;
const NODES: [i32; 3] = [1, 2, 3];
const FAULTS: usize = 10;

/// The value at each partition and offset.
type History = BTreeMap<(i32, i64), Bytes>;

/// Evidence that a run did what it was meant to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChaosReport {
    pub acknowledged: usize,
    pub leader_changes: i32,
}

/// Writes and reads through random faults, heals the cluster, and panics unless every promise was kept.
pub async fn chaos(world: Arc<World>) -> ChaosReport {
    let settings = [
        ("replica.lag.time.max.ms", "2000"),
        ("metadata.log.max.record.bytes.between.snapshots", "3000"),
        ("log.roll.ms", "3000"),
        ("log.index.interval.bytes", "300"),
    ];
    let mut cluster = Cluster::started(&world, 3, &settings).await;
    let client = cluster.client();
    client
        .create_topic(&NewTopic { name: TOPIC.to_owned(), partitions: Some(PARTITIONS), ..NewTopic::default() })
        .await
        .unwrap();
    eventually("the topic is known", async || client.topic(TOPIC).await.ok()).await;

    let is_over = AtomicBool::new(false);
    let writers = futures_util::future::join_all(
        (0..PARTITIONS).map(|partition| write(cluster.client(), partition, &world, &is_over)),
    );
    let (reader, mut shown) = (cluster.client(), History::new());
    let acknowledged = tokio::select! {
        biased;
        (acknowledged, ()) = async { tokio::join!(biased; writers, inject_faults(&mut cluster, &is_over)) } => acknowledged,
        () = read_in_group(reader, &mut shown) => unreachable!(),
    };
    let acknowledged: History = acknowledged.into_iter().flatten().collect();

    let is_in_sync = |topic: &floodmark_client::TopicInfo| {
        topic.partitions.values().all(|partition| partition.in_sync_replicas.len() == NODES.len())
    };
    let topic =
        eventually("every replica is in sync", async || client.topic(TOPIC).await.ok().filter(is_in_sync)).await;
    let log = read_all(&client).await;
    for (place, value) in acknowledged.iter().chain(&shown) {
        assert_eq!(log.get(place), Some(value), "partition and offset {place:?} was acknowledged or shown");
    }
    assert_eq!(log.values().collect::<BTreeSet<_>>().len(), log.len(), "a record was written twice");
    for partition in (0..PARTITIONS).map(|index| format!("{TOPIC}-{index}")) {
        let [one, two, three] = NODES.map(|id| cluster.log_bytes(id, &partition));
        assert!(one == two && two == three, "the replicas of {partition} differ");
    }
    for id in NODES {
        cluster.stop(id).await;
    }
    ChaosReport {
        acknowledged: acknowledged.len(),
        leader_changes: topic.partitions.values().map(|partition| partition.leader_epoch).sum(),
    }
}

async fn inject_faults(cluster: &mut Cluster, is_over: &AtomicBool) {
    // With a min ISR of 2, one machine may lose its page cache or its disk.
    let mut may_lose_data = true;
    for _ in 0..FAULTS {
        sleep(cluster.world.random_millis(100..2000)).await;
        let (id, fault) = (cluster.world.random(1..4) as i32, cluster.world.random(0..10));
        tracing::info!("fault {fault} on node {id}");
        match fault {
            _ if !cluster.is_running(id) => cluster.start(id),
            0 => cluster.stop(id).await,
            1 if std::mem::take(&mut may_lose_data) => cluster.cut_power(id).await,
            2 if std::mem::take(&mut may_lose_data) => {
                cluster.kill(id).await;
                cluster.wipe(id);
            }
            1..=3 => cluster.kill(id).await,
            4 => cluster.pause(id),
            5 => cluster.isolate(id),
            6 => cluster.block(id, id % 3 + 1, BROKER_PORT),
            7 => cluster.block(id, id % 3 + 1, CONTROLLER_PORT),
            8 => cluster.reset_connections(id),
            _ => {
                for id in NODES {
                    if cluster.is_running(id) {
                        cluster.kill(id).await;
                    }
                }
            }
        }
        sleep(cluster.world.random_millis(0..5000)).await;
        if cluster.world.random(0..3) > 0 {
            heal(cluster);
        }
    }
    heal(cluster);
    cluster.until_all_active().await;
    is_over.store(true, Relaxed);
}

fn heal(cluster: &mut Cluster) {
    cluster.heal();
    for id in NODES {
        if !cluster.is_running(id) {
            cluster.start(id);
        }
    }
}

/// Every write must be acknowledged in the end, since the faults all pass.
async fn write(client: Client, partition: i32, world: &World, is_over: &AtomicBool) -> History {
    let options = ProducerOptions { partitioner: Partitioner::Fixed(partition), ..ProducerOptions::default() };
    let (mut producer, mut acknowledged) = (Producer::new(client, TOPIC, options).await.unwrap(), History::new());
    while !is_over.load(Relaxed) {
        let numbers = acknowledged.len()..acknowledged.len() + world.random(1..4) as usize;
        let values: Vec<Bytes> = numbers.map(|number| format!("{partition}/{number}").into()).collect();
        values.iter().for_each(|value| producer.push(NewRecord { value: Some(value), ..NewRecord::default() }));
        let first = producer.flush().await.unwrap()[0].offset.unwrap();
        assert_eq!(first, acknowledged.len() as i64, "partition {partition} has lost or repeated a record");
        acknowledged.extend((first..).map(|offset| (partition, offset)).zip(values));
        sleep(world.random_millis(0..100)).await;
    }
    acknowledged
}

async fn read_in_group(client: Client, shown: &mut History) {
    let mut member = GroupConsumer::new(client, "readers", TOPIC, StartAt::Earliest);
    loop {
        for record in member.poll().await.unwrap() {
            member.mark_done(&record);
            let (place, value) = ((record.partition, record.offset), record.value.unwrap());
            assert!(place.1 == 0 || shown.contains_key(&(place.0, place.1 - 1)), "the group skipped to {place:?}");
            assert_eq!(*shown.entry(place).or_insert(value.clone()), value, "{place:?} was shown with two values");
        }
    }
}

async fn read_all(client: &Client) -> History {
    let ends = client.offsets(TOPIC, &(0..PARTITIONS).collect::<Vec<_>>(), StartAt::Latest).await.unwrap();
    let (mut consumer, mut log) =
        (Consumer::new(client.clone(), TOPIC, None, StartAt::Earliest).await.unwrap(), History::new());
    while *consumer.positions() != ends {
        log.extend(
            consumer
                .poll()
                .await
                .unwrap()
                .into_iter()
                .map(|record| ((record.partition, record.offset), record.value.unwrap())),
        );
    }
    log
}
