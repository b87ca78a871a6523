//! A node with the controller role: its seat in the quorum, and the requests that it answers.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use floodmark_host::{Address, Bug, Listener, Socket, Task};
use floodmark_metadata::BrokerState;
use floodmark_metadata::decide::{Command, RaiseFormat, SetBrokerState};
use floodmark_peer::{Lane, MAX_HELLO_BYTES, PeerError, is_hello, refuse_hello};
use floodmark_raft::{OpenStore, Quorum, QuorumError, QuorumOptions, VoterId};
use floodmark_security::{Entrance, Guest, Terms, Ticket};
use floodmark_wire::{ApiError, DirectoryId, ErrorCode, NodeId};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::active::{self, Work};
use crate::monitor::Monitor;
use crate::protocol::{History, Reply, Request, Standing, View};
use crate::{Control, seats};

pub(crate) const QUORUM_FOLDER: &str = "quorum";
const QUEUE_LENGTH: usize = 1024;
/// How long a request for news is held when there is none.
pub(crate) const FOLLOW_WAIT: Duration = Duration::from_secs(2);
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

pub struct VoterOptions {
    pub node: NodeId,
    pub directory: DirectoryId,
    /// Where the other nodes reach this one.
    pub address: Address,
    pub open_store: OpenStore,
}

pub struct Voter {
    pub(crate) control: Control,
    pub(crate) quorum: Arc<Quorum>,
    pub(crate) address: Address,
    pub(crate) monitor: Arc<Monitor>,
    /// Its quorum files are gone and its identity is not, so the others count on votes and entries that it has forgotten.
    pub(crate) has_amnesia: AtomicBool,
    work: mpsc::Sender<Work>,
    _tasks: [Task; 3],
}

impl Voter {
    pub async fn start(control: &Control, options: VoterOptions) -> Result<Arc<Self>, QuorumError> {
        let Control { host, config, .. } = control;
        let directory = if host.planted().has(Bug::VoterKeepsIdentity) { 0 } else { options.directory.0 };
        let quorum = QuorumOptions {
            voter: VoterId { node: options.node.0, directory },
            directory: config.metadata_dir.join(QUORUM_FOLDER),
            lease: config.timers.controller_lease,
            snapshot_bytes: config.snapshot_bytes,
            open_store: options.open_store,
            transport: Arc::new(control.clone()),
            subscriber: control.feed.clone(),
            fatal: control.fatal.clone(),
        };
        let quorum = Arc::new(Quorum::start(host, quorum).await?);
        let (work, queue) = mpsc::channel(QUEUE_LENGTH);
        let monitor = Arc::new(Monitor::new(control, quorum.clone()));
        let (controller, watcher) =
            (active::run(control.clone(), quorum.clone(), monitor.clone(), queue), monitor.clone());
        let tasks = [
            host.spawn(controller),
            host.spawn(async move { watcher.run().await }),
            host.spawn(seats::tidy_up(quorum.clone(), config.timers)),
        ];
        let (control, address, has_amnesia) = (control.clone(), options.address, AtomicBool::default());
        let voter = Self { control, quorum, address, monitor, has_amnesia, work, _tasks: tasks };
        voter.has_amnesia.store(voter.standing().history == History::Lost, SeqCst);
        Ok(Arc::new(voter))
    }

    /// Where the other nodes reach this one.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Serves a controller listener until the task is dropped.
    pub fn serve(self: &Arc<Self>, listener: Box<dyn Listener>, entrance: Arc<Entrance>) -> Task {
        let (voter, host) = (self.clone(), self.control.host.clone());
        let serve = move |socket: Socket| {
            let (voter, entrance, ticket) =
                (voter.clone(), entrance.clone(), entrance.issue_ticket(socket.remote, None)?);
            Some(async move {
                let Some(guest) = voter.receive(&entrance, socket, ticket).await else { return };
                let remote = guest.remote;
                let Err(error) = voter.converse(guest).await;
                tracing::debug!("closed the controller connection from {remote}: {error}");
            })
        };
        self.control.host.spawn(async move { host.serve(listener, serve).await })
    }

    /// Passes on the quorum's leadership, if this node has it, so that stopping costs no election timeout.
    pub async fn hand_over(&self) {
        self.monitor.judge();
        let View { suspected, inactive, .. } = self.monitor.view.borrow().clone();
        let is_fit = |voter: VoterId| suspected.iter().chain(&inactive).all(|broker| broker.id.0 != voter.node);
        let outcome = timeout(self.control.config.timers.controller_lease, self.quorum.hand_over(is_fit)).await;
        tracing::debug!("handing over the quorum: {outcome:?}");
    }

    pub async fn stop(&self) -> Result<(), QuorumError> {
        self.quorum.stop().await
    }

    async fn receive(&self, entrance: &Entrance, socket: Socket, mut ticket: Ticket) -> Option<Guest> {
        let terms = Terms {
            max_frame_bytes: MAX_HELLO_BYTES,
            budget: None,
            patience: HELLO_TIMEOUT,
            access: &|| self.control.feed.image().access.clone(),
            answer_early: &|frame| {
                Err(if is_hello(&frame) {
                    refuse_hello()
                } else {
                    "it is a client, and this listener is for nodes".into()
                })
            },
        };
        entrance.receive(socket, &mut ticket, terms).await
    }

    async fn converse(&self, guest: Guest) -> Result<std::convert::Infallible, PeerError> {
        let acls = self.control.feed.image().access.acls.clone();
        let (mut connection, _) = self.control.peers.accept(guest, &[Lane::Control], &acls).await?;
        drop(acls);
        loop {
            let request = connection.receive().await?;
            if let Request::Heartbeats(node) = request {
                return Err(self.monitor.listen(connection, node).await);
            }
            let reply = tokio::select! {
                biased;
                reply = self.handle(request) => reply,
                () = connection.frames.closed() => return Err(io::Error::from(io::ErrorKind::ConnectionAborted).into()),
            };
            connection.send(&reply).await?;
        }
    }

    pub(crate) async fn handle(&self, request: Request) -> Reply {
        let failure = |error: String| Reply::refusal(ApiError::new(ErrorCode::InvalidRequest, error));
        let reply = match request {
            Request::Raft(_) if self.has_amnesia.load(SeqCst) => Some(failure("its quorum files are gone".to_owned())),
            Request::Raft(message) => Some(match self.quorum.receive(&message).await {
                Ok(reply) => Reply::Done { result: Ok(reply.into()), version: 0 },
                Err(error) => failure(error.to_string()),
            }),
            Request::Probe => Some(Reply::value(&self.standing())),
            Request::Heartbeats(_) => Some(failure("heartbeats need a connection of their own".to_owned())),
            // A leader that is cut off must not go on reassuring the brokers on its side.
            _ if !self.quorum.holds_lease().await => None,
            Request::Join(newcomer, address) => Some(match self.admit(newcomer, &address).await {
                Ok(()) => Reply::value(&()),
                Err(error) => failure(error.to_string()),
            }),
            Request::Forget(member) => {
                let outcome = self.quorum.demote(member).await.and(self.quorum.dismiss([member].into()).await);
                outcome.ok().map(|()| Reply::value(&()))
            }
            Request::Activate(broker) => {
                self.monitor.acquit(broker);
                self.decide(SetBrokerState { broker, state: BrokerState::Active }.into()).await
            }
            Request::NewestVersion => {
                let is_confirmed = self.quorum.catch_up_as_leader().await.is_ok();
                is_confirmed.then(|| Reply::value(&self.control.feed.image().version))
            }
            // A new leader does not yet know which change of voters was the last to commit.
            Request::Describe => self.quorum.catch_up_as_leader().await.ok().map(|()| Reply::value(&self.describe())),
            Request::AddVoter(seat) => Some(Reply::of(self.add_voter(seat).await)),
            Request::RemoveVoter(seat) => self.remove_voter(seat).await,
            Request::Decide(Command::RaiseFormat(raise)) => match self.check_members(raise).await {
                Ok(()) => self.decide(raise.into()).await,
                Err(refusal) => Some(Reply::refusal(refusal)),
            },
            Request::Decide(command) => self.decide(command).await,
            Request::Follow(version) => {
                let mut images = self.control.feed.images();
                let _ = timeout(FOLLOW_WAIT, images.wait_until(|image| image.version > version)).await;
                // The whole image of a large cluster takes longer to encode than a heartbeat can wait.
                let feed = self.control.feed.clone();
                Some(self.control.host.blocking(move || Reply::value(&feed.news_after(version))).await)
            }
        };
        reply.unwrap_or_else(|| Reply::NotController(self.leader_address().filter(|leader| *leader != self.address)))
    }

    async fn decide(&self, command: Command) -> Option<Reply> {
        let (sender, reply) = oneshot::channel();
        self.work.send((command, sender)).await.ok()?;
        reply.await.ok()
    }

    /// Whether every voter and learner would understand the new format.
    async fn check_members(&self, raise: RaiseFormat) -> Result<(), ApiError> {
        let members = self.quorum.status().borrow().addresses.clone();
        for (member, address) in members.into_iter().filter(|_| raise.level > self.control.feed.image().format_level) {
            let standing = match self.control.address_of(member, &address).filter(|_| member != self.quorum.voter()) {
                Some(address) => self.probe(&address).await,
                None => Ok(self.standing()),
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

    pub(crate) fn standing(&self) -> Standing {
        let history = match (self.quorum.status().borrow().addresses.is_empty(), self.control.peers.cluster_id()) {
            (false, _) => History::InQuorum,
            (true, Some(_)) => History::Lost,
            (true, None) => History::Empty,
        };
        Standing { voter: self.quorum.voter(), history, newest_format: self.control.peers.formats().newest }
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
