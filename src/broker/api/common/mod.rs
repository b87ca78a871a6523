//! Code that the handlers of several APIs use, with a file for each subject.

pub mod config_resources;
pub mod endpoints;
pub mod errors;
pub mod groups;
pub mod ids;
pub mod offset_changes;
pub mod partitions;
pub mod share_sessions;
pub mod timeouts;
