//! What becomes of a key that is not in our table.
//!
//! Most such keys are ignored, so that a file written for Kafka starts a node. One that was meant to keep data or to keep
//! people out stops the node instead, since nobody reads a warning from a node that seems to work.

use crate::setting::closest_name;
use crate::table::*;
use crate::values::scope_name_splits;
use crate::{ConfigError, Property, kafka_only};

/// How the keys that decide who gets in begin. The last four are variables of Bitnami's image.
const SECURITY_PREFIXES: &str = "
    ssl. sasl. tls. security. authorizer. acl. acls. super.user allow.everyone. principal. listener.security.
    http.security. http.console. client.users client.passwords certificate.password inter.broker.user
";

/// How the keys that decide where data is and how long it stays begin.
const DATA_PREFIXES: &str = "log.retention log.cleanup log.dir offsets.retention";

/// The settings beside those whose misspelling would cost data or open access.
const CRITICAL_SETTINGS: [&str; 17] = [
    LISTENERS.name,
    INTER_BROKER_LISTENER_NAME.name,
    MAX_REAUTH_MS.name,
    METADATA_LOG_DIR.name,
    QUORUM_VOTERS.name,
    QUORUM_BOOTSTRAP_SERVERS.name,
    DELETE_TOPIC_ENABLE.name,
    DEFAULT_REPLICATION_FACTOR.name,
    OFFSETS_TOPIC_REPLICATION_FACTOR.name,
    TRANSACTION_TOPIC_REPLICATION_FACTOR.name,
    TRANSACTION_TOPIC_MIN_ISR.name,
    "min.insync.replicas",
    "min.isr",
    "replication.factor",
    "log.cleaner.delete.retention.ms",
    "log.cleaner.min.compaction.lag.ms",
    "log.flush.interval.messages",
];

pub(crate) enum IgnoredKey {
    /// It asks for what Floodmark does anyway.
    Silently,
    /// It is Kafka's, and does nothing here.
    WithoutEffect,
    WithWarning(String),
}

/// Fails if a node must not start without knowing `property`.
pub(crate) fn check_unknown_key(property: &Property) -> Result<IgnoredKey, ConfigError> {
    let Property { key, value, origin } = property;
    if let Some(problem) = scope_name_splits(key).find_map(|(_, name)| kafka_only::unsupported_reason(name, value)) {
        return Err(property.error(problem));
    }
    if let Some(name) = key.strip_prefix("cfg.") {
        return Err(property.error(format!(
            "Floodmark is not set up as Bitnami's image is; name each such variable without CFG_, as in KAFKA_{}, \
             and keep the data where KAFKA_LOG_DIRS says",
            name.to_uppercase().replace('.', "_")
        )));
    }
    let is_unset_plugin = value.is_empty()
        && scope_name_splits(key).any(|(_, name)| kafka_only::unsupported_reason(name, "any").is_some());
    if is_unset_plugin || kafka_only::is_built_in_class(value) {
        return Ok(IgnoredKey::Silently);
    }
    if scope_name_splits(key).any(|(_, name)| kafka_only::is_kafka_setting(name)) {
        return Ok(IgnoredKey::WithoutEffect);
    }
    if let Some(node_name) = node_name_of_topic_setting(key).filter(|name| is_critical(name)) {
        return Err(property.error(format!("that is a topic's setting; in a node's file it is {node_name}")));
    }

    let likely =
        scope_name_splits(key).find_map(|(_, name)| closest_name(name, known_names().filter(|known| *known != name)));
    let hint = likely.map(|name| format!("; did you mean {name}?")).unwrap_or_default();
    let is_meant_to_protect =
        scope_name_splits(key).any(|(_, name)| is_critical(name)) || likely.is_some_and(is_critical);
    if is_meant_to_protect && !value.is_empty() {
        let problem = "this setting is unknown, and ignoring it could lose data or open access";
        // The value is left out, since nothing says whether it is a secret.
        Err(ConfigError(format!("{origin}: {}: {problem}{hint}", key.escape_debug())))
    } else if likely.is_none() && kafka_only::is_in_kafka_family(key) {
        Ok(IgnoredKey::WithoutEffect)
    } else {
        Ok(IgnoredKey::WithWarning(format!("{origin}: unknown setting {key:?} is ignored{hint}")))
    }
}

fn known_names() -> impl Iterator<Item = &'static str> {
    node_names().map(|(name, _)| name).chain(kafka_only::setting_names())
}

fn node_name_of_topic_setting(key: &str) -> Option<&'static str> {
    TOPIC_SETTINGS.iter().find(|each| each.setting.name == key)?.node_name
}

fn is_critical(name: &str) -> bool {
    let name = name.to_ascii_lowercase().replace(['_', '-'], ".");
    let name = name.strip_prefix("kafka.").unwrap_or(&name);
    let mut prefixes = SECURITY_PREFIXES.split_whitespace().chain(DATA_PREFIXES.split_whitespace());
    prefixes.any(|prefix| name.starts_with(prefix)) || CRITICAL_SETTINGS.contains(&name)
}
