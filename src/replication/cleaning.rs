//! The tasks that apply retention and compaction to a broker's replicas.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::DiskResult;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::disk_scheduler::JobClass;
use crate::replica::cleaning_jobs;
use crate::replica_state::{CompactionPass, ReplicaState};
use crate::replicas::ReplicaContext;
use crate::throttle::RateLimiter;
use crate::{Replica, ReplicaManager};

/// The most that one disk job of a compaction reads and writes. It flushes what it has written.
const MAX_STEP_BYTES: usize = 4 << 20;
const MIN_SCAN_INTERVAL: Duration = Duration::from_millis(10);

/// Checks every replica's retention at the configured interval, and deletes the segments that have expired.
pub async fn apply_retention(replicas: ReplicaManager) {
    let mut configs = replicas.context.control.live_config.subscribe();
    loop {
        let interval = configs.borrow().cleaning.retention_interval;
        // A change of the interval causes a check at once, so that a shorter one does not wait for the old one to end.
        let _ = timeout(interval, configs.wait_until(|config| config.cleaning.retention_interval != interval)).await;
        for replica in replicas.all() {
            if replicas.context.may_delete_records() {
                replica.handle(ReplicaState::check_retention);
            }
        }
    }
}

/// Compacts the logs that are due, by default as many at a time as the broker has cores or directories.
pub async fn compact_logs(replicas: ReplicaManager) {
    let context = &replicas.context;
    let mut configs = context.control.live_config.subscribe();
    let compactor = &Compactor { context, limiter: Mutex::default() };
    let mut used_map_bytes = 0;
    let mut passes = FuturesUnordered::new();
    // A re-created topic has the old one's folders, so passes of the two would write the same `.cleaned` files.
    let mut busy_folders = BTreeSet::new();
    let mut unchecked = VecDeque::from(replicas.all());
    // A pass ends early if its offset map is full, so these logs are checked again once `unchecked` is empty.
    let mut just_compacted = Vec::new();
    let mut scanned_at = Instant::now();
    loop {
        let config = configs.borrow_and_update().cleaning;
        let max_passes = config.max_compactions.unwrap_or(context.host.cores().max(context.directories.len()));
        let map_bytes = config.dedupe_buffer_bytes;
        // With a small share of the memory, a large log would take very many passes.
        while passes.len() < max_passes
            && let free_map_bytes = map_bytes.saturating_sub(used_map_bytes)
            && free_map_bytes >= map_bytes / 8
            && let Some(replica) = unchecked.pop_front().or_else(|| just_compacted.pop())
        {
            let folder = (replica.name().topic.clone(), replica.id().index);
            if busy_folders.contains(&folder) || !context.may_delete_records() {
                continue;
            }
            let Some(mut pass) = replica.handle(ReplicaState::begin_compaction) else { continue };
            // Some memory stays free, so that a small log need not wait for a large one.
            let bytes = pass.compaction.wanted_map_bytes().min(free_map_bytes / 4 * 3);
            pass.compaction.allocate_offset_map(bytes, context.host.random_u128());
            used_map_bytes += bytes;
            busy_folders.insert(folder.clone());
            passes.push(async move { (compactor.run_pass(&replica, pass).await, replica, folder, bytes) });
        }
        tokio::select! {
            biased;
            () = configs.next_change() => {}
            () = sleep_until(scanned_at + config.compaction_interval.max(MIN_SCAN_INTERVAL)) => {
                scanned_at = Instant::now();
                if unchecked.is_empty() {
                    unchecked = replicas.all().into();
                }
            }
            Some((is_completed, replica, folder, bytes)) = passes.next() => {
                used_map_bytes -= bytes;
                busy_folders.remove(&folder);
                if is_completed && just_compacted.len() < max_passes {
                    just_compacted.push(replica);
                }
            }
        }
    }
}

/// Runs compaction passes within the rate limit that they all share.
struct Compactor<'a> {
    context: &'a ReplicaContext,
    limiter: Mutex<RateLimiter>,
}

impl Compactor<'_> {
    /// Returns whether the pass was completed.
    async fn run_pass(&self, replica: &Arc<Replica>, mut pass: CompactionPass) -> bool {
        let mut outcome = Ok(());
        while outcome.is_ok()
            && !pass.compaction.is_done()
            && replica.inspect(|state| state.cleaner.is_pass_valid(&state.local, &pass))
        {
            (pass, outcome) = self.run_step(replica, pass).await;
        }
        let ended = replica.clone();
        let end = replica.run_on_disk(JobClass::Background, async move {
            let outcome = outcome.and(pass.compaction.abandon());
            ended.handle(|state, context| state.cleaner.end_compaction(&mut state.local, &pass, outcome, context))
        });
        end.await
    }

    /// Runs one step of a pass as a disk job, within the rate limit, and swaps in any segment that it completes.
    async fn run_step(&self, replica: &Arc<Replica>, mut pass: CompactionPass) -> (CompactionPass, DiskResult<()>) {
        let rate = self.context.control.live_config.borrow().cleaning.max_bytes_per_second;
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
        pacer.pause_after_step(step_bytes, began.elapsed()).await;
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
