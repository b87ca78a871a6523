//! Tests that the internal topics' replication factor follows the cluster as it grows from a single node and shrinks
//! again.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{Process, floodmark, free_ports, wait_until};
use crate::http::Http;
use crate::stored_formats::{copy_directory, stored_data_directory};

const INTERNAL_TOPICS: [&str; 2] = ["__consumer_offsets", "__transaction_state"];

/// A cluster whose nodes are started one by one. Node 1 is the only voter, and starts on the data that the first
/// release wrote as a single node.
struct GrowingCluster {
    directory: TempDir,
    /// Node 1's controller port. Node `n` serves clients on this port plus `n`.
    first_port: u16,
    /// Extra lines for every node's properties file.
    settings: &'static str,
}

impl GrowingCluster {
    fn new(settings: &'static str) -> Self {
        let directory = TempDir::new().unwrap();
        copy_directory(&stored_data_directory("format-1"), &directory.path().join("node-1"));
        Self { directory, first_port: free_ports(6), settings }
    }

    fn start_node(&self, id: u16) -> Process {
        let port = self.first_port + id;
        let voter = format!("127.0.0.1:{}", self.first_port);
        let mut lines = format!("node.id={id}\nlog.dirs=node-{id}\ncontroller.quorum.voters=1@{voter}\n");
        lines += &format!("log.retention.ms=-1\noffsets.retention.minutes=2147483647\n{}\n", self.settings);
        lines += &match id {
            1 => format!(
                "listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://{voter}\nhttp.listener={}",
                self.http_address()
            ),
            _ => format!("listeners=PLAINTEXT://127.0.0.1:{port}\nhttp.listener=off"),
        };
        let file = self.directory.path().join(format!("node-{id}.properties"));
        fs::write(&file, lines).unwrap();
        let mut node = Process::start(floodmark().current_dir(&self.directory).arg("serve").arg(file));
        node.wait_for_output("is ready");
        node
    }

    fn http_address(&self) -> String {
        format!("127.0.0.1:{}", self.first_port + 5)
    }

    fn command(&self, arguments: &str) -> Process {
        let server = format!("127.0.0.1:{}", self.first_port + 1);
        Process::start(floodmark().args(arguments.split(' ')).args(["-b", &server]))
    }

    /// Waits until both internal topics have exactly `replicas` replicas, all in sync, and the cluster is healthy.
    fn wait_for_internal_topic_replicas(&self, replicas: usize) {
        for topic in INTERNAL_TOPICS {
            wait_until(&format!("{topic} has {replicas} replicas in sync"), || {
                let described = self.command(&format!("topics describe {topic} --json")).output();
                let partition = serde_json::from_str::<Value>(&described).unwrap()[0]["partitions"][0].take();
                let count = |field: &str| partition[field].as_array().unwrap().len();
                count("replicas") == replicas && count("isr") == replicas
            });
        }
        wait_until("the cluster is healthy", || self.command("health").wait().success());
    }
}

#[test]
fn the_internal_topics_of_the_first_release_grow_with_the_cluster_and_shrink_when_a_broker_is_drained() {
    let cluster = GrowingCluster::new("");
    let _first = cluster.start_node(1);
    let mut second = cluster.start_node(2);
    cluster.wait_for_internal_topic_replicas(2);
    let describe_transaction_state = || cluster.command("topics describe __transaction_state").output();
    assert!(describe_transaction_state().contains("min.insync.replicas=1"), "{}", describe_transaction_state());

    cluster.command("drain 2 --yes").output();
    second.stop();
    cluster.wait_for_internal_topic_replicas(1);

    let _others = [cluster.start_node(3), cluster.start_node(4)];
    cluster.wait_for_internal_topic_replicas(3);
    assert!(describe_transaction_state().contains("min.insync.replicas=2"), "{}", describe_transaction_state());
    assert!(cluster.command("groups lag classic").output().contains("orders-1"));
}

#[test]
fn health_and_a_metric_report_an_internal_topic_whose_replication_factor_is_set_too_low() {
    let cluster = GrowingCluster::new("offsets.topic.replication.factor=1");
    let _nodes = [1, 2, 3].map(|id| cluster.start_node(id));
    let http = Http::new(format!("http://{}", cluster.http_address()));
    let series = |topic| format!("cluster_internal_partitions_short_of_replicas{{topic=\"{topic}\"}}");
    http.wait_for_metric(&series("__consumer_offsets"), 1.0);
    http.wait_for_metric(&series("__transaction_state"), 0.0);

    let remedy = "topics alter __consumer_offsets --replication-factor 3";
    let mut health = cluster.command("health");
    assert_eq!(health.wait().code(), Some(3));
    assert!(health.stdout().contains(remedy), "{}", health.stdout());
    cluster.command(&format!("{remedy} --yes")).output();
    cluster.wait_for_internal_topic_replicas(3);
}
