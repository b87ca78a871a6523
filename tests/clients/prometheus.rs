//! Checks the metrics, the alerting rules and the dashboard with Prometheus.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Cluster, Process, free_ports, wait_until};
use crate::http::Http;

fn promtool(arguments: &str, input: &str) {
    Process::with_input(
        Command::new("promtool").current_dir(env!("CARGO_MANIFEST_DIR")).args(arguments.split(' ')),
        input,
    )
    .output();
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_a_scrape_with_odd_names_in_it() {
    let cluster = Cluster::start(1, &[]);
    cluster.run("produce t a");
    cluster.run("consume t --group é\"}\\\n# --from-beginning --until-end");
    let (status, scrape) = Http::new(cluster.console_url(1)).get("/metrics");
    assert!(status == 200 && scrape.contains("floodmark_group_lag{group=\"é"), "{scrape}");
    promtool("check metrics", &scrape);
}

#[test]
#[ignore = "needs promtool"]
fn each_alert_fires_when_it_should_and_only_then() {
    promtool("check rules deploy/alerts.yml", "");
    promtool("test rules tests/clients/alerts.yml", "");
}

#[test]
#[ignore = "needs Prometheus"]
fn every_query_of_the_dashboard_returns_data_from_a_loaded_cluster() {
    let cluster = Cluster::start(3, &["offsets.topic.num.partitions=1"]);
    cluster.create_topic("t", "--partitions 3");
    cluster.create_topic("small", "--config max.message.bytes=100");
    let targets = [1, 2, 3].map(|id| cluster.console_url(id).replace("http://", ""));
    let config = json!({
        "global": { "scrape_interval": "1s" },
        "scrape_configs": [{ "job_name": "floodmark", "static_configs": [{ "targets": targets }] }],
    });
    let address = format!("127.0.0.1:{}", free_ports(1));
    let _server = Process::start(Command::new("prometheus").args([
        format!("--config.file={}", cluster.write_file("prometheus.yml", &config.to_string())),
        format!("--storage.tsdb.path={}", cluster.directory.path().join("prometheus").display()),
        format!("--web.listen-address={address}"),
    ]));
    let prometheus = Http::new(format!("http://{address}"));
    prometheus.wait_for_status("/-/ready", 200);
    let has_data = |query: &str| {
        let query = query.replace("$job", "floodmark").replace("$__rate_interval", "1m");
        let (status, body) = prometheus.get(&format!(
            "/api/v1/query?query={}",
            String::from_iter(form_urlencoded::byte_serialize(query.as_bytes()))
        ));
        assert_eq!(status, 200, "{query}: {body}");
        let reply: Value = serde_json::from_str(&body).unwrap();
        reply["data"]["result"].as_array().unwrap().iter().any(|series| series["value"][1] != "NaN")
    };

    let dashboard: Value = serde_json::from_str(include_str!("../../deploy/grafana-dashboard.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter().filter(|panel| panel["type"] != "row");
    let queries = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    for query in queries.map(|target| target["expr"].as_str().unwrap()) {
        wait_until(&format!("{query} returns data"), || {
            cluster.run("produce t a b c");
            cluster.run("consume t --group g --from-beginning --max-messages 2");
            cluster.command(&format!("produce small {}", "x".repeat(200)), "").error_line();
            has_data(query)
        });
    }
}
