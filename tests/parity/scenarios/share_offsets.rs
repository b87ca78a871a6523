//! Describing, altering and deleting a share group's start offsets, its lag, and where it starts to read.

use floodmark_wire::text;
use kafka_protocol::messages::create_partitions_request::{CreatePartitionsAssignment, CreatePartitionsTopic};
use kafka_protocol::messages::*;

use super::settings::configure_group;
use super::share_groups::LEAVE;
use crate::client::ParityClient;
use crate::requests::*;
use crate::share_consumer::*;

pub async fn run(client: &mut ParityClient) {
    let topic = client.create_topic("tickets", 2, &[]).await;
    let unread = client.create_topic("unread-tickets", 1, &[]).await;
    for _ in 0..2 {
        client.produce_unrecorded(topic, batch(&[1, 2, 3])).await;
    }
    client.connect_to_group_coordinator().await;
    unknown_groups(client, topic).await;
    lag(client, topic, unread).await;
    alter(client, topic).await;
    delete(client, topic, unread).await;
    reset_policies(client).await;
    added_partition(client).await;
    client.connect_to(client.node % 3 + 1).await;
    client.record_latest("describe elsewhere", describe_share_offsets("desk", Some((topic, &[0])))).await;
    client.record_latest("describe all elsewhere", describe_share_offsets("desk", None)).await;
    client.record_latest("alter elsewhere", alter_share_offsets("desk", topic, &[(0, 0)])).await;
    client.record_latest("delete elsewhere", delete_share_offsets("desk", &[topic])).await;
}

async fn unknown_groups(client: &mut ParityClient, topic: TestTopic) {
    for (what, group) in [("no group", "nobody"), ("no id", "")] {
        client.record_latest(&format!("describe {what}"), describe_share_offsets(group, Some((topic, &[0])))).await;
        client.record_latest(&format!("describe all of {what}"), describe_share_offsets(group, None)).await;
        client.record_latest(&format!("delete from {what}"), delete_share_offsets(group, &[topic])).await;
    }
    client.record_latest("alter no id", alter_share_offsets("", topic, &[(0, 0)])).await;
    client.record_latest("alter creates a group", alter_share_offsets("desk", topic, &[(0, 0), (1, 0)])).await;
}

async fn lag(client: &mut ParityClient, topic: TestTopic, unread: TestTopic) {
    let describe = || describe_share_offsets("desk", Some((topic, &[0])));
    client.record_all_versions("describe", |_| describe()).await;
    client.record_all_versions("describe all", |_| describe_share_offsets("desk", None)).await;
    for (step, partitions) in [
        ("describe a missing topic", (MISSING_TOPIC, &[0][..])),
        ("describe a missing partition", (topic, &[9])),
        ("describe no partition", (topic, &[])),
        ("describe an unread topic", (unread, &[0])),
    ] {
        client.record_latest(step, describe_share_offsets("desk", Some(partitions))).await;
    }
    let consumer = ShareConsumer::new("desk", "a", topic);
    let mut session = ShareSession::connect(client).await;
    session.fetch_unrecorded(consumer.fetch()).await;
    client.record_latest("all are held", describe()).await;
    let steps: [(&str, Acknowledgements); 3] = [
        ("two in the middle", &[(2, 3, &[ACCEPT, REJECT])]),
        ("the first two", &[(0, 1, &[ACCEPT])]),
        ("the last two", &[(4, 5, &[ACCEPT])]),
    ];
    for (what, acknowledgements) in steps {
        session.record_acknowledge(client, &format!("finish {what}"), consumer.acknowledge(acknowledgements)).await;
        client.record_latest(&format!("lag after {what}"), describe()).await;
    }
}

async fn alter(client: &mut ParityClient, topic: TestTopic) {
    let consumer = ShareConsumer::new("desk", "b", topic);
    let describe = || describe_share_offsets("desk", Some((topic, &[0])));
    client.join_share_group(consumer, 2).await;
    client.record_latest("alter with a member", alter_share_offsets("desk", topic, &[(0, 1)])).await;
    client.record_latest("delete with a member", delete_share_offsets("desk", &[topic])).await;
    client.call_unrecorded(1, &consumer.heartbeat(LEAVE)).await;

    client.record_latest("alter a missing topic", alter_share_offsets("desk", MISSING_TOPIC, &[(0, 1)])).await;
    client.record_latest("alter a missing partition", alter_share_offsets("desk", topic, &[(1, 0), (9, 1)])).await;
    client.record_latest("alter no topic", alter_share_offsets("desk", topic, &[]).with_topics(Vec::new())).await;
    client.record_latest("alter back into a batch", alter_share_offsets("desk", topic, &[(0, 1)])).await;
    client.record_latest("described after altering", describe()).await;
    ShareSession::connect(client).await.record_fetch(client, "accepted records return", consumer.fetch()).await;

    for (group, offset) in [("far-desk", 100), ("unset-desk", -1), ("odd-desk", -5)] {
        client.record_latest(&format!("alter to {offset}"), alter_share_offsets(group, topic, &[(0, offset)])).await;
        client.record_latest(&format!("described at {offset}"), describe_share_offsets(group, None)).await;
        let fetch = ShareConsumer::new(group, "a", topic).fetch();
        let mut session = ShareSession::connect(client).await;
        session.record_fetch_once_listed(client, &format!("fetch from {offset}"), fetch, |_| true).await;
    }
}

async fn delete(client: &mut ParityClient, topic: TestTopic, unread: TestTopic) {
    client.create_share_group("old-desk", topic, &[0, 1]).await;
    client.record_latest("delete no topic", delete_share_offsets("old-desk", &[])).await;
    client.record_latest("delete a missing topic", delete_share_offsets("old-desk", &[MISSING_TOPIC])).await;
    client.record_latest("delete an unread topic", delete_share_offsets("old-desk", &[unread])).await;
    client.record_latest("delete", delete_share_offsets("old-desk", &[topic])).await;
    client.record_latest("delete again", delete_share_offsets("old-desk", &[topic])).await;
    client.record_latest("described after deleting", describe_share_offsets("old-desk", Some((topic, &[0])))).await;
    client.record_latest("all after deleting", describe_share_offsets("old-desk", None)).await;
    client.record_latest("the group remains", describe_share_group("old-desk")).await;
}

/// The topic has a record from 1970 and one from the far future, so that each policy starts at another offset.
async fn reset_policies(client: &mut ParityClient) {
    const YEAR_2100: i64 = 4_102_444_800_000;
    let unlimited = i64::MAX.to_string();
    let settings = [("message.timestamp.after.max.ms", &*unlimited), ("segment.ms", &unlimited)];
    let topic = client.create_topic("dated-tickets", 1, &settings).await;
    for time in [1, YEAR_2100] {
        client.produce_unrecorded(topic, batch(&[time])).await;
    }
    client.connect_to_group_coordinator().await;
    for policy in ["earliest", "by_duration:PT1H", "latest"] {
        configure_group(client, policy, &[("share.auto.offset.reset", policy)]).await;
        let consumer = ShareConsumer::new(policy, "a", topic);
        client.join_share_group(consumer, 1).await;
        client.record_latest(&format!("{policy}: before a fetch"), describe_share_offsets(policy, None)).await;
        let mut session = ShareSession::connect(client).await;
        if policy == "latest" {
            session.record_fetch_once_listed(client, "latest: fetch", consumer.fetch(), |_| true).await;
        } else {
            session.record_fetch(client, &format!("{policy}: fetch"), consumer.fetch()).await;
            client.record_latest(&format!("{policy}: after a fetch"), describe_share_offsets(policy, None)).await;
        }
    }
}

/// A record is written to a new partition before the group, whose policy is `latest`, has been assigned it.
async fn added_partition(client: &mut ParityClient) {
    let topic = client.create_topic("more-tickets", 1, &[]).await;
    let consumer = ShareConsumer::new("growing-desk", "a", topic);
    client.connect_to_group_coordinator().await;
    client.join_share_group(consumer, 1).await;

    let replicas = CreatePartitionsAssignment::default().with_broker_ids([1, 2, 3].map(BrokerId).into());
    let grown = CreatePartitionsTopic::default().with_name(text(topic.name)).with_count(2);
    let request = CreatePartitionsRequest::default().with_topics(vec![grown.with_assignments(Some(vec![replicas]))]);
    client.call_unrecorded(3, &request.with_timeout_ms(30_000)).await;
    client.wait_for_partition_count(topic.name, 2).await;
    let mut produce = topic.produce(batch(&[1]));
    produce.topic_data[0].partition_data[0].index = 1;
    client.connect_to(1).await;
    client.retry_until(9, &produce, |response| response.responses[0].partition_responses[0].error_code == 0).await;

    client.connect_to_group_coordinator().await;
    client.join_share_group(consumer, 2).await;
    client.record_latest("an added partition", describe_share_offsets(consumer.group, None)).await;
    let fetch = consumer.fetch_from(&[1]);
    ShareSession::connect(client).await.record_fetch(client, "fetch an added partition", fetch).await;
}
