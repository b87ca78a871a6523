//! The files in `deploy/`, as far as they can be run with no container engine.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::harness::{Cluster, Process, eventually, floodmark, free_ports, undisturbed};
use crate::http::Http;
use crate::secured::Authority;
use crate::tour::python_script;

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");

/// `volume` is where a container would have its own.
fn entrypoint(volume: &TempDir) -> Command {
    let binaries = Path::new(env!("CARGO_BIN_EXE_floodmark")).parent().unwrap().display();
    let mut command = undisturbed(&format!("{DEPLOY}/entrypoint"));
    command.current_dir(volume).env("PATH", format!("{binaries}:{}", std::env::var("PATH").unwrap()));
    command
}

fn assert_forms_a_cluster(file: &str) {
    let found =
        Process::start(python_script("deployment").args([format!("{DEPLOY}/{file}"), free_ports(12).to_string()]))
            .output();
    let nodes: Vec<BTreeMap<String, String>> = serde_json::from_str(&found).unwrap();
    let volumes = Vec::from_iter(nodes.iter().map(|_| TempDir::new().unwrap()));
    let mut running = Vec::from_iter(
        (0..nodes.len()).map(|at| Process::start(entrypoint(&volumes[at]).arg("serve").envs(&nodes[at]))),
    );
    for (variables, process) in nodes.iter().zip(&mut running) {
        process.until_it_says("is ready");
        Http::to(format!("http://{}", variables["KAFKA_HTTP_LISTENER"])).until_status("/readyz/in-sync", 200);
        assert!(!process.stderr().contains("unknown setting"), "{}", process.stderr());
    }
    let mut listeners =
        nodes[0]["KAFKA_ADVERTISED_LISTENERS"].split(',').filter(|each| !each.starts_with("CONTROLLER"));
    let server = listeners.next_back().unwrap().split_once("://").unwrap().1;
    let run = |words: &str| Process::start(floodmark().args(words.split(' ')).args(["-b", server])).output();
    run("produce t before");
    running[2].stop();
    run("produce t after");
    assert_eq!(run("consume t --until-end"), "before\nafter\n");
    assert_eq!(volumes.iter().filter(|volume| volume.path().join("t-0").is_dir()).count(), 3);
    running[0].stop();
    Process::start(entrypoint(&volumes[0]).args(["quorum", "restore", "--yes"]).envs(&nodes[0])).output();
    assert!(volumes[0].path().join("quorum.old.1").is_dir());
}

#[test]
#[ignore = "needs Python"]
fn the_variables_of_the_compose_file_form_a_cluster() {
    assert_forms_a_cluster("compose.yaml");
}

#[test]
#[ignore = "needs Python"]
fn the_variables_of_the_stateful_set_form_a_cluster() {
    assert_forms_a_cluster("kubernetes.yaml");
}

/// Stands in for kubectl. Its pods are the nodes at `$SERVERS`, and one is up to date once it is listed in `deleted`.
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
    cluster.create("t", "");
    cluster.kill_node(1);
    eventually("it is missed", || (cluster.partitions("t")[0]["out_of_sync"] == json!([1])).then_some(()));

    // These nodes are numbered from 1, so there is no pod 0 to replace. The pod that is down is up to date.
    let deleted = cluster.file("deleted", "floodmark-0\nfloodmark-1\n");
    fs::set_permissions(cluster.file("kubectl", FAKE_KUBECTL), Permissions::from_mode(0o755)).unwrap();
    let binaries = Path::new(env!("CARGO_BIN_EXE_floodmark")).parent().unwrap().display();
    let path = format!("{}:{binaries}:{}", cluster.directory.path().display(), std::env::var("PATH").unwrap());
    let mut command = undisturbed(&format!("{DEPLOY}/kubernetes-roll"));
    let mut roll =
        Process::start(command.current_dir(&cluster.directory).env("PATH", path).env("SERVERS", cluster.bootstrap()));
    roll.until_it_says("Node 2 is not safe to restart");
    assert_eq!(fs::read_to_string(&deleted).unwrap().lines().count(), 2);

    let _returned = cluster.bring_back(1);
    assert!(roll.output().contains("Every pod is up to date."));
    assert_eq!(fs::read_to_string(&deleted).unwrap().lines().count(), 4);
}

#[test]
#[ignore = "needs bash"]
fn the_entry_point_finds_secrets_by_name_and_listens_where_it_advertises() {
    let (volume, authority, port) = (TempDir::new().unwrap(), Authority::new(), free_ports(1));
    let _ = (authority.issue("node", &["localhost"]), authority.file("password", "hunter2\n"));
    let start = |store| {
        let mut command = entrypoint(&volume);
        command.arg("serve").env("KAFKA_ADVERTISED_LISTENERS", format!("SSL://localhost:{port}"));
        command.env("FLOODMARK_SECRETS", authority.directory.path()).env("KAFKA_SSL_KEY_CREDENTIALS", "password");
        Process::start(command.env("KAFKA_SSL_KEYSTORE_FILENAME", store))
    };
    assert!(start("absent.pem").error_line().contains("$KAFKA_SSL_KEYSTORE_FILENAME: cannot read"));
    let mut node = start("node.pem");
    node.until_it_says(&format!("is ready on SSL://localhost:{port}"));
    assert!(!node.stderr().contains("unknown setting"), "{}", node.stderr());
}

#[test]
#[ignore = "needs systemd-analyze"]
fn systemd_finds_no_fault_in_the_unit() {
    let (directory, unit) = (TempDir::new().unwrap(), include_str!("../../deploy/floodmark.service"));
    let path = directory.path().join("floodmark.service");
    fs::write(&path, unit.replace("/usr/local/bin/floodmark", env!("CARGO_BIN_EXE_floodmark"))).unwrap();
    let mut verify = Process::start(Command::new("systemd-analyze").arg("verify").arg(path));
    assert_eq!(verify.output() + &verify.stderr(), "");
}
