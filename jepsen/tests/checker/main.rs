//! For each anomaly, a constructed history that has it, and a legal one that looks much the same.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod cluster;
mod compaction;
mod exemptions;
mod groups;
mod records;
mod reports;
mod script;
mod topics;
mod transactions;
