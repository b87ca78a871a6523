//! A whole node: its listeners, its connections, a handler for each of Kafka's APIs, and the wiring of the rest.
//!
//! Handlers translate and delegate. What is true of a partition, a group or the cluster is decided in the crates
//! below this one.

mod api;
mod broker;
mod connection;
mod failover;
mod loggers;
mod node;
mod replication_defaults;
mod request_log;
mod topics;
mod transactions;

pub use api::served_versions;
pub use loggers::{LogLevels, Loggers};
pub use node::{Node, NodeError, NodeOptions, ReadyNode, restore};
