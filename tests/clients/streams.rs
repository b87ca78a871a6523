//! Runs a Kafka Streams application with `exactly_once_v2`, while brokers and the application's own instances are
//! killed. It runs once in a classic group, and once in a streams group.
//!
//! The application (`java/Orders.java`) keys each order by its customer, joins it with the customer's region, and
//! counts each region's orders in windows of 100 seconds. It writes every change of a count, so each count must go 1,
//! 2, 3 with no gap and no repeat.

use std::collections::{BTreeMap, BTreeSet};

use crate::harness::{Cluster, Process, eventually, floodmark, wait_until};
use crate::http::Http;
use crate::kafka::java;
use crate::tools::{assert_contains, run_tool, tool_command};

const CUSTOMERS: u32 = 20;
const ORDERS_PER_STEP: u32 = 2000;

fn region(customer: u32) -> String {
    format!("region{}", customer % 3)
}

fn start_instance(cluster: &Cluster, protocol: &str, number: u32) -> Process {
    let mut program = java(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/java/Orders.java"), "warn");
    program.arg(cluster.bootstrap()).arg(cluster.directory.path().join(format!("state-{number}")));
    Process::start(program.arg(protocol).arg(number.to_string()))
}

/// Reads the output topic, and returns the successive counts of each `region@window`.
fn read_counts(cluster: &Cluster, isolation: &str) -> BTreeMap<String, Vec<u32>> {
    let mut counts = BTreeMap::<_, Vec<_>>::new();
    for line in cluster.run(&format!("consume counts --until-end --print-key --isolation-level {isolation}")).lines() {
        let (window, count) = line.split_once('\t').unwrap();
        counts.entry(window.to_owned()).or_default().push(count.parse().unwrap());
    }
    counts
}

/// Runs the application through three rounds of kills, and checks its output. Returns its last two instances, which
/// have the numbers 4 and 5, and the nodes that were restarted.
fn count_through_kills(cluster: &mut Cluster, protocol: &str) -> (Vec<Process>, Vec<Process>) {
    for topic in ["customers", "orders", "counts"] {
        cluster.create_topic(topic, "--partitions 3");
    }
    let customers = String::from_iter((0..CUSTOMERS).map(|customer| format!("c{customer}:{}\n", region(customer))));
    cluster.command("produce customers --key-separator :", &customers).output();

    let mut expected = BTreeMap::<_, Vec<u32>>::new();
    let mut instances = vec![start_instance(cluster, protocol, 1), start_instance(cluster, protocol, 2)];
    let mut restarted_nodes = Vec::new();
    let total = |counts: &BTreeMap<String, Vec<u32>>| counts.values().flatten().count();
    for step in 0..4 {
        let orders = (step * ORDERS_PER_STEP..(step + 1) * ORDERS_PER_STEP)
            .map(|number| (number * 7 % CUSTOMERS, 1 + number / 10));
        let before = total(&expected);
        let mut lines = String::new();
        for (customer, second) in orders {
            let counts = expected.entry(format!("{}@{}", region(customer), second / 100 * 100)).or_default();
            counts.push(counts.len() as u32 + 1);
            lines += &format!("c{customer} {second}\n");
        }
        cluster.command("produce orders", &lines).output();
        wait_until("the work has begun", || total(&read_counts(cluster, "read_uncommitted")) > before);
        if step < 3 {
            let node = step as u16 + 1;
            cluster.kill_node(node);
            drop(instances.remove(0));
            instances.push(start_instance(cluster, protocol, step + 3));
            restarted_nodes.push(cluster.restart_node(node));
        }
    }
    let is_done = || Some(read_counts(cluster, "read_committed")).filter(|counts| total(counts) >= total(&expected));
    assert_eq!(eventually("every order is counted", is_done), expected);
    assert!(instances.iter().all(|instance| !instance.stdout().contains("ERROR")));
    (instances, restarted_nodes)
}

#[test]
#[ignore = "needs Java and Maven"]
fn a_join_and_a_windowed_count_are_exact_through_kills_and_restore_from_their_changelogs() {
    let mut cluster = Cluster::start(3, &[]);
    let (instances, _restarted_nodes) = count_through_kills(&mut cluster, "classic");
    assert!(instances.iter().any(|instance| instance.stdout().contains("restored tallies")));
}

#[test]
#[ignore = "needs Java and Maven"]
fn a_streams_group_is_exact_through_kills_answers_queries_and_is_seen_by_the_tools() {
    let settings = [
        "group.streams.session.timeout.ms=6000",
        "group.streams.heartbeat.interval.ms=500",
        "group.streams.num.standby.replicas=1",
        "offsets.topic.num.partitions=1",
    ];
    let mut cluster = Cluster::start(3, &settings);
    let (instances, _restarted_nodes) = count_through_kills(&mut cluster, "streams");
    wait_until("both instances find every customer, in an active and a standby copy", || {
        let answers = Vec::from_iter(instances.iter().map(latest_query_answers));
        let is_right = |(customer, answer): (u32, &String)| {
            ["4+5", "5+4"].iter().any(|hosts| *answer == format!("{hosts}={}", region(customer)))
        };
        answers[0] == answers[1] && (0..).zip(&answers[0]).filter(|&it| is_right(it)).count() == CUSTOMERS as usize
    });
    check_running_group_is_shown(&cluster);

    drop(instances);
    wait_until("the group is empty", || cluster.json("groups list")[0]["state"] == "Empty");
    check_records_are_kafkas(&cluster);
    let tool = |arguments: &str| run_tool(&cluster, "streams.StreamsGroupCommand", arguments, "");
    let committed_in_orders = || {
        let lags = cluster.json("groups lag orders");
        let in_orders = lags.as_array().unwrap().iter().filter(|lag| lag["topic"] == "orders");
        BTreeSet::from_iter(in_orders.map(|lag| lag["committed"].as_i64().unwrap()))
    };
    // Orders have no keys, so a partition may have no orders and no offset. `--input-topic` refuses to reset that.
    let reset = tool("--reset-offsets --group orders --all-input-topics --to-earliest --execute");
    assert_eq!(committed_in_orders(), BTreeSet::from([0]), "{reset}");
    let deleted = tool("--delete-offsets --group orders --input-topic orders");
    assert!(committed_in_orders().is_empty(), "{deleted}");
    assert_contains(&tool("--delete --group orders --delete-all-internal-topics"), &["successful"]);
    assert_eq!(tool("--list").trim(), "");
    wait_until("the internal topics are gone", || !cluster.run("topics list").contains("orders-"));
}

/// What an instance last printed for each customer, in the form `active+standby=region`.
fn latest_query_answers(instance: &Process) -> Vec<String> {
    let output = instance.stdout();
    let line = output.lines().rev().find_map(|line| line.strip_prefix("queries "));
    line.unwrap_or_default().split_whitespace().map(str::to_owned).collect()
}

fn check_running_group_is_shown(cluster: &Cluster) {
    wait_until("the group is stable", || cluster.json("groups list")[0]["state"] == "Stable");
    let tool = |arguments| run_tool(cluster, "streams.StreamsGroupCommand", arguments, "");
    assert_contains(&run_tool(cluster, "GroupsCommand", "--list --streams", ""), &["orders Streams streams"]);
    assert_contains(&tool("--list --state"), &["orders Stable"]);
    assert_contains(&tool("--describe --group orders --state"), &["Stable 4"]);
    assert_contains(&tool("--describe --group orders --members"), &["ACTIVE: ", "STANDBY: "]);
    assert_contains(&tool("--describe --group orders"), &["orders customers 0", "-repartition 2"]);

    let shown = ["state Stable protocol streams", "(standby ", "customers:", "joined"];
    assert_contains(&cluster.run("groups describe orders"), &shown);
    let consoles = [1, 2, 3].map(|node| Http::new(cluster.console_url(node)));
    assert_contains(&consoles[0].wait_for_text("/group?id=orders", "standby"), &["streams", "customers"]);
    // Only the coordinator has the group's metrics, and it moves when preferred leaders are elected.
    let is_reported = |series, value| consoles.iter().any(|console| console.metric(series) == Some(value));
    wait_until("the metrics have the group's members and lag", || {
        is_reported(r#"group_members{group="orders"}"#, 4.0)
            && is_reported(r#"group_lag{group="orders",topic="customers",partition="0"}"#, 0.0)
    });
}

/// Kafka's own decoder reads each of the group's six kinds of record, and `floodmark dump` reads their segment.
fn check_records_are_kafkas(cluster: &Cluster) {
    let directory = cluster.data_directory(1).join("__consumer_offsets-0");
    let copy = cluster.directory.path().join("00000000000000000000.log");
    std::fs::copy(directory.join("00000000000000000000.log"), &copy).unwrap();
    let mut dump = tool_command("DumpLogSegments", "--offsets-decoder --files");
    let decoded = Process::start(dump.arg(&copy)).output();
    let types = ["17", "19", "20", "21", "22", "23"].map(|number| format!(r#""type":"{number}""#));
    assert_contains(&decoded, &types.each_ref().map(String::as_str));
    assert_contains(&decoded, &["assignmentEpochs", "num.standby.replicas", "copartitionGroups", "userEndpoint"]);
    assert!(!decoded.contains("Error") && !decoded.contains("nknown"), "{decoded}");
    let dumped = Process::start(floodmark().args(["dump", "segment", "--records"]).arg(&copy)).output();
    let topology_key = r#"key="\u0000\u0017\u0000\u0006orders""#;
    assert_contains(&dumped, &[topology_key]);
}
