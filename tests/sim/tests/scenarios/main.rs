//! Scripted scenarios on simulated clusters, with one module for each subject.
//!
//! Most tests use partition 0 of a topic named `t`, through the functions in `helpers`. Node ids start at 1, and nodes
//! 1 to 3 are the voters. A test with six nodes usually puts the replicas on nodes 4 to 6, so that their faults do not
//! disturb the quorum. All times are simulated.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod admin;
mod controller_history;
mod copied_brokers;
mod disks;
mod durability;
mod failover;
mod fetch;
mod format_levels;
mod groups;
mod helpers;
mod log_cleanup;
mod log_directories;
mod lost_files;
mod lost_raft_state;
mod mirror;
mod name_lookups;
mod older_directories;
mod partial_partitions;
mod produce;
mod quorum;
mod quotas;
mod racks;
mod reassignment;
mod replication;
mod replication_defaults;
mod restore;
mod safety;
mod scale;
mod share_groups;
mod slow_nodes;
mod stored_files;
mod timeline;
mod topics;
mod transactions;
mod truncation;
mod unclean_elections;
mod voters;
mod write_ahead_log;

use floodmark_bugs::Bug;
use floodmark_host::PlantedBugs;
use floodmark_sim::{Cluster, simulate, try_simulate};

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// Settings for a test that blocks traffic and does not want that to cause a failover. A dead process is still noticed
/// at once.
const LONG_SESSIONS: [(&str, &str); 2] =
    [("broker.session.timeout.ms", "20000"), ("auto.leader.rebalance.enable", "false")];

/// The setting under which records are acknowledged before they are flushed.
const WRITE_CACHING: (&str, &str) = ("log.write.caching", "true");

/// Makes the index too small for a single entry, so that each batch gets a segment of its own.
const EVERY_BATCH_ROLLS: (&str, &str) = ("log.index.size.max.bytes", "4");
const UNLIMITED_RETENTION: (&str, &str) = ("log.retention.ms", "-1");

/// Runs `scenario` with seed 1 on a new cluster of `size` nodes, once they are all active.
fn on_cluster(size: i32, settings: &[(&str, &str)], scenario: impl AsyncFnOnce(&mut Cluster)) {
    simulate(1, async |world| scenario(&mut Cluster::started(&world, size, settings).await).await);
}

/// Runs `scenario` twice as [`on_cluster`] does. The first run must pass. The second has `bug` planted, and must fail
/// with a message that contains `expected_failure`. That proves that the scenario can detect the bug.
fn with_and_without_bug(
    bug: Bug,
    expected_failure: &str,
    size: i32,
    settings: &[(&str, &str)],
    scenario: impl AsyncFn(&mut Cluster),
) {
    on_cluster(size, settings, &scenario);
    let run = async |world| scenario(&mut Cluster::started(&world, size, settings).await).await;
    let failure = try_simulate(1, PlantedBugs::default().with(bug), run).expect_err("the planted bug went unnoticed");
    assert!(failure.contains(expected_failure), "{bug:?} caused an unexpected failure: {failure}");
}
