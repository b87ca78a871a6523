//! Tests of a node in an awkward process environment: output that nobody reads, a terminal that closes, and a data
//! directory whose parent is unreadable.

use std::fs::{self, Permissions};
use std::io::{PipeReader, PipeWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::harness::{
    Cluster, Process, command_with_clean_env, eventually, floodmark, free_ports, send_signal, wait_until,
};

const FLOODMARK: &str = env!("CARGO_BIN_EXE_floodmark");

/// A process whose standard output and standard error go to one pipe that is full from the start, so that its first
/// write blocks.
struct BlockedOutputProcess {
    child: Child,
    pipe: PipeReader,
}

impl BlockedOutputProcess {
    fn start(mut command: Command) -> Self {
        let (pipe, writer) = std::io::pipe().unwrap();
        fill_pipe(&writer);
        let child = command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
        Self { child, pipe }
    }

    fn wait(&mut self) -> ExitStatus {
        eventually("the process ends", || self.child.try_wait().unwrap())
    }

    fn stop(&mut self) {
        send_signal(self.child.id(), Signal::TERM);
        assert!(self.wait().success());
    }
}

impl Drop for BlockedOutputProcess {
    fn drop(&mut self) {
        // Errors are ignored: the process may have exited already, and a destructor must not panic.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn fill_pipe(mut pipe: &PipeWriter) {
    fcntl_setfl(pipe, OFlags::NONBLOCK).unwrap();
    while pipe.write(b"\n").is_ok() {}
    fcntl_setfl(pipe, OFlags::empty()).unwrap();
}

/// Adds the arguments that start a node. `command` is `floodmark` itself, or a wrapper such as `nohup floodmark`.
fn serve_command(mut command: Command, directory: &TempDir, port: u16) -> Command {
    command.current_dir(directory).args(["serve", "--override=log.dirs=parent/data"]);
    command.arg(format!("--override=listeners=PLAINTEXT://127.0.0.1:{port}"));
    command
}

fn wait_until_writable(port: u16) {
    let arguments = ["produce", "t", "a", "-b", &format!("127.0.0.1:{port}")];
    wait_until("the node accepts a write", || Process::start(floodmark().args(arguments)).wait().success());
}

#[test]
fn a_node_whose_log_nobody_reads_serves_and_stops_cleanly() {
    let directory = TempDir::new().unwrap();
    let port = free_ports(1);
    let mut node = BlockedOutputProcess::start(serve_command(floodmark(), &directory, port));
    wait_until_writable(port);
    node.stop();
    assert!(directory.path().join("parent/data/clean-stop").exists());
}

#[test]
fn a_node_that_fails_exits_even_if_nobody_reads_its_error() {
    let directory = TempDir::new().unwrap();
    let mut command = serve_command(floodmark(), &directory, free_ports(1));
    command.arg("--override=num.partitions=0");
    assert_eq!(BlockedOutputProcess::start(command).wait().code(), Some(1));
}

#[test]
fn queued_log_lines_are_written_before_a_node_exits() {
    let directory = TempDir::new().unwrap();
    let port = free_ports(1);
    let mut node = BlockedOutputProcess::start(serve_command(floodmark(), &directory, port));
    wait_until_writable(port);
    send_signal(node.child.id(), Signal::TERM);
    let mut log = String::new();
    node.pipe.read_to_string(&mut log).unwrap();
    assert!(log.contains("is ready") && log.ends_with("stopped\n"), "{}", log.trim());
}

#[test]
fn a_local_cluster_and_a_mirror_whose_output_nobody_reads_work_and_stop() {
    let directory = TempDir::new().unwrap();
    let port = free_ports(1);
    let mut command = floodmark();
    command.args(["cluster", "--nodes=1", &format!("--port={port}"), "--data-dir"]).arg(directory.path());
    let mut source = BlockedOutputProcess::start(command);
    wait_until_writable(port);

    let target = Cluster::start(1, &[]);
    let mut command = floodmark();
    command.args(["mirror", "--topics=t", "--from", &format!("127.0.0.1:{port}"), "--to", &target.bootstrap()]);
    let mut mirror = BlockedOutputProcess::start(command);
    wait_until("the record is copied", || {
        let mut consume = target.command("consume t --until-end", "");
        consume.wait().success() && consume.stdout().starts_with("a\n")
    });
    mirror.stop();
    source.stop();
}

#[test]
fn sighup_stops_a_node_cleanly_unless_it_runs_under_nohup() {
    let directory = TempDir::new().unwrap();
    let port = free_ports(1);
    let start_under_and_hang_up = |program: &str, flags: &[&str]| {
        let mut command = command_with_clean_env(program);
        command.args(flags).arg(FLOODMARK);
        let mut node = Process::start(&mut serve_command(command, &directory, port));
        node.wait_for_output("is ready");
        send_signal(node.pid(), Signal::HUP);
        node
    };
    // Reset SIGHUP to its default, because these tests may be running under nohup themselves.
    start_under_and_hang_up("env", &["--default-signal=HUP"]).output();
    assert!(directory.path().join("parent/data/clean-stop").exists());

    let mut node = start_under_and_hang_up("nohup", &[]);
    wait_until_writable(port);
    node.stop();
}

#[test]
fn a_data_directory_whose_parent_cannot_be_read_starts_the_first_time() {
    let directory = TempDir::new().unwrap();
    let parent = directory.path().join("parent");
    fs::create_dir_all(parent.join("data")).unwrap();
    // Mode 0111 gives the owner what 0711 gives everybody else: it can enter the directory but not list it.
    fs::set_permissions(&parent, Permissions::from_mode(0o111)).unwrap();
    let mut command = floodmark();
    // Root ignores permissions unless it gives up these capabilities.
    if rustix::process::geteuid().is_root() {
        command = command_with_clean_env("setpriv");
        command.args(["--bounding-set=-dac_override,-dac_read_search", FLOODMARK]);
    }
    let port = free_ports(1);
    let mut node = Process::start(&mut serve_command(command, &directory, port));
    node.wait_for_output("is ready");
    wait_until_writable(port);
    node.stop();
    fs::set_permissions(&parent, Permissions::from_mode(0o700)).unwrap();
}
