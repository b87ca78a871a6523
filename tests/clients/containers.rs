//! Tests the files in `deploy/`, as far as that is possible without a container engine.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use regex_lite::Regex;
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Cluster, Process, command_with_clean_env, floodmark, free_ports, wait_until};
use crate::http::Http;
use crate::secured::CertificateAuthority;
use crate::tour::python_script;

pub const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");

/// The phrases of Kafka's log that the modules of Testcontainers wait for.
const READY_PHRASES: [&str; 3] =
    ["Transitioning from RECOVERY to RUNNING", "[KafkaServer id=1] started", "Kafka Server started"];

/// The image's scripts under a temporary root directory. The absolute paths in them are moved under that root too.
pub struct Container {
    root: TempDir,
}

impl Container {
    pub fn new() -> Self {
        let container = Self { root: TempDir::new().unwrap() };
        container.copy(Path::new(&format!("{DEPLOY}/image")), container.root.path());
        container.copy(Path::new(&format!("{DEPLOY}/entrypoint")), &container.path("usr/local/bin/entrypoint"));
        fs::create_dir_all(container.volume()).unwrap();
        container
    }

    fn copy(&self, from: &Path, to: &Path) {
        if from.is_dir() {
            fs::create_dir_all(to).unwrap();
            for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
                self.copy(&entry.path(), &to.join(entry.file_name()));
            }
        } else {
            let content = self.move_paths(&fs::read_to_string(from).unwrap());
            install_file(to, &content, from.metadata().unwrap().permissions().mode() & 0o777);
        }
    }

    fn move_paths(&self, text: &str) -> String {
        let absolute_path = Regex::new(r"([\s=-])/(etc|var|mnt|opt|tmp|bitnami)/").unwrap();
        absolute_path.replace_all(text, format!("${{1}}{}/$2/", self.root.path().display())).into_owned()
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.root.path().join(relative)
    }

    pub fn volume(&self) -> PathBuf {
        self.path("var/lib/kafka/data")
    }

    /// A command that runs in the image's working directory. `program` is a path, or the name of one of its scripts.
    pub fn command(&self, program: &str) -> Command {
        let scripts = self.path("usr/local/bin");
        let binaries = Path::new(env!("CARGO_BIN_EXE_floodmark")).parent().unwrap().display();
        let mut command = command_with_clean_env(scripts.join(program).to_str().unwrap());
        let path = format!("{}:{binaries}:{}", scripts.display(), std::env::var("PATH").unwrap());
        command.current_dir(self.volume()).env("PATH", path);
        command
    }

    /// A command that gives the container a shell script in place of its default command.
    fn script(&self, script: &str) -> Command {
        let mut command = self.command("entrypoint");
        command.args(["sh", "-c", &self.move_paths(&format!(" {script}"))]);
        command
    }
}

/// Has another process write the file. If this one had it open while another test forked, running the file could fail
/// with "text file busy".
fn install_file(path: &Path, content: &str, mode: u32) {
    let mut install = Command::new("install");
    Process::with_input(install.args([&format!("--mode={mode:o}"), "/dev/stdin"]).arg(path), content).output();
}

/// What `deployment.py` makes of a compose file or of Kubernetes' manifests.
#[derive(Deserialize)]
pub struct Deployment {
    pub documents: Vec<Value>,
    /// Each node's variables, with every address on loopback.
    pub nodes: Vec<BTreeMap<String, String>>,
}

impl Deployment {
    pub fn read(file: &str, flags: &[&str]) -> Self {
        let mut script = python_script("deployment");
        script.args([file, &free_ports(16).to_string()]).args(flags);
        serde_json::from_str(&Process::start(&mut script).output()).unwrap()
    }
}

/// Starts a node with the environment of each container in `deploy/<file>`, and requires the nodes to form a cluster
/// that survives the loss of one.
fn assert_forms_a_cluster(file: &str, flags: &[&str]) {
    let nodes = Deployment::read(&format!("{DEPLOY}/{file}"), flags).nodes;
    let containers = Vec::from_iter(nodes.iter().map(|_| Container::new()));
    let entrypoint = |index: usize, arguments: &[&str]| {
        Process::start(containers[index].command("entrypoint").args(arguments).envs(&nodes[index]))
    };
    let mut running = Vec::from_iter((0..nodes.len()).map(|index| entrypoint(index, &["serve"])));
    for (variables, process) in nodes.iter().zip(&mut running) {
        process.wait_for_output("is ready");
        Http::new(format!("http://{}", variables["KAFKA_HTTP_LISTENER"])).wait_for_status("/readyz/in-sync", 200);
        assert!(!process.stderr().contains("unknown setting"), "{}", process.stderr());
    }
    let mut listeners =
        nodes[0]["KAFKA_ADVERTISED_LISTENERS"].split(',').filter(|listener| !listener.starts_with("CONTROLLER"));
    let server = listeners.next_back().unwrap().split_once("://").unwrap().1;
    let run = |arguments: &str| Process::start(floodmark().args(arguments.split(' ')).args(["-b", server])).output();
    run("produce t before");
    running[2].stop();
    run("produce t after");
    assert_eq!(run("consume t --until-end"), "before\nafter\n");
    assert_eq!(containers.iter().filter(|container| container.volume().join("t-0").is_dir()).count(), 3);
    running[0].stop();
    entrypoint(0, &["quorum", "restore", "--yes"]).output();
    assert!(containers[0].volume().join("quorum.old.1").is_dir());
}

#[test]
#[ignore = "needs Python"]
fn the_variables_of_the_compose_file_form_a_cluster() {
    assert_forms_a_cluster("compose.yaml", &[]);
}

#[test]
#[ignore = "needs Python"]
fn the_variables_of_the_stateful_set_form_a_cluster() {
    assert_forms_a_cluster("kubernetes.yaml", &["--extra-pod"]);
}

/// A stand-in for kubectl. Its pods are the nodes at `$SERVERS`, and a pod counts as up to date once its name is in the
/// file `deleted`.
const FAKE_KUBECTL: &str = r#"#!/usr/bin/env bash
case "$*" in
  *eneration*) echo 1 ;;
  *updateRevision*) echo new ;;
  *spec.replicas*) echo 4 ;;
  *revision-hash*) grep --quiet "${2#pod/}" deleted && echo new || echo old ;;
  *Ready*) echo True ;;
  exec*) exec "${@:4}" --bootstrap-server "$SERVERS" ;;
  delete*) echo "$3" >>deleted ;;
esac
"#;

#[test]
#[ignore = "needs bash"]
fn a_rollout_deletes_no_pod_that_the_cluster_needs_while_another_is_down() {
    assert!(include_str!("../../deploy/kubernetes.yaml").contains("updateStrategy: { type: OnDelete }"));
    let mut cluster = Cluster::start(3, &[]);
    cluster.create_topic("t", "");
    cluster.kill_node(1);
    wait_until("node 1 has left the ISR", || cluster.partitions("t")[0]["out_of_sync"] == json!([1]));

    // The test's nodes are numbered from 1, so pod 0 has no node and is marked as up to date. So is pod 1, which is
    // down.
    let deleted = cluster.write_file("deleted", "floodmark-0\nfloodmark-1\n");
    fs::set_permissions(cluster.write_file("kubectl", FAKE_KUBECTL), Permissions::from_mode(0o755)).unwrap();
    let binaries = Path::new(env!("CARGO_BIN_EXE_floodmark")).parent().unwrap().display();
    let path = format!("{}:{binaries}:{}", cluster.directory.path().display(), std::env::var("PATH").unwrap());
    let mut command = command_with_clean_env(&format!("{DEPLOY}/kubernetes-roll"));
    let mut roll =
        Process::start(command.current_dir(&cluster.directory).env("PATH", path).env("SERVERS", cluster.bootstrap()));
    roll.wait_for_output("Node 2 is not safe to restart");
    assert_eq!(fs::read_to_string(&deleted).unwrap().lines().count(), 2);

    let _restarted = cluster.restart_node(1);
    assert!(roll.output().contains("Every pod is up to date."));
    assert_eq!(fs::read_to_string(&deleted).unwrap().lines().count(), 4);
}

/// A stand-in for kubectl, for a release of the Helm chart that has one outdated pod. It records what it is told to do.
const FAKE_KUBECTL_OF_RELEASE: &str = r#"#!/usr/bin/env bash
case "$*" in
  *statefulset/events*updateRevision*) echo new ;;
  *statefulset/events*) echo 1 ;;
  *revision-hash*) grep --quiet delete actions && echo new || echo old ;;
  *command*) echo as-node ;;
  *Ready*) echo True ;;
  *" get pod/"*) ;;
  *) echo "$*" >>actions ;;
esac
"#;

#[test]
#[ignore = "needs bash"]
fn a_rollout_of_a_helm_release_asks_with_the_nodes_login() {
    let container = Container::new();
    install_file(&container.path("usr/local/bin/kubectl"), FAKE_KUBECTL_OF_RELEASE, 0o755);
    let mut roll = container.command(&format!("{DEPLOY}/kubernetes-roll"));
    Process::start(roll.args(["--statefulset", "events", "--namespace", "tests"])).output();
    assert_eq!(
        fs::read_to_string(container.volume().join("actions")).unwrap(),
        "--namespace tests exec events-0 -- as-node health --restart 0\n\
         --namespace tests delete pod events-0 --ignore-not-found\n"
    );
}

#[test]
#[ignore = "needs bash"]
fn the_entry_point_finds_secrets_by_name_and_listens_where_it_advertises() {
    let container = Container::new();
    let authority = CertificateAuthority::new();
    let port = free_ports(1);
    authority.issue("node", &["localhost"]);
    authority.write_file("password", "hunter2\n");
    let start = |store| {
        let mut command = container.command("entrypoint");
        command.arg("serve").env("KAFKA_ADVERTISED_LISTENERS", format!("SSL://localhost:{port}"));
        command.env("FLOODMARK_SECRETS", authority.directory.path()).env("KAFKA_SSL_KEY_CREDENTIALS", "password");
        Process::start(command.env("KAFKA_SSL_KEYSTORE_FILENAME", store))
    };
    assert!(start("absent.pem").error_line().contains("$KAFKA_SSL_KEYSTORE_FILENAME: cannot read"));
    let mut node = start("node.pem");
    node.wait_for_output(&format!("is ready on SSL://localhost:{port}"));
    assert!(!node.stderr().contains("unknown setting"), "{}", node.stderr());
}

fn wait_until_ready(node: &mut Process) {
    node.wait_for_output("Floodmark is ready");
    for phrase in READY_PHRASES {
        assert!(node.stdout().contains(phrase), "{}", node.stdout());
    }
}

/// Appends `value` to the topic `t`, and returns all of the topic's values.
fn append_and_read(port: u16, value: &str) -> String {
    let server = format!("127.0.0.1:{port}");
    Process::start(floodmark().args(["produce", "t", value, "-b", &server])).output();
    Process::start(floodmark().args(["consume", "t", "--until-end", "-b", &server])).output()
}

/// The variables that Testcontainers gives to a node with a metadata quorum. Clients connect to `port`.
fn single_node_variables(port: u16) -> [(&'static str, String); 6] {
    let controller = format!("127.0.0.1:{}", port + 1);
    [
        ("KAFKA_NODE_ID", "1".to_owned()),
        ("KAFKA_PROCESS_ROLES", "broker,controller".to_owned()),
        ("KAFKA_LISTENERS", format!("PLAINTEXT://127.0.0.1:{port},CONTROLLER://{controller}")),
        ("KAFKA_CONTROLLER_LISTENER_NAMES", "CONTROLLER".to_owned()),
        ("KAFKA_CONTROLLER_QUORUM_VOTERS", format!("1@{controller}")),
        ("CLUSTER_ID", "MkU3OEVBNTcwNTJENDM2Qg".to_owned()),
    ]
}

#[test]
#[ignore = "needs bash"]
fn the_scripts_of_apaches_and_confluents_images_start_a_node_on_the_same_data() {
    let container = Container::new();
    let port = free_ports(2);
    let start = |script| Process::start(container.script(script).envs(single_node_variables(port)));
    let mut expected = String::new();
    for (value, script) in [
        ("confluent", "exec /etc/confluent/docker/run"),
        ("apache", "cd / && exec /etc/kafka/docker/run"),
        ("by-file", "exec kafka-server-start /etc/kafka/kafka.properties"),
    ] {
        let mut node = start(script);
        wait_until_ready(&mut node);
        expected += &format!("{value}\n");
        assert_eq!(append_and_read(port, value), expected);
        node.stop();
    }
    let refusal = start("exec /etc/confluent/docker/run CLUSTER_ID=another").error_line();
    assert!(refusal.contains("belongs to cluster MkU3OEVBNTcwNTJENDM2Qg"), "{refusal}");
}

#[test]
#[ignore = "needs bash"]
fn a_format_step_that_is_appended_to_confluents_script_sets_the_cluster_id_and_the_first_user() {
    let container = Container::new();
    let port = free_ports(2);
    let mut command = container.script(
        ". /etc/confluent/docker/bash-config
        echo 'kafka-storage format -g -t $(kafka-storage random-uuid) -c /etc/kafka/kafka.properties \
          -S SCRAM-SHA-512=[name=alice,password=secret]' >> /etc/confluent/docker/configure
        /etc/confluent/docker/configure
        exec /etc/confluent/docker/launch",
    );
    let mut node = Process::start(command.envs(single_node_variables(port)));
    wait_until_ready(&mut node);
    assert!(!node.stderr().contains("MkU3OEVBNTcwNTJENDM2Qg"), "{}", node.stderr());
    let list_users = ["users", "list", "-b", &format!("127.0.0.1:{port}")];
    wait_until("alice is listed", || Process::start(floodmark().args(list_users)).output().contains("alice"));
}

#[test]
#[ignore = "needs bash"]
fn only_a_zookeeper_inside_the_container_is_dispensed_with() {
    let container = Container::new();
    let port = free_ports(1);
    let start = |zookeeper, script| {
        let mut command = container.script(script);
        command.env("KAFKA_BROKER_ID", "1").env("KAFKA_ZOOKEEPER_CONNECT", zookeeper);
        Process::start(command.env("KAFKA_LISTENERS", format!("PLAINTEXT://127.0.0.1:{port}")))
    };
    let embedded = "echo clientPort=2181 >zookeeper.properties; exec /etc/confluent/docker/run";
    for (zookeeper, script) in [("localhost:2181", "exec /etc/confluent/docker/run"), ("127.0.0.2:2181", embedded)] {
        let mut refused = start(zookeeper, script);
        refused.wait_for_output("does not use ZooKeeper");
        assert!(!refused.wait().success());
    }
    let mut node = start("localhost:2181", embedded);
    wait_until_ready(&mut node);
    assert_eq!(append_and_read(port, "alone"), "alone\n");
}

#[test]
#[ignore = "needs bash"]
fn bitnamis_variables_choose_its_data_directory_unless_the_other_holds_data() {
    let port = free_ports(1);
    let run = |container: &Container, prefix: &str, value: &str| {
        let mut command = container.command("entrypoint");
        command.arg("serve").env(format!("{prefix}LISTENERS"), format!("PLAINTEXT://127.0.0.1:{port}"));
        let mut node = Process::start(&mut command);
        node.wait_for_output(&format!("is ready on PLAINTEXT://127.0.0.1:{port}"));
        let values = append_and_read(port, value);
        node.stop();
        values
    };
    for (first, second, directory) in
        [("KAFKA_CFG_", "KAFKA_", "bitnami/kafka/data"), ("KAFKA_", "KAFKA_CFG_", "var/lib/kafka/data")]
    {
        let container = Container::new();
        run(&container, first, "first");
        assert!(container.path(directory).join("t-0").is_dir());
        assert_eq!(run(&container, second, "second"), "first\nsecond\n");
    }
}

#[test]
#[ignore = "needs bash"]
fn the_entry_points_defaults_give_way_to_a_file_that_is_mounted_for_bitnamis_image() {
    let container = Container::new();
    let port = free_ports(2);
    let settings = format!("listeners=PLAINTEXT://127.0.0.1:{port}\nlog.dir=chosen\nlogging.format=json\n");
    fs::create_dir_all(container.path("bitnami/kafka/config")).unwrap();
    fs::write(container.path("bitnami/kafka/config/server.properties"), settings).unwrap();
    let mut command = container.command("entrypoint");
    command.args(["serve", "--override", "num.partitions=1"]);
    let mut node =
        Process::start(command.env("KAFKA_CFG_ADVERTISED_LISTENERS", format!("PLAINTEXT://127.0.0.1:{}", port + 1)));
    node.wait_for_output("Floodmark is ready");
    assert_eq!(serde_json::from_str::<Value>(&node.stdout()).unwrap()["level"], "INFO");
    TcpStream::connect(("127.0.0.1", port)).unwrap();
    assert!(container.volume().join("chosen/meta.properties").is_file());
}

#[test]
#[ignore = "needs bash"]
fn the_entry_point_prefers_a_command_of_floodmark_to_a_program_of_the_same_name() {
    let container = Container::new();
    let run = |arguments: &[&str]| Process::start(container.command("entrypoint").args(arguments)).output();
    assert!(run(&["groups", "--help"]).contains("consumer groups"));
    assert_eq!(run(&["echo", "two  spaces", "*"]), "two  spaces *\n");
}

#[test]
#[ignore = "needs systemd-analyze"]
fn systemd_finds_no_fault_in_the_unit() {
    let directory = TempDir::new().unwrap();
    let unit = include_str!("../../deploy/floodmark.service");
    let path = directory.path().join("floodmark.service");
    fs::write(&path, unit.replace("/usr/local/bin/floodmark", env!("CARGO_BIN_EXE_floodmark"))).unwrap();
    let mut verify = Process::start(Command::new("systemd-analyze").arg("verify").arg(path));
    assert_eq!(verify.output() + &verify.stderr(), "");
}
