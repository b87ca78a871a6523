//! Handling keys that are not in the table of settings.
//!
//! Most such keys are ignored, so that a file written for Kafka starts a node. But a key that seems meant to protect
//! data or restrict access stops the node, since nobody reads a warning from a node that appears to work.

use crate::setting::closest_name;
use crate::table::*;
use crate::values::scope_name_splits;
use crate::{ConfigError, Property, kafka_only};

/// The prefixes of keys that control access.
const SECURITY_PREFIXES: &str = "
    ssl. sasl. tls. security. authorizer. acl. acls. super.user allow.everyone. principal. listener.security.
    http.security. http.console. java.security. delegation.token.secret
";

/// The prefixes of keys that control where data is stored and how long it is kept.
const DATA_PREFIXES: &str = "log.retention log.cleanup log.dir offsets.retention";

/// Further settings whose misspelling could lose data or open access.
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

/// How an unknown key is ignored.
pub(crate) enum IgnoredKey {
    /// The key is one of Kafka's, and has no effect in Floodmark.
    WithoutEffect,
    /// The key is not recognized at all.
    WithWarning(String),
}

/// Decides how to ignore an unknown key, or fails if the node must not start with it.
pub(crate) fn check_unknown_key(property: &Property) -> Result<IgnoredKey, ConfigError> {
    let Property { key, value, origin } = property;
    if let Some(problem) = scope_name_splits(key).find_map(|(_, name)| kafka_only::unsupported_reason(name, value)) {
        return Err(property.error(problem));
    }
    if scope_name_splits(key).any(|(_, name)| kafka_only::is_kafka_setting(name)) {
        return Ok(IgnoredKey::WithoutEffect);
    }
    if let Some(node_name) = node_name_of_topic_setting(key) {
        let problem = format!("that is a topic's setting; a node's default for it is {node_name}");
        if is_critical(node_name) {
            return Err(property.error(problem));
        }
        return Ok(IgnoredKey::WithWarning(format!("{origin}: unknown setting {key:?} is ignored: {problem}")));
    }

    let likely_name =
        scope_name_splits(key).find_map(|(_, name)| closest_name(name, known_names().filter(|known| *known != name)));
    let hint = likely_name.map(|name| format!("; did you mean {name}?")).unwrap_or_default();
    let is_meant_to_protect =
        scope_name_splits(key).any(|(_, name)| is_critical(name)) || likely_name.is_some_and(is_critical);
    if is_meant_to_protect && !value.is_empty() {
        let problem = "this setting is unknown, and ignoring it could lose data or open access";
        // Leave the value out of the message, since it might be a secret.
        Err(ConfigError(format!("{origin}: {}: {problem}{hint}", key.escape_debug())))
    } else if likely_name.is_none() && kafka_only::is_in_kafka_family(key) {
        Ok(IgnoredKey::WithoutEffect)
    } else {
        Ok(IgnoredKey::WithWarning(format!("{origin}: unknown setting {key:?} is ignored{hint}")))
    }
}

fn known_names() -> impl Iterator<Item = &'static str> {
    node_names().map(|(name, _)| name).chain(kafka_only::setting_names())
}

fn node_name_of_topic_setting(key: &str) -> Option<&'static str> {
    TOPIC_SETTINGS.iter().find(|overridable| overridable.setting.name == key)?.node_name
}

/// Whether ignoring a key with this name could lose data or open access.
fn is_critical(name: &str) -> bool {
    let name = name.to_ascii_lowercase().replace(['_', '-'], ".");
    let name = name.strip_prefix("kafka.").unwrap_or(&name);
    let mut prefixes = SECURITY_PREFIXES.split_whitespace().chain(DATA_PREFIXES.split_whitespace());
    prefixes.any(|prefix| name.starts_with(prefix)) || CRITICAL_SETTINGS.contains(&name)
}
