//! Checks that the index of ACLs gives the same decisions as a scan of all ACLs would.

use floodmark_config::AccessConfig;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::{AccessEntry, AccessKey, AccessMetadata, Caller, Principal};

const NAMES: [&str; 8] = ["*", "a", "ab", "abc", "abd", "ac", "é", "éa"];

#[test]
fn deny_beats_allow_and_only_a_resource_without_acls_can_be_open() {
    let mut random = SmallRng::seed_from_u64(0);
    let caller = Caller { principal: Principal::user("ann"), address: [10, 0, 0, 1].into() };
    for _ in 0..500 {
        let mut access = AccessMetadata::default();
        let mut all = Vec::<Acl>::new();
        let config = AccessConfig { enforces_acls: true, allows_without_acl: random.random(), ..Default::default() };
        for _ in 0..8 {
            let mut pick = |choices: &[&str]| (*choices.choose(&mut random).unwrap()).to_owned();
            let acl = Acl {
                name: pick(&NAMES),
                principal: pick(&["User:ann", "User:*", "User:bob"]),
                host: pick(&["*", "10.0.0.1", "10.0.0.0/8", "11.0.0.0/8"]),
                kind: *[ResourceKind::Topic, ResourceKind::Topic, ResourceKind::Group].choose(&mut random).unwrap(),
                pattern_type: PatternType::ALL.choose(&mut random).unwrap().0,
                operation: *[Operation::All, Operation::Read, Operation::Describe].choose(&mut random).unwrap(),
                allows: random.random_ratio(3, 4),
            };
            all.push(acl.clone());
            access.put(AccessEntry::Acl(acl));
        }
        for removed in all.drain(..2).collect::<Vec<_>>() {
            all.retain(|acl| *acl != removed);
            access.remove(AccessKey::Acl(removed));
        }
        for name in &NAMES[1..] {
            let covering = Vec::from_iter(all.iter().filter(|acl| acl.kind == ResourceKind::Topic && acl.covers(name)));
            let caller_acls = || covering.iter().filter(|acl| acl.principal != "User:bob" && acl.host != "11.0.0.0/8");
            let is_denied = caller_acls().any(|acl| !acl.allows && acl.operation != Operation::Read);
            let is_allowed = caller_acls().any(|acl| acl.allows) || covering.is_empty() && config.allows_without_acl;
            let permissions = Permissions { config: &config, acls: &access.acls, caller: &caller };
            let decision = permissions.allows(Operation::Describe, Resource::Topic(name));
            assert_eq!(decision, is_allowed && !is_denied, "{name} under {all:#?}");
        }
    }
}
