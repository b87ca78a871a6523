//! Why a group rebalances, and how far it is behind.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Cluster, eventually, send_signal, wait_until};
use crate::http::Http;
use crate::librdkafka::client_config;

const ONE_OFFSETS_PARTITION: &str = "offsets.topic.num.partitions=1";

/// A member of the group `g` that is assigned partitions of `t`, and never commits.
fn join(cluster: &Cluster, protocol: &str, client_id: &str) -> BaseConsumer {
    let settings =
        [("group.id", "g"), ("group.protocol", protocol), ("client.id", client_id), ("enable.auto.commit", "false")];
    let member: BaseConsumer = client_config(cluster, &settings).create().unwrap();
    member.subscribe(&["t"]).unwrap();
    wait_until("the member has partitions", || {
        member.poll(Duration::from_millis(10));
        member.assignment().unwrap().count() > 0
    });
    member
}

fn wait_for_rebalance(cluster: &Cluster, reason: &str) -> Value {
    eventually(&format!("a rebalance has the reason {reason}"), || {
        let rebalances = cluster.json("groups describe g")[0]["rebalances"].take();
        rebalances.as_array().unwrap().iter().find(|rebalance| rebalance["reason"] == reason).cloned()
    })
}

#[test]
fn a_rebalance_is_logged_counted_and_described_with_its_member_under_either_protocol() {
    for protocol in ["classic", "consumer"] {
        let cluster = Cluster::start(1, &[ONE_OFFSETS_PARTITION]);
        cluster.create_topic("t", "--partitions 2");
        let member = join(&cluster, protocol, "flapper");
        let described = &cluster.json("groups describe g")[0];
        assert_eq!(["client_id", "host"].map(|field| &described["members"][0][field]), ["flapper", "127.0.0.1"]);
        assert_eq!(described["members"][0]["partitions"][1], json!({ "topic": "t", "partition": 1 }));
        assert!(cluster.run("groups describe g").contains("t:0,1"));
        drop(member);

        for reason in ["member_joined", "member_left"] {
            assert_eq!(wait_for_rebalance(&cluster, reason)["member"]["client_id"], "flapper", "{protocol}");
            let series = format!("group_rebalances_total{{group=\"g\",reason=\"{reason}\"}}");
            Http::new(cluster.console_url(1)).wait_for_metric(&series, 1.0);
        }
        wait_until("the rebalance is logged", || cluster.log(1).contains("(client \"flapper\" at 127.0.0.1) left"));
    }
}

#[test]
fn a_member_that_falls_silent_is_named() {
    let cluster = Cluster::start(1, &[ONE_OFFSETS_PARTITION]);
    cluster.run("produce t a");
    let mut member = cluster.command("consume t --group g --from-beginning", "");
    member.wait_for_output("a\n");
    send_signal(member.pid(), Signal::STOP);
    assert_eq!(wait_for_rebalance(&cluster, "session_timeout")["member"]["client_id"], "floodmark");
}

#[test]
fn lag_is_in_seconds_too_covers_a_partition_without_a_commit_and_leaves_out_deleted_records() {
    let cluster = Cluster::start(3, &[ONE_OFFSETS_PARTITION]);
    cluster.create_topic("t", "");
    let now_ms = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64;
    let line = |hours_ago: i64| format!("{}\n", json!({ "timestamp": now_ms - hours_ago * 3_600_000, "value": "v" }));
    cluster.command("topics import t --input -", &String::from_iter([4, 3, 2, 1].map(line))).output();
    let expect_lag = |committed: Value, records: i64, hours: i64| {
        wait_until(&format!("the lag is {records} records and {hours} hours"), || {
            let lag = &cluster.json("groups lag g")[0];
            let lag_hours = lag["lag_seconds"].as_f64().map(|seconds| seconds as i64 / 3600);
            lag["committed"] == committed && lag["lag"] == records && lag_hours == Some(hours)
        });
    };

    let member = join(&cluster, "classic", "stuck");
    expect_lag(Value::Null, 4, 4);
    let consoles = [1, 2, 3].map(|id| Http::new(cluster.console_url(id)));
    let metric = |series| consoles.iter().find_map(|console| console.metric(series));
    assert_eq!(metric(r#"group_lag{group="g",topic="t",partition="0"}"#), Some(4.0));
    assert_eq!(metric(r#"group_lag_seconds{group="g",topic="t"}"#).unwrap() as i64 / 3600, 4);
    drop(member);

    cluster.run("consume t --group g --from-beginning --max-messages 1");
    expect_lag(json!(1), 3, 3);
    cluster.run("topics delete-records t --before-offset 3 --yes");
    expect_lag(json!(1), 1, 1);
    cluster.command("groups lag g", "").wait_for_output("2 offsets of t-0 were deleted before \"g\" read them");
    cluster.run("groups reset g --to-latest --yes");
    expect_lag(json!(4), 0, 0);
}
