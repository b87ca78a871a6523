//! Dead letters and redrives on a cluster with ACLs.

use std::fs::File;

use serde_json::{Value, json};

use super::redrive::{DEAD_LETTER_TOPIC_FLAGS, dead_letter_settings, find_health_problem};
use super::{assert_contains, wait_for_queue};
use crate::harness::{eventually, floodmark};
use crate::http::Http;
use crate::secured::SecuredCluster;

#[test]
fn dead_letters_and_redrives_give_nobody_a_permission_that_they_lack() {
    let secured = SecuredCluster::start(1, "SASL_PLAINTEXT", &[]);
    let cluster = &secured.cluster;
    let allow_alice = |rule: &str| cluster.run(&format!("acls allow User:alice {rule}"));
    cluster.create_topic("secrets", "--partitions 1");
    cluster.create_topic("dlq.alice", &format!("--partitions 1 {DEAD_LETTER_TOPIC_FLAGS}"));
    cluster.run("produce secrets password");
    allow_alice("read,alter-configs --group spies");
    allow_alice("read --topic dlq.alice");

    let configure = format!("configs set --group spies {}", dead_letter_settings("dlq.alice"));
    assert_contains(&secured.as_user("alice", &configure).error_line(), "AuthorizationFailed");
    allow_alice("write --topic dlq.alice");
    secured.as_user("alice", &configure).output();

    // The administrator's consumer fails twice to print the record, which makes it a dead letter.
    for _ in 0..2 {
        let mut consume = floodmark();
        consume.args("consume secrets --share --group spies --from-beginning".split(' '));
        consume.args(["-b", &cluster.bootstrap(), "--command-config", cluster.command_config.as_ref().unwrap()]);
        let failed = consume.stdout(File::create("/dev/full").unwrap()).output().unwrap();
        assert_contains(&String::from_utf8_lossy(&failed.stderr), "No space left");
    }
    let message = eventually("health says why the dead letter waits", || find_health_problem(cluster, "spies"));
    assert_contains(&message, "User:alice");
    assert_eq!(secured.as_user("alice", "consume dlq.alice --until-end").output(), "");

    // Settings that are written again unchanged do not lend her the administrator's permissions. Only "me" does.
    cluster.run(&configure);
    assert_contains(&cluster.run("configs describe --group spies"), "User:alice");
    cluster.run(&format!("configs set --group idle {}", dead_letter_settings("dlq.alice")));
    allow_alice("alter-configs --group idle");
    secured.as_user("alice", "configs set --group idle floodmark.dead.letters.owner=me").output();
    assert_contains(&cluster.run("configs describe --group idle"), "User:alice");

    // No view tells her of the topic that she may not describe.
    allow_alice("describe,describe-configs --cluster");
    allow_alice("describe-configs --topic dlq.alice");
    let lags: Value = serde_json::from_str(&secured.as_user("alice", "groups lag spies --json").output()).unwrap();
    assert_eq!(lags, json!([]));
    let mut health = secured.as_user("alice", "health");
    assert_eq!(health.wait().code(), Some(3));
    assert_contains(&health.stdout(), "1 dead letter of groups or topics that you may not describe");
    assert!(!health.stdout().contains("secrets"), "{}", health.stdout());
    let console = Http::new(cluster.console_url(1)).as_user("alice", "alice-password");
    for path in ["/", "/groups", "/group?id=spies", "/metrics"] {
        let (status, page) = console.get(path);
        assert!(status == 200 && !page.contains("secrets"), "{path} has the status {status}:\n{page}");
    }

    allow_alice("read --topic secrets");
    wait_for_queue(cluster, "spies", "dead", 1);
    assert_contains(&secured.as_user("alice", "groups redrive spies --yes").error_line(), "\"spies.redrive\"");
    allow_alice("read --group spies.redrive");
    assert_contains(&secured.as_user("alice", "groups redrive spies --yes").error_line(), "permission write");
    allow_alice("write --topic secrets");
    assert_contains(&secured.as_user("alice", "groups redrive spies --yes").output(), "Sent 1 record.");
    assert_eq!(cluster.run("consume secrets --until-end"), "password\npassword\n");
}
