//! The console in headless Chromium. Screenshots are left in `target/tmp/console`.

use crate::harness::{Cluster, Process};
use crate::numbered_lines;
use crate::secured::Secured;
use crate::tour::node_script;

const SCREENSHOTS: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/console");
/// It has no space, which would split it into two arguments.
const MARKUP: &str = "</pre><img/src=x/onerror=alert(1)><script>alert(2)</script>";

#[test]
#[ignore = "needs Chromium and Node"]
fn a_page_that_is_left_open_shows_the_election_the_truncation_and_the_catch_up() {
    let mut cluster = Cluster::start(3, &["auto.leader.rebalance.enable=false"]);
    let settings = "--config min.insync.replicas=1 --config unclean.leader.election.enable=true";
    cluster.create("orders", &format!("--replica-assignment 1:2 {settings}"));
    let produce = |cluster: &Cluster, count| cluster.command("produce orders", &numbered_lines(0..count)).output();
    produce(&cluster, 100);
    let mut browser = Process::start(node_script("console-live").args([&cluster.console(3), SCREENSHOTS]));
    browser.until_it_says("level");
    cluster.kill_node(2);
    produce(&cluster, 40);
    browser.until_it_says("one is ahead");
    cluster.kill_node(1);
    let _second = cluster.bring_back(2);
    produce(&cluster, 70);
    browser.until_it_says("one has a tail to lose");
    let _first = cluster.bring_back(1);
    browser.until_it_says("it has caught up");
    cluster.kill_node(3);
    browser.output();
}

#[test]
#[ignore = "needs Chromium and Node"]
fn every_page_asks_for_a_login_fits_any_screen_and_keeps_text_as_text() {
    let mut secured = Secured::start(3, "SASL_PLAINTEXT", &[]);
    let cluster = &secured.cluster;
    cluster.create("orders", "--partitions 6");
    cluster.create(&"long".repeat(60), "");
    let orders = String::from_iter((0..3000).map(|number| format!("{{\"order\":{number},\"paid\":true}}\n")));
    cluster.command("produce orders --partitioner round-robin", &orders).output();
    cluster.run(&format!("consume orders --group {MARKUP} --from-beginning --max-messages 700"));
    cluster.run(&format!("produce orders {MARKUP} --partition 0 --key {MARKUP} --header k={MARKUP}"));
    secured.cluster.kill_node(1);
    Process::start(node_script("console-pages").args([&secured.cluster.console(3), SCREENSHOTS, MARKUP]))
        .output_by_steps();
}
