//! What Floodmark does about the settings that only Kafka has. Knowing them lets a file written for Kafka start a node,
//! while a misspelt key is still noticed.

use crate::table::NO_EFFECT_SETTINGS;

/// Returns the reason why this setting must be refused, if there is one.
pub(crate) fn unsupported_reason(key: &str, value: &str) -> Option<&'static str> {
    match key {
        _ if value.is_empty() => None,
        "remote.log.storage.system.enable" if !value.eq_ignore_ascii_case("false") => Some(
            "Floodmark has no tiered storage, and would keep all data on local disks and only for as long as \
             log.retention.* says; check those settings and the disks' size, and remove this line",
        ),
        "alter.config.policy.class.name" | "client.quota.callback.class" | "create.topic.policy.class.name" => {
            Some("Floodmark cannot load Java plugins")
        }
        _ => None,
    }
}

pub(crate) fn is_kafka_setting(key: &str) -> bool {
    setting_names().any(|name| name == key)
}

/// Whether `key` belongs to a part of Kafka that has no counterpart here.
pub(crate) fn is_in_kafka_family(key: &str) -> bool {
    FAMILY_PREFIXES.split_whitespace().any(|prefix| key.starts_with(prefix))
}

pub(crate) fn setting_names() -> impl Iterator<Item = &'static str> {
    NO_EFFECT_SETTINGS.iter().map(|setting| setting.name).chain(UNLISTED_NAMES.split_whitespace())
}

/// The prefixes that [`is_in_kafka_family`] recognizes. Kafka's internal settings and its plugins' have these.
const FAMILY_PREFIXES: &str = "
    controller.performance. controller.quorum. group.consumer. group.coordinator. group.share. group.streams. internal.
    kafka.metrics. listener.name. log.cleaner. metrics. remote. rlmm. rsm. share. transaction. unstable. zookeeper.
";

/// Further keys that have no effect, and that Kafka's DescribeConfigs does not list: internal settings, those of older
/// releases and of clients, and those that name files for the scripts in Kafka's container images.
const UNLISTED_NAMES: &str = "
    inter.broker.protocol.version leader.imbalance.per.broker.percentage
    log.message.format.version producer.id.expiration.check.interval.ms sasl.mechanism
    sasl.oauthbearer.header.urlencode security.protocol server.max.startup.time.ms ssl.key.credentials
    ssl.keystore.credentials ssl.keystore.filename ssl.truststore.credentials ssl.truststore.filename
    unclean.leader.election.interval.ms
";
