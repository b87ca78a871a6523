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
use crate::sasl::scram::{Attempt, Demand, Salted};
use crate::sasl::tokens::Location;
use crate::sasl::{oauth, plain};
use crate::tls::Connector;

const MAX_REPLY_BYTES: usize = 64 << 10;
/// A user in a node's file has another salt on each node.
const REMEMBERED_SALTS: usize = 256;

/// The default is plain text with no login.
#[derive(Default)]
pub struct Dialer {
    tls: Option<Connector>,
    login: Option<Login>,
    issuer: Option<Arc<Location>>,
    token: Arc<Mutex<Option<Token>>>,
    /// Held while a token is being fetched, so that dials which give up on a slow issuer cannot pile up threads.
    renewing: Arc<tokio::sync::Mutex<()>>,
    salted: Mutex<Vec<Salted>>,
}

#[derive(Clone)]
struct Token {
    secret: Secret,
    asked_at: Instant,
    lifetime: Duration,
}

pub struct Dialled {
    pub frames: FrameReader,
    pub writer: Box<dyn SocketWriter>,
    /// How long the server will take requests for.
    pub lifetime: Option<Duration>,
}

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Frame(#[from] FrameError),
    /// Trying again will not help.
    #[error("{0}")]
    Refused(String),
}

impl From<Malformed> for DialError {
    fn from(problem: Malformed) -> Self {
        Self::Refused(format!("the login failed: {problem}"))
    }
}

impl std::fmt::Debug for Dialer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Dialer").field("has_tls", &self.tls.is_some()).field("login", &self.login).finish()
    }
}

impl Dialer {
    /// Blocks.
    pub fn open(config: &ClientSecurity) -> Result<Self, String> {
        let truststore = config.tls.as_ref().and_then(|tls| tls.truststore.as_ref());
        let issuer = match &config.login {
            Some(Login::Token(source)) => Some(Arc::new(Location::new(&source.url, truststore)?)),
            _ => None,
        };
        Ok(Self {
            tls: config.tls.as_ref().map(Connector::open).transpose()?,
            login: config.login.clone(),
            issuer,
            ..Self::default()
        })
    }

    pub fn is_plain(&self) -> bool {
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
    pub async fn dial(&self, host: &Host, address: &Address) -> Result<Dialled, DialError> {
        let mut socket = host.connect(address).await?;
        if let Some(tls) = &self.tls {
            socket = Box::pin(tls.connect(host, &address.host, socket)).await.map_err(|error| match error.kind() {
                io::ErrorKind::InvalidData => DialError::Refused(error.to_string()),
                _ => error.into(),
            })?;
        }
        let mut dialled =
            Dialled { frames: FrameReader::new(socket.reader, MAX_REPLY_BYTES), writer: socket.writer, lifetime: None };
        if let Some(login) = &self.login {
            Box::pin(self.log_in(host, login, &mut dialled)).await?;
        }
        Ok(dialled)
    }

    async fn log_in(&self, host: &Host, login: &Login, dialled: &mut Dialled) -> Result<(), DialError> {
        let name = login.mechanism().name();
        let offer = dialled.call(&SaslHandshakeRequest::default().with_mechanism(name.into())).await?;
        if offer.error_code == ErrorCode::IllegalSaslState.code() {
            return Err(DialError::Refused("that listener does not use SASL".to_owned()));
        } else if offer.error_code != 0 {
            return Err(DialError::Refused(format!("it offers {:?}, and not {name}", offer.mechanisms)));
        }
        match login {
            Login::Plain { user, password } => dialled.say(plain::message(user, password)).await.map(drop),
            Login::Scram { hash, user, password } => {
                let (attempt, first) = Attempt::begin(user, &format!("{:x}", host.random_u128()));
                let demand = attempt.read(&dialled.say(first).await?)?;
                let salted = self.salted(host, *hash, password, &demand).await;
                Ok(demand.check(&salted, &dialled.say(demand.proof(&salted)).await?)?)
            }
            Login::Token(source) => {
                let token = self.token(host, source).await.map_err(DialError::Refused)?;
                if dialled.say(oauth::message(&token)).await?.is_empty() {
                    return Ok(());
                }
                *self.token.lock() = None;
                dialled.say(vec![1]).await.and(Err(DialError::Refused("it refuses the token".to_owned())))
            }
        }
    }

    async fn salted(&self, host: &Host, hash: ScramHash, password: &Secret, demand: &Demand) -> Salted {
        let (password, salt, iterations) = (password.clone(), demand.salt.clone(), demand.iterations);
        let known =
            self.salted.lock().iter().find(|known| known.salt == salt && known.iterations == iterations).cloned();
        if let Some(known) = known {
            return known;
        }
        let salted = host.blocking(move || Salted::new(hash, &password, salt, iterations)).await;
        let mut remembered = self.salted.lock();
        remembered.truncate(REMEMBERED_SALTS - 1);
        remembered.insert(0, salted.clone());
        salted
    }

    async fn token(&self, host: &Host, source: &TokenSource) -> Result<Secret, String> {
        let renewing = self.renewing.clone().lock_owned().await;
        let old = self.token.lock().clone().filter(|old| old.asked_at.elapsed() < old.lifetime);
        if let Some(old) = old.as_ref().filter(|old| old.asked_at.elapsed() < old.lifetime / 2) {
            return Ok(old.secret.clone());
        }
        let (issuer, source) = (self.issuer.clone().ok_or("there is no source of tokens")?, source.clone());
        let (kept, asked_at) = (self.token.clone(), Instant::now());
        // It is kept from the other thread, since a slow issuer can outlast this dial.
        let renew = move || {
            let _renewing = renewing;
            let (secret, lifetime) = issuer.token(&source)?;
            *kept.lock() = Some(Token { secret: secret.clone(), asked_at, lifetime });
            Ok(secret)
        };
        host.blocking(renew).await.or_else(|problem| old.map(|old| old.secret).ok_or(problem))
    }
}

impl Dialled {
    async fn call<R: Guarded>(&mut self, request: &R) -> Result<R::Response, DialError> {
        const VERSION: i16 = 1;
        self.writer.send(encode_request(request, VERSION, 0, "floodmark")?).await?;
        let reply = self.frames.next().await.map_err(|error| match error {
            FrameError::BadSize { .. } => DialError::Refused("its answer is not Kafka's; it may expect TLS".to_owned()),
            error => error.into(),
        });
        Ok(decode_response::<R>(reply?, VERSION, 0)?)
    }

    /// Sends one of SASL's messages, and returns the server's.
    async fn say(&mut self, message: Vec<u8>) -> Result<Bytes, DialError> {
        let reply = self.call(&SaslAuthenticateRequest::default().with_auth_bytes(message.into())).await?;
        if reply.error_code != 0 {
            return Err(DialError::Refused(reply.error_message.unwrap_or_default().replace(char::is_control, " ")));
        }
        self.lifetime = u32::try_from(reply.session_lifetime_ms)
            .ok()
            .filter(|&ms| ms > 0)
            .map(|ms| Duration::from_millis(ms.into()));
        Ok(reply.auth_bytes)
    }
}
