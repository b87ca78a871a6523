//! Choosing ACLs, to list or to delete them.

use floodmark_wire::{ApiError, ErrorCode};

use super::{Acl, Named, Operation, PatternType, ResourceKind};

const ANY: i8 = 1;
const MATCH: i8 = 2;

/// `None` is any.
#[derive(Clone, Debug, Default)]
pub struct AclFilter {
    pub kind: Option<ResourceKind>,
    pub name: Option<String>,
    pub pattern_type: Option<PatternType>,
    /// Whether `name` is that of a resource, and every ACL that bears on it is meant.
    pub finds_covering: bool,
    pub principal: Option<String>,
    pub host: Option<String>,
    pub operation: Option<Operation>,
    pub allows: Option<bool>,
}

impl AclFilter {
    /// In the order of [`Acl::from_wire`].
    pub fn from_wire(texts: [Option<&str>; 3], numbers: [i8; 4]) -> Result<Self, ApiError> {
        let ([name, principal, host], [kind, matching, operation, permission]) =
            (texts.map(|text| text.map(str::to_owned)), numbers);
        let allows = [Acl::DENY, Acl::ALLOW].contains(&permission).then_some(permission == Acl::ALLOW);
        Ok(Self {
            kind: or_any(kind, ResourceKind::from_wire(kind), "resource type")?,
            name,
            pattern_type: or_any(
                if matching == MATCH { ANY } else { matching },
                PatternType::from_wire(matching),
                "pattern type",
            )?,
            finds_covering: matching == MATCH,
            principal,
            host,
            operation: or_any(operation, Operation::from_wire(operation), "operation")?,
            allows: or_any(permission, allows, "permission type")?,
        })
    }

    pub fn wire_codes(&self) -> [i8; 4] {
        [
            self.kind.map_or(ANY, Named::to_wire),
            self.pattern_type.map_or(if self.finds_covering { MATCH } else { ANY }, Named::to_wire),
            self.operation.map_or(ANY, Named::to_wire),
            self.allows.map_or(ANY, |allows| if allows { Acl::ALLOW } else { Acl::DENY }),
        ]
    }

    pub fn matches(&self, acl: &Acl) -> bool {
        fn fits<T: PartialEq>(wanted: &Option<T>, found: &T) -> bool {
            wanted.as_ref().is_none_or(|wanted| wanted == found)
        }
        let has_name = match &self.name {
            Some(name) if self.finds_covering => acl.covers(name),
            name => fits(name, &acl.name),
        };
        has_name
            && fits(&self.kind, &acl.kind)
            && fits(&self.pattern_type, &acl.pattern_type)
            && fits(&self.principal, &acl.principal)
            && fits(&self.host, &acl.host)
            && fits(&self.operation, &acl.operation)
            && fits(&self.allows, &acl.allows)
    }
}

impl From<Acl> for AclFilter {
    fn from(Acl { kind, name, pattern_type: matching, principal, host, operation, allows }: Acl) -> Self {
        Self {
            kind: Some(kind),
            name: Some(name),
            pattern_type: Some(matching),
            finds_covering: false,
            principal: Some(principal),
            host: Some(host),
            operation: Some(operation),
            allows: Some(allows),
        }
    }
}

fn or_any<T>(code: i8, known: Option<T>, what: &str) -> Result<Option<T>, ApiError> {
    match known {
        None if code != ANY => Err(ApiError::new(ErrorCode::InvalidRequest, format!("There is no {what} {code}."))),
        known => Ok(known),
    }
}
