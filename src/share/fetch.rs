//! One ShareFetch: acquiring records from the queues of a session, and waiting until there are enough.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_replication::IsolationLevel;
use floodmark_wire::{ApiError, ErrorCode, PartitionId};
use tokio::time::{Instant, timeout, timeout_at};

use crate::batches::summarize;
use crate::context::ShareContext;
use crate::delivery::DeliveryBuilder;
use crate::queue::{FetchStep, LockedQueue, Queue};
use crate::reader::QueueReader;
use crate::state::{ReadPlan, RecordBudget};
use crate::{Delivery, RecordLimits, ShareSession};

/// How long a request waits for its queues to load. The load goes on after that.
const LOAD_WAIT: Duration = Duration::from_secs(1);
const LEADERSHIP_CHECK_WAIT: Duration = Duration::from_secs(3);
/// The most record bytes in a response, unless its first batch is larger. They are held in memory.
const MAX_RESPONSE_BYTES: usize = 8 << 20;
/// A fetch responds after this many reads that gave it nothing, as when it skips a large aborted transaction.
const MAX_FRUITLESS_READS: usize = 64;
/// A fetch that waits for `min_bytes` uses up at most one part in this many of the locks that it has taken.
const LOCK_WAIT_DIVISOR: u32 = 10;

/// What a ShareFetch request asks for.
#[derive(Clone, Copy, Debug)]
pub struct ShareFetch {
    pub arrived_at: Instant,
    pub max_wait: Duration,
    pub min_bytes: usize,
    pub max_bytes: usize,
    pub records: RecordLimits,
}

/// A fetch in progress.
pub struct Fetcher<'a> {
    context: &'a ShareContext,
    session: &'a Arc<ShareSession>,
    request: ShareFetch,
    deadline: Instant,
    budget: RecordBudget,
    delivered_bytes: usize,
    fruitless_reads: usize,
    deliveries: BTreeMap<PartitionId, DeliveryBuilder>,
    errors: BTreeMap<PartitionId, ApiError>,
}

impl<'a> Fetcher<'a> {
    pub fn new(context: &'a ShareContext, session: &'a Arc<ShareSession>, request: ShareFetch) -> Self {
        Self {
            context,
            session,
            request: ShareFetch { max_bytes: request.max_bytes.min(MAX_RESPONSE_BYTES), ..request },
            deadline: request.arrived_at + request.max_wait,
            budget: RecordBudget::new(request.records),
            delivered_bytes: 0,
            fruitless_reads: 0,
            deliveries: BTreeMap::new(),
            errors: BTreeMap::new(),
        }
    }

    /// Returns the partitions that have records or an error. `authorize` is asked before each look at a partition.
    pub async fn run(
        mut self,
        authorize: impl Fn(PartitionId) -> Result<(), ErrorCode>,
    ) -> BTreeMap<PartitionId, Result<Delivery, ApiError>> {
        loop {
            let queues = self.find_ready_queues(&authorize).await;
            for (position, queue) in queues.iter().enumerate() {
                if self.budget.records_left() == 0 {
                    break;
                }
                if let Err(error) = self.acquire_from(queue, &queues[position..]).await {
                    self.errors.insert(queue.id.partition, error.into());
                }
            }
            let has_enough = self.budget.records_left() == 0 || self.delivered_bytes >= self.request.min_bytes;
            // Any other error waits, or a client that simply asks again would spin.
            let has_moved = self.errors.values().any(|error| error.code() == ErrorCode::NotLeaderOrFollower);
            let is_over = has_enough || has_moved || self.deadline <= Instant::now();
            if is_over || !self.session.wait_for_news(self.deadline).await {
                break;
            }
        }
        let errors = std::mem::take(&mut self.errors).into_iter().map(|(partition, error)| (partition, Err(error)));
        let deliveries =
            std::mem::take(&mut self.deliveries).into_iter().map(|(partition, got)| (partition, Ok(got.finish())));
        // Records that are locked have to go out, so they replace a later error. The next fetch will meet that again.
        errors.chain(deliveries).collect()
    }

    /// Finds or loads the queues of the session's ready partitions.
    async fn find_ready_queues(&mut self, authorize: impl Fn(PartitionId) -> Result<(), ErrorCode>) -> Vec<Arc<Queue>> {
        let mut queues = Vec::new();
        let mut loading = Vec::new();
        for partition in self.session.take_turn() {
            let id = self.session.queue_id(partition);
            let found = authorize(partition).and_then(|()| {
                match self.context.queues.loaded(&id) {
                    Some(queue) => queues.push(queue),
                    None => loading.push((partition, self.context.queues.load(&id, &self.context.replicas)?)),
                }
                Ok(())
            });
            if let Err(error) = found {
                self.errors.insert(partition, error.into());
            }
        }
        let load_deadline = Instant::now() + LOAD_WAIT;
        for (partition, mut outcome) in loading {
            match timeout_at(load_deadline, outcome.wait_for(Clone::clone)).await {
                Ok(Ok(queue)) => queues.push(queue),
                Ok(Err(error)) if error.code() != ErrorCode::CoordinatorNotAvailable => {
                    self.errors.insert(partition, as_partition_error(error));
                }
                // The coordinator is slow or away, so the fetch tries again until its deadline.
                _ => {
                    self.session.mark_ready(partition);
                }
            }
        }
        queues
    }

    /// Acquires records from `queue` until it has no more or the fetch is full. `remaining` has all the queues that the
    /// fetch has yet to look at, whose leadership checks can share a round trip.
    async fn acquire_from(&mut self, queue: &Arc<Queue>, remaining: &[Arc<Queue>]) -> Result<(), ErrorCode> {
        while self.budget.records_left() > 0 {
            let mut reader = queue.reader.lock().await;
            match queue.next_step(self.session, self.request.arrived_at) {
                FetchStep::Read(plan, isolation) => self.read_and_acquire(queue, plan, isolation, &mut reader).await?,
                FetchStep::CheckLeadership => {
                    drop(reader);
                    // A check that cannot succeed takes seconds, and the fetches in line must not each wait for their own.
                    let check = timeout(LEADERSHIP_CHECK_WAIT, self.check_leadership(queue, remaining));
                    check.await.unwrap_or(Err(ErrorCode::NotLeaderOrFollower))?;
                }
                FetchStep::Wait => break,
                FetchStep::Reload => {
                    self.session.mark_ready(queue.id.partition);
                    break;
                }
            }
        }
        Ok(())
    }

    /// Fails unless this broker is confirmed as the leader of `queue`.
    async fn check_leadership(&self, queue: &Queue, remaining: &[Arc<Queue>]) -> Result<(), ErrorCode> {
        let _turn = queue.checking_leadership.lock().await;
        let is_stale = |locked: &LockedQueue| locked.confirmed_at < self.request.arrived_at;
        if !queue.inspect(is_stale) {
            return Ok(());
        }
        let began_at = Instant::now();
        let needs_check = |other: &&Arc<Queue>| {
            other.id == queue.id || other.inspect(|locked| is_stale(locked) && locked.plan_read().is_some())
        };
        let checked = Vec::from_iter(remaining.iter().filter(needs_check));
        let is_skipped = self.context.host.planted_bugs().has(Bug::DeliversWithoutLeadershipCheck);
        let partitions = checked.iter().map(|queue| queue.id.partition).filter(|_| !is_skipped);
        let unconfirmed = self.context.replicas.unconfirmed_leaderships(Vec::from_iter(partitions)).await;
        let is_confirmed = |queue: &Queue| {
            !unconfirmed.contains(&queue.id.partition) && queue.replica.leading_epoch() == Some(queue.leader_epoch)
        };
        let mut outcome = Err(ErrorCode::NotLeaderOrFollower);
        for confirmed in checked.into_iter().filter(|queue| is_confirmed(queue)) {
            confirmed.update_within_fetch(|locked, _| locked.confirmed_at = locked.confirmed_at.max(began_at));
            if confirmed.id == queue.id {
                outcome = Ok(());
            }
        }
        outcome
    }

    /// Reads once, and acquires what it may of that.
    async fn read_and_acquire(
        &mut self,
        queue: &Queue,
        plan: ReadPlan,
        isolation: IsolationLevel,
        reader: &mut QueueReader,
    ) -> Result<(), ErrorCode> {
        let partition = queue.id.partition;
        // A response has each partition's records in order, so an earlier one is left for the next fetch.
        let goes_back = self.deliveries.get(&partition).and_then(DeliveryBuilder::end_offset) > Some(plan.from);
        if goes_back || self.fruitless_reads == MAX_FRUITLESS_READS {
            self.budget.spend_all();
            return Ok(());
        }
        let bytes_left = self.request.max_bytes.saturating_sub(self.delivered_bytes);
        let read_end = queue.inspect(|locked| locked.state.read_end(plan, self.budget.records_left()));
        let batches = match reader.read(queue, plan.from..read_end, isolation, bytes_left, &self.context.host).await {
            // Retention has overtaken the queue, which skips the deleted records once it knows.
            Err(ErrorCode::OffsetOutOfRange) if plan.from < queue.replica.reader().log_start() => {
                return queue.refresh_readable();
            }
            Err(ErrorCode::FencedLeaderEpoch) => return Err(ErrorCode::NotLeaderOrFollower),
            read => read?,
        };
        // Only the first batch of a response may exceed the limit. Otherwise a large batch could never be delivered.
        if batches.first().is_none_or(|first| self.delivered_bytes > 0 && first.header.size > bytes_left) {
            self.budget.spend_all();
            return Ok(());
        }

        let key_seed = queue.key_seed;
        let (summaries, mut batches) = if batches.iter().any(|batch| batch.summary_decompresses(plan)) {
            self.context.host.blocking(move || (summarize(&batches, plan, key_seed), batches)).await
        } else {
            (summarize(&batches, plan, key_seed), batches)
        };
        let summaries = summaries.map_err(|_| ErrorCode::CorruptMessage)?;
        let acquired = queue.update_within_fetch(|locked, now| {
            let acquired = locked.state.acquire(&self.session.member, plan, &summaries, &mut self.budget, now);
            reader.cache.update(&mut batches, &locked.state);
            if !acquired.is_empty() {
                self.deadline = self.deadline.min(now + locked.settings.delivery.lock_duration / LOCK_WAIT_DIVISOR);
            }
            acquired
        });
        if acquired.is_empty() {
            self.fruitless_reads += 1;
        } else {
            let delivery = self.deliveries.entry(partition).or_default();
            self.delivered_bytes -= delivery.size();
            delivery.add(acquired, &batches, self.budget.range_size());
            self.delivered_bytes += delivery.size();
        }
        Ok(())
    }
}

/// Converts the error of a failed load, because Java's consumer throws if a partition has a coordinator's error.
fn as_partition_error(error: ApiError) -> ApiError {
    if error.code().is_retriable() { error } else { ApiError::new(ErrorCode::UnknownServerError, error.to_string()) }
}

impl Drop for Fetcher<'_> {
    /// A queue wakes only one fetch at a time, so this one passes on whatever it leaves, even if it is cancelled.
    fn drop(&mut self) {
        for partition in self.session.end_fetch() {
            if let Some(queue) = self.context.queues.loaded(&self.session.queue_id(partition)) {
                queue.wake_one_session();
            }
        }
    }
}
