//! Generates `docs/metrics.md` from a scrape of a running node.

use floodmark_wire::text;
use kafka_protocol::messages::alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::*;
use rdkafka::producer::BaseRecord;
use regex_lite::Regex;

use super::{assert_page_is_current, escape_markdown, inline_code, markdown_table};
use crate::harness::{Cluster, eventually};
use crate::http::Http;
use crate::librdkafka::{flush_and_list_offsets, idempotent_producer};
use crate::queues::{Worker, dead_letter_settings};
use crate::session::Socket;

/// OpenTelemetry's `MetricsData` with the gauge `g` and the sum `s`, each of one point without a value.
const GAUGE_AND_SUM: &[u8] = b"\x0a\x14\x12\x12\x12\x07\x0a\x01g\x2a\x02\x0a\x00\x12\x07\x0a\x01s\x3a\x02\x0a\x00";

/// Subscribes to every client metric, and pushes a gauge and a sum.
fn push_telemetry(cluster: &Cluster) {
    const SUBSCRIPTION_RESOURCE: i8 = 16;
    let mut socket = Socket::connect(cluster.port);
    let all_metrics = AlterableConfig::default().with_name(text("metrics")).with_value(Some(text("*")));
    let resource =
        AlterConfigsResource::default().with_resource_type(SUBSCRIPTION_RESOURCE).with_resource_name(text("all"));
    socket.call(&AlterConfigsRequest::default().with_resources(vec![resource.with_configs(vec![all_metrics])]), 2, 1);
    let subscription = eventually("the subscription applies", || {
        Some(socket.call(&GetTelemetrySubscriptionsRequest::default(), 0, 2))
            .filter(|found| !found.requested_metrics.is_empty())
    });
    let push = PushTelemetryRequest::default()
        .with_client_instance_id(subscription.client_instance_id)
        .with_subscription_id(subscription.subscription_id)
        .with_metrics(Vec::from(GAUGE_AND_SUM).into());
    assert_eq!(socket.call(&push, 0, 3).error_code, 0);
}

/// The worker holds its record until it is dropped.
fn block_a_dead_letter_and_hold_a_record(cluster: &Cluster) -> Worker {
    cluster.run("produce t b");
    let settings = "share.auto.offset.reset=earliest share.record.lock.duration.ms=60000";
    cluster.run(&format!("configs set --group q {settings} {}", dead_letter_settings("dlq.missing")));
    let mut worker = Worker::join(cluster, "q", "t");
    assert_eq!([worker.acquire(1), worker.acquire(1), worker.acquire(1)], [[0], [0], [1]]);
    worker
}

#[test]
fn the_manual_has_every_metric_and_the_alerts_use_no_other() {
    // Produce, consume in a group and from a queue, cause an error, push telemetry and lose a broker, so that every
    // metric has at least one series to take its labels from.
    let cluster = Cluster::start(1, &["offsets.topic.num.partitions=1"]);
    let producer = idempotent_producer(&cluster, &[]);
    producer.send(BaseRecord::<(), _, _>::with_opaque_to("t", 0).payload("a")).unwrap();
    flush_and_list_offsets(&producer);
    cluster.run("consume t --group g --from-beginning --until-end");
    let _worker = block_a_dead_letter_and_hold_a_record(&cluster);
    cluster.command("topics create t", "").error_line();
    push_telemetry(&cluster);
    let console = Http::new(cluster.console_url(1));
    drop(cluster.add_node(2, "broker", &["data"]));
    console.wait_for_metric("cluster_problems{kind=\"broker_down\"}", 1.0);
    console.wait_for_metric("cluster_problems{kind=\"dead_letters_waiting\"}", 1.0);
    let scrape = console.get("/metrics").1;

    let family = Regex::new(r"# HELP (\S+) (.*)\n# TYPE \S+ (\S+)\n([^#].*)?").unwrap();
    let label = Regex::new(r#"[{,](\w+)=""#).unwrap();
    let rows = family.captures_iter(&scrape).map(|found| {
        let series = found.get(4).unwrap_or_else(|| panic!("{} has no series", &found[1])).as_str();
        let labels = label.captures_iter(series).map(|name| inline_code(&name[1])).filter(|name| name != "`le`");
        [inline_code(&found[1]), found[3].to_owned(), Vec::from_iter(labels).join(", "), escape_markdown(&found[2])]
    });
    let body = markdown_table(["Name", "Type", "Labels", "Meaning"], rows);
    assert_page_is_current(
        "metrics.md",
        "Metrics",
        &format!("[Monitoring](monitoring.md) says how to scrape and combine them.\n\n{body}"),
    );
    for name in Regex::new(r"floodmark_\w+").unwrap().find_iter(include_str!("../../../deploy/alerts.yml")) {
        assert!(body.contains(&inline_code(name.as_str())), "there is no metric {}", name.as_str());
    }
}
