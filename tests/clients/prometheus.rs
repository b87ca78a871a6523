//! Prometheus's own tool on the metrics and the alerts.

use std::process::Command;

use crate::harness::{Cluster, Process};
use crate::http::Http;

fn promtool(words: &str, input: &str) {
    Process::with_input(Command::new("promtool").current_dir(env!("CARGO_MANIFEST_DIR")).args(words.split(' ')), input)
        .output();
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_a_scrape_with_odd_names_in_it() {
    let cluster = Cluster::start(1, &[]);
    cluster.run("produce t a");
    cluster.run("consume t --group é\"}\\\n# --from-beginning --until-end");
    let (status, scrape) = Http::to(cluster.console(1)).get("/metrics");
    assert!(status == 200 && scrape.contains("floodmark_group_lag{group=\"é"), "{scrape}");
    promtool("check metrics", &scrape);
}

#[test]
#[ignore = "needs promtool"]
fn each_alert_fires_when_it_should_and_only_then() {
    promtool("check rules deploy/alerts.yml", "");
    promtool("test rules tests/clients/alerts.yml", "");
}
