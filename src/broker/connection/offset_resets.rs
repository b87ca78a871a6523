//! Tells a reset of a group's offsets from a consumer's progress.
//!
//! A reset is the same request as the commit of a consumer that assigns its own partitions. But such a consumer keeps its
//! connection, commits again and again, and moves forwards. Recording all of that would bury the resets.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use floodmark_coordinator::OffsetChange;
use tokio::time::Instant;

const MAX_GROUPS: usize = 1000;
/// A run of commits for one group ends after this long without one.
const RUN_TIMEOUT: Duration = Duration::from_secs(600);
/// Beyond this many commits in a run, the client is taken for a consumer.
const MAX_RESETS_IN_RUN: u64 = 10;

/// Watches the commits that one connection makes for groups that it is not a member of.
#[derive(Default)]
pub struct OffsetResetDetector {
    /// By the hash of the group's id, which may be long.
    runs: BTreeMap<u64, CommitRun>,
}

struct CommitRun {
    length: u64,
    last_commit: Instant,
}

impl OffsetResetDetector {
    /// Notes a commit that has made `changes`, and returns whether it counts as a reset. Current consumers commit the
    /// leader epoch of the last record that they have read. Admin tools and older consumers commit none.
    pub fn is_reset(&mut self, group: &str, changes: &[OffsetChange], has_leader_epochs: bool) -> bool {
        if changes.is_empty() {
            return false;
        }
        if self.runs.len() >= MAX_GROUPS {
            self.runs.clear();
        }
        let now = Instant::now();
        let group_hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(group);
        let run = self.runs.entry(group_hash).or_insert(CommitRun { length: 0, last_commit: now });
        let is_first_on_connection = run.length == 0;
        run.length = if now - run.last_commit < RUN_TIMEOUT { run.length + 1 } else { 1 };
        run.last_commit = now;

        let moves_back = changes.iter().any(|change| change.new < change.old);
        let may_be_from_tool = !has_leader_epochs && run.length <= MAX_RESETS_IN_RUN;
        is_first_on_connection || moves_back || may_be_from_tool
    }
}
