//! Runs Apache Kafka's broker and tools, from jars that Maven downloads.

#![allow(dead_code, reason = "each test binary uses its own part of this")]

use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

use crate::harness::{Process, free_ports};

static CLASS_PATH: LazyLock<String> = LazyLock::new(|| class_path("pom"));

/// The Java class path of `tests/clients/kafka/<project>.xml`. Maven downloads the jars on first use.
pub fn class_path(project: &str) -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/kafka/classpath");
    let script_output = Command::new(script).arg(project).output().unwrap();
    assert!(script_output.status.success(), "{}", String::from_utf8_lossy(&script_output.stderr));
    String::from_utf8(script_output.stdout).unwrap().trim().to_owned()
}

/// A command that runs `class` with Kafka on its class path. `class` may also be the path of a Java source file.
pub fn java(class: &str, log_level: &str) -> Command {
    java_with(&CLASS_PATH, class, log_level)
}

pub fn java_with(class_path: &str, class: &str, log_level: &str) -> Command {
    let mut java = Command::new("java");
    java.args(["-Xmx512M", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", class_path]);
    java.arg(format!("-Dorg.slf4j.simpleLogger.defaultLogLevel={log_level}")).arg(class);
    java
}

/// A KRaft cluster of three Apache Kafka nodes, each both broker and controller.
pub struct Cluster {
    /// The client port of node 1. The other nodes have the ports that follow it.
    pub port: u16,
    _nodes: Vec<Process>,
    _directory: TempDir,
}

impl Cluster {
    pub fn start(settings: &[&str]) -> Self {
        Self::start_with_plugins(settings, &[])
    }

    /// `plugins` are the paths of Java source files, whose classes the settings may name.
    pub fn start_with_plugins(settings: &[&str], plugins: &[&str]) -> Self {
        let directory = TempDir::new().unwrap();
        let classes = directory.path().join("classes");
        for plugin in plugins {
            Process::start(java("com.sun.tools.javac.Main", "error").args([plugin, "-d"]).arg(&classes)).output();
        }
        let class_path = format!("{}:{}", *CLASS_PATH, classes.display());
        let port = free_ports(6);
        let voters = Vec::from_iter((1..=3).map(|id| format!("{id}@127.0.0.1:{}", port + 2 + id))).join(",");
        let start = |id: u16| {
            let data = directory.path().join(id.to_string());
            let file = directory.path().join(format!("{id}.properties"));
            let node_settings = [
                format!("node.id={id}\nprocess.roles=broker,controller\nlog.dirs={}", data.display()),
                format!("listeners=PLAINTEXT://127.0.0.1:{},CONTROLLER://127.0.0.1:{}", port + id - 1, port + 2 + id),
                format!("controller.listener.names=CONTROLLER\ncontroller.quorum.voters={voters}"),
                "log.initial.task.delay.ms=0".to_owned(),
            ];
            fs::write(&file, node_settings.join("\n") + "\n" + &settings.join("\n")).unwrap();
            let format = ["format", "-t", "Zmxvb2RtYXJrLXBhcml0eQ", "-c"];
            Process::start(java("kafka.tools.StorageTool", "error").args(format).arg(&file)).output();
            Process::start(java_with(&class_path, "kafka.Kafka", "info").arg(&file))
        };
        let mut nodes = Vec::from_iter((1..=3).map(start));
        for node in &mut nodes {
            node.wait_for_output("Kafka Server started");
        }
        Self { port, _nodes: nodes, _directory: directory }
    }

    pub fn bootstrap(&self) -> String {
        Vec::from_iter((self.port..self.port + 3).map(|port| format!("127.0.0.1:{port}"))).join(",")
    }
}
