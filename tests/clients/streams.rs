//! Runs a Kafka Streams application with `exactly_once_v2`, while brokers and the application's own instances are
//! killed.
//!
//! The application (`java/Orders.java`) keys each order by its customer, joins it with the customer's region, and
//! counts each region's orders in windows of 100 seconds. It writes every change of a count, so each count must go 1,
//! 2, 3 with no gap and no repeat.

use std::collections::BTreeMap;

use crate::harness::{Cluster, Process, eventually, wait_until};
use crate::kafka::java;

const CUSTOMERS: u32 = 20;
const ORDERS_PER_STEP: u32 = 2000;

fn region(customer: u32) -> String {
    format!("region{}", customer % 3)
}

fn start_instance(cluster: &Cluster, number: u32) -> Process {
    let mut program = java(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/java/Orders.java"), "warn");
    Process::start(program.arg(cluster.bootstrap()).arg(cluster.directory.path().join(format!("state-{number}"))))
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

#[test]
#[ignore = "needs Java and Maven"]
fn a_join_and_a_windowed_count_are_exact_through_kills_and_restore_from_their_changelogs() {
    let mut cluster = Cluster::start(3, &[]);
    for topic in ["customers", "orders", "counts"] {
        cluster.create_topic(topic, "--partitions 3");
    }
    let customers = String::from_iter((0..CUSTOMERS).map(|customer| format!("c{customer}:{}\n", region(customer))));
    cluster.command("produce customers --key-separator :", &customers).output();

    let mut expected = BTreeMap::<_, Vec<u32>>::new();
    let mut instances = vec![start_instance(&cluster, 0), start_instance(&cluster, 1)];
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
        wait_until("the work has begun", || total(&read_counts(&cluster, "read_uncommitted")) > before);
        if step < 3 {
            let node = step as u16 + 1;
            cluster.kill_node(node);
            drop(instances.remove(0));
            instances.push(start_instance(&cluster, step + 2));
            restarted_nodes.push(cluster.restart_node(node));
        }
    }
    let is_done = || Some(read_counts(&cluster, "read_committed")).filter(|counts| total(counts) >= total(&expected));
    assert_eq!(eventually("every order is counted", is_done), expected);
    assert!(instances.iter().any(|instance| instance.stdout().contains("restored tallies")));
    assert!(instances.iter().all(|instance| !instance.stdout().contains("ERROR")));
}
