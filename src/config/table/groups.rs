//! The settings of the group coordinator, and those that a single group can override.

use super::MIB;
use crate::SettingKind::{Bool, Int, IntUpTo, List, ListOf, Long, OneOf, Short, Text};
use crate::{Overridable, Setting, Support};

node_settings! {
    GROUP_COORDINATOR_SETTINGS;
    /// The partition count of __consumer_offsets, when it is created.
    OFFSETS_TOPIC_PARTITIONS: "offsets.topic.num.partitions", Int(1), "50";
    /// The replication factor of __consumer_offsets. If unset, the topic starts with fewer replicas in a cluster of
    /// fewer than three brokers, and gains more as brokers join.
    OFFSETS_TOPIC_REPLICATION_FACTOR: "offsets.topic.replication.factor", Short(1), "3";
    /// The segment.bytes of __consumer_offsets. Its segments roll at 8 MiB at most, so that it loads quickly.
    OFFSETS_TOPIC_SEGMENT_BYTES: "offsets.topic.segment.bytes", Int(MIB), "104857600";
    /// How long an offset commit waits for replication.
    OFFSETS_COMMIT_TIMEOUT_MS: "offsets.commit.timeout.ms", Int(1), "5000";
    /// How long a committed offset is kept after its group becomes empty or stops subscribing to its topic.
    OFFSETS_RETENTION_MINUTES: "offsets.retention.minutes", Int(1), "10080";
    /// How often expired offsets, and groups that have no offsets left, are deleted.
    OFFSETS_RETENTION_CHECK_INTERVAL_MS: "offsets.retention.check.interval.ms", Long(1), "600000";
    /// The maximum size of the metadata string of one committed offset.
    OFFSET_METADATA_MAX_BYTES: "offset.metadata.max.bytes", Int(0), "4096";
    /// How long an empty group waits for more members before its first rebalance.
    GROUP_INITIAL_REBALANCE_DELAY_MS: "group.initial.rebalance.delay.ms", Int(0), "3000";
    /// The shortest session timeout that a member may ask for.
    GROUP_MIN_SESSION_TIMEOUT_MS: "group.min.session.timeout.ms", Int(0), "6000";
    /// The longest session timeout that a member may ask for.
    GROUP_MAX_SESSION_TIMEOUT_MS: "group.max.session.timeout.ms", Int(0), "1800000";
    /// The maximum number of members in one classic group.
    GROUP_MAX_SIZE: "group.max.size", Int(1), "2147483647";
    /// The maximum number of members in one group that uses the consumer protocol.
    CONSUMER_GROUP_MAX_SIZE: "group.consumer.max.size", Int(1), "2147483647";
    /// The assignors that members may ask for. The first is the default.
    CONSUMER_ASSIGNORS: "group.consumer.assignors", ListOf(&["uniform", "range"]), "uniform,range";
    /// In which directions a group that has members may be converted between the classic and the consumer protocol.
    CONSUMER_MIGRATION_POLICY: "group.consumer.migration.policy",
        OneOf(&["bidirectional", "upgrade", "downgrade", "disabled"]), "bidirectional";
    /// The minimum value allowed for a group's consumer.session.timeout.ms.
    CONSUMER_MIN_SESSION_TIMEOUT_MS: "group.consumer.min.session.timeout.ms", Int(1), "45000";
    /// The maximum value allowed for a group's consumer.session.timeout.ms.
    CONSUMER_MAX_SESSION_TIMEOUT_MS: "group.consumer.max.session.timeout.ms", Int(1), "60000";
    /// The minimum value allowed for a group's consumer.heartbeat.interval.ms.
    CONSUMER_MIN_HEARTBEAT_INTERVAL_MS: "group.consumer.min.heartbeat.interval.ms", Int(1), "5000";
    /// The maximum value allowed for a group's consumer.heartbeat.interval.ms.
    CONSUMER_MAX_HEARTBEAT_INTERVAL_MS: "group.consumer.max.heartbeat.interval.ms", Int(1), "15000";
    /// The maximum number of members in one streams group.
    STREAMS_GROUP_MAX_SIZE: "group.streams.max.size", Int(1), "2147483647";
    /// The task assignors that streams groups may use. There is one.
    STREAMS_ASSIGNORS: "group.streams.assignors", ListOf(&["sticky"]), "sticky";
    /// The minimum value allowed for a group's streams.session.timeout.ms.
    STREAMS_MIN_SESSION_TIMEOUT_MS: "group.streams.min.session.timeout.ms", Int(1), "45000";
    /// The maximum value allowed for a group's streams.session.timeout.ms.
    STREAMS_MAX_SESSION_TIMEOUT_MS: "group.streams.max.session.timeout.ms", Int(1), "60000";
    /// The minimum value allowed for a group's streams.heartbeat.interval.ms.
    STREAMS_MIN_HEARTBEAT_INTERVAL_MS: "group.streams.min.heartbeat.interval.ms", Int(1), "5000";
    /// The maximum value allowed for a group's streams.heartbeat.interval.ms.
    STREAMS_MAX_HEARTBEAT_INTERVAL_MS: "group.streams.max.heartbeat.interval.ms", Int(1), "15000";
    /// The minimum value allowed for a group's streams.assignment.interval.ms.
    STREAMS_MIN_ASSIGNMENT_INTERVAL_MS: "group.streams.min.assignment.interval.ms", Int(0), "0";
    /// The maximum value allowed for a group's streams.assignment.interval.ms.
    STREAMS_MAX_ASSIGNMENT_INTERVAL_MS: "group.streams.max.assignment.interval.ms", Int(0), "15000";
    /// The maximum value allowed for a group's streams.num.standby.replicas.
    STREAMS_MAX_STANDBY_REPLICAS: "group.streams.max.standby.replicas", Int(0), "2";
    /// The maximum value allowed for a group's streams.num.warmup.replicas.
    STREAMS_MAX_WARMUP_REPLICAS: "group.streams.max.warmup.replicas", Int(0), "20";
    /// The minimum value allowed for a group's streams.task.offset.interval.ms.
    STREAMS_MIN_TASK_OFFSET_INTERVAL_MS: "group.streams.min.task.offset.interval.ms", Int(1), "15000";
    /// The maximum number of members in one share group.
    SHARE_GROUP_MAX_SIZE: "group.share.max.size", IntUpTo(1, 1000), "200";
    /// The maximum number of share sessions on one broker. A share consumer has one on each broker that it reads from.
    SHARE_MAX_SESSIONS: "group.share.max.share.sessions", Int(1), "2000";
    /// The assignors that share groups may use. There is one.
    SHARE_ASSIGNORS: "group.share.assignors", ListOf(&["simple"]), "simple";
    /// The minimum value allowed for a group's share.session.timeout.ms.
    SHARE_MIN_SESSION_TIMEOUT_MS: "group.share.min.session.timeout.ms", Int(1), "45000";
    /// The maximum value allowed for a group's share.session.timeout.ms.
    SHARE_MAX_SESSION_TIMEOUT_MS: "group.share.max.session.timeout.ms", Int(1), "60000";
    /// The minimum value allowed for a group's share.heartbeat.interval.ms.
    SHARE_MIN_HEARTBEAT_INTERVAL_MS: "group.share.min.heartbeat.interval.ms", Int(1), "5000";
    /// The maximum value allowed for a group's share.heartbeat.interval.ms.
    SHARE_MAX_HEARTBEAT_INTERVAL_MS: "group.share.max.heartbeat.interval.ms", Int(1), "15000";
    /// The minimum value allowed for a group's share.record.lock.duration.ms.
    SHARE_MIN_LOCK_DURATION_MS: "group.share.min.record.lock.duration.ms", Int(1), "15000";
    /// The maximum value allowed for a group's share.record.lock.duration.ms.
    SHARE_MAX_LOCK_DURATION_MS: "group.share.max.record.lock.duration.ms", Int(1), "60000";
    /// The minimum value allowed for a group's share.delivery.count.limit.
    SHARE_MIN_DELIVERY_LIMIT: "group.share.min.delivery.count.limit", Int(1), "2";
    /// The maximum value allowed for a group's share.delivery.count.limit.
    SHARE_MAX_DELIVERY_LIMIT: "group.share.max.delivery.count.limit", Int(1), "10";
    /// The minimum value allowed for a group's share.partition.max.record.locks.
    SHARE_MIN_RECORD_LOCKS: "group.share.min.partition.max.record.locks", Int(1), "100";
    /// The maximum value allowed for a group's share.partition.max.record.locks.
    SHARE_MAX_RECORD_LOCKS: "group.share.max.partition.max.record.locks", Int(1), "4000";
    /// What the name of a share group's dead-letter topic must begin with.
    DEAD_LETTER_PREFIX: "errors.deadletterqueue.topic.name.prefix", Text, "dlq.";
    /// Whether a dead-letter topic that does not exist is created, if whoever has named it may create it.
    DEAD_LETTER_AUTO_CREATE: "errors.deadletterqueue.auto.create.topics.enable", Bool, "false";
}

overridable_settings! {
    GROUP_SETTINGS;
    /// How often a member of the consumer protocol is told to send a heartbeat.
    CONSUMER_HEARTBEAT_INTERVAL_MS: "consumer.heartbeat.interval.ms" from "group.consumer.heartbeat.interval.ms",
        Int(1), "5000";
    /// How long a member of the consumer protocol may be silent before it is removed from its group.
    CONSUMER_SESSION_TIMEOUT_MS: "consumer.session.timeout.ms" from "group.consumer.session.timeout.ms",
        Int(1), "45000";
    /// How often a member of a streams group is told to send a heartbeat.
    STREAMS_HEARTBEAT_INTERVAL_MS: "streams.heartbeat.interval.ms" from "group.streams.heartbeat.interval.ms",
        Int(1), "5000";
    /// How long a member of a streams group may be silent before it is removed from its group.
    STREAMS_SESSION_TIMEOUT_MS: "streams.session.timeout.ms" from "group.streams.session.timeout.ms", Int(1), "45000";
    /// How long an empty streams group waits for more members before it assigns tasks.
    STREAMS_INITIAL_REBALANCE_DELAY_MS: "streams.initial.rebalance.delay.ms"
        from "group.streams.initial.rebalance.delay.ms", Int(0), "3000";
    /// The shortest time between two assignments of a streams group.
    STREAMS_ASSIGNMENT_INTERVAL_MS: "streams.assignment.interval.ms" from "group.streams.assignment.interval.ms",
        Int(0), "1000";
    /// The task assignor of a streams group. There is one.
    STREAMS_ASSIGNOR_NAME: "streams.assignor.name", OneOf(&["sticky"]), "sticky";
    /// How many standby copies each task with state has, each in a different process of the application.
    STREAMS_STANDBY_REPLICAS: "streams.num.standby.replicas" from "group.streams.num.standby.replicas", Int(0), "0";
    /// The keys of client tags, such as a zone, in whose values the copies of a task should differ.
    STREAMS_RACK_AWARE_TAGS: "streams.rack.aware.assignment.tags" from "group.streams.rack.aware.assignment.tags",
        List, "";
    /// How often a member of a streams group is told to report how much state it has for each task.
    STREAMS_TASK_OFFSET_INTERVAL_MS: "streams.task.offset.interval.ms" from "group.streams.task.offset.interval.ms",
        Int(1), "60000";
    /// The lag, in records, within which a member of a streams group is told to count a task's state as caught up.
    STREAMS_ACCEPTABLE_RECOVERY_LAG: "streams.acceptable.recovery.lag" from "group.streams.acceptable.recovery.lag",
        Long(0), "10000";
    /// As in Kafka 4.4, no warm-up tasks are assigned.
    STREAMS_WARMUP_REPLICAS: "streams.num.warmup.replicas" from "group.streams.num.warmup.replicas",
        Int(0), "2" => NoEffect;
    /// The assignor always runs within a heartbeat.
    STREAMS_ASSIGNOR_OFFLOAD: "streams.assignor.offload.enable" from "group.streams.assignor.offload.enable",
        Bool, "true" => NoEffect;
    /// How often a member of a share group is told to send a heartbeat.
    SHARE_HEARTBEAT_INTERVAL_MS: "share.heartbeat.interval.ms" from "group.share.heartbeat.interval.ms", Int(1), "5000";
    /// How long a member of a share group may be silent before it is removed from its group.
    SHARE_SESSION_TIMEOUT_MS: "share.session.timeout.ms" from "group.share.session.timeout.ms", Int(1), "45000";
    /// A share group's partitions are assigned as soon as its members or topics change.
    SHARE_ASSIGNMENT_INTERVAL_MS: "share.assignment.interval.ms" from "group.share.assignment.interval.ms",
        Int(0), "1000" => NoEffect;
    /// The assignor always runs within a heartbeat.
    SHARE_ASSIGNOR_OFFLOAD: "share.assignor.offload.enable" from "group.share.assignor.offload.enable",
        Bool, "true" => NoEffect;
    /// How long a share consumer holds a record, unless it renews its lock. The record is then delivered again.
    SHARE_LOCK_DURATION_MS: "share.record.lock.duration.ms" from "group.share.record.lock.duration.ms", Int(1), "30000";
    /// How often a record is delivered before it is given up, or becomes a dead letter.
    SHARE_DELIVERY_LIMIT: "share.delivery.count.limit" from "group.share.delivery.count.limit", IntUpTo(1, 32767), "5";
    /// How many of a partition's records may be in flight. Without order by key or back-off, they must also lie within
    /// this many offsets of the oldest unfinished record.
    SHARE_RECORD_LOCKS: "share.partition.max.record.locks" from "group.share.partition.max.record.locks",
        IntUpTo(1, 10_000), "2000";
    /// Where a share group starts in a topic that is new to it: latest, earliest, or by_duration: followed by an age in
    /// the form of ISO 8601, such as by_duration:PT1H.
    SHARE_AUTO_OFFSET_RESET: "share.auto.offset.reset", Text, "latest";
    /// With read_committed, a share group gets only the records of committed transactions, and those outside any.
    SHARE_ISOLATION_LEVEL: "share.isolation.level", OneOf(&["read_committed", "read_uncommitted"]), "read_uncommitted";
    /// Whether a share consumer may renew its lock on a record.
    SHARE_RENEWAL_ENABLE: "share.renew.acknowledge.enable", Bool, "true";
    /// The topic to which a share group's rejected and exhausted records are written.
    DEAD_LETTER_TOPIC: "errors.deadletterqueue.topic.name", Text, "";
    /// Whether a dead letter carries its record, and not only the record's position.
    DEAD_LETTER_COPIES_RECORD: "errors.deadletterqueue.copy.record.enable", Bool, "false";
    /// Set by the cluster: the address and the principal of whoever last changed the group's dead-letter settings.
    /// Dead letters are written with that principal's permissions.
    DEAD_LETTER_OWNER: "floodmark.dead.letters.owner", Text, "";
    /// With key, a share group has at most one record of each key in flight, and gets those of a key in offset order.
    SHARE_ORDERING: "floodmark.share.ordering", OneOf(&["none", "key"]), "none";
    /// How long a released or timed-out record waits before its second delivery. The wait doubles with each further
    /// delivery, and varies at random by a fifth. With 0, there is no wait.
    SHARE_BACKOFF_MS: "floodmark.share.backoff.ms", Int(0), "0";
    /// The wait at which floodmark.share.backoff.ms stops doubling.
    SHARE_BACKOFF_MAX_MS: "floodmark.share.backoff.max.ms", Int(1), "60000";
    /// With order by key or back-off, how many of a partition's records may be waiting before later ones are held up.
    SHARE_MAX_WAITING: "floodmark.share.max.waiting.records", IntUpTo(1, 50_000), "10000";
}
