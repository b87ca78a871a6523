//! The users, ACLs and quotas of a cluster.
//!
//! [`Entry`] and [`Key`] are stored in a positional encoding, so they and all that they hold grow only at the end.

use std::fmt;
use std::sync::Arc;

use floodmark_config::{Mechanism, ScramHash};
use rpds::RedBlackTreeMapSync as Map;
use serde::{Deserialize, Serialize};

use crate::sasl::Credential;
use crate::{Acl, Acls, Entity, Named, QuotaKind, Quotas};

/// A clone costs nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Access {
    pub acls: Acls,
    pub quotas: Quotas,
    users: Map<(String, ScramHash), Arc<Credential>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Entry {
    Acl(Acl),
    User(String, ScramHash, Arc<Credential>),
    /// With the bits of an `f64`.
    Quota(Entity, QuotaKind, u64),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Key {
    Acl(Acl),
    User(String, ScramHash),
    Quota(Entity, QuotaKind),
}

impl Entry {
    pub fn key(&self) -> Key {
        match self.clone() {
            Self::Acl(acl) => Key::Acl(acl),
            Self::User(name, hash, _) => Key::User(name, hash),
            Self::Quota(entity, kind, _) => Key::Quota(entity, kind),
        }
    }
}

impl Access {
    pub fn put(&mut self, entry: Entry) {
        match entry {
            Entry::Acl(acl) => self.acls.insert(acl),
            Entry::User(name, hash, credential) => self.users.insert_mut((name, hash), credential),
            Entry::Quota(entity, kind, bits) => self.quotas.set(entity, kind, Some(f64::from_bits(bits))),
        }
    }

    pub fn remove(&mut self, key: Key) {
        match key {
            Key::Acl(acl) => self.acls.remove(&acl),
            Key::User(name, hash) => drop(self.users.remove_mut(&(name, hash))),
            Key::Quota(entity, kind) => self.quotas.set(entity, kind, None),
        }
    }

    pub fn get(&self, key: Key) -> Option<Entry> {
        match key {
            Key::Acl(acl) => self.acls.contains(&acl).then_some(Entry::Acl(acl)),
            Key::User(name, hash) => self.credential(&name, hash).cloned().map(|found| Entry::User(name, hash, found)),
            Key::Quota(entity, kind) => {
                self.quotas.get(&entity, kind).map(|rate| Entry::Quota(entity, kind, rate.to_bits()))
            }
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        let users =
            self.users.iter().map(|((name, hash), credential)| Entry::User(name.clone(), *hash, credential.clone()));
        let quotas = self.quotas.iter().map(|(entity, kind, rate)| Entry::Quota(entity.clone(), kind, rate.to_bits()));
        self.acls.iter().cloned().map(Entry::Acl).chain(users).chain(quotas)
    }

    pub fn entry_count(&self) -> usize {
        self.acls.count() + self.users.size() + self.quotas.count()
    }

    pub fn credential(&self, user: &str, hash: ScramHash) -> Option<&Arc<Credential>> {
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
    pub(crate) mechanism: Mechanism,
}

impl StoredLogin {
    /// A new password ends no login, so that it can be changed before the clients that use it are restarted.
    pub fn is_revoked(&self, access: &Access) -> bool {
        let is_deleted = |hash| access.credential(&self.user, hash).is_none();
        match self.mechanism {
            Mechanism::Scram(hash) => is_deleted(hash),
            Mechanism::Plain | Mechanism::OAuthBearer => ScramHash::ALL.into_iter().all(is_deleted),
        }
    }
}

/// Safe in a line of a log, and without any secret.
impl fmt::Display for Entry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Quota(.., bits) => write!(formatter, "{} to {}", self.key(), f64::from_bits(*bits)),
            _ => self.key().fmt(formatter),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Acl(Acl { kind, name, matching, principal, host, operation, allows }) => {
                let (verb, what) = (if *allows { "allows" } else { "denies" }, operation.name());
                let (matching, kind) = (matching.name(), kind.name());
                write!(
                    formatter,
                    "the ACL that {verb} {principal:?} at {host:?} {what} on the {matching} {kind} {name:?}"
                )
            }
            Self::User(name, hash) => {
                write!(formatter, "the {} credential of {name:?}", Mechanism::Scram(*hash).name())
            }
            Self::Quota(entity, kind) => write!(formatter, "{} of {entity}", kind.name()),
        }
    }
}
