//! A node with the controller role: its seat in the quorum, and the requests that it answers.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use floodmark_host::{Address, Listener, Socket, Task};
use floodmark_metadata::BrokerState;
use floodmark_metadata::decide::{BrokerLife, Command, SetBrokerState};
use floodmark_peer::{Connection, Lane, MAX_HELLO_BYTES, PeerError};
use floodmark_raft::{OpenStore, Quorum, QuorumError, QuorumOptions, Transport, VoterId};
use floodmark_wire::{ApiError, DirectoryId, ErrorCode, FrameReader, NodeId};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::Control;
use crate::active::{self, Work};
use crate::protocol::{History, Reply, Request, Standing};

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
    work: mpsc::Sender<Work>,
    _controller: Task,
}

impl Voter {
    pub async fn start(control: &Control, options: VoterOptions) -> Result<Arc<Self>, QuorumError> {
        let Control { host, config, .. } = control;
        let quorum = QuorumOptions {
            voter: VoterId { node: options.node.0, directory: options.directory.0 },
            directory: config.metadata_dir.join("quorum"),
            election_timeout: config.timers.election_timeout,
            snapshot_bytes: config.snapshot_bytes,
            open_store: options.open_store,
            transport: Arc::new(control.clone()),
            subscriber: control.feed.clone(),
            fatal: control.fatal.clone(),
        };
        let quorum = Arc::new(Quorum::start(host, quorum).await?);
        let (work, queue) = mpsc::channel(QUEUE_LENGTH);
        let controller = host.spawn(active::run(control.clone(), quorum.clone(), queue));
        Ok(Arc::new(Self { control: control.clone(), quorum, address: options.address, work, _controller: controller }))
    }

    /// Serves a controller listener until the task is dropped.
    pub fn serve(self: &Arc<Self>, listener: Box<dyn Listener>) -> Task {
        let (voter, host) = (self.clone(), self.control.host.clone());
        let serve = move |socket: Socket| {
            let voter = voter.clone();
            async move {
                let remote = socket.remote;
                let Err(error) = voter.converse(socket).await;
                tracing::debug!("closed the controller connection from {remote}: {error}");
            }
        };
        self.control.host.spawn(async move { host.serve(listener, serve).await })
    }

    /// Passes on the quorum's leadership, if this node has it, so that stopping costs no election timeout.
    pub async fn hand_over(&self) {
        let image = self.control.feed.image();
        let is_fit =
            |voter: VoterId| image.broker(NodeId(voter.node)).is_none_or(|broker| broker.state == BrokerState::Active);
        let outcome = timeout(self.control.config.timers.election_timeout, self.quorum.hand_over(is_fit)).await;
        tracing::debug!("handing over the quorum: {outcome:?}");
    }

    pub async fn stop(&self) -> Result<(), QuorumError> {
        self.quorum.stop().await
    }

    async fn converse(&self, socket: Socket) -> Result<std::convert::Infallible, PeerError> {
        let mut connection =
            Connection { frames: FrameReader::new(socket.reader, MAX_HELLO_BYTES), writer: socket.writer };
        let hello = timeout(HELLO_TIMEOUT, connection.frames.next()).await.map_err(io::Error::from)??;
        self.control.peers.accept(&mut connection, &hello, Some(Lane::Control)).await?;
        loop {
            let request = connection.receive().await?;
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
            Request::Raft(message) => Some(match self.quorum.receive(&message).await {
                Ok(reply) => Reply::Done { result: Ok(reply.into()), version: 0 },
                Err(error) => failure(error.to_string()),
            }),
            Request::Probe => Some(Reply::value(&self.standing())),
            // A leader that is cut off must not go on reassuring the brokers on its side.
            _ if !self.quorum.holds_lease().await => None,
            Request::Join(newcomer, address) => Some(match self.quorum.admit(newcomer, address.to_string()).await {
                Ok(()) => Reply::value(&()),
                Err(error) => failure(error.to_string()),
            }),
            Request::Heartbeat(broker) => self.heartbeat(broker).await,
            Request::Decide(command) => self.decide(command).await,
            Request::Follow(version) => {
                let mut images = self.control.feed.images();
                let _ = timeout(FOLLOW_WAIT, images.wait_until(|image| image.version > version)).await;
                Some(Reply::value(&self.control.feed.news_after(version)))
            }
        };
        reply.unwrap_or_else(|| Reply::NotController(self.leader_address().filter(|leader| *leader != self.address)))
    }

    async fn heartbeat(&self, broker: BrokerLife) -> Option<Reply> {
        let image = self.control.feed.image();
        if broker.find(&image).is_ok() {
            self.work.send(Work::Heard(broker.id)).await.ok()?;
        }
        match broker.is_active(&image) {
            true => Some(Reply::value(&())),
            false => self.decide(SetBrokerState { broker, state: BrokerState::Active }.into()).await,
        }
    }

    async fn decide(&self, command: Command) -> Option<Reply> {
        let (sender, reply) = oneshot::channel();
        self.work.send(Work::Decide(command, sender)).await.ok()?;
        reply.await.ok()
    }

    pub(crate) fn standing(&self) -> Standing {
        let history = match (self.quorum.status().borrow().addresses.is_empty(), self.control.peers.cluster_id()) {
            (false, _) => History::InQuorum,
            (true, Some(_)) => History::Lost,
            (true, None) => History::Empty,
        };
        Standing { voter: self.quorum.voter(), history }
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

impl Control {
    /// `controller.quorum.voters` wins over the address that a voter joined with, so that voters can be moved.
    fn address_of(&self, voter: VoterId, joined_with: &str) -> Option<Address> {
        let listed = self.config.seeds.iter().find(|seed| seed.id == Some(NodeId(voter.node)));
        listed.map(|seed| seed.address.clone()).or_else(|| joined_with.parse().ok())
    }
}

#[async_trait]
impl Transport for Control {
    async fn call(&self, to: VoterId, address: &str, message: Vec<u8>) -> io::Result<Vec<u8>> {
        let address = self.address_of(to, address).ok_or(io::ErrorKind::AddrNotAvailable)?;
        match self.peers.call(&address, &Request::Raft(message.into())).await.map_err(io::Error::other)? {
            Reply::Done { result, .. } => result.map(Into::into).map_err(io::Error::other),
            Reply::NotController(_) => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}
