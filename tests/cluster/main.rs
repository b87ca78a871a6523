//! Real processes, real sockets and real files.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "these tests run on the real machine")]
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod command_line;
mod console;
mod damage;
mod environment;
mod failover;
mod growth;
#[path = "../harness/mod.rs"]
mod harness;
mod honest_commands;
#[path = "../harness/http.rs"]
mod http;
mod librdkafka;
mod lifecycle;
mod limits;
#[path = "../harness/mirror.rs"]
mod mirror;
mod mirror_commands;
mod monitoring;
mod moving_commands;
mod old_data;
mod operator_commands;
mod raw_frames;
mod references;
#[path = "../harness/secured.rs"]
mod secured;
mod security;
#[path = "../harness/session.rs"]
mod session;
#[cfg(target_os = "linux")]
mod slow_lookups;
mod startup;
mod stress;
#[cfg(target_os = "linux")]
mod surroundings;
mod transaction_commands;
#[path = "../harness/transactions.rs"]
mod transactions;
