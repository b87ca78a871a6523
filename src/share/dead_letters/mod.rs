//! Writing a queue's dead letters to the group's dead-letter topic (KIP-1191).
//!
//! A dead letter stays unfinished until its write is committed, however long that takes. If the reply to a write is
//! lost, or the leader changes just after one, the letter is written again.

mod batch;
mod target;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_config::DeadLetterSettings;
use floodmark_host::warn_rate_limited;
use floodmark_replication::IsolationLevel;
use floodmark_wire::{ErrorCode, Offset, PartitionId};
use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use batch::{DeadLetter, DeadLetterBatch, Origin};
use target::find_target;
pub use target::format_owner;

use crate::context::ShareContext;
use crate::exchange::ShareRequest;
use crate::queue::{LockedQueue, Queue, ReadRequest};
use crate::state::{Record, RecordState};

const MAX_LETTERS_PER_WRITE: usize = 2000;
const MAX_BATCH_BYTES: usize = 1 << 20;
const READ_BYTES: usize = 64 << 10;
const INITIAL_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(2);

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
    ReadFailed,
    WriteFailed,
}

/// What has stopped a write, with the reason in words.
type WriteFailure = (DeadLetterObstacle, String);

impl DeadLetterObstacle {
    /// A stable name for metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::InvalidSettings => "invalid_settings",
            Self::NotAuthorized => "not_authorized",
            Self::TopicMissing => "topic_missing",
            Self::TopicNotEnabled => "topic_not_enabled",
            Self::ReadFailed => "read_failed",
            Self::WriteFailed => "write_failed",
        }
    }
}

/// The oldest of a queue's dead letters.
struct DueLetters {
    letters: VecDeque<DeadLetter>,
    settings: DeadLetterSettings,
    /// A revision of the queue's state in which they are all dead letters.
    revision: u64,
}

/// Writes dead letters as they come. Returns only if the queue closes.
pub async fn write_dead_letters(context: &ShareContext, queue: &Queue) {
    let mut stored_revision = queue.watch_stored_revision();
    let mut backoff = INITIAL_BACKOFF;
    loop {
        let Some(DueLetters { letters, settings, revision }) = queue.inspect(find_due_letters) else {
            if queue.inspect(|locked| locked.dead_letter_problem.is_some()) {
                queue.update(|locked, _| locked.dead_letter_problem = None);
            }
            stored_revision.next_change().await;
            continue;
        };
        // A new leader must not deliver a record again whose dead letter has been written.
        if queue.wait_until_stored(revision).await.is_err() {
            return;
        }
        let mut images = context.replicas.watch_image();
        let version = images.borrow().version;
        let mut outcome = write(context, queue, &settings, letters.clone()).boxed().await;
        if outcome.is_err() && context.host.planted_bugs().has(Bug::DropsFailedDeadLetters) {
            outcome = Ok(letters.iter().map(|letter| letter.offset).collect());
        }
        match outcome {
            Ok(written) => {
                queue.update(|locked, _| {
                    locked.dead_letter_problem = None;
                    for offset in written {
                        locked.state.on_dead_letters_written(&(offset..offset + 1));
                    }
                });
                backoff = INITIAL_BACKOFF;
            }
            Err(failure) => {
                record_problem(context, queue, settings.topic, failure);
                // Most causes are mended by a change of the metadata, which therefore ends the backoff early.
                let _ = timeout(backoff, images.wait_until(|image| image.version > version)).await;
                backoff = MAX_BACKOFF.min(2 * backoff);
            }
        }
    }
}

fn find_due_letters(LockedQueue { state, settings, .. }: &LockedQueue) -> Option<DueLetters> {
    let settings = settings.dead_letters.as_ref().filter(|_| state.counts().dead_letters > 0)?;
    let as_letter = |&Record { offset, ref state, delivery_count, .. }| match *state {
        RecordState::DeadLetter(cause) => Some(DeadLetter { offset, delivery_count, cause }),
        _ => None,
    };
    let letters = state.records().filter_map(as_letter).take(MAX_LETTERS_PER_WRITE).collect();
    Some(DueLetters { letters, settings: settings.clone(), revision: state.revision() })
}

/// Writes one batch with the first of `letters`, and returns the offsets of those. An error says why it could not.
async fn write(
    context: &ShareContext,
    queue: &Queue,
    settings: &DeadLetterSettings,
    letters: VecDeque<DeadLetter>,
) -> Result<Vec<Offset>, WriteFailure> {
    let group = queue.id.group.clone();
    let origin = Origin { group, topic: queue.replica.name().topic.clone(), partition: queue.id.partition.index };
    let target = find_target(context, settings, &origin).await?;
    let max_bytes = target.max_batch_bytes.min(MAX_BATCH_BYTES);
    let mut batch = DeadLetterBatch::new(origin, letters, max_bytes, context.host.wall_clock_ms());
    if settings.copies_record {
        batch = add_records(context, queue, batch)
            .await
            .map_err(|error| (DeadLetterObstacle::ReadFailed, format!("a record cannot be read: {error:?}")))?;
    } else {
        batch.add_without_records(Offset(i64::MAX));
    }
    let (bytes, offsets) = context.host.blocking(move || batch.finish()).await;
    let appended = context.send(ShareRequest::AppendDeadLetters(target.partition, bytes)).await;
    appended.map_err(|error| {
        (
            DeadLetterObstacle::WriteFailed,
            format!("the write to its partition {} has failed: {error}", target.partition.index),
        )
    })?;
    Ok(offsets)
}

/// Fills a batch with copies of the records. One that the log no longer has leaves a letter with only its position.
async fn add_records(
    context: &ShareContext,
    queue: &Queue,
    mut batch: DeadLetterBatch,
) -> Result<DeadLetterBatch, ErrorCode> {
    while let Some(from) = batch.next_offset() {
        let log_start = queue.replica.reader().log_start();
        if from < log_start {
            batch.add_without_records(log_start);
            continue;
        }
        let read = ReadRequest { from, isolation: IsolationLevel::ReadUncommitted, max_bytes: READ_BYTES };
        let batches = queue.read(read, &context.host).await?;
        // A new leader's high watermark can be behind the old one's for a moment.
        batches.first().ok_or(ErrorCode::OffsetNotAvailable)?;
        let add = move || batch.add_with_records(&batches).map(|()| batch);
        batch = context.host.blocking(add).await.map_err(|_| ErrorCode::CorruptMessage)?;
    }
    Ok(batch)
}

fn record_problem(context: &ShareContext, queue: &Queue, dead_letter_topic: String, (obstacle, reason): WriteFailure) {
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
