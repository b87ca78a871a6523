//! Why a queue's dead letters wait, for the log, `health` and the metrics.

use std::sync::Arc;

use floodmark_host::warn_rate_limited;
use floodmark_wire::PartitionId;
use serde::{Deserialize, Serialize};

use crate::context::ShareContext;
use crate::queue::Queue;

/// Why a queue's dead letters have not been written.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeadLetterProblem {
    pub group: Arc<str>,
    /// The queue's topic and partition.
    pub topic: Arc<str>,
    pub partition: PartitionId,
    pub dead_letter_topic: String,
    /// How many were waiting at the last attempt.
    pub count: i64,
    /// When the first of the attempts failed, by the wall clock.
    pub since_ms: i64,
    pub obstacle: DeadLetterObstacle,
    /// A clause that completes "because …".
    pub reason: String,
}

/// The kind of a [`DeadLetterProblem`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum DeadLetterObstacle {
    InvalidSettings,
    NotAuthorized,
    TopicMissing,
    TopicNotEnabled,
    TopicCompacted,
    ReadFailed,
    WriteFailed,
}

/// What has stopped a write, with the reason in words.
pub type WriteFailure = (DeadLetterObstacle, String);

impl DeadLetterObstacle {
    /// A stable name for metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::InvalidSettings => "invalid_settings",
            Self::NotAuthorized => "not_authorized",
            Self::TopicMissing => "topic_missing",
            Self::TopicNotEnabled => "topic_not_enabled",
            Self::TopicCompacted => "topic_compacted",
            Self::ReadFailed => "read_failed",
            Self::WriteFailed => "write_failed",
        }
    }
}

pub fn record_problem(
    context: &ShareContext,
    queue: &Queue,
    dead_letter_topic: String,
    (obstacle, reason): WriteFailure,
) {
    let name = queue.replica.name();
    let group = queue.id.group.clone();
    warn_rate_limited!(
        context.rate_limited_log,
        "dead letters of the group {group:.300?} from {name} wait to go to {dead_letter_topic:.300?}, because {reason}"
    );
    queue.update(|locked, _| {
        let earlier = locked.dead_letter_problem.as_ref();
        locked.dead_letter_problem = Some(DeadLetterProblem {
            group,
            topic: name.topic.clone(),
            partition: queue.id.partition,
            dead_letter_topic,
            count: locked.state.counts().dead_letters,
            since_ms: earlier.map_or_else(|| context.host.wall_clock_ms(), |earlier| earlier.since_ms),
            obstacle,
            reason,
        });
    });
}
