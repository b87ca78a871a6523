//! Scenarios on whole simulated nodes.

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
mod slow_nodes;
mod stored_files;
mod topics;
mod transactions;
mod truncation;
mod unclean_elections;
mod voters;

use floodmark_host::{Bug, PlantedBugs};
use floodmark_sim::{Cluster, simulate, try_simulate};

/// For a script that cuts links and wants nobody to act on the silence. A dead process is still noticed at once.
const LONG_SESSIONS: [(&str, &str); 2] =
    [("broker.session.timeout.ms", "20000"), ("auto.leader.rebalance.enable", "false")];

/// For a script in which acknowledged records are to be unsynced.
const WRITE_CACHING: (&str, &str) = ("log.write.caching", "true");

/// An index with room for no entry gives each batch a segment of its own.
const EVERY_BATCH_ROLLS: (&str, &str) = ("log.index.size.max.bytes", "4");
const UNLIMITED_RETENTION: (&str, &str) = ("log.retention.ms", "-1");

/// Runs `scenario` on a new cluster of `size` nodes.
fn on_cluster(size: i32, settings: &[(&str, &str)], scenario: impl AsyncFnOnce(&mut Cluster)) {
    simulate(1, async |world| scenario(&mut Cluster::started(&world, size, settings).await).await);
}

/// Runs `scenario` as [`on_cluster`] does, and then with `bug` planted, when it must fail with `anomaly`.
fn with_and_without_bug(
    bug: Bug,
    anomaly: &str,
    size: i32,
    settings: &[(&str, &str)],
    scenario: impl AsyncFn(&mut Cluster),
) {
    on_cluster(size, settings, &scenario);
    let run = async |world| scenario(&mut Cluster::started(&world, size, settings).await).await;
    let failure = try_simulate(1, PlantedBugs::default().with(bug), run).expect_err("the planted bug went unnoticed");
    assert!(failure.contains(anomaly), "{bug:?} caused something else: {failure}");
}
