//! Which of a node's settings can be changed while it runs (KIP-226), and for which nodes.

use crate::providers::has_reference;
use crate::setting::suggestion;
use crate::table::*;
use crate::unknown::check_unknown_key;
use crate::values::scope_name_splits;
use crate::{ConfigError, Property, Setting, SettingKind, kafka_only};

/// How a node's setting can be changed, as in the "Update Mode" of Kafka's documentation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum UpdateMode {
    /// Only by a restart.
    ReadOnly,
    PerBroker,
    /// For one broker, or as the default of all brokers.
    ClusterWide,
}

/// The settings with [`UpdateMode::ClusterWide`], besides the defaults of topics and the throttles.
const CLUSTER_WIDE: &str = "
    background.threads config.providers errors.deadletterqueue.auto.create.topics.enable
    errors.deadletterqueue.topic.name.prefix follower.fetch.last.tiered.offset.enable
    group.consumer.assignment.interval.ms group.coordinator.cached.buffer.max.bytes group.share.assignment.interval.ms
    group.share.assignor.offload.enable
    group.consumer.assignor.offload.enable group.streams.assignment.interval.ms group.streams.assignor.offload.enable
    log.cleaner.backoff.ms log.cleaner.dedupe.buffer.size
    log.cleaner.io.buffer.load.factor log.cleaner.io.buffer.size log.cleaner.io.max.bytes.per.second log.cleaner.threads
    log.retention.check.interval.ms max.connection.creation.rate max.connections max.connections.per.ip
    max.connections.per.ip.overrides metric.reporters num.io.threads num.network.threads
    num.recovery.threads.per.data.dir num.replica.fetchers producer.id.expiration.ms remote.fetch.max.wait.ms
    remote.list.offsets.request.timeout.ms remote.log.index.file.cache.total.size.bytes
    remote.log.manager.copier.thread.pool.size remote.log.manager.copy.max.bytes.per.second
    remote.log.manager.expiration.thread.pool.size remote.log.manager.fetch.max.bytes.per.second
    remote.log.manager.follower.thread.pool.size remote.log.reader.threads share.coordinator.cached.buffer.max.bytes
    transaction.partition.verification.enable
";

/// The settings with [`UpdateMode::PerBroker`].
const PER_BROKER: &str = "
    cordoned.log.dirs listener.security.protocol.map listeners principal.builder.class sasl.enabled.mechanisms
    sasl.jaas.config sasl.kerberos.kinit.cmd sasl.kerberos.min.time.before.relogin
    sasl.kerberos.principal.to.local.rules sasl.kerberos.service.name sasl.kerberos.ticket.renew.jitter
    sasl.kerberos.ticket.renew.window.factor sasl.login.refresh.buffer.seconds sasl.login.refresh.min.period.seconds
    sasl.login.refresh.window.factor sasl.login.refresh.window.jitter sasl.mechanism.inter.broker.protocol
    ssl.cipher.suites ssl.client.auth ssl.enabled.protocols ssl.endpoint.identification.algorithm
    ssl.engine.factory.class ssl.key.password ssl.keymanager.algorithm ssl.keystore.certificate.chain ssl.keystore.key
    ssl.keystore.location ssl.keystore.password ssl.keystore.type ssl.protocol ssl.provider
    ssl.secure.random.implementation ssl.trustmanager.algorithm ssl.truststore.certificates ssl.truststore.location
    ssl.truststore.password ssl.truststore.type
";

/// The update mode of the setting that a node's file calls `name`.
pub fn update_mode(name: &str) -> UpdateMode {
    let is_in = |names: &str| names.split_whitespace().any(|listed| listed == name);
    let mut overridable = TOPIC_SETTINGS.iter().chain(RATE_SETTINGS);
    if is_in(CLUSTER_WIDE) || overridable.any(|setting| setting.node_name == Some(name)) {
        UpdateMode::ClusterWide
    } else if is_in(PER_BROKER) {
        UpdateMode::PerBroker
    } else {
        UpdateMode::ReadOnly
    }
}

/// Finds the setting that a node's key refers to, and its name without any listener's prefix.
pub fn find_node_setting(key: &str) -> Option<(&'static str, &'static Setting)> {
    scope_name_splits(key).find_map(|(_, name)| all_node_names().find(|(known, _)| *known == name))
}

/// Finds the setting for a key that is to be set at run time, for one broker or else for all of them. As in Kafka, a key
/// that is in no table can be set too.
pub(crate) fn find_changeable(key: &str, is_for_one_broker: bool) -> Result<&'static Setting, ConfigError> {
    let Some((name, setting)) = find_node_setting(key) else { return Ok(&UNKNOWN_SETTING) };
    let has_prefix = name != key;
    let is_store = name.starts_with("ssl.key") || name.starts_with("ssl.trust");
    let problem = match update_mode(name) {
        UpdateMode::ClusterWide if is_for_one_broker && must_be_the_same_everywhere(name) => {
            "can be set only for the whole cluster".to_owned()
        }
        UpdateMode::ClusterWide => return Ok(setting),
        UpdateMode::ReadOnly if !has_prefix => {
            let changeable =
                all_node_names().map(|(name, _)| name).filter(|name| update_mode(name) != UpdateMode::ReadOnly);
            let hint = finer_unit_of(name)
                .map_or_else(|| suggestion(name, changeable), |finer| format!("; set {finer} instead"));
            format!("cannot be changed at run time{hint}")
        }
        _ if !is_for_one_broker => "can be set only for one broker at a time".to_owned(),
        _ if is_store && !has_prefix && !name.ends_with(".algorithm") => {
            format!("can be changed only for one listener, as listener.name.NAME.{name}")
        }
        _ => return Ok(setting),
    };
    Err(ConfigError(format!("{key} {problem}")))
}

/// Whether all of a partition's replicas must agree on the default that is called `name`.
fn must_be_the_same_everywhere(name: &str) -> bool {
    [MIN_INSYNC_REPLICAS.setting.name, UNCLEAN_ELECTION.setting.name].contains(&name)
}

/// For a setting such as `log.retention.hours`, the one in milliseconds that can be changed.
fn finer_unit_of(name: &str) -> Option<&'static str> {
    TOPIC_SETTINGS.iter().find(|setting| setting.coarser_units.iter().any(|(coarse, _)| coarse.name == name))?.node_name
}

/// Fails if a node could store this value but not honour it, and ignoring it could lose data or open access.
pub fn check_can_be_honoured(key: &str, value: &str) -> Result<(), ConfigError> {
    let property = Property { key: key.to_owned(), value: value.trim().to_owned(), origin: "Cannot set".to_owned() };
    if key == CONFIG_PROVIDERS.name || has_reference(value) {
        // Whoever may change settings could otherwise read any of the node's files and variables.
        return Err(property.error("config providers are used only for the settings that a node starts with"));
    }
    match find_node_setting(key) {
        Some((name, _)) if update_mode(name) == UpdateMode::ReadOnly && name == key => Ok(()),
        Some((name, setting)) => {
            let is_plugin = matches!(setting.kind, SettingKind::Class(_)) || name.ends_with("manager.algorithm");
            let problem = kafka_only::unsupported_reason(name, value).map(str::to_owned);
            let problem = problem.or_else(|| setting.check(value).err().filter(|_| is_plugin));
            problem.map_or(Ok(()), |problem| Err(property.error(problem)))
        }
        None => check_unknown_key(&property).map(drop),
    }
}
