//! `floodmark events`, and the log lines of administrative changes.

use floodmark_wire::text;
use kafka_protocol::messages::OffsetCommitRequest;
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use serde_json::json;

use super::json_lines;
use crate::harness::{Cluster, wait_until};
use crate::http::Http;
use crate::secured::SecuredCluster;
use crate::session::Socket;

fn kinds(cluster: &Cluster, flags: &str) -> Vec<String> {
    let events = json_lines(&cluster.run(&format!("events {flags} --json")));
    events.iter().map(|event| event["kind"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_topics_history_names_who_changed_what_and_outlives_the_topic_and_a_restart() {
    let mut secured = SecuredCluster::start(3, "SASL_PLAINTEXT", &[]);
    secured.cluster.create_topic("orders", "--config retention.ms=1000000");
    secured.cluster.run("topics alter orders --config retention.ms=2000000 --partitions 2");
    secured.cluster.run("produce orders a b --partition 0");
    secured.cluster.run("topics delete-records orders --all --yes");
    secured.cluster.run("acls allow User:alice delete --topic orders");
    secured.wait_until_all_brokers_list("acls", "alice", 1);
    let properties = secured.client_properties("alice", "PLAIN") + "client.id=cleanup\n";
    secured.command_with(&properties, "topics delete orders --yes").output();

    let cluster = &mut secured.cluster;
    let deletion = r#"User:alice at 127.0.0.1 (client "cleanup") deleted the topic orders"#;
    let is_logged = |id| cluster.log(id).lines().any(|line| line.contains("INFO") && line.contains(deletion));
    wait_until("the deletion is logged", || (1..=3).any(is_logged));
    cluster.process.stop();
    cluster.restart();
    assert_eq!(
        kinds(cluster, "--topic orders --admin"),
        ["topic_created", "settings_changed", "partitions_added", "records_deleted", "topic_deleted"]
    );
    assert!(cluster.run("events --topic orders").contains("retention.ms from 1000000 to 2000000"));
    let event = cluster.json("events --principal alice");
    let actor = ["kind", "principal", "address", "client_id"].map(|field| &event[field]);
    assert_eq!(actor, ["topic_deleted", "User:alice", "127.0.0.1", "cleanup"]);
    let deleted_at = &event["timestamp"];
    assert_eq!(kinds(cluster, &format!("--admin --from-time {deleted_at}")), ["topic_deleted"]);
    assert!(!cluster.run(&format!("events --to-time {deleted_at}")).contains(deletion));
    assert_eq!(kinds(cluster, "--topic orders --admin --last 1"), ["topic_deleted"]);
    let console = Http::new(cluster.console_url(2)).as_user("admin", "admin-password");
    console.wait_for_text("/timeline?topic=orders&principal=alice", "deleted the topic orders");
}

#[test]
fn changes_to_users_and_acls_hold_no_secret_and_each_reader_sees_what_the_acls_allow() {
    let secured = SecuredCluster::start(1, "SASL_PLAINTEXT", &[]);
    let cluster = &secured.cluster;
    cluster.command("users set bob", "hunter2-secret\n").output();
    cluster.run("users delete bob");
    cluster.run("quotas set --user alice producer_byte_rate=5000");
    cluster.create_topic("open", "--config retention.ms=1234567");
    cluster.create_topic("hidden", "");
    cluster.run("acls allow User:alice describe --topic open");
    let all = cluster.run("events") + &cluster.run("events --json") + &cluster.log(1);
    for expected in ["changed the users", "bob", "changed the quotas", "5000", "changed the ACLs", "1234567"] {
        assert!(all.contains(expected), "{expected}: {all}");
    }
    assert!(!all.contains("hunter2") && !all.contains("alice-password"), "{all}");

    let seen = secured.as_user("alice", "events --json").output();
    assert!(seen.contains("A client created the topic open"), "{seen}");
    for withheld in ["hidden", "admin", "bob", "1234567", "ACLs"] {
        assert!(!seen.contains(withheld), "{withheld}: {seen}");
    }
    assert_eq!(secured.as_user("alice", "events --principal admin").output(), "");
}

#[test]
fn a_groups_reset_and_deletion_are_events_and_its_members_commits_are_not() {
    let cluster = Cluster::start(1, &["offsets.topic.num.partitions=1"]);
    let group = "g\x1b[2J\nERROR";
    cluster.run("produce t a b c");
    cluster.run(&format!("consume t --group {group} --until-end"));
    cluster.run(&format!("groups reset {group} --to-offset 1 --yes"));
    cluster.run(&format!("groups delete {group} --yes"));
    let events = json_lines(&cluster.run(&format!("events --group {group} --json")));
    assert_eq!(
        Vec::from_iter(events.iter().map(|event| &event["kind"])),
        ["offsets_set", "offsets_deleted", "group_deleted"]
    );
    assert_eq!(events[0]["values"], json!([{ "name": "partition 0", "old": "3", "new": "1" }]));
    for text in [cluster.run("events"), cluster.log(1)] {
        assert!(text.contains(r"[2J\nERROR") && !text.contains('\x1b') && !text.contains("\nERROR"), "{text}");
    }
}

#[test]
fn each_reset_on_a_kept_connection_is_an_event_and_a_consumer_outside_any_group_leaves_few() {
    let cluster = Cluster::start(1, &["offsets.topic.num.partitions=1"]);
    cluster.run("produce t a");
    cluster.run("consume t --group loads-the-coordinator --until-end");
    let mut session = Socket::connect(cluster.port);
    let mut count_events_of_commits = |group: &str, leader_epoch, offsets: &[i64]| {
        for &offset in offsets {
            let partition = OffsetCommitRequestPartition::default()
                .with_committed_offset(offset)
                .with_committed_leader_epoch(leader_epoch);
            let topic = OffsetCommitRequestTopic::default().with_name(text("t")).with_partitions(vec![partition]);
            let request = OffsetCommitRequest::default().with_group_id(text(group)).with_topics(vec![topic]);
            assert_eq!(session.call(&request, 8, 1).topics[0].partitions[0].error_code, 0);
        }
        kinds(&cluster, &format!("--group {group}")).len()
    };
    let progress = Vec::from_iter(1..50);
    assert_eq!(count_events_of_commits("tool", -1, &[10, 5000, 130_000, 3, 100_000]), 5);
    assert_eq!(count_events_of_commits("consumer", 0, &progress), 1);
    assert_eq!(count_events_of_commits("consumer", 0, &[7]), 2);
    assert_eq!(count_events_of_commits("old-consumer", -1, &progress), 10);
}

#[test]
fn following_shows_reassignments_voters_and_elections_as_they_happen() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.create_topic("t", "--replica-assignment 1:2");
    let mut follower = cluster.command("events --follow", "");
    follower.wait_for_output("created the topic t");
    let plan = json!({ "version": 1, "partitions": [{ "topic": "t", "partition": 0, "replicas": [1, 2, 3] }] });
    cluster.run(&format!("reassign execute {} --yes", cluster.write_file("plan", &plan.to_string())));
    follower.wait_for_output("began to reassign the replicas of the topic t: partition 0 from 1,2 to 1,2,3");
    follower.wait_for_output("The reassignment has ended for t-0");
    cluster.kill_node(1);
    follower.wait_for_output("is elected to lead t-0");
    cluster.run("quorum remove 1 --yes");
    follower.wait_for_output("took the vote from node 1");
    follower.stop();
    assert_eq!(follower.stdout().matches("created the topic t").count(), 1);
}

#[test]
fn events_from_a_broker_without_a_quorum_come_with_a_warning() {
    let mut cluster = Cluster::start(3, &[]);
    let warns = |cluster: &Cluster| {
        let mut events = cluster.command_at(&format!("127.0.0.1:{}", cluster.port), "events", "");
        events.output();
        events.stderr().contains("hears no controller")
    };
    assert!(!warns(&cluster));
    cluster.kill_node(2);
    cluster.kill_node(3);
    wait_until("the command warns", || warns(&cluster));
}
