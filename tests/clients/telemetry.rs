//! Tests that the metrics which Java and librdkafka push (KIP-714) are shown at `/metrics`.

use std::process::Command;

use crate::harness::{Cluster, Process, eventually};
use crate::http::Http;
use crate::tools::{run_tool, tool_command};
use crate::tour::python_script;

#[test]
#[ignore = "needs Java, Maven, Python and promtool"]
fn what_java_and_librdkafka_are_subscribed_to_is_shown_as_valid_metrics() {
    let cluster = Cluster::start(1, &[]);
    cluster.create_topic("t", "");
    let subscriptions = |arguments: &str| run_tool(&cluster, "ClientMetricsCommand", arguments, "");
    subscriptions(
        "--alter --name producers --metrics org.apache.kafka.producer. --interval 500 --match client_id=java|python",
    );
    assert_eq!(subscriptions("--list").trim(), "producers");
    assert!(subscriptions("--describe --name producers").contains("interval.ms=500"));

    let server = cluster.bootstrap();
    let java = |client_id: &str| {
        let load = "--topic t --num-records 100000 --record-size 10 --throughput 10";
        let arguments = format!("{load} --bootstrap-server {server} --command-property client.id={client_id}");
        Process::start(&mut tool_command("ProducerPerformance", &arguments))
    };
    let _clients = [java("unwatched"), java("java"), Process::start(python_script("steady_producer").arg(&server))];
    let http = Http::new(cluster.console_url(1));
    let metrics = eventually("both clients have pushed", || {
        let metrics = http.get("/metrics").1;
        let is_positive = |family: &str, metric: &str, client_id: &str| {
            let name = format!("floodmark_telemetry_{family}{{metric=\"org.apache.kafka.producer.{metric}\"");
            let label = format!("client_id=\"{client_id}\"");
            let mut series = metrics.lines().filter(|line| line.starts_with(&name) && line.contains(&label));
            series.any(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() > 0.0)
        };
        let has_all = is_positive("total", "record.send.total", "java")
            && is_positive("value", "request.latency.max", "java")
            && is_positive("value", "node.request.latency.max", "python");
        has_all.then_some(metrics)
    });
    assert!(metrics.lines().any(|line| line.contains("\"python\"") && line.contains("node_id=\"1\"")), "{metrics}");
    assert!(!metrics.lines().any(|line| line.starts_with("floodmark_telemetry") && line.contains("unwatched")));
    Process::with_input(Command::new("promtool").args(["check", "metrics"]), &metrics).output();

    subscriptions("--delete --name producers");
    assert_eq!(subscriptions("--list").trim(), "");
}
