//! A node's HTTP listener, which serves the probes, the metrics, and the pages of the console.
//!
//! It is read-only, and sees the cluster only through `floodmark-inspection`, which applies the ACLs. Pages are
//! rendered on the node, where `maud` escapes everything that is not a literal. The scripts only fetch pages
//! and patch them in: the current one again and again, or the steps of a search.

mod access_control;
pub mod assets;
pub mod http;
mod pages;
mod query;
mod routes;
mod server;

pub use pages::{render_partition_logs, render_partition_timeline};
pub use server::Console;
