//! Creating, renewing, expiring and listing delegation tokens.

use std::sync::Arc;

use floodmark_config::DelegationTokenConfig;
use floodmark_metadata::decide::{AccessEdit, AlterAccess, SetTokenExpiry};
use floodmark_security::{AccessEntry, AccessKey, DelegationToken, Operation, Principal, Resource, TokenHmac};
use floodmark_wire::{ErrorCode, TopicId};
use tokio::time::{Instant, sleep};

use super::Service;
use crate::server::{CONTROLLER_TIMEOUT, Server};

/// The most tokens in a cluster. A request to renew or expire one searches them all.
const MAX_TOKENS: usize = 100_000;
const MAX_RENEWERS: usize = 100;
const MAX_NAME_BYTES: usize = 4096;
/// How many expired tokens one decision deletes.
const DELETIONS_PER_DECISION: usize = 1000;

/// A token to be created. Each principal is its type and its name.
pub struct NewToken<'a> {
    /// `None` for the caller.
    pub owner: Option<(&'a str, &'a str)>,
    pub renewers: Vec<(&'a str, &'a str)>,
    /// A value that is not positive stands for the node's limit.
    pub max_lifetime_ms: i64,
}

impl Service<'_> {
    pub async fn create_token(
        &self,
        new: NewToken<'_>,
        deadline: Instant,
    ) -> Result<(Arc<DelegationToken>, TokenHmac), ErrorCode> {
        let config = self.token_config()?;
        let requester = self.caller.principal.clone();
        let owner = new.owner.map(parse_principal).transpose()?.unwrap_or_else(|| requester.clone());
        if owner != requester {
            let resource = Resource::User(owner.as_str());
            self.is_explicitly_allowed(Operation::CreateTokens, resource)
                .then_some(())
                .ok_or(resource.authorization_error())?;
        }
        if new.renewers.len() > MAX_RENEWERS || self.server.image().access.tokens().len() >= MAX_TOKENS {
            return Err(ErrorCode::PolicyViolation);
        }
        let issued_ms = self.server.host.wall_clock_ms();
        let max_ms = issued_ms.saturating_add(positive_up_to(new.max_lifetime_ms, config.max_lifetime_ms));
        // Kafka writes every UUID in the same way as a topic's.
        let id = TopicId::random(&self.server.host).to_string();
        let hmac = TokenHmac::new(&config.secret_key, &id);
        let token = Arc::new(DelegationToken {
            id,
            owner,
            requester,
            renewers: new.renewers.into_iter().map(parse_principal).collect::<Result<_, _>>()?,
            issued_ms,
            expires_ms: max_ms.min(issued_ms.saturating_add(config.expiry_ms)),
            max_ms,
            hmac_digest: hmac.digest(),
        });
        let edit = AccessEdit::Put(AccessEntry::Token(token.clone()));
        self.alter_access(&[edit], deadline).await.map_err(|error| error.code())?;
        Ok((token, hmac))
    }

    /// Makes the token valid for `period_ms` from now, but no longer than the node's expiry time. Returns its expiry.
    pub async fn renew_token(&self, hmac: &TokenHmac, period_ms: i64, deadline: Instant) -> Result<i64, ErrorCode> {
        let period_ms = positive_up_to(period_ms, self.token_config()?.expiry_ms);
        self.expire_token(hmac, period_ms, deadline).await
    }

    /// Makes the token expire `period_ms` from now, or deletes it if that is negative. Returns its expiry.
    pub async fn expire_token(&self, hmac: &TokenHmac, period_ms: i64, deadline: Instant) -> Result<i64, ErrorCode> {
        self.token_config()?;
        let image = self.server.newest_image(deadline).await.map_err(|error| error.code())?;
        let digest = hmac.digest();
        let token = image
            .access
            .tokens()
            .find(|token| token.hmac_digest == digest)
            .ok_or(ErrorCode::DelegationTokenNotFound)?;
        if !token.is_managed_by(&self.caller.principal) {
            return Err(ErrorCode::DelegationTokenOwnerMismatch);
        }
        let now_ms = self.server.host.wall_clock_ms();
        if period_ms < 0 {
            let edit = AccessEdit::Remove(AccessKey::Token(token.id.clone()));
            return self.alter_access(&[edit], deadline).await.map(|()| now_ms).map_err(|error| error.code());
        }
        if token.is_expired(now_ms) {
            return Err(ErrorCode::DelegationTokenExpired);
        }
        let expires_ms = token.max_ms.min(now_ms.saturating_add(period_ms));
        let decision = SetTokenExpiry { id: token.id.clone(), expires_ms };
        self.forward_to_controller(decision, deadline).await.map(|()| expires_ms).map_err(|error| error.code())
    }

    /// Returns the tokens that the caller may see, with their secrets. With `principals`, only those that one of them
    /// manages.
    pub fn describe_tokens(
        &self,
        principals: Option<&[(&str, &str)]>,
    ) -> Result<Vec<(Arc<DelegationToken>, TokenHmac)>, ErrorCode> {
        let config = self.token_config()?;
        let wanted = principals.map(|principals| {
            std::collections::BTreeSet::from_iter(
                principals.iter().filter_map(|&principal| parse_principal(principal).ok()),
            )
        });
        let is_wanted = |token: &DelegationToken| {
            wanted.as_ref().is_none_or(|wanted| token.managers().any(|manager| wanted.contains(manager)))
        };
        let may_see = |token: &DelegationToken| {
            token.is_managed_by(&self.caller.principal)
                || self.is_explicitly_allowed(Operation::Describe, Resource::DelegationToken(&token.id))
                || self.is_explicitly_allowed(Operation::DescribeTokens, Resource::User(token.owner.as_str()))
        };
        let image = self.server.image();
        let tokens = image.access.tokens().filter(|token| is_wanted(token) && may_see(token));
        Ok(tokens.map(|token| (token.clone(), TokenHmac::new(&config.secret_key, &token.id))).collect())
    }

    /// Fails unless this node has tokens, and the caller has proved who it is by other means than a token.
    fn token_config(&self) -> Result<&DelegationTokenConfig, ErrorCode> {
        if self.caller.principal.is_anonymous() || self.has_logged_in_with_token {
            return Err(ErrorCode::DelegationTokenRequestNotAllowed);
        }
        self.server.config.access.delegation_tokens.as_ref().ok_or(ErrorCode::DelegationTokenAuthDisabled)
    }
}

impl Server {
    /// Deletes the tokens that have expired, for as long as this is the first broker. Never returns.
    pub async fn delete_expired_tokens(&self) {
        let Some(config) = &self.config.access.delegation_tokens else { return std::future::pending().await };
        loop {
            sleep(config.check_interval).await;
            let image = self.image();
            let now_ms = self.host.wall_clock_ms();
            let expired =
                image.access.tokens().filter(|token| self.is_first_broker(&image) && token.is_expired(now_ms));
            let edits = Vec::from_iter(expired.map(|token| AccessEdit::Remove(AccessKey::Token(token.id.clone()))));
            drop(image);
            for chunk in edits.chunks(DELETIONS_PER_DECISION) {
                let deadline = Instant::now() + CONTROLLER_TIMEOUT;
                if let Err(error) = self.forward_to_controller(None, AlterAccess(chunk.to_vec()), deadline).await {
                    tracing::debug!("could not delete expired delegation tokens, and will retry: {error}");
                }
            }
        }
    }
}

fn parse_principal((kind, name): (&str, &str)) -> Result<Principal, ErrorCode> {
    match kind {
        "User" if name.len() <= MAX_NAME_BYTES => Ok(Principal::user(name)),
        "User" => Err(ErrorCode::PolicyViolation),
        _ => Err(ErrorCode::InvalidPrincipalType),
    }
}

/// Returns `wanted`, or `limit` if `wanted` is above that or not positive.
fn positive_up_to(wanted: i64, limit: i64) -> i64 {
    if wanted > 0 { wanted.min(limit) } else { limit }
}
