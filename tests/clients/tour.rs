//! The same tour for every client. A program gets the servers, a path, and the group protocol to use.
//!
//! It creates `t` with three partitions, and then twice over writes 30 values with each codec that it has, reads them in
//! the group `g`, prints them and commits. In between it prints `halfway`, and waits for the path to exist. By then the
//! group's coordinator, which also leads a partition, is dead.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use floodmark_wire::records::Batches;

use crate::harness::{Cluster, Process};
use crate::kafka::java;

const CLIENTS_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients");
const EVERY_CODEC: &[&str] = &["none", "gzip", "snappy", "lz4", "zstd"];

static INSTALL_DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
    let found = Command::new(format!("{CLIENTS_DIRECTORY}/install")).output().unwrap();
    assert!(found.status.success(), "{}", String::from_utf8_lossy(&found.stderr));
    String::from_utf8(found.stdout).unwrap().trim().into()
});

pub fn go_program(name: &str) -> Command {
    Command::new(INSTALL_DIRECTORY.join("go").join(name))
}

pub fn python_script(name: &str) -> Command {
    let mut python = Command::new(INSTALL_DIRECTORY.join("python/bin/python"));
    python.arg("-B").arg(format!("{CLIENTS_DIRECTORY}/python/{name}.py"));
    python
}

pub fn node_script(name: &str) -> Command {
    let mut node = Command::new("node");
    node.arg(INSTALL_DIRECTORY.join(format!("node/{name}.js")));
    node
}

fn tour(mut program: Command, protocol: &str, codecs: &[&str]) {
    let mut cluster = Cluster::start(3, &["offsets.topic.num.partitions=1"]);
    let go_on = cluster.directory.path().join("go-on");
    let mut client = Process::start(program.arg(cluster.bootstrap()).arg(&go_on).arg(protocol));
    client.until_it_says("halfway");
    let leader = |partition: &serde_json::Value| partition["leader"].as_u64().unwrap() as u16;
    let coordinator = leader(&cluster.partitions("__consumer_offsets")[0]);
    assert!(cluster.partitions("t").iter().any(|partition| leader(partition) == coordinator));
    cluster.kill_node(coordinator);
    std::fs::write(go_on, "").unwrap();

    let (printed, survivor) = (client.output(), coordinator % 3 + 1);
    let read = BTreeSet::from_iter(printed.lines().filter_map(|line| line.strip_prefix("read ")).map(str::to_owned));
    let values = |half, codec| (0..30).map(move |number| format!("{half} {codec} {number} {}", ".".repeat(200)));
    assert!(read == codecs.iter().flat_map(|codec| values(1, codec).chain(values(2, codec))).collect(), "{printed}");
    let stored =
        Batches(cluster.segments(survivor, "t-0").into()).map(|batch| batch.unwrap().header().codec().unwrap().name());
    assert_eq!(BTreeSet::from_iter(stored), codecs.iter().copied().collect());
    let journal = Batches(cluster.segments(survivor, "__consumer_offsets-0").into())
        .map(|batch| batch.unwrap().records(1 << 20).unwrap());
    let is_consumer_group = Vec::from_iter(journal)
        .iter()
        .flat_map(|batch| batch.iter())
        .any(|record| record.unwrap().key.unwrap().starts_with(&[0, 3]));
    assert_eq!(is_consumer_group, protocol == "consumer");
    assert_eq!(cluster.run("consume t --group g --from-beginning --until-end"), "", "not all was committed");
}

macro_rules! tours {
    ($($name:ident: $program:expr, $protocol:literal, $codecs:expr;)*) => {
        $(#[test]
        #[ignore = "needs Java, Go, Python and Node"]
        fn $name() {
            tour($program, $protocol, $codecs);
        })*
    };
}

tours! {
    java_classic: java(&format!("{CLIENTS_DIRECTORY}/java/Tour.java"), "error"), "classic", EVERY_CODEC;
    java_consumer: java(&format!("{CLIENTS_DIRECTORY}/java/Tour.java"), "error"), "consumer", EVERY_CODEC;
    confluent_kafka_classic: python_script("with_confluent_kafka"), "classic", EVERY_CODEC;
    confluent_kafka_consumer: python_script("with_confluent_kafka"), "consumer", EVERY_CODEC;
    franz_go_classic: go_program("franz-go"), "classic", EVERY_CODEC;
    franz_go_consumer: go_program("franz-go"), "consumer", EVERY_CODEC;
    sarama: go_program("sarama"), "classic", EVERY_CODEC;
    kafka_go: go_program("kafka-go"), "classic", EVERY_CODEC;
    kafka_python: python_script("with_kafka_python"), "classic", EVERY_CODEC;
    aiokafka: python_script("with_aiokafka"), "classic", EVERY_CODEC;
    kafkajs: node_script("with-kafkajs"), "classic", &["none", "gzip"];
}
