//! Which settings a broker lists, which of them can be changed while it runs, and cordoned log directories.

use kafka_protocol::messages::*;

use super::settings::*;
use crate::client::ParityClient;
use crate::requests::*;

pub async fn run(client: &mut ParityClient) {
    client.connect_to(1).await;
    every_key(client).await;
    changes(client).await;
    secrets(client).await;
    cordon(client).await;
}

/// Compares each key's name, type and flags. Its value depends on the machine, or is compared by another scenario.
async fn every_key(client: &mut ParityClient) {
    let request = describe_configs(BROKER, &[]).with_include_synonyms(false);
    let mut described = client.call_unrecorded(4, &request).await;
    for config in &mut described.results[0].configs {
        config.value = None;
        config.config_source = 0;
    }
    client.record_response::<DescribeConfigsRequest>("every key", 4, &described);
}

async fn changes(client: &mut ParityClient) {
    let changeable = [
        ("max.connections.per.ip", "5000"),
        ("max.connections", "6000"),
        ("producer.id.expiration.ms", "7000000"),
        ("log.cleaner.threads", "2"),
        ("log.cleaner.backoff.ms", "8000"),
        ("log.cleaner.io.max.bytes.per.second", "9000000"),
        ("num.io.threads", "6"),
        ("num.replica.fetchers", "2"),
    ];
    for (scope, resource) in [("cluster", CLUSTER), ("broker", BROKER)] {
        for (key, value) in changeable {
            let request = incremental_alter_configs(resource, &[(SET, key, Some(value))]).with_validate_only(true);
            client.record_latest(&format!("{scope}: {key}"), request).await;
        }
        for (key, value) in [
            ("max.connections.per.ip", "many"),
            ("max.connections.per.ip.overrides", "host"),
            ("log.cleaner.threads", "-1"),
            ("sasl.kerberos.service.name", "kafka"),
            ("ssl.keystore.location", "/absent"),
            ("auto.create.topics.enable", "false"),
            ("log.retention.hours", "1"),
            ("made.up", "1"),
        ] {
            let request = incremental_alter_configs(resource, &[(SET, key, Some(value))]).with_validate_only(true);
            client.record_latest(&format!("{scope}: {key}={value}"), request).await;
        }
    }
    let keys = ["num.io.threads", "max.connections.per.ip"];
    let edits = [(SET, keys[0], Some("6")), (SET, keys[1], Some("5000"))];
    client.record_latest("set", incremental_alter_configs(BROKER, &edits)).await;
    record_once_applied(client, "described", BROKER, &keys, "6").await;
}

async fn secrets(client: &mut ParityClient) {
    let keys = ["num.io.threads", "made.up", "listener.name.plaintext.ssl.key.password"];
    let edits = [(SET, keys[0], Some("7")), (SET, keys[1], Some("1")), (SET, keys[2], Some("secret"))];
    client.record_latest("set secrets", incremental_alter_configs(BROKER, &edits)).await;
    record_once_applied(client, "secrets", BROKER, &keys, "7").await;
    client.record_latest("clear", alter_configs(BROKER, &[])).await;
}

async fn cordon(client: &mut ParityClient) {
    let set = |resource, value| incremental_alter_configs(resource, &[(SET, "cordoned.log.dirs", Some(value))]);
    let directories = DescribeLogDirsRequest::default().with_topics(Some(Vec::new()));
    let on_broker_1 = || create_topics(vec![new_topic("cordoned", &[&[1, 2]], &[])]).with_validate_only(true);
    let on_every_broker = create_topics(vec![new_topic("cordoned", &[], &[])]).with_validate_only(true);
    client.record_latest("cordon every broker", set(CLUSTER, "*")).await;
    client.record_latest("cordon an unknown directory", set(BROKER, "/absent")).await;
    client.record_latest("cordon", set(BROKER, "*")).await;
    client.retry_until(5, &directories, |response| response.results[0].is_cordoned).await;
    client.record_latest("cordoned directories", directories).await;
    client.retry_until(7, &on_every_broker, |response| response.topics[0].error_code != 0).await;
    client.record_latest("too few brokers", on_every_broker.clone()).await;
    client.record_latest("assigned to it", on_broker_1()).await;
    client.record_latest("uncordon", alter_configs(BROKER, &[])).await;
    client.retry_until(7, &on_every_broker, |response| response.topics[0].error_code == 0).await;
}
