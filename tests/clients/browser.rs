//! Tests the console in headless Chromium, and leaves screenshots in `target/tmp/console`.

use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::producer::Producer;
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use serde_json::json;

use crate::harness::{Cluster, Process, WAIT_TIMEOUT, floodmark, wait_until};
use crate::numbered_lines;
use crate::secured::SecuredCluster;
use crate::tour::node_script;
use crate::transactions::begin_open_transaction;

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
fn no_page_claims_health_or_absence_that_its_node_cannot_know() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.create_topic("orders", "--replica-assignment 3:1 --config min.insync.replicas=2");
    let mut browser = Process::start(node_script("console-outage").args([&cluster.console_url(3), SCREENSHOTS]));
    wait_until("the page has shown the traffic", || {
        cluster.command("produce orders", &numbered_lines(0..5000)).output();
        std::thread::sleep(Duration::from_secs(1));
        browser.stdout().contains("all is well")
    });
    for (node, seen) in [(1, "one node is down"), (2, "two nodes are down"), (3, "all nodes are down")] {
        cluster.kill_node(node);
        browser.wait_for_output(seen);
    }
    let _third = cluster.start_node(3);
    browser.wait_for_output("one node is back alone");
    let _first = cluster.restart_node(1);
    browser.output();
}

#[test]
#[ignore = "needs Chromium and Node"]
fn records_are_browsed_and_searched_without_being_misread() {
    let cluster = Cluster::start(1, &["log.retention.ms=-1", "log.cleaner.backoff.ms=100"]);
    let compaction = "--config cleanup.policy=compact --config segment.ms=1 --config min.cleanable.dirty.ratio=0";
    cluster.create_topic("compacted", compaction);
    let keyed_lines = String::from_iter((0..2000).map(|number| format!("{}:v\n", number.min(30))));
    cluster.command("produce compacted --key-separator :", &keyed_lines).output();
    wait_until("the topic is compacted", || {
        cluster.run("produce compacted v --key 30");
        cluster.run("consume compacted --until-end").lines().count() < 100
    });

    cluster.run("produce odd deleted");
    let odd = json!({
        "timestamp": 1_769_851_800_000_i64,
        "value": "€".repeat(6000),
        "headers": [{ "name": "long", "value": "h".repeat(1000) }],
    });
    cluster.command("topics import odd --input -", &odd.to_string()).output();
    begin_open_transaction(&cluster, "given-up", "odd").abort_transaction(WAIT_TIMEOUT).unwrap();
    cluster.run("topics delete-records odd --before-offset 1 --yes");

    cluster.create_topic("orders", "--partitions 6");
    let orders = String::from_iter((0..3000).map(|number| format!("key-{number}:value-{number}\n")));
    cluster.command("produce orders --key-separator :", &orders).output();
    Process::start(node_script("console-records").args([&cluster.console_url(1), SCREENSHOTS])).output_of_long_job();
}

#[test]
#[ignore = "needs Chromium and Node"]
fn lists_show_owners_true_lag_and_moves_and_can_be_searched_sorted_and_paged() {
    let cluster = Cluster::start(2, &["offsets.topic.num.partitions=1"]);
    cluster.create_topic("gone", "");
    cluster.run("topics delete gone --yes");
    cluster.create_topic("wide", "--partitions 60");
    for retention_ms in 1_000_000..1_000_100 {
        cluster.run(&format!("topics alter wide --config retention.ms={retention_ms}"));
    }
    cluster.create_topic("Billing", "--replica-assignment 1");
    cluster.command("produce Billing", &format!("{}\n", "x".repeat(20_000)).repeat(1000)).output();
    cluster.run("consume Billing --group late --from-beginning --max-messages 10");
    cluster.run("topics delete-records Billing --before-offset 100 --yes");
    let consumer = |group: &str| -> BaseConsumer {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", cluster.bootstrap()).set("group.id", group).set("client.id", "stuck-client");
        config.set("enable.auto.commit", "false").create().unwrap()
    };
    let mut past_the_end = TopicPartitionList::new();
    past_the_end.add_partition_offset("Billing", 0, Offset::Offset(5000)).unwrap();
    consumer("ahead").commit(&past_the_end, CommitMode::Sync).unwrap();
    let stuck = consumer("stuck");
    stuck.subscribe(&["Billing"]).unwrap();

    let plan = json!({ "version": 1, "partitions": [{ "topic": "Billing", "partition": 0, "replicas": [2] }] });
    let plan = cluster.write_file("plan", &plan.to_string());
    let execute = format!("reassign execute {plan} --throttle 1KB --no-wait --yes");
    for command in [&execute, "reassign cancel --yes", &execute] {
        cluster.run(command);
    }
    Process::start(node_script("console-lists").args([&cluster.console_url(2), SCREENSHOTS])).output_of_long_job();
}

#[test]
#[ignore = "needs Chromium and Node"]
fn a_browser_logs_in_by_password_token_or_certificate_and_its_page_stays_live() {
    for (kind, protocol) in [("password", "SASL_SSL"), ("token", "SASL_PLAINTEXT"), ("certificate", "SSL")] {
        let secured = SecuredCluster::start(1, protocol, &[]);
        let cluster = &secured.cluster;
        cluster.create_topic(kind, "");
        cluster.run(&format!("acls allow User:alice read --topic {kind}"));
        cluster.run(&format!("produce {kind} before-login"));
        let secret = match kind {
            "password" => "alice-password".to_owned(),
            "token" => secured.issuer.token("alice", json!({})),
            _ => secured.issue_client_certificate("alice"),
        };
        let mut browser =
            Process::start(node_script("console-login").args([&cluster.console_url(1), SCREENSHOTS, kind, &secret]));
        browser.wait_for_output("logged in");
        cluster.run(&format!("produce {kind} after-login"));
        browser.output();
    }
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
