//! Races between threads, which the simulator cannot see: appends, syncs, reads, cuts and deletions all at once, while
//! leaderships move. `STRESS_ROUNDS=200` runs it for longer.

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

use crate::harness::{Cluster, PATIENCE, Process, eventually, floodmark, send_signal};
use crate::librdkafka::{PartitionAndOffset, flush_and_list_offsets, idempotent_producer};

const TOPICS: [&str; 2] = ["plain", "durable"];
const PARTITIONS: i32 = 6;
const MAX_IN_FLIGHT: i32 = 2000;
/// What each topic must acknowledge between one fault and the next.
const RECORDS_PER_ROUND: usize = 1000;

fn record_value(number: usize) -> String {
    format!("{number:0100}")
}

#[test]
fn no_record_is_lost_repeated_or_changed_while_everything_happens_at_once() {
    let rounds: usize = std::env::var("STRESS_ROUNDS").map_or(6, |rounds| rounds.parse().unwrap());
    let settings = ["log.roll.ms=300", "replica.high.watermark.checkpoint.interval.ms=50"];
    let mut cluster = Cluster::start(3, &settings);
    cluster.create(TOPICS[0], &format!("--partitions {PARTITIONS} --config write.caching=true"));
    cluster.create(TOPICS[1], &format!("--partitions {PARTITIONS}"));
    let mut nodes = BTreeMap::from_iter((1..=3).map(|id| {
        cluster.kill_node(id);
        let node = cluster.bring_back(id);
        (id, node)
    }));
    let (cluster, is_over) = (&cluster, &AtomicBool::new(false));
    let acknowledged = &TOPICS.map(|_| AtomicUsize::new(0));

    thread::scope(|scope| {
        let _ends_the_others = OnDrop(|| is_over.store(true, SeqCst));
        let writers =
            [0, 1].map(|at| scope.spawn(move || produce_until_over(cluster, TOPICS[at], &acknowledged[at], is_over)));
        let readers = TOPICS
            .map(|topic| scope.spawn(move || TopicReader::new(cluster, topic).read_until(|_| is_over.load(SeqCst))));
        scope.spawn(|| run_admin_operations(cluster, is_over));
        for (round, id) in (1..=3).cycle().take(rounds).enumerate() {
            let goals = acknowledged.each_ref().map(|count| count.load(SeqCst) + RECORDS_PER_ROUND);
            let go_on = || {
                eventually("writing goes on", || {
                    acknowledged.iter().zip(goals).all(|(count, goal)| count.load(SeqCst) >= goal).then_some(())
                })
            };
            inject_fault(cluster, nodes.get_mut(&id).unwrap(), id, round + round / 3, go_on);
        }
        is_over.store(true, SeqCst);

        for ((topic, writer), reader) in TOPICS.into_iter().zip(writers).zip(readers) {
            let written = writer.join().unwrap();
            let read = reader.join().unwrap().read_until(|read| read.len() >= written.len()).records;
            assert!(read == written, "{topic}: {} records were acknowledged, and {} read", written.len(), read.len());
            cluster.until_in_sync(topic);
            for partition in (0..PARTITIONS).map(|index| format!("{topic}-{index}")) {
                assert!(
                    (2..=3).all(|id| cluster.segments(id, &partition) == cluster.segments(1, &partition)),
                    "{partition}"
                );
            }
        }
    });
    nodes.values_mut().for_each(Process::stop);
}

fn inject_fault(cluster: &Cluster, node: &mut Process, id: u16, kind: usize, go_on: impl Fn()) {
    match kind % 3 {
        0 => {
            send_signal(node.pid(), Signal::KILL);
            assert_eq!(node.wait().signal(), Some(9), "{}", node.stderr());
        }
        1 => node.stop(),
        _ => {
            send_signal(node.pid(), Signal::STOP);
            let other = format!("127.0.0.1:{}", cluster.port + id % 3);
            let is_fenced = || {
                let mut described =
                    Process::start(floodmark().args(["topics", "describe", TOPICS[0], "--json", "-b", &other]));
                let described: Value = serde_json::from_str(&described.output()).unwrap();
                described[0]["partitions"][0]["out_of_sync"].as_array().unwrap().contains(&id.into()).then_some(())
            };
            eventually("the frozen node leaves the ISR", is_fenced);
            return send_signal(node.pid(), Signal::CONT);
        }
    }
    go_on();
    *node = cluster.bring_back(id);
}

/// Returns where each record went.
fn produce_until_over(
    cluster: &Cluster,
    topic: &str,
    acknowledged: &AtomicUsize,
    is_over: &AtomicBool,
) -> BTreeMap<PartitionAndOffset, String> {
    let (producer, mut sent) = (idempotent_producer(cluster, &[("linger.ms", "1"), ("batch.num.messages", "20")]), 0);
    while !is_over.load(SeqCst) {
        for _ in (0..20).take_while(|_| producer.in_flight_count() < MAX_IN_FLIGHT) {
            let payload = record_value(sent);
            producer
                .send(
                    BaseRecord::<(), _, _>::with_opaque_to(topic, sent)
                        .partition(sent as i32 % PARTITIONS)
                        .payload(&payload),
                )
                .unwrap();
            sent += 1;
        }
        acknowledged.store(producer.context().0.lock().unwrap().len(), SeqCst);
        thread::sleep(Duration::from_millis(5));
    }
    let written: BTreeMap<_, _> = flush_and_list_offsets(&producer).into_iter().zip((0..).map(record_value)).collect();
    assert_eq!(written.len(), sent, "two records were acknowledged at one offset");
    written
}

/// Not librdkafka's consumer, which can deadlock on its own locks if a broker goes while it validates a position.
struct TopicReader {
    runtime: Runtime,
    consumer: Consumer,
    records: BTreeMap<PartitionAndOffset, String>,
}

impl TopicReader {
    fn new(cluster: &Cluster, topic: &str) -> Self {
        let runtime = new_runtime();
        let options = ClientOptions { retry_timeout: PATIENCE, ..client_options(cluster) };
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

/// Moves leaderships back, switches syncing on and off, and re-creates a topic that is being written. A request may
/// well fail, since its broker may be dying.
fn run_admin_operations(cluster: &Cluster, is_over: &AtomicBool) {
    new_runtime().block_on(async {
        let options = client_options(cluster);
        let patience = Duration::from_secs(1);
        let client = Client::new(
            floodmark_host::os::current(),
            ClientOptions { request_timeout: patience, retry_timeout: patience, ..options },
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

struct OnDrop<F: Fn()>(F);

impl<F: Fn()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}
