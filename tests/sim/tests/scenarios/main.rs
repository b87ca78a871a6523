//! Scenarios on whole simulated nodes.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod chaos;
mod fetch;
mod groups;
mod produce;
mod quorum;
mod replication;
mod requests;
mod topics;
mod versions;

use floodmark_sim::{Cluster, simulate};

/// Runs `scenario` on a new cluster of `size` nodes.
fn on_cluster(size: i32, settings: &[(&str, &str)], scenario: impl AsyncFnOnce(&mut Cluster)) {
    simulate(1, async |world| scenario(&mut Cluster::started(&world, size, settings).await).await);
}
