//! Tests real nodes whose `getaddrinfo` is slow, by preloading `slow_lookups.c`. The simulator covers the other cases
//! of slow DNS.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::harness::{Process, floodmark, free_ports};

#[test]
fn a_cluster_forms_takes_writes_and_says_that_lookups_are_slow() {
    let directory = TempDir::new().unwrap();
    let library = directory.path().join("slow_lookups.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/slow_lookups.c");
    Process::start(Command::new("cc").args(["-shared", "-fPIC", source, "-ldl", "-o"]).arg(&library)).output();

    let first_port = free_ports(6);
    let voters = [0, 1, 2].map(|id| format!("{id}@node-{id}.test:{}", first_port + 3 + id)).join(",");
    let start = |id: u16| {
        let listeners =
            format!("PLAINTEXT://127.0.0.1:{},CONTROLLER://127.0.0.1:{}", first_port + id, first_port + 3 + id);
        let file =
            format!("node.id={id}\nlog.dirs=node-{id}\nlisteners={listeners}\ncontroller.quorum.voters={voters}");
        fs::write(directory.path().join(id.to_string()), file).unwrap();
        Process::start(floodmark().current_dir(&directory).args(["serve", &id.to_string()]).env("LD_PRELOAD", &library))
    };
    let mut nodes = [0, 1, 2].map(start);
    for node in &mut nodes {
        node.wait_for_output("name lookups are slow: looking up node-");
        node.wait_for_output("is ready");
    }
    nodes[2].stop();
    nodes[2] = start(2);
    nodes[2].wait_for_output("is ready");
    let server = format!("127.0.0.1:{}", first_port + 2);
    Process::start(floodmark().args(["produce", "t", "a", "-b", &server])).output();
}
