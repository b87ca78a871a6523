//! Tests administration with Apache Kafka's command-line tools and with franz-go's admin client.

use serde_json::json;

use crate::harness::{Cluster, Process, wait_until};
use crate::numbered_lines;
use crate::tools::{run_tool, tool_command};
use crate::tour::go_program;

/// Runs one of Kafka's tools that require `--bootstrap-server` before their subcommand.
fn run_tool_with_servers_first(cluster: &Cluster, tool: &str, arguments: &str) -> String {
    Process::start(&mut tool_command(tool, &format!("--bootstrap-server {} {arguments}", cluster.bootstrap()))).output()
}

fn assert_contains_all(output: &str, expected: &[&str]) {
    assert!(expected.iter().all(|part| output.contains(part)), "{output} lacks some of {expected:?}");
}

#[test]
#[ignore = "needs Java and Maven"]
fn the_reassignment_tool_generates_throttles_cancels_executes_and_verifies() {
    let cluster = Cluster::start(3, &[]);
    let _fourth = cluster.add_node(4, "broker", &["a", "b"]);
    cluster.create_topic("t", "--replica-assignment 1:2");
    cluster.command("produce t --batch-size 1000", &numbered_lines(0..50_000)).output();
    let tool = |arguments: &str| run_tool(&cluster, "reassign.ReassignPartitionsCommand", arguments, "");
    let topics = cluster.write_file("topics.json", r#"{"version":1,"topics":[{"topic":"t"}]}"#);
    let generated = tool(&format!("--generate --topics-to-move-json-file {topics} --broker-list 3,4"));
    let plan =
        format!("--reassignment-json-file {}", cluster.write_file("plan.json", generated.lines().last().unwrap()));

    assert_contains_all(&tool(&format!("--execute {plan} --throttle 1000")), &["Successfully started"]);
    assert_contains_all(&tool("--list"), &["t-0: replicas: ", "adding: ", "removing: 1,2"]);
    assert_contains_all(&tool(&format!("--cancel {plan} --preserve-throttles")), &["Successfully cancelled"]);
    assert_eq!(cluster.partitions("t")[0]["replicas"], json!([1, 2]));

    for name in ["b", "a"] {
        let directory = cluster.data_directory(4).join(name);
        let plan = json!({"version": 1, "partitions": [{"topic": "t", "partition": 0, "replicas": [4, 3], "log_dirs": [directory, "any"]}]});
        let plan = format!("--reassignment-json-file {}", cluster.write_file("plan.json", &plan.to_string()));
        tool(&format!("--execute {plan} --throttle 50000000 --replica-alter-log-dirs-throttle 50000000"));
        wait_until("the reassignment is complete", || {
            tool(&format!("--verify {plan}")).contains("Clearing topic-level throttles")
        });
        assert!(directory.join("t-0").is_dir());
    }
    assert_contains_all(
        &run_tool(&cluster, "LogDirsCommand", "--describe --broker-list 4 --topic-list t", ""),
        &[r#"/a"#, r#""partition":"t-0""#],
    );
    assert!(
        cluster.run("health").starts_with("Healthy")
            && cluster.run("consume t --until-end") == numbered_lines(0..50_000)
    );
}

#[test]
#[ignore = "needs Java and Maven"]
fn the_group_tool_resets_offsets_in_every_way_and_the_offset_tools_read_and_delete() {
    let cluster = Cluster::start(3, &[]);
    cluster.create_topic("t", "");
    cluster.command("produce t", &numbered_lines(0..10)).output();
    cluster.run("consume t --group g --from-beginning -n 4");
    let groups = |arguments: &str| run_tool(&cluster, "consumer.group.ConsumerGroupCommand", arguments, "");
    assert_contains_all(&groups("--list --state"), &["g ", "Empty"]);
    assert!(groups("--describe --group g").split_whitespace().collect::<Vec<_>>().join(" ").contains("g t 0 4 10 6"));
    let from_file = format!("--from-file {}", cluster.write_file("offsets.csv", "t,0,7\n"));
    for (flags, committed) in [
        ("--to-current", 4),
        ("--shift-by -3", 1),
        ("--to-latest", 10),
        ("--to-datetime 2020-01-01T00:00:00.000", 0),
        ("--to-offset 5", 5),
        ("--by-duration PT1H", 0),
        (&from_file, 7),
        ("--to-earliest", 0),
    ] {
        groups(&format!("--reset-offsets --group g --topic t --execute {flags}"));
        assert_eq!(cluster.json("groups lag g")[0]["committed"], committed, "{flags}");
    }
    assert_contains_all(&groups("--delete-offsets --group g --topic t"), &["Successful"]);
    assert_contains_all(&groups("--delete --group g"), &["successful"]);

    let offsets =
        cluster.write_file("offsets.json", r#"{"version":1,"partitions":[{"topic":"t","partition":0,"offset":3}]}"#);
    assert_contains_all(
        &run_tool(&cluster, "DeleteRecordsCommand", &format!("--offset-json-file {offsets}"), ""),
        &["low_watermark: 3"],
    );
    assert_eq!(run_tool(&cluster, "GetOffsetShell", "--topic t --time earliest", ""), "t:0:3\n");
}

#[test]
#[ignore = "needs Java and Maven"]
fn the_cluster_tools_show_versions_and_features_change_voters_and_loggers_and_unregister() {
    let cluster = Cluster::start(3, &[]);
    let mut fourth = cluster.add_node(4, "broker,controller", &["a"]);
    assert_eq!(
        run_tool(&cluster, "BrokerApiVersionsCommand", "", "")
            .matches("AlterPartitionReassignments(45): 0 to 1")
            .count(),
        4
    );
    assert_contains_all(
        &run_tool_with_servers_first(&cluster, "FeatureCommand", "describe"),
        &["floodmark.format", "4.4-IV2"],
    );
    assert_contains_all(
        &run_tool_with_servers_first(&cluster, "FeatureCommand", "upgrade --feature floodmark.format=1"),
        &["was upgraded to 1"],
    );
    let loggers = |arguments: &str| {
        run_tool(&cluster, "ConfigCommand", &format!("--entity-type broker-loggers --entity-name 4 {arguments}"), "")
    };
    loggers("--alter --add-config kafka.request.logger=DEBUG");
    assert_contains_all(&loggers("--describe"), &["kafka.request.logger=DEBUG", "root=INFO"]);
    fourth.wait_for_output("request DescribeConfigs");

    let quorum = |arguments: &str| run_tool_with_servers_first(&cluster, "MetadataQuorumCommand", arguments);
    assert_contains_all(
        &quorum(&format!("--command-config {}.properties add-controller", cluster.data_directory(4).display())),
        &["Added controller 4"],
    );
    let member = cluster.json("quorum describe")["members"][3].clone();
    assert_eq!((&member["node"], &member["role"]), (&json!(4), &json!("voter")));
    let directory = member["directory"].as_str().unwrap();
    assert_contains_all(
        &quorum(&format!("remove-controller --controller-id 4 --controller-directory-id={directory}")),
        &["Removed"],
    );

    fourth.stop();
    let tool = |arguments: &str| run_tool(&cluster, "ClusterTool", arguments, "");
    assert_contains_all(&tool("cluster-id"), &["Cluster ID: "]);
    assert_eq!(tool("list-endpoints --include-fenced-brokers").matches(" fenced").count(), 1);
    assert_contains_all(&tool("unregister --id 4"), &["no longer registered"]);
    wait_until("the cluster is healthy without node 4", || cluster.command("health", "").wait().success());
}

#[test]
#[ignore = "needs Go"]
fn kadm_moves_a_partition_to_another_broker_and_directory() {
    let cluster = Cluster::start(3, &["auto.leader.rebalance.enable=false"]);
    let _fourth = cluster.add_node(4, "broker", &["a", "b"]);
    let directory = cluster.data_directory(4).join("b");
    cluster.create_topic("t", "--replica-assignment 1:2");
    cluster.run("produce t word");
    let printed = Process::start(go_program("kadm").arg(cluster.bootstrap()).arg(&directory)).output();
    assert_contains_all(
        &printed,
        &["broker: INVALID_REPLICA_ASSIGNMENT", "cancel: NO_REASSIGNMENT", "election: <nil>", "feature: <nil>"],
    );
    cluster.wait_for_partition_field("t", "leader", json!(4));
    assert!(directory.join("t-0").is_dir());
}
