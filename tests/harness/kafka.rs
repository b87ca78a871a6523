//! Apache Kafka, from Maven Central.

#![allow(dead_code, reason = "each test binary uses its own part of this")]

use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

use crate::harness::{Process, free_ports};

static CLASS_PATH: LazyLock<String> = LazyLock::new(|| class_path("pom"));

pub fn class_path(project: &str) -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/kafka/classpath");
    let found = Command::new(script).arg(project).output().unwrap();
    assert!(found.status.success(), "{}", String::from_utf8_lossy(&found.stderr));
    String::from_utf8(found.stdout).unwrap().trim().to_owned()
}

/// `class` may also be the path of a source file.
pub fn java(class: &str, log_level: &str) -> Command {
    java_with(&CLASS_PATH, class, log_level)
}

pub fn java_with(class_path: &str, class: &str, log_level: &str) -> Command {
    let mut java = Command::new("java");
    java.args(["-Xmx512M", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", class_path]);
    java.arg(format!("-Dorg.slf4j.simpleLogger.defaultLogLevel={log_level}")).arg(class);
    java
}

/// Three nodes, whose client ports begin at `port`.
pub struct Cluster {
    pub port: u16,
    _nodes: Vec<Process>,
    _directory: TempDir,
}

impl Cluster {
    pub fn start(settings: &[&str]) -> Self {
        let (directory, port) = (TempDir::new().unwrap(), free_ports(6));
        let voters = Vec::from_iter((1..=3).map(|id| format!("{id}@127.0.0.1:{}", port + 2 + id))).join(",");
        let start = |id: u16| {
            let (data, file) =
                (directory.path().join(id.to_string()), directory.path().join(format!("{id}.properties")));
            let own = [
                format!("node.id={id}\nprocess.roles=broker,controller\nlog.dirs={}", data.display()),
                format!("listeners=PLAINTEXT://127.0.0.1:{},CONTROLLER://127.0.0.1:{}", port + id - 1, port + 2 + id),
                format!("controller.listener.names=CONTROLLER\ncontroller.quorum.voters={voters}"),
                "log.initial.task.delay.ms=0".to_owned(),
            ];
            fs::write(&file, own.join("\n") + "\n" + &settings.join("\n")).unwrap();
            let format = ["format", "-t", "Zmxvb2RtYXJrLXBhcml0eQ", "-c"];
            Process::start(java("kafka.tools.StorageTool", "error").args(format).arg(&file)).output();
            Process::start(java("kafka.Kafka", "info").arg(&file))
        };
        let mut nodes = Vec::from_iter((1..=3).map(start));
        nodes.iter_mut().for_each(|node| node.until_it_says("Kafka Server started"));
        Self { port, _nodes: nodes, _directory: directory }
    }

    pub fn bootstrap(&self) -> String {
        Vec::from_iter((self.port..self.port + 3).map(|port| format!("127.0.0.1:{port}"))).join(",")
    }
}
