//! Coordinators: state machines whose state is the content of an internal topic.
//!
//! The [`runtime`] loads a partition into a state machine when this broker comes to lead it, and holds each reply
//! back until what the reply rests on is committed. [`Groups`] runs groups on it, under the [`classic`] protocol and the
//! [`consumer`] protocol, and [`Transactions`] runs transactions. This crate knows nothing of sockets or of request
//! versions.

mod classic;
mod consumer;
mod description;
mod embedded;
mod group;
mod groups;
mod messages;
mod offsets;
mod roster;
mod runtime;
mod stored;
mod table;
mod transaction;
mod transactions;

pub use consumer::compile_pattern;
pub use description::*;
pub use groups::Groups;
pub use messages::*;
pub use offsets::{CommittedOffset, Offsets, TopicPartition};
pub use runtime::Within;
pub use transaction::{Decision, End, Phase, Status};
pub use transactions::{Admission, Transactions};
