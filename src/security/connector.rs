//! Opening an outgoing connection: TLS, then a SASL login.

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
use crate::sasl::kerberos::KerberosInitiator;
use crate::sasl::scram::{SaltedPassword, ScramClient, ServerFirstMessage};
use crate::sasl::tokens::OAuthEndpoint;
use crate::sasl::{oauth, plain};
use crate::tls::TlsConnector;

const MAX_RESPONSE_BYTES: usize = 64 << 10;
/// How many salted passwords are cached. A user that is defined in the nodes' files has a different salt on each node.
const REMEMBERED_SALTS: usize = 256;

/// Opens connections with one set of security settings. The default uses plaintext and no login.
#[derive(Default)]
pub struct SecureConnector {
    tls: Option<TlsConnector>,
    login: Option<Login>,
    kerberos: Option<KerberosInitiator>,
    token_endpoint: Option<Arc<OAuthEndpoint>>,
    cached_token: Arc<Mutex<Option<CachedToken>>>,
    /// Held while a token is being fetched, so that attempts which give up on a slow endpoint cannot pile up threads.
    renewal_lock: Arc<tokio::sync::Mutex<()>>,
    /// Results of the slow SCRAM password hash, newest first.
    salted_passwords: Mutex<Vec<SaltedPassword>>,
}

/// An OAUTHBEARER token that is reused until half of its lifetime has passed.
#[derive(Clone)]
struct CachedToken {
    secret: Secret,
    requested_at: Instant,
    lifetime: Duration,
}

/// A connection that has completed TLS and SASL, and is ready for requests.
pub struct OutboundConnection {
    pub frames: FrameReader,
    pub writer: Box<dyn SocketWriter>,
    /// How long the server will accept requests before the login expires, if it has set a limit.
    pub session_lifetime: Option<Duration>,
}

/// Why a connection could not be opened. In the messages, "it" is the server.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Frame(#[from] FrameError),
    /// The TLS handshake or the login was refused, so retrying will not help.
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
        formatter
            .debug_struct("SecureConnector")
            .field("has_tls", &self.tls.is_some())
            .field("login", &self.login)
            .finish()
    }
}

impl SecureConnector {
    /// Creates a connector. This blocks while it reads key and trust stores.
    pub fn open(config: &ClientSecurity) -> Result<Self, String> {
        let truststore = config.tls.as_ref().and_then(|tls| tls.truststore.as_ref());
        let token_endpoint = match &config.login {
            Some(Login::Token(source)) => Some(Arc::new(OAuthEndpoint::new(&source.url, truststore)?)),
            _ => None,
        };
        let kerberos = match &config.login {
            Some(Login::Kerberos(login)) => Some(KerberosInitiator::open(login)?),
            _ => None,
        };
        Ok(Self {
            kerberos,
            tls: config.tls.as_ref().map(TlsConnector::open).transpose()?,
            login: config.login.clone(),
            token_endpoint,
            ..Self::default()
        })
    }

    pub fn is_plaintext(&self) -> bool {
        self.tls.is_none() && self.login.is_none()
    }

    /// The user that this connector logs in as, if it logs in with a password or Kerberos.
    pub fn user(&self) -> Option<Principal> {
        match &self.login {
            Some(Login::Plain { user, .. } | Login::Scram { user, .. }) => Some(Principal::user(user)),
            _ => self.kerberos.as_ref()?.user.clone(),
        }
    }

    /// The principal that a server sees, from this connector's password login or its certificate. `None` if that is not
    /// known, as with a token.
    pub fn principal(&self) -> Option<Principal> {
        if self.login.is_some() { self.user() } else { self.tls.as_ref()?.principal() }
    }

    /// Connects and logs in. The caller must set a timeout, and then its own limit on the size of frames.
    pub async fn connect(&self, host: &Host, address: &Address) -> Result<OutboundConnection, ConnectError> {
        let mut socket = host.connect(address).await?;
        if let Some(tls) = &self.tls {
            socket = Box::pin(tls.connect(host, &address.host, socket)).await.map_err(|error| match error.kind() {
                io::ErrorKind::InvalidData => ConnectError::Refused(error.to_string()),
                _ => error.into(),
            })?;
        }
        let mut connection = OutboundConnection {
            frames: FrameReader::new(socket.reader, MAX_RESPONSE_BYTES),
            writer: socket.writer,
            session_lifetime: None,
        };
        if let Some(login) = &self.login {
            Box::pin(self.log_in(host, address, login, &mut connection)).await?;
        }
        Ok(connection)
    }

    async fn log_in(
        &self,
        host: &Host,
        address: &Address,
        login: &Login,
        connection: &mut OutboundConnection,
    ) -> Result<(), ConnectError> {
        let name = login.mechanism().name();
        let handshake = connection.call(&SaslHandshakeRequest::default().with_mechanism(name.into())).await?;
        if handshake.error_code == ErrorCode::IllegalSaslState.code() {
            return Err(ConnectError::Refused("that listener does not use SASL".to_owned()));
        } else if handshake.error_code != 0 {
            return Err(ConnectError::Refused(format!("it offers {:?}, and not {name}", handshake.mechanisms)));
        }
        match login {
            Login::Plain { user, password } => {
                connection.sasl_round_trip(plain::message(user, password)).await?;
                Ok(())
            }
            Login::Scram { hash, user, password, is_token } => {
                let (client, client_first) = ScramClient::begin(user, &format!("{:x}", host.random_u128()), *is_token);
                let server_first = client.read_server_first(&connection.sasl_round_trip(client_first).await?)?;
                let salted = self.salted_password(host, *hash, password, &server_first).await;
                let server_final = connection.sasl_round_trip(server_first.client_final_message(&salted)).await?;
                Ok(server_first.verify_server_final(&salted, &server_final)?)
            }
            Login::Kerberos(_) => self.log_in_with_kerberos(host, address, connection).await,
            Login::Token(source) => {
                let token = self.current_token(host, source).await.map_err(ConnectError::Refused)?;
                if connection.sasl_round_trip(oauth::message(&token)).await?.is_empty() {
                    return Ok(());
                }
                // A non-empty message is the server's error. RFC 7628 has the client acknowledge it with 0x01, after
                // which the server fails the login.
                *self.cached_token.lock() = None;
                connection.sasl_round_trip(vec![1]).await?;
                Err(ConnectError::Refused("it refuses the token".to_owned()))
            }
        }
    }

    async fn log_in_with_kerberos(
        &self,
        host: &Host,
        address: &Address,
        connection: &mut OutboundConnection,
    ) -> Result<(), ConnectError> {
        let initiator =
            self.kerberos.as_ref().ok_or_else(|| ConnectError::Refused("Kerberos is not set up".to_owned()))?;
        let (mut client, mut message) = initiator.begin(host, &address.host).await.map_err(ConnectError::Refused)?;
        let mut is_last = false;
        while !is_last {
            let response = connection.sasl_round_trip(message).await?;
            (message, is_last) = client.reply_to(&response).map_err(ConnectError::Refused)?;
        }
        connection.sasl_round_trip(message).await.map(drop)
    }

    /// Returns the password hashed with the server's salt and iteration count, from the cache if possible.
    async fn salted_password(
        &self,
        host: &Host,
        hash: ScramHash,
        password: &Secret,
        server_first: &ServerFirstMessage,
    ) -> SaltedPassword {
        let password = password.clone();
        let salt = server_first.salt.clone();
        let iterations = server_first.iterations;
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

    /// Returns a token, fetching a new one once half of the cached one's lifetime has passed. If that fails, the cached
    /// token is used until it expires.
    async fn current_token(&self, host: &Host, source: &TokenSource) -> Result<Secret, String> {
        let renewal_guard = self.renewal_lock.clone().lock_owned().await;
        let unexpired = self.cached_token.lock().clone().filter(|token| token.requested_at.elapsed() < token.lifetime);
        if let Some(token) = unexpired.as_ref().filter(|token| token.requested_at.elapsed() < token.lifetime / 2) {
            return Ok(token.secret.clone());
        }
        let endpoint = self.token_endpoint.clone().ok_or("there is no source of tokens")?;
        let source = source.clone();
        let cache = self.cached_token.clone();
        let requested_at = Instant::now();
        // The job itself holds the lock and fills the cache, since a slow endpoint can outlast this connection attempt.
        let renew = move || {
            let _renewal_guard = renewal_guard;
            let (secret, lifetime) = endpoint.fetch_token(&source)?;
            *cache.lock() = Some(CachedToken { secret: secret.clone(), requested_at, lifetime });
            Ok(secret)
        };
        host.blocking(renew).await.or_else(|problem| unexpired.map(|token| token.secret).ok_or(problem))
    }
}

impl OutboundConnection {
    async fn call<R: Guarded>(&mut self, request: &R) -> Result<R::Response, ConnectError> {
        const VERSION: i16 = 1;
        self.writer.send(encode_request(request, VERSION, 0, "floodmark")?).await?;
        let response = self.frames.next().await.map_err(|error| match error {
            FrameError::BadSize { .. } => {
                ConnectError::Refused("its response is not in Kafka's protocol; it may expect TLS".to_owned())
            }
            error => error.into(),
        });
        Ok(decode_response::<R>(response?, VERSION, 0)?)
    }

    /// Sends one SASL message in a SaslAuthenticate request, and returns the server's message.
    async fn sasl_round_trip(&mut self, message: Vec<u8>) -> Result<Bytes, ConnectError> {
        let response = self.call(&SaslAuthenticateRequest::default().with_auth_bytes(message.into())).await?;
        if response.error_code != 0 {
            return Err(ConnectError::Refused(
                response.error_message.unwrap_or_default().replace(char::is_control, " "),
            ));
        }
        self.session_lifetime = u32::try_from(response.session_lifetime_ms)
            .ok()
            .filter(|&ms| ms > 0)
            .map(|ms| Duration::from_millis(ms.into()));
        Ok(response.auth_bytes)
    }
}
