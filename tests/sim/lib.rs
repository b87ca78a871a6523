//! Whole nodes, real openraft included, on one seeded and paused runtime.
//!
//! Time moves only when every task waits, so a minute of cluster life takes a fraction of a second, and a seed replays
//! exactly. The nodes run the product's own code on a simulated [`floodmark_host::Host`]. What stays outside is
//! sendfile, sled and real thread races, which the tests in `tests/cluster` cover.

#![allow(clippy::disallowed_methods, reason = "this is the machine that the rest runs on")]
#![allow(clippy::unwrap_used, reason = "a simulation fails by panicking")]

mod chaos;
mod cluster;
mod copies;
mod disk;
mod faults;
mod file_kinds;
mod invariants;
mod ledger;
mod log_lines;
mod network;
mod process;
mod transactor;
mod world;

pub use chaos::{ChaosReport, chaos};
pub use cluster::{BROKER_PORT, CONTROLLER_PORT, Cluster, SECOND_DIRECTORY, eventually};
pub use copies::FileCopy;
pub use disk::Device;
pub use file_kinds::{LASTING_KINDS, kind_of};
pub use invariants::Counts;
pub use log_lines::LogLines;
pub use network::Traffic;
pub use transactor::{Protocol, Transactor};
pub use world::{World, simulate, try_simulate};
