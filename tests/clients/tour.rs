//! The tour: one scenario of producing, consuming and failover that every client library runs, each from a small
//! program in `go`, `java`, `node` or `python`.
//!
//! A program's arguments are the bootstrap servers, the path of a signal file, and the group protocol. It creates the
//! topic `t` with three partitions, and then runs two halves. In each half it writes 30 values with every codec that it
//! supports, reads them in the group `g`, prints them and commits. Between the halves it prints `halfway`, and waits
//! for the signal file to exist. By then the test has killed the group coordinator, which also leads a partition of
//! `t`.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use floodmark_wire::records::Batches;

use crate::harness::{Cluster, Process};
use crate::kafka::java;

const CLIENTS_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients");
const EVERY_CODEC: &[&str] = &["none", "gzip", "snappy", "lz4", "zstd"];

/// Where `tests/clients/install` has put the Go, Python and Node clients. The first use runs that script.
pub static INSTALL_DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
    let install = Command::new(format!("{CLIENTS_DIRECTORY}/install")).output().unwrap();
    assert!(install.status.success(), "{}", String::from_utf8_lossy(&install.stderr));
    String::from_utf8(install.stdout).unwrap().trim().into()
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

/// Runs one client's program, and checks what it read, which codecs were stored, which group protocol it used, and that
/// it committed everything.
fn tour(mut program: Command, protocol: &str, codecs: &[&str]) {
    let mut cluster = Cluster::start(3, &["offsets.topic.num.partitions=1"]);
    let signal_file = cluster.directory.path().join("go-on");
    let mut client = Process::start(program.arg(cluster.bootstrap()).arg(&signal_file).arg(protocol));
    client.wait_for_output("halfway");
    let leader = |partition: &serde_json::Value| partition["leader"].as_u64().unwrap() as u16;
    let coordinator = leader(&cluster.partitions("__consumer_offsets")[0]);
    assert!(cluster.partitions("t").iter().any(|partition| leader(partition) == coordinator));
    cluster.kill_node(coordinator);
    std::fs::write(signal_file, "").unwrap();

    let printed = client.output();
    let survivor = coordinator % 3 + 1;
    let read = BTreeSet::from_iter(printed.lines().filter_map(|line| line.strip_prefix("read ")).map(str::to_owned));
    let values = |half, codec| (0..30).map(move |number| format!("{half} {codec} {number} {}", ".".repeat(200)));
    assert!(read == codecs.iter().flat_map(|codec| values(1, codec).chain(values(2, codec))).collect(), "{printed}");
    let stored = Batches(cluster.segment_bytes(survivor, "t-0").into())
        .map(|batch| batch.unwrap().header().codec().unwrap().name());
    assert_eq!(BTreeSet::from_iter(stored), codecs.iter().copied().collect());
    let offset_batches = Batches(cluster.segment_bytes(survivor, "__consumer_offsets-0").into())
        .map(|batch| batch.unwrap().records(1 << 20).unwrap());
    // A key of version 3 in `__consumer_offsets` belongs to the metadata of a group that uses the consumer protocol.
    let is_consumer_group = Vec::from_iter(offset_batches)
        .iter()
        .flat_map(|batch| batch.iter())
        .any(|record| record.unwrap().key.unwrap().starts_with(&[0, 3]));
    assert_eq!(is_consumer_group, protocol == "consumer");
    assert_eq!(
        cluster.run("consume t --group g --from-beginning --until-end"),
        "",
        "the client did not commit all of its offsets"
    );
}

/// Defines a test for each `name: program, group protocol, codecs;`.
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
