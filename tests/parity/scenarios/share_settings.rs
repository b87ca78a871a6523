//! The settings of share groups, with their defaults and bounds.

use kafka_protocol::messages::DescribeConfigsRequest;

use super::settings::*;
use crate::client::ParityClient;
use crate::requests::*;
use crate::share_consumer::*;

const GROUP: (i8, &str) = (GROUP_RESOURCE, "tuned-queue");

pub async fn run(client: &mut ParityClient) {
    client.connect_to(1).await;
    defaults(client).await;
    bounds(client).await;
    choices(client).await;
    in_effect(client).await;
}

async fn defaults(client: &mut ParityClient) {
    let mut described = client.call_unrecorded(4, &describe_configs(GROUP, &[])).await;
    let is_for_other_groups = |name: &str| name.starts_with("consumer.") || name.starts_with("streams.");
    described.results[0].configs.retain(|config| !is_for_other_groups(&config.name));
    client.record_response::<DescribeConfigsRequest>("defaults", 4, &described);
}

async fn record_validation(client: &mut ParityClient, key: &str, value: &str) {
    let request = incremental_alter_configs(GROUP, &[(SET, key, Some(value))]).with_validate_only(true);
    client.record_latest(&format!("{key}={value}"), request).await;
}

async fn bounds(client: &mut ParityClient) {
    for (key, min, max) in [
        ("share.record.lock.duration.ms", 15_000, 60_000),
        ("share.delivery.count.limit", 2, 10),
        ("share.partition.max.record.locks", 100, 4000),
        ("share.session.timeout.ms", 45_000, 60_000),
        ("share.heartbeat.interval.ms", 5000, 15_000),
        ("share.assignment.interval.ms", 0, 15_000),
    ] {
        for value in [min - 1, min, max, max + 1] {
            record_validation(client, key, &value.to_string()).await;
        }
    }
}

async fn choices(client: &mut ParityClient) {
    let resets = [
        "none",
        "EARLIEST",
        "by_duration",
        "by_duration:",
        "by_duration:P1DT2H3M4.5S",
        "by_duration:-PT1H",
        "by_duration:P1M",
        "by_duration:pt1h",
    ];
    for (key, values) in [
        ("share.auto.offset.reset", &resets[..]),
        ("share.isolation.level", &["read_committed", "READ_COMMITTED", "serializable"]),
        ("share.renew.acknowledge.enable", &["FALSE", "maybe"]),
        ("errors.deadletterqueue.copy.record.enable", &["true", "maybe"]),
        ("errors.deadletterqueue.topic.name", &["", "dlq.absent", "__dlq", "dlq.a b", "unprefixed"]),
    ] {
        for value in values {
            record_validation(client, key, value).await;
        }
    }
}

async fn in_effect(client: &mut ParityClient) {
    let settings = [("share.heartbeat.interval.ms", "7000"), ("share.auto.offset.reset", "earliest")];
    configure_group(client, GROUP.1, &settings).await;
    client.record_latest("described", describe_configs(GROUP, &settings.map(|(key, _)| key))).await;
    client.connect_to_group_coordinator().await;
    client.record_latest("heartbeat interval", ShareConsumer::new(GROUP.1, "a", MISSING_TOPIC).join()).await;
}
