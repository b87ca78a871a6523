//! A topic's settings, typed.

use floodmark_wire::records::{Codec, CompressionLevels, ProduceRules, TimestampType};

use crate::table::*;
use crate::{ConfigSources, ConfigValues, Mirroring, Overridable, Setting, ThrottledReplicas, split_list};

/// The settings that a partition's log and leader act on.
#[derive(Clone, Debug, PartialEq)]
pub struct TopicConfig {
    pub produce: ProduceRules,
    pub allows_unclean_election: bool,
    pub write_caching: bool,
    pub flush_messages: i64,
    pub flush_ms: u64,
    pub segment_bytes: u64,
    pub segment_ms: i64,
    pub index_interval_bytes: u64,
    pub max_index_bytes: u64,
    pub producer_expiration_ms: i64,
    pub max_producers: usize,
    pub throttled_leaders: ThrottledReplicas,
    pub throttled_followers: ThrottledReplicas,
    pub mirroring: Mirroring,
    /// Set if `cleanup.policy` includes `delete`.
    pub retention: Option<RetentionLimits>,
    /// Set if `cleanup.policy` includes `compact`.
    pub compaction: Option<CompactionRules>,
}

/// The limits beyond which a partition's oldest segments are deleted. `None` means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RetentionLimits {
    pub max_age_ms: Option<i64>,
    pub max_bytes: Option<u64>,
}

/// The settings that decide when a log is compacted, and when its tombstones are removed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CompactionRules {
    pub min_dirty_ratio: f64,
    pub min_lag_ms: i64,
    pub max_lag_ms: i64,
    pub delete_retention_ms: i64,
}

/// How a coordinator's internal topic is created.
#[derive(Clone, Copy, Debug)]
pub struct InternalTopicConfig {
    pub partitions: i32,
    /// `None` if unset, in which case it depends on the size of the cluster.
    pub replication_factor: Option<i16>,
    pub segment_bytes: i32,
}

impl InternalTopicConfig {
    pub(crate) fn read(values: &ConfigValues, [partitions, replication_factor, segment_bytes]: [&Setting; 3]) -> Self {
        Self {
            partitions: values.get(partitions),
            replication_factor: values.get_if_set(replication_factor),
            segment_bytes: values.get(segment_bytes),
        }
    }
}

impl TopicConfig {
    pub fn new(sources: ConfigSources<'_>) -> Self {
        let text = |setting: &Overridable| setting.resolve(sources).0;
        let has_policy = |wanted| split_list(&text(&CLEANUP_POLICY)).any(|policy| policy == wanted);
        Self {
            produce: ProduceRules {
                max_batch_bytes: sources.parse(&MAX_MESSAGE_BYTES),
                max_decompressed_bytes: sources.parse(&MAX_DECOMPRESSED_BYTES),
                require_keys: has_policy("compact"),
                codec: match text(&COMPRESSION_TYPE).as_str() {
                    "uncompressed" => Some(Codec::None),
                    // `producer` is not the name of a codec, and so gives `None`.
                    name => name.parse().ok(),
                },
                levels: CompressionLevels { gzip: sources.parse(&GZIP_LEVEL), zstd: sources.parse(&ZSTD_LEVEL) },
                timestamp_type: match text(&TIMESTAMP_TYPE).as_str() {
                    "LogAppendTime" => TimestampType::LogAppendTime,
                    _ => TimestampType::CreateTime,
                },
                max_past_ms: sources.parse(&TIMESTAMP_BEFORE_MAX_MS),
                max_future_ms: sources.parse(&TIMESTAMP_AFTER_MAX_MS),
            },
            allows_unclean_election: sources.parse(&UNCLEAN_ELECTION),
            write_caching: sources.parse(&WRITE_CACHING),
            flush_messages: sources.parse(&FLUSH_MESSAGES),
            flush_ms: sources.parse(&FLUSH_MS),
            segment_bytes: sources.parse(&SEGMENT_BYTES),
            segment_ms: sources.parse(&SEGMENT_MS),
            index_interval_bytes: sources.parse(&INDEX_INTERVAL_BYTES),
            max_index_bytes: sources.parse(&SEGMENT_INDEX_BYTES),
            producer_expiration_ms: sources.parse_node_setting(&PRODUCER_ID_EXPIRATION_MS),
            max_producers: sources.node.get(&MAX_PRODUCERS),
            throttled_leaders: sources.parse(&LEADER_THROTTLED_REPLICAS),
            throttled_followers: sources.parse(&FOLLOWER_THROTTLED_REPLICAS),
            mirroring: sources.parse(&MIRROR_SOURCE),
            retention: has_policy("delete").then(|| RetentionLimits {
                max_age_ms: Some(sources.parse(&RETENTION_MS)).filter(|&ms| ms >= 0),
                max_bytes: sources.parse::<i64>(&RETENTION_BYTES).try_into().ok(),
            }),
            compaction: has_policy("compact").then(|| CompactionRules {
                min_dirty_ratio: sources.parse(&MIN_CLEANABLE_RATIO),
                min_lag_ms: sources.parse(&MIN_COMPACTION_LAG_MS),
                max_lag_ms: sources.parse(&MAX_COMPACTION_LAG_MS),
                delete_retention_ms: sources.parse(&DELETE_RETENTION_MS),
            }),
        }
    }

    /// Whether every record must be flushed before it is committed.
    pub fn requires_flush(&self) -> bool {
        !self.write_caching || self.flush_messages == 1
    }
}

impl Default for TopicConfig {
    fn default() -> Self {
        Self::new(ConfigSources::of_node(&ConfigValues::default()))
    }
}
