//! Tests of the console's pages, and of who may see them. `tests/clients/browser.rs` tests the console's JavaScript.

use std::io::{Read, Write};
use std::net::TcpStream;

use rdkafka::consumer::{BaseConsumer, Consumer};
use serde_json::json;

use crate::harness::Cluster;
use crate::http::Http;
use crate::librdkafka::client_config;
use crate::secured::{CertificateAuthority, SecuredCluster};

const PAGES: [&str; 7] = ["/", "/topics", "/groups", "/clients", "/reassignments", "/timeline", "/metrics"];

#[test]
fn any_node_shows_every_partition_group_and_reassignment_and_why_leaders_changed() {
    let mut cluster = Cluster::start(3, &["offsets.topic.num.partitions=1"]);
    let console = Http::new(cluster.console_url(3));
    cluster.create_topic("t", "--replica-assignment 1:2 --config min.insync.replicas=1");
    cluster.command("produce t", &String::from_iter((0..200).map(|number| format!("{{\"n\":{number}}}\n")))).output();
    cluster.run("consume t --group g --from-beginning --max-messages 50");

    console.wait_for_text("/records?topic=t&index=0&from=120&as=json", "{ &quot;n&quot;: 120 }");
    console.wait_for_text("/records?topic=t&index=0&from=2001-01-01&as=hex", "0000 7b 22 6e 22 3a 30 7d");
    console.wait_for_text("/records?topic=t&index=0&from=2999-01-01", "There is no record from offset 200 on.");
    console.wait_for_text("/group?id=g", "t-0 none 50 200 150");
    console.wait_for_text("/topic?topic=t", "min.insync.replicas 1");
    for (path, status) in [("/topic?topic=u", 404), ("/partition?topic=t&index=x", 400), ("/group?id=h", 404)] {
        assert_eq!(console.status(path), status, "{path}");
    }

    cluster.kill_node(1);
    console.wait_for_text("/timeline", "Broker 1 leaves the ISR of t-0");
    console.wait_for_text("/partition?topic=t&index=0", "to lead t-0 in epoch 1 , because broker 1 ");
    console.wait_for_text("/topics?troubled=on", "t under-replicated");
    console.wait_for_text("/", "Brokers up 2 of 3");
    let _restarted = cluster.restart_node(1);
    console.wait_for_text("/partition?topic=t&index=0", "joins the ISR of t-0 , because a follower has caught up");

    cluster.command("produce t", &format!("{}\n", "x".repeat(1000)).repeat(8000)).output();
    let plan = json!({ "version": 1, "partitions": [{ "topic": "t", "partition": 0, "replicas": [2, 3] }] });
    cluster.run(&format!(
        "reassign execute {} --throttle 1KB --no-wait --yes",
        cluster.write_file("plan", &plan.to_string())
    ));
    assert!(console.wait_for_text("/reassignments", "of 8,200 offsets").contains("t-0 1, 2 2, 3 Broker 3"));
}

#[test]
fn long_lists_come_in_pages_and_only_a_well_formed_get_for_a_known_host_is_answered() {
    let cluster = Cluster::start(1, &["http.allowed.hosts=kafka.test"]);
    let console = Http::new(cluster.console_url(1));
    cluster.create_topic("t", "--partitions 120");
    let first = console.page_text("/topic?topic=t");
    let last = console.page_text("/topic?topic=t&skip=100");
    assert!(first.contains("t-49 ") && !first.contains("t-50 ") && first.contains("Next"), "{first}");
    assert!(last.contains("t-119 ") && !last.contains("t-99 ") && !last.contains("Next"), "{last}");

    for path in PAGES {
        let status = |host| console.with_header("Host", host).status(path);
        assert_eq!(["localhost:1", "KAFKA.test", "[::1]"].map(status), [200; 3], "{path}");
        assert_eq!(["other.test", "localhost.other.test", "other.test@localhost"].map(status), [421, 421, 400]);
    }
    for (request, status) in [
        ("POST / HTTP/1.1\r\nHost: localhost\r\n\r\n", "405"),
        ("GET / HTTP/1.0\r\n\r\n", "400"),
        ("GET / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999\r\n\r\n", "400"),
        ("GET /../meta.properties HTTP/1.0\r\nHost: localhost\r\n\r\n", "404"),
        ("\0\0\0\x08\0\x12\0\0", "400"),
    ] {
        let mut socket = TcpStream::connect(&cluster.console_url(1)["http://".len()..]).unwrap();
        let mut response = String::new();
        socket.write_all(request.as_bytes()).unwrap();
        socket.read_to_string(&mut response).unwrap();
        assert!(response.split(' ').nth(1) == Some(status), "{request:?}: {response}");
    }
}

#[test]
fn a_user_logs_in_as_on_kafkas_listener_and_sees_only_what_the_acls_allow() {
    let mut secured = SecuredCluster::start(3, "SASL_PLAINTEXT", &[]);
    let cluster = &secured.cluster;
    let anonymous = Http::new(secured.cluster.console_url(3));
    let admin = anonymous.as_user("admin", "admin-password");
    let alice = anonymous.as_user("alice", "alice-password");
    for topic in ["open", "closed", "hidden"] {
        cluster.create_topic(topic, "--replica-assignment 1:2:3");
        cluster.run(&format!("produce {topic} record-of-{topic}"));
        cluster.run(&format!("consume {topic} --group ours --from-beginning --until-end"));
    }
    cluster.run("consume open --group hidden-group --from-beginning --until-end");
    cluster.run("acls allow User:alice read --topic open --group ours");
    cluster.run("acls allow User:alice describe --topic closed");
    secured.wait_until_all_brokers_list("acls", "alice", 3);

    let token = |claims| secured.issuer.token("alice", claims);
    let bearer = |claims| anonymous.with_header("Authorization", &format!("Bearer {}", token(claims)));
    for unauthenticated in [&anonymous, &anonymous.as_user("alice", "wrong"), &bearer(json!({ "aud": "another" }))] {
        assert_eq!(
            (PAGES.map(|path| unauthenticated.status(path)), unauthenticated.status("/readyz")),
            ([401; 7], 200)
        );
    }
    // Alice can log in with her password, with a bearer token, or with a token in place of a Basic password.
    for alice_login in [&alice, &bearer(json!({})), &anonymous.as_user("", &token(json!({})))] {
        alice_login.wait_for_text("/records?topic=open&index=0", "record-of-open");
    }
    for path in [
        "/metrics",
        "/reassignments",
        "/clients",
        "/records?topic=closed&index=0",
        "/search?topic=closed&text=record",
        "/topic?topic=hidden",
        "/partition?topic=hidden&index=0",
        "/group?id=hidden-group",
    ] {
        assert_eq!((alice.status(path), admin.status(path)), (403, 200), "{path}");
    }
    assert_eq!((alice.status("/topic?topic=absent"), admin.status("/topic?topic=absent")), (403, 404));
    for (path, restricted_text) in [("/topic?topic=open", "retention.ms"), ("/partition?topic=open&index=0", "Min ISR")]
    {
        assert_eq!(
            [&alice, &admin].map(|user| user.page_text(path).contains(restricted_text)),
            [false, true],
            "{path}"
        );
    }
    // A member of Alice's group subscribes to a topic that she may not describe, so she must not see that member.
    let member = [("group.id", "ours"), ("group.protocol", "consumer"), ("client.id", "their-client")];
    let login = [("sasl.mechanism", "PLAIN"), ("sasl.username", "admin"), ("sasl.password", "admin-password")];
    let member = [&member[..], &login, &[("security.protocol", "SASL_PLAINTEXT")]].concat();
    let member: BaseConsumer = client_config(cluster, &member).create().unwrap();
    member.subscribe(&["hidden"]).unwrap();
    admin.wait_for_text("/group?id=ours", "their-client");
    assert!(!alice.page_text("/group?id=ours").contains("their-client"));
    let described = secured.as_user("alice", "groups describe ours --json").output();
    assert!(!described.contains("their-client") && !described.contains("hidden"), "{described}");
    drop(member);

    cluster.run("acls allow User:alice describe --cluster");
    secured.cluster.kill_node(1);
    alice.wait_for_status("/metrics", 200);
    alice.wait_for_text("/timeline", "to lead closed-0 and 1 other partition");
    alice.wait_for_text("/group?id=ours", "closed-0 none 1 1 0");
    admin.wait_for_text("/group?id=ours", "hidden-0 none 1 1 0");
    for path in PAGES.into_iter().chain(["/group?id=ours"]) {
        let text = alice.page_text(path);
        assert!(!text.contains("hidden") && !text.contains("__consumer_offsets"), "{path}: {text}");
    }

    // Without a quorum, a restarted node cannot know which passwords and ACLs changed while it was down, so it shows
    // nothing.
    for id in 2..=3 {
        secured.cluster.kill_node(id);
    }
    let _isolated = secured.cluster.start_node(3);
    anonymous.wait_for_status("/livez", 200);
    assert_eq!(PAGES.map(|path| admin.status(path)), [503; 7]);
}

#[test]
fn a_certificate_names_the_user_and_only_probes_go_without_one() {
    let secured = SecuredCluster::start(1, "SSL", &[]);
    let with_certificate = |key: Option<&str>| {
        Http::new(secured.cluster.console_url(1)).with_tls(&secured.authority.truststore_path(), key)
    };
    let anonymous = with_certificate(None);
    let bob = with_certificate(Some(&secured.issue_client_certificate("bob")));
    secured.cluster.create_topic("t", "");
    assert_eq!((PAGES.map(|path| anonymous.status(path)), anonymous.status("/livez")), ([403; 7], 200));
    assert_eq!(bob.status("/topic?topic=t"), 403);
    secured.cluster.run("acls allow User:bob describe --topic t");
    bob.wait_for_status("/topic?topic=t", 200);
    let untrusted_authority = CertificateAuthority::new();
    assert_eq!(with_certificate(Some(&untrusted_authority.issue("BOB", &[]))).status("/topic?topic=t"), 0);
}
