//! One listener's way in: from an accepted socket to the first frame of somebody who has shown who they are.

use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_config::Endpoint;
use floodmark_host::{Complaints, Host, Payload, Socket, SocketWriter, complain};
use floodmark_wire::{Budget, FrameError, FrameReader};
use tokio::time::timeout;

use crate::doorman::Door;
use crate::gate::Gate;
use crate::{Access, Doorman, Refusal, Session, Ticket};

/// How the first record of TLS begins, read as the upper half of a frame's size.
const TLS_HANDSHAKE: i32 = 0x1603;

pub struct Entrance {
    gate: Arc<Gate>,
    door: Door,
    doorman: Arc<Doorman>,
    complaints: Complaints,
}

/// What the owner of a listener decides.
pub struct Terms<'a> {
    /// These three hold from the login on. `patience` is for the first frame.
    pub max_frame_bytes: usize,
    pub budget: Option<Arc<Budget>>,
    pub patience: Duration,
    pub access: &'a (dyn Fn() -> Access + Sync),
    /// For what may come before a login: ApiVersions, and a frame that is not Kafka's.
    pub answer_early: &'a (dyn Fn(Bytes) -> Result<Payload, Refusal> + Sync),
}

pub struct Guest {
    pub frames: FrameReader,
    pub writer: Box<dyn SocketWriter>,
    pub remote: SocketAddr,
    pub session: Session,
    pub first_frame: Bytes,
}

/// Why a connection got no further, unless it merely went away.
struct Trouble(Option<String>);

impl From<io::Error> for Trouble {
    fn from(error: io::Error) -> Self {
        Self(matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::Other).then(|| error.to_string()))
    }
}

impl Entrance {
    /// Blocks. One that is not `for_clients` has room only for those who are still saying who they are.
    pub fn open(
        host: &Host,
        endpoint: &Endpoint,
        doorman: Arc<Doorman>,
        for_clients: bool,
        for_nodes: bool,
    ) -> Result<Self, String> {
        let (name, max_count) = (endpoint.name.as_str(), if for_clients { endpoint.max_connections } else { 0 });
        let gate =
            Gate::open(host, name, &endpoint.security).map_err(|problem| format!("listener {name}: {problem}"))?;
        let door = Door { name: name.into(), max_count, is_for_nodes: for_nodes };
        Ok(Self { gate, door, doorman, complaints: Complaints::default() })
    }

    pub fn name(&self) -> &Arc<str> {
        &self.door.name
    }

    /// `objection` is any reason of the caller's own for not taking a client.
    pub fn issue_ticket(&self, remote: SocketAddr, objection: Option<String>) -> Option<Ticket> {
        self.doorman.admit(&self.door, remote.ip(), objection).inspect_err(|reason| self.report(remote, reason)).ok()
    }

    /// Says why a connection was closed.
    pub fn report(&self, remote: SocketAddr, reason: impl Display) {
        complain!(self.complaints, "listener {} closed the connection from {remote}: {reason}", self.name());
    }

    pub async fn receive(&self, socket: Socket, ticket: &mut Ticket, terms: Terms<'_>) -> Option<Guest> {
        let (remote, setup_timeout) = (socket.remote, self.gate.config.setup_timeout);
        let receive = async {
            let too_slow = |_| Trouble(Some("it took longer than socket.connection.setup.timeout.ms".to_owned()));
            let (mut frames, writer, session) =
                timeout(setup_timeout, self.secure(socket, &terms)).await.map_err(too_slow)??;
            frames.set_max_frame_bytes(terms.max_frame_bytes);
            frames.set_budget(terms.budget.clone());
            let first_frame = timeout(terms.patience, frames.next()).await.map_err(|_| Trouble(None))?;
            let first_frame = first_frame.map_err(|error| explain(error, "socket.request.max.bytes"))?;
            Ok(Guest { frames, writer, remote, session, first_frame })
        };
        // Boxed, or every connection would carry room for all this.
        match ticket.unless_evicted(Box::pin(receive)).await {
            Ok(Ok(guest)) => return Some(guest),
            Ok(Err(Trouble(None))) => {
                tracing::debug!("the connection from {remote} has ended before its first request")
            }
            Ok(Err(Trouble(Some(reason)))) | Err(reason) => self.report(remote, reason),
        }
        None
    }

    async fn secure(
        &self,
        socket: Socket,
        terms: &Terms<'_>,
    ) -> Result<(FrameReader, Box<dyn SocketWriter>, Session), Trouble> {
        let (Socket { reader, mut writer, .. }, mut session) = self.gate.admit(socket).await?;
        let mut frames =
            FrameReader::new(reader, self.gate.config.sasl.as_ref().map_or(0, |sasl| sasl.max_frame_bytes));
        while !session.is_established() {
            let frame = frames.next().await.map_err(|error| explain(error, "sasl.server.max.receive.size"))?;
            let is_foreign = frame.starts_with(&(-1i16).to_be_bytes());
            let answer = match is_foreign || session.passes(&frame) {
                true => (terms.answer_early)(frame),
                false => session.answer(frame, &(terms.access)()).await,
            };
            match answer {
                Ok(reply) => writer.send(reply).await?,
                Err(Refusal { reason, reply }) => {
                    let _ = writer.send(reply).await;
                    return Err(Trouble(Some(reason)));
                }
            }
        }
        Ok((frames, writer, session))
    }
}

fn explain(error: FrameError, limit: &str) -> Trouble {
    match error {
        FrameError::BadSize { size, .. } if size >> 16 == TLS_HANDSHAKE => {
            Trouble(Some("it speaks TLS, and this listener does not".to_owned()))
        }
        FrameError::BadSize { .. } => Trouble(Some(format!("{error} ({limit})"))),
        FrameError::Evicted => Trouble(Some(error.to_string())),
        FrameError::Io(error) => error.into(),
        FrameError::Closed => Trouble(None),
    }
}
