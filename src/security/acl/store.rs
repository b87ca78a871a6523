//! All of a cluster's ACLs, indexed so that a check looks only at those for its resource and its principal.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Bound;

use rpds::RedBlackTreeMapSync as Map;

use super::{Acl, PatternType, ResourceKind, WILDCARD};

/// The ACLs of one resource pattern, by principal. This is never empty.
pub type AclsByPrincipal = Map<String, BTreeSet<Acl>>;

/// The set of all ACLs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Acls {
    /// By resource type and pattern type, then by resource name.
    patterns: BTreeMap<(ResourceKind, PatternType), Map<String, AclsByPrincipal>>,
    count: usize,
    fingerprint: u64,
}

impl Acls {
    pub fn count(&self) -> usize {
        self.count
    }

    /// A hash of the whole set, which changes whenever an ACL is added or removed.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    /// Iterates over all ACLs, grouped by resource pattern.
    pub fn iter(&self) -> impl Iterator<Item = &Acl> {
        self.patterns.values().flat_map(Map::values).flat_map(Map::values).flatten()
    }

    pub(crate) fn contains(&self, acl: &Acl) -> bool {
        let same_pattern_and_principal =
            || self.patterns.get(&(acl.kind, acl.pattern_type))?.get(&acl.name)?.get(&acl.principal);
        same_pattern_and_principal().is_some_and(|acls| acls.contains(acl))
    }

    pub(crate) fn insert(&mut self, acl: Acl) {
        let was_added = self.edit(&acl, |acls| acls.insert(acl.clone()));
        self.count += usize::from(was_added);
    }

    pub(crate) fn remove(&mut self, acl: &Acl) {
        let was_removed = self.edit(acl, |acls| acls.remove(acl));
        self.count -= usize::from(was_removed);
    }

    /// Returns the ACLs of every pattern for this resource type.
    pub(super) fn of_kind(&self, kind: ResourceKind) -> impl Iterator<Item = &AclsByPrincipal> {
        self.patterns
            .range((kind, PatternType::Literal)..=(kind, PatternType::Prefixed))
            .flat_map(|(_, names)| names.values())
    }

    /// Returns the ACLs of every pattern that covers a resource: its literal name, the wildcard, and each prefix.
    pub(super) fn covering(&self, kind: ResourceKind, name: &str) -> impl Iterator<Item = &AclsByPrincipal> {
        let [literal, prefixed] =
            [PatternType::Literal, PatternType::Prefixed].map(|pattern_type| self.patterns.get(&(kind, pattern_type)));
        let mut rest = name;
        // Find the prefixes, longest first, without scanning all patterns. The last pattern that sorts at or before
        // `rest` is either its longest prefix, or shares with it a start that bounds the length of any prefix. Either
        // way, `rest` can be shortened before the next search.
        let prefixes = std::iter::from_fn(move || {
            while !rest.is_empty() {
                let (pattern, acls) =
                    prefixed?.range::<str, _>((Bound::Unbounded, Bound::Included(rest))).next_back()?;
                let common_len = pattern.bytes().zip(rest.bytes()).take_while(|(one, other)| one == other).count();
                let is_prefix = common_len == pattern.len();
                rest = &rest[..rest.floor_char_boundary(common_len.saturating_sub(is_prefix.into()))];
                if is_prefix {
                    return Some(acls);
                }
            }
            None
        });
        [name, WILDCARD].into_iter().filter_map(move |name| literal?.get(name)).chain(prefixes)
    }

    /// Applies `change` to the ACLs that have the same pattern and principal as `acl`, and removes any map that this
    /// leaves empty. `change` returns whether it added or removed `acl`, and so does this.
    fn edit(&mut self, acl: &Acl, change: impl FnOnce(&mut BTreeSet<Acl>) -> bool) -> bool {
        let names = self.patterns.entry((acl.kind, acl.pattern_type)).or_default();
        let mut principals = names.get(&acl.name).cloned().unwrap_or_default();
        let mut acls = principals.get(&acl.principal).cloned().unwrap_or_default();
        let has_changed = change(&mut acls);
        if acls.is_empty() {
            principals.remove_mut(&acl.principal);
        } else {
            principals.insert_mut(acl.principal.clone(), acls);
        }
        if principals.is_empty() {
            names.remove_mut(&acl.name);
        } else {
            names.insert_mut(acl.name.clone(), principals);
        }
        self.patterns.retain(|_, names| !names.is_empty());
        if has_changed {
            let mut hasher = DefaultHasher::new();
            acl.hash(&mut hasher);
            self.fingerprint ^= hasher.finish();
        }
        has_changed
    }
}
