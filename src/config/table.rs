//! Every setting: its name, type and range, default, and meaning. `docs/configuration.md` is checked against this.

use crate::Kind::{Bool, Int, List, ListOf, Long, OneOf, Ratio, Short, Text};
use crate::{Setting, Support, TopicSetting};

macro_rules! setting {
    ($name:literal, $kind:expr, [$($default:expr)?], [$($support:ident)?], $doc:literal) => {
        Setting {
            name: $name,
            kind: $kind,
            default: [$(Some($default),)? None][0],
            support: [$(Support::$support,)? Support::Full][0],
            doc: $doc.trim_ascii(),
        }
    };
}

macro_rules! node_settings {
    ($(#[doc = $doc:literal] $id:ident: $name:literal, $kind:expr $(, $default:expr)? $(=> $support:ident)?;)*) => {
        $(#[doc = $doc] pub const $id: Setting = setting!($name, $kind, [$($default)?], [$($support)?], $doc);)*
        pub const NODE_SETTINGS: &[Setting] = &[$($id),*];
    };
}

macro_rules! topic_settings {
    ($(
        #[doc = $doc:literal]
        $id:ident: $name:literal $(from $node:literal $(or $coarse:ident * $factor:literal)*)?,
        $kind:expr, $default:expr $(=> $support:ident)?;
    )*) => {
        $(#[doc = $doc] pub const $id: TopicSetting = TopicSetting {
            setting: setting!($name, $kind, [$default], [$($support)?], $doc),
            node_name: [$(Some($node),)? None][0],
            coarser: &[$($((&$coarse, $factor)),*)?],
        };)*
        pub const TOPIC_SETTINGS: &[TopicSetting] = &[$($id),*];
    };
}

const NEVER: &str = "9223372036854775807";
const MIB: i32 = 1 << 20;

node_settings! {
    /// This node's id. A broker without one is given one above reserved.broker.max.id, and keeps it.
    NODE_ID: "node.id", Int(-1), "-1";
    /// Another name for node.id.
    BROKER_ID: "broker.id", Int(-1), "-1";
    /// Generated ids start above this.
    RESERVED_BROKER_MAX_ID: "reserved.broker.max.id", Int(0), "1000";
    /// Whether a broker without an id is given one.
    BROKER_ID_GENERATION_ENABLE: "broker.id.generation.enable", Bool, "true";
    /// The rack that Metadata reports for this broker. Placement does not consider it.
    BROKER_RACK: "broker.rack", Text;
    /// broker, controller, or both. If unset: both for a founder of the quorum, and otherwise broker.
    PROCESS_ROLES: "process.roles", ListOf(&["broker", "controller"]);
    /// The founders of the quorum, as ID@HOST:PORT. With neither this nor the next, the node is its own quorum.
    QUORUM_VOTERS: "controller.quorum.voters", List;
    /// The founders of the quorum, as HOST:PORT.
    QUORUM_BOOTSTRAP_SERVERS: "controller.quorum.bootstrap.servers", List;
    /// Where to listen, as NAME://HOST:PORT. An empty host means every interface.
    LISTENERS: "listeners", List, "PLAINTEXT://:9092";
    /// The addresses that clients and other nodes are given, where they differ from listeners.
    ADVERTISED_LISTENERS: "advertised.listeners", List;
    /// Each listener's security protocol, as NAME:PROTOCOL. Every listener in use must be PLAINTEXT.
    LISTENER_PROTOCOLS: "listener.security.protocol.map", List;
    /// The listeners for quorum and controller traffic. If unset: the one named CONTROLLER.
    CONTROLLER_LISTENER_NAMES: "controller.listener.names", List;
    /// The listener that followers fetch from. If unset: the one named PLAINTEXT, or else the first.
    INTER_BROKER_LISTENER_NAME: "inter.broker.listener.name", Text;
    /// The security protocol between brokers.
    INTER_BROKER_PROTOCOL: "security.inter.broker.protocol", Text, "PLAINTEXT" => DefaultOnly;
    /// The directories that hold partitions. If unset: log.dir.
    LOG_DIRS: "log.dirs", List;
    /// The directory that holds partitions.
    LOG_DIR: "log.dir", List, "floodmark-data/node";
    /// The directory that holds the quorum's files. If unset: the first of log.dirs.
    METADATA_LOG_DIR: "metadata.log.dir", Text;
    /// How much the quorum's log grows before a snapshot replaces it.
    SNAPSHOT_BYTES: "metadata.log.max.record.bytes.between.snapshots", Long(1), "2097152";
    /// How long a broker may be silent before it is fenced. Every other timer of failure detection scales with it.
    BROKER_SESSION_TIMEOUT_MS: "broker.session.timeout.ms", Int(100), "1000";
    /// The time between a node's heartbeats. If unset: a tenth of the session timeout, and 200 at most.
    BROKER_HEARTBEAT_INTERVAL_MS: "broker.heartbeat.interval.ms", Int(1);
    /// Whether a stopping broker first has its leaderships moved.
    CONTROLLED_SHUTDOWN_ENABLE: "controlled.shutdown.enable", Bool, "true";
    /// Whether leadership returns by itself to the first replica of each partition.
    AUTO_LEADER_REBALANCE_ENABLE: "auto.leader.rebalance.enable", Bool, "true";
    /// How long a broker must have been steady before leadership returns to it. Kafka's default is 300.
    LEADER_RETURN_SECONDS: "leader.imbalance.check.interval.seconds", Int(1), "30";
    /// How long a follower may stay behind before it leaves the ISR. If unset, it leaves sooner while two others stay.
    REPLICA_LAG_TIME_MAX_MS: "replica.lag.time.max.ms", Long(1), "30000";
    /// The most that a follower fetches from one partition at a time, unless a single batch is larger.
    REPLICA_FETCH_MAX_BYTES: "replica.fetch.max.bytes", Int(0), "1048576";
    /// The size at which a reply to a follower takes no further partition.
    REPLICA_FETCH_RESPONSE_MAX_BYTES: "replica.fetch.response.max.bytes", Int(0), "10485760";
    /// How often high watermarks and recovery points are saved.
    CHECKPOINT_INTERVAL_MS: "replica.high.watermark.checkpoint.interval.ms", Long(1), "5000";
    /// Whether asking for a missing topic's metadata creates it.
    AUTO_CREATE_TOPICS_ENABLE: "auto.create.topics.enable", Bool, "true";
    /// Whether topics may be deleted.
    DELETE_TOPIC_ENABLE: "delete.topic.enable", Bool, "true";
    /// The partition count of a topic created without one.
    NUM_PARTITIONS: "num.partitions", Int(1), "1";
    /// The replication factor of a topic created without one.
    DEFAULT_REPLICATION_FACTOR: "default.replication.factor", Short(1), "1";
    /// The largest request. A larger one closes its connection.
    SOCKET_REQUEST_MAX_BYTES: "socket.request.max.bytes", Int(1), "104857600";
    /// How long a client's connection may be idle. A negative value means for ever.
    CONNECTIONS_MAX_IDLE_MS: "connections.max.idle.ms", Long(-1), "600000";
    /// The most that one Fetch returns, unless a single batch is larger.
    FETCH_MAX_BYTES: "fetch.max.bytes", Int(1024), "57671680";
    /// How many incremental fetch sessions are kept.
    FETCH_SESSION_SLOTS: "max.incremental.fetch.session.cache.slots", Int(0), "1000";
    /// The most partitions in one page of DescribeTopicPartitions.
    PARTITION_PAGE_LIMIT: "max.request.partition.size.limit", Int(1), "2000";
    /// How long a partition remembers an idempotent producer that has stopped writing.
    PRODUCER_ID_EXPIRATION_MS: "producer.id.expiration.ms", Int(1), "86400000";
    /// The partition count of __consumer_offsets, when it is created.
    OFFSETS_TOPIC_PARTITIONS: "offsets.topic.num.partitions", Int(1), "50";
    /// The replication factor of __consumer_offsets. It is 1 on a node that has no controller listener and no quorum.
    OFFSETS_TOPIC_REPLICATION_FACTOR: "offsets.topic.replication.factor", Short(1), "3";
    /// The segment size of __consumer_offsets.
    OFFSETS_TOPIC_SEGMENT_BYTES: "offsets.topic.segment.bytes", Int(MIB), "104857600";
    /// How long an offset commit waits for replication.
    OFFSETS_COMMIT_TIMEOUT_MS: "offsets.commit.timeout.ms", Int(1), "5000";
    /// The most metadata that one committed offset may carry.
    OFFSET_METADATA_MAX_BYTES: "offset.metadata.max.bytes", Int(0), "4096";
    /// How long an empty group waits for more members before its first rebalance.
    GROUP_INITIAL_REBALANCE_DELAY_MS: "group.initial.rebalance.delay.ms", Int(0), "3000";
    /// The shortest session timeout that a member may ask for.
    GROUP_MIN_SESSION_TIMEOUT_MS: "group.min.session.timeout.ms", Int(0), "6000";
    /// The longest session timeout that a member may ask for.
    GROUP_MAX_SESSION_TIMEOUT_MS: "group.max.session.timeout.ms", Int(0), "1800000";
    /// The most members in one group.
    GROUP_MAX_SIZE: "group.max.size", Int(1), "2147483647";
    /// The default of segment.ms, in hours.
    LOG_ROLL_HOURS: "log.roll.hours", Int(1), "168";
    /// The default of retention.ms, in minutes.
    LOG_RETENTION_MINUTES: "log.retention.minutes", Int(-1) => NoEffect;
    /// The default of retention.ms, in hours.
    LOG_RETENTION_HOURS: "log.retention.hours", Int(-1), "168" => NoEffect;
}

topic_settings! {
    /// With compact, records must have keys. Nothing is deleted or compacted.
    CLEANUP_POLICY: "cleanup.policy" from "log.cleanup.policy", ListOf(&["compact", "delete"]), "delete" => NoEffect;
    /// The level for gzip.
    GZIP_LEVEL: "compression.gzip.level" from "compression.gzip.level", Int(-1), "-1" => NoEffect;
    /// The level for lz4.
    LZ4_LEVEL: "compression.lz4.level" from "compression.lz4.level", Int(1), "9" => NoEffect;
    /// The codec to store with. Batches keep the producer's.
    COMPRESSION_TYPE: "compression.type" from "compression.type",
        OneOf(&["uncompressed", "zstd", "lz4", "snappy", "gzip", "producer"]), "producer" => NoEffect;
    /// The level for zstd.
    ZSTD_LEVEL: "compression.zstd.level" from "compression.zstd.level", Int(-131072), "3" => NoEffect;
    /// How long tombstones are kept.
    DELETE_RETENTION_MS: "delete.retention.ms" from "log.cleaner.delete.retention.ms", Long(0), "86400000" => NoEffect;
    /// How long a deleted segment stays on disk.
    FILE_DELETE_DELAY_MS: "file.delete.delay.ms" from "log.segment.delete.delay.ms", Long(0), "60000" => NoEffect;
    /// How many records may be written between syncs. With 1, a record is synced before it is acknowledged or shown.
    FLUSH_MESSAGES: "flush.messages" from "log.flush.interval.messages", Long(1), NEVER;
    /// How long a record waits for its sync to begin. That is never much over five seconds, whatever is set.
    FLUSH_MS: "flush.ms" from "log.flush.interval.ms", Long(0), NEVER;
    /// The followers to throttle.
    FOLLOWER_THROTTLED_REPLICAS: "follower.replication.throttled.replicas", List, "" => NoEffect;
    /// How many bytes of log lie between index entries.
    INDEX_INTERVAL_BYTES: "index.interval.bytes" from "log.index.interval.bytes", Int(0), "4096";
    /// The leaders to throttle.
    LEADER_THROTTLED_REPLICAS: "leader.replication.throttled.replicas", List, "" => NoEffect;
    /// The local part of retention.bytes under tiered storage.
    LOCAL_RETENTION_BYTES: "local.retention.bytes" from "log.local.retention.bytes", Long(-2), "-2" => NoEffect;
    /// The local part of retention.ms under tiered storage.
    LOCAL_RETENTION_MS: "local.retention.ms" from "log.local.retention.ms", Long(-2), "-2" => NoEffect;
    /// The longest that a record waits for compaction.
    MAX_COMPACTION_LAG_MS: "max.compaction.lag.ms" from "log.cleaner.max.compaction.lag.ms", Long(1), NEVER => NoEffect;
    /// The most that one batch may decompress to. Kafka's default is 2 GiB.
    MAX_DECOMPRESSED_BYTES: "max.decompressed.message.bytes" from "max.decompressed.message.bytes", Int(1), "134217728";
    /// The largest batch, after compression.
    MAX_MESSAGE_BYTES: "max.message.bytes" from "message.max.bytes", Int(0), "1048588";
    /// How far ahead of the broker's clock a record's timestamp may be.
    TIMESTAMP_AFTER_MAX_MS: "message.timestamp.after.max.ms" from "log.message.timestamp.after.max.ms", Long(0), "3600000";
    /// How far behind the broker's clock a record's timestamp may be.
    TIMESTAMP_BEFORE_MAX_MS: "message.timestamp.before.max.ms" from "log.message.timestamp.before.max.ms", Long(0), NEVER;
    /// Whether records keep the producer's timestamp or get the broker's.
    TIMESTAMP_TYPE: "message.timestamp.type" from "log.message.timestamp.type",
        OneOf(&["CreateTime", "LogAppendTime"]), "CreateTime";
    /// The uncompacted share of a log at which compaction starts.
    MIN_CLEANABLE_RATIO: "min.cleanable.dirty.ratio" from "log.cleaner.min.cleanable.ratio", Ratio, "0.5" => NoEffect;
    /// The shortest that a record waits for compaction.
    MIN_COMPACTION_LAG_MS: "min.compaction.lag.ms" from "log.cleaner.min.compaction.lag.ms", Long(0), "0" => NoEffect;
    /// With fewer replicas than this in the ISR, acks=all is refused and the high watermark stands still.
    MIN_INSYNC_REPLICAS: "min.insync.replicas" from "min.insync.replicas", Int(1), "1";
    /// Whether segments are allocated ahead.
    PREALLOCATE: "preallocate" from "log.preallocate", Bool, "false" => NoEffect;
    /// Whether tiered storage is used.
    REMOTE_STORAGE_ENABLE: "remote.storage.enable", Bool, "false" => DefaultOnly;
    /// How much of a partition is kept.
    RETENTION_BYTES: "retention.bytes" from "log.retention.bytes", Long(i64::MIN), "-1" => NoEffect;
    /// How long records are kept.
    RETENTION_MS: "retention.ms" from "log.retention.ms" or LOG_RETENTION_MINUTES * 60_000
        or LOG_RETENTION_HOURS * 3_600_000, Long(-1), "604800000" => NoEffect;
    /// The size at which a segment is rolled.
    SEGMENT_BYTES: "segment.bytes" from "log.segment.bytes", Int(MIB), "1073741824";
    /// The size of index at which a segment is rolled.
    SEGMENT_INDEX_BYTES: "segment.index.bytes" from "log.index.size.max.bytes", Int(4), "10485760";
    /// A random amount taken off segment.ms.
    SEGMENT_JITTER_MS: "segment.jitter.ms" from "log.roll.jitter.ms", Long(0), "0" => NoEffect;
    /// The age at which a segment is rolled.
    SEGMENT_MS: "segment.ms" from "log.roll.ms" or LOG_ROLL_HOURS * 3_600_000, Long(1), "604800000";
    /// Whether the best live replica is elected when none is known to hold every committed record.
    UNCLEAN_ELECTION: "unclean.leader.election.enable" from "unclean.leader.election.enable", Bool, "false";
}

/// Every name that a node's file may use, with the setting behind it.
pub fn node_names() -> impl Iterator<Item = (&'static str, &'static Setting)> {
    let topic_defaults = TOPIC_SETTINGS.iter().filter_map(|topic| Some((topic.node_name?, &topic.setting)));
    NODE_SETTINGS.iter().map(|setting| (setting.name, setting)).chain(topic_defaults)
}
