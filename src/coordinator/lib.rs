//! Coordinators: state machines whose state is the content of an internal topic.
//!
//! The [`runtime`] loads a partition into a state machine when this broker comes to lead it, and holds each reply
//! back until what the reply rests on is committed. [`Groups`] runs the classic consumer group protocol on it. This
//! crate knows nothing of sockets or of request versions.

mod group;
mod groups;
mod runtime;

pub use group::{
    CommittedOffset, Identity, Join, JoinRefusal, Joined, JoinedMember, Protocol, Sync, Synced, TopicPartition,
};
pub use groups::Groups;
