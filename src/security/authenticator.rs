//! The listening end of a connection: TLS, then SASL, and SASL again before a login runs out (KIP-368).

use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use floodmark_config::{SaslMechanism, ServerSecurity};
use floodmark_host::{Host, Payload, Socket};
use floodmark_wire::{ErrorCode, FrameWriter, Malformed, RequestHead, decode_request, encode_response};
use kafka_protocol::messages::{
    ApiVersionsRequest, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use kafka_protocol::protocol::Request;
use tokio::time::{Instant, sleep};

use crate::sasl::server::{LoginFailure, SaslServer, SaslState, SaslStep};
use crate::tls::TlsAcceptor;
use crate::{AccessMetadata, Caller, Principal, StoredLogin};

/// One for each listener.
pub struct Authenticator {
    pub host: Host,
    pub config: ServerSecurity,
    tls: Option<TlsAcceptor>,
    pub sasl_servers: Vec<Arc<SaslServer>>,
}

/// How far one connection has come.
pub struct AuthSession {
    authenticator: Arc<Authenticator>,
    caller: Caller,
    login_mechanism: Option<SaslMechanism>,
    stored_login: Option<StoredLogin>,
    expires_at: Option<Instant>,
    exchange: Option<Box<SaslExchange>>,
}

struct SaslExchange {
    server: Arc<SaslServer>,
    state: SaslState,
    /// After a handshake at version 0, SASL's messages come as frames of their own, and not inside requests.
    uses_raw_frames: bool,
}

/// The connection must be closed, after any last words.
pub struct ConnectionRefusal {
    pub reason: String,
    pub response: Payload,
}

impl<T: ToString> From<T> for ConnectionRefusal {
    fn from(reason: T) -> Self {
        Self { reason: reason.to_string(), response: Payload::default() }
    }
}

/// Who is at the other end of one connection, going by TLS alone.
pub struct TlsIdentity {
    pub(crate) caller: Caller,
    pub(crate) has_certificate: bool,
}

impl Authenticator {
    /// Blocks.
    pub fn open(host: &Host, listener: &str, config: &ServerSecurity) -> Result<Arc<Self>, String> {
        let tls = config.tls.as_ref().map(|tls| TlsAcceptor::open(tls, listener)).transpose()?;
        let truststore = config.tls.as_ref().and_then(|tls| tls.truststore.as_ref());
        let mechanisms = config.sasl.iter().flat_map(|sasl| &sasl.mechanisms);
        let methods =
            mechanisms.map(|each| SaslServer::open(host, each, truststore).map(Arc::new)).collect::<Result<_, _>>()?;
        Ok(Arc::new(Self { host: host.clone(), config: config.clone(), tls, sasl_servers: methods }))
    }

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

    /// Where there is TLS.
    pub async fn tls_handshake(&self, mut socket: Socket) -> std::io::Result<(Socket, TlsIdentity)> {
        let (mut principal, mut subject) = (Principal::anonymous(), None);
        if let Some(tls) = &self.tls {
            (socket, subject) = tls.accept(&self.host, socket).await?;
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

    /// The owner of the connection must close it once this is revoked.
    pub fn stored_login(&self) -> Option<StoredLogin> {
        self.stored_login.clone()
    }

    pub(crate) fn listener_security(&self) -> &ServerSecurity {
        &self.authenticator.config
    }

    /// Whether it has done all that its listener asks.
    pub fn is_authenticated(&self) -> bool {
        self.authenticator.sasl_servers.is_empty() || self.login_mechanism.is_some()
    }

    /// Whether `frame` is a request that may be served now. This is all that most frames need.
    pub fn may_serve(&self, frame: &[u8]) -> bool {
        let is = |key: i16| frame.starts_with(&key.to_be_bytes());
        let is_current = self.login_mechanism.is_some() && self.expires_at.is_none_or(|end| Instant::now() < end);
        let is_allowed = if is_current {
            !is(SaslHandshakeRequest::KEY)
        } else {
            !self.is_authenticated() && is(ApiVersionsRequest::KEY)
        };
        self.authenticator.sasl_servers.is_empty() || self.exchange.is_none() && is_allowed
    }

    /// Answers a frame that does not pass.
    pub async fn handle_auth_frame(
        &mut self,
        mut frame: Bytes,
        access: &AccessMetadata,
    ) -> Result<Payload, ConnectionRefusal> {
        match self.exchange.take() {
            Some(exchange) if exchange.uses_raw_frames => {
                let mut reply = FrameWriter::default();
                reply
                    .fields
                    .put_slice(&self.advance(exchange, &frame, access).await.map_err(|failure| failure.log_message)?);
                Ok(reply.finish())
            }
            exchange => match (RequestHead::take(&mut frame)?, exchange) {
                (head, None) if is::<SaslHandshakeRequest>(&head) => self.handle_sasl_handshake(&head, frame),
                (head, Some(exchange)) if is::<SaslAuthenticateRequest>(&head) => {
                    self.handle_sasl_authenticate(&head, frame, exchange, access).await
                }
                (_, None) if self.is_authenticated() => Err("its login has run out".into()),
                (head, _) => {
                    Err(format!("it sent a request with API key {} before it had logged in", head.api_key).into())
                }
            },
        }
    }

    fn handle_sasl_handshake(&mut self, head: &RequestHead, body: Bytes) -> Result<Payload, ConnectionRefusal> {
        let (asked, methods) =
            (decode_request::<SaslHandshakeRequest>(body, head.version)?.mechanism, &self.authenticator.sasl_servers);
        let offered = SaslHandshakeResponse::default()
            .with_mechanisms(methods.iter().map(|each| each.mechanism.name().into()).collect());
        let answer = |code| encode_response(&offered.clone().with_error_code(code), head.version, head.correlation_id);
        let Some(method) = methods.iter().find(|each| each.mechanism.name() == asked.as_str()).cloned() else {
            let reason =
                format!("it asked for the mechanism {:.40}, which is not enabled", asked.escape_debug().to_string());
            return Err(ConnectionRefusal { reason, response: answer(ErrorCode::UnsupportedSaslMechanism.code())? });
        };
        self.exchange = Some(Box::new(SaslExchange {
            server: method,
            state: SaslState::AwaitingFirstMessage,
            uses_raw_frames: head.version == 0,
        }));
        Ok(answer(0)?)
    }

    async fn handle_sasl_authenticate(
        &mut self,
        head: &RequestHead,
        body: Bytes,
        exchange: Box<SaslExchange>,
        access: &AccessMetadata,
    ) -> Result<Payload, ConnectionRefusal> {
        let message = decode_request::<SaslAuthenticateRequest>(body, head.version)?.auth_bytes;
        let answer = |response: SaslAuthenticateResponse| -> Result<_, Malformed> {
            encode_response(&response, head.version, head.correlation_id)
        };
        let response = SaslAuthenticateResponse::default();
        match self.advance(exchange, &message, access).await {
            Ok(reply) => {
                let lifetime = self.expires_at.filter(|_| self.exchange.is_none()).map(|end| end - Instant::now());
                let lifetime_ms = lifetime.map_or(0, |lifetime| lifetime.as_micros().div_ceil(1000) as i64);
                Ok(answer(response.with_auth_bytes(reply.into()).with_session_lifetime_ms(lifetime_ms))?)
            }
            Err(LoginFailure { client_message: told, log_message: reason }) => {
                let response = response.with_error_code(ErrorCode::SaslAuthenticationFailed.code());
                Err(ConnectionRefusal { reason, response: answer(response.with_error_message(Some(told.into())))? })
            }
        }
    }

    /// Returns the server's next message.
    async fn advance(
        &mut self,
        exchange: Box<SaslExchange>,
        message: &[u8],
        access: &AccessMetadata,
    ) -> Result<Vec<u8>, LoginFailure> {
        let (SaslExchange { server: method, state: progress, uses_raw_frames: is_bare }, gate) =
            (*exchange, self.authenticator.clone());
        let outcome = method.step(&gate.host, progress, message, access).await.and_then(|step| match step {
            SaslStep::Next(progress, reply) => {
                self.exchange =
                    Some(Box::new(SaslExchange { server: method.clone(), state: progress, uses_raw_frames: is_bare }));
                Ok(reply)
            }
            SaslStep::Done { user, lifetime, response: reply } => {
                self.stored_login = method.stored_login(&user, access);
                self.log_in(Principal::user(&user), method.mechanism, lifetime).map(|()| reply)
            }
        });
        if let (Err(_), Some(sasl)) = (&outcome, &gate.config.sasl) {
            sleep(sasl.failure_delay).await;
        }
        outcome
    }

    fn log_in(
        &mut self,
        principal: Principal,
        mechanism: SaslMechanism,
        lifetime: Option<Duration>,
    ) -> Result<(), LoginFailure> {
        if self.login_mechanism.is_some_and(|first| (first, &self.caller.principal) != (mechanism, &principal)) {
            return Err(LoginFailure::new(mechanism, "a connection cannot change its user or its mechanism"));
        }
        (self.caller.principal, self.login_mechanism) = (principal, Some(mechanism));
        self.expires_at = lifetime.map(|lifetime| Instant::now() + lifetime);
        Ok(())
    }
}

fn is<R: Request>(head: &RequestHead) -> bool {
    head.api_key == R::KEY && (R::VERSIONS.min..=R::VERSIONS.max).contains(&head.version)
}
