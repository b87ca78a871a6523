//! Tests the files in `deploy/`, as far as that is possible without a container engine.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::harness::{Cluster, Process, command_with_clean_env, floodmark, free_ports, wait_until};
use crate::http::Http;
use crate::secured::CertificateAuthority;
use crate::tour::python_script;

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");

/// A command that runs the image's entry point, with `volume` as its working directory in place of the container's data
/// volume.
fn entrypoint(volume: &TempDir) -> Command {
    let binaries = Path::new(env!("CARGO_BIN_EXE_floodmark")).parent().unwrap().display();
    let mut command = command_with_clean_env(&format!("{DEPLOY}/entrypoint"));
    command.current_dir(volume).env("PATH", format!("{binaries}:{}", std::env::var("PATH").unwrap()));
    command
}

/// Starts a node with the environment of each container in `deploy/<file>`, and requires the nodes to form a cluster
/// that survives the loss of one.
fn assert_forms_a_cluster(file: &str) {
    let environments_json =
        Process::start(python_script("deployment").args([format!("{DEPLOY}/{file}"), free_ports(12).to_string()]))
            .output();
    let nodes: Vec<BTreeMap<String, String>> = serde_json::from_str(&environments_json).unwrap();
    let volumes = Vec::from_iter(nodes.iter().map(|_| TempDir::new().unwrap()));
    let mut running = Vec::from_iter(
        (0..nodes.len()).map(|index| Process::start(entrypoint(&volumes[index]).arg("serve").envs(&nodes[index]))),
    );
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

#[test]
#[ignore = "needs bash"]
fn the_entry_point_finds_secrets_by_name_and_listens_where_it_advertises() {
    let volume = TempDir::new().unwrap();
    let authority = CertificateAuthority::new();
    let port = free_ports(1);
    authority.issue("node", &["localhost"]);
    authority.write_file("password", "hunter2\n");
    let start = |store| {
        let mut command = entrypoint(&volume);
        command.arg("serve").env("KAFKA_ADVERTISED_LISTENERS", format!("SSL://localhost:{port}"));
        command.env("FLOODMARK_SECRETS", authority.directory.path()).env("KAFKA_SSL_KEY_CREDENTIALS", "password");
        Process::start(command.env("KAFKA_SSL_KEYSTORE_FILENAME", store))
    };
    assert!(start("absent.pem").error_line().contains("$KAFKA_SSL_KEYSTORE_FILENAME: cannot read"));
    let mut node = start("node.pem");
    node.wait_for_output(&format!("is ready on SSL://localhost:{port}"));
    assert!(!node.stderr().contains("unknown setting"), "{}", node.stderr());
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
