//! Creating, growing and deleting topics.

use floodmark_wire::text;
use kafka_protocol::messages::create_partitions_request::{CreatePartitionsAssignment, CreatePartitionsTopic};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::*;

use crate::client::ParityClient;
use crate::requests::*;

pub async fn run(talk: &mut ParityClient) {
    let existing = talk.create_topic("exi.sting", 1, &[]).await;
    creation(talk, existing).await;
    adding_partitions(talk, existing).await;
    deletion(talk, existing).await;
}

async fn creation(talk: &mut ParityClient, existing: TestTopic) {
    let sized = |name: &str, partitions, factor| {
        new_topic(name, &[], &[]).with_num_partitions(partitions).with_replication_factor(factor)
    };
    let set = |name, settings: &[(&str, &str)]| new_topic(name, &[], settings);
    talk.record_all_versions("create", |version| create_topics(vec![sized(&format!("new-{version}"), 2, 2)])).await;
    talk.record_latest(
        "validate",
        create_topics(vec![set("validated", &[("segment.ms", "60000")])]).with_validate_only(true),
    )
    .await;
    talk.record_latest(
        "validate an existing name",
        create_topics(vec![sized(existing.name, 1, 1)]).with_validate_only(true),
    )
    .await;
    let mut null = set("null", &[("retention.ms", "")]);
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
        set("unknown-setting", &[("nope", "1")]),
        set("bad-number", &[("retention.ms", "soon")]),
        set("bad-policy", &[("cleanup.policy", "burn")]),
        set("small-segments", &[("segment.bytes", "100")]),
        set("bad-level", &[("compression.gzip.level", "10")]),
        set("crossed-lags", &[("min.compaction.lag.ms", "9"), ("max.compaction.lag.ms", "8")]),
        null,
    ];
    talk.record_all_versions("refused creations", |_| create_topics(refused.clone())).await;
}

async fn adding_partitions(talk: &mut ParityClient, existing: TestTopic) {
    let to =
        |name, count| CreatePartitionsTopic::default().with_name(text(name)).with_count(count).with_assignments(None);
    let grow = |topics| CreatePartitionsRequest::default().with_topics(topics).with_timeout_ms(30_000);
    talk.record_all_versions("grow", |version| grow(vec![to(existing.name, i32::from(version) + 2), to("missing", 2)]))
        .await;
    talk.record_latest("shrink", grow(vec![to(existing.name, 1)])).await;
    talk.record_latest("stay", grow(vec![to(existing.name, 5)])).await;
    talk.record_latest("grow twice", grow(vec![to(existing.name, 6), to(existing.name, 7)])).await;
    talk.record_latest("validate growth", grow(vec![to(existing.name, 9)]).with_validate_only(true)).await;
    for (step, count, ids) in
        [("too few lists", 7, &[1, 2, 3][..]), ("short list", 6, &[1]), ("unknown broker", 6, &[1, 2, 9])]
    {
        let list = CreatePartitionsAssignment::default().with_broker_ids(ids.iter().copied().map(BrokerId).collect());
        talk.record_latest(step, grow(vec![to(existing.name, count).with_assignments(Some(vec![list]))])).await;
    }
}

async fn deletion(talk: &mut ParityClient, existing: TestTopic) {
    let named = |name: &str| DeleteTopicState::default().with_name(Some(text(name)));
    let with_id = |id| DeleteTopicState::default().with_name(None).with_topic_id(id);
    let delete = |version, names: &[&str]| match DeleteTopicsRequest::default().with_timeout_ms(30_000) {
        request if version < 6 => request.with_topic_names(names.iter().map(|name| text(name)).collect()),
        request => request.with_topics(names.iter().map(|name| named(name)).collect()),
    };
    talk.record_all_versions("delete", |version| delete(version, &[&format!("new-{}", version + 1), "missing"])).await;
    talk.record_all_versions("delete twice", |version| delete(version, &[existing.name, existing.name])).await;
    talk.record_latest(
        "delete by both",
        delete(6, &[]).with_topics(vec![named(existing.name).with_topic_id(existing.id)]),
    )
    .await;
    talk.record_latest("delete by neither", delete(6, &[]).with_topics(vec![with_id(Default::default())])).await;
    talk.record_latest(
        "delete by id",
        delete(6, &[]).with_topics(vec![with_id(existing.id), with_id(MISSING_TOPIC.id)]),
    )
    .await;
}
