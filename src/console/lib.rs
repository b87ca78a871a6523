//! A node's HTTP listener: probes, metrics, and the pages of the console.
//!
//! It changes nothing, and sees the cluster only through `floodmark-inspection`, which applies the ACLs. Pages are
//! rendered here, where `maud` escapes all that is not a literal; the one script merely fetches a page again and
//! again, and patches in what has changed.

mod access_control;
mod http_messages;
mod pages;
mod query;
mod routes;
mod server;

pub use server::Console;
