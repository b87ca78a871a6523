//! Real `floodmark` processes, on free ports and in temporary directories.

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

pub const PATIENCE: Duration = Duration::from_secs(120);

/// Asks until there is an answer.
pub fn eventually<T>(what: &str, mut ask: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(answer) = ask() {
            return answer;
        }
        assert!(Instant::now() < deadline, "it never came about that {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// The first of `count` free ports in a row. They lie below the range that the kernel hands out by itself, and each
/// test process takes them from a block of its own, so they stay free while a node restarts. No block lies 1000 below
/// another, where the consoles go.
pub fn free_ports(count: u16) -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let slot = (std::process::id() % 40) as u16;
    let block = 12_000 + slot / 4 * 2000 + slot % 4 * 250;
    let next = || block + TAKEN.fetch_add(count, Ordering::Relaxed);
    let is_free = |&first: &u16| (first..first + count).all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok());
    std::iter::repeat_with(next).find(is_free).unwrap()
}

pub fn floodmark() -> Command {
    undisturbed(env!("CARGO_BIN_EXE_floodmark"))
}

/// A command that inherits no variable which a node would read.
pub fn undisturbed(program: &str) -> Command {
    let (mut command, names) = (Command::new(program), std::env::vars_os().map(|(name, _)| name));
    for name in names.filter(|name| name.to_str().is_some_and(floodmark_config::Properties::reads_variable)) {
        command.env_remove(name);
    }
    command.env_remove("RUST_LOG");
    command
}

pub fn send_signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// A process with its output in files. It is killed when this is dropped.
pub struct Process {
    child: Child,
    output: TempDir,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self::with_input(command, "")
    }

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

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path().join("out")).unwrap()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path().join("err")).unwrap()).into_owned()
    }

    pub fn until_it_says(&mut self, text: &str) {
        eventually(&format!("the process says {text:?}"), || {
            let (exit, said) = (self.child.try_wait().unwrap(), self.stdout() + &self.stderr());
            assert!(exit.is_none() || said.contains(text), "it ended with {exit:?} before saying {text:?}:\n{said}");
            said.contains(text).then_some(())
        });
    }

    pub fn wait(&mut self) -> ExitStatus {
        eventually("the process ends", || self.child.try_wait().unwrap())
    }

    /// Waits for it to succeed, and returns its standard output.
    pub fn output(&mut self) -> String {
        assert!(self.wait().success(), "{}{}", self.stdout(), self.stderr());
        self.stdout()
    }

    /// As [`Self::output`], for a long job that prints a line after each step. [`PATIENCE`] is then for one step.
    pub fn output_by_steps(&mut self) -> String {
        while !self.has_ended() {
            let said = self.stdout();
            let what = format!("the process takes a step after {:?}", said.lines().last());
            eventually(&what, || (self.has_ended() || self.stdout() != said).then_some(()));
        }
        self.output()
    }

    fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits for it to fail with one line, and returns that.
    pub fn error_line(&mut self) -> String {
        assert_eq!((self.wait().code(), self.stderr().lines().count()), (Some(1), 1), "{}", self.stderr());
        self.stderr()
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
            let said = self.stderr();
            eprintln!(
                "--- process {}\n{}",
                self.pid(),
                &said[said.floor_char_boundary(said.len().saturating_sub(8000))..]
            );
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// `floodmark cluster`.
pub struct Cluster {
    pub process: Process,
    pub port: u16,
    nodes: u16,
    overrides: Vec<String>,
    pub directory: TempDir,
    /// The client's properties that commands are given.
    pub command_config: Option<String>,
}

impl Cluster {
    pub fn start(nodes: u16, overrides: &[&str]) -> Self {
        Self::start_in(TempDir::new().unwrap(), nodes, overrides)
    }

    pub fn start_in(directory: TempDir, nodes: u16, overrides: &[&str]) -> Self {
        let port = free_ports(nodes);
        let overrides = ["group.initial.rebalance.delay.ms=0"]
            .iter()
            .chain(overrides)
            .map(|setting| format!("--override={setting}"));
        let overrides: Vec<_> = overrides.collect();
        let process = launch(directory.path(), nodes, port, &overrides);
        Self { process, port, nodes, overrides, directory, command_config: None }
    }

    /// Runs it again on the same data, once every process of the last run has ended.
    pub fn run_again(&mut self) {
        self.process.wait();
        self.until_no_node_runs();
        self.process = launch(self.directory.path(), self.nodes, self.port, &self.overrides);
    }

    /// A node holds the lock on its directory until its process has ended.
    fn until_no_node_runs(&self) {
        let is_gone = |id| File::open(self.data(id).join(".lock")).map_or(true, |lock| lock.try_lock().is_ok());
        eventually("every node has ended", || (1..=self.nodes).all(is_gone).then_some(()));
    }

    pub fn bootstrap(&self) -> String {
        self.process.stdout().lines().find_map(|line| line.strip_prefix("bootstrap.servers=")).unwrap().to_owned()
    }

    pub fn data(&self, id: u16) -> PathBuf {
        self.directory.path().join(format!("node-{id}"))
    }

    pub fn log(&self, id: u16) -> String {
        fs::read_to_string(self.data(id).with_extension("log")).unwrap()
    }

    /// The content of a partition's segments on one node, such as that of `orders-0`.
    pub fn segments(&self, id: u16, partition: &str) -> Vec<u8> {
        let mut files: Vec<_> =
            fs::read_dir(self.data(id).join(partition)).unwrap().map(|entry| entry.unwrap().path()).collect();
        files.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
        files.sort();
        files.iter().flat_map(|path| fs::read(path).unwrap()).collect()
    }

    pub fn pid(&self, id: u16) -> u32 {
        let (said, prefix) = (self.process.stdout(), format!("node {id}  pid "));
        said.lines().find_map(|line| line.strip_prefix(&prefix)?.split(' ').next()?.parse().ok()).unwrap()
    }

    /// The URL of a node's console.
    pub fn console(&self, id: u16) -> String {
        let (said, prefix) = (self.process.stdout(), format!("node {id}  "));
        let line = said.lines().find(|line| line.starts_with(&prefix)).unwrap();
        line.split("  ").find_map(|part| part.strip_prefix("console ")).unwrap().to_owned()
    }

    pub fn kill_node(&mut self, id: u16) {
        send_signal(self.pid(id), Signal::KILL);
        self.process.until_it_says(&format!("node {id} is down"));
    }

    /// Runs the command that the cluster printed when the node went down.
    pub fn bring_back(&self, id: u16) -> Process {
        let mut node = self.start_node(id);
        node.until_it_says("is ready");
        node
    }

    /// The same without waiting, for a node that cannot be ready before another is back.
    pub fn start_node(&self, id: u16) -> Process {
        self.start_node_with(id, "")
    }

    pub fn start_node_with(&self, id: u16, flags: &str) -> Process {
        let said = self.process.stdout();
        let command = said.lines().skip_while(|line| !line.starts_with(&format!("node {id} is down"))).nth(1).unwrap();
        Process::start(Command::new("sh").arg("-c").arg(format!("exec {command} {flags}")))
    }

    /// One more node, which knows only where the first controller is. With `roles` of `broker,controller` it observes.
    pub fn join(&self, id: u16, roles: &str, directories: &[&str]) -> Process {
        let founder = fs::read_to_string(self.data(1).with_extension("properties")).unwrap();
        let voter = founder
            .lines()
            .find_map(|line| line.strip_prefix("controller.quorum.voters=1@")?.split(',').next())
            .unwrap();
        let (port, file) = (free_ports(2), self.data(id).with_extension("properties"));
        let controller =
            if roles == "broker" { String::new() } else { format!(",CONTROLLER://127.0.0.1:{}", port + 1) };
        let directories = Vec::from_iter(directories.iter().map(|name| self.data(id).join(name).display().to_string()));
        let lines = [
            format!("node.id={id}\nprocess.roles={roles}\ncontroller.listener.names=CONTROLLER\nmin.insync.replicas=2"),
            format!("listeners=PLAINTEXT://127.0.0.1:{port}{controller}\ncontroller.quorum.bootstrap.servers={voter}"),
            format!("log.dirs={}", directories.join(",")),
        ];
        fs::write(&file, lines.join("\n")).unwrap();
        let mut node = Process::start(floodmark().arg("serve").arg(file));
        node.until_it_says("is ready");
        node
    }

    /// Writes a file beside the nodes' data, and returns its path.
    pub fn file(&self, name: &str, content: &str) -> String {
        let path = self.directory.path().join(name);
        fs::write(&path, content).unwrap();
        path.display().to_string()
    }

    pub fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{words} --json"))).unwrap()
    }

    /// Starts a `floodmark` command against the cluster. The words are separated by single spaces.
    pub fn command(&self, words: &str, input: &str) -> Process {
        self.command_at(&self.bootstrap(), words, input)
    }

    pub fn command_at(&self, servers: &str, words: &str, input: &str) -> Process {
        let config = self.command_config.iter().flat_map(|file| ["--command-config", file]);
        Process::with_input(
            floodmark().args(words.split(' ')).args(["--bootstrap-server", servers]).args(config),
            input,
        )
    }

    pub fn run(&self, words: &str) -> String {
        self.command(words, "").output()
    }

    /// Each partition, as `topics describe --json` gives it.
    pub fn partitions(&self, topic: &str) -> Vec<Value> {
        let described: Value = serde_json::from_str(&self.run(&format!("topics describe {topic} --json"))).unwrap();
        described[0]["partitions"].as_array().unwrap().clone()
    }

    /// Creates a topic, and waits until every broker knows of it.
    pub fn create(&self, topic: &str, flags: &str) {
        self.run(format!("topics create {topic} {flags}").trim_end());
        for server in self.bootstrap().split(',') {
            let list = || self.command_at(server, "topics list", "").output();
            eventually("the topic is known", || list().lines().any(|name| name == topic).then_some(()));
        }
    }

    pub fn until_partition(&self, topic: &str, field: &str, value: Value) {
        eventually(&format!("{field} is {value}"), || (self.partitions(topic)[0][field] == value).then_some(()));
    }

    pub fn until_in_sync(&self, topic: &str) {
        let is_level =
            |log: &Value, first: &Value| log["high_watermark"].is_i64() && log["high_watermark"] == first["log_end"];
        let is_in_sync = |partition: &Value| {
            let logs = partition["logs"].as_array().unwrap();
            partition["out_of_sync"].as_array().unwrap().is_empty() && logs.iter().all(|log| is_level(log, &logs[0]))
        };
        eventually("every replica is in sync", || self.partitions(topic).iter().all(is_in_sync).then_some(()));
    }
}

fn launch(directory: &Path, nodes: u16, port: u16, overrides: &[String]) -> Process {
    let flags = [format!("--nodes={nodes}"), format!("--port={port}")];
    let mut process =
        Process::start(floodmark().arg("cluster").args(flags).arg("--data-dir").arg(directory).args(overrides));
    process.until_it_says("The cluster is ready");
    process
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = self.process.child.kill();
        if std::thread::panicking() {
            (1..=self.nodes).for_each(|id| println!("--- node {id}\n{}", self.log(id)));
        } else {
            self.until_no_node_runs();
        }
    }
}
