//! `floodmark chaos`, the controls over HTTP, and `floodmark cluster --chaos`, with each node in a process of its own.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use regex_lite::Regex;
use rustix::process::{Pid, Signal, test_kill_process};
use serde_json::Value;

use crate::harness::{Cluster, Process, floodmark, send_signal};
use crate::http::Http;

fn chaos(cluster: &Cluster, arguments: &str) -> Process {
    Process::start(floodmark().arg("chaos").args(arguments.split(' ')).arg("--data-dir").arg(cluster.directory.path()))
}

/// Runs a shell script in a temporary cluster, where `$F` is the binary.
fn run_script(flags: &str, script: &str) -> Process {
    let mut command = floodmark();
    command.args(["cluster", "--port=0", "--temp"]).args(flags.split(' ')).args(["--", "sh", "-ec", script]);
    Process::start(command.env("F", env!("CARGO_BIN_EXE_floodmark")))
}

#[test]
fn a_node_is_killed_and_started_from_another_terminal() {
    let cluster = Cluster::start(3, &[]);
    assert_eq!(chaos(&cluster, "kill 2").output(), "killed node 2\n");
    assert!(test_kill_process(Pid::from_raw(cluster.pid(2) as i32).unwrap()).is_err());
    chaos(&cluster, "cut 1 clients --one-way").output();
    let status = chaos(&cluster, "status").output();
    assert!(Regex::new(r"\n 2 .* down\n").unwrap().is_match(&status), "{status}");
    assert!(status.ends_with("link 1 -> clients: cut\n"), "{status}");

    assert_eq!(chaos(&cluster, "start 2").output(), "started node 2\n");
    let console = Http::new(cluster.console_url(2));
    assert_eq!(console.status("/readyz"), 200);
    let page_url = chaos(&cluster, "console").output();
    let (url, token) = page_url.trim().split_once("/#").unwrap();
    let overview = console.get("/").1;
    assert!(overview.contains(&format!("<a href=\"{url}\">Chaos")) && !overview.contains(token));
}

#[test]
fn a_cluster_stops_cleanly_whatever_faults_it_has_and_restarts_without_them() {
    let mut cluster = Cluster::start(3, &[]);
    for fault in ["pause 1", "fill-disk 2", "slow-disk 3 --ms 1000000", "isolate 3"] {
        chaos(&cluster, fault).output();
    }
    cluster.process.stop();
    assert!((1..=3).all(|id| cluster.data_directory(id).join("clean-stop").exists()));
    assert!(chaos(&cluster, "status").error_line().contains("no `floodmark cluster` is running in"));
    cluster.restart();
    assert_eq!(chaos(&cluster, "status").output().matches(" ready").count(), 3);
}

#[test]
fn healing_continues_a_node_that_a_signal_has_stopped() {
    let cluster = Cluster::start(1, &[]);
    send_signal(cluster.pid(1), Signal::STOP);
    assert_eq!(chaos(&cluster, "heal").output(), "healed the cluster\n");
}

#[test]
fn a_wipe_is_refused_if_no_quorum_could_follow_it() {
    let cluster = Cluster::start(3, &[]);
    chaos(&cluster, "wipe 1").output();
    assert!(chaos(&cluster, "wipe 2").error_line().contains("no majority of the voters"));
    for fault in ["heal", "wipe 2", "heal"] {
        chaos(&cluster, fault).output();
    }
}

#[test]
fn a_fault_that_cannot_apply_names_the_value_and_the_cause() {
    let cluster = Cluster::start(1, &[]);
    cluster.create_topic("t", "");
    for (arguments, expected) in [
        ("kill 2", "there is no node 2"),
        ("kill leader:other-0", "there is no topic \"other\""),
        ("pause leader:t-1", "t has no partition 1"),
        ("isolate 1", "node 1 is the only node"),
        ("cut 1 controller", "both ends of the link are node 1"),
        ("requests --close --drop-reply", "exactly one fault"),
        ("requests --error NOT_COORDINATOR", "an error needs one of these APIs: Produce,"),
        ("requests --api Prodce --close", "\"Prodce\" is not an API"),
        ("requests --api Produce --error NONE", "\"NONE\" is not a Kafka error"),
        ("requests --api Heartbeat --topic t --close", "Heartbeat requests cannot be chosen by topic"),
        ("requests --close --probability 50", "at most 1, not 50"),
        ("rebalance billing", "\"billing\" has no members"),
        ("elect-unclean t-0", "The partition has a leader"),
    ] {
        let error = chaos(&cluster, arguments).error_line();
        assert!(error.contains(expected), "{arguments}: {error}");
    }
}

#[test]
fn the_controls_do_nothing_without_the_token_which_only_the_user_can_read() {
    let cluster = Cluster::start(1, &[]);
    let secrets = cluster.directory.path().join(".floodmark-chaos");
    assert_eq!(fs::metadata(&secrets).unwrap().permissions().mode() & 0o777, 0o700);
    let page_url = chaos(&cluster, "console").output();
    let (address, token) = page_url.trim().strip_prefix("http://").unwrap().split_once("/#").unwrap();
    assert!(address.starts_with("127.0.0.1:") && !cluster.process.stdout().contains(token));
    let status_of = |request_line: &str, headers: &str, body: &str| {
        let mut socket = TcpStream::connect(address).unwrap();
        let request = format!("{request_line} HTTP/1.0\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        socket.write_all(request.as_bytes()).unwrap();
        let mut status_line = [0; 12];
        socket.read_exact(&mut status_line).unwrap();
        String::from_utf8_lossy(&status_line[9..]).into_owned()
    };
    let kill = r#"{"fault": "kill", "node": 1}"#;
    let host = format!("Host: {address}");
    for request_line in ["POST /faults", "OPTIONS /faults", "GET /status", "PUT /demo-load", "GET /view/cluster"] {
        assert_eq!(status_of(request_line, &host, kill), "401", "{request_line}");
    }
    for wrong in [format!("Authorization: Bearer {}", &token[1..]), format!("Cookie: token={token}")] {
        assert_eq!(status_of("POST /faults", &format!("{host}\r\n{wrong}"), kill), "401");
    }
    assert_eq!(status_of("POST /faults", &format!("Host: rebound.test\r\nAuthorization: Bearer {token}"), kill), "421");
    let headers = format!("{host}\r\nAuthorization: Bearer {token}");
    for malformed in ["", r#"{"fault": "heal", "node": 1}"#, r#"{"fault": "requests", "close": true, "cont": 1}"#] {
        assert_eq!(status_of("POST /faults", &headers, malformed), "400", "{malformed}");
    }
    let status: Value = serde_json::from_str(&chaos(&cluster, "status --json").output()).unwrap();
    assert_eq!(status["timeline"].as_array().unwrap().len(), 0);
    let error_as_number = r#"{"fault": "requests", "api": "Produce", "error": 6}"#;
    for fault in [error_as_number, kill, r#"{"fault": "start", "node": "1"}"#] {
        assert_eq!(status_of("POST /faults", &headers, fault), "200", "{fault}");
    }
}

#[test]
fn a_node_of_floodmark_serve_has_no_controls_and_no_fault_claims_to_reach_it() {
    let mut cluster = Cluster::start(1, &[]);
    cluster.kill_node(1);
    let _by_hand = cluster.restart_node(1);
    assert!(!Http::new(cluster.console_url(1)).get("/").1.contains("Chaos"));
    for fault in ["wipe 1", "start 1", "kill 1", "cut 1 clients", "requests --close", "heal"] {
        assert!(chaos(&cluster, fault).error_line().contains("node 1 was started by hand"), "{fault}");
    }
    assert!(Process::start(floodmark().arg("cluster-node")).error_line().contains("only `floodmark cluster` can"));
}

#[test]
fn a_seed_repeats_its_faults_and_the_exit_code_is_the_commands() {
    let script = r#"until "$F" chaos status --json | grep -q 'healed the cluster"},{'; do sleep 0.1; done; exit 5"#;
    let mut runs = ["--chaos --seed=1", "--chaos --seed=1", "--chaos --seed=2"].map(|flags| run_script(flags, script));
    let [first, again, other] = runs.each_mut().map(|run| {
        assert_eq!(run.wait().code(), Some(5), "{}", run.stderr());
        let report = run.stderr().split_once("repeats:\n").unwrap().1.to_owned();
        Vec::from_iter(report.lines().take(3).map(|line| line.split_once(" s  ").unwrap().1.to_owned()))
    });
    assert_eq!(first, again);
    assert_ne!(first, other);
}

#[test]
fn the_report_says_that_it_cannot_check_a_deleted_topic() {
    let mut run = run_script("--chaos --topic=t", r#""$F" produce t one two; "$F" topics delete t --yes"#);
    run.output();
    assert!(run.stderr().ends_with("deleted, which had 2 of the records.\n"), "{}", run.stderr());
}

#[test]
fn the_report_names_the_producers_that_took_a_risk() {
    let mut run = run_script("--chaos --topic=t", r#""$F" produce t one two; "$F" produce t three --acks 1"#);
    run.output();
    let report = Regex::new(" +").unwrap().replace_all(&run.stderr(), " ").into_owned();
    assert!(report.contains("\n floodmark all yes 2 0 -\n floodmark 1 no "), "{report}");
    assert!(report.ends_with(" loss, duplicates, reordering\n"), "{report}");
}
