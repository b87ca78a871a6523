//! Tests of `floodmark cluster` as a test suite uses it: on free ports, in a temporary directory, and around a command.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process_group, test_kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{Cluster, Process, command_with_clean_env, floodmark, free_ports, send_signal, wait_until};

/// `floodmark cluster` with free ports, and a temporary directory in `parent`. `$FLOODMARK` names the binary.
fn temporary_cluster(parent: &TempDir) -> Command {
    let mut command = floodmark();
    command.args(["cluster", "--port=0", "--temp"]);
    command.env("TMPDIR", parent.path()).env("FLOODMARK", env!("CARGO_BIN_EXE_floodmark"));
    command
}

/// Starts a temporary cluster with `flags`, around a shell script.
fn start_script(parent: &TempDir, flags: &[&str], script: &str) -> Process {
    Process::start(temporary_cluster(parent).args(flags).args(["--", "sh", "-c", script]))
}

/// Waits for the line that `--json` prints.
fn wait_until_ready(cluster: &mut Process) -> Value {
    cluster.wait_for_output("}\n");
    serde_json::from_str(cluster.stdout().lines().next().unwrap()).unwrap()
}

fn node_pids(ready: &Value) -> Vec<u32> {
    Vec::from_iter(ready["nodes"].as_array().unwrap().iter().map(|node| node["pid"].as_u64().unwrap() as u32))
}

fn entries(directory: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()));
    paths.sort();
    paths
}

#[test]
fn a_command_finds_its_topics_and_has_standard_output_to_itself() {
    let parent = TempDir::new().unwrap();
    let script = r#"
        set -e
        "$FLOODMARK" topics list
        "$FLOODMARK" produce orders paid --partition 2 --bootstrap-server "$KAFKA_BOOTSTRAP_SERVERS" >&2
        "$FLOODMARK" consume orders --group billing --from-beginning --until-end
        "$FLOODMARK" configs describe --broker 1 | grep -c 'group.initial.rebalance.delay.ms  *0 '
    "#;
    let mut cluster = start_script(&parent, &["--topic=orders:3", "--topic=audit"], script);
    assert_eq!(cluster.output(), "audit\norders\npaid\n1\n");
    assert!(cluster.stderr().contains("The cluster is ready"));
    assert_eq!(entries(parent.path()), [] as [PathBuf; 0]);
}

#[test]
fn the_exit_code_is_the_one_that_a_shell_would_give_and_nothing_is_left() {
    let parent = TempDir::new().unwrap();
    let commands: [(&[&str], i32); 4] = [
        (&["sh", "-c", "exit 42"], 42),
        (&["sh", "-c", "kill -9 $$"], 137),
        (&["no-such-program"], 127),
        (&["/"], 126),
    ];
    for (command, code) in commands {
        let mut cluster = Process::start(temporary_cluster(&parent).args(["--nodes=1", "--json", "--"]).args(command));
        assert_eq!(cluster.wait().code(), Some(code), "{}", cluster.stderr());
        assert_eq!(cluster.stderr().contains("cannot run"), [126, 127].contains(&code));
        let node = Pid::from_raw(node_pids(&wait_until_ready(&mut cluster))[0] as i32).unwrap();
        assert!(test_kill_process(node).is_err());
        assert_eq!(entries(parent.path()), [] as [PathBuf; 0]);
    }
}

#[test]
fn twenty_clusters_run_at_once() {
    let parent = TempDir::new().unwrap();
    let mut clusters =
        Vec::from_iter((0..20).map(|_| Process::start(temporary_cluster(&parent).args(["--json", "--topic=t"]))));
    let all_ready = Vec::from_iter(clusters.iter_mut().map(wait_until_ready));
    for (index, ready) in all_ready.iter().enumerate() {
        let servers = ready["bootstrap_servers"].as_str().unwrap();
        let run = |arguments: &[&str]| {
            Process::start(floodmark().args(arguments).env("FLOODMARK_BOOTSTRAP_SERVERS", servers)).output()
        };
        run(&["produce", "t", &index.to_string()]);
        assert_eq!(run(&["consume", "t", "--from-beginning", "--until-end"]), format!("{index}\n"));
    }
    for cluster in &mut clusters {
        cluster.stop();
        assert_eq!(cluster.stdout().lines().count(), 1);
    }
    assert_eq!(entries(parent.path()), [] as [PathBuf; 0]);
}

#[test]
fn a_signal_goes_to_the_command_which_still_has_its_cluster() {
    let parent = TempDir::new().unwrap();
    let script = r#"
        trap 'trap "" INT TERM; "$FLOODMARK" produce t last && exit 7' INT TERM
        echo started
        while :; do sleep 0.05; done
    "#;
    for (signal, is_for_group) in [(Signal::TERM, false), (Signal::INT, false), (Signal::INT, true)] {
        let mut command = temporary_cluster(&parent);
        let mut cluster = Process::start(command.args(["--topic=t", "--", "sh", "-c", script]).process_group(0));
        cluster.wait_for_output("started");
        if is_for_group {
            kill_process_group(Pid::from_raw(cluster.pid() as i32).unwrap(), signal).unwrap();
        } else {
            send_signal(cluster.pid(), signal);
        }
        assert_eq!(cluster.wait().code(), Some(7), "{}", cluster.stderr());
        assert!(!cluster.stderr().contains("is down"), "{}", cluster.stderr());
    }
}

#[cfg(target_os = "linux")]
#[test]
fn ctrl_c_reaches_the_command_even_if_that_has_left_the_process_group() {
    use std::io::Write;
    use std::process::Stdio;

    let parent = TempDir::new().unwrap();
    let output = parent.path().join("output");
    let program = r#"trap "exit 7" INT; echo started; while :; do sleep 0.05; done"#;
    // `timeout` moves into a process group of its own.
    for wrapper in ["", "timeout 600"] {
        let line = format!(r#"exec "$FLOODMARK" cluster --port=0 --temp --nodes=1 -- {wrapper} sh -c '{program}'"#);
        // `script` runs the line in a terminal, and types its own input there.
        let mut script = command_with_clean_env("script");
        script.args(["--quiet", "--return", "--command", &line, "/dev/null"]).env("SHELL", "/bin/sh");
        script.env("TMPDIR", parent.path()).env("FLOODMARK", env!("CARGO_BIN_EXE_floodmark"));
        let mut terminal = script.stdin(Stdio::piped()).stdout(fs::File::create(&output).unwrap()).spawn().unwrap();
        wait_until("the command has started", || fs::read_to_string(&output).unwrap().contains("started"));
        terminal.stdin.as_ref().unwrap().write_all(b"\x03").unwrap();
        wait_until("the command has ended", || terminal.try_wait().unwrap().is_some());
        assert_eq!(terminal.wait().unwrap().code(), Some(7));
    }
}

#[test]
fn the_kafka_variables_of_an_application_are_left_to_it() {
    let parent = TempDir::new().unwrap();
    let mut command = temporary_cluster(&parent);
    command.args(["--nodes=1", "--", "printenv", "KAFKA_COMPRESSION_TYPE"]).env("KAFKA_COMPRESSION_TYPE", "none");
    assert_eq!(Process::start(&mut command).output(), "none\n");
}

#[cfg(target_os = "linux")]
#[test]
fn a_cluster_stops_if_it_cannot_print_its_json() {
    let parent = TempDir::new().unwrap();
    let mut command = command_with_clean_env("sh");
    command.args(["-c", r#"exec "$0" cluster --port=0 --temp --json >/dev/full"#, env!("CARGO_BIN_EXE_floodmark")]);
    assert!(Process::start(command.env("TMPDIR", parent.path())).error_line().contains("No space left"));
    assert_eq!(entries(parent.path()), [] as [PathBuf; 0]);
}

#[test]
fn the_directory_of_a_killed_cluster_is_removed_by_the_next_unless_it_is_wanted() {
    let parent = TempDir::new().unwrap();
    let start = || {
        let mut cluster = Process::start(temporary_cluster(&parent).args(["--nodes=1", "--json"]));
        let directory = PathBuf::from(wait_until_ready(&mut cluster)["data_dir"].as_str().unwrap());
        (cluster, directory)
    };
    let kill = |mut cluster: Process, directory: &Path| {
        send_signal(cluster.pid(), Signal::KILL);
        cluster.wait();
        let has_node_exited = || fs::File::open(directory.join("node-1/.lock")).unwrap().try_lock().is_ok();
        wait_until("the node has exited", has_node_exited);
    };
    let (mut running, running_directory) = start();
    let (abandoned, abandoned_directory) = start();
    let (reopened, reopened_directory) = start();
    assert_eq!(fs::metadata(&running_directory).unwrap().permissions().mode() & 0o777, 0o700);
    kill(abandoned, &abandoned_directory);
    kill(reopened, &reopened_directory);
    let copy = abandoned_directory.with_extension("copy");
    Process::start(Command::new("cp").arg("-R").args([&abandoned_directory, &copy])).output();
    let mut reopen = floodmark();
    reopen.args(["cluster", "--nodes=1", "--port=0", "--data-dir"]).arg(&reopened_directory).args(["--", "true"]);
    Process::start(&mut reopen).output();

    start_script(&parent, &["--nodes=1"], "true").output();
    let mut kept = [running_directory, reopened_directory, copy];
    kept.sort();
    assert_eq!(entries(parent.path()), kept);
    running.stop();
}

#[test]
fn a_topic_that_cannot_be_had_fails_the_start_and_the_command_is_not_run() {
    let parent = TempDir::new().unwrap();
    let error = |flags: &[&str]| {
        let mut cluster = start_script(&parent, &[&["--nodes=1"], flags].concat(), "echo ran");
        let line = cluster.error_line();
        assert_eq!(cluster.stdout(), "");
        line
    };
    assert!(error(&["--topic=a b"]).contains(r#"cannot create the topic "a b""#));
    assert!(error(&["--topic=t:2", "--topic=t:3"]).contains("it exists already, with 2 partitions instead of 3"));
    assert_eq!(entries(parent.path()), [] as [PathBuf; 0]);

    let mut refused = start_script(&parent, &["--topic=t:0"], "echo ran");
    assert_eq!(refused.wait().code(), Some(2));
    assert!(refused.stderr().contains(r#"must be from 1 to 65535, not "0""#));
}

#[test]
fn a_kept_directory_keeps_its_records_from_one_command_to_the_next() {
    let directory = TempDir::new().unwrap();
    let run = |arguments: &str| {
        let mut command = floodmark();
        command.args(["cluster", "--port=0", "--topic=t:2", "--data-dir"]).arg(directory.path());
        Process::start(command.args(["--", env!("CARGO_BIN_EXE_floodmark")]).args(arguments.split(' '))).output()
    };
    run("produce t kept");
    assert_eq!(run("consume t --from-beginning --until-end"), "kept\n");
}

#[test]
fn the_bootstrap_variable_gives_way_to_a_flag_and_is_named_if_it_is_wrong() {
    let cluster = Cluster::start(1, &[]);
    let list_topics = |flags: &[&str]| {
        Process::start(floodmark().args(["topics", "list"]).args(flags).env("FLOODMARK_BOOTSTRAP_SERVERS", "no port"))
    };
    list_topics(&["--bootstrap-server", &cluster.bootstrap()]).output();
    assert!(list_topics(&[]).error_line().contains("$FLOODMARK_BOOTSTRAP_SERVERS"));
}

#[test]
fn health_waits_for_a_cluster_to_appear_and_gives_its_last_answer_when_the_time_is_up() {
    let parent = TempDir::new().unwrap();
    let port = free_ports(3);
    let wait_for_health = |timeout_ms: &str| {
        let server = format!("--bootstrap-server=127.0.0.1:{port}");
        Process::start(floodmark().args(["health", "--wait", "--timeout-ms", timeout_ms, &server]))
    };
    let mut waiting = wait_for_health("120000");
    assert!(wait_for_health("1000").error_line().contains("gave up after 1000 ms"));

    let mut command = floodmark();
    command.args(["cluster", "--temp", "--json", &format!("--port={port}")]).env("TMPDIR", parent.path());
    let mut cluster = Process::start(&mut command);
    assert!(waiting.output().starts_with("Healthy"));

    let ready = wait_until_ready(&mut cluster);
    send_signal(node_pids(&ready)[2], Signal::KILL);
    cluster.wait_for_output("node 3 is down");
    wait_until("health gives up with the problem", || {
        let mut health = wait_for_health("2000");
        health.wait().code() == Some(3) && health.stdout().contains("Broker 3 is down")
    });
    cluster.stop();
}
