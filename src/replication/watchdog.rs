//! The task that watches the clock for a broker's replicas.

use std::time::Duration;

use floodmark_metadata::BrokerState;
use tokio::time::{Instant, sleep_until};

use crate::Replicas;
use crate::contacts::partners;
use crate::leadership::Scene;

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
            leader_sync_delay: shared.sync_delay.lock().longest(Instant::now()),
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
        // Such a broker sends no heartbeats, and will not hear that another has taken over its partitions.
        let is_control_stuck =
            shared.control.vitals.is_control_stuck(&attention, timers) && image.active_brokers().nth(1).is_some();
        let is_cut_off = is_unregistered
            || is_control_stuck
            || is_in_minority
            || outlook.has_lost_controller && outlook.inactive.contains(&shared.broker);
        match (shared.is_cut_off.send_if_different(is_cut_off), is_cut_off) {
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
