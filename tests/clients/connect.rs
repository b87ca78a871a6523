//! Runs Kafka Connect in distributed mode, copying a file into a topic and back out while each broker is killed once.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::harness::{Cluster, Process, eventually, free_ports};
use crate::kafka::{class_path, java_with};
use crate::numbered_lines;

const WORKER_SETTINGS: &str = "
group.id=connect
key.converter=org.apache.kafka.connect.storage.StringConverter
value.converter=org.apache.kafka.connect.storage.StringConverter
config.storage.topic=connect-configs
offset.storage.topic=connect-offsets
status.storage.topic=connect-status
exactly.once.source.support=enabled
consumer.isolation.level=read_committed
offset.flush.interval.ms=500
plugin.discovery=service_load
";

/// Creates a connector through Connect's REST API. Returns `None` on any failure, such as when the worker is still
/// starting.
fn put_connector(port: u16, name: &str, settings: &Value) -> Option<()> {
    let mut socket = TcpStream::connect(("127.0.0.1", port)).ok()?;
    let body = settings.to_string();
    let mut response = String::new();
    let head = format!("PUT /connectors/{name}/config HTTP/1.0\r\nContent-Type: application/json");
    write!(socket, "{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).ok()?;
    socket.read_to_string(&mut response).ok()?;
    response.split(' ').nth(1)?.starts_with('2').then_some(())
}

#[test]
#[ignore = "needs Java and Maven"]
fn a_file_goes_through_a_topic_and_back_exactly_once_across_a_broker_failure() {
    let mut cluster = Cluster::start(3, &["offsets.topic.num.partitions=1", "transaction.state.log.num.partitions=1"]);
    let port = free_ports(1);
    cluster.create_topic("lines", "--partitions 1");
    let [settings, source, sink] =
        ["worker.properties", "source", "sink"].map(|name| cluster.directory.path().join(name));
    fs::write(
        &settings,
        format!("bootstrap.servers={}\nlisteners=http://127.0.0.1:{port}{WORKER_SETTINGS}", cluster.bootstrap()),
    )
    .unwrap();
    let mut file = File::create(&source).unwrap();
    let _worker = Process::start(
        java_with(&class_path("connect"), "org.apache.kafka.connect.cli.ConnectDistributed", "warn").arg(settings),
    );
    for (name, connector) in [
        ("in", json!({"connector.class": "FileStreamSource", "file": source, "topic": "lines"})),
        ("out", json!({"connector.class": "FileStreamSink", "file": sink, "topics": "lines"})),
    ] {
        eventually("the connector is created", || put_connector(port, name, &connector));
    }

    let mut restarted_nodes = Vec::new();
    for (part, node) in (0..).zip(1..=3) {
        file.write_all(numbered_lines(10_000 * part..10_000 * (part + 1)).as_bytes()).unwrap();
        let wait_for_lines = |lines: u32| {
            let has_arrived =
                || fs::read_to_string(&sink).ok().filter(|copy| copy.len() >= numbered_lines(0..lines).len());
            eventually(&format!("{lines} lines have come through"), has_arrived)
        };
        wait_for_lines(10_000 * part + 1);
        cluster.kill_node(node);
        wait_for_lines(10_000 * (part + 1));
        restarted_nodes.push(cluster.restart_node(node));
    }
    file.write_all(numbered_lines(30_000..30_001).as_bytes()).unwrap();
    let copy = eventually("the last line has come", || {
        fs::read_to_string(&sink).ok().filter(|copy| copy.contains("00030000\n"))
    });
    assert!(copy == numbered_lines(0..30_001));
    assert!(cluster.run("transactions list").contains("connect-in-0"));
}
