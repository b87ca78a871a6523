//! A queue's task. It loads the queue, and then follows the log, runs the timers, stores the state and writes the dead
//! letters, until the queue is idle or is no longer this broker's.

use std::sync::Arc;
use std::time::Duration;

use floodmark_config::{ShareGroupSettings, StartPosition};
use floodmark_coordinator::{DeliveryState, FencingToken, StateWrite};
use floodmark_host::warn_rate_limited;
use floodmark_replication::{IsolationLevel, OffsetQuery, Replica};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, Offset};
use futures_util::FutureExt;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use crate::context::ShareContext;
use crate::dead_letters::write_dead_letters;
use crate::exchange::ShareRequest;
use crate::queue::{LockedQueue, Queue};
use crate::queue_table::LoadRequest;
use crate::state::QueueState;

/// A queue that no session has used for this long is unloaded.
const MAX_IDLE: Duration = Duration::from_secs(60);
/// A stuck key can leave thousands of runs in a state, and every write repeats them. Writes are spaced out by their size
/// beyond [`UNPACED_STATE_BYTES`], so that such a queue adds no more than a few MB/s to the offsets topic.
const STORE_TIME_PER_BYTE: Duration = Duration::from_nanos(500);
const UNPACED_STATE_BYTES: usize = 4 << 10;

pub async fn run_queue(context: Arc<ShareContext>, request: LoadRequest) {
    let loading = timeout(context.config.groups.commit_timeout, load(&context, &request).boxed());
    let (queue, token) = match loading.await.unwrap_or(Err(ErrorCode::CoordinatorNotAvailable.into())) {
        Ok(loaded) => loaded,
        Err(error) => {
            context.queues.remove(&request.id);
            return request.outcome.send(Some(Err(error)));
        }
    };
    request.outcome.send(Some(Ok(queue.clone())));
    // Until now, a change of the group's settings has passed the queue by.
    queue.refresh_settings(&context);
    tokio::select! {
        biased;
        () = follow_log(&queue) => {}
        () = store_changes(&context, &queue, token) => {}
        () = run_timers(&queue) => {}
        () = write_dead_letters(&context, &queue) => {}
    }
    context.queues.remove(&queue.id);
    queue.close();
}

async fn load(context: &ShareContext, request: &LoadRequest) -> Result<(Arc<Queue>, FencingToken), ApiError> {
    let LoadRequest { id, replica, leader_epoch, .. } = request;
    let began_at = Instant::now();
    let (token, stored) = context.load_state(id, *leader_epoch).await?;
    let settings = context.settings_of(&id.group);
    let stored = match stored {
        Some(stored) => without_lost_offsets(stored, replica, *leader_epoch)?,
        None => {
            let start_offset = choose_start_offset(context, replica, *leader_epoch, &settings).await?;
            let state = DeliveryState::starting_at(start_offset).written_in(*leader_epoch);
            // Nothing is delivered until the choice is stored. A later leader would otherwise choose a later offset.
            let write = StateWrite { token, revision: 0, state: state.clone() };
            store(context, &ShareRequest::WriteState(id.clone(), write)).await?;
            state
        }
    };
    let host = &context.host;
    let state = QueueState::new(&stored, settings.delivery, host.random(), host.planted_bugs(), Instant::now());
    let queue = Queue::new(id.clone(), replica.clone(), *leader_epoch, state, settings, began_at, context);
    queue.refresh_readable()?;
    Ok((Arc::new(queue), token))
}

/// After an unclean election, the log may have other records at the offsets that an earlier leader has delivered. They
/// must not count as finished.
fn without_lost_offsets(
    stored: DeliveryState,
    replica: &Replica,
    epoch: LeaderEpoch,
) -> Result<DeliveryState, ErrorCode> {
    let Some(writer_epoch) = stored.leader_epoch.filter(|&writer_epoch| writer_epoch < epoch) else {
        return Ok(stored);
    };
    let epoch_end = replica.reader().end_of_epoch(writer_epoch, Some(epoch))?;
    Ok(epoch_end.map(|epoch_end| stored.truncated(epoch_end.end_offset)).unwrap_or(stored))
}

async fn choose_start_offset(
    context: &ShareContext,
    replica: &Replica,
    epoch: LeaderEpoch,
    settings: &ShareGroupSettings,
) -> Result<Offset, ErrorCode> {
    let isolation =
        if settings.reads_committed { IsolationLevel::ReadCommitted } else { IsolationLevel::ReadUncommitted };
    let find = async |query| {
        let found = replica.reader().find_offset(query, isolation, Some(epoch)).await?;
        Ok::<_, ErrorCode>(found.map(|found| found.offset))
    };
    // The end is found first, so that a record which arrives during the search by time is not skipped.
    let end = find(OffsetQuery::Latest).await?;
    let chosen = match settings.start_position {
        StartPosition::Latest => None,
        StartPosition::Earliest => find(OffsetQuery::Earliest).await?,
        StartPosition::ByDuration(age) => {
            let since_ms = context.host.wall_clock_ms().saturating_sub(age.as_millis().try_into().unwrap_or(i64::MAX));
            find(OffsetQuery::AtOrAfter(since_ms.max(0))).await?
        }
    };
    chosen.or(end).ok_or(ErrorCode::OffsetNotAvailable)
}

/// Returns when the leader epoch has ended.
async fn follow_log(queue: &Queue) {
    loop {
        queue.log_waker.take_changed();
        if queue.refresh_readable().is_err() {
            return;
        }
        queue.log_waker.wait_for(1).await;
    }
}

/// Stores the state whenever it has changed. All the changes that are made during one write share the next. Returns
/// when the queue has been fenced.
async fn store_changes(context: &ShareContext, queue: &Queue, token: FencingToken) {
    let mut stored_revision = 0;
    loop {
        let unstored = |LockedQueue { state, .. }: &LockedQueue| {
            (state.revision() > stored_revision).then(|| (state.revision(), state.snapshot()))
        };
        let Some((revision, snapshot)) = queue.inspect(unstored) else {
            queue.revision_raised.notified().await;
            continue;
        };
        let began_at = Instant::now();
        let pause = STORE_TIME_PER_BYTE * snapshot.size().saturating_sub(UNPACED_STATE_BYTES) as u32;
        let state = snapshot.written_in(queue.leader_epoch);
        let request = ShareRequest::WriteState(queue.id.clone(), StateWrite { token, revision, state });
        if store(context, &request).boxed().await.is_err() {
            return;
        }
        stored_revision = revision;
        queue.on_stored(revision, began_at);
        if began_at.elapsed() < pause {
            sleep_until(began_at + pause).await;
        }
    }
}

/// Sends a write of a state until it succeeds, or the writer has been fenced.
async fn store(context: &ShareContext, write: &ShareRequest) -> Result<(), ErrorCode> {
    let attempt = || async {
        match context.send(write.clone()).await {
            Ok(_) => Some(Ok(())),
            Err(error) if error.code() == ErrorCode::FencedStateEpoch => Some(Err(ErrorCode::NotLeaderOrFollower)),
            Err(error) => {
                if !error.code().is_retriable() {
                    warn_rate_limited!(
                        context.rate_limited_log,
                        "cannot store a share group's delivery state: {error}"
                    );
                }
                None
            }
        }
    };
    context.leaders.retry_with_backoff(attempt).await
}

/// Ends locks and back-offs when they are due. Returns when the queue has closed for being idle.
async fn run_timers(queue: &Queue) {
    loop {
        let wake_up = queue.update(|locked, now| {
            locked.state.expire(now);
            locked.wake_up = locked.state.next_deadline().map_or(now + MAX_IDLE, |next| next.min(now + MAX_IDLE));
            locked.wake_up
        });
        // A queue that is stuck must not keep the broker's other queues from caching.
        if let Ok(mut reader) = queue.reader.try_lock() {
            reader.cache.empty_if_old();
        }
        // Whether the time has come or an earlier deadline has appeared, the loop looks again.
        let _ = timeout_at(wake_up, queue.deadline_moved.notified()).await;
        if Instant::now().checked_sub(MAX_IDLE).is_some_and(|idle_since| queue.close_if_idle(idle_since)) {
            return;
        }
    }
}
