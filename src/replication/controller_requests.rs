//! The tasks that speak to the controller for a broker's replicas.

use std::sync::Arc;
use std::time::Duration;

use floodmark_metadata::decide::{AlterIsr, ForfeitLogs, MAX_PARTITIONS_PER_DECISION, ReportLogs};
use floodmark_wire::ApiError;
use tokio::time::{sleep, timeout};

use crate::{Replica, ReplicaManager};

const REPORT_INTERVAL: Duration = Duration::from_millis(500);

/// A proposal that is lost here is marked again by the next review.
pub async fn send_isr_proposals(replicas: ReplicaManager) -> Result<(), ApiError> {
    let shared = &replicas.context;
    loop {
        shared.pending_proposals.wait().await;
        for some in replicas.take_marked(&shared.pending_proposals).chunks(MAX_PARTITIONS_PER_DECISION) {
            let proposals: Vec<_> =
                some.iter().filter_map(|replica| Some((replica.id(), replica.proposal()?))).collect();
            if !proposals.is_empty() {
                shared.controller_client.submit(AlterIsr { leader: shared.broker, proposals }).await?;
            }
        }
    }
}

/// Repeats each report until its partition has a leader, since a new controller has heard none.
pub async fn report_leaderless_logs(replicas: ReplicaManager) -> Result<(), ApiError> {
    let (shared, mut images) = (&replicas.context, replicas.watch_image());
    loop {
        shared.leaderless.wait().await;
        images.wait_until(|image| shared.broker.is_active(image)).await;
        let restored_ms = replicas.image().controller_history.restored_ms();
        shared.restore_checked_ms.subscribe().wait_until(|&checked| checked >= Some(restored_ms)).await;
        let marked = replicas.take_marked(&shared.leaderless);
        let logs: Vec<_> = marked.iter().filter_map(|replica| replica.log_report()).collect();
        for some in logs.chunks(MAX_PARTITIONS_PER_DECISION) {
            shared.controller_client.submit(ReportLogs { broker: shared.broker, logs: some.to_vec() }).await?;
        }
        let _ = timeout(REPORT_INTERVAL, images.next_change()).await;
        let image = replicas.image();
        let is_waiting = |id: &_| image.partition(*id).is_some_and(|partition| partition.leader.is_none());
        marked.iter().map(|replica| replica.id()).filter(is_waiting).for_each(|id| shared.leaderless.mark(id));
    }
}

/// A damaged replica is cut only once the controller has agreed that it cannot be elected.
pub async fn repair_damaged_logs(replicas: ReplicaManager) -> Result<(), ApiError> {
    let shared = &replicas.context;
    loop {
        shared.damaged.wait().await;
        for some in replicas.take_marked(&shared.damaged).chunks(MAX_PARTITIONS_PER_DECISION) {
            let claim = |replica: &Arc<Replica>| Some((replica.id(), replica.damage()?.is_usable));
            let logs = some.iter().filter_map(claim).collect();
            let (forfeited, version) =
                shared.controller_client.submit(ForfeitLogs { broker: shared.broker, logs }).await?;
            replicas.watch_image().wait_until(|image| image.version >= version).await;
            for replica in forfeited.into_iter().filter_map(|id| replicas.get(id)) {
                shared.host.blocking(move || replica.quarantine_damage()).await;
            }
        }
        // Each attempt costs the healthy leader its epoch, so one that keeps failing must not be quick to come again.
        sleep(shared.timers().session_timeout).await;
    }
}
