//! Creating, growing and deleting topics.

use floodmark_wire::text;
use kafka_protocol::messages::create_partitions_request::{CreatePartitionsAssignment, CreatePartitionsTopic};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::*;

use crate::requests::*;
use crate::talk::Talk;

pub async fn run(talk: &mut Talk) {
    let existing = talk.topic("exi.sting", 1, &[]).await;
    creation(talk, existing).await;
    growth(talk, existing).await;
    deletion(talk, existing).await;
}

async fn creation(talk: &mut Talk, existing: Topic) {
    let sized = |name: &str, partitions, factor| {
        new_topic(name, &[], &[]).with_num_partitions(partitions).with_replication_factor(factor)
    };
    let set = |name, settings: &[(&str, &str)]| new_topic(name, &[], settings);
    talk.each("create", |version| create(vec![sized(&format!("new-{version}"), 2, 2)])).await;
    talk.once("validate", create(vec![set("validated", &[("segment.ms", "60000")])]).with_validate_only(true)).await;
    talk.once("validate an existing name", create(vec![sized(existing.name, 1, 1)]).with_validate_only(true)).await;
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
    talk.each("refused creations", |_| create(refused.clone())).await;
}

async fn growth(talk: &mut Talk, existing: Topic) {
    let to =
        |name, count| CreatePartitionsTopic::default().with_name(text(name)).with_count(count).with_assignments(None);
    let grow = |topics| CreatePartitionsRequest::default().with_topics(topics).with_timeout_ms(30_000);
    talk.each("grow", |version| grow(vec![to(existing.name, i32::from(version) + 2), to("missing", 2)])).await;
    talk.once("shrink", grow(vec![to(existing.name, 1)])).await;
    talk.once("stay", grow(vec![to(existing.name, 5)])).await;
    talk.once("grow twice", grow(vec![to(existing.name, 6), to(existing.name, 7)])).await;
    talk.once("validate growth", grow(vec![to(existing.name, 9)]).with_validate_only(true)).await;
    for (step, count, ids) in
        [("too few lists", 7, &[1, 2, 3][..]), ("short list", 6, &[1]), ("unknown broker", 6, &[1, 2, 9])]
    {
        let list = CreatePartitionsAssignment::default().with_broker_ids(ids.iter().copied().map(BrokerId).collect());
        talk.once(step, grow(vec![to(existing.name, count).with_assignments(Some(vec![list]))])).await;
    }
}

async fn deletion(talk: &mut Talk, existing: Topic) {
    let named = |name: &str| DeleteTopicState::default().with_name(Some(text(name)));
    let with_id = |id| DeleteTopicState::default().with_name(None).with_topic_id(id);
    let delete = |version, names: &[&str]| match DeleteTopicsRequest::default().with_timeout_ms(30_000) {
        request if version < 6 => request.with_topic_names(names.iter().map(|name| text(name)).collect()),
        request => request.with_topics(names.iter().map(|name| named(name)).collect()),
    };
    talk.each("delete", |version| delete(version, &[&format!("new-{}", version + 1), "missing"])).await;
    talk.each("delete twice", |version| delete(version, &[existing.name, existing.name])).await;
    talk.once("delete by both", delete(6, &[]).with_topics(vec![named(existing.name).with_topic_id(existing.id)]))
        .await;
    talk.once("delete by neither", delete(6, &[]).with_topics(vec![with_id(Default::default())])).await;
    talk.once("delete by id", delete(6, &[]).with_topics(vec![with_id(existing.id), with_id(MISSING.id)])).await;
}
