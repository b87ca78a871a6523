//! A deterministic simulator that runs whole Floodmark nodes, real openraft included, on one thread.
//!
//! The clock is paused, and advances only when every task is waiting, so a simulated minute takes a fraction of a
//! second. All randomness comes from one seed, so a run replays exactly. The nodes run the product's own code on a
//! simulated [`floodmark_host::Host`]. sendfile, sled and races between real threads are not simulated; the tests in
//! `tests/cluster` cover those.
//!
//! A test calls [`simulate`], builds a [`Cluster`], and injects faults through the cluster's methods. [`run_chaos`] and
//! [`run_queue_chaos`] are ready-made scenarios with random faults. Every scenario is checked against the invariants in
//! `invariants.rs`.

#![allow(clippy::disallowed_methods, reason = "this crate implements the host that the nodes run on")]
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
mod share_consumer;
mod transactional_producer;
mod world;

pub use chaos::{ChaosReport, QueueChaosReport, run_chaos, run_queue_chaos};
pub use cluster::{BROKER_PORT, CONTROLLER_PORT, Cluster, SECOND_DIRECTORY, eventually};
pub use disk::Device;
pub use file_copies::FileCopy;
pub use file_kinds::{PERMANENT_FILE_KINDS, file_kind_of};
pub use invariants::EventCounts;
pub use log_lines::LogLines;
pub use network::Traffic;
pub use share_consumer::{Acknowledge, DeliveredRecord, RecordPosition, ShareConsumer, ShareFetched, ShareGroup};
pub use transactional_producer::{TransactionProtocol, TransactionalProducer};
pub use world::{World, simulate, try_simulate};
