//! [`Quorum`], this crate's main interface: one node's part in the Raft quorum.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{FatalSignal, Host, watch};
use openraft::async_runtime::watch::WatchReceiver;
use openraft::raft::TransferLeaderRequest;
use openraft::type_config::alias::LogIdOf;
use openraft::{Instant, Raft, ReadPolicy};
use parking_lot::Mutex;

use crate::instance::{RaftInstance, RaftStores};
use crate::state_machine::MapStateMachine;
use crate::{ChangeBatch, MapSubscriber, OpenStore, QuorumId, RaftTransport, Types, VoterId, files, receive, serials};

/// What a node needs in order to start its [`Quorum`].
pub struct QuorumOptions {
    /// This node's identity, unless its journal names another or it has to restart as a new voter.
    pub voter: VoterId,
    /// Holds `journal`, `snapshot` and the folder `sled`.
    pub directory: PathBuf,
    /// The file that records each voter's newest journal serial. It lies outside `directory`, so that it survives a
    /// fault there.
    pub serials_file: PathBuf,
    /// Whether the node's other files show that it has been in a cluster. If so, an empty `directory` means lost Raft
    /// state.
    pub has_been_in_cluster: bool,
    /// Whether this node knows of no other voter to catch up from. If so, it refuses to start on damaged files.
    pub is_only_initial_voter: bool,
    /// How long a leader may act as one after a majority last confirmed it. The election timers are all derived from
    /// this.
    pub lease: Duration,
    /// How many bytes of entries are applied between snapshots.
    pub snapshot_bytes: u64,
    pub open_store: OpenStore,
    pub transport: Arc<dyn RaftTransport>,
    pub subscriber: Arc<dyn MapSubscriber>,
    pub fatal: FatalSignal,
}

/// This node's voter or learner. It stays valid when the node restarts as a new voter.
pub struct Quorum {
    host: Host,
    options: Arc<QuorumOptions>,
    instance: Mutex<Arc<RaftInstance>>,
    status: watch::Sender<QuorumStatus>,
}

/// This node's view of the quorum. An isolated leader still believes that it leads; see [`Quorum::holds_lease`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QuorumStatus {
    pub term: u64,
    pub leader: Option<VoterId>,
    pub voters: BTreeSet<VoterId>,
    /// The addresses of the voters and the learners. It is empty until this node has joined a quorum.
    pub addresses: BTreeMap<VoterId, String>,
}

/// How far the members' logs have come. Each end is the index after the last entry.
pub struct QuorumProgress {
    /// The end of the entries that this node has applied.
    pub committed_end: u64,
    pub log_ends: BTreeMap<VoterId, u64>,
    /// The time since each member last responded to this leader.
    pub time_since_response: BTreeMap<VoterId, Duration>,
}

/// Why an operation on the quorum failed, as a message.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct QuorumError(String);

pub(crate) fn quorum_error(error: impl ToString) -> QuorumError {
    QuorumError(error.to_string())
}

impl Quorum {
    /// Opens the voter's files, gives the stored map to the subscriber, and starts Raft.
    pub async fn start(host: &Host, options: QuorumOptions) -> Result<Self, QuorumError> {
        let options = Arc::new(options);
        let open = {
            let host = host.clone();
            let options = options.clone();
            move || {
                let known_serials = serials::load(&*host.disk, &options.serials_file);
                let files = files::open(&host, &options, &known_serials)?;
                RaftStores::open(&host, &options, files, known_serials)
            }
        };
        let stores = host.blocking(open).await.map_err(quorum_error)?;
        let status = watch::Sender::new(QuorumStatus::default());
        let instance = RaftInstance::start(host, &options, stores, &status).await?;
        Ok(Self { host: host.clone(), options, instance: Mutex::new(instance), status })
    }

    /// Returns when another voter proves that this voter's journal has rolled back. This voter then takes no part in
    /// the quorum until [`Self::restart_as_new_voter`] is called.
    pub async fn wait_for_journal_rollback(&self) {
        let mut rolled_back = self.instance().serials.rolled_back.subscribe();
        rolled_back.wait_until(|&has_rolled_back| has_rolled_back).await;
    }

    /// Quarantines this voter's files because of `reason`, and continues as a new voter that is in no quorum yet.
    pub async fn restart_as_new_voter(&self, reason: String) -> Result<(), QuorumError> {
        let old = self.instance();
        old.stop().await?;
        let host = self.host.clone();
        let options = self.options.clone();
        let open = move || {
            let files = files::recreate_as_new_voter(&host, &options, &reason)?;
            RaftStores::open(&host, &options, files, old.serials.known())
        };
        let stores = self.host.blocking(open).await.map_err(quorum_error)?;
        let new = RaftInstance::start(&self.host, &self.options, stores, &self.status).await?;
        *self.instance.lock() = new;
        Ok(())
    }

    pub fn voter(&self) -> VoterId {
        *self.instance().raft.node_id()
    }

    /// The quorum's id, or `None` until this node has joined a quorum.
    pub fn id(&self) -> Option<QuorumId> {
        self.instance().log.quorum_id()
    }

    pub fn status(&self) -> watch::Receiver<QuorumStatus> {
        self.status.subscribe()
    }

    /// Creates a new quorum. The caller must have made sure that none of `initial_voters` has ever been in one.
    pub async fn initialize(&self, initial_voters: BTreeMap<VoterId, String>) -> Result<(), QuorumError> {
        self.instance().log.prepare_to_initialize(QuorumId { restored_ms: 0, random: self.host.random() });
        self.raft().initialize(initial_voters).await.map_err(quorum_error)
    }

    /// Handles a request that another voter sent through its [`RaftTransport`], and returns the encoded response.
    pub async fn receive(&self, message: &[u8]) -> io::Result<Vec<u8>> {
        receive::receive(&self.instance(), message).await
    }

    /// Waits until the subscriber has been given everything that was ever committed. Fails unless this node is the
    /// leader.
    pub async fn catch_up_as_leader(&self) -> Result<(), QuorumError> {
        self.raft().ensure_linearizable(ReadPolicy::ReadIndex).await.map(drop).map_err(quorum_error)
    }

    /// Whether this node is the leader, and a majority has confirmed that within the lease.
    pub async fn holds_lease(&self) -> bool {
        self.raft().get_read_linearizer(ReadPolicy::LeaseRead).await.is_ok()
    }

    /// Replicates `batch`, and returns once it is applied on this node. After an error it may still be applied.
    pub async fn commit(&self, batch: ChangeBatch) -> Result<(), QuorumError> {
        let is_applied = self.raft().client_write(batch).await.map_err(quorum_error)?.data;
        if is_applied {
            Ok(())
        } else {
            Err(quorum_error("the batch was based on an outdated version of the metadata"))
        }
    }

    /// Call this when the process of `node` is known to be dead. If it was the leader, an election starts without
    /// waiting for its lease to expire.
    pub async fn on_node_death(&self, node: i32) {
        let vote = self.raft().server_metrics().borrow_watched().vote;
        if vote.committed && vote.leader_id.node_id.node == node && node != self.voter().node {
            // A leadership transfer to any node but this one ends the leader's lease on this voter, so this fakes one
            // from the dead leader to itself. An election still needs a majority that has done the same. If this fails,
            // the lease expires by itself.
            let _ = self
                .raft()
                .handle_transfer_leader(TransferLeaderRequest::new(vote, vote.leader_id.node_id, None))
                .await;
            self.instance().election_signals.leader_died.notify_one();
        }
    }

    /// The voters that can be counted on: those that no membership change in progress is adding or removing.
    pub fn stable_voters(&self) -> BTreeSet<VoterId> {
        let committed = self.raft().server_metrics().borrow_watched().committed_membership_config.clone();
        let voter_sets = committed.membership().get_joint_config();
        committed.voter_ids().filter(|voter| voter_sets.iter().all(|set| set.contains(voter))).collect()
    }

    /// The progress of replication. Only the leader knows that of the other members.
    pub fn progress(&self) -> QuorumProgress {
        let metrics = self.raft().metrics().borrow_watched().clone();
        let end_after = |id: Option<LogIdOf<Types>>| id.map_or(0, |id| id.index + 1);
        let ends = metrics.replication.into_iter().flatten().map(|(voter, matched)| (voter, end_after(matched)));
        let response_ages = metrics
            .heartbeat
            .into_iter()
            .flatten()
            .filter_map(|(voter, responded_at)| Some((voter, responded_at?.into_inner().elapsed())));
        QuorumProgress {
            committed_end: end_after(metrics.last_applied),
            log_ends: ends.collect(),
            time_since_response: response_ages.collect(),
        }
    }

    /// If this node is the leader, transfers leadership to the most up-to-date responsive voter that `is_eligible`
    /// accepts, and waits for a new leader. Does nothing if there is no such voter.
    pub async fn transfer_leadership(&self, is_eligible: impl Fn(VoterId) -> bool) -> Result<(), QuorumError> {
        let me = self.voter();
        let QuorumStatus { leader, voters, .. } = self.status.borrow().clone();
        let candidates = voters.into_iter().filter(|&voter| {
            leader == Some(me) && voter != me && self.has_recent_response_from(voter) && is_eligible(voter)
        });
        if let Some(successor) = candidates.max_by_key(|&voter| self.matched_index(voter)) {
            self.raft().trigger().transfer_leader(successor).await.map_err(quorum_error)?;
            self.status().wait_until(|status| status.leader.is_some_and(|leader| leader != me)).await;
        }
        Ok(())
    }

    pub async fn stop(&self) -> Result<(), QuorumError> {
        self.instance().stop().await
    }

    /// Whether `member` has responded to this leader within half a lease. It is always true for this node itself.
    pub fn has_recent_response_from(&self, member: VoterId) -> bool {
        self.has_response_within(member, self.options.lease / 2)
    }

    /// Whether `member` has responded to this leader within the last `period`. It is always true for this node itself.
    pub fn has_response_within(&self, member: VoterId, period: Duration) -> bool {
        member == self.voter()
            || self.progress().time_since_response.get(&member).is_some_and(|&elapsed| elapsed < period)
    }

    /// How long it is since this node heard from a leader, or was one.
    pub fn time_without_leader(&self) -> Duration {
        self.instance().election_signals.last_contact().map_or(Duration::MAX, |contact| contact.elapsed())
    }

    fn instance(&self) -> Arc<RaftInstance> {
        self.instance.lock().clone()
    }

    pub(crate) fn raft(&self) -> Raft<Types, MapStateMachine> {
        self.instance().raft.clone()
    }

    /// The index of the last entry that `voter` is known to have. Only the leader knows it.
    pub(crate) fn matched_index(&self, voter: VoterId) -> Option<u64> {
        Some(self.raft().metrics().borrow_watched().replication.as_ref()?.get(&voter)?.as_ref()?.index)
    }
}
