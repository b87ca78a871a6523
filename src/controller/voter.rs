//! A node with the controller role: starting its member of the Raft quorum, and serving the other nodes.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_host::{Address, Task};
use floodmark_metadata::decide::{Command, RaiseFormat, Register, SetBrokerState};
use floodmark_metadata::timeline::Actor;
use floodmark_metadata::{AppliedMetadata, BrokerState};
use floodmark_peer::{AuthenticatedConnection, Channel, PeerError};
use floodmark_raft::{OpenStore, Quorum, QuorumError, QuorumOptions, VoterId};
use floodmark_wire::{ApiError, DirectoryId, ErrorCode, NodeId, RELEASE};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::active::{self, QueuedCommand};
use crate::failure_detector::FailureDetector;
use crate::protocol::{
    CallerHistory, ControlRequest, ControlResponse, ControllerRequest, ProbeResponse, VoterHistory, VoterView,
};
use crate::{ControlPlane, membership};

pub(crate) const QUORUM_FOLDER: &str = "quorum";
const SERIALS_FILE: &str = "quorum-serials";
const COMMAND_QUEUE_LENGTH: usize = 1024;
/// How long a metadata fetch is held when there is no newer metadata.
pub(crate) const METADATA_FETCH_WAIT: Duration = Duration::from_secs(2);

/// What [`Voter::start`] needs besides the control plane.
pub struct VoterOptions {
    pub node: NodeId,
    pub directory: DirectoryId,
    /// Where the other nodes reach this one.
    pub address: Address,
    pub open_store: OpenStore,
}

/// A node's part in the quorum, whether it has a vote yet or is a learner. It runs the failure detector all the time,
/// and the active controller while it leads.
pub struct Voter {
    pub(crate) control: ControlPlane,
    pub(crate) quorum: Arc<Quorum>,
    pub(crate) address: Address,
    pub(crate) failure_detector: Arc<FailureDetector>,
    /// Whether another voter has shown that this one's journal, and its own record of that journal's length, are older
    /// copies.
    pub(crate) is_state_rolled_back: AtomicBool,
    /// The version of Floodmark that each node with the controller role has last said it runs.
    pub(crate) releases: Mutex<BTreeMap<NodeId, String>>,
    commands: mpsc::Sender<QueuedCommand>,
    _tasks: [Task; 3],
}

impl Voter {
    pub(crate) async fn start(control: &ControlPlane, options: VoterOptions) -> Result<Arc<Self>, QuorumError> {
        let ControlPlane { host, config, timeouts, .. } = control;
        let directory = if host.planted_bugs().has(Bug::VoterKeepsIdentity) { 0 } else { options.directory.0 };
        let quorum_options = QuorumOptions {
            voter: VoterId { node: options.node.0, directory },
            directory: config.metadata_dir.join(QUORUM_FOLDER),
            serials_file: config.metadata_dir.join(SERIALS_FILE),
            has_been_in_cluster: control.peers.cluster_id().is_some(),
            is_only_initial_voter: config.initial_voters.iter().all(|initial_voter| {
                initial_voter.address == options.address || initial_voter.id == Some(options.node)
            }),
            lease: timeouts.controller_lease,
            snapshot_bytes: config.snapshot_bytes,
            open_store: options.open_store,
            transport: Arc::new(control.clone()),
            subscriber: control.metadata.clone(),
            fatal: control.fatal.clone(),
        };
        // A sole initial voter needs no warning: it does not start without its files, and its error says so.
        if !quorum_options.is_only_initial_voter && config.log_dirs.iter().any(|path| *path != config.metadata_dir) {
            let control = control.clone();
            host.blocking(move || warn_of_misplaced_files(&control)).await;
        }
        let quorum = Arc::new(Quorum::start(host, quorum_options).await?);
        let (commands, queue) = mpsc::channel(COMMAND_QUEUE_LENGTH);
        let failure_detector = Arc::new(FailureDetector::new(control, quorum.clone()));
        let controller = active::run(control.clone(), quorum.clone(), failure_detector.clone(), queue);
        let detector = failure_detector.clone();
        let tasks = [
            host.spawn(controller),
            host.spawn(async move { detector.run().await }),
            host.spawn(membership::clean_up_membership(quorum.clone(), *timeouts)),
        ];
        Ok(Arc::new(Self {
            control: control.clone(),
            quorum,
            address: options.address,
            failure_detector,
            is_state_rolled_back: false.into(),
            releases: Mutex::new([(options.node, RELEASE.to_owned())].into()),
            commands,
            _tasks: tasks,
        }))
    }

    /// Where the other nodes reach this one.
    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn node_id(&self) -> NodeId {
        NodeId(self.quorum.voter().node)
    }

    /// Transfers the quorum's leadership to a healthy voter, if this node has it, so that stopping costs no election
    /// timeout.
    pub(crate) async fn transfer_leadership(&self) {
        self.failure_detector.assess_brokers();
        let VoterView { suspected, inactive, .. } = self.failure_detector.view.borrow().clone();
        let is_healthy = |voter: VoterId| suspected.iter().chain(&inactive).all(|broker| broker.id.0 != voter.node);
        let outcome =
            timeout(self.control.timeouts.controller_lease, self.quorum.transfer_leadership(is_healthy)).await;
        tracing::debug!("handing over the quorum: {outcome:?}");
    }

    pub(crate) async fn stop(&self) -> Result<(), QuorumError> {
        self.quorum.stop().await
    }

    /// Serves one node's requests in order, until the connection fails or turns into a heartbeat connection.
    pub async fn serve_node(
        &self,
        authenticated: AuthenticatedConnection,
    ) -> Result<std::convert::Infallible, PeerError> {
        let acls = self.control.metadata.image().access.acls.clone();
        let ControlPlane { peers, health, .. } = &self.control;
        let (mut connection, channel) = peers.accept(authenticated, &[Channel::Control, Channel::Relay], &acls).await?;
        drop(acls);
        if channel == Channel::Relay {
            return peers.serve_relay(connection, |target| health.voters_heard_directly().contains(target)).await;
        }
        loop {
            let request = connection.receive().await?;
            if let ControlRequest::Heartbeats(node) = request {
                self.releases.lock().extend(node.voter.map(|id| (id, node.release.clone())));
                return Err(self.failure_detector.serve_heartbeats(connection, node).await);
            }
            let response = tokio::select! {
                biased;
                response = self.handle(request) => response,
                () = connection.frames.closed() => return Err(io::Error::from(io::ErrorKind::ConnectionAborted).into()),
            };
            connection.send(&response).await?;
        }
    }

    pub(crate) async fn handle(&self, request: ControlRequest) -> ControlResponse {
        match request {
            ControlRequest::Raft(message) => match self.quorum.receive(&message).await {
                Ok(response) => ControlResponse::Done { result: Ok(response.into()), version: 0 },
                Err(error) => invalid_request(error),
            },
            ControlRequest::Probe => ControlResponse::success(&self.probe_response()),
            ControlRequest::Heartbeats(_) => invalid_request("heartbeats need a connection of their own"),
            ControlRequest::Controller(caller, request) => match self.handle_as_controller(caller, request).await {
                Some(response) => response,
                None => ControlResponse::NotController(self.leader_address().filter(|leader| *leader != self.address)),
            },
        }
    }

    /// Serves a request that needs the active controller. `None` if this node is not, or stops being, that controller.
    async fn handle_as_controller(&self, caller: CallerHistory, request: ControllerRequest) -> Option<ControlResponse> {
        // An isolated leader must not go on reassuring the brokers on its side of the network.
        if !self.quorum.holds_lease().await {
            return None;
        }
        let has_history =
            || caller.applied_metadata.is_none_or(|applied| self.control.metadata.image().continues_from(applied));
        if !has_history() {
            // A new leader may not have applied all that is committed.
            self.quorum.catch_up_as_leader().await.ok()?;
            if !has_history() {
                return Some(ControlResponse::LacksHistory(self.quorum.id()));
            }
        }
        if caller.quorum.is_some() && caller.quorum != self.quorum.id() {
            return Some(ControlResponse::OtherQuorum);
        }
        match request {
            ControllerRequest::Join(member, address) => Some(
                self.admit(member, &address).await.map_or_else(invalid_request, |()| ControlResponse::success(&())),
            ),
            ControllerRequest::Activate(broker) => {
                self.failure_detector.clear_suspicion(broker);
                self.decide(SetBrokerState { broker, state: BrokerState::Active }.into(), None).await
            }
            ControllerRequest::NewestVersion => {
                self.quorum.catch_up_as_leader().await.ok()?;
                Some(ControlResponse::success(&self.control.metadata.image().version))
            }
            ControllerRequest::Describe => {
                // A new leader does not yet know which change of voters was the last to commit.
                self.quorum.catch_up_as_leader().await.ok()?;
                Some(ControlResponse::success(&self.describe()))
            }
            ControllerRequest::AddVoter(selector) => Some(ControlResponse::from_result(self.add_voter(selector).await)),
            ControllerRequest::RemoveVoter(selector) => self.remove_voter(selector).await,
            ControllerRequest::RemoveLearner(id) => Some(ControlResponse::from_result(self.remove_learner(id).await)),
            ControllerRequest::Decide(command, actor) => {
                let check = match &command {
                    Command::RaiseFormat(raise) => self.check_members_support_format(*raise).await,
                    Command::Register(registration) => self.check_not_a_copy(registration).await,
                    _ => Ok(()),
                };
                match check {
                    Ok(()) => self.decide(command, actor).await,
                    Err(refusal) => Some(ControlResponse::error(refusal)),
                }
            }
            ControllerRequest::FetchMetadata(version) => Some(self.fetch_metadata(caller, version).await),
        }
    }

    /// Responds with the metadata after `version`, waiting a while for some if there is none yet.
    async fn fetch_metadata(&self, caller: CallerHistory, version: u64) -> ControlResponse {
        let metadata = self.control.metadata.clone();
        // Restored metadata does not follow from the caller's version, whatever the version numbers say.
        let is_restored = match caller.applied_metadata {
            Some(AppliedMetadata::Position(position)) => metadata.image().is_restored_since(position),
            _ => false,
        };
        if !is_restored {
            // On a timeout the response is an empty delta.
            let _ =
                timeout(METADATA_FETCH_WAIT, metadata.watch_image().wait_until(|image| image.version > version)).await;
        }
        let quorum = self.quorum.id();
        // Encoding the whole image of a large cluster takes longer than heartbeats can wait, so it is a blocking job.
        let encode = move || {
            let delta = if is_restored { metadata.snapshot() } else { metadata.delta_after(version) };
            ControlResponse::success(&(quorum, delta))
        };
        self.control.host.blocking(encode).await
    }

    /// Refuses a registration from a process that runs on a copy of a running broker's data directory. The directory's
    /// lock keeps out a second process on the same directory, but not one on a copy.
    async fn check_not_a_copy(&self, registration: &Register) -> Result<(), ApiError> {
        let image = self.control.metadata.image();
        let Some(previous) = image.broker(registration.id) else { return Ok(()) };
        let has_same_disks = previous.directories.iter().any(|directory| registration.directories.contains(directory));
        // After a restart of the whole cluster, this voter has seen none of the former processes. Waiting for each to
        // time out would only delay brokers that have evidently replaced them, since they hold the same ports.
        let is_plain_restart =
            previous.endpoints == registration.endpoints && !self.failure_detector.has_seen(previous.incarnation);
        if previous.incarnation == registration.incarnation || !has_same_disks || is_plain_restart {
            return Ok(());
        }
        if self.failure_detector.is_running(previous).await {
            let problem = format!(
                "broker {} is running, and this process has a copy of its data directory; a new broker needs an empty \
                 directory and an id of its own",
                registration.id
            );
            return Err(ApiError::new(ErrorCode::InvalidRegistration, problem));
        }
        Ok(())
    }

    /// Queues a command for the active controller, and waits for its response. `None` if this node does not lead.
    async fn decide(&self, command: Command, actor: Option<Actor>) -> Option<ControlResponse> {
        let (response_sender, response) = oneshot::channel();
        self.commands.send(QueuedCommand { command, actor, response_sender }).await.ok()?;
        response.await.ok()
    }

    /// Checks that every voter and learner understands the new format level.
    async fn check_members_support_format(&self, raise: RaiseFormat) -> Result<(), ApiError> {
        let members = self.quorum.status().borrow().addresses.clone();
        for (member, address) in members {
            if raise.level <= self.control.metadata.image().format_level {
                continue;
            }
            let probe_result = match self.control.address_of(member, &address).filter(|_| member != self.quorum.voter())
            {
                Some(address) => self.probe(&address).await,
                None => Ok(self.probe_response()),
            };
            let newest = probe_result
                .map_err(|reason| {
                    raise.refusal(format_args!("node {member} did not report its newest format level ({reason})"))
                })?
                .newest_format;
            if newest < raise.level {
                return Err(raise.refusal(format_args!("node {member} understands only up to {newest}")));
            }
        }
        Ok(())
    }

    pub(crate) fn probe_response(&self) -> ProbeResponse {
        let is_in_quorum = !self.quorum.status().borrow().addresses.is_empty();
        let history = if is_in_quorum {
            VoterHistory::InQuorum
        } else if self.control.peers.cluster_id().is_some() {
            VoterHistory::Lost
        } else {
            VoterHistory::Empty
        };
        ProbeResponse { voter: self.quorum.voter(), history, newest_format: self.control.peers.format_levels().newest }
    }

    pub(crate) fn leader_address(&self) -> Option<Address> {
        let status = self.quorum.status();
        let status = status.borrow();
        match status.leader? {
            leader if leader == self.quorum.voter() => Some(self.address.clone()),
            leader => self.control.address_of(leader, status.addresses.get(&leader)?),
        }
    }
}

/// Warns if the quorum's files are in another log directory. `metadata.log.dir` defaults to the first of `log.dirs`, so
/// a new first entry leaves those files behind. Does blocking I/O.
fn warn_of_misplaced_files(ControlPlane { host, config, .. }: &ControlPlane) {
    let has_files = |path: &Path| host.disk.list(&path.join(QUORUM_FOLDER)).is_ok_and(|names| !names.is_empty());
    if !has_files(&config.metadata_dir)
        && let Some(other) = config.log_dirs.iter().find(|path| has_files(path))
    {
        tracing::warn!(
            "the quorum's files are in {other:?}, and this node looks for them in {:?}; to use them, set \
             metadata.log.dir to {other:?}",
            config.metadata_dir
        );
    }
}

fn invalid_request(problem: impl ToString) -> ControlResponse {
    ControlResponse::error(ApiError::new(ErrorCode::InvalidRequest, problem.to_string()))
}
