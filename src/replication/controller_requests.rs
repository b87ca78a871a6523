//! The tasks that send requests to the controller for a broker's replicas: ISR changes, log reports for an election,
//! and reports of damage. Each ends only if the controller refuses this broker.

use std::sync::Arc;
use std::time::Duration;

use floodmark_metadata::decide::{AlterIsr, ForfeitLogs, MAX_PARTITIONS_PER_DECISION, ReportLogs};
use floodmark_wire::ApiError;
use tokio::time::{sleep, timeout};

use crate::disk_scheduler::JobClass;
use crate::replica::truncation_jobs;
use crate::{Replica, ReplicaManager};

/// How often a log is reported again while its partition has no leader.
const REPORT_INTERVAL: Duration = Duration::from_millis(500);

/// Sends the leaders' ISR proposals to the controller. If a proposal is lost, the next periodic review queues it again.
pub async fn send_isr_proposals(replicas: ReplicaManager) -> Result<(), ApiError> {
    let context = &replicas.context;
    loop {
        context.pending_proposals.wait().await;
        for chunk in replicas.take_marked(&context.pending_proposals).chunks(MAX_PARTITIONS_PER_DECISION) {
            let proposal = |replica: &Arc<Replica>| {
                replica.inspect(|state| Some((replica.id(), state.leader()?.leadership.proposal()?.clone())))
            };
            let proposals: Vec<_> = chunk.iter().filter_map(proposal).collect();
            if !proposals.is_empty() {
                context.controller_client.submit(AlterIsr { leader: context.broker, proposals }).await?;
            }
        }
    }
}

/// Reports where this broker's logs end, for the partitions that have no leader, so that the controller can compare the
/// logs and elect one. Each report is repeated until there is a leader, since a new controller has no reports.
pub async fn report_leaderless_logs(replicas: ReplicaManager) -> Result<(), ApiError> {
    let context = &replicas.context;
    let mut images = replicas.watch_image();
    loop {
        context.leaderless.wait().await;
        images.wait_until(|image| context.broker.is_active(image)).await;
        // After a restore, no leader may be elected until the retention settings are safe (see `retention_guard.rs`).
        let restored_ms = replicas.image().controller_history.restored_ms();
        context.restore_checked_ms.subscribe().wait_until(|&checked| checked >= Some(restored_ms)).await;
        let marked = replicas.take_marked(&context.leaderless);
        let log_report = |replica: &Arc<Replica>| {
            replica.handle(|state, context| {
                let (follower, local) = state.follower_mut()?;
                Some((replica.id(), follower.log_report(local, context)?))
            })
        };
        let logs: Vec<_> = marked.iter().filter_map(log_report).collect();
        for chunk in logs.chunks(MAX_PARTITIONS_PER_DECISION) {
            context.controller_client.submit(ReportLogs { broker: context.broker, logs: chunk.to_vec() }).await?;
        }
        // Report again after the interval or on new metadata, whichever comes first.
        let _ = timeout(REPORT_INTERVAL, images.next_change()).await;
        let image = replicas.image();
        for replica in &marked {
            if image.partition(replica.id()).is_some_and(|partition| partition.leader.is_none()) {
                context.leaderless.mark(replica.id());
            }
        }
    }
}

/// Repairs damaged logs. The controller must first agree that the replica can no longer be elected. Only then is the
/// damaged part taken out of the log, to be fetched again.
pub async fn repair_damaged_logs(replicas: ReplicaManager) -> Result<(), ApiError> {
    let context = &replicas.context;
    loop {
        context.damaged.wait().await;
        for chunk in replicas.take_marked(&context.damaged).chunks(MAX_PARTITIONS_PER_DECISION) {
            let damage_report = |replica: &Arc<Replica>| {
                replica.inspect(|state| Some((replica.id(), state.local.repair.damage()?.is_usable)))
            };
            let logs = chunk.iter().filter_map(damage_report).collect();
            let (forfeited, version) =
                context.controller_client.submit(ForfeitLogs { broker: context.broker, logs }).await?;
            replicas.watch_image().wait_until(|image| image.version >= version).await;
            for replica in forfeited.into_iter().filter_map(|id| replicas.get(id)) {
                replica.run_log_job(JobClass::Urgent, truncation_jobs::quarantine_damage).await;
            }
        }
        // Each attempt raises the healthy leader's epoch, so a repair that keeps failing must not be retried quickly.
        sleep(context.timeouts().session_timeout).await;
    }
}
