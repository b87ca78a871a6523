//! A Jepsen-style test harness. It treats a broker as a black box: a program, its log segments and the Kafka protocol.
//!
//! A run uses two processes. In the recording process, [`run`] starts a cluster, and the workloads and the nemesis
//! write what they do and see to a [`history`] file. The parent process, which starts the recording process in a
//! [`sandbox`], then gives that file to the [`checker`] and writes the [`report`]. The verdict depends on nothing but
//! the history, so checking a saved history gives the same verdict again.

pub mod checker;
mod clients;
mod cluster;
pub mod history;
pub mod nemesis;
mod observer;
pub mod options;
pub mod process;
pub mod programs;
pub mod report;
pub mod run;
pub mod sandbox;
pub mod setup;
pub mod workloads;

/// A node's id, starting at 1.
pub type Node = i32;
