//! What a broker finds wrong with its stored data. Kafka's protocol has no place for that, so it travels in a tagged
//! field of DescribeLogDirs, and only to a client that sends the same tag. Kafka ignores the tag.

use serde::{Deserialize, Serialize};

/// Far above the tags that Kafka gives out, which count up from 0.
pub const FINDINGS_TAG: i32 = 7001;

/// The encoding is positional, so a change to this takes a new tag.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StorageFinding {
    /// A word for programs, such as `log_damaged`.
    pub kind: String,
    /// What is wrong and what to do about it, in sentences.
    pub message: String,
    /// A topic's name and a partition's index.
    pub partition: Option<(String, i32)>,
}
