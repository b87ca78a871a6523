//! A node's settings, typed.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use floodmark_wire::NodeId;

use crate::table::*;
use crate::{
    AccessConfig, ConfigError, ConfigValues, ConnectionLimits, GroupConfig, HttpConfig, InitialVoter, Listeners,
    ProcessRoles, Properties, QuotaWindows, TransactionConfig, quorum,
};

const MAX_CLUSTER_NAME_BYTES: usize = 255;

/// All of a node's settings. [`crate::table`] describes the setting behind each field.
#[derive(Clone, Debug)]
pub struct NodeConfig {
    /// `None` if the node is to be given a generated id.
    pub node_id: Option<NodeId>,
    pub reserved_max_id: NodeId,
    pub cluster_name: Option<String>,
    pub rack: Option<String>,
    pub roles: ProcessRoles,
    /// Empty for a single node that forms a quorum by itself.
    pub initial_voters: Vec<InitialVoter>,
    pub listeners: Listeners,
    pub http: Option<HttpConfig>,
    pub log_dirs: Vec<PathBuf>,
    pub metadata_dir: PathBuf,
    pub snapshot_bytes: u64,
    pub session: SessionConfig,
    pub controlled_shutdown: bool,
    /// How long a broker must have been healthy before leadership returns to it. `None` if automatic rebalancing is
    /// off.
    pub preferred_leader_delay: Option<Duration>,
    pub replication: ReplicationConfig,
    pub cleaning: CleaningConfig,
    /// Whether consumers are directed to a replica in their own rack (KIP-392).
    pub rack_aware_fetch: bool,
    pub groups: GroupConfig,
    pub transactions: TransactionConfig,
    pub auto_create_topics: bool,
    pub delete_topics: bool,
    pub default_partitions: i32,
    /// `None` if unset, in which case it depends on the size of the cluster.
    pub default_replication_factor: Option<i16>,
    /// `None` if unset, in which case it depends on the partition's replication factor.
    pub default_min_isr: Option<u32>,
    pub access: Arc<AccessConfig>,
    pub connections: ConnectionLimits,
    pub quota_windows: QuotaWindows,
    pub max_partitions: usize,
    pub max_fetch_bytes: usize,
    pub fetch_session_slots: usize,
    pub partition_page_limit: usize,
    pub values: ConfigValues,
    /// A warning for each key that is unknown, or is overruled by another.
    pub warnings: Vec<String>,
    /// The keys that were set and are valid in Kafka, but have no effect in Floodmark.
    pub no_effect_keys: Vec<String>,
}

/// A broker's session with the controller.
#[derive(Clone, Copy, Debug)]
pub struct SessionConfig {
    /// `broker.session.timeout.ms`.
    pub timeout: Duration,
    /// Whether the user set that timeout, as opposed to leaving it at its default.
    pub is_timeout_set: bool,
    pub heartbeat_interval: Duration,
}

/// The settings of replication between brokers.
#[derive(Clone, Copy, Debug)]
pub struct ReplicationConfig {
    /// `replica.lag.time.max.ms`.
    pub max_lag: Duration,
    /// Whether the user set that limit, as opposed to leaving it at its default.
    pub is_max_lag_set: bool,
    /// `num.replica.fetchers`, or `None` to derive it from the machine.
    pub fetchers: Option<usize>,
    pub wal_partition_bytes: usize,
    pub fetch_partition_bytes: usize,
    pub fetch_response_bytes: usize,
    pub checkpoint_interval: Duration,
}

/// The settings of retention and compaction.
#[derive(Clone, Copy, Debug)]
pub struct CleaningConfig {
    pub retention_interval: Duration,
    /// `None` if this broker does not compact.
    pub compaction_interval: Option<Duration>,
    pub dedupe_buffer_bytes: usize,
    pub max_bytes_per_second: u64,
}

impl NodeConfig {
    pub fn new(properties: &Properties) -> Result<Self, ConfigError> {
        let mut warnings = Vec::new();
        let (values, no_effect_keys) = ConfigValues::check(properties, &mut warnings)?;
        for (preferred, overruled) in [(&LOG_DIRS, &LOG_DIR), (&QUORUM_VOTERS, &QUORUM_BOOTSTRAP_SERVERS)] {
            if values.is_set(preferred) && values.is_set(overruled) {
                warnings.push(values.error(overruled, format!("ignored, because {} is set", preferred.name)).0);
            }
        }
        let node_id = quorum::read_node_id(&values)?;
        let initial_voters = quorum::read_initial_voters(&values)?;
        let listeners = Listeners::read(&values, !initial_voters.is_empty(), &mut warnings)?;
        let log_dirs = read_log_dirs(&values)?;
        let session = SessionConfig::read(&values)?;
        Ok(Self {
            node_id,
            reserved_max_id: NodeId(values.get(&RESERVED_BROKER_MAX_ID)),
            cluster_name: read_cluster_name(&values)?,
            rack: values.text(&BROKER_RACK).map(str::to_owned),
            roles: quorum::read_roles(&values, node_id, &initial_voters, &listeners)?,
            initial_voters,
            http: HttpConfig::read(&values, &listeners)?,
            listeners,
            metadata_dir: values.text(&METADATA_LOG_DIR).map_or_else(|| log_dirs[0].clone(), PathBuf::from),
            log_dirs,
            snapshot_bytes: values.get(&SNAPSHOT_BYTES),
            session,
            controlled_shutdown: values.get(&CONTROLLED_SHUTDOWN_ENABLE),
            preferred_leader_delay: values
                .get::<bool>(&AUTO_LEADER_REBALANCE_ENABLE)
                .then(|| Duration::from_secs(values.get(&LEADER_IMBALANCE_CHECK_INTERVAL_SECONDS))),
            replication: ReplicationConfig {
                max_lag: values.millis(&REPLICA_LAG_TIME_MAX_MS),
                is_max_lag_set: values.is_set(&REPLICA_LAG_TIME_MAX_MS),
                fetchers: usize::try_from(values.get::<i32>(&NUM_REPLICA_FETCHERS)).ok(),
                wal_partition_bytes: values.get(&WAL_MAX_PARTITION_BYTES),
                fetch_partition_bytes: values.get(&REPLICA_FETCH_MAX_BYTES),
                fetch_response_bytes: values.get(&REPLICA_FETCH_RESPONSE_MAX_BYTES),
                checkpoint_interval: values.millis(&CHECKPOINT_INTERVAL_MS),
            },
            cleaning: CleaningConfig {
                retention_interval: values.millis(&RETENTION_CHECK_INTERVAL_MS),
                compaction_interval: values.get::<bool>(&CLEANER_ENABLE).then(|| values.millis(&CLEANER_BACKOFF_MS)),
                dedupe_buffer_bytes: values.get(&CLEANER_BUFFER_BYTES),
                max_bytes_per_second: values.get::<f64>(&CLEANER_MAX_BYTES_PER_SECOND) as u64,
            },
            rack_aware_fetch: values.is_set(&REPLICA_SELECTOR),
            groups: GroupConfig::read(&values)?,
            transactions: TransactionConfig::read(&values),
            auto_create_topics: values.get(&AUTO_CREATE_TOPICS_ENABLE),
            delete_topics: values.get(&DELETE_TOPIC_ENABLE),
            default_partitions: values.get(&NUM_PARTITIONS),
            default_replication_factor: values.get_if_set(&DEFAULT_REPLICATION_FACTOR),
            default_min_isr: values.get_if_set(&MIN_INSYNC_REPLICAS.setting),
            access: Arc::new(AccessConfig::read(&values)?),
            connections: ConnectionLimits::read(&values)?,
            quota_windows: QuotaWindows::read(&values),
            max_partitions: values.get(&MAX_PARTITIONS),
            max_fetch_bytes: values.get(&FETCH_MAX_BYTES),
            fetch_session_slots: values.get(&FETCH_SESSION_SLOTS),
            partition_page_limit: values.get(&PARTITION_PAGE_LIMIT),
            values,
            warnings,
            no_effect_keys,
        })
    }

    /// Returns the value of `name` on node `id`, whether set by the user or derived. Returns `None` if the default
    /// applies.
    pub fn effective_value(&self, name: &str, id: NodeId) -> Option<String> {
        let derived = [
            (&NODE_ID, id.to_string()),
            (&BROKER_ID, id.to_string()),
            (&BROKER_SESSION_TIMEOUT_MS, self.session.timeout.as_millis().to_string()),
        ];
        let derived =
            derived.into_iter().find(|(setting, value)| setting.name == name && setting.default != Some(value));
        derived.map(|(_, value)| value).or_else(|| self.values.explicit(name).map(str::to_owned))
    }
}

fn read_cluster_name(values: &ConfigValues) -> Result<Option<String>, ConfigError> {
    match values.text(&CLUSTER_ID) {
        Some(name) if name.len() > MAX_CLUSTER_NAME_BYTES || name.contains(char::is_control) => {
            Err(values.error(&CLUSTER_ID, format!("expected at most {MAX_CLUSTER_NAME_BYTES} bytes of printable text")))
        }
        name => Ok(name.map(str::to_owned)),
    }
}

/// Reads the log directories, of which there is always at least one.
fn read_log_dirs(values: &ConfigValues) -> Result<Vec<PathBuf>, ConfigError> {
    let setting = if values.is_set(&LOG_DIRS) { &LOG_DIRS } else { &LOG_DIR };
    let directories: Vec<PathBuf> = values.list(setting).map(PathBuf::from).collect();
    let has_duplicate = (1..directories.len()).any(|index| directories[..index].contains(&directories[index]));
    if directories.is_empty() || has_duplicate {
        return Err(values.error(setting, "expected one or more directories, each named once"));
    }
    Ok(directories)
}

impl SessionConfig {
    fn read(values: &ConfigValues) -> Result<Self, ConfigError> {
        let mut timeout = values.millis(&BROKER_SESSION_TIMEOUT_MS);
        let mut heartbeat_interval = (timeout / 10).min(Duration::from_millis(200));
        if values.is_set(&BROKER_HEARTBEAT_INTERVAL_MS) {
            heartbeat_interval = values.millis(&BROKER_HEARTBEAT_INTERVAL_MS);
            if !values.is_set(&BROKER_SESSION_TIMEOUT_MS) {
                // Keep Kafka's default ratio of 9 s to 2 s, so that a file which sets only the interval still works.
                timeout = timeout.max(heartbeat_interval * 9 / 2);
            } else if heartbeat_interval >= timeout {
                return Err(
                    values.error(&BROKER_HEARTBEAT_INTERVAL_MS, "it must be less than broker.session.timeout.ms")
                );
            }
        }
        Ok(Self { timeout, is_timeout_set: values.is_set(&BROKER_SESSION_TIMEOUT_MS), heartbeat_interval })
    }
}
