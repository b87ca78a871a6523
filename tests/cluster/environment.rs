//! Tests of a node as a container runs it: configured by environment variables, logging JSON, and probed over HTTP.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use rustix::net::{AddressFamily, SocketType};
use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{Cluster, Process, floodmark, free_ports};
use crate::http::Http;

#[test]
fn variables_win_over_the_file_and_flags_over_both_and_the_cluster_keeps_its_id() {
    let directory = TempDir::new().unwrap();
    let port = free_ports(1);
    std::fs::write(directory.path().join("file"), "num.partitions=2\nbroker.rack=file\nnode.id=7\n").unwrap();
    let serve = |variables: &[(&str, &str)]| {
        let mut command = floodmark();
        command.current_dir(&directory).args(["serve", "file", "--override=broker.rack=flag"]);
        command.env("KAFKA_LISTENERS", format!("PLAINTEXT://127.0.0.1:{port}")).env("KAFKA_BROKER_RACK", "variable");
        Process::start(command.env("KAFKA_NUM_PARTITIONS", "3").envs(variables.iter().copied()))
    };
    let mut node = serve(&[("CLUSTER_ID", "MkU3OEVBNTcwNTJENDM2Qk"), ("KAFKA_HEAP_OPTS", "-Xmx1G")]);
    node.wait_for_output("node 7 of cluster MkU3OEVBNTcwNTJENDM2Qk is ready");
    node.wait_for_output("no effect in Floodmark: KAFKA_HEAP_OPTS");
    let arguments = ["configs", "describe", "--broker", "7", "-b", &format!("127.0.0.1:{port}")];
    let settings =
        Vec::from_iter(Process::start(floodmark().args(arguments)).output().split_whitespace().map(String::from));
    assert!(["num.partitions 3", "broker.rack flag"].iter().all(|pair| settings.join(" ").contains(pair)));
    node.stop();

    assert!(serve(&[("CLUSTER_ID", "another")]).error_line().contains("another"));
    assert!(serve(&[("KAFKA_NUM_PARTITIONS", "x")]).error_line().contains("$KAFKA_NUM_PARTITIONS: num.partitions=x"));
    serve(&[]).wait_for_output("of cluster MkU3OEVBNTcwNTJENDM2Qk");
}

#[test]
fn every_line_of_a_json_log_is_an_object_and_a_waiting_node_is_alive_but_not_ready() {
    let directory = TempDir::new().unwrap();
    let port = free_ports(3);
    let serve = || {
        let mut command = floodmark();
        command.current_dir(&directory).arg("serve").env("KAFKA_LOGGING_FORMAT", "json").env("KAFKA_\"ODD\n", "x");
        command.env("KAFKA_LISTENERS", format!("PLAINTEXT://127.0.0.1:{port}"));
        command.env("KAFKA_CONTROLLER_QUORUM_BOOTSTRAP_SERVERS", format!("127.0.0.1:{}", port + 1));
        Process::start(command.env("KAFKA_HTTP_LISTENER", format!("127.0.0.1:{}", port + 2)))
    };
    let messages = |node: &Process| {
        let lines = node.stderr();
        let objects = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        String::from_iter(objects.map(|line| format!("{} {}\n", line["level"], line["message"].as_str().unwrap())))
    };
    let mut node = serve();
    let http = Http::new(format!("http://127.0.0.1:{}", port + 2));
    node.wait_for_output("waiting for a controller");
    assert_eq!((http.status("/livez"), http.get("/readyz")), (200, (503, "it is starting\n".to_owned())));
    assert_eq!((http.metric("ready"), http.page_text("/").contains("This node is not ready")), (Some(0.0), true));
    node.stop();
    assert!(messages(&node).contains("\"WARN\" "), "{}", node.stderr());

    let _occupied_port = TcpListener::bind(("127.0.0.1", port + 2)).unwrap();
    let mut node = serve();
    assert!(!node.wait().success() && messages(&node).contains("\"ERROR\" http.listener cannot use"));
}

#[test]
fn a_local_only_console_gives_other_machines_the_probes_and_the_metrics_and_no_page() {
    assert!(include_str!("../../deploy/kubernetes.yaml").contains("KAFKA_HTTP_CONSOLE_LOCAL_ONLY"));
    let cluster = Cluster::start(1, &["http.console.local.only=true"]);
    let server: SocketAddr = cluster.console_url(1).trim_start_matches("http://").parse().unwrap();
    // Binds the client socket to `source`. The console counts only 127.0.0.1 as local, so 127.0.0.6 stands in for
    // another machine.
    let status_from = |source: &str, path: &str| {
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        rustix::net::bind(&socket, &SocketAddr::new(source.parse().unwrap(), 0)).unwrap();
        rustix::net::connect(&socket, &server).unwrap();
        let mut stream = TcpStream::from(socket);
        write!(stream, "GET {path} HTTP/1.1\r\nHost: {server}\r\n\r\n").unwrap();
        let status_line = BufReader::new(stream).lines().next().unwrap().unwrap();
        status_line.split(' ').nth(1).unwrap().to_owned()
    };
    assert_eq!(["/", "/topics"].map(|page| status_from("127.0.0.1", page)), ["200"; 2]);
    assert_eq!(["/", "/topics"].map(|page| status_from("127.0.0.6", page)), ["403"; 2]);
    assert_eq!(["/livez", "/metrics"].map(|path| status_from("127.0.0.6", path)), ["200"; 2]);
}
