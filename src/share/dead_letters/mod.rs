//! Writing a queue's dead letters to the group's dead-letter topic (KIP-1191).
//!
//! A dead letter stays unfinished until its write is committed, however long that takes. If the reply to a write is
//! lost, or a leader changes during one, the letter is written again.

mod batch;
mod problem;
mod target;

use std::collections::VecDeque;
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_config::DeadLetterSettings;
use floodmark_replication::IsolationLevel;
use floodmark_wire::{ApiError, ErrorCode, Offset, PartitionId};
use futures_util::FutureExt;
use tokio::time::{sleep, timeout};

use batch::{DeadLetter, DeadLetterBatch, Origin};
pub use problem::{DeadLetterObstacle, DeadLetterProblem};
use problem::{WriteFailure, record_problem};
use target::find_target;
pub use target::format_owner;

use crate::context::ShareContext;
use crate::exchange::{AppendedBatch, ShareRequest, ShareResponse};
use crate::queue::{LockedQueue, Queue, ReadRequest};
use crate::state::{Record, RecordState};

const MAX_LETTERS_PER_WRITE: usize = 2000;
const MAX_BATCH_BYTES: usize = 1 << 20;
const READ_BYTES: usize = 64 << 10;
const COMMIT_RETRY_BACKOFF: Duration = Duration::from_millis(200);
const INITIAL_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(2);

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
    match context.send(ShareRequest::AppendDeadLetters(target.partition, bytes)).await {
        Ok(ShareResponse::Appended(appended)) => wait_for_commit(context, queue, settings, appended).await?,
        other => {
            return Err(write_failure(target.partition, other.err().unwrap_or(ErrorCode::UnknownServerError.into())));
        }
    }
    Ok(offsets)
}

/// Waits for a batch to be committed, however slow its partition is. Appending it again would only add duplicates. Fails
/// once the batch may have been lost, or the group has another dead-letter topic.
async fn wait_for_commit(
    context: &ShareContext,
    queue: &Queue,
    settings: &DeadLetterSettings,
    appended: AppendedBatch,
) -> Result<(), WriteFailure> {
    let has_same_topic =
        |locked: &LockedQueue| locked.settings.dead_letters.as_ref().is_some_and(|now| now.topic == settings.topic);
    while let Err(error) = context.send(ShareRequest::AwaitCommit(appended)).await {
        let failure = write_failure(appended.partition, error);
        let leader_epoch = context.replicas.image().partition(appended.partition).map(|now| now.leader_epoch);
        if leader_epoch.is_none_or(|epoch| epoch > appended.leader_epoch) || !queue.inspect(has_same_topic) {
            return Err(failure);
        }
        record_problem(context, queue, settings.topic.clone(), failure);
        sleep(COMMIT_RETRY_BACKOFF).await;
    }
    Ok(())
}

fn write_failure(partition: PartitionId, error: ApiError) -> WriteFailure {
    (DeadLetterObstacle::WriteFailed, format!("the write to its partition {} has failed: {error}", partition.index))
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
