//! The task that watches the clock for a broker's replicas.

use std::time::Duration;

use floodmark_metadata::BrokerState;
use tokio::time::{Instant, sleep_until};

use crate::ReplicaManager;
use crate::contacts::replication_peers;
use crate::leadership::ReviewContext;

/// Looks at the leaderships that are unsettled, and at whether the whole broker is cut off.
pub async fn run(replicas: ReplicaManager) {
    let (shared, timers) = (&replicas.context, replicas.context.timers());
    let (limits, mut attention) = (shared.control.config.replication.lag, timers.pause_aware_clock(Instant::now()));
    let (period, mut known) =
        ((2 * timers.tick_interval()).min(limits.when_silent / 4).max(Duration::from_millis(1)), None);
    loop {
        sleep_until(shared.host.next_tick(period)).await;
        attention.tick(Instant::now());
        let (contacts, image) = (shared.contacts.lock().clone(), replicas.image());
        let outlook = shared.control.health.view().clone();
        let scene = ReviewContext {
            clock: &attention,
            limits,
            session_timeout: timers.session_timeout,
            follower_last_seen: &contacts.follower_last_seen,
            is_active: &|id| image.active_broker(id).is_some(),
            has_lost_controller: outlook.has_lost_controller,
            leader_flush_delay: shared.flush_delay.lock().longest(Instant::now()),
        };
        replicas.take_marked(&shared.needs_review).iter().for_each(|replica| replica.review(&scene));

        let is_heard = |id| {
            contacts
                .peer_last_seen
                .get(&id)
                .is_some_and(|&at| attention.observed_time_since(at) <= timers.isolation_timeout())
        };
        // Without a controller the image stands still. Where only the quorum has gone, the brokers still hear each other.
        known.take_if(|(version, _)| *version != image.version);
        let is_in_minority = outlook.is_voter_majority_silent && {
            let (_, partners) =
                known.get_or_insert_with(|| (image.version, replication_peers(&image, shared.broker.id)));
            partners
                .as_ref()
                .is_some_and(|partners| 2 * partners.iter().filter(|&&id| is_heard(id)).count() < partners.len().max(1))
        };
        let is_unregistered =
            shared.broker.find_registration(&image).is_ok_and(|broker| broker.state == BrokerState::Unregistered);
        // Such a broker sends no heartbeats, and will not hear that another has taken over its partitions.
        let is_control_stuck =
            shared.control.watchdog.is_control_stuck(&attention, timers) && image.active_brokers().nth(1).is_some();
        let is_cut_off = is_unregistered
            || is_control_stuck
            || is_in_minority
            || outlook.has_lost_controller && outlook.inactive.contains(&shared.broker);
        match (shared.is_isolated.send_if_different(is_cut_off), is_cut_off) {
            (true, true) if is_unregistered => {
                tracing::info!("this broker has been unregistered, and serves no clients until it restarts")
            }
            (true, true) if is_control_stuck => {
                tracing::warn!("this broker's control thread is stuck, so it turns its clients away")
            }
            (true, true) => tracing::warn!("this broker is cut off from the cluster, and turns its clients away"),
            (true, false) => tracing::info!("this broker has found the cluster again"),
            (false, _) => {}
        }
    }
}
