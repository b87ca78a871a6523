//! Runs the examples of `docs/testing-your-app.md` as a user would. The Python ones get the wheel, in a new environment
//! outside the checkout.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::harness::{Process, command_with_clean_env, floodmark};
use crate::kafka::class_path;
use crate::tour::INSTALL_DIRECTORY;

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");
const BINARY: &str = env!("CARGO_BIN_EXE_floodmark");

/// `floodmark cluster`, up to the `--` before its command.
fn cluster_around(mut program: Command, flags: &str) -> Command {
    program.args(["cluster", "--port=0", "--temp"]).args(flags.split(' ')).arg("--");
    program
}

/// Builds the wheel, and installs it into a new environment in `home`, with what the examples need.
fn install_wheel(home: &Path) {
    let run = |command: &mut Command| Process::start(command.current_dir(home)).output();
    let pip = || Command::new(home.join("venv/bin/pip"));
    run(Command::new("python3").args(["-m", "venv", "venv"]));
    run(pip().args(["wheel", "--no-deps", &format!("{CHECKOUT}/python")]).env("FLOODMARK_BINARY", BINARY));
    run(pip().args(["install", "--no-index", "--find-links=.", "floodmark"]));
    let versions = format!("--constraint={CHECKOUT}/tests/clients/python/requirements.txt");
    run(pip().args(["install", &versions, "pytest", "confluent-kafka"]));
}

#[test]
#[ignore = "needs Python"]
fn the_wheel_brings_the_fixture_and_chaos_catches_a_consumer_that_commits_first() {
    let home = TempDir::new().unwrap();
    install_wheel(home.path());
    for file in ["test_failover.py", "test_shipper.py", "shipper.py"] {
        fs::copy(format!("{CHECKOUT}/examples/python/{file}"), home.path().join(file)).unwrap();
    }
    fs::copy(format!("{CHECKOUT}/tests/clients/python/test_wheel.py"), home.path().join("test_wheel.py")).unwrap();
    let installed = |program: &str| {
        let mut command = command_with_clean_env(home.path().join("venv/bin").join(program).to_str().unwrap());
        command.current_dir(&home);
        command
    };
    let with_fixture = Process::start(installed("pytest").args(["--strict-markers", "-k", "not shipper"])).output();
    assert!(with_fixture.contains("8 passed"), "{with_fixture}");

    let under_chaos = |version: &str| {
        let mut cluster = cluster_around(installed("floodmark"), "--topic=orders --topic=shipments --chaos --seed=3");
        Process::start(cluster.args(["venv/bin/pytest", "-k", version]))
    };
    let mut careless = under_chaos("commit_first");
    assert_eq!(careless.wait().code(), Some(1), "{}", careless.stderr());
    assert!(careless.stdout().contains("AssertionError: these orders were committed"), "{}", careless.stdout());
    assert!(under_chaos("ship_first").output().contains("1 passed"));
}

#[test]
#[ignore = "needs Go"]
fn the_go_example_passes() {
    let path = format!("{}:{}", Path::new(BINARY).parent().unwrap().display(), std::env::var("PATH").unwrap());
    let mut go = command_with_clean_env("go");
    go.args(["test", "-v", "-count=1"]).current_dir(format!("{CHECKOUT}/examples/go")).env("PATH", path);
    assert!(Process::start(&mut go).output().contains("--- PASS"));
}

#[test]
#[ignore = "needs Java and Maven"]
fn the_java_example_passes() {
    let mut cluster = cluster_around(floodmark(), "--topic=orders:1");
    cluster.args(["java", "-cp", &class_path("pom"), &format!("{CHECKOUT}/examples/java/Failover.java")]);
    Process::start(&mut cluster).output();
}

#[test]
#[ignore = "needs Node"]
fn the_node_example_passes() {
    let mut cluster = cluster_around(floodmark(), "--topic=orders:1");
    cluster.args(["node", "--test", "failover.test.mjs"]).current_dir(INSTALL_DIRECTORY.join("node"));
    assert!(Process::start(&mut cluster).output().contains("pass 1"));
}
