//! Acknowledging the records of a share group, in a ShareAcknowledge and in a ShareFetch, and renewing their locks.

use kafka_protocol::messages::*;

use super::settings::configure_group;
use crate::client::ParityClient;
use crate::requests::*;
use crate::share_consumer::*;

pub async fn run(client: &mut ParityClient) {
    let topic = client.create_topic("chores", 1, &[]).await;
    for _ in 0..2 {
        client.produce_unrecorded(topic, batch(&[1, 2, 3])).await;
    }
    for (version, group) in [(1, "old-hands"), (2, "new-hands")] {
        every_type(client, ShareConsumer::new(group, "a", topic), version).await;
    }
    malformed(client, ShareConsumer::new("clumsy", "a", topic)).await;
    not_held(client, ShareConsumer::new("grabby", "a", topic)).await;
    renewal(client, ShareConsumer::new("patient", "a", topic)).await;
    renewal_disabled(client, ShareConsumer::new("hasty", "a", topic)).await;
}

/// Creates the consumer's group, and opens a session that holds all six records.
async fn acquire_all(client: &mut ParityClient, consumer: ShareConsumer) -> ShareSession {
    client.create_share_group(consumer.group, consumer.topic, &[0]).await;
    let mut session = ShareSession::connect(client).await;
    session.fetch_unrecorded(consumer.fetch()).await;
    session
}

async fn every_type(client: &mut ParityClient, consumer: ShareConsumer, version: i16) {
    client.create_share_group(consumer.group, consumer.topic, &[0]).await;
    let mut session = ShareSession::connect(client).await;
    session.version = version;
    session.record_fetch(client, "acquire", consumer.fetch()).await;
    session.record_acknowledge(client, "renew without the flag", consumer.acknowledge(&[(0, 0, &[RENEW])])).await;
    let request = consumer.acknowledge(&[(0, 3, &[ACCEPT, RELEASE, REJECT, GAP]), (4, 5, &[RELEASE])]);
    session.record_acknowledge(client, "every type", request).await;
    session.record_fetch(client, "the released return", consumer.fetch()).await;
    let request = consumer.fetch_acknowledging(&[(1, 1, &[ACCEPT]), (4, 5, &[REJECT, RELEASE])]);
    session.record_fetch(client, "release and acquire in one request", request).await;
    session.record_fetch(client, "accept the last", consumer.poll_acknowledging(&[(5, 5, &[ACCEPT])])).await;
    session.record_acknowledge(client, "accept it again", consumer.acknowledge(&[(5, 5, &[ACCEPT])])).await;
}

async fn malformed(client: &mut ParityClient, consumer: ShareConsumer) {
    let mut session = acquire_all(client, consumer).await;
    let cases: [(&str, Acknowledgements); 9] = [
        ("backwards", &[(2, 1, &[ACCEPT])]),
        ("overlapping", &[(0, 2, &[ACCEPT]), (1, 3, &[ACCEPT])]),
        ("sharing an offset", &[(0, 2, &[ACCEPT]), (2, 3, &[ACCEPT])]),
        ("unsorted", &[(3, 4, &[ACCEPT]), (0, 1, &[ACCEPT])]),
        ("no type", &[(0, 1, &[])]),
        ("too few types", &[(0, 2, &[ACCEPT, ACCEPT])]),
        ("too many types", &[(0, 0, &[ACCEPT, ACCEPT])]),
        ("unknown type", &[(0, 0, &[5])]),
        ("negative type", &[(0, 0, &[-1])]),
    ];
    for (what, acknowledgements) in cases {
        session.record_acknowledge(client, what, consumer.acknowledge(acknowledgements)).await;
        session
            .record_fetch(client, &format!("{what}, in a fetch"), consumer.poll_acknowledging(acknowledgements))
            .await;
    }
    session.record_acknowledge(client, "negative offset", consumer.acknowledge(&[(-5, -5, &[ACCEPT])])).await;
    session.record_acknowledge(client, "all are still held", consumer.acknowledge(&[(0, 5, &[RELEASE])])).await;
}

async fn not_held(client: &mut ParityClient, consumer: ShareConsumer) {
    let mut session = acquire_all(client, consumer).await;
    let other = ShareConsumer { id: "b", ..consumer };
    let mut other_session = ShareSession::connect(client).await;
    other_session.fetch_unrecorded(other.poll()).await;
    other_session.record_acknowledge(client, "another's records", other.acknowledge(&[(0, 5, &[ACCEPT])])).await;
    other_session.record_fetch(client, "another's, in a fetch", other.poll_acknowledging(&[(0, 0, &[ACCEPT])])).await;
    let cases: [(&str, Acknowledgements); 12] = [
        ("past the acquired", &[(6, 6, &[ACCEPT])]),
        ("partly past the acquired", &[(5, 6, &[ACCEPT])]),
        ("accept one in the middle", &[(2, 2, &[ACCEPT])]),
        ("accept it twice", &[(2, 2, &[ACCEPT])]),
        ("a range around it", &[(1, 3, &[ACCEPT])]),
        ("a good batch and a bad one", &[(0, 0, &[ACCEPT]), (2, 2, &[ACCEPT])]),
        ("release one", &[(4, 4, &[RELEASE])]),
        ("accept the released", &[(4, 4, &[ACCEPT])]),
        ("the refused changed nothing", &[(0, 1, &[ACCEPT])]),
        ("below the start", &[(0, 1, &[RELEASE])]),
        ("partly below the start", &[(2, 3, &[ACCEPT])]),
        ("partly below the start, and not held", &[(3, 4, &[ACCEPT])]),
    ];
    for (step, acknowledgements) in cases {
        session.record_acknowledge(client, step, consumer.acknowledge(acknowledgements)).await;
    }
}

/// A ShareFetch that renews locks, and so must ask for no records.
fn renewing_fetch(consumer: ShareConsumer, acknowledgements: Acknowledgements) -> ShareFetchRequest {
    let request = consumer.poll_acknowledging(acknowledgements).with_is_renew_ack(true);
    request.with_min_bytes(0).with_max_bytes(0).with_max_records(0).with_batch_size(0)
}

async fn renewal(client: &mut ParityClient, consumer: ShareConsumer) {
    configure_group(client, consumer.group, &[("share.record.lock.duration.ms", "45000")]).await;
    let mut session = acquire_all(client, consumer).await;
    let renew = |acknowledgements| consumer.acknowledge(acknowledgements).with_is_renew_ack(true);
    session.record_acknowledge(client, "renew", renew(&[(0, 5, &[RENEW])])).await;
    session.record_acknowledge(client, "renew among others", renew(&[(0, 2, &[RENEW, ACCEPT, RELEASE])])).await;
    session.record_acknowledge(client, "renew what is not held", renew(&[(2, 2, &[RENEW])])).await;
    session.record_acknowledge(client, "the flag without a renewal", renew(&[(3, 3, &[ACCEPT])])).await;
    session.record_fetch(client, "renew in a fetch", renewing_fetch(consumer, &[(0, 0, &[RENEW])])).await;
    session.record_fetch(client, "a renewal keeps the count", consumer.fetch_acknowledging(&[])).await;
    let request = consumer.poll_acknowledging(&[(0, 0, &[RENEW])]);
    session.record_fetch(client, "renew in a fetch without the flag", request).await;
    let renewing = || renewing_fetch(consumer, &[(0, 0, &[RENEW])]);
    for (what, request) in [
        ("records", renewing().with_max_records(1)),
        ("bytes", renewing().with_max_bytes(1)),
        ("a minimum", renewing().with_min_bytes(1)),
        ("a wait", renewing().with_max_wait_ms(1)),
        ("a batch size", renewing().with_batch_size(1)),
    ] {
        session.epoch = 0;
        session.fetch_unrecorded(consumer.poll()).await;
        session.record_fetch(client, &format!("renew and ask for {what}"), request).await;
        session
            .record_acknowledge(client, &format!("the epoch after asking for {what}"), consumer.acknowledge(&[]))
            .await;
    }
}

async fn renewal_disabled(client: &mut ParityClient, consumer: ShareConsumer) {
    configure_group(client, consumer.group, &[("share.renew.acknowledge.enable", "false")]).await;
    let mut session = acquire_all(client, consumer).await;
    let request = consumer.acknowledge(&[(0, 1, &[ACCEPT, RENEW])]).with_is_renew_ack(true);
    session.record_acknowledge(client, "renewal is disabled", request).await;
    session
        .record_fetch(client, "renewal is disabled, in a fetch", renewing_fetch(consumer, &[(1, 1, &[RENEW])]))
        .await;
}
