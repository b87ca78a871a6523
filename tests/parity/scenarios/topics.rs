//! CreateTopics, CreatePartitions and DeleteTopics.

use floodmark_wire::text;
use kafka_protocol::messages::create_partitions_request::{CreatePartitionsAssignment, CreatePartitionsTopic};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::*;

use crate::client::ParityClient;
use crate::requests::*;

pub async fn run(client: &mut ParityClient) {
    let existing = client.create_topic("exi.sting", 1, &[]).await;
    creation(client, existing).await;
    adding_partitions(client, existing).await;
    deletion(client, existing).await;
}

async fn creation(client: &mut ParityClient, existing: TestTopic) {
    let sized = |name: &str, partitions, factor| {
        new_topic(name, &[], &[]).with_num_partitions(partitions).with_replication_factor(factor)
    };
    let with_settings = |name, settings: &[(&str, &str)]| new_topic(name, &[], settings);
    client.record_all_versions("create", |version| create_topics(vec![sized(&format!("new-{version}"), 2, 2)])).await;
    let request = create_topics(vec![with_settings("validated", &[("segment.ms", "60000")])]).with_validate_only(true);
    client.record_latest("validate", request).await;
    let request = create_topics(vec![sized(existing.name, 1, 1)]).with_validate_only(true);
    client.record_latest("validate an existing name", request).await;
    let mut null = with_settings("null", &[("retention.ms", "")]);
    null.configs[0].value = None;
    let refused = vec![
        sized(existing.name, 1, 1),
        sized("exi_sting", 1, 1),
        sized("four-replicas", 1, 4),
        sized("no-replicas", 1, 0),
        sized("no-partitions", 0, 1),
        sized("twice", 1, 1),
        sized("twice", 1, 1),
        sized("", 1, 1),
        sized("..", 1, 1),
        sized("a b", 1, 1),
        sized(&"x".repeat(250), 1, 1),
        sized("__cluster_metadata", 1, 1),
        new_topic("both", &[&[1]], &[]).with_num_partitions(1),
        new_topic("unknown-broker", &[&[9]], &[]),
        new_topic("same-broker", &[&[1, 1]], &[]),
        new_topic("uneven", &[&[1, 2], &[1]], &[]),
        new_topic("nowhere", &[&[]], &[]),
        with_settings("unknown-setting", &[("nope", "1")]),
        with_settings("bad-number", &[("retention.ms", "soon")]),
        with_settings("bad-policy", &[("cleanup.policy", "burn")]),
        with_settings("small-segments", &[("segment.bytes", "100")]),
        with_settings("bad-level", &[("compression.gzip.level", "10")]),
        with_settings("crossed-lags", &[("min.compaction.lag.ms", "9"), ("max.compaction.lag.ms", "8")]),
        null,
    ];
    client.record_all_versions("refused creations", |_| create_topics(refused.clone())).await;
}

async fn adding_partitions(client: &mut ParityClient, existing: TestTopic) {
    let with_count =
        |name, count| CreatePartitionsTopic::default().with_name(text(name)).with_count(count).with_assignments(None);
    let grow = |topics| CreatePartitionsRequest::default().with_topics(topics).with_timeout_ms(30_000);
    client
        .record_all_versions("grow", |version| {
            grow(vec![with_count(existing.name, i32::from(version) + 2), with_count("missing", 2)])
        })
        .await;
    client.record_latest("shrink", grow(vec![with_count(existing.name, 1)])).await;
    client.record_latest("stay", grow(vec![with_count(existing.name, 5)])).await;
    client.record_latest("grow twice", grow(vec![with_count(existing.name, 6), with_count(existing.name, 7)])).await;
    client.record_latest("validate growth", grow(vec![with_count(existing.name, 9)]).with_validate_only(true)).await;
    for (step, count, ids) in
        [("too few lists", 7, &[1, 2, 3][..]), ("short list", 6, &[1]), ("unknown broker", 6, &[1, 2, 9])]
    {
        let list = CreatePartitionsAssignment::default().with_broker_ids(ids.iter().copied().map(BrokerId).collect());
        let request = grow(vec![with_count(existing.name, count).with_assignments(Some(vec![list]))]);
        client.record_latest(step, request).await;
    }
}

async fn deletion(client: &mut ParityClient, existing: TestTopic) {
    let named = |name: &str| DeleteTopicState::default().with_name(Some(text(name)));
    let with_id = |id| DeleteTopicState::default().with_name(None).with_topic_id(id);
    let delete = |version, names: &[&str]| match DeleteTopicsRequest::default().with_timeout_ms(30_000) {
        request if version < 6 => request.with_topic_names(names.iter().map(|name| text(name)).collect()),
        request => request.with_topics(names.iter().map(|name| named(name)).collect()),
    };
    client
        .record_all_versions("delete", |version| delete(version, &[&format!("new-{}", version + 1), "missing"]))
        .await;
    client.record_all_versions("delete twice", |version| delete(version, &[existing.name, existing.name])).await;
    let request = delete(6, &[]).with_topics(vec![named(existing.name).with_topic_id(existing.id)]);
    client.record_latest("delete by both", request).await;
    client.record_latest("delete by neither", delete(6, &[]).with_topics(vec![with_id(Default::default())])).await;
    let request = delete(6, &[]).with_topics(vec![with_id(existing.id), with_id(MISSING_TOPIC.id)]);
    client.record_latest("delete by id", request).await;
}
