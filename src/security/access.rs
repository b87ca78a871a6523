//! The users, ACLs and quotas of a cluster.
//!
//! [`Entry`] and [`Key`] are stored in a positional encoding, so they and all that they hold grow only at the end.

use std::fmt;
use std::sync::Arc;

use floodmark_config::{SaslMechanism, ScramHash};
use rpds::RedBlackTreeMapSync as Map;
use serde::{Deserialize, Serialize};

use crate::sasl::ScramCredential;
use crate::{Acl, Acls, Named, QuotaEntity, QuotaKind, Quotas};

/// A clone costs nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AccessMetadata {
    pub acls: Acls,
    pub quotas: Quotas,
    users: Map<(String, ScramHash), Arc<ScramCredential>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AccessEntry {
    Acl(Acl),
    User(String, ScramHash, Arc<ScramCredential>),
    /// With the bits of an `f64`.
    Quota(QuotaEntity, QuotaKind, u64),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AccessKey {
    Acl(Acl),
    User(String, ScramHash),
    Quota(QuotaEntity, QuotaKind),
}

impl AccessEntry {
    pub fn key(&self) -> AccessKey {
        match self.clone() {
            Self::Acl(acl) => AccessKey::Acl(acl),
            Self::User(name, hash, _) => AccessKey::User(name, hash),
            Self::Quota(entity, kind, _) => AccessKey::Quota(entity, kind),
        }
    }
}

impl AccessMetadata {
    pub fn put(&mut self, entry: AccessEntry) {
        match entry {
            AccessEntry::Acl(acl) => self.acls.insert(acl),
            AccessEntry::User(name, hash, credential) => self.users.insert_mut((name, hash), credential),
            AccessEntry::Quota(entity, kind, bits) => self.quotas.set(entity, kind, Some(f64::from_bits(bits))),
        }
    }

    pub fn remove(&mut self, key: AccessKey) {
        match key {
            AccessKey::Acl(acl) => self.acls.remove(&acl),
            AccessKey::User(name, hash) => drop(self.users.remove_mut(&(name, hash))),
            AccessKey::Quota(entity, kind) => self.quotas.set(entity, kind, None),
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
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = AccessEntry> {
        let users = self
            .users
            .iter()
            .map(|((name, hash), credential)| AccessEntry::User(name.clone(), *hash, credential.clone()));
        let quotas =
            self.quotas.iter().map(|(entity, kind, rate)| AccessEntry::Quota(entity.clone(), kind, rate.to_bits()));
        self.acls.iter().cloned().map(AccessEntry::Acl).chain(users).chain(quotas)
    }

    pub fn entry_count(&self) -> usize {
        self.acls.count() + self.users.size() + self.quotas.count()
    }

    pub fn credential(&self, user: &str, hash: ScramHash) -> Option<&Arc<ScramCredential>> {
        self.users.get(&(user.to_owned(), hash))
    }

    /// Whether `other` is known to have the same users and passwords, at no cost. It may say no although it has.
    pub fn shares_users_with(&self, other: &Self) -> bool {
        self.users.ptr_eq(&other.users)
    }

    /// In order. One with both kinds of credential comes twice.
    pub fn user_names(&self) -> impl Iterator<Item = &str> {
        self.users.keys().map(|(name, _)| name.as_str())
    }
}

/// A login that rests on a user in the metadata, and so ends when that user is deleted.
#[derive(Clone, Debug)]
pub struct StoredLogin {
    pub(crate) user: String,
    pub(crate) mechanism: SaslMechanism,
}

impl StoredLogin {
    /// A new password ends no login, so that it can be changed before the clients that use it are restarted.
    pub fn is_revoked(&self, access: &AccessMetadata) -> bool {
        let is_deleted = |hash| access.credential(&self.user, hash).is_none();
        match self.mechanism {
            SaslMechanism::Scram(hash) => is_deleted(hash),
            SaslMechanism::Plain | SaslMechanism::OAuthBearer => ScramHash::ALL.into_iter().all(is_deleted),
        }
    }
}

/// Safe in a line of a log, and without any secret.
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
            Self::Acl(Acl { kind, name, pattern_type: matching, principal, host, operation, allows }) => {
                let (verb, what) = (if *allows { "allows" } else { "denies" }, operation.name());
                let (matching, kind) = (matching.name(), kind.name());
                write!(
                    formatter,
                    "the ACL that {verb} {principal:?} at {host:?} {what} on the {matching} {kind} {name:?}"
                )
            }
            Self::User(name, hash) => {
                write!(formatter, "the {} credential of {name:?}", SaslMechanism::Scram(*hash).name())
            }
            Self::Quota(entity, kind) => write!(formatter, "{} of {entity}", kind.name()),
        }
    }
}
