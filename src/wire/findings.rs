//! Problems that a broker has found with its stored data.
//!
//! Kafka's protocol has no field for these, so they travel in a tagged field of the DescribeLogDirs response, and only
//! to a client that sent the same tag in its request. Kafka ignores the tag.

use serde::{Deserialize, Serialize};

/// The tag of that field. It is far above the tags that Kafka assigns, which count up from 0.
pub const FINDINGS_TAG: i32 = 7001;

/// One problem with stored data. The encoding is positional, so any change to this struct needs a new tag.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StorageFinding {
    /// A machine-readable name for the problem, such as `log_damaged`.
    pub kind: String,
    /// What is wrong and what to do about it, in sentences.
    pub message: String,
    /// The topic name and partition index, if the problem concerns one partition.
    pub partition: Option<(String, i32)>,
}
