//! Tests of the `acls`, `users` and `quotas` commands.

use serde_json::json;

use super::assert_contains;
use crate::harness::Cluster;
use crate::secured::SecuredCluster;

#[test]
fn acls_are_created_listed_enforced_and_removed_and_survive_a_restart() {
    let mut secured = SecuredCluster::start(1, "SASL_PLAINTEXT", &[]);
    for rule in [
        "allow User:alice read,write --topic shop- --prefixed",
        "allow User:* read --group readers --host 127.0.0.0/8",
        "allow User:alice read --group remote --host 192.0.2.1",
        "deny User:alice write --topic shop-keys",
    ] {
        secured.cluster.run(&format!("acls {rule}"));
    }
    for topic in ["shop-orders", "shop-keys", "other"] {
        secured.cluster.create_topic(topic, "");
    }
    secured.cluster.process.stop();
    secured.cluster.restart();

    assert_eq!(secured.as_user("alice", "topics list").output(), "shop-keys\nshop-orders\n");
    secured.as_user("alice", "produce shop-orders a").output();
    assert_eq!(secured.as_user("alice", "consume shop-orders --group readers --from-beginning -n 1").output(), "a\n");
    for refused in ["produce shop-keys a", "produce other a", "consume shop-orders --group remote", "acls list"] {
        assert_contains(&secured.as_user("alice", refused).error_line(), "AuthorizationFailed");
    }

    let cluster = &secured.cluster;
    let denial = json!({
        "resource": "topic", "name": "shop-keys", "pattern": "literal",
        "principal": "User:alice", "host": "*", "permission": "deny", "operation": "write",
    });
    assert_eq!(cluster.json("acls list --topic shop-keys").as_array().unwrap().len(), 3);
    assert_contains(&cluster.command("acls remove --topic shop-keys", "").error_line(), "--yes");
    assert_eq!(cluster.json("acls remove --topic shop-keys --yes"), json!([denial]));
    secured.as_user("alice", "produce shop-keys a").output();
    for (mistake, expected_error) in [
        ("allow User:a read", "give --topic"),
        ("allow User:a write --group g", "no operation write on a group"),
        ("allow User:a read --topic t --host example.org", "is not an IP address"),
        ("remove --topic absent --yes", "no ACL matches"),
    ] {
        assert_contains(&cluster.command(&format!("acls {mistake}"), "").error_line(), expected_error);
    }
}

#[test]
fn users_and_quotas_are_set_listed_and_deleted_and_acls_need_an_authorizer() {
    let cluster = Cluster::start(1, &[]);
    cluster.command("users set ann --mechanism scram-sha-512 --iterations 8192", "secret").output();
    assert_eq!(
        cluster.json("users list"),
        json!([{ "user": "ann", "mechanism": "SCRAM-SHA-512", "iterations": 8192 }])
    );
    cluster.run("users delete ann");
    cluster.run("quotas set --user ann --default-client-id producer_byte_rate=1000 request_percentage=2.5");
    cluster.run("quotas delete --user ann --default-client-id producer_byte_rate");
    let remaining =
        json!({ "entity": { "user": "ann", "client-id": null }, "quota": "request_percentage", "rate": 2.5 });
    assert_eq!(cluster.json("quotas list"), json!([remaining]));
    for (mistake, expected_error) in [
        ("users set ann", "the password is empty"),
        ("users delete ann", "no such password"),
        ("quotas set --user ann speed=1", "it can have producer_byte_rate"),
        ("quotas set --ip nowhere connection_creation_rate=1", "is not an IP address"),
        ("quotas delete --user ann request_percentage", "is not set for the user"),
        ("acls list", "authorizer.class.name is not set"),
    ] {
        assert_contains(&cluster.command(mistake, "").error_line(), expected_error);
    }
}
