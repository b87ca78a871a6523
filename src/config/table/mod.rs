//! The table of every setting: its name, type and range, default, and description.
//!
//! The doc comment on each entry is user documentation. `docs/settings.md` is generated from it, and DescribeConfigs
//! and the console show it as plain text.

use crate::SettingKind::{
    Bool, Int, IntUpTo, List, ListOf, Long, MirrorSource, OneOf, PositiveDouble, Ratio, Replicas, Short, Text,
};
use crate::{Overridable, Setting, Support, default_min_isr, default_replication_factor};

/// Builds one [`Setting`]. `[$(x,)? y][0]` evaluates to the optional argument `x` if it was given, and otherwise to
/// `y`.
macro_rules! setting {
    ($name:literal, $kind:expr, [$($default:expr)?], [$($support:ident)?], $($doc:literal)+) => {
        Setting {
            name: $name,
            kind: $kind,
            default: [$(Some($default),)? None][0],
            support: [$(Support::$support,)? Support::Full][0],
            // Each line of a doc comment starts with a space, so the lines join into one paragraph.
            doc: concat!($($doc),+).trim_ascii(),
        }
    };
}

/// Defines a constant for each setting of a node's file, and a list of them all. An entry has the form `CONSTANT:
/// "name", Kind, "default" => Support;`, where the default and the support are optional.
macro_rules! node_settings {
    ($all:ident; $(
        $(#[doc = $doc:literal])+
        $id:ident: $name:literal, $kind:expr $(, $default:expr)? $(=> $support:ident)?;
    )*) => {
        $(
            $(#[doc = $doc])+
            pub const $id: Setting = setting!($name, $kind, [$($default)?], [$($support)?], $($doc)+);
        )*
        pub const $all: &[Setting] = &[$($id),*];
    };
}

/// Like `node_settings!`, for settings that can be overridden at run time. `from "name"` gives the name under which a
/// node's file sets the default, and `or SETTING * factor` gives an alternative in a coarser unit.
macro_rules! overridable_settings {
    ($all:ident; $(
        $(#[doc = $doc:literal])+
        $id:ident: $name:literal $(from $node:literal $(or $coarse:ident * $factor:literal)*)?,
        $kind:expr, $default:expr $(=> $support:ident)?;
    )*) => {
        $($(#[doc = $doc])+ pub const $id: Overridable = Overridable {
            setting: setting!($name, $kind, [$default], [$($support)?], $($doc)+),
            node_name: [$(Some($node),)? None][0],
            coarser_units: &[$($((&$coarse, $factor)),*)?],
        };)*
        pub const $all: &[Overridable] = &[$($id),*];
    };
}

mod groups;
mod limits;
mod no_effect;
mod security;

pub use groups::*;
pub use limits::*;
pub use no_effect::*;
pub use security::*;

/// `i64::MAX`, which Kafka uses as the default for "never" or "no limit".
const NEVER: &str = "9223372036854775807";
pub const RACK_AWARE_SELECTOR: &str = "org.apache.kafka.common.replica.RackAwareReplicaSelector";
const MIB: i32 = 1 << 20;

node_settings! {
    NODE_SETTINGS;
    /// This node's id. If unset, a broker is given an id above reserved.broker.max.id, and keeps it.
    NODE_ID: "node.id", Int(-1), "-1";
    /// Another name for node.id.
    BROKER_ID: "broker.id", Int(-1), "-1";
    /// Generated broker ids start above this number.
    RESERVED_BROKER_MAX_ID: "reserved.broker.max.id", Int(0), "1000";
    /// Whether a broker without an id is given one.
    BROKER_ID_GENERATION_ENABLE: "broker.id.generation.enable", Bool, "true";
    /// The id that a new cluster is given. A node refuses data directories and quorums that belong to any other
    /// cluster. If unset: a random id.
    CLUSTER_ID: "cluster.id", Text;
    /// This broker's rack. A new partition's replicas are spread over as many racks as possible.
    BROKER_RACK: "broker.rack", Text;
    /// The node's roles: broker, controller, or both. If unset: both for an initial voter of the quorum, and otherwise
    /// broker.
    PROCESS_ROLES: "process.roles", ListOf(&["broker", "controller"]);
    /// The initial voters of the quorum, as ID@HOST:PORT. If neither this nor controller.quorum.bootstrap.servers is
    /// set, the node forms a quorum by itself.
    QUORUM_VOTERS: "controller.quorum.voters", List;
    /// The initial voters of the quorum, as HOST:PORT.
    QUORUM_BOOTSTRAP_SERVERS: "controller.quorum.bootstrap.servers", List;
    /// Where to listen, as NAME://HOST:PORT. An empty host means every interface.
    LISTENERS: "listeners", List, "PLAINTEXT://:9092";
    /// The addresses that clients and other nodes are given, where they differ from listeners.
    ADVERTISED_LISTENERS: "advertised.listeners", List;
    /// Each listener's security protocol, as NAME:PROTOCOL. A listener that is named after its protocol needs no entry.
    LISTENER_PROTOCOLS: "listener.security.protocol.map", Text;
    /// The listeners for quorum and controller traffic. If unset: the one named CONTROLLER.
    CONTROLLER_LISTENER_NAMES: "controller.listener.names", List;
    /// The listener that followers fetch from. If unset: the one named by security.inter.broker.protocol, or else the
    /// first.
    INTER_BROKER_LISTENER_NAME: "inter.broker.listener.name", Text;
    /// Another way to choose the inter-broker listener, if that listener is named after its protocol.
    INTER_BROKER_PROTOCOL: "security.inter.broker.protocol", Text, "PLAINTEXT";
    /// Where metrics, probes and the console are served, as HOST:PORT, or off. If unset: 127.0.0.1, at the first
    /// listener's port minus 1000.
    HTTP_LISTENER: "http.listener", Text;
    /// The URL at which a browser reaches this node's console, used for links from other nodes' consoles. If unset: the
    /// address of http.listener.
    HTTP_ADVERTISED_URL: "http.advertised.url", Text;
    /// The listener whose TLS and SASL settings the HTTP listener uses. If unset: the first listener that requires
    /// authentication, or else the first listener.
    HTTP_SECURITY_LISTENER: "http.security.listener.name", Text;
    /// Further host names by which the HTTP listener may be reached. IP addresses, localhost, the machine's name and
    /// the advertised names are always allowed.
    HTTP_ALLOWED_HOSTS: "http.allowed.hosts", List;
    /// Whether the console's pages are refused to other machines, which then get only the probes and the metrics.
    HTTP_CONSOLE_LOCAL_ONLY: "http.console.local.only", Bool, "false";
    /// The format of the node's own log output: text, or json for one object per line.
    LOGGING_FORMAT: "logging.format", OneOf(&["text", "json"]), "text";
    /// The directories that hold partitions. A new partition goes to the directory that has the fewest. If unset:
    /// log.dir.
    LOG_DIRS: "log.dirs", List;
    /// The directory that holds partitions, if log.dirs is not set.
    LOG_DIR: "log.dir", List, "floodmark-data/node";
    /// The entries of log.dirs that get no new replicas, or * for all of them. A broker whose directories are all
    /// cordoned is given no new partitions.
    CORDONED_LOG_DIRS: "cordoned.log.dirs", List, "";
    /// The names of the providers that fill in references such as ${file:PATH:KEY} in the other values.
    CONFIG_PROVIDERS: "config.providers", List, "";
    /// The directory that holds the quorum's files. If unset: the first of log.dirs.
    METADATA_LOG_DIR: "metadata.log.dir", Text;
    /// How many bytes the quorum's log grows by before a snapshot replaces it. A large snapshot is first delayed by
    /// three session timeouts.
    SNAPSHOT_BYTES: "metadata.log.max.record.bytes.between.snapshots", Long(1), "2097152";
    /// How long a broker may be silent before it is fenced. Every other failure detection timeout scales with this one.
    BROKER_SESSION_TIMEOUT_MS: "broker.session.timeout.ms", Int(100), "1000";
    /// The time between a node's heartbeats. If unset: a tenth of the session timeout, but at most 200 ms.
    BROKER_HEARTBEAT_INTERVAL_MS: "broker.heartbeat.interval.ms", Int(1);
    /// Whether a broker moves its leaderships to other brokers before it stops.
    CONTROLLED_SHUTDOWN_ENABLE: "controlled.shutdown.enable", Bool, "true";
    /// Whether leadership automatically returns to each partition's preferred (first) replica.
    AUTO_LEADER_REBALANCE_ENABLE: "auto.leader.rebalance.enable", Bool, "true";
    /// How long a broker must have been healthy before leadership returns to it. Kafka's default is 300.
    LEADER_IMBALANCE_CHECK_INTERVAL_SECONDS: "leader.imbalance.check.interval.seconds", Long(1), "30";
    /// How long a follower may stay behind before it is removed from the ISR. If unset, it is removed sooner as long as
    /// two other replicas remain in the ISR.
    REPLICA_LAG_TIME_MAX_MS: "replica.lag.time.max.ms", Long(1), "30000";
    /// The most bytes of one partition that share a flush of the write-ahead log with other partitions. A partition
    /// with more to flush at once flushes its own segment, so that large batches are written only once. 0 turns the
    /// write-ahead log off, which is just as safe, but takes an fsync for each partition.
    WAL_MAX_PARTITION_BYTES: "log.wal.max.partition.bytes", Int(0), "131072";
    /// How many connections this broker opens to each leader for its in-sync replicas, up to 64. Replicas that are
    /// catching up use one more. -1 means one for every two cores, up to 8.
    NUM_REPLICA_FETCHERS: "num.replica.fetchers", Int(-1), "-1";
    /// The maximum number of bytes of one partition in a response to a follower, unless a single batch is larger. The
    /// leader sends up to eight times this much before it waits for the follower.
    REPLICA_FETCH_MAX_BYTES: "replica.fetch.max.bytes", Int(0), "1048576";
    /// The size at which no further partitions are added to a response to a follower.
    REPLICA_FETCH_RESPONSE_MAX_BYTES: "replica.fetch.response.max.bytes", Int(0), "10485760";
    /// How often high watermarks and recovery points are saved.
    CHECKPOINT_INTERVAL_MS: "replica.high.watermark.checkpoint.interval.ms", Long(1), "5000";
    /// If set to Kafka's RackAwareReplicaSelector, a consumer is directed to an in-sync replica in its client.rack.
    REPLICA_SELECTOR: "replica.selector.class", OneOf(&[RACK_AWARE_SELECTOR]);
    /// How often segments are checked against retention.ms and retention.bytes.
    RETENTION_CHECK_INTERVAL_MS: "log.retention.check.interval.ms", Long(1), "300000";
    /// Whether this broker compacts logs.
    CLEANER_ENABLE: "log.cleaner.enable", Bool, "true";
    /// How many logs are compacted at once. With 0, none is. If unset: one for each core or log directory.
    CLEANER_THREADS: "log.cleaner.threads", Int(0);
    /// How long the log cleaner pauses after finding no log to compact.
    CLEANER_BACKOFF_MS: "log.cleaner.backoff.ms", Long(0), "15000";
    /// The most bytes that compaction reads and writes in a second, on the whole broker.
    CLEANER_MAX_BYTES_PER_SECOND: "log.cleaner.io.max.bytes.per.second", PositiveDouble, "1.7976931348623157E308";
    /// The maximum memory for the keys of all compaction passes that run at once. A pass takes 48 bytes for each new
    /// record, up to three quarters of what is free. A log with more keys than fit takes several passes.
    CLEANER_BUFFER_BYTES: "log.cleaner.dedupe.buffer.size", Long(1024), "134217728";
    /// Whether asking for a missing topic's metadata creates it.
    AUTO_CREATE_TOPICS_ENABLE: "auto.create.topics.enable", Bool, "true";
    /// Whether topics may be deleted.
    DELETE_TOPIC_ENABLE: "delete.topic.enable", Bool, "true";
    /// The partition count of a topic created without one.
    NUM_PARTITIONS: "num.partitions", Int(1), "1";
    /// The replication factor of a topic created without one. If unset, a cluster of fewer than three brokers puts a
    /// replica on each broker.
    DEFAULT_REPLICATION_FACTOR: "default.replication.factor", IntUpTo(1, 32767), "3";
    /// How long a partition remembers an idempotent producer that has stopped writing.
    PRODUCER_ID_EXPIRATION_MS: "producer.id.expiration.ms", Int(1), "86400000";
    /// The partition count of __transaction_state, when it is created.
    TRANSACTION_TOPIC_PARTITIONS: "transaction.state.log.num.partitions", Int(1), "50";
    /// The replication factor of __transaction_state. If unset, the topic starts with fewer replicas in a cluster of
    /// fewer than three brokers, and gains more as brokers join.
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
    /// How old records are removed: delete drops expired segments, and compact keeps the last record of each key. Both
    /// may be given.
    CLEANUP_POLICY: "cleanup.policy" from "log.cleanup.policy", ListOf(&["compact", "delete"]), "delete";
    /// The level at which the broker compresses with gzip.
    GZIP_LEVEL: "compression.gzip.level" from "compression.gzip.level", IntUpTo(-1, 9), "-1";
    /// The compression level for lz4.
    LZ4_LEVEL: "compression.lz4.level" from "compression.lz4.level", IntUpTo(1, 17), "9" => NoEffect;
    /// The codec that batches are stored with. A batch that arrives in another codec is recompressed. With producer,
    /// each batch keeps its own codec.
    COMPRESSION_TYPE: "compression.type" from "compression.type",
        OneOf(&["uncompressed", "zstd", "lz4", "snappy", "gzip", "producer"]), "producer";
    /// The level at which the broker compresses with zstd.
    ZSTD_LEVEL: "compression.zstd.level" from "compression.zstd.level", IntUpTo(-131072, 22), "3";
    /// How long a tombstone is kept after its first compaction. It is also kept until every replica has compacted it.
    DELETE_RETENTION_MS: "delete.retention.ms" from "log.cleaner.delete.retention.ms", Long(0), "86400000";
    /// Whether share groups may use the topic for dead letters.
    DEAD_LETTERS_ENABLE: "errors.deadletterqueue.group.enable", Bool, "false";
    /// How long a deleted segment stays on disk.
    FILE_DELETE_DELAY_MS: "file.delete.delay.ms" from "log.segment.delete.delay.ms", Long(0), "60000" => NoEffect;
    /// Set by floodmark mirror: the id of the source topic while this topic is a read-only mirror, and the word
    /// promoted once it has been promoted.
    MIRROR_SOURCE: "floodmark.mirror.source", MirrorSource, "";
    /// Set by floodmark mirror: whether this mirror once fell so far behind that it may still hold keys which its
    /// source has deleted.
    MIRROR_MISSED_TOMBSTONES: "floodmark.mirror.missed.tombstones", Bool, "false";
    /// Set by the cluster: the replication factor that the topic grows to as brokers join.
    REPLICATION_GOAL: "floodmark.replication.goal", IntUpTo(1, 32767), "1";
    /// A write that brings the number of unflushed records to this value waits for a flush, even with acks=1 or
    /// write.caching.
    FLUSH_MESSAGES: "flush.messages" from "log.flush.interval.messages", Long(1), NEVER;
    /// The longest that a record waits before its flush begins. The wait is never much over five seconds, whatever is
    /// set.
    FLUSH_MS: "flush.ms" from "log.flush.interval.ms", Long(0), NEVER;
    /// The follower replicas that are limited to follower.replication.throttled.rate while they catch up, as
    /// PARTITION:BROKER, or * for all.
    FOLLOWER_THROTTLED_REPLICAS: "follower.replication.throttled.replicas", Replicas, "";
    /// How many bytes of log lie between index entries.
    INDEX_INTERVAL_BYTES: "index.interval.bytes" from "log.index.interval.bytes", Int(0), "4096";
    /// The replicas that are limited to leader.replication.throttled.rate while they lead, as PARTITION:BROKER, or *
    /// for all.
    LEADER_THROTTLED_REPLICAS: "leader.replication.throttled.replicas", Replicas, "";
    /// The local part of retention.bytes under tiered storage.
    LOCAL_RETENTION_BYTES: "local.retention.bytes" from "log.local.retention.bytes", Long(-2), "-2" => NoEffect;
    /// The local part of retention.ms under tiered storage.
    LOCAL_RETENTION_MS: "local.retention.ms" from "log.local.retention.ms", Long(-2), "-2" => NoEffect;
    /// The maximum time that a record waits to be compacted.
    MAX_COMPACTION_LAG_MS: "max.compaction.lag.ms" from "log.cleaner.max.compaction.lag.ms", Long(1), NEVER;
    /// The maximum decompressed size of one record in a compressed batch. Kafka's default is 2 GiB.
    MAX_DECOMPRESSED_BYTES: "max.decompressed.message.bytes" from "max.decompressed.message.bytes", Int(1), "134217728";
    /// The maximum size of a batch, after compression.
    MAX_MESSAGE_BYTES: "max.message.bytes" from "message.max.bytes", Int(0), "1048588";
    /// How far ahead of the broker's clock a record's timestamp may be.
    TIMESTAMP_AFTER_MAX_MS: "message.timestamp.after.max.ms" from "log.message.timestamp.after.max.ms",
        Long(0), "3600000";
    /// How far behind the broker's clock a record's timestamp may be.
    TIMESTAMP_BEFORE_MAX_MS: "message.timestamp.before.max.ms" from "log.message.timestamp.before.max.ms",
        Long(0), NEVER;
    /// Whether records keep the producer's timestamp or get the broker's.
    TIMESTAMP_TYPE: "message.timestamp.type" from "log.message.timestamp.type",
        OneOf(&["CreateTime", "LogAppendTime"]), "CreateTime";
    /// The uncompacted share of a log at which compaction starts.
    MIN_CLEANABLE_RATIO: "min.cleanable.dirty.ratio" from "log.cleaner.min.cleanable.ratio", Ratio, "0.5";
    /// The minimum time that a record stays uncompacted.
    MIN_COMPACTION_LAG_MS: "min.compaction.lag.ms" from "log.cleaner.min.compaction.lag.ms", Long(0), "0";
    /// With fewer replicas than this in the ISR, writes with acks=all are refused and the high watermark does not
    /// advance. If unset, it is 1 for a partition with fewer than three replicas.
    MIN_INSYNC_REPLICAS: "min.insync.replicas" from "min.insync.replicas", Int(1), "2";
    /// Whether disk space for a new segment is allocated in advance.
    PREALLOCATE: "preallocate" from "log.preallocate", Bool, "false" => NoEffect;
    /// How many bytes may wait to be copied to tiered storage.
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
    /// How old a segment's newest record must be before the segment is deleted. -1 means no limit.
    RETENTION_MS: "retention.ms" from "log.retention.ms" or LOG_RETENTION_MINUTES * 60_000
        or LOG_RETENTION_HOURS * 3_600_000, Long(-1), "604800000";
    /// The size at which a segment is rolled.
    SEGMENT_BYTES: "segment.bytes" from "log.segment.bytes", Int(MIB), "1073741824";
    /// The index size at which a segment is rolled.
    SEGMENT_INDEX_BYTES: "segment.index.bytes" from "log.index.size.max.bytes", Int(4), "10485760";
    /// The maximum random jitter subtracted from segment.ms.
    SEGMENT_JITTER_MS: "segment.jitter.ms" from "log.roll.jitter.ms", Long(0), "0" => NoEffect;
    /// The age at which a segment is rolled.
    SEGMENT_MS: "segment.ms" from "log.roll.ms" or LOG_ROLL_HOURS * 3_600_000, Long(1), "604800000";
    /// Whether the best live replica is elected when none is known to hold every committed record.
    UNCLEAN_ELECTION: "unclean.leader.election.enable" from "unclean.leader.election.enable", Bool, "false";
    /// Whether a record is acknowledged and visible to consumers before the ISR has flushed it to disk. If so, a power
    /// failure can lose it.
    WRITE_CACHING: "write.caching" from "log.write.caching", Bool, "false";
}

overridable_settings! {
    SUBSCRIPTION_SETTINGS;
    /// The prefixes of the names of the metrics that clients are asked for, or * for all metrics.
    SUBSCRIBED_METRICS: "metrics", List, "";
    /// How often clients push their metrics.
    PUSH_INTERVAL_MS: "interval.ms", IntUpTo(100, 3_600_000), "300000";
    /// Which clients are asked, as SELECTOR=PATTERN. Every pattern must match. The selectors are client_id,
    /// client_instance_id, client_software_name, client_software_version, client_source_address and
    /// client_source_port.
    SUBSCRIBED_CLIENTS: "match", List, "";
}

overridable_settings! {
    RATE_SETTINGS;
    /// The maximum bytes per second that a broker fetches for its throttled replicas that are outside the ISR.
    FOLLOWER_THROTTLED_RATE: "follower.replication.throttled.rate" from "follower.replication.throttled.rate",
        Long(0), NEVER;
    /// The maximum bytes per second that a broker's throttled leaders send to replicas outside the ISR.
    LEADER_THROTTLED_RATE: "leader.replication.throttled.rate" from "leader.replication.throttled.rate", Long(0), NEVER;
    /// The maximum bytes per second that a broker copies when moving replicas between its own log directories.
    LOG_DIR_MOVE_RATE: "replica.alter.log.dirs.io.max.bytes.per.second"
        from "replica.alter.log.dirs.io.max.bytes.per.second", Long(0), NEVER;
}

/// Returns the default that DescribeConfigs shows under `name`. A few are shown as unset, since Kafka has no default
/// under those names.
pub fn shown_default(name: &str, setting: &Setting) -> Option<&'static str> {
    let unset = ["log.flush.interval.ms", "log.retention.ms", "log.roll.jitter.ms", "log.roll.ms", "node.id"];
    setting.default.filter(|_| !unset.contains(&name))
}

/// Like [`shown_default`], but accounts for the defaults that depend on the number of brokers.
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

/// Returns every name that a node's file may use and that Floodmark reads, with the setting that it refers to.
pub fn node_names() -> impl Iterator<Item = (&'static str, &'static Setting)> {
    let defaults = TOPIC_SETTINGS
        .iter()
        .chain(GROUP_SETTINGS)
        .chain(RATE_SETTINGS)
        .filter_map(|overridable| Some((overridable.node_name?, &overridable.setting)));
    let own = [NODE_SETTINGS, GROUP_COORDINATOR_SETTINGS, LIMIT_SETTINGS, ACCESS_SETTINGS, CHANNEL_SETTINGS];
    own.into_iter().flatten().map(|setting| (setting.name, setting)).chain(defaults)
}

/// Like [`node_names`], followed by the rest of Kafka's broker settings.
pub fn all_node_names() -> impl Iterator<Item = (&'static str, &'static Setting)> {
    node_names().chain(NO_EFFECT_SETTINGS.iter().map(|setting| (setting.name, setting)))
}
