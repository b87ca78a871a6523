//! The console's pages and who may see them. `tests/clients/browser.rs` runs its script.

use std::io::{Read, Write};
use std::net::TcpStream;

use rdkafka::consumer::{BaseConsumer, Consumer};
use serde_json::json;

use crate::harness::Cluster;
use crate::http::Http;
use crate::librdkafka::client_config;
use crate::secured::{Authority, Secured};

const PAGES: [&str; 6] = ["/", "/topics", "/groups", "/reassignments", "/timeline", "/metrics"];

#[test]
fn any_node_shows_every_partition_group_and_reassignment_and_why_leaders_changed() {
    let mut cluster = Cluster::start(3, &["offsets.topic.num.partitions=1"]);
    let console = Http::to(cluster.console(3));
    cluster.create("t", "--replica-assignment 1:2 --config min.insync.replicas=1");
    cluster.command("produce t", &String::from_iter((0..200).map(|number| format!("{{\"n\":{number}}}\n")))).output();
    cluster.run("consume t --group g --from-beginning --max-messages 50");

    console.until_it_shows("/records?topic=t&index=0&from=120&as=json", "{ &quot;n&quot;: 120 }");
    console.until_it_shows("/records?topic=t&index=0&from=2001-01-01&as=hex", "0000 7b 22 6e 22 3a 30 7d");
    console.until_it_shows("/records?topic=t&index=0&from=2999-01-01", "There is no record from offset 200 on.");
    console.until_it_shows("/group?id=g", "t-0 50 200 150");
    console.until_it_shows("/topic?topic=t", "min.insync.replicas 1");
    for (path, status) in [("/topic?topic=u", 404), ("/partition?topic=t&index=x", 400), ("/group?id=h", 404)] {
        assert_eq!(console.status(path), status, "{path}");
    }

    cluster.kill_node(1);
    console.until_it_shows("/timeline", "Broker 1 leaves the ISR of t-0");
    console.until_it_shows("/partition?topic=t&index=0", "to lead t-0 in epoch 1 , because broker 1 ");
    console.until_it_shows("/topics?troubled=on", "t under-replicated");
    console.until_it_shows("/", "Brokers up 2 of 3");
    let _back = cluster.bring_back(1);
    console.until_it_shows("/partition?topic=t&index=0", "joins the ISR of t-0 , because a follower has caught up");

    cluster.command("produce t", &format!("{}\n", "x".repeat(1000)).repeat(8000)).output();
    let plan = json!({ "version": 1, "partitions": [{ "topic": "t", "partition": 0, "replicas": [2, 3] }] });
    cluster
        .run(&format!("reassign execute {} --throttle 1KB --no-wait --yes", cluster.file("plan", &plan.to_string())));
    assert!(console.until_it_shows("/reassignments", "of 8,200 offsets").contains("t-0 1, 2 2, 3 Broker 3"));
}

#[test]
fn long_lists_come_in_pages_and_only_a_well_formed_get_for_a_known_host_is_answered() {
    let cluster = Cluster::start(1, &["http.allowed.hosts=kafka.test"]);
    let console = Http::to(cluster.console(1));
    cluster.create("t", "--partitions 120");
    let (first, last) = (console.words("/topic?topic=t"), console.words("/topic?topic=t&first=100"));
    assert!(first.contains("t-49 ") && !first.contains("t-50 ") && first.contains("Next"), "{first}");
    assert!(last.contains("t-119 ") && !last.contains("t-99 ") && !last.contains("Next"), "{last}");

    for path in PAGES {
        let status = |host| console.with("Host", host).status(path);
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
        let (mut socket, mut reply) =
            (TcpStream::connect(&cluster.console(1)["http://".len()..]).unwrap(), String::new());
        socket.write_all(request.as_bytes()).and_then(|()| socket.read_to_string(&mut reply)).unwrap();
        assert!(reply.starts_with(&format!("HTTP/1.1 {status}")), "{request:?}: {reply}");
    }
}

#[test]
fn a_user_logs_in_as_on_kafkas_listener_and_sees_only_what_the_acls_allow() {
    let mut secured = Secured::start(3, "SASL_PLAINTEXT", &[]);
    let (cluster, nobody) = (&secured.cluster, Http::to(secured.cluster.console(3)));
    let (admin, alice) = (nobody.as_user("admin", "admin-password"), nobody.as_user("alice", "alice-password"));
    for topic in ["open", "closed", "hidden"] {
        cluster.create(topic, "--replica-assignment 1:2:3");
        cluster.run(&format!("produce {topic} record-of-{topic}"));
        cluster.run(&format!("consume {topic} --group ours --from-beginning --until-end"));
    }
    cluster.run("consume open --group hidden-group --from-beginning --until-end");
    cluster.run("acls allow User:alice read --topic open --group ours");
    cluster.run("acls allow User:alice describe --topic closed");
    secured.until_all_list("acls", "alice", 3);

    let token = |changes| secured.issuer.token("alice", changes);
    let bearer = |changes| nobody.with("Authorization", &format!("Bearer {}", token(changes)));
    for stranger in [&nobody, &nobody.as_user("alice", "wrong"), &bearer(json!({ "aud": "another" }))] {
        assert_eq!((PAGES.map(|path| stranger.status(path)), stranger.status("/readyz")), ([401; 6], 200));
    }
    for same in [&alice, &bearer(json!({})), &nobody.as_user("", &token(json!({})))] {
        same.until_it_shows("/records?topic=open&index=0", "record-of-open");
    }
    for path in [
        "/metrics",
        "/reassignments",
        "/records?topic=closed&index=0",
        "/topic?topic=hidden",
        "/partition?topic=hidden&index=0",
        "/group?id=hidden-group",
    ] {
        assert_eq!((alice.status(path), admin.status(path)), (403, 200), "{path}");
    }
    assert_eq!((alice.status("/topic?topic=absent"), admin.status("/topic?topic=absent")), (403, 404));
    for (path, guarded) in [("/topic?topic=open", "retention.ms"), ("/partition?topic=open&index=0", "Min ISR")] {
        assert_eq!([&alice, &admin].map(|user| user.words(path).contains(guarded)), [false, true], "{path}");
    }
    let member = [("group.id", "ours"), ("group.protocol", "consumer"), ("client.id", "their-client")];
    let login = [("sasl.mechanism", "PLAIN"), ("sasl.username", "admin"), ("sasl.password", "admin-password")];
    let member = [&member[..], &login, &[("security.protocol", "SASL_PLAINTEXT")]].concat();
    let member: BaseConsumer = client_config(cluster, &member).create().unwrap();
    member.subscribe(&["hidden"]).unwrap();
    admin.until_it_shows("/group?id=ours", "their-client");
    assert!(!alice.words("/group?id=ours").contains("their-client"));
    drop(member);

    cluster.run("acls allow User:alice describe --cluster");
    secured.cluster.kill_node(1);
    alice.until_status("/metrics", 200);
    alice.until_it_shows("/timeline", "to lead closed-0 and 1 other partition");
    alice.until_it_shows("/group?id=ours", "closed-0 1 1 0");
    admin.until_it_shows("/group?id=ours", "hidden-0 1 1 0");
    for path in PAGES.into_iter().chain(["/group?id=ours"]) {
        let words = alice.words(path);
        assert!(!words.contains("hidden") && !words.contains("__consumer_offsets"), "{path}: {words}");
    }

    // Alone, a node cannot know which passwords and ACLs have changed while it was away.
    (2..=3).for_each(|id| secured.cluster.kill_node(id));
    let _alone = secured.cluster.start_node(3);
    nobody.until_status("/livez", 200);
    assert_eq!(PAGES.map(|path| admin.status(path)), [503; 6]);
}

#[test]
fn a_certificate_names_the_user_and_only_probes_go_without_one() {
    let secured = Secured::start(1, "SSL", &[]);
    let with = |key: Option<&str>| Http::to(secured.cluster.console(1)).with_tls(&secured.authority.trust(), key);
    let (nobody, bob) = (with(None), with(Some(&secured.key_of("bob"))));
    secured.cluster.create("t", "");
    assert_eq!((PAGES.map(|path| nobody.status(path)), nobody.status("/livez")), ([403; 6], 200));
    assert_eq!(bob.status("/topic?topic=t"), 403);
    secured.cluster.run("acls allow User:bob describe --topic t");
    bob.until_status("/topic?topic=t", 200);
    let forged = Authority::new();
    assert_eq!(with(Some(&forged.issue("BOB", &[]))).status("/topic?topic=t"), 0);
}
