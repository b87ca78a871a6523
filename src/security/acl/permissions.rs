//! Authorization decisions for one caller. A deny ACL overrides any allow ACL, and a super user bypasses both.

use std::sync::Arc;

use floodmark_config::AccessConfig;

use super::store::AclsByPrincipal;
use super::{Acl, Acls, EVERYONE, Named, Operation, PatternType, Resource, ResourceKind, hosts};
use crate::Caller;

/// Everything that is needed to authorize one caller's operations.
#[derive(Clone, Copy)]
pub struct Permissions<'a> {
    pub config: &'a AccessConfig,
    pub acls: &'a Acls,
    pub caller: &'a Caller,
}

/// A caller that is remembered so that topics can be filtered for it later, by the ACLs in force at that time. A regex
/// subscription needs this.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicViewer {
    pub config: Arc<AccessConfig>,
    pub caller: Caller,
}

/// What the ACLs say about one operation on one resource.
#[derive(PartialEq, Eq)]
enum AclDecision {
    Allowed,
    Denied,
    /// No ACL covers the resource, for any principal.
    NoAclFound,
}

impl<'a> Permissions<'a> {
    pub fn allows(self, operation: Operation, resource: Resource<'_>) -> bool {
        self.caller.is_unrestricted(self.config)
            || match self.decide(operation, resource) {
                AclDecision::NoAclFound => self.config.allows_without_acl,
                decision => decision == AclDecision::Allowed,
            }
    }

    /// Whether the caller may perform `operation` on at least one topic name, whether or not that topic exists
    /// (KIP-679).
    pub fn allows_on_some_topic(self, operation: Operation) -> bool {
        // Try one example name for each of the caller's allow ACLs. No real topic name contains this character, so only
        // a prefix or a wildcard can cover a name that ends in it.
        const UNUSED_SUFFIX: &str = "\0";
        let example =
            |acl: &Acl| acl.name.clone() + if acl.pattern_type == PatternType::Prefixed { UNUSED_SUFFIX } else { "" };
        let caller_acls = self.acls.of_kind(ResourceKind::Topic).flat_map(|pattern| self.acls_for_caller(pattern));
        let mut examples =
            std::iter::once(UNUSED_SUFFIX.to_owned()).chain(caller_acls.filter(|acl| acl.allows).map(example));
        examples.any(|name| self.allows(operation, Resource::Topic(&name)))
    }

    /// Returns a bit for each allowed operation, in the format of a response's authorized operations field (KIP-430).
    pub fn operation_bits(self, resource: Resource<'_>) -> i32 {
        let allowed =
            resource.kind_and_name().0.operations().iter().filter(|&&operation| self.allows(operation, resource));
        allowed.map(|operation| 1 << operation.to_wire()).sum()
    }

    /// Whether an ACL explicitly allows the operation. Super users and `allow.everyone.if.no.acl.found` do not count.
    pub fn explicitly_allows(self, operation: Operation, resource: Resource<'_>) -> bool {
        self.decide(operation, resource) == AclDecision::Allowed
    }

    fn decide(self, operation: Operation, resource: Resource<'_>) -> AclDecision {
        let (kind, name) = resource.kind_and_name();
        let mut has_acls = false;
        let mut is_allowed = false;
        for pattern in self.acls.covering(kind, name) {
            has_acls = true;
            for acl in self.acls_for_caller(pattern).filter(|acl| acl.applies_to(operation)) {
                if !acl.allows {
                    return AclDecision::Denied;
                }
                is_allowed = true;
            }
        }
        if is_allowed {
            AclDecision::Allowed
        } else if has_acls {
            AclDecision::Denied
        } else {
            AclDecision::NoAclFound
        }
    }

    /// Returns those of a pattern's ACLs that match the caller's principal and address.
    fn acls_for_caller(self, pattern: &'a AclsByPrincipal) -> impl Iterator<Item = &'a Acl> {
        let acls =
            [self.caller.principal.as_str(), EVERYONE].into_iter().filter_map(|principal| pattern.get(principal));
        acls.flatten().filter(move |acl| hosts::includes(&acl.host, self.caller.address))
    }
}

impl TopicViewer {
    pub fn may_describe(&self, topic: &str, acls: &Acls) -> bool {
        Permissions { config: &self.config, acls, caller: &self.caller }
            .allows(Operation::Describe, Resource::Topic(topic))
    }
}

impl Caller {
    /// Whether this caller bypasses ACLs, because they are not enforced or it is a super user.
    pub fn is_unrestricted(&self, config: &AccessConfig) -> bool {
        !config.enforces_acls || config.super_users.contains(self.principal.as_str())
    }
}

impl Acl {
    /// Whether this ACL applies to `operation`. Allowing someone to use or change a resource also allows them to
    /// describe it. A deny ACL implies nothing further.
    fn applies_to(&self, operation: Operation) -> bool {
        use Operation::*;
        let is_implied = matches!(
            (self.operation, operation),
            (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
        );
        self.operation == All || self.operation == operation || self.allows && is_implied
    }
}
