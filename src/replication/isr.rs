//! The tasks that speak to the controller for a broker's replicas.

use std::time::Duration;

use floodmark_controller::Link;
use floodmark_metadata::decide::{AlterIsr, ReportLogs, awaits_log_comparison};
use tokio::time::{Instant, sleep, timeout};

use crate::Replicas;

/// The most partitions in one request, which keeps its decision within one batch.
const MAX_PARTITIONS_PER_REQUEST: usize = 5000;
const LONGEST_REVIEW_INTERVAL: Duration = Duration::from_millis(500);
const REPORT_INTERVAL: Duration = Duration::from_millis(500);

pub async fn review_lag(replicas: Replicas) {
    let shared = &replicas.shared;
    let interval = (shared.config.max_lag / 4).clamp(Duration::from_millis(1), LONGEST_REVIEW_INTERVAL);
    loop {
        shared.unsettled.wait().await;
        let before = Instant::now();
        sleep(interval).await;
        // A leader that was itself paused has fetches waiting in its sockets, and reads those before it blames anyone.
        if before.elapsed() < 2 * interval + LONGEST_REVIEW_INTERVAL {
            replicas.take_marked(&shared.unsettled).iter().for_each(|replica| replica.review_lag(Instant::now()));
        }
    }
}

/// A proposal that is lost here is marked again by the next review.
pub async fn send_proposals(replicas: Replicas, link: Link) {
    let shared = &replicas.shared;
    loop {
        shared.proposing.wait().await;
        for some in replicas.take_marked(&shared.proposing).chunks(MAX_PARTITIONS_PER_REQUEST) {
            let proposals: Vec<_> =
                some.iter().filter_map(|replica| Some((replica.id(), replica.proposal()?))).collect();
            if !proposals.is_empty()
                && let Err(error) = link.submit(AlterIsr { leader: shared.broker, proposals }).await
            {
                return shared.fatal.raise(error);
            }
        }
    }
}

/// Repeats each report until its partition has a leader, since a new controller has heard none.
pub async fn report_logs(replicas: Replicas, link: Link) {
    let (shared, mut images) = (&replicas.shared, replicas.images());
    loop {
        shared.to_report.wait().await;
        images.wait_until(|image| shared.broker.is_active(image)).await;
        let report = |replica: &std::sync::Arc<crate::Replica>| {
            let position = replica.position(None)?;
            Some((replica.id(), position.leader_epoch, position.end))
        };
        let logs: Vec<_> = replicas.take_marked(&shared.to_report).iter().filter_map(report).collect();
        for some in logs.chunks(MAX_PARTITIONS_PER_REQUEST) {
            if let Err(error) = link.submit(ReportLogs { broker: shared.broker, logs: some.to_vec() }).await {
                return shared.fatal.raise(error);
            }
        }
        let _ = timeout(REPORT_INTERVAL, images.next_change()).await;
        let image = replicas.image();
        let still_waiting = logs
            .iter()
            .filter(|(id, ..)| image.partition(*id).is_some_and(|partition| awaits_log_comparison(partition)));
        still_waiting.for_each(|(id, ..)| shared.to_report.mark(*id));
    }
}
