//! Tests with Apache Kafka's command-line tools: the console producer and consumer, the admin tools and
//! DumpLogSegments.

use std::process::Command;

use tempfile::TempDir;

use crate::harness::{Cluster, Process, floodmark, free_ports};
use crate::{numbered_lines, sorted_lines, transactions};

/// A command that runs a class under `org.apache.kafka.tools`. `arguments` is split at whitespace.
pub fn tool_command(tool: &str, arguments: &str) -> Command {
    let mut java = crate::kafka::java(&format!("org.apache.kafka.tools.{tool}"), "error");
    java.args(arguments.split_whitespace());
    java
}

/// Runs a tool against the cluster, requires it to succeed without logging an error, and returns its standard output.
pub fn run_tool(cluster: &Cluster, tool: &str, arguments: &str, input: &str) -> String {
    let mut process =
        Process::with_input(tool_command(tool, arguments).args(["--bootstrap-server", &cluster.bootstrap()]), input);
    let output = process.output();
    assert!(!process.stderr().contains("ERROR"), "{}", process.stderr());
    output
}

/// Requires each of `expected` to be in a tool's output, in which any run of whitespace counts as one space.
pub fn assert_contains(output: &str, expected: &[&str]) {
    let words = Vec::from_iter(output.split_whitespace()).join(" ");
    for part in expected {
        assert!(words.contains(part), "{part:?} is not in {output}");
    }
}

#[test]
#[ignore = "needs Java and Maven"]
fn the_topic_tool_creates_grows_describes_and_deletes() {
    let cluster = Cluster::start(3, &[]);
    let topics = |arguments: &str| run_tool(&cluster, "TopicCommand", arguments, "");
    topics("--create --topic t --partitions 2 --replication-factor 3 --config max.message.bytes=5000");
    topics("--alter --topic t --partitions 3");
    let described = topics("--describe --topic t");
    for expected in [
        "PartitionCount: 3",
        "max.message.bytes=5000",
        "min.insync.replicas=2",
        "Partition: 2\tLeader: 3\tReplicas: 3,1,2\tIsr: 3,1,2",
    ] {
        assert!(described.contains(expected), "{described}");
    }
    topics("--delete --topic t");
    assert_eq!(topics("--list").trim(), "");
}

#[test]
#[ignore = "needs Java and Maven"]
fn the_producer_writes_with_every_codec_and_a_group_resumes_with_a_node_killed() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.create_topic("t", "--partitions 3");
    for (part, codec) in (0..).zip(["none", "gzip", "snappy", "lz4", "zstd"]) {
        let arguments = format!(
            "--topic t --compression-codec {codec} --request-required-acks all --message-send-max-retries 1000"
        );
        run_tool(&cluster, "ConsoleProducer", &arguments, &numbered_lines(10_000 * part..10_000 * (part + 1)));
    }
    let consume = |cluster: &Cluster| {
        run_tool(cluster, "consumer.ConsoleConsumer", "--topic t --group g --from-beginning --max-messages 25000", "")
    };
    let first_half = consume(&cluster);
    cluster.kill_node(1);
    assert!(sorted_lines(&(first_half + &consume(&cluster))) == numbered_lines(0..50_000));
}

#[test]
#[ignore = "needs Java and Maven"]
fn the_operators_tools_change_settings_elect_leaders_and_describe_the_quorum() {
    let mut cluster = Cluster::start(3, &["auto.leader.rebalance.enable=false"]);
    cluster.create_topic("t", "--replica-assignment 3:2:1");
    for entity in ["topics --entity-name t", "brokers --entity-default"] {
        let configs =
            |arguments: &str| run_tool(&cluster, "ConfigCommand", &format!("--entity-type {entity} {arguments}"), "");
        configs("--alter --add-config unclean.leader.election.enable=true");
        assert!(configs("--describe").contains("  unclean.leader.election.enable=true sensitive=false"));
    }

    cluster.kill_node(3);
    let _restarted = cluster.restart_node(3);
    cluster.wait_until_in_sync("t");
    let elected = run_tool(&cluster, "LeaderElectionCommand", "--election-type preferred --all-topic-partitions", "");
    assert!(elected.contains("Successfully completed leader election (PREFERRED) for partitions t-0"), "{elected}");

    let describe = |arguments: &str| {
        Process::start(&mut tool_command(
            "MetadataQuorumCommand",
            &format!("--bootstrap-server {} describe {arguments}", cluster.bootstrap()),
        ))
        .output()
    };
    assert!(describe("--status").contains("CONTROLLER://127.0.0.1:"));
    let replication = describe("--replication");
    assert_eq!(
        (replication.matches("Leader").count(), replication.matches("Follower").count()),
        (1, 2),
        "{replication}"
    );
}

#[test]
#[ignore = "needs Java and Maven"]
fn the_transactions_tool_lists_describes_finds_and_aborts_and_the_log_reader_prints_what_that_leaves() {
    let mut cluster = Cluster::start(1, &["transaction.state.log.num.partitions=1"]);
    cluster.create_topic("t", "");
    let tool = |cluster: &Cluster, arguments: &str| {
        Process::start(&mut tool_command(
            "TransactionsCommand",
            &format!("--bootstrap-server {} {arguments}", cluster.bootstrap()),
        ))
        .output()
    };
    let _open = transactions::begin_open_transaction(&cluster, "payments", "t");
    assert!(
        tool(&cluster, "list").contains("Ongoing")
            && tool(&cluster, "describe --transactional-id payments").contains("t-0")
    );
    let find = "find-hanging --broker-id 1 --max-transaction-timeout 0";
    assert_eq!(tool(&cluster, find).lines().count(), 1);

    transactions::delete_transaction_state(&cluster);
    assert_eq!(
        [tool(&cluster, find), tool(&cluster, "describe-producers --topic t --partition 0")]
            .map(|table| table.lines().count()),
        [2, 2]
    );
    tool(&cluster, "abort --topic t --partition 0 --start-offset 0");
    let _another = transactions::begin_open_transaction(&cluster, "refunds", "t");
    tool(&cluster, "forceTerminateTransaction --transactionalId refunds");
    assert_eq!(
        (tool(&cluster, find).lines().count(), cluster.run("consume t -e --isolation-level read_committed").as_str()),
        (1, "")
    );

    cluster.process.stop();
    let dump = |file: &str, flags: &str| {
        Process::start(tool_command("DumpLogSegments", flags).arg("--files").arg(cluster.data_directory(1).join(file)))
            .output()
    };
    assert_eq!(dump("t-0/00000000000000000000.log", "--deep-iteration").matches("endTxnMarker: ABORT").count(), 2);
    assert!(
        dump("t-0/00000000000000000000.txnindex", "--deep-iteration")
            .contains("firstOffset: 2 lastOffset: 3 lastStableOffset: 4")
    );
    assert!(
        dump("__transaction_state-0/00000000000000000000.log", "--transaction-log-decoder")
            .contains(r#""topic":"t","partitionIds":[0]"#)
    );
}

#[test]
#[ignore = "needs Java and Maven"]
fn dump_log_segments_reads_our_segments_indexes_snapshots_and_offsets() {
    let mut cluster = Cluster::start(1, &["log.segment.bytes=1048576", "offsets.topic.num.partitions=1"]);
    cluster.command("produce t --batch-size 20000 -H h=v", &numbered_lines(0..80_000)).output();
    cluster.run("consume t --group readers --from-beginning -n 7");
    cluster.process.stop();
    let dump = |partition: &str, extension: &str, flags: &str| {
        let files = std::fs::read_dir(cluster.data_directory(1).join(partition))
            .unwrap()
            .map(|entry| entry.unwrap().path().display().to_string());
        let files: Vec<_> = files.filter(|file| file.ends_with(extension)).collect();
        let mut tool = Process::start(tool_command("DumpLogSegments", flags).args(["--files", &files.join(",")]));
        let output = tool.output();
        // DumpLogSegments prints these warnings for any segment that does not start at offset 0, including Kafka's own.
        let is_expected_warning =
            |line: &str| line.starts_with("Non-consecutive offsets") || line.contains(" -1 is followed by ");
        assert!(tool.stderr().lines().all(is_expected_warning), "{}", tool.stderr());
        (files.len(), output)
    };
    let (segments, records) = dump("t-0", ".log", "--print-data-log");
    assert_eq!(
        (segments, records.matches("headerKeys: [h] payload: ").count(), records.contains("isvalid: false")),
        (2, 80_000, false)
    );
    assert!(dump("t-0", ".index", "--deep-iteration").1.matches(" position: ").count() > 50);
    assert!(dump("t-0", ".timeindex", "--deep-iteration").1.contains("timestamp: "));
    assert_eq!(dump("t-0", "index", "--index-sanity-check").1.matches("passed sanity check").count(), 4);
    let (snapshots, producers) = dump("t-0", ".snapshot", "--deep-iteration");
    assert_eq!((snapshots, producers.matches("producerId: 0 ").count()), (2, 10));
    let (_, offsets) = dump("__consumer_offsets-0", ".log", "--offsets-decoder");
    assert!(offsets.contains(r#""offset":7"#) && offsets.contains(r#""protocolType":"consumer""#), "{offsets}");
}

#[test]
#[ignore = "needs Java and Maven"]
fn a_node_takes_its_cluster_id_and_first_user_from_a_directory_that_the_storage_tool_has_formatted() {
    const CLUSTER_ID: &str = "MkU3OEVBNTcwNTJENDM2Qk";
    // The tool keeps the users in one file for a static quorum, and in another for a dynamic one.
    for (quorum, flag) in [("voters=1@", None), ("bootstrap.servers=", Some("--standalone"))] {
        let directory = TempDir::new().unwrap();
        let port = free_ports(2);
        let [server, controller] = [port, port + 1].map(|port| format!("127.0.0.1:{port}"));
        let settings = format!(
            "node.id=1\nprocess.roles=broker,controller\nlog.dirs=data\ncontroller.listener.names=CONTROLLER
             listeners=PLAINTEXT://{server},CONTROLLER://{controller}\ncontroller.quorum.{quorum}{controller}"
        );
        std::fs::write(directory.path().join("node"), settings).unwrap();
        let arguments =
            ["format", "-t", CLUSTER_ID, "-c", "node", "--add-scram", "SCRAM-SHA-256=[name=ann,password=pw]"];
        let mut tool = crate::kafka::java("kafka.tools.StorageTool", "error");
        Process::start(tool.current_dir(&directory).args(arguments).args(flag)).output();

        let mut node = Process::start(floodmark().current_dir(&directory).args(["serve", "node"]));
        node.wait_for_output(&format!("of cluster {CLUSTER_ID} is ready"));
        assert!(Process::start(floodmark().args(["users", "list", "-b", &server])).output().contains("ann"));
    }
}
