//! Moving from Apache Kafka with `floodmark mirror`, and either way with MirrorMaker 2.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde_json::Value;

use crate::harness::{Cluster, Process, eventually};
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

/// One process of `java/Shop.java`.
struct ShopApplication(Process, PathBuf);

impl ShopApplication {
    fn start(cluster: &Cluster, job: &str, servers: &str, name: &str) -> Self {
        let (mut program, stop) = (
            java(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/java/Shop.java"), "warn"),
            cluster.directory.path().join(name),
        );
        Self(Process::start(program.args([job, servers]).arg(&stop)), stop)
    }

    fn wait_for_progress(&self) {
        let lines = || self.0.stdout().lines().count();
        let before = lines();
        eventually("the application goes on", || (lines() > before + 100).then_some(()));
    }

    fn stop(mut self) -> String {
        std::fs::write(&self.1, "").unwrap();
        self.0.output()
    }
}

#[test]
#[ignore = "needs Java and Maven"]
fn a_group_migrates_from_kafka_under_load_and_sees_each_record_once() {
    let (kafka, mut target) = (kafka::Cluster::start(&KAFKA_SETTINGS), Cluster::start(3, &[]));
    let (old, new) = (&kafka.bootstrap(), &target.bootstrap());
    let on = |cluster: &Cluster, servers: &str, words: &str| cluster.command_at(servers, words, "").output();
    let all = |cluster: &Cluster, servers, topic: &str| {
        sorted_lines(&on(
            cluster,
            servers,
            &format!("consume {topic} --until-end --json --isolation-level read_committed"),
        ))
    };
    on(&target, old, "topics create orders --partitions 3");
    let eager = "--config segment.ms=500 --config min.cleanable.dirty.ratio=0.01 --config delete.retention.ms=1000";
    on(&target, old, &format!("topics create latest --config cleanup.policy=compact {eager}"));
    let (writer, reader) =
        (ShopApplication::start(&target, "write", old, "before"), ShopApplication::start(&target, "read", old, "old"));
    reader.wait_for_progress();
    eventually("Kafka has compacted", || (!all(&target, old, "latest").contains("before-10\"")).then_some(()));

    let mirror = Mirror::new(old, new, "orders,latest");
    let mut process = mirror.start();
    process.until_it_says("orders: mirroring 3 partitions");
    let mut seen = reader.stop();
    mirror.until("status --may-move billing");
    let reader = ShopApplication::start(&target, "read", new, "new");
    reader.wait_for_progress();
    assert_eq!(mirror.command("promote").wait().code(), Some(3));
    drop(process);
    let _process = mirror.start();
    target.kill_node(1);
    reader.wait_for_progress();
    let _returned = target.bring_back(1);

    let mut written = writer.stop();
    mirror.until("promote");
    assert!(all(&target, new, "orders") == all(&target, old, "orders"));
    for topic in ["orders", "latest"] {
        let ends = |servers| {
            let described: Value =
                serde_json::from_str(&on(&target, servers, &format!("topics describe {topic} --json"))).unwrap();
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
        assert_eq!(ends(new), ends(old));
    }
    let writer = ShopApplication::start(&target, "write", new, "after");
    writer.wait_for_progress();
    written += &writer.stop();

    let of = |topic, seen: &str| {
        sorted_lines(&String::from_iter(seen.split_inclusive('\n').filter_map(|line| line.strip_prefix(topic))))
    };
    let last = format!("latest {}\n", written.lines().last().unwrap());
    eventually("all has been read", || {
        let seen = seen.clone() + &reader.0.stdout();
        (of("orders ", &seen).len() >= written.len() && seen.contains(&last)).then_some(())
    });
    seen += &reader.stop();
    assert!(of("orders ", &seen) == sorted_lines(&written));
    // Compaction may have come first, so some of these are never seen.
    let (latest, written) = (of("latest ", &seen), BTreeSet::from_iter(written.lines()));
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
    let (kafka, cluster) = (kafka::Cluster::start(&KAFKA_SETTINGS), Cluster::start(3, &[]));
    let (theirs, ours, lines) = (&kafka.bootstrap(), &cluster.bootstrap(), numbered_lines(0..300));
    let run = |servers: &str, words: &str| cluster.command_at(servers, words, &lines).output();
    // Kafka would refuse a topic with this setting.
    for (servers, more) in [(theirs, ""), (ours, " --config floodmark.mirror.source=promoted")] {
        run(servers, &format!("topics create lines --config retention.ms=123456789{more}"));
        run(servers, "produce lines");
        run(servers, "consume lines --group readers --from-beginning --max-messages 300");
    }
    let settings =
        format!("kafka.bootstrap.servers={theirs}\nfloodmark.bootstrap.servers={ours}{MIRROR_MAKER_SETTINGS}");
    let mut program = java_with(&class_path("connect"), "org.apache.kafka.connect.mirror.MirrorMaker", "warn");
    let _mirror_maker = Process::start(program.arg(cluster.file("mm2.properties", &settings)));

    for (servers, copy) in [(ours, "kafka.lines"), (theirs, "floodmark.lines")] {
        let until = |words: &str, holds: &dyn Fn(&str) -> bool| {
            eventually(&format!("`{words}` shows the copy"), || {
                let mut command = cluster.command_at(servers, words, "");
                (command.wait().success() && holds(&command.stdout())).then_some(())
            })
        };
        until("topics list", &|names| names.lines().any(|name| name == copy));
        until(&format!("consume {copy} --until-end"), &|copied| copied == lines);
        until(&format!("topics describe {copy}"), &|described| described.contains("retention.ms=123456789"));
        until("groups lag readers", &|lags| lags.lines().any(|line| line.contains(copy) && line.contains(" 300 ")));
    }
}
