//! A node with the controller role: its seat in the quorum, and the requests that it answers.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use floodmark_host::{Address, Bug, Listener, Socket, Task};
use floodmark_metadata::decide::{Command, RaiseFormat, Register, SetBrokerState};
use floodmark_metadata::{AppliedMetadata, BrokerState};
use floodmark_peer::{Channel, MAX_HELLO_BYTES, PeerError, is_hello, refuse_hello};
use floodmark_raft::{OpenStore, Quorum, QuorumError, QuorumOptions, VoterId};
use floodmark_security::{AcceptOptions, AuthenticatedConnection, ConnectionPermit, SecureListener};
use floodmark_wire::{ApiError, DirectoryId, ErrorCode, NodeId};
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
/// How long a request for news is held when there is none.
pub(crate) const METADATA_FETCH_WAIT: Duration = Duration::from_secs(2);
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

pub struct VoterOptions {
    pub node: NodeId,
    pub directory: DirectoryId,
    /// Where the other nodes reach this one.
    pub address: Address,
    pub open_store: OpenStore,
}

pub struct Voter {
    pub(crate) control: ControlPlane,
    pub(crate) quorum: Arc<Quorum>,
    pub(crate) address: Address,
    pub(crate) failure_detector: Arc<FailureDetector>,
    /// Whether another voter has shown that this one's journal, and its own note of that journal, are older copies.
    pub(crate) is_state_rolled_back: AtomicBool,
    commands: mpsc::Sender<QueuedCommand>,
    _tasks: [Task; 3],
}

impl Voter {
    pub async fn start(control: &ControlPlane, options: VoterOptions) -> Result<Arc<Self>, QuorumError> {
        let ControlPlane { host, config, .. } = control;
        let directory = if host.planted_bugs().has(Bug::VoterKeepsIdentity) { 0 } else { options.directory.0 };
        let quorum = QuorumOptions {
            voter: VoterId { node: options.node.0, directory },
            directory: config.metadata_dir.join(QUORUM_FOLDER),
            serials_file: config.metadata_dir.join(SERIALS_FILE),
            has_been_in_cluster: control.peers.cluster_id().is_some(),
            is_only_initial_voter: config
                .initial_voters
                .iter()
                .all(|seed| seed.address == options.address || seed.id == Some(options.node)),
            lease: config.timeouts.controller_lease,
            snapshot_bytes: config.snapshot_bytes,
            open_store: options.open_store,
            transport: Arc::new(control.clone()),
            subscriber: control.metadata.clone(),
            fatal: control.fatal.clone(),
        };
        // The only founder does not start without its files, and says that in its error.
        if !quorum.is_only_initial_voter && config.log_dirs.iter().any(|path| *path != config.metadata_dir) {
            let control = control.clone();
            host.blocking(move || warn_of_misplaced_files(&control)).await;
        }
        let quorum = Arc::new(Quorum::start(host, quorum).await?);
        let (work, queue) = mpsc::channel(COMMAND_QUEUE_LENGTH);
        let monitor = Arc::new(FailureDetector::new(control, quorum.clone()));
        let (controller, watcher) =
            (active::run(control.clone(), quorum.clone(), monitor.clone(), queue), monitor.clone());
        let tasks = [
            host.spawn(controller),
            host.spawn(async move { watcher.run().await }),
            host.spawn(membership::clean_up_membership(quorum.clone(), config.timeouts)),
        ];
        Ok(Arc::new(Self {
            control: control.clone(),
            quorum,
            address: options.address,
            failure_detector: monitor,
            is_state_rolled_back: false.into(),
            commands: work,
            _tasks: tasks,
        }))
    }

    /// Where the other nodes reach this one.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Serves a controller listener until the task is dropped.
    pub fn serve(self: &Arc<Self>, listener: Box<dyn Listener>, entrance: Arc<SecureListener>) -> Task {
        let (voter, host) = (self.clone(), self.control.host.clone());
        let serve = move |socket: Socket| {
            let (voter, entrance, ticket) =
                (voter.clone(), entrance.clone(), entrance.acquire_permit(socket.remote, None)?);
            Some(async move {
                let Some(guest) = voter.authenticate(&entrance, socket, ticket).await else { return };
                let remote = guest.remote;
                let login = guest.session.stored_login();
                let mut images = voter.control.metadata.watch_image();
                let revoked = images.wait_until(|image| login.as_ref().is_some_and(|it| it.is_revoked(&image.access)));
                tokio::select! {
                    biased;
                    () = revoked, if login.is_some() => entrance.log_closed_connection(remote, "its user has been deleted"),
                    Err(error) = voter.serve_connection(guest) => {
                        tracing::debug!("closed the controller connection from {remote}: {error}");
                    }
                }
            })
        };
        self.control.host.spawn(async move { host.serve(listener, serve).await })
    }

    /// Passes on the quorum's leadership, if this node has it, so that stopping costs no election timeout.
    pub async fn transfer_leadership(&self) {
        self.failure_detector.assess_brokers();
        let VoterView { suspected, inactive, .. } = self.failure_detector.view.borrow().clone();
        let is_fit = |voter: VoterId| suspected.iter().chain(&inactive).all(|broker| broker.id.0 != voter.node);
        let outcome =
            timeout(self.control.config.timeouts.controller_lease, self.quorum.transfer_leadership(is_fit)).await;
        tracing::debug!("handing over the quorum: {outcome:?}");
    }

    pub async fn stop(&self) -> Result<(), QuorumError> {
        self.quorum.stop().await
    }

    async fn authenticate(
        &self,
        entrance: &SecureListener,
        socket: Socket,
        mut ticket: ConnectionPermit,
    ) -> Option<AuthenticatedConnection> {
        let terms = AcceptOptions {
            max_frame_bytes: MAX_HELLO_BYTES,
            budget: None,
            first_frame_timeout: HELLO_TIMEOUT,
            access: &|| self.control.metadata.image().access.clone(),
            respond_before_login: &|frame| {
                Err(if is_hello(&frame) {
                    refuse_hello()
                } else {
                    "it is a client, and this listener is for nodes".into()
                })
            },
        };
        entrance.accept(socket, &mut ticket, terms).await
    }

    async fn serve_connection(&self, guest: AuthenticatedConnection) -> Result<std::convert::Infallible, PeerError> {
        let acls = self.control.metadata.image().access.acls.clone();
        let (mut connection, _) = self.control.peers.accept(guest, &[Channel::Control], &acls).await?;
        drop(acls);
        loop {
            let request = connection.receive().await?;
            if let ControlRequest::Heartbeats(node) = request {
                return Err(self.failure_detector.serve_heartbeats(connection, node).await);
            }
            let reply = tokio::select! {
                biased;
                reply = self.handle(request) => reply,
                () = connection.frames.closed() => return Err(io::Error::from(io::ErrorKind::ConnectionAborted).into()),
            };
            connection.send(&reply).await?;
        }
    }

    pub(crate) async fn handle(&self, request: ControlRequest) -> ControlResponse {
        match request {
            ControlRequest::Raft(message) => match self.quorum.receive(&message).await {
                Ok(reply) => ControlResponse::Done { result: Ok(reply.into()), version: 0 },
                Err(error) => invalid_request(error),
            },
            ControlRequest::Probe => ControlResponse::success(&self.probe_response()),
            ControlRequest::Heartbeats(_) => invalid_request("heartbeats need a connection of their own"),
            ControlRequest::Controller(caller, request) => match self.handle_as_controller(caller, request).await {
                Some(reply) => reply,
                None => ControlResponse::NotController(self.leader_address().filter(|leader| *leader != self.address)),
            },
        }
    }

    /// `None` if this node is not the active controller.
    async fn handle_as_controller(&self, caller: CallerHistory, request: ControllerRequest) -> Option<ControlResponse> {
        // A leader that is cut off must not go on reassuring the brokers on its side.
        if !self.quorum.holds_lease().await {
            return None;
        }
        let has_history =
            || caller.applied_metadata.is_none_or(|acted_on| self.control.metadata.image().continues_from(acted_on));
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
            ControllerRequest::Join(newcomer, address) => Some(
                self.admit(newcomer, &address).await.map_or_else(invalid_request, |()| ControlResponse::success(&())),
            ),
            ControllerRequest::Activate(broker) => {
                self.failure_detector.clear_suspicion(broker);
                self.decide(SetBrokerState { broker, state: BrokerState::Active }.into()).await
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
            ControllerRequest::AddVoter(seat) => Some(ControlResponse::from_result(self.add_voter(seat).await)),
            ControllerRequest::RemoveVoter(seat) => self.remove_voter(seat).await,
            ControllerRequest::Decide(command) => {
                let check = match &command {
                    Command::RaiseFormat(raise) => self.check_members_support_format(*raise).await,
                    Command::Register(registration) => self.check_not_a_copy(registration).await,
                    _ => Ok(()),
                };
                match check {
                    Ok(()) => self.decide(command).await,
                    Err(refusal) => Some(ControlResponse::error(refusal)),
                }
            }
            ControllerRequest::FetchMetadata(version) => Some(self.fetch_metadata(caller, version).await),
        }
    }

    async fn fetch_metadata(&self, caller: CallerHistory, version: u64) -> ControlResponse {
        let feed = self.control.metadata.clone();
        // Restored metadata does not follow from the caller's version, whatever their numbers.
        let is_restored = matches!(caller.applied_metadata, Some(AppliedMetadata::Position(position)) if feed.image().is_restored_since(position));
        if !is_restored {
            let _ = timeout(METADATA_FETCH_WAIT, feed.watch_image().wait_until(|image| image.version > version)).await;
        }
        let quorum = self.quorum.id();
        // The whole image of a large cluster takes longer to encode than a heartbeat can wait.
        let encode = move || {
            let news = if is_restored { feed.snapshot() } else { feed.delta_after(version) };
            ControlResponse::success(&(quorum, news))
        };
        self.control.host.blocking(encode).await
    }

    /// A directory's lock keeps out a second process on that directory, but not one on a copy of it.
    async fn check_not_a_copy(&self, registration: &Register) -> Result<(), ApiError> {
        let image = self.control.metadata.image();
        let Some(previous) = image.broker(registration.id) else { return Ok(()) };
        let has_same_disks = previous.directories.iter().any(|directory| registration.directories.contains(directory));
        // After a restart of the whole cluster no former process is heard of. Waiting to hear from each would only delay
        // the brokers, which hold the same ports as before.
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

    async fn decide(&self, command: Command) -> Option<ControlResponse> {
        let (sender, reply) = oneshot::channel();
        self.commands.send((command, sender)).await.ok()?;
        reply.await.ok()
    }

    /// Whether every voter and learner would understand the new format.
    async fn check_members_support_format(&self, raise: RaiseFormat) -> Result<(), ApiError> {
        let members = self.quorum.status().borrow().addresses.clone();
        for (member, address) in
            members.into_iter().filter(|_| raise.level > self.control.metadata.image().format_level)
        {
            let standing = match self.control.address_of(member, &address).filter(|_| member != self.quorum.voter()) {
                Some(address) => self.probe(&address).await,
                None => Ok(self.probe_response()),
            };
            let newest = standing
                .map_err(|why| raise.refusal(format_args!("node {member} cannot be asked ({why})")))?
                .newest_format;
            if newest < raise.level {
                return Err(raise.refusal(format_args!("node {member} understands only up to {newest}")));
            }
        }
        Ok(())
    }

    pub(crate) fn probe_response(&self) -> ProbeResponse {
        let history = match (self.quorum.status().borrow().addresses.is_empty(), self.control.peers.cluster_id()) {
            (false, _) => VoterHistory::InQuorum,
            (true, Some(_)) => VoterHistory::Lost,
            (true, None) => VoterHistory::Empty,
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

/// `metadata.log.dir` defaults to the first of `log.dirs`, so a new first entry leaves the quorum's files behind. Blocks.
fn warn_of_misplaced_files(ControlPlane { host, config, .. }: &ControlPlane) {
    let has_files = |path: &Path| host.disk.list(&path.join(QUORUM_FOLDER)).is_ok_and(|names| !names.is_empty());
    if !has_files(&config.metadata_dir)
        && let Some(other) = config.log_dirs.iter().find(|path| has_files(path))
    {
        tracing::warn!(
            "the quorum's files are in {other:?}, and this node looks for them in {:?}; to use them, set metadata.log.dir \
             to {other:?}",
            config.metadata_dir
        );
    }
}

fn invalid_request(problem: impl ToString) -> ControlResponse {
    ControlResponse::error(ApiError::new(ErrorCode::InvalidRequest, problem.to_string()))
}
