//! Short runs against real nodes. They need namespaces, and the programs of other packages, which Cargo does not build
//! for them: `cargo test --workspace --no-run && cargo test --workspace --test live -- --ignored`.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::TempDir;

const JEPSEN: &str = env!("CARGO_BIN_EXE_jepsen");
const VALID: i32 = 0;
const INVALID: i32 = 1;
const COULD_NOT_RUN: i32 = 2;
const LOSS: i32 = 4;

/// Lets only one test run at a time. A run's load does not ease when its nodes fall behind, and two runs can need more
/// than two cores.
static MACHINE: ReentrantMutex<()> = ReentrantMutex::new(());

/// A directory that stands in for both the working directory and `/tmp`. It holds the lock on [`MACHINE`].
struct TestDirectory {
    directory: TempDir,
    _machine_lock: ReentrantMutexGuard<'static, ()>,
}

impl TestDirectory {
    fn new() -> Self {
        let _machine_lock = MACHINE.lock();
        let directory = TempDir::new().unwrap();
        fs::create_dir(directory.path().join("tmp")).unwrap();
        Self { directory, _machine_lock }
    }

    fn command(&self, arguments: &str) -> Command {
        // A background job of a shell ignores SIGINT, and the harness would inherit that.
        let mut command = Command::new("/usr/bin/env");
        command.args(["--default-signal=INT", JEPSEN]);
        command
            .args(arguments.split(' '))
            .current_dir(&self.directory)
            .env("TMPDIR", self.directory.path().join("tmp"));
        if !arguments.starts_with("check") && !arguments.contains("--binary") {
            command.arg("--binary").arg(floodmark());
        }
        command
    }

    fn run(&self, arguments: &str, code: i32) -> String {
        expect_exit_code(&mut self.command(arguments), code)
    }

    /// Writes a program for `--binary` whose nodes run the shell `script`.
    fn write_broker(&self, name: &str, script: &str) {
        let path = self.directory.path().join(name);
        fs::write(&path, format!("#!/bin/sh\n[ $1 = serve ] || exit 0\n{script}\n")).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    }

    fn only_run(&self) -> PathBuf {
        fs::read_dir(self.directory.path().join("jepsen-runs")).unwrap().next().unwrap().unwrap().path()
    }

    /// The scratch directories and the processes of the runs that were started from this directory.
    fn leftovers(&self) -> Vec<PathBuf> {
        let list = |path: &Path| fs::read_dir(path).unwrap().flatten().map(|entry| entry.path());
        let mark = format!("TMPDIR={}", self.directory.path().display());
        let was_started_here =
            |process: &PathBuf| fs::read_to_string(process.join("environ")).is_ok_and(|all| all.contains(&mark));
        list(&self.directory.path().join("tmp")).chain(list(Path::new("/proc")).filter(was_started_here)).collect()
    }

    fn wait_until_nothing_is_left(&self) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !self.leftovers().is_empty() {
            assert!(Instant::now() < deadline, "{:?}", self.leftovers());
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

fn floodmark() -> PathBuf {
    let program = Path::new(JEPSEN).with_file_name("floodmark");
    assert!(program.exists(), "there is no {}: run `cargo test --workspace --no-run` first", program.display());
    program
}

/// Runs `command`, asserts its exit code, and returns all that it printed.
fn expect_exit_code(command: &mut Command, code: i32) -> String {
    let output = command.output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(code), "{printed}");
    printed
}

/// Runs nodes that have the planted `bug`, and asserts that the run is invalid and shows `anomaly`.
fn assert_bug_is_blamed(bug: &str, anomaly: &str, flags: &str) {
    let test_directory = TestDirectory::new();
    let mut command = test_directory.command(&format!("{flags} --binary"));
    let printed = expect_exit_code(command.arg(floodmark().with_file_name("planted-node")).env("BUG", bug), INVALID);
    assert!(printed.contains(anomaly), "{bug}: {printed}");
}

#[test]
#[ignore = "needs namespaces"]
fn the_usual_run_is_valid_leaves_only_its_folder_and_checks_the_same_again() {
    let test_directory = TestDirectory::new();
    let printed = test_directory.run("--seed 1", VALID);
    test_directory.wait_until_nothing_is_left();
    let run = test_directory.only_run();
    let read = |name| fs::read_to_string(test_directory.only_run().join(name)).unwrap();
    assert!(read("node-3.log").contains("is ready"));

    let page = read("report.html");
    assert!(!["src=", "href=", "url(", "@import"].iter().any(|reference| page.contains(reference)));
    fs::remove_file(run.join("report.html")).unwrap();
    assert!(printed.ends_with(&expect_exit_code(test_directory.command("check").arg(&run), VALID)));
    assert_eq!(read("report.html"), page);

    let history = read("history.jsonl");
    let last_poll = history.lines().rfind(|line| line.contains(r#""reading":"final""#)).unwrap();
    fs::write(run.join("history.jsonl"), history.replace(&format!("{last_poll}\n"), "")).unwrap();
    assert!(expect_exit_code(test_directory.command("check").arg(&run), INVALID).contains("unseen"));
}

#[test]
#[ignore = "needs namespaces"]
fn a_run_that_would_prove_too_little_goes_on() {
    TestDirectory::new().run("--faults kill,pause --targets leader --seconds 1 --seed 7", VALID);
}

#[test]
#[ignore = "needs namespaces"]
fn moves_and_changes_of_voters_are_valid_beside_other_faults() {
    TestDirectory::new()
        .run("--nodes 5 --faults reassign+kill,reseat+pause,reassign+reseat --seconds 15 --seed 9", VALID);
}

#[test]
#[ignore = "needs namespaces"]
fn slow_disks_and_lost_files_are_valid() {
    TestDirectory::new().run("--faults slow-disk,slow-disk-all+kill,lose-file --seconds 25 --seed 10", VALID);
}

#[test]
#[ignore = "needs namespaces"]
fn share_groups_are_valid_when_their_leaders_and_their_coordinator_fail() {
    let faults = "--faults kill,isolate,pause,power-loss-all --targets leader,coordinator";
    TestDirectory::new().run(&format!("--workloads shares {faults} --seconds 20 --seed 11"), VALID);
}

#[test]
#[ignore = "needs namespaces"]
fn five_nodes_are_valid() {
    TestDirectory::new().run("--nodes 5 --seconds 40 --seed 2", VALID);
}

#[test]
#[ignore = "needs namespaces"]
fn cutting_all_power_loses_records_only_with_write_caching() {
    let flags = "--faults power-loss-all --seconds 15 --seed 3";
    TestDirectory::new().run(flags, VALID);
    assert!(TestDirectory::new().run(&format!("{flags} --write-caching"), LOSS).contains("lost-write"));
}

#[test]
#[ignore = "needs namespaces"]
fn a_broker_that_only_claims_to_flush_is_blamed() {
    let test_directory = TestDirectory::new();
    let never_flush = "--override log.write.caching=true";
    test_directory.write_broker("cheat", &format!("exec '{}' \"$@\" {never_flush}", floodmark().display()));
    let printed = test_directory.run("--faults power-loss-all --seconds 10 --seed 3 --binary cheat", INVALID);
    assert!(printed.contains("lost-write") && test_directory.only_run().join("data/node-1").is_dir(), "{printed}");
}

#[test]
#[ignore = "needs namespaces"]
fn each_planted_bug_in_transactions_is_blamed() {
    let bugs =
        [("SkipsVerification", "stuck-partition"), ("MissesLaterAborts", "G1a"), ("DropsMarkers", "torn-transaction")];
    for (bug, anomaly) in bugs {
        assert_bug_is_blamed(bug, anomaly, "--workloads transactions --faults kill --seconds 20 --seed 8");
    }
}

#[test]
#[ignore = "needs namespaces"]
fn each_planted_bug_in_share_groups_is_blamed() {
    for (bug, anomaly, flags) in [
        ("DeliversAbortedRecords", "aborted-delivery", "--faults kill --seconds 5"),
        ("IgnoresRenewals", "double-lock", "--faults kill --seconds 20"),
        ("ConfirmsBeforeStoring", "delivery-after-acceptance", "--faults isolate --seconds 25"),
    ] {
        assert_bug_is_blamed(bug, anomaly, &format!("--workloads shares {flags} --seed 8"));
    }
}

#[test]
#[ignore = "needs namespaces"]
fn acks_1_loses_records_under_a_partition() {
    assert!(
        TestDirectory::new()
            .run("--acks 1 --faults isolate --targets leader --seconds 10 --seed 4", LOSS)
            .contains("lost-write")
    );
}

#[test]
#[ignore = "needs namespaces"]
fn killing_the_isr_loses_records_only_by_an_unclean_election() {
    let flags = "--nodes 5 --faults kill-isr --targets leader --workloads queue --seconds 10 --seed 5";
    assert!(TestDirectory::new().run(&format!("{flags} --unclean"), LOSS).contains("lost-write"));
    TestDirectory::new().run(flags, VALID);
}

#[test]
#[ignore = "needs namespaces"]
fn a_harness_that_runs_out_of_files_says_so_and_does_not_blame_the_nodes() {
    let test_directory = TestDirectory::new();
    let lower_the_harness_limit = "prlimit --pid $PPID --nofile=200";
    let sync_many = r#"cd "$(sed -n s/^log.dirs=//p "$2")" && touch $(seq 300) && sync $(seq 300)"#;
    test_directory.write_broker("hoarder", &format!("{lower_the_harness_limit} && {sync_many}; exec sleep 600"));
    let printed = test_directory.run("--faults power-loss --binary hoarder", COULD_NOT_RUN);
    assert!(printed.contains("Too many open files"), "{printed}");
    test_directory.wait_until_nothing_is_left();
}

#[test]
#[ignore = "needs namespaces"]
fn nothing_is_left_after_ctrl_c_or_a_crash() {
    for (flags, is_ctrl_c) in [("", true), ("", false), (" --loopback", true), (" --loopback", false)] {
        let test_directory = TestDirectory::new();
        let mut command = test_directory.command(&format!("--faults pause{flags}"));
        let mut harness = command.stdout(Stdio::piped()).process_group(0).spawn().unwrap();
        let mut progress = BufReader::new(harness.stdout.take().unwrap()).lines();
        assert!(progress.any(|line| line.unwrap().contains("acknowledged")));
        assert!(test_directory.leftovers().len() > 3);
        let pid = Pid::from_child(&harness);
        let killed = if is_ctrl_c { kill_process_group(pid, Signal::INT) } else { kill_process(pid, Signal::KILL) };
        killed.unwrap();
        assert!(!harness.wait().unwrap().success());
        test_directory.wait_until_nothing_is_left();
    }
}

#[test]
#[ignore = "needs namespaces"]
fn without_namespaces_it_says_what_to_change_and_offers_loopback() {
    let test_directory = TestDirectory::new();
    assert!(
        expect_exit_code(test_directory.command("--seed 6").env("PATH", "/nowhere"), COULD_NOT_RUN)
            .contains("apt-get install util-linux")
    );
    let forbidding = |flags: &str| {
        let script = format!(r#"echo 0 >/proc/sys/user/max_net_namespaces; exec "$0" --binary "$1" --seed 6 {flags}"#);
        let mut command = Command::new("unshare");
        command
            .args(["--map-root-user", "sh", "-ec", &script, JEPSEN])
            .arg(floodmark())
            .current_dir(&test_directory.directory);
        command
    };
    let advice = expect_exit_code(&mut forbidding(""), COULD_NOT_RUN);
    assert!(advice.contains("sysctl") && advice.contains("--loopback"), "{advice}");
    expect_exit_code(&mut forbidding("--loopback --seconds 20"), VALID);
}

#[test]
fn a_bad_flag_is_named_before_anything_starts() {
    for (flags, message) in [
        ("--faults kill+fire", r#""fire" is not a fault"#),
        ("--replicas 5", "--replicas 5 needs as many nodes"),
        ("--loopback --faults kill+isolate", "isolate needs namespaces"),
        ("--set min.insync.replicas=1", "cannot change min.insync.replicas"),
        ("--set log.write.caching=true", "cannot change log.write.caching"),
        ("--faults reseat+wipe", "it takes --nodes 5"),
        ("--set verbose", "KEY=VALUE"),
        ("check absent", "cannot check absent"),
    ] {
        let test_directory = TestDirectory::new();
        let printed = test_directory.run(flags, COULD_NOT_RUN);
        assert!(
            printed.contains(message) && !test_directory.directory.path().join("jepsen-runs").exists(),
            "{printed}"
        );
    }
}
