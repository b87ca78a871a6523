//! The users, ACLs, quotas and delegation tokens of a cluster.
//!
//! [`AccessEntry`] and [`AccessKey`] are stored in a positional encoding. So they, and every type inside them, may
//! change only by adding enum variants at the end.

use std::fmt;
use std::sync::Arc;

use floodmark_config::{SaslMechanism, ScramHash};
use rpds::RedBlackTreeMapSync as Map;
use serde::{Deserialize, Serialize};

use crate::sasl::ScramCredential;
use crate::{Acl, Acls, DelegationToken, Named, QuotaEntity, QuotaKind, Quotas};

/// The part of the cluster's metadata that holds users, ACLs and quotas. Cloning is cheap, since the maps share
/// structure.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AccessMetadata {
    pub acls: Acls,
    pub quotas: Quotas,
    users: Map<(String, ScramHash), Arc<ScramCredential>>,
    /// By id.
    tokens: Map<String, Arc<DelegationToken>>,
}

/// One ACL, credential, quota or delegation token, as it is stored in the metadata.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AccessEntry {
    Acl(Acl),
    User(String, ScramHash, Arc<ScramCredential>),
    /// The last field is the rate, as the bits of an `f64`.
    Quota(QuotaEntity, QuotaKind, u64),
    Token(Arc<DelegationToken>),
}

/// Identifies an [`AccessEntry`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AccessKey {
    Acl(Acl),
    User(String, ScramHash),
    Quota(QuotaEntity, QuotaKind),
    /// A delegation token's id.
    Token(String),
}

impl AccessEntry {
    pub fn key(&self) -> AccessKey {
        match self.clone() {
            Self::Acl(acl) => AccessKey::Acl(acl),
            Self::User(name, hash, _) => AccessKey::User(name, hash),
            Self::Quota(entity, kind, _) => AccessKey::Quota(entity, kind),
            Self::Token(token) => AccessKey::Token(token.id.clone()),
        }
    }
}

impl AccessMetadata {
    pub fn put(&mut self, entry: AccessEntry) {
        match entry {
            AccessEntry::Acl(acl) => self.acls.insert(acl),
            AccessEntry::User(name, hash, credential) => self.users.insert_mut((name, hash), credential),
            AccessEntry::Quota(entity, kind, bits) => self.quotas.set(entity, kind, Some(f64::from_bits(bits))),
            AccessEntry::Token(token) => self.tokens.insert_mut(token.id.clone(), token),
        }
    }

    pub fn remove(&mut self, key: AccessKey) {
        match key {
            AccessKey::Acl(acl) => self.acls.remove(&acl),
            AccessKey::User(name, hash) => {
                self.users.remove_mut(&(name, hash));
            }
            AccessKey::Quota(entity, kind) => self.quotas.set(entity, kind, None),
            AccessKey::Token(id) => {
                self.tokens.remove_mut(&id);
            }
        }
    }

    pub fn get(&self, key: AccessKey) -> Option<AccessEntry> {
        match key {
            AccessKey::Acl(acl) => self.acls.contains(&acl).then_some(AccessEntry::Acl(acl)),
            AccessKey::User(name, hash) => {
                self.credential(&name, hash).cloned().map(|found| AccessEntry::User(name, hash, found))
            }
            AccessKey::Quota(entity, kind) => {
                self.quotas.get(&entity, kind).map(|rate| AccessEntry::Quota(entity, kind, rate.to_bits()))
            }
            AccessKey::Token(id) => self.token(&id).cloned().map(AccessEntry::Token),
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = AccessEntry> {
        let users = self
            .users
            .iter()
            .map(|((name, hash), credential)| AccessEntry::User(name.clone(), *hash, credential.clone()));
        let quotas =
            self.quotas.iter().map(|(entity, kind, rate)| AccessEntry::Quota(entity.clone(), kind, rate.to_bits()));
        self.acls
            .iter()
            .cloned()
            .map(AccessEntry::Acl)
            .chain(users)
            .chain(quotas)
            .chain(self.tokens().cloned().map(AccessEntry::Token))
    }

    pub fn entry_count(&self) -> usize {
        self.acls.count() + self.users.size() + self.quotas.count() + self.tokens.size()
    }

    pub fn credential(&self, user: &str, hash: ScramHash) -> Option<&Arc<ScramCredential>> {
        self.users.get(&(user.to_owned(), hash))
    }

    pub fn token(&self, id: &str) -> Option<&Arc<DelegationToken>> {
        self.tokens.get(id)
    }

    pub fn tokens(&self) -> impl ExactSizeIterator<Item = &Arc<DelegationToken>> {
        self.tokens.values()
    }

    /// Cheaply checks whether `other` has the same credentials and tokens. This compares pointers, so it may return
    /// false for equal contents.
    pub fn shares_users_with(&self, other: &Self) -> bool {
        self.users.ptr_eq(&other.users) && self.tokens.ptr_eq(&other.tokens)
    }

    /// Returns the user names in order. A user with credentials for both SCRAM hashes appears twice.
    pub fn user_names(&self) -> impl Iterator<Item = &str> {
        self.users.keys().map(|(name, _)| name.as_str())
    }
}

/// A login that rests on something in the metadata, and ends when that is deleted.
#[derive(Clone, Debug)]
pub enum StoredLogin {
    User(String, SaslMechanism),
    /// A login with the delegation token that has this id.
    Token(String),
}

impl StoredLogin {
    /// Whether the credential or the token has been deleted. Changing a password does not revoke a login, so that it can
    /// be changed before the clients that use it are restarted.
    pub fn is_revoked(&self, access: &AccessMetadata) -> bool {
        match self {
            Self::User(user, SaslMechanism::Scram(hash)) => access.credential(user, *hash).is_none(),
            Self::User(user, _) => ScramHash::ALL.into_iter().all(|hash| access.credential(user, hash).is_none()),
            Self::Token(id) => access.token(id).is_none(),
        }
    }
}

/// Describes the entry for a log line, with names escaped and without any secret.
impl fmt::Display for AccessEntry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Quota(.., bits) => write!(formatter, "{} to {}", self.key(), f64::from_bits(*bits)),
            _ => self.key().fmt(formatter),
        }
    }
}

impl fmt::Display for AccessKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Acl(Acl { kind, name, pattern_type, principal, host, operation, allows }) => {
                let verb = if *allows { "allows" } else { "denies" };
                write!(
                    formatter,
                    "the ACL that {verb} {principal:?} at {host:?} {} on the {} {} {name:?}",
                    operation.name(),
                    pattern_type.name(),
                    kind.name()
                )
            }
            Self::User(name, hash) => {
                write!(formatter, "the {} credential of {name:?}", SaslMechanism::Scram(*hash).name())
            }
            Self::Quota(entity, kind) => write!(formatter, "{} of {entity}", kind.name()),
            Self::Token(id) => write!(formatter, "the delegation token {id}"),
        }
    }
}
