//! What `groups`, the console and the metrics show of a queue.

use serde_json::json;

use super::{Worker, assert_contains, configure_group, wait_for_queue};
use crate::harness::Cluster;
use crate::http::Http;

const HOUR_MS: i64 = 3_600_000;

pub fn every_view_shows_who_holds_what(cluster: &Cluster) {
    cluster.create_topic("jobs", "--partitions 1");
    let two_hours_ago = jiff::Timestamp::now().as_millisecond() - 2 * HOUR_MS;
    let lines =
        ["ann", "bob", "ann", "bob", "cy"].map(|key| json!({ "key": key, "value": key, "timestamp": two_hours_ago }));
    cluster.command("topics import jobs --input -", &lines.map(|line| line.to_string()).join("\n")).output();
    let settings = "floodmark.share.ordering=key share.auto.offset.reset=earliest share.record.lock.duration.ms=60000";
    configure_group(cluster, "crew", settings);

    // The worker holds the first records of ann and bob, on their second delivery. The next ones wait behind them, and
    // the record of cy is finished, so the lag is less than the distance from the start offset to the end.
    let mut worker = Worker::join(cluster, "crew", "jobs");
    assert_eq!([worker.acquire(2), worker.acquire(2)], [[0, 1], [0, 1]]);
    assert_eq!(cluster.run("consume jobs --share --group crew -n 1"), "cy\n");

    let partition = wait_for_queue(cluster, "crew", "redelivered", 2);
    assert_eq!(["committed", "end", "lag"].map(|field| &partition[field]), [0, 5, 4]);
    assert!(partition["lag_seconds"].as_f64().unwrap() >= 7200.0, "{partition}");
    let queue = &partition["queue"];
    assert_eq!(["waiting", "behind_key", "in_flight", "dead"].map(|field| &queue[field]), [2, 2, 2, 0]);
    assert_eq!(queue["holders"][0]["records"], 2);
    assert_eq!(queue["holders"][0]["member"]["client_id"], "<worker>");

    let described = Vec::from_iter(cluster.run("groups describe crew").split_whitespace().map(str::to_owned)).join(" ");
    assert_contains(&described, "crew jobs-0 0 5 2 (2 behind their key) 2 2 0 2 h ");
    let member_id = queue["holders"][0]["member"]["id"].as_str().unwrap();
    assert_contains(&described, &format!("jobs-0 2 {member_id} <worker> 127.0.0.1"));

    let consoles = [1, 2, 3].map(|id| Http::new(cluster.console_url(id)));
    for console in &consoles {
        let row = "jobs-0 0 2 2 behind their key 2 2 with &lt;worker&gt; at 127.0.0.1 2 0 2 h ";
        assert_contains(&console.wait_for_text("/group?id=crew", "Held by"), row);
    }
    assert_contains(&consoles[0].wait_for_text("/groups?name=crew", "1 group"), "lag 4");

    let coordinator = cluster.json("groups describe crew")[0]["coordinator"].as_u64().unwrap();
    let scrape = consoles[coordinator as usize - 1].get("/metrics").1;
    for series in [
        r#"group_lag{group="crew",topic="jobs",partition="0"} 4"#,
        r#"share_waiting_records{group="crew",topic="jobs"} 2"#,
        r#"share_behind_key_records{group="crew",topic="jobs"} 2"#,
        r#"share_in_flight_records{group="crew",topic="jobs"} 2"#,
        r#"share_redeliveries_total{group="crew",topic="jobs"} 2"#,
        r#"share_held_records{group="crew",client_id="<worker>",host="127.0.0.1"} 2"#,
    ] {
        assert_contains(&scrape, &format!("floodmark_{series}\n"));
    }
    assert_contains(&scrape, r#"floodmark_group_lag_seconds{group="crew",topic="jobs"} 72"#);

    // The records that the worker releases now wait for a minute or so.
    configure_group(cluster, "crew", "floodmark.share.backoff.ms=60000");
    worker.leave();
    assert_eq!(wait_for_queue(cluster, "crew", "backing_off", 2)["queue"]["waiting"], 4);
}
