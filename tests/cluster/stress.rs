//! Looks for races between threads, which the single-threaded simulator cannot find. Appends, flushes, reads,
//! truncations and deletions all run at once, while leadership moves between nodes. `STRESS_ROUNDS=200` makes the test
//! run longer.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use floodmark_client::{
    Client, ClientOptions, ConfigResource, Consumer, ElectionType, NewTopic, Producer, ProducerOptions, ProducerRecord,
    StartAt,
};
use rdkafka::producer::{BaseRecord, Producer as _};
use rustix::process::Signal;
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::harness::{Cluster, Process, WAIT_TIMEOUT, eventually, floodmark, send_signal, wait_until};
use crate::librdkafka::{PartitionAndOffset, flush_and_list_offsets, idempotent_producer};

const TOPICS: [&str; 2] = ["plain", "durable"];
const PARTITIONS: i32 = 6;
const MAX_IN_FLIGHT: i32 = 2000;
/// How many records each topic must acknowledge while a killed or stopped node is down.
const RECORDS_PER_ROUND: usize = 1000;

fn record_value(number: usize) -> String {
    format!("{number:0100}")
}

#[test]
fn no_record_is_lost_repeated_or_changed_while_everything_happens_at_once() {
    let rounds: usize = std::env::var("STRESS_ROUNDS").map_or(6, |rounds| rounds.parse().unwrap());
    let settings = ["log.roll.ms=300", "replica.high.watermark.checkpoint.interval.ms=50"];
    let mut cluster = Cluster::start(3, &settings);
    cluster.create_topic(TOPICS[0], &format!("--partitions {PARTITIONS} --config write.caching=true"));
    cluster.create_topic(TOPICS[1], &format!("--partitions {PARTITIONS}"));
    // Restart each node as a child of this test, so that the test can signal it and see its exit status.
    let mut nodes = BTreeMap::new();
    for id in 1..=3 {
        cluster.kill_node(id);
        nodes.insert(id, cluster.restart_node(id));
    }
    let cluster = &cluster;
    let is_over = &AtomicBool::new(false);
    let acknowledged = &TOPICS.map(|_| AtomicUsize::new(0));

    thread::scope(|scope| {
        let _stop_threads_on_panic = OnDrop(|| is_over.store(true, SeqCst));
        let writers = [0, 1].map(|index| {
            scope.spawn(move || produce_until_over(cluster, TOPICS[index], &acknowledged[index], is_over))
        });
        let readers = TOPICS
            .map(|topic| scope.spawn(move || TopicReader::new(cluster, topic).read_until(|_| is_over.load(SeqCst))));
        scope.spawn(|| run_admin_operations(cluster, is_over));
        for (round, id) in (1..=3).cycle().take(rounds).enumerate() {
            let goals = acknowledged.each_ref().map(|count| count.load(SeqCst) + RECORDS_PER_ROUND);
            let wait_for_progress = || {
                wait_until("both topics acknowledge more records", || {
                    acknowledged.iter().zip(goals).all(|(count, goal)| count.load(SeqCst) >= goal)
                })
            };
            // Adding `round / 3` shifts the faults against the nodes, so that each node meets each kind in time.
            inject_fault(cluster, nodes.get_mut(&id).unwrap(), id, round + round / 3, wait_for_progress);
        }
        is_over.store(true, SeqCst);

        for ((topic, writer), reader) in TOPICS.into_iter().zip(writers).zip(readers) {
            let written = writer.join().unwrap();
            let read = reader.join().unwrap().read_until(|read| read.len() >= written.len()).records;
            assert!(read == written, "{topic}: {} records were acknowledged, and {} read", written.len(), read.len());
            cluster.wait_until_in_sync(topic);
            for partition in (0..PARTITIONS).map(|index| format!("{topic}-{index}")) {
                assert!(
                    (2..=3).all(|id| cluster.segment_bytes(id, &partition) == cluster.segment_bytes(1, &partition)),
                    "{partition}"
                );
            }
        }
    });
    for node in nodes.values_mut() {
        node.stop();
    }
}

/// Kills, stops or freezes a node, depending on `kind`, and then brings it back. A killed or stopped node stays down
/// until `wait_for_progress` returns, and a frozen node stays frozen until it has left the ISR.
fn inject_fault(cluster: &Cluster, node: &mut Process, id: u16, kind: usize, wait_for_progress: impl Fn()) {
    match kind % 3 {
        0 => {
            send_signal(node.pid(), Signal::KILL);
            assert_eq!(node.wait().signal(), Some(9), "{}", node.stderr());
        }
        1 => node.stop(),
        _ => {
            send_signal(node.pid(), Signal::STOP);
            let other = format!("127.0.0.1:{}", cluster.port + id % 3);
            let has_left_isr = || {
                let mut described =
                    Process::start(floodmark().args(["topics", "describe", TOPICS[0], "--json", "-b", &other]));
                let described: Value = serde_json::from_str(&described.output()).unwrap();
                described[0]["partitions"][0]["out_of_sync"].as_array().unwrap().contains(&id.into())
            };
            wait_until("the frozen node leaves the ISR", has_left_isr);
            send_signal(node.pid(), Signal::CONT);
            return;
        }
    }
    wait_for_progress();
    *node = cluster.restart_node(id);
}

/// Produces until `is_over` is set, and publishes its count of delivery reports in `acknowledged`. Returns the value
/// that was acknowledged at each partition and offset.
fn produce_until_over(
    cluster: &Cluster,
    topic: &str,
    acknowledged: &AtomicUsize,
    is_over: &AtomicBool,
) -> BTreeMap<PartitionAndOffset, String> {
    let producer = idempotent_producer(cluster, &[("linger.ms", "1"), ("batch.num.messages", "20")]);
    let mut sent = 0;
    while !is_over.load(SeqCst) {
        for _ in (0..20).take_while(|_| producer.in_flight_count() < MAX_IN_FLIGHT) {
            let payload = record_value(sent);
            let record = BaseRecord::<(), _, _>::with_opaque_to(topic, sent).partition(sent as i32 % PARTITIONS);
            producer.send(record.payload(&payload)).unwrap();
            sent += 1;
        }
        acknowledged.store(producer.context().0.lock().unwrap().len(), SeqCst);
        thread::sleep(Duration::from_millis(5));
    }
    let written: BTreeMap<_, _> = flush_and_list_offsets(&producer).into_iter().zip((0..).map(record_value)).collect();
    assert_eq!(written.len(), sent, "two records were acknowledged at one offset");
    written
}

/// Reads a whole topic with Floodmark's own client. librdkafka's consumer is not used, because it can deadlock on its
/// own locks if a broker goes away while it validates a position.
struct TopicReader {
    runtime: Runtime,
    consumer: Consumer,
    records: BTreeMap<PartitionAndOffset, String>,
}

impl TopicReader {
    fn new(cluster: &Cluster, topic: &str) -> Self {
        let runtime = new_runtime();
        let options = ClientOptions { retry_timeout: WAIT_TIMEOUT, ..client_options(cluster) };
        let consumer = runtime.block_on(async {
            let client = Client::new(floodmark_host::os::current(), options);
            Consumer::new(client, topic, None, StartAt::Offset(0)).await.unwrap()
        });
        Self { runtime, consumer, records: BTreeMap::new() }
    }

    fn read_until(mut self, is_done: impl Fn(&BTreeMap<PartitionAndOffset, String>) -> bool) -> Self {
        while !is_done(&self.records) {
            let next = || {
                let records = self.runtime.block_on(self.consumer.poll()).unwrap();
                assert_eq!(self.consumer.take_gaps(), []);
                (!records.is_empty() || is_done(&self.records)).then_some(records)
            };
            for record in eventually("a record arrives", next) {
                let value = String::from_utf8(record.value.unwrap().to_vec()).unwrap();
                assert_eq!(self.records.insert((record.partition, record.offset), value), None);
            }
        }
        self
    }
}

fn new_runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

fn client_options(cluster: &Cluster) -> ClientOptions {
    ClientOptions::new(cluster.bootstrap().split(',').map(|server| server.parse().unwrap()).collect())
}

/// Until `is_over` is set, elects preferred leaders, switches `flush.messages` on and off, and deletes and recreates a
/// topic that is being written. Errors are ignored, since the broker that gets a request may be about to die.
fn run_admin_operations(cluster: &Cluster, is_over: &AtomicBool) {
    new_runtime().block_on(async {
        let options = client_options(cluster);
        let timeout = Duration::from_secs(1);
        let client = Client::new(
            floodmark_host::os::current(),
            ClientOptions { request_timeout: timeout, retry_timeout: timeout, ..options },
        );
        for flush_messages in [Some("1"), Some("50"), None].into_iter().cycle().take_while(|_| !is_over.load(SeqCst)) {
            drop(client.elect_leaders(ElectionType::Preferred, None).await);
            drop(client.alter_settings(ConfigResource::Topic(TOPICS[0]), &[("flush.messages", flush_messages)]).await);
            let settings = vec![("flush.ms".to_owned(), "1".to_owned())];
            drop(client.create_topic(&NewTopic { name: "passing".to_owned(), settings, ..NewTopic::default() }).await);
            if let Ok(mut producer) = Producer::new(client.clone(), "passing", ProducerOptions::default()).await {
                producer.push(ProducerRecord::default());
                drop(tokio::join!(producer.flush(), client.delete_topic("passing")));
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    });
}

/// Runs a closure when it is dropped, including during a panic.
struct OnDrop<F: Fn()>(F);

impl<F: Fn()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}
