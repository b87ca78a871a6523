//! A Jepsen-style harness. It knows a broker only as a program, its log segments and the Kafka protocol.
//!
//! One process records: [`run`] starts a cluster, and the workloads and the nemesis write what they do and see to a
//! [`history`]. Another, which started the first in a [`sandbox`], gives that file to the [`checker`] and makes the
//! [`report`]. Nothing else passes between them, so a saved history gets the same verdict again.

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

/// A node's id, from 1.
pub type Node = i32;
