//! Every setting: its name, type and range, default, and meaning. `docs/settings.md` is generated from this.

use crate::SettingKind::{Bool, Int, IntUpTo, List, ListOf, Long, MirrorSource, OneOf, Ratio, Replicas, Short, Text};
use crate::{Overridable, Setting, Support, default_min_isr, default_replication_factor};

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
    ($all:ident; $(#[doc = $doc:literal] $id:ident: $name:literal, $kind:expr $(, $default:expr)? $(=> $support:ident)?;)*) => {
        $(#[doc = $doc] pub const $id: Setting = setting!($name, $kind, [$($default)?], [$($support)?], $doc);)*
        pub const $all: &[Setting] = &[$($id),*];
    };
}

macro_rules! overridable_settings {
    ($all:ident; $(
        #[doc = $doc:literal]
        $id:ident: $name:literal $(from $node:literal $(or $coarse:ident * $factor:literal)*)?,
        $kind:expr, $default:expr $(=> $support:ident)?;
    )*) => {
        $(#[doc = $doc] pub const $id: Overridable = Overridable {
            setting: setting!($name, $kind, [$default], [$($support)?], $doc),
            node_name: [$(Some($node),)? None][0],
            coarser_units: &[$($((&$coarse, $factor)),*)?],
        };)*
        pub const $all: &[Overridable] = &[$($id),*];
    };
}

mod limits;
mod security;

pub use limits::*;
pub use security::*;

const NEVER: &str = "9223372036854775807";
pub const RACK_AWARE_SELECTOR: &str = "org.apache.kafka.common.replica.RackAwareReplicaSelector";
const MIB: i32 = 1 << 20;

node_settings! {
    NODE_SETTINGS;
    /// This node's id. A broker without one is given one above reserved.broker.max.id, and keeps it.
    NODE_ID: "node.id", Int(-1), "-1";
    /// Another name for node.id.
    BROKER_ID: "broker.id", Int(-1), "-1";
    /// Generated ids start above this.
    RESERVED_BROKER_MAX_ID: "reserved.broker.max.id", Int(0), "1000";
    /// Whether a broker without an id is given one.
    BROKER_ID_GENERATION_ENABLE: "broker.id.generation.enable", Bool, "true";
    /// The id that a new cluster is given. A node refuses the data or the quorum of any other. If unset: a random one.
    CLUSTER_ID: "cluster.id", Text;
    /// This broker's rack. A new partition's replicas are spread over as many racks as possible.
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
    /// Each listener's security protocol, as NAME:PROTOCOL. One that is named after its protocol needs no entry.
    LISTENER_PROTOCOLS: "listener.security.protocol.map", List;
    /// The listeners for quorum and controller traffic. If unset: the one named CONTROLLER.
    CONTROLLER_LISTENER_NAMES: "controller.listener.names", List;
    /// The listener that followers fetch from. If unset: the one named after the next setting, or else the first.
    INTER_BROKER_LISTENER_NAME: "inter.broker.listener.name", Text;
    /// Another way to choose that listener, for one that is named after its protocol.
    INTER_BROKER_PROTOCOL: "security.inter.broker.protocol", Text, "PLAINTEXT";
    /// Where metrics, probes and the console are served, as HOST:PORT, or off. If unset: 127.0.0.1, at the first listener's port less 1000.
    HTTP_LISTENER: "http.listener", Text;
    /// The address at which a browser finds this node's console, for the links in the others'. If unset: its listener's.
    HTTP_ADVERTISED_URL: "http.advertised.url", Text;
    /// The listener whose TLS and logins HTTP takes over. If unset: the first that asks who its clients are, or else the first.
    HTTP_SECURITY_LISTENER: "http.security.listener.name", Text;
    /// The names by which HTTP may be reached, beside IP addresses, localhost, the machine's name and the advertised ones.
    HTTP_ALLOWED_HOSTS: "http.allowed.hosts", List;
    /// Whether the console's pages are refused to other machines, which then get only the probes and the metrics.
    HTTP_CONSOLE_LOCAL_ONLY: "http.console.local.only", Bool, "false";
    /// text, or json for one object on each line.
    LOGGING_FORMAT: "logging.format", OneOf(&["text", "json"]), "text";
    /// The directories that hold partitions, each new one in that which has the fewest. If unset: log.dir.
    LOG_DIRS: "log.dirs", List;
    /// The directory that holds partitions.
    LOG_DIR: "log.dir", List, "floodmark-data/node";
    /// The directory that holds the quorum's files. If unset: the first of log.dirs.
    METADATA_LOG_DIR: "metadata.log.dir", Text;
    /// How much the quorum's log grows before a snapshot replaces it. A large one first waits three session timeouts.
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
    LEADER_IMBALANCE_CHECK_INTERVAL_SECONDS: "leader.imbalance.check.interval.seconds", Int(1), "30";
    /// How long a follower may stay behind before it leaves the ISR. If unset, it leaves sooner while two others stay.
    REPLICA_LAG_TIME_MAX_MS: "replica.lag.time.max.ms", Long(1), "30000";
    /// The most that a follower fetches from one partition at a time, unless a single batch is larger.
    REPLICA_FETCH_MAX_BYTES: "replica.fetch.max.bytes", Int(0), "1048576";
    /// The size at which a reply to a follower takes no further partition.
    REPLICA_FETCH_RESPONSE_MAX_BYTES: "replica.fetch.response.max.bytes", Int(0), "10485760";
    /// How often high watermarks and recovery points are saved.
    CHECKPOINT_INTERVAL_MS: "replica.high.watermark.checkpoint.interval.ms", Long(1), "5000";
    /// With Kafka's RackAwareReplicaSelector, a consumer is sent to an in-sync replica in its client.rack.
    REPLICA_SELECTOR: "replica.selector.class", OneOf(&[RACK_AWARE_SELECTOR]);
    /// How often segments are checked against retention.ms and retention.bytes.
    RETENTION_CHECK_INTERVAL_MS: "log.retention.check.interval.ms", Long(1), "300000";
    /// Whether this broker compacts.
    CLEANER_ENABLE: "log.cleaner.enable", Bool, "true";
    /// The pause after a look at the logs that has found none to compact.
    CLEANER_BACKOFF_MS: "log.cleaner.backoff.ms", Long(0), "15000";
    /// The most memory for the keys of one compaction. A log with more of them takes several.
    CLEANER_BUFFER_BYTES: "log.cleaner.dedupe.buffer.size", Long(1024), "134217728";
    /// Whether asking for a missing topic's metadata creates it.
    AUTO_CREATE_TOPICS_ENABLE: "auto.create.topics.enable", Bool, "true";
    /// Whether topics may be deleted.
    DELETE_TOPIC_ENABLE: "delete.topic.enable", Bool, "true";
    /// The partition count of a topic created without one.
    NUM_PARTITIONS: "num.partitions", Int(1), "1";
    /// The replication factor of a topic created without one. If unset, a cluster of fewer than three brokers uses them all.
    DEFAULT_REPLICATION_FACTOR: "default.replication.factor", IntUpTo(1, 32767), "3";
    /// How long a partition remembers an idempotent producer that has stopped writing.
    PRODUCER_ID_EXPIRATION_MS: "producer.id.expiration.ms", Int(1), "86400000";
    /// The partition count of __consumer_offsets, when it is created.
    OFFSETS_TOPIC_PARTITIONS: "offsets.topic.num.partitions", Int(1), "50";
    /// The replication factor of __consumer_offsets. If unset, the topic starts smaller in a smaller cluster, and grows with it.
    OFFSETS_TOPIC_REPLICATION_FACTOR: "offsets.topic.replication.factor", Short(1), "3";
    /// The segment.bytes of __consumer_offsets. Its segments roll at 8 MiB at most, so that it loads quickly.
    OFFSETS_TOPIC_SEGMENT_BYTES: "offsets.topic.segment.bytes", Int(MIB), "104857600";
    /// How long an offset commit waits for replication.
    OFFSETS_COMMIT_TIMEOUT_MS: "offsets.commit.timeout.ms", Int(1), "5000";
    /// How long an offset is kept once its group is empty, or no longer reads its topic.
    OFFSETS_RETENTION_MINUTES: "offsets.retention.minutes", Int(1), "10080";
    /// How often expired offsets, and groups left with none, are deleted.
    OFFSETS_RETENTION_CHECK_INTERVAL_MS: "offsets.retention.check.interval.ms", Long(1), "600000";
    /// The most metadata that one committed offset may carry.
    OFFSET_METADATA_MAX_BYTES: "offset.metadata.max.bytes", Int(0), "4096";
    /// How long an empty group waits for more members before its first rebalance.
    GROUP_INITIAL_REBALANCE_DELAY_MS: "group.initial.rebalance.delay.ms", Int(0), "3000";
    /// The shortest session timeout that a member may ask for.
    GROUP_MIN_SESSION_TIMEOUT_MS: "group.min.session.timeout.ms", Int(0), "6000";
    /// The longest session timeout that a member may ask for.
    GROUP_MAX_SESSION_TIMEOUT_MS: "group.max.session.timeout.ms", Int(0), "1800000";
    /// The most members in one classic group.
    GROUP_MAX_SIZE: "group.max.size", Int(1), "2147483647";
    /// The most members in one group of the consumer protocol.
    CONSUMER_GROUP_MAX_SIZE: "group.consumer.max.size", Int(1), "2147483647";
    /// The assignors that members may ask for. The first is the default.
    CONSUMER_ASSIGNORS: "group.consumer.assignors", ListOf(&["uniform", "range"]), "uniform,range";
    /// Which ways a group with members may change between the classic and the consumer protocol.
    CONSUMER_MIGRATION_POLICY: "group.consumer.migration.policy",
        OneOf(&["bidirectional", "upgrade", "downgrade", "disabled"]), "bidirectional";
    /// The least that a group's consumer.session.timeout.ms may be set to.
    CONSUMER_MIN_SESSION_TIMEOUT_MS: "group.consumer.min.session.timeout.ms", Int(1), "45000";
    /// The most that a group's consumer.session.timeout.ms may be set to.
    CONSUMER_MAX_SESSION_TIMEOUT_MS: "group.consumer.max.session.timeout.ms", Int(1), "60000";
    /// The least that a group's consumer.heartbeat.interval.ms may be set to.
    CONSUMER_MIN_HEARTBEAT_INTERVAL_MS: "group.consumer.min.heartbeat.interval.ms", Int(1), "5000";
    /// The most that a group's consumer.heartbeat.interval.ms may be set to.
    CONSUMER_MAX_HEARTBEAT_INTERVAL_MS: "group.consumer.max.heartbeat.interval.ms", Int(1), "15000";
    /// The partition count of __transaction_state, when it is created.
    TRANSACTION_TOPIC_PARTITIONS: "transaction.state.log.num.partitions", Int(1), "50";
    /// The replication factor of __transaction_state. If unset, the topic starts smaller in a smaller cluster, and grows with it.
    TRANSACTION_TOPIC_REPLICATION_FACTOR: "transaction.state.log.replication.factor", Short(1), "3";
    /// The min.insync.replicas of __transaction_state. If unset, it is 1 until the topic has three replicas.
    TRANSACTION_TOPIC_MIN_ISR: "transaction.state.log.min.isr", Int(1), "2";
    /// The segment.bytes of __transaction_state. Its segments roll at 8 MiB at most, so that it loads quickly.
    TRANSACTION_TOPIC_SEGMENT_BYTES: "transaction.state.log.segment.bytes", Int(MIB), "104857600";
    /// The longest transaction.timeout.ms that a producer may ask for.
    TRANSACTION_MAX_TIMEOUT_MS: "transaction.max.timeout.ms", Int(1), "900000";
    /// How long a transactional id is remembered after its last transaction.
    TRANSACTIONAL_ID_EXPIRATION_MS: "transactional.id.expiration.ms", Int(1), "604800000";
    /// The default of segment.ms, in hours.
    LOG_ROLL_HOURS: "log.roll.hours", Int(1), "168";
    /// The default of retention.ms, in minutes.
    LOG_RETENTION_MINUTES: "log.retention.minutes", Int(-1);
    /// The default of retention.ms, in hours.
    LOG_RETENTION_HOURS: "log.retention.hours", Int(-1), "168";
}

overridable_settings! {
    TOPIC_SETTINGS;
    /// delete drops old segments, compact keeps the last record of each key, and both may be given.
    CLEANUP_POLICY: "cleanup.policy" from "log.cleanup.policy", ListOf(&["compact", "delete"]), "delete";
    /// The level at which the broker compresses with gzip.
    GZIP_LEVEL: "compression.gzip.level" from "compression.gzip.level", IntUpTo(-1, 9), "-1";
    /// The level for lz4.
    LZ4_LEVEL: "compression.lz4.level" from "compression.lz4.level", IntUpTo(1, 17), "9" => NoEffect;
    /// The codec to store with. A batch that arrives in another is compressed anew.
    COMPRESSION_TYPE: "compression.type" from "compression.type",
        OneOf(&["uncompressed", "zstd", "lz4", "snappy", "gzip", "producer"]), "producer";
    /// The level at which the broker compresses with zstd.
    ZSTD_LEVEL: "compression.zstd.level" from "compression.zstd.level", IntUpTo(-131072, 22), "3";
    /// How long a tombstone is kept after its first compaction. It also waits until every replica has compacted it.
    DELETE_RETENTION_MS: "delete.retention.ms" from "log.cleaner.delete.retention.ms", Long(0), "86400000";
    /// Whether share groups may use the topic for dead letters.
    DEAD_LETTERS_ENABLE: "errors.deadletterqueue.group.enable", Bool, "false" => NoEffect;
    /// How long a deleted segment stays on disk.
    FILE_DELETE_DELAY_MS: "file.delete.delay.ms" from "log.segment.delete.delay.ms", Long(0), "60000" => NoEffect;
    /// Set by floodmark mirror: the id of the topic that this is a read-only copy of, and later the word promoted.
    MIRROR_SOURCE: "floodmark.mirror.source", MirrorSource, "";
    /// Set by floodmark mirror: whether this copy has been so far behind that it may keep keys which its source deleted.
    MIRROR_MISSED_TOMBSTONES: "floodmark.mirror.missed.tombstones", Bool, "false";
    /// Set by the cluster: the replication factor that the topic grows to as brokers join.
    REPLICATION_GOAL: "floodmark.replication.goal", IntUpTo(1, 32767), "1";
    /// The write that makes this many unsynced records waits for a sync, even with acks=1 or write.caching.
    FLUSH_MESSAGES: "flush.messages" from "log.flush.interval.messages", Long(1), NEVER;
    /// How long a record waits for its sync to begin. That is never much over five seconds, whatever is set.
    FLUSH_MS: "flush.ms" from "log.flush.interval.ms", Long(0), NEVER;
    /// The replicas that catch up at follower.replication.throttled.rate, as PARTITION:BROKER, or * for all.
    FOLLOWER_THROTTLED_REPLICAS: "follower.replication.throttled.replicas", Replicas, "";
    /// How many bytes of log lie between index entries.
    INDEX_INTERVAL_BYTES: "index.interval.bytes" from "log.index.interval.bytes", Int(0), "4096";
    /// The replicas that, when they lead, keep to leader.replication.throttled.rate. The form is the same.
    LEADER_THROTTLED_REPLICAS: "leader.replication.throttled.replicas", Replicas, "";
    /// The local part of retention.bytes under tiered storage.
    LOCAL_RETENTION_BYTES: "local.retention.bytes" from "log.local.retention.bytes", Long(-2), "-2" => NoEffect;
    /// The local part of retention.ms under tiered storage.
    LOCAL_RETENTION_MS: "local.retention.ms" from "log.local.retention.ms", Long(-2), "-2" => NoEffect;
    /// The longest that a record waits for compaction.
    MAX_COMPACTION_LAG_MS: "max.compaction.lag.ms" from "log.cleaner.max.compaction.lag.ms", Long(1), NEVER;
    /// The largest record in a compressed batch. Kafka's default is 2 GiB.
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
    MIN_CLEANABLE_RATIO: "min.cleanable.dirty.ratio" from "log.cleaner.min.cleanable.ratio", Ratio, "0.5";
    /// The shortest that a record waits for compaction.
    MIN_COMPACTION_LAG_MS: "min.compaction.lag.ms" from "log.cleaner.min.compaction.lag.ms", Long(0), "0";
    /// With fewer replicas than this in the ISR, acks=all is refused and the high watermark stands still. If unset, it is 1 for fewer than three replicas.
    MIN_INSYNC_REPLICAS: "min.insync.replicas" from "min.insync.replicas", Int(1), "2";
    /// Whether segments are allocated ahead.
    PREALLOCATE: "preallocate" from "log.preallocate", Bool, "false" => NoEffect;
    /// How much may wait to be copied to tiered storage.
    REMOTE_COPY_LAG_BYTES: "remote.copy.lag.bytes" from "log.remote.copy.lag.bytes", Long(-1), "-1" => NoEffect;
    /// How long a segment waits to be copied to tiered storage.
    REMOTE_COPY_LAG_MS: "remote.copy.lag.ms" from "log.remote.copy.lag.ms", Long(-1), "0" => NoEffect;
    /// Whether tiered storage is read-only.
    REMOTE_COPY_DISABLE: "remote.log.copy.disable", Bool, "false" => NoEffect;
    /// Whether turning tiered storage off deletes what it holds.
    REMOTE_DELETE_ON_DISABLE: "remote.log.delete.on.disable", Bool, "false" => NoEffect;
    /// Whether tiered storage is used.
    REMOTE_STORAGE_ENABLE: "remote.storage.enable", Bool, "false" => DefaultOnly;
    /// The size down to which a partition's oldest segments are deleted. A negative value means no limit.
    RETENTION_BYTES: "retention.bytes" from "log.retention.bytes", Long(i64::MIN), "-1";
    /// How old a segment's newest record must be for it to be deleted. -1 means never.
    RETENTION_MS: "retention.ms" from "log.retention.ms" or LOG_RETENTION_MINUTES * 60_000
        or LOG_RETENTION_HOURS * 3_600_000, Long(-1), "604800000";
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
    /// Whether a record is acknowledged and shown before the ISR has synced it, so that a power cut can lose it.
    WRITE_CACHING: "write.caching" from "log.write.caching", Bool, "false";
}

overridable_settings! {
    GROUP_SETTINGS;
    /// How often a member of the consumer protocol is told to send a heartbeat.
    CONSUMER_HEARTBEAT_INTERVAL_MS: "consumer.heartbeat.interval.ms" from "group.consumer.heartbeat.interval.ms",
        Int(1), "5000";
    /// How long such a member may be silent before it is removed.
    CONSUMER_SESSION_TIMEOUT_MS: "consumer.session.timeout.ms" from "group.consumer.session.timeout.ms", Int(1), "45000";
}

overridable_settings! {
    RATE_SETTINGS;
    /// The bytes a second that a broker fetches for its throttled replicas outside the ISR.
    FOLLOWER_THROTTLED_RATE: "follower.replication.throttled.rate" from "follower.replication.throttled.rate", Long(0), NEVER;
    /// The bytes a second that a broker's throttled leaders send to replicas outside the ISR.
    LEADER_THROTTLED_RATE: "leader.replication.throttled.rate" from "leader.replication.throttled.rate", Long(0), NEVER;
    /// The bytes a second that a broker copies between its own directories.
    LOG_DIR_MOVE_RATE: "replica.alter.log.dirs.io.max.bytes.per.second" from "replica.alter.log.dirs.io.max.bytes.per.second",
        Long(0), NEVER;
}

/// DescribeConfigs shows these as unset, since Kafka has no default under these names.
pub fn shown_default(name: &str, setting: &Setting) -> Option<&'static str> {
    let unset = ["log.flush.interval.ms", "log.retention.ms", "log.roll.jitter.ms", "log.roll.ms", "node.id"];
    setting.default.filter(|_| !unset.contains(&name))
}

/// The default that DescribeConfigs shows for a broker, in a cluster of this many brokers.
pub fn shown_default_in_cluster(name: &str, setting: &Setting, brokers: usize) -> Option<String> {
    let factors = [DEFAULT_REPLICATION_FACTOR, OFFSETS_TOPIC_REPLICATION_FACTOR, TRANSACTION_TOPIC_REPLICATION_FACTOR];
    let minimums = [MIN_INSYNC_REPLICAS.setting, TRANSACTION_TOPIC_MIN_ISR];
    let replicas = default_replication_factor(brokers);
    if factors.iter().any(|factor| factor.name == name) {
        Some(replicas.to_string())
    } else if minimums.iter().any(|minimum| minimum.name == name) {
        Some(default_min_isr(replicas).to_string())
    } else {
        shown_default(name, setting).map(str::to_owned)
    }
}

/// Every name that a node's file may use, with the setting behind it.
pub fn node_names() -> impl Iterator<Item = (&'static str, &'static Setting)> {
    let defaults = TOPIC_SETTINGS
        .iter()
        .chain(GROUP_SETTINGS)
        .chain(RATE_SETTINGS)
        .filter_map(|each| Some((each.node_name?, &each.setting)));
    let own = [NODE_SETTINGS, LIMIT_SETTINGS, ACCESS_SETTINGS, CHANNEL_SETTINGS].into_iter().flatten();
    own.map(|setting| (setting.name, setting)).chain(defaults)
}
