//! ACLs, as Kafka's StandardAuthorizer has them (KIP-801).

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

/// As a literal name it means every resource, and as a host every host.
const WILDCARD: &str = "*";
const EVERYONE: &str = "User:*";
const MAX_TEXT_BYTES: usize = 4096;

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
}

/// One of a few things, each with a number on the wire and a name for people.
pub trait Named: Copy + PartialEq + 'static {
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

    pub fn permission(&self) -> i8 {
        if self.allows { Self::ALLOW } else { Self::DENY }
    }

    /// The numbers are those of the resource type, the pattern type, the operation and the permission.
    pub fn from_wire([name, principal, host]: [&str; 3], numbers: [i8; 4]) -> Result<Self, ApiError> {
        let [kind, matching, operation, permission] = numbers;
        let invalid = |problem: String| ApiError::new(ErrorCode::InvalidRequest, problem);
        let unknown = |what: &str, code: i8| invalid(format!("An ACL cannot have the {what} {code}."));
        let acl = Self {
            kind: ResourceKind::from_wire(kind).ok_or_else(|| unknown("resource type", kind))?,
            name: name.to_owned(),
            pattern_type: PatternType::from_wire(matching).ok_or_else(|| unknown("pattern type", matching))?,
            principal: principal.to_owned(),
            host: host.to_owned(),
            operation: Operation::from_wire(operation).ok_or_else(|| unknown("operation", operation))?,
            allows: permission == Self::ALLOW,
        };
        if acl.permission() != permission {
            return Err(unknown("permission type", permission));
        }
        acl.find_problem().map_or(Ok(acl), |problem| Err(invalid(problem)))
    }

    fn find_problem(&self) -> Option<String> {
        let Self { name, principal, host, .. } = self;
        Some(match () {
            () if [name, principal, host].iter().any(|text| text.len() > MAX_TEXT_BYTES) => {
                format!("A name, a principal and a host may each have {MAX_TEXT_BYTES} bytes at most.")
            }
            () if name.is_empty() => "The name of the resource is empty.".to_owned(),
            () if self.kind == ResourceKind::Cluster && name != Self::CLUSTER_NAME => {
                format!("The cluster's name is {}, and not {name:?}.", Self::CLUSTER_NAME)
            }
            () if !principal.contains(':') => format!("The principal {principal:?} is not TYPE:NAME."),
            () if host.contains('/') && hosts::range(host).is_none() => {
                format!("The host {host:?} is no range of addresses.")
            }
            () => return None,
        })
    }

    /// Whether its host is one that some caller could have. A host name never is.
    pub fn can_match_a_host(&self) -> bool {
        self.host == WILDCARD || hosts::range(&self.host).is_some()
    }

    fn covers(&self, name: &str) -> bool {
        match self.pattern_type {
            PatternType::Literal => self.name == name || self.name == WILDCARD,
            PatternType::Prefixed => name.starts_with(&self.name),
        }
    }
}

impl<'a> Resource<'a> {
    /// The error for one who may not use it.
    pub fn authorization_error(self) -> ErrorCode {
        match self {
            Self::Topic(_) => ErrorCode::TopicAuthorizationFailed,
            Self::Group(_) => ErrorCode::GroupAuthorizationFailed,
            Self::Cluster => ErrorCode::ClusterAuthorizationFailed,
            Self::TransactionalId(_) => ErrorCode::TransactionalIdAuthorizationFailed,
        }
    }

    fn kind_and_name(self) -> (ResourceKind, &'a str) {
        match self {
            Self::Topic(name) => (ResourceKind::Topic, name),
            Self::Group(name) => (ResourceKind::Group, name),
            Self::Cluster => (ResourceKind::Cluster, Acl::CLUSTER_NAME),
            Self::TransactionalId(name) => (ResourceKind::TransactionalId, name),
        }
    }
}

impl ResourceKind {
    /// Whether any request needs it.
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
            Self::DelegationToken | Self::User => &[],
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
