//! Tests of the `health`, `groups`, `configs`, `elect`, `quorum`, `dump` and `completions` commands.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Cluster, Process, eventually, floodmark, wait_until};

/// Starts a `floodmark` command that needs no running cluster.
fn start_offline_command(arguments: &str) -> Process {
    Process::start(floodmark().args(arguments.split(' ')))
}

/// Waits until `floodmark health` with these flags reports exactly these kinds of problem, and checks its exit status.
fn wait_for_health_problems(cluster: &Cluster, flags: &str, kinds: &[&str]) {
    let exit_code = eventually(&format!("health finds {kinds:?}"), || {
        let mut health = cluster.command(&format!("health --json{flags}"), "");
        let code = health.wait().code();
        let report: Value = serde_json::from_str(&health.stdout()).ok()?;
        let found = report["problems"].as_array()?.iter().map(|problem| problem["kind"].as_str().unwrap());
        found.eq(kinds.iter().copied()).then_some(code)
    });
    assert_eq!(exit_code, Some(if kinds.is_empty() { 0 } else { 3 }));
}

#[test]
fn health_reports_problems_and_unsafe_restarts_and_elect_restores_the_preferred_leader() {
    let mut cluster = Cluster::start(3, &["auto.leader.rebalance.enable=false"]);
    cluster.create_topic("t", "--replica-assignment 3:1:2");
    wait_for_health_problems(&cluster, " --restart 1", &[]);
    cluster.kill_node(3);
    wait_for_health_problems(&cluster, "", &["broker_down", "voter_silent", "under_replicated"]);
    wait_for_health_problems(&cluster, " --restart 1", &["would_lose_quorum", "would_stop_writes"]);
    wait_for_health_problems(&cluster, " --restart 3", &[]);
    assert_eq!(cluster.command("elect t", "").wait().code(), Some(3));
    assert!(cluster.command("health --restart 9", "").error_line().contains("no node 9"));

    let _restarted = cluster.restart_node(3);
    wait_for_health_problems(&cluster, "", &[]);
    assert_eq!(cluster.json("elect"), json!([{"topic": "t", "partition": 0, "error": null}]));
    assert!(cluster.command("elect --unclean", "").error_line().contains("--yes"));

    let _fourth = cluster.add_node(4, "broker", &["a", "b"]);
    cluster.create_topic("spread", "--replica-assignment 4,4");
    fs::remove_dir_all(cluster.data_directory(4).join("b")).unwrap();
    wait_for_health_problems(&cluster, "", &["directory_failed", "no_leader"]);
    cluster.command("produce spread --partition 0", "still served\n").output();
}

#[test]
fn a_groups_lag_is_shown_and_its_offsets_are_reset_in_every_way_once_it_has_no_members() {
    let cluster = Cluster::start(1, &[]);
    cluster.create_topic("t", "");
    cluster.command("produce t", &"record\n".repeat(10)).output();
    cluster.run("consume t --group g --from-beginning -n 4");
    let mut lags = cluster.json("groups lag");
    assert!(lags[0].as_object_mut().unwrap().remove("lag_seconds").unwrap().is_f64());
    assert_eq!(
        lags,
        json!([{"group": "g", "topic": "t", "partition": 0, "committed": 4, "end": 10, "lag": 6, "member": null}])
    );
    for (flags, committed) in [
        ("--to-latest --dry-run", 4),
        ("--shift-by -3", 1),
        ("--to-offset 99", 10),
        ("--to-time 1h", 0),
        ("--to-latest", 10),
        ("--to-earliest --topic t", 0),
    ] {
        cluster.run(&format!("groups reset g {flags} --yes"));
        assert_eq!(cluster.json("groups lag g")[0]["committed"], committed, "{flags}");
    }
    let mut member = cluster.command("consume t --group g", "");
    member.wait_for_output("record");
    assert!(cluster.command("groups reset g --to-earliest --yes", "").error_line().contains("stop its consumers"));
    member.stop();
    cluster.run("groups delete g --yes");
    assert_eq!(cluster.json("groups list"), json!([]));
}

#[test]
fn settings_and_log_levels_change_while_a_node_runs() {
    let cluster = Cluster::start(1, &[]);
    cluster.create_topic("t", "");
    cluster.run("configs set --cluster log.retention.ms=5000000");
    let inherited = json!({"name": "retention.ms", "value": "5000000", "source": "cluster"});
    assert!(cluster.json("configs describe --topic t").as_array().unwrap().contains(&inherited));
    assert!(cluster.command("configs delete --topic t retention.sm", "").error_line().contains("retention.sm"));
    assert!(cluster.command("configs set --loggers 1 root=LOUD", "").error_line().contains("LOUD"));

    let client = cluster.write_file("client.properties", "client.id=line\\nbreak");
    cluster.run("configs set --loggers 1 kafka.request.logger=DEBUG");
    let loggers = cluster.run("configs describe --loggers 1");
    assert!(loggers.lines().any(|line| line.contains("kafka.request.logger") && line.contains("DEBUG")));
    cluster.run(&format!("produce t word --command-config {client}"));
    cluster.run("configs delete --loggers 1 kafka.request.logger");
    cluster.run("groups list");
    let log = cluster.log(1);
    assert!(
        log.lines().any(|line| line.contains("request Produce v") && line.contains(r#"client="line\nbreak""#)),
        "{log}"
    );
    assert!(!log.contains("ListGroups") && !log.contains("closed the connection"));
    cluster.run("configs set --loggers 1 root=DEBUG");
    wait_until("the node logs at the DEBUG level", || cluster.log(1).contains("closed the connection"));
}

#[test]
fn voters_are_added_and_removed_and_a_backup_brings_back_a_quorum_that_is_gone() {
    let mut cluster = Cluster::start(3, &[]);
    let has_vote = |cluster: &Cluster| {
        let quorum = cluster.json("quorum describe");
        Vec::from_iter(quorum["members"].as_array().unwrap().iter().map(|member| member["role"] != "observer"))
    };
    cluster.create_topic("t", "");
    let fourth = cluster.add_node(4, "broker,controller", &["a"]);
    assert_eq!(has_vote(&cluster), [true, true, true, false]);
    cluster.run("quorum add 4");
    assert_eq!(has_vote(&cluster), [true; 4]);
    cluster.run("quorum remove 4 --yes");
    assert_eq!(cluster.json("quorum upgrade"), json!({"format_level": 1, "raised": false}));
    drop(fourth);
    fs::remove_file(cluster.data_directory(4).with_extension("properties")).unwrap();

    let data = cluster.data_directory(2).display().to_string();
    let backup = cluster.directory.path().join("backup").display().to_string();
    let restore = format!("quorum restore {data}.properties --from {backup} --yes");
    assert!(start_offline_command(&format!("quorum backup {data} {backup}")).output().contains("1 topic"));
    let mode = std::os::unix::fs::MetadataExt::mode(&std::fs::metadata(&backup).unwrap());
    assert_eq!(mode & 0o777, 0o600, "the backup holds credentials, so only its owner may read it");
    assert!(start_offline_command(&format!("quorum backup {data} {backup}")).error_line().contains("exists already"));
    assert!(start_offline_command(&format!("dump metadata {backup}")).output().contains("topic name=\"t\""));
    assert!(start_offline_command(&restore).error_line().contains("in use by another process"));
    cluster.run("produce t after");
    cluster.process.stop();
    for id in 1..=3 {
        fs::remove_dir_all(cluster.data_directory(id).join("quorum")).unwrap();
    }
    start_offline_command(&restore).output();
    cluster.restart();
    for id in [1, 3] {
        cluster.run(&format!("quorum add {id}"));
    }
    assert_eq!(cluster.run("consume t --until-end"), "after\n");
}

#[test]
fn a_segment_is_printed_up_to_its_damage() {
    let mut cluster = Cluster::start(1, &[]);
    cluster.command("produce t --one-at-a-time --key k --compression zstd", "one\ntwo\x1b\n").output();
    cluster.process.stop();
    let path = cluster.data_directory(1).join("t-0/00000000000000000000.log");
    let dump = |flags: &str| start_offline_command(&format!("dump segment {} {flags}", path.display()));
    assert!(dump("--records").output().contains(r#"key="k" value="two\u001b""#));
    let mut bytes = fs::read(&path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&path, &bytes).unwrap();
    let mut damaged = dump("--json");
    assert!(damaged.error_line().contains("corrupt"));
    assert_eq!(serde_json::from_str::<Value>(&damaged.stdout()).unwrap()["codec"], "zstd");
}

#[test]
fn bash_completes_a_command() {
    let script = start_offline_command("completions bash").output()
        + "COMP_WORDS=(floodmark dra); COMP_CWORD=1; _floodmark floodmark dra floodmark; echo $COMPREPLY";
    assert_eq!(Process::with_input(&mut Command::new("bash"), &script).output(), "drain\n");
}
