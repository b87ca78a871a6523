//! The dialling end of a connection: TLS, then SASL.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_config::{ClientSecurity, Login, ScramHash, Secret, TokenSource};
use floodmark_host::{Address, Host, SocketWriter};
use floodmark_wire::guard::Guarded;
use floodmark_wire::{ErrorCode, FrameError, FrameReader, Malformed, decode_response, encode_request};
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Principal;
use crate::sasl::scram::{SaltedPassword, ScramClient, ServerFirstMessage};
use crate::sasl::tokens::OAuthEndpoint;
use crate::sasl::{oauth, plain};
use crate::tls::TlsConnector;

const MAX_RESPONSE_BYTES: usize = 64 << 10;
/// A user in a node's file has another salt on each node.
const REMEMBERED_SALTS: usize = 256;

/// The default is plain text with no login.
#[derive(Default)]
pub struct SecureConnector {
    tls: Option<TlsConnector>,
    login: Option<Login>,
    token_endpoint: Option<Arc<OAuthEndpoint>>,
    cached_token: Arc<Mutex<Option<CachedToken>>>,
    /// Held while a token is being fetched, so that dials which give up on a slow issuer cannot pile up threads.
    renewal_lock: Arc<tokio::sync::Mutex<()>>,
    salted_passwords: Mutex<Vec<SaltedPassword>>,
}

#[derive(Clone)]
struct CachedToken {
    secret: Secret,
    requested_at: Instant,
    lifetime: Duration,
}

pub struct OutboundConnection {
    pub frames: FrameReader,
    pub writer: Box<dyn SocketWriter>,
    /// How long the server will take requests for.
    pub session_lifetime: Option<Duration>,
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Frame(#[from] FrameError),
    /// Trying again will not help.
    #[error("{0}")]
    Refused(String),
}

impl From<Malformed> for ConnectError {
    fn from(problem: Malformed) -> Self {
        Self::Refused(format!("the login failed: {problem}"))
    }
}

impl std::fmt::Debug for SecureConnector {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Dialer").field("has_tls", &self.tls.is_some()).field("login", &self.login).finish()
    }
}

impl SecureConnector {
    /// Blocks.
    pub fn open(config: &ClientSecurity) -> Result<Self, String> {
        let truststore = config.tls.as_ref().and_then(|tls| tls.truststore.as_ref());
        let issuer = match &config.login {
            Some(Login::Token(source)) => Some(Arc::new(OAuthEndpoint::new(&source.url, truststore)?)),
            _ => None,
        };
        Ok(Self {
            tls: config.tls.as_ref().map(TlsConnector::open).transpose()?,
            login: config.login.clone(),
            token_endpoint: issuer,
            ..Self::default()
        })
    }

    pub fn is_plaintext(&self) -> bool {
        self.tls.is_none() && self.login.is_none()
    }

    /// The user that it logs in as, if it does so with a password.
    pub fn user(&self) -> Option<Principal> {
        match &self.login {
            Some(Login::Plain { user, .. } | Login::Scram { user, .. }) => Some(Principal::user(user)),
            _ => None,
        }
    }

    /// Who its password or its certificate makes it.
    pub fn principal(&self) -> Option<Principal> {
        if self.login.is_some() { self.user() } else { self.tls.as_ref()?.principal() }
    }

    /// The caller sets the limit on frames, and the time that this may take.
    pub async fn connect(&self, host: &Host, address: &Address) -> Result<OutboundConnection, ConnectError> {
        let mut socket = host.connect(address).await?;
        if let Some(tls) = &self.tls {
            socket = Box::pin(tls.connect(host, &address.host, socket)).await.map_err(|error| match error.kind() {
                io::ErrorKind::InvalidData => ConnectError::Refused(error.to_string()),
                _ => error.into(),
            })?;
        }
        let mut dialled = OutboundConnection {
            frames: FrameReader::new(socket.reader, MAX_RESPONSE_BYTES),
            writer: socket.writer,
            session_lifetime: None,
        };
        if let Some(login) = &self.login {
            Box::pin(self.log_in(host, login, &mut dialled)).await?;
        }
        Ok(dialled)
    }

    async fn log_in(&self, host: &Host, login: &Login, dialled: &mut OutboundConnection) -> Result<(), ConnectError> {
        let name = login.mechanism().name();
        let offer = dialled.call(&SaslHandshakeRequest::default().with_mechanism(name.into())).await?;
        if offer.error_code == ErrorCode::IllegalSaslState.code() {
            return Err(ConnectError::Refused("that listener does not use SASL".to_owned()));
        } else if offer.error_code != 0 {
            return Err(ConnectError::Refused(format!("it offers {:?}, and not {name}", offer.mechanisms)));
        }
        match login {
            Login::Plain { user, password } => dialled.sasl_round_trip(plain::message(user, password)).await.map(drop),
            Login::Scram { hash, user, password } => {
                let (attempt, first) = ScramClient::begin(user, &format!("{:x}", host.random_u128()));
                let demand = attempt.read_server_first(&dialled.sasl_round_trip(first).await?)?;
                let salted = self.salted_password(host, *hash, password, &demand).await;
                Ok(demand.verify_server_final(
                    &salted,
                    &dialled.sasl_round_trip(demand.client_final_message(&salted)).await?,
                )?)
            }
            Login::Token(source) => {
                let token = self.current_token(host, source).await.map_err(ConnectError::Refused)?;
                if dialled.sasl_round_trip(oauth::message(&token)).await?.is_empty() {
                    return Ok(());
                }
                *self.cached_token.lock() = None;
                dialled
                    .sasl_round_trip(vec![1])
                    .await
                    .and(Err(ConnectError::Refused("it refuses the token".to_owned())))
            }
        }
    }

    async fn salted_password(
        &self,
        host: &Host,
        hash: ScramHash,
        password: &Secret,
        demand: &ServerFirstMessage,
    ) -> SaltedPassword {
        let (password, salt, iterations) = (password.clone(), demand.salt.clone(), demand.iterations);
        let known = self
            .salted_passwords
            .lock()
            .iter()
            .find(|known| known.salt == salt && known.iterations == iterations)
            .cloned();
        if let Some(known) = known {
            return known;
        }
        let salted = host.blocking(move || SaltedPassword::new(hash, &password, salt, iterations)).await;
        let mut remembered = self.salted_passwords.lock();
        remembered.truncate(REMEMBERED_SALTS - 1);
        remembered.insert(0, salted.clone());
        salted
    }

    async fn current_token(&self, host: &Host, source: &TokenSource) -> Result<Secret, String> {
        let renewing = self.renewal_lock.clone().lock_owned().await;
        let old = self.cached_token.lock().clone().filter(|old| old.requested_at.elapsed() < old.lifetime);
        if let Some(old) = old.as_ref().filter(|old| old.requested_at.elapsed() < old.lifetime / 2) {
            return Ok(old.secret.clone());
        }
        let (issuer, source) = (self.token_endpoint.clone().ok_or("there is no source of tokens")?, source.clone());
        let (kept, asked_at) = (self.cached_token.clone(), Instant::now());
        // It is kept from the other thread, since a slow issuer can outlast this dial.
        let renew = move || {
            let _renewing = renewing;
            let (secret, lifetime) = issuer.fetch_token(&source)?;
            *kept.lock() = Some(CachedToken { secret: secret.clone(), requested_at: asked_at, lifetime });
            Ok(secret)
        };
        host.blocking(renew).await.or_else(|problem| old.map(|old| old.secret).ok_or(problem))
    }
}

impl OutboundConnection {
    async fn call<R: Guarded>(&mut self, request: &R) -> Result<R::Response, ConnectError> {
        const VERSION: i16 = 1;
        self.writer.send(encode_request(request, VERSION, 0, "floodmark")?).await?;
        let reply = self.frames.next().await.map_err(|error| match error {
            FrameError::BadSize { .. } => {
                ConnectError::Refused("its answer is not Kafka's; it may expect TLS".to_owned())
            }
            error => error.into(),
        });
        Ok(decode_response::<R>(reply?, VERSION, 0)?)
    }

    /// Sends one of SASL's messages, and returns the server's.
    async fn sasl_round_trip(&mut self, message: Vec<u8>) -> Result<Bytes, ConnectError> {
        let reply = self.call(&SaslAuthenticateRequest::default().with_auth_bytes(message.into())).await?;
        if reply.error_code != 0 {
            return Err(ConnectError::Refused(reply.error_message.unwrap_or_default().replace(char::is_control, " ")));
        }
        self.session_lifetime = u32::try_from(reply.session_lifetime_ms)
            .ok()
            .filter(|&ms| ms > 0)
            .map(|ms| Duration::from_millis(ms.into()));
        Ok(reply.auth_bytes)
    }
}
