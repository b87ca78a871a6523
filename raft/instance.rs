//! One run of openraft on one voter's files, with its background tasks. A node that has to restart as a new voter
//! replaces its instance with another.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{FatalSignal, Host, IoContext, RateLimitedLog, Task, watch};
use openraft::async_runtime::watch::WatchReceiver;
use openraft::metrics::RaftServerMetrics;
use openraft::{Config, Raft, SnapshotPolicy};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::campaign::{Campaigner, ElectionSignals};
use crate::files::VoterFiles;
use crate::log_store::RaftLogStore;
use crate::network::VoterNetwork;
use crate::quorum::quorum_error;
use crate::runtime::{ENVIRONMENT, RuntimeEnvironment};
use crate::serials::{JournalSerials, SerialMap};
use crate::snapshot_storage::SnapshotStorage;
use crate::state_machine::MapStateMachine;
use crate::{MemoryStore, QuorumError, QuorumOptions, QuorumStatus, STORE_FOLDER, Types, VoterId};

/// A follower that is only this far behind a snapshot catches up from the log instead.
const ENTRIES_KEPT_BEHIND_SNAPSHOT: u64 = 8;
/// How long a candidate waits for a vote, in leases.
const VOTE_TIMEOUT_LEASES: u32 = 50;

/// A running openraft node, and the state that its message handlers and tasks share.
pub struct RaftInstance {
    host: Host,
    pub raft: Raft<Types, MapStateMachine>,
    pub log: RaftLogStore,
    pub serials: Arc<JournalSerials>,
    pub status: watch::Receiver<QuorumStatus>,
    pub lease: Duration,
    pub election_signals: Arc<ElectionSignals>,
    pub rate_limited_log: RateLimitedLog,
    storage: Arc<SnapshotStorage>,
    tasks: Mutex<Vec<Task>>,
}

/// The opened storage on which a [`RaftInstance`] is started.
pub struct RaftStores {
    pub voter: VoterId,
    pub log: RaftLogStore,
    pub state_machine: MapStateMachine,
    pub serials: Arc<JournalSerials>,
}

impl RaftStores {
    /// Opens the applied store, gives the map to the subscriber, and starts the journal's writer. Blocks on the disk.
    pub fn open(host: &Host, options: &QuorumOptions, files: VoterFiles, known_serials: SerialMap) -> io::Result<Self> {
        let VoterFiles { voter, journal, content, snapshot } = files;
        let folder = options.directory.join(STORE_FOLDER);
        let store = match (options.open_store)(&folder).during("open", &folder) {
            // The store is only a cache, so on a full disk the voter runs without it.
            Err(error) if error.is_full() => Box::new(MemoryStore::default()),
            opened => opened?,
        };
        let (storage, start) = SnapshotStorage::open(host, voter, &options.directory, store, &content, snapshot);
        let state_machine = MapStateMachine::new(storage, start, &content, options.subscriber.clone())?;
        let serials = JournalSerials::new(host, &options.serials_file, voter, content.serial, known_serials);
        let log = RaftLogStore::start(host, journal, content, serials.clone());
        Ok(Self { voter, log, state_machine, serials })
    }
}

impl RaftInstance {
    /// Starts openraft and the background tasks. From here on, `status` publishes the new instance's status.
    pub async fn start(
        host: &Host,
        options: &QuorumOptions,
        stores: RaftStores,
        status: &watch::Sender<QuorumStatus>,
    ) -> Result<Arc<Self>, QuorumError> {
        let RaftStores { voter, log, state_machine, serials } = stores;
        let lease = options.lease;
        let storage = state_machine.storage.clone();
        let backlog_bytes = state_machine.backlog_bytes.subscribe();
        let config = openraft_config(lease)?;
        let environment = RuntimeEnvironment {
            host: host.clone(),
            election_timeout_min: Duration::from_millis(config.election_timeout_min),
            vote_timeout: VOTE_TIMEOUT_LEASES * lease,
        };
        let network = VoterNetwork {
            host: host.clone(),
            transport: options.transport.clone(),
            timeout: 5 * lease,
            vote_timeout: environment.vote_timeout,
            status: status.subscribe(),
            log: log.clone(),
            serials: serials.clone(),
            peer: Default::default(),
        };
        let raft = Raft::new(voter, config, network, log.clone(), state_machine);
        let raft = ENVIRONMENT.scope(environment, raft).await.map_err(quorum_error)?;
        status.send(first_status(&raft).await?);

        let election_signals = Arc::<ElectionSignals>::default();
        let campaigner =
            Campaigner { host: host.clone(), raft: raft.clone(), log: log.clone(), status: status.subscribe(), lease };
        let instance = Arc::new(Self {
            host: host.clone(),
            raft: raft.clone(),
            log,
            serials: serials.clone(),
            status: status.subscribe(),
            lease,
            election_signals: election_signals.clone(),
            rate_limited_log: RateLimitedLog::default(),
            storage: storage.clone(),
            tasks: Mutex::default(),
        });
        let mut statuses = status.subscribe();
        let weak_instance = Arc::downgrade(&instance);
        let watch_own_leadership = async move {
            statuses.wait_until(|status| status.leader == Some(voter)).await;
            if let Some(instance) = weak_instance.upgrade() {
                instance.on_leader_known();
            }
        };
        *instance.tasks.lock() = vec![
            host.spawn(async move { campaigner.run(&election_signals).await }),
            host.spawn(publish_status(raft.clone(), status.clone(), options.fatal.clone())),
            host.spawn(take_snapshots(raft, storage, backlog_bytes, options.snapshot_bytes, 5 * lease)),
            host.spawn(serials.run_save_loop()),
            host.spawn(watch_own_leadership),
        ];
        Ok(instance)
    }

    /// Call this when this voter hears from the leader, or becomes it. The first call ends the check for a journal
    /// rollback.
    pub fn on_leader_known(&self) {
        if self.serials.confirm() {
            self.log.write_start_marker(*self.raft.node_id());
        }
    }

    /// Stops openraft, and returns once nothing more will be written to the files.
    pub async fn stop(&self) -> Result<(), QuorumError> {
        self.raft.shutdown().await.map_err(quorum_error)?;
        self.log.close().await;
        let storage = self.storage.clone();
        let serials = self.serials.clone();
        let close = move || {
            storage.close();
            serials.close();
        };
        self.host.blocking(close).await;
        self.tasks.lock().clear();
        Ok(())
    }
}

/// The status just after startup. openraft's metrics are blank until its core has run once, so this waits for them.
/// Otherwise a voter that is in a quorum could be mistaken for an empty one.
async fn first_status(raft: &Raft<Types, MapStateMachine>) -> Result<QuorumStatus, QuorumError> {
    let has_members = raft.with_raft_state(|state| state.membership_state.effective().log_id().is_some());
    let has_members = has_members.await.map_err(quorum_error)?;
    let mut metrics = raft.server_metrics();
    while has_members && metrics.borrow_and_update().membership_config.log_id().is_none() {
        metrics.changed().await.map_err(quorum_error)?;
    }
    let status = QuorumStatus::from(&*metrics.borrow_watched());
    Ok(status)
}

fn openraft_config(lease: Duration) -> Result<Arc<Config>, QuorumError> {
    let lease_ms = lease.as_millis() as u64;
    let config = Config {
        heartbeat_interval: lease_ms / 6,
        election_timeout_min: lease_ms / 2,
        election_timeout_max: lease_ms,
        backoff: format!("{}ms", (lease_ms / 12).max(1)),
        // The `Campaigner` decides when to start an election.
        enable_elect: false,
        enable_pre_vote: Some(true),
        // A restarted leader would resume without an election, perhaps on a state machine that has rolled back.
        enable_leader_restore: Some(false),
        // A voter whose journal has rolled back is normally replaced. If no serial recorded how far it had come, the
        // rollback goes unnoticed, and the leader must send it the entries again.
        allow_log_reversion: Some(true),
        // `take_snapshots` decides when to take a snapshot.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: ENTRIES_KEPT_BEHIND_SNAPSHOT,
        ..Config::default()
    };
    config.validate().map(Arc::new).map_err(quorum_error)
}

/// Copies openraft's metrics to `status` until openraft stops. Raises `fatal` if it stopped because of an error.
async fn publish_status(raft: Raft<Types, MapStateMachine>, status: watch::Sender<QuorumStatus>, fatal: FatalSignal) {
    let mut metrics = raft.server_metrics();
    loop {
        status.send_if_different(QuorumStatus::from(&*metrics.borrow_and_update()));
        if metrics.changed().await.is_err() {
            break;
        }
    }
    if let Err(error) = &raft.metrics().borrow_watched().running_state
        && !matches!(error, openraft::errors::Fatal::Stopped)
    {
        fatal.raise(format!("the quorum cannot go on: {error}"));
    }
}

/// Triggers a snapshot whenever `limit` bytes of entries have been applied since the last one.
///
/// A failover rewrites much of the map, and a snapshot would compete with it. So the snapshot is put off for `grace`,
/// unless the backlog reaches twice the size of the last snapshot.
async fn take_snapshots(
    raft: Raft<Types, MapStateMachine>,
    storage: Arc<SnapshotStorage>,
    mut backlog_bytes: watch::Receiver<u64>,
    limit: u64,
    grace: Duration,
) {
    while backlog_bytes.changed().await.is_ok() {
        let needs_no_wait = |&bytes: &u64| bytes < limit || bytes >= 2 * storage.snapshot_bytes();
        // Whether the wait times out does not matter, since the backlog is checked again either way.
        let _ = timeout(grace, backlog_bytes.wait_until(needs_no_wait)).await;
        if *backlog_bytes.borrow() >= limit && raft.trigger().snapshot().await.is_err() {
            return;
        }
    }
}

impl From<&RaftServerMetrics<Types>> for QuorumStatus {
    fn from(metrics: &RaftServerMetrics<Types>) -> Self {
        Self {
            term: metrics.vote.leader_id.term,
            leader: metrics.current_leader,
            voters: metrics.membership_config.voter_ids().collect(),
            addresses: metrics.membership_config.nodes().map(|(&id, address)| (id, address.clone())).collect(),
        }
    }
}
