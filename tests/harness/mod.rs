//! Runs real `floodmark` processes for the integration tests, on free ports and in temporary directories.
//!
//! The `cluster`, `clients` and `parity` test binaries each include the files of this folder that they need, by
//! `#[path]`.

#![allow(dead_code, reason = "each test binary uses its own part of this")]

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

/// How long a test waits for any one condition. It is generous because only a failing test waits this long.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

/// Calls `poll` until it returns a value. Panics after [`WAIT_TIMEOUT`], naming the condition `what`.
pub fn eventually<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Waits until `condition` is true. Panics after [`WAIT_TIMEOUT`], naming the condition `what`.
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    eventually(what, || condition().then_some(()));
}

/// Finds `count` consecutive free ports, and returns the first.
///
/// The ports lie below the kernel's ephemeral range, and each test process takes them from a block of its own, so they
/// stay free while a node restarts. A node's console listens 1000 below its client port, so no block starts 1000 below
/// another.
pub fn free_ports(count: u16) -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let slot = (std::process::id() % 40) as u16;
    let block = 12_000 + slot / 4 * 2000 + slot % 4 * 250;
    let next = || block + TAKEN.fetch_add(count, Ordering::Relaxed);
    let is_free = |&first: &u16| (first..first + count).all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok());
    std::iter::repeat_with(next).find(is_free).unwrap()
}

/// A command that runs the `floodmark` binary under test.
pub fn floodmark() -> Command {
    command_with_clean_env(env!("CARGO_BIN_EXE_floodmark"))
}

/// A command that inherits no environment variable which a node would read, so that the developer's shell cannot change
/// a test's result.
pub fn command_with_clean_env(program: &str) -> Command {
    let mut command = Command::new(program);
    let variable_names = std::env::vars_os().map(|(name, _)| name);
    for name in variable_names.filter(|name| name.to_str().is_some_and(floodmark_config::Properties::reads_variable)) {
        command.env_remove(name);
    }
    command.env_remove("RUST_LOG").env_remove("FLOODMARK_BOOTSTRAP_SERVERS").env_remove("FLOODMARK_CHAOS_URL");
    command
}

pub fn without_version_line(log: &str) -> String {
    log.split_inclusive('\n').filter(|line| !line.contains(" INFO starting Floodmark ")).collect()
}

pub fn send_signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// A child process whose standard output and standard error go to files. Dropping this kills the process.
pub struct Process {
    child: Child,
    /// Holds the files `in`, `out` and `err`.
    output: TempDir,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self::with_input(command, "")
    }

    /// Starts `command` with `input` as its standard input.
    pub fn with_input(command: &mut Command, input: &str) -> Self {
        let output = TempDir::new().unwrap();
        let create = |name| File::create(output.path().join(name)).unwrap();
        create("in").write_all(input.as_bytes()).unwrap();
        let input = Stdio::from(File::open(output.path().join("in")).unwrap());
        let child = command.stdin(input).stdout(create("out")).stderr(create("err")).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")), output }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Everything that the process has written to standard output so far.
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path().join("out")).unwrap()).into_owned()
    }

    /// Everything that the process has written to standard error so far.
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path().join("err")).unwrap()).into_owned()
    }

    /// Waits until `text` appears on standard output or standard error. Panics if the process exits without printing
    /// it.
    pub fn wait_for_output(&mut self, text: &str) {
        wait_until(&format!("the process prints {text:?}"), || {
            // Check for an exit before reading the output. In the other order, a process that prints the text and exits
            // in between would fail the test.
            let exit = self.child.try_wait().unwrap();
            let printed = self.stdout() + &self.stderr();
            assert!(
                exit.is_none() || printed.contains(text),
                "the process exited with {exit:?} before printing {text:?}:\n{printed}"
            );
            printed.contains(text)
        });
    }

    pub fn wait(&mut self) -> ExitStatus {
        eventually("the process ends", || self.child.try_wait().unwrap())
    }

    /// Waits for the process to exit successfully, and returns its standard output.
    pub fn output(&mut self) -> String {
        assert!(self.wait().success(), "{}{}", self.stdout(), self.stderr());
        self.stdout()
    }

    /// Like [`Self::output`], for a long job that prints a line after each step. [`WAIT_TIMEOUT`] applies to each step
    /// rather than to the whole job.
    pub fn output_of_long_job(&mut self) -> String {
        while !self.has_ended() {
            let printed = self.stdout();
            let what = format!("the process takes a step after {:?}", printed.lines().last());
            wait_until(&what, || self.has_ended() || self.stdout() != printed);
        }
        self.output()
    }

    fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits for the process to exit with status 1 and exactly one line on standard error, and returns that line. A node
    /// may have logged its version before it.
    pub fn error_line(&mut self) -> String {
        let code = self.wait().code();
        let error = without_version_line(&self.stderr());
        assert_eq!((code, error.lines().count()), (Some(1), 1), "{error}");
        error
    }

    /// Sends SIGTERM, and requires a clean exit.
    pub fn stop(&mut self) {
        send_signal(self.pid(), Signal::TERM);
        self.output();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() && self.child.try_wait().is_ok_and(|exit| exit.is_none()) {
            let printed = self.stderr();
            let tail_start = printed.floor_char_boundary(printed.len().saturating_sub(8000));
            eprintln!("--- process {}\n{}", self.pid(), &printed[tail_start..]);
        }
        // Errors are ignored: the process may have exited already, and a destructor must not panic.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A local cluster, started by `floodmark cluster`. Its nodes are numbered from 1.
pub struct Cluster {
    /// The `floodmark cluster` process, which is the parent of the nodes.
    pub process: Process,
    /// The client port of node 1. The other nodes have the ports that follow it.
    pub port: u16,
    nodes: u16,
    /// The `--override` flags that the cluster was started with.
    overrides: Vec<String>,
    pub directory: TempDir,
    /// The path of a client properties file. If set, every command gets it as `--command-config`.
    pub command_config: Option<String>,
}

impl Cluster {
    /// Starts a cluster and waits until it is ready. Each of `overrides` is a `name=value` setting for all nodes.
    pub fn start(nodes: u16, overrides: &[&str]) -> Self {
        Self::start_in(TempDir::new().unwrap(), nodes, overrides)
    }

    /// Like [`Self::start`], in a directory that may already hold the nodes' data.
    pub fn start_in(directory: TempDir, nodes: u16, overrides: &[&str]) -> Self {
        let port = free_ports(nodes);
        let overrides = Vec::from_iter(overrides.iter().map(|setting| format!("--override={setting}")));
        let process = launch(directory.path(), nodes, port, &overrides);
        Self { process, port, nodes, overrides, directory, command_config: None }
    }

    /// Starts the cluster again on the same data, once every process of the previous run has exited.
    pub fn restart(&mut self) {
        self.process.wait();
        self.wait_until_all_nodes_exit();
        self.process = launch(self.directory.path(), self.nodes, self.port, &self.overrides);
    }

    /// Waits until every data directory is unlocked. A node holds that lock until its process exits.
    fn wait_until_all_nodes_exit(&self) {
        let is_gone =
            |id| File::open(self.data_directory(id).join(".lock")).map_or(true, |lock| lock.try_lock().is_ok());
        wait_until("every node has ended", || (1..=self.nodes).all(is_gone));
    }

    /// The brokers' addresses, as a value for `bootstrap.servers`.
    pub fn bootstrap(&self) -> String {
        self.process.stdout().lines().find_map(|line| line.strip_prefix("bootstrap.servers=")).unwrap().to_owned()
    }

    pub fn data_directory(&self, id: u16) -> PathBuf {
        self.directory.path().join(format!("node-{id}"))
    }

    /// The log output of node `id`, as started by `floodmark cluster`.
    pub fn log(&self, id: u16) -> String {
        fs::read_to_string(self.data_directory(id).with_extension("log")).unwrap()
    }

    /// The concatenated segment files of a partition, such as `orders-0`, on node `id`.
    pub fn segment_bytes(&self, id: u16, partition: &str) -> Vec<u8> {
        let mut files: Vec<_> =
            fs::read_dir(self.data_directory(id).join(partition)).unwrap().map(|entry| entry.unwrap().path()).collect();
        files.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
        files.sort();
        files.iter().flat_map(|path| fs::read(path).unwrap()).collect()
    }

    /// The id of the process that `floodmark cluster` started for node `id`.
    pub fn pid(&self, id: u16) -> u32 {
        let printed = self.process.stdout();
        let prefix = format!("node {id}  pid ");
        printed.lines().find_map(|line| line.strip_prefix(&prefix)?.split(' ').next()?.parse().ok()).unwrap()
    }

    /// The URL of a node's console.
    pub fn console_url(&self, id: u16) -> String {
        let printed = self.process.stdout();
        let prefix = format!("node {id}  ");
        let line = printed.lines().find(|line| line.starts_with(&prefix)).unwrap();
        line.split("  ").find_map(|part| part.strip_prefix("console ")).unwrap().to_owned()
    }

    /// Kills node `id` with SIGKILL, and waits until `floodmark cluster` reports that it is down.
    pub fn kill_node(&mut self, id: u16) {
        send_signal(self.pid(id), Signal::KILL);
        self.process.wait_for_output(&format!("node {id} is down"));
    }

    /// Restarts a node that is down, and waits until it is ready. Dropping the result kills the node again.
    pub fn restart_node(&self, id: u16) -> Process {
        let mut node = self.start_node(id);
        node.wait_for_output("is ready");
        node
    }

    /// Restarts a node without waiting for it, for when it cannot become ready until another node is back.
    pub fn start_node(&self, id: u16) -> Process {
        self.start_node_with_flags(id, "")
    }

    /// Runs the restart command that `floodmark cluster` printed when the node went down, with `flags` appended.
    pub fn start_node_with_flags(&self, id: u16, flags: &str) -> Process {
        let printed = self.process.stdout();
        let command =
            printed.lines().skip_while(|line| !line.starts_with(&format!("node {id} is down"))).nth(1).unwrap();
        Process::start(Command::new("sh").arg("-c").arg(format!("exec {command} {flags}")))
    }

    /// Starts one more node, which knows only the address of node 1's controller listener, and waits until it is ready.
    ///
    /// If `roles` is `broker,controller`, the node joins the quorum as an observer. `directories` names its log
    /// directories.
    pub fn add_node(&self, id: u16, roles: &str, directories: &[&str]) -> Process {
        let first_node_properties = fs::read_to_string(self.data_directory(1).with_extension("properties")).unwrap();
        let voter = first_node_properties
            .lines()
            .find_map(|line| line.strip_prefix("controller.quorum.voters=1@")?.split(',').next())
            .unwrap();
        let port = free_ports(2);
        let file = self.data_directory(id).with_extension("properties");
        let controller_listener =
            if roles == "broker" { String::new() } else { format!(",CONTROLLER://127.0.0.1:{}", port + 1) };
        let directories =
            Vec::from_iter(directories.iter().map(|name| self.data_directory(id).join(name).display().to_string()));
        let lines = [
            format!("node.id={id}\nprocess.roles={roles}\ncontroller.listener.names=CONTROLLER\nmin.insync.replicas=2"),
            format!(
                "listeners=PLAINTEXT://127.0.0.1:{port}{controller_listener}\ncontroller.quorum.bootstrap.servers={voter}"
            ),
            format!("log.dirs={}", directories.join(",")),
        ];
        fs::write(&file, lines.join("\n")).unwrap();
        let mut node = Process::start(floodmark().arg("serve").arg(file));
        node.wait_for_output("is ready");
        node
    }

    /// Writes a file beside the nodes' data, and returns its path.
    pub fn write_file(&self, name: &str, content: &str) -> String {
        let path = self.directory.path().join(name);
        fs::write(&path, content).unwrap();
        path.display().to_string()
    }

    /// Runs a `floodmark` command with `--json`, and parses its output.
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{arguments} --json"))).unwrap()
    }

    /// Starts a `floodmark` command against the cluster. `arguments` is split at each space.
    pub fn command(&self, arguments: &str, input: &str) -> Process {
        self.command_at(&self.bootstrap(), arguments, input)
    }

    /// Like [`Self::command`], with `servers` as the bootstrap servers.
    pub fn command_at(&self, servers: &str, arguments: &str, input: &str) -> Process {
        let config = self.command_config.iter().flat_map(|file| ["--command-config", file]);
        Process::with_input(
            floodmark().args(arguments.split(' ')).args(["--bootstrap-server", servers]).args(config),
            input,
        )
    }

    /// Runs a `floodmark` command, requires it to succeed, and returns its standard output.
    pub fn run(&self, arguments: &str) -> String {
        self.command(arguments, "").output()
    }

    /// The partitions of `topic`, as `topics describe --json` prints them.
    pub fn partitions(&self, topic: &str) -> Vec<Value> {
        let described: Value = serde_json::from_str(&self.run(&format!("topics describe {topic} --json"))).unwrap();
        described[0]["partitions"].as_array().unwrap().clone()
    }

    /// Creates a topic, and waits until every broker knows of it.
    pub fn create_topic(&self, topic: &str, flags: &str) {
        self.run(format!("topics create {topic} {flags}").trim_end());
        for server in self.bootstrap().split(',') {
            let list = || self.command_at(server, "topics list", "").output();
            wait_until("the topic is known", || list().lines().any(|name| name == topic));
        }
    }

    /// Waits until `field` has `value` in the description of partition 0 of `topic`.
    pub fn wait_for_partition_field(&self, topic: &str, field: &str, value: Value) {
        wait_until(&format!("{field} is {value}"), || self.partitions(topic)[0][field] == value);
    }

    /// Waits until every replica of `topic` is in the ISR, with its high watermark at the first replica's log end
    /// offset.
    pub fn wait_until_in_sync(&self, topic: &str) {
        let has_caught_up =
            |log: &Value, first: &Value| log["high_watermark"].is_i64() && log["high_watermark"] == first["log_end"];
        let is_in_sync = |partition: &Value| {
            let logs = partition["logs"].as_array().unwrap();
            partition["out_of_sync"].as_array().unwrap().is_empty()
                && logs.iter().all(|log| has_caught_up(log, &logs[0]))
        };
        wait_until("every replica is in sync", || self.partitions(topic).iter().all(is_in_sync));
    }
}

/// Starts `floodmark cluster`, and waits until it reports that the cluster is ready.
fn launch(directory: &Path, nodes: u16, port: u16, overrides: &[String]) -> Process {
    let flags = [format!("--nodes={nodes}"), format!("--port={port}")];
    let mut process =
        Process::start(floodmark().arg("cluster").args(flags).arg("--data-dir").arg(directory).args(overrides));
    process.wait_for_output("The cluster is ready");
    process
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // The process may have exited already. The nodes stop by themselves once their parent is gone.
        let _ = self.process.child.kill();
        if std::thread::panicking() {
            for id in 1..=self.nodes {
                println!("--- node {id}\n{}", self.log(id));
            }
        } else {
            self.wait_until_all_nodes_exit();
        }
    }
}
