//! Quotas limit a client to its rate, even if the client ignores `throttle_time_ms`.

use std::time::Duration;

use floodmark_client::NewTopic;
use floodmark_security::QuotaEntity;
use floodmark_sim::Cluster;
use floodmark_wire::ErrorCode;
use tokio::time::{Instant, sleep};

use crate::helpers::*;
use crate::on_cluster;

/// Lets a client save up only one second's worth of its quota.
const SHORT_BURSTS: [(&str, &str); 3] =
    [("quota.window.num", "2"), ("controller.quota.window.num", "1"), ("min.insync.replicas", "1")];

/// Sets a quota, or removes it if `rate` is `None`. A `name` of `None` means the default for that entity type.
async fn set_quota(cluster: &Cluster, entity_type: &str, name: Option<&str>, quota: &str, rate: Option<f64>) {
    let entity = QuotaEntity::from_wire([(entity_type, name)].into_iter()).unwrap();
    cluster.client().alter_quotas(&entity, &[(quota, rate)]).await.unwrap();
    sleep(SETTLE_TIME).await;
}

/// Writes a megabyte over two connections. Returns how many seconds that took, and the longest `throttle_time_ms`.
async fn write_megabyte(cluster: &Cluster) -> (u64, i32) {
    let started_at = Instant::now();
    let request = produce_request(ACKS_ALL, batch(&[&"x".repeat(10_000)]));
    let write_half = async || {
        let mut connection = cluster.connect(1).await;
        let mut longest_throttle_ms = 0;
        for _ in 0..50 {
            let response = connection.call(&request, 9).await.unwrap();
            produced_offset(&response).unwrap();
            longest_throttle_ms = response.throttle_time_ms.max(longest_throttle_ms);
        }
        longest_throttle_ms
    };
    let (one, other) = tokio::join!(write_half(), write_half());
    (started_at.elapsed().as_secs_f64().round() as u64, one.max(other))
}

#[test]
fn the_most_specific_produce_quota_is_shared_by_a_clients_connections() {
    on_cluster(1, &SHORT_BURSTS, async |cluster| {
        const QUOTA: &str = "producer_byte_rate";
        create_topic(cluster, &[&[1]]).await;
        set_quota(cluster, "client-id", Some("other"), QUOTA, Some(1.0)).await;
        assert_eq!(write_megabyte(cluster).await, (0, 0));
        set_quota(cluster, "client-id", None, QUOTA, Some(100_000.0)).await;
        assert!(matches!(write_megabyte(cluster).await, (9, 100..=210)));
        set_quota(cluster, "user", Some("ANONYMOUS"), QUOTA, Some(200_000.0)).await;
        assert!(matches!(write_megabyte(cluster).await, (4, 50..=105)));
        set_quota(cluster, "user", Some("ANONYMOUS"), QUOTA, None).await;
        assert!(matches!(write_megabyte(cluster).await, (9, _)));
    });
}

#[test]
fn a_fetch_quota_throttles_consumers_but_not_followers() {
    on_cluster(3, &SHORT_BURSTS, async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        set_quota(cluster, "user", None, "consumer_byte_rate", Some(100_000.0)).await;
        assert!(write_megabyte(cluster).await.0 < 2);
        let started_at = Instant::now();
        assert_eq!(read_all(cluster).await.len(), 1_000_000);
        assert!((8..=10).contains(&started_at.elapsed().as_secs()), "{:?}", started_at.elapsed());
    });
}

#[test]
fn topic_creation_is_refused_while_the_controller_mutation_quota_is_exceeded() {
    on_cluster(1, &SHORT_BURSTS, async |cluster| {
        set_quota(cluster, "client-id", None, "controller_mutation_rate", Some(2.0)).await;
        let create = async |name: &str| {
            let topic = NewTopic { name: name.to_owned(), partitions: Some(12), ..NewTopic::default() };
            cluster.client().create_topic(&topic).await.map_err(|error| error.code().unwrap())
        };
        assert_eq!(create("a").await, Ok(()));
        sleep(Duration::from_secs(4)).await;
        assert_eq!(create("b").await, Err(ErrorCode::ThrottlingQuotaExceeded));
        sleep(SETTLE_TIME).await;
        assert_eq!(create("b").await, Ok(()));
    });
}

#[test]
fn connections_from_one_address_are_delayed_to_the_connection_creation_rate() {
    on_cluster(1, &SHORT_BURSTS, async |cluster| {
        set_quota(cluster, "ip", None, "connection_creation_rate", Some(10.0)).await;
        let started_at = Instant::now();
        for _ in 0..55 {
            cluster.connect(1).await;
        }
        assert_eq!(started_at.elapsed().as_secs(), 4);
    });
}
