//! One node's part in the quorum.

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

pub struct QuorumOptions {
    /// Who this node is, unless its journal says otherwise or it has to start over.
    pub voter: VoterId,
    /// Holds `journal`, `snapshot` and the folder `sled`.
    pub directory: PathBuf,
    /// Notes how far the voters' journals have come. It lies outside `directory`, so that it outlasts a fault there.
    pub serials_file: PathBuf,
    /// Whether the node's other files show that it has been in a cluster, so that an empty `directory` is a loss.
    pub has_been_in_cluster: bool,
    /// Whether this node knows of no other voter to catch up from. It then does not start on damaged files.
    pub is_only_initial_voter: bool,
    /// How long a leader counts as one after a majority last confirmed it. Every other timer scales with this.
    pub lease: Duration,
    pub snapshot_bytes: u64,
    pub open_store: OpenStore,
    pub transport: Arc<dyn RaftTransport>,
    pub subscriber: Arc<dyn MapSubscriber>,
    pub fatal: FatalSignal,
}

pub struct Quorum {
    host: Host,
    options: Arc<QuorumOptions>,
    instance: Mutex<Arc<RaftInstance>>,
    status: watch::Sender<QuorumStatus>,
}

/// What this node believes. A leader that is cut off goes on believing that it leads; see [`Quorum::holds_lease`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QuorumStatus {
    pub term: u64,
    pub leader: Option<VoterId>,
    pub voters: BTreeSet<VoterId>,
    /// Of the voters and the learners. Empty until this node has been brought into a quorum.
    pub addresses: BTreeMap<VoterId, String>,
}

/// Ends are counted in log entries.
pub struct QuorumProgress {
    pub committed_end: u64,
    pub log_ends: BTreeMap<VoterId, u64>,
    /// The time since each last answered.
    pub time_since_response: BTreeMap<VoterId, Duration>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct QuorumError(String);

pub(crate) fn quorum_error(error: impl ToString) -> QuorumError {
    QuorumError(error.to_string())
}

impl Quorum {
    pub async fn start(host: &Host, options: QuorumOptions) -> Result<Self, QuorumError> {
        let options = Arc::new(options);
        let open = {
            let host = host.clone();
            let options = options.clone();
            move || {
                let known = serials::load(&*host.disk, &options.serials_file);
                let files = files::open(&host, &options, &known)?;
                RaftStores::open(&host, &options, files, known)
            }
        };
        let stores = host.blocking(open).await.map_err(quorum_error)?;
        let status = watch::Sender::new(QuorumStatus::default());
        let instance = RaftInstance::start(host, &options, stores, &status).await?;
        Ok(Self { host: host.clone(), options, instance: Mutex::new(instance), status })
    }

    /// Ends if another voter proves that this one's journal has gone back. This voter then takes part in nothing until
    /// it has started over.
    pub async fn wait_for_journal_rollback(&self) {
        let mut went_back = self.instance().serials.rolled_back.subscribe();
        went_back.wait_until(|&went_back| went_back).await;
    }

    /// Keeps this voter's files aside because of `reason`, and goes on as a new voter that is in no quorum yet.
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

    /// `None` until this node has been brought into a quorum.
    pub fn id(&self) -> Option<QuorumId> {
        self.instance().log.quorum_id()
    }

    pub fn status(&self) -> watch::Receiver<QuorumStatus> {
        self.status.subscribe()
    }

    /// Founds the quorum. The caller has made sure that none of `founders` has ever been in one.
    pub async fn initialize(&self, founders: BTreeMap<VoterId, String>) -> Result<(), QuorumError> {
        self.instance().log.prepare_to_initialize(QuorumId { restored_ms: 0, random: self.host.random() });
        self.raft().initialize(founders).await.map_err(quorum_error)
    }

    /// Answers a message that another voter gave to its [`Transport`].
    pub async fn receive(&self, message: &[u8]) -> io::Result<Vec<u8>> {
        receive::receive(&self.instance(), message).await
    }

    /// Succeeds on the leader, once its subscriber has heard of everything that was ever committed.
    pub async fn catch_up_as_leader(&self) -> Result<(), QuorumError> {
        self.raft().ensure_linearizable(ReadPolicy::ReadIndex).await.map(drop).map_err(quorum_error)
    }

    /// Whether this node leads, and a majority has confirmed that lately.
    pub async fn holds_lease(&self) -> bool {
        self.raft().get_read_linearizer(ReadPolicy::LeaseRead).await.is_ok()
    }

    /// Returns once the batch is applied here. After an error it may be applied all the same.
    pub async fn commit(&self, batch: ChangeBatch) -> Result<(), QuorumError> {
        let is_applied = self.raft().client_write(batch).await.map_err(quorum_error)?.data;
        if is_applied { Ok(()) } else { Err(quorum_error("the batch was decided on a version that is gone")) }
    }

    /// For when the process of `node` is known to be gone. If it led, its lease is not waited for.
    pub async fn on_node_death(&self, node: i32) {
        let vote = self.raft().server_metrics().borrow_watched().vote;
        if vote.committed && vote.leader_id.node_id.node == node && node != self.voter().node {
            // A transfer to anyone else ends the lease here. It still takes a majority that has done so to elect.
            let _ = self
                .raft()
                .handle_transfer_leader(TransferLeaderRequest::new(vote, vote.leader_id.node_id, None))
                .await;
            self.instance().election_signals.leader_died.notify_one();
        }
    }

    /// Those whose votes can be counted on: a change that is under way neither gives nor takes them.
    pub fn stable_voters(&self) -> BTreeSet<VoterId> {
        let committed = self.raft().server_metrics().borrow_watched().committed_membership_config.clone();
        let sets = committed.membership().get_joint_config();
        committed.voter_ids().filter(|voter| sets.iter().all(|set| set.contains(voter))).collect()
    }

    /// How far the log has come. Only the leader knows that of the others.
    pub fn progress(&self) -> QuorumProgress {
        let metrics = self.raft().metrics().borrow_watched().clone();
        let end_after = |id: Option<LogIdOf<Types>>| id.map_or(0, |id| id.index + 1);
        let ends = metrics.replication.into_iter().flatten().map(|(voter, matched)| (voter, end_after(matched)));
        let heard =
            metrics.heartbeat.into_iter().flatten().filter_map(|(voter, at)| Some((voter, at?.into_inner().elapsed())));
        QuorumProgress {
            committed_end: end_after(metrics.last_applied),
            log_ends: ends.collect(),
            time_since_response: heard.collect(),
        }
    }

    /// If this node leads, passes that to the most up-to-date voter that `is_fit`, and waits for it to take over.
    pub async fn transfer_leadership(&self, is_fit: impl Fn(VoterId) -> bool) -> Result<(), QuorumError> {
        let (me, QuorumStatus { leader, voters, .. }) = (self.voter(), self.status.borrow().clone());
        let candidates = voters.into_iter().filter(|&voter| {
            leader == Some(me) && voter != me && self.has_recent_response_from(voter) && is_fit(voter)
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

    /// Whether this node, as the leader, has heard from `member` just now.
    pub fn has_recent_response_from(&self, member: VoterId) -> bool {
        member == self.voter()
            || self.progress().time_since_response.get(&member).is_some_and(|&silence| silence < self.options.lease / 2)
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

    pub(crate) fn matched_index(&self, voter: VoterId) -> Option<u64> {
        Some(self.raft().metrics().borrow_watched().replication.as_ref()?.get(&voter)?.as_ref()?.index)
    }
}
