//! Copies topics from one cluster to another, with every offset kept. It reaches both as a client.
//!
//! A mirror stores nothing. A copy's end says where to go on, each append names that end, and a topic setting says what
//! it is a copy of. So a mirror can be killed at any moment, and two of them cannot write a record twice.

mod batches;
mod copier;
mod groups;
mod partition_copy;
mod pattern;
mod position;
mod promote;
mod run;
mod settings;
mod staleness;
mod status;
mod topics;

use floodmark_client::{Client, ClientError};

pub use pattern::NamePattern;
pub use promote::{PromotionRefusal, promote_by_force};
pub use run::{MirrorEvent, MirrorProgress, RunOptions};
pub use staleness::{MISSED_TOMBSTONES_WARNING, find_topics_with_missed_tombstones};
pub use status::{GroupStatus, MirrorState, MirrorStatus, TopicStatus};

pub struct Mirror {
    pub source: Client,
    pub target: Client,
    pub topics: NamePattern,
    pub groups: NamePattern,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum MirrorError {
    #[error("at the source, {0}")]
    Source(ClientError),
    #[error("at the target, {0}")]
    Target(ClientError),
    /// Going on would leave the target with other records than the source has.
    #[error("{0}")]
    Conflict(String),
}

type Result<T> = std::result::Result<T, MirrorError>;

/// How many partitions of one broker, or how many groups, are asked about at once.
const MAX_CONCURRENT_LOOKUPS: usize = 8;
