//! One mechanism of one listener, as a server takes its steps.

use std::fmt::Display;
use std::time::Duration;

use floodmark_config::{MechanismConfig, SaslMechanism, TlsStore};
use floodmark_host::Host;
use floodmark_wire::Malformed;

use super::oauth::{self, TokenValidator};
use super::plain;
use super::scram::{ClientFirstMessage, ScramChallenge};
use super::users::SaslUsers;
use crate::{AccessMetadata, HttpCredentials, Principal, StoredLogin};

const INVALID_TOKEN: &str = r#"{"status":"invalid_token"}"#;

pub struct SaslServer {
    pub mechanism: SaslMechanism,
    max_session: Option<Duration>,
    users: SaslUsers,
    token_validator: Option<TokenValidator>,
}

#[allow(clippy::enum_variant_names, reason = "each state is named for the message that it awaits")]
pub enum SaslState {
    AwaitingFirstMessage,
    AwaitingProof(ScramChallenge),
    /// OAUTHBEARER says no in a message of its own, and fails only once the client has answered that.
    AwaitingErrorAck(LoginFailure),
}

pub enum SaslStep {
    Next(SaslState, Vec<u8>),
    Done { user: String, lifetime: Option<Duration>, response: Vec<u8> },
}

pub struct LoginFailure {
    /// For the client, which must not learn whether a user exists.
    pub client_message: String,
    /// For the log.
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
    /// Blocks.
    pub fn open(host: &Host, config: &MechanismConfig, truststore: Option<&TlsStore>) -> Result<Self, String> {
        let tokens = config.tokens.as_ref().map(|rules| TokenValidator::open(rules, truststore)).transpose()?;
        Ok(Self {
            mechanism: config.mechanism,
            max_session: config.max_session,
            users: SaslUsers::new(host, config),
            token_validator: tokens,
        })
    }

    pub async fn step(
        &self,
        host: &Host,
        progress: SaslState,
        message: &[u8],
        access: &AccessMetadata,
    ) -> Result<SaslStep, LoginFailure> {
        let malformed = |problem: Malformed| LoginFailure::new(self.mechanism, problem);
        match (progress, self.mechanism, &self.token_validator) {
            (SaslState::AwaitingErrorAck(failure), ..) => Err(failure),
            (SaslState::AwaitingProof(challenge), ..) => {
                let reply = challenge.verify(message).map_err(malformed)?;
                self.finish_password_login(access, challenge.user, reply)
            }
            (SaslState::AwaitingFirstMessage, SaslMechanism::Scram(hash), _) => {
                let opening = ClientFirstMessage::parse(message).map_err(malformed)?;
                let credential = self.users.credential(access, &opening.user, hash);
                let (challenge, reply) = opening.challenge(hash, credential, &format!("{:x}", host.random_u128()));
                Ok(SaslStep::Next(SaslState::AwaitingProof(challenge), reply))
            }
            (SaslState::AwaitingFirstMessage, _, Some(validator)) => {
                let (token, acts_as) = oauth::parse(message).map_err(malformed)?;
                Ok(match validator.check(host, &token, acts_as.as_deref()).await {
                    Ok(oauth::VerifiedToken { user, time_left }) => SaslStep::Done {
                        user,
                        lifetime: Some(self.max_session.unwrap_or(time_left).min(time_left)),
                        response: Vec::new(),
                    },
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

    /// The user whom `credentials` prove, with no exchange. `None` if they are not of this mechanism's kind.
    pub async fn verify(
        &self,
        host: &Host,
        credentials: &HttpCredentials,
        access: &AccessMetadata,
    ) -> Option<Result<String, LoginFailure>> {
        let (user, is_right) = match (credentials, self.mechanism) {
            (HttpCredentials::Token(token), _) => {
                let bearer = self.token_validator.as_ref()?.check(host, token, None).await;
                return Some(bearer.map(|bearer| bearer.user).map_err(|problem| self.bad_token(&problem)));
            }
            (HttpCredentials::Password { password, .. }, _) if password.expose().is_empty() => return None,
            (HttpCredentials::Password { user, password }, SaslMechanism::Plain) => {
                (user, self.users.verify_password(host, access, user, password.clone()).await)
            }
            (HttpCredentials::Password { user, password }, SaslMechanism::Scram(hash)) => {
                let credential = self.users.credential(access, user, hash);
                (user, self.users.matches_all_credentials(host, vec![(hash, credential)], password.clone()).await)
            }
            (HttpCredentials::Password { .. }, SaslMechanism::OAuthBearer) => return None,
        };
        Some(if is_right { Ok(user.clone()) } else { Err(self.bad_password(access, user)) })
    }

    /// For a user who has just logged in. `None` if that was with a token, or if only the node's file has the user.
    pub fn stored_login(&self, user: &str, access: &AccessMetadata) -> Option<StoredLogin> {
        let login = StoredLogin { user: user.to_owned(), mechanism: self.mechanism };
        let is_by_file = self.users.is_in_file(user) && login.is_revoked(access);
        (self.token_validator.is_none() && !is_by_file).then_some(login)
    }

    /// `reply` is there if the password was right.
    fn finish_password_login(
        &self,
        access: &AccessMetadata,
        user: String,
        reply: Option<Vec<u8>>,
    ) -> Result<SaslStep, LoginFailure> {
        let reply = reply.ok_or_else(|| self.bad_password(access, &user))?;
        Ok(SaslStep::Done { user, lifetime: self.max_session, response: reply })
    }

    fn bad_token(&self, problem: &str) -> LoginFailure {
        LoginFailure::new(self.mechanism, format_args!("the token is refused, since {problem}"))
    }

    fn bad_password(&self, access: &AccessMetadata, user: &str) -> LoginFailure {
        // A name that nobody has may be a password in the wrong place.
        let reason = match self.users.knows(access, user) {
            true => {
                LoginFailure::new(self.mechanism, format_args!("the password of {} is wrong", Principal::user(user)))
                    .log_message
            }
            false => LoginFailure::new(self.mechanism, "there is no such user").log_message,
        };
        LoginFailure {
            log_message: reason,
            ..LoginFailure::new(self.mechanism, "the user name or the password is wrong")
        }
    }
}
