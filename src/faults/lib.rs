//! What runs inside a node of a test cluster, so that faults can be injected into it with no privileges.
//!
//! The node runs on a host whose network, disk and tasks pass through this crate, and its broker calls this crate's
//! hooks. The cluster's supervisor sends the faults over a Unix socket that only the two of them hold. A node of
//! `floodmark serve` has none of this. Start reading at [`FaultAgent`].

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "a test cluster runs only on a real machine")]

mod agent;
mod disk;
mod hooks;
mod link;
mod machine;
mod network;
pub mod protocol;
mod queries;
mod request_rules;

pub use agent::FaultAgent;
