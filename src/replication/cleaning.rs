//! The tasks that apply retention and compaction to a broker's replicas.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::DiskResult;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use crate::disk_scheduler::JobClass;
use crate::replica::cleaning_jobs;
use crate::replica_state::{CompactionPass, ReplicaState};
use crate::replicas::ReplicaContext;
use crate::throttle::RateLimiter;
use crate::{Replica, ReplicaManager};

/// The most that one disk job of a compaction reads and writes. It flushes what it has written.
const MAX_STEP_BYTES: usize = 4 << 20;
/// The memory for offset maps is counted in units of this size.
const MEMORY_UNIT_BYTES: usize = 1024;

/// Checks every replica's retention at the configured interval, and deletes the segments that have expired.
pub async fn apply_retention(replicas: ReplicaManager) {
    loop {
        sleep(replicas.context.control.config.cleaning.retention_interval).await;
        for replica in replicas.all() {
            if replicas.context.may_delete_records() {
                replica.handle(ReplicaState::check_retention);
            }
        }
    }
}

/// Compacts the logs that are due, as many at a time as the broker has cores or directories.
pub async fn compact_logs(replicas: ReplicaManager) {
    let context = &replicas.context;
    let Some(interval) = context.control.config.cleaning.compaction_interval else { return };
    let max_passes = context.host.cores().max(context.directories.len());
    let compactor = &Compactor::new(context);
    loop {
        let passes = stream::iter(replicas.all()).map(|replica| compactor.compact_if_due(replica));
        let completed = passes.buffer_unordered(max_passes).filter(|&is_completed| ready(is_completed)).count().await;
        if completed == 0 {
            sleep(interval.max(Duration::from_millis(10))).await;
        }
    }
}

/// The limits that all of a broker's compaction passes share.
struct Compactor<'a> {
    context: &'a ReplicaContext,
    /// The units of `log.cleaner.dedupe.buffer.size`, and those of them that no pass has taken.
    memory_units: u32,
    free_memory: Semaphore,
    limiter: Mutex<RateLimiter>,
}

impl<'a> Compactor<'a> {
    fn new(context: &'a ReplicaContext) -> Self {
        let memory_units = context.control.config.cleaning.dedupe_buffer_bytes / MEMORY_UNIT_BYTES;
        let memory_units = memory_units.try_into().unwrap_or(u32::MAX);
        Self { context, memory_units, free_memory: Semaphore::new(memory_units as usize), limiter: Mutex::default() }
    }

    /// Returns whether a pass was due, and was completed.
    async fn compact_if_due(&self, replica: Arc<Replica>) -> bool {
        if !self.context.may_delete_records() {
            return false;
        }
        let Some(mut pass) = replica.handle(ReplicaState::begin_compaction) else { return false };
        let wanted_units = pass.compaction.wanted_map_bytes().div_ceil(MEMORY_UNIT_BYTES);
        let units = wanted_units.min(self.memory_units as usize);
        let _memory = self.free_memory.acquire_many(units as u32).await;
        pass.compaction.allocate_offset_map(units * MEMORY_UNIT_BYTES, self.context.host.random_u128());

        let mut outcome = Ok(());
        while outcome.is_ok()
            && !pass.compaction.is_done()
            && replica.inspect(|state| state.cleaner.is_pass_valid(&state.local, &pass))
        {
            (pass, outcome) = self.run_step(&replica, pass).await;
        }
        let end = replica.clone().run_on_disk(JobClass::Background, async move {
            let outcome = outcome.and(pass.compaction.abandon());
            replica.handle(|state, context| state.cleaner.end_compaction(&mut state.local, &pass, outcome, context))
        });
        end.await
    }

    /// Runs one step of a pass as a disk job, within the rate limit, and swaps in any segment that it completes.
    async fn run_step(&self, replica: &Arc<Replica>, mut pass: CompactionPass) -> (CompactionPass, DiskResult<()>) {
        let rate = self.context.control.config.cleaning.max_bytes_per_second;
        let pacer = &self.context.bulk_pacer;
        let began = Instant::now();
        let allowance = self.limiter.lock().allowance(rate, began);
        let max_bytes = match allowance {
            Ok(bytes) => bytes.min(MAX_STEP_BYTES).min(pacer.step_bytes(began)) as u64,
            Err(pause) => {
                sleep(pause).await;
                return (pass, Ok(()));
            }
        };
        let bytes_before = pass.compaction.io_bytes();
        let step = async move { (pass.compaction.run_step(max_bytes), pass) };
        let (rewritten, pass) = replica.run_on_disk(JobClass::Bulk, step).await;
        let step_bytes = (pass.compaction.io_bytes() - bytes_before) as usize;
        self.limiter.lock().charge(step_bytes);
        pacer.pause_after_step(step_bytes, began).await;
        let rewritten = match rewritten {
            Ok(Some(rewritten)) => rewritten,
            nothing_to_swap => return (pass, nothing_to_swap.map(drop)),
        };
        // The log's own flushes wait for the swap.
        let swap = async move |replica: Arc<Replica>| {
            let outcome = cleaning_jobs::swap_in_compacted(&replica, &pass, &rewritten).await;
            (pass, outcome, rewritten)
        };
        let (pass, outcome, rewritten) = replica.run_log_job(JobClass::Urgent, swap).await;
        // This closes the old segments, which frees their space and can take a while.
        replica.run_on_disk(JobClass::Bulk, async move { drop(rewritten) }).await;
        (pass, outcome)
    }
}
