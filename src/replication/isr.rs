//! The tasks that watch the clock and speak to the controller for a broker's replicas.

use std::sync::Arc;
use std::time::Duration;

use floodmark_metadata::BrokerState;
use floodmark_metadata::decide::{AlterIsr, ForfeitLogs, MAX_PARTITIONS_PER_DECISION, ReportLogs};
use floodmark_wire::ApiError;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::contacts::partners;
use crate::leadership::Scene;
use crate::{Replica, Replicas};

const REPORT_INTERVAL: Duration = Duration::from_millis(500);

/// Looks at the leaderships that are unsettled, and at whether the whole broker is cut off.
pub async fn review(replicas: Replicas) {
    let (shared, timers) = (&replicas.shared, replicas.shared.timers());
    let (limits, mut attention) = (shared.control.config.replication.lag, timers.attention(Instant::now()));
    let (period, mut known) = ((2 * timers.tick()).min(limits.silent / 4).max(Duration::from_millis(1)), None);
    loop {
        sleep_until(shared.host.next_beat(period)).await;
        attention.tick(Instant::now());
        let (contacts, image) = (shared.contacts.lock().clone(), replicas.image());
        let outlook = shared.control.pulse.outlook().clone();
        let scene = Scene {
            attention: &attention,
            limits,
            session_timeout: timers.session_timeout,
            heard: &contacts.followers,
            is_active: &|id| image.active_broker(id).is_some(),
            has_lost_controller: outlook.has_lost_controller,
        };
        replicas.take_marked(&shared.unsettled).iter().for_each(|replica| replica.review(&scene));

        let is_heard =
            |id| contacts.peers.get(&id).is_some_and(|&at| attention.since(at) <= timers.isolation_timeout());
        // Without a controller the image stands still. Where only the quorum has gone, the brokers still hear each other.
        known.take_if(|(version, _)| *version != image.version);
        let is_in_minority = outlook.is_outnumbered && {
            let (_, partners) = known.get_or_insert_with(|| (image.version, partners(&image, shared.broker.id)));
            partners
                .as_ref()
                .is_some_and(|partners| 2 * partners.iter().filter(|&&id| is_heard(id)).count() < partners.len().max(1))
        };
        let is_unregistered = shared.broker.find(&image).is_ok_and(|broker| broker.state == BrokerState::Unregistered);
        let is_cut_off = is_unregistered
            || is_in_minority
            || outlook.has_lost_controller && outlook.inactive.contains(&shared.broker);
        match (shared.is_cut_off.send_if_different(is_cut_off), is_cut_off) {
            (true, true) if is_unregistered => {
                tracing::info!("this broker has been unregistered, and serves no clients until it restarts")
            }
            (true, true) => tracing::warn!("this broker is cut off from the cluster, and turns its clients away"),
            (true, false) => tracing::info!("this broker has found the cluster again"),
            (false, _) => {}
        }
    }
}

/// A proposal that is lost here is marked again by the next review.
pub async fn send_proposals(replicas: Replicas) -> Result<(), ApiError> {
    let shared = &replicas.shared;
    loop {
        shared.proposing.wait().await;
        for some in replicas.take_marked(&shared.proposing).chunks(MAX_PARTITIONS_PER_DECISION) {
            let proposals: Vec<_> =
                some.iter().filter_map(|replica| Some((replica.id(), replica.proposal()?))).collect();
            if !proposals.is_empty() {
                shared.link.submit(AlterIsr { leader: shared.broker, proposals }).await?;
            }
        }
    }
}

/// Repeats each report until its partition has a leader, since a new controller has heard none.
pub async fn report_logs(replicas: Replicas) -> Result<(), ApiError> {
    let (shared, mut images) = (&replicas.shared, replicas.images());
    loop {
        shared.leaderless.wait().await;
        images.wait_until(|image| shared.broker.is_active(image)).await;
        let marked = replicas.take_marked(&shared.leaderless);
        let logs: Vec<_> = marked.iter().filter_map(|replica| replica.report()).collect();
        for some in logs.chunks(MAX_PARTITIONS_PER_DECISION) {
            shared.link.submit(ReportLogs { broker: shared.broker, logs: some.to_vec() }).await?;
        }
        let _ = timeout(REPORT_INTERVAL, images.next_change()).await;
        let image = replicas.image();
        let is_waiting = |id: &_| image.partition(*id).is_some_and(|partition| partition.leader.is_none());
        marked.iter().map(|replica| replica.id()).filter(is_waiting).for_each(|id| shared.leaderless.mark(id));
    }
}

/// A damaged replica is cut only once the controller has agreed that it cannot be elected.
pub async fn repair(replicas: Replicas) -> Result<(), ApiError> {
    let shared = &replicas.shared;
    loop {
        shared.damaged.wait().await;
        for some in replicas.take_marked(&shared.damaged).chunks(MAX_PARTITIONS_PER_DECISION) {
            let claim = |replica: &Arc<Replica>| Some((replica.id(), replica.damage()?.is_usable));
            let logs = some.iter().filter_map(claim).collect();
            let (forfeited, version) = shared.link.submit(ForfeitLogs { broker: shared.broker, logs }).await?;
            replicas.images().wait_until(|image| image.version >= version).await;
            for replica in forfeited.into_iter().filter_map(|id| replicas.get(id)) {
                shared.host.blocking(move || replica.cut_damage()).await;
            }
        }
        // Each attempt costs the healthy leader its epoch, so one that keeps failing must not be quick to come again.
        sleep(shared.timers().session_timeout).await;
    }
}
