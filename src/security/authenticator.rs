//! Authenticating an accepted connection: TLS, then SASL, and SASL again before the login expires (KIP-368).

use std::sync::Arc;

use bytes::{BufMut, Bytes};
use floodmark_config::{SaslMechanism, ServerSecurity};
use floodmark_host::{Host, Payload, Socket};
use floodmark_wire::{ErrorCode, FrameWriter, Malformed, RequestHead, decode_request, encode_response};
use kafka_protocol::messages::{
    ApiVersionsRequest, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use kafka_protocol::protocol::Request;
use tokio::time::{Instant, sleep};

use crate::sasl::server::{CompletedLogin, LoginFailure, SaslServer, SaslState, SaslStep};
use crate::tls::TlsAcceptor;
use crate::{AccessMetadata, Caller, Principal, StoredLogin};

/// The TLS and SASL state that all connections of one listener share.
pub struct Authenticator {
    pub host: Host,
    pub config: ServerSecurity,
    tls: Option<TlsAcceptor>,
    /// One server for each enabled mechanism. This is empty if the listener does not use SASL.
    pub sasl_servers: Vec<Arc<SaslServer>>,
}

/// The authentication state of one connection.
pub struct AuthSession {
    authenticator: Arc<Authenticator>,
    caller: Caller,
    /// The mechanism of the completed SASL login, if there has been one.
    login_mechanism: Option<SaslMechanism>,
    stored_login: Option<StoredLogin>,
    /// When the client must have reauthenticated by, if ever.
    expires_at: Option<Instant>,
    /// The SASL exchange in progress, if any.
    exchange: Option<Box<SaslExchange>>,
}

/// A SASL login that has begun and not yet finished.
struct SaslExchange {
    server: Arc<SaslServer>,
    state: SaslState,
    /// After SaslHandshake version 0, SASL messages arrive as bare frames instead of SaslAuthenticate requests.
    uses_raw_frames: bool,
}

/// A decision to close a connection.
pub struct ConnectionRefusal {
    /// Why the connection is closed, for the log.
    pub reason: String,
    /// What to send before closing. This may be empty.
    pub response: Payload,
}

impl<T: ToString> From<T> for ConnectionRefusal {
    fn from(reason: T) -> Self {
        Self { reason: reason.to_string(), response: Payload::default() }
    }
}

/// The identity of a connection's remote end as far as TLS establishes it, before any SASL login.
pub struct TlsIdentity {
    pub(crate) caller: Caller,
    pub(crate) has_certificate: bool,
}

impl Authenticator {
    /// Loads the listener's certificates, users and signing keys. This blocks on files and the network.
    pub fn open(host: &Host, listener: &str, config: &ServerSecurity) -> Result<Arc<Self>, String> {
        let tls = config.tls.as_ref().map(|tls| TlsAcceptor::open(tls, listener)).transpose()?;
        let truststore = config.tls.as_ref().and_then(|tls| tls.truststore.as_ref());
        let mechanisms = config.sasl.iter().flat_map(|sasl| &sasl.mechanisms);
        let servers = mechanisms
            .map(|mechanism| SaslServer::open(host, mechanism, truststore).map(Arc::new))
            .collect::<Result<_, _>>()?;
        Ok(Arc::new(Self { host: host.clone(), config: config.clone(), tls, sasl_servers: servers }))
    }

    /// Performs any TLS handshake, and returns the socket with a session that has not yet logged in by SASL.
    pub async fn accept(self: &Arc<Self>, socket: Socket) -> std::io::Result<(Socket, AuthSession)> {
        let (socket, TlsIdentity { caller, .. }) = self.tls_handshake(socket).await?;
        Ok((
            socket,
            AuthSession {
                authenticator: self.clone(),
                caller,
                login_mechanism: None,
                stored_login: None,
                expires_at: None,
                exchange: None,
            },
        ))
    }

    /// Performs the TLS handshake if the listener uses TLS, and otherwise returns the socket unchanged.
    pub async fn tls_handshake(&self, mut socket: Socket) -> std::io::Result<(Socket, TlsIdentity)> {
        let mut principal = Principal::anonymous();
        let mut subject = None;
        if let Some(tls) = &self.tls {
            (socket, subject) = tls.accept(&self.host, socket).await?;
            // On a SASL listener the login decides the principal, not the certificate.
            if let Some(subject) = subject.as_ref().filter(|_| self.sasl_servers.is_empty()) {
                principal = tls.principal(subject).map_err(std::io::Error::other)?;
            }
        }
        let caller = Caller { principal, address: socket.remote.ip() };
        Ok((socket, TlsIdentity { caller, has_certificate: subject.is_some() }))
    }
}

impl AuthSession {
    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    /// The login, if it was with a user or a token in the metadata. The connection's owner must close it once this is
    /// revoked.
    pub fn stored_login(&self) -> Option<StoredLogin> {
        self.stored_login.clone()
    }

    pub fn has_logged_in_with_token(&self) -> bool {
        matches!(self.stored_login, Some(StoredLogin::Token(_)))
    }

    /// Checks later reauthentications against `authenticator`, which has the listener's present users.
    pub fn use_authenticator(&mut self, authenticator: Arc<Authenticator>) {
        self.authenticator = authenticator;
    }

    pub(crate) fn listener_security(&self) -> &ServerSecurity {
        &self.authenticator.config
    }

    /// Whether the client has logged in, or the listener requires no login.
    pub fn is_authenticated(&self) -> bool {
        self.authenticator.sasl_servers.is_empty() || self.login_mechanism.is_some()
    }

    /// Whether `frame` may go to the request handlers. If not, pass it to [`Self::handle_auth_frame`].
    pub fn may_serve(&self, frame: &[u8]) -> bool {
        if self.authenticator.sasl_servers.is_empty() {
            return true;
        }
        if self.exchange.is_some() {
            return false;
        }
        let has_api_key = |key: i16| frame.starts_with(&key.to_be_bytes());
        let is_logged_in = self.login_mechanism.is_some() && self.expires_at.is_none_or(|end| Instant::now() < end);
        if is_logged_in {
            // A SaslHandshake after a login begins a reauthentication.
            !has_api_key(SaslHandshakeRequest::KEY)
        } else {
            // Only ApiVersions is served before the first login, and nothing after a login has expired.
            !self.is_authenticated() && has_api_key(ApiVersionsRequest::KEY)
        }
    }

    /// Handles a frame that [`Self::may_serve`] rejected. It either advances a SASL login, or gets the connection
    /// refused.
    pub async fn handle_auth_frame(
        &mut self,
        mut frame: Bytes,
        access: &AccessMetadata,
    ) -> Result<Payload, ConnectionRefusal> {
        match self.exchange.take() {
            Some(exchange) if exchange.uses_raw_frames => {
                let server_message =
                    self.advance(exchange, &frame, access).await.map_err(|failure| failure.log_message)?;
                let mut response = FrameWriter::default();
                response.fields.put_slice(&server_message);
                Ok(response.finish())
            }
            exchange => match (RequestHead::take(&mut frame)?, exchange) {
                (head, None) if is_request::<SaslHandshakeRequest>(&head) => self.handle_sasl_handshake(&head, frame),
                (head, Some(exchange)) if is_request::<SaslAuthenticateRequest>(&head) => {
                    self.handle_sasl_authenticate(&head, frame, exchange, access).await
                }
                (_, None) if self.is_authenticated() => Err("its login has expired".into()),
                (head, _) => {
                    Err(format!("it sent a request with API key {} before it had logged in", head.api_key).into())
                }
            },
        }
    }

    fn handle_sasl_handshake(&mut self, head: &RequestHead, body: Bytes) -> Result<Payload, ConnectionRefusal> {
        let requested = decode_request::<SaslHandshakeRequest>(body, head.version)?.mechanism;
        let servers = &self.authenticator.sasl_servers;
        let offered = SaslHandshakeResponse::default()
            .with_mechanisms(servers.iter().map(|server| server.mechanism.name().into()).collect());
        let encode = |code| encode_response(&offered.clone().with_error_code(code), head.version, head.correlation_id);
        let Some(server) = servers.iter().find(|server| server.mechanism.name() == requested.as_str()).cloned() else {
            let reason = format!(
                "it asked for the mechanism {:.40}, which is not enabled",
                requested.escape_debug().to_string()
            );
            return Err(ConnectionRefusal { reason, response: encode(ErrorCode::UnsupportedSaslMechanism.code())? });
        };
        self.exchange = Some(Box::new(SaslExchange {
            server,
            state: SaslState::AwaitingFirstMessage,
            uses_raw_frames: head.version == 0,
        }));
        Ok(encode(0)?)
    }

    async fn handle_sasl_authenticate(
        &mut self,
        head: &RequestHead,
        body: Bytes,
        exchange: Box<SaslExchange>,
        access: &AccessMetadata,
    ) -> Result<Payload, ConnectionRefusal> {
        let message = decode_request::<SaslAuthenticateRequest>(body, head.version)?.auth_bytes;
        let encode = |response: SaslAuthenticateResponse| -> Result<_, Malformed> {
            encode_response(&response, head.version, head.correlation_id)
        };
        let response = SaslAuthenticateResponse::default();
        match self.advance(exchange, &message, access).await {
            Ok(server_message) => {
                // Report the session's lifetime only in the response that completes the login.
                let lifetime = self.expires_at.filter(|_| self.exchange.is_none()).map(|end| end - Instant::now());
                let lifetime_ms = lifetime.map_or(0, |lifetime| lifetime.as_micros().div_ceil(1000) as i64);
                Ok(encode(response.with_auth_bytes(server_message.into()).with_session_lifetime_ms(lifetime_ms))?)
            }
            Err(LoginFailure { client_message, log_message: reason }) => {
                let response = response.with_error_code(ErrorCode::SaslAuthenticationFailed.code());
                Err(ConnectionRefusal {
                    reason,
                    response: encode(response.with_error_message(Some(client_message.into())))?,
                })
            }
        }
    }

    /// Feeds one client message to the SASL exchange, and returns the server's next message. A failure is returned only
    /// after the configured delay, which slows down password guessing.
    async fn advance(
        &mut self,
        exchange: Box<SaslExchange>,
        message: &[u8],
        access: &AccessMetadata,
    ) -> Result<Vec<u8>, LoginFailure> {
        let SaslExchange { server, state, uses_raw_frames } = *exchange;
        let authenticator = self.authenticator.clone();
        let result = match server.step(&authenticator.host, state, message, access).await {
            Ok(SaslStep::Next(state, response)) => {
                self.exchange = Some(Box::new(SaslExchange { server: server.clone(), state, uses_raw_frames }));
                Ok(response)
            }
            Ok(SaslStep::Done(login, response)) => self.log_in(login, server.mechanism).map(|()| response),
            Err(failure) => Err(failure),
        };
        if result.is_err()
            && let Some(sasl) = &authenticator.config.sasl
        {
            sleep(sasl.failure_delay).await;
        }
        result
    }

    /// Records a completed login. A reauthentication must keep the same user and mechanism.
    fn log_in(&mut self, login: CompletedLogin, mechanism: SaslMechanism) -> Result<(), LoginFailure> {
        let CompletedLogin { principal, lifetime, stored } = login;
        // A connection's owner watches the revocation of only the first login.
        let token_of = |stored: &Option<StoredLogin>| match stored {
            Some(StoredLogin::Token(id)) => Some(id.clone()),
            _ => None,
        };
        let old = (&self.caller.principal, token_of(&self.stored_login));
        if self.login_mechanism.is_some_and(|first| first != mechanism || old != (&principal, token_of(&stored))) {
            return Err(LoginFailure::new(
                mechanism,
                "a connection cannot change its user, its token or its mechanism",
            ));
        }
        self.stored_login = stored;
        self.caller.principal = principal;
        self.login_mechanism = Some(mechanism);
        self.expires_at = lifetime.map(|lifetime| Instant::now() + lifetime);
        Ok(())
    }
}

/// Whether `head` belongs to a request of type `R`, at a version that can be decoded.
fn is_request<R: Request>(head: &RequestHead) -> bool {
    head.api_key == R::KEY && (R::VERSIONS.min..=R::VERSIONS.max).contains(&head.version)
}
