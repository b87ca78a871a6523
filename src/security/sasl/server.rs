//! The server side of a SASL login, for one mechanism on one listener.

use std::fmt::Display;
use std::time::Duration;

use floodmark_config::{MechanismConfig, SaslMechanism, TlsStore};
use floodmark_host::Host;
use floodmark_wire::Malformed;

use super::kerberos::{KerberosAcceptor, KerberosExchange, KerberosStep};
use super::oauth::{self, TokenValidator};
use super::plain;
use super::scram::{ClientFirstMessage, ScramChallenge};
use super::users::SaslUsers;
use crate::{AccessMetadata, HttpCredentials, Principal, StoredLogin};

/// Bounds the lifetime of a login with a token, so that it can be added to any instant.
const MAX_SESSION: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
const INVALID_TOKEN: &str = r#"{"status":"invalid_token"}"#;

/// Runs logins for one mechanism. It is shared by connections, each of which keeps its own [`SaslState`].
pub struct SaslServer {
    pub mechanism: SaslMechanism,
    max_session: Option<Duration>,
    users: SaslUsers,
    /// Set only for OAUTHBEARER.
    token_validator: Option<TokenValidator>,
    /// Set only for GSSAPI.
    kerberos: Option<KerberosAcceptor>,
}

/// How far one login has come.
#[allow(clippy::enum_variant_names, reason = "each state is named for the message that it awaits")]
pub enum SaslState {
    AwaitingFirstMessage,
    AwaitingProof(ScramChallenge),
    /// The token was refused. OAUTHBEARER reports that in a message, and fails the login only once the client has
    /// acknowledged it.
    AwaitingErrorAck(LoginFailure),
    AwaitingKerberosToken(KerberosExchange),
}

/// The result of handling one client message.
pub enum SaslStep {
    /// The login continues in this state, after this message is sent to the client.
    Next(SaslState, Vec<u8>),
    /// The login has succeeded, and this last message is sent to the client.
    Done(CompletedLogin, Vec<u8>),
}

/// Who has logged in, and for how long.
pub struct CompletedLogin {
    pub principal: Principal,
    pub lifetime: Option<Duration>,
    /// `None` if deleting something from the metadata cannot revoke the login.
    pub stored: Option<StoredLogin>,
}

/// Why a login failed.
pub struct LoginFailure {
    /// The message for the client, which must not reveal whether a user exists.
    pub client_message: String,
    /// The full reason, for the node's log.
    pub log_message: String,
}

impl LoginFailure {
    pub fn new(mechanism: SaslMechanism, problem: impl Display) -> Self {
        let reason = format!("its login by {} failed: {problem}", mechanism.name());
        Self {
            client_message: format!("Authentication by {} failed: {problem}", mechanism.name()),
            log_message: reason,
        }
    }
}

impl SaslServer {
    /// Creates the server. This blocks while it hashes passwords and loads signing keys.
    pub fn open(host: &Host, config: &MechanismConfig, truststore: Option<&TlsStore>) -> Result<Self, String> {
        let tokens = config.tokens.as_ref().map(|rules| TokenValidator::open(rules, truststore)).transpose()?;
        Ok(Self {
            mechanism: config.mechanism,
            max_session: config.max_session,
            users: SaslUsers::new(host, config),
            token_validator: tokens,
            kerberos: config.kerberos.as_ref().map(KerberosAcceptor::open).transpose()?,
        })
    }

    /// Handles the client's next message.
    pub async fn step(
        &self,
        host: &Host,
        state: SaslState,
        message: &[u8],
        access: &AccessMetadata,
    ) -> Result<SaslStep, LoginFailure> {
        let malformed = |problem: Malformed| LoginFailure::new(self.mechanism, problem);
        match (state, self.mechanism, &self.token_validator) {
            (SaslState::AwaitingErrorAck(failure), ..) => Err(failure),
            (SaslState::AwaitingKerberosToken(exchange), ..) => self.step_kerberos(host, Some(exchange), message).await,
            (SaslState::AwaitingFirstMessage, SaslMechanism::Gssapi, _) => {
                self.step_kerberos(host, None, message).await
            }
            (SaslState::AwaitingProof(challenge), ..) if challenge.is_token => {
                let response = challenge.verify(message).map_err(malformed)?;
                self.finish_token_login(host, access, &challenge.user, response)
            }
            (SaslState::AwaitingProof(challenge), ..) => {
                let response = challenge.verify(message).map_err(malformed)?;
                self.finish_password_login(access, challenge.user, response)
            }
            (SaslState::AwaitingFirstMessage, SaslMechanism::Scram(hash), _) => {
                let client_first = ClientFirstMessage::parse(message).map_err(malformed)?;
                let credential = if client_first.is_token {
                    self.users.token_credential(host, access, &client_first.user, hash).await
                } else {
                    self.users.credential(access, &client_first.user, hash)
                };
                let (challenge, response) =
                    client_first.challenge(hash, credential, &format!("{:x}", host.random_u128()));
                Ok(SaslStep::Next(SaslState::AwaitingProof(challenge), response))
            }
            (SaslState::AwaitingFirstMessage, _, Some(validator)) => {
                let (token, authorization_id) = oauth::parse(message).map_err(malformed)?;
                Ok(match validator.check(host, &token, authorization_id.as_deref()).await {
                    Ok(oauth::VerifiedToken { user, time_left }) => {
                        let lifetime = self.session_within(time_left);
                        SaslStep::Done(
                            CompletedLogin { principal: Principal::user(&user), lifetime, stored: None },
                            Vec::new(),
                        )
                    }
                    Err(problem) => {
                        let failure = self.bad_token(&problem);
                        SaslStep::Next(
                            SaslState::AwaitingErrorAck(LoginFailure {
                                client_message: INVALID_TOKEN.to_owned(),
                                ..failure
                            }),
                            INVALID_TOKEN.into(),
                        )
                    }
                })
            }
            (SaslState::AwaitingFirstMessage, _, None) => {
                let (user, password) = plain::parse(message).map_err(malformed)?;
                let is_right = self.users.verify_password(host, access, &user, password).await;
                self.finish_password_login(access, user, is_right.then(Vec::new))
            }
        }
    }

    /// Checks credentials directly, without a SASL exchange, and returns the user that they prove. Returns `None` if
    /// this mechanism does not handle that kind of credentials.
    pub async fn verify(
        &self,
        host: &Host,
        credentials: &HttpCredentials,
        access: &AccessMetadata,
    ) -> Option<Result<String, LoginFailure>> {
        let (user, is_right) = match (credentials, self.mechanism) {
            (HttpCredentials::Token(token), _) => {
                let verified = self.token_validator.as_ref()?.check(host, token, None).await;
                return Some(verified.map(|verified| verified.user).map_err(|problem| self.bad_token(&problem)));
            }
            (HttpCredentials::Password { password, .. }, _) if password.expose().is_empty() => return None,
            (HttpCredentials::Password { user, password }, SaslMechanism::Plain) => {
                (user, self.users.verify_password(host, access, user, password.clone()).await)
            }
            (HttpCredentials::Password { user, password }, SaslMechanism::Scram(hash)) => {
                let credential = self.users.credential(access, user, hash);
                (user, self.users.matches_all_credentials(host, vec![(hash, credential)], password.clone()).await)
            }
            (HttpCredentials::Password { .. }, SaslMechanism::OAuthBearer | SaslMechanism::Gssapi) => return None,
        };
        Some(if is_right { Ok(user.clone()) } else { Err(self.bad_password(access, user)) })
    }

    /// Handles a message of a Kerberos login. `exchange` is `None` for the first.
    async fn step_kerberos(
        &self,
        host: &Host,
        exchange: Option<KerberosExchange>,
        message: &[u8],
    ) -> Result<SaslStep, LoginFailure> {
        let refuse = |problem| LoginFailure::new(self.mechanism, problem);
        let acceptor = self.kerberos.as_ref().ok_or_else(|| refuse("Kerberos is not set up".to_owned()))?;
        Ok(match acceptor.step(host, exchange, message).await.map_err(refuse)? {
            KerberosStep::Next(exchange, response) => {
                SaslStep::Next(SaslState::AwaitingKerberosToken(exchange), response)
            }
            KerberosStep::Done(principal) => {
                SaslStep::Done(CompletedLogin { principal, lifetime: self.max_session, stored: None }, Vec::new())
            }
        })
    }

    /// Ends a SCRAM login with a delegation token. `response` is `None` if the password was wrong.
    fn finish_token_login(
        &self,
        host: &Host,
        access: &AccessMetadata,
        id: &str,
        response: Option<Vec<u8>>,
    ) -> Result<SaslStep, LoginFailure> {
        let refuse = |problem| LoginFailure::new(self.mechanism, problem);
        let (token, response) = access
            .token(id)
            .zip(response)
            .ok_or_else(|| refuse("the delegation token is unknown, or its HMAC is wrong"))?;
        let ms_left = u64::try_from(token.expires_ms.saturating_sub(host.wall_clock_ms()));
        let time_left = Duration::from_millis(ms_left.map_err(|_| refuse("the delegation token has expired"))?);
        let login = CompletedLogin {
            principal: token.owner.clone(),
            lifetime: self.session_within(time_left),
            stored: Some(StoredLogin::Token(id.to_owned())),
        };
        Ok(SaslStep::Done(login, response))
    }

    /// The lifetime of a login whose credential expires after `time_left`.
    fn session_within(&self, time_left: Duration) -> Option<Duration> {
        Some(self.max_session.unwrap_or(MAX_SESSION).min(time_left))
    }

    /// Ends a PLAIN or SCRAM login. `response` is the server's last message, or `None` if the password was wrong.
    fn finish_password_login(
        &self,
        access: &AccessMetadata,
        user: String,
        response: Option<Vec<u8>>,
    ) -> Result<SaslStep, LoginFailure> {
        let response = response.ok_or_else(|| self.bad_password(access, &user))?;
        let stored = StoredLogin::User(user.clone(), self.mechanism);
        let is_only_in_file = self.users.is_in_file(&user) && stored.is_revoked(access);
        let stored = Some(stored).filter(|_| !is_only_in_file);
        Ok(SaslStep::Done(
            CompletedLogin { principal: Principal::user(&user), lifetime: self.max_session, stored },
            response,
        ))
    }

    fn bad_token(&self, problem: &str) -> LoginFailure {
        LoginFailure::new(self.mechanism, format_args!("the token is refused, since {problem}"))
    }

    fn bad_password(&self, access: &AccessMetadata, user: &str) -> LoginFailure {
        // Never log an unknown user name: it may be a password typed into the wrong field.
        let reason = if self.users.knows(access, user) {
            LoginFailure::new(self.mechanism, format_args!("the password of {} is wrong", Principal::user(user)))
                .log_message
        } else {
            LoginFailure::new(self.mechanism, "there is no such user").log_message
        };
        LoginFailure {
            log_message: reason,
            ..LoginFailure::new(self.mechanism, "the user name or the password is wrong")
        }
    }
}
