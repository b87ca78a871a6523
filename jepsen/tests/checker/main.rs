//! Tests of the checker. For each anomaly there is a constructed history that has it, and a similar one that is legal.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod cluster;
mod compaction;
mod exemptions;
mod groups;
mod records;
mod reports;
mod script;
mod shares;
mod topics;
mod transactions;
