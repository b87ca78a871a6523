//! Filters that select ACLs, for DescribeAcls and DeleteAcls.

use floodmark_wire::{ApiError, ErrorCode};

use super::{Acl, Named, Operation, PatternType, ResourceKind};

/// The wire code that matches any value of a field.
const ANY: i8 = 1;
/// The wire code of Kafka's MATCH pattern type: see [`AclFilter::finds_covering`].
const MATCH: i8 = 2;

/// Selects ACLs by their fields. A field that is `None` matches any value.
#[derive(Clone, Debug, Default)]
pub struct AclFilter {
    pub kind: Option<ResourceKind>,
    pub name: Option<String>,
    pub pattern_type: Option<PatternType>,
    /// Whether `name` is a resource's name, and every ACL that covers that resource matches, including wildcard and
    /// prefixed ones.
    pub finds_covering: bool,
    pub principal: Option<String>,
    pub host: Option<String>,
    pub operation: Option<Operation>,
    pub allows: Option<bool>,
}

impl AclFilter {
    /// Parses a filter. The arguments are in the same order as for [`Acl::from_wire`].
    pub fn from_wire(texts: [Option<&str>; 3], codes: [i8; 4]) -> Result<Self, ApiError> {
        let [name, principal, host] = texts.map(|text| text.map(str::to_owned));
        let [kind, pattern_type, operation, permission] = codes;
        let allows = [Acl::DENY, Acl::ALLOW].contains(&permission).then_some(permission == Acl::ALLOW);
        Ok(Self {
            kind: or_any(kind, ResourceKind::from_wire(kind), "resource type")?,
            name,
            pattern_type: or_any(
                if pattern_type == MATCH { ANY } else { pattern_type },
                PatternType::from_wire(pattern_type),
                "pattern type",
            )?,
            finds_covering: pattern_type == MATCH,
            principal,
            host,
            operation: or_any(operation, Operation::from_wire(operation), "operation")?,
            allows: or_any(permission, allows, "permission type")?,
        })
    }

    /// Returns the wire codes of the resource type, pattern type, operation and permission type.
    pub fn wire_codes(&self) -> [i8; 4] {
        [
            self.kind.map_or(ANY, Named::to_wire),
            self.pattern_type.map_or(if self.finds_covering { MATCH } else { ANY }, Named::to_wire),
            self.operation.map_or(ANY, Named::to_wire),
            self.allows.map_or(ANY, |allows| if allows { Acl::ALLOW } else { Acl::DENY }),
        ]
    }

    pub fn matches(&self, acl: &Acl) -> bool {
        fn accepts<T: PartialEq>(wanted: &Option<T>, found: &T) -> bool {
            wanted.as_ref().is_none_or(|wanted| wanted == found)
        }
        let name_matches = match &self.name {
            Some(name) if self.finds_covering => acl.covers(name),
            name => accepts(name, &acl.name),
        };
        name_matches
            && accepts(&self.kind, &acl.kind)
            && accepts(&self.pattern_type, &acl.pattern_type)
            && accepts(&self.principal, &acl.principal)
            && accepts(&self.host, &acl.host)
            && accepts(&self.operation, &acl.operation)
            && accepts(&self.allows, &acl.allows)
    }
}

impl From<Acl> for AclFilter {
    fn from(Acl { kind, name, pattern_type, principal, host, operation, allows }: Acl) -> Self {
        Self {
            kind: Some(kind),
            name: Some(name),
            pattern_type: Some(pattern_type),
            finds_covering: false,
            principal: Some(principal),
            host: Some(host),
            operation: Some(operation),
            allows: Some(allows),
        }
    }
}

/// Returns the parsed value of `code`, or `None` if the code is [`ANY`]. Any other code is an error.
fn or_any<T>(code: i8, known: Option<T>, field_name: &str) -> Result<Option<T>, ApiError> {
    match known {
        None if code != ANY => {
            Err(ApiError::new(ErrorCode::InvalidRequest, format!("There is no {field_name} {code}.")))
        }
        known => Ok(known),
    }
}
