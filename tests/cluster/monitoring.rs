//! Tests of the Prometheus metrics and of the liveness and readiness probes.

use rustix::process::Signal;

use crate::harness::{Cluster, send_signal, wait_until};
use crate::http::Http;

fn consoles(cluster: &Cluster) -> [Http; 3] {
    [1, 2, 3].map(|id| Http::new(cluster.console_url(id)))
}

#[test]
fn traffic_errors_and_lag_are_counted_where_they_happen() {
    let cluster = Cluster::start(3, &["offsets.topic.num.partitions=1"]);
    let nodes = consoles(&cluster);
    let total = |series: &str| nodes.iter().filter_map(|node| node.metric(series)).sum::<f64>();
    cluster.create_topic("t", "--replica-assignment 1:2:3,2:3:1,3:1:2 --config max.message.bytes=1000");
    for index in 0..3 {
        cluster.run(&format!("produce t a b --partition {index}"));
    }
    cluster.run("consume t --group g\"} --from-beginning --until-end");
    cluster.run("produce t c d e --partition 1");
    cluster.run("produce t f --partition 2");
    assert!(!cluster.command("produce t --partition 0", &"x".repeat(2000)).wait().success());

    let written = nodes.each_ref().map(|node| node.metric(r#"topic_in_records_total{topic="t"}"#).unwrap());
    assert_eq!(written, [2.0, 5.0, 3.0]);
    let bytes = cluster.segment_bytes(1, "t-0").len() as f64;
    let first_node_bytes =
        ["in", "out"].map(|direction| nodes[0].metric(&format!(r#"topic_{direction}_bytes_total{{topic="t"}}"#)));
    assert_eq!(first_node_bytes, [Some(bytes); 2]);
    assert_eq!(total(r#"topic_log_bytes{topic="t"}"#), 3.0 * total(r#"topic_in_bytes_total{topic="t"}"#));
    assert_eq!(nodes[0].metric(r#"request_errors_total{api="Produce",error="MessageTooLarge"}"#), Some(1.0));
    assert_eq!(nodes[2].metric(r#"request_duration_seconds_count{api="Produce"}"#), Some(2.0));
    let lag = |index| total(&format!(r#"group_lag{{group="g\"}}",topic="t",partition="{index}"}}"#));
    wait_until("the lag is known", || [0, 1, 2].map(lag) == [0.0, 3.0, 1.0]);
    assert_eq!((total("quorum_is_controller"), total("leaders"), total("replicas")), (1.0, 4.0, 12.0));
    wait_until("a flush has been timed", || total("log_sync_duration_seconds_count") > 0.0);
}

#[test]
fn a_dead_node_shows_in_the_partition_counts_and_the_probes_follow_the_quorum() {
    let mut cluster = Cluster::start(3, &[]);
    let [first, second, third] = consoles(&cluster);
    cluster.create_topic("t", "--replica-assignment 1:2:3");
    cluster.create_topic("pair", "--replica-assignment 2:1");
    cluster.create_topic("alone", "--replica-assignment 1");
    assert_eq!(["/livez", "/readyz", "/readyz/in-sync"].map(|path| first.status(path)), [200; 3]);

    cluster.kill_node(1);
    third.wait_for_metric("cluster_offline_partitions", 1.0);
    third.wait_for_metric("cluster_under_min_isr_partitions", 1.0);
    third.wait_for_metric("cluster_under_replicated_partitions", 2.0);
    third.wait_for_metric(r#"cluster_brokers{state="inactive"}"#, 1.0);
    assert!(third.metric(r#"cluster_elections_total{kind="clean"}"#) >= Some(1.0));
    assert!(third.metric(r#"cluster_isr_changes_total{change="left"}"#) >= Some(3.0));
    assert_eq!(third.metric(r#"cluster_elections_total{kind="unclean"}"#), Some(0.0));

    // The throttle keeps a returning replica out of the ISR.
    let megabytes = format!("{}\n", "x".repeat(1000)).repeat(8000);
    cluster.command("produce t", &megabytes).output();
    cluster.run("configs set --topic t leader.replication.throttled.replicas=*");
    cluster.run("configs set --cluster leader.replication.throttled.rate=1");
    let restarted = cluster.restart_node(1);
    first.wait_for_status("/readyz", 200);
    assert_eq!(first.get("/readyz/in-sync"), (503, "it is catching up\n".to_owned()));
    cluster.run("configs delete --cluster leader.replication.throttled.rate");
    first.wait_for_status("/readyz/in-sync", 200);
    third.wait_for_metric("cluster_under_replicated_partitions", 0.0);

    // Freezing nodes 1 and 2 leaves node 3 without a quorum.
    let signal_others = |signal| {
        send_signal(restarted.pid(), signal);
        send_signal(cluster.pid(2), signal);
    };
    signal_others(Signal::STOP);
    third.wait_for_metric("quorum_has_controller", 0.0);
    third.wait_for_status("/readyz", 503);
    assert_eq!((third.status("/livez"), third.status("/")), (200, 200));
    signal_others(Signal::CONT);
    for node in [first, second, third] {
        node.wait_for_status("/readyz", 200);
    }
}
