//! Setting up an incoming connection: from an accepted socket, through TLS and SASL, to its first frame.
//!
//! Clients and nodes share listeners, and only that first frame tells them apart.

use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_config::Endpoint;
use floodmark_host::{Host, Payload, RateLimitedLog, Socket, SocketWriter, warn_rate_limited};
use floodmark_security::{
    AccessMetadata, AuthSession, Authenticator, ConnectionPermit, ConnectionQuotas, ConnectionRefusal, ListenerQuota,
    QuotaMeter,
};
use floodmark_wire::{FrameError, FrameReader, MemoryBudget};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::handshake::{is_hello, refuse_hello};

/// The first two bytes of a TLS handshake. A plaintext listener sees them as the upper half of a frame's size.
const TLS_HANDSHAKE: i32 = 0x1603;

/// Applies one listener's connection limits and authentication to the sockets that it accepts.
pub struct SecureListener {
    name: Arc<str>,
    settings: Mutex<ListenerSettings>,
    connection_quotas: Arc<ConnectionQuotas>,
    warnings: RateLimitedLog,
}

/// What can be changed while a listener is open.
struct ListenerSettings {
    authenticator: Arc<Authenticator>,
    quota: ListenerQuota,
    /// Enforces the listener's own `max.connection.creation.rate`, if it has one.
    creation_rate: Option<QuotaMeter>,
}

/// What the owner of a listener supplies to [`SecureListener::accept`].
pub struct AcceptOptions<'a> {
    /// The limit on frames after the login.
    pub max_frame_bytes: usize,
    /// The memory budget for frames after the login.
    pub budget: Option<Arc<MemoryBudget>>,
    /// How long to wait for the first frame after the login.
    pub first_frame_timeout: Duration,
    /// Returns the current users and their credentials.
    pub access: &'a (dyn Fn() -> AccessMetadata + Sync),
    /// Responds to an ApiVersions request, which a client may send before it logs in.
    pub respond_before_login: &'a (dyn Fn(Bytes) -> Result<Payload, ConnectionRefusal> + Sync),
}

/// A connection that has authenticated as far as its listener requires, and has sent its first frame.
pub struct AuthenticatedConnection {
    pub frames: FrameReader,
    pub writer: Box<dyn SocketWriter>,
    pub remote: SocketAddr,
    pub session: AuthSession,
    pub first_frame: Bytes,
}

/// Why setting up a connection failed. `None` means that the client merely went away, which deserves no warning.
struct SetupFailure(Option<String>);

impl From<io::Error> for SetupFailure {
    fn from(error: io::Error) -> Self {
        Self(matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::Other).then(|| error.to_string()))
    }
}

impl SecureListener {
    /// Loads the listener's certificates and users, blocking.
    pub fn open(
        host: &Host,
        endpoint: &Endpoint,
        connection_quotas: Arc<ConnectionQuotas>,
        for_nodes: bool,
    ) -> Result<Self, String> {
        let name: Arc<str> = endpoint.name.as_str().into();
        let settings = ListenerSettings {
            authenticator: open_authenticator(host, endpoint)?,
            quota: ListenerQuota {
                name: name.clone(),
                max_connections: endpoint.max_connections,
                is_for_nodes: for_nodes,
            },
            creation_rate: creation_rate(endpoint),
        };
        Ok(Self { name, settings: Mutex::new(settings), connection_quotas, warnings: RateLimitedLog::default() })
    }

    /// Applies the credentials and limits of `endpoint` to new connections and reauthentications. This blocks as
    /// [`Self::open`] does, and changes nothing if it fails.
    pub fn reconfigure(&self, host: &Host, endpoint: &Endpoint) -> Result<(), String> {
        let mut authenticator = self.authenticator();
        if authenticator.config != endpoint.security {
            authenticator = open_authenticator(host, endpoint)?;
        }
        let mut settings = self.settings.lock();
        settings.authenticator = authenticator;
        settings.quota.max_connections = endpoint.max_connections;
        settings.creation_rate = creation_rate(endpoint);
        Ok(())
    }

    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    pub fn authenticator(&self) -> Arc<Authenticator> {
        self.settings.lock().authenticator.clone()
    }

    /// The meters that each new connection is charged to.
    pub fn creation_rates(&self) -> impl Iterator<Item = QuotaMeter> + use<> {
        let own_rate = self.settings.lock().creation_rate.clone();
        own_rate.into_iter().chain(self.connection_quotas.creation_rate())
    }

    /// Admits a new connection, or logs why not and returns `None`. `client_refusal` is the caller's own reason, if
    /// any, for not accepting this connection as a client.
    pub fn acquire_permit(&self, remote: SocketAddr, client_refusal: Option<String>) -> Option<ConnectionPermit> {
        let quota = self.settings.lock().quota.clone();
        match self.connection_quotas.admit(&quota, remote.ip(), client_refusal) {
            Ok(permit) => Some(permit),
            Err(reason) => {
                self.log_closed_connection(remote, reason);
                None
            }
        }
    }

    /// Logs why a connection was closed, with rate limiting.
    pub fn log_closed_connection(&self, remote: SocketAddr, reason: impl Display) {
        warn_rate_limited!(self.warnings, "listener {} closed the connection from {remote}: {reason}", self.name());
    }

    /// Authenticates a connection and reads its first frame. On any failure, this logs the reason and returns `None`.
    pub async fn accept(
        &self,
        socket: Socket,
        permit: &mut ConnectionPermit,
        options: AcceptOptions<'_>,
    ) -> Option<AuthenticatedConnection> {
        let remote = socket.remote;
        let authenticator = self.authenticator();
        let setup_timeout = authenticator.config.setup_timeout;
        let set_up = async {
            let too_slow = |_| SetupFailure(Some("it took longer than socket.connection.setup.timeout.ms".to_owned()));
            let (mut frames, writer, session) =
                timeout(setup_timeout, Self::authenticate(&authenticator, socket, &options))
                    .await
                    .map_err(too_slow)??;
            frames.set_max_frame_bytes(options.max_frame_bytes);
            frames.set_budget(options.budget.clone());
            let first_frame =
                timeout(options.first_frame_timeout, frames.next()).await.map_err(|_| SetupFailure(None))?;
            let first_frame = first_frame.map_err(|error| frame_failure(error, "socket.request.max.bytes"))?;
            Ok(AuthenticatedConnection { frames, writer, remote, session, first_frame })
        };
        // Box this large future, or its size would be part of every connection's task for as long as it lasts.
        match permit.unless_evicted(Box::pin(set_up)).await {
            Ok(Ok(connection)) => return Some(connection),
            Ok(Err(SetupFailure(None))) => {
                tracing::debug!("the connection from {remote} has ended before its first request")
            }
            Ok(Err(SetupFailure(Some(reason)))) | Err(reason) => self.log_closed_connection(remote, reason),
        }
        None
    }

    /// Performs the TLS handshake, and handles frames until the SASL login is complete.
    async fn authenticate(
        authenticator: &Arc<Authenticator>,
        socket: Socket,
        options: &AcceptOptions<'_>,
    ) -> Result<(FrameReader, Box<dyn SocketWriter>, AuthSession), SetupFailure> {
        let (Socket { reader, mut writer, .. }, mut session) = authenticator.accept(socket).await?;
        let mut frames =
            FrameReader::new(reader, authenticator.config.sasl.as_ref().map_or(0, |sasl| sasl.max_frame_bytes));
        while !session.is_authenticated() {
            let frame = frames.next().await.map_err(|error| frame_failure(error, "sasl.server.max.receive.size"))?;
            let result = if is_hello(&frame) {
                Err(refuse_hello())
            } else if session.may_serve(&frame) {
                (options.respond_before_login)(frame)
            } else {
                session.handle_auth_frame(frame, &(options.access)()).await
            };
            match result {
                Ok(response) => writer.send(response).await?,
                Err(ConnectionRefusal { reason, response }) => {
                    // The connection is being closed anyway, and the refusal is the more useful error to report.
                    let _ = writer.send(response).await;
                    return Err(SetupFailure(Some(reason)));
                }
            }
        }
        Ok((frames, writer, session))
    }
}

fn open_authenticator(host: &Host, Endpoint { name, security, .. }: &Endpoint) -> Result<Arc<Authenticator>, String> {
    Authenticator::open(host, name, security).map_err(|problem| format!("listener {name}: {problem}"))
}

fn creation_rate(endpoint: &Endpoint) -> Option<QuotaMeter> {
    endpoint.max_per_second.map(|rate| QuotaMeter::new(rate.into(), Duration::from_secs(1)))
}

/// Explains a failure to read a frame. `limit_setting` names the setting that limits its size.
fn frame_failure(error: FrameError, limit_setting: &str) -> SetupFailure {
    match error {
        FrameError::BadSize { size, .. } if size >> 16 == TLS_HANDSHAKE => {
            SetupFailure(Some("it speaks TLS, and this listener does not".to_owned()))
        }
        FrameError::BadSize { .. } => SetupFailure(Some(format!("{error} ({limit_setting})"))),
        FrameError::Evicted => SetupFailure(Some(error.to_string())),
        FrameError::Io(error) => error.into(),
        FrameError::Closed => SetupFailure(None),
    }
}
