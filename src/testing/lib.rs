//! Local clusters for tests, with faults on demand.
//!
//! [`TestCluster`] runs a cluster in a test's own process:
//!
//! ```no_run
//! use floodmark_testing::{Fault, TestCluster, Target};
//!
//! TestCluster::new().topic("orders", 3).run(async |cluster| {
//!     let servers = cluster.bootstrap_servers();
//!     // Start the application under test here.
//!     cluster.apply(Fault::Kill { node: Target::leader("orders", 0) }).await.unwrap();
//!     cluster.apply(Fault::Heal {}).await.unwrap();
//! });
//! ```
//!
//! `floodmark cluster` runs the same [`Supervisor`], with each node in a child process.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "a test cluster runs only on a real machine")]

mod chaos;
mod cluster;
mod control;
mod supervisor;
mod test_cluster;

pub use chaos::{
    AppliedFault, ChaosStatus, Fault, LinkEnd, LinkStatus, NodeReport, NodeState, PartitionTarget, ProducerRisk,
    RequestFaults, RequestRuleStatus, Target, TimelineEntry,
};
pub use cluster::{ClusterNode, ClusterOptions, Launcher, LocalCluster, NodeExit, WantedTopic, no_effect_note};
pub use control::ControlEndpoint;
pub use supervisor::Supervisor;
pub use test_cluster::{RunningCluster, TestCluster};
