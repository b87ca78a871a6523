//! Tests that run third-party programs against a cluster: Kafka clients in five languages, Kafka's tools, Streams,
//! Connect, MirrorMaker, tshark, Chromium and promtool.
//!
//! These tests need more than a Rust toolchain, so they are ignored by default. Run them with `cargo test --test
//! clients -- --ignored`.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "these tests run on the real machine")]
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

#[path = "../harness/mod.rs"]
mod harness;

mod browser;
mod connect;
mod containers;
mod controllers;
mod examples;
mod helm;
#[path = "../harness/http.rs"]
mod http;
#[path = "../harness/kafka.rs"]
mod kafka;
mod kcat;
#[cfg(feature = "kerberos")]
mod kerberos;
mod migration;
#[path = "../harness/mirror.rs"]
mod mirror;
mod operations;
mod patterns;
mod prometheus;
mod reported_bugs;
#[path = "../harness/secured.rs"]
mod secured;
mod security;
#[path = "../harness/session.rs"]
mod session;
mod share_groups;
mod share_workers;
mod streams;
mod telemetry;
mod tools;
mod tour;
#[path = "../harness/transactions.rs"]
mod transactions;
mod tshark;

/// One line for each number, padded with zeros so that sorting the lines sorts the numbers.
fn numbered_lines(numbers: std::ops::Range<u32>) -> String {
    numbers.map(|number| format!("{number:08}\n")).collect()
}

fn sorted_lines(lines: &str) -> String {
    let mut lines: Vec<_> = lines.split_inclusive('\n').collect();
    lines.sort_unstable();
    lines.concat()
}
