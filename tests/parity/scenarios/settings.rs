//! Describing and altering the configs of topics, brokers and groups.

use floodmark_wire::text;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::*;

use crate::client::ParityClient;

// The types of config resource.
pub const TOPIC_RESOURCE: i8 = 2;
pub const BROKER_RESOURCE: i8 = 4;
pub const LOGGER_RESOURCE: i8 = 8;
pub const SUBSCRIPTION_RESOURCE: i8 = 16;
pub const GROUP_RESOURCE: i8 = 32;

/// A config resource's type and name.
type Resource<'a> = (i8, &'a str);

const TOPIC: Resource = (TOPIC_RESOURCE, "set");
pub const BROKER: Resource = (BROKER_RESOURCE, "1");
pub const CLUSTER: Resource = (BROKER_RESOURCE, "");
const GROUP: Resource = (GROUP_RESOURCE, "tuned");
// The operations of IncrementalAlterConfigs.
pub const SET: i8 = 0;
pub const DELETE: i8 = 1;
pub const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

pub fn describe_configs((resource_type, name): Resource, keys: &[&str]) -> DescribeConfigsRequest {
    let keys = (!keys.is_empty()).then(|| keys.iter().map(|key| text(key)).collect());
    let resource = DescribeConfigsResource::default().with_resource_type(resource_type).with_resource_name(text(name));
    DescribeConfigsRequest::default()
        .with_resources(vec![resource.with_configuration_keys(keys)])
        .with_include_synonyms(true)
}

pub fn incremental_alter_configs(
    (resource_type, name): Resource,
    edits: &[(i8, &str, Option<&str>)],
) -> IncrementalAlterConfigsRequest {
    use incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
    let configs = edits.iter().map(|&(operation, key, value)| {
        AlterableConfig::default().with_config_operation(operation).with_name(text(key)).with_value(value.map(text))
    });
    let resource = AlterConfigsResource::default().with_resource_type(resource_type).with_resource_name(text(name));
    IncrementalAlterConfigsRequest::default().with_resources(vec![resource.with_configs(configs.collect())])
}

pub fn alter_configs((resource_type, name): Resource, settings: &[(&str, Option<&str>)]) -> AlterConfigsRequest {
    use alter_configs_request::{AlterConfigsResource, AlterableConfig};
    let configs = settings
        .iter()
        .map(|&(key, value)| AlterableConfig::default().with_name(text(key)).with_value(value.map(text)));
    let resource = AlterConfigsResource::default().with_resource_type(resource_type).with_resource_name(text(name));
    AlterConfigsRequest::default().with_resources(vec![resource.with_configs(configs.collect())])
}

/// Waits until the first of `keys` has `value`, and then records a description of all of them.
pub async fn record_once_applied(
    client: &mut ParityClient,
    step: &str,
    resource: Resource<'_>,
    keys: &[&str],
    value: &str,
) {
    let has_value = |response: &DescribeConfigsResponse| {
        response.results[0].configs.iter().any(|config| config.value.as_deref() == Some(value))
    };
    client.retry_until(4, &describe_configs(resource, &keys[..1]), has_value).await;
    client.record_latest(step, describe_configs(resource, keys)).await;
}

/// Sets a group's settings, and waits until every broker has them.
pub async fn configure_group(client: &mut ParityClient, group: &str, settings: &[(&str, &str)]) {
    let resource = (GROUP_RESOURCE, group);
    let edits = Vec::from_iter(settings.iter().map(|&(key, value)| (SET, key, Some(value))));
    let altered = client.call_unrecorded(1, &incremental_alter_configs(resource, &edits)).await;
    assert_eq!(altered.responses[0].error_code, 0, "{altered:?}");
    // The settings change together, so the first one stands for all.
    let (key, value) = settings[0];
    let has_value = |response: &DescribeConfigsResponse| response.results[0].configs[0].value.as_deref() == Some(value);
    client.retry_on_all_brokers_until(4, &describe_configs(resource, &[key]), has_value).await;
}

pub async fn run(client: &mut ParityClient) {
    client.create_topic(TOPIC.1, 1, &[("max.message.bytes", "5000")]).await;
    descriptions(client).await;
    refusals(client).await;
    topics(client).await;
    brokers(client).await;
    groups(client).await;
}

async fn descriptions(client: &mut ParityClient) {
    client.record_latest("whole topic", describe_configs(TOPIC, &[])).await;
    client
        .record_all_versions("some of a topic", |version| {
            describe_configs(TOPIC, &["max.message.bytes", "nope"]).with_include_documentation(version >= 3)
        })
        .await;
    let request = describe_configs(TOPIC, &["max.message.bytes"]).with_include_synonyms(false);
    client.record_latest("no synonyms", request).await;
    let read_by_tools =
        "num.partitions auto.create.topics.enable default.replication.factor delete.topic.enable node.id
        log.retention.ms log.retention.minutes log.retention.hours log.retention.bytes log.roll.ms log.roll.hours
        log.cleanup.policy message.max.bytes min.insync.replicas offsets.retention.minutes group.max.session.timeout.ms
        group.consumer.session.timeout.ms group.consumer.assignors log.flush.interval.ms broker.rack";
    client.record_latest("broker", describe_configs(BROKER, &Vec::from_iter(read_by_tools.split_whitespace()))).await;
    for (step, resource) in [
        ("missing topic", (TOPIC_RESOURCE, "missing")),
        ("bad name", (TOPIC_RESOURCE, "a b")),
        ("other broker", (BROKER_RESOURCE, "2")),
        ("no broker", (BROKER_RESOURCE, "x")),
        ("no group", (GROUP_RESOURCE, "")),
    ] {
        client.record_latest(step, describe_configs(resource, &[])).await;
    }
}

async fn refusals(client: &mut ParityClient) {
    let refused = [
        ("unknown key", TOPIC, "nope", Some("1")),
        ("bad value", TOPIC, "retention.ms", Some("soon")),
        ("null value", TOPIC, "retention.ms", None),
        ("missing topic", (TOPIC_RESOURCE, "missing"), "retention.ms", Some("1")),
        ("no topic", (TOPIC_RESOURCE, ""), "retention.ms", Some("1")),
        ("static key", BROKER, "log.dirs", Some("/x")),
        ("static default", CLUSTER, "log.dirs", Some("/x")),
        ("bad default", CLUSTER, "log.retention.ms", Some("soon")),
        ("other broker", (BROKER_RESOURCE, "2"), "log.retention.ms", Some("1")),
        ("min ISR of one broker", BROKER, "min.insync.replicas", Some("1")),
        ("unknown group key", GROUP, "nope", Some("1")),
        ("short session", GROUP, "consumer.session.timeout.ms", Some("10")),
        ("no group", (GROUP_RESOURCE, ""), "consumer.session.timeout.ms", Some("50000")),
        ("odd resource", (99, "x"), "retention.ms", Some("1")),
    ];
    for (step, resource, key, value) in refused {
        client.record_latest(&format!("edit: {step}"), incremental_alter_configs(resource, &[(SET, key, value)])).await;
        client.record_latest(&format!("replace: {step}"), alter_configs(resource, &[(key, value)])).await;
    }
    let request = incremental_alter_configs(TOPIC, &[(SET, "retention.ms", Some("1")), (DELETE, "retention.ms", None)]);
    client.record_latest("edit twice", request).await;
    let request = incremental_alter_configs(TOPIC, &[(APPEND, "retention.ms", Some("1"))]);
    client.record_latest("append to a number", request).await;
    let mut twice = incremental_alter_configs(TOPIC, &[]);
    twice.resources.extend(twice.resources.clone());
    client.record_latest("resource twice", twice).await;
}

async fn topics(client: &mut ParityClient) {
    let keys = ["cleanup.policy", "max.message.bytes", "segment.ms", "retention.ms"];
    let request = incremental_alter_configs(TOPIC, &[(SET, "segment.ms", Some("5"))]).with_validate_only(true);
    client.record_latest("validate", request).await;
    client
        .record_all_versions("edit", |_| {
            incremental_alter_configs(TOPIC, &[(APPEND, keys[0], Some("compact")), (DELETE, keys[1], None)])
        })
        .await;
    record_once_applied(client, "edited", TOPIC, &keys, "delete,compact").await;
    client.record_latest("subtract", incremental_alter_configs(TOPIC, &[(SUBTRACT, keys[0], Some("delete"))])).await;
    record_once_applied(client, "subtracted", TOPIC, &keys, "compact").await;
    client.record_all_versions("replace", |_| alter_configs(TOPIC, &[("segment.ms", Some("70000"))])).await;
    record_once_applied(client, "replaced", TOPIC, &keys, "delete").await;
}

async fn brokers(client: &mut ParityClient) {
    let key = "message.max.bytes";
    client.record_latest("set a default", incremental_alter_configs(CLUSTER, &[(SET, key, Some("2000000"))])).await;
    record_once_applied(client, "default", CLUSTER, &[key], "2000000").await;
    client.record_latest("set on a broker", incremental_alter_configs(BROKER, &[(SET, key, Some("3000000"))])).await;
    record_once_applied(client, "broker's own", BROKER, &[key], "3000000").await;
    record_once_applied(client, "topic under both", TOPIC, &["max.message.bytes"], "3000000").await;
    client.record_latest("clear a broker", alter_configs(BROKER, &[])).await;
    client.record_latest("delete a default", incremental_alter_configs(CLUSTER, &[(DELETE, key, None)])).await;
    record_once_applied(client, "broker as before", BROKER, &[key], "1048588").await;
}

async fn groups(client: &mut ParityClient) {
    let keys = ["consumer.session.timeout.ms", "consumer.heartbeat.interval.ms"];
    client.record_latest("set on a group", incremental_alter_configs(GROUP, &[(SET, keys[0], Some("50000"))])).await;
    record_once_applied(client, "group", GROUP, &keys, "50000").await;
    let list =
        |resource_types: &[i8]| ListConfigResourcesRequest::default().with_resource_types(resource_types.to_vec());
    client.record_at("resources", 0, list(&[])).await;
    client.record_at("resources", 1, list(&[2, 4, 16, 32])).await;
    client.record_latest("odd resources", list(&[99])).await;
}
