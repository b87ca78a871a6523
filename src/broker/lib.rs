//! A whole node: its listeners, its connections, a handler for each Kafka API, and the code that starts and stops the
//! other crates.
//!
//! Handlers only translate and delegate. The rules for partitions, groups and the cluster live in the crates that this
//! one depends on.

mod api;
mod broker;
mod connection;
mod failover;
pub mod fault_hooks;
mod loggers;
mod node;
mod replication_defaults;
mod request_log;
mod topics;
mod transactions;

pub use api::served_versions;
pub use loggers::{LogLevels, Loggers};
pub use node::{Node, NodeError, NodeOptions, ReadyNode, restore};
