//! Describing and altering the settings of topics, brokers and groups.

use floodmark_wire::text;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::*;

use crate::talk::Talk;

type Resource<'a> = (i8, &'a str);

const TOPIC: Resource = (2, "set");
const BROKER: Resource = (4, "1");
const CLUSTER: Resource = (4, "");
const GROUP: Resource = (32, "tuned");
pub const SET: i8 = 0;
pub const DELETE: i8 = 1;
pub const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

pub fn describe((kind, name): Resource, keys: &[&str]) -> DescribeConfigsRequest {
    let keys = (!keys.is_empty()).then(|| keys.iter().map(|key| text(key)).collect());
    let resource = DescribeConfigsResource::default().with_resource_type(kind).with_resource_name(text(name));
    DescribeConfigsRequest::default()
        .with_resources(vec![resource.with_configuration_keys(keys)])
        .with_include_synonyms(true)
}

pub fn edit((kind, name): Resource, edits: &[(i8, &str, Option<&str>)]) -> IncrementalAlterConfigsRequest {
    use incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
    let configs = edits.iter().map(|&(operation, key, value)| {
        AlterableConfig::default().with_config_operation(operation).with_name(text(key)).with_value(value.map(text))
    });
    let resource = AlterConfigsResource::default().with_resource_type(kind).with_resource_name(text(name));
    IncrementalAlterConfigsRequest::default().with_resources(vec![resource.with_configs(configs.collect())])
}

pub fn replace((kind, name): Resource, settings: &[(&str, Option<&str>)]) -> AlterConfigsRequest {
    use alter_configs_request::{AlterConfigsResource, AlterableConfig};
    let configs = settings
        .iter()
        .map(|&(key, value)| AlterableConfig::default().with_name(text(key)).with_value(value.map(text)));
    let resource = AlterConfigsResource::default().with_resource_type(kind).with_resource_name(text(name));
    AlterConfigsRequest::default().with_resources(vec![resource.with_configs(configs.collect())])
}

/// Describes `keys` once the first of them has `value`.
async fn show(talk: &mut Talk, step: &str, resource: Resource<'_>, keys: &[&str], value: &str) {
    let has_value = |reply: &DescribeConfigsResponse| {
        reply.results[0].configs.iter().any(|config| config.value.as_deref() == Some(value))
    };
    talk.until(4, &describe(resource, &keys[..1]), has_value).await;
    talk.once(step, describe(resource, keys)).await;
}

pub async fn run(talk: &mut Talk) {
    talk.topic(TOPIC.1, 1, &[("max.message.bytes", "5000")]).await;
    descriptions(talk).await;
    refusals(talk).await;
    topics(talk).await;
    brokers(talk).await;
    groups(talk).await;
}

async fn descriptions(talk: &mut Talk) {
    talk.once("whole topic", describe(TOPIC, &[])).await;
    talk.each("some of a topic", |version| {
        describe(TOPIC, &["max.message.bytes", "nope"]).with_include_documentation(version >= 3)
    })
    .await;
    talk.once("no synonyms", describe(TOPIC, &["max.message.bytes"]).with_include_synonyms(false)).await;
    let read_by_tools =
        "num.partitions auto.create.topics.enable default.replication.factor delete.topic.enable node.id
        log.retention.ms log.retention.minutes log.retention.hours log.retention.bytes log.roll.ms log.roll.hours
        log.cleanup.policy message.max.bytes min.insync.replicas offsets.retention.minutes group.max.session.timeout.ms
        group.consumer.session.timeout.ms group.consumer.assignors log.flush.interval.ms broker.rack";
    talk.once("broker", describe(BROKER, &Vec::from_iter(read_by_tools.split_whitespace()))).await;
    for (step, resource) in [
        ("missing topic", (2, "missing")),
        ("bad name", (2, "a b")),
        ("other broker", (4, "2")),
        ("no broker", (4, "x")),
        ("no group", (32, "")),
    ] {
        talk.once(step, describe(resource, &[])).await;
    }
}

async fn refusals(talk: &mut Talk) {
    let refused = [
        ("unknown key", TOPIC, "nope", Some("1")),
        ("bad value", TOPIC, "retention.ms", Some("soon")),
        ("null value", TOPIC, "retention.ms", None),
        ("missing topic", (2, "missing"), "retention.ms", Some("1")),
        ("no topic", (2, ""), "retention.ms", Some("1")),
        ("static key", BROKER, "log.dirs", Some("/x")),
        ("static default", CLUSTER, "log.dirs", Some("/x")),
        ("bad default", CLUSTER, "log.retention.ms", Some("soon")),
        ("other broker", (4, "2"), "log.retention.ms", Some("1")),
        ("min ISR of one broker", BROKER, "min.insync.replicas", Some("1")),
        ("unknown group key", GROUP, "nope", Some("1")),
        ("short session", GROUP, "consumer.session.timeout.ms", Some("10")),
        ("no group", (32, ""), "consumer.session.timeout.ms", Some("50000")),
        ("odd resource", (99, "x"), "retention.ms", Some("1")),
    ];
    for (step, resource, key, value) in refused {
        talk.once(&format!("edit: {step}"), edit(resource, &[(SET, key, value)])).await;
        talk.once(&format!("replace: {step}"), replace(resource, &[(key, value)])).await;
    }
    talk.once("edit twice", edit(TOPIC, &[(SET, "retention.ms", Some("1")), (DELETE, "retention.ms", None)])).await;
    talk.once("append to a number", edit(TOPIC, &[(APPEND, "retention.ms", Some("1"))])).await;
    let mut twice = edit(TOPIC, &[]);
    twice.resources.extend(twice.resources.clone());
    talk.once("resource twice", twice).await;
}

async fn topics(talk: &mut Talk) {
    let keys = ["cleanup.policy", "max.message.bytes", "segment.ms", "retention.ms"];
    talk.once("validate", edit(TOPIC, &[(SET, "segment.ms", Some("5"))]).with_validate_only(true)).await;
    talk.each("edit", |_| edit(TOPIC, &[(APPEND, keys[0], Some("compact")), (DELETE, keys[1], None)])).await;
    show(talk, "edited", TOPIC, &keys, "delete,compact").await;
    talk.once("subtract", edit(TOPIC, &[(SUBTRACT, keys[0], Some("delete"))])).await;
    show(talk, "subtracted", TOPIC, &keys, "compact").await;
    talk.each("replace", |_| replace(TOPIC, &[("segment.ms", Some("70000"))])).await;
    show(talk, "replaced", TOPIC, &keys, "delete").await;
}

async fn brokers(talk: &mut Talk) {
    let key = "message.max.bytes";
    talk.once("set a default", edit(CLUSTER, &[(SET, key, Some("2000000"))])).await;
    show(talk, "default", CLUSTER, &[key], "2000000").await;
    talk.once("set on a broker", edit(BROKER, &[(SET, key, Some("3000000"))])).await;
    show(talk, "broker's own", BROKER, &[key], "3000000").await;
    show(talk, "topic under both", TOPIC, &["max.message.bytes"], "3000000").await;
    talk.once("clear a broker", replace(BROKER, &[])).await;
    talk.once("delete a default", edit(CLUSTER, &[(DELETE, key, None)])).await;
    show(talk, "broker as before", BROKER, &[key], "1048588").await;
}

async fn groups(talk: &mut Talk) {
    let keys = ["consumer.session.timeout.ms", "consumer.heartbeat.interval.ms"];
    talk.once("set on a group", edit(GROUP, &[(SET, keys[0], Some("50000"))])).await;
    show(talk, "group", GROUP, &keys, "50000").await;
    let list = |kinds: &[i8]| ListConfigResourcesRequest::default().with_resource_types(kinds.to_vec());
    talk.ask("resources", 0, list(&[])).await;
    talk.ask("resources", 1, list(&[2, 4, 16, 32])).await;
    talk.once("odd resources", list(&[99])).await;
}
