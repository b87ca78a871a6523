//! Integration tests that run the `floodmark` binary as real processes, with real sockets and real files.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "these tests run on the real machine")]
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod chaos;
mod command_edge_cases;
mod command_line;
mod console;
mod damage;
mod deployments;
mod environment;
mod explanations;
mod failover;
#[path = "../harness/mod.rs"]
mod harness;
#[path = "../harness/http.rs"]
mod http;
mod internal_topic_growth;
mod librdkafka;
mod lifecycle;
mod limits;
#[path = "../harness/mirror.rs"]
mod mirror;
mod mirror_commands;
mod monitoring;
mod operator_commands;
#[cfg(target_os = "linux")]
mod process_environment;
mod queues;
mod raw_frames;
mod reassignment_commands;
mod records;
mod references;
mod run_time_settings;
#[path = "../harness/secured.rs"]
mod secured;
mod security;
#[path = "../harness/session.rs"]
mod session;
#[cfg(target_os = "linux")]
mod slow_lookups;
mod startup;
mod stored_formats;
mod streams_groups;
mod stress;
mod temporary_clusters;
mod transaction_commands;
#[path = "../harness/transactions.rs"]
mod transactions;
