//! Whole nodes, real openraft included, on one seeded and paused runtime.
//!
//! Time moves only when every task waits, so a minute of cluster life takes a fraction of a second, and a seed replays
//! exactly. The nodes run the product's own code on a simulated [`floodmark_host::Host`]. What stays outside is
//! sendfile, sled and real thread races, which the tests in `tests/cluster` cover.

#![allow(clippy::disallowed_methods, reason = "this is the machine that the rest runs on")]
#![allow(clippy::unwrap_used, reason = "a simulation fails by panicking")]

mod chaos;
mod cluster;
mod committed_log;
mod disk;
mod faults;
mod file_copies;
mod file_kinds;
mod invariants;
mod log_lines;
mod network;
mod process;
mod transactional_producer;
mod world;

pub use chaos::{ChaosReport, run_chaos};
pub use cluster::{BROKER_PORT, CONTROLLER_PORT, Cluster, SECOND_DIRECTORY, eventually};
pub use disk::Device;
pub use file_copies::FileCopy;
pub use file_kinds::{PERMANENT_FILE_KINDS, file_kind_of};
pub use invariants::EventCounts;
pub use log_lines::LogLines;
pub use network::Traffic;
pub use transactional_producer::{TransactionProtocol, TransactionalProducer};
pub use world::{World, simulate, try_simulate};
