//! All ACLs, arranged so that a check looks only at those for its resource and its principal.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Bound;

use rpds::RedBlackTreeMapSync as Map;

use super::{Acl, PatternType, ResourceKind, WILDCARD};

/// The ACLs of one pattern. It is never empty.
pub type AclsByPrincipal = Map<String, BTreeSet<Acl>>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Acls {
    patterns: BTreeMap<(ResourceKind, PatternType), Map<String, AclsByPrincipal>>,
    count: usize,
    fingerprint: u64,
}

impl Acls {
    pub fn count(&self) -> usize {
        self.count
    }

    /// Changes whenever an ACL comes or goes.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    /// Those of one pattern come together.
    pub fn iter(&self) -> impl Iterator<Item = &Acl> {
        self.patterns.values().flat_map(Map::values).flat_map(Map::values).flatten()
    }

    pub(crate) fn contains(&self, acl: &Acl) -> bool {
        let alike = || self.patterns.get(&(acl.kind, acl.pattern_type))?.get(&acl.name)?.get(&acl.principal);
        alike().is_some_and(|acls| acls.contains(acl))
    }

    pub(crate) fn insert(&mut self, acl: Acl) {
        self.count += usize::from(self.edit(&acl, |acls| acls.insert(acl.clone())));
    }

    pub(crate) fn remove(&mut self, acl: &Acl) {
        self.count -= usize::from(self.edit(acl, |acls| acls.remove(acl)));
    }

    /// Every pattern of this kind.
    pub(super) fn of_kind(&self, kind: ResourceKind) -> impl Iterator<Item = &AclsByPrincipal> {
        self.patterns
            .range((kind, PatternType::Literal)..=(kind, PatternType::Prefixed))
            .flat_map(|(_, names)| names.values())
    }

    /// The patterns that cover a resource.
    pub(super) fn covering(&self, kind: ResourceKind, name: &str) -> impl Iterator<Item = &AclsByPrincipal> {
        let [literal, prefixed] =
            [PatternType::Literal, PatternType::Prefixed].map(|how| self.patterns.get(&(kind, how)));
        let mut rest = name;
        // The last pattern that sorts no later than a name is its longest prefix, or else says how long that can be.
        let prefixes = std::iter::from_fn(move || {
            while !rest.is_empty() {
                let (pattern, acls) =
                    prefixed?.range::<str, _>((Bound::Unbounded, Bound::Included(rest))).next_back()?;
                let shared = pattern.bytes().zip(rest.bytes()).take_while(|(one, other)| one == other).count();
                let is_prefix = shared == pattern.len();
                rest = &rest[..rest.floor_char_boundary(shared.saturating_sub(is_prefix.into()))];
                if is_prefix {
                    return Some(acls);
                }
            }
            None
        });
        [name, WILDCARD].into_iter().filter_map(move |name| literal?.get(name)).chain(prefixes)
    }

    /// `change` gets the ACLs that share a pattern and a principal with `acl`, and says whether `acl` came or went.
    fn edit(&mut self, acl: &Acl, change: impl FnOnce(&mut BTreeSet<Acl>) -> bool) -> bool {
        let names = self.patterns.entry((acl.kind, acl.pattern_type)).or_default();
        let mut principals = names.get(&acl.name).cloned().unwrap_or_default();
        let mut acls = principals.get(&acl.principal).cloned().unwrap_or_default();
        let has_changed = change(&mut acls);
        match acls.is_empty() {
            true => drop(principals.remove_mut(&acl.principal)),
            false => principals.insert_mut(acl.principal.clone(), acls),
        }
        match principals.is_empty() {
            true => drop(names.remove_mut(&acl.name)),
            false => names.insert_mut(acl.name.clone(), principals),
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
