//! The tasks that apply retention and compaction to a broker's replicas.

use std::sync::Arc;
use std::time::Duration;

use floodmark_host::DiskResult;
use tokio::time::sleep;

use crate::replica::CompactionPass;
use crate::{Replica, ReplicaManager};

/// Checks every replica's retention at the configured interval, and deletes the segments that have expired.
pub async fn apply_retention(replicas: ReplicaManager) {
    loop {
        sleep(replicas.context.control.config.cleaning.retention_interval).await;
        for replica in replicas.all() {
            if replicas.context.may_delete_records() && replica.check_retention() {
                replicas.context.host.blocking(move || replica.delete_expired_segments()).await;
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
            let Some(pass) = replica.begin_compaction() else { continue };
            let (pass, outcome) = run_pass(&replicas, &replica, pass).await;
            has_worked |= replicas.context.host.blocking(move || replica.end_compaction(&pass, outcome)).await;
        }
        if !has_worked {
            sleep(interval.max(Duration::from_millis(10))).await;
        }
    }
}

/// Runs a compaction pass as a series of blocking jobs. The first builds the offset map, and each later one rewrites a
/// part of the log and swaps it in. Stops early on an error, or if the pass is no longer valid.
async fn run_pass(
    replicas: &ReplicaManager,
    replica: &Arc<Replica>,
    mut pass: CompactionPass,
) -> (CompactionPass, DiskResult<()>) {
    let host = &replicas.context.host;
    let max_bytes = replicas.context.control.config.cleaning.dedupe_buffer_bytes;
    // Cancelling this task does not stop a blocking job, but it drops `task_alive`, which the job checks as it goes.
    let task_alive = Arc::new(());
    let hash_secret = host.random_u128();
    let mut outcome = Ok(());
    for step in 0.. {
        if outcome.is_err() || pass.compaction.is_done() || !replica.is_pass_valid(&pass) {
            break;
        }
        let task = Arc::downgrade(&task_alive);
        let replica = replica.clone();
        let job = move || {
            let is_wanted = || task.strong_count() > 0;
            let outcome = if step == 0 {
                pass.compaction.build_offset_map(max_bytes, hash_secret, &is_wanted)
            } else {
                match pass.compaction.rewrite_next(&is_wanted) {
                    Ok(Some(rewritten)) => replica.swap_in_compacted(&pass, rewritten),
                    Ok(None) => Ok(()),
                    Err(error) => Err(error),
                }
            };
            (pass, outcome)
        };
        (pass, outcome) = host.blocking(job).await;
    }
    (pass, outcome)
}
