//! The listening end of a connection: TLS, then SASL, and SASL again before a login runs out (KIP-368).

use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use floodmark_config::{Mechanism, ServerSecurity};
use floodmark_host::{Host, Payload, Socket};
use floodmark_wire::{ErrorCode, FrameWriter, Malformed, RequestHead, decode_request, encode_response};
use kafka_protocol::messages::{
    ApiVersionsRequest, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use kafka_protocol::protocol::Request;
use tokio::time::{Instant, sleep};

use crate::sasl::method::{Failure, Method, Progress, Step};
use crate::tls::Acceptor;
use crate::{Access, Caller, Principal, StoredLogin};

/// One for each listener.
pub struct Gate {
    pub host: Host,
    pub config: ServerSecurity,
    tls: Option<Acceptor>,
    pub methods: Vec<Arc<Method>>,
}

/// How far one connection has come.
pub struct Session {
    gate: Arc<Gate>,
    caller: Caller,
    logged_in_by: Option<Mechanism>,
    stored_login: Option<StoredLogin>,
    expires: Option<Instant>,
    exchange: Option<Box<Exchange>>,
}

struct Exchange {
    method: Arc<Method>,
    progress: Progress,
    /// After a handshake at version 0, SASL's messages come as frames of their own, and not inside requests.
    is_bare: bool,
}

/// The connection must be closed, after any last words.
pub struct Refusal {
    pub reason: String,
    pub reply: Payload,
}

impl<T: ToString> From<T> for Refusal {
    fn from(reason: T) -> Self {
        Self { reason: reason.to_string(), reply: Payload::default() }
    }
}

/// Who is at the other end of one connection, going by TLS alone.
pub struct Visitor {
    pub(crate) caller: Caller,
    pub(crate) has_certificate: bool,
}

impl Gate {
    /// Blocks.
    pub fn open(host: &Host, listener: &str, config: &ServerSecurity) -> Result<Arc<Self>, String> {
        let tls = config.tls.as_ref().map(|tls| Acceptor::open(tls, listener)).transpose()?;
        let truststore = config.tls.as_ref().and_then(|tls| tls.truststore.as_ref());
        let mechanisms = config.sasl.iter().flat_map(|sasl| &sasl.mechanisms);
        let methods =
            mechanisms.map(|each| Method::open(host, each, truststore).map(Arc::new)).collect::<Result<_, _>>()?;
        Ok(Arc::new(Self { host: host.clone(), config: config.clone(), tls, methods }))
    }

    pub async fn admit(self: &Arc<Self>, socket: Socket) -> std::io::Result<(Socket, Session)> {
        let (socket, Visitor { caller, .. }) = self.shake_hands_by_tls(socket).await?;
        Ok((
            socket,
            Session {
                gate: self.clone(),
                caller,
                logged_in_by: None,
                stored_login: None,
                expires: None,
                exchange: None,
            },
        ))
    }

    /// Where there is TLS.
    pub async fn shake_hands_by_tls(&self, mut socket: Socket) -> std::io::Result<(Socket, Visitor)> {
        let (mut principal, mut subject) = (Principal::anonymous(), None);
        if let Some(tls) = &self.tls {
            (socket, subject) = tls.accept(&self.host, socket).await?;
            if let Some(subject) = subject.as_ref().filter(|_| self.methods.is_empty()) {
                principal = tls.principal(subject).map_err(std::io::Error::other)?;
            }
        }
        let caller = Caller { principal, address: socket.remote.ip() };
        Ok((socket, Visitor { caller, has_certificate: subject.is_some() }))
    }
}

impl Session {
    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    /// The owner of the connection must close it once this is revoked.
    pub fn stored_login(&self) -> Option<StoredLogin> {
        self.stored_login.clone()
    }

    pub(crate) fn listener(&self) -> &ServerSecurity {
        &self.gate.config
    }

    /// Whether it has done all that its listener asks.
    pub fn is_established(&self) -> bool {
        self.gate.methods.is_empty() || self.logged_in_by.is_some()
    }

    /// Whether `frame` is a request that may be served now. This is all that most frames need.
    pub fn passes(&self, frame: &[u8]) -> bool {
        let is = |key: i16| frame.starts_with(&key.to_be_bytes());
        let is_current = self.logged_in_by.is_some() && self.expires.is_none_or(|end| Instant::now() < end);
        let is_allowed = if is_current {
            !is(SaslHandshakeRequest::KEY)
        } else {
            !self.is_established() && is(ApiVersionsRequest::KEY)
        };
        self.gate.methods.is_empty() || self.exchange.is_none() && is_allowed
    }

    /// Answers a frame that does not pass.
    pub async fn answer(&mut self, mut frame: Bytes, access: &Access) -> Result<Payload, Refusal> {
        match self.exchange.take() {
            Some(exchange) if exchange.is_bare => {
                let mut reply = FrameWriter::default();
                reply
                    .fields
                    .put_slice(&self.advance(exchange, &frame, access).await.map_err(|failure| failure.reason)?);
                Ok(reply.finish())
            }
            exchange => match (RequestHead::take(&mut frame)?, exchange) {
                (head, None) if is::<SaslHandshakeRequest>(&head) => self.shake_hands(&head, frame),
                (head, Some(exchange)) if is::<SaslAuthenticateRequest>(&head) => {
                    self.authenticate(&head, frame, exchange, access).await
                }
                (_, None) if self.is_established() => Err("its login has run out".into()),
                (head, _) => {
                    Err(format!("it sent a request with API key {} before it had logged in", head.api_key).into())
                }
            },
        }
    }

    fn shake_hands(&mut self, head: &RequestHead, body: Bytes) -> Result<Payload, Refusal> {
        let (asked, methods) =
            (decode_request::<SaslHandshakeRequest>(body, head.version)?.mechanism, &self.gate.methods);
        let offered = SaslHandshakeResponse::default()
            .with_mechanisms(methods.iter().map(|each| each.mechanism.name().into()).collect());
        let answer = |code| encode_response(&offered.clone().with_error_code(code), head.version, head.correlation_id);
        let Some(method) = methods.iter().find(|each| each.mechanism.name() == asked.as_str()).cloned() else {
            let reason =
                format!("it asked for the mechanism {:.40}, which is not enabled", asked.escape_debug().to_string());
            return Err(Refusal { reason, reply: answer(ErrorCode::UnsupportedSaslMechanism.code())? });
        };
        self.exchange = Some(Box::new(Exchange { method, progress: Progress::Begun, is_bare: head.version == 0 }));
        Ok(answer(0)?)
    }

    async fn authenticate(
        &mut self,
        head: &RequestHead,
        body: Bytes,
        exchange: Box<Exchange>,
        access: &Access,
    ) -> Result<Payload, Refusal> {
        let message = decode_request::<SaslAuthenticateRequest>(body, head.version)?.auth_bytes;
        let answer = |response: SaslAuthenticateResponse| -> Result<_, Malformed> {
            encode_response(&response, head.version, head.correlation_id)
        };
        let response = SaslAuthenticateResponse::default();
        match self.advance(exchange, &message, access).await {
            Ok(reply) => {
                let lifetime = self.expires.filter(|_| self.exchange.is_none()).map(|end| end - Instant::now());
                let lifetime_ms = lifetime.map_or(0, |lifetime| lifetime.as_micros().div_ceil(1000) as i64);
                Ok(answer(response.with_auth_bytes(reply.into()).with_session_lifetime_ms(lifetime_ms))?)
            }
            Err(Failure { told, reason }) => {
                let response = response.with_error_code(ErrorCode::SaslAuthenticationFailed.code());
                Err(Refusal { reason, reply: answer(response.with_error_message(Some(told.into())))? })
            }
        }
    }

    /// Returns the server's next message.
    async fn advance(&mut self, exchange: Box<Exchange>, message: &[u8], access: &Access) -> Result<Vec<u8>, Failure> {
        let (Exchange { method, progress, is_bare }, gate) = (*exchange, self.gate.clone());
        let outcome = method.step(&gate.host, progress, message, access).await.and_then(|step| match step {
            Step::Next(progress, reply) => {
                self.exchange = Some(Box::new(Exchange { method: method.clone(), progress, is_bare }));
                Ok(reply)
            }
            Step::Done { user, lifetime, reply } => {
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
        mechanism: Mechanism,
        lifetime: Option<Duration>,
    ) -> Result<(), Failure> {
        if self.logged_in_by.is_some_and(|first| (first, &self.caller.principal) != (mechanism, &principal)) {
            return Err(Failure::of(mechanism, "a connection cannot change its user or its mechanism"));
        }
        (self.caller.principal, self.logged_in_by) = (principal, Some(mechanism));
        self.expires = lifetime.map(|lifetime| Instant::now() + lifetime);
        Ok(())
    }
}

fn is<R: Request>(head: &RequestHead) -> bool {
    head.api_key == R::KEY && (R::VERSIONS.min..=R::VERSIONS.max).contains(&head.version)
}
