//! `floodmark top`, and the metrics of clients and of the process.

use bytes::{BufMut, BytesMut};
use rdkafka::producer::BaseRecord;

use crate::harness::{Cluster, eventually};
use crate::http::Http;
use crate::librdkafka::{flush_and_list_offsets, idempotent_producer};
use crate::secured::SecuredCluster;
use crate::session::Socket;

/// An ApiVersions request of version 0.
fn api_versions_frame(client_id: &str) -> BytesMut {
    let mut frame = BytesMut::from(&[0, 18, 0, 0, 0, 0, 0, 1][..]);
    frame.put_i16(client_id.len() as i16);
    frame.put_slice(client_id.as_bytes());
    frame
}

#[test]
fn the_heaviest_client_comes_first_with_its_software_topic_errors_and_throttling() {
    let cluster = Cluster::start(3, &[]);
    cluster.create_topic("t", "--partitions 3");
    cluster.create_topic("small", "--config max.message.bytes=100");
    cluster.run("quotas set --client-id hammer producer_byte_rate=9000");
    let producer = idempotent_producer(&cluster, &[("client.id", "hammer")]);
    let send = |topic, partition, number| {
        let record = BaseRecord::<(), _, _>::with_opaque_to(topic, number).partition(partition).payload(&[0; 50_000]);
        producer.send(record).unwrap();
    };
    let heaviest = |flags| cluster.json(&format!("top {flags}"))["rows"][0].clone();
    let mut sent = 0;
    let row = eventually("the client is throttled", || {
        for partition in 0..3 {
            send("t", partition, sent);
            sent += 1;
        }
        flush_and_list_offsets(&producer);
        Some(heaviest("--sort throttled")).filter(|row| row["total"]["throttled_seconds"].as_f64() > Some(0.0))
    });
    assert_eq!(["client_id", "principal"].map(|field| &row[field]), ["hammer", "User:ANONYMOUS"]);
    assert_eq!(row["software"][0]["name"], "librdkafka");
    assert!(row["connections"].as_u64() >= Some(3), "{row}");
    let topic = heaviest("--by topic --sort bytes-in");
    assert_eq!((&topic["topic"], topic["total"]["bytes_in"].as_f64().unwrap() as usize / 50_000), (&"t".into(), sent));

    send("small", 0, sent);
    eventually("the error is counted", || {
        let row = heaviest("--topic small --sort errors");
        (row["client_id"] == "hammer" && row["total"]["errors"].as_f64() >= Some(1.0)).then_some(())
    });
    assert!(cluster.command("top --topic absent", "").error_line().contains("absent"));
    let table = cluster.run("top --sort bytes-in");
    assert!(table.lines().nth(1).unwrap().starts_with(" hammer "), "{table}");
    Http::new(cluster.console_url(2)).wait_for_text("/clients?sort=bytes-in", "hammer User:ANONYMOUS");
}

#[test]
fn among_very_many_client_ids_the_series_stay_few_and_keep_the_heaviest_and_the_total() {
    const CLIENT_IDS: usize = 100_000;
    let cluster = Cluster::start(1, &[]);
    let heavy = "heavy\"}\n\x1b[2J";
    let mut socket = Socket::connect(cluster.port);
    let client_ids = (0..CLIENT_IDS).map(|number| format!("client-{number}"));
    let client_ids = Vec::from_iter(std::iter::repeat_n(heavy.to_owned(), 1000).chain(client_ids));
    for window in client_ids.chunks(100) {
        for client_id in window {
            socket.send_frame(&api_versions_frame(client_id));
        }
        for _ in window {
            socket.read_frame();
        }
    }
    let console = Http::new(cluster.console_url(1));
    let scrape = console.get("/metrics").1;
    assert_eq!(scrape.matches("\nfloodmark_client_requests_total{").count(), 100);
    assert!(scrape.contains("client_id=\"heavy\\\"}\\n"), "{scrape}");
    assert!(console.metric("clients_requests_total").unwrap() >= CLIENT_IDS as f64);
    for name in ["cpu_seconds_total", "resident_memory_bytes", "open_fds", "max_fds", "start_time_seconds"] {
        assert!(scrape.contains(&format!("\nprocess_{name} ")), "{name}");
    }
    let table = cluster.run("top --limit 1000");
    assert!(table.contains("heavy") && !table.contains('\x1b'), "{table}");
}

#[test]
fn only_a_user_who_may_describe_the_cluster_sees_its_clients_and_only_the_topics_allowed() {
    let secured = SecuredCluster::start(1, "SASL_PLAINTEXT", &[]);
    secured.cluster.create_topic("hidden", "");
    secured.cluster.run("produce hidden a");
    assert!(secured.as_user("alice", "top").error_line().contains("cluster"));
    secured.cluster.run("acls allow User:alice describe --cluster");
    secured.wait_until_all_brokers_list("acls", "alice", 1);
    assert!(secured.as_user("alice", "top --by principal").output().contains("User:admin"));
    assert!(secured.cluster.run("top --by topic").contains("hidden"));
    assert!(!secured.as_user("alice", "top --by topic").output().contains("hidden"));
    secured.as_user("alice", "top --topic hidden").error_line();
}
