//! Share sessions: their epochs, the partitions that they hold, and what their end does to acquired records.

use std::ops::Range;

use floodmark_wire::{ErrorCode, text};
use kafka_protocol::messages::share_fetch_request::ForgottenTopic;
use kafka_protocol::messages::*;

use super::consumer_groups::ConsumerProtocolMember;
use crate::client::ParityClient;
use crate::harness::Cluster;
use crate::requests::*;
use crate::share_consumer::*;

pub async fn run(client: &mut ParityClient) {
    let topic = client.create_topic("errands", 2, &[]).await;
    let other = client.create_topic("other-errands", 1, &[]).await;
    client.create_share_group("runners", topic, &[0, 1]).await;
    let _idle_session = load_partitions(client, topic).await;
    bad_identities(client, topic).await;
    epochs(client, topic).await;
    listed_partitions(client, topic).await;
    unknown_partitions(client, topic, other).await;
    endings(client, topic).await;
    deleted_topic(client).await;
}

/// Kafka leaves a partition out of its responses while it loads the group's state, and drops that state with the
/// group's last session. This returns a session that keeps both partitions loaded.
async fn load_partitions(client: &mut ParityClient, topic: TestTopic) -> ShareSession {
    let open = ShareConsumer::new("runners", "idle", topic).fetch_from(&[0, 1]).with_max_wait_ms(0);
    let mut session = ShareSession::connect(client).await;
    session.fetch_unrecorded(open.clone()).await;
    client.connect_to(1).await;
    let open = open.with_member_id(Some(text("loader")));
    client.retry_until(2, &open, |response| response.responses.iter().any(|topic| topic.partitions.len() == 2)).await;
    session
}

async fn bad_identities(client: &mut ParityClient, topic: TestTopic) {
    let consumer = ShareConsumer::new("runners", "a", topic);
    let long_id = "m".repeat(37);
    for (what, group, member) in [
        ("null group id", None, Some("a")),
        ("empty group id", Some(""), Some("a")),
        ("null member id", Some("runners"), None),
        ("empty member id", Some("runners"), Some("")),
        ("long member id", Some("runners"), Some(&*long_id)),
    ] {
        let mut session = ShareSession::connect(client).await;
        let fetch = consumer.fetch_from(&[]).with_group_id(group.map(text)).with_member_id(member.map(text));
        session.record_fetch(client, &format!("fetch: {what}"), fetch.with_max_wait_ms(0)).await;
        let acknowledge = consumer.acknowledge(&[]).with_group_id(group.map(text)).with_member_id(member.map(text));
        session.epoch = 1;
        session.record_acknowledge(client, &format!("acknowledge: {what}"), acknowledge).await;
    }
}

async fn epochs(client: &mut ParityClient, topic: TestTopic) {
    for (version, id) in [(1, "old"), (2, "new")] {
        let consumer = ShareConsumer::new("runners", id, topic);
        let mut session = ShareSession::connect(client).await;
        session.version = version;
        for epoch in [1, CLOSE, -2] {
            session.epoch = epoch;
            session.record_fetch(client, &format!("fetch in epoch {epoch} of no session"), consumer.poll()).await;
            let step = format!("acknowledge in epoch {epoch} of no session");
            session.record_acknowledge(client, &step, consumer.acknowledge(&[])).await;
        }
        session.epoch = 0;
        session.record_acknowledge(client, "acknowledge to open", consumer.acknowledge(&[])).await;
        session
            .record_fetch(client, "open with acknowledgements", consumer.poll_acknowledging(&[(0, 0, &[ACCEPT])]))
            .await;
        session.record_fetch(client, "open", consumer.poll()).await;
        for epoch in [2, -2] {
            session.epoch = epoch;
            session.record_fetch(client, &format!("fetch in the wrong epoch {epoch}"), consumer.poll()).await;
            let step = format!("acknowledge in the wrong epoch {epoch}");
            session.record_acknowledge(client, &step, consumer.acknowledge(&[])).await;
        }
        session.epoch = 1;
        session.record_fetch(client, "the session outlives a wrong epoch", consumer.poll()).await;
        session.record_acknowledge(client, "acknowledge no batch", consumer.acknowledge(&[])).await;
        session.record_acknowledge(client, "acknowledge no topic", consumer.acknowledge(&[]).with_topics(vec![])).await;
        session.epoch = 0;
        session.record_fetch(client, "open again", consumer.poll()).await;
        session.epoch = CLOSE;
        session.record_fetch(client, "close with a fetch", consumer.poll()).await;
    }
}

async fn listed_partitions(client: &mut ParityClient, topic: TestTopic) {
    let consumer = ShareConsumer::new("runners", "lister", topic);
    let unchanged = || consumer.fetch().with_topics(Vec::new());
    let forgotten = vec![ForgottenTopic::default().with_topic_id(topic.id).with_partitions(vec![0])];
    let mut session = ShareSession::connect(client).await;
    session.record_fetch(client, "open with no partition", unchanged().with_max_wait_ms(0)).await;
    session.record_fetch(client, "add two empty partitions", consumer.fetch_from(&[0, 1]).with_max_wait_ms(0)).await;
    session.record_fetch(client, "both are still empty", unchanged().with_max_wait_ms(0)).await;
    client.connect_to(1).await;
    client.produce_unrecorded(topic, batch(&[1])).await;
    session.record_fetch(client, "one has a record", unchanged()).await;
    session.record_fetch(client, "acknowledge in a fetch", consumer.poll_acknowledging(&[(0, 0, &[ACCEPT])])).await;
    client.produce_unrecorded(topic, batch(&[2])).await;
    let forget = unchanged().with_max_wait_ms(0).with_forgotten_topics_data(forgotten.clone());
    session.record_fetch(client, "forget a partition that has a record", forget).await;
    session.record_fetch(client, "add it again", consumer.fetch()).await;
    let forget = consumer.poll_acknowledging(&[(1, 1, &[ACCEPT])]).with_forgotten_topics_data(forgotten);
    session.record_fetch(client, "acknowledge and forget", forget).await;
    client.produce_unrecorded(topic, batch(&[3])).await;
    session.epoch = 0;
    session.record_fetch(client, "open with one record in two partitions", consumer.fetch_from(&[0, 1])).await;
    session.epoch = CLOSE;
    session.record_fetch(client, "close and acknowledge", consumer.poll_acknowledging(&[(2, 2, &[ACCEPT])])).await;
}

async fn unknown_partitions(client: &mut ParityClient, topic: TestTopic, other: TestTopic) {
    client.connect_to_group_coordinator().await;
    client.call_unrecorded(1, &ConsumerProtocolMember::new("walkers", "c", topic).join()).await;
    for (what, node, consumer, partition) in [
        ("unknown topic", 1, ShareConsumer::new("runners", "b", MISSING_TOPIC), 0),
        ("unknown partition", 1, ShareConsumer::new("runners", "c", topic), 9),
        ("follower", 2, ShareConsumer::new("runners", "d", topic), 0),
        ("topic without a subscription", 1, ShareConsumer::new("runners", "e", other), 0),
        ("unknown group", 1, ShareConsumer::new("nobody", "f", topic), 0),
        ("consumer group", 1, ShareConsumer::new("walkers", "g", topic), 0),
    ] {
        let mut session = ShareSession::connect_to(client, node).await;
        let fetch = consumer.fetch_from(&[partition]);
        session.record_failed_fetch(client, &format!("{what}: fetch"), fetch.clone()).await;
        session.record_failed_fetch(client, &format!("{what}: fetch again"), fetch.with_topics(Vec::new())).await;
        let mut acknowledge = consumer.acknowledge(&[(0, 0, &[ACCEPT])]);
        acknowledge.topics[0].partitions[0].partition_index = partition;
        session.record_acknowledge(client, &format!("{what}: acknowledge"), acknowledge).await;
        let mut fetch = consumer.poll_acknowledging(&[(0, 0, &[ACCEPT])]);
        fetch.topics[0].partitions[0].partition_index = partition;
        session.record_failed_fetch(client, &format!("{what}: acknowledge in a fetch"), fetch).await;
    }
}

/// One batch goes from consumer to consumer, as each one's session ends in another way.
async fn endings(client: &mut ParityClient, topic: TestTopic) {
    client.connect_to(1).await;
    client.produce_unrecorded(topic, batch(&[4, 5, 6])).await;
    let [a, b, c] = ["first", "second", "third"].map(|id| ShareConsumer::new("runners", id, topic));

    let mut first = ShareSession::connect(client).await;
    first.record_fetch(client, "the first acquires", a.fetch()).await;
    first.epoch = 0;
    first.record_fetch(client, "the first opens a new session", a.poll()).await;
    first.epoch = CLOSE;
    first.record_acknowledge(client, "the first accepts one and closes", a.acknowledge(&[(3, 3, &[ACCEPT])])).await;

    let mut second = ShareSession::connect(client).await;
    second.record_fetch(client, "after a close", b.fetch()).await;
    drop(second);

    let mut third = ShareSession::connect(client).await;
    third.record_fetch(client, "after a dropped connection", c.fetch().with_max_records(1)).await;
    let mut second = ShareSession::connect(client).await;
    second.epoch = 1;
    second.record_fetch(client, "the session of a dropped connection", b.poll()).await;
}

async fn deleted_topic(client: &mut ParityClient) {
    let topic = client.create_topic("doomed-errands", 1, &[]).await;
    client.produce_unrecorded(topic, batch(&[1])).await;
    client.create_share_group("late-runners", topic, &[0]).await;
    let consumer = ShareConsumer::new("late-runners", "a", topic);
    let mut session = ShareSession::connect(client).await;
    session.fetch_unrecorded(consumer.fetch()).await;
    let delete = DeleteTopicsRequest::default().with_topic_names(vec![text(topic.name)]).with_timeout_ms(30_000);
    client.call_unrecorded(5, &delete).await;
    client.wait_for_partition_count(topic.name, 0).await;
    session.record_acknowledge(client, "deleted topic: acknowledge", consumer.acknowledge(&[(0, 0, &[ACCEPT])])).await;
    session.record_failed_fetch(client, "deleted topic: fetch", consumer.poll().with_topics(Vec::new())).await;
}

/// Kafka has no such limit, so this runs against Floodmark alone.
#[tokio::test]
async fn a_session_takes_only_so_many_partitions_that_do_not_exist() {
    let cluster = Cluster::start(1, &[]);
    let client = ParityClient::new(cluster.port).await;
    let consumer = ShareConsumer::new("runners", "a", MISSING_TOPIC);
    let add = |indexes: Range<i32>| consumer.fetch_from(&Vec::from_iter(indexes)).with_max_wait_ms(0);
    let mut session = ShareSession::connect(&client).await;
    assert_eq!(session.fetch_unrecorded(add(0..1000)).await.responses[0].partitions.len(), 1000);
    assert_eq!(session.fetch_unrecorded(add(1000..2000)).await.error_code, ErrorCode::InvalidRequest.code());
}
