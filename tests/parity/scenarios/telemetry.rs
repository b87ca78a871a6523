//! Subscriptions to clients' metrics, GetTelemetrySubscriptions and PushTelemetry (KIP-714).

use kafka_protocol::messages::*;
use uuid::Uuid;

use super::settings::*;
use crate::client::ParityClient;

const SUBSCRIPTION: (i8, &str) = (SUBSCRIPTION_RESOURCE, "watched");

pub async fn run(client: &mut ParityClient) {
    client.connect_to(1).await;
    client.record_latest("no subscription", ask(10)).await;
    subscriptions(client).await;
    pushes(client).await;
    client.record_latest("unsubscribe", alter_configs(SUBSCRIPTION, &[])).await;
}

fn ask(instance: u128) -> GetTelemetrySubscriptionsRequest {
    GetTelemetrySubscriptionsRequest::default().with_client_instance_id(Uuid::from_u128(instance))
}

fn push(instance: u128, subscription_id: i32) -> PushTelemetryRequest {
    PushTelemetryRequest::default()
        .with_client_instance_id(Uuid::from_u128(instance))
        .with_subscription_id(subscription_id)
}

async fn subscriptions(client: &mut ParityClient) {
    client.record_latest("describe an absent one", describe_configs(SUBSCRIPTION, &[])).await;
    client.record_latest("describe no name", describe_configs((SUBSCRIPTION_RESOURCE, ""), &[])).await;
    for (key, value) in [
        ("nope", "1"),
        ("interval.ms", "99"),
        ("interval.ms", "3600001"),
        ("interval.ms", "soon"),
        ("match", "client_id"),
        ("match", "colour=red"),
        ("match", "client_id=("),
    ] {
        let request = incremental_alter_configs(SUBSCRIPTION, &[(SET, key, Some(value))]);
        client.record_latest(&format!("set {key}={value}"), request).await;
    }
    let for_others = [("metrics", Some("*")), ("interval.ms", Some("100")), ("match", Some("client_id=other"))];
    client.record_latest("for others", alter_configs((SUBSCRIPTION_RESOURCE, "others"), &for_others)).await;
    let edits = [
        (SET, "interval.ms", Some("600000")),
        (SET, "metrics", Some("org.apache.kafka.producer.")),
        (SET, "match", Some(r"client_id=par\p{Alpha}+,client_source_address=127\.0\.0\.1")),
    ];
    client.record_latest("subscribe", incremental_alter_configs(SUBSCRIPTION, &edits)).await;
    record_once_applied(client, "described", SUBSCRIPTION, &["interval.ms", "metrics", "match"], "600000").await;
    let list = ListConfigResourcesRequest::default().with_resource_types(vec![SUBSCRIPTION_RESOURCE]);
    client.record_at("listed", 1, list).await;
    client.record_at("listed", 0, ListConfigResourcesRequest::default()).await;
    // Kafka applies a subscription a little after it describes it.
    for instance in 1000.. {
        if !client.call_unrecorded(0, &ask(instance)).await.requested_metrics.is_empty() {
            break;
        }
    }
}

async fn pushes(client: &mut ParityClient) {
    let mut assigned = client.call_unrecorded(0, &ask(0)).await;
    assert!(!std::mem::take(&mut assigned.client_instance_id).is_nil());
    client.record_response::<GetTelemetrySubscriptionsRequest>("a new client", 0, &assigned);

    let id = client.record_latest("ask", ask(11)).await.subscription_id;
    client.record_latest("ask again", ask(11)).await;
    client.record_latest("push", push(11, id)).await;
    client.record_latest("push again", push(11, id)).await;
    client.record_latest("the last push", push(11, id).with_terminating(true)).await;
    client.record_latest("after the last push", push(11, id).with_terminating(true)).await;
    client.record_latest("no instance", push(0, id)).await;

    client.record_latest("never asked", push(12, 7)).await;
    client.record_latest("ask after a refusal", ask(12)).await;
    let id = client.call_unrecorded(0, &ask(13)).await.subscription_id;
    client.record_latest("unknown codec", push(13, id).with_compression_type(9)).await;
    let id = client.call_unrecorded(0, &ask(14)).await.subscription_id;
    client.record_latest("too large", push(14, id).with_metrics(vec![0; (1 << 20) + 1].into())).await;
}
