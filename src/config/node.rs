//! A node's settings, typed.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use floodmark_wire::NodeId;

use crate::table::*;
use crate::{
    AccessConfig, ConfigError, ConfigValues, ConnectionLimits, Findings, GroupConfig, HttpConfig, InitialVoter,
    JaasFile, Listeners, Overrides, ProcessRoles, Properties, QuotaWindows, TransactionConfig, providers, quorum,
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
    /// The entries of `log_dirs` that get no new replicas.
    pub cordoned_dirs: Vec<PathBuf>,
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
    pub max_telemetry_bytes: usize,
    pub values: ConfigValues,
    /// Everything that the node was given, with the references to config providers filled in.
    pub properties: Properties,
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
    pub wal_partition_bytes: usize,
    pub fetch_partition_bytes: usize,
    pub fetch_response_bytes: usize,
    pub checkpoint_interval: Duration,
}

/// The settings of retention and compaction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CleaningConfig {
    pub retention_interval: Duration,
    pub compaction_interval: Duration,
    /// How many logs are compacted at once, which may be none. `None` to derive that from the machine.
    pub max_compactions: Option<usize>,
    pub dedupe_buffer_bytes: usize,
    pub max_bytes_per_second: u64,
}

impl NodeConfig {
    /// Fails with the first problem. This reads the JAAS file, and the files of config providers.
    pub fn new(properties: &Properties) -> Result<Self, ConfigError> {
        let mut findings = Findings::default();
        let config = Self::check(properties, &mut findings);
        first_error_or(config, findings)
    }

    /// Like [`Self::new`], but adds every problem to `findings`. The result must not be run if there are any.
    pub fn check(properties: &Properties, findings: &mut Findings) -> Option<Self> {
        let mut properties = properties.clone();
        findings.errors.extend(providers::fill_in_references(&mut properties));
        let mut values = ConfigValues::check(&properties, findings);
        values.jaas_file = values.text(&JAAS_FILE).map(|path| Arc::new(JaasFile::read(Path::new(path))));
        Self::read(properties, values, findings)
    }

    /// Returns the node's settings with those that were set at run time: for all brokers, and for this one.
    pub fn with_overrides(&self, cluster: &Overrides, broker: &Overrides) -> Result<Self, ConfigError> {
        let mut properties = self.properties.clone();
        for (overrides, origin) in [(cluster, "the cluster's run-time setting"), (broker, "the run-time setting")] {
            for (key, value) in overrides {
                properties.set(key, value, origin);
            }
        }
        let mut findings = Findings::default();
        let mut values = ConfigValues::check(&properties, &mut findings);
        values.jaas_file = self.values.jaas_file.clone();
        let config = Self::read(properties, values, &mut findings);
        let config = first_error_or(config, findings)?;
        config.listeners.check_can_replace(&self.listeners)?;
        Ok(config)
    }

    /// Reads every part before it gives up on any, so that `findings` has the problems of them all.
    fn read(properties: Properties, values: ConfigValues, findings: &mut Findings) -> Option<Self> {
        for (preferred, overruled) in [(&LOG_DIRS, &LOG_DIR), (&QUORUM_VOTERS, &QUORUM_BOOTSTRAP_SERVERS)] {
            if values.is_set(preferred) && values.is_set(overruled) {
                findings
                    .warnings
                    .push(values.error(overruled, format!("ignored, because {} is set", preferred.name)).0);
            }
        }
        findings.keep_error(quorum::refuse_zookeeper(&properties, &values));
        let node_id = findings.keep_error(quorum::read_node_id(&values));
        let initial_voters = findings.keep_error(quorum::read_initial_voters(&values));
        let has_peers = initial_voters.as_ref().is_none_or(|voters| !voters.is_empty());
        let listeners = Listeners::read(&values, has_peers, findings);
        let log_dirs = findings.keep_error(read_log_dirs(&values));
        let cordoned_dirs =
            log_dirs.as_ref().and_then(|log_dirs| findings.keep_error(read_cordoned_dirs(&values, log_dirs)));
        let session = findings.keep_error(SessionConfig::read(&values));
        let cluster_name = findings.keep_error(read_cluster_name(&values));
        let groups = findings.keep_error(GroupConfig::read(&values));
        let access = findings.keep_error(AccessConfig::read(&values));
        let connections = findings.keep_error(ConnectionLimits::read(&values));
        let listeners = listeners?;
        let http = findings.keep_error(HttpConfig::read(&values, &listeners));
        let node_id = node_id?;
        let initial_voters = initial_voters?;
        let roles = findings.keep_error(quorum::read_roles(&values, node_id, &initial_voters, &listeners));
        let log_dirs = log_dirs?;
        Some(Self {
            node_id,
            reserved_max_id: NodeId(values.get(&RESERVED_BROKER_MAX_ID)),
            cluster_name: cluster_name?,
            rack: values.text(&BROKER_RACK).map(str::to_owned),
            roles: roles?,
            initial_voters,
            http: http?,
            listeners,
            metadata_dir: values.text(&METADATA_LOG_DIR).map_or_else(|| log_dirs[0].clone(), PathBuf::from),
            log_dirs,
            cordoned_dirs: cordoned_dirs?,
            snapshot_bytes: values.get(&SNAPSHOT_BYTES),
            session: session?,
            controlled_shutdown: values.get(&CONTROLLED_SHUTDOWN_ENABLE),
            preferred_leader_delay: values
                .get::<bool>(&AUTO_LEADER_REBALANCE_ENABLE)
                .then(|| Duration::from_secs(values.get(&LEADER_IMBALANCE_CHECK_INTERVAL_SECONDS))),
            replication: ReplicationConfig {
                max_lag: values.millis(&REPLICA_LAG_TIME_MAX_MS),
                is_max_lag_set: values.is_set(&REPLICA_LAG_TIME_MAX_MS),
                wal_partition_bytes: values.get(&WAL_MAX_PARTITION_BYTES),
                fetch_partition_bytes: values.get(&REPLICA_FETCH_MAX_BYTES),
                fetch_response_bytes: values.get(&REPLICA_FETCH_RESPONSE_MAX_BYTES),
                checkpoint_interval: values.millis(&CHECKPOINT_INTERVAL_MS),
            },
            cleaning: CleaningConfig {
                retention_interval: values.millis(&RETENTION_CHECK_INTERVAL_MS),
                compaction_interval: values.millis(&CLEANER_BACKOFF_MS),
                max_compactions: if values.get(&CLEANER_ENABLE) {
                    values.get_if_set(&CLEANER_THREADS)
                } else {
                    Some(0)
                },
                dedupe_buffer_bytes: values.get(&CLEANER_BUFFER_BYTES),
                max_bytes_per_second: values.get::<f64>(&CLEANER_MAX_BYTES_PER_SECOND) as u64,
            },
            rack_aware_fetch: values.is_set(&REPLICA_SELECTOR),
            groups: groups?,
            transactions: TransactionConfig::read(&values),
            auto_create_topics: values.get(&AUTO_CREATE_TOPICS_ENABLE),
            delete_topics: values.get(&DELETE_TOPIC_ENABLE),
            default_partitions: values.get(&NUM_PARTITIONS),
            default_replication_factor: values.get_if_set(&DEFAULT_REPLICATION_FACTOR),
            default_min_isr: values.get_if_set(&MIN_INSYNC_REPLICAS.setting),
            access: Arc::new(access?),
            connections: connections?,
            quota_windows: QuotaWindows::read(&values),
            max_partitions: values.get(&MAX_PARTITIONS),
            max_fetch_bytes: values.get(&FETCH_MAX_BYTES),
            fetch_session_slots: values.get(&FETCH_SESSION_SLOTS),
            partition_page_limit: values.get(&PARTITION_PAGE_LIMIT),
            max_telemetry_bytes: values.get(&TELEMETRY_MAX_BYTES),
            values,
            properties,
            warnings: findings.warnings.clone(),
            no_effect_keys: findings.no_effect_keys.clone(),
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
        let given =
            || self.values.explicit(name).or_else(|| self.properties.get(name).filter(|value| !value.is_empty()));
        derived.map(|(_, value)| value).or_else(|| given().map(str::to_owned))
    }

    /// Whether the broker is to be given no new partitions.
    pub fn is_cordoned(&self) -> bool {
        self.log_dirs.iter().all(|directory| self.cordoned_dirs.contains(directory))
    }
}

fn first_error_or(config: Option<NodeConfig>, findings: Findings) -> Result<NodeConfig, ConfigError> {
    match findings.errors.into_iter().next() {
        Some(first) => Err(first),
        None => Ok(config.expect("a part of the settings is missing only after an error")),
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

fn read_cordoned_dirs(values: &ConfigValues, log_dirs: &[PathBuf]) -> Result<Vec<PathBuf>, ConfigError> {
    if values.text(&CORDONED_LOG_DIRS) == Some("*") {
        return Ok(log_dirs.to_vec());
    }
    // DescribeLogDirs shows absolute paths, so those must be accepted for relative entries of `log.dirs`.
    let find = |name: &str| {
        let is_named = |path: &&PathBuf| {
            *path == Path::new(name) || std::path::absolute(path).is_ok_and(|path| path == Path::new(name))
        };
        let unknown = || {
            values.error(&CORDONED_LOG_DIRS, format!("expected * alone or entries of log.dirs, which {name:?} is not"))
        };
        log_dirs.iter().find(is_named).cloned().ok_or_else(unknown)
    };
    values.list(&CORDONED_LOG_DIRS).map(find).collect()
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
