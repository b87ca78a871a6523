//! Tests Kafka's tools with `--bootstrap-controller`.

use std::fs;

use tempfile::TempDir;

use crate::harness::{Process, floodmark, free_ports};
use crate::tools::tool_command;

#[test]
#[ignore = "needs Java and Maven"]
fn dedicated_controllers_serve_kafkas_tools_while_every_broker_is_down() {
    let directory = TempDir::new().unwrap();
    let port = free_ports(4);
    let address = |id: u16| format!("127.0.0.1:{}", port + id - 1);
    let voters = Vec::from_iter((1..=3).map(|id| format!("{id}@{}", address(id)))).join(",");
    let serve = |id: u16, role: &str, listener: &str| {
        let settings = format!(
            "node.id={id}\nprocess.roles={role}\nlisteners={listener}://{}\nlog.dirs=data-{id}\nhttp.listener=off
             controller.listener.names=CONTROLLER\ncontroller.quorum.voters={voters}",
            address(id)
        );
        fs::write(directory.path().join(id.to_string()), settings).unwrap();
        Process::start(floodmark().current_dir(&directory).args(["serve", &id.to_string()]))
    };
    let _controllers = [1, 2, 3].map(|id| serve(id, "controller", "CONTROLLER"));
    let mut broker = serve(4, "broker", "PLAINTEXT");
    broker.wait_for_output("is ready");
    broker.stop();

    let run = |id: u16, tool: &str, arguments: &str| {
        Process::start(&mut tool_command(
            tool,
            &arguments.replace("AT", &format!("--bootstrap-controller {}", address(id))),
        ))
        .output()
    };
    for id in 1..=3 {
        let status = run(id, "MetadataQuorumCommand", "AT describe --status");
        assert!(status.contains("LeaderId") && status.contains(&address(3)), "{status}");
    }
    assert_eq!(run(1, "ClusterTool", "list-endpoints AT").matches("controller").count(), 3);
    assert!(run(2, "FeatureCommand", "AT describe").contains("metadata.version"));
    assert!(run(3, "reassign.ReassignPartitionsCommand", "AT --list").contains("No partition reassignments"));
    run(1, "ConfigCommand", "AT --alter --entity-type brokers --entity-default --add-config log.retention.ms=7777777");
    assert!(run(2, "ConfigCommand", "AT --describe --entity-type brokers --entity-default").contains("7777777"));
    run(
        3,
        "ConfigCommand",
        "AT --alter --entity-type broker-loggers --entity-name 3 --add-config kafka.request.logger=ERROR",
    );
    let cordon =
        format!("--bootstrap-controller {} --alter --broker 4 --add-config cordoned.log.dirs=/typo", address(1));
    let mut unchecked = Process::start(&mut tool_command("ConfigCommand", &cordon));
    assert!(!unchecked.wait().success() && unchecked.stderr().contains("Only broker 4 can check"));
    assert!(run(3, "ClusterTool", "unregister AT --id 4").contains("no longer registered"));
}
