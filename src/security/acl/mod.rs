//! ACLs, with the semantics of Kafka's StandardAuthorizer (KIP-801).

mod filter;
mod hosts;
mod permissions;
mod store;
#[cfg(test)]
mod tests;

use std::fmt;

pub use filter::AclFilter;
use floodmark_wire::{ApiError, ErrorCode};
pub use permissions::{Permissions, TopicViewer};
use serde::{Deserialize, Serialize};
pub use store::Acls;

/// As a literal resource name this matches every resource, and as a host it matches every host.
const WILDCARD: &str = "*";
const EVERYONE: &str = "User:*";
const MAX_TEXT_BYTES: usize = 4096;

/// One ACL binding: it allows or denies `principal`, connecting from `host`, an operation on the resources that match a
/// pattern.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Acl {
    pub kind: ResourceKind,
    pub name: String,
    pub pattern_type: PatternType,
    pub principal: String,
    pub host: String,
    pub operation: Operation,
    pub allows: bool,
}

/// What a request acts on.
#[derive(Clone, Copy, Debug)]
pub enum Resource<'a> {
    Topic(&'a str),
    Group(&'a str),
    Cluster,
    TransactionalId(&'a str),
    /// A delegation token, by its id.
    DelegationToken(&'a str),
    /// The delegation tokens of a principal, such as `User:alice`.
    User(&'a str),
}

/// An enum whose variants each have a code on the wire and a name that users see.
pub trait Named: Copy + PartialEq + 'static {
    /// Every variant, with its wire code and its name.
    const ALL: &[(Self, i8, &str)];

    fn from_wire(code: i8) -> Option<Self> {
        Self::ALL.iter().find(|(_, known, _)| *known == code).map(|(found, ..)| *found)
    }

    fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().find(|(.., known)| *known == name).map(|(found, ..)| *found)
    }

    fn to_wire(self) -> i8 {
        Self::ALL.iter().find(|(known, ..)| *known == self).map_or(0, |(_, code, _)| *code)
    }

    fn name(self) -> &'static str {
        Self::ALL.iter().find(|(known, ..)| *known == self).map_or("", |(.., name)| name)
    }
}

/// Defines an enum and implements [`Named`] for it, from entries of the form `Variant = code "name"`.
macro_rules! named {
    ($type:ident { $($variant:ident = $code:literal $name:literal),* $(,)? }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum $type { $($variant),* }

        impl Named for $type {
            const ALL: &[(Self, i8, &str)] = &[$((Self::$variant, $code, $name)),*];
        }
    };
}

named!(ResourceKind {
    Topic = 2 "topic", Group = 3 "group", Cluster = 4 "cluster", TransactionalId = 5 "transactional-id",
    DelegationToken = 6 "delegation-token", User = 7 "user",
});
named!(PatternType { Literal = 3 "literal", Prefixed = 4 "prefixed" });
named!(Operation {
    All = 2 "all", Read = 3 "read", Write = 4 "write", Create = 5 "create", Delete = 6 "delete", Alter = 7 "alter",
    Describe = 8 "describe", ClusterAction = 9 "cluster-action", DescribeConfigs = 10 "describe-configs",
    AlterConfigs = 11 "alter-configs", IdempotentWrite = 12 "idempotent-write", CreateTokens = 13 "create-tokens",
    DescribeTokens = 14 "describe-tokens", TwoPhaseCommit = 15 "two-phase-commit",
});

impl Acl {
    pub const CLUSTER_NAME: &str = "kafka-cluster";
    const DENY: i8 = 2;
    const ALLOW: i8 = 3;

    /// The wire code of the permission type.
    pub fn permission(&self) -> i8 {
        if self.allows { Self::ALLOW } else { Self::DENY }
    }

    /// Parses and validates an ACL. `codes` holds the resource type, the pattern type, the operation and the permission
    /// type.
    pub fn from_wire([name, principal, host]: [&str; 3], codes: [i8; 4]) -> Result<Self, ApiError> {
        let [kind, pattern_type, operation, permission] = codes;
        let invalid = |problem: String| ApiError::new(ErrorCode::InvalidRequest, problem);
        let unknown = |field_name: &str, code: i8| invalid(format!("An ACL cannot have the {field_name} {code}."));
        let acl = Self {
            kind: ResourceKind::from_wire(kind).ok_or_else(|| unknown("resource type", kind))?,
            name: name.to_owned(),
            pattern_type: PatternType::from_wire(pattern_type).ok_or_else(|| unknown("pattern type", pattern_type))?,
            principal: principal.to_owned(),
            host: host.to_owned(),
            operation: Operation::from_wire(operation).ok_or_else(|| unknown("operation", operation))?,
            allows: permission == Self::ALLOW,
        };
        if acl.permission() != permission {
            return Err(unknown("permission type", permission));
        }
        match acl.find_problem() {
            Some(problem) => Err(invalid(problem)),
            None => Ok(acl),
        }
    }

    /// Returns the reason why this ACL is invalid, if it is.
    fn find_problem(&self) -> Option<String> {
        let Self { name, principal, host, .. } = self;
        if [name, principal, host].iter().any(|text| text.len() > MAX_TEXT_BYTES) {
            Some(format!("A name, a principal and a host may each have {MAX_TEXT_BYTES} bytes at most."))
        } else if name.is_empty() {
            Some("The name of the resource is empty.".to_owned())
        } else if self.kind == ResourceKind::Cluster && name != Self::CLUSTER_NAME {
            Some(format!("The cluster's name is {}, and not {name:?}.", Self::CLUSTER_NAME))
        } else if !principal.contains(':') {
            Some(format!("The principal {principal:?} is not TYPE:NAME."))
        } else if host.contains('/') && hosts::range(host).is_none() {
            Some(format!("The host {host:?} is not a valid CIDR range."))
        } else {
            None
        }
    }

    /// Whether this ACL's host can match any client. A host name never does, since clients are matched by IP address.
    pub fn can_match_a_host(&self) -> bool {
        self.host == WILDCARD || hosts::range(&self.host).is_some()
    }

    /// Whether this ACL's pattern matches the resource with this name.
    fn covers(&self, name: &str) -> bool {
        match self.pattern_type {
            PatternType::Literal => self.name == name || self.name == WILDCARD,
            PatternType::Prefixed => name.starts_with(&self.name),
        }
    }
}

impl<'a> Resource<'a> {
    /// The error code for a caller who is not authorized to use this resource.
    pub fn authorization_error(self) -> ErrorCode {
        match self {
            Self::Topic(_) => ErrorCode::TopicAuthorizationFailed,
            Self::Group(_) => ErrorCode::GroupAuthorizationFailed,
            Self::Cluster => ErrorCode::ClusterAuthorizationFailed,
            Self::TransactionalId(_) => ErrorCode::TransactionalIdAuthorizationFailed,
            Self::DelegationToken(_) | Self::User(_) => ErrorCode::DelegationTokenAuthorizationFailed,
        }
    }

    fn kind_and_name(self) -> (ResourceKind, &'a str) {
        match self {
            Self::Topic(name) => (ResourceKind::Topic, name),
            Self::Group(name) => (ResourceKind::Group, name),
            Self::Cluster => (ResourceKind::Cluster, Acl::CLUSTER_NAME),
            Self::TransactionalId(name) => (ResourceKind::TransactionalId, name),
            Self::DelegationToken(id) => (ResourceKind::DelegationToken, id),
            Self::User(principal) => (ResourceKind::User, principal),
        }
    }
}

impl ResourceKind {
    /// Whether `operation` means anything for this kind of resource.
    pub fn supports(self, operation: Operation) -> bool {
        operation == Operation::All || self.operations().contains(&operation)
    }

    fn operations(self) -> &'static [Operation] {
        use Operation::*;
        match self {
            Self::Topic => &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs],
            Self::Group => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            Self::Cluster => &[Create, Alter, Describe, ClusterAction, DescribeConfigs, AlterConfigs, IdempotentWrite],
            Self::TransactionalId => &[Write, Describe, TwoPhaseCommit],
            Self::DelegationToken => &[Describe],
            Self::User => &[CreateTokens, DescribeTokens],
        }
    }
}

impl fmt::Display for Resource<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind_and_name() {
            (ResourceKind::Cluster, _) => formatter.write_str("the cluster"),
            (kind, name) => write!(formatter, "the {} {:?}", kind.name(), &name[..name.floor_char_boundary(300)]),
        }
    }
}
