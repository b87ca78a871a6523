//! The tasks that apply retention and compaction to a broker's replicas.

use std::sync::Arc;
use std::time::Duration;

use floodmark_host::DiskResult;
use tokio::time::sleep;

use crate::replica::CompactionPass;
use crate::{Replica, ReplicaManager};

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

/// One log at a time, so that one buffer of keys is all the memory that it takes.
pub async fn compact_logs(replicas: ReplicaManager) {
    let Some(interval) = replicas.context.control.config.cleaning.compaction_interval else { return };
    loop {
        let mut has_worked = false;
        for replica in replicas.all().into_iter().filter(|_| replicas.context.may_delete_records()) {
            let Some(pass) = replica.begin_compaction() else { continue };
            let (pass, outcome) = run_pass(&replicas, &replica, pass).await;
            has_worked |= replicas.context.host.blocking(move || replica.end_compaction(&pass, outcome)).await;
        }
        if !has_worked {
            sleep(interval.max(Duration::from_millis(10))).await;
        }
    }
}

async fn run_pass(
    replicas: &ReplicaManager,
    replica: &Arc<Replica>,
    mut pass: CompactionPass,
) -> (CompactionPass, DiskResult<()>) {
    let (host, max_bytes) = (&replicas.context.host, replicas.context.control.config.cleaning.dedupe_buffer_bytes);
    // A job runs to its end even when this task is cancelled, unless it looks.
    let (alive, secret) = (Arc::new(()), host.random_u128());
    let (task, mut outcome) = (Arc::downgrade(&alive), Ok(()));
    for step in 0.. {
        if outcome.is_err() || pass.compaction.is_done() || !replica.is_pass_valid(&pass) {
            break;
        }
        let (task, replica) = (task.clone(), replica.clone());
        let job = move || {
            let is_wanted = || task.strong_count() > 0;
            let outcome = match step {
                0 => pass.compaction.build_offset_map(max_bytes, secret, &is_wanted),
                _ => (pass.compaction.rewrite_next(&is_wanted)).and_then(|rewritten| {
                    rewritten.map_or(Ok(()), |rewritten| replica.swap_in_compacted(&pass, rewritten))
                }),
            };
            (pass, outcome)
        };
        (pass, outcome) = host.blocking(job).await;
    }
    (pass, outcome)
}
