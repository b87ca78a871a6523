//! One mechanism of one listener, as a server takes its steps.

use std::fmt::Display;
use std::time::Duration;

use floodmark_config::{Mechanism, MechanismConfig, Store};
use floodmark_host::Host;
use floodmark_wire::Malformed;

use super::oauth::{self, Validator};
use super::plain;
use super::scram::{Challenge, Opening};
use super::users::Users;
use crate::{Access, Credentials, Principal, StoredLogin};

const INVALID_TOKEN: &str = r#"{"status":"invalid_token"}"#;

pub struct Method {
    pub mechanism: Mechanism,
    max_session: Option<Duration>,
    users: Users,
    tokens: Option<Validator>,
}

pub enum Progress {
    Begun,
    Challenged(Challenge),
    /// OAUTHBEARER says no in a message of its own, and fails only once the client has answered that.
    Doomed(Failure),
}

pub enum Step {
    Next(Progress, Vec<u8>),
    Done { user: String, lifetime: Option<Duration>, reply: Vec<u8> },
}

pub struct Failure {
    /// For the client, which must not learn whether a user exists.
    pub told: String,
    /// For the log.
    pub reason: String,
}

impl Failure {
    pub fn of(mechanism: Mechanism, problem: impl Display) -> Self {
        let reason = format!("its login by {} failed: {problem}", mechanism.name());
        Self { told: format!("Authentication by {} failed: {problem}", mechanism.name()), reason }
    }
}

impl Method {
    /// Blocks.
    pub fn open(host: &Host, config: &MechanismConfig, truststore: Option<&Store>) -> Result<Self, String> {
        let tokens = config.tokens.as_ref().map(|rules| Validator::open(rules, truststore)).transpose()?;
        Ok(Self {
            mechanism: config.mechanism,
            max_session: config.max_session,
            users: Users::new(host, config),
            tokens,
        })
    }

    pub async fn step(
        &self,
        host: &Host,
        progress: Progress,
        message: &[u8],
        access: &Access,
    ) -> Result<Step, Failure> {
        let malformed = |problem: Malformed| Failure::of(self.mechanism, problem);
        match (progress, self.mechanism, &self.tokens) {
            (Progress::Doomed(failure), ..) => Err(failure),
            (Progress::Challenged(challenge), ..) => {
                let reply = challenge.verify(message).map_err(malformed)?;
                self.judge(access, challenge.user, reply)
            }
            (Progress::Begun, Mechanism::Scram(hash), _) => {
                let opening = Opening::parse(message).map_err(malformed)?;
                let credential = self.users.credential(access, &opening.user, hash);
                let (challenge, reply) = opening.challenge(hash, credential, &format!("{:x}", host.random_u128()));
                Ok(Step::Next(Progress::Challenged(challenge), reply))
            }
            (Progress::Begun, _, Some(validator)) => {
                let (token, acts_as) = oauth::parse(message).map_err(malformed)?;
                Ok(match validator.check(host, &token, acts_as.as_deref()).await {
                    Ok(oauth::Bearer { user, time_left }) => Step::Done {
                        user,
                        lifetime: Some(self.max_session.unwrap_or(time_left).min(time_left)),
                        reply: Vec::new(),
                    },
                    Err(problem) => {
                        let failure = self.bad_token(&problem);
                        Step::Next(
                            Progress::Doomed(Failure { told: INVALID_TOKEN.to_owned(), ..failure }),
                            INVALID_TOKEN.into(),
                        )
                    }
                })
            }
            (Progress::Begun, _, None) => {
                let (user, password) = plain::parse(message).map_err(malformed)?;
                let is_right = self.users.has_password(host, access, &user, password).await;
                self.judge(access, user, is_right.then(Vec::new))
            }
        }
    }

    /// The user whom `credentials` prove, with no exchange. `None` if they are not of this mechanism's kind.
    pub async fn verify(
        &self,
        host: &Host,
        credentials: &Credentials,
        access: &Access,
    ) -> Option<Result<String, Failure>> {
        let (user, is_right) = match (credentials, self.mechanism) {
            (Credentials::Token(token), _) => {
                let bearer = self.tokens.as_ref()?.check(host, token, None).await;
                return Some(bearer.map(|bearer| bearer.user).map_err(|problem| self.bad_token(&problem)));
            }
            (Credentials::Password { password, .. }, _) if password.expose().is_empty() => return None,
            (Credentials::Password { user, password }, Mechanism::Plain) => {
                (user, self.users.has_password(host, access, user, password.clone()).await)
            }
            (Credentials::Password { user, password }, Mechanism::Scram(hash)) => {
                let credential = self.users.credential(access, user, hash);
                (user, self.users.all_fit(host, vec![(hash, credential)], password.clone()).await)
            }
            (Credentials::Password { .. }, Mechanism::OAuthBearer) => return None,
        };
        Some(if is_right { Ok(user.clone()) } else { Err(self.bad_password(access, user)) })
    }

    /// For a user who has just logged in. `None` if that was with a token, or if only the node's file has the user.
    pub fn stored_login(&self, user: &str, access: &Access) -> Option<StoredLogin> {
        let login = StoredLogin { user: user.to_owned(), mechanism: self.mechanism };
        let is_by_file = self.users.is_in_file(user) && login.is_revoked(access);
        (self.tokens.is_none() && !is_by_file).then_some(login)
    }

    /// `reply` is there if the password was right.
    fn judge(&self, access: &Access, user: String, reply: Option<Vec<u8>>) -> Result<Step, Failure> {
        let reply = reply.ok_or_else(|| self.bad_password(access, &user))?;
        Ok(Step::Done { user, lifetime: self.max_session, reply })
    }

    fn bad_token(&self, problem: &str) -> Failure {
        Failure::of(self.mechanism, format_args!("the token is refused, since {problem}"))
    }

    fn bad_password(&self, access: &Access, user: &str) -> Failure {
        // A name that nobody has may be a password in the wrong place.
        let reason = match self.users.knows(access, user) {
            true => {
                Failure::of(self.mechanism, format_args!("the password of {} is wrong", Principal::user(user))).reason
            }
            false => Failure::of(self.mechanism, "there is no such user").reason,
        };
        Failure { reason, ..Failure::of(self.mechanism, "the user name or the password is wrong") }
    }
}
