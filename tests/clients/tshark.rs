//! Checks Floodmark's responses with an independent decoder: Wireshark's Kafka dissector.

use std::process::Command;

use crate::harness::{Cluster, Process, eventually, wait_until};
use crate::session::{self, MAIN_REQUESTS, Socket};

#[test]
#[ignore = "needs tshark, and the right to capture on loopback"]
fn tshark_decodes_the_capture_of_a_session_without_a_malformed_field() {
    let cluster = Cluster::start(1, &[]);
    let port = cluster.port;
    let file = cluster.directory.path().join("session.pcapng");
    let read = |filter: &str, fields: &[&str]| {
        let mut tshark = Command::new("tshark");
        tshark.arg("-r").arg(&file).args(["-d", &format!("tcp.port=={port},kafka"), "-Y", filter, "-T", "fields"]);
        let mut tshark = Process::start(tshark.args(fields.iter().flat_map(|field| ["-e", field])));
        // Ignore the exit status. While the capture runs, the file may end in the middle of a packet, which makes
        // tshark fail.
        tshark.wait();
        tshark.stdout()
    };
    let mut capture =
        Process::start(Command::new("dumpcap").args(["-i", "lo", "-f", &format!("tcp port {port}"), "-w"]).arg(&file));
    capture.wait_for_output("File:");
    wait_until("packets are being captured", || {
        Socket::connect(port);
        !read("tcp", &["frame.number"]).is_empty()
    });

    session::run(port);
    let responses = || {
        read(
            &format!("kafka && tcp.srcport == {port}"),
            &["kafka.response_key", "kafka.response.version", "kafka.correlation_id"],
        )
    };
    let has_all = |responses: &String| {
        MAIN_REQUESTS
            .iter()
            .all(|(key, version, id)| responses.lines().any(|line| line == format!("{key}\t{version}\t{id}")))
    };
    eventually("every response has been captured and matched to its request", || Some(responses()).filter(has_all));
    capture.stop();
    assert_eq!(
        read("_ws.malformed || (kafka && _ws.expert.severity >= warning)", &["_ws.col.Info", "_ws.expert.message"]),
        ""
    );
}
