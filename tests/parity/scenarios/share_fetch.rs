//! Which records a ShareFetch acquires: the limits of a request, the acquire modes, the limit on locks, and records
//! that keep failing.

use kafka_protocol::messages::*;

use super::deletion::delete_records;
use super::settings::configure_group;
use crate::client::ParityClient;
use crate::requests::*;
use crate::share_consumer::*;

/// Changes a ShareFetch that has the usual limits.
type Limits = fn(ShareFetchRequest) -> ShareFetchRequest;

pub async fn run(client: &mut ParityClient) {
    let topic = client.create_topic("parcels", 1, &[]).await;
    for _ in 0..4 {
        client.produce_unrecorded(topic, batch(&[1, 2, 3])).await;
    }
    request_limits(client, topic).await;
    redelivery(client, topic).await;
    poison_records(client).await;
    lock_limit(client).await;
    log_start(client, topic).await;
}

/// Each case has a group of its own, and so starts with four batches of three records.
async fn request_limits(client: &mut ParityClient, topic: TestTopic) {
    let cases: [(&str, Limits); 10] = [
        ("everything", |fetch| fetch),
        ("4 records", |fetch| fetch.with_max_records(4)),
        ("6 records", |fetch| fetch.with_max_records(6)),
        ("exactly 4 records", |fetch| fetch.with_max_records(4).with_share_acquire_mode(RECORD_LIMIT)),
        ("batches of 2", |fetch| fetch.with_batch_size(2)),
        ("batches of 4", |fetch| fetch.with_batch_size(4)),
        ("batches of 0", |fetch| fetch.with_batch_size(0)),
        ("exactly 8 in batches of 2", |fetch| {
            fetch.with_max_records(8).with_batch_size(2).with_share_acquire_mode(RECORD_LIMIT)
        }),
        ("1 byte", |fetch| fetch.with_max_bytes(1)),
        ("odd mode", |fetch| fetch.with_share_acquire_mode(7)),
    ];
    for (group, limits) in cases {
        client.create_share_group(group, topic, &[0]).await;
        let consumer = ShareConsumer::new(group, "a", topic);
        let mut session = ShareSession::connect(client).await;
        session.record_fetch(client, group, limits(consumer.fetch())).await;
    }
}

async fn redelivery(client: &mut ParityClient, topic: TestTopic) {
    client.create_share_group("couriers", topic, &[0]).await;
    let [a, b] = ["a", "b"].map(|id| ShareConsumer::new("couriers", id, topic));
    let exactly = |count| a.fetch().with_max_records(count).with_share_acquire_mode(RECORD_LIMIT);
    let mut first = ShareSession::connect(client).await;
    let mut second = ShareSession::connect(client).await;
    first.record_fetch(client, "a takes part of a batch", exactly(2)).await;
    second.record_fetch(client, "b takes the rest of it", b.fetch().with_max_records(1)).await;
    second.record_fetch(client, "b asks for no record", b.poll().with_max_records(0)).await;
    second.record_fetch(client, "b asks for no byte", b.poll().with_max_bytes(0)).await;
    second.record_fetch(client, "b takes the next batch", b.fetch().with_max_records(1)).await;
    first.record_acknowledge(client, "a releases one", a.acknowledge(&[(0, 1, &[RELEASE, ACCEPT])])).await;
    second.record_acknowledge(client, "b releases a batch", b.acknowledge(&[(3, 5, &[RELEASE])])).await;
    first.record_fetch(client, "released and new records together", a.fetch()).await;
    second.record_fetch(client, "everything is held", b.poll()).await;
    first.record_acknowledge(client, "a releases a batch", a.acknowledge(&[(6, 8, &[RELEASE])])).await;
    first.record_fetch(client, "part of a released batch", exactly(2)).await;
}

/// A batch of eight records is released again and again, until the first record has had its five deliveries.
async fn poison_records(client: &mut ParityClient) {
    let topic = client.create_topic("poison", 1, &[]).await;
    client.produce_unrecorded(topic, batch(&[1; 8])).await;
    client.create_share_group("tasters", topic, &[0]).await;
    let consumer = ShareConsumer::new("tasters", "a", topic);
    let mut session = ShareSession::connect(client).await;
    for attempt in 1..=8 {
        let response = session.fetch_unrecorded(consumer.fetch()).await;
        let acquired = &response.responses[0].partitions[0].acquired_records;
        let released =
            Vec::from_iter(acquired.iter().map(|range| (range.first_offset, range.last_offset, &[RELEASE][..])));
        session.record_acknowledge(client, &format!("release {attempt}"), consumer.acknowledge(&released)).await;
        record_acquired(client, &format!("attempt {attempt}"), response);
    }
}

/// The limit counts the offsets from the start offset, whether or not they are finished.
async fn lock_limit(client: &mut ParityClient) {
    let topic = client.create_topic("backlog", 1, &[]).await;
    for _ in 0..5 {
        client.produce_unrecorded(topic, batch(&[1; 40])).await;
    }
    for (group, mode) in [("whole batches", 0), ("exact counts", RECORD_LIMIT)] {
        configure_group(client, group, &[("share.partition.max.record.locks", "100")]).await;
        client.create_share_group(group, topic, &[0]).await;
        let consumer = ShareConsumer::new(group, "a", topic);
        let step = |what| format!("{group}: {what}");
        let mut session = ShareSession::connect(client).await;
        let response = session.fetch_unrecorded(consumer.fetch().with_share_acquire_mode(mode)).await;
        let last = response.responses[0].partitions[0].acquired_records.last().unwrap().last_offset;
        record_acquired(client, &step("up to the limit"), response);
        session
            .record_acknowledge(client, &step("all but the first"), consumer.acknowledge(&[(1, last, &[ACCEPT])]))
            .await;
        session.record_fetch(client, &step("stalled"), consumer.poll().with_share_acquire_mode(mode)).await;
        let request = consumer.fetch_acknowledging(&[(0, 0, &[ACCEPT])]).with_share_acquire_mode(mode);
        let response = session.fetch_unrecorded(request).await;
        record_acquired(client, &step("moving again"), response);
    }
}

/// DeleteRecords moves the log's start past records that are held, and into a batch.
async fn log_start(client: &mut ParityClient, topic: TestTopic) {
    client.create_share_group("stragglers", topic, &[0]).await;
    let consumer = ShareConsumer::new("stragglers", "a", topic);
    let mut session = ShareSession::connect(client).await;
    session.fetch_unrecorded(consumer.fetch().with_max_records(3)).await;
    client.connect_to(1).await;
    client.call_unrecorded(2, &delete_records(topic, 7)).await;
    // Kafka learns of the new start from a fetch that fails inside the broker, and answers that one with no records.
    let mut response = session.fetch_unrecorded(consumer.fetch()).await;
    if response.responses.is_empty() {
        response = session.fetch_unrecorded(consumer.fetch()).await;
    }
    record_acquired(client, "after the log's start has moved", response);
    session.record_acknowledge(client, "release deleted records", consumer.acknowledge(&[(0, 2, &[RELEASE])])).await;
    session.record_fetch(client, "deleted records do not return", consumer.poll()).await;
}

/// Records a response of the newest version without its records, for steps in which only the acquired ranges matter.
fn record_acquired(client: &mut ParityClient, step: &str, mut response: ShareFetchResponse) {
    for partition in response.responses.iter_mut().flat_map(|topic| &mut topic.partitions) {
        partition.records = None;
    }
    client.record_response::<ShareFetchRequest>(step, 2, &response);
}
