//! The tasks that apply retention and compaction to a broker's replicas.

use std::sync::Arc;
use std::time::Duration;

use floodmark_host::DiskResult;
use tokio::time::sleep;

use crate::disk_scheduler::JobClass;
use crate::replica::cleaning_jobs;
use crate::replica_state::{CompactionPass, ReplicaState};
use crate::{Replica, ReplicaManager};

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

/// Compacts the logs that are due, one at a time, so that only one offset map is ever in memory.
pub async fn compact_logs(replicas: ReplicaManager) {
    let Some(interval) = replicas.context.control.config.cleaning.compaction_interval else { return };
    loop {
        let mut has_worked = false;
        for replica in replicas.all() {
            if !replicas.context.may_delete_records() {
                continue;
            }
            let Some(pass) = replica.handle(ReplicaState::begin_compaction) else { continue };
            let (pass, outcome) = run_pass(&replicas, &replica, pass).await;
            // Dropping the pass closes the old segments, which frees their space and can take a while.
            let end = replica.clone().run_on_disk(JobClass::Bulk, async move {
                replica.handle(|state, context| state.cleaner.end_compaction(&mut state.local, &pass, outcome, context))
            });
            has_worked |= end.await;
        }
        if !has_worked {
            sleep(interval.max(Duration::from_millis(10))).await;
        }
    }
}

/// Runs a compaction pass as a series of disk jobs. The first builds the offset map, and each later one rewrites a
/// part of the log and swaps it in. Stops early on an error, or if the pass is no longer valid.
async fn run_pass(
    replicas: &ReplicaManager,
    replica: &Arc<Replica>,
    mut pass: CompactionPass,
) -> (CompactionPass, DiskResult<()>) {
    let host = &replicas.context.host;
    let max_bytes = replicas.context.control.config.cleaning.dedupe_buffer_bytes;
    // Cancelling this task does not stop a disk job, but it drops `task_alive`, which the job checks as it goes.
    let task_alive = Arc::new(());
    let hash_secret = host.random_u128();
    let mut outcome = Ok(());
    for step in 0.. {
        if outcome.is_err()
            || pass.compaction.is_done()
            || !replica.inspect(|state| state.cleaner.is_pass_valid(&state.local, &pass))
        {
            break;
        }
        let task = Arc::downgrade(&task_alive);
        let rewrite = async move {
            let is_wanted = || task.strong_count() > 0;
            let rewritten = if step == 0 {
                pass.compaction.build_offset_map(max_bytes, hash_secret, &is_wanted).map(|()| None)
            } else {
                pass.compaction.rewrite_next(&is_wanted)
            };
            (pass, rewritten)
        };
        let rewritten;
        (pass, rewritten) = replica.run_on_disk(JobClass::Bulk, rewrite).await;
        (pass, outcome) = match rewritten {
            Ok(Some(rewritten)) => {
                let swap = async move |replica: Arc<Replica>| {
                    let outcome = cleaning_jobs::swap_in_compacted(&replica, &pass, rewritten).await;
                    (pass, outcome)
                };
                replica.run_log_job(JobClass::Bulk, swap).await
            }
            nothing_to_swap => (pass, nothing_to_swap.map(drop)),
        };
    }
    (pass, outcome)
}
