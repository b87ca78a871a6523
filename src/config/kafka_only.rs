//! The settings that Kafka has and Floodmark does not. Knowing them lets a file written for Kafka start a node, while a
//! misspelt key is still noticed.

/// Returns the reason why a node must refuse to start with this setting, if there is one.
pub(crate) fn unsupported_reason(key: &str, value: &str) -> Option<&'static str> {
    match key {
        _ if value.is_empty() || is_built_in_class(value) => None,
        "zookeeper.connect" => Some(
            "Floodmark has a metadata quorum of its own and does not use ZooKeeper; \
             remove this line, and list the nodes in controller.quorum.voters if there is more than one",
        ),
        "remote.log.storage.system.enable" if !value.eq_ignore_ascii_case("false") => Some(
            "Floodmark has no tiered storage, and would keep all data on local disks and only for as long as \
             log.retention.* says; check those settings and the disks' size, and remove this line",
        ),
        "ssl.keymanager.algorithm" | "ssl.trustmanager.algorithm" if !is_standard_certificate_algorithm(value) => {
            Some("Floodmark checks certificates only as PKIX does")
        }
        _ if PLUGIN_SETTINGS.split_whitespace().any(|plugin| plugin == key) => {
            Some("Floodmark cannot load Java plugins")
        }
        _ => None,
    }
}

fn is_standard_certificate_algorithm(value: &str) -> bool {
    ["PKIX", "SunPKIX", "SunX509", "NewSunX509", "X509", "X.509"].iter().any(|name| name.eq_ignore_ascii_case(value))
}

/// Whether `value` names one of Kafka's built-in plugin classes whose behaviour Floodmark already has.
pub(crate) fn is_built_in_class(value: &str) -> bool {
    let class = value.strip_prefix("org.apache.kafka.").and_then(|path| path.rsplit('.').next());
    class.is_some_and(|class| BUILT_IN_CLASSES.split_whitespace().any(|known| known == class))
}

pub(crate) fn is_kafka_setting(key: &str) -> bool {
    setting_names().any(|name| name == key)
}

/// Whether `key` belongs to a part of Kafka that has no counterpart here.
pub(crate) fn is_in_kafka_family(key: &str) -> bool {
    FAMILY_PREFIXES.split_whitespace().any(|prefix| key.starts_with(prefix))
}

pub(crate) fn setting_names() -> impl Iterator<Item = &'static str> {
    NAMES.split_whitespace().chain(SECURITY_NAMES.split_whitespace())
}

/// The settings that name a Java class to load.
const PLUGIN_SETTINGS: &str = "
    alter.config.policy.class.name client.quota.callback.class config.providers create.topic.policy.class.name
    principal.builder.class sasl.client.callback.handler.class sasl.login.callback.handler.class sasl.login.class
    sasl.oauthbearer.jwt.retriever.class sasl.oauthbearer.jwt.validator.class sasl.server.callback.handler.class
    ssl.engine.factory.class
";

const BUILT_IN_CLASSES: &str = "
    BrokerJwtValidator ClientCredentialsJwtRetriever DefaultJwtRetriever DefaultJwtValidator DefaultKafkaPrincipalBuilder
    DefaultSslEngineFactory FileJwtRetriever OAuthBearerLoginCallbackHandler OAuthBearerValidatorCallbackHandler
";

/// The prefixes that [`is_in_kafka_family`] recognizes.
const FAMILY_PREFIXES: &str = "
    add.partitions.to.txn. alter.log.dirs. controller.quorum. delegation.token. errors.deadletterqueue.
    group.consumer. group.coordinator. group.share. group.streams. kafka.metrics. listener.name. log.cleaner.
    log.remote. metadata.log. metadata.max. metrics. remote. replication.quota. share.
    socket.connection.setup. transaction. transactional. zookeeper.
";

/// Settings that are accepted and have no effect.
const NAMES: &str = "
    background.threads controller.socket.timeout.ms cordoned.log.dirs delete.records.purgatory.purge.interval.requests
    early.start.listeners fetch.purgatory.purge.interval.requests follower.fetch.last.tiered.offset.enable
    initial.broker.registration.timeout.ms inter.broker.protocol.version leader.imbalance.per.broker.percentage
    log.dir.failure.timeout.ms log.flush.offset.checkpoint.interval.ms log.flush.scheduler.interval.ms
    log.flush.start.offset.checkpoint.interval.ms log.initial.task.delay.ms log.message.format.version
    log.roll.jitter.hours metric.reporters num.io.threads num.network.threads num.recovery.threads.per.data.dir
    num.replica.alter.log.dirs.threads offsets.load.buffer.size offsets.topic.compression.codec
    producer.purgatory.purge.interval.requests queued.max.requests replica.fetch.backoff.ms replica.fetch.min.bytes
    replica.fetch.wait.max.ms replica.socket.receive.buffer.bytes replica.socket.timeout.ms request.timeout.ms
    security.providers socket.listen.backlog.size socket.receive.buffer.bytes socket.send.buffer.bytes
    telemetry.max.bytes
";

/// Security settings that are accepted and have no effect. Each is listed in full, since a node refuses any security
/// setting that it does not know. Ignoring these grants no access: they tune Java, Kerberos or a client's login, or
/// name files for the scripts in Kafka's container images.
const SECURITY_NAMES: &str = "
    sasl.kerberos.kinit.cmd sasl.kerberos.min.time.before.relogin sasl.kerberos.principal.to.local.rules
    sasl.kerberos.service.name sasl.kerberos.ticket.renew.jitter sasl.kerberos.ticket.renew.window.factor
    sasl.login.connect.timeout.ms sasl.login.read.timeout.ms sasl.login.refresh.buffer.seconds
    sasl.login.refresh.min.period.seconds sasl.login.refresh.window.factor sasl.login.refresh.window.jitter
    sasl.login.retry.backoff.max.ms sasl.login.retry.backoff.ms sasl.mechanism sasl.oauthbearer.assertion.algorithm
    sasl.oauthbearer.assertion.claim.aud sasl.oauthbearer.assertion.claim.exp.seconds
    sasl.oauthbearer.assertion.claim.iss sasl.oauthbearer.assertion.claim.jti.include
    sasl.oauthbearer.assertion.claim.nbf.seconds sasl.oauthbearer.assertion.claim.sub sasl.oauthbearer.assertion.file
    sasl.oauthbearer.assertion.private.key.file sasl.oauthbearer.assertion.private.key.passphrase
    sasl.oauthbearer.assertion.template.file sasl.oauthbearer.header.urlencode
    sasl.oauthbearer.jwks.endpoint.retry.backoff.max.ms sasl.oauthbearer.jwks.endpoint.retry.backoff.ms
    sasl.oauthbearer.scope.claim.name security.protocol ssl.allow.dn.changes ssl.allow.san.changes ssl.key.credentials
    ssl.keymanager.algorithm ssl.keystore.credentials ssl.keystore.filename ssl.protocol ssl.provider
    ssl.secure.random.implementation ssl.trustmanager.algorithm ssl.truststore.credentials ssl.truststore.filename
";
