//! A node's HTTP listener, which serves the probes, the metrics, and the pages of the console.
//!
//! It is read-only, and sees the cluster only through `floodmark-inspection`, which applies the ACLs. Pages are
//! rendered on the node, where `maud` escapes everything that is not a literal. The only script fetches the current
//! page repeatedly, and patches in what has changed.

mod access_control;
pub mod assets;
pub mod http;
mod pages;
mod query;
mod routes;
mod server;

pub use pages::{render_partition_logs, render_timeline};
pub use server::Console;
