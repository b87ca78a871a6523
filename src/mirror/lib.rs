//! The mirror: copies topics from a source cluster to a target cluster, keeping every record at its offset. It connects
//! to both clusters as a Kafka client. In this crate, a "copy" is the target's topic or partition.
//!
//! A mirror keeps no state of its own. A copy's end offset says where to resume, each append must start exactly at that
//! end, and the topic setting `floodmark.mirror.source` records which topic it is a copy of. So a mirror can be killed
//! at any moment, and two mirrors cannot write a record twice.
//!
//! Start reading at `run.rs`.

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

/// The two clusters, and which topics and groups to copy between them.
pub struct Mirror {
    pub source: Client,
    pub target: Client,
    pub topics: NamePattern,
    pub groups: NamePattern,
}

/// Why a step of mirroring failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum MirrorError {
    #[error("at the source, {0}")]
    Source(ClientError),
    #[error("at the target, {0}")]
    Target(ClientError),
    /// Continuing would leave the target with different records than the source. Retrying does not help.
    #[error("{0}")]
    Conflict(String),
}

type Result<T> = std::result::Result<T, MirrorError>;

/// How many partitions (of one route or topic), or how many groups, are looked up at the same time.
const MAX_CONCURRENT_LOOKUPS: usize = 8;
