//! Checks the metrics and the alerting rules with Prometheus's promtool.

use std::process::Command;

use crate::harness::{Cluster, Process};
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
