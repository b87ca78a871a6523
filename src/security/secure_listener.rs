//! One listener's way in: from an accepted socket to the first frame of somebody who has shown who they are.

use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_config::Endpoint;
use floodmark_host::{Host, Payload, RateLimitedLog, Socket, SocketWriter, warn_rate_limited};
use floodmark_wire::{FrameError, FrameReader, MemoryBudget};
use tokio::time::timeout;

use crate::authenticator::Authenticator;
use crate::connection_quotas::ListenerQuota;
use crate::{AccessMetadata, AuthSession, ConnectionPermit, ConnectionQuotas, ConnectionRefusal};

/// How the first record of TLS begins, read as the upper half of a frame's size.
const TLS_HANDSHAKE: i32 = 0x1603;

pub struct SecureListener {
    authenticator: Arc<Authenticator>,
    quota: ListenerQuota,
    connection_quotas: Arc<ConnectionQuotas>,
    warnings: RateLimitedLog,
}

/// What the owner of a listener decides.
pub struct AcceptOptions<'a> {
    /// These three hold from the login on. `patience` is for the first frame.
    pub max_frame_bytes: usize,
    pub budget: Option<Arc<MemoryBudget>>,
    pub first_frame_timeout: Duration,
    pub access: &'a (dyn Fn() -> AccessMetadata + Sync),
    /// For what may come before a login: ApiVersions, and a frame that is not Kafka's.
    pub respond_before_login: &'a (dyn Fn(Bytes) -> Result<Payload, ConnectionRefusal> + Sync),
}

pub struct AuthenticatedConnection {
    pub frames: FrameReader,
    pub writer: Box<dyn SocketWriter>,
    pub remote: SocketAddr,
    pub session: AuthSession,
    pub first_frame: Bytes,
}

/// Why a connection got no further, unless it merely went away.
struct SetupFailure(Option<String>);

impl From<io::Error> for SetupFailure {
    fn from(error: io::Error) -> Self {
        Self(matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::Other).then(|| error.to_string()))
    }
}

impl SecureListener {
    /// Blocks. One that is not `for_clients` has room only for those who are still saying who they are.
    pub fn open(
        host: &Host,
        endpoint: &Endpoint,
        doorman: Arc<ConnectionQuotas>,
        for_clients: bool,
        for_nodes: bool,
    ) -> Result<Self, String> {
        let (name, max_count) = (endpoint.name.as_str(), if for_clients { endpoint.max_connections } else { 0 });
        let gate = Authenticator::open(host, name, &endpoint.security)
            .map_err(|problem| format!("listener {name}: {problem}"))?;
        let door = ListenerQuota { name: name.into(), max_connections: max_count, is_for_nodes: for_nodes };
        Ok(Self { authenticator: gate, quota: door, connection_quotas: doorman, warnings: RateLimitedLog::default() })
    }

    pub fn name(&self) -> &Arc<str> {
        &self.quota.name
    }

    /// `objection` is any reason of the caller's own for not taking a client.
    pub fn acquire_permit(&self, remote: SocketAddr, objection: Option<String>) -> Option<ConnectionPermit> {
        self.connection_quotas
            .admit(&self.quota, remote.ip(), objection)
            .inspect_err(|reason| self.log_closed_connection(remote, reason))
            .ok()
    }

    /// Says why a connection was closed.
    pub fn log_closed_connection(&self, remote: SocketAddr, reason: impl Display) {
        warn_rate_limited!(self.warnings, "listener {} closed the connection from {remote}: {reason}", self.name());
    }

    pub async fn accept(
        &self,
        socket: Socket,
        ticket: &mut ConnectionPermit,
        terms: AcceptOptions<'_>,
    ) -> Option<AuthenticatedConnection> {
        let (remote, setup_timeout) = (socket.remote, self.authenticator.config.setup_timeout);
        let receive = async {
            let too_slow = |_| SetupFailure(Some("it took longer than socket.connection.setup.timeout.ms".to_owned()));
            let (mut frames, writer, session) =
                timeout(setup_timeout, self.authenticate(socket, &terms)).await.map_err(too_slow)??;
            frames.set_max_frame_bytes(terms.max_frame_bytes);
            frames.set_budget(terms.budget.clone());
            let first_frame =
                timeout(terms.first_frame_timeout, frames.next()).await.map_err(|_| SetupFailure(None))?;
            let first_frame = first_frame.map_err(|error| frame_failure(error, "socket.request.max.bytes"))?;
            Ok(AuthenticatedConnection { frames, writer, remote, session, first_frame })
        };
        // Boxed, or every connection would carry room for all this.
        match ticket.unless_evicted(Box::pin(receive)).await {
            Ok(Ok(guest)) => return Some(guest),
            Ok(Err(SetupFailure(None))) => {
                tracing::debug!("the connection from {remote} has ended before its first request")
            }
            Ok(Err(SetupFailure(Some(reason)))) | Err(reason) => self.log_closed_connection(remote, reason),
        }
        None
    }

    async fn authenticate(
        &self,
        socket: Socket,
        terms: &AcceptOptions<'_>,
    ) -> Result<(FrameReader, Box<dyn SocketWriter>, AuthSession), SetupFailure> {
        let (Socket { reader, mut writer, .. }, mut session) = self.authenticator.accept(socket).await?;
        let mut frames =
            FrameReader::new(reader, self.authenticator.config.sasl.as_ref().map_or(0, |sasl| sasl.max_frame_bytes));
        while !session.is_authenticated() {
            let frame = frames.next().await.map_err(|error| frame_failure(error, "sasl.server.max.receive.size"))?;
            let is_foreign = frame.starts_with(&(-1i16).to_be_bytes());
            let answer = match is_foreign || session.may_serve(&frame) {
                true => (terms.respond_before_login)(frame),
                false => session.handle_auth_frame(frame, &(terms.access)()).await,
            };
            match answer {
                Ok(reply) => writer.send(reply).await?,
                Err(ConnectionRefusal { reason, response: reply }) => {
                    let _ = writer.send(reply).await;
                    return Err(SetupFailure(Some(reason)));
                }
            }
        }
        Ok((frames, writer, session))
    }
}

fn frame_failure(error: FrameError, limit: &str) -> SetupFailure {
    match error {
        FrameError::BadSize { size, .. } if size >> 16 == TLS_HANDSHAKE => {
            SetupFailure(Some("it speaks TLS, and this listener does not".to_owned()))
        }
        FrameError::BadSize { .. } => SetupFailure(Some(format!("{error} ({limit})"))),
        FrameError::Evicted => SetupFailure(Some(error.to_string())),
        FrameError::Io(error) => error.into(),
        FrameError::Closed => SetupFailure(None),
    }
}
