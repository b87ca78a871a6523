//! Wireshark's reading of our bytes.

use std::process::Command;

use crate::harness::{Cluster, Process, eventually};
use crate::session::{self, STEPS, Socket};

#[test]
#[ignore = "needs tshark, and the right to capture on loopback"]
fn tshark_decodes_the_capture_of_a_session_without_a_malformed_field() {
    let cluster = Cluster::start(1, &[]);
    let (port, file) = (cluster.port, cluster.directory.path().join("session.pcapng"));
    let read = |filter: &str, fields: &[&str]| {
        let mut tshark = Command::new("tshark");
        tshark.arg("-r").arg(&file).args(["-d", &format!("tcp.port=={port},kafka"), "-Y", filter, "-T", "fields"]);
        let mut tshark = Process::start(tshark.args(fields.iter().flat_map(|field| ["-e", field])));
        // While the capture runs, the file may end in part of a packet.
        tshark.wait();
        tshark.stdout()
    };
    let mut capture =
        Process::start(Command::new("dumpcap").args(["-i", "lo", "-f", &format!("tcp port {port}"), "-w"]).arg(&file));
    capture.until_it_says("File:");
    eventually("packets are being captured", || {
        Socket::connect(port);
        (!read("tcp", &["frame.number"]).is_empty()).then_some(())
    });

    session::run(port);
    let replies = || {
        read(
            &format!("kafka && tcp.srcport == {port}"),
            &["kafka.response_key", "kafka.response.version", "kafka.correlation_id"],
        )
    };
    let has_all = |replies: &String| {
        STEPS.iter().all(|(key, version, id)| replies.lines().any(|line| line == format!("{key}\t{version}\t{id}")))
    };
    eventually("every reply has been captured and matched to its request", || Some(replies()).filter(has_all));
    capture.stop();
    assert_eq!(
        read("_ws.malformed || (kafka && _ws.expert.severity >= warning)", &["_ws.col.Info", "_ws.expert.message"]),
        ""
    );
}
