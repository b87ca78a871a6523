//! Tests of the `mirror`, `mirror status` and `mirror promote` commands.

use serde_json::{Value, json};

use crate::harness::{Cluster, free_ports};
use crate::mirror::Mirror;
use crate::secured::SecuredCluster;

#[test]
fn a_mirror_resumes_after_a_kill_and_its_topics_accept_writes_once_promoted() {
    let source = Cluster::start(1, &["offsets.topic.num.partitions=1"]);
    let target = Cluster::start(1, &[]);
    let mirror = Mirror::new(&source.bootstrap(), &target.bootstrap(), "orders|later");
    source.create_topic("orders", "--partitions 2 --config segment.ms=5000");
    source.create_topic("unchosen", "");
    source.run("produce orders a b c --key k --header h=1 --compression zstd");
    source.run("consume orders --group billing --from-beginning --max-messages 2");

    let mut status = mirror.command("status --json");
    assert_eq!(status.wait().code(), Some(3));
    let pending =
        json!([{"topic": "orders", "state": "pending", "lag": 3, "reason": "no mirror has started copying it"}]);
    assert_eq!(serde_json::from_str::<Value>(&status.stdout()).unwrap()["topics"], pending);
    let mut first = mirror.start();
    first.wait_for_output("orders: mirroring 2 partitions");
    first.wait_for_output("2 partitions: 3 records and");
    mirror.retry_until_ready("status --may-move billing");
    drop(first);

    source.run("produce orders d --key k");
    source.run("produce later e");
    let mut early_promotion = mirror.command("promote");
    assert!(
        early_promotion.wait().code() == Some(3) && early_promotion.stdout().contains("not every topic has caught up")
    );
    assert!(target.command("produce orders x", "").error_line().contains("read-only until `floodmark mirror promote`"));
    let mut second = mirror.start();
    assert_eq!(mirror.retry_until_ready("promote"), "Promoted, and open to producers: later, orders.\n");
    second.wait_for_output("orders: promoted, and no longer mirrored");
    second.stop();

    let all_records = |cluster: &Cluster| cluster.run("consume orders --until-end --json");
    assert_eq!(all_records(&target), all_records(&source));
    assert_eq!(target.run("topics list"), "later\norders\n");
    assert!(target.run("topics describe orders").contains("segment.ms=5000"));
    target.run("produce orders f --key k");
    assert_eq!(target.run("consume orders --group billing --max-messages 3"), "c\nd\nf\n");
}

#[test]
fn mistakes_in_the_flags_are_reported_at_once() {
    let one = Cluster::start(1, &[]);
    let other = Cluster::start(1, &[]);
    let one = &one.bootstrap();
    let other = &other.bootstrap();
    let unused_address = &format!("127.0.0.1:{}", free_ports(1));
    assert!(Mirror::new(one, one, "t").start().error_line().contains("the same cluster"));
    assert!(
        Mirror::new(unused_address, one, "t")
            .start()
            .error_line()
            .contains(&format!("at the source: cannot reach {unused_address}"))
    );
    let mirror = Mirror::new(one, other, "t");
    assert!(mirror.command("status").error_line().contains("no topic of the source matches \"t\""));
    assert!(mirror.command("promote --force").error_line().contains("--yes"));
    assert!(mirror.command("--fetch-size 1GB").error_line().contains("--fetch-size"));
}

#[test]
fn a_name_that_matches_no_topic_is_reported_beside_those_that_do() {
    let source = Cluster::start(1, &[]);
    let target = Cluster::start(1, &[]);
    source.run("produce orders a");
    let mirror = Mirror::new(&source.bootstrap(), &target.bootstrap(), "orders,paymnets");
    let warning = "no topic of the source matches \"paymnets\"";
    let mut copying = mirror.start();
    copying.wait_for_output(warning);
    for arguments in ["status", "promote"] {
        mirror.command(arguments).wait_for_output(warning);
    }
}

#[test]
fn mirroring_between_secured_clusters_needs_write_permission_on_the_target() {
    let [source, target] = ["SASL_SSL", "SSL"].map(|protocol| SecuredCluster::start(1, protocol, &[]));
    source.cluster.run("produce t a");
    source.cluster.run("produce hidden b");
    source.cluster.run("acls allow User:alice read --topic hidden");
    source.cluster.run("acls allow User:alice read,describe-configs --topic t");
    target.cluster.run("acls allow User:alice create,read,alter,alter-configs,delete --topic t");
    let [from, to] = [&source, &target]
        .map(|side| side.cluster.write_file("alice", &side.client_properties("alice", "SCRAM-SHA-512")));
    let mut mirror = Mirror::new(&source.cluster.bootstrap(), &target.cluster.bootstrap(), "t,hidden");
    mirror.0 += &format!(" --from-config {from} --to-config {to}");
    let mut process = mirror.start();
    process.wait_for_output("hidden: STOPPED: cannot read its settings at the source");
    process.wait_for_output("retrying: t-0: at the target");
    assert_eq!(target.cluster.run("consume t --until-end"), "");
    target.cluster.run("acls allow User:alice write --topic t");
    mirror.0 = mirror.0.replace(",hidden", "");
    mirror.retry_until_ready("promote");
    assert_eq!(target.cluster.run("consume t --until-end"), "a\n");
}
