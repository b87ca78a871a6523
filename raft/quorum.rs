//! One node's part in the quorum.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{Fatal, Host, IoContext, Task, watch};
use openraft::async_runtime::watch::WatchReceiver;
use openraft::metrics::RaftServerMetrics;
use openraft::raft::TransferLeaderRequest;
use openraft::type_config::alias::LogIdOf;
use openraft::{Config, Instant, Raft, ReadPolicy, SnapshotPolicy};
use tokio::time::timeout;

use crate::campaign::{Campaigner, Vigil};
use crate::journal::Journal;
use crate::log_store::LogStore;
use crate::network::{self, Network};
use crate::runtime::HOST;
use crate::state_machine::StateMachine;
use crate::storage::Storage;
use crate::{Batch, JOURNAL_FILE, MemoryStore, OpenStore, Subscriber, Transport, Types, VoterId};

/// A follower that is only this far behind a snapshot catches up from the log instead.
const ENTRIES_KEPT_BEHIND_SNAPSHOT: u64 = 8;

pub struct QuorumOptions {
    pub voter: VoterId,
    /// Holds `journal`, `snapshot` and the folder `sled`.
    pub directory: PathBuf,
    /// How long a leader counts as one after a majority last confirmed it. Every other timer scales with this.
    pub lease: Duration,
    pub snapshot_bytes: u64,
    pub open_store: OpenStore,
    pub transport: Arc<dyn Transport>,
    pub subscriber: Arc<dyn Subscriber>,
    pub fatal: Fatal,
}

pub struct Quorum {
    host: Host,
    pub(crate) raft: Raft<Types, StateMachine>,
    storage: Arc<Storage>,
    status: watch::Receiver<Status>,
    lease: Duration,
    vigil: Arc<Vigil>,
    _tasks: [Task; 3],
}

/// What this node believes. A leader that is cut off goes on believing that it leads; see [`Quorum::holds_lease`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub term: u64,
    pub leader: Option<VoterId>,
    pub voters: BTreeSet<VoterId>,
    /// Of the voters and the learners. Empty until this node has been brought into a quorum.
    pub addresses: BTreeMap<VoterId, String>,
}

/// Ends are counted in log entries.
pub struct Progress {
    pub committed_end: u64,
    pub log_ends: BTreeMap<VoterId, u64>,
    /// The time since each last answered.
    pub silences: BTreeMap<VoterId, Duration>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct QuorumError(String);

pub(crate) fn failed(error: impl ToString) -> QuorumError {
    QuorumError(error.to_string())
}

impl Quorum {
    pub async fn start(host: &Host, options: QuorumOptions) -> Result<Self, QuorumError> {
        let QuorumOptions { voter, directory, lease, snapshot_bytes, open_store, transport, subscriber, fatal } =
            options;
        let opener = host.clone();
        let open = move || open_storage(&opener, voter, &directory, open_store, subscriber);
        let (log_store, state_machine) = host.blocking(open).await.map_err(failed)?;
        let (storage, backlog_bytes) = (state_machine.storage.clone(), state_machine.backlog_bytes.subscribe());

        let status = watch::Sender::new(Status::default());
        let network = Network::new(host.clone(), transport, 5 * lease, status.subscribe());
        let raft = Raft::new(voter, config(lease)?, network, log_store, state_machine);
        let raft = HOST.scope(host.clone(), raft).await.map_err(failed)?;
        // The metrics are blank until the core has run once, and a voter must never pass for an empty one.
        let stored = raft
            .with_raft_state(|state| state.membership_state.effective().log_id().is_some())
            .await
            .map_err(failed)?;
        let mut metrics = raft.server_metrics();
        while stored && metrics.borrow_and_update().membership_config.log_id().is_none() {
            metrics.changed().await.map_err(failed)?;
        }
        status.send(Status::from(&*metrics.borrow_watched()));
        let campaigner = Campaigner { host: host.clone(), raft: raft.clone(), status: status.subscribe(), lease };
        let vigil = Arc::<Vigil>::default();
        Ok(Self {
            host: host.clone(),
            storage: storage.clone(),
            status: status.subscribe(),
            lease,
            vigil: vigil.clone(),
            _tasks: [
                host.spawn(async move { campaigner.run(&vigil).await }),
                host.spawn(publish_status(raft.clone(), status, fatal)),
                host.spawn(take_snapshots(raft.clone(), storage, backlog_bytes, snapshot_bytes, 5 * lease)),
            ],
            raft,
        })
    }

    pub fn voter(&self) -> VoterId {
        *self.raft.node_id()
    }

    pub fn status(&self) -> watch::Receiver<Status> {
        self.status.clone()
    }

    /// Founds the quorum. The caller has made sure that none of `founders` has ever been in one.
    pub async fn found(&self, founders: BTreeMap<VoterId, String>) -> Result<(), QuorumError> {
        self.raft.initialize(founders).await.map_err(failed)
    }

    /// Answers a message that another voter gave to its [`Transport`].
    pub async fn receive(&self, message: &[u8]) -> io::Result<Vec<u8>> {
        network::receive(&self.raft, &self.vigil, message).await
    }

    /// Succeeds on the leader, once its subscriber has heard of everything that was ever committed.
    pub async fn catch_up_as_leader(&self) -> Result<(), QuorumError> {
        self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.map(drop).map_err(failed)
    }

    /// Whether this node leads, and a majority has confirmed that lately.
    pub async fn holds_lease(&self) -> bool {
        self.raft.get_read_linearizer(ReadPolicy::LeaseRead).await.is_ok()
    }

    /// Returns once the batch is applied here. After an error it may be applied all the same.
    pub async fn commit(&self, batch: Batch) -> Result<(), QuorumError> {
        let is_applied = self.raft.client_write(batch).await.map_err(failed)?.data;
        if is_applied { Ok(()) } else { Err(failed("the batch was decided on a version that is gone")) }
    }

    /// For when the process of `node` is known to be gone. If it led, its lease is not waited for.
    pub async fn note_death(&self, node: i32) {
        let vote = self.raft.server_metrics().borrow_watched().vote;
        if vote.committed && vote.leader_id.node_id.node == node && node != self.voter().node {
            // A transfer to anyone else ends the lease here. It still takes a majority that has done so to elect.
            let _ =
                self.raft.handle_transfer_leader(TransferLeaderRequest::new(vote, vote.leader_id.node_id, None)).await;
            self.vigil.leader_died.notify_one();
        }
    }

    /// Those whose votes can be counted on: a change that is under way neither gives nor takes them.
    pub fn settled_voters(&self) -> BTreeSet<VoterId> {
        let committed = self.raft.server_metrics().borrow_watched().committed_membership_config.clone();
        let sets = committed.membership().get_joint_config();
        committed.voter_ids().filter(|voter| sets.iter().all(|set| set.contains(voter))).collect()
    }

    /// How far the log has come. Only the leader knows that of the others.
    pub fn progress(&self) -> Progress {
        let metrics = self.raft.metrics().borrow_watched().clone();
        let end_after = |id: Option<LogIdOf<Types>>| id.map_or(0, |id| id.index + 1);
        let ends = metrics.replication.into_iter().flatten().map(|(voter, matched)| (voter, end_after(matched)));
        let heard =
            metrics.heartbeat.into_iter().flatten().filter_map(|(voter, at)| Some((voter, at?.into_inner().elapsed())));
        Progress { committed_end: end_after(metrics.last_applied), log_ends: ends.collect(), silences: heard.collect() }
    }

    /// If this node leads, passes that to the most up-to-date voter that `is_fit`, and waits for it to take over.
    pub async fn hand_over(&self, is_fit: impl Fn(VoterId) -> bool) -> Result<(), QuorumError> {
        let (me, Status { leader, voters, .. }) = (self.voter(), self.status.borrow().clone());
        let candidates =
            voters.into_iter().filter(|&voter| leader == Some(me) && voter != me && self.hears(voter) && is_fit(voter));
        if let Some(successor) = candidates.max_by_key(|&voter| self.matched_index(voter)) {
            self.raft.trigger().transfer_leader(successor).await.map_err(failed)?;
            self.status().wait_until(|status| status.leader.is_some_and(|leader| leader != me)).await;
        }
        Ok(())
    }

    pub async fn stop(&self) -> Result<(), QuorumError> {
        self.raft.shutdown().await.map_err(failed)?;
        let storage = self.storage.clone();
        self.host.blocking(move || storage.close()).await;
        Ok(())
    }

    /// Whether this node, as the leader, has heard from `member` just now.
    pub fn hears(&self, member: VoterId) -> bool {
        member == self.voter() || self.progress().silences.get(&member).is_some_and(|&silence| silence < self.lease / 2)
    }

    /// How long it is since this node heard from a leader, or was one.
    pub fn time_without_leader(&self) -> Duration {
        self.vigil.last_contact().map_or(Duration::MAX, |contact| contact.elapsed())
    }

    pub(crate) fn matched_index(&self, voter: VoterId) -> Option<u64> {
        Some(self.raft.metrics().borrow_watched().replication.as_ref()?.get(&voter)?.as_ref()?.index)
    }
}

pub(crate) fn open_storage(
    host: &Host,
    voter: VoterId,
    directory: &Path,
    open_store: OpenStore,
    subscriber: Arc<dyn Subscriber>,
) -> io::Result<(LogStore, StateMachine)> {
    host.disk.create_dir_all(directory).during("create", directory)?;
    host.disk.sync_parent(directory)?;
    let (journal, content) = Journal::open(host.disk.clone(), &directory.join(JOURNAL_FILE))?;
    let folder = directory.join("sled");
    let store = match open_store(&folder).during("open", &folder) {
        Err(error) if error.is_full() => Box::new(MemoryStore::default()),
        opened => opened?,
    };
    let (storage, start) = Storage::open(host, voter, directory, store, &content)?;
    let state_machine = StateMachine::new(storage, start, &content, subscriber)?;
    Ok((LogStore::start(host, journal, content), state_machine))
}

fn config(lease: Duration) -> Result<Arc<Config>, QuorumError> {
    let lease_ms = lease.as_millis() as u64;
    let config = Config {
        heartbeat_interval: lease_ms / 6,
        election_timeout_min: lease_ms / 2,
        election_timeout_max: lease_ms,
        backoff: format!("{}ms", (lease_ms / 12).max(1)),
        enable_elect: false,
        enable_pre_vote: Some(true),
        // A restarted leader would resume without an election, perhaps on a state machine that has rolled back.
        enable_leader_restore: Some(false),
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: ENTRIES_KEPT_BEHIND_SNAPSHOT,
        ..Config::default()
    };
    config.validate().map(Arc::new).map_err(failed)
}

async fn publish_status(raft: Raft<Types, StateMachine>, status: watch::Sender<Status>, fatal: Fatal) {
    let mut metrics = raft.server_metrics();
    loop {
        status.send_if_different(Status::from(&*metrics.borrow_and_update()));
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

/// A failover rewrites much of the map. It is given `grace` to end in, before a snapshot competes with it.
async fn take_snapshots(
    raft: Raft<Types, StateMachine>,
    storage: Arc<Storage>,
    mut backlog_bytes: watch::Receiver<u64>,
    limit: u64,
    grace: Duration,
) {
    while backlog_bytes.changed().await.is_ok() {
        let needs_no_wait = |&bytes: &u64| bytes < limit || bytes >= 2 * storage.snapshot_bytes();
        let _ = timeout(grace, backlog_bytes.wait_until(needs_no_wait)).await;
        if *backlog_bytes.borrow() >= limit && raft.trigger().snapshot().await.is_err() {
            return;
        }
    }
}

impl From<&RaftServerMetrics<Types>> for Status {
    fn from(metrics: &RaftServerMetrics<Types>) -> Self {
        Self {
            term: metrics.vote.leader_id.term,
            leader: metrics.current_leader,
            voters: metrics.membership_config.voter_ids().collect(),
            addresses: metrics.membership_config.nodes().map(|(&id, address)| (id, address.clone())).collect(),
        }
    }
}
