//! Share groups with Java's `KafkaShareConsumer`, and with Kafka's tools for them.

use rustix::process::Signal;

use crate::harness::{Cluster, Process, send_signal, wait_until};
use crate::kafka::java;
use crate::tools::{assert_contains, run_tool, tool_command};
use crate::{numbered_lines, sorted_lines};

#[test]
#[ignore = "needs Java and Maven"]
fn the_java_share_consumer_acknowledges_renews_limits_and_makes_dead_letters() {
    let cluster = Cluster::start(1, &["group.share.min.record.lock.duration.ms=1000"]);
    let mut program = java(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/java/ShareCases.java"), "error");
    let mut cases = Process::start(program.arg(cluster.bootstrap()));
    cases.output();
    assert!(!cases.stderr().contains("ERROR"), "{}", cases.stderr());
}

#[test]
#[ignore = "needs Java and Maven"]
fn the_tools_consume_describe_reset_and_delete_a_share_group() {
    const CONSOLE: &str = "consumer.ConsoleShareConsumer";
    let cluster = Cluster::start(1, &[]);
    let tool = |arguments: &str| run_tool(&cluster, "consumer.group.ShareGroupCommand", arguments, "");
    cluster.create_topic("t", "");
    cluster.command("produce t", &numbered_lines(0..100)).output();
    cluster.run("configs set --group g share.auto.offset.reset=earliest");

    let arguments = format!("--topic t --group g --bootstrap-server {}", cluster.bootstrap());
    let mut consumer = Process::start(&mut tool_command(CONSOLE, &arguments));
    wait_until("every record is printed", || sorted_lines(&consumer.stdout()) == numbered_lines(0..100));
    assert_contains(&tool("--list --state"), &["g Stable"]);
    assert_contains(&run_tool(&cluster, "GroupsCommand", "--list --share", ""), &["g Share share"]);
    assert_contains(&tool("--describe --group g --members"), &["/127.0.0.1 console-share-consumer 1 t:0"]);
    // The last two columns are the start offset and the lag.
    let offsets = || tool("--describe --group g");
    wait_until("every record is accepted", || offsets().split_whitespace().rev().take(2).eq(["0", "100"]));
    send_signal(consumer.pid(), Signal::TERM);
    consumer.wait();

    tool("--reset-offsets --group g --topic t --to-earliest --execute");
    assert_contains(&offsets(), &["g t 0 0 100"]);
    assert_eq!(run_tool(&cluster, CONSOLE, "--topic t --group g --max-messages 100", ""), numbered_lines(0..100));
    assert_contains(&tool("--delete-offsets --group g --topic t"), &["t Successful"]);
    assert_contains(&offsets(), &["has no offset information"]);
    assert_contains(&tool("--delete --group g"), &["successful"]);
    assert_eq!(tool("--list").trim(), "");
}
