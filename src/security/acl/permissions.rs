//! What one caller may do. A denial beats any allowance, and a super user beats both.

use std::sync::Arc;

use floodmark_config::AccessConfig;

use super::store::AclsByPrincipal;
use super::{Acl, Acls, EVERYONE, Named, Operation, PatternType, Resource, ResourceKind, hosts};
use crate::Caller;

#[derive(Clone, Copy)]
pub struct Permissions<'a> {
    pub config: &'a AccessConfig,
    pub acls: &'a Acls,
    pub caller: &'a Caller,
}

/// A caller on whose behalf topics are chosen later, by the ACLs of that time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicViewer {
    pub config: Arc<AccessConfig>,
    pub caller: Caller,
}

#[derive(PartialEq, Eq)]
enum AclDecision {
    Allowed,
    Denied,
    /// No ACL covers the resource, for anybody.
    NoAclFound,
}

impl<'a> Permissions<'a> {
    pub fn allows(self, operation: Operation, resource: Resource<'_>) -> bool {
        self.caller.is_unrestricted(self.config)
            || match self.decide(operation, resource) {
                AclDecision::NoAclFound => self.config.allows_without_acl,
                verdict => verdict == AclDecision::Allowed,
            }
    }

    /// Whether there is any topic, existing or not, on which it is allowed (KIP-679).
    pub fn allows_on_some_topic(self, operation: Operation) -> bool {
        // No topic has this in its name, so only a prefix or a wildcard can cover it.
        const FRESH: &str = "\0";
        let example = |acl: &Acl| acl.name.clone() + if acl.pattern_type == PatternType::Prefixed { FRESH } else { "" };
        let own = self.acls.of_kind(ResourceKind::Topic).flat_map(|pattern| self.acls_for_caller(pattern));
        let mut examples = std::iter::once(FRESH.to_owned()).chain(own.filter(|acl| acl.allows).map(example));
        examples.any(|name| self.allows(operation, Resource::Topic(&name)))
    }

    /// A bit for each operation that is allowed, as the fields of authorized operations have them (KIP-430).
    pub fn operation_bits(self, resource: Resource<'_>) -> i32 {
        let allowed =
            resource.kind_and_name().0.operations().iter().filter(|&&operation| self.allows(operation, resource));
        allowed.map(|operation| 1 << operation.to_wire()).sum()
    }

    /// Whether it is allowed by an ACL that says so, and not merely for want of any.
    pub fn explicitly_allows(self, operation: Operation, resource: Resource<'_>) -> bool {
        self.decide(operation, resource) == AclDecision::Allowed
    }

    fn decide(self, operation: Operation, resource: Resource<'_>) -> AclDecision {
        let (kind, name) = resource.kind_and_name();
        let (mut is_guarded, mut is_allowed) = (false, false);
        for pattern in self.acls.covering(kind, name) {
            is_guarded = true;
            for acl in self.acls_for_caller(pattern).filter(|acl| acl.applies_to(operation)) {
                if !acl.allows {
                    return AclDecision::Denied;
                }
                is_allowed = true;
            }
        }
        match (is_allowed, is_guarded) {
            (true, _) => AclDecision::Allowed,
            (false, true) => AclDecision::Denied,
            (false, false) => AclDecision::NoAclFound,
        }
    }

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
    /// Whether no ACL can make a difference to it.
    pub fn is_unrestricted(&self, config: &AccessConfig) -> bool {
        !config.enforces_acls || config.super_users.contains(self.principal.as_str())
    }
}

impl Acl {
    /// Whoever is allowed to use or change a thing may also see it. A denial implies nothing.
    fn applies_to(&self, operation: Operation) -> bool {
        use Operation::*;
        let is_implied = matches!(
            (self.operation, operation),
            (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
        );
        self.operation == All || self.operation == operation || self.allows && is_implied
    }
}
