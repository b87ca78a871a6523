//! Kafka's settings that are not in our table, so that its files start a node and a misspelling still stands out.

/// Why a node cannot start with `key` set, if it cannot.
pub(crate) fn refusal(key: &str) -> Option<&'static str> {
    match key {
        "zookeeper.connect" => Some(
            "Floodmark has a metadata quorum of its own and does not use ZooKeeper; \
             remove this line, and list the nodes in controller.quorum.voters if there is more than one",
        ),
        "authorizer.class.name" => Some("Floodmark has no ACLs, so every client would be allowed everything"),
        "create.topic.policy.class.name" | "alter.config.policy.class.name" | "config.providers" => {
            Some("Floodmark cannot load Java plugins")
        }
        _ => None,
    }
}

pub(crate) fn is_kafka_setting(key: &str) -> bool {
    names().any(|name| name == key)
}

/// Whether `key` belongs to a part of Kafka that has no counterpart here.
pub(crate) fn is_in_kafka_family(key: &str) -> bool {
    FAMILIES.split_whitespace().any(|prefix| key.starts_with(prefix))
}

pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    NAMES.split_whitespace()
}

const FAMILIES: &str = "
    add.partitions.to.txn. alter.log.dirs. controller.quorum. controller.quota. delegation.token. errors.deadletterqueue.
    group.consumer. group.coordinator. group.share. group.streams. kafka.metrics. listener.name. log.cleaner.
    log.remote. metadata.log. metadata.max. metrics. quota.window. remote. replication.quota. sasl. share.
    socket.connection.setup. ssl. transaction. transactional. zookeeper.
";

const NAMES: &str = "
    allow.everyone.if.no.acl.found background.threads client.quota.callback.class
    connection.failed.authentication.delay.ms connections.max.reauth.ms controller.socket.timeout.ms cordoned.log.dirs
    delete.records.purgatory.purge.interval.requests early.start.listeners fetch.purgatory.purge.interval.requests
    follower.fetch.last.tiered.offset.enable initial.broker.registration.timeout.ms inter.broker.protocol.version
    leader.imbalance.per.broker.percentage log.dir.failure.timeout.ms
    log.flush.offset.checkpoint.interval.ms log.flush.scheduler.interval.ms
    log.flush.start.offset.checkpoint.interval.ms log.initial.task.delay.ms log.message.format.version
    log.roll.jitter.hours max.connection.creation.rate max.connections max.connections.per.ip
    max.connections.per.ip.overrides metric.reporters num.io.threads num.network.threads
    num.recovery.threads.per.data.dir num.replica.alter.log.dirs.threads num.replica.fetchers offsets.load.buffer.size
    offsets.topic.compression.codec
    principal.builder.class producer.purgatory.purge.interval.requests queued.max.request.bytes queued.max.requests
    replica.fetch.backoff.ms replica.fetch.min.bytes replica.fetch.wait.max.ms
    replica.socket.receive.buffer.bytes replica.socket.timeout.ms request.timeout.ms security.providers
    socket.listen.backlog.size socket.receive.buffer.bytes socket.send.buffer.bytes super.users telemetry.max.bytes
";
