//! Tests migrating from Apache Kafka with `floodmark mirror`, and copying in both directions with MirrorMaker 2.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde_json::Value;

use crate::harness::{Cluster, Process, wait_until};
use crate::kafka::{self, class_path, java, java_with};
use crate::mirror::Mirror;
use crate::{numbered_lines, sorted_lines};

const KAFKA_SETTINGS: [&str; 5] = [
    "default.replication.factor=3",
    "log.cleaner.backoff.ms=500",
    "group.initial.rebalance.delay.ms=0",
    "offsets.topic.num.partitions=1",
    "transaction.state.log.num.partitions=1",
];

/// One process of `java/Shop.java`, which either produces or consumes orders.
struct ShopApplication {
    process: Process,
    /// The application stops once this file exists.
    stop_file: PathBuf,
}

impl ShopApplication {
    /// Starts the application. `job` is `write` or `read`, and `name` names the stop file, which also prefixes each
    /// order that it writes.
    fn start(cluster: &Cluster, job: &str, servers: &str, name: &str) -> Self {
        let mut program = java(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/java/Shop.java"), "warn");
        let stop_file = cluster.directory.path().join(name);
        Self { process: Process::start(program.args([job, servers]).arg(&stop_file)), stop_file }
    }

    fn wait_for_progress(&self) {
        let lines = || self.process.stdout().lines().count();
        let before = lines();
        wait_until("the application makes progress", || lines() > before + 100);
    }

    /// Stops the application, and returns everything that it printed.
    fn stop(mut self) -> String {
        std::fs::write(&self.stop_file, "").unwrap();
        self.process.output()
    }
}

#[test]
#[ignore = "needs Java and Maven"]
fn a_group_migrates_from_kafka_under_load_and_sees_each_record_once() {
    let kafka = kafka::Cluster::start(&KAFKA_SETTINGS);
    let mut target = Cluster::start(3, &[]);
    let kafka_servers = &kafka.bootstrap();
    let floodmark_servers = &target.bootstrap();
    let run_on =
        |cluster: &Cluster, servers: &str, arguments: &str| cluster.command_at(servers, arguments, "").output();
    let committed_records = |cluster: &Cluster, servers, topic: &str| {
        sorted_lines(&run_on(
            cluster,
            servers,
            &format!("consume {topic} --until-end --json --isolation-level read_committed"),
        ))
    };
    run_on(&target, kafka_servers, "topics create orders --partitions 3");
    let eager_compaction =
        "--config segment.ms=500 --config min.cleanable.dirty.ratio=0.01 --config delete.retention.ms=1000";
    run_on(&target, kafka_servers, &format!("topics create latest --config cleanup.policy=compact {eager_compaction}"));
    let writer = ShopApplication::start(&target, "write", kafka_servers, "before");
    let reader = ShopApplication::start(&target, "read", kafka_servers, "old");
    reader.wait_for_progress();
    wait_until("Kafka has compacted", || !committed_records(&target, kafka_servers, "latest").contains("before-10\""));

    let mirror = Mirror::new(kafka_servers, floodmark_servers, "orders,latest");
    let mut process = mirror.start();
    process.wait_for_output("orders: mirroring 3 partitions");
    let mut seen = reader.stop();
    mirror.retry_until_ready("status --may-move billing");
    let reader = ShopApplication::start(&target, "read", floodmark_servers, "new");
    reader.wait_for_progress();
    assert_eq!(mirror.command("promote").wait().code(), Some(3));
    drop(process);
    let _process = mirror.start();
    target.kill_node(1);
    reader.wait_for_progress();
    let _restarted = target.restart_node(1);

    let mut written = writer.stop();
    mirror.retry_until_ready("promote");
    assert!(
        committed_records(&target, floodmark_servers, "orders") == committed_records(&target, kafka_servers, "orders")
    );
    for topic in ["orders", "latest"] {
        let ends = |servers| {
            let described: Value =
                serde_json::from_str(&run_on(&target, servers, &format!("topics describe {topic} --json"))).unwrap();
            let end = |partition: &Value| {
                partition["logs"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .filter_map(|log| log["high_watermark"].as_i64())
                    .max()
                    .unwrap()
            };
            Vec::from_iter(described[0]["partitions"].as_array().unwrap().iter().map(end))
        };
        assert_eq!(ends(floodmark_servers), ends(kafka_servers));
    }
    let writer = ShopApplication::start(&target, "write", floodmark_servers, "after");
    writer.wait_for_progress();
    written += &writer.stop();

    let values_of = |topic, seen: &str| {
        sorted_lines(&String::from_iter(seen.split_inclusive('\n').filter_map(|line| line.strip_prefix(topic))))
    };
    let last = format!("latest {}\n", written.lines().last().unwrap());
    wait_until("every record has been read", || {
        let seen = seen.clone() + &reader.process.stdout();
        values_of("orders ", &seen).len() >= written.len() && seen.contains(&last)
    });
    seen += &reader.stop();
    assert!(values_of("orders ", &seen) == sorted_lines(&written));
    // Compaction may remove a record of `latest` before the reader gets to it, so only require that there is no
    // duplicate and nothing that was not committed.
    let latest = values_of("latest ", &seen);
    let written = BTreeSet::from_iter(written.lines());
    assert!(latest.lines().is_sorted_by(|one, next| one < next) && latest.lines().all(|order| written.contains(order)));
}

const MIRROR_MAKER_SETTINGS: &str = "
clusters=kafka,floodmark
kafka->floodmark.enabled=true
floodmark->kafka.enabled=true
topics=lines
sync.group.offsets.enabled=true
sync.group.offsets.interval.seconds=1
emit.checkpoints.interval.seconds=1
refresh.groups.interval.seconds=1
offset.lag.max=0
offset.flush.interval.ms=500
offset.storage.partitions=1
status.storage.partitions=1
plugin.discovery=service_load
";

#[test]
#[ignore = "needs Java and Maven"]
fn mirror_maker_copies_records_settings_and_offsets_both_ways() {
    let kafka = kafka::Cluster::start(&KAFKA_SETTINGS);
    let cluster = Cluster::start(3, &[]);
    let kafka_servers = &kafka.bootstrap();
    let floodmark_servers = &cluster.bootstrap();
    let lines = numbered_lines(0..300);
    let run = |servers: &str, arguments: &str| cluster.command_at(servers, arguments, &lines).output();
    // Give Floodmark's topic a setting that Kafka does not know. Kafka would refuse to create the copy if MirrorMaker
    // passed it on.
    for (servers, extra_flags) in
        [(kafka_servers, ""), (floodmark_servers, " --config floodmark.mirror.source=promoted")]
    {
        run(servers, &format!("topics create lines --config retention.ms=123456789{extra_flags}"));
        run(servers, "produce lines");
        run(servers, "consume lines --group readers --from-beginning --max-messages 300");
    }
    let settings = format!(
        "kafka.bootstrap.servers={kafka_servers}\nfloodmark.bootstrap.servers={floodmark_servers}{MIRROR_MAKER_SETTINGS}"
    );
    let mut program = java_with(&class_path("connect"), "org.apache.kafka.connect.mirror.MirrorMaker", "warn");
    let _mirror_maker = Process::start(program.arg(cluster.write_file("mm2.properties", &settings)));

    for (servers, copy) in [(floodmark_servers, "kafka.lines"), (kafka_servers, "floodmark.lines")] {
        let wait_for_output = |arguments: &str, condition: &dyn Fn(&str) -> bool| {
            wait_until(&format!("`{arguments}` shows the copy"), || {
                let mut command = cluster.command_at(servers, arguments, "");
                command.wait().success() && condition(&command.stdout())
            })
        };
        wait_for_output("topics list", &|names| names.lines().any(|name| name == copy));
        wait_for_output(&format!("consume {copy} --until-end"), &|copied| copied == lines);
        wait_for_output(&format!("topics describe {copy}"), &|described| described.contains("retention.ms=123456789"));
        wait_for_output("groups lag readers", &|lags| {
            lags.lines().any(|line| line.contains(copy) && line.contains(" 300 "))
        });
    }
}
