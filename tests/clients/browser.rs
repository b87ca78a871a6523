//! Tests the console in headless Chromium, and leaves screenshots in `target/tmp/console`.

use crate::harness::{Cluster, Process, floodmark};
use crate::numbered_lines;
use crate::secured::SecuredCluster;
use crate::tour::node_script;

const SCREENSHOTS: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/console");
/// HTML that the console must show as text. It contains no space, because the harness splits commands at spaces.
const MARKUP: &str = "</pre><img/src=x/onerror=alert(1)><script>alert(2)</script>";

#[test]
#[ignore = "needs Chromium and Node"]
fn a_page_that_is_left_open_shows_the_election_the_truncation_and_the_catch_up() {
    let mut cluster = Cluster::start(3, &["auto.leader.rebalance.enable=false"]);
    let settings = "--config min.insync.replicas=1 --config unclean.leader.election.enable=true";
    cluster.create_topic("orders", &format!("--replica-assignment 1:2 {settings}"));
    let produce = |cluster: &Cluster, count| cluster.command("produce orders", &numbered_lines(0..count)).output();
    produce(&cluster, 100);
    let mut browser = Process::start(node_script("console-live").args([&cluster.console_url(3), SCREENSHOTS]));
    browser.wait_for_output("level");
    cluster.kill_node(2);
    produce(&cluster, 40);
    browser.wait_for_output("one is ahead");
    cluster.kill_node(1);
    let _second = cluster.restart_node(2);
    produce(&cluster, 70);
    browser.wait_for_output("one has a tail to lose");
    let _first = cluster.restart_node(1);
    browser.wait_for_output("it has caught up");
    cluster.kill_node(3);
    browser.output();
}

#[test]
#[ignore = "needs Chromium and Node"]
fn every_page_asks_for_a_login_fits_any_screen_and_keeps_text_as_text() {
    let mut secured = SecuredCluster::start(3, "SASL_PLAINTEXT", &[]);
    let cluster = &secured.cluster;
    cluster.create_topic("orders", "--partitions 6");
    cluster.create_topic(&"long".repeat(60), "");
    let orders = String::from_iter((0..3000).map(|number| format!("{{\"order\":{number},\"paid\":true}}\n")));
    cluster.command("produce orders --partitioner round-robin", &orders).output();
    cluster.run(&format!("consume orders --group {MARKUP} --from-beginning --max-messages 700"));
    cluster.run(&format!("produce orders {MARKUP} --partition 0 --key {MARKUP} --header k={MARKUP}"));
    secured.cluster.kill_node(1);
    Process::start(node_script("console-pages").args([&secured.cluster.console_url(3), SCREENSHOTS, MARKUP]))
        .output_of_long_job();
}

#[test]
#[ignore = "needs Chromium and Node"]
fn clicks_cause_a_failover_a_truncation_and_an_unclean_election_and_the_page_shows_each() {
    let cluster = Cluster::start(3, &["auto.leader.rebalance.enable=false"]);
    let link =
        Process::start(floodmark().args(["chaos", "console", "--data-dir"]).arg(cluster.directory.path())).output();
    let (url, token) = link.trim().split_once("/#").unwrap();
    Process::start(node_script("chaos-page").args([url, SCREENSHOTS, token])).output_of_long_job();
}
