//! Metrics and probes.

use rustix::process::Signal;

use crate::harness::{Cluster, eventually, send_signal};
use crate::http::Http;

fn consoles(cluster: &Cluster) -> [Http; 3] {
    [1, 2, 3].map(|id| Http::to(cluster.console(id)))
}

#[test]
fn traffic_errors_and_lag_are_counted_where_they_happen() {
    let cluster = Cluster::start(3, &["offsets.topic.num.partitions=1"]);
    let nodes = consoles(&cluster);
    let total = |series: &str| nodes.iter().filter_map(|node| node.metric(series)).sum::<f64>();
    cluster.create("t", "--replica-assignment 1:2:3,2:3:1,3:1:2 --config max.message.bytes=1000");
    (0..3).for_each(|index| drop(cluster.run(&format!("produce t a b --partition {index}"))));
    cluster.run("consume t --group g\"} --from-beginning --until-end");
    cluster.run("produce t c d e --partition 1");
    cluster.run("produce t f --partition 2");
    assert!(!cluster.command("produce t --partition 0", &"x".repeat(2000)).wait().success());

    let written = nodes.each_ref().map(|node| node.metric(r#"topic_in_records_total{topic="t"}"#).unwrap());
    assert_eq!(written, [2.0, 5.0, 3.0]);
    let bytes = cluster.segments(1, "t-0").len() as f64;
    let of_first = ["in", "out"].map(|way| nodes[0].metric(&format!(r#"topic_{way}_bytes_total{{topic="t"}}"#)));
    assert_eq!(of_first, [Some(bytes); 2]);
    assert_eq!(total(r#"topic_log_bytes{topic="t"}"#), 3.0 * total(r#"topic_in_bytes_total{topic="t"}"#));
    assert_eq!(nodes[0].metric(r#"request_errors_total{api="Produce",error="MessageTooLarge"}"#), Some(1.0));
    assert_eq!(nodes[2].metric(r#"request_duration_seconds_count{api="Produce"}"#), Some(2.0));
    let lag = |index| total(&format!(r#"group_lag{{group="g\"}}",topic="t",partition="{index}"}}"#));
    eventually("the lag is known", || ([0, 1, 2].map(lag) == [0.0, 3.0, 1.0]).then_some(()));
    assert_eq!((total("quorum_is_controller"), total("leaders"), total("replicas")), (1.0, 4.0, 12.0));
    eventually("a sync is timed", || (total("log_sync_duration_seconds_count") > 0.0).then_some(()));
}

#[test]
fn a_dead_node_shows_in_the_partition_counts_and_the_probes_follow_the_quorum() {
    let mut cluster = Cluster::start(3, &[]);
    let [first, second, third] = consoles(&cluster);
    cluster.create("t", "--replica-assignment 1:2:3");
    cluster.create("pair", "--replica-assignment 2:1");
    cluster.create("alone", "--replica-assignment 1");
    assert_eq!(["/livez", "/readyz", "/readyz/in-sync"].map(|path| first.status(path)), [200; 3]);

    cluster.kill_node(1);
    third.until_metric("cluster_offline_partitions", 1.0);
    third.until_metric("cluster_under_min_isr_partitions", 1.0);
    third.until_metric("cluster_under_replicated_partitions", 2.0);
    third.until_metric(r#"cluster_brokers{state="inactive"}"#, 1.0);
    assert!(third.metric(r#"cluster_elections_total{kind="clean"}"#) >= Some(1.0));
    assert!(third.metric(r#"cluster_isr_changes_total{change="left"}"#) >= Some(3.0));
    assert_eq!(third.metric(r#"cluster_elections_total{kind="unclean"}"#), Some(0.0));

    // The throttle keeps a returning replica out of the ISR.
    let megabytes = format!("{}\n", "x".repeat(1000)).repeat(8000);
    cluster.command("produce t", &megabytes).output();
    cluster.run("configs set --topic t leader.replication.throttled.replicas=*");
    cluster.run("configs set --cluster leader.replication.throttled.rate=1");
    let back = cluster.bring_back(1);
    first.until_status("/readyz", 200);
    assert_eq!(first.get("/readyz/in-sync"), (503, "it is catching up\n".to_owned()));
    cluster.run("configs delete --cluster leader.replication.throttled.rate");
    first.until_status("/readyz/in-sync", 200);
    third.until_metric("cluster_under_replicated_partitions", 0.0);

    let signal_others = |signal| [back.pid(), cluster.pid(2)].map(|pid| send_signal(pid, signal));
    signal_others(Signal::STOP);
    third.until_metric("quorum_has_controller", 0.0);
    third.until_status("/readyz", 503);
    assert_eq!((third.status("/livez"), third.status("/")), (200, 200));
    signal_others(Signal::CONT);
    [first, second, third].iter().for_each(|node| node.until_status("/readyz", 200));
}
