//! Delegation tokens (KIP-48): short-lived credentials with which a job logs in by SCRAM, and acts as their owner.
//!
//! A token's secret is the HMAC of its id, under a key that only the nodes' files hold. It is never stored.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use floodmark_config::{ScramHash, Secret};
use serde::{Deserialize, Serialize};

use crate::Principal;
use crate::sasl::scram::{digest_of, sign};

/// A token as the metadata stores it. The encoding is positional, so these fields must not change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DelegationToken {
    pub id: String,
    pub owner: Principal,
    /// Who created the token, which may have been for another owner.
    pub requester: Principal,
    pub renewers: Vec<Principal>,
    pub issued_ms: i64,
    pub expires_ms: i64,
    /// The latest that `expires_ms` can become.
    pub max_ms: i64,
    /// The result of [`TokenHmac::digest`], by which a request to renew or expire the token finds it.
    pub hmac_digest: Vec<u8>,
}

/// The secret of a token.
pub struct TokenHmac(pub Vec<u8>);

impl DelegationToken {
    /// The principals that may renew the token, expire it and see it.
    pub fn managers(&self) -> impl Iterator<Item = &Principal> {
        [&self.owner, &self.requester].into_iter().chain(&self.renewers)
    }

    pub fn is_managed_by(&self, principal: &Principal) -> bool {
        self.managers().any(|manager| manager == principal)
    }

    pub fn is_expired(&self, now_ms: i64) -> bool {
        self.expires_ms < now_ms
    }
}

impl TokenHmac {
    pub fn new(key: &Secret, token_id: &str) -> Self {
        Self(sign(ScramHash::Sha512, key.expose().as_bytes(), token_id))
    }

    pub fn digest(&self) -> Vec<u8> {
        digest_of(ScramHash::Sha256, &self.0)
    }

    /// The password of a SCRAM login with this token.
    pub(crate) fn password(&self) -> Secret {
        BASE64_STANDARD.encode(&self.0).into()
    }
}

impl fmt::Debug for TokenHmac {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Secret::default().fmt(formatter)
    }
}
