//! Tests that `floodmark serve` starts from the shipped properties files and from Kafka's, and explains why when it
//! cannot start.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::harness::{Process, floodmark, free_ports};

/// Writes a properties file and starts a node from it. The node runs in `directory`, so that relative paths end up
/// there.
fn serve(directory: &Path, file_name: &str, content: &str) -> Process {
    fs::write(directory.join(file_name), content).unwrap();
    Process::start(floodmark().current_dir(directory).args(["serve", file_name]))
}

fn assert_produce_and_consume_work(port: u16) {
    let run = |arguments: &str| {
        Process::start(floodmark().args(arguments.split(' ')).args(["-b", &format!("localhost:{port}")])).output()
    };
    run("produce t hello");
    assert_eq!(run("consume t --group g --from-beginning -n 1"), "hello\n");
}

/// Replaces the ports of a shipped properties file with the eight that start at `first`, and turns off the initial
/// rebalance delay.
fn with_free_ports(shipped: &str, first: u16) -> String {
    let ports = [":9092", ":9093", ":9094", ":9192", ":9193", ":9194", ":9095", ":9101"].into_iter().zip(first..);
    let mut properties = shipped.to_owned();
    for (old, new) in ports {
        properties = properties.replace(old, &format!(":{new}"));
    }
    properties + "group.initial.rebalance.delay.ms=0\n"
}

#[test]
fn with_no_file_it_is_a_single_node_where_groups_work_and_the_log_is_quiet() {
    let directory = TempDir::new().unwrap();
    let port = free_ports(1);
    let overrides = [
        format!("--override=listeners=PLAINTEXT://localhost:{port}"),
        "--override=group.initial.rebalance.delay.ms=0".to_owned(),
    ];
    let mut node = Process::start(floodmark().current_dir(&directory).arg("serve").args(overrides));
    node.wait_for_output("node 1 of cluster");
    assert_produce_and_consume_work(port);
    node.stop();
    assert!(
        node.stderr().lines().all(|line| line.contains(" INFO ")) && node.stderr().lines().count() < 13,
        "{}",
        node.stderr()
    );
}

#[test]
fn the_shipped_single_node_file_works() {
    let directory = TempDir::new().unwrap();
    let port = free_ports(8);
    let mut node =
        serve(directory.path(), "node", &with_free_ports(include_str!("../../config/single-node.properties"), port));
    node.wait_for_output("is ready");
    assert_produce_and_consume_work(port);
}

#[test]
fn the_shipped_three_node_files_start_in_any_order_and_say_what_they_wait_for_and_a_fourth_joins() {
    let directory = TempDir::new().unwrap();
    let port = free_ports(8);
    let start = |name, shipped| serve(directory.path(), name, &with_free_ports(shipped, port));
    let mut third = start("3", include_str!("../../config/node-3.properties"));
    third.wait_for_output(&format!(
        "waiting for every initial voter, to form the quorum; not ready: node 1 at localhost:{}",
        port + 3
    ));
    let mut others = [
        start("1", include_str!("../../config/node-1.properties")),
        start("2", include_str!("../../config/node-2.properties")),
    ];
    for node in others.iter_mut().chain([&mut third]) {
        node.wait_for_output("is ready");
    }
    assert_produce_and_consume_work(port + 2);
    let mut fourth = start("4", include_str!("../../config/node-4.properties"));
    fourth.wait_for_output("is ready");
    assert_produce_and_consume_work(port + 6);
}

#[test]
fn the_shipped_dedicated_controller_file_works_with_a_separate_broker() {
    let directory = TempDir::new().unwrap();
    let port = free_ports(8);
    let start = |name, shipped| serve(directory.path(), name, &with_free_ports(shipped, port));
    let _controller = start("101", include_str!("../../config/dedicated-controller.properties"));
    let file = "listeners=PLAINTEXT://localhost:9092\ncontroller.quorum.bootstrap.servers=localhost:9101\n\
        offsets.topic.replication.factor=1\n";
    let mut broker = start("broker", file);
    broker.wait_for_output("is ready");
    assert_produce_and_consume_work(port);
}

#[test]
fn a_file_with_the_settings_of_kafka_4s_sample_starts_a_node() {
    let directory = TempDir::new().unwrap();
    let port = free_ports(8);
    let sample = "process.roles=broker,controller\nnode.id=1\ncontroller.quorum.bootstrap.servers=localhost:9093\n\
        listeners=PLAINTEXT://:9092,CONTROLLER://:9093\ninter.broker.listener.name=PLAINTEXT\n\
        advertised.listeners=PLAINTEXT://localhost:9092,CONTROLLER://localhost:9093\ncontroller.listener.names=CONTROLLER\n\
        listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_PLAINTEXT:SASL_PLAINTEXT,SASL_SSL:SASL_SSL\n\
        num.network.threads=3\nnum.io.threads=8\nsocket.send.buffer.bytes=102400\nsocket.receive.buffer.bytes=102400\n\
        socket.request.max.bytes=104857600\nlog.dirs=logs\nnum.partitions=1\nnum.recovery.threads.per.data.dir=1\n\
        offsets.topic.replication.factor=1\nshare.coordinator.state.topic.replication.factor=1\n\
        share.coordinator.state.topic.min.isr=1\ntransaction.state.log.replication.factor=1\ntransaction.state.log.min.isr=1\n\
        log.retention.hours=168\nlog.segment.bytes=1073741824\nlog.retention.check.interval.ms=300000\n";
    let mut node = serve(directory.path(), "server.properties", &with_free_ports(sample, port));
    node.wait_for_output("is ready");
    assert_produce_and_consume_work(port);
    assert_eq!(
        (node.stderr().matches("no effect").count(), node.stderr().matches("WARN").count()),
        (1, node.stderr().matches("are open to the network").count()),
        "{}",
        node.stderr()
    );
}

#[test]
fn an_old_style_file_with_no_id_gets_one_and_advertises_what_it_says() {
    let directory = TempDir::new().unwrap();
    let port = free_ports(1);
    let file = format!(
        "\u{feff}listeners: PLAINTEXT://127.0.0.1:{port} \r\nadvertised.listeners = \\\r\n  PLAINTEXT://localhost:{port}\r\nlog.dir=data\r\nnum.partitons=3\r\n"
    );
    let mut node = serve(directory.path(), "old", &file);
    node.wait_for_output("node 1001 of cluster");
    node.wait_for_output(&format!("PLAINTEXT://localhost:{port}"));
    node.wait_for_output("old:5: unknown setting \"num.partitons\" is ignored; did you mean num.partitions?");
}

#[test]
fn a_node_that_cannot_start_says_why_in_one_line_and_changes_nothing() {
    let directory = TempDir::new().unwrap();
    let port = free_ports(2);
    let file = |port: u16, extra_lines: &str| {
        format!("node.id=1\nlisteners=PLAINTEXT://127.0.0.1:{port}\nlog.dirs=data\n{extra_lines}")
    };
    let fails_with = |content: String, expected: &str| {
        let line = serve(directory.path(), "second", &content).error_line();
        assert!(line.contains(expected), "{line}");
    };
    let mut first = serve(directory.path(), "first", &file(port, ""));
    first.wait_for_output("is ready");
    fails_with(file(port, "log.dirs=other"), &format!("cannot use 127.0.0.1:{port}: Address already in use"));
    fails_with(file(port + 1, ""), "the data directory data is in use by another process");
    first.stop();
    fails_with(file(port, "node.id=2"), "data belongs to node 1, not to node 2");
    fails_with(file(port, "num.partitions=many"), "second:4: num.partitions=many: expected a whole number");
    fails_with(file(port, "zookeeper.connect=localhost:2181"), "does not use ZooKeeper");
    fails_with(file(port, "metadata.log.dir=elsewhere"), "quorum files are gone");
    assert!(
        Process::start(floodmark().args(["serve", "no-such-file"])).error_line().contains("cannot read no-such-file")
    );

    let foreign = directory.path().join("foreign");
    fs::create_dir_all(foreign.join("photos-2024")).unwrap();
    fails_with(file(port, "log.dirs=foreign"), "holds \"photos-2024\" but no meta.properties");
    fs::write(foreign.join("meta.properties"), "version=1\nnode.id=1\ncluster.id=a2Fma2EtcGVlci0wMDAwMA\n").unwrap();
    fails_with(file(port, "log.dirs=foreign"), "belongs to Apache Kafka");
    assert_eq!(fs::read_dir(foreign).unwrap().count(), 2);
}

#[test]
fn a_log_directory_is_refused_beside_its_copy_until_it_has_an_id_of_its_own() {
    let directory = TempDir::new().unwrap();
    let port = free_ports(1);
    let start = |log_dirs: &str| {
        serve(
            directory.path(),
            "node",
            &format!("node.id=1\nlisteners=PLAINTEXT://127.0.0.1:{port}\nlog.dirs={log_dirs}"),
        )
    };
    let start_and_stop = |log_dirs: &str| {
        let mut node = start(log_dirs);
        node.wait_for_output("is ready");
        node.stop();
    };
    start_and_stop("a,b");
    Process::start(std::process::Command::new("cp").args(["-R", "b", "c"]).current_dir(directory.path())).output();
    let mut refused = start("a,b,c");
    refused.wait_for_output("the log directories b and c have the same directory.id");
    refused.error_line();
    start_and_stop("a,c");

    let identity = directory.path().join("c/meta.properties");
    let content = fs::read_to_string(&identity).unwrap();
    let old_line = content.lines().find(|line| line.starts_with("directory.id=")).unwrap();
    fs::write(&identity, content.replace(old_line, "directory.id=a2Fma2EtcGVlci0wMDAwMA")).unwrap();
    fs::remove_file(identity.with_extension("properties.copy")).unwrap();
    start_and_stop("a,b,c");
}

#[test]
fn a_controller_and_a_broker_run_apart_and_partitions_spread_over_log_dirs() {
    let directory = TempDir::new().unwrap();
    let port = free_ports(2);
    let shared = format!("controller.quorum.voters=1@127.0.0.1:{}\ncontroller.listener.names=QUORUM\n", port + 1);
    let broker_file = format!(
        "{shared}process.roles=broker\nlisteners=PLAINTEXT://127.0.0.1:{port}\nlog.dirs=a,b\n\
         offsets.topic.replication.factor=1\noffsets.topic.num.partitions=1\ngroup.initial.rebalance.delay.ms=0\n"
    );
    let mut broker = serve(directory.path(), "broker", &broker_file);
    broker.wait_for_output("waiting for a controller");
    let controller_file =
        format!("{shared}process.roles=controller\nnode.id=1\nlisteners=QUORUM://127.0.0.1:{}\nlog.dirs=c\n", port + 1);
    let mut controller = serve(directory.path(), "controller", &controller_file);
    broker.wait_for_output("node 1001 of cluster");
    assert_produce_and_consume_work(port);
    broker.stop();
    controller.stop();
    assert!(["a/t-0", "b/__consumer_offsets-0", "c/quorum"].iter().all(|path| directory.path().join(path).is_dir()));
}
