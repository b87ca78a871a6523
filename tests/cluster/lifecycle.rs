//! Tests of stopping, killing and restarting `floodmark cluster`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;

use crate::harness::{Cluster, Process, floodmark, free_ports, send_signal};

fn cluster_with_records() -> Cluster {
    let cluster = Cluster::start(3, &[]);
    cluster.create_topic("t", "");
    cluster.run("produce t a b c");
    cluster
}

fn assert_records_survive_and_writes_work(cluster: &Cluster) {
    assert_eq!(cluster.run("consume t --from-beginning --until-end"), "a\nb\nc\n");
    cluster.run("produce t d");
    cluster.wait_until_in_sync("t");
}

#[test]
fn a_second_run_reuses_the_data_even_with_sled_deleted_stale_or_corrupt() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.process.stop();
    let sled = [1, 2, 3].map(|id| cluster.data_directory(id).join("quorum/sled"));
    let stale = cluster.directory.path().join("stale");
    fs::rename(&sled[0], &stale).unwrap();
    cluster.restart();
    cluster.create_topic("t", "");
    cluster.run("produce t a b c");
    cluster.process.stop();

    // Node 1 gets a sled database from before the topic existed, node 2 gets none, and node 3 gets a corrupt one.
    fs::remove_dir_all(&sled[0]).unwrap();
    fs::rename(&stale, &sled[0]).unwrap();
    fs::remove_dir_all(&sled[1]).unwrap();
    fs::write(sled[2].join("db"), [0xab; 5000]).unwrap();
    cluster.restart();
    assert_records_survive_and_writes_work(&cluster);
}

#[test]
fn a_cluster_recovers_after_kill_9_of_every_node() {
    let mut cluster = cluster_with_records();
    for id in 1..=3 {
        cluster.kill_node(id);
    }
    cluster.process.stop();
    cluster.restart();
    assert_records_survive_and_writes_work(&cluster);
}

#[test]
fn no_node_outlives_a_killed_cluster_not_even_one_brought_back_by_hand() {
    let mut cluster = cluster_with_records();
    cluster.kill_node(2);
    let mut restarted = cluster.restart_node(2);
    if cfg!(target_os = "linux") {
        send_signal(cluster.pid(3), Signal::STOP);
    }
    send_signal(cluster.process.pid(), Signal::KILL);
    assert!(restarted.wait().success());
    cluster.restart();
    assert_records_survive_and_writes_work(&cluster);
}

#[test]
fn a_cluster_that_cannot_start_says_why_in_one_line() {
    let mut cluster = Cluster::start(1, &[]);
    let directory = cluster.directory.path().to_owned();
    let free_port = free_ports(2);
    let error = |port: u16, flags: &[&str]| {
        Process::start(
            floodmark().args(["cluster", "--port", &port.to_string(), "--data-dir"]).arg(&directory).args(flags),
        )
        .error_line()
    };
    assert!(error(cluster.port, &["--nodes=1"]).contains(&format!("cannot listen on 127.0.0.1:{}", cluster.port)));
    assert!(error(free_port, &["--nodes=1"]).contains("is in use by another cluster"));
    cluster.process.stop();
    assert!(error(free_port, &["--nodes=2"]).contains("use --nodes 1"));
    assert!(error(free_port, &["--nodes=1", "--override=num.partitions=0"]).contains("num.partitions=0"));
    fs::remove_file(cluster.data_directory(1).join("meta.properties.copy")).unwrap();
    fs::write(cluster.data_directory(1).join("meta.properties"), "version=1\nnode.id=1\n").unwrap();
    assert!(error(free_port, &["--nodes=1"]).contains("node 1 did not start: the data directory"));
}

#[test]
fn other_users_are_kept_out_of_a_new_quorum_folder_and_of_an_existing_one() {
    let mut cluster = Cluster::start(1, &[]);
    let folder = cluster.data_directory(1).join("quorum");
    let access_of_others = || fs::metadata(&folder).unwrap().permissions().mode() & 0o007;
    assert_eq!(access_of_others(), 0);

    cluster.process.stop();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    cluster.restart();
    assert_eq!(access_of_others(), 0);
}
