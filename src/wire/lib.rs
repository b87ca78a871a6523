//! Kafka's wire protocol: typed ids and epochs, framing, the request guard, and record batches.
//!
//! This crate parses untrusted bytes from sockets and disks, so no input may make it panic or allocate without a bound.
//! It knows nothing of logs, replicas or the controller.

mod cursor;
mod error;
mod format_level;
mod frame;
pub mod guard;
mod ids;
mod memory_budget;
mod message;
pub mod native;
mod printable;
pub mod records;

pub use cursor::{Cursor, Malformed, PutExt};
pub use error::{ApiError, ErrorCode, error_code};
pub use format_level::FormatLevel;
pub use frame::{FrameError, FrameReader, FrameWriter};
pub use ids::*;
pub use memory_budget::{MemoryBudget, MemoryReservation};
pub use message::{
    RequestHead, decode_request, decode_response, encode_request, encode_response, for_each_response_error, text,
};
pub use printable::printable;

/// The version of Floodmark that this is.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// The tagged field of DescribeCluster in which Floodmark's command line asks what Kafka's protocol cannot. It is far
/// above the tags that Kafka assigns, which count up from 0.
pub const OPERATOR_QUERY_TAG: i32 = 7001;
