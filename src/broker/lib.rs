//! A whole node: its listeners, its connections, a handler for each Kafka API, and the code that starts and stops the
//! other crates.
//!
//! The handlers in `api/` only translate Kafka's messages. `service/` authorizes and validates what a caller asks for,
//! and the rules for partitions, groups and the cluster live in the crates that this one depends on.

mod api;
mod broker;
mod connection;
mod failover;
pub mod fault_hooks;
mod loggers;
mod node;
mod replication_defaults;
mod request_log;
mod run_time_settings;
mod server;
mod service;
mod topics;
mod transactions;

pub use api::served_versions;
pub use loggers::{LogLevels, Loggers};
pub use node::{Node, NodeError, NodeOptions, ReadyNode, decode_bootstrap_users, encode_bootstrap_users, restore};
pub use run_time_settings::{apply_local_copy, check_credentials};
