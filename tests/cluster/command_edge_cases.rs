//! Tests that no command silently skips, misreads or drops anything and then exits with status 0.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Stdio};

use floodmark_wire::text;
use kafka_protocol::messages::DeleteRecordsRequest;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, Process, floodmark, send_signal, wait_until};
use crate::session::Socket;

/// Returns `count` lines, each a number padded with zeros to `width` characters.
fn numbered_lines(count: usize, width: usize) -> String {
    (0..count).map(|number| format!("{number:0width$}\n")).collect()
}

/// Requires the process to exit with status 1 and `expected` on standard error, and returns its standard output.
#[track_caller]
fn assert_fails_with(mut process: Process, expected: &str) -> String {
    assert_eq!(process.wait().code(), Some(1), "{}", process.stderr());
    assert!(process.stderr().contains(expected), "{}", process.stderr());
    process.stdout()
}

/// A `floodmark consume` that has begun to print into a pipe which nobody reads yet. It is blocked in the middle of the
/// topic until the test calls [`Self::finish_with_failure`].
struct BlockedConsumer {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl BlockedConsumer {
    /// Starts the command and waits for its first output. The topic must hold several fetches' worth of records, or the
    /// command would have read them all before it blocks.
    fn start(cluster: &Cluster, arguments: &str) -> Self {
        let mut command = floodmark();
        command.args(arguments.split(' ')).args(["-b", &cluster.bootstrap()]);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        output.fill_buf().unwrap();
        Self { child, output }
    }

    /// Lets the command run to its end, requires it to exit with status 1 and `expected` on standard error, and returns
    /// its standard output.
    fn finish_with_failure(mut self, expected: &str) -> String {
        let mut printed = String::new();
        self.output.read_to_string(&mut printed).unwrap();
        let exit = self.child.wait_with_output().unwrap();
        let stderr = String::from_utf8(exit.stderr).unwrap();
        assert!(exit.status.code() == Some(1) && stderr.contains(expected), "{}: {stderr}", exit.status);
        printed
    }
}

fn cluster_with_four_megabytes() -> Cluster {
    let cluster = Cluster::start(1, &["offsets.topic.num.partitions=1"]);
    cluster.command("produce t", &numbered_lines(4000, 999)).output();
    cluster
}

#[test]
fn consume_says_which_records_were_deleted_before_it_got_to_them() {
    let cluster = cluster_with_four_megabytes();
    cluster.run("consume t -g g --from-beginning -n 10");
    let consume = BlockedConsumer::start(&cluster, "consume t --until-end");
    let partition = DeleteRecordsPartition::default().with_offset(3990);
    let topic = DeleteRecordsTopic::default().with_name(text("t")).with_partitions(vec![partition]);
    let request = DeleteRecordsRequest::default().with_timeout_ms(60_000).with_topics(vec![topic]);
    Socket::connect(cluster.port).call(&request, 1, 1);
    assert!(consume.finish_with_failure("to 3989 of t-0 were deleted before they were read").ends_with("3999\n"));

    let resumed = assert_fails_with(cluster.command("consume t -g g --until-end", ""), "offsets 10 to 3989 of t-0");
    assert_eq!(resumed.lines().count(), 10);
    assert_eq!(cluster.run("consume t -g g --until-end"), "");
}

#[test]
fn consume_reads_a_recreated_topic_from_its_start_and_commits_no_offset_of_the_old_one() {
    let cluster = cluster_with_four_megabytes();
    let readers = ["consume t --until-end", "consume t --until-end -g g"]
        .map(|arguments| BlockedConsumer::start(&cluster, arguments));
    cluster.run("topics delete t --yes");
    let new_records = numbered_lines(5000, 4);
    cluster.command("produce t", &new_records).output();
    for reader in readers {
        assert!(reader.finish_with_failure("was deleted and created again").ends_with(&new_records));
    }
    assert_eq!(cluster.json("groups lag g")[0]["committed"], 5000);
}

#[test]
fn consume_reports_truncation_after_an_unclean_election_and_reads_the_new_records() {
    let mut cluster = Cluster::start(3, &["offsets.topic.num.partitions=1"]);
    cluster.create_topic("t", "--replica-assignment 1:2 --config min.insync.replicas=1");
    cluster.run("produce t kept");
    cluster.wait_until_in_sync("t");
    cluster.kill_node(2);
    cluster.wait_for_partition_field("t", "isr", json!([1]));
    cluster.run("produce t lost lost");
    cluster.run("consume t -g g --until-end");
    let mut running = cluster.command("consume t --from-beginning -n 6", "");
    running.wait_for_output("lost\nlost\n");
    send_signal(running.pid(), Signal::STOP);

    cluster.kill_node(1);
    let _stale_replica = cluster.restart_node(2);
    wait_until("node 2 is elected", || {
        cluster.command("elect t --unclean --yes", "").wait();
        cluster.partitions("t")[0]["leader"] == 2
    });
    cluster.run("produce t x y z");
    send_signal(running.pid(), Signal::CONT);
    let warning = "t-0 has lost the records at offsets 1 to 2";
    running.wait_for_output("z\n");
    assert!(running.stdout().ends_with("x\ny\nz\n"), "{}", running.stdout());
    assert_fails_with(running, warning);
    assert_eq!(assert_fails_with(cluster.command("consume t -g g --until-end", ""), warning), "x\ny\nz\n");
}

#[test]
fn consume_fails_when_it_is_stopped_before_the_end_that_it_was_asked_for() {
    let cluster = cluster_with_four_megabytes();
    let consume = BlockedConsumer::start(&cluster, "consume t --until-end");
    send_signal(consume.child.id(), Signal::TERM);
    consume.finish_with_failure("stopped before the end of t");
}

#[test]
fn partitions_and_groups_on_a_dead_broker_are_reported_as_unavailable_rather_than_empty() {
    let mut cluster = Cluster::start(3, &["offsets.topic.replication.factor=1", "offsets.topic.num.partitions=3"]);
    cluster.create_topic("t", "--replica-assignment 1,3");
    cluster.run("produce t a --partition 0");
    cluster.run("consume t -g g --until-end");
    let mut consume = cluster.command("consume t --from-beginning --timeout-ms 4000", "");
    consume.wait_for_output("a\n");
    cluster.kill_node(3);
    assert_fails_with(consume, "t-1 cannot be read");
    for arguments in ["groups list", "groups lag"] {
        assert_fails_with(cluster.command(arguments, ""), "some groups may be missing");
    }
}

#[test]
fn a_time_argument_is_parsed_in_its_own_unit_and_zone_and_printed_back() {
    let cluster = Cluster::start(1, &["offsets.topic.num.partitions=1"]);
    cluster.run("produce t old");
    let reset = |time: &str| cluster.command(&format!("groups reset g --topic t --yes --json --to-time {time}"), "");
    let mut by_seconds = reset(&(jiff::Timestamp::now().as_second() + 1).to_string());
    assert!(by_seconds.output().contains(r#""to":1"#), "{}", by_seconds.stdout());

    for time in ["1769851800", "1769851800000", "2026-01-31T18:30+09:00", "2026-01-31T18:30[+09:00]"] {
        let mut reset = reset(time);
        reset.output();
        assert!(reset.stderr().contains("from 2026-01-31T09:30:00Z"), "{time}: {}", reset.stderr());
    }
    for ambiguous in ["20260131", "1769851800000000"] {
        assert_eq!(reset(ambiguous).wait().code(), Some(2), "{ambiguous}");
    }
}

#[test]
fn produce_keeps_its_batches_within_the_topics_limit_and_its_records_in_order() {
    let cluster = Cluster::start(1, &[]);
    let lines = numbered_lines(30_000, 11);
    for acks in ["all", "1", "0"] {
        cluster.create_topic(acks, "--config max.message.bytes=100000");
        cluster.command(&format!("produce {acks} --acks {acks} -H a=b"), &lines).output();
        assert!(cluster.run(&format!("consume {acks} -n 30000 --from-beginning --timeout-ms 5000")) == lines, "{acks}");
    }
    assert_fails_with(cluster.command("produce 0 --acks 0", &"x".repeat(200_000)), "has refused the records");
}

#[test]
fn produce_ends_a_line_at_a_lone_carriage_return_and_leaves_out_a_byte_order_mark() {
    let cluster = Cluster::start(1, &[]);
    cluster.command("produce t", "\u{feff}a\rb\r\nc\r").output();
    assert_eq!(cluster.run("consume t --until-end --print-offset"), "0:0\ta\n0:1\tb\n0:2\tc\n");
}

#[test]
fn a_reassignment_command_that_is_run_again_resumes_the_interrupted_reassignments() {
    let cluster = Cluster::start(2, &[]);
    cluster.create_topic("t", "--replica-assignment 1,1");
    cluster.command("produce t --partitioner round-robin --batch-size 10000", &numbered_lines(4000, 999)).output();
    for arguments in ["balance", "topics alter t --replication-factor 2"] {
        let mut interrupted = cluster.command(&format!("{arguments} --yes --throttle 1KB"), "");
        interrupted.wait_for_output("The moves continue");
        drop(interrupted);
        let plan = cluster.run(&format!("{arguments} --dry-run"));
        assert!(plan.contains("to change"), "{arguments}: {plan}");
        assert!(cluster.run(&format!("{arguments} --yes --throttle 1GB")).contains("Every move has finished."));
        assert_eq!(cluster.json("reassign list"), json!([]));
    }
}

#[test]
fn a_command_whose_stdout_is_closed_still_does_its_work_and_sets_its_exit_code() {
    let cluster = Cluster::start(1, &["offsets.topic.num.partitions=1"]);
    cluster.run("produce t a");
    let exit_code = |arguments: &str| {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = floodmark();
        command.args(arguments.split(' ')).args(["-b", &cluster.bootstrap()]);
        command.stdout(writer).stderr(Stdio::null()).status().unwrap().code()
    };
    assert_eq!(exit_code("health --restart 1"), Some(3));
    assert_eq!(exit_code("groups reset g --topic t --to-latest --yes"), Some(0));
    assert_eq!(cluster.json("groups lag g")[0]["committed"], 1);
}

#[test]
fn deleting_a_misspelt_topic_setting_is_an_error() {
    let cluster = Cluster::start(1, &[]);
    cluster.create_topic("t", "--config retention.ms=1000");
    assert_fails_with(cluster.command("topics alter t --delete-config retention.millis", ""), "is not a known setting");
    cluster.run("topics alter t --delete-config retention.ms");
}

#[test]
fn a_read_to_the_end_says_that_an_open_transaction_hides_later_records() {
    let cluster = Cluster::start(1, &["transaction.state.log.num.partitions=1"]);
    cluster.create_topic("t", "");
    let _open = crate::transactions::begin_open_transaction(&cluster, "refunds", "t");
    cluster.run("produce t a");
    let mut consume = cluster.command("consume t --until-end --isolation-level read_committed", "");
    assert_eq!(consume.output(), "");
    assert!(consume.stderr().contains("t-0 is read only up to offset 0"), "{}", consume.stderr());
}

#[test]
fn lag_says_which_partitions_it_cannot_measure() {
    let mut cluster = Cluster::start(3, &["offsets.topic.num.partitions=1"]);
    cluster.create_topic("t", "--replica-assignment 3");
    cluster.run("produce t a");
    cluster.run("consume t --group g --until-end");
    cluster.kill_node(3);
    cluster.wait_for_partition_field("t", "leader", json!(null));
    let mut lag = cluster.command("groups lag g", "");
    lag.output();
    assert!(lag.stderr().contains("t-0 has no leader"), "{}", lag.stderr());
}

#[test]
fn the_reported_size_of_quarantined_files_includes_subfolders() {
    let mut cluster = Cluster::start(1, &[]);
    cluster.process.stop();
    let nested = cluster.data_directory(1).join("backup-1/t-0");
    std::fs::create_dir_all(&nested).unwrap();
    std::fs::write(nested.join("00000000000000000000.log"), [0; 100_000]).unwrap();
    cluster.restart();
    let mut health = cluster.command("health", "");
    health.wait();
    assert!(health.stdout().contains("has quarantined 1000"), "{}", health.stdout());
}
